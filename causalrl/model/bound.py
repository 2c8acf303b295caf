"""What a mechanism may compute for itself, in place of running its Pyro function.

These are the optional halves of the `Mechanism` protocol: `Bound` for densities, abduction and
replay, and `LogPosterior` and `EstimatingEquations` for fitting.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from causalrl.data import Schema

Values = Mapping[str, Tensor]
"""Tensors by the names of parents, or of sites."""


class Bound:
    """A mechanism bound to draws of its parameters, as `Mechanism.bind` returns it.

    Parents and values are float64, are shaped (draw, ..., person), and broadcast with each other.
    Noise is standard normal, with one more axis, as in a `NoiseRule`. Write any of the methods.
    Where one returns None, the mechanism's Pyro function is run, as it is for gradients.
    """

    def log_prob(self, parents: Values, value: Tensor) -> Tensor | None:
        """The log density of each value."""
        return None

    def log_probabilities(self, parents: Values) -> Tensor | None:
        """For a node with labels, the log probability of each level, on a new last axis."""
        return None

    def abduct(self, parents: Values, value: Tensor, fresh: Tensor) -> Tensor | None:
        """A draw of the noise given the value, using the standard normal `fresh` for chance."""
        return None

    def replay(self, parents: Values, noise: Tensor) -> Tensor | None:
        """The value that this noise gives."""
        return None


@dataclass(frozen=True)
class FittedRows:
    """The rows to which a mechanism's parameters are fitted. Every array has an entry for each."""

    node: str
    schema: Schema
    parents: Values
    """The values of the parents, (row,), with labels as level numbers."""
    value: Tensor
    """The node's own values, (row,)."""
    weights: Tensor | None
    """How much each row counts, if the data have sampling weights."""
    people: np.ndarray
    """Whose each row is, by position in the data."""
    groups: np.ndarray
    """Each person's group, by the same position."""
    periods: np.ndarray | None
    """Each row's time, if people entered at different times of a calendar."""


class LogPosterior(Protocol):
    """A mechanism's log posterior, but for a constant, as `Mechanism.log_posterior` returns it.

    A point holds the unconstrained values of the sites, end to end in the order they are drawn.
    """

    def value(self, point: np.ndarray) -> float:
        """The log posterior."""

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        """The log prior of each of several points."""

    def gradient(self, point: np.ndarray, weight: float) -> tuple[float, np.ndarray]:
        """The value and its gradient, with the likelihood counted `weight` times."""

    def curvature(self, point: np.ndarray) -> np.ndarray:
        """Minus the Hessian."""


class EstimatingEquations(Protocol):
    """Moments g(θ) that should be zero, as `Mechanism.estimating_equations` returns them.

    θ is a span of the mechanism's coordinates, with independent normal priors at 0. There is one
    moment for each of its `anchors`, which the fit moves until g is zero.
    """

    @property
    def mode(self) -> np.ndarray:
        """θ at the posterior's mode."""

    @property
    def anchors(self) -> np.ndarray:
        """The positions in θ of the parameters that the moments determine."""

    @property
    def prior_precision(self) -> np.ndarray:
        """The prior precision of each entry of θ."""

    @property
    def covariance(self) -> np.ndarray:
        """The covariance of g, by person."""

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """g(θ)."""

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        """Minus the derivative of g: (moment, entry of θ)."""

    def score_covariance(self) -> np.ndarray:
        """The sum over people of the outer product of their scores, for the sandwich."""
