"""What a policy's training data were like, so that it can refuse what is not like them: their
values, and the times of entry that tell a newcomer from a lost history.

All of it is saved with the policy, so no figure rests on fewer than `FEWEST` people.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import numpy as np
from scipy import special, stats

from causalrl.constants.checks import (
    FAR_VALUE_WIDTHS,
    HARD_END_SHARE,
    LATE_ENTRY_SHARE,
    LOST_HISTORY_LEVEL,
    MISSING_CODE_WIDTHS,
    WHOLE_NUMBER_SHARE,
)
from causalrl.data import Clock, Trajectories
from causalrl.data.extremes import Extent, highest_of_several, rounded_up
from causalrl.data.ingest.suspects import MISSING_CODES
from causalrl.data.limits import FEWEST
from causalrl.policies.serving.request import Request
from causalrl.storage.fields import restore_each, saved_as

_TIED = 1e-6
"""Model times that are closer than this are the same."""

_LOWEST_CODE = -998.0
"""However heavy a tail is, it does not land on -999."""


@saved_as("values codes")
@dataclass(frozen=True)
class PlausibleRange:
    """The lowest and the highest that a column's values are believed to be."""

    values: Sequence[float]
    codes: Sequence[float]
    """Narrower, for the numbers that codebooks use for missing."""

    @classmethod
    def of(cls, cells: np.ndarray, low: float, high: float) -> PlausibleRange:
        """The limits for recorded `cells` whose usual range is from `low` to `high`.

        They grow with the weight of each tail, and admit all of the cells.
        """
        width = _width(low, high)
        usual = cells.clip(low, high)
        whole = ((usual == usual.round()) & (usual != 0)).mean() >= WHOLE_NUMBER_SHARE
        values = []
        codes = []
        for sign, end in (-1, low), (1, high):
            weight = _tail_weight(sign * usual, sign * end)
            values.append(end + sign * width * FAR_VALUE_WIDTHS * weight**4)
            near_end = (sign * (end - usual) <= width / 10).sum()
            tails_off = whole and near_end < max(HARD_END_SHARE * len(cells), FEWEST**2)
            code = end + sign * width * (weight**2 if tails_off else MISSING_CODE_WIDTHS)
            if sign < 0 <= low:  # A negative number is suspect in a column that has none.
                code = low - width / 2 if tails_off else max(code, 0.0)
            codes.append(code)
        if low > _LOWEST_CODE / 2:
            codes[0] = max(codes[0], _LOWEST_CODE)
        return cls(_opened(values, cells), _opened(codes, cells[np.isin(cells, MISSING_CODES)]))

    def exceeded(self, cells: np.ndarray) -> np.ndarray:
        """Which cells are far from the training data, or lie beyond them and look like codes."""
        far, beyond = ((cells < low) | (cells > high) for low, high in (self.values, self.codes))
        return far | (beyond & np.isin(cells, MISSING_CODES)) if beyond.any() else far


_ANYTHING = -inf, inf

UNKNOWN = PlausibleRange(_ANYTHING, (_LOWEST_CODE, inf))
"""Without training data to go by, only -999 and the codes below it are beyond belief."""


def _width(low: float, high: float) -> float:
    """A range's width, or some positive size if it has none."""
    return high - low or abs(high) or 1.0


def _tail_weight(cells: np.ndarray, end: float) -> float:
    """How many times further out the upper `end` is than it would be in a normal tail.

    New people go far beyond the end of a heavy tail, as of costs, and are no less real for it.
    """
    middle = np.median(cells)
    excess = cells[cells > middle] - middle
    if len(excess) < 2 * FEWEST:
        return 1.0
    spread = excess.mean() * np.sqrt(np.pi / 2)
    expected = -special.ndtri(FEWEST / (2 * len(excess))) * spread
    return max(round(float((end - middle) / expected), 1), 1.0)


def _opened(ends: Sequence[float], cells: np.ndarray) -> tuple[float, float]:
    """Lift a limit that the training data pass. Moving it would show how far they went."""
    low, high = ends
    return -inf if (cells < low).any() else low, inf if (cells > high).any() else high


def _too_many(suspects: np.ndarray, share: float) -> bool:
    """Whether chance cannot explain so many suspects, even at twice the share in training."""
    return stats.binom.sf(suspects.sum() - 1, len(suspects), min(2 * share, 1)) < LOST_HISTORY_LEVEL


def _largest_tie(times: np.ndarray) -> int:
    """The most people who share one time, and at least 1."""
    return int(np.unique(times, return_counts=True)[1].max(initial=1))


@saved_as("first usual late crowd closed")
@dataclass(frozen=True)
class Entry:
    """When people had their first row, in model time. No figure is that of a few people."""

    first: float
    """Entry began then, so a row that is no later has none before it."""
    usual: float
    """All but the `late` share had entered by then."""
    late: float
    crowd: float
    """The largest share that entered at any one time after the `first`."""
    closed: float | None = None
    """If people kept coming, as on a calendar: when the records end. Times after it say nothing."""

    @classmethod
    def of(cls, data: Trajectories) -> Entry:
        """The times of entry of a training cohort."""
        starts = data.start
        ends = data.times[np.arange(len(data)), data.lengths - 1]
        first = -highest_of_several(-starts)
        last = highest_of_several(ends)
        width = last - first if last > first else 1.0

        def coarse(time: float, among: np.ndarray = starts) -> float:
            return time if (among == time).sum() >= FEWEST else rounded_up(time, width)

        def share(count: int) -> float:
            return min(max(count, FEWEST) / len(data), 1.0) if count else 0.0

        usual = max(highest_of_several(starts), first)
        closed = None
        if (starts <= first).mean() >= 0.5:
            usual = coarse(min(usual, np.quantile(starts, 1 - LATE_ENTRY_SHARE, method="higher")))
        else:
            # The last few to enter came after `usual`, by about as much as a few people take.
            usual = coarse(usual + (usual - first) * max(LATE_ENTRY_SHARE, 3 * FEWEST / len(data)))
            closed = max(coarse(last, ends), usual)
        first = coarse(first)
        late = share((starts > usual + _TIED).sum())
        return cls(first, usual, late, share(_largest_tie(starts[starts > first + _TIED])), closed)

    def signs_of_loss(self, starts: np.ndarray, request: Request) -> dict[str, np.ndarray]:
        """For each sign of a lost history, in words, whose first row shows it: (person,)."""
        may_follow = starts > self.first + _TIED
        after_records = starts > (inf if self.closed is None else self.closed + _TIED)
        # A few late people among many are as in training.
        late = (starts > self.usual + _TIED) & ~after_records
        if late.any() and not late.all():
            late &= _too_many(late, self.late)
        # A crowd at the table's earliest time is an extract of recent rows.
        crowd = may_follow & (starts == starts.min())
        others = _largest_tie(starts[~crowd])
        crowd &= crowd.sum() >= max(FEWEST, 2 * others) and _too_many(crowd, self.crowd)
        signs = {
            "that is after the usual time of entry": late,
            "far more people begin then than did at once in training": crowd,
        }
        if request.doubt:
            signs[request.doubt] = request.untimed | may_follow
        if request.bare:
            signs["nothing shows whether that is a first visit"] = request.untimed | after_records
        return signs


@saved_as(
    "ranges limits entry",
    limits=lambda saved, _: restore_each(PlausibleRange, saved),
    entry=Entry,
)
@dataclass(frozen=True)
class TrainingRange:
    """The values and the times of entry that a policy was trained on."""

    ranges: dict[str, tuple[float, float]]
    """The usual range of each numeric column: from the fifth lowest person's least
    value to the fifth highest person's greatest, rounded outward."""
    limits: dict[str, PlausibleRange]
    entry: Entry | None
    """None if everyone had a single visit."""

    @classmethod
    def of(cls, data: Trajectories) -> TrainingRange:
        """The range of a training cohort."""
        schema = data.schema
        ranges = {}
        limits = {}
        amounts = schema.graded + schema.action_names * schema.dosed
        for name in schema.covariates + schema.states + schema.timing + amounts:
            if schema.columns[name].levels:
                continue
            cells = data.values[name].reshape(len(data), -1)
            known = ~np.isnan(cells)
            if known.any(1).sum() < 2 * FEWEST:
                limit = PlausibleRange(_ANYTHING, _opened(UNKNOWN.codes, cells))
            else:
                extent = Extent.of(cells[known], known.nonzero()[0])
                width = _width(extent.low, extent.high)
                # Subtracting from 0.0 avoids printing -0.
                ranges[name] = 0.0 - rounded_up(-extent.low, width), rounded_up(extent.high, width)
                limit = PlausibleRange.of(cells[known], *ranges[name])
            # The elapsed time is worked out from the times, and so is never a code.
            limits[name] = (
                PlausibleRange(limit.values, _ANYTHING) if name in schema.timing else limit
            )
        returned = (data.decisions & data.present)[:, 1:].any()
        return cls(ranges, limits, Entry.of(data) if returned else None)

    @classmethod
    def presumed(cls, clock: Clock) -> TrainingRange:
        """With no training data to go by: numbers count from 0 or 1, and anyone may enter later."""
        return cls({}, {}, Entry(clock.step if clock.origin is None else 0.0, inf, 0.0, 1.0))
