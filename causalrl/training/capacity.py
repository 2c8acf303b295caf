"""Limits on actions' shares, met by prices (Luedtke and van der Laan 2016).

The policy takes the action with the best score less price. A simulated population is followed
step by step, and at each the prices are raised from zero until every share is within its limit.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
from scipy import optimize, special

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import shortcut
from causalrl.data import Schema, Trajectories
from causalrl.engine.layers import Decide, FreshNoise
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.errors import CausalRLError, listing
from causalrl.evaluation.deployed import ValueDefinition
from causalrl.evaluation.people import WithBlanks, people_like
from causalrl.evaluation.plan import Plan, cost
from causalrl.model.model import Draws
from causalrl.policies.visit import Memory
from causalrl.qlearning.greedy import CapacityConstraint, Greedy
from causalrl.qlearning.smooth import Smooth

_PEOPLE, _FEWEST, _DRAWS = 8_000, 1_000, 40
_SOFTNESS, _SLACK = 0.015, 0.005
_PRECISION = {"ftol": 0, "gtol": 1e-4, "maxls": 60}
_LEFT = 50  # With fewer people than this, a step keeps the prices of the one before.


def limits_of(capacity: Any, schema: Schema) -> np.ndarray:
    """Each action's largest share."""
    example = f"such as {{{schema.actions[-1]!r}: 0.2}}"
    if not isinstance(capacity, Mapping) or not capacity:
        raise CausalRLError(f"capacity gives the largest share for some actions, {example}.")
    limits, column = np.ones(len(schema.actions)), schema.action_column
    for action, share in capacity.items():
        if not isinstance(share, Real) or not 0 <= float(share) <= 1:
            raise CausalRLError(f"A capacity is a share from 0 to 1, {example}, not {share!r}.")
        try:
            limits[int(column.encode_one(action))] = share
        except (CausalRLError, ValueError) as error:
            raise CausalRLError(
                f"capacity names {action!r}, but the actions are {listing(schema.actions, 30)}."
            ) from error
    if limits.sum() < 1 - 1e-9:
        raise CausalRLError(
            f"The capacities add up to {limits.sum():g}, but everyone needs an action. Raise one."
        )
    return limits


def _prices(scores: np.ndarray, weights: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """The multipliers p ≥ 0 that minimise Σ weight * logsumexp(scores - p) + p · limits, for scores
    that are (action, row). Its slope is each action's limit less its share."""

    def dual(prices: np.ndarray) -> tuple[float, np.ndarray]:
        totals = special.logsumexp(priced := scores - prices[:, None], 0)
        return totals @ weights + prices @ limits, limits - np.exp(priced - totals) @ weights

    highest = len(limits) * (np.ptp(scores[np.isfinite(scores)]) + 40)
    bounds = [(0, highest * (limit < 1)) for limit in limits]
    return optimize.minimize(dual, 0 * limits, jac=True, bounds=bounds, options=_PRECISION).x


@dataclass(frozen=True)
class _DualSolver(Decide):
    """Decides as the policy would, once this step's prices have been set."""

    policy: Greedy
    limits: np.ndarray
    asked: WithBlanks
    weights: np.ndarray
    """(draw, person), and 0 for those whose process has ended."""
    prices: list[np.ndarray] = field(default_factory=list)
    counts: list[np.ndarray] = field(default_factory=list)
    memories: list[Memory] = field(default_factory=lambda: [None])
    softness: list[float] = field(default_factory=list)

    def _softness(self, scores: np.ndarray) -> float:
        """In the scores' own units, whatever those of the reward."""
        if isinstance(self.policy, Smooth):
            return 1.0
        gaps, finite = scores.max(0) - scores, np.isfinite(scores)
        usual = gaps[finite & (finite.sum(0) > 1)].sum() / max((finite.sum(0) - 1).sum(), 1)
        least = 1e-6 * (np.abs(scores[finite]).max() or 1)  # All may be tied.
        return float(max(_SOFTNESS * usual, least))

    def probabilities(self, worlds: Worlds) -> np.ndarray:
        visit = self.asked.visit(worlds, others=False)
        scores, sample, self.memories[0] = self.policy.scores(visit, self.memories[0])
        people, schema = self.weights.ravel(), worlds.schema
        decides = schema.decides_at(worlds.step)
        mixed = self.policy.dilution
        lot = mixed.probabilities(np.isfinite(scores)) if mixed else np.zeros(scores.shape)
        if not decides:  # The action stands, so there is nothing to ration.
            self.softness.append(1.0)
            self.prices.append(np.zeros(len(self.limits)))
        elif not any(x.any() for x in self.counts) or np.count_nonzero(people) >= _LEFT:
            self.softness.append(unit := self._softness(scores))
            rows = people * (
                np.ones(scores.shape[1:]) if sample.weights is None else sample.weights
            )
            rows = rows / rows.sum()
            left = np.where(self.limits < 1, self.limits - (lot * rows).sum((1, 2)), 1)
            flat = (scores - scores.max(0)).reshape(len(scores), -1) / unit
            self.prices.append(unit * _prices(flat, (rows * (1 - lot.sum(0))).ravel(), left))
        priced = (scores - self.prices[-1][:, None, None]) / self.softness[-1]
        probabilities = sample.average(lot + (1 - lot.sum(0)) * special.softmax(priced, 0))
        self.counts.append(probabilities @ people * decides)
        return probabilities.T.reshape(*self.weights.shape, -1)


def rationed(
    policy: Greedy,
    limits: np.ndarray,
    draws: Draws,
    data: Trajectories,
    goal: ValueDefinition,
    plan: Plan,
) -> Greedy:
    """The policy, with the prices that keep it within the limits at every step."""
    wanted, each = _PEOPLE * plan.crowd, goal.horizon * cost(draws.model, policy.replays, 1)
    if (people := min(wanted, max(plan.work / each, _FEWEST))) < wanted:
        shortcut(f"The capacity was met in {people:,.0f} simulated people, of {wanted:,.0f}.")
    draws, rng = draws.take(slice(_DRAWS)), stream(plan.seed, Stream.CAPACITY)
    crowd = people_like(data, draws, int(people / len(draws)), plan, mirrored=False)
    worlds = crowd.population.worlds(draws, others=False)
    market = _DualSolver(rng, policy, limits, WithBlanks(policy, crowd), crowd.weights)
    for _ in run(worlds, [market, FreshNoise(rng)], goal.horizon):
        market.weights[worlds.real(data.schema.terminal) > 0] = 0
    counts = np.array(market.counts)
    priced = counts[: len(market.prices)]
    shares = priced / priced.sum(1, keepdims=True).clip(min=1e-300)
    for step, k in zip(*np.nonzero(shares > limits + _SLACK), strict=True):
        raise CausalRLError(
            f"The capacity for {data.schema.actions[k]!r} cannot be met: at step {step}, "
            f"{shares[step, k]:.0%} of people have no other action with room that is allowed and "
            "that the guard lets through. Raise the capacity, or pass guard=False."
        )
    overall = (counts.sum(0) / counts.sum()).tolist()
    capacity_constraint = CapacityConstraint(
        limits.tolist(), np.array(market.prices), market.softness, overall
    )
    return replace(policy, capacity_constraint=capacity_constraint)
