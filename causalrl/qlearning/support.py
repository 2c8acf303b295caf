"""The support constraint: a policy may take an action only where the data have evidence for it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.checks import SUPPORT_COUNT, SUPPORT_PROBABILITY, WITHHELD_EXPECTED_COUNT
from causalrl.constants.work import MAX_SUPPORT_ROWS, MAX_SUPPORT_TERMS
from causalrl.data import Trajectories
from causalrl.errors import DataError, warn
from causalrl.qlearning.basis import Basis, Expansion
from causalrl.qlearning.positivity import PositivityViolation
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


def _untried(data: Trajectories) -> np.ndarray:
    """The actions that nobody got, or that some group did not though chance would have given it."""
    schema = data.schema
    recorded = data.decided & ~np.isnan(data.taken)
    world = data.world[np.nonzero(recorded)[0]]
    given, offered = np.zeros((2, schema.worlds, len(schema.actions)))
    np.add.at(given, (world, data.taken[recorded].astype(int)), 1)
    np.add.at(offered, world, data.allowed()[recorded])
    expected = offered * given.sum(0) / offered.sum(0).clip(1)
    withheld = (given == 0) & (expected >= WITHHELD_EXPECTED_COUNT)
    untried = withheld.any(0) | ~given.any(0)
    if untried.all():
        raise DataError(
            "No action was given to every group, so the records cannot tell what an action does "
            "from what the group does. Train on data in which groups overlap, or pass guard=False "
            "to learn a policy on the model's word."
        )
    for group, action in np.argwhere(withheld):
        warn(
            f"The group {schema.world_names[group]!r} never got the action "
            f"{schema.actions[action]!r}, so the policy gives it to nobody. Pass guard=False to "
            "allow it on the model's word."
        )
    return untried


def support_constraint(
    rows: Transitions,
    data: Trajectories,
    violations: Sequence[PositivityViolation],
    propensities: np.ndarray,
) -> SupportConstraint | None:
    """The constraint for these transitions' states, or None if it would rule nothing out."""
    if data.schema.decides:  # An action that merely stands says nothing of the behaviour policy.
        rows = rows.take(data.decided[rows.person, rows.step])
    logits = _behaviour_logits(rows, propensities)
    untried = _untried(data)
    logits.weights[untried] = 0
    logits.weights[untried, 0] = 20 * _NEVER
    threshold = min(SUPPORT_PROBABILITY, SUPPORT_COUNT / (len(rows.now) // rows.copies))
    constraint = SupportConstraint(logits, threshold, violations)
    if constraint.objections(rows.states, None).any():
        return constraint
    return replace(constraint, logits=None) if violations else None
