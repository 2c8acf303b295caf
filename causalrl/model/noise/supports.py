"""Where a distribution has mass. Torch checks that only when validating, and not in transforms."""

from __future__ import annotations

from typing import Any

import pyro.distributions as dist
import torch
import torch.distributions as td
from torch import Tensor
from torch.distributions import constraints

from causalrl.model.noise.rules import Distribution

_WRAPPERS = (td.Independent, dist.MaskedDistribution, dist.torch_distribution.ExpandedDistribution)


def _unwrapped(distribution: Distribution) -> Distribution:
    while isinstance(distribution, _WRAPPERS):
        distribution = distribution.base_dist
    return distribution


def stated(distribution: Distribution) -> Any:
    """Its own account of its support, if it gives one."""
    try:
        support = distribution.support
    except NotImplementedError:
        return None
    return None if support is None or constraints.is_dependent(support) else support


def _declared(distribution: Distribution) -> Any:
    return stated(distribution) or constraints.real


def _is_transformed(distribution: Distribution) -> bool:
    """Whether its density is its base's. A Gumbel has its own, which reaches further."""
    return type(distribution).log_prob is td.TransformedDistribution.log_prob


def log_prob(distribution: Distribution, value: Tensor) -> Tensor:
    """The log density, which is minus infinity outside the support."""
    density = distribution.log_prob(value).double()
    while True:
        distribution = _unwrapped(distribution)
        if (support := _declared(distribution)) is not constraints.real:
            inside = support.check(value)
            while inside.ndim > density.ndim:
                inside = inside.all(-1)
            density = torch.where(inside, density, -torch.inf)
        if not _is_transformed(distribution) or not is_bounded(distribution.base_dist):
            return density
        for transform in reversed(distribution.transforms):
            value = transform.inv(value)
        distribution = distribution.base_dist


def is_bounded(distribution: Distribution) -> bool:
    """Whether some real number may lie outside its support."""
    distribution = _unwrapped(distribution)
    inner = _is_transformed(distribution) and is_bounded(distribution.base_dist)
    return inner or _declared(distribution) is not constraints.real


def _ends(support: Any) -> list[Tensor]:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    ends = getattr(support, "lower_bound", -torch.inf), getattr(support, "upper_bound", torch.inf)
    return [torch.as_tensor(end, dtype=torch.float64) for end in ends]


def support_of(distribution: Distribution) -> Any:
    """The support. Torch says that a shifted Exponential's is the real line; it is a half."""
    declared, inner = _declared(distribution), _unwrapped(distribution)
    if not _is_transformed(inner) or not is_bounded(inner.base_dist) or declared.is_discrete:
        return declared
    if any(transform.domain.event_dim for transform in inner.transforms):
        return declared
    ends = _ends(support_of(inner.base_dist))
    for transform in inner.transforms:
        ends = [transform(end) for end in ends]
    low, high = torch.minimum(*ends).detach(), torch.maximum(*ends).detach()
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
