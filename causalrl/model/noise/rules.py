"""Noise rules: how a distribution's values and their noise determine each other.

A rule writes a distribution as Y = f(U), for standard normal U. It is the counterfactual coupling:
`abduct` draws U given Y, and `replay` applies f, perhaps under other parents.

To add a distribution, give it a line in `_RULES` and a case in `tests/model/test_noise.py`. If
SciPy has the family, the line names it and says how torch's parameters become its arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
import torch.distributions as td
from scipy import special, stats
from torch import Tensor

from causalrl.model.noise.normal_scores import between, elementwise, from_tails, normal_cdf

Distribution = Any
"""Any torch or Pyro distribution. Rules read attributes that the base class does not declare."""

_RAREST = 1e-300
"""The smallest tail probability from which a normal score is read."""
_ZERO = torch.zeros(())


class NoiseRule:
    """A distribution written as a function of standard normal noise.

    Subclass it, and pass an instance to `SCM.register`, to support a distribution of your own.
    `noise` and `fresh` have the shape of `value` and one more axis, of length `width`.
    """

    exact: bool = True
    """Whether a value pins its noise down. False for anything discrete."""

    ordered: bool = True
    """Whether the first noise ranks the value, so that it can be correlated with other nodes'."""

    width: int = 1
    """How many standard normal numbers make one value."""

    repeats: bool = False
    """Whether a value may be an exact copy of the node's last, so that it can fix a missing one."""

    @property
    def pins_noise(self) -> bool:
        """Whether a value leaves nothing of its noise open."""
        return self.exact and self.width == 1

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        """A draw of the noise given the value, using the standard normal `fresh` for chance."""
        raise NotImplementedError

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        """The value that this noise gives."""
        raise NotImplementedError


class _Normal(NoiseRule):
    """Y = loc + scale U. Torch's checks are off, so a negative scale is made to give NaN here,
    since it would turn people's ranks upside down."""

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        scale = distribution.scale
        return ((value - distribution.loc) / scale.where(scale >= 0, torch.nan))[..., None]

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        scale = distribution.scale
        return distribution.loc + scale.where(scale >= 0, torch.nan) * noise[..., 0]


class Deterministic(NoiseRule):
    """A node that is a function of its parents alone."""

    ordered = False

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        return fresh

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return distribution.v + torch.zeros_like(noise[..., 0])


@dataclass
class _InverseCDF(NoiseRule):
    """The inverse CDF, Y = F⁻¹(Φ(U)), with SciPy's functions for whichever tail is the smaller."""

    family: Any
    """SciPy's distribution."""
    arguments: Callable[[Distribution], tuple[Tensor, ...]] = attrgetter("loc", "scale")
    """The family's positional arguments, from torch's distribution."""

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        return elementwise(self._score, value, *self.arguments(distribution))[..., None]

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return elementwise(self._quantile, noise[..., 0], *self.arguments(distribution))

    def _score(self, value: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
        """Φ⁻¹(F(value))."""
        below = self.family.cdf(value, *arguments)
        above = self.family.sf(value, *arguments)
        tail = np.minimum(below, above)
        score = np.copysign(special.ndtri(tail.clip(min=_RAREST)), below - above)
        far = tail < _RAREST
        if far.any():
            # The last score suits a value on the edge of the support, such as a wait of zero.
            # For one further out it would stand for another value, so there is no answer.
            there = [a[far] for a in arguments]
            spread = self.family.ppf(0.75, *there) - self.family.ppf(0.25, *there)
            near = abs(self._quantile(score[far], *there) - value[far]) <= 1e-3 * spread
            score[far] = np.where(near, score[far], np.nan)
        return score

    def _quantile(self, score: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
        """F⁻¹(Φ(score))."""
        value = np.empty(score.shape)
        low = score < 0
        for side, invert in (low, self.family.ppf), (~low, self.family.isf):
            value[side] = invert(special.ndtr(-abs(score[side])), *(a[side] for a in arguments))
        return value


class _Count(_InverseCDF):
    """The inverse CDF on 0, 1, 2, ..., whose first argument is an extra probability of zero.

    A count leaves its noise open between two normal scores, and `abduct` draws it from there.
    """

    exact = False

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        arguments = self.arguments(distribution)
        lower, upper = (elementwise(self._top, value.round() - k, *arguments) for k in (1, 0))
        # Equal infinite ends: the count is impossible, or so rare that its rank is lost.
        lost = lower.isinf() & (lower == upper)
        return torch.where(lost, torch.nan, between(lower, upper, fresh[..., 0]))[..., None]

    def inflated(self) -> _Count:
        """The rule of a zero-inflated distribution whose `base_dist` has this one."""
        return _Count(self.family, lambda d: (d.gate, *self.arguments(d.base_dist)[1:]))

    def _top(self, count: np.ndarray, gate: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
        """The largest noise that gives at most `count`."""
        below = gate + (1 - gate) * self.family.cdf(count, *arguments)
        above = (1 - gate) * self.family.sf(count, *arguments)
        score = np.copysign(special.ndtri(np.minimum(below, above)), below - above)
        return np.where(count < 0, -np.inf, score)

    def _quantile(self, score: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
        """Double, then bisect. SciPy's discrete quantiles are slow and lose the upper tail."""
        low = np.full(score.shape, -1.0)
        high = low + 2**52
        while (wide := high - low > 1).any():
            probe = np.minimum(2 * low + 2, (low + high) // 2)[wide]
            excess = self._top(probe, *(a[wide] for a in arguments)) - score[wide]
            low[wide] = np.where(excess < 0, probe, low[wide])
            high[wide] = np.select([excess < 0, excess >= 0], [high[wide], probe], np.nan)
        return high


class _Ordinal(NoiseRule):
    """The inverse CDF on a few ordered levels: Bernoulli and ordered logistic."""

    exact = False

    def _cuts(self, distribution: Distribution) -> Tensor:
        """The logits of the cumulative probabilities, which keep both tails: (..., cut)."""
        if isinstance(distribution, td.Bernoulli):
            return -distribution.logits.double()[..., None]
        return distribution.cutpoints - distribution.predictor.double()[..., None]

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        cuts = self._cuts(distribution)
        passed = torch.arange(cuts.shape[-1]) < value.round()[..., None]
        ends = cuts.where(passed, -torch.inf).amax(-1), cuts.where(~passed, torch.inf).amin(-1)
        lower, upper = (from_tails(end.sigmoid(), (-end).sigmoid()) for end in ends)
        return between(lower, upper, fresh[..., 0])[..., None]

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        cuts = self._cuts(distribution)
        logistic = normal_cdf(-noise.abs()).logit().copysign(noise)
        passed = (logistic > cuts).sum(-1)
        return torch.where(cuts.isnan().any(-1), torch.nan, passed.double())


@dataclass
class _GumbelMax(NoiseRule):
    """Levels race: level k finishes at E_k / p_k, with E_k exponential, and the first wins.

    That is the Gumbel-max coupling (Oberst and Sontag 2019). Given the winner, its time is
    exponential and, by lack of memory, each loser needs a fresh exponential more.
    """

    width: int
    exact = False
    ordered = False

    def _exponential(self, score: Tensor) -> Tensor:
        """-log Φ(score), which is standard exponential."""
        tail = normal_cdf(-score.abs())
        return torch.where(score < 0, -tail.log(), -torch.log1p(-tail))

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        won = torch.arange(self.width) == value[..., None]
        spare = self._exponential(fresh)
        finish = (spare * won).sum(-1, keepdim=True)
        clocks = distribution.logits.double().exp() * finish + spare * ~won
        return from_tails(torch.exp(-clocks), -torch.expm1(-clocks))

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        lead = distribution.logits - self._exponential(noise).log()
        return torch.where(lead.isnan().any(-1), torch.nan, lead.argmax(-1).double())


def transform_of(distribution: Distribution) -> td.Transform:
    """All that takes a distribution's `base_dist` to it, as one transform."""
    return td.ComposeTransform(getattr(distribution, "transforms", []))


class _Transformed(NoiseRule):
    """A one-to-one transform of another distribution shares that distribution's noise."""

    def __init__(self, base: NoiseRule) -> None:
        self.base = base
        self.exact = base.exact
        self.ordered = base.ordered
        self.width = base.width

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        for transform in reversed(getattr(distribution, "transforms", [])):
            value = transform.inv(value)
        return self.base.abduct(distribution.base_dist, value, fresh)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        value = self.base.replay(distribution.base_dist, noise)
        for transform in getattr(distribution, "transforms", []):
            value = transform(value)
        return value


_RULES: Mapping[type, NoiseRule] = {
    td.Normal: _Normal(),
    dist.Delta: Deterministic(),
    td.StudentT: _InverseCDF(stats.t, attrgetter("df", "loc", "scale")),
    td.Laplace: _InverseCDF(stats.laplace),
    td.Cauchy: _InverseCDF(stats.cauchy),
    td.Gumbel: _InverseCDF(stats.gumbel_r),
    dist.Logistic: _InverseCDF(stats.logistic),
    td.Uniform: _InverseCDF(stats.uniform, lambda d: (d.low, d.high - d.low)),
    td.HalfNormal: _InverseCDF(stats.halfnorm, lambda d: (_ZERO, d.scale)),
    td.HalfCauchy: _InverseCDF(stats.halfcauchy, lambda d: (_ZERO, d.scale)),
    td.Exponential: _InverseCDF(stats.expon, lambda d: (_ZERO, 1 / d.rate)),
    td.Gamma: _InverseCDF(stats.gamma, lambda d: (d.concentration, _ZERO, 1 / d.rate)),
    td.Beta: _InverseCDF(stats.beta, attrgetter("concentration1", "concentration0")),
    td.Bernoulli: _Ordinal(),
    dist.OrderedLogistic: _Ordinal(),
    td.Poisson: _Count(stats.poisson, lambda d: (_ZERO, d.rate)),
    td.Binomial: _Count(stats.binom, lambda d: (_ZERO, d.total_count, d.probs)),
    td.Geometric: _Count(stats.nbinom, lambda d: (_ZERO, _ZERO + 1, d.probs)),
    td.NegativeBinomial: _Count(
        stats.nbinom, lambda d: (_ZERO, d.total_count, (-d.logits).sigmoid())
    ),
    dist.GammaPoisson: _Count(
        stats.nbinom, lambda d: (_ZERO, d.concentration, d.rate / (1 + d.rate))
    ),
}
"""The rule of each class of distribution, and of its subclasses that have the same density."""
_REWRITTEN = dist.Binomial, dist.Categorical, dist.Geometric, dist.Poisson
"""Pyro has its own code for these densities, but they are torch's."""


def rule_for(distribution: Distribution, own: Mapping[type, NoiseRule]) -> NoiseRule | None:
    """The rule of the most specific class that has one. The user's `own` rules come first."""
    rule = getattr(distribution, "noise_rule", None)
    if isinstance(rule, NoiseRule):
        return rule
    rules = {**_RULES, **own}
    for kind in type(distribution).__mro__:
        if kind in rules:
            return rules[kind]
        if kind is td.Categorical:
            return _GumbelMax(distribution.logits.shape[-1])
        if kind is dist.ZeroInflatedDistribution:
            base = rule_for(distribution.base_dist, {})
            return base.inflated() if isinstance(base, _Count) else None
        if kind in (td.TransformedDistribution, td.Independent):
            base = rule_for(distribution.base_dist, own)
            return _Transformed(base) if base and transform_of(distribution).bijective else None
        if "log_prob" in vars(kind) and kind not in _REWRITTEN:
            return None  # A density of its own: its parent class's rule would be wrong for it.
    return None
