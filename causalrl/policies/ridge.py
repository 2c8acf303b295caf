"""The penalised regression behind the default Q function."""

from __future__ import annotations

import numpy as np
from scipy import linalg, special

from causalrl.mechanisms.evidence import Evidence
from causalrl.mechanisms.terms import contrast
from causalrl.policies.transitions import Transitions

_TYPICAL = 0.1, 0.1, 0.02, 0.02  # An action's effect by each kind of term, in SDs of the noise.


class Ridge:
    """Least squares on a basis, as a part that actions share and parts in which they differ.

    w = (X'X + Λ)⁻¹ X'y. Each kind of term has its own penalty in each part, set by marginal
    likelihood: λ <- σ² Σ (1 - λ C_jj) / Σ w_j², with C = (X'X + Λ)⁻¹ (MacKay 1992).
    """

    def __init__(
        self,
        terms: np.ndarray,
        kinds: np.ndarray,
        rows: Transitions,
        weight: np.ndarray,
        actions: int,
    ):
        self.terms, self.rows, self.actions = terms, rows, actions
        self.weight = weight / rows.copies
        self.coding = np.hstack([np.ones((actions, 1)), contrast(actions)])
        self.gram, self.parts = np.zeros((actions * len(terms),) * 2), list[list[np.ndarray]]()
        for action, code in enumerate(self.coding):
            own = np.flatnonzero(rows.action == action)
            self.parts.append(parts := np.array_split(own, len(own) // 50_000 + 1))
            gram = sum((x := terms[:, rows.now[part]]) * self.weight[part] @ x.T for part in parts)
            self.gram += np.kron(np.outer(code, code), gram)
        self.block = np.concatenate([kinds, *[kinds + 4] * (actions - 1)])
        self.penalty, self.noise = np.array([1e-6, 1, 30, 30, 1, 1, 30, 30], float), 0.0

    def _moments(self, target: np.ndarray) -> np.ndarray:
        spread = np.zeros((self.actions, self.terms.shape[1]))
        spread[self.rows.action, self.rows.now] = self.weight * target
        return (self.coding.T @ (spread @ self.terms.T)).ravel()

    def _centred(self, target: np.ndarray) -> np.ndarray:
        return target - self.weight @ target / max(self.weight.sum(), 1e-9)

    def tune(self, target: np.ndarray) -> None:
        total, target = self.weight.sum(), self._centred(target)
        moments, square = self._moments(target), self.weight @ target**2
        for _ in range(12 if square > 0 else 0):
            covariance = linalg.inv(
                self.gram + np.diag(self.penalty[self.block]), check_finite=False
            )
            mean = covariance @ moments
            used = np.bincount(self.block, 1 - self.penalty[self.block] * np.diag(covariance), 8)
            error = max(square - mean @ (2 * moments - self.gram @ mean), 1e-6 * square)
            self.noise = np.sqrt(error / max(total - used.sum(), 1))
            sizes = np.bincount(self.block, mean**2, 8) / self.noise**2
            self.penalty[1:] = (used / sizes.clip(min=1e-12)).clip(1e-3, 1e7)[1:]
        self.inverse = linalg.inv(self.gram + np.diag(self.penalty[self.block]), check_finite=False)

    def solve(self, target: np.ndarray) -> np.ndarray:
        return self.coding @ (self.inverse @ self._moments(target)).reshape(self.actions, -1)

    def errors(self, targets: np.ndarray, normal: np.ndarray) -> np.ndarray:
        """How the weights move, (action, draw, term), if the targets move by (row, draw) and the
        prior's mean by standard `normal` numbers, (weight, draw)."""
        moments = [
            sum(
                self.terms[:, self.rows.now[x]] @ (self.weight[x, None] * targets[x]) for x in parts
            )
            for parts in self.parts
        ]
        moments = np.einsum("ac,akd->ckd", self.coding, moments).reshape(normal.shape)
        moved = self.inverse @ (
            moments + self.noise * self.penalty[self.block, None] ** 0.5 * normal
        )
        return np.einsum(
            "ac,ckd->adk", self.coding, moved.reshape(self.actions, len(self.terms), -1)
        )

    def evidence(self, target: np.ndarray, inflation: float) -> float:
        """The log Bayes factor for the action mattering at all, if errors are so many times as
        large as they seem. It is the mean over effects of each order: constant, linear and more."""
        shared, own = self.block < 4, self.block >= 4
        if not self.noise or not own.any():
            return -np.inf
        moments = self._moments(self._centred(target))
        among = self.gram[np.ix_(shared, shared)] + np.diag(self.penalty[self.block[shared]])
        across = self.gram[np.ix_(shared, own)]
        explained = np.linalg.solve(among, across).T
        kinds, sizes = self.block[own] - 4, np.take(_TYPICAL, self.block[own] - 4)
        information = (self.gram[np.ix_(own, own)] - explained @ across) * np.outer(sizes, sizes)
        pull = (moments[own] - explained @ moments[shared]) * sizes / self.noise
        factors = [
            Evidence(information[np.ix_(x, x)] / inflation**2, pull[x] / inflation**2, 1.0).factor
            for x in (kinds == 0, kinds <= 1, kinds <= 3)
        ]
        return float(special.logsumexp(factors, b=1 / len(factors)))
