"""Capacity constraints, met by Lagrange multipliers (Luedtke and van der Laan 2016).

The policy takes the action with the best score less multiplier. A simulated population is followed
step by step, and at each the multipliers are raised from zero until every share is in its limit.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from scipy import optimize, special

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import shortcut
from causalrl.constants.checks import CAPACITY_SLACK, MIN_MULTIPLIER_PEOPLE
from causalrl.constants.work import CAPACITY_DRAWS, CAPACITY_PEOPLE, MIN_CAPACITY_PEOPLE
from causalrl.data import Schema, Trajectories
from causalrl.engine.actions import sample_actions
from causalrl.engine.layers import Decide, FreshNoise
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.errors import CausalRLError, listing
from causalrl.evaluation.deployed import ValueDefinition
from causalrl.evaluation.people import People, WithBlanks, people_like
from causalrl.evaluation.plan import Plan, cost
from causalrl.model.model import Draws
from causalrl.qlearning.greedy import CapacityConstraint, Greedy
from causalrl.qlearning.smooth import Smooth

_SOFTNESS = 0.015
"""The softmax's temperature, as a share of the usual gap to the best score."""

_PRECISION = {"ftol": 0, "gtol": 1e-4, "maxls": 60}


def limits_of(capacity: Any, schema: Schema) -> np.ndarray:
    """Each action's largest share, from the user's `capacity`."""
    example = f"such as {{{schema.actions[-1]!r}: 0.2}}"
    if not isinstance(capacity, Mapping) or not capacity:
        raise CausalRLError(f"capacity gives the largest share for some actions, {example}.")
    limits = np.ones(len(schema.actions))
    for action, share in capacity.items():
        if not isinstance(share, Real) or not 0 <= float(share) <= 1:
            raise CausalRLError(f"A capacity is a share from 0 to 1, {example}, not {share!r}.")
        try:
            limits[schema.action_column.position(action)] = share
        except (CausalRLError, ValueError) as error:
            raise CausalRLError(
                f"capacity names {action!r}, but the actions are {listing(schema.actions, 30)}."
            ) from error
    if limits.sum() < 1 - 1e-9:
        raise CausalRLError(
            f"The capacities add up to {limits.sum():g}, but everyone needs an action. Raise one."
        )
    return limits


def _multipliers(scores: np.ndarray, weights: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """The λ ≥ 0 that minimise the dual, Σ weight * logsumexp(scores - λ) + λ · limits, for scores
    that are (action, row). Its slope is each action's limit less its share."""

    def dual(multipliers: np.ndarray) -> tuple[float, np.ndarray]:
        net = scores - multipliers[:, None]
        totals = special.logsumexp(net, 0)
        return totals @ weights + multipliers @ limits, limits - np.exp(net - totals) @ weights

    highest = len(limits) * (np.ptp(scores[np.isfinite(scores)]) + 40)
    bounds = optimize.Bounds(0, highest * (limits < 1))
    return optimize.minimize(dual, 0 * limits, jac=True, bounds=bounds, options=_PRECISION).x


def _temperature(scores: np.ndarray) -> float:
    """The softness of a greedy policy, in its scores' own units, whatever those of the reward."""
    finite = np.isfinite(scores)
    usual = (scores.max(0) - scores)[finite].sum() / max(finite.sum() - finite[0].size, 1)
    least = 1e-6 * (abs(scores[finite]).max() or 1)  # All may be tied.
    return float(max(_SOFTNESS * usual, least))


class DualSolver(Decide):
    """A layer that decides as the policy would, once it has set this step's multipliers."""

    def __init__(
        self, rng: np.random.Generator, policy: Greedy, limits: np.ndarray, crowd: People
    ) -> None:
        super().__init__(rng)
        self.policy = policy
        self.limits = limits
        self.asked = WithBlanks(policy, crowd)
        self.weights = crowd.weights
        """(draw, person), and 0 once a person's process has ended."""
        self.memory: Any = None
        self.multipliers: list[np.ndarray] = []
        """(step, action). They stop at the last step that enough people reach."""
        self.softness: list[float] = []
        self.counts: list[np.ndarray] = []
        """(step, action): the weight of the people who got each action."""

    def actions(self, worlds: Worlds, uniform: np.ndarray) -> np.ndarray:
        chosen = sample_actions(self._probabilities(worlds)[:, None], uniform)
        return worlds.schema.action_column.values[chosen.astype(int)]

    def _probabilities(self, worlds: Worlds) -> np.ndarray:
        visit = self.asked.visit(worlds, others=False)
        scores, sample, self.memory = self.policy.scores(visit, self.memory)
        # What a dilution gives to the constant policy is fixed. The rest is shared out.
        fixed = np.zeros(scores.shape)
        if self.policy.dilution:
            fixed = self.policy.dilution.probabilities(np.isfinite(scores))
        decides = worlds.schema.decides_at(worlds.step)
        if not decides:  # The action stands, so there is nothing to limit.
            self.softness.append(1.0)
            self.multipliers.append(0 * self.limits)
        elif np.count_nonzero(self.weights) >= MIN_MULTIPLIER_PEOPLE or not np.any(self.counts):
            self._solve(scores, fixed, sample.weights)
        net = (scores - self.multipliers[-1][:, None, None]) / self.softness[-1]
        probabilities = sample.average(fixed + (1 - fixed.sum(0)) * special.softmax(net, 0))
        self.counts.append(probabilities @ self.weights.ravel() * decides)
        return probabilities.T.reshape(*self.weights.shape, -1)

    def _solve(self, scores: np.ndarray, fixed: np.ndarray, particles: np.ndarray | None) -> None:
        """Add this step's multipliers. The `scores` and the `fixed` probabilities are (action,
        particle, person), and `particles` holds the weights of the last two axes, if unequal."""
        free = 1 - fixed.sum(0)
        rows = self.weights.ravel() * (np.ones_like(free) if particles is None else particles)
        rows /= rows.sum()
        left = np.where(self.limits < 1, self.limits - (fixed * rows).sum((1, 2)), 1)
        unit = 1.0 if isinstance(self.policy, Smooth) else _temperature(scores)
        flat = (scores - scores.max(0)).reshape(len(scores), -1) / unit
        self.softness.append(unit)
        self.multipliers.append(unit * _multipliers(flat, np.ravel(rows * free), left))

    def constraint(self, schema: Schema) -> CapacityConstraint:
        """The multipliers that were found. A limit that they could not meet is an error."""
        for step, count in enumerate(self.counts[: len(self.multipliers)]):
            shares = count / max(count.sum(), 1e-300)
            for action in np.flatnonzero(shares > self.limits + CAPACITY_SLACK):
                raise CausalRLError(
                    f"The capacity for {schema.actions[action]!r} cannot be met: at step {step}, "
                    f"{shares[action]:.0%} of people have no other action with room that is "
                    "allowed and that the guard lets through. Raise the capacity, or pass "
                    "guard=False."
                )
        shares = np.sum(self.counts, 0) / np.sum(self.counts)
        return CapacityConstraint(
            self.limits.tolist(), np.array(self.multipliers), self.softness, shares.tolist()
        )


def within_capacity(
    policy: Greedy,
    limits: np.ndarray,
    draws: Draws,
    data: Trajectories,
    goal: ValueDefinition,
    plan: Plan,
) -> Greedy:
    """The policy, with the multipliers that keep it within the limits at every step."""
    wanted = CAPACITY_PEOPLE * plan.crowd
    affordable = plan.work / (goal.horizon * cost(draws.model, policy.replays, 1))
    people = min(wanted, max(affordable, MIN_CAPACITY_PEOPLE))
    if people < wanted:
        shortcut(f"The capacity was met in {people:,.0f} simulated people, of {wanted:,.0f}.")
    draws = draws.take(slice(CAPACITY_DRAWS))
    crowd = people_like(data, draws, int(people / len(draws)), plan, mirrored=False)
    rng = stream(plan.seed, Stream.CAPACITY)
    solver = DualSolver(rng, policy, limits, crowd)
    worlds = crowd.population.worlds(draws, others=False)
    for _ in run(worlds, [solver, FreshNoise(rng)], goal.horizon):
        solver.weights[worlds.real(data.schema.terminal) > 0] = 0
    return replace(policy, capacity_constraint=solver.constraint(data.schema))
