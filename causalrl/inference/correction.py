"""Correcting a fit by a sampler, for the people whose latent nodes no normal describes.

By Fisher's identity, the gradient of a person's marginal likelihood is the posterior mean of that
of their complete data. Markov chains estimate it, and whatever the particles' gradient lacks is
added to the objective as a tilt. That moves the mode, and leaves the curvature as it was.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.shortcuts import allowance
from causalrl.constants.work import CORRECTION_CHAINS, CORRECTION_ROUNDS, CORRECTION_SWEEPS
from causalrl.inference.draws import as_draws
from causalrl.inference.laplace import Normal, laplace
from causalrl.inference.latent.imputation import Smoother
from causalrl.inference.latent.marginal import Marginal
from causalrl.model.model import Draws
from causalrl.model.records import Records


@torch.enable_grad()
def _lack(marginal: Marginal, point: np.ndarray, chains: Records, weights: Tensor) -> np.ndarray:
    """The chains' estimate of the log likelihood's gradient, less that of the particles."""
    leaf = torch.tensor(point, requires_grad=True)
    parameters, _ = marginal.coordinates.with_jacobian(leaf)
    draw = {site: x[None] for site, x in parameters.items()}
    records = chains.derive(draw, only=marginal.moving)
    total = -marginal.log_likelihoods(parameters)[0] @ weights
    for equation, cells in zip(marginal.equations, marginal.cells, strict=True):
        if len(cells[0]):
            density = equation.log_density(draw, *records.inputs(equation, cells))
            total = total + density.mean(0) @ weights[cells[0]]
    return torch.autograd.grad(total, leaf)[0].numpy()


def corrected(normal: Normal, mode: Draws, rng: np.random.Generator) -> tuple[Normal, int]:
    """The latent nodes' block, moved to the sampler's mode, and for how many people it was run.

    `mode` has all the model's parameters.
    """
    marginal = normal.objective
    assert isinstance(marginal, Marginal)
    fresh = Marginal(marginal.records.derive(mode.parameters), marginal.equations)
    poor = np.flatnonzero(fresh.sample(mode.parameters, 1, rng).poor)
    if not len(poor):
        return normal, 0
    records = marginal.records.take(poor)
    theirs = marginal.on(records)
    repeated = mode.take(np.zeros(CORRECTION_CHAINS, int))
    filled = {node: records.values[node] for node in records.gapped}
    sampler = Smoother(repeated, records.data, rng, filled)
    sampler.resort_to_sampler(np.ones(len(poor), bool))
    lacks = []
    for _ in range(allowance(CORRECTION_ROUNDS)):
        parameters = marginal.coordinates.parameters(normal.mean[None])
        sampler.draws = as_draws(mode.model, parameters, repeated)
        theirs.adapt(normal.mean)
        chains = sampler.sweep(CORRECTION_SWEEPS, mode.model.latent)
        lacks.append(_lack(theirs, normal.mean, chains, marginal.evidence[poor]))
        # The early rounds began far from the mode, and from the sampler's own distribution.
        marginal.tilt = np.mean(lacks[len(lacks) // 2 :], 0)
        normal = replace(normal, mean=normal.optimised(5))
    return laplace(marginal, normal.mean, near=True), len(poor)
