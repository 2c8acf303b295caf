"""Holding a default mechanism's posterior to the records, whether or not its form is right.

A likelihood with heavy tails follows the typical row, and takes the rows to be independent. But a
gap between groups, or a policy's value, is a mean over people. Two linear maps of the posterior
mend that.

1. Its covariance is widened to the sandwich (White 1982), by person, wherever that is wider.
2. The anchors a, which are the constants for groups and actions, are made to solve

       g(a, b) = Σ over rows of h · (f(y) - E[f(y) | parents, a, b]) = 0

   given the other weights b. h is the anchors' design, and f gives normal scores or, for the
   reward and a dose, the values. So each group's and each action's mean is the recorded one. With
   V the covariance of g, the likelihood for a is exp(-g' V⁻¹ g / 2) (Chernozhukov and Hong 2003).

If the form is right, g has mean zero whatever the behaviour policy and the dropout were, so little
changes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from causalrl.constants.checks import MAX_CALIBRATION_MISFIT
from causalrl.constants.work import CALIBRATION_TRAIT_DRAWS, MAX_CALIBRATION_STEPS
from causalrl.inference.effects.blocks import Block, matrix_power
from causalrl.inference.laplace import Normal
from causalrl.inference.latent.marginal import Marginal
from causalrl.model.bound import EstimatingEquations
from causalrl.model.mechanism import Mechanism
from causalrl.model.records import Records

_SETTLED = 0.25
"""The squared length, in posterior SDs, of a Newton step that is the last."""


def _anchoring(
    equations: EstimatingEquations, root: np.ndarray, widened: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The shift and the matrix that make the anchors solve their equations, by Newton's method.

    `root` and `widened` are roots of the posterior's covariance, before the sandwich and after.
    """
    anchors = equations.anchors
    point = equations.mode.copy()
    prior = np.diag(equations.prior_precision[anchors])
    columns = np.linalg.inv(root)[:, anchors]
    # In these coordinates the likelihood's information for a, given b, is the identity.
    whiten = matrix_power(columns.T @ columns - prior, 0.5, least=1e-3 * prior.diagonal().min())
    for _ in range(MAX_CALIBRATION_STEPS):
        jacobian = equations.jacobian(point)
        sizes = abs(jacobian[:, anchors]).max(1).clip(1e-300)
        inverse = np.linalg.pinv(jacobian[:, anchors] / sizes[:, None], 1e-8) / sizes
        errors = whiten @ inverse @ equations.covariance @ inverse.T @ whiten
        # The moments are never taken to tell more than the likelihood would if it were right.
        information = whiten @ matrix_power(errors, -1, least=1) @ whiten
        precision = information + prior
        spread = np.linalg.inv(precision)
        gain = spread @ information @ inverse
        step = gain @ equations(point) - spread @ prior @ point[anchors]
        point[anchors] += step / max(abs(step).max(), 1)
        if step @ precision @ step < _SETTLED:
            break

    # a keeps its own noise given b, rescaled, and follows b so that g stays as it is.
    columns = np.linalg.inv(widened)
    conditional = columns[:, anchors].T @ columns
    noise = matrix_power(conditional[:, anchors], -0.5) @ conditional
    jacobian[:, anchors] = 0
    matrix = np.eye(len(point))
    matrix[anchors] = matrix_power(spread, 0.5) @ noise - gain @ jacobian
    return point - equations.mode, matrix


def _misfit(equations: EstimatingEquations, shift: np.ndarray | float, root: np.ndarray) -> float:
    """The mean of g' V⁻¹ g for each moment, over a few draws. It should be about 1."""
    noise = np.random.default_rng(0).standard_normal((2, len(root))) @ root.T
    sizes = np.sqrt(equations.covariance.diagonal()).clip(1e-150)
    moments = [equations(equations.mode + shift + x) for x in (*noise, *-noise)] / sizes
    precision = np.linalg.pinv(equations.covariance / sizes / sizes[:, None], 1e-8)
    return np.nan_to_num((moments @ precision * moments).mean(), nan=np.inf)


def _regressions(
    normal: Normal, records: Records
) -> Iterator[tuple[EstimatingEquations, np.ndarray, np.ndarray]]:
    """Each set of estimating equations in a block, its coordinates, and their covariance's root."""
    for equation in normal.objective.equations:
        moves = any(parent.node in records.model.moving for parent in equation.parents.values())
        if equation.sites and not moves:
            sites = [normal.objective.coordinates.places[site] for site in equation.sites]
            places = np.concatenate(sites, axis=None)
            mode = normal.mean[places]
            rows = records.fitted_rows(equation, records.whole(equation))
            for span, equations in equation.mechanism.estimating_equations(rows, mode):
                root = normal.root[places[span]]
                yield equations, places[span], np.linalg.cholesky(root @ root.T)


def _with_even_traits(objective: Marginal, normal: Normal) -> Iterator[Records]:
    """The records with each of some draws of the latent nodes.

    A trait with no cause is alike in all groups. So if it is continuous, each group's mean of it
    is moved to everyone's, and the gap that it had absorbed is left in the residuals.
    """
    records = objective.records
    data = records.data
    mode = objective.coordinates.parameters(normal.mean[None].repeat(CALIBRATION_TRAIT_DRAWS, 0))
    marginal = objective.on(records.derive(mode, only=objective.moving))
    drawn = marginal.sample(mode, CALIBRATION_TRAIT_DRAWS, np.random.default_rng(0)).values
    for k in range(CALIBRATION_TRAIT_DRAWS):
        latent = {name: x[k : k + 1] for name, x in drawn.items()}
        for name in objective.window.traits:
            if not records.model.nodes[name].parents:
                values = latent[name].numpy()[0]
                sums = np.bincount(data.world, values * data.mass)
                values += sums.sum() / data.mass.sum()
                values -= sums[data.world] / data.group_sizes[data.world]
        yield replace(records, values={**records.values, **latent})


@np.errstate(all="ignore")
def calibrate(block: Block) -> None:
    """Apply both maps, in place, to each regression of a block that has estimating equations.

    The maps are linear, so where a regression's means are far from linear in its weights they may
    leave the draws further from the records, and are then not used. With latent nodes there is
    only a shift, averaged over their draws: the marginal likelihood is by person already.
    """
    normal = block.normal
    objective = block.objective
    offered = {type(equation.mechanism).estimating_equations for equation in objective.equations}
    if not normal or offered == {Mechanism.estimating_equations}:
        return
    if isinstance(objective, Marginal):
        for records in _with_even_traits(objective, normal):
            for equations, places, root in _regressions(normal, records):
                shift = _anchoring(equations, root, root)[0] / CALIBRATION_TRAIT_DRAWS
                block.points[:, places] += shift
                block.mean[places] += shift
        return
    for equations, places, root in _regressions(normal, objective.records):
        filling = equations.score_covariance() + np.diag(equations.prior_precision)
        widened = root @ matrix_power(root.T @ filling @ root, 0.5, least=1)
        shift, anchoring = _anchoring(equations, root, widened)
        misfit = _misfit(equations, shift, anchoring @ widened)
        if misfit > MAX_CALIBRATION_MISFIT and misfit > _misfit(equations, 0, root):
            continue
        matrix = anchoring @ widened @ np.linalg.inv(root)
        deviations = block.points[:, places] - block.mean[places]
        block.mean[places] += shift
        block.points[:, places] = block.mean[places] + deviations @ matrix.T
        block.covariance[places] = matrix @ block.covariance[places]
        block.covariance[:, places] = block.covariance[:, places] @ matrix.T
