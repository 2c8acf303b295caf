"""The translation between the user's times or dates and evenly spaced model time."""

from __future__ import annotations

import datetime as dt
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from causalrl.data.cells import (
    as_number,
    distinct,
    has_number_dtype,
    is_among,
    is_blank,
    plain,
    row_name,
)
from causalrl.errors import DataError, listing

Step = float | str | dt.timedelta

_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T]\d\d:\d\d.*)?)?")
DAY = 86_400
WEEK = 7 * DAY
UNITS = {"second": 1, "minute": 60, "hour": 3_600, "day": DAY, "week": WEEK}
MONTHS = {"month": 1, "quarter": 3, "year": 12}
MEAN_MONTH = 2_629_800
SECOND = np.timedelta64(1, "s")

IRREGULAR = "irregular"
WINDOWS = ("nearest", "first", "last", "mean")


@dataclass(frozen=True)
class Clock:
    """Numeric times are their own model time. Dates become steps since `origin`.

    With dates, one step is `seconds` long, or `months` calendar months, or `weeks` of Stata's.
    """

    step: float = 1.0
    origin: str | None = None
    seconds: int = 0
    months: int = 0
    month_end: bool = False
    irregular: bool = False
    """Whether each visit is a step, however long after the last. The step is then just a unit."""
    window: str | None = None
    """If visits go to the nearest step: which of the `WINDOWS` merges those that share one."""
    weeks: int = 0
    zone: str | None = None
    """If steps are real hours and not those on the wall: the zone whose clocks may change. All
    times are then held at the offset from UTC that it had at the `origin`."""
    visits: tuple = ()
    """If the times are names: those in order. Model time is then their position."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "visits", tuple(map(plain, self.visits)))

    @cached_property
    def offset(self) -> dt.timezone | None:
        if self.zone is None:
            return None
        origin = pd.Timestamp(self.origin)
        zoned = origin.tz_localize(self.zone, ambiguous=True, nonexistent="shift_forward")
        return dt.timezone(zoned.utcoffset())

    def read(self, series: pd.Series) -> np.ndarray:
        """The model time of each row."""
        series = series if isinstance(series, pd.Series) else pd.Series(series)
        if self.visits:
            codes, names = distinct(series.astype(object).fillna(""))
            rows = np.unique(codes, return_index=True)[1]
            subjects = (f"Column {series.name!r}, {row_name(series, row)}, is" for row in rows)
            return np.array(list(map(self._position, names, subjects)))[codes]
        return self.place(read_times(series, self.offset), series.name)

    def _position(self, name: Any, subject: str) -> float:
        """The model time of a named visit. One that is simulated after the last is "End + 1"."""
        for place, visit in enumerate(self.visits):
            if is_among(name, [visit]):
                return float(place)
        last, _, later = str(name).rpartition(" + ")
        if later.isdigit() and is_among(last, self.visits[-1:]):
            return len(self.visits) - 1.0 + int(later)
        raise DataError(
            f"{subject} {'blank' if is_blank(name) else repr(plain(name))}, and the visits are "
            f"{listing(self.visits, 20)}. Give one of those, or list it in visits=."
        )

    def _names(self, times: np.ndarray) -> np.ndarray:
        """The names of the visits up to the latest of these model times."""
        later = range(1, int(np.max(times, initial=0)) + 2 - len(self.visits))
        return pd.Index([*self.visits, *(f"{self.visits[-1]} + {k}" for k in later)]).to_numpy()

    def read_one(self, value: Any) -> float:
        """`read` for a single cell."""
        if self.visits:
            return self._position(value, "The time is")
        return float(self.place(np.array([_time(value, "The time is", self.offset)]), "time")[0])

    def place(self, times: np.ndarray, name: object) -> np.ndarray:
        """Model time for the result of `read_times`."""
        if (times.dtype.kind == "M") != (self.origin is not None):
            found, known = ("dates", "numbers") if self.origin is None else ("numbers", "dates")
            raise DataError(
                f"Column {name!r} holds {found}, but the training times were {known}. "
                f"Give the times as {known}."
            )
        if self.origin is None:
            return times
        origin = np.datetime64(self.origin, "s")
        if self.months:
            return (self._month(times) - self._month(np.array(origin))) / self.months
        if self.weeks:
            return (week_number(times) - week_number(np.array(origin))) / self.weeks
        return (times - origin).astype(float) / self.seconds

    def label(self, times: ArrayLike) -> np.ndarray:
        """The user's times or dates for model times. Whole numbers come back as integers."""
        model = np.asarray(times, dtype=float)
        if self.visits:
            return self._names(model)[np.rint(model).astype(int)]
        if self.origin is None:
            if (model == np.rint(model)).all():
                return model.astype(np.int64)
            return np.round(model, 10)  # 0.1 * 3 is to come back as 0.3
        origin, blank = np.datetime64(self.origin, "s"), np.isnan(model)
        model = np.where(blank, 0.0, model)
        if self.months:
            dates = self._date(model * self.months + self._month(np.array(origin)))
        elif self.weeks:
            dates = stata_weeks(model * self.weeks + week_number(np.array(origin)))
        else:
            dates = origin + np.rint(model * self.seconds).astype("m8[s]")
        return np.where(blank, np.datetime64("NaT", "s"), dates)

    def instants(self, times: np.ndarray) -> Any:
        """`label` for a row of times, in the clock's zone if it has one."""
        if self.zone is None:
            return self.label(times)
        return pd.DatetimeIndex(self.label(times)).tz_localize(self.offset).tz_convert(self.zone)

    def column(self, times: np.ndarray) -> Any:
        """`label` for a table, with the zone if it takes that to show the time on the wall."""
        if self.visits:
            return pd.Categorical(self.label(times), self._names(times), ordered=True)
        labels, instants = self.label(times), self.instants(times)
        return instants if self.zone and (instants.tz_localize(None) != labels).any() else labels

    def count(self, start: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The nearest whole number of steps from `start` to `times`, and whether it is exact."""
        elapsed = (times - start) / self.step
        if self.window:
            return np.floor(elapsed + 0.5), np.ones(elapsed.shape, bool)
        steps = np.rint(elapsed)
        if self.origin is None:
            return steps, np.abs(elapsed - steps) < 1e-4
        return steps, self.label(start + steps) == self.label(times)

    def describe(self) -> str:
        """The length of a step, in words."""
        if self.origin is None:
            return IRREGULAR if self.irregular else f"{self.step:g}"
        months = self.months or self.seconds // MEAN_MONTH * (self.seconds % MEAN_MONTH == 0)
        seconds = self.seconds or self.weeks * WEEK
        length, units = (months, MONTHS) if months else (seconds, UNITS)
        unit = [name for name, size in units.items() if length % size == 0][-1]
        count = length // units[unit]
        return f"{IRREGULAR}, in units of " * self.irregular + f"{count} {unit}{'s' * (count != 1)}"

    def _month(self, dates: np.ndarray) -> np.ndarray:
        """Months since 1970. Every month counts as 31 days, so the 15th is always one fraction."""
        month = dates.astype("M8[M]")
        following = month + np.timedelta64(1, "M")
        anchor = following - 31 * DAY * SECOND if self.month_end else month
        return month.astype(float) + (dates - anchor).astype(float) / (31 * DAY)

    def _date(self, months: np.ndarray) -> np.ndarray:
        whole, seconds = np.divmod(np.rint(months * 31 * DAY).astype(np.int64), 31 * DAY)
        first, following = (np.asarray(whole + k).astype("M8[M]").astype("M8[s]") for k in (0, 1))
        if self.month_end:
            return following + (seconds - 31 * DAY) * SECOND
        # The 31st falls on the last day of a shorter month.
        return np.minimum(first + seconds * SECOND, following + (seconds % DAY - DAY) * SECOND)


def week_number(dates: np.ndarray) -> np.ndarray:
    """Weeks since 1970. As in Stata, a year has 52, and its last takes the spare days."""
    year = dates.astype("M8[Y]")
    return 52 * year.astype(float) + (dates - year).astype("m8[s]").astype(float) / WEEK


def stata_weeks(weeks: np.ndarray) -> np.ndarray:
    """The inverse of `week_number`."""
    year, seconds = np.divmod(np.rint(weeks * WEEK).astype(np.int64), 52 * WEEK)
    return np.asarray(year).astype("M8[Y]").astype("M8[s]") + seconds * SECOND


def read_times(series: pd.Series, offset: dt.timezone | None = None) -> np.ndarray:
    """A time column as float64 or as datetime64[s], with no blanks. Times with a zone are moved to
    the `offset` from UTC, or else taken as they stood on the wall."""
    if has_number_dtype(series):
        times = series.to_numpy(dtype=float, na_value=np.nan)
        if np.isfinite(times).all():
            return times
    codes, values = distinct(series)
    if (codes < 0).any():
        raise DataError(
            f"Column {series.name!r} is blank in {row_name(series, codes.argmin())}. "
            "Every row needs a time: fill it in, or remove the row."
        )
    first = np.unique(codes, return_index=True)[1]
    read = [
        _time(value, f"Column {series.name!r}, {row_name(series, row)}, is", offset)
        for value, row in zip(values, first, strict=True)
    ]
    for value, time, row in zip(values, read, first, strict=True):
        if type(time) is not type(read[0]):
            raise DataError(
                f"Column {series.name!r} mixes numbers and dates: {plain(values[0])!r} "
                f"and, in {row_name(series, row)}, {plain(value)!r}. Use one kind."
            )
    return np.array(read)[codes]


def as_stamp(value: Any) -> pd.Timestamp | None:
    if isinstance(value, pd.Period):
        return value.start_time
    dated = isinstance(value, dt.date | np.datetime64)
    if dated or (isinstance(value, str) and _ISO_DATE.fullmatch(value.strip())):
        with suppress(ValueError):
            stamp = pd.Timestamp(str(value) if isinstance(value, str) else value)
            return None if stamp is pd.NaT else stamp
    return None


def _time(value: Any, subject: str, offset: dt.timezone | None) -> float | np.datetime64:
    if (stamp := as_stamp(value)) is not None:
        stamp = stamp.tz_convert(offset) if offset and stamp.tzinfo else stamp
        return np.datetime64(stamp.tz_localize(None).round("s").to_datetime64(), "s")
    if (number := as_number(value)) is not None and math.isfinite(number):
        return number
    raise DataError(
        f"{subject} {'blank' if is_blank(value) else repr(plain(value))}, which is not "
        "a time. Use finite numbers, or dates such as 2024-01-31. If the visits have names, list "
        "those in order with visits=."
    )


def irregular_advice(dates: bool) -> str:
    example = 'step="4 weeks"' if dates else "step=30"
    correct = "Correct the dates, dropping any time of day" if dates else "Correct the times"
    return (
        f'{correct}; or pass step="irregular", to make each visit a step; or put the visits in '
        f'windows, as with {example} and window="nearest".'
        + " If they are codes for visits, list them in order with visits=."
        * (not dates)
    )
