"""A quicker way to the numbers that a mechanism's Pyro function gives, for those that have one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from torch import Tensor

Weights = tuple[Tensor, ...]
"""The values of the mechanism's sites, in their order, each with draws on the first axis."""
Parents = Mapping[str, Tensor]


class LogPosterior(Protocol):
    """That of some rows, but for a constant, at the sites' values laid end to end."""

    def value(self, point: np.ndarray) -> float: ...

    def log_prior(self, points: np.ndarray) -> np.ndarray: ...

    def gradient(self, point: np.ndarray, weight: float) -> tuple[float, np.ndarray]:
        """The value too, with the likelihood counted `weight` times."""

    def curvature(self, point: np.ndarray) -> np.ndarray:
        """Minus the Hessian."""


class Kernel(Protocol):
    """Its methods stand in for those of `Equation`. On None, the function is run after all."""

    def log_density(self, weights: Weights, parents: Parents, value: Tensor) -> Tensor | None: ...

    def log_chances(self, weights: Weights, parents: Parents) -> Tensor | None: ...

    def abduct(
        self, weights: Weights, parents: Parents, value: Tensor, fresh: Tensor
    ) -> Tensor | None: ...

    def replay(self, weights: Weights, parents: Parents, noise: Tensor) -> Tensor | None: ...

    def log_posterior(self, parents: Parents, value: Tensor, mass: Tensor | None) -> LogPosterior:
        """For flat rows, each of which counts by its `mass`."""
