"""Where the data have evidence for an action."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from causalrl.data import Trajectories
from causalrl.errors import warn
from causalrl.policies.basis import Basis, Expansion
from causalrl.policies.transitions import Transitions
from causalrl.shortcuts import allowance, shortcut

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
    states, chances = rows.states[:, rows.now[picked]], care[rows.person[picked], rows.step[picked]]
    basis = Basis.of(states, 60, "the guard", linear=True)
    weights, (row, action) = np.zeros((actions, len(basis.kinds))), np.nonzero(chances)
    seen = np.unique(action)
    weights[:, 0] = np.log(chances.mean(0).clip(min=np.exp(_NEVER)))
    if len(seen) > 1 and len(basis.axes):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # Care may be deterministic.
            fitted = LogisticRegression(max_iter=200).fit(
                basis(states)[1:].T[row], action, chances[row, action] * count / len(picked)
            )
        weights[seen] = 0
        weights[seen[-len(fitted.coef_) :]] = np.c_[fitted.intercept_, fitted.coef_]
    return Expansion(basis, weights)


def rarity(decisions: int) -> float:
    """The logging probability below which an action is thought to lack evidence."""
    return min(_RARE, _ENOUGH / decisions)


@dataclass(frozen=True)
class Guard:
    """Rules out actions that were hardly ever taken in states like this one.

    It reads only what the Q function reads, so a fair policy's guard is the same in every world.
    """

    logits: Expansion
    threshold: float

    @classmethod
    def of(cls, rows: Transitions, data: Trajectories, care: np.ndarray) -> Guard | None:
        """None if it would rule out nothing in the data."""
        logits = _as_seen(rows, care)
        untried = _untried(data)
        logits.weights[untried] = 0
        logits.weights[untried, 0] = 20 * _NEVER
        guard = cls(logits, rarity(len(rows.now) // rows.copies))
        return None if guard.allowed(rows.states).all() else guard

    def allowed(self, states: np.ndarray) -> np.ndarray:
        chances = special.softmax(self.logits(states), 0)
        return chances >= np.minimum(self.threshold, chances.max(0))


def _untried(data: Trajectories) -> np.ndarray:
    """The actions that some group never got, though chance alone would have given it several."""
    schema, taken = data.schema, data.values[str(data.schema.action)]
    person, step = np.nonzero(~np.isnan(taken))
    counts = np.zeros((schema.worlds, len(schema.actions)))
    np.add.at(counts, (data.world[person], taken[person, step].astype(int)), 1)
    withheld = (counts == 0) & (np.outer(counts.sum(1), counts.sum(0)) / counts.sum() >= 5)
    untried = withheld.any(0) | (counts.sum(0) == 0)
    if untried.all():
        warn(
            "No action was given to every group, so what each would do in the other groups is a "
            "guess of the model. Do not rely on this policy without data in which groups overlap."
        )
        return counts.sum(0) == 0
    for world, action in zip(*np.nonzero(withheld), strict=True):
        warn(
            f"The group {schema.world_names[world]!r} never got the action "
            f"{schema.actions[action]!r}, "
            "so the policy gives it to nobody. Pass guard=False to allow it on the model's word."
        )
    return untried
