"""Noise rules: how a distribution's values and their noise determine each other."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        return ((value - distribution.loc) / self._scale(distribution))[..., None]

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return distribution.loc + self._scale(distribution) * noise[..., 0]

    def _scale(self, distribution: Distribution) -> Tensor:
        """Torch's checks are off, and a negative scale would turn people's ranks upside down."""
        return torch.where(distribution.scale < 0, torch.nan, distribution.scale)


class Deterministic(NoiseRule):
    """A node that is a function of its parents alone."""

    ordered = False

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        return fresh

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return distribution.v + torch.zeros_like(noise[..., 0])


@dataclass
class _Continuous(NoiseRule):
    """Inverse CDF, with SciPy's distribution functions."""

    family: Any
    arguments: Callable[[Distribution], tuple[Tensor, ...]]

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        return elementwise(self._score, value, *self.arguments(distribution))[..., None]

    def _score(self, value: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
        below, above = self.family.cdf(value, *arguments), self.family.sf(value, *arguments)
        tail = np.minimum(below, above)
        score = special.ndtri(tail.clip(min=_RAREST)) * np.where(below < above, 1, -1)
        if (far := tail < _RAREST).any():
            # The last score suits a value on the edge of the support, such as a wait of zero.
            # For one further out it would stand for another value, so there is no answer.
            own = [a[far] for a in arguments]
            width = self.family.ppf(0.75, *own) - self.family.ppf(0.25, *own)
            near = abs(self._quantile(score[far], *own) - value[far]) <= 1e-3 * width
            score[far] = np.where(near, score[far], np.nan)
        return score

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return elementwise(self._quantile, noise[..., 0], *self.arguments(distribution))

    def _quantile(self, score: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
        value, low = np.empty(score.shape), score < 0
        for side, invert in ((low, self.family.ppf), (~low, self.family.isf)):
            value[side] = invert(special.ndtr(-abs(score[side])), *(a[side] for a in arguments))
        return value


@dataclass
class _Count(NoiseRule):
    """Inverse CDF on 0, 1, 2, ..., with an optional extra mass at zero."""

    family: Any
    arguments: Callable[[Distribution], tuple[Tensor, ...]]
    inflated: bool = False
    exact = False

    def _read(self, distribution: Distribution) -> tuple[Tensor, ...]:
        if self.inflated:
            return distribution.gate, *self.arguments(distribution.base_dist)
        return torch.zeros(()), *self.arguments(distribution)

    def _top(self, count: np.ndarray, gate: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
        """The largest noise that gives at most `count`."""
        below = gate + (1 - gate) * self.family.cdf(count, *arguments)
        above = (1 - gate) * self.family.sf(count, *arguments)
        score = np.where(below < above, special.ndtri(below), -special.ndtri(above))
        return np.where(count < 0, -np.inf, score)

    def _quantile(self, score: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
        """Double, then bisect. SciPy's discrete quantiles are slow and lose the upper tail."""
        low, high = np.full(score.shape, -1.0), np.zeros(score.shape)
        top = self._top(high, *arguments)
        short = top < score
        while short.any():
            low[short], high[short] = high[short], 2 * high[short] + 1
            reached = self._top(high[short], *(a[short] for a in arguments))
            short[short] = (reached < score[short]) & (high[short] < 2**51)
        while (wide := high - low > 1).any():
            middle = (low[wide] + high[wide]) // 2
            enough = self._top(middle, *(a[wide] for a in arguments)) >= score[wide]
            high[wide] = np.where(enough, middle, high[wide])
            low[wide] = np.where(enough, low[wide], middle)
        return np.where(np.isnan(top + score), np.nan, high)

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        arguments, count = self._read(distribution), value.round()
        lower, upper = (elementwise(self._top, end, *arguments) for end in (count - 1, count))
        # Equal infinite ends: the count is impossible, or so rare that its rank is lost.
        lost = lower.isinf() & (lower == upper)
        return torch.where(lost, torch.nan, between(lower, upper, fresh[..., 0]))[..., None]

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return elementwise(self._quantile, noise[..., 0], *self._read(distribution))


class _Ordinal(NoiseRule):
    """Inverse CDF on a few ordered levels: Bernoulli and ordered logistic."""

    exact = False

    def _cuts(self, distribution: Distribution) -> Tensor:
        """On the logistic scale. The probabilities would round the upper tail to zero."""
        if isinstance(distribution, td.Bernoulli):
            return -distribution.logits.double()[..., None]
        return distribution.cutpoints - distribution.predictor.double()[..., None]

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        cuts = self._cuts(distribution)
        passed = torch.arange(cuts.shape[-1]) < value.round()[..., None]
        ends = (
            torch.where(passed, cuts, -torch.inf).amax(-1),
            torch.where(passed, torch.inf, cuts).amin(-1),
        )
        lower, upper = (from_tails(end.sigmoid(), (-end).sigmoid()) for end in ends)
        return between(lower, upper, fresh[..., 0])[..., None]

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        cuts, tail = self._cuts(distribution), normal_cdf(-noise.abs())
        passed = (-tail.logit() * noise.sign() > cuts).sum(-1)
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
        tail = normal_cdf(-score.abs())
        return torch.where(score < 0, -tail.log(), -torch.log1p(-tail))

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        won, spare = torch.arange(self.width) == value[..., None], self._exponential(fresh)
        finish = (spare * won).sum(-1, keepdim=True)
        clocks = distribution.logits.double().exp() * finish + spare * ~won
        return from_tails(torch.exp(-clocks), -torch.expm1(-clocks))

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        lead = distribution.logits - self._exponential(noise).log()
        return torch.where(lead.isnan().any(-1), torch.nan, lead.argmax(-1).double())


class _Transformed(NoiseRule):
    """A one-to-one transform of another distribution shares that distribution's noise."""

    def __init__(self, base: NoiseRule) -> None:
        self.base, self.exact, self.ordered, self.width = base, base.exact, base.ordered, base.width

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        for transform in reversed(getattr(distribution, "transforms", [])):
            value = transform.inv(value)
        return self.base.abduct(distribution.base_dist, value, fresh)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        value = self.base.replay(distribution.base_dist, noise)
        for transform in getattr(distribution, "transforms", []):
            value = transform(value)
        return value


_ZERO = torch.zeros(())
_RULES: Mapping[type, NoiseRule] = {
    td.Normal: _Normal(),
    dist.Delta: Deterministic(),
    td.StudentT: _Continuous(stats.t, lambda d: (d.df, d.loc, d.scale)),
    td.Laplace: _Continuous(stats.laplace, lambda d: (d.loc, d.scale)),
    td.Cauchy: _Continuous(stats.cauchy, lambda d: (d.loc, d.scale)),
    td.Gumbel: _Continuous(stats.gumbel_r, lambda d: (d.loc, d.scale)),
    dist.Logistic: _Continuous(stats.logistic, lambda d: (d.loc, d.scale)),
    td.Uniform: _Continuous(stats.uniform, lambda d: (d.low, d.high - d.low)),
    td.HalfNormal: _Continuous(stats.halfnorm, lambda d: (_ZERO, d.scale)),
    td.HalfCauchy: _Continuous(stats.halfcauchy, lambda d: (_ZERO, d.scale)),
    td.Exponential: _Continuous(stats.expon, lambda d: (_ZERO, 1 / d.rate)),
    td.Gamma: _Continuous(stats.gamma, lambda d: (d.concentration, _ZERO, 1 / d.rate)),
    td.Beta: _Continuous(stats.beta, lambda d: (d.concentration1, d.concentration0)),
    td.Bernoulli: _Ordinal(),
    dist.OrderedLogistic: _Ordinal(),
    td.Poisson: _Count(stats.poisson, lambda d: (d.rate,)),
    td.Binomial: _Count(stats.binom, lambda d: (d.total_count, d.probs)),
    td.Geometric: _Count(stats.nbinom, lambda d: (_ZERO + 1, d.probs)),
    td.NegativeBinomial: _Count(stats.nbinom, lambda d: (d.total_count, torch.sigmoid(-d.logits))),
    dist.GammaPoisson: _Count(stats.nbinom, lambda d: (d.concentration, d.rate / (1 + d.rate))),
}
# Pyro has its own code for these densities, but they are torch's.
_REWRITTEN = (dist.Binomial, dist.Categorical, dist.Geometric, dist.Poisson)


def rule_for(distribution: Distribution, own: Mapping[type, NoiseRule]) -> NoiseRule | None:
    """The rule of the most specific class that has one. The user's `own` rules come first."""
    if isinstance(rule := getattr(distribution, "noise_rule", None), NoiseRule):
        return rule
    for kind in type(distribution).__mro__:
        if kind in own or kind in _RULES:
            return own.get(kind) or _RULES[kind]
        if kind is td.Categorical:
            return _GumbelMax(distribution.logits.shape[-1])
        if kind is dist.ZeroInflatedDistribution:
            base = rule_for(distribution.base_dist, {})
            return _Count(base.family, base.arguments, True) if isinstance(base, _Count) else None
        if kind in (td.TransformedDistribution, td.Independent):
            base = rule_for(distribution.base_dist, own)
            invertible = all(t.bijective for t in getattr(distribution, "transforms", []))
            return _Transformed(base) if base and invertible else None
        if "log_prob" in vars(kind) and kind not in _REWRITTEN:
            return None  # A density of its own: its parent class's rule would be wrong for it.
    return None
