"""The support constraint: a policy may take an action only where the data have evidence for it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.checks import (
    DOSE_SUPPORT_TAIL,
    SUPPORT_COUNT,
    SUPPORT_PROBABILITY,
    WITHHELD_EXPECTED_COUNT,
)
from causalrl.constants.work import MAX_SUPPORT_ROWS, MAX_SUPPORT_TERMS
from causalrl.data import Trajectories
from causalrl.errors import DataError, listing, warn
from causalrl.qlearning.positivity import PositivityViolation
from causalrl.qlearning.regression.basis import Basis, Expansion
from causalrl.qlearning.transitions import Transitions

_NEVER = -50.0
"""The logit of an action that has no probability."""


@dataclass(frozen=True)
class SupportConstraint:
    """Rules out actions that were hardly ever taken in states like this one.

    It reads what the Q function reads, so a fair policy's constraint is the same in every world.
    """

    logits: Expansion | None
    """The behaviour policy's. None if they would rule out nothing in the data."""
    threshold: float
    """The probability below which an action is rare."""
    violations: Sequence[PositivityViolation] = ()

    def objections(self, states: np.ndarray, violations: np.ndarray | None) -> np.ndarray:
        """(action, state): 1 where an action is rare, and 2 more where it enters a violation."""
        counts = np.zeros((1, 1), np.int8) if violations is None else np.int8(2) * violations
        if self.logits is None:
            return counts
        probabilities = special.softmax(self.logits(states), 0)
        return counts + (probabilities < np.minimum(self.threshold, probabilities.max(0)))


@dataclass(frozen=True)
class DoseSupport(SupportConstraint):
    """Rules out doses beyond those that the behaviour policy gave in states like this one."""

    bounds: Expansion = field(kw_only=True)
    """Its lowest and its highest dose, but for the `threshold` in each tail."""
    doses: np.ndarray = field(kw_only=True)
    """The candidates, with infinity for one that the records do not hold."""

    def objections(self, states: np.ndarray, violations: np.ndarray | None) -> np.ndarray:
        """(action, state): 1 beyond the bounds. If no dose is within them, the nearest counts."""
        low, high = self.bounds(states)
        beyond = np.maximum(low - self.doses[:, None], self.doses[:, None] - high)
        return (beyond > beyond.min(0).clip(min=0)).view(np.int8)


def permitted(objections: np.ndarray | None, choices: np.ndarray | None) -> np.ndarray | None:
    """Among the allowed `choices`, those with the fewest objections. Actions are the first axis."""
    if objections is None:
        return None if choices is None else choices | ~choices.any(0)
    if choices is not None:
        objections = np.where(choices, objections, 9)
    return objections == objections.min(0)


def _behaviour_logits(rows: Transitions, propensities: np.ndarray) -> Expansion:
    """Logits of E[P(action | its parents) | features]: the behaviour, by what the Q function reads.

    It is a multinomial logistic regression whose outcomes are the `propensities`, (person, step,
    action) (Papke and Wooldridge 1996).
    """
    actions = propensities.shape[-1]
    count = len(rows.now)
    most = allowance(MAX_SUPPORT_ROWS)
    picked = np.random.default_rng(0).permutation(count)[: most // actions]
    if len(picked) < count // rows.copies:
        shortcut(f"The guard was learnt from {len(picked):,} decisions.")
    states = rows.states[:, rows.now[picked]]
    person = rows.person[picked]
    outcomes = propensities[person, rows.step[picked]]
    basis = Basis.of(states, MAX_SUPPORT_TERMS, "the guard", person, linear=True)
    weights = np.zeros((actions, len(basis.kinds)))
    weights[:, 0] = np.log(outcomes.mean(0).clip(np.exp(_NEVER)))
    row, action = np.nonzero(outcomes)
    seen = np.unique(action)
    if len(seen) > 1 and len(basis.axes):
        row_weights = outcomes[row, action] * min(count, most) / len(picked)
        # The behaviour policy may be deterministic.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit = LogisticRegression(max_iter=200).fit(
                basis(states)[1:].T[row], action, row_weights
            )
        weights[seen] = 0
        weights[seen[-len(fit.coef_) :]] = np.c_[fit.intercept_, fit.coef_]
    return Expansion(basis, weights)


def _dose_bounds(rows: Transitions, ranges: np.ndarray, world: np.ndarray) -> Expansion:
    """The behaviour policy's `ranges`, (person, step, 2), regressed on what Q reads.

    Each group has its own offsets, and the bounds are those that hold in every group.
    """
    picked = np.random.default_rng(0).permutation(len(rows.now))[: allowance(MAX_SUPPORT_ROWS)]
    states = rows.states[:, rows.now[picked]]
    person = rows.person[picked]
    basis = Basis.of(states, MAX_SUPPORT_TERMS, "the guard", person)
    groups = np.unique(world[person])[:, None] == world[person]
    terms = np.vstack([basis(states), groups])
    penalties = np.r_[np.array([1e-6, 1e-2, 1.0, 1.0])[basis.kinds], np.full(len(groups), 10.0)]
    moments = terms @ ranges[person, rows.step[picked]]
    fitted = np.linalg.solve(terms @ terms.T + np.diag(penalties), moments).T
    weights, (lows, highs) = np.split(fitted, [len(basis.kinds)], 1)
    weights[:, 0] += lows.max(), highs.min()
    return Expansion(basis, weights.copy())


def _withheld_labels(data: Trajectories, recorded: np.ndarray) -> np.ndarray:
    """The actions that a group never got, though chance would have given it: (world, action)."""
    schema = data.schema
    world = data.world[np.nonzero(recorded)[0]]
    given, offered = np.zeros((2, schema.worlds, len(schema.actions)))
    np.add.at(given, (world, data.taken[recorded].astype(int)), 1)
    np.add.at(offered, world, data.allowed()[recorded])
    expected = offered * given.sum(0) / offered.sum(0).clip(1)
    return (given == 0) & (expected >= WITHHELD_EXPECTED_COUNT)


def _withheld_doses(data: Trajectories, recorded: np.ndarray) -> np.ndarray:
    """The same for the doses beyond all of a group's. It counts people, who keep to a dose."""
    column = data.schema.action_column
    members = np.eye(data.schema.worlds)[:, data.world] * recorded.any(1)
    withheld = np.zeros((len(members), len(column.marks)), bool)
    for side in -1, 1:
        furthest = np.where(recorded, side * data.taken, -np.inf).max(1)
        reached = members @ (furthest[:, None] > side * column.values - column.resolution)
        expected = np.outer(members.sum(1), reached.sum(0)) / members.sum().clip(1)
        telling = (reached == 0) & (expected >= WITHHELD_EXPECTED_COUNT)
        withheld |= (reached == 0) & telling.any(1, keepdims=True)
    return withheld


def _untried(data: Trajectories) -> np.ndarray:
    """The actions that nobody got, or that were withheld from some group."""
    schema = data.schema
    recorded = data.decided & ~np.isnan(data.taken)
    withheld = (_withheld_doses if schema.dosed else _withheld_labels)(data, recorded)
    given = schema.action_column.near(np.unique(data.taken[recorded])).sum(0)
    if schema.dosed and not given.any():
        raise DataError(
            f"The records hold no dose near any of {listing(schema.actions)}. Give other doses=, "
            "or pass guard=False to learn a policy on the model's word."
        )
    untried = withheld.any(0) | (given == 0)
    if untried.all():
        raise DataError(
            "No action was given to every group, so the records cannot tell what an action does "
            "from what the group does. Train on data in which groups overlap, or pass guard=False "
            "to learn a policy on the model's word."
        )
    for group in np.flatnonzero(withheld.any(1)):
        warn(
            f"The group {schema.world_names[group]!r} never got the "
            f"{'dose' if schema.dosed else 'action'} "
            f"{listing(compress(schema.actions, withheld[group]))}, so the policy gives it to "
            "nobody. Pass guard=False to allow it on the model's word."
        )
    return untried


def support_constraint(
    rows: Transitions,
    data: Trajectories,
    violations: Sequence[PositivityViolation],
    behaviour: np.ndarray,
) -> SupportConstraint | None:
    """The constraint for these transitions' states, or None if it would rule nothing out.

    `behaviour` is, by (person, step), the propensities or the range of the dose.
    """
    if data.schema.decides:  # An action that merely stands says nothing of the behaviour policy.
        rows = rows.take(data.decided[rows.person, rows.step])
    untried = _untried(data)
    if data.schema.dosed:
        column = data.schema.action_column
        # A bound that stands on a recorded dose must not lose it to the regression's error.
        ranges = behaviour + np.array([-0.5, 0.5]) * column.resolution
        bounds = _dose_bounds(rows, ranges, data.world)
        doses = np.where(untried, np.inf, column.values)
        return DoseSupport(None, DOSE_SUPPORT_TAIL, bounds=bounds, doses=doses)
    logits = _behaviour_logits(rows, behaviour)
    logits.weights[untried] = 0
    logits.weights[untried, 0] = 20 * _NEVER
    threshold = min(SUPPORT_PROBABILITY, SUPPORT_COUNT / (len(rows.now) // rows.copies))
    constraint = SupportConstraint(logits, threshold, violations)
    if constraint.objections(rows.states, None).any():
        return constraint
    return replace(constraint, logits=None) if violations else None
