"""The ridge regression behind the default Q function, with penalties by marginal likelihood."""

from __future__ import annotations

import numpy as np
from scipy import sparse, special

from causalrl._runtime.slices import spans
from causalrl.constants.priors import FIRST_Q_PENALTIES, TYPICAL_Q_EFFECTS
from causalrl.constants.work import MAX_Q_TUNING_ROUNDS
from causalrl.mechanisms.regression.terms import contrast
from causalrl.mechanisms.selection.evidence import Evidence
from causalrl.qlearning.regression.basis import Basis
from causalrl.qlearning.transitions import Transitions

GRAM_ROWS = 4_000
"""The rows that are added to a Gram matrix at a time."""

_SETTLED = 0.01
"""The change in any kind of term's degrees of freedom at which tuning stops."""


class Distinct:
    """The basis at each distinct pair of a state and the action taken there, in order of action.

    Sampled sets of worlds often agree, and then the work on them is done once.
    """

    def __init__(self, basis: Basis, rows: Transitions, actions: int) -> None:
        self.rows = rows
        self.kinds = basis.kinds
        taken = np.full(rows.states.shape[1], actions)
        taken[rows.now] = rows.action
        # The terms depend on a state through the axes alone, and a random mixture tells those.
        key = np.random.default_rng(0).standard_normal(len(basis.axes)) @ basis.axes @ rows.states
        order = np.lexsort((key, taken))
        new = np.r_[True, np.diff([key[order], taken[order]]).any(0)]
        self.terms = basis(rows.states.take(order[new], 1))
        """(term, column)."""
        self.column = np.empty_like(order)
        """Each state's column of the `terms`."""
        self.column[order] = new.cumsum() - 1
        ends = taken[order[new]].searchsorted(range(actions + 1))
        self.spans = list(map(slice, ends, ends[1:]))
        """Each action's columns."""

    def values(self, weights: np.ndarray) -> np.ndarray:
        """Q, (action, state), from its weights, (action, term)."""
        return (weights @ self.terms).take(self.column, 1)

    def fitted(self, weights: np.ndarray) -> np.ndarray:
        """Q at each decision's own state and action."""
        return self.values(weights)[self.rows.action, self.rows.now]


class Ridge:
    """Weighted least squares on a basis, with weights for each of some parts, the first a constant.

    w = (X'X + Λ)⁻¹ X'y. Each block of weights has its own penalty, set by marginal likelihood:
    λ <- σ² Σ (1 - λ C_jj) / Σ w_j², with C = (X'X + Λ)⁻¹ (MacKay 1992). A subclass has the algebra.

    No array is changed in place, so a shallow copy can be tuned apart.
    """

    penalty: np.ndarray
    """One for each block."""

    def __init__(
        self, weight: np.ndarray, kinds: np.ndarray, coding: np.ndarray, block: np.ndarray
    ) -> None:
        self.weight = weight
        self.kinds = kinds
        """The kind of each of the basis's terms."""
        self.coding = coding
        """From the parts' weights to those that are solved for: a square matrix."""
        self.block = block
        """Which penalty each of the parts' weights has: 4 times its part's order, plus its kind."""
        self.noise = 0.0

    def _moments(self, target: np.ndarray) -> np.ndarray:
        """X'y, (row of the coding, term, target), for one target or for (row, target)."""
        raise NotImplementedError

    def _penalise(self, penalty: np.ndarray) -> None:
        """Set the penalties."""
        raise NotImplementedError

    def _weights(self, moments: np.ndarray) -> np.ndarray:
        """The weights for some moments, in their shape."""
        raise NotImplementedError

    def _explained(self, weights: np.ndarray) -> np.ndarray:
        """X'X w, in the shape of the weights."""
        raise NotImplementedError

    def _freedom(self) -> np.ndarray:
        """Σ (1 - λ C_jj) for each block."""
        raise NotImplementedError

    def _gram(self) -> np.ndarray:
        """X'X by the parts' weights."""
        raise NotImplementedError

    def _centred(self, target: np.ndarray) -> np.ndarray:
        return target - self.weight @ target / max(self.weight.sum(), 1e-9)

    def tune(self, target: np.ndarray) -> None:
        """Set the penalties and the noise's SD for this target, by MacKay's fixed point."""
        target = self._centred(target)
        moments = self._moments(target)
        square = self.weight @ target**2
        before: np.ndarray | float = np.inf
        for _ in range(MAX_Q_TUNING_ROUNDS if square else 0):
            weights = self._weights(moments)
            used = self._freedom()
            error = square + np.vdot(weights, self._explained(weights) - 2 * moments)
            self.noise = np.sqrt(max(error, 1e-6 * square) / max(self.weight.sum() - used.sum(), 1))
            parts = np.linalg.solve(self.coding, weights[..., 0]) / self.noise
            sizes = np.bincount(self.block, parts.ravel() ** 2, len(self.penalty))
            penalty = (used / sizes.clip(1e-12)).clip(1e-3, 1e7)
            penalty[0] = self.penalty[0]
            self._penalise(penalty)
            if abs(used - before).max() < _SETTLED:
                break
            before = used

    def solve(self, target: np.ndarray) -> np.ndarray:
        """The weights for this target: (action, term)."""
        return self._weights(self._moments(target))[..., 0]

    def errors(self, targets: np.ndarray, normal: np.ndarray) -> np.ndarray:
        """How the weights move, (action, draw, term), if the targets move by (row, draw) and the
        prior's mean by standard `normal` numbers, (weight, draw)."""
        moments = self._moments(targets)
        prior = self.noise * self.penalty[self.block, None] ** 0.5 * normal
        prior = np.linalg.solve(self.coding.T, prior.reshape(len(self.coding), -1))
        return self._weights(moments + prior.reshape(moments.shape)).swapaxes(1, 2).copy()

    def evidence(self, target: np.ndarray, inflation: float) -> float:
        """The log Bayes factor for the action mattering at all, if errors are so many times as
        large as they seem. It is the mean over effects of each order: constant, linear and more."""
        if not self.noise or len(self.coding) == 1:
            return -np.inf
        gram = self._gram()
        moments = np.ravel(self.coding.T @ self._moments(self._centred(target))[..., 0])
        # The shared part comes first, and is integrated out.
        k = len(self.kinds)
        explained = np.linalg.solve(
            gram[:k, :k] + np.diag(self.penalty[self.kinds]), gram[:k, k:]
        ).T
        kinds = self.block[k:] % 4
        sizes = np.take(TYPICAL_Q_EFFECTS, kinds) / inflation
        information = (gram[k:, k:] - explained @ gram[:k, k:]) * np.outer(sizes, sizes)
        score = (moments[k:] - explained @ moments[:k]) * sizes / (self.noise * inflation)
        orders = kinds == 0, kinds <= 1, kinds <= 3
        blocks = Evidence.of([(information[x][:, x], score[x], 1.0) for x in orders])
        return special.logsumexp([block.factor for block in blocks], b=1 / 3)


class ContrastRidge(Ridge):
    """A ridge for labels: a part that the actions share, and contrasts between them."""

    def __init__(self, design: Distinct, weight: np.ndarray) -> None:
        rows = design.rows
        terms = design.terms
        self.design = design
        self.actions = len(design.spans)
        coding = np.c_[np.ones(self.actions), contrast(self.actions)]
        block = np.r_[design.kinds, np.tile(design.kinds + 4, self.actions - 1)]
        super().__init__(weight / rows.copies, design.kinds, coding, block)
        self._totals = sparse.csc_array(
            (self.weight, design.column[rows.now], np.arange(len(weight) + 1)),
            (terms.shape[1], len(weight)),
        )
        """Adds up weighted decisions by their column of the terms."""
        self.grams = np.zeros((self.actions, len(terms), len(terms)))
        roots = np.sqrt(self._totals.sum(1))
        for action, span in enumerate(design.spans):
            for batch in spans(len(roots[span]), GRAM_ROWS):
                scaled = terms[:, span][:, batch] * roots[span][batch]
                self.grams[action] += scaled @ scaled.T
        self._penalise(np.array(FIRST_Q_PENALTIES))

    def _moments(self, target: np.ndarray) -> np.ndarray:
        totals = self._totals @ target
        return np.atleast_3d([self.design.terms[:, x] @ totals[x] for x in self.design.spans])

    def _penalise(self, penalty: np.ndarray) -> None:
        """Set the penalties, with a small inverse for each action in place of a large one.

        The action a has the weights u + v_a, where Σ v_a = 0, the Gram matrix G_a and the moments
        m_a. With penalties S on u and D on each v_a, B_a = (G_a + D)⁻¹ and E_a = B_a (G_a + S/A),

            u = (Σ E_a)⁻¹ Σ B_a m_a,    v_a = B_a m_a - E_a u.

        B is `_apart`, E is `_leaning`, and (Σ E_a)⁻¹ is `_common`.
        """
        count = self.actions
        self.penalty = penalty
        self._on_shared, on_contrasts = penalty.reshape(2, 4)[:, self.design.kinds]
        # A lone action has v = 0 whatever D is.
        self._on_own = (
            on_contrasts * (count - 1) / count if count > 1 else np.ones_like(on_contrasts)
        )
        self._apart = np.linalg.inv(self.grams + np.diag(self._on_own))
        self._leaning = self._apart @ (self.grams + np.diag(self._on_shared / count))
        self._common = np.linalg.inv(self._leaning.sum(0))

    def _weights(self, moments: np.ndarray) -> np.ndarray:
        """Each action's weights u + v_a from its moments. Both are (action, term, target)."""
        alone = self._apart @ moments
        shared = self._common @ alone.sum(0)
        return shared + (alone - self._leaning @ shared)

    def _freedom(self) -> np.ndarray:
        """Σ (1 - λ C_jj) for each kind of term, in the shared part and then in the contrasts."""
        total = self._apart.sum(0)
        shared = np.einsum("ij,ji->i", self._common, total) / self.actions
        own = np.diag(total) - np.einsum("aij,aij->i", self._leaning @ self._common, self._apart)
        used = 1 - self._on_shared * shared, self.actions - 1 - self._on_own * own
        return np.ravel([np.bincount(self.design.kinds, part, 4) for part in used])

    def _explained(self, weights: np.ndarray) -> np.ndarray:
        return self.grams @ weights

    def _gram(self) -> np.ndarray:
        pairs = np.einsum("ac,ad->acd", self.coding, self.coding)
        return np.tensordot(pairs, self.grams, (0, 0)).swapaxes(1, 2).reshape(len(self.block), -1)
