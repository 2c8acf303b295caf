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

import numpy as np
import torch

from causalrl._runtime.parallel import end_to_end
from causalrl.inference.laplace import Normal
from causalrl.inference.latent.quadrature import Marginal
from causalrl.inference.objective import Objective
from causalrl.model.bound import EstimatingEquations
from causalrl.model.mechanism import Mechanism
from causalrl.model.records import Records

_NEWTON_STEPS, _PROBES, _TRAIT_DRAWS = 6, 4, 8
_SETTLED = 0.25  # A Newton step's squared length, in posterior SDs.
_POOR = 4.0  # Draws that miss the moments by two standard errors.


@dataclass(frozen=True)
class Calibration:
    """The map θ → θ + shift + (matrix - I)(θ - centre), for some of a block's coordinates."""

    span: np.ndarray | slice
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


def _calibrated(
    equations: EstimatingEquations, covariance: np.ndarray, span: np.ndarray
) -> Calibration:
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


def _all_equations(
    objective: Objective, records: Records, normal: Normal
) -> Iterator[tuple[EstimatingEquations, np.ndarray, np.ndarray]]:
    """For each set of equations in a block: the set, its covariance and its place."""
    coordinates = objective.coordinates
    spans = dict(zip(coordinates.shapes, end_to_end(coordinates.sizes), strict=True))
    for equation in (e for e in objective.equations if e.sites):
        if any(parent.node in records.model.moving for parent in equation.parents.values()):
            continue
        own = np.concatenate([np.r_[spans[site]] for site in equation.sites])
        rows = records.fitted_rows(equation, records.whole(equation))
        for part, equations in equation.mechanism.estimating_equations(rows, normal.mean[own]):
            span = own[part]
            yield equations, normal.root[span] @ normal.root[span].T, span


def _with_even_traits(objective: Marginal, normal: Normal) -> Iterator[Records]:
    """The records with some draws of the latent traits.

    A trait with no cause is alike in all groups. So if it is continuous, each group's mean of it
    is moved to everyone's, and the gap that it had absorbed is left in the residuals.
    """
    records, data = objective.records, objective.records.data
    parameters = objective.coordinates.parameters(torch.from_numpy(normal.mean[None]))
    drawn = objective.sample(parameters, _TRAIT_DRAWS, np.random.default_rng(0))
    for name, values in drawn.items():
        if records.model.nodes[name].space.levels or records.model.nodes[name].parents:
            continue
        for row in values.numpy():
            means = np.bincount(data.world, row * data.mass, data.schema.worlds)
            row += means.sum() / data.mass.sum() - means[data.world] / data.group_sizes[data.world]
    for k in range(_TRAIT_DRAWS):
        traits = {name: values[k, None] for name, values in drawn.items()}
        yield replace(records, values=records.values | traits)


def _given_traits(objective: Marginal, normal: Normal) -> list[Calibration]:
    """Shifts alone, averaged over the traits. The marginal likelihood is by person already."""
    offers = (type(e.mechanism).estimating_equations for e in objective.equations)
    if all(method is Mechanism.estimating_equations for method in offers):
        return []
    shift = np.zeros(len(normal.mean))
    for records in _with_even_traits(objective, normal):
        for equations, covariance, span in _all_equations(objective, records, normal):
            root = np.linalg.cholesky(covariance)
            shift[span] += _anchoring(equations, root, root)[0] / _TRAIT_DRAWS
    return [Calibration(slice(None), shift, np.eye(len(shift)))]


@np.errstate(all="ignore")
def calibrations(objective: Objective, normal: Normal) -> list[Calibration]:
    """The maps for a block whose posterior, given its completed rows, is about this normal."""
    if isinstance(objective, Marginal):
        return _given_traits(objective, normal)
    return [_calibrated(*x) for x in _all_equations(objective, objective.records, normal)]
