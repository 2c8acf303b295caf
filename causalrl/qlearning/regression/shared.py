"""The default Q function's ridge regression where actions share their parts."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from causalrl._runtime.slices import spans
from causalrl.constants.priors import FIRST_Q_PENALTIES
from causalrl.qlearning.regression.basis import Basis
from causalrl.qlearning.regression.coding import HIGHEST_ORDER, ActionCoding
from causalrl.qlearning.regression.ridge import GRAM_ROWS, Ridge
from causalrl.qlearning.transitions import Transitions


class Products:
    """The design ψ(action) ⊗ basis(state). Weights are (part, term)."""

    def __init__(self, basis: Basis, rows: Transitions, coding: ActionCoding) -> None:
        self.rows = rows
        self.kinds = basis.kinds
        self.coding = coding
        self.terms = basis(rows.states)
        """(term, state)."""
        self.taken = coding.at(rows.action).T
        """(part, decision)."""

    def values(self, weights: np.ndarray) -> np.ndarray:
        """Q, (action, state)."""
        return self.coding.matrix @ (weights @ self.terms)

    def fitted(self, weights: np.ndarray) -> np.ndarray:
        """Q at each decision's own state and action."""
        return ((weights @ self.terms)[:, self.rows.now] * self.taken).sum(0)


class SharedRidge(Ridge):
    """A ridge on `Products`. Each kind of term has its own penalty in each order of the parts."""

    def __init__(self, design: Products, weight: np.ndarray) -> None:
        rows = design.rows
        orders = design.coding.orders
        assert orders is not None
        block = (4 * orders[:, None] + design.kinds).ravel()
        super().__init__(weight / rows.copies, design.kinds, np.eye(len(orders)), block)
        self.terms = design.terms
        shape = design.terms.shape[1], len(weight)
        self._totals = [
            sparse.csc_array((self.weight * part, rows.now, np.arange(len(weight) + 1)), shape)
            for part in design.taken
        ]
        """For each part, what adds up weighted decisions by their state."""
        self.gram = np.zeros((len(block), len(block)))
        scaled = design.taken * np.sqrt(self.weight)
        for batch in spans(len(weight), GRAM_ROWS):
            x = (scaled[:, None, batch] * design.terms[:, rows.now[batch]]).reshape(len(block), -1)
            self.gram += x @ x.T
        self._penalise(np.r_[FIRST_Q_PENALTIES[:4], np.tile(FIRST_Q_PENALTIES[4:], HIGHEST_ORDER)])

    def _moments(self, target: np.ndarray) -> np.ndarray:
        totals = np.stack([part @ target for part in self._totals], 1)
        moments = self.terms @ totals.reshape(len(totals), -1)
        return moments.reshape(len(moments), len(self._totals), -1).swapaxes(0, 1)

    def _penalise(self, penalty: np.ndarray) -> None:
        self.penalty = penalty
        self._covariance = np.linalg.inv(self.gram + np.diag(penalty[self.block]))

    def _weights(self, moments: np.ndarray) -> np.ndarray:
        return (self._covariance @ moments.reshape(len(self.block), -1)).reshape(moments.shape)

    def _explained(self, weights: np.ndarray) -> np.ndarray:
        return (self.gram @ weights.reshape(len(self.block), -1)).reshape(weights.shape)

    def _freedom(self) -> np.ndarray:
        used = 1 - self.penalty[self.block] * self._covariance.diagonal()
        return np.bincount(self.block, used, len(self.penalty))

    def _gram(self) -> np.ndarray:
        return self.gram
