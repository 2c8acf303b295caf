"""The penalised regression behind the default Q function."""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import special

from causalrl._runtime.parallel import spans
from causalrl.mechanisms.regression.terms import contrast
from causalrl.mechanisms.selection.evidence import Evidence
from causalrl.qlearning.basis import Basis
from causalrl.qlearning.transitions import Transitions

_TYPICAL = 0.1, 0.1, 0.02, 0.02  # An action's effect by each kind of term, in SDs of the noise.
_AT_ONCE = 4_000
_SETTLED = 0.01  # The change in any kind of term's degrees of freedom at which tuning stops.


class Distinct:
    """The basis at each distinct pair of a state and the action taken there, in order of action.

    Sampled sets of worlds often agree, and then the work on them is done once.
    """

    def __init__(self, basis: Basis, rows: Transitions, actions: int) -> None:
        taken = np.full(rows.states.shape[1], actions)
        taken[rows.now] = rows.action
        # The terms depend on a state through the axes alone, and a random mixture tells those.
        key = np.random.default_rng(0).standard_normal(len(basis.axes)) @ basis.axes @ rows.states
        order = np.lexsort((key, taken))
        new = np.r_[True, (np.diff(key[order]) != 0) | (np.diff(taken[order]) != 0)]
        self.column = np.empty(len(order), int)
        """Each state's column of the `terms`."""
        self.column[order] = new.cumsum() - 1
        self.terms, self.kinds = basis(rows.states.take(order[new], 1)), basis.kinds
        ends = np.searchsorted(taken[order[new]], np.arange(actions + 1))
        self.spans = [slice(*pair) for pair in pairwise(ends)]
        self.rows, self._decided = rows, self.column[rows.now]
        self._gram: tuple[np.ndarray, np.ndarray] | None = None

    def _totals(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._decided, values, self.terms.shape[1])

    def moments(self, values: np.ndarray) -> np.ndarray:
        """For each action, the sum over its decisions of the terms times these values."""
        totals = self._totals(values)
        return np.stack([self.terms[:, span] @ totals[span] for span in self.spans])

    def grams(self, weight: np.ndarray) -> np.ndarray:
        """(action, term, term). The reward and the future often have the same weights."""
        if self._gram is None or not np.array_equal(self._gram[0], weight):
            roots, found = np.sqrt(self._totals(weight)), []
            for span in self.spans:
                terms, own = self.terms[:, span], roots[span]
                parts = (terms[:, x] * own[x] for x in spans(len(own), _AT_ONCE))
                found.append(sum((x @ x.T for x in parts), np.zeros((len(terms),) * 2)))
            self._gram = weight, np.stack(found)
        return self._gram[1]

    def values(self, weights: np.ndarray) -> np.ndarray:
        """(action, state)."""
        return (weights @ self.terms).take(self.column, 1)


class Ridge:
    """Least squares on a basis, as a part that actions share and parts in which they differ.

    w = (X'X + Λ)⁻¹ X'y. Each kind of term has its own penalty in each part, set by marginal
    likelihood: λ <- σ² Σ (1 - λ C_jj) / Σ w_j², with C = (X'X + Λ)⁻¹ (MacKay 1992).
    """

    def __init__(self, design: Distinct, weight: np.ndarray) -> None:
        self.design, self.actions = design, len(design.spans)
        self.weight = weight / design.rows.copies
        self.coding = np.hstack([np.ones((self.actions, 1)), contrast(self.actions)])
        self.grams = design.grams(self.weight)
        self.block = np.concatenate([design.kinds, *[design.kinds + 4] * (self.actions - 1)])
        self.penalty, self.noise = np.array([1e-6, 1, 30, 30, 1, 1, 30, 30], float), 0.0
        self._factor()

    @cached_property
    def gram(self) -> np.ndarray:
        """X'X."""
        pairs = self.coding[:, :, None] * self.coding[:, None]
        return np.tensordot(pairs, self.grams, (0, 0)).swapaxes(1, 2).reshape(len(self.block), -1)

    def _moments(self, target: np.ndarray) -> np.ndarray:
        return (self.coding.T @ self.design.moments(self.weight * target)).ravel()

    def _factor(self) -> None:
        """Prepare to multiply by C, with a small inverse for each action in place of a large one.

        The action a has the weights u + v_a, where Σ v_a = 0, the Gram matrix G_a and the moments
        m_a. With penalties S on u and D on each v_a, B_a = (G_a + D)⁻¹ and E_a = B_a (G_a + S/A),

            u = (Σ E_a)⁻¹ Σ B_a m_a,    v_a = B_a m_a - E_a u.
        """
        kinds, count = self.design.kinds, self.actions
        self._on_shared = self.penalty[kinds]
        self._on_own = self.penalty[kinds + 4] * (count - 1) / count if count > 1 else 0 * kinds + 1
        self._apart = np.linalg.inv(self.grams + np.diag(self._on_own))
        self._leaning = self._apart @ (self.grams + np.diag(self._on_shared / count))
        self._common = np.linalg.inv(self._leaning.sum(0))

    def _shrunk(self, moments: np.ndarray) -> np.ndarray:
        """C times one or more columns."""
        decode = np.linalg.inv(self.coding)
        each = np.tensordot(decode.T, moments.reshape(self.actions, len(self._common), -1), 1)
        alone = self._apart @ each
        shared = self._common @ alone.sum(0)
        own = np.tensordot(decode[1:], alone - self._leaning @ shared, 1)
        return np.concatenate([shared[None], own]).reshape(moments.shape)

    def _freedom(self) -> np.ndarray:
        """Σ (1 - λ C_jj) for each kind of term, in the shared part and then in the others."""
        total, kinds = self._apart.sum(0), self.design.kinds
        shared = np.einsum("ij,ji->i", self._common, total) / self.actions
        own = np.diag(total) - np.einsum("aij,aij->i", self._leaning @ self._common, self._apart)
        used = 1 - self._on_shared * shared, self.actions - 1 - self._on_own * own
        return np.concatenate([np.bincount(kinds, x, 4) for x in used])

    def _centred(self, target: np.ndarray) -> np.ndarray:
        return target - self.weight @ target / max(self.weight.sum(), 1e-9)

    def tune(self, target: np.ndarray) -> None:
        total, target = self.weight.sum(), self._centred(target)
        moments, square = self._moments(target), self.weight @ target**2
        used = np.full(8, np.inf)
        for _ in range(12 if square > 0 else 0):
            mean, before, used = self._shrunk(moments), used, self._freedom()
            weights = self.coding @ mean.reshape(self.actions, -1)
            fitted = np.einsum("ai,ai", weights, (self.grams @ weights[..., None])[..., 0])
            error = max(square - 2 * mean @ moments + fitted, 1e-6 * square)
            self.noise = np.sqrt(error / max(total - used.sum(), 1))
            sizes = np.bincount(self.block, mean**2, 8) / self.noise**2
            self.penalty[1:] = (used / sizes.clip(min=1e-12)).clip(1e-3, 1e7)[1:]
            self._factor()
            if np.abs(used - before).max() < _SETTLED:
                break

    def solve(self, target: np.ndarray) -> np.ndarray:
        return self.coding @ self._shrunk(self._moments(target)).reshape(self.actions, -1)

    def errors(self, targets: np.ndarray, normal: np.ndarray) -> np.ndarray:
        """How the weights move, (action, draw, term), if the targets move by (row, draw) and the
        prior's mean by standard `normal` numbers, (weight, draw)."""
        design, moments = self.design, []
        for action in range(self.actions):
            own = np.flatnonzero(design.rows.action == action)
            moments.append(
                sum(
                    design.terms[:, design.column[design.rows.now[x]]]
                    @ (self.weight[x, None] * targets[x])
                    for x in np.array_split(own, len(own) // _AT_ONCE + 1)
                )
            )
        moments = np.einsum("ac,akd->ckd", self.coding, moments).reshape(normal.shape)
        moved = self._shrunk(moments + self.noise * self.penalty[self.block, None] ** 0.5 * normal)
        return np.einsum(
            "ac,ckd->adk", self.coding, moved.reshape(self.actions, len(design.terms), -1)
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
        orders = kinds == 0, kinds <= 1, kinds <= 3
        blocks = [
            (information[np.ix_(x, x)] / inflation**2, pull[x] / inflation**2, 1.0) for x in orders
        ]
        factors = [x.factor for x in Evidence.of(blocks)]
        return float(special.logsumexp(factors, b=1 / len(factors)))
