"""The terms of a default regression: a basis in some parents, by some groups or actions.

The fields of `Input` and `Term` are keys in saved files.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from scipy import linalg

from causalrl.constants.priors import (
    TYPICAL_BLOCK_WEIGHT,
    TYPICAL_INTERACTION_WEIGHT,
    TYPICAL_MAIN_WEIGHT,
)
from causalrl.constants.work import MAX_CALENDAR_KNOTS, MAX_CURVE_KNOTS
from causalrl.data.extremes import Extent
from causalrl.data.schema import STAGE
from causalrl.mechanisms.rounding import log_offset

RECORDS = ("(records)",)
"""In place of a term's attributes: the behaviour policy's response to covariates and states."""
PREDICTED = ("location", "scale", "skew", "tail")
"""The parts of a regression that have a linear predictor. The only other part is the warp."""

Names = tuple[str, ...]


@dataclass(frozen=True)
class Input:
    """How a parent enters. Numbers are standardised, and held near the range of the data."""

    levels: int = 0
    """How many labels it has, or 0 for a number."""
    moderates: bool = False
    """Whether other terms may differ by its level, or in proportion to its number: true of
    attributes and the action."""
    log: bool = False
    centre: float = 0.0
    spread: float = 1.0
    low: float = -4.0
    high: float = 4.0
    """The range of the standardised data. For the stage, `low` is the first that was seen."""
    reach: float = 0.0
    """How far beyond the range a linear term keeps going."""
    knots: Sequence[float] = ()
    offsets: Sequence[float] = ()
    """The smooth basis is |x - knot| - offset, which has mean zero and spans the linear splines
    (de Boor 1978)."""
    curve: Sequence[float] = ()
    """Weights of the linear and smooth bases: one shape, which groups and actions can scale."""
    offset: float = 0.0
    """What is added before a logarithm, for a parent that can be 0."""

    @classmethod
    def numeric(
        cls, values: np.ndarray, person: np.ndarray | None = None, *, log: bool, extrapolate: bool
    ) -> Input:
        """The input for a parent with these values, with knots at their quantiles."""
        offset = log_offset(values) if log else 0.0
        values = np.log(values + offset) if log else values
        extent = Extent.of(values, person)
        centre = extent.centre
        spread = extent.spread if np.ptp(values) else 1.0
        x = (extent.tamed - centre) / spread
        least, most = ((end - centre) / spread for end in extent.bounds)
        # Rounded, so that units do not matter and no knot repeats anybody's value.
        low = math.floor(least * 8 - 1e-6) / 8
        high = math.ceil(most * 8 + 1e-6) / 8
        count = int(np.clip(0.7 * len(x) ** (1 / 3), 3, MAX_CURVE_KNOTS))
        inner = np.sort(extent.inner - centre) / spread  # Quantiles are quicker so.
        knots = np.quantile(inner, (np.arange(count) + 0.5) / count)
        knots = np.unique(knots[(knots > x.min()) & (knots < x.max())].round(2))
        reach = high - low if extrapolate else 0.0
        return cls(0, False, log, centre, spread, low, high, reach, offset=offset).bent(knots, x)

    def bent(self, knots: np.ndarray, x: np.ndarray) -> Input:
        """With these knots, and their offsets for the standardised values `x`."""
        offsets = [float(np.abs(x - knot).mean()) for knot in knots]
        return replace(self, knots=knots.tolist(), offsets=offsets)

    def by_period(self, times: np.ndarray) -> Input:
        """With a knot at each period of a calendar, or at as many as a curve can have.

        Seasons and busy months are not smooth, and would otherwise pass for effects of the action.
        """
        x = (times - self.centre) / self.spread
        periods = np.unique(x)[1:-1]
        knots = np.unique(periods[:: len(periods) // MAX_CALENDAR_KNOTS + 1].round(2))
        knots = knots[(knots > self.low) & (knots < self.high)]
        return self.bent(knots, x) if len(knots) > len(self.knots) else self

    @property
    def cells(self) -> int:
        """How many values its index has: the levels, or the pieces that the knots mark off."""
        return self.levels or len(self.knots) + 1

    def bounds(self, basis: str) -> tuple[float, float]:
        """The ends within which a linear or a bounded basis holds the standardised value.

        A moderator multiplies terms of either kind, and must be the same number in them all.
        """
        reach = self.reach if basis == "linear" or self.moderates else 0.0
        return self.low - reach, self.high + reach


@dataclass(frozen=True)
class Term:
    """A block of weights that share a prior scale: (contrasts of `by`) ⊗ basis(`of`) · weights."""

    part: str
    """What it adds to: location, scale, skew, tail, or the warp."""
    basis: str = "constant"
    """Otherwise linear, bounded, smooth or curve in one parent, the product of two, linear in each
    of some summaries of the past, or neural."""
    of: Names = ()
    by: Names = ()
    prior_scale: float = field(default=1.0, compare=False)
    shrinkage: float = field(default=0.0, compare=False)
    """Prior precision that is added for the estimate that a policy freezes, and for that alone."""
    attributes: Names = field(default=(), compare=False)
    """The attributes whose effect it carries, or `RECORDS`, if it is averaged over."""

    @property
    def parents(self) -> Names:
        return self.of + self.by

    @property
    def order(self) -> int:
        """How many parents it joins. A block of the past stands for one."""
        return 1 if self.basis == "past" else len(self.of)

    @property
    def typical(self) -> float:
        """The size that one of its weights is expected to have."""
        if self.part == "warp" or self.basis in ("smooth", "neural", "past"):
            return TYPICAL_BLOCK_WEIGHT
        plain = self.order + len(self.by) == (0 if self.part in ("skew", "tail") else 1)
        return TYPICAL_MAIN_WEIGHT if plain else TYPICAL_INTERACTION_WEIGHT

    @property
    def shifts(self) -> bool:
        """Whether it is a constant of the location: for all, or by some moderators."""
        return self.part == "location" and not self.of

    @property
    def main(self) -> bool:
        """Whether it shifts each group, or each action, by a constant."""
        return self.shifts and len(self.by) == 1

    @property
    def anchored(self) -> bool:
        """Whether it is a shift that the estimating equations hold to the records."""
        return self.shifts and len(self.by) <= 2 and STAGE not in self.by

    def also_by(self, moderator: str) -> Term:
        """Its interaction with one more moderator."""
        return replace(self, by=tuple(sorted((*self.by, moderator))))

    def __str__(self) -> str:
        shape = f"{self.basis}({', '.join(self.of)})" if self.of else ""
        return " x ".join(filter(None, [shape, *self.by])) or "constant"


INTERCEPT = Term("location")
NOISE_SCALE = Term("scale")


@cache
def contrast(levels: int) -> np.ndarray:
    """Sum-to-zero coding under which independent weights make the levels exchangeable.

    It is Helmert's, as (level, weight).
    """
    return linalg.helmert(levels).T * math.sqrt(levels / max(levels - 1, 1))
