"""Which noise rule a distribution of one number has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import pyro.distributions as dist
import torch
import torch.distributions as td

from causalrl.model.noise import supports
from causalrl.model.noise.base import Deterministic, Distribution, NoiseRule, Quantile, may_pile_up
from causalrl.model.noise.families import FAMILIES, GumbelMax
from causalrl.model.noise.mixtures import Folded, Inflated, Masked, Mixture, as_quantile
from causalrl.model.noise.transformed import base_of, is_zuko_flow, transformed
from causalrl.model.noise.unlisted import FromCDF, Summed

__all__ = ["Deterministic", "Distribution", "NoiseRule", "has_base", "lineage", "rule_for"]

_REWRITTEN = dist.Binomial, dist.Categorical, dist.Geometric, dist.Poisson
"""Pyro has its own code for these densities, but they are torch's."""
_WITH_BASE = (
    td.TransformedDistribution,
    td.Independent,
    dist.torch_distribution.ExpandedDistribution,
)


def lineage(distribution: Distribution) -> Iterator[type]:
    """A distribution's classes, as far as the one that wrote its density.

    The rule or the `cdf` of a class beyond that would describe another distribution.
    """
    for kind in type(distribution).__mro__:
        yield kind
        if "log_prob" in vars(kind) and kind not in _REWRITTEN:
            return


def has_base(kind: type) -> bool:
    """Whether this class transforms or reshapes another distribution."""
    return kind in _WITH_BASE or is_zuko_flow(kind)


def rule_for(distribution: Distribution, own: Mapping[type, NoiseRule]) -> NoiseRule | None:
    """The rule of the most specific class that has one. The user's `own` rules come first."""
    rule = getattr(distribution, "noise_rule", None)
    if isinstance(rule, NoiseRule):
        return rule
    rules = {**FAMILIES, **own}
    for kind in lineage(distribution):
        if kind in rules:
            return rules[kind]
        if kind is td.Categorical:
            return GumbelMax(distribution.logits.shape[-1])
        if kind is td.MixtureSameFamily:
            part = _part(distribution.component_distribution, own)
            return Mixture(part) if part else None
        if kind is dist.MaskedMixture:
            off = _part(distribution.component0, own)
            on = _part(distribution.component1, own)
            return Masked(off, on) if off and on else None
        if kind is dist.ZeroInflatedDistribution:
            return _inflated(distribution.base_dist, own)
        if kind is dist.FoldedDistribution:
            part = _part(distribution.base_dist, own)
            return Folded(part) if part and part.exact else None
        if has_base(kind):
            return transformed(distribution, rule_for(base_of(distribution), own))
    return _unlisted(distribution)


def _part(part: Distribution, own: Mapping[type, NoiseRule]) -> Quantile | None:
    """The rule of a mixture's part. Only its CDF matters, so any rule that gives that will do."""
    return as_quantile(rule_for(part, {})) or as_quantile(rule_for(part, own))


def _inflated(base: Distribution, own: Mapping[type, NoiseRule]) -> NoiseRule | None:
    """The rule of a distribution that adds zeros to this one."""
    part = _part(base, own)
    if part is None:
        return None
    # Nothing would tell whether the base's `log_prob` at zero is a mass or a density.
    unclear = may_pile_up(part) and supports.support_of(base).check(torch.zeros(())).any()
    return None if unclear else Inflated(part)


def _unlisted(distribution: Distribution) -> NoiseRule | None:
    """The rule that a distribution's own `cdf` or masses give."""
    if distribution.event_shape:
        return None
    whole = supports.support_of(distribution).is_discrete
    for kind in lineage(distribution):
        if "cdf" in vars(kind) and kind is not td.Distribution:
            # Torch and Pyro have no atoms amid a density, but a user's class may.
            library = kind.__module__.startswith(("torch.distributions.", "pyro.distributions."))
            return FromCDF(exact=library and not whole, whole=whole)
    return Summed() if whole else None
