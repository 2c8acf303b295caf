"""The Gaussian copula: the joint mechanism of the noises of a step's states.

Each state's equation turns a standard normal noise into its value. The copula gives those noises
the correlation R = L L', as z = L e for independent innovations e. It is the innovations that a
person keeps in every world, so each state keeps its quantile given the earlier ones
(Rosenblatt 1952).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from causalrl.model.noise.normal_scores import between, log_interval_probability

OPEN = 8.0
"""A normal score that stands for no bound."""
_POINT = 1e-9
"""An interval of normal scores that is narrower than this is one point."""


@dataclass(frozen=True, eq=False)
class Copula:
    """Draws of the correlations between the states' noises."""

    states: tuple[str, ...]
    correlations: np.ndarray
    """(draw, first or later step, world, state, state).

    The axes of draws and of worlds have length one if it is the same in all.
    """
    _factors: dict[tuple, np.ndarray] = field(default_factory=dict, init=False)
    """The results of `roots` and `shifts`, for which a run asks at every step."""

    @classmethod
    def independent(cls, states: tuple[str, ...]) -> Copula:
        """The copula of states whose noises are unrelated."""
        return cls(states, np.tile(np.eye(len(states)), (1, 2, 1, 1, 1)))

    @property
    def differs_by_world(self) -> bool:
        """Whether the groups have different correlations."""
        return self.correlations.shape[2] > 1

    def take(self, draws: np.ndarray | slice) -> Copula:
        """The copula of some of the draws."""
        return (
            self if len(self.correlations) == 1 else Copula(self.states, self.correlations[draws])
        )

    def among(self, states: Sequence[str]) -> np.ndarray:
        """The `correlations` of these states alone, in this order."""
        places = [self.states.index(name) for name in states]
        return self.correlations[..., places, :][..., places]

    def roots(self, step: int, states: Sequence[str]) -> np.ndarray:
        """The Cholesky roots L for these states at this step: (draw, world, state, state)."""
        later = min(step, 1)
        key = later, *states
        if key not in self._factors:
            self._factors[key] = np.linalg.cholesky(self.among(states)[:, later])
        return self._factors[key]

    def correlate(
        self, innovations: Tensor, step: int, states: Sequence[str], group: np.ndarray
    ) -> Tensor:
        """z = L e, with each person's own group's L. Both are (draw, world, person, state)."""
        roots = torch.from_numpy(self.roots(step, states))
        scores = innovations @ roots[:, :1].mT
        for world in range(1, roots.shape[1]):
            members = group == world
            scores[:, :, members] = innovations[:, :, members] @ roots[:, world, None].mT
        return scores

    def shifts(self, step: int, states: Sequence[str], others: np.ndarray) -> np.ndarray:
        """(L_w - L) L⁻¹, which gives z_w - z from z: (state, state, draw, other world, group).

        `others`, (other world, group), says which worlds w each group is taken to.
        """
        key = min(step, 1), others.tobytes(), *states
        if key not in self._factors:
            roots = self.roots(step, states)
            changes = (roots[:, others] - roots[:, None]) @ np.linalg.inv(roots)[:, None]
            self._factors[key] = changes.transpose(3, 4, 0, 1, 2)
        return self._factors[key]


def given_earlier(
    lower: Tensor, upper: Tensor, mean: Tensor, sd: Tensor, fresh: Tensor
) -> tuple[Tensor, Tensor]:
    """One state's part of the copula's log density, and its innovation.

    Its noise lies from `lower` to `upper`, and given the earlier states' is N(mean, sd²). The part
    is the log ratio of that normal's mass there to the standard normal's or, where the ends meet,
    of their densities. The standard normal `fresh` places the innovation between the ends.
    """
    point = upper - lower < _POINT
    upper = torch.where(point, lower + 1, upper)
    start = (lower - mean) / sd
    density = (lower**2 - start**2) / 2 - sd.log()
    if point.all():
        return density, start
    end = (upper - mean) / sd
    mass = log_interval_probability(start, end) - log_interval_probability(lower, upper)
    return density.where(point, mass), start.where(point, between(start, end, fresh))
