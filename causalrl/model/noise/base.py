"""What a noise rule is, and what all rules that keep a person's quantile have in common.

A rule writes a distribution as Y = f(U), for standard normal U. It is the counterfactual coupling:
`abduct` draws U given Y, and `replay` applies f, perhaps under other parents.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from causalrl.model.noise.normal_scores import FARTHEST, between, everywhere

Distribution = Any
"""Any torch or Pyro distribution. Rules read attributes that the base class does not declare."""

Scorer = Callable[[Tensor], Tensor]
"""A CDF on the scale of noise: Φ⁻¹(F(value)), for any real value. It is infinite off the ends."""

_QUARTILE = 0.6745
"""The normal score of the upper quartile."""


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


class Deterministic(NoiseRule):
    """A node that is a function of its parents alone."""

    ordered = False

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        return fresh

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return distribution.v + torch.zeros_like(noise[..., 0])


def just_below(value: Tensor) -> Tensor:
    """The next number down, at which a CDF has not yet counted an atom at `value`."""
    return value - (value.abs() * 2**-52).clamp(min=1e-300)


class Quantile(NoiseRule):
    """The inverse CDF, Y = F⁻¹(Φ(U)). Such rules can be combined, as they can give their CDFs.

    An atom leaves its noise open between two normal scores, and `abduct` draws it from there.
    """

    whole: bool = False
    """Whether all values are integers."""

    def scorer(self, distribution: Distribution) -> Scorer:
        """The distribution's CDF, as a function from values to normal scores."""
        raise NotImplementedError

    def at(self, distribution: Distribution, score: Tensor) -> Tensor:
        """`replay`, for noise that lacks the last axis."""
        return self.replay(distribution, score[..., None])

    @torch.no_grad()
    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        score = self.scorer(distribution)
        value = value.round() if self.whole else value
        upper = score(value)
        lower = upper if self.exact else score(just_below(value))
        noise = upper if self.exact else between(lower, upper, fresh[..., 0])
        # The value is impossible, or so rare that its rank is lost.
        lost = (lower > FARTHEST) | (upper < -FARTHEST)
        if not everywhere(~lost):
            noise = noise.where(~lost, self._on_edge(distribution, value, upper.sign()))
        return noise[..., None]

    def _on_edge(self, distribution: Distribution, value: Tensor, side: Tensor) -> Tensor:
        """The last score, for a value on the edge of the support, such as a wait of zero.

        For one further out it would stand for another value, so there is no answer.
        """
        last = side * FARTHEST
        quartile = side * _QUARTILE
        spread = self.at(distribution, quartile) - self.at(distribution, -quartile)
        near = (self.at(distribution, last) - value).abs() <= 1e-3 * spread.abs()
        return last.where(near & (not self.whole), torch.nan)


def may_pile_up(rule: NoiseRule) -> bool:
    """Whether a rule's distribution may have atoms amid a density, as a censored one has."""
    return isinstance(rule, Quantile) and not rule.exact and not rule.whole
