"""Distributions that are made of others. Each keeps a person's quantile in the whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from causalrl.model.noise import search
from causalrl.model.noise.base import (
    Deterministic,
    Distribution,
    NoiseRule,
    Quantile,
    Scorer,
    just_below,
)
from causalrl.model.noise.normal_scores import FARTHEST, from_tails, normal_cdf


class _Point(Quantile):
    """A `Delta`, as a part of a mixture."""

    exact = False

    def scorer(self, distribution: Distribution) -> Scorer:
        return lambda value: torch.where(value < distribution.v, -torch.inf, torch.inf).double()

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return distribution.v + torch.zeros_like(noise[..., 0])


class _Rising(Quantile):
    """A continuous rule whose noise ranks its values, turned if need be so that they rise."""

    def __init__(self, rule: NoiseRule) -> None:
        self.rule = rule

    def _value(self, distribution: Distribution, score: float) -> Tensor:
        shape = *distribution.batch_shape, *distribution.event_shape, 1
        return self.rule.replay(distribution, torch.full(shape, score, dtype=torch.float64))

    def _direction(self, distribution: Distribution) -> Tensor:
        return (self._value(distribution, 1) - self._value(distribution, -1)).sign()

    def scorer(self, distribution: Distribution) -> Scorer:
        direction = self._direction(distribution)
        first, last = (self._value(distribution, side * FARTHEST) for side in (-1, 1))
        low = first.where(direction > 0, last)
        high = last.where(direction > 0, first)

        def score(value: Tensor) -> Tensor:
            # The rule need not make sense of a value outside the support.
            noise = self.rule.abduct(distribution, value, torch.zeros_like(value)[..., None])
            inside = direction * noise[..., 0]
            return inside.where(~(value <= low), -torch.inf).where(~(value >= high), torch.inf)

        return score

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return self.rule.replay(distribution, noise * self._direction(distribution)[..., None])


def as_quantile(rule: NoiseRule | None) -> Quantile | None:
    """The rule of a part, in the form that gives its CDF, if it has one."""
    if rule is None or isinstance(rule, Quantile):
        return rule
    if isinstance(rule, Deterministic):
        return _Point()
    return _Rising(rule) if rule.pins_noise and rule.ordered else None


class Mixture(Quantile):
    """`MixtureSameFamily`. Its quantile lies between the least and greatest of its components'."""

    def __init__(self, part: Quantile) -> None:
        self.part = part
        self.exact = part.exact
        self.whole = part.whole

    def _split(self, distribution: Distribution, each: Tensor) -> tuple[Tensor, ...]:
        """A tensor for each component. Torch is slow to reduce along so short an axis."""
        return each.unbind(-1 - len(distribution.event_shape))

    def _weights(self, distribution: Distribution) -> list[Tensor]:
        """The chance of each component."""
        logits = distribution.mixture_distribution.logits.double()
        logits = logits.reshape(logits.shape + distribution.event_shape)
        odds = self._split(distribution, logits.exp())
        total = reduce(torch.add, odds)
        return [x / total for x in odds]

    def _tail(self, weights: list[Tensor], scores: Sequence[Tensor], side: Tensor | int) -> Tensor:
        """The probability up to a value if `side` is 1, or above it if -1, given its scores."""
        tails = (w * normal_cdf(side * x) for w, x in zip(weights, scores, strict=True))
        return reduce(torch.add, tails)

    def _scorers(self, distribution: Distribution) -> Callable[[Tensor], Sequence[Tensor]]:
        """A function from values to their scores in each component."""
        part = self.part.scorer(distribution.component_distribution)
        axis = -1 - len(distribution.event_shape)
        return lambda value: part(value.unsqueeze(axis)).unbind(axis)

    def scorer(self, distribution: Distribution) -> Scorer:
        weights = self._weights(distribution)
        scores = self._scorers(distribution)

        def score(value: Tensor) -> Tensor:
            each = scores(value)
            return from_tails(self._tail(weights, each, 1), self._tail(weights, each, -1))

        return score

    @torch.no_grad()
    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        weights = self._weights(distribution)
        scores = self._scorers(distribution)
        target = noise[..., 0]
        side = torch.ones_like(target).copysign(-target)

        def score(value: Tensor) -> Tensor:
            # The target's own tail has the digits near the answer, and costs half as much as both.
            tail = self._tail(weights, scores(value), side)
            return side * torch.special.ndtri(tail.clamp(max=1 - 1e-16))

        shared = target.unsqueeze(-1 - len(distribution.event_shape))
        each = self._split(distribution, self.part.at(distribution.component_distribution, shared))
        low = reduce(torch.minimum, each)
        high = reduce(torch.maximum, each)
        return search.quantile(self, score, target, low, high)


class Masked(Quantile):
    """`MaskedMixture`, in which each row has one of two distributions."""

    def __init__(self, off: Quantile, on: Quantile) -> None:
        self.off = off
        self.on = on
        self.exact = off.exact and on.exact
        self.whole = off.whole and on.whole

    def _mask(self, distribution: Distribution) -> Tensor:
        return distribution.mask.reshape(distribution.mask.shape + distribution.event_shape)

    def scorer(self, distribution: Distribution) -> Scorer:
        off = self.off.scorer(distribution.component0)
        on = self.on.scorer(distribution.component1)
        return lambda value: on(value).where(self._mask(distribution), off(value))

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        off = self.off.replay(distribution.component0, noise)
        on = self.on.replay(distribution.component1, noise)
        return on.where(self._mask(distribution), off)


class Inflated(Quantile):
    """`ZeroInflatedDistribution`: an atom at zero, and otherwise the base distribution."""

    exact = False

    def __init__(self, base: Quantile) -> None:
        self.base = base
        self.whole = base.whole

    def _shares(self, distribution: Distribution) -> tuple[Tensor, Tensor]:
        """The chances of the extra zero and of the base."""
        if "gate_logits" in vars(distribution):
            logits = distribution.gate_logits.double()
            return logits.sigmoid(), (-logits).sigmoid()
        gate = distribution.gate.double()
        gate = gate.where((gate >= 0) & (gate <= 1), torch.nan)
        return gate, 1 - gate

    def scorer(self, distribution: Distribution) -> Scorer:
        gate, rest = self._shares(distribution)
        base = self.base.scorer(distribution.base_dist)

        def score(value: Tensor) -> Tensor:
            inner = base(value)
            below = rest * normal_cdf(inner) + gate * (value >= 0)
            above = rest * normal_cdf(-inner) + gate * (value < 0)
            return from_tails(below, above)

        return score

    @torch.no_grad()
    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        gate, rest = self._shares(distribution)
        score = self.scorer(distribution)
        target = noise[..., 0]
        zero = torch.zeros_like(gate)
        top = score(zero)
        positive = target > top
        negative = target < score(just_below(zero))
        below = (normal_cdf(target) - gate * positive).clamp(min=1e-300)
        above = (normal_cdf(-target) - gate * negative).clamp(min=1e-300)
        inner = from_tails(below / rest, above / rest).where(positive | negative, 0)
        value = self.base.at(distribution.base_dist, inner).where(positive | negative, 0)
        return value.where(~(top.isnan() | target.isnan()), torch.nan)


class Folded(Quantile):
    """`FoldedDistribution`: the size of a continuous value, without its sign."""

    def __init__(self, base: Quantile) -> None:
        self.base = base

    def scorer(self, distribution: Distribution) -> Scorer:
        base = self.base.scorer(distribution.base_dist)

        def score(value: Tensor) -> Tensor:
            lower = base(-value.clamp(min=0))
            upper = base(value.clamp(min=0))
            # The mass between them is read from the nearer tail, which has the digits.
            side = torch.where(lower > -upper, -1, 1)
            below = (normal_cdf(side * upper) - normal_cdf(side * lower)).abs()
            return from_tails(below, normal_cdf(lower) + normal_cdf(-upper))

        return score

    @torch.no_grad()
    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        target = noise[..., 0]
        # Neither tail of the base holds more than half of the target's beyond this size.
        half = torch.special.ndtri(normal_cdf(-target) / 2)
        one, other = (self.base.at(distribution.base_dist, x).abs() for x in (half, -half))
        high = one.maximum(other)
        score = self.scorer(distribution)
        return search.quantile(self, score, target, torch.zeros_like(high), high)
