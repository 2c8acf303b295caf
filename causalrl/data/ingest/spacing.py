"""Work out a cohort's clock from the spacing of its visits and the user's keywords."""

from __future__ import annotations

import datetime as dt
import math
import re
import zoneinfo
from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial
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
    WINDOWS,
    Clock,
    Step,
    as_stamp,
    irregular_advice,
    read_times,
    week_number,
)
from causalrl.data.extremes import holders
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


def has_named_visits(series: pd.Series) -> bool:
    """Whether a time column is an ordered Categorical of names, and not of numbers or dates."""
    if not isinstance(series.dtype, pd.CategoricalDtype) or not series.cat.ordered:
        return False
    return any(as_number(x) is None and as_stamp(x) is None for x in series.cat.categories)


def clock_for(
    series: pd.Series, person: np.ndarray, step: Step | None, unit: Step | None, window: str | None
) -> Clock:
    """The clock that the user's keywords ask for.

    When the clocks change, a daily visit or a round at 8:00 and 20:00 keeps to the wall, and an
    hourly monitor to real hours. Steps under a day are real hours unless the wall fits better.
    """
    asked = partial(
        _asked_for, person=person, name=str(series.name), step=step, unit=unit, window=window
    )
    wall = read_times(series)
    first = as_stamp(series.iloc[wall.argmin()])
    if first is None or first.tzinfo is None:
        return asked(wall)
    offset, zone = dt.timezone(first.utcoffset()), str(first.tzinfo)
    if zone not in zoneinfo.available_timezones():  # dateutil's zones have no name.
        zone = str(offset)
    clocks = []
    with suppress(DataError):
        clocks += [replace(asked(read_times(series, offset)), zone=zone)]
    with suppress(DataError):
        clocks += [asked(wall)]
    if not clocks or not all(0 < clock.seconds < DAY for clock in clocks):
        return asked(wall)

    def misfits(clock: Clock) -> tuple[int, int]:
        times = clock.read(series)
        exact = clock.count(pd.Series(times).groupby(person).transform("min").to_numpy(), times)[1]
        return int((~exact).sum()) * (not clock.irregular), -clock.seconds

    return min(clocks, key=misfits)


def _asked_for(
    times: np.ndarray,
    person: np.ndarray,
    name: str,
    step: Step | None,
    unit: Step | None,
    window: str | None,
) -> Clock:
    irregular, dates = isinstance(step, str) and step.lower() == IRREGULAR, times.dtype.kind == "M"
    if window is not None and (window not in WINDOWS or step is None or irregular):
        raise DataError(
            f"window= is one of {listing(WINDOWS)}, and needs step= for the length of a window."
        )
    if (unit is not None) != (irregular and dates):
        raise DataError(
            f'Column {name!r} holds dates, so step="irregular" needs the unit of time that gamma '
            'refers to, such as unit="1 week".'
            if unit is None
            else 'unit= is for dates with step="irregular". Leave it out, or rescale the times.'
        )
    if not irregular:
        clock = replace(_regular(times, person, step, name), window=window)
        weeks, rest = divmod(clock.seconds, UNITS["week"])
        if weeks and not rest and _are_stata_weeks(times):
            return replace(clock, seconds=0, weeks=weeks)
        return clock
    if unit is None:
        return Clock(irregular=True)
    seconds, months = _date_step(unit, name, "unit")
    origin = _origin(times, person)
    return Clock(origin=origin, seconds=seconds + months * MEAN_MONTH, irregular=True)


def _at_month_ends(dates: np.ndarray) -> bool:
    return bool(((dates + DAY * SECOND).astype("M8[M]") != dates.astype("M8[M]")).all())


def _origin(dates: np.ndarray, person: np.ndarray) -> str:
    """The date from which model time counts. It is saved, so it must be nobody's own.

    It is when the fifth person entered, if five were seen then, or else the turn of that month.
    """
    entries = np.sort(pd.Series(dates).groupby(person).min().to_numpy("M8[s]"))
    if len(entries) < FEWEST:  # Whatever is learnt from so few is about them.
        return str(entries[0])
    fifth = entries[FEWEST - 1]
    if holders(dates == fifth, person) >= FEWEST:
        return str(fifth)
    first = fifth.astype("M8[M]").astype("M8[s]")
    return str(first - DAY * SECOND if _at_month_ends(dates) else first)


def _are_stata_weeks(dates: np.ndarray) -> bool:
    """Whether they start weeks that are counted from each 1 January, and not every seven days."""
    shifted = ((dates - dates.min()).astype(np.int64) % UNITS["week"]).any()
    return bool(shifted) and not (week_number(dates) % 1).any()


def _regular(times: np.ndarray, person: np.ndarray, step: Step | None, name: str) -> Clock:
    """The clock of a cohort: `step` if it is given, or else the usual gap between visits."""
    order = np.lexsort((times, person))
    times, person = times[order], person[order]
    visit = (person[1:] == person[:-1]) & (times[1:] != times[:-1])
    before, after = times[:-1][visit], times[1:][visit]
    if times.dtype.kind != "M":
        if step is None:
            return Clock(_usual_gap(after - before, name, ""))
        size = as_number(step)
        if size is None or not 0 < size < math.inf:
            raise DataError(
                f"Column {name!r} holds numbers, so step= must be a positive number, not {step!r}."
            )
        return Clock(size)

    month_end = _at_month_ends(times)
    monthly = Clock(origin=_origin(times, person), months=1, month_end=month_end)
    if step is not None:
        seconds, months = _date_step(step, name)
        return replace(monthly, seconds=seconds, months=months, month_end=month_end and months > 0)
    start, end = monthly.place(before, name), monthly.place(after, name)
    gaps, exact = monthly.count(start, end)
    # Most, not all: one mistyped date is then named as such, and the rest still count as monthly.
    if len(gaps) and exact.mean() > 0.5:
        return replace(monthly, months=int(_usual_gap(gaps[exact], name, " months")))
    if _are_stata_weeks(times):
        return Clock(
            origin=monthly.origin,
            weeks=int(_usual_gap(week_number(after) - week_number(before), name, " weeks")),
        )
    days = _usual_gap((after - before).astype(float) / DAY, name, " days")
    return Clock(origin=monthly.origin, seconds=round(days * DAY))


def _usual_gap(gaps: np.ndarray, name: str, unit: str) -> float:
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


def _date_step(step: Step, name: str, keyword: str = "step") -> tuple[int, int]:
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
