"""The distributions that the default mechanisms return."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from causalrl.mechanisms.regression.family import Family
from causalrl.mechanisms.regression.kernels.flexible import COINCIDENCE
from causalrl.mechanisms.regression.kernels.latent import OPEN
from causalrl.model.noise.normal_scores import between, log_cdf, log_mass
from causalrl.model.noise.rules import Distribution, NoiseRule, rule_for


class Warp:
    """An increasing, piecewise linear map whose log slope takes a step at each inner knot."""

    def __init__(self, knots: Tensor, steps: Tensor) -> None:
        self.knots, widths = knots, knots.diff()
        slopes = torch.cat([torch.zeros(1, dtype=steps.dtype), steps.cumsum(0)]).exp()
        heights = torch.cat([torch.zeros(1, dtype=steps.dtype), (slopes * widths).cumsum(0)])
        # Location and scale belong to other parameters, so the knots keep their mean and SD.
        stretch = knots.std() / heights.std()
        self.heights = (heights - heights.mean()) * stretch + knots.mean()
        self.slopes = slopes * stretch

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        piece = torch.bucketize(x.contiguous(), self.knots[1:-1])
        slope = self.slopes[piece]
        return self.heights[piece] + slope * (x - self.knots[piece]), self.slopes.log()[piece]

    def inverse(self, y: Tensor) -> Tensor:
        piece = torch.searchsorted(self.heights[1:-1].clone(), y.contiguous())
        return self.knots[piece] + (y - self.heights[piece]) / self.slopes[piece]


class _Replayable(dist.TorchDistribution):
    """A distribution that is sampled through its own noise rule."""

    arg_constraints: Any = {}  # noqa: RUF012
    support: Any = constraints.real
    noise_rule: NoiseRule

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        wider = copy.copy(self)
        wider._batch_shape = torch.Size(batch_shape)
        return wider

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = (*sample_shape, *self.batch_shape, self.noise_rule.width)
        return self.noise_rule.replay(self, torch.randn(shape, dtype=torch.float64)).detach()


class Flexible(_Replayable):
    """warp(link(y)) = location + scale * e, where e is a sinh-arcsinh transform of a normal.

    The transform (Jones and Pewsey 2009) gives skew and heavy or light tails. A discrete value
    is the stretch of the latent scale that rounds to it.
    """

    def __init__(
        self,
        family: Family,
        location: Tensor,
        scale: Tensor | None = None,
        skew: Tensor | None = None,
        tail: Tensor | None = None,
        warp: Warp | None = None,
    ) -> None:
        """`scale` is a logarithm, and `skew` and `tail` are 0 for a normal. None means absent."""
        self.family, self.location, self.warp = family, location, warp
        self.scale = location.new_ones(())
        if scale is not None:  # The cap keeps a wild step of the fit from overflowing.
            self.scale = family.floor + scale.clamp(max=20).exp()
        self.shaped = skew is not None or tail is not None
        zero = location.new_zeros(())
        self.skew = zero if skew is None else 1.5 * skew.tanh()
        self.power = zero + 1 if tail is None else (0.9 * tail.tanh()).exp()
        self.noise_rule = _ROUNDED if family.discrete or family.censored else _EXACT
        shape = np.broadcast_shapes(location.shape, self.scale.shape)  # Far quicker than torch's.
        super().__init__(torch.Size(shape), validate_args=False)

    def _unit(self) -> tuple[Tensor, Tensor]:
        """The median and half-width of the raw transform, divided out to keep shape apart."""
        low, middle, high = (
            torch.sinh((math.asinh(score) + self.skew) / self.power) for score in (-1.5, 0, 1.5)
        )
        return middle, (high - low) / 3

    def score(self, latent: Tensor, slope: bool = False) -> tuple[Tensor, Any]:
        """The normal score of a latent position and, if asked, the log of its derivative."""
        warped, log_slope = self.warp.forward(latent) if self.warp else (latent, 0.0)
        error = (warped - self.location) / self.scale
        if self.shaped:
            middle, width = self._unit()
            raw = error * width + middle
            error = torch.sinh(self.power * torch.asinh(raw) - self.skew)
            if slope:
                ratio = (1 + error.square()) / (1 + raw.square())
                log_slope = log_slope + (self.power * width).log() + 0.5 * ratio.log()
        return error, log_slope - self.scale.log() if slope else None

    def ends(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """The scores between which the noise gives this value."""
        start, end, bottom, top = self.family.stretch(value)
        lower = self.score(start)[0]
        upper = lower if end is start else self.score(end)[0]
        return (
            torch.where(bottom, upper.clamp(max=0) - OPEN, lower),
            torch.where(top, lower.clamp(min=0) + OPEN, upper),
        )

    def quantile(self, score: Tensor) -> Tensor:
        if self.shaped:
            middle, width = self._unit()
            score = (torch.sinh((torch.asinh(score) + self.skew) / self.power) - middle) / width
        warped = self.location + self.scale * score
        return self.family.value(self.warp.inverse(warped) if self.warp else warped)

    def split(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """(z, rest), such that the log density is rest - z² / 2."""
        if self.family.discrete:
            mass = log_mass(*self.ends(value))
            return torch.zeros_like(mass), mass
        latent, link_slope = self.family.point(value)
        score, slope = self.score(latent, slope=True)
        rest = (slope + (link_slope - 0.5 * math.log(2 * math.pi))).expand(score.shape)
        if not self.family.censored:
            return score, rest
        lower, upper = self.ends(value)
        piled = upper > lower
        mass = log_mass(lower, torch.where(piled, upper, lower + 1))
        return torch.where(piled, 0, score), torch.where(piled, mass, rest)

    def log_prob(self, value: Tensor) -> Tensor:
        score, rest = self.split(value)
        return rest - 0.5 * score.square()


class _FlexibleRule(NoiseRule):
    def __init__(self, exact: bool) -> None:
        self.exact = exact

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        if self.exact:
            return distribution.score(distribution.family.point(value)[0])[0][..., None]
        lower, upper = distribution.ends(value)
        return torch.where(upper > lower, between(lower, upper, fresh[..., 0]), lower)[..., None]

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return distribution.quantile(noise[..., 0])


_EXACT, _ROUNDED = _FlexibleRule(exact=True), _FlexibleRule(exact=False)


class Directed(_Replayable):
    """A `Flexible` value that moves one `way` from the previous one, but for a rare slip.

    A way of ±1 allows a repeat, one of ±2 does not, and one of 0 changes nothing. On each side of
    the previous value the density keeps its shape, and the wrong side gets a chance of at most
    Φ(`slip`). The noise still ranks the value, so abduction is as exact as it was.
    """

    def __init__(self, free: Flexible, previous: Tensor, way: Tensor, slip: Tensor) -> None:
        self.free, self.family, self.previous = free, free.family, previous
        self.sign, self.noise_rule = way.sign().double(), _DirectedRule(free.noise_rule.exact)
        self.strict = way.abs() > 1
        if self.family.discrete or self.family.censored:
            (lower, upper), (bottom, top) = free.ends(previous), self.family.stretch(previous)[2:]
            # A value at the end of its scale has nowhere to go, and may stay.
            self.strict = (self.strict | (not self.family.discrete)) & ~top.where(way > 0, bottom)
            self.cut = upper.where(self.strict == (way > 0), lower)
        else:
            self.cut = free.score(self.family.point(previous)[0])[0]
        self.moved = self.cut.where(way == 0, self.sign * slip.minimum(self.sign * self.cut))
        super().__init__(self.cut.shape, validate_args=False)

    def strays(self, value: Tensor) -> Tensor:
        change = (value - self.previous) * self.sign
        return (change < 0) | (self.strict & (change == 0))

    def quantile(self, score: Tensor) -> Tensor:
        value = self.free.quantile(_carried(score, self.moved, self.cut))
        # Rounding, or a cut far out in a tail, must not make a slip.
        spoilt = ((value - self.previous) * self.sign < 0) & ((score - self.moved) * self.sign > 0)
        return self.previous.where(spoilt, value)

    def log_prob(self, value: Tensor) -> Tensor:
        side = self.sign.where(self.strays(value), -self.sign)
        return self.free.log_prob(value) + log_cdf(side * self.moved) - log_cdf(side * self.cut)


def _carried(score: Tensor, cut: Tensor, to: Tensor) -> Tensor:
    """The score that has the same quantile within its side, once the `cut` has moved `to`."""
    side = torch.where(score < cut, 1.0, -1.0)
    tail = log_cdf(side * score) - log_cdf(side * cut) + log_cdf(side * to)
    return score.where(cut == to, side * torch.special.ndtri(tail.clamp(-700, -1e-16).exp()))


class _DirectedRule(NoiseRule):
    def __init__(self, exact: bool) -> None:
        self.exact = exact

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        score = distribution.free.noise_rule.abduct(distribution.free, value, fresh)[..., 0]
        return _carried(score, distribution.cut, distribution.moved)[..., None]

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return distribution.quantile(noise[..., 0])


class Sticky(_Replayable):
    """Exactly the previous value with probability Φ(`stay`), and otherwise a draw of `moved`."""

    def __init__(self, moved: Flexible | Directed, previous: Tensor, stay: Tensor) -> None:
        self.moved, self.previous, self.stay = moved, previous, stay
        self.noise_rule = _StickyRule(moved.noise_rule.exact)
        super().__init__(previous.shape, validate_args=False)

    def second_noise(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Whether the value stayed, and the ends of the noise that decides it."""
        stayed = (value == self.previous) & (self.stay > -OPEN)
        lower = torch.where(stayed, -2 * OPEN, self.stay)
        return stayed, lower, torch.where(stayed, self.stay, 2 * OPEN)

    def log_prob(self, value: Tensor) -> Tensor:
        stayed, lower, upper = self.second_noise(value)
        moved, family = self.moved.log_prob(value), self.moved.family
        if not family.discrete:
            # A density cannot explain an exact repeat, whatever the units. So a repeat tells an
            # unrecorded action, and a rare one under another action only costs a constant.
            piled = torch.logical_or(*family.stretch(value)[2:]) if family.censored else stayed
            moved = moved - COINCIDENCE * ((value == self.previous) & ~piled)
        return log_mass(lower, upper) + torch.where(stayed, 0, moved)


class _StickyRule(NoiseRule):
    width, repeats = 2, True

    def __init__(self, exact: bool) -> None:
        # Worlds share the action, hence whether the value stays: what is left open is unused.
        self.exact = exact

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        stayed, lower, upper = distribution.second_noise(value)
        size = distribution.moved.noise_rule.abduct(distribution.moved, value, fresh)[..., 0]
        parts = torch.where(stayed, fresh[..., 0], size), between(lower, upper, fresh[..., 1])
        return torch.stack(torch.broadcast_tensors(*parts), -1)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        moved = distribution.moved.quantile(noise[..., 0])
        return torch.where(noise[..., 1] < distribution.stay, distribution.previous, moved)


class Nominal(_Replayable):
    """A categorical distribution over a column's own values."""

    def __init__(self, family: Family, logits: Tensor) -> None:
        self.family, self.levels = family, dist.Categorical(logits=logits, validate_args=False)
        race = rule_for(self.levels, {})
        assert race is not None
        self.noise_rule = _NominalRule(race)
        super().__init__(logits.shape[:-1], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        chosen = self.family.level(value)[..., None] == torch.arange(len(self.family.values))
        return (self.levels.logits * chosen).sum(-1)


class _NominalRule(NoiseRule):
    exact = ordered = False

    def __init__(self, race: NoiseRule) -> None:
        self.race, self.width = race, race.width

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        return self.race.abduct(distribution.levels, distribution.family.level(value), fresh)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        level = self.race.replay(distribution.levels, noise)
        values = torch.tensor(distribution.family.values, dtype=torch.float64)
        return values[level.nan_to_num().long()] + 0 * level


NEVER = -OPEN
"""The `stay` of an action under which the value always moves."""
