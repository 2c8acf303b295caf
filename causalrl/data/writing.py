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

from causalrl.errors import DataError

# A spreadsheet takes such text for a formula. Text that already starts with the apostrophe that
# guards one gets another, so that reading can always take exactly one off.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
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


def check_destination(path: str | os.PathLike[str]) -> str:
    """The suffix of a table that can be written."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise DataError(f"Cannot write {path}: end the name in .csv, .tsv, .parquet or .xlsx.")
    return suffix


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write CSV, TSV, Parquet or Excel, by suffix. A named index is written as columns."""
    suffix = check_destination(path)
    if keys := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(keys)
    frame = frame.rename(columns=str)
    if suffix == ".xlsx" and (len(frame) >= 2**20 or frame.shape[1] > 2**14):
        raise DataError(
            f"Cannot write {path}: {len(frame):,} rows by {frame.shape[1]:,} columns "
            "do not fit an Excel sheet. Use .csv or .parquet."
        )
    with atomic(path) as temporary:
        if suffix == ".parquet":
            frame.to_parquet(temporary, index=False)
        elif suffix == ".xlsx":
            guarded(frame).to_excel(temporary, index=False, engine="openpyxl")
        else:
            # With CRLF line ends, a carriage return inside a cell is quoted like any line break.
            guarded(frame).to_csv(
                temporary,
                index=False,
                sep="," if suffix == ".csv" else "\t",
                encoding="utf-8",
                lineterminator="\r\n",
            )


def _guard(cell: Any) -> Any:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return "'" + cell
    return cell


def unguard(text: str) -> str:
    """Text as it was before `write_table` kept it from becoming a formula."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def guarded(frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.rename(columns=_guard)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind in "OU":
            cells = [_guard(cell) for cell in frame.iloc[:, position].tolist()]
            frame.isetitem(position, pd.Series(cells, index=frame.index, dtype=object))
    return frame
