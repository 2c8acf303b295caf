"""Logged unfairness: the policy's decisions on each recorded history, in every world.

For worlds w and v it is the mean, over recorded decisions, of the total variation

    ½ Σ_a |π(a | history in w) - π(a | history in v)|,

with past actions as recorded. That extends the measure of Wang et al. (2025) to random policies.
For a policy that gives an arm once and keeps it, it is at least the first decision's.
For a dose it is the probability of a move beyond the margin, in place of the total variation.

Its floor takes the mean over a step's people before the distance, and not after. That is the total
variation between the worlds' action shares, which no way of pairing their histories can go below.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.spatial.distance import squareform

from causalrl._runtime.seeds import Stream, stream
from causalrl.data import Trajectories
from causalrl.engine.layers import FreshNoise, Recorded, Unshared
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.arms import decided_once
from causalrl.evaluation.distances import barred, changes, share_gaps
from causalrl.evaluation.dose_shares import dose_floors, dose_tallies
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.plan import Plan, cost, piece
from causalrl.evaluation.resampling import effective_size
from causalrl.evaluation.sweep import PEOPLE, Sums, Tile, decision_weights, pooled, sweep
from causalrl.model.model import Draws
from causalrl.policies.protocol import Policy, Reading, margin_for, replays
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.runner import PolicyRunner, reads_outcomes
from causalrl.policies.scores import Score


@dataclass(frozen=True)
class Disagreement:
    """How a policy's answers differ between worlds, on recorded histories or in simulation."""

    unfairness: Estimate
    """The mean total variation for each draw's worst pair of worlds."""
    own: Estimate
    """The same, apart from eligibility."""
    steps: np.ndarray
    """The total variation for each step's worst pair: (draw, step)."""
    headcounts: np.ndarray
    """How many equally weighted people each step's figure rests on: (step,)."""


@dataclass(frozen=True)
class Logged(Disagreement):
    """A policy's averages over the recorded decisions. A step without any is NaN."""

    pairs: np.ndarray
    """The total variation for each pair of worlds: (draw, pair)."""
    barred: np.ndarray
    """The part of each of the `pairs` that is on actions which one of its worlds does not allow."""
    people: np.ndarray
    """The total variation from the own world, over all draws: (person, world)."""
    tallies: Sums
    """Each action's share were everyone in each world, (draw, world, action), under 'actions'; and
    the means that a `Reading` asked for."""
    dilution: float
    """By what factor the repeats of a kept arm would have lowered the figures."""
    floor: Estimate
    """The total variation between the worlds' action shares, step by step, for each draw's worst
    pair. A score's is that of its flags, at the worst threshold. It is 0 unless asked for."""
    shifts: np.ndarray | None
    """For a dose, its mean move between each pair of worlds: (draw, pair)."""
    from_real: Estimate
    """With a numeric attribute, unfairness between the real world and each draw's worst other."""


def _halves(seed: int, draws: int, tile: Tile) -> np.ndarray:
    """Which of two random halves each of a tile's people is in: (1 or draw, person, half), one-hot.

    Each of the pass's `draws` has its own halves, so a gap that may be chance has draws near 0.
    But subsamples are pooled over their draws, so in those the halves must stay the same.
    """
    pooling = tile.met < draws
    rng = stream(seed, Stream.FLOOR_HALVES, tile.members[0], 0 if pooling else tile.positions[0])
    return np.eye(2)[rng.integers(2, size=(1 if pooling else len(tile.draws), len(tile.data)))]


def _shares(policy: Policy, answers: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weight that goes to each action, or to each of a score's flags, at one step.

    From `answers`, (answer, draw, world, person), and `weights`, (draw, person, half), to
    (draw, half, world, answer).
    """
    chosen = policy.flags(answers) if isinstance(policy, Score) else answers
    return (chosen @ weights).transpose(1, 3, 2, 0)


def _floors(
    policy: Policy, shares: np.ndarray, weights: np.ndarray, first: int | None
) -> np.ndarray:
    """The floor for each pair of worlds, (draw, pair), from the arguments of `share_gaps`.

    `first` is the step at which the policy gives an arm that it then keeps, if it does.
    """
    gaps = share_gaps(shares, weights)
    if isinstance(policy, Score):
        return gaps.max(-1)
    floors = gaps.sum(-1) / 2
    if first is None:
        return floors
    return np.maximum(floors, _floors(policy, shares[..., [first]], np.ones(1), None))


def _sums(
    policies: Sequence[Policy],
    shared: float,
    order: tuple,
    gaps: bool,
    split: Callable[[Tile], np.ndarray] | None,
    tile: Tile,
    rng: np.random.Generator,
) -> list[Sums]:
    """Each policy's sums over a tile's decisions. `shared` and `order` are the plan's.

    `split` gives the tile's `_halves`, if the floor is wanted.
    """
    data = tile.data
    schema = data.schema
    pairs = schema.worlds * (schema.worlds - 1) // 2
    pair_numbers = squareform(np.arange(pairs) + 1)[data.world]  # The own world is 0.
    # With a numeric attribute the real world is put first, and its pairs come before the others.
    real = schema.worlds if schema.graded else 0
    if real:
        pair_numbers = np.tile(np.arange(1, 1 + real), (len(data), 1))
    totals = [
        {
            "steps": np.zeros((len(tile.draws), pairs, data.steps)),
            PEOPLE: np.zeros(pair_numbers.shape),
        }
        for _ in policies
    ]
    # An even choice among the actions shows which are allowed, just as the policies are told.
    restricted = schema.allowed and not isinstance(policies[0], Reading)
    runner = PolicyRunner(
        [*policies, ConstantPolicy.even(schema)] if restricted else policies, data, gaps=gaps
    )
    worlds = Worlds.of(tile.draws, data)
    worlds.order = order or worlds.order
    layers = Recorded(tile.records(rng)), FreshNoise(rng), Unshared(shared, rng)
    outcomes = reads_outcomes(policies, worlds.model)
    all_weights = decision_weights(data)
    halves = split(tile) if split else None
    for step in run(worlds, layers, data.lengths.clip(max=data.horizon), outcomes=outcomes):
        people = worlds.people
        weights = all_weights[people, step]
        answers = runner.everywhere(worlds, exact=True)
        by_half = None if halves is None else halves.take(people, 1) * weights[:, None]
        for k, (policy, sums) in enumerate(zip(policies, totals, strict=True)):
            probabilities = answers[k]
            compared = runner.after_real(worlds, k, probabilities) if real else probabilities
            every, *shifts = changes(compared, margin_for(policy, schema))
            moved = every[:, real:]
            sums["steps"][..., step] = moved @ weights
            by_pair = np.vstack([np.zeros(len(people)), every.sum(0) * data.attended[people, step]])
            sums[PEOPLE][people] += (
                np.take_along_axis(by_pair.T, pair_numbers[people], 1) / tile.met
            )
            if by_half is not None and not shifts:
                shares = _shares(policy, probabilities.numpy(), by_half)
                if "shares" not in sums:
                    sums["shares"] = np.zeros((len(tile.draws), *shares.shape[1:], data.steps))
                sums["shares"][..., step] = shares
            now = {"odd less even": moved @ np.where(people % 2, weights, -weights)}
            if shifts:
                now["shifts"] = shifts[0][:, real:] @ weights
                now |= dose_tallies(probabilities.numpy(), weights, schema.action_column)
            else:
                now["actions"] = (probabilities.numpy() @ weights).transpose(1, 2, 0)
            if real:
                now["from real"] = every[:, :real] @ weights
            if restricted:
                now["barred"] = barred(probabilities, answers[-1]) @ weights
            if isinstance(policy, Reading):
                now |= policy.tallies(probabilities.numpy(), weights)
            sums |= {key: sums.get(key, 0) + now[key] for key in now}
    return totals


def _averages(policy: Policy, sums: Sums, weights: np.ndarray, data: Trajectories) -> Logged:
    """A policy's figures from its sums, and the decisions' `weights`: (subsample, step)."""
    most = np.inf if isinstance(policy, Reading) else 1
    decisions = weights.sum(1)
    pairs = pooled(sums["steps"].sum(-1), decisions).clip(0, most)
    by_step = pooled(sums.pop("steps"), weights).clip(0, most)
    # Two halves of a subsample differ by just the noise that leaving people out adds.
    halves = np.array_split(sums.pop("odd less even")[:, pairs.mean(0).argmax()], len(weights))
    variances = [gaps.var() for gaps in halves] / decisions.clip(min=1e-100) ** 2
    dilution = 1.0
    first = decided_once(policy, data)
    if first is not None and pairs.any():
        diluted = pairs.max(1).mean()
        pairs = np.maximum(pairs, by_step[..., first])
        dilution = pairs.max(1).mean() / diluted
    floors = np.zeros(pairs.shape)
    if "shares" in sums:
        floors = _floors(policy, pooled(sums.pop("shares"), weights), weights.sum(0), first)
    faced = data.attended.sum(1, keepdims=True)
    people = dilution * sums.pop(PEOPLE) / np.where(faced, faced, np.nan)
    tallies = {key: pooled(sums[key], decisions) for key in sums}
    if "at most" in tallies:
        floors = dose_floors(tallies.pop("at most"))
    forced = np.clip(dilution * tallies.get("barred", 0), 0, pairs)
    noise = float(dilution * np.sqrt(variances.mean() * (1 - 1 / len(weights))))
    # Pooling and rounding could take the floor just past the share of decisions that change.
    if isinstance(policy, Score):
        floor = Estimate(floors.clip(0, tallies["changed"].max(1).clip(0, 1)).max(1))
    else:
        floor = Estimate(floors.clip(0, pairs).max(1), noise)
    return Logged(
        Estimate(pairs.max(1), noise),
        Estimate((pairs - forced).max(1), noise),
        np.where(weights.any(0), by_step.max(1), np.nan),
        effective_size(decision_weights(data).T),
        pairs,
        forced,
        people.clip(max=most),
        tallies,
        dilution,
        floor,
        dilution * tallies.pop("shifts").clip(min=0) if "shifts" in tallies else None,
        Estimate((dilution * tallies.pop("from real", 0 * pairs)).clip(0, most).max(1)),
    )


def logged(
    policies: Sequence[Policy],
    draws: Draws,
    data: Trajectories,
    plan: Plan,
    gaps: bool = True,
    *,
    floor: bool = False,
) -> list[Logged]:
    """Each policy's logged unfairness, from one pass in which all meet the same counterfactuals.

    Without `gaps`, the policies are shown imputed values where the records are blank. With
    `floor`, that is measured too.
    """
    load = draws.model, max(map(replays, policies)), data.schema.worlds
    split = partial(_halves, plan.seed, len(draws)) if floor else None
    measure = partial(_sums, policies, plan.shared, plan.order, gaps, split)
    totals, weights = sweep(
        measure, policies, draws, data, plan, "Logged unfairness", cost(*load), piece(*load)
    )
    return [_averages(x, sums, weights, data) for x, sums in zip(policies, totals, strict=True)]
