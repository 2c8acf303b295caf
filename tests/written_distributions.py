"""Distributions as a user would write them, for the tests of noise rules."""

import pyro.distributions as dist
import pytest
import torch
from torch.distributions import Distribution
from torch.special import ndtr


def pair(first, second):
    return torch.stack([first, second + 0 * first], -1)


def mixed(components):
    shares = torch.tensor([3, 7]).double().expand(components.batch_shape)
    return dist.MixtureSameFamily(dist.Categorical(shares), components)


def import_zuko():
    """Zuko, whose import would turn torch's checks off for the tests that follow."""
    before = Distribution._validate_args
    zuko = pytest.importorskip("zuko")
    Distribution.set_default_validate_args(before)
    return zuko


class Censored(dist.TorchDistribution):
    """A normal whose values beyond `low` and `high` are recorded as those."""

    arg_constraints = {}  # noqa: RUF012

    def __init__(self, loc, scale, low, high):
        self.normal, self.low, self.high = dist.Normal(loc, scale), low, high
        super().__init__(self.normal.batch_shape)

    @property
    def support(self):
        return dist.constraints.interval(self.low, self.high)

    def sample(self, sample_shape=()):
        return self.normal.sample(sample_shape).clamp(self.low, self.high)

    def log_prob(self, value):
        z = (value - self.normal.loc) / self.normal.scale
        inside = self.normal.log_prob(value).where(value < self.high, ndtr(-z).log())
        return inside.where(value > self.low, ndtr(z).log())

    def cdf(self, value):
        return self.normal.cdf(value).where(value >= self.low, 0).where(value < self.high, 1)


class Truncated(dist.Normal):
    """A normal, given that it is positive. The `icdf` that it inherits is wrong."""

    support = dist.constraints.positive

    def sample(self, sample_shape=()):
        cut = ndtr(-self.loc / self.scale)
        return self.icdf(cut + (1 - cut) * torch.rand_like(cut))

    def log_prob(self, value):
        return super().log_prob(value) - ndtr(self.loc / self.scale).log()

    def cdf(self, value):
        return 1 - ndtr((self.loc - value) / self.scale) / ndtr(self.loc / self.scale)


class Hurdle(dist.TorchDistribution):
    """Zero, or else a Poisson count given that it is not."""

    arg_constraints = {}  # noqa: RUF012
    support = dist.constraints.nonnegative_integer

    def __init__(self, logits, rate):
        self.crosses, self.count = logits.sigmoid(), dist.Poisson(rate)
        super().__init__(torch.broadcast_shapes(logits.shape, rate.shape))

    def sample(self, sample_shape=()):
        """Right only for a rate at which the count is never zero."""
        return self.crosses.bernoulli() * self.count.sample()

    def log_prob(self, value):
        positive = self.count.log_prob(value) - (-torch.expm1(-self.count.rate)).log()
        return torch.where(value == 0, (1 - self.crosses).log(), self.crosses.log() + positive)
