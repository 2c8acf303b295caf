"""Logged unfairness: the policy's decisions on each recorded history, in every world.

For worlds w and v it is the mean, over recorded decisions, of the total variation

    ½ Σ_a |π(a | history in w) - π(a | history in v)|,

with past actions as recorded. That extends the measure of Wang et al. (2025) to random policies.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from causalrl.counterfactuals.imputation import retrace
from causalrl.counterfactuals.layers import Unshared
from causalrl.counterfactuals.step import run
from causalrl.counterfactuals.worlds import Worlds
from causalrl.data import Trajectories
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.plan import Plan, Task, cost, distances, piece
from causalrl.parallel import spans
from causalrl.policies.acting import Consultation
from causalrl.policies.protocol import Lottery, Policy, replays
from causalrl.scm.model import Draws
from causalrl.shortcuts import shortcut

_MOST_SUBSAMPLES, _FEWEST_PEOPLE = 20, 60
_TINY = 1e-100


@dataclass(frozen=True)
class Logged:
    """Averages over decisions, with draws on the first axis."""

    pairs: np.ndarray
    """Total variation for each pair of worlds."""
    steps: np.ndarray
    """The same for each step's worst pair; NaN where nobody had a decision."""
    actions: np.ndarray
    """Each action's share, were everyone in each world: (draw, world, action)."""
    people: np.ndarray
    """Total variation from the own world, over all draws: (person, world)."""
    noise: float
    barred: np.ndarray
    """The part of each of the `pairs` that is on actions which one of its worlds does not allow."""

    @property
    def unfairness(self) -> Estimate:
        return Estimate(self.pairs.max(1), self.noise)


def _weights(data: Trajectories) -> np.ndarray:
    """As they were given, so that they are on one scale in every subset of the people."""
    return np.ones(len(data)) if data.weights is None else data.weights


def _barred(chances: np.ndarray, closed: np.ndarray) -> np.ndarray:
    """For each pair of worlds, the chance of an action in one that the other does not allow.

    It is the larger of the two ways round, and never exceeds their total variation.
    """
    lost = np.einsum("adwp,advp->dwvp", chances, closed * 1.0)
    one, other = np.triu_indices(lost.shape[1], 1)
    return np.maximum(lost[:, one, other], lost[:, other, one])


def _piece(
    policies: Sequence[Policy], draws: Draws, data: Trajectories, shared: float, seed: list[int]
) -> list[dict[str, np.ndarray]]:
    """Sums over these people, for each policy."""
    rng, schema, count = np.random.default_rng(seed), data.schema, len(draws)
    pairs = schema.worlds * (schema.worlds - 1) // 2
    shapes = {
        "steps": (count, pairs, data.steps),
        "halves": (count, pairs, 2),
        "barred": (count, pairs),
        "actions": (count, schema.worlds, len(schema.actions)),
        "people": (len(data), schema.worlds),
    }
    sums = [{key: np.zeros(shape) for key, shape in shapes.items()} for _ in policies]
    pair_of = np.zeros((schema.worlds,) * 2, int)
    pair_of[np.triu_indices(schema.worlds, 1)] = np.arange(1, pairs + 1)
    pair_of += pair_of.T
    # A lottery among all the actions shows which are allowed, just as the policies are told.
    witness = [Lottery.even(schema)] if schema.allowed else []
    worlds, asked = Worlds.of(draws, data), Consultation([*policies, *witness], data)
    layers = *retrace(draws, data, rng), Unshared(shared, rng)
    for step in run(worlds, layers, data.lengths.clip(max=data.horizon), outcomes=False):
        people = worlds.people
        decides = data.attended[people, step]
        counted, answers = decides * _weights(data)[people], asked.everywhere(worlds)
        halves = np.c_[people % 2 == 0, people % 2 == 1] * counted[:, None]
        for k, chances in enumerate(answers[: len(policies)]):
            gaps = distances(chances).numpy()
            if witness:
                sums[k]["barred"] += _barred(chances.numpy(), answers[-1].numpy() == 0) @ counted
            sums[k]["halves"] += (split := gaps @ halves)
            sums[k]["steps"][..., step] = split.sum(-1)
            sums[k]["actions"] += (chances.numpy() @ counted).transpose(1, 2, 0)
            by_pair = np.vstack([np.zeros(len(people)), gaps.sum(0) * decides]).T
            sums[k]["people"][people] += np.take_along_axis(by_pair, pair_of[data.world[people]], 1)
    return sums


def _pooled(sums: Sequence[np.ndarray], counts: Sequence[np.ndarray]) -> np.ndarray:
    """Draws of a mean over everyone, from subsamples of people who each saw some of the draws.

    A draw is the mean over all subsamples, plus how far its own moved from its own mean. Who
    happens to be in a subsample then adds no spread.
    """
    total = np.maximum(sum(counts), _TINY)
    if len(sums) == 1:
        return sums[0] / total
    overall = sum(x.mean(0) for x in sums) / total
    moves = [
        (x - x.mean(0)) / np.maximum(n, _TINY) * np.sqrt(len(x) / (len(x) - 1))
        for x, n in zip(sums, counts, strict=True)
    ]
    return (overall + np.concatenate(moves)).clip(0, 1)


def logged(
    policies: Sequence[Policy], draws: Draws, data: Trajectories, plan: Plan
) -> list[Logged]:
    """If every draw for every person is too much work, each subsample meets only some draws."""
    model, worlds, heaviest = draws.model, data.schema.worlds, max(map(replays, policies))
    work = len(draws) * int(data.decisions.sum()) * cost(model, heaviest, worlds)
    most = min(_MOST_SUBSAMPLES, len(draws) // 10, len(data) // _FEWEST_PEOPLE)
    count = max(1, min(int(np.ceil(work / plan.work)), most))
    if count > 1:
        shortcut(f"For logged unfairness, each draw met 1 in {count} of the people.")
    # Dealt in order of group and length, so that the subsamples are alike.
    order = np.lexsort((data.lengths, data.world)) if count > 1 else np.arange(len(data))
    subsamples = [order[k::count] for k in range(count)]
    allotted = np.array_split(np.arange(len(draws)), count)
    size = min(
        piece(model, heaviest, worlds), max(1, 20_000_000 // (data.steps * len(model.states)))
    )
    places, tasks = [], list[Task]()
    for k, (subsample, own) in enumerate(zip(subsamples, allotted, strict=True)):
        for who in spans(len(subsample), max(size // 10, 2)):
            people = data.take(subsample[who])
            for which in spans(len(own), size // len(people)):
                places.append((k, subsample[who], which))
                seed = [plan.seed, 2, len(tasks)]
                tasks.append(
                    partial(_piece, policies, draws.take(own[which]), people, plan.shared, seed)
                )
    totals: list[dict[str, list[np.ndarray]]] = [{} for _ in policies]
    by_person = np.zeros((len(policies), len(data), worlds))

    def fold(number: int, results: list[dict[str, np.ndarray]]) -> None:
        k, who, which = places[number]
        for total, personal, sums in zip(totals, by_person, results, strict=True):
            personal[who] += sums.pop("people") / len(allotted[k])
            for key, x in sums.items():
                if key not in total:
                    total[key] = [np.zeros((len(own), *x.shape[1:])) for own in allotted]
                total[key][k][which] += x

    plan.gather(tasks, "Logged unfairness", work / count, fold)
    by_step = [_weights(data)[subsample] @ data.attended[subsample] for subsample in subsamples]
    decisions, found = [x.sum() for x in by_step], []
    for total, personal in zip(totals, by_person, strict=True):
        pairs = _pooled([x.sum(-1) for x in total["halves"]], decisions)
        # Two halves of a subsample differ by just the noise that leaving people out adds.
        worst = pairs.mean(0).argmax()
        split = [
            np.diff(x[:, worst]).var() / max(n, _TINY) ** 2
            for x, n in zip(total["halves"], decisions, strict=True)
        ]
        noise = float(np.sqrt(np.mean(split) * (1 - 1 / count)))
        steps = _pooled(total["steps"], by_step).max(1)
        steps[:, sum(by_step) == 0] = np.nan
        faced = data.attended.sum(1, keepdims=True)
        people_mean = np.divide(
            personal, faced, out=np.full_like(personal, np.nan), where=faced > 0
        )
        actions, barred = (_pooled(total[key], decisions) for key in ("actions", "barred"))
        found.append(Logged(pairs, steps, actions, people_mean, noise, np.minimum(barred, pairs)))
    return found
