"""Scores and conditional means of a default regression, row by row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from causalrl._runtime.parallel import end_to_end
from causalrl.mechanisms.regression.design import Design
from causalrl.mechanisms.regression.form import PREDICTED, Form, Regression
from causalrl.mechanisms.regression.gauss_newton import Rows
from causalrl.mechanisms.regression.likelihood import Sides
from causalrl.mechanisms.regression.slopes import Pairs
from causalrl.mechanisms.regression.tables import law_of, sums_of

_NODES, _SPACING = 18, 0.5
_GOLDEN = (5**0.5 - 1) / 2

Transform = Callable[[np.ndarray], np.ndarray]
"""From a node's values to the numbers whose mean is wanted, in the same shape."""


def quadrature(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a mean over standard normal noise, each (node, row).

    It is the trapezoid rule, with a different offset in each row. So its error cancels over the
    rows, even where the integrand jumps, as a discrete value does.
    """
    offsets = np.arange(1, rows + 1) * _GOLDEN % 1
    nodes = (np.arange(_NODES)[:, None] + offsets - _NODES / 2) * _SPACING
    weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum(0)


@dataclass(frozen=True)
class Moments:
    """One regression of a form, on some of its rows. `weights` are its sites, laid end to end."""

    form: Form
    regression: Regression
    rows: Rows

    @cached_property
    def design(self) -> Design:
        return Design(self.regression, self.rows.parents, len(self.rows))

    @cached_property
    def _spans(self) -> dict[str, slice]:
        sizes = {part: len(scales) for part, scales in self.regression.prior_scales.items()}
        return dict(zip(sizes, end_to_end(sizes.values()), strict=True))

    @cached_property
    def _matrices(self) -> dict[str, np.ndarray]:
        """For each predicted part: (weight, row)."""
        parts = self.regression.parts
        return {part: self.design.matrix(part, parts[part]) for part in parts if part != "warp"}

    def _predictors(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        return {part: weights[self._spans[part]] @ x for part, x in self._matrices.items()}

    def _warp(self, weights: np.ndarray) -> np.ndarray:
        return weights[self._spans.get("warp", slice(0))]

    def _values_at(self, weights: np.ndarray, noise: np.ndarray) -> np.ndarray:
        parts = {part: torch.from_numpy(x) for part, x in self._predictors(weights).items()}
        warp = torch.from_numpy(self._warp(weights)) if "warp" in self._spans else None
        free = self.regression.distribution(parts, warp)
        directed = self.form.directed(free, self.rows.parents)
        return directed.quantile(torch.from_numpy(noise)).numpy()

    def _plausible(self, values: np.ndarray) -> np.ndarray:
        """As a simulation would have them."""
        low, high = self.form.limits or (-np.inf, np.inf)
        return values.clip(low, high)

    def _scores(self, weights: np.ndarray, values: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Σ over copies of `shares` times the log density's gradient at `values`: (weight, row).

        Both are (copy, row).
        """
        law = law_of(self.regression.family, self.regression.parts)
        predictors = np.zeros((sums_of(law), *values.shape))
        for part, predictor in self._predictors(weights).items():
            predictors[PREDICTED.index(part)] = predictor
        predictors = predictors.reshape(len(predictors), -1)
        fixed = law, self.regression.knots, self._warp(weights)
        pairs = Pairs(*fixed, predictors, values.ravel())
        slopes = pairs.by_row(pairs.pulls)
        if self.form.ways:
            read = filter(None, (self.form.previous, self.form.action))
            parents = {name: self.rows.parents[name].repeat(len(values)) for name in read}
            copies = replace(self.rows, parents=parents, value=torch.from_numpy(values.ravel()))
            sides = Sides(self.form, copies)
            pairs = Pairs(*fixed, predictors.take(sides.which, 1), sides.previous)
            slopes[:, sides.which] += pairs.by_row(sides(pairs, None)[1])
        # A node far out in a tail may have no density, and has no weight either.
        slopes = np.nan_to_num(slopes, posinf=0, neginf=0).reshape(-1, *values.shape)
        slopes = np.einsum("scr,cr->sr", slopes, shares)
        by_part = [x * slopes[PREDICTED.index(part)] for part, x in self._matrices.items()]
        return np.vstack([*by_part, slopes[len(predictors) :]])

    def scores(self, weights: np.ndarray) -> np.ndarray:
        """The gradient of each recorded row's log density: (weight, row)."""
        values = self.rows.value.numpy()[None]
        return self._scores(weights, values, np.ones(values.shape))

    def residuals(self, weights: np.ndarray, transform: Transform) -> np.ndarray:
        """f(y) - E[f(y) | parents] in each row, for the `transform` f."""
        nodes, shares = quadrature(len(self.rows))
        expected = (transform(self._plausible(self._values_at(weights, nodes))) * shares).sum(0)
        return transform(self.rows.value.numpy()) - expected

    def mean_gradients(self, weights: np.ndarray, transform: Transform) -> np.ndarray:
        """The gradient of E[f(y) | parents], which is Cov(f(y), score): (weight, row)."""
        nodes, shares = quadrature(len(self.rows))
        values = self._values_at(weights, nodes)
        numbers = transform(self._plausible(values))
        return self._scores(weights, values, shares * (numbers - (numbers * shares).sum(0)))
