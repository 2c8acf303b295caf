"""The rules of the named families of distributions.

To add one, give it a line in `FAMILIES` and a case in `tests/model/test_noise.py`. If SciPy has
the family, the line names it and says how torch's parameters become its arguments.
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

from causalrl.model.noise.base import Deterministic, Distribution, NoiseRule, Quantile, Scorer
from causalrl.model.noise.normal_scores import (
    between,
    elementwise,
    from_exponential,
    from_tails,
    normal_cdf,
    to_exponential,
)

_ZERO = torch.zeros(())


class _Normal(Quantile):
    """Y = loc + scale U. Torch's checks are off, so a negative scale is made to give NaN here,
    since it would turn people's ranks upside down."""

    def _scale(self, distribution: Distribution) -> Tensor:
        return distribution.scale.where(distribution.scale >= 0, torch.nan)

    def scorer(self, distribution: Distribution) -> Scorer:
        scale = self._scale(distribution)
        return lambda value: (value - distribution.loc) / scale

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        return self.scorer(distribution)(value)[..., None]

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return distribution.loc + self._scale(distribution) * noise[..., 0]


@dataclass
class _InverseCDF(Quantile):
    """The inverse CDF, with SciPy's functions for whichever tail is the smaller."""

    family: Any
    """SciPy's distribution."""
    arguments: Callable[[Distribution], tuple[Tensor, ...]] = attrgetter("loc", "scale")
    """The family's positional arguments, from torch's distribution."""

    def scorer(self, distribution: Distribution) -> Scorer:
        arguments = self.arguments(distribution)
        return lambda value: elementwise(self._score, value, *arguments)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return elementwise(self._quantile, noise[..., 0], *self.arguments(distribution))

    def _score(self, value: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
        """Φ⁻¹(F(value))."""
        value = np.floor(value) if self.whole else value
        below = np.asarray(self.family.cdf(value, *arguments))
        above = np.asarray(1 - below)
        high = below > 0.99  # Here the subtraction loses digits.
        above[high] = self.family.sf(value[high], *(a[high] for a in arguments))
        return np.copysign(special.ndtri(np.minimum(below, above)), below - above)

    def _quantile(self, score: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
        """F⁻¹(Φ(score))."""
        value = np.empty(score.shape)
        low = score < 0
        for side, invert in (low, self.family.ppf), (~low, self.family.isf):
            value[side] = invert(special.ndtr(-abs(score[side])), *(a[side] for a in arguments))
        return value


class _Count(_InverseCDF):
    """The inverse CDF on 0, 1, 2, ..."""

    exact = False
    whole = True

    def _quantile(self, score: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
        """Double, then bisect. SciPy's discrete quantiles are slow and lose the upper tail."""
        low = np.full(score.shape, -1.0)
        high = low + 2**52
        while (wide := high - low > 1).any():
            probe = np.minimum(2 * low + 2, (low + high) // 2)[wide]
            excess = self._score(probe, *(a[wide] for a in arguments)) - score[wide]
            low[wide] = np.where(excess < 0, probe, low[wide])
            high[wide] = np.select([excess < 0, excess >= 0], [high[wide], probe], np.nan)
        return high


class _Ordinal(Quantile):
    """The inverse CDF on a few ordered levels: Bernoulli and ordered logistic."""

    exact = False
    whole = True

    def _cuts(self, distribution: Distribution) -> Tensor:
        """The logits of the cumulative probabilities, which keep both tails: (..., cut)."""
        if isinstance(distribution, td.Bernoulli):
            return -distribution.logits.double()[..., None]
        return distribution.cutpoints - distribution.predictor.double()[..., None]

    def scorer(self, distribution: Distribution) -> Scorer:
        cuts = self._cuts(distribution)

        def score(value: Tensor) -> Tensor:
            ahead = torch.arange(cuts.shape[-1]) >= value.floor()[..., None]
            end = cuts.where(ahead, torch.inf).amin(-1).where(value >= 0, -torch.inf)
            return from_tails(end.sigmoid(), (-end).sigmoid())

        return score

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        # No level is impossible, so one whose chance underflows is not refused.
        score = self.scorer(distribution)
        level = value.round()
        return between(score(level - 1), score(level), fresh[..., 0])[..., None]

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        cuts = self._cuts(distribution)
        logistic = normal_cdf(-noise.abs()).logit().copysign(noise)
        passed = (logistic > cuts).sum(-1)
        return torch.where(cuts.isnan().any(-1), torch.nan, passed.double())


class _Binary(_Ordinal):
    """The same for two levels, where one end of the noise's range is infinite and needs no work."""

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        side = 1 - 2 * value.round()  # The level 1 is the mirror image of the level 0.
        chance = (-side * distribution.logits).sigmoid()
        inside = torch.special.ndtri(chance * normal_cdf(side * fresh[..., 0]))
        return (side * inside.clamp(min=-1e6))[..., None]


@dataclass
class GumbelMax(NoiseRule):
    """Levels race: level k finishes at E_k / p_k, with E_k exponential, and the first wins.

    That is the Gumbel-max coupling (Oberst and Sontag 2019). Given the winner, its time is
    exponential and, by lack of memory, each loser needs a fresh exponential more.
    """

    width: int
    exact = False
    ordered = False

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        won = torch.arange(self.width) == value[..., None]
        spare = to_exponential(fresh)
        finish = (spare * won).sum(-1, keepdim=True)
        clocks = distribution.logits.double().exp() * finish + spare * ~won
        return from_exponential(clocks)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        lead = distribution.logits - to_exponential(noise).log()
        return torch.where(lead.isnan().any(-1), torch.nan, lead.argmax(-1).double())


FAMILIES: Mapping[type, NoiseRule] = {
    td.Normal: _Normal(),
    dist.Delta: Deterministic(),
    td.StudentT: _InverseCDF(stats.t, attrgetter("df", "loc", "scale")),
    td.Laplace: _InverseCDF(stats.laplace),
    td.Cauchy: _InverseCDF(stats.cauchy),
    td.Gumbel: _InverseCDF(stats.gumbel_r),
    dist.Logistic: _InverseCDF(stats.logistic),
    dist.SoftLaplace: _InverseCDF(stats.hypsecant),
    dist.AsymmetricLaplace: _InverseCDF(
        stats.laplace_asymmetric, attrgetter("asymmetry", "loc", "scale")
    ),
    td.Uniform: _InverseCDF(stats.uniform, lambda d: (d.low, d.high - d.low)),
    td.HalfNormal: _InverseCDF(stats.halfnorm, lambda d: (_ZERO, d.scale)),
    td.HalfCauchy: _InverseCDF(stats.halfcauchy, lambda d: (_ZERO, d.scale)),
    td.Exponential: _InverseCDF(stats.expon, lambda d: (_ZERO, 1 / d.rate)),
    td.Gamma: _InverseCDF(stats.gamma, lambda d: (d.concentration, _ZERO, 1 / d.rate)),
    td.Beta: _InverseCDF(stats.beta, attrgetter("concentration1", "concentration0")),
    td.Bernoulli: _Binary(),
    dist.OrderedLogistic: _Ordinal(),
    td.Poisson: _Count(stats.poisson, lambda d: (d.rate,)),
    td.Binomial: _Count(stats.binom, lambda d: (d.total_count, d.probs)),
    td.Geometric: _Count(stats.nbinom, lambda d: (_ZERO + 1, d.probs)),
    td.NegativeBinomial: _Count(stats.nbinom, lambda d: (d.total_count, (-d.logits).sigmoid())),
    dist.GammaPoisson: _Count(stats.nbinom, lambda d: (d.concentration, d.rate / (1 + d.rate))),
}
"""The rule of each class of distribution, and of its subclasses that have the same density."""
