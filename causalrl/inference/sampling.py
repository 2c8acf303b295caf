"""Draws for one block: from its normal approximation, or from a sampler where that is poor."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from causalrl.errors import CausalRLError, listing
from causalrl.inference.diagnostics import diagnose
from causalrl.inference.effects.blocks import Block
from causalrl.inference.laplace import Normal, mismatch
from causalrl.inference.nuts import nuts
from causalrl.inference.objective import Objective
from causalrl.inference.slicing import slice_sample
from causalrl.inference.svi import svi

METHODS = ("laplace", "nuts", "svi")
_REPAIRED_FROM, _REPAIR_STEPS = 1.0, (150, 600)
"""A short variational run, and a long one if that was not enough."""
_SAMPLED_FROM, _SAMPLED_AFTER_REPAIR = 0.5, 1.5
"""The `mismatch` above which a normal is given up."""
_CHAINS, _WARMUP, _FEWEST_DRAWS, _DEPTH = 2, 100, 600, 5
_MOST_SLICED, _FEWEST_SLICES = 6, 200


@dataclass(frozen=True)
class Sampling:
    """How the draws are to be made."""

    method: str
    draws: int
    chains: int = 1
    warmup: int = 0
    steps: int = 2

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise CausalRLError(f"Unknown method {self.method!r}. Choose from {listing(METHODS)}.")
        if not 1 <= self.draws <= 100_000:
            raise CausalRLError(f"draws must lie between 1 and 100,000, not {self.draws}.")
        if self.steps < 2 or self.warmup < 0:
            raise CausalRLError("steps must be at least 2, and warmup cannot be negative.")
        if self.method == "nuts" and (self.chains < 1 or self.draws < 4 * self.chains):
            raise CausalRLError("NUTS needs at least one chain, and four draws for each chain.")


def _spills(objective: Objective, normal: Normal, rng: np.random.Generator) -> bool:
    """Whether the normal reaches parameters under which the data or the prior have no mass."""
    wider = replace(normal, root=2 * normal.root).sample(200, rng)
    return any(objective.log_posterior(point) == -np.inf for point in wider)


def total_covariance(normal: Normal, modes: np.ndarray) -> np.ndarray:
    """Within imputations, and between them (Rubin 1987)."""
    return normal.root @ normal.root.T + np.cov(modes.T, bias=True)


def _sampled(
    objective: Objective, normal: Normal, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, dict[str, float]]:
    """At least so many draws by MCMC, and their diagnostics.

    Slices cope with any cliff, but their cost grows with the number of parameters.
    """
    if len(normal.mean) <= _MOST_SLICED:
        points = slice_sample(objective, normal, max(draws, 2 * _FEWEST_SLICES), rng)
        return points, diagnose(objective, points[None])
    length = -(-max(draws, _FEWEST_DRAWS) // _CHAINS)
    ((chains, diverged),) = nuts(
        [objective], [normal], (_CHAINS, length), _WARMUP, rng, depth=_DEPTH
    )
    figures = diagnose(objective, chains) | {"divergences": float(diverged.sum())}
    return np.concatenate(chains), figures


def approximate(
    objective: Objective,
    normal: Normal,
    modes: np.ndarray,
    sampling: Sampling,
    rng: np.random.Generator,
) -> Block:
    """Draws given the completed rows, moved to each of the `modes`: one for each imputation."""
    shifts = modes - normal.mean
    if objective.walled and _spills(objective, normal, rng):
        points = slice_sample(objective, normal, max(sampling.draws, _FEWEST_SLICES), rng)
        # These come from one completed table, which is too sure of itself if there are others.
        figures = diagnose(objective, points[None]) | {"converged": float(len(modes) == 1)}
        return replace(Block.of(objective, points, figures), points=points[: sampling.draws])
    if sampling.method == "svi":
        normal = svi(objective, normal, rng, sampling.steps)
    misfit = mismatch(objective, normal, rng)
    repair = all(equation.mechanism.repair for equation in objective.equations)
    for steps in _REPAIR_STEPS:
        if sampling.method == "laplace" and repair and misfit > _REPAIRED_FROM:
            normal = svi(objective, normal, rng, steps)
            misfit = mismatch(objective, normal, rng)
    poor = misfit > (_SAMPLED_AFTER_REPAIR if repair else _SAMPLED_FROM) or not normal.converged
    if sampling.method == "laplace" and poor:
        points, figures = _sampled(objective, normal, sampling.draws, rng)
        normal = replace(normal, mean=points.mean(0))
        points = points[np.arange(sampling.draws) * len(points) // sampling.draws]
    else:
        figures = {"mismatch": misfit, "converged": float(normal.converged)}
        points = normal.sample(sampling.draws, rng)
    points = points + shifts[np.arange(sampling.draws) % len(shifts)]
    centre, covariance = normal.mean + shifts.mean(0), total_covariance(normal, modes)
    return Block(objective, points, centre, covariance, figures, normal)
