"""Read a file's durations, and its times as text, without guessing the order of day and month."""

from __future__ import annotations

import datetime as dt
import re
from typing import Any

import pandas as pd

from causalrl.data.cells import distinct, is_blank, is_missing_label, row_name
from causalrl.data.clock import DAY
from causalrl.data.ingest.spelling import Cells
from causalrl.data.schema import Schema
from causalrl.errors import DataError

_YEAR_LAST = re.compile(r"(\d\d?)[./-] ?(\d\d?)[./-] ?(\d{4}|\d\d)(?:,? +(\d.*))?")
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
_ISO_WEEK = re.compile(r"(\d{4})-?W(\d\d)")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_UNAMBIGUOUS = re.compile(
    rf"\d{{4}}([./-]\d\d?[./-]\d\d?([ T].*)?|[/-]\d\d?|-?Q[1-4])|\d\d?/\d{{4}}"
    rf"|(?=.*\d{{4}}).*{_MONTH}.*|\d\d?[ /-]?{_MONTH}[ /-]?\d\d",
    re.IGNORECASE,
)
_NUMBERED = re.compile(rf"(?!{_MONTH})([^\W\d_]+)[ _]?(\d+)", re.IGNORECASE)


def with_durations(frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """A long table with its durations and times of day as seconds, or as labels such as 48:00:00.

    They are labels where a training schema has text, or else where the column's role takes labels.
    """
    read = {}
    for name, series in frame.items():
        if series.dtype != object and series.dtype.kind != "m":
            continue
        values = distinct(series)[1]
        if any(isinstance(value, dt.time | dt.timedelta) for value in values):
            groupings = *schema.sensitive, *schema.action_names
            by_role = name not in schema.columns and name in groupings
            labelled = by_role or schema.has_text(name)
            read[name] = Cells(series).spread([_duration(value, labelled) for value in values])
    if schema.time in read:
        _check_midnight(read[schema.time], frame[schema.id])
    return frame.assign(**read)


def _check_midnight(seconds: pd.Series, ids: pd.Series) -> None:
    """Times of day that pass midnight would be sorted with the morning before the night."""
    if seconds.dtype.kind != "f" or seconds.max() >= DAY:
        return
    person = distinct(ids)[0]
    backwards = seconds.groupby(person).diff() < 0
    # Rows that go back more than once are simply in no order.
    if backwards.groupby(person).sum().max() == 1:
        raise DataError(
            f"Column {seconds.name!r} goes back in {row_name(seconds, backwards.argmax())}. If it "
            "holds times of day that pass midnight, add their dates. If it holds the time since "
            "entry, sort each person's rows by it."
        )


def _duration(value: Any, labelled: bool) -> Any:
    """A duration or a time of day as seconds, or as a label. Other cells stay as they are."""
    if isinstance(value, dt.time):
        value = dt.datetime.combine(dt.date.min, value, tzinfo=None) - dt.datetime.min
    if not isinstance(value, dt.timedelta):
        return value
    seconds = value.total_seconds()
    if not labelled:
        return seconds
    minutes, rest = divmod(abs(seconds), 60)
    hours, minutes = divmod(int(minutes), 60)
    sign = "-" if seconds < 0 else ""
    return f"{sign}{hours:02d}:{minutes:02d}:{rest:09.6f}".removesuffix(".000000")


def compact_dates(cells: Cells) -> bool:
    """Whether every time is a date such as 20240131."""
    return all(is_blank(value) or _COMPACT.fullmatch(str(value)) for value in cells.values)


def times(cells: Cells, dayfirst: bool | None) -> list[Any]:
    """Dates, or the numbers in "week 1", "week 2". Other cells stay, for the clock to refuse."""
    given = [value for value in cells.values if not is_missing_label(value)]
    numbered: dict = {value: _NUMBERED.fullmatch(str(value)) for value in given}
    if all(numbered.values()) and len({x[1].lower() for x in numbered.values()}) == 1:
        return [int(numbered[x][2]) if x in numbered else None for x in cells.values]
    if dayfirst is None:
        dayfirst = _day_comes_first(cells)
    compact = compact_dates(cells)
    read = []
    for value in cells.values:
        try:
            dated = not is_blank(value) and (compact or isinstance(value, str))
            read.append(_date(str(value), dayfirst, compact) if dated else value)
        except (ValueError, OverflowError):
            order = f" with dayfirst={dayfirst}" if _YEAR_LAST.fullmatch(str(value)) else ""
            raise DataError(
                f"Column {cells.name!r} has {cells.where(value)}, which is not "
                f"a date{order}. Write it as year-month-day: 2024-01-31."
            ) from None
    return read


def _day_comes_first(cells: Cells) -> bool:
    """Whether dates such as 31/01/2024 start with the day. An order in doubt is refused."""
    dates = [*filter(None, map(_YEAR_LAST.fullmatch, cells.texts))]
    day_first = [date[0] for date in dates if int(date[1]) > 12]
    month_first = [date[0] for date in dates if int(date[2]) > 12]
    unclear = [date[0] for date in dates if int(date[1]) != int(date[2])]
    if day_first and month_first:
        raise DataError(
            f"Column {cells.name!r} mixes orders of day and month: "
            f"{cells.where(day_first[0])} and {cells.where(month_first[0])}. "
            "Write the dates as year-month-day: 2024-01-31."
        )
    if unclear and not day_first and not month_first:
        raise DataError(
            f"Column {cells.name!r} has {cells.where(unclear[0])}, an ambiguous "
            "date. Pass dayfirst=True if the day comes first, or dayfirst=False if "
            "the month does."
        )
    return bool(day_first)


def _date(text: str, dayfirst: bool, compact: bool) -> Any:
    """A text as a date, or as it is if it has no known form of one."""
    if match := _YEAR_LAST.fullmatch(text):
        day, month = (match[1], match[2]) if dayfirst else (match[2], match[1])
        year = "%Y" if len(match[3]) == 4 else "%y"
        date = dt.datetime.strptime(f"{match[3]} {month} {day}", f"{year} %m %d")
        return pd.Timestamp(f"{date:%Y-%m-%d} {match[4] or ''}".strip())
    if match := _ISO_WEEK.fullmatch(text):
        return dt.datetime.fromisocalendar(int(match[1]), int(match[2]), 1)
    return pd.Timestamp(text) if compact or _UNAMBIGUOUS.fullmatch(text) else text
