"""A fit's own forms, with parameters from other sets of people."""

from __future__ import annotations

import numpy as np

from causalrl.constants.work import TRAINING_PATIENCE
from causalrl.inference.draws import as_draws
from causalrl.inference.effects.blocks import Block
from causalrl.inference.effects.calibration import calibrate
from causalrl.inference.ensemble import has_network
from causalrl.inference.laplace import laplace, maximise
from causalrl.inference.latent.marginal import objectives
from causalrl.inference.objective import Objective
from causalrl.model.model import Draws
from causalrl.model.records import Records


def _nudged(objective: Objective, start: np.ndarray) -> np.ndarray:
    """A network after a little more training. Its mode would overfit, and is far to seek."""
    return maximise(objective, start, maxiter=TRAINING_PATIENCE)


def perturbed(posterior_mean: Draws, samples: list[Records]) -> Draws:
    """A draw for each sample of completed records: the posterior mean, moved as far as the sample's
    estimate is from the mean of them all. The behaviour policy stays as it is."""
    model = posterior_mean.model
    parameters: dict = {}
    for objective in objectives(samples[0], model.dynamics):
        if objective.coordinates.sizes:
            origin = objective.coordinates.point(posterior_mean.parameters).numpy()
            estimates = []
            for sample in samples:
                if has_network(objective):
                    estimates.append(_nudged(objective.on(sample), origin[0]))
                    continue
                normal = laplace(objective.on(sample), origin[0], near=True)
                block = Block.across_imputations(normal, normal.mean[None], {})
                # Only a reward's calibration follows outliers that the likelihood does not.
                if objective.node == model.schema.reward:
                    calibrate(block)
                estimates.append(block.mean)
            points = origin + estimates - np.mean(estimates, 0)
            parameters |= objective.coordinates.parameters(points)
    return as_draws(model, parameters, posterior_mean.take(np.zeros(len(samples), int)))
