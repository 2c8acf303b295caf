"""Newton's method for the peak of every person's path at once."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from causalrl.constants.work import MAX_NEWTON_ROUNDS
from causalrl.inference.latent.paths import Expansion, Paths, Placement
from causalrl.model.bound import Values

_REACH = 3**0.5
"""A stencil's width in SDs. Its slope is then the mean slope under the normal, to third order."""

_SHRINKS = 0.1
"""The least share of its width that a stencil keeps in a round. Far out, a curvature misleads."""


class Peak(NamedTuple):
    """What a search found."""

    placement: Placement
    expansion: Expansion
    settled: Tensor
    """Whether the search ended there by itself: (draw, class, person)."""


def _width(placement: Placement, expansion: Expansion) -> Tensor:
    """The width that suits an expansion."""
    precision = expansion.diagonal.maximum(expansion.normal.pivots)
    width = (_REACH * precision.rsqrt()).maximum(_SHRINKS * placement.width)
    return width.where(expansion.normal.exists, placement.width)


def is_near(placement: Placement, expansion: Expansion, tolerance: float) -> Tensor:
    """Whether a path's step is within so many SDs, and its stencil of about the right width."""
    normal = expansion.normal
    step = normal.mean.abs() * normal.pivots.sqrt()
    stretch = (_width(placement, expansion) / placement.width).log().abs()
    return ((step < tolerance) & (stretch < 0.4 + tolerance)).all(-2)


@torch.no_grad()
def find_peak(
    paths: Paths,
    parameters: Values,
    start: Placement,
    tolerance: float,
    wanted: Tensor | bool = True,
) -> Peak:
    """Step until the `wanted` people, (person,), are within the `tolerance` of their peaks.

    A step that loses density is taken back by three quarters. Whoever has settled stays put, so
    nobody's result depends on who else is searched for.
    """
    placement = start
    anchor = start.centre
    best = torch.tensor(-torch.inf).double()
    # The mean of a skewed density lies below its peak, by a little for each variable.
    slack = 1 + paths.exists.sum(0) / 10
    for remaining in reversed(range(MAX_NEWTON_ROUNDS)):
        expansion = paths.expand(parameters, placement)
        normal = expansion.normal
        gained = (expansion.value > best - slack) & normal.mean.isfinite().all(-2)
        settled = gained & is_near(placement, expansion, tolerance)
        if not remaining or not (~settled & wanted).any():
            break
        best = expansion.value.where(gained, best)
        moves = (gained & ~settled)[:, :, None]
        anchor = placement.centre.where(gained[:, :, None], anchor)
        # The last round has no step to take back, so it starts from the best that was found.
        back = anchor + (placement.centre - anchor) / 4 * (remaining > 1)
        placement = Placement(
            (anchor + normal.mean * (remaining > 1)).where(moves, back),
            _width(placement, expansion).where(moves, placement.width),
            normal.pivots.where(moves, placement.pivots),
        )
    return Peak(placement, expansion, settled)
