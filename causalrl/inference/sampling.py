"""Draws for one block: from its normal approximation, or from a sampler where that is poor."""

from __future__ import annotations

import numpy as np

from causalrl.constants.checks import (
    REPAIRED_MISMATCH,
    SAMPLED_MISMATCH,
    SAMPLED_MISMATCH_AFTER_REPAIR,
)
from causalrl.constants.work import (
    MAX_SLICED_PARAMETERS,
    MIN_FALLBACK_NUTS_DRAWS,
    MIN_SLICE_DRAWS,
    REPAIR_STEPS,
)
from causalrl.inference.effects.blocks import Block
from causalrl.inference.laplace import Normal
from causalrl.inference.mcmc import nuts, slice_sample
from causalrl.inference.options import Sampling
from causalrl.inference.svi import svi


def approximate(normal: Normal, sampling: Sampling, rng: np.random.Generator) -> Block:
    """A block's draws by the method "laplace" or "svi", with their diagnostics.

    They are drawn given one imputation's rows, and then moved to each imputation's mode in turn.
    Any variational step or sampler moves the normal too.
    """
    objective = normal.objective
    draws = sampling.draws
    if objective.moving_bounds and any(
        map(objective.rules_out, normal.at(2 * normal.noise(200, rng)))
    ):
        # The normal spills over a wall, beyond which the data or the prior have no mass.
        block = slice_sample(normal, max(draws, MIN_SLICE_DRAWS), rng)
        block.points = block.points[:draws]
        # These come from one completed table, which is too sure of itself if there are others.
        block.figures["converged"] = float(len(normal.shifts) == 1)
        return block
    variational = sampling.method == "svi"
    if variational:
        svi(normal, rng, sampling.steps)
    mismatch = normal.mismatch(rng)
    limit = SAMPLED_MISMATCH
    if not variational and all(equation.mechanism.repair for equation in objective.equations):
        limit = SAMPLED_MISMATCH_AFTER_REPAIR
        for steps in REPAIR_STEPS:
            if mismatch > REPAIRED_MISMATCH:
                svi(normal, rng, steps)
                mismatch = normal.mismatch(rng)
    if variational or (normal.converged and mismatch <= limit):
        figures = {"mismatch": mismatch, "converged": float(normal.converged)}
        return Block.across_imputations(normal, normal.at(normal.noise(draws, rng)), figures)

    # Slices cope with any cliff, but their cost grows with the number of parameters.
    if len(normal.mean) <= MAX_SLICED_PARAMETERS:
        run = slice_sample(normal, max(draws, 2 * MIN_SLICE_DRAWS), rng)
    else:
        total = max(draws, MIN_FALLBACK_NUTS_DRAWS)
        (run,) = nuts([normal], Sampling(total, "nuts", chains=2, warmup=100, depth=5), rng)
    normal.mean = run.mean
    thinned = run.points[np.arange(draws) * len(run.points) // draws]
    return Block.across_imputations(normal, thinned, run.figures)
