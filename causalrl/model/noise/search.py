"""Quantiles by search: the least value at which a CDF reaches a normal score.

All rows are searched together, and a loop ends once every row of every draw has its answer.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from causalrl.model.noise.base import Quantile, Scorer, just_below
from causalrl.model.noise.normal_scores import elementwise, everywhere

_TOLERANCE = 1e-9
"""How near to its target a value's normal score must come."""
_INTERPOLATIONS = 24
"""The steps of interpolation, after which a row is taken to be at a jump, and is bisected."""
_BISECTIONS = 64
"""The bisections that leave no float64 between the ends of any bracket."""
_REACHES = (*(4.0**k for k in range(16)), 1e12, 1e15, 1e30, 1e100, 1e300)
"""The distances from zero at which a bracket's far end is looked for."""


def bracket(score: Scorer, target: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Finite ends around each quantile, within a support's ends. NaN where there are none."""
    start = torch.zeros_like(target).clamp(low, high)
    rising = score(start) < target
    direction = torch.where(rising, 1, -1)
    near = far = start
    found = target.isnan()
    for reach in _REACHES:
        near = near.where(found, far)
        far = far.where(found, (start + direction * reach).clamp(low, high))
        reached = score(far)
        found = found | ((reached < target) != rising) | (far == low) | reached.isnan()
        if everywhere(found):
            break
    far = far.where(found, torch.nan)
    return near.minimum(far), near.maximum(far)


def quantile(rule: Quantile, score: Scorer, target: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The least value from `low` to `high` whose score reaches the target."""

    def excess(value: Tensor) -> Tensor:
        return score(value).clamp(-40, 40) - target

    under = excess(low)
    # An atom at either end is found at once.
    high = low.where(under >= 0, high)
    if rule.whole:
        return _among_integers(excess, low, high.where(~under.isnan(), torch.nan))
    over = excess(high if rule.exact else just_below(high))
    low = high.where(over < 0, low)
    return _among_reals(excess, low, high, under, over)


def _among_integers(excess: Scorer, low: Tensor, high: Tensor) -> Tensor:
    """Bisect, with the answer above `low` and at most `high`."""
    for _ in range(_BISECTIONS):
        if everywhere(~(high - low > 1)):
            break
        middle = ((low + high) / 2).ceil()
        short = excess(middle) < 0
        low = middle.where(short, low)
        high = high.where(short, middle)
    return high


def _among_reals(excess: Scorer, a: Tensor, b: Tensor, at_a: Tensor, at_b: Tensor) -> Tensor:
    """Chandrupatla's (1997) method. The answer lies between `a`, the newest point, and `b`."""
    broken = (at_a + at_b).isnan()
    done = broken | (a == b)
    share = at_a / (at_a - at_b)
    for step in range(_INTERPOLATIONS + _BISECTIONS):
        if everywhere(done):
            break
        if step < _INTERPOLATIONS:
            new = torch.lerp(a, b, share.nan_to_num(0.5, 0.5, 0.5))
        else:
            new = elementwise(_middle_float, a, b)
            # With nothing between the ends, the CDF jumps at the upper one.
            jumps = ~done & ((new == a) | (new == b))
            a = a.maximum(b).where(jumps, a)
            done = done | jumps
        new = a.where(done, new)
        at_new = excess(new)
        same_side = (at_new < 0) == (at_a < 0)
        dropped = a.where(same_side, b)
        at_dropped = at_a.where(same_side, at_b)
        b = b.where(same_side, a)
        at_b = at_b.where(same_side, at_a)
        a = new
        at_a = at_new
        done = done | ~(at_a.abs() > _TOLERANCE)
        share = _next_share((a - b) / (dropped - b), at_a, at_b, at_dropped)
    return (a + 0.0).where(~(broken | at_a.isnan()), torch.nan)  # The sum turns -0.0 into 0.0.


def _next_share(place: Tensor, at_a: Tensor, at_b: Tensor, at_dropped: Tensor) -> Tensor:
    """How far from `a` to `b` to look: by an inverse quadratic if that is monotone, or halfway.

    `place` is where `a` lies, from `b` at 0 to the point that was last dropped at 1.
    """
    span = at_dropped - at_b
    height = (at_a - at_b) / span
    root = -at_b / span
    bend = (place - height) / (height * (height - 1))
    share = 1 - root * (1 + bend * (root - 1)) / place
    return share.where(bend.abs() < 1, 0.5)


def _middle_float(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The number with as many float64s between it and `a` as between it and `b`."""
    i, j = (np.abs(x).view(np.int64) * np.where(x < 0, -1, 1) for x in (a, b))
    middle = (i >> 1) + (j >> 1) + (i & j & 1)
    return np.copysign(np.abs(middle).view(np.float64), middle)
