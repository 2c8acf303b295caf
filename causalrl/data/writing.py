"""Write files whole or not at all, and so that no text in them can become a formula."""

from __future__ import annotations

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import infer_dtype, is_scalar

from causalrl.data.cells import plain, with_index_columns
from causalrl.errors import DataError

FilePath = str | os.PathLike[str]

# A spreadsheet takes such text for a formula. Text that already starts with the apostrophe that
# guards one gets another, so that reading can always take exactly one off.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# The limits of an Excel sheet.
_SHEET_ROWS = 1_048_576
_SHEET_COLUMNS = 16_384
_LONGEST_CELL = 32_767
LEVELS = "causalrl.levels"
"""Where a Parquet file notes each Categorical's levels, and whether they are ordered."""
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


@contextmanager
def atomic(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path, with the same suffix, that replaces `path` on success."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    if not target.parent.is_dir():
        raise DataError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.is_dir():
        raise DataError(f"Cannot write {path}: it is a folder. Give the name of a file.")
    temporary = target.with_name(f".{uuid.uuid4().hex}{Path(path).suffix.lower()}")
    try:
        yield temporary
        with open(temporary, "rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, temporary)  # a private file stays private
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def check_destination(path: FilePath) -> str:
    """The suffix of a table that can be written."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise DataError(f"Cannot write {path}: end the name in .csv, .tsv, .parquet or .xlsx.")
    return suffix


def write_table(frame: pd.DataFrame, path: FilePath) -> None:
    """Write CSV, TSV, Parquet or Excel, by suffix. A named index is written as columns."""
    suffix = check_destination(path)
    frame = with_index_columns(frame).rename(columns=str)
    if suffix == ".xlsx" and (len(frame) >= _SHEET_ROWS or frame.shape[1] > _SHEET_COLUMNS):
        raise DataError(
            f"Cannot write {path}: {len(frame):,} rows by {frame.shape[1]:,} columns "
            "do not fit an Excel sheet. Use .csv or .parquet."
        )
    with atomic(path) as temporary:
        if suffix == ".parquet":
            _for_parquet(frame).to_parquet(temporary, index=False)
        elif suffix == ".xlsx":
            _for_excel(guarded(frame), path).to_excel(temporary, index=False, engine="openpyxl")
        else:
            # With CRLF line ends, a carriage return inside a cell is quoted like any line break.
            separator = "," if suffix == ".csv" else "\t"
            guarded(frame).to_csv(temporary, index=False, sep=separator, lineterminator="\r\n")


def _for_parquet(frame: pd.DataFrame) -> pd.DataFrame:
    """Parquet keeps the levels of text alone, and cannot hold numbers and text in one column."""
    frame = frame.copy(deep=False)
    noted = {}
    for position, (name, column) in enumerate(frame.items()):
        if column.dtype == object and infer_dtype(column) in ("mixed", "mixed-integer"):
            column = column.astype("category") if column.map(is_scalar).all() else column
        if column.dtype == "category" and infer_dtype(column.cat.categories) != "string":
            noted[name] = [*map(plain, column.cat.categories)], bool(column.cat.ordered)
            if column.cat.categories.dtype.kind == "O":
                frame.isetitem(position, column.astype(object).map(str, na_action="ignore"))
    frame.attrs = {LEVELS: noted} if noted else {}
    return frame


def _for_excel(frame: pd.DataFrame, path: FilePath) -> pd.DataFrame:
    """Refuse text that a sheet cannot hold. It has no time zones, so such times become text."""
    for position, (name, column) in enumerate(frame.items()):
        if isinstance(column.dtype, pd.DatetimeTZDtype):
            frame.isetitem(position, column.map(pd.Timestamp.isoformat, na_action="ignore"))
        for row, cell in enumerate([name, *(column if column.dtype == object else ())], 1):
            if isinstance(cell, str) and (_CONTROL.search(cell) or len(cell) > _LONGEST_CELL):
                fault = "a control character" if _CONTROL.search(cell) else "too many characters"
                raise DataError(
                    f"Cannot write {path}: column {name!r} has {cell[:40]!r} in row {row}, with "
                    f"{fault} for an Excel cell. Change the text, or use .csv or .parquet."
                )
    return frame


def _guard(cell: Any) -> Any:
    """A cell with an apostrophe before it, if a spreadsheet would take it for a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return "'" + cell
    return cell


def unguard(text: str) -> str:
    """Text as it was before `write_table` kept it from becoming a formula."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def guarded(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with an apostrophe before any text that a spreadsheet would take for a formula."""
    frame = frame.rename(columns=_guard)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind in "OU":
            cells = map(_guard, frame.iloc[:, position].tolist())
            frame.isetitem(position, pd.Series(cells, frame.index, object))
    return frame
