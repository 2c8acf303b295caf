"""Where a distribution has mass. Torch checks that only when validating, and not in transforms."""

from __future__ import annotations

from typing import Any

import pyro.distributions as dist
import torch
import torch.distributions as td
from torch import Tensor
from torch.distributions import constraints

from causalrl.model.noise.rules import Distribution, transform_of

_WRAPPERS = (td.Independent, dist.MaskedDistribution, dist.torch_distribution.ExpandedDistribution)


def _unwrapped(distribution: Distribution) -> Distribution:
    """The distribution inside any wrappers that change only its shape or its mask."""
    while isinstance(distribution, _WRAPPERS):
        distribution = distribution.base_dist
    return distribution


def _stated(distribution: Distribution) -> Any:
    """A distribution's own account of its support, if it gives one."""
    try:
        support = distribution.support
    except NotImplementedError:
        return None
    return None if constraints.is_dependent(support) else support


def _declared(distribution: Distribution) -> Any:
    """The stated support, or else the real line."""
    return _stated(distribution) or constraints.real


def _hides_bounds(distribution: Distribution) -> bool:
    """Whether its density is a bounded base's. A Gumbel has its own, which reaches further."""
    inherited = type(distribution).log_prob is td.TransformedDistribution.log_prob
    return inherited and is_bounded(distribution.base_dist)


def is_bounded(distribution: Distribution) -> bool:
    """Whether some real number may lie outside the support."""
    distribution = _unwrapped(distribution)
    return _hides_bounds(distribution) or _declared(distribution) is not constraints.real


def log_prob(distribution: Distribution, value: Tensor) -> Tensor:
    """The log density, which is minus infinity outside the support."""
    density = distribution.log_prob(value).double()
    while True:
        distribution = _unwrapped(distribution)
        support = _declared(distribution)
        if support is not constraints.real:
            inside = support.check(value)
            while inside.ndim > density.ndim:
                inside = inside.all(-1)
            density = density.where(inside, -torch.inf)
        if not _hides_bounds(distribution):
            return density
        value = transform_of(distribution).inv(value)
        distribution = distribution.base_dist


def _ends(support: Any) -> list[Tensor]:
    """A constraint's lower and upper bounds, which may be infinite."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    ends = getattr(support, "lower_bound", -torch.inf), getattr(support, "upper_bound", torch.inf)
    return [torch.as_tensor(end, dtype=torch.float64) for end in ends]


def support_of(distribution: Distribution) -> Any:
    """The support. Torch says that a shifted Exponential's is the real line; it is a half."""
    declared = _declared(distribution)
    inner = _unwrapped(distribution)
    if not _hides_bounds(inner) or declared.is_discrete or transform_of(inner).domain.event_dim:
        return declared
    ends = [transform_of(inner)(end).detach() for end in _ends(support_of(inner.base_dist))]
    low = torch.minimum(*ends)
    high = torch.maximum(*ends)
    outer = _ends(declared)
    if not ((low > outer[0] + 1e-30) | (high < outer[1] - 1e-6)).any():
        return declared
    narrow: Any
    if low.isfinite().all():
        bounded = high.isfinite().all()
        narrow = constraints.interval(low, high) if bounded else constraints.greater_than_eq(low)
    elif high.isfinite().all():
        narrow = constraints.less_than(high)
    else:
        return declared
    return constraints.independent(narrow, declared.event_dim) if declared.event_dim else narrow


def agree(one: Distribution, other: Distribution) -> bool:
    """Whether two distributions have one support. Constraints have no equality of their own."""
    return str(support_of(one)) == str(support_of(other))


def fixed_support(one: Distribution, other: Distribution) -> Any:
    """The support that two runs of a mechanism share, if it does not move.

    A bound that is held in a tensor may vary by row, so it is not kept.
    """
    if _stated(one) and agree(one, other):
        support = support_of(one)
        if not any(end.ndim for end in _ends(support)):
            return getattr(support, "base_constraint", support)
    return constraints.nonnegative_integer if isinstance(one, td.Binomial) else None
