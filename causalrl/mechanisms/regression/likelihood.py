"""The log posterior of a default mechanism's weights, with its gradient in closed form."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from causalrl.kernels.jit import operands
from causalrl.mechanisms.regression.design import Design, Rows
from causalrl.mechanisms.regression.form import Form
from causalrl.mechanisms.regression.kernels.lookups import product
from causalrl.mechanisms.regression.slopes import Pairs, Sides
from causalrl.mechanisms.regression.tables import LEADING
from causalrl.mechanisms.regression.terms import PREDICTED

# The steps of finite differences. The location and the warp may count in units of a very small
# scale, unlike the other parts.
_FINE_STEP = 2e-8
_STEP = 1e-5
_SIGNS = np.array([[-1], [1]])
"""Turns the probit of staying into the scores of moving and of staying."""


class _StayLikelihood:
    """The likelihood of the site `stay`: a probit for each action that may hold the value."""

    def __init__(self, form: Form, rows: Rows) -> None:
        counts = np.zeros((2, len(form.holding)))
        np.add.at(counts, (rows.stayed(form) * 1, rows.actions(form)), rows.weights)
        self.counts = counts.compress(form.holding, 1)
        """(moved or stayed, action)."""

    def _hazard(self, stay: np.ndarray) -> np.ndarray:
        """The slope of log Φ at each outcome's score."""
        return np.sqrt(2 / np.pi) / special.erfcx(-_SIGNS * stay / np.sqrt(2))

    def gradient(self, stay: np.ndarray, slopes: bool) -> tuple[float, np.ndarray]:
        total = (self.counts * special.log_ndtr(_SIGNS * stay)).sum()
        return total, (self.counts * _SIGNS * self._hazard(stay)).sum(0)

    def curvature(self, stay: np.ndarray) -> np.ndarray:
        hazard = self._hazard(stay)
        return np.diag((self.counts * hazard * (hazard + _SIGNS * stay)).sum(0))


class _RegressionLikelihood:
    """The likelihood of the weights of a form's kth regression, on some of its rows."""

    def __init__(self, form: Form, k: int, rows: Rows) -> None:
        self.regression = form.regressions[k]
        self.tables = form.tables[k]
        self.rows = rows
        self.values = rows.value.numpy()
        self.sides = Sides(form, rows, self.values) if form.ways else None
        parents = [rows.parents[name][None] for name in form.parents]
        self.operands: Any = operands([None] * LEADING + parents, 1)

    def _predictors(self, weights: np.ndarray) -> np.ndarray:
        """(part, row)."""
        predictors = np.empty((self.regression.depth, len(self.values)))
        product(self.tables.plan, self.operands.table, self.tables(weights), predictors, False)
        return predictors

    def _scores(self, weights: np.ndarray, predictors: np.ndarray, moved: Any = None) -> tuple:
        """The log likelihood, its slopes by the predictors and by the warp, and the moved cuts."""
        pairs = Pairs(self.regression, weights, predictors, self.values)
        total = pairs.density @ self.rows.weights
        by_predictor, by_step = pairs.total_scores(self.rows.weights)
        if self.sides:
            pairs, moved = self.sides(weights, predictors, moved)
            counts = self.rows.weights[self.sides.which]
            more_by_predictor, more_by_step = pairs.total_scores(counts)
            total += pairs.density @ counts
            by_predictor[:, self.sides.which] += more_by_predictor
            by_step += more_by_step
        return total, by_predictor, by_step, moved

    def gradient(self, weights: np.ndarray, slopes: bool) -> tuple[float, Any]:
        """The log likelihood and, if `slopes` are wanted, its gradient."""
        predictors = self._predictors(weights)
        if not (slopes or self.sides):
            pairs = Pairs(self.regression, weights, predictors, self.values, slopes=False)
            return pairs.density @ self.rows.weights, 0
        total, by_predictor, by_step, _ = self._scores(weights, predictors)
        by_entry = np.zeros(self.tables.matrix.shape[1])
        product(self.tables.plan, self.operands.table, by_entry, by_predictor, True)
        by_weight = np.bincount(self.tables.places, self.tables.matrix @ by_entry)
        return total, np.concatenate([by_weight, by_step])

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        """Minus the Hessian.

        A row's second derivatives by its few linear predictors are central differences of its
        slopes. The design matrices then carry them to the weights.
        """
        predictors = self._predictors(weights)
        matrices = Design(self.regression, self.rows).matrices(self.regression)
        parts = [(PREDICTED.index(x), self.regression.spans[x], matrices[x]) for x in matrices]
        moved = self._scores(weights, predictors)[3] if self.sides else None

        def fall(step: float, of_weights: Any, of_predictors: Any) -> list[np.ndarray]:
            """How fast the slopes by the predictors and by the warp fall, in some direction."""
            up, down = (
                self._scores(weights + x * of_weights, predictors + x * of_predictors, moved)
                for x in (step, -step)
            )
            return [(down[k] - up[k]) / (2 * step) for k in (1, 2)]

        upper = np.zeros((len(weights), len(weights)))
        for n, (k, span, matrix) in enumerate(parts):
            by_predictor, _ = fall(_STEP if k else _FINE_STEP, 0, np.eye(len(predictors), 1, -k))
            for j, other_span, other in parts[n:]:
                upper[span, other_span] = matrix * by_predictor[j] @ other.T
        warp = span.stop  # Its steps come after the last linear predictor's weights.
        for m, direction in enumerate(np.eye(len(weights))[warp:], warp):
            by_predictor, upper[warp:, m] = fall(_FINE_STEP, direction, 0)
            for k, span, matrix in parts:
                upper[span, m] = matrix @ by_predictor[k]
        return np.triu(upper) + np.triu(upper, 1).T


class FormPosterior:
    """A form's `LogPosterior`: normal priors, and a sum of likelihoods that each read one span."""

    def __init__(self, form: Form, rows: Rows) -> None:
        self.likelihoods: list[tuple[slice, _RegressionLikelihood | _StayLikelihood]] = [
            (span, _RegressionLikelihood(form, k, chunk))
            for k, span in enumerate(form.spans)
            for chunk in rows.modelled(form, k).chunks()
        ]
        if form.holding:
            self.likelihoods.append((slice(form.spans[-1].stop, None), _StayLikelihood(form, rows)))
        scales = [regression.prior_scales for regression in form.regressions]
        self.precision = np.concatenate([*scales, form.stay_scales]) ** -2

    @np.errstate(all="ignore")  # A wild point gives NaN, and is turned down.
    def gradient(
        self, point: np.ndarray, weight: float = 1.0, slopes: bool = True
    ) -> tuple[float, np.ndarray]:
        gradient = -self.precision * point
        total = gradient @ point / 2
        for span, likelihood in self.likelihoods:
            value, slope = likelihood.gradient(point[span], slopes)
            total += weight * value
            gradient[span] += weight * slope
        return float(total), gradient

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        return points**2 @ self.precision / -2

    def value(self, point: np.ndarray) -> float:
        return self.gradient(point, slopes=False)[0]

    @np.errstate(all="ignore")
    def curvature(self, point: np.ndarray) -> np.ndarray:
        curvature = np.diag(self.precision)
        for span, likelihood in self.likelihoods:
            curvature[span, span] += likelihood.curvature(point[span])
        return curvature
