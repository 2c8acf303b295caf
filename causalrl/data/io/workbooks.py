"""The table in an Excel workbook, with its cells as a person sees them there."""

from __future__ import annotations

import datetime as dt
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from causalrl.constants.work import TITLE_ROWS
from causalrl.data.cells import folded, is_blank, is_missing_label
from causalrl.data.clock import DAY
from causalrl.data.io.files import Row, Wanted, body, damaged, header_among
from causalrl.errors import DataError, listing

SUFFIXES = ".xlsx", ".xlsm"
_UNCALCULATED = object()
_LONGEST_DURATION = dt.timedelta(days=3650)
"""A date that is no later than this after the epoch, and shows no day or year, is a duration."""
_DRIFT = 0.02
"""The seconds by which a stored duration may miss a whole number of them."""
Span = tuple[int, int, int, int]
"""Merged cells: the first column and row, and the last."""


def excel_table(path: Path, wanted: Wanted, sheet: str | int | None) -> pd.DataFrame:
    """The wanted columns of the sheet that has them, indexed by row number."""
    # Not pandas.read_excel, which turns cells such as #DIV/0! into blanks without a word.
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise damaged("an Excel workbook", error) from None
    with closing(book):
        page, first = _chosen({page.title: page for page in book.worksheets}, wanted, sheet)
        formulas, merged = _markup(page, path)
        rows: dict[int, Any] = dict(islice(_rows(page), first - 1, None))
    for number, column in formulas:
        if number > first:
            rows[number][column - 1] = _UNCALCULATED
    merged = [x for x in merged if first < (x[1] or 0) and x[0] <= len(rows.get(x[1], ()))]
    # A cell that is merged down several rows belongs to each of them.
    for left, top, _, bottom in merged:
        for number in range(top + 1, min(bottom + 1, first + len(rows))):
            cells = rows[number]
            if not all(map(is_blank, cells)):
                cells += [None] * (left - len(cells))
                cells[left - 1] = rows[top][left - 1]
    frame = body(iter(rows.items()), wanted, delimited=False)
    positions = wanted.positions(rows[first])
    for span in merged:
        left, top = span[:2]
        if top in frame.index and not is_missing_label(rows[top][left - 1]):
            _check_merged(span, positions, wanted.once)
    for name in frame:
        uncalculated = frame.index[frame[name].to_numpy() == _UNCALCULATED]
        if len(uncalculated):
            raise DataError(
                f"Column {name!r} has formulas that were never calculated, in rows "
                f"{listing(uncalculated)}. Open the workbook in a spreadsheet program and save it."
            )
        frame[name] = _to_the_second(frame[name])
    return frame


def _rows(page: Any) -> Iterator[Row]:
    page.reset_dimensions()  # some programs record too small a size
    for number, cells in enumerate(page.iter_rows(), 1):
        yield number, [_value(cell, page.parent.epoch) for cell in cells]


def _value(cell: Any, epoch: dt.datetime) -> Any:
    """What a cell holds. openpyxl takes 36 hours, under a format such as h:mm, for a date."""
    value = cell.value
    if isinstance(value, dt.time) or (
        isinstance(value, dt.datetime)
        and value - epoch < _LONGEST_DURATION
        and set(cell.number_format.lower()).isdisjoint("dy")
    ):
        from openpyxl.utils.datetime import to_excel

        return dt.timedelta(milliseconds=round(1000 * DAY * to_excel(value, epoch)))
    return value


def _chosen(pages: dict[str, Any], wanted: Wanted, sheet: str | int | None) -> tuple[Any, int]:
    """The sheet that holds the table, and the row of its header."""
    names = list(pages)
    if sheet is not None:
        chosen = [x for i, x in enumerate(names) if folded(x) == folded(sheet) or i == sheet]
        if not chosen:
            raise DataError(f"There is no sheet {sheet!r}. The sheets are {listing(names)}.")
        names = chosen[:1]
    fits = {name: header_among(islice(_rows(pages[name]), TITLE_ROWS), wanted) for name in names}
    whole = [name for name in names if fits[name][0][0] == len(wanted.required)]
    if len(whole) > 1:
        raise DataError(
            f"The sheets {listing(whole)} all have these columns. Choose one with sheet=."
        )
    name = max(names, key=lambda name: fits[name][0])
    return pages[name], fits[name][1]


def _markup(page: Any, path: Path) -> tuple[list[tuple[int, int]], list[Span]]:
    """The (row, column) of each formula with no result, and the merged ranges. openpyxl tells
    neither unless it holds the whole workbook in memory, twice."""
    from openpyxl.utils import coordinate_to_tuple, range_boundaries
    from openpyxl.xml.constants import SHEET_MAIN_NS
    from openpyxl.xml.functions import iterparse

    row, formula, value, merge = (f"{{{SHEET_MAIN_NS}}}{x}" for x in ("row", "f", "v", "mergeCell"))
    results = {}
    merged = []
    number = 0
    with page._get_source() as source:
        for _, element in iterparse(source):
            if element.tag == merge:
                merged.append(range_boundaries(element.get("ref")))
            elif element.tag == row:
                number = int(element.get("r", number + 1))
                for k, cell in enumerate(element, 1):
                    if cell.find(formula) is not None:
                        column = coordinate_to_tuple(cell.get("r"))[1] if cell.get("r") else k
                        # A formula whose result is empty text has been calculated.
                        results[number, column] = cell.findtext(value) or cell.get("t") == "str"
                element.clear()
    # A library that cannot calculate asks the next program to. It may store 0 meanwhile.
    with zipfile.ZipFile(path) as archive:
        parts = (archive.read(x) for x in archive.namelist() if x.endswith("/workbook.xml"))
        never_opened = any(b'fullCalcOnLoad="1"' in part for part in parts)
    zeros = never_opened and set(results.values()) <= {"0", False}
    return [place for place, result in results.items() if zeros or not result], merged


def _check_merged(span: Span, positions: Mapping[str, int], once: Sequence[str]) -> None:
    """Refuse a merged value that may belong to one of its cells, or to each."""
    left, top, right, bottom = span
    for name, k in positions.items():
        if left < k + 1 <= right:
            raise DataError(
                f"Column {name!r} is merged with the column to its left, in row {top}. "
                "Unmerge the cells, and write the value in each that it belongs to."
            )
        if left == k + 1 and top < bottom and name in once:
            raise DataError(
                f"Column {name!r} has a cell merged over rows {top} to {bottom}. Unmerge it. "
                "If it happened once, put it on the row of the last decision before it. If it "
                "happened at each step, write it on each row."
            )


def _to_the_second(series: pd.Series) -> pd.Series:
    """Times are stored as fractions of a day, and a series that is filled down drifts short.

    Durations keep their fractions of a second if any has more than drift, as a stopwatch's do.
    """
    if set(map(type, series)).isdisjoint({dt.datetime, dt.timedelta}):
        return series
    lengths = [cell.total_seconds() for cell in series if isinstance(cell, dt.timedelta)]
    whole = all(abs(length - round(length)) < _DRIFT for length in lengths)

    def rounded(cell: Any) -> Any:
        if isinstance(cell, dt.datetime):
            return (cell + dt.timedelta(seconds=0.5)).replace(microsecond=0)
        if isinstance(cell, dt.timedelta) and whole:
            return dt.timedelta(seconds=round(cell.total_seconds()))
        return cell

    return pd.Series(map(rounded, series), series.index, object)
