"""Bounds on value under the marginal sensitivity model (Bruns-Smith and Zhou 2023).

Something unrecorded, and with no memory, may change the odds of the recorded action by up to a
given factor at each step. An action's outcome among those who did not get it may then lean toward
one tail of its outcome among those who did. With Y = r + gamma V(next), odds Λ and propensity e,

    Q(s, a) = E[Y] ± (1 - e) (1 - 1/Λ) (mean of the extreme 1/(1 + Λ) of Y - E[Y], in size).
"""

from __future__ import annotations

import numpy as np

from causalrl.evaluation.off_policy.estimators import FittedQEvaluation


class Confounding:
    """Fitted Q evaluation in which every step leans as far as the odds allow."""

    def __init__(self, fqe: FittedQEvaluation) -> None:
        self.fqe = fqe
        self.of_reward, self.of_future = (
            np.linalg.inv(grams.sum(0) + fqe.penalty) for grams in fqe.sums[:2]
        )
        """(X'WX + ridge)⁻¹, with the rewards' weights and with the next states'."""
        self.unconfounded = self._value(1.0, 1)

    def shift(self, odds: float, sign: int) -> float:
        """How far up (+1) or down (-1) the value can move."""
        return sign * max(sign * (self._value(odds, sign) - self.unconfounded), 0.0)

    def _value(self, odds: float, sign: int) -> float:
        """The highest (+1) or lowest (-1) value at these odds."""
        fqe = self.fqe
        rows = fqe.rows
        actions = fqe.data.schema.action_column.nearest(rows.action)

        def regress(inverse: np.ndarray, weighted_target: np.ndarray) -> np.ndarray:
            """The ridge regression's weights: (part, term)."""
            table = np.zeros_like(fqe.chosen)
            table[:, rows.now] = fqe.taken * weighted_target
            return (inverse @ np.ravel(table @ fqe.terms.T)).reshape(len(table), -1)

        immediate = regress(self.of_reward, rows.reward_weight * fqe.reward)
        values = np.zeros_like(fqe.terms[0])
        complete = fqe.known  # At the last step, it does not matter who was seen again.
        for left in range(1, fqe.goal.horizon + 1):
            future = fqe.discount * values[rows.then]
            weights = immediate + regress(self.of_future, rows.weight * future)
            fitted = ((weights @ fqe.terms)[:, rows.now] * fqe.taken).sum(0)
            errors = sign * (fqe.reward + future - fitted)
            # Targets for the tail mean (CVaR) of each action's top 1 / (1 + odds) of errors. One
            # cut serves all states, which can only widen the bound.
            tail = np.zeros_like(errors)
            for action in np.unique(actions[complete]):
                taken = actions == action
                used = taken & complete
                cut = np.quantile(errors[used], odds / (1 + odds))
                stands_for = np.sum(taken & fqe.known) / used.sum()
                tail[used] = stands_for * (cut + (1 + odds) * (errors[used] - cut).clip(0))
            lean = sign * (1 - fqe.propensity) * (1 - 1 / odds) * tail
            weights += regress(self.of_reward, rows.reward_weight * lean)
            values = (fqe.chosen * (weights @ fqe.terms)).sum(0).clip(*fqe.within(left))
            complete = fqe.known & (rows.weight > 0)
        return float(np.average(values[fqe.starts], weights=fqe.data.mass))
