"""The ends, mean and SD of a column, in forms that do not give away its most extreme people."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from causalrl.data.limits import FEWEST

_NEAR = 0.125
"""The least step beyond an extent, in its widths."""
_FAR = 0.5
"""How far beyond an extent outliers begin, in its widths."""


def holders(where: np.ndarray, person: np.ndarray | None) -> int:
    """How many people these rows belong to. Without `person`, each row is one."""
    return int(where.sum()) if person is None else len(np.unique(person[where]))


def highest_of_several(values: np.ndarray) -> float:
    """Of one value for each person, the highest that `FEWEST` of them reach."""
    return float(np.sort(values)[-min(FEWEST, len(values))])


def rounded_up(value: float, width: float) -> float:
    """To two digits of a range's `width`, so that it repeats nobody's own value."""
    digits = 1 - math.floor(math.log10(width))
    return round(math.ceil(value * 10.0**digits - 1e-6) / 10.0**digits, digits)


def _reached(values: np.ndarray, person: np.ndarray | None) -> float:
    """The highest value that five people reach or, of fewer than ten people, half of them.

    `highest_of_several` would then put an extent's upper end below its lower one.
    """
    if person is not None:
        highest = np.full(person.max() + 1, -np.inf)
        np.maximum.at(highest, person, values)
        values = highest[highest > -np.inf]
    rank = min(FEWEST, (len(values) + 1) // 2)
    return float(np.partition(values, -rank)[-rank])


def _doubled(least: float, needed: float) -> float:
    """`least`, doubled until it is as large as is `needed`."""
    return least * 2.0 ** math.ceil(math.log2(max(needed / least, 1)) - 1e-9)


@dataclass(frozen=True)
class Extent:
    """The range that several people reach. What lies beyond it is told only to a factor of two."""

    values: np.ndarray
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray, person: np.ndarray | None = None) -> Extent:
        """`values` has no blanks, and `person` numbers whose each is. By default each is one's."""
        return cls(values, -_reached(-values, person), _reached(values, person))

    @property
    def width(self) -> float:
        """Where nearly everyone has one value, it is a power of two near the others' distance."""
        whole = float(np.ptp(self.values))
        if self.high - self.low > 1e-9 * whole:
            return self.high - self.low
        return 2.0 ** math.ceil(math.log2(whole)) if whole else 1.0

    @property
    def inner(self) -> np.ndarray:
        """The values, with those beyond the extent moved to its ends."""
        return self.values.clip(self.low, self.high)

    @property
    def tamed(self) -> np.ndarray:
        """The values, with outliers pulled in to where outliers begin."""
        margin = _FAR * self.width
        return self.values.clip(self.low - margin, self.high + margin)

    @property
    def bounds(self) -> tuple[float, float]:
        """Ends that hold every value."""
        least = _NEAR * self.width
        below = self.low - float(self.values.min())
        above = float(self.values.max()) - self.high
        return (
            self.low - (_doubled(least, below) if below > 1e-9 * least else 0),
            self.high + (_doubled(least, above) if above > 1e-9 * least else 0),
        )

    @property
    def limits(self) -> tuple[float, float]:
        """Ends with room to spare: half a width beyond the extent, or twice as far as any value."""
        least = _FAR * self.width
        return (
            self.low - _doubled(least, 2 * (self.low - float(self.values.min()))),
            self.high + _doubled(least, 2 * (float(self.values.max()) - self.high)),
        )

    @property
    def centre(self) -> float:
        """The mean, which with the SD would give an outlier exactly, were that not pulled in."""
        return float(self.tamed.mean())

    @property
    def spread(self) -> float:
        """The SD. Outliers widen it only by a power of two."""
        tamed = float(self.tamed.std())
        if not tamed:
            return 0.0
        return tamed * 2.0 ** round(math.log2(self.values.std() / tamed))
