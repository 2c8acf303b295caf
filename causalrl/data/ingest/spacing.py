"""Work out a cohort's clock from the spacing of its visits and the user's keywords."""

from __future__ import annotations

import datetime as dt
import math
import re
import zoneinfo
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data.cells import as_number, folded
from causalrl.data.clock import (
    DAY,
    IRREGULAR,
    MEAN_MONTH,
    MONTHS,
    SECOND,
    UNITS,
    WEEK,
    WINDOWS,
    Clock,
    Step,
    as_stamp,
    irregular_advice,
    read_times,
    week_number,
)
from causalrl.data.ingest.grid import Table
from causalrl.data.limits import FEWEST, STEPS
from causalrl.errors import DataError, listing


def named_clock(visits: Any) -> Clock:
    """The clock on which each of these names is one step."""
    listed = isinstance(visits, Iterable) and not isinstance(visits, str | Set)
    clock = Clock(visits=tuple(visits) if listed else ())
    if not 0 < len(set(map(folded, clock.visits))) == len(clock.visits) <= STEPS:
        raise DataError(
            "visits= lists the values of the time column in order, each once, such as "
            "['Baseline', 'Mid-course', 'End']."
        )
    return clock


@dataclass(frozen=True)
class Spacing:
    """The keywords of `from_frame` that say how visits become steps."""

    step: Step | None
    unit: Step | None
    window: str | None
    visits: Sequence[Any] | None

    def clock(self, table: Table) -> Clock:
        """The clock that the keywords ask for, or else the one that the table's times keep."""
        written = table.frame[table.schema.time]
        # An ordered Categorical of names, and not of numbers or dates, lists the visits itself.
        ordered = written.dtype == "category" and written.cat.ordered
        labels = written.cat.categories if ordered else ()
        named = any(as_number(x) is None and as_stamp(x) is None for x in labels)
        if self.visits is None and not named:
            return self._zoned(written, table)
        if self.step not in (None, 1) or self.unit or self.window:
            raise DataError(
                f"The visits in {written.name!r} have names, so each is one step. Leave out step=, "
                "unit= and window=, or give the times as numbers."
            )
        return named_clock(labels if self.visits is None else self.visits)

    def _zoned(self, written: pd.Series, table: Table) -> Clock:
        """The clock for times that may have a zone.

        When the clocks change, a daily visit or a round at 8:00 and 20:00 keeps to the wall, and an
        hourly monitor to real hours. Steps under a day are real hours unless the wall fits better.
        """
        wall = read_times(written)
        first = as_stamp(written.iloc[wall.argmin()])
        if first is None or first.tzinfo is None:
            return self._fitted(wall, table)
        offset = dt.timezone(first.utcoffset())
        zone = str(first.tzinfo)
        if zone not in zoneinfo.available_timezones():  # dateutil's zones have no name.
            zone = str(offset)
        clocks = []
        with suppress(DataError):
            clocks += [replace(self._fitted(read_times(written, offset), table), zone=zone)]
        with suppress(DataError):
            clocks += [self._fitted(wall, table)]
        if not clocks or not all(0 < clock.seconds < DAY for clock in clocks):
            return self._fitted(wall, table)

        def misfits(clock: Clock) -> tuple[int, int]:
            """The rows that fall between steps. Of two clocks that fit alike, the longer step
            wins."""
            times = clock.read(written)
            exact = clock.count(table.by_person(times).transform("min").to_numpy(), times)[1]
            return 0 if clock.irregular else (~exact).sum(), -clock.seconds

        return min(clocks, key=misfits)

    def _fitted(self, times: np.ndarray, table: Table) -> Clock:
        """The clock for each row's time, as `read_times` gives it."""
        name = table.schema.time
        irregular = str(self.step).lower() == IRREGULAR
        if self.window is not None and (
            self.window not in WINDOWS or self.step is None or irregular
        ):
            raise DataError(
                f"window= is one of {listing(WINDOWS)}, and needs step= for the length of a window."
            )
        if (self.unit is not None) != (irregular and times.dtype.kind == "M"):
            raise DataError(
                f'Column {name!r} holds dates, so step="irregular" needs the unit of time that '
                'gamma refers to, such as unit="1 week".'
                if self.unit is None
                else 'unit= is for dates with step="irregular". Leave it out, or rescale the times.'
            )
        if self.unit is not None:
            seconds, months = _date_step(self.unit, name, "unit")
            seconds += months * MEAN_MONTH
            return Clock(origin=_origin(times, table), seconds=seconds, irregular=True)
        if irregular:
            return Clock(irregular=True)
        clock = _usual(times, table) if self.step is None else _given(times, table, self.step)
        weeks, rest = divmod(clock.seconds, WEEK)
        if weeks and not rest and _are_stata_weeks(times):
            clock = replace(clock, seconds=0, weeks=weeks)
        return replace(clock, window=self.window)


def _given(times: np.ndarray, table: Table, step: Step) -> Clock:
    """The regular clock with the user's `step`."""
    name = table.schema.time
    if times.dtype.kind == "M":
        seconds, months = _date_step(step, name, "step")
        month_end = months > 0 and _at_month_ends(times)
        return Clock(
            origin=_origin(times, table), seconds=seconds, months=months, month_end=month_end
        )
    size = as_number(step)
    if size is None or not 0 < size < math.inf:
        raise DataError(
            f"Column {name!r} holds numbers, so step= must be a positive number, not {step!r}."
        )
    return Clock(size)


def _usual(times: np.ndarray, table: Table) -> Clock:
    """The regular clock whose step is the usual gap between a person's visits."""
    name = table.schema.time
    order = np.lexsort((times, table.person))
    before = times[order[:-1]]
    after = times[order[1:]]
    consecutive = (np.diff(table.person[order]) == 0) & (before != after)
    before = before[consecutive]
    after = after[consecutive]
    if times.dtype.kind != "M":
        return Clock(_usual_gap(after - before, name, ""))
    monthly = _given(times, table, "month")
    gaps, exact = monthly.count(monthly.place(before, name), monthly.place(after, name))
    # Most, not all: one mistyped date is then named as such, and the rest still count as monthly.
    if len(gaps) and exact.mean() > 0.5:
        return replace(monthly, months=int(_usual_gap(gaps[exact], name, " months")))
    if _are_stata_weeks(times):
        weeks = _usual_gap(week_number(after) - week_number(before), name, " weeks")
        return Clock(origin=monthly.origin, weeks=int(weeks))
    days = _usual_gap((after - before).astype(float) / DAY, name, " days")
    return Clock(origin=monthly.origin, seconds=round(days * DAY))


def _at_month_ends(dates: np.ndarray) -> bool:
    """Whether every date is the last day of its month."""
    return bool(((dates + DAY * SECOND).astype("M8[M]") != dates.astype("M8[M]")).all())


def _origin(dates: np.ndarray, table: Table) -> str:
    """The date from which model time counts. It is saved, so it must be nobody's own.

    It is when the fifth person entered, if five were seen then, or else the turn of that month.
    """
    entries = np.sort(table.by_person(dates).min().to_numpy("M8[s]"))
    if len(entries) < FEWEST:  # Whatever is learnt from so few is about them.
        return str(entries[0])
    fifth = entries[FEWEST - 1]
    if table.people_with(dates == fifth).sum() >= FEWEST:
        return str(fifth)
    first = fifth.astype("M8[M]").astype("M8[s]")
    return str(first - DAY * SECOND if _at_month_ends(dates) else first)


def _are_stata_weeks(dates: np.ndarray) -> bool:
    """Whether they start weeks that are counted from each 1 January, and not every seven days."""
    shifted = ((dates - dates.min()).astype(np.int64) % WEEK).any()
    return bool(shifted) and not (week_number(dates) % 1).any()


def _usual_gap(gaps: np.ndarray, name: str, unit: str) -> float:
    """The commonest gap between visits. Unless half of the gaps are that, they are irregular."""
    if not len(gaps):
        return 1.0
    sizes, counts = np.unique(np.round(gaps, 10), return_counts=True)
    usual = float(sizes[counts.argmax()])
    if usual <= 0 or 2 * counts[np.isclose(sizes, usual, rtol=1e-4, atol=0)].sum() < len(gaps):
        common = ", ".join(f"{size:.10g}" for size in sizes[np.argsort(-counts, kind="stable")[:5]])
        raise DataError(
            f"The times in {name!r} are irregular: the commonest gaps between visits "
            f"are {common}{unit}. {irregular_advice(bool(unit))}"
        )
    return usual


def _date_step(step: Step, name: str, keyword: str) -> tuple[int, int]:
    """Seconds and months in a step such as "2 weeks"."""
    if isinstance(step, dt.timedelta) and step.total_seconds() >= 1:
        return round(step.total_seconds()), 0
    match = re.fullmatch(r"([1-9]\d*)?\s*([a-z]+?)s?", str(step).strip().lower())
    if not match or match[2] not in UNITS | MONTHS:
        raise DataError(
            f"Column {name!r} holds dates, so {keyword}= must be a length of time such as "
            f'"1 day", "2 weeks", "1 month" or "1 year", not {step!r}.'
        )
    count = int(match[1] or 1)
    return count * UNITS.get(match[2], 0), count * MONTHS.get(match[2], 0)
