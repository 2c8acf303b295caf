"""The distributions that the default mechanisms return."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from causalrl.kernels.normal import HALF_LOG_TAU
from causalrl.mechanisms.regression.family import Family
from causalrl.mechanisms.regression.kernels.flexible import COINCIDENCE
from causalrl.mechanisms.regression.kernels.latent import MAX_LOG_SCALE, OPEN
from causalrl.model.noise.normal_scores import between, log_cdf, log_interval_probability
from causalrl.model.noise.rules import Distribution, NoiseRule, rule_for

NEVER = -OPEN
"""The `stay` of an action under which the value always moves."""


@dataclass(eq=False)
class OwnRule(NoiseRule):
    """The noise rule of a distribution that abducts and replays for itself."""

    exact: bool
    ordered: bool = True
    width: int = 1
    repeats: bool = False

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        return distribution.abduct(value, fresh)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return distribution.replay(noise)


class Replayable(dist.TorchDistribution):
    """A distribution with its own `abduct` and `replay`, as in a `NoiseRule`, which sample it."""

    arg_constraints: Any = {}  # noqa: RUF012
    support: Any = constraints.real

    def __init__(self, family: Family, shape: Sequence[int], rule: NoiseRule) -> None:
        self.family = family
        self.noise_rule = rule
        super().__init__(torch.Size(shape), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        wider = copy.copy(self)
        wider._batch_shape = torch.Size(batch_shape)
        return wider

    def replay(self, noise: Tensor) -> Tensor:
        return self.quantile(noise[..., 0])

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = (*sample_shape, *self.batch_shape, self.noise_rule.width)
        return self.replay(torch.randn(shape, dtype=torch.float64)).detach()


class Flexible(Replayable):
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
        *,
        warp: Sequence[Tensor] = (),
    ) -> None:
        """The parts are linear predictors: `scale` is a logarithm, and `skew` and `tail` are 0 for
        a normal. None means absent. `warp` is the rows of a `Warp.table`, if any."""
        zero = location.new_zeros(())
        self.location = location
        self.scale = zero + 1
        if scale is not None:
            self.scale = family.floor + scale.clamp(max=MAX_LOG_SCALE).exp()
        self.shaped = skew is not None or tail is not None
        self.skew = zero if skew is None else 1.5 * skew.tanh()
        self.power = zero + 1 if tail is None else (0.9 * tail.tanh()).exp()
        self.warp = warp
        shape = np.broadcast_shapes(location.shape, self.scale.shape)  # Far quicker than torch's.
        super().__init__(family, shape, OwnRule(exact=not (family.discrete or family.censored)))

    def _unit(self) -> tuple[Tensor, Tensor]:
        """The median and half-width of the raw transform, divided out to keep shape apart."""
        low, middle, high = (
            torch.sinh((math.asinh(score) + self.skew) / self.power) for score in (-1.5, 0, 1.5)
        )
        return middle, (high - low) / 3

    def score(self, latent: Tensor, slope: bool = False) -> tuple[Tensor, Any]:
        """The normal score of a latent position and, if asked, the log of its derivative."""
        log_slope: Any = 0.0
        if self.warp:
            knots, heights, slopes, logs = self.warp
            piece = torch.bucketize(latent.contiguous(), knots[1:-1])
            latent = heights[piece] + slopes[piece] * (latent - knots[piece])
            log_slope = logs[piece]
        error = (latent - self.location) / self.scale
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
        """The value that has this normal score."""
        if self.shaped:
            middle, width = self._unit()
            score = (torch.sinh((torch.asinh(score) + self.skew) / self.power) - middle) / width
        latent = self.location + self.scale * score
        if self.warp:
            knots, heights, slopes, _ = self.warp
            piece = torch.searchsorted(heights[1:-1].clone(), latent.contiguous())
            latent = knots[piece] + (latent - heights[piece]) / slopes[piece]
        return self.family.value(latent)

    def log_prob(self, value: Tensor) -> Tensor:
        if self.family.discrete:
            return log_interval_probability(*self.ends(value))
        latent, link_slope = self.family.point(value)
        score, slope = self.score(latent, slope=True)
        density = slope + (link_slope - HALF_LOG_TAU) - 0.5 * score.square()
        if not self.family.censored:
            return density
        lower, upper = self.ends(value)
        piled = upper > lower
        return log_interval_probability(lower, upper.where(piled, lower + 1)).where(piled, density)

    def abduct(self, value: Tensor, fresh: Tensor) -> Tensor:
        if self.noise_rule.exact:
            return self.score(self.family.point(value)[0])[0][..., None]
        lower, upper = self.ends(value)
        return between(lower, upper, fresh[..., 0]).where(upper > lower, lower)[..., None]


class Directed(Replayable):
    """A `Flexible` value that moves one `way` from the previous one, but for a rare slip.

    A way of ±1 allows a repeat, one of ±2 does not, and one of 0 changes nothing. On each side of
    the previous value, whose score is the `cut`, the density keeps its shape. The cut is `moved` so
    that the wrong side has a probability of at most Φ(`slip`). The noise still ranks the value, so
    abduction is as exact as it was.
    """

    def __init__(self, free: Flexible, previous: Tensor, way: Tensor, slip: Tensor) -> None:
        family = free.family
        self.free = free
        self.previous = previous
        self.sign = way.sign().double()
        self.strict = way.abs() > 1
        """Whether a repeat is a slip."""
        if free.noise_rule.exact:
            self.cut = free.score(family.point(previous)[0])[0]
        else:
            lower, upper = free.ends(previous)
            _, _, bottom, top = family.stretch(previous)
            # A value at the end of its scale has nowhere to go, and may stay.
            self.strict = (self.strict | (not family.discrete)) & ~top.where(way > 0, bottom)
            self.cut = upper.where(self.strict == (way > 0), lower)
        self.moved = self.cut.where(way == 0, self.sign * slip.minimum(self.sign * self.cut))
        super().__init__(family, self.cut.shape, free.noise_rule)

    def strays(self, value: Tensor) -> Tensor:
        """Whether each value goes against the way."""
        change = (value - self.previous) * self.sign
        return (change < 0) | (self.strict & (change == 0))

    def side(self, value: Tensor) -> Tensor:
        """1 for a value below the cut, -1 for one above it, and 0 where there is no way."""
        return self.sign.where(self.strays(value), -self.sign)

    def quantile(self, score: Tensor) -> Tensor:
        value = self.free.quantile(_carried(score, self.moved, self.cut))
        # Rounding, or a cut far out in a tail, must not make a slip.
        spoilt = ((value - self.previous) * self.sign < 0) & ((score - self.moved) * self.sign > 0)
        return self.previous.where(spoilt, value)

    def log_prob(self, value: Tensor) -> Tensor:
        side = self.side(value)
        return self.free.log_prob(value) + log_cdf(side * self.moved) - log_cdf(side * self.cut)

    def abduct(self, value: Tensor, fresh: Tensor) -> Tensor:
        return _carried(self.free.abduct(value, fresh)[..., 0], self.cut, self.moved)[..., None]


def _carried(score: Tensor, cut: Tensor, to: Tensor) -> Tensor:
    """The score that has the same quantile within its side, once the `cut` has moved `to`."""
    side = torch.where(score < cut, 1.0, -1.0)
    tail = log_cdf(side * score) - log_cdf(side * cut) + log_cdf(side * to)
    return score.where(cut == to, side * torch.special.ndtri(tail.clamp(-700, -1e-16).exp()))


class Sticky(Replayable):
    """Exactly the previous value with probability Φ(`stay`), and otherwise a draw of `moved`.

    The first noise is that of `moved`, and the second decides whether the value stays.
    """

    def __init__(self, moved: Flexible | Directed, previous: Tensor, stay: Tensor) -> None:
        self.moved = moved
        self.previous = previous
        self.stay = stay
        # Worlds share the action, hence whether the value stays: what is left open is unused.
        rule = OwnRule(moved.noise_rule.exact, width=2, repeats=True)
        super().__init__(moved.family, previous.shape, rule)

    def _second_noise(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Whether the value stayed, and the ends of the noise that decides it."""
        stayed = (value == self.previous) & (self.stay > NEVER)
        return stayed, self.stay.where(~stayed, -2 * OPEN), self.stay.where(stayed, 2 * OPEN)

    def log_prob(self, value: Tensor) -> Tensor:
        stayed, lower, upper = self._second_noise(value)
        moved = self.moved.log_prob(value)
        family = self.family
        if not family.discrete:
            # A density cannot explain an exact repeat, whatever the units. So a repeat tells an
            # unrecorded action, and a rare one under another action only costs a constant.
            piled = torch.logical_or(*family.stretch(value)[2:]) if family.censored else stayed
            moved = moved - COINCIDENCE * ((value == self.previous) & ~piled)
        return log_interval_probability(lower, upper) + moved.where(~stayed, 0)

    def abduct(self, value: Tensor, fresh: Tensor) -> Tensor:
        stayed, lower, upper = self._second_noise(value)
        first = fresh[..., 0].where(stayed, self.moved.abduct(value, fresh)[..., 0])
        return torch.stack(torch.broadcast_tensors(first, between(lower, upper, fresh[..., 1])), -1)

    def replay(self, noise: Tensor) -> Tensor:
        return self.previous.where(noise[..., 1] < self.stay, self.moved.replay(noise))


class Nominal(Replayable):
    """A categorical distribution over a column's own values, with the noise of torch's own."""

    def __init__(self, family: Family, logits: Tensor) -> None:
        self.levels = dist.Categorical(logits=logits, validate_args=False)
        race: Any = rule_for(self.levels, {})
        self.race = race
        rule = OwnRule(exact=False, ordered=False, width=race.width)
        super().__init__(family, logits.shape[:-1], rule)

    def log_prob(self, value: Tensor) -> Tensor:
        chosen = self.family.level(value)[..., None] == torch.arange(len(self.family.values))
        return (self.levels.logits * chosen).sum(-1)

    def abduct(self, value: Tensor, fresh: Tensor) -> Tensor:
        return self.race.abduct(self.levels, self.family.level(value), fresh)

    def replay(self, noise: Tensor) -> Tensor:
        level = self.race.replay(self.levels, noise)
        values = torch.tensor(self.family.values, dtype=torch.float64)
        return values[level.nan_to_num().long()] + 0 * level  # A NaN gets through, to be reported.
