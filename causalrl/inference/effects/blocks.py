"""The posterior of one block of parameters, and the weights in it that may be zero."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch.distributions import constraints

from causalrl.errors import ModelError
from causalrl.inference.laplace import Normal
from causalrl.inference.objective import Coordinates, Objective
from causalrl.model.equation import Equation
from causalrl.model.mechanism import Doubt


def grouped(items: Iterable, key: Callable) -> dict[Any, list]:
    """The items that share each key, in the order in which they come."""
    groups: dict = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def matrix_power(
    matrix: np.ndarray, exponent: float, least: float = 0.0, most: float | None = None
) -> np.ndarray:
    """A symmetric matrix's power, once its eigenvalues have been clipped to these limits."""
    eigenvalues, axes = np.linalg.eigh(matrix)
    floor = max(least, 1e-14 * eigenvalues[-1], 1e-300)
    return axes * eigenvalues.clip(floor, most) ** exponent @ axes.T


class Effect:
    """A mechanism's `Doubt`, placed among the coordinates of its block."""

    def __init__(self, doubt: Doubt, equation: Equation, coordinates: Coordinates) -> None:
        (site,) = equation.scoped({doubt.site: None})
        places = coordinates.places[site].ravel()
        entries = list(range(len(places)) if doubt.entries is None else doubt.entries)
        support = equation.sites[site].support
        real = isinstance(getattr(support, "base_constraint", support), type(constraints.real))
        if not (real and entries and set(entries) <= set(range(len(places)))):
            raise ModelError(
                f"A Doubt of {equation.name!r} must name entries of {site!r}, from 0 to "
                f"{len(places) - 1}, and that site must have a normal prior."
            )
        self.doubt = doubt
        self.node = equation.node
        self.places = places[entries]
        self.question = self.node, doubt.attributes
        """Effects with the same question share the upper tiers of the spike-and-slab prior."""
        self.null = self.node, bool(doubt.attributes)
        """The hypothesis that denies it: that the attributes do nothing to the node (True), or
        that the records do nothing (False)."""


def places_of(effects: Sequence[Effect]) -> np.ndarray:
    """The coordinates of these effects' weights, end to end."""
    return np.concatenate([effect.places for effect in effects])


@dataclass(eq=False)
class Block:
    """Draws of one objective's parameters, and a normal like them, on the unconstrained scale.

    Calibration moves all of it in place. Model averaging moves only the points and the `estimate`.
    """

    objective: Objective
    points: np.ndarray
    """(draw, coordinate)."""
    mean: np.ndarray
    covariance: np.ndarray
    figures: dict[str, float]
    """The diagnostics."""
    normal: Normal | None = None
    """The posterior given one imputation's rows. Without it, the block is not calibrated."""
    diverged: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.estimate = self.mean
        """The posterior mean: the same array as `mean`, until the block is averaged over forms."""

    @classmethod
    def of(cls, objective: Objective, points: np.ndarray, figures: dict) -> Block:
        """The block with the points' own mean and covariance."""
        covariance = np.atleast_2d(np.cov(points.T, bias=True))
        return cls(objective, points, points.mean(0), covariance, figures)

    @classmethod
    def across_imputations(cls, normal: Normal, points: np.ndarray, figures: dict) -> Block:
        """The block whose points, drawn about the normal's mean, each take a shift in turn."""
        points = points + np.resize(normal.shifts, points.shape)
        mean = normal.mean + normal.shifts.mean(0)
        return cls(normal.objective, points, mean, normal.covariance(), figures, normal)

    @cached_property
    def doubts(self) -> list[Effect]:
        """All of its weights that may be zero."""
        return [
            Effect(doubt, equation, self.objective.coordinates)
            for equation in self.objective.equations
            for doubt in equation.mechanism.doubts()
        ]

    @cached_property
    def forms(self) -> list[Effect]:
        """The `doubts` whose size is averaged over. The others are the groups' plain gaps."""
        return [effect for effect in self.doubts if effect.doubt.averaged]
