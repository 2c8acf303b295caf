"""Finding mechanisms that jump or kink in a continuous latent node, as `z > 0` or `abs(z)` do."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor

from causalrl.inference.latent.paths import OWN, Paths, Term
from causalrl.model.bound import Values

_ROWS = 32
"""The rows of each equation that are tried."""

_POINTS = 64
"""The points of a pass. The next has them 31 times as close."""

_ROUNDING = 1e-5
"""The bend that single precision could give a smooth log density."""


class Roughness(IntEnum):
    """The worst that a log density does."""

    SMOOTH = 0
    KINKS = 1
    JUMPS = 2


def _roughness(density: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Roughness:
    """How rough any row's density is between these ends.

    Each pass closes in on the largest second difference. That shrinks as the square of the spacing
    if the density is smooth, as the spacing itself at a kink, and not at all at a jump.
    """
    sizes = []
    for _ in range(3):
        points = torch.lerp(low, high, torch.linspace(0, 1, _POINTS).double()[:, None])
        size, worst = density(points).diff(2, 0).abs().nan_to_num(0, 0).max(0, keepdim=True)
        low, high = (points.take_along_dim(worst + k, 0) for k in (0, 2))
        sizes.append(size)
    kept = float((sizes[2] / sizes[1]).where(sizes[2] > _ROUNDING, 0.0).max())
    return Roughness((kept > 1 / 200) + (kept > 1 / 4))


def _density(term: Term, parameters: Values, inputs: Values, name: str, points: Tensor) -> Tensor:
    """The term's log density with one of its inputs at these points: (point, row)."""
    parents = {**inputs, name: points[None]}
    value = parents.pop(OWN)
    return term.equation.log_density(parameters, parents, value)[0]


@torch.no_grad()
def roughness(paths: Paths, parameters: Values, particles: Tensor) -> Roughness:
    """How rough the densities are within the range of some particles: (particle, path, person)."""
    window = paths.window
    worst = Roughness.SMOOTH
    for term in paths.terms:
        rows = slice(None, None, len(term.person) // _ROWS + 1)
        inputs = {name: x[:1, None, rows] for name, x in term.known.items()}
        ranges = {}
        for name, key in term.latent.items():
            if key in window.keys:
                free = particles[:, window.place(key, term.step), term.person]
                values = window.transforms[key.node](free)
                inputs[name] = values[None, :1, rows]
                ranges[name] = [x.expand_as(values[:1, rows]) for x in values.aminmax()]
            else:  # The rows take a discrete node's levels in turn.
                levels = window.model.nodes[key.node].space.levels
                inputs[name] = (torch.arange(len(term.person[rows])) % levels).double()[None, None]
        for name, ends in ranges.items():
            density = partial(_density, term, parameters, inputs, name)
            worst = max(worst, _roughness(density, *ends))
    return worst
