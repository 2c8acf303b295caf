"""Logged unfairness: the policy's decisions on each recorded history, in every world.

For worlds w and v it is the mean, over recorded decisions, of the total variation

    ½ Σ_a |π(a | history in w) - π(a | history in v)|,

with past actions as recorded. That extends the measure of Wang et al. (2025) to random policies.
For a policy that gives an arm once and keeps it, it is at least the first decision's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from causalrl.data import Trajectories
from causalrl.engine.layers import FreshNoise, Recorded, Unshared
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.arms import first_decision, keeps_its_arm
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.plan import Plan, barred, cost, distances, piece
from causalrl.evaluation.sweep import PEOPLE, Sums, Totals, pooled, sweep, weights_of
from causalrl.model.model import Draws
from causalrl.model.records import Records
from causalrl.policies.protocol import Policy, Reading, labels_of, replays
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.runner import PolicyRunner, reads_outcomes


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
    tallies: Mapping[str, np.ndarray]
    """Those that a `Reading` asked for."""
    dilution: float = 1.0
    """By what factor the repeats of a kept arm would have lowered the figures."""

    @property
    def unfairness(self) -> Estimate:
        return Estimate(self.pairs.max(1), self.noise)

    @property
    def own(self) -> Estimate:
        """The unfairness apart from eligibility."""
        return Estimate((self.pairs - self.barred).max(1), self.noise)


def _piece(
    policies: Sequence[Policy],
    shared: float,
    order: tuple[str, ...],
    draws: Draws,
    _: np.ndarray,
    records: Records,
    rng: np.random.Generator,
) -> list[Sums]:
    data, schema, count = records.data, records.data.schema, len(draws)
    pairs = schema.worlds * (schema.worlds - 1) // 2
    shapes = {
        "steps": (count, pairs, data.steps),
        "halves": (count, pairs, 2),
        "barred": (count, pairs),
        "actions": (count, schema.worlds, len(labels_of(policies[0], schema))),
        PEOPLE: (len(data), schema.worlds),
    }
    sums = [{key: np.zeros(shape) for key, shape in shapes.items()} for _ in policies]
    pair_of = np.zeros((schema.worlds,) * 2, int)
    pair_of[np.triu_indices(schema.worlds, 1)] = np.arange(1, pairs + 1)
    pair_of += pair_of.T
    # A lottery among all the actions shows which are allowed, just as the policies are told.
    acting = schema.allowed and not isinstance(policies[0], Reading)
    witness = [ConstantPolicy.even(schema)] if acting else []
    worlds, asked = Worlds.of(draws, data), PolicyRunner([*policies, *witness], data)
    worlds.order = order or worlds.order
    layers = Recorded(records), FreshNoise(rng), Unshared(shared, rng)
    outcomes = reads_outcomes(policies, draws.model)
    for step in run(worlds, layers, data.lengths.clip(max=data.horizon), outcomes=outcomes):
        people = worlds.people
        decides = data.attended[people, step]
        counted, answers = decides * weights_of(data)[people], asked.everywhere(worlds)
        halves = np.c_[people % 2 == 0, people % 2 == 1] * counted[:, None]
        for k, (policy, probabilities) in enumerate(zip(policies, answers, strict=False)):
            more = (
                policy.tallies(probabilities.numpy(), counted)
                if isinstance(policy, Reading)
                else {}
            )
            sums[k] |= {key: sums[k].get(key, 0) + x for key, x in more.items()}
            gaps = distances(probabilities).numpy()
            if witness:
                sums[k]["barred"] += barred(probabilities, answers[-1]) @ counted
            sums[k]["halves"] += (split := gaps @ halves)
            sums[k]["steps"][..., step] = split.sum(-1)
            sums[k]["actions"] += (probabilities.numpy() @ counted).transpose(1, 2, 0)
            by_pair = np.vstack([np.zeros(len(people)), gaps.sum(0) * decides]).T
            sums[k][PEOPLE][people] += np.take_along_axis(by_pair, pair_of[data.world[people]], 1)
    return sums


def _averages(totals: Totals, data: Trajectories, most: float, *, once: bool) -> Logged:
    halves, decisions = totals.sums["halves"], totals.decisions
    pairs = pooled([x.sum(-1) for x in halves], decisions).clip(0, most)
    # Two halves of a subsample differ by just the noise that leaving people out adds.
    worst = pairs.mean(0).argmax()
    split = [
        np.diff(x[:, worst]).var() / np.maximum(n, 1e-100) ** 2
        for x, n in zip(halves, decisions, strict=True)
    ]
    noise = float(np.sqrt(np.mean(split) * (1 - 1 / len(halves))))
    by_step = pooled(totals.sums["steps"], totals.by_step).clip(0, most)
    dilution = 1.0
    if once and pairs.any():
        diluted = pairs.max(1).mean()
        pairs = np.maximum(pairs, by_step[..., first_decision(data)])
        dilution = float(pairs.max(1).mean() / diluted)
    steps = by_step.max(1)
    steps[:, sum(totals.by_step) == 0] = np.nan
    faced = data.attended.sum(1, keepdims=True)
    people = totals.people / np.where(faced > 0, faced, np.nan)
    people = (dilution * people).clip(max=most) if once else people
    tallies = {key: totals.mean(key) for key in totals.sums if key not in ("steps", "halves")}
    forced = (dilution * tallies.pop("barred")).clip(0, pairs)
    actions = tallies.pop("actions")
    return Logged(pairs, steps, actions, people, dilution * noise, forced, tallies, dilution)


def logged(
    policies: Sequence[Policy], draws: Draws, data: Trajectories, plan: Plan
) -> list[Logged]:
    sizes = draws.model, max(map(replays, policies)), data.schema.worlds
    each, label = partial(_piece, policies, plan.shared, plan.order), "Logged unfairness"
    most = np.inf if isinstance(policies[0], Reading) else 1
    found = sweep(
        each,
        draws,
        data,
        plan,
        label,
        cost(*sizes),
        piece(*sizes),
        threads=plan.threaded(draws.model, policies),
    )
    return [
        _averages(totals, data, most, once=keeps_its_arm(policy, data))
        for policy, totals in zip(policies, found, strict=True)
    ]
