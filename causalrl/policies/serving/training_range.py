"""What a policy's training data were like, so that it can refuse what is not like them.

All of it is saved with the policy, so no figure rests on fewer than `FEWEST` people.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from causalrl.data import Trajectories
from causalrl.data.ingest.suspects import MISSING_CODES
from causalrl.data.limits import FEWEST
from causalrl.policies.serving.coarse import highest_of_several, rounded_up
from causalrl.policies.serving.entry import Entry

_WIDTHS, _CODE_WIDTHS = 2.0, 0.2
"""How far beyond the usual range, in its widths, a value and a code for missing may lie."""
_FULL = 0.05
"""An end is a hard one, as a scale's is, if the last tenth of the range holds this share."""
_ROUNDED = 0.005
"""If this share of a column is whole numbers, a value can equal a code by chance."""


@dataclass(frozen=True)
class PlausibleRange:
    """The lowest and the highest that a column's values are believed to be."""

    values: Sequence[float]
    codes: Sequence[float]
    """Narrower, for the numbers that codebooks use for missing."""

    @classmethod
    def around(cls, low: float, high: float) -> PlausibleRange:
        """For a column of which only the range is known."""
        width = _width(low, high)
        least_code = low - _CODE_WIDTHS * width
        return cls(
            (low - _WIDTHS * width, high + _WIDTHS * width),
            (max(least_code, 0.0) if low >= 0 else least_code, high + _CODE_WIDTHS * width),
        )

    @classmethod
    def of(cls, cells: np.ndarray, low: float, high: float) -> PlausibleRange:
        """For recorded `cells` whose usual range is from `low` to `high`. It admits them all."""
        width = _width(low, high)
        near = cls.around(low, high)
        usual = cells.clip(low, high)
        rounded = ((usual == usual.round()) & (usual != 0)).mean() >= _ROUNDED
        values, codes = [], []
        for side, (sign, end) in enumerate([(-1, low), (1, high)]):
            weight = _tail_weight(sign * usual, sign * end)
            values.append(end + sign * width * _WIDTHS * weight**4)
            last = (sign * (end - usual) <= width / 10).sum()
            if not rounded or last >= max(_FULL * len(cells), FEWEST**2):
                codes.append(near.codes[side])
            elif sign < 0 <= low:
                codes.append(low - width / 2)
            else:
                codes.append(end + sign * width * weight**2)
        if low > UNKNOWN.codes[0] / 2:  # However heavy the tail, it does not land on -999.
            codes[0] = max(codes[0], UNKNOWN.codes[0])
        return cls(_opened(values, cells), _opened(codes, cells[np.isin(cells, MISSING_CODES)]))

    def exceeded(self, cells: np.ndarray) -> np.ndarray:
        """Which cells are far from the training data, or lie beyond them and look like codes."""
        far = (cells < self.values[0]) | (cells > self.values[1])
        beyond = (cells < self.codes[0]) | (cells > self.codes[1])
        return far | (beyond & np.isin(cells, MISSING_CODES)) if beyond.any() else far


_ANYTHING = -math.inf, math.inf
UNKNOWN = PlausibleRange(_ANYTHING, (-998.0, math.inf))
"""Without training data to go by, only -999 and the codes below it are beyond belief."""


def _width(low: float, high: float) -> float:
    return high - low or abs(high) or 1.0


def _tail_weight(cells: np.ndarray, end: float) -> float:
    """How many times further out the upper `end` is than it would be in a normal tail.

    New people go far beyond the end of a heavy tail, as of costs, and are no less real for it.
    """
    middle = np.median(cells)
    excess = cells[cells > middle] - middle
    if len(excess) < 2 * FEWEST:
        return 1.0
    spread = excess.mean() * math.sqrt(math.pi / 2)
    expected = -special.ndtri(FEWEST / (2 * len(excess))) * spread
    return max(round(float((end - middle) / expected), 1), 1.0)


def _opened(ends: Sequence[float], cells: np.ndarray) -> tuple[float, float]:
    """A limit that the training data pass is lifted. Moving it would show how far they went."""
    low, high = ends
    return -math.inf if (cells < low).any() else low, math.inf if (cells > high).any() else high


def _usual_range(cells: np.ndarray) -> tuple[float, float] | None:
    """Of (person, step) cells: from the fifth lowest person's least to the fifth highest's most."""
    cells = cells[~np.isnan(cells).all(1)]
    if len(cells) < 2 * FEWEST:
        return None
    low = -highest_of_several(np.nanmax(-cells, 1))
    high = highest_of_several(np.nanmax(cells, 1))
    width = _width(low, high)
    return 0.0 - rounded_up(-low, width), rounded_up(high, width)


@dataclass(frozen=True)
class TrainingRange:
    """The values and the times of entry that a policy was trained on."""

    ranges: Mapping[str, Sequence[float]]
    """The usual range of each numeric state and covariate."""
    limits: Mapping[str, PlausibleRange]
    entry: Entry | None
    """None if everyone had a single visit."""

    @classmethod
    def of(cls, data: Trajectories) -> TrainingRange:
        schema = data.schema
        ranges, limits = {}, {}
        for name in (*schema.covariates, *schema.states, *schema.timing):
            if schema.columns[name].levels is not None:
                continue
            cells = data.values[name].reshape(len(data), -1)
            known = cells[~np.isnan(cells)]
            if usual := _usual_range(cells):
                ranges[name] = usual
                limits[name] = PlausibleRange.of(known, *usual)
            else:
                limits[name] = replace(UNKNOWN, codes=_opened(UNKNOWN.codes, known))
            if name in schema.timing:  # It is worked out from the times, and so is never a code.
                limits[name] = replace(limits[name], codes=_ANYTHING)
        returned = (data.decisions & data.present)[:, 1:].any()
        return cls(ranges, limits, Entry.of(data) if returned else None)
