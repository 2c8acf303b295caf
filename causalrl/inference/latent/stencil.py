"""A function's gradient and curvature, by central differences.

They need only densities, so they suit any mechanism. Taken over about an SD of the posterior, they
describe the density where its mass is, and pass over a kink as a derivative would not.
"""

from __future__ import annotations

from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import torch
from torch import Tensor


class Stencil(NamedTuple):
    """Points about a centre, and the weights that turn a function's values into its expansion."""

    offsets: Tensor
    """(point, variable), in units of each variable's width. The first is the centre."""
    gradient: Tensor
    """(variable, point)."""
    curvature: Tensor
    """Minus the Hessian, flattened: (variable and variable, point)."""


@cache
@torch.inference_mode(False)
def stencil(size: int) -> Stencil:
    """The stencil for so many variables, for values from which the centre's has been taken.

    A pair's points are half as far out, so that a function of their sum or of their difference is
    met at the same distance as along each axis.
    """
    axes = torch.eye(size, dtype=torch.float64)
    nothing = 0 * axes[0]
    points = [(nothing, nothing, 0 * axes)]
    for axis, sign in product(axes, (1, -1)):
        points.append((sign * axis, sign * axis / 2, -axis.outer(axis)))
    for (one, other), first, second in product(combinations(axes, 2), (1, -1), (1, -1)):
        both = one.outer(other) + other.outer(one)
        points.append(((first * one + second * other) / 2, nothing, -first * second * both))
    offsets, gradient, curvature = map(torch.stack, zip(*points, strict=True))
    return Stencil(offsets, gradient.T, curvature.flatten(1).T)
