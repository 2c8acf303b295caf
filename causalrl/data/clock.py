"""The translation between the user's times or dates and evenly spaced model time."""

from __future__ import annotations

import datetime as dt
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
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
MEAN_MONTH = 2_629_800
"""The seconds in a twelfth of 365.25 days."""
MONTHS = {"month": 1, "quarter": 3, "year": 12}
UNITS = {"second": 1, "minute": 60, "hour": 3_600, "day": DAY, "week": WEEK}
"""Seconds in each unit of fixed length. Calendar `MONTHS` have none."""
_MONTH = 31 * DAY
"""For a date within its month, every month counts as 31 days, so the 15th is one fraction."""
SECOND = np.timedelta64(1, "s")

_ON_THE_STEP = 1e-4
"""How far from a whole number of steps a rounded time may be, as 0.08333 is from a twelfth."""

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
        """The zone's offset from UTC at the origin."""
        if self.zone is None:
            return None
        origin = pd.Timestamp(self.origin)
        zoned = origin.tz_localize(self.zone, ambiguous=True, nonexistent="shift_forward")
        return dt.timezone(zoned.utcoffset())

    def read(self, series: pd.Series) -> np.ndarray:
        """The model time of each row."""
        series = series if isinstance(series, pd.Series) else pd.Series(series)
        if self.visits:
            return _each_time(series.astype(object).fillna(""), self._position)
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
            held, trained = ("dates", "numbers") if self.origin is None else ("numbers", "dates")
            raise DataError(
                f"Column {name!r} holds {held}, but the training times were {trained}. "
                f"Give the times as {trained}."
            )
        if self.origin is None:
            return times
        return (self._units(times) - self._zero) / self._length

    def label(self, times: ArrayLike) -> np.ndarray:
        """The user's times or dates for model times. Whole numbers come back as integers."""
        model = np.asarray(times, dtype=float)
        if self.visits:
            return self._names(model)[np.rint(model).astype(int)]
        if self.origin is None:
            if (model == np.rint(model)).all():
                return model.astype(np.int64)
            return np.round(model, 10)  # 0.1 * 3 is to come back as 0.3
        dates = self._dates(np.nan_to_num(model) * self._length + self._zero)
        return np.where(np.isnan(model), np.datetime64("NaT", "s"), dates)

    def instants(self, times: np.ndarray) -> Any:
        """`label` for a row of times, in the clock's zone if it has one."""
        if self.zone is None:
            return self.label(times)
        return pd.DatetimeIndex(self.label(times)).tz_localize(self.offset).tz_convert(self.zone)

    def column(self, times: np.ndarray) -> Any:
        """`label` for a table, with the zone if it takes that to show the time on the wall."""
        if self.visits:
            return pd.Categorical(self.label(times), self._names(times), ordered=True)
        labels = self.label(times)
        instants = self.instants(times)
        return instants if self.zone and (instants.tz_localize(None) != labels).any() else labels

    def count(self, start: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The nearest whole number of steps from `start` to `times`, and whether it is exact."""
        elapsed = (times - start) / self.step
        if self.window:
            return np.floor(elapsed + 0.5), np.ones(elapsed.shape, bool)
        steps = np.rint(elapsed)
        if self.origin is None:
            return steps, abs(elapsed - steps) < _ON_THE_STEP
        return steps, self.label(start + steps) == self.label(times)

    def describe(self) -> str:
        """The length of a step, in words."""
        if self.origin is None:
            return IRREGULAR if self.irregular else f"{self.step:g}"
        seconds = self.months * MEAN_MONTH or self.weeks * WEEK or self.seconds
        months, rest = divmod(seconds, MEAN_MONTH)
        length, units = (seconds, UNITS) if rest else (months, MONTHS)
        unit = [name for name, size in units.items() if length % size == 0][-1]
        count = length // units[unit]
        words = f"{count} {unit}{'' if count == 1 else 's'}"
        return f"{IRREGULAR}, in units of {words}" if self.irregular else words

    @property
    def _length(self) -> int:
        """A step, in the clock's own unit: months, weeks or seconds."""
        return self.months or self.weeks or self.seconds

    @property
    def _zero(self) -> np.ndarray:
        """The origin, in the clock's own unit."""
        return self._units(np.array(self.origin, "M8[s]"))

    def _units(self, dates: np.ndarray) -> np.ndarray:
        """Dates in the clock's own unit, since 1970."""
        if not self.months:
            return week_number(dates) if self.weeks else dates.astype(float)
        month = dates.astype("M8[M]")
        anchor = month + np.timedelta64(1, "M") - _MONTH * SECOND if self.month_end else month
        return month.astype(float) + (dates - anchor).astype(float) / _MONTH

    def _dates(self, units: np.ndarray) -> np.ndarray:
        """The inverse of `_units`."""
        if not self.months:
            return stata_weeks(units) if self.weeks else np.rint(units).astype("M8[s]")
        whole, seconds = np.divmod(np.rint(units * _MONTH).astype(np.int64), _MONTH)
        following = (whole + 1).astype("M8[M]")
        if self.month_end:
            return following + (seconds - _MONTH) * SECOND
        # The 31st falls on the last day of a shorter month.
        last_day = following + (seconds % DAY - DAY) * SECOND
        return np.minimum(whole.astype("M8[M]") + seconds * SECOND, last_day)


def week_number(dates: np.ndarray) -> np.ndarray:
    """Weeks since 1970. As in Stata, a year has 52, and its last takes the spare days."""
    year = dates.astype("M8[Y]")
    return 52 * year.astype(float) + (dates - year) / SECOND / WEEK


def stata_weeks(weeks: np.ndarray) -> np.ndarray:
    """The inverse of `week_number`."""
    year, seconds = np.divmod(np.rint(weeks * WEEK).astype(np.int64), 52 * WEEK)
    return year.astype("M8[Y]") + seconds * SECOND


def read_times(series: pd.Series, offset: dt.timezone | None = None) -> np.ndarray:
    """A time column as float64 or as datetime64[s], with no blanks. Times with a zone are moved to
    the `offset` from UTC, or else taken as they stood on the wall."""
    if has_number_dtype(series):
        times = series.to_numpy(dtype=float, na_value=np.nan)
        if np.isfinite(times).all():
            return times
    return _each_time(series, partial(_time, offset=offset))


def _each_time(series: pd.Series, read: Callable[[Any, str], Any]) -> np.ndarray:
    """Each row's time. `read` gets each distinct cell, and the start of an error about it."""
    codes, values = distinct(series)
    if (codes < 0).any():
        raise DataError(
            f"Column {series.name!r} is blank in {row_name(series, codes.argmin())}. "
            "Every row needs a time: fill it in, or remove the row."
        )
    rows = np.unique(codes, return_index=True)[1]
    times = [
        read(value, f"Column {series.name!r}, {row_name(series, rows[k])}, is")
        for k, value in enumerate(values)
    ]
    for k, time in enumerate(times):
        if type(time) is not type(times[0]):
            raise DataError(
                f"Column {series.name!r} mixes numbers and dates: {plain(values[0])!r} "
                f"and, in {row_name(series, rows[k])}, {plain(values[k])!r}. Use one kind."
            )
    return np.array(times)[codes]


def as_stamp(value: Any) -> pd.Timestamp | None:
    """A date, a period or text such as 2024-01-31 as a Timestamp. None for any other cell."""
    if isinstance(value, pd.Period):
        return value.start_time
    dated = isinstance(value, dt.date | np.datetime64)
    if dated or (isinstance(value, str) and _ISO_DATE.fullmatch(value.strip())):
        with suppress(ValueError):
            stamp = pd.Timestamp(str(value) if isinstance(value, str) else value)
            return None if stamp is pd.NaT else stamp
    return None


def _time(value: Any, subject: str, offset: dt.timezone | None) -> float | np.datetime64:
    """One cell as a date or a number. `subject` starts the error if it is neither."""
    stamp = as_stamp(value)
    if stamp is not None:
        stamp = stamp.tz_convert(offset) if offset and stamp.tzinfo else stamp
        return np.datetime64(stamp.tz_localize(None).round("s").to_datetime64(), "s")
    number = as_number(value)
    if number is not None and math.isfinite(number):
        return number
    raise DataError(
        f"{subject} {'blank' if is_blank(value) else repr(plain(value))}, which is not "
        "a time. Use finite numbers, or dates such as 2024-01-31. If the visits have names, list "
        "those in order with visits=."
    )


def irregular_advice(dates: bool) -> str:
    """What a user can do about times, or `dates`, that keep to no step."""
    example = 'step="4 weeks"' if dates else "step=30"
    ways = (
        'or pass step="irregular", to make each visit a step; or put the visits in windows, as '
        f'with {example} and window="nearest".'
    )
    if dates:
        return f"Correct the dates, dropping any time of day; {ways}"
    return (
        f"Correct the times; {ways} If they are codes for visits, list them in order with visits=."
    )
