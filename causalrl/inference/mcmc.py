"""Markov chain Monte Carlo for blocks of parameters, started from their Laplace approximations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from pyro.infer import NUTS
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from causalrl._runtime.progress import track
from causalrl.constants.work import SLICE_THINNING, SLICE_WARMUP
from causalrl.inference.effects.blocks import Block
from causalrl.inference.laplace import Normal
from causalrl.inference.options import Sampling
from causalrl.model.handlers import seeded, unvalidated
from causalrl.model.records import Records


def _diagnosed(normal: Normal, chains: np.ndarray) -> Block:
    """The block of these points, (chain, draw, coordinate), with its parameters' worst split R-hat
    and effective sample size."""
    parameters = normal.objective.coordinates.parameters(chains).values()
    draws = torch.cat([x.reshape(*chains.shape[:2], -1) for x in parameters], -1)
    varies = (draws != draws[0, 0]).any((0, 1))  # The zeros of a Cholesky factor do not.
    if varies.any():
        draws = draws[..., varies]
    figures = {
        "r_hat": float(split_gelman_rubin(draws).nan_to_num(np.inf, np.inf).max()),
        # Antithetic chains can give a negative estimate, which means better than independent.
        "ess": float(effective_sample_size(draws).abs().nan_to_num(0).min()),
    }
    return Block.of(normal.objective, np.concatenate(chains), figures)


def slice_sample(normal: Normal, draws: int, rng: np.random.Generator) -> Block:
    """Slice sampling along one axis after another (Neal 2003), which copes with walls and cliffs.

    A move is uniform on {t: p(point + t axis) > u p(point)}, for uniform u, and is found by
    shrinking a bracket. The axes start as the normal's, and are then learnt from the warm-up.
    """
    log_posterior = normal.objective.log_posterior

    def slide(point: np.ndarray, axis: np.ndarray) -> np.ndarray:
        level = log_posterior(point) - rng.exponential()
        low = -rng.random()
        high = low + 1
        for _ in range(60):
            t = rng.uniform(low, high)
            moved = point + t * axis
            if log_posterior(moved) > level:
                return moved
            if t < 0:
                low = t
            else:
                high = t
        return point

    point = normal.mean
    axes = 6 * normal.root.T
    for length in (*SLICE_WARMUP, draws * SLICE_THINNING):
        trail = np.empty((length, len(point)))
        for sweep in range(length):
            for axis in axes:
                point = slide(point, axis)
            trail[sweep] = point
        variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(trail.T, bias=True)))
        if variances[0] > 1e-12 * variances[-1]:
            axes = 8 * (directions * np.sqrt(variances)).T
    return _diagnosed(normal, trail[None, ::SLICE_THINNING])


class _Chain:
    """One NUTS chain for one block. It moves in the noise of the normal, which whitens it."""

    def __init__(self, normal: Normal, sampling: Sampling, rng: np.random.Generator) -> None:
        self.normal = normal
        self.objective = normal.objective
        noise = 1.5 * normal.noise(1, rng)[0]  # Spread out, so that R-hat can tell.
        while noise.any() and self.objective.rules_out(normal.at(noise)):
            noise /= 2
        self.points = [normal.at(noise)]
        self.kernel = NUTS(
            potential_fn=self._potential, step_size=0.5, max_tree_depth=sampling.depth
        )
        self.kernel.initial_params = self.position = {"noise": torch.from_numpy(noise)}
        self.kernel.setup(sampling.warmup)

    @np.errstate(all="ignore")  # A divergent path overflows, and is reported as one.
    def _potential(self, position: dict[str, Tensor]) -> Tensor:
        """The tangent of minus the log posterior, whose gradient a kernel gives far sooner than
        autograd."""
        noise = position["noise"]
        density, gradient = self.objective.gradient(self.normal.at(noise.numpy(force=True)))
        return (noise.detach() - noise) @ torch.from_numpy(gradient @ self.normal.root) - density

    def move(self, completed: Records | None) -> None:
        """Make one transition, given any newly `completed` records."""
        if completed:
            self.objective = self.objective.on(completed)
            self.kernel.clear_cache()
        self.position = self.kernel.sample(self.position)
        self.points.append(self.normal.at(self.position["noise"].numpy(force=True)))


def nuts(
    normals: Sequence[Normal],
    sampling: Sampling,
    rng: np.random.Generator,
    impute: Callable[..., Records] | None = None,
) -> list[Block]:
    """Pyro's No-U-Turn sampler (Hoffman and Gelman 2014), for each block.

    With missing cells it is a Gibbs sampler: each chain has a completed table of its own, and turns
    between p(missing | θ, recorded) and one transition for p(θ | missing, recorded). `impute` takes
    each block's points, (chain, coordinate), to the chains' tables.
    """
    length = sampling.draws // sampling.chains
    with seeded(int(rng.integers(2**62))), unvalidated(), torch.enable_grad():
        runs = [[_Chain(x, sampling, rng) for _ in range(sampling.chains)] for x in normals]
        for _ in track(range(sampling.warmup + length), "Sampling", sampling.progress):
            tables = impute and impute([[chain.points[-1] for chain in run] for run in runs])
            for run in runs:
                for k, chain in enumerate(run):
                    chain.move(tables and tables.draw(k))
    blocks = []
    for normal, run in zip(normals, runs, strict=True):
        block = _diagnosed(normal, np.array([chain.points[-length:] for chain in run]))
        block.normal = normal
        block.diverged = [
            k * length + draw
            for k, chain in enumerate(run)
            for draw in chain.kernel.diagnostics()["divergences"]
        ]
        block.figures["divergences"] = float(len(block.diverged))
        if block.doubts:  # The covariance will be inverted, and the draws may be too few for that.
            block.covariance = normal.covariance()
        blocks.append(block)
    return blocks
