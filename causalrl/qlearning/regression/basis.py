"""A fixed basis for regressions on a state: linear terms, linear splines and products."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl._runtime.slices import spans
from causalrl.constants.work import BASIS_ROWS, MAX_MULTIPLIED_AXES
from causalrl.data.extremes import Extent
from causalrl.kernels import choices

_KNOTS = 5
"""For each axis, at evenly spaced quantiles."""

_CACHED_NUMBERS = 200_000
"""So many stay in the processor's cache."""


@dataclass(frozen=True)
class Basis:
    """The terms 1, x_k, |x_k - knot| and x_j x_k, of the coordinates x = axes (state - centre).

    Arrays have features or terms on the first axis, and rows on the last.
    """

    centre: np.ndarray
    axes: np.ndarray
    """(axis, feature). Standardises the state and, if it is wide, takes principal components."""
    low: np.ndarray
    high: np.ndarray
    """Splines and products are flat outside this range of each axis."""
    curved: np.ndarray
    """The axis of each knot."""
    knots: np.ndarray
    pairs: np.ndarray
    """The two axes of each product: (2, product)."""

    @classmethod
    def of(
        cls,
        states: np.ndarray,
        most: int,
        whose: str,
        person: np.ndarray | None = None,
        linear: bool = False,
    ) -> Basis:
        """A basis for `states`, (feature, row), of at most about `most` terms at the usual effort.

        `whose` names it in a shortcut. `person` numbers whose each state is: a basis that may be
        saved needs that, so as to give away nobody's outlier.
        """
        most = allowance(most)
        stride = states.shape[1] // BASIS_ROWS | 1  # Odd, so as not to fall in with the steps.
        states = states[:, ::stride]
        person = None if person is None else person[::stride]

        features = [Extent.of(values, person) for values in states]
        centre = np.array([feature.centre for feature in features])
        spread = np.array([feature.spread for feature in features])
        varies = spread > 1e-9 * abs(centre)
        axes = np.eye(len(states))[varies] / spread[varies, None]
        states = states - centre[:, None]
        rank = 0
        if len(axes) * (_KNOTS + 1) > most:
            x = axes @ states
            variances, components = np.linalg.eigh(x @ x.T / x.shape[1])
            rank = sum(variances > 1e-9)
            components = components[:, ::-1][:, : min(rank, most // 2)]
            axes = (components * np.sign(components.sum(0))).T @ axes
        width = len(axes)
        cut = rank > width

        multiplied = 0 if linear else width
        if multiplied * (width + 2 * _KNOTS + 3) > 2 * most:
            multiplied = min(width, MAX_MULTIPLIED_AXES if width < 20 else 4, int(most**0.5))
            cut |= multiplied < width
        pairs = np.array(np.triu_indices(multiplied))

        low, high = np.zeros((2, width))
        curved = []
        knots = []
        for axis, values in enumerate(axes @ states):
            extent = Extent.of(values, person)
            low[axis], high[axis] = extent.bounds
            quantiles = np.quantile(extent.inner, (np.arange(_KNOTS) + 0.5) / _KNOTS)
            for knot in np.unique(quantiles.round(2)):
                if not linear and values.min() + 0.01 < knot < values.max() - 0.01:
                    curved.append(axis)
                    knots.append(knot)
        room = max(most - width - pairs.shape[1], 0)
        if cut or len(knots) > room:
            shortcut(f"The basis of {whose} was cut to about {most} terms.")
        low = np.floor(low * 8 - 1e-6) / 8
        high = np.ceil(high * 8 + 1e-6) / 8
        return cls(
            centre, axes, low, high, np.array(curved[:room], int), np.array(knots[:room]), pairs
        )

    @cached_property
    def kinds(self) -> np.ndarray:
        """For each term: 0 constant, 1 linear, 2 spline, 3 product."""
        return np.repeat(range(4), [1, len(self.axes), len(self.knots), self.pairs.shape[1]])

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """The terms, (term, row). They can fill most of the memory, so are made in place."""
        terms = np.empty((len(self.kinds), states.shape[1]))
        terms[0] = 1
        linear, curves, products = np.split(terms[1:], np.cumsum([len(self.axes), len(self.knots)]))
        np.matmul(self.axes, states - self.centre[:, None], linear)
        x = linear.T.clip(self.low, self.high).T
        for k, knot in enumerate(self.knots):
            np.abs(x[self.curved[k]] - knot, curves[k])
        for k, (one, other) in enumerate(self.pairs.T):
            np.multiply(x[one], x[other], products[k])
        return terms


@dataclass(frozen=True)
class Expansion:
    """A weighted sum of a basis for each action, or for each of some parts that actions share."""

    basis: Basis
    weights: np.ndarray
    """(action or part, term)."""
    coding: np.ndarray | None = field(default=None, kw_only=True)
    """If there are parts, how much of each an action has: (action, part)."""

    def by_action(self, values: np.ndarray) -> np.ndarray:
        """From (action or part, row) to (action, row)."""
        return values if self.coding is None else self.coding @ values

    @cached_property
    def _folded(self) -> tuple[np.ndarray, ...]:
        """A matrix, the intercepts, and the tables of the kernel `add_terms`.

        One product of the matrix with the states gives each action's linear part, and below those
        the axes that splines and products read.
        """
        basis = self.basis
        factors = np.hstack([[basis.curved, np.full_like(basis.curved, -1)], basis.pairs]).T
        read = np.setdiff1d(factors, -1).astype(int)
        intercepts, slopes, weights = np.hsplit(self.weights, [1, 1 + len(basis.axes)])
        slopes = slopes @ basis.axes
        # The kernel takes several terms at once, so some are repeated with no weight.
        spare = -len(factors) % choices.AT_ONCE
        size = len(factors) + spare
        return (
            np.vstack([slopes, basis.axes[read]]),
            intercepts - slopes @ basis.centre[:, None],
            np.stack([-basis.axes @ basis.centre, basis.low, basis.high], 1)[read],
            np.resize(read.searchsorted(factors, "right") - 1, (size, 2)),
            np.resize(basis.knots.astype(float), size),
            np.pad(weights, ((0, 0), (0, spare))),
        )

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """`weights @ basis(states)`, (action, row), with no terms built."""
        matrix, intercepts, *tables = self._folded
        actions = len(intercepts)
        values = np.empty((actions, states.shape[1]))
        for rows in spans(states.shape[1], _CACHED_NUMBERS // len(matrix)):
            projected = np.ascontiguousarray(matrix @ states[:, rows])
            sums = projected[:actions]
            sums += intercepts
            choices.add_terms(projected[actions:], *tables, sums)
            values[:, rows] = sums
        return self.by_action(values)
