"""Pyro's No-U-Turn sampler (Hoffman and Gelman 2014), whitened by the Laplace approximation.

With missing cells it is a Gibbs sampler: each chain has a completed table of its own, and turns
between p(missing | θ, recorded) and one NUTS transition for p(θ | missing, recorded).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from pyro.infer import NUTS
from torch import Tensor

from causalrl._runtime.progress import track
from causalrl.inference.augmentation import Imputer, Join
from causalrl.inference.laplace import Normal
from causalrl.inference.objective import Objective
from causalrl.model.handlers import seeded, unvalidated
from causalrl.model.model import Draws
from causalrl.model.records import Records


class _LogPosterior(torch.autograd.Function):
    """An objective with its own gradient, which a kernel gives far sooner than autograd."""

    @staticmethod
    def forward(context: Any, point: Tensor, objective: Objective) -> Tensor:
        density, context.gradient = objective.gradient(point.detach().numpy())
        return point.new_tensor(density)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None]:
        return slopes[0] * torch.from_numpy(context.gradient), None


class _Chain:
    def __init__(
        self,
        objective: Objective,
        normal: Normal,
        warmup: int,
        rng: np.random.Generator,
        depth: int,
    ) -> None:
        self.objective = objective
        self.mean, self.root = torch.from_numpy(normal.mean), torch.from_numpy(normal.root)
        offset = 1.5 * rng.standard_normal(len(normal.mean))  # Spread out, so that R-hat can tell.
        while offset.any() and objective.log_posterior(normal.at(offset)) == -np.inf:
            offset /= 2
        self.kernel = NUTS(potential_fn=self._potential, step_size=0.5, max_tree_depth=depth)
        self.kernel.initial_params = self.position = {"offset": torch.from_numpy(offset)}
        self.kernel.setup(warmup)

    def _potential(self, position: dict[str, Tensor]) -> Tensor:
        return -_LogPosterior.apply(self.mean + self.root @ position["offset"], self.objective)

    @property
    def point(self) -> np.ndarray:
        return (self.mean + self.root @ self.position["offset"].detach()).numpy()

    def move(self, completed: Records | None) -> None:
        if completed is not None:
            self.objective = self.objective.on(completed)
            self.kernel.clear_cache()
        self.position = self.kernel.sample(self.position)


def nuts(
    objectives: Sequence[Objective],
    normals: Sequence[Normal],
    shape: tuple[int, int],
    warmup: int,
    rng: np.random.Generator,
    *,
    depth: int = 8,
    progress: bool | None = False,
    imputation: tuple[Join, Callable[[Draws], Imputer]] | None = None,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each block, its draws, (chain, draw, coordinate), and whether each diverged."""
    count, length = shape
    with seeded(int(rng.integers(2**62))), unvalidated(), torch.enable_grad():
        pairs = zip(objectives, normals, strict=True)
        blocks = [[_Chain(*pair, warmup, rng, depth) for _ in range(count)] for pair in pairs]

        def points() -> list[np.ndarray]:
            return [np.stack([chain.point for chain in chains]) for chains in blocks]

        join, impute = imputation or (None, None)
        imputer, trail = impute(join(points())) if join and impute else None, []
        for _ in track(range(warmup + length), "Sampling", progress):
            if imputer and join:
                imputer.use(join(points()))
                imputer.redraw_traits()  # The transition had them integrated out.
                imputer.sweep(1)
            for chains in blocks:
                for k, chain in enumerate(chains):
                    chain.move(imputer.records.draw(k) if imputer else None)
            trail.append(points())
    failures = [[chain.kernel.diagnostics()["divergences"] for chain in x] for x in blocks]
    return [
        (np.stack(kept, 1), np.stack([np.isin(np.arange(length), x) for x in failed]))
        for kept, failed in zip(zip(*trail[warmup:], strict=True), failures, strict=True)
    ]
