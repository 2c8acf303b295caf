"""One-to-one transforms of a distribution, and flows, which share their base's noise."""

from __future__ import annotations

import sys

import torch.distributions as td
from torch import Tensor

from causalrl.model.noise.base import Distribution, NoiseRule, Quantile, Scorer, may_pile_up


def transform_of(distribution: Distribution) -> td.Transform:
    """All that takes a distribution's `base_dist` to it, as one transform."""
    return td.ComposeTransform(getattr(distribution, "transforms", []))


def is_zuko_flow(kind: type) -> bool:
    """Whether this class is zuko's flow. Zuko is optional, and whoever made one has imported it."""
    return kind is getattr(sys.modules.get("zuko.distributions"), "NormalizingFlow", None)


def base_of(distribution: Distribution) -> Distribution:
    """The distribution that a flow or a wrapper starts from."""
    return distribution.base_dist if hasattr(distribution, "base_dist") else distribution.base


def _steps(distribution: Distribution) -> list[td.Transform]:
    """The transforms from a distribution's base to it. Zuko's runs the other way."""
    if hasattr(distribution, "base_dist"):
        return getattr(distribution, "transforms", [])
    return [distribution.transform.inv]


class _Transformed(NoiseRule):
    """A one-to-one transform of another distribution shares that distribution's noise."""

    def __init__(self, base: NoiseRule) -> None:
        self.base = base
        self.exact = base.exact
        self.ordered = base.ordered
        self.width = base.width

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        for transform in reversed(_steps(distribution)):
            value = transform.inv(value)
        return self.base.abduct(base_of(distribution), value, fresh)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        value = self.base.replay(base_of(distribution), noise)
        for transform in _steps(distribution):
            value = transform(value)
        return value


class _Reshaped(_Transformed, Quantile):
    """A wrapper that changes only a distribution's shape has that distribution's CDF."""

    base: Quantile

    def __init__(self, base: Quantile) -> None:
        super().__init__(base)
        self.whole = base.whole

    def scorer(self, distribution: Distribution) -> Scorer:
        return self.base.scorer(base_of(distribution))


def transformed(distribution: Distribution, base: NoiseRule | None) -> NoiseRule | None:
    """The rule of a flow or a wrapper whose base has this one, if it can have any."""
    steps = _steps(distribution)
    if isinstance(base, Quantile) and not steps:
        return _Reshaped(base)
    # Torch would scale an atom's mass by the Jacobian, as if it were a density.
    if base is None or may_pile_up(base) or not all(step.bijective for step in steps):
        return None
    return _Transformed(base)
