"""The table in an Excel workbook, with its cells as a person sees them there."""

from __future__ import annotations

import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from causalrl.data.cells import folded, is_blank
from causalrl.data.files import TITLE_ROWS, Row, Wanted, body, damaged, header_among
from causalrl.errors import DataError, listing, warn

_UNCALCULATED = object()
Span = tuple[int, int, int, int]
"""Merged cells: the first column and row, and the last."""


def excel_table(path: Path, wanted: Wanted, sheet: str | int | None) -> pd.DataFrame:
    # Not pandas.read_excel, which turns cells such as #DIV/0! into blanks without a word.
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise damaged("an Excel workbook", error) from None
    with closing(book):
        page, first = _chosen({page.title: page for page in book.worksheets}, wanted, sheet)
        formulas, merged = _markup(page, _never_opened(path))
        merged = [span for span in merged if first < (span[1] or 0) < span[3]]
        if merged:
            merged = _repeatable(merged, next(islice(_rows(page), first - 1, None))[1], wanted)
        rows = _as_shown(islice(_rows(page), first - 1, None), first, formulas, merged)
        frame = body(rows, wanted, delimited=False)
    for name in frame.columns:
        if len(formulas := frame.index[frame[name].to_numpy() == _UNCALCULATED]):
            raise DataError(
                f"Column {name!r} has formulas that were never calculated, in rows "
                f"{listing(formulas)}. Open the workbook in a spreadsheet program and save it."
            )
    return frame


def _rows(page: Any) -> Iterator[Row]:
    page.reset_dimensions()  # some programs record too small a size
    return enumerate(page.iter_rows(values_only=True), 1)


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


def _never_opened(path: Path) -> bool:
    """A library that cannot calculate asks the next program to. It may store 0 meanwhile."""
    with zipfile.ZipFile(path) as archive:
        parts = (archive.read(x) for x in archive.namelist() if x.endswith("/workbook.xml"))
        return any(b'fullCalcOnLoad="1"' in part for part in parts)


def _markup(page: Any, never_opened: bool) -> tuple[list[tuple[int, int]], list[Span]]:
    """The (row, column) of each formula with no result, and the merged ranges. openpyxl tells
    neither unless it holds the whole workbook in memory, twice."""
    from openpyxl.utils import coordinate_to_tuple, range_boundaries
    from openpyxl.xml.constants import SHEET_MAIN_NS
    from openpyxl.xml.functions import iterparse

    row, formula, value, merge = (f"{{{SHEET_MAIN_NS}}}{x}" for x in ("row", "f", "v", "mergeCell"))
    results, merged, number = {}, [], 0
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
    zeros = never_opened and set(results.values()) <= {"0", False}
    return [place for place, result in results.items() if zeros or not result], merged


def _repeatable(merged: list[Span], header: Sequence[Any], wanted: Wanted) -> list[Span]:
    once = {k + 1: name for name, k in wanted.positions(header).items() if name in wanted.once}
    for column, name in once.items():
        if tops := sorted(span[1] for span in merged if span[0] == column):
            warn(
                f"Column {name!r} has cells merged over several rows, from rows {listing(tops)}. "
                "Each counts once, on its first row. Put it on the row of the decision it followed."
            )
    return [span for span in merged if span[0] not in once]


def _as_shown(
    rows: Iterator[Row], header: int, formulas: list[tuple[int, int]], merged: list[Span]
) -> Iterator[Row]:
    """A cell that is merged down several rows belongs to each of them."""
    above: dict[int, tuple[int, Any]] = {}
    pending, starts = defaultdict(list), defaultdict(list)
    for number, column in formulas:
        pending[number].append(column - 1)
    for column, top, _, bottom in merged:
        starts[top].append((column - 1, bottom))
    for number, stored in rows:
        cells = list(stored)
        for k in pending.get(number, ()) if number > header else ():
            cells[k] = _UNCALCULATED
        above = {k: x for k, x in above.items() if x[0] >= number}
        if above and not all(map(is_blank, cells)):
            cells += [None] * (max(above) + 1 - len(cells))
            for k, (_, cell) in above.items():
                cells[k] = cell
        above |= {k: (bottom, cells[k]) for k, bottom in starts.get(number, ()) if k < len(cells)}
        yield number, cells
