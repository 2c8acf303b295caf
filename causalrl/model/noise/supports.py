"""Where a distribution has mass. Torch checks that only when validating, and not in transforms."""

from __future__ import annotations

import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

import pyro.distributions as dist
import torch
import torch.distributions as td
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid

from causalrl.model.noise.base import Distribution
from causalrl.model.noise.normal_scores import everywhere
from causalrl.model.noise.transformed import transform_of

_WRAPPERS = (td.Independent, dist.MaskedDistribution, dist.torch_distribution.ExpandedDistribution)


def _unwrapped(distribution: Distribution) -> Distribution:
    """The distribution inside any wrappers that change only its shape or its mask."""
    while isinstance(distribution, _WRAPPERS):
        distribution = distribution.base_dist
    return distribution


def _is_a(distribution: Distribution, kind: Any) -> bool:
    """Whether a distribution has the density of this class."""
    return type(distribution).log_prob is kind.log_prob


def _parts(distribution: Distribution) -> list[Distribution]:
    """The distributions that a mixture draws from. Any other distribution has none."""
    if _is_a(distribution, td.MixtureSameFamily):
        return [distribution.component_distribution]
    if _is_a(distribution, dist.MaskedMixture):
        return [distribution.component0, distribution.component1]
    if _is_a(distribution, dist.ZeroInflatedDistribution):
        return [distribution.base_dist]
    return []


def _of_mixture(mixture: Distribution) -> Any:
    """A support that holds all of a mixture's values, if its parts have one with fixed ends.

    Torch gives the values that every component can take, and Pyro leaves out an inflated zero.
    """
    first, *others = parts = _parts(mixture)
    support = support_of(first)
    low, high = ends(support)
    if low.ndim or high.ndim or not all(map(_stated, parts)):
        return None
    if not all(agree(first, other) for other in others):
        return None
    if not _is_a(mixture, dist.ZeroInflatedDistribution):
        return support
    if support is constraints.real or support is constraints.unit_interval:
        return support
    if isinstance(getattr(support, "lower_bound", None), int | float) and low >= 0:
        return constraints.nonnegative_integer if support.is_discrete else constraints.nonnegative
    return None


def _stated(distribution: Distribution) -> Any:
    """A distribution's own account of its support, if it gives one."""
    inner = _unwrapped(distribution)
    if _parts(inner):
        support = _of_mixture(inner)
        axes = len(distribution.event_shape) - len(inner.event_shape)
        return constraints.independent(support, axes) if support and axes else support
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
    return _is_a(distribution, td.TransformedDistribution) and is_bounded(distribution.base_dist)


def is_bounded(distribution: Distribution) -> bool:
    """Whether some real number may lie outside the support."""
    distribution = _unwrapped(distribution)
    if parts := _parts(distribution):
        return any(map(is_bounded, parts))
    return _hides_bounds(distribution) or _declared(distribution) is not constraints.real


def log_prob(distribution: Distribution, value: Tensor) -> Tensor:
    """The log density, which is minus infinity outside the support."""
    density = _density(distribution, value).double()
    while True:
        distribution = _unwrapped(distribution)
        if _parts(distribution):
            return density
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


def _density(distribution: Distribution, value: Tensor) -> Tensor:
    """A distribution's `log_prob`, put right where torch's or Pyro's ignores a support."""
    if _is_a(distribution, td.MixtureSameFamily):
        return log_shares(distribution, value).logsumexp(-1)
    if _is_a(distribution, dist.MaskedMixture):
        mask = distribution.mask
        chosen = _part_density(distribution.component1, value, mask)
        return chosen.where(mask, _part_density(distribution.component0, value, ~mask))
    if _is_a(distribution, dist.ZeroInflatedDistribution):
        return _inflated_density(distribution, value)
    if _is_a(distribution, dist.FoldedDistribution):
        base = distribution.base_dist
        return _log_sum(_part_density(base, value), _part_density(base, -value))
    if _is_a(distribution, td.Multinomial):
        return _multinomial_mass(distribution, value)
    if _wraps_parts(distribution):
        base = distribution.base_dist
        distribution = copy.copy(distribution)
        distribution.base_dist = SimpleNamespace(
            log_prob=partial(log_prob, base),
            event_shape=base.event_shape,
            _validate_args=False,
        )
    return distribution.log_prob(value)


def is_corrected(distribution: Distribution) -> bool:
    """Whether `log_prob` differs from the distribution's own, inside its support too."""
    return bool(_parts(distribution)) or _wraps_parts(distribution)


def _wraps_parts(distribution: Distribution) -> bool:
    """Whether a distribution reshapes or transforms one whose density `_density` corrects."""
    kinds = td.TransformedDistribution, td.Independent, dist.torch_distribution.ExpandedDistribution
    if not any(_is_a(distribution, kind) for kind in kinds):
        return False
    base = distribution.base_dist
    return bool(_parts(base)) or _is_a(base, dist.FoldedDistribution) or _wraps_parts(base)


def log_shares(mixture: Distribution, value: Tensor) -> Tensor:
    """The joint log density of a value and each component of a mixture: (..., component)."""
    each = value.unsqueeze(-1 - len(mixture.event_shape))
    weights = mixture.mixture_distribution.logits.double().log_softmax(-1)
    return weights + _part_density(mixture.component_distribution, each)


def _inflated_density(distribution: Distribution, value: Tensor) -> Tensor:
    """The log of a mass at zero, and of a density elsewhere. Pyro adds the two up at zero."""
    if "gate_logits" in vars(distribution):
        shut = logsigmoid(distribution.gate_logits.double())
        passed = logsigmoid(-distribution.gate_logits.double())
    else:
        shut = distribution.gate.double().log()
        passed = (-distribution.gate.double()).log1p()
    base = distribution.base_dist
    zero = value == 0
    density = passed + _part_density(base, value, ~zero | _is_discrete(base))
    return _log_sum(density, shut.where(zero, -torch.inf))


def _log_sum(one: Tensor, other: Tensor) -> Tensor:
    """`logaddexp`, whose own second derivative is NaN where one term is far the larger."""
    return torch.stack(torch.broadcast_tensors(one, other)).logsumexp(0)


def _multinomial_mass(distribution: Distribution, value: Tensor) -> Tensor:
    """A Multinomial's log mass. Torch's fails under `vmap`, and takes counts with any total."""
    total = value.sum(-1)
    each = value * distribution.logits.where(value != 0, 0) - (value + 1).lgamma()
    mass = (total + 1).lgamma() + each.sum(-1)
    return mass.where(total == distribution.total_count, -torch.inf)


def _is_discrete(distribution: Distribution) -> bool:
    """Whether a distribution's `log_prob` is a mass at every value."""
    parts = _parts(_unwrapped(distribution))
    return all(map(_is_discrete, parts)) if parts else _declared(distribution).is_discrete


def _part_density(part: Distribution, value: Tensor, wanted: Tensor | None = None) -> Tensor:
    """`log_prob` where it is `wanted`, and minus infinity elsewhere, with finite gradients.

    A NaN spoils a gradient even if it is masked, so the part is asked only about its own values.
    """
    if part.event_shape or (wanted is None and not is_bounded(part)):
        return log_prob(part, value)
    support = support_of(part)
    inside = support.check(value) if wanted is None else support.check(value) & wanted
    low, high = (end.detach() for end in ends(support))
    stand_in = torch.ones(()).double().clamp(low + 1, high - 1)
    stand_in = ((low + high) / 2).where((high - low).isfinite(), stand_in)
    stand_in = stand_in.floor() if support.is_discrete else stand_in
    return log_prob(part, value.where(inside, stand_in)).where(inside, -torch.inf)


def ends(support: Any) -> list[Tensor]:
    """A constraint's lower and upper bounds, which may be infinite."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    bounds = getattr(support, "lower_bound", -torch.inf), getattr(support, "upper_bound", torch.inf)
    return [torch.as_tensor(end, dtype=torch.float64) for end in bounds]


def support_of(distribution: Distribution) -> Any:
    """The support. Torch says that a shifted Exponential's is the real line; it is a half."""
    declared = _declared(distribution)
    inner = _unwrapped(distribution)
    if not _hides_bounds(inner) or declared.is_discrete or transform_of(inner).domain.event_dim:
        return declared
    images = [transform_of(inner)(end).detach() for end in ends(support_of(inner.base_dist))]
    low = torch.minimum(*images)
    high = torch.maximum(*images)
    outer = ends(declared)
    if everywhere(~((low > outer[0] + 1e-30) | (high < outer[1] - 1e-6))):
        return declared
    narrow: Any
    if everywhere(low.isfinite()):
        bounded = everywhere(high.isfinite())
        narrow = constraints.interval(low, high) if bounded else constraints.greater_than_eq(low)
    elif everywhere(high.isfinite()):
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
        if not any(end.ndim for end in ends(support)):
            return getattr(support, "base_constraint", support)
    return constraints.nonnegative_integer if isinstance(one, td.Binomial) else None
