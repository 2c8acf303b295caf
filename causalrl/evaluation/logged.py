"""Logged unfairness: the policy's decisions on each recorded history, in every world."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from causalrl.counterfactuals.step import in_order
from causalrl.counterfactuals.walk import walk
from causalrl.data import Trajectories
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.plan import Plan, Task, cost, distances, piece, spans
from causalrl.inference.imputation import complete
from causalrl.policies.base import Policy
from causalrl.policies.visit import Memory, remembered, visit_of, visits
from causalrl.scm.model import Draws

_MOST_PANELS, _FEWEST_PEOPLE = 20, 60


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

    @property
    def unfairness(self) -> Estimate:
        return Estimate(self.pairs.max(1), self.noise)


def _piece(
    policies: Sequence[Policy], draws: Draws, data: Trajectories, shared: float, seed: list[int]
) -> list[dict[str, np.ndarray]]:
    """Sums over these people, for each policy."""
    rng, schema, count = np.random.default_rng(seed), data.schema, len(draws)
    pairs = schema.worlds * (schema.worlds - 1) // 2
    shapes = {
        "steps": (count, pairs, data.steps),
        "halves": (count, pairs, 2),
        "actions": (count, schema.worlds, len(schema.actions)),
        "people": (len(data), schema.worlds),
    }
    sums = [{key: np.zeros(shape) for key, shape in shapes.items()} for _ in policies]
    pair_of = np.zeros((schema.worlds,) * 2, int)
    pair_of[np.triu_indices(schema.worlds, 1)] = np.arange(1, pairs + 1)
    pair_of += pair_of.T
    real: list[Memory] = [None] * len(policies)
    imagined: list[Memory] = [None] * len(policies)
    moments = walk(draws, complete(draws, data, rng), rng, outcomes=False, shared=shared)
    for moment, (people, kept, recorded) in zip(moments, visits(data), strict=True):
        scene, decides = moment.scene, data.attended[people, moment.step]
        if moment.step == data.horizon:
            break
        # The real history is the same in every draw, so the policy is asked about it once.
        visit = visit_of(scene, moment.step, recorded.ids, count, others=True, like=recorded)
        repeated = None if kept is None else np.tile(kept, count * scene.slots)
        halves = np.c_[people % 2 == 0, people % 2 == 1] * decides[:, None] * 1.0
        for k, policy in enumerate(policies):
            own, real[k] = policy._ask(recorded, remembered(real[k], kept))
            others, imagined[k] = policy._ask(visit, remembered(imagined[k], repeated))
            worlds = in_order(
                torch.from_numpy(own.T)[:, None, None],
                torch.from_numpy(others.T.reshape(-1, count, scene.slots, len(people))),
                scene.world,
            )
            gaps = distances(worlds).numpy()
            sums[k]["halves"] += (split := gaps @ halves)
            sums[k]["steps"][..., moment.step] = split.sum(-1)
            sums[k]["actions"] += (worlds.numpy() @ (decides * 1.0)).transpose(1, 2, 0)
            by_pair = np.vstack([np.zeros(len(people)), gaps.sum(0) * decides]).T
            sums[k]["people"][people] += np.take_along_axis(by_pair, pair_of[data.world[people]], 1)
    return sums


def _pooled(sums: Sequence[np.ndarray], counts: Sequence[np.ndarray]) -> np.ndarray:
    """Draws of a mean over everyone, from panels of people who each saw some of the draws.

    A draw is the mean over all panels, plus how far its own panel moved from its own mean. Who
    happens to be in a panel then adds no spread.
    """
    total = np.maximum(sum(counts), 1)
    if len(sums) == 1:
        return sums[0] / total
    overall = sum(x.mean(0) for x in sums) / total
    moves = [
        (x - x.mean(0)) / np.maximum(n, 1) * np.sqrt(len(x) / (len(x) - 1))
        for x, n in zip(sums, counts, strict=True)
    ]
    return (overall + np.concatenate(moves)).clip(0, 1)


def logged(
    policies: Sequence[Policy], draws: Draws, data: Trajectories, plan: Plan
) -> list[Logged]:
    """If every draw for every person is too much work, people and draws are dealt into panels."""
    model, worlds = draws.model, data.schema.worlds
    work = len(draws) * int(data.decisions.sum()) * cost(model, policies, worlds)
    count = int(
        max(
            1,
            min(
                np.ceil(work / plan.work),
                _MOST_PANELS,
                len(draws) // 10,
                len(data) // _FEWEST_PEOPLE,
            ),
        )
    )
    # Dealt in order of group and length, so that the panels are alike.
    order = np.lexsort((data.lengths, data.world)) if count > 1 else np.arange(len(data))
    panels = [order[k::count] for k in range(count)]
    hands = np.array_split(np.arange(len(draws)), count)
    size = min(
        piece(model, policies, worlds), max(1, 20_000_000 // (data.steps * len(model.states)))
    )
    places, tasks = [], list[Task]()
    for k, (panel, hand) in enumerate(zip(panels, hands, strict=True)):
        for who in spans(len(panel), max(size // 10, 2)):
            people = data.take(panel[who])
            for which in spans(len(hand), size // len(people)):
                places.append((k, panel[who], which))
                seed = [plan.seed, 2, len(tasks)]
                tasks.append(
                    partial(_piece, policies, draws.take(hand[which]), people, plan.shared, seed)
                )
    totals: list[dict[str, list[np.ndarray]]] = [{} for _ in policies]
    by_person = np.zeros((len(policies), len(data), worlds))

    def fold(number: int, results: list[dict[str, np.ndarray]]) -> None:
        k, who, which = places[number]
        for total, personal, sums in zip(totals, by_person, results, strict=True):
            personal[who] += sums.pop("people") / len(hands[k])
            for key, x in sums.items():
                if key not in total:
                    total[key] = [np.zeros((len(hand), *x.shape[1:])) for hand in hands]
                total[key][k][which] += x

    plan.gather(tasks, "Logged unfairness", work / count, fold)
    by_step = [data.attended[panel].sum(0) for panel in panels]
    decisions, found = [x.sum() for x in by_step], []
    for total, personal in zip(totals, by_person, strict=True):
        pairs = _pooled([x.sum(-1) for x in total["halves"]], decisions)
        # Two halves of a panel differ by just the noise that leaving people out adds.
        worst = pairs.mean(0).argmax()
        split = [
            np.diff(x[:, worst]).var() / max(n, 1) ** 2
            for x, n in zip(total["halves"], decisions, strict=True)
        ]
        noise = float(np.sqrt(np.mean(split) * (1 - 1 / count)))
        steps = _pooled(total["steps"], by_step).max(1)
        steps[:, sum(by_step) == 0] = np.nan
        faced = data.attended.sum(1, keepdims=True)
        people_mean = np.divide(
            personal, faced, out=np.full_like(personal, np.nan), where=faced > 0
        )
        found.append(Logged(pairs, steps, _pooled(total["actions"], decisions), people_mean, noise))
    return found
