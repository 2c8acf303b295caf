"""The translation between the user's times or dates and evenly spaced model time."""

from __future__ import annotations

import datetime as dt
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from causalrl.data.cells import as_number, distinct, has_number_dtype, is_blank, plain, row_name
from causalrl.errors import DataError, listing

Step = float | str | dt.timedelta

_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T]\d\d:\d\d.*)?)?")
_DAY = 86_400
_UNITS = {"second": 1, "minute": 60, "hour": 3_600, "day": _DAY, "week": 7 * _DAY}
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_MEAN_MONTH = 2_629_800

IRREGULAR = "irregular"
WINDOWS = ("nearest", "first", "last", "mean")


@dataclass(frozen=True)
class Clock:
    """Numeric times are their own model time. Dates become steps since `origin`.

    With dates, one step is either `seconds` long or `months` calendar months long.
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

    def read(self, series: pd.Series) -> np.ndarray:
        """The model time of each row."""
        series = series if isinstance(series, pd.Series) else pd.Series(series)
        return self.place(read_times(series), series.name)

    def read_one(self, value: Any) -> float:
        """`read` for a single cell."""
        return float(self.place(np.array([_time(value, "The time is")]), "time")[0])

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
        return (times - origin).astype(float) / self.seconds

    def label(self, times: ArrayLike) -> np.ndarray:
        """The user's times or dates for model times. Whole numbers come back as integers."""
        model = np.asarray(times, dtype=float)
        if self.origin is None:
            if (model == np.rint(model)).all():
                return model.astype(np.int64)
            return np.round(model, 10)  # 0.1 * 3 is to come back as 0.3
        origin, blank = np.datetime64(self.origin, "s"), np.isnan(model)
        model = np.where(blank, 0.0, model)
        if self.months:
            dates = self._date(model * self.months + self._month(np.array(origin)))
        else:
            dates = origin + np.rint(model * self.seconds).astype("m8[s]")
        return np.where(blank, np.datetime64("NaT", "s"), dates)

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
        months = self.months or self.seconds // _MEAN_MONTH * (self.seconds % _MEAN_MONTH == 0)
        length, units = (months, _MONTHS) if months else (self.seconds, _UNITS)
        unit = [name for name, size in units.items() if length % size == 0][-1]
        count = length // units[unit]
        return f"{IRREGULAR}, in units of " * self.irregular + f"{count} {unit}{'s' * (count != 1)}"

    def _month(self, dates: np.ndarray) -> np.ndarray:
        """Months since 1970. Every month counts as 31 days, so the 15th is always one fraction."""
        month = dates.astype("M8[M]")
        anchor = (month + 1).astype("M8[s]") - 31 * _DAY if self.month_end else month
        return month.astype(float) + (dates - anchor).astype(float) / (31 * _DAY)

    def _date(self, months: np.ndarray) -> np.ndarray:
        whole, seconds = np.divmod(np.rint(months * 31 * _DAY).astype(np.int64), 31 * _DAY)
        first, following = (np.asarray(whole + k).astype("M8[M]").astype("M8[s]") for k in (0, 1))
        if self.month_end:
            return following - 31 * _DAY + seconds
        # The 31st falls on the last day of a shorter month.
        return np.minimum(first + seconds, following - _DAY + seconds % _DAY)


def read_times(series: pd.Series) -> np.ndarray:
    """A time column as float64 or as datetime64[s], with no blanks."""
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
        _time(value, f"Column {series.name!r}, {row_name(series, row)}, is")
        for value, row in zip(values, first, strict=True)
    ]
    for value, time, row in zip(values, read, first, strict=True):
        if type(time) is not type(read[0]):
            raise DataError(
                f"Column {series.name!r} mixes numbers and dates: {plain(values[0])!r} "
                f"and, in {row_name(series, row)}, {plain(value)!r}. Use one kind."
            )
    return np.array(read)[codes]


def _time(value: Any, subject: str) -> float | np.datetime64:
    if isinstance(value, pd.Period):
        value = value.start_time
    dated = isinstance(value, dt.date | np.datetime64)
    if dated or (isinstance(value, str) and _ISO_DATE.fullmatch(value.strip())):
        try:
            stamp = pd.Timestamp(str(value) if isinstance(value, str) else value)
        except ValueError:
            stamp = pd.NaT
        if stamp is not pd.NaT:
            # Wall-clock time, so that a daily visit stays daily when the clocks change.
            return np.datetime64(stamp.tz_localize(None).to_datetime64(), "s")
    elif (number := as_number(value)) is not None and math.isfinite(number):
        return number
    raise DataError(
        f"{subject} {'blank' if is_blank(value) else repr(plain(value))}, which is not "
        "a time. Use finite numbers, or dates such as 2024-01-31."
    )


def clock_for(
    times: np.ndarray,
    person: np.ndarray,
    name: str,
    step: Step | None,
    unit: Step | None,
    window: str | None,
) -> Clock:
    """The clock that the user's keywords ask for."""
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
        return replace(infer_clock(times, person, step, name), window=window)
    if unit is None:
        return Clock(irregular=True)
    seconds, months = _date_step(unit, name, "unit")
    return Clock(origin=str(times.min()), seconds=seconds + months * _MEAN_MONTH, irregular=True)


def infer_clock(times: np.ndarray, person: np.ndarray, step: Step | None, name: str) -> Clock:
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

    month_end = bool(((times + _DAY).astype("M8[M]") != times.astype("M8[M]")).all())
    monthly = Clock(origin=str(times.min()), months=1, month_end=month_end)
    if step is not None:
        seconds, months = _date_step(step, name)
        return replace(monthly, seconds=seconds, months=months, month_end=month_end and months > 0)
    start, end = monthly.place(before, name), monthly.place(after, name)
    gaps, exact = monthly.count(start, end)
    # Most, not all: one mistyped date is then named as such, and the rest still count as monthly.
    if len(gaps) and exact.mean() > 0.5:
        return replace(monthly, months=int(_usual_gap(gaps[exact], name, " months")))
    days = _usual_gap((after - before).astype(float) / _DAY, name, " days")
    return Clock(origin=monthly.origin, seconds=round(days * _DAY))


def irregular_advice(dates: bool) -> str:
    example = 'step="4 weeks"' if dates else "step=30"
    correct = "Correct the dates, dropping any time of day" if dates else "Correct the times"
    return (
        f'{correct}; or pass step="irregular", to make each visit a step; or put the visits in '
        f'windows, as with {example} and window="nearest".'
    )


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
    if not match or match[2] not in _UNITS | _MONTHS:
        raise DataError(
            f"Column {name!r} holds dates, so {keyword}= must be a length of time such as "
            f'"1 day", "2 weeks", "1 month" or "1 year", not {step!r}.'
        )
    count = int(match[1] or 1)
    return count * _UNITS.get(match[2], 0), count * _MONTHS.get(match[2], 0)
