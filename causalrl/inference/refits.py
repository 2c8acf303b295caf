"""A fit's own forms, with parameters from other sets of people."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from causalrl.constants.work import TRAINING_PATIENCE
from causalrl.inference.draws import as_draws
from causalrl.inference.effects.blocks import Block
from causalrl.inference.effects.calibration import calibrate
from causalrl.inference.ensemble import has_network
from causalrl.inference.laplace import Normal, laplace, maximise, nearby_mode
from causalrl.inference.latent.marginal import Marginal, objectives
from causalrl.inference.objective import Objective
from causalrl.model.model import Draws
from causalrl.model.records import Records


def _estimates(
    objective: Objective, samples: list[Records], origin: np.ndarray
) -> Iterator[np.ndarray]:
    """A block's estimate from each sample, sought from the `origin`."""
    normal = None
    for sample in samples:
        own = objective.on(sample)
        if has_network(own):  # Its mode would overfit, so it only gets a little more training.
            yield maximise(own, origin, maxiter=TRAINING_PATIENCE)
        elif normal and isinstance(own, Marginal):  # Its curvature is costly, and much the same.
            yield nearby_mode(Normal(own, origin, normal.root))
        else:
            normal = laplace(own, origin, near=True)
            block = Block.across_imputations(normal, normal.mean[None], {})
            # Only a reward's calibration follows outliers that the likelihood does not.
            if objective.node == sample.data.schema.reward:
                calibrate(block)
            yield block.mean


def perturbed(posterior_mean: Draws, samples: list[Records]) -> Draws:
    """A draw for each sample of completed records: the posterior mean, moved as far as the sample's
    estimate is from the mean of them all. The behaviour policy stays as it is."""
    model = posterior_mean.model
    parameters: dict = {}
    for objective in objectives(samples[0], model.dynamics):
        if objective.coordinates.sizes:
            origin = objective.coordinates.point(posterior_mean.parameters).numpy()
            estimates = list(_estimates(objective, samples, origin[0]))
            points = origin + estimates - np.mean(estimates, 0)
            parameters |= objective.coordinates.parameters(points)
    return as_draws(model, parameters, posterior_mean.take(np.zeros(len(samples), int)))
