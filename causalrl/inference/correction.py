"""Correcting a fit for the error of the few particles that integrate its latent nodes out.

The log of a mean over a few particles is biased, and over many people that bias outgrows the
posterior's SD. So the gradient is estimated again at the mode, more finely, and whatever the
particles' own lacks is added to the objective as a tilt. That moves the mode, and leaves the
curvature as it was.

Most people just get many more particles. Those whose latent nodes no normal describes get Markov
chains: by Fisher's identity, the gradient of a person's marginal likelihood is the posterior mean
of that of their complete data.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.shortcuts import allowance
from causalrl.constants.checks import MAX_UNCORRECTED_MOVE
from causalrl.constants.work import (
    CORRECTION_BATCHES,
    CORRECTION_CHAINS,
    CORRECTION_ROUNDS,
    CORRECTION_SWEEPS,
)
from causalrl.inference.draws import as_draws
from causalrl.inference.laplace import Normal, laplace
from causalrl.inference.latent.imputation import Smoother
from causalrl.inference.latent.marginal import Marginal
from causalrl.model.model import Draws
from causalrl.model.records import Records


@torch.enable_grad()
def _by_particles(
    marginal: Marginal, point: np.ndarray, weights: Tensor, batch: int = 0
) -> np.ndarray:
    """The gradient of a weighted sum of people's log likelihoods, by one batch of particles."""
    leaf = torch.tensor(point, requires_grad=True)
    parameters, _ = marginal.coordinates.with_jacobian(leaf)
    each, _ = marginal.log_likelihoods(parameters, batch)
    return torch.autograd.grad(each @ weights, leaf)[0].numpy()


@torch.no_grad()
def _by_many_particles(marginal: Marginal, point: np.ndarray, weights: Tensor) -> np.ndarray:
    """The same by many batches, each of which counts by its share of a person's likelihood."""
    parameters = marginal.coordinates.parameters(point)
    batches = range(1, 1 + allowance(CORRECTION_BATCHES))
    logs = torch.stack([marginal.log_likelihoods(parameters, batch)[0] for batch in batches])
    shares = logs.softmax(0).nan_to_num()
    parts = zip(weights * shares, batches, strict=True)
    return np.sum([_by_particles(marginal, point, *part) for part in parts], 0)


@torch.enable_grad()
def _by_chains(
    marginal: Marginal, point: np.ndarray, weights: Tensor, chains: Records
) -> np.ndarray:
    """The same as a mean over chains of completed records."""
    leaf = torch.tensor(point, requires_grad=True)
    parameters, _ = marginal.coordinates.with_jacobian(leaf)
    draw = {site: x[None] for site, x in parameters.items()}
    records = chains.derive(draw, only=marginal.moving)
    total = 0 * leaf.sum()
    for equation, cells in zip(marginal.equations, marginal.cells, strict=True):
        if len(cells[0]):
            density = equation.log_density(draw, *records.inputs(equation, cells))
            total = total + density.mean(0) @ weights[cells[0]]
    return torch.autograd.grad(total, leaf)[0].numpy()


def _sampled(normal: Normal, mode: Draws, poor: np.ndarray, rng: np.random.Generator) -> Normal:
    """The normal, moved in rounds as chains for the `poor` people, (person,), add to its tilt."""
    marginal = normal.objective
    assert isinstance(marginal, Marginal)
    weights = marginal.evidence * torch.from_numpy(poor)
    records = marginal.records.take(np.flatnonzero(poor))
    theirs = marginal.on(records)
    repeated = mode.take(np.zeros(CORRECTION_CHAINS, int))
    filled = {node: records.values[node] for node in records.gapped}
    sampler = Smoother(repeated, records.data, rng, filled)
    sampler.resort_to_sampler(np.ones(poor.sum(), bool))
    others = marginal.tilt
    lacks = []
    for _ in range(allowance(CORRECTION_ROUNDS)):
        parameters = marginal.coordinates.parameters(normal.mean[None])
        sampler.draws = as_draws(mode.model, parameters, repeated)
        chains = sampler.sweep(CORRECTION_SWEEPS, mode.model.latent)
        own = _by_particles(marginal, normal.mean, weights)
        lacks.append(_by_chains(theirs, normal.mean, weights[poor], chains) - own)
        # The early rounds began far from the mode, and from the sampler's own distribution.
        marginal.tilt = others + np.mean(lacks[len(lacks) // 2 :], 0)
        normal = replace(normal, mean=normal.optimised(5))
    return normal


def corrected(normal: Normal, mode: Draws, rng: np.random.Generator) -> tuple[Normal, int]:
    """The latent nodes' block at its corrected mode, and for how many people a sampler was run.

    `mode` has all the model's parameters.
    """
    marginal = normal.objective
    assert isinstance(marginal, Marginal)
    fresh = Marginal(marginal.records.derive(mode.parameters), marginal.equations)
    poor = fresh.sample(mode.parameters, 1, rng).poor
    lack = np.zeros_like(normal.mean)
    if marginal.biased:
        weights = marginal.evidence * torch.from_numpy(~poor)
        finer = _by_many_particles(marginal, normal.mean, weights)
        lack = finer - _by_particles(marginal, normal.mean, weights)
    move = np.linalg.norm(lack @ normal.root)
    if move < MAX_UNCORRECTED_MOVE and not poor.any():
        return normal, 0
    marginal.tilt = lack
    if poor.any():
        normal = _sampled(normal, mode, poor, rng)
    return laplace(marginal, normal.mean, near=True), int(poor.sum())
