"""Holding a default mechanism's posterior to the records, whether or not its form is right.

A likelihood with heavy tails follows the typical row, and takes the rows to be independent. But a
gap between groups, or a policy's value, is a mean over people. Two linear maps of the posterior
mend that.

1. Its covariance is widened to the sandwich (White 1982), by person, wherever that is wider.
2. The anchors a, which are the constants for groups and actions, are made to solve

       g(a, b) = Σ over rows of h · (f(y) - E[f(y) | parents, a, b]) = 0

   given the other weights b. h is the anchors' design, and f gives normal scores or, for the
   reward, the values themselves. So each group's and each action's mean is the recorded one. With
   V the covariance of g, the likelihood for a is exp(-g' V⁻¹ g / 2) (Chernozhukov and Hong 2003).

If the form is right, g has mean zero whatever the care and the dropout were, so little changes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from causalrl.data.schema import TIME
from causalrl.inference.balance import NormalScores, by_person, moment_covariance
from causalrl.inference.laplace import Normal
from causalrl.inference.objective import Objective
from causalrl.mechanisms.default import form_of
from causalrl.mechanisms.gauss_newton import Rows
from causalrl.mechanisms.likelihood import modelled_rows
from causalrl.mechanisms.moments import Moments, Transform
from causalrl.parallel import end_to_end
from causalrl.shortcuts import allowance

_SAMPLE_ROWS, _NEWTON_STEPS, _PROBES = 6_000, 6, 4
_SETTLED = 0.25  # A Newton step's squared length, in posterior SDs.
_POOR = 4.0  # Draws that miss the moments by two standard errors.


@dataclass(frozen=True)
class Calibration:
    """The map θ → θ + shift + (matrix - I)(θ - centre), for some of a block's coordinates."""

    span: slice
    shift: np.ndarray
    matrix: np.ndarray

    def points(self, points: np.ndarray, centre: np.ndarray) -> np.ndarray:
        moved, origin = points.copy(), centre[self.span]
        moved[..., self.span] = (
            origin + self.shift + (points[..., self.span] - origin) @ self.matrix.T
        )
        return moved

    def covariance(self, covariance: np.ndarray) -> np.ndarray:
        moved = covariance.copy()
        moved[self.span] = self.matrix @ moved[self.span]
        moved[:, self.span] = moved[:, self.span] @ self.matrix.T
        return moved


def _power(matrix: np.ndarray, exponent: float, least: float = 0.0) -> np.ndarray:
    """A symmetric matrix's power, once its eigenvalues have been raised to at `least` this."""
    strengths, axes = np.linalg.eigh(matrix)
    floor = max(least, 1e-14 * strengths[-1], 1e-300)
    return (axes * strengths.clip(min=floor) ** exponent) @ axes.T


def _mass(rows: Rows) -> np.ndarray:
    return np.ones(len(rows)) if rows.mass is None else rows.mass.numpy()


@dataclass(frozen=True)
class EstimatingEquations:
    """The moments g of one regression, at and around the posterior's `mode`."""

    moments: Moments
    mode: np.ndarray
    group: np.ndarray
    """Each row's world."""
    period: np.ndarray | None
    """Each row's, numbered from 0, if people entered at different times."""
    is_state: bool
    is_reward: bool

    @cached_property
    def _terms(self) -> list:
        return self.moments.regression.predictors["location"].terms

    @cached_property
    def anchors(self) -> np.ndarray:
        return np.flatnonzero([term.anchored for term in self._terms])

    @cached_property
    def _of_groups(self) -> np.ndarray:
        return np.array([bool(self._terms[k].attributes) for k in self.anchors])

    @cached_property
    def _transforms(self) -> list[tuple[Transform, np.ndarray]]:
        """Each f, and the moments that use it. A state's gaps go by rank, as decisions do."""
        ranked = self._of_groups & self.is_state | (not self.is_reward)
        scores = NormalScores.of(self.moments.rows.value.numpy())
        pairs: list[tuple[Transform, np.ndarray]] = [(scores, ranked), (np.asarray, ~ranked)]
        return [(transform, own) for transform, own in pairs if own.any()]

    def _residuals(self, moments: Moments, weights: np.ndarray) -> np.ndarray:
        """(moment, row)."""
        found = np.empty((len(self.anchors), len(moments.rows)))
        for transform, own in self._transforms:
            found[own] = moments.residuals(weights, transform)
        return found

    @cached_property
    def _recorded(self) -> np.ndarray:
        chunks = (replace(self.moments, rows=rows) for rows in self.moments.rows.chunks())
        return np.hstack([self._residuals(chunk, self.mode) for chunk in chunks])

    @cached_property
    def _instruments(self) -> np.ndarray:
        """h: (moment, row). On a calendar, actions are compared within each period."""
        terms = dict.fromkeys(self._terms[k] for k in self.anchors)
        columns = np.vstack([self.moments.design.basis("by", term.by) for term in terms])
        if self.period is None:
            return columns
        mass = _mass(self.moments.rows)
        for k in np.flatnonzero(~self._of_groups)[1:]:
            means = np.bincount(self.period, columns[k] * mass) / np.bincount(self.period, mass)
            columns[k] -= means[self.period]
        return columns

    @property
    def _person(self) -> np.ndarray:
        assert self.moments.rows.person is not None
        return self.moments.rows.person

    @cached_property
    def _sample(self) -> tuple[Moments, np.ndarray, np.ndarray]:
        """The rows on which slopes are measured: their moments, places, and inverse chances.

        They are whole people's, and as many from each group as it can give.
        """
        sizes = np.bincount(self.group)
        share = allowance(_SAMPLE_ROWS) / np.count_nonzero(sizes) / sizes.clip(1)
        chances = share.clip(max=1)[self.group]
        if len(chances) <= allowance(_SAMPLE_ROWS):
            return self.moments, np.arange(len(chances)), np.ones(len(chances))
        lots = np.random.default_rng(0).random(self._person.max() + 1)[self._person]
        places = np.flatnonzero(lots <= np.maximum(chances, lots.min()))
        rows = self.moments.rows.take(torch.from_numpy(places))
        return replace(self.moments, rows=rows), places, 1 / chances[places]

    @cached_property
    def _sampled_instruments(self) -> np.ndarray:
        _, places, counts = self._sample
        return (self._instruments * _mass(self.moments.rows))[:, places] * counts

    def score_covariance(self) -> np.ndarray:
        """The filling of the sandwich: Σ over people of their scores' outer product."""
        moments, places, counts = self._sample
        scores = moments.scores(self.mode) * _mass(moments.rows) * np.sqrt(counts)
        sums = by_person(scores, self._person[places])
        sums -= sums.mean(1, keepdims=True)
        return sums @ sums.T

    @cached_property
    def prior_precision(self) -> np.ndarray:
        return torch.cat(list(self.moments.regression.prior_scales.values())).numpy() ** -2.0

    @cached_property
    def covariance(self) -> np.ndarray:
        """V."""
        mass = _mass(self.moments.rows)
        return moment_covariance(self._instruments, self._recorded, mass, self._person)

    @cached_property
    def _unsampled(self) -> np.ndarray:
        """What g has at the mode beyond the sample's estimate of it."""
        everyone = (self._instruments * self._recorded) @ _mass(self.moments.rows)
        return everyone - self._sampled(self.mode)

    def _sampled(self, weights: np.ndarray) -> np.ndarray:
        return (self._sampled_instruments * self._residuals(self._sample[0], weights)).sum(1)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        return self._sampled(weights) + self._unsampled

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        """Minus the derivative of g: (moment, weight)."""
        found = np.empty((len(self.anchors), len(weights)))
        for transform, own in self._transforms:
            gradients = self._sample[0].mean_gradients(weights, transform)
            found[own] = self._sampled_instruments[own] @ gradients.T
        return found


def _sandwich(equations: EstimatingEquations, root: np.ndarray) -> np.ndarray:
    """The matrix that widens the normal with this covariance `root` to the sandwich."""
    filling = equations.score_covariance() + np.diag(equations.prior_precision)
    return root @ _power(root.T @ filling @ root, 0.5, least=1) @ np.linalg.inv(root)


def _anchoring(
    equations: EstimatingEquations, root: np.ndarray, widened: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The shift and the matrix that make the anchors solve their equations, by Newton's method.

    `root` and `widened` are roots of the posterior's covariance, before the sandwich and after.
    """
    anchors, point = equations.anchors, equations.mode.copy()
    prior = np.diag(equations.prior_precision[anchors])
    columns = np.linalg.inv(root)[:, anchors]
    # In these coordinates the likelihood's information for a, given b, is the identity.
    whiten = _power(columns.T @ columns - prior, 0.5, least=1e-3 * prior.diagonal().min())
    for _ in range(_NEWTON_STEPS):
        jacobian = equations.jacobian(point)
        sizes = np.abs(jacobian[:, anchors]).max(1).clip(min=1e-300)
        inverse = np.linalg.pinv(jacobian[:, anchors] / sizes[:, None], 1e-8) / sizes
        errors = whiten @ inverse @ equations.covariance @ inverse.T @ whiten
        # The moments are never taken to tell more than the likelihood would if it were right.
        information = whiten @ _power(errors, -1, least=1) @ whiten
        spread = np.linalg.inv(information + prior)
        gain = spread @ information @ inverse
        step = gain @ equations(point) - spread @ prior @ point[anchors]
        point[anchors] += step / max(np.abs(step).max(), 1)
        if step @ (information + prior) @ step < _SETTLED:
            break

    # a keeps its own noise given b, rescaled, and follows b so that g stays as it is.
    columns = np.linalg.inv(widened)
    conditional = columns[:, anchors].T @ columns
    own_noise = _power(conditional[:, anchors], -0.5) @ conditional
    jacobian[:, anchors] = 0
    matrix = np.eye(len(point))
    matrix[anchors] = _power(spread, 0.5) @ own_noise - gain @ jacobian
    return point - equations.mode, matrix


def _misfit(equations: EstimatingEquations, shift: np.ndarray, root: np.ndarray) -> float:
    """The mean of g' V⁻¹ g for each moment, over a few draws. It should be about 1."""
    noise = np.random.default_rng(0).standard_normal((_PROBES // 2, len(root))) @ root.T
    moments = np.array([equations(equations.mode + shift + x) for x in (*noise, *-noise)])
    sizes = np.sqrt(equations.covariance.diagonal()).clip(min=1e-150)
    precision = np.linalg.pinv(equations.covariance / sizes / sizes[:, None], 1e-8)
    return float(np.nan_to_num((moments / sizes @ precision * moments / sizes).mean(), nan=np.inf))


def _calibrated(equations: EstimatingEquations, covariance: np.ndarray, span: slice) -> Calibration:
    """Both maps for one regression. They are linear, so where its means are far from linear in its
    weights they may leave the draws further from the records, and are then not used."""
    root = np.linalg.cholesky(covariance)
    widening = _sandwich(equations, root)
    shift, anchoring = _anchoring(equations, root, widening @ root)
    matrix = anchoring @ widening
    after = _misfit(equations, shift, matrix @ root)
    if after > _POOR and after > _misfit(equations, 0 * shift, root):
        return Calibration(span, 0 * shift, np.eye(len(root)))
    return Calibration(span, shift, matrix)


def estimating_equations(
    objective: Objective, mode: np.ndarray
) -> Iterator[tuple[EstimatingEquations, slice]]:
    """Those of each regression of a default mechanism that is fitted alone, and its coordinates."""
    equation, *others = objective.equations
    model, data = objective.records.model, objective.records.data
    hidden = any(x.node in (*model.traits, *model.moving) for x in equation.parents.values())
    if others or hidden or (form := form_of(equation.mechanism)) is None:
        return
    (values,), ((person, step),) = objective.rows, objective.cells
    parents = {name: values[name].double() for name in equation.parents}
    parents[TIME] = torch.from_numpy(data.times[person, step])
    calendar = np.ptp(data.start) and not data.schema.clock.irregular and TIME in model.graph.dag
    everyone = Rows(parents, values[equation.node].double(), objective.masses[0], person=person)
    sizes = (sum(map(len, x.prior_scales.values())) for x in form.regressions)
    for k, span in enumerate(end_to_end(sizes)):
        rows = modelled_rows(form, k, everyone)
        if len(rows) and np.ptp(rows.value.numpy()):
            moments = Moments(form, form.regressions[k], rows)
            roles = equation.node in model.states, equation.node == data.schema.reward
            period = np.unique(rows.parents[TIME].numpy(), return_inverse=True)[1]
            strata = data.world[rows.person], period if calendar else None
            yield EstimatingEquations(moments, mode[span], *strata, *roles), span


@np.errstate(all="ignore")
def calibrations(objective: Objective, normal: Normal) -> list[Calibration]:
    """The maps for a block whose posterior, given its completed rows, is about this normal."""
    return [
        _calibrated(equations, normal.root[span] @ normal.root[span].T, span)
        for equations, span in estimating_equations(objective, normal.mean)
    ]
