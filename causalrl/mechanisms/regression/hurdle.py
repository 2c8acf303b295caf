"""The distribution of a dose that has mass on "the same as last time", or on "none"."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causalrl.mechanisms.regression.distribution import NEVER, Flexible, OwnRule, Replayable
from causalrl.mechanisms.regression.kernels.latent import OPEN
from causalrl.model.noise.normal_scores import between, log_cdf


@dataclass(frozen=True)
class Stops:
    """The doses at which some hurdles stop, in turn. Whoever passes them all gets the first of
    those, changed by an amount."""

    doses: Sequence[Tensor]
    gap: float
    """Half of the step to which changes are rounded. An amount is a change less this, so that none
    rounds to 0, which is the first hurdle's to give."""

    def amount(self, dose: Tensor) -> Tensor:
        """The amount that gives a dose."""
        change = dose - self.doses[0]
        return change.sign() * (change.abs() - self.gap).clamp(min=self.gap)

    def live(self, scores: Sequence[Tensor]) -> list[Tensor]:
        """The hurdles' probits, with `NEVER` where the first has stopped at the same dose."""
        first, *later = self.doses
        pairs = zip(scores[1:], later, strict=True)
        return [scores[0], *(score.where(stop != first, NEVER) for score, stop in pairs)]

    def replay(self, amount: Tensor, scores: Sequence[Tensor], noise: Tensor) -> Tensor:
        """The dose of the first hurdle whose noise is below its probit, or else the amount's."""
        dose = self.doses[0] + amount + self.gap * amount.sign()
        for k, score in reversed(list(enumerate(self.live(scores)))):
            dose = self.doses[k].where(noise[..., k + 1] < score, dose)
        return dose

    def log_prob(self, density: Tensor, scores: Sequence[Tensor], dose: Tensor) -> Tensor:
        """The log probability of a dose, given the log `density` of its amount."""
        for score, stop in zip(self.live(scores)[::-1], self.doses[::-1], strict=True):
            density = log_cdf(score).where(dose == stop, log_cdf(-score) + density)
        return density


class Hurdle(Replayable):
    """Each of the `stops` in turn with the probability Φ(its score), and otherwise an `amount`.

    It is the two-part model of Cragg (1971), with a part more. The first noise is the amount's, and
    each hurdle has one.
    """

    def __init__(self, amount: Flexible, scores: Sequence[Tensor], stops: Stops) -> None:
        self.amount = amount
        self.scores = scores
        self.stops = stops
        shape = np.broadcast_shapes(amount.batch_shape, *(x.shape for x in (*scores, *stops.doses)))
        super().__init__(amount.family, shape, OwnRule(exact=False, width=1 + len(scores)))

    def log_prob(self, value: Tensor) -> Tensor:
        density = self.amount.log_prob(self.stops.amount(value))
        return self.stops.log_prob(density, self.scores, value)

    def abduct(self, value: Tensor, fresh: Tensor) -> Tensor:
        noises = []
        passed = torch.ones_like(value, dtype=torch.bool)
        for k, score in enumerate(self.stops.live(self.scores)):
            stopped = passed & (value == self.stops.doses[k])
            ends = score.where(~stopped, -2 * OPEN), score.where(stopped, 2 * OPEN)
            noises.append(between(*ends, fresh[..., k + 1]).where(passed, fresh[..., k + 1]))
            passed = passed & ~stopped
        first = self.amount.abduct(self.stops.amount(value), fresh)[..., 0]
        return torch.stack(torch.broadcast_tensors(first.where(passed, fresh[..., 0]), *noises), -1)

    def replay(self, noise: Tensor) -> Tensor:
        return self.stops.replay(self.amount.replay(noise), self.scores, noise)
