"""Where the data have evidence for an action."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.data import Trajectories
from causalrl.errors import DataError, warn
from causalrl.qlearning.basis import Basis, Expansion
from causalrl.qlearning.positivity import PositivityViolation
from causalrl.qlearning.transitions import Transitions

_MOST_ROWS = 50_000
_RARE, _ENOUGH = 0.02, 50
_NEVER = -50.0


def _as_seen(rows: Transitions, care: np.ndarray) -> Expansion:
    """Logits of E[P(action | its parents) | features]: the care, by what the Q function reads.

    It is a multinomial logistic regression whose outcomes are the care's probabilities (Papke and
    Wooldridge 1996).
    """
    actions, count = care.shape[-1], min(len(rows.now), most := allowance(_MOST_ROWS))
    picked = np.random.default_rng(0).permutation(len(rows.now))[: most // actions]
    if len(picked) < len(rows.now) // rows.copies:
        shortcut(f"The guard was learnt from {len(picked):,} decisions.")
    states, probabilities = (
        rows.states[:, rows.now[picked]],
        care[rows.person[picked], rows.step[picked]],
    )
    basis = Basis.of(states, 60, "the guard", rows.person[picked], linear=True)
    weights, (row, action) = np.zeros((actions, len(basis.kinds))), np.nonzero(probabilities)
    seen = np.unique(action)
    weights[:, 0] = np.log(probabilities.mean(0).clip(min=np.exp(_NEVER)))
    if len(seen) > 1 and len(basis.axes):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # Care may be deterministic.
            fitted = LogisticRegression(max_iter=200).fit(
                basis(states)[1:].T[row], action, probabilities[row, action] * count / len(picked)
            )
        weights[seen] = 0
        weights[seen[-len(fitted.coef_) :]] = np.c_[fitted.intercept_, fitted.coef_]
    return Expansion(basis, weights)


def rarity(decisions: int) -> float:
    """The logging probability below which an action is thought to lack evidence."""
    return min(_RARE, _ENOUGH / decisions)


@dataclass(frozen=True)
class Care:
    """What the guard is made from."""

    probabilities: np.ndarray
    """The logged care's probabilities: (person, step, action)."""
    violations: Sequence[PositivityViolation]


@dataclass(frozen=True)
class SupportConstraint:
    """Rules out actions that were hardly ever taken in states like this one.

    It reads what the Q function reads, so a fair policy's guard is the same in every world.
    """

    logits: Expansion | None
    """None if they would rule out nothing in the data."""
    threshold: float
    violations: Sequence[PositivityViolation] = ()

    @classmethod
    def of(cls, rows: Transitions, data: Trajectories, care: Care) -> SupportConstraint | None:
        if data.schema.decides:  # An action that merely stands says nothing of the care.
            rows = rows.take(data.exists(str(data.schema.action))[rows.step])
        logits = _as_seen(rows, care.probabilities)
        untried = _untried(data)
        logits.weights[untried] = 0
        logits.weights[untried, 0] = 20 * _NEVER
        guard = cls(logits, rarity(len(rows.now) // rows.copies), care.violations)
        if guard.objections(rows.states, None).any():
            return guard
        return replace(guard, logits=None) if care.violations else None

    def objections(self, states: np.ndarray, violations: np.ndarray | None) -> np.ndarray:
        """(action, state): 1 where an action is rare, and 2 more where it enters a void."""
        found = np.zeros((1, 1), np.int8) if violations is None else 2 * violations.astype(np.int8)
        if self.logits is None:
            return found
        probabilities = special.softmax(self.logits(states), 0)
        return found + (probabilities < np.minimum(self.threshold, probabilities.max(0)))


def permitted(objections: np.ndarray | None, choices: np.ndarray | None) -> np.ndarray | None:
    """Among the allowed `choices`, those with the fewest objections. Actions come first."""
    if choices is None and objections is None:
        return None
    counts = np.where(
        True if choices is None else choices, 0 if objections is None else objections, 9
    )
    return counts == counts.min(0)


def _untried(data: Trajectories) -> np.ndarray:
    """The actions that some group never got, though chance alone would have given it several."""
    schema, taken = data.schema, data.taken
    person, step = np.nonzero(data.decided & ~np.isnan(taken))
    counts = np.zeros((schema.worlds, len(schema.actions)))
    np.add.at(counts, (data.world[person], taken[person, step].astype(int)), 1)
    probabilities = np.repeat(counts.sum(1, keepdims=True), len(schema.actions), 1)
    if schema.allowed:  # Only where an action existed could it have been given.
        np.add.at(probabilities := 0 * counts, data.world[person], data.allowed()[person, step])
    withheld = (counts == 0) & (
        probabilities * counts.sum(0) / probabilities.sum(0).clip(min=1) >= 5
    )
    untried = withheld.any(0) | (counts.sum(0) == 0)
    if untried.all():
        raise DataError(
            "No action was given to every group, so the records cannot tell what an action does "
            "from what the group does. Train on data in which groups overlap, or pass guard=False "
            "to learn a policy on the model's word."
        )
    for world, action in zip(*np.nonzero(withheld), strict=True):
        warn(
            f"The group {schema.world_names[world]!r} never got the action "
            f"{schema.actions[action]!r}, "
            "so the policy gives it to nobody. Pass guard=False to allow it on the model's word."
        )
    return untried
