"""A fixed basis for regressions on a state: linear terms, curves and products."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from causalrl._runtime.parallel import spans
from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.data.extremes import Extent
from causalrl.kernels import choices

_KNOTS, _MOST_MULTIPLIED, _SAMPLE = 5, 8, 20_000
_AT_ONCE = 200_000  # Numbers that stay in the processor's cache.


@dataclass(frozen=True)
class Basis:
    """Arrays have features on the first axis and rows on the last."""

    centre: np.ndarray
    axes: np.ndarray
    """Standardises the state and, if it is wide, turns it to its principal components."""
    low: np.ndarray
    high: np.ndarray
    """Curves and products are flat outside this range."""
    curved: np.ndarray
    knots: np.ndarray
    pairs: np.ndarray

    @classmethod
    def of(
        cls,
        states: np.ndarray,
        most: int,
        whose: str,
        person: np.ndarray | None = None,
        *,
        linear: bool = False,
    ) -> Basis:
        """A basis of at most about `most` terms, at the usual effort.

        `person` numbers whose each state is. A basis that may be saved needs it.
        """
        most, lost = allowance(most), False
        sample = slice(None, None, max(1, states.shape[1] // _SAMPLE) | 1)
        states = states[:, sample]
        person = None if person is None else person[sample]
        features = [Extent.of(values, person) for values in states]
        centre = np.array([feature.centre for feature in features])
        spread = np.array([feature.spread for feature in features])
        varies = spread > 1e-9 * np.abs(centre)
        axes = np.diag(1 / np.where(varies, spread, 1))[varies]
        if len(axes) * (_KNOTS + 1) > most:
            x = axes @ (states - centre[:, None])
            strengths, components = np.linalg.eigh(x @ x.T / x.shape[1])
            components = components[:, strengths > 1e-9][:, ::-1][:, : max(most // 2, 1)]
            lost = components.shape[1] < (strengths > 1e-9).sum()
            axes = (components * np.sign(components.sum(0))).T @ axes
        x = axes @ (states - centre[:, None])
        extents = [Extent.of(values, person) for values in x]
        ends = np.reshape([extent.bounds for extent in extents], (-1, 2))
        low = np.floor(ends[:, 0] * 8 - 1e-6) / 8
        high = np.ceil(ends[:, 1] * 8 + 1e-6) / 8
        pairs = np.array(np.triu_indices(0 if linear else len(x)))
        if not linear and len(x) * (len(x) + 2 * _KNOTS + 3) > 2 * most:
            multiplied = min(len(x), _MOST_MULTIPLIED if len(x) < 20 else 4, int(most**0.5))
            pairs, lost = np.array(np.triu_indices(multiplied)), lost or multiplied < len(x)
        shares = (np.arange(_KNOTS) + 0.5) / _KNOTS
        bends = [
            (k, knot)
            for k, values in enumerate(x)
            for knot in np.unique(np.quantile(extents[k].inner, shares).round(2))
            if values.min() + 0.01 < knot < values.max() - 0.01 and not linear
        ]
        if len(bends) > (room := max(most - len(x) - pairs.shape[1], 0)) or lost:
            shortcut(f"The basis of {whose} was cut to about {most} terms.")
        bends = bends[:room]
        curved, knots = np.array([k for k, _ in bends], int), np.array([knot for _, knot in bends])
        return cls(centre, axes, low, high, curved, knots, pairs)

    @property
    def kinds(self) -> np.ndarray:
        """For each term: 0 constant, 1 linear, 2 curve, 3 product."""
        return np.repeat(np.arange(4), [1, len(self.axes), len(self.knots), self.pairs.shape[1]])

    def __call__(self, states: np.ndarray) -> np.ndarray:
        width, bends = len(self.axes), len(self.knots)
        terms = np.empty((1 + width + bends + self.pairs.shape[1], states.shape[1]))
        terms[0] = 1
        x = np.matmul(self.axes, states - self.centre[:, None], out=terms[1 : 1 + width])
        x = x.clip(self.low[:, None], self.high[:, None])
        rest = iter(terms[1 + width :])
        for k, knot, out in zip(self.curved, self.knots, rest, strict=False):
            np.abs(np.subtract(x[k], knot, out=out), out=out)
        for (one, other), out in zip(self.pairs.T, rest, strict=True):
            np.multiply(x[one], x[other], out=out)
        return terms


@dataclass(frozen=True)
class Expansion:
    """A weighted sum of a basis for each action."""

    basis: Basis
    weights: np.ndarray

    @cached_property
    def _folded(self) -> tuple[np.ndarray, ...]:
        """The linear terms as one product with the states, beside the axes that the others read."""
        basis, width = self.basis, 1 + len(self.basis.axes)
        read, places = np.unique(np.r_[basis.curved, basis.pairs.ravel()], return_inverse=True)
        read, (curved, pairs) = read.astype(int), np.split(places, [len(basis.knots)])
        factors = np.r_[np.c_[curved, np.full(len(curved), -1)], pairs.reshape(2, -1).T]
        spare = -len(factors) % choices.AT_ONCE
        weights = np.zeros((len(self.weights), len(factors) + spare))
        weights[:, : len(factors)] = self.weights[:, width:]
        matrix = np.vstack([self.weights[:, 1:width] @ basis.axes, basis.axes[read]])
        levels, shifts = np.split(-matrix @ basis.centre, [len(weights)])
        return (
            matrix,
            (levels + self.weights[:, 0])[:, None],
            np.stack([shifts, basis.low[read], basis.high[read]], 1),
            np.ascontiguousarray(np.pad(factors, ((0, spare), (0, 0))), np.int64),
            np.pad(basis.knots.astype(float), (0, len(factors) + spare - len(curved))),
            weights,
        )

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """(action, row). It is `weights @ basis(states)`, with no terms built."""
        matrix, levels, *rest = self._folded
        values = np.empty((len(levels), states.shape[1]))
        for rows in spans(states.shape[1], _AT_ONCE // max(len(matrix), 1)):
            found = np.ascontiguousarray(matrix @ states[:, rows])
            found[: len(levels)] += levels
            choices.add_terms(found[len(levels) :], *rest, found[: len(levels)])
            values[:, rows] = found[: len(levels)]
        return values
