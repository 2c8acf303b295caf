"""The estimating equations of a default regression's anchors, with their slopes and errors."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.work import CALIBRATION_SAMPLE_ROWS
from causalrl.data.schema import TIME
from causalrl.mechanisms.regression.balance import NormalScores, by_person, moment_covariance
from causalrl.mechanisms.regression.design import Rows
from causalrl.mechanisms.regression.distribution import Flexible
from causalrl.mechanisms.regression.form import Form, Regression
from causalrl.mechanisms.regression.slopes import Pairs, Sides
from causalrl.mechanisms.regression.terms import PREDICTED
from causalrl.model.bound import FittedRows

_NODES = 18
_SPACING = 0.5
_GOLDEN = (5**0.5 - 1) / 2


def _quadrature(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a mean over standard normal noise, each (node, row).

    It is the trapezoid rule, with a different offset in each row. So its error cancels over the
    rows, even where the integrand jumps, as a discrete value does.
    """
    offsets = np.arange(1, rows + 1) * _GOLDEN % 1
    nodes = (np.arange(_NODES)[:, None] + offsets - _NODES / 2) * _SPACING
    weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum(0)


class AnchorEquations:
    """The `EstimatingEquations` g = Σ over rows of h · (f(y) - E[f(y) | parents]) of a regression.

    h is the design of its anchors, and f gives normal scores or the values themselves. g is exact
    at the posterior's `mode`, and how it changes from there is measured on a sample of the rows.
    """

    def __init__(
        self, form: Form, regression: Regression, rows: Rows, fitted: FittedRows, mode: np.ndarray
    ) -> None:
        self.mode = mode
        self.prior_precision = regression.prior_precision
        self.anchors = np.flatnonzero([term.anchored for term in regression.owners])
        self._form = form
        self._regression = regression
        terms = [regression.owners[k] for k in self.anchors]
        of_groups = np.array([bool(term.attributes) for term in terms])

        # A state's gaps go by rank, as decisions do. A reward or a dose counts in its own units.
        schema = fitted.schema
        in_units = fitted.node == schema.reward or (fitted.node == schema.action and schema.dosed)
        ranked = of_groups & (fitted.node in schema.states) | (not in_units)
        ranks = NormalScores.of(rows.value.numpy())
        both: list[tuple[Callable, np.ndarray]] = [(ranks, ranked), (np.asarray, ~ranked)]
        self._transforms = [(f, moments) for f, moments in both if moments.any()]
        """Each f, and the moments that use it."""

        design = rows.design(regression)
        columns = np.vstack([design.basis("by", term.by) for term in dict.fromkeys(terms)])
        instruments = _instruments(columns, of_groups, rows, calendar=fitted.periods is not None)
        residuals = np.hstack([self._residuals(chunk, mode) for chunk in rows.chunks()])
        self.covariance = moment_covariance(instruments, residuals, rows.weights, rows.person)
        instruments *= rows.weights

        places, self._counts = _sample(rows.person, fitted.groups[rows.person])
        self._sample = rows if len(places) == len(rows) else rows.take(places)
        self._instruments = instruments[:, places] * self._counts
        self._unsampled = (instruments * residuals).sum(1) - self._sampled(mode)
        """What g has at the mode beyond the sample's estimate of it."""

    def _outcomes(self, rows: Rows, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """The values at each row's quadrature nodes, those held within the form's limits as in a
        simulation, and the nodes' weights. Each is (node, row)."""
        regression = self._regression
        nodes, shares = _quadrature(len(rows))
        predictors = torch.from_numpy(rows.design(regression).predictors(regression, weights))
        warp = regression.warp_rows(torch.tensor(weights))
        free = Flexible(regression.family, *predictors, warp=warp)
        values = self._form.directed(free, rows.parents).quantile(torch.from_numpy(nodes)).numpy()
        # A dose's limits are not those of its hurdles, or of its change.
        low, high = (not self._form.hurdles and self._form.limits) or (-np.inf, np.inf)
        return values, values.clip(low, high), shares

    def _residuals(self, rows: Rows, weights: np.ndarray) -> np.ndarray:
        """f(y) - E[f(y) | parents]: (moment, row)."""
        _, plausible, shares = self._outcomes(rows, weights)
        residuals = np.empty((len(self.anchors), len(rows)))
        for f, moments in self._transforms:
            residuals[moments] = f(rows.value.numpy()) - (f(plausible) * shares).sum(0)
        return residuals

    def _scores(self, weights: np.ndarray, values: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Σ over copies of `shares` times the log density's gradient at `values`: (weight, row).

        Both are (copy, row), for the sampled rows.
        """
        regression = self._regression
        design = self._sample.design(regression)
        predictors = np.tile(design.predictors(regression, weights), len(values))
        slopes = Pairs(regression, weights, predictors, values.ravel()).row_scores()
        if self._form.ways:
            sides = Sides(self._form, self._sample, values)
            slopes[:, sides.which] += sides(weights, predictors)[0].row_scores()
        # A node far out in a tail may have no density, and has no weight either.
        slopes = np.nan_to_num(slopes, posinf=0, neginf=0).reshape(-1, *values.shape)
        slopes = np.einsum("scr,cr->sr", slopes, shares)
        parts = [x * slopes[PREDICTED.index(p)] for p, x in design.matrices(regression).items()]
        return np.vstack([*parts, slopes[regression.depth :]])

    def score_covariance(self) -> np.ndarray:
        """The filling of the sandwich: Σ over people of their scores' outer product."""
        rows = self._sample
        shares = rows.weights * np.sqrt(self._counts)
        sums = by_person(
            self._scores(self.mode, rows.value.numpy()[None], shares[None]), rows.person
        )
        sums -= sums.mean(1, keepdims=True)
        return sums @ sums.T

    def _sampled(self, weights: np.ndarray) -> np.ndarray:
        """The sample's estimate of g."""
        return (self._instruments * self._residuals(self._sample, weights)).sum(1)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        return self._sampled(weights) + self._unsampled

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        """Minus the derivative of g: (moment, weight). That of E[f(y)] is Cov(f(y), score)."""
        values, plausible, shares = self._outcomes(self._sample, weights)
        jacobian = np.empty((len(self.anchors), len(weights)))
        for f, moments in self._transforms:
            numbers = f(plausible)
            gradients = self._scores(
                weights, values, shares * (numbers - (numbers * shares).sum(0))
            )
            jacobian[moments] = self._instruments[moments] @ gradients.T
        return jacobian


def _instruments(
    columns: np.ndarray, of_groups: np.ndarray, rows: Rows, *, calendar: bool
) -> np.ndarray:
    """Turn the anchors' design, (moment, row), into h, in place. Some of it is `of_groups`."""
    # What all groups miss alike must not pass for a gap, however unequal their sizes.
    common = columns[~of_groups]
    weighted = common * rows.weights
    slopes = np.linalg.lstsq(weighted @ common.T, weighted @ columns[of_groups].T)[0]
    columns[of_groups] -= slopes.T @ common
    if calendar:  # Actions are compared within each period.
        _, period = np.unique(rows.parents[TIME].numpy(), return_inverse=True)
        totals = np.bincount(period, rows.weights)
        for k in np.flatnonzero(~of_groups)[1:]:
            columns[k] -= (np.bincount(period, columns[k] * rows.weights) / totals)[period]
    return columns


def _sample(person: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of the rows on which slopes are measured, and their inverse probabilities.

    They are whole people's, and as many from each group as it can give.
    """
    most = allowance(CALIBRATION_SAMPLE_ROWS)
    if len(group) <= most:
        return np.arange(len(group)), np.ones(len(group))
    shortcut(f"The calibration to the records took its slopes from about {most:,} rows.")
    sizes = np.bincount(group)
    probabilities = (most / np.count_nonzero(sizes) / sizes[group]).clip(max=1)
    lots = np.random.default_rng(0).random(person.max() + 1)[person]
    places = np.flatnonzero(lots <= np.maximum(probabilities, lots.min()))
    return places, 1 / probabilities[places]


def estimating_equations(
    form: Form, fitted: FittedRows, mode: np.ndarray
) -> Iterator[tuple[slice, AnchorEquations]]:
    """The equations of each of a form's regressions, with its span of the `mode`."""
    everyone = Rows.of(fitted)
    if fitted.periods is not None:
        everyone.parents[TIME] = torch.from_numpy(fitted.periods)
    for k, span in enumerate(form.spans):
        rows = everyone.modelled(form, k)
        if len(rows) and np.ptp(rows.value.numpy()):
            yield span, AnchorEquations(form, form.regressions[k], rows, fitted, mode[span])
