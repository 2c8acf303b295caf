"""Bounds on value under the marginal sensitivity model (Bruns-Smith and Zhou 2023).

Something unrecorded, and with no memory, may change the odds of the recorded action by up to a
given factor at each step. An action's outcome among those who did not get it may then lean toward
one tail of its outcome among those who did. With Y = r + gamma V(next), odds Λ and propensity e,

    Q(s, a) = E[Y] ± (1 - e) (1 - 1/Λ) (mean of the extreme 1/(1 + Λ) of Y - E[Y], in size).
"""

from __future__ import annotations

import numpy as np

from causalrl.evaluation.off_policy.estimators import Evaluation


class Confounding:
    """Fitted Q evaluation in which every step leans as far as the odds allow."""

    def __init__(self, evaluation: Evaluation) -> None:
        self.fitted = evaluation
        seen, _, gram, *_ = (x.sum(0) for x in evaluation.sums)
        self.rewarded, self.continued = (
            np.linalg.inv(x + evaluation.penalty) for x in (seen, gram)
        )
        self.plain = self._value(1.0, 1)

    def shift(self, odds: float, sign: int) -> float:
        """How far up (+1) or down (-1) the value can move."""
        return sign * max(sign * (self._value(odds, sign) - self.plain), 0.0)

    def _regress(self, inverse: np.ndarray, target: np.ndarray) -> np.ndarray:
        rows, terms = self.fitted.rows, self.fitted.terms
        spread = np.zeros(self.fitted.chosen.shape)
        spread[rows.action, rows.now] = target
        return (inverse @ (spread @ terms.T).ravel()).reshape(len(spread), -1)

    def _tail(self, error: np.ndarray, whole: np.ndarray, odds: float) -> np.ndarray:
        """Rows whose mean is the mean of the top 1 / (1 + odds) of errors, or more."""
        action, known, tail = self.fitted.rows.action, self.fitted.known, np.zeros(len(error))
        for level in np.unique(action[whole]):
            own = whole & (action == level)
            cut = np.quantile(error[own], odds / (1 + odds))
            stand_in = (known & (action == level)).sum() / own.sum()
            tail[own] = stand_in * (cut + (1 + odds) * (error[own] - cut).clip(min=0))
        return tail

    def _value(self, odds: float, sign: int) -> float:
        fitted, rows = self.fitted, self.fitted.rows
        immediate = self._regress(self.rewarded, rows.reward_weight * fitted.reward)
        worth = np.zeros(fitted.terms.shape[1])
        for left in range(fitted.goal.horizon):
            future = fitted.discount * worth[rows.then]
            weights = immediate + self._regress(self.continued, rows.weight * future)
            error = fitted.reward + future - (weights @ fitted.terms)[rows.action, rows.now]
            tail = self._tail(sign * error, fitted.known & ((rows.weight > 0) | (left == 0)), odds)
            lean = (1 - fitted.propensity) * (1 - 1 / odds) * tail
            weights = weights + sign * self._regress(self.rewarded, rows.reward_weight * lean)
            worth = (fitted.chosen * (weights @ fitted.terms)).sum(0)
            worth = worth.clip(*fitted.within(left + 1))
        return float(np.average(worth[fitted.starts], weights=fitted.data.mass))
