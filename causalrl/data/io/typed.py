"""The table in a file that records its columns' types: Parquet, Stata, SAS or SPSS."""

from __future__ import annotations

import codecs
import mmap
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data.cells import as_written, plain, with_index_columns
from causalrl.data.io import stored_times
from causalrl.data.io.files import Wanted, damaged, unknown_encoding
from causalrl.data.io.value_labels import LabelReader, Labels
from causalrl.data.writing import LEVELS
from causalrl.errors import DataError

PARQUET = ".parquet", ".pq"
READERS = {
    ".dta": ("Stata", "a Stata file", "read_dta"),
    ".sas7bdat": ("SAS", "a SAS file", "read_sas7bdat"),
    ".xpt": ("SAS", "a SAS transport file", "read_xport"),
    ".sav": ("SPSS", "an SPSS file", "read_sav"),
    ".zsav": ("SPSS", "an SPSS file", "read_sav"),
    ".por": ("SPSS", "a portable SPSS file", "read_por"),
}
_ICONV_NAMES = {"mac-roman": "macintosh", "mac-latin2": "mac-centraleurope"}
_XPORT_RECORD = 80
_XPORT_ROWS = re.compile(rb"HEADER RECORD\*{7}OBS(?:V8|  )   HEADER RECORD!{7}([ \d]{15})?")


def parquet_table(path: Path, wanted: Wanted) -> pd.DataFrame:
    """The wanted columns of a Parquet file, with any levels that `write_table` noted."""
    try:
        frame = pd.read_parquet(path)
    except (ValueError, OSError) as error:
        raise damaged("a Parquet file", error) from None
    for name, (levels, ordered) in frame.attrs.pop(LEVELS, {}).items():
        if name in frame:
            frame[name] = _with_levels(frame[name], levels, ordered)
    frame = with_index_columns(frame)
    frame.index = range(1, len(frame) + 1)
    positions = wanted.positions(list(frame))
    return pd.DataFrame({name: as_written(frame.iloc[:, k]) for name, k in positions.items()})


def _with_levels(series: pd.Series, levels: list, ordered: bool) -> pd.Series:
    """A Categorical as `write_table` noted it, unless the column has been edited since."""
    places = {spelling: k for k, level in enumerate(levels) for spelling in (str(level), level)}
    codes = series.astype(object).map(places)
    if (codes.isna() & series.notna()).any():
        return series
    labels = pd.Categorical.from_codes(codes.fillna(-1).astype(int), levels, ordered)
    return pd.Series(labels, series.index)


def labelled_table(
    path: Path, wanted: Wanted, encoding: str | None, label_reader: LabelReader
) -> pd.DataFrame:
    """A Stata, SAS or SPSS file, with its dates, durations and value labels read."""
    program, kind, reader = READERS[path.suffix.lower()]
    # SPSS tells which codes it declares missing only when it is asked to keep them.
    declaring = {"user_missing": True} if reader == "read_sav" else {}
    header = _parsed(path, encoding, metadataonly=True, **declaring)[1]
    if reader == "read_xport":
        _check_transport(path, kind, sum(header.variable_storage_width.values()))
    names = header.column_names
    stored = {names[k]: name for name, k in wanted.positions(names).items()}
    # pyreadstat knows only some date formats, and wraps durations at 24 hours.
    frame, about = _parsed(path, encoding, usecols=list(stored), disable_datetime_conversion=True)
    frame = frame[list(stored)].rename(columns=stored)
    frame.index += 1
    labelled = {}
    for column, name in stored.items():
        series = frame[name]
        labels = _labels(about, column, header.missing_ranges.get(column, []))
        storage = about.readstat_variable_types[column]
        display = about.original_variable_types[column]
        if storage == "float":
            series = as_written(series.astype("float32"))
        elif storage != "string":
            series = pd.to_numeric(series)  # Whole numbers with blanks come as objects.
        convert = stored_times.conversion(program, display)
        if convert and storage != "string":
            numbers = label_reader.numbers(series, labels)
            frame[name] = stored_times.converted(numbers, convert, display)
            continue
        if series.dtype.kind == "f" and program != "Stata" and (series.dropna() % 1 == 0).all():
            series = series.convert_dtypes()  # SAS and SPSS store every number as a decimal.
        frame[name] = series
        labelled[name] = labels
    label_reader.read(frame, labelled)
    return frame


def _parsed(path: Path, encoding: str | None, **options: Any) -> tuple[pd.DataFrame, Any]:
    """The table and its description, from pyreadstat."""
    import pyreadstat

    _, kind, reader = READERS[path.suffix.lower()]
    if encoding and reader != "read_por":
        name = _iconv_name(encoding)
        # A transport file is UTF-8 anyway, and iconv would drop a stray byte at the end of a cell.
        options["encoding"] = None if (reader, name) == ("read_xport", "utf-8") else name
    try:
        return getattr(pyreadstat, reader)(path, **options)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        if encoding and "unsupported character set" in str(error):
            raise unknown_encoding(encoding) from None
        if isinstance(error, UnicodeError) or re.search("encoding|character set", str(error)):
            raise DataError(
                f"The file's text is not in {encoding or 'the encoding that was expected'}. "
                "Name the one that it was saved in, such as encoding='cp1252'."
            ) from None
        raise damaged(kind, error) from None


def _iconv_name(encoding: str) -> str:
    """pyreadstat hands the name to iconv, which knows few of Python's aliases."""
    try:
        name = codecs.lookup(encoding).name
    except LookupError:
        return encoding
    return _ICONV_NAMES.get(name, name.replace("_", "-").removesuffix("-sig"))


def _labels(about: Any, column: str, missing_ranges: list[dict[str, Any]]) -> Labels:
    """A column's value labels, less those of the codes that the file declares missing."""
    storage = about.readstat_variable_types[column]
    labels = {}
    for code, text in about.variable_value_labels.get(column, {}).items():
        if storage != "string" and (isinstance(code, str) or pd.isna(code)):
            continue  # Stata's .a to .z come as letters.
        if not any(span["lo"] <= code <= span["hi"] for span in missing_ranges):
            # The code as the column's cells have it, and as a message should show it.
            typed: Any = plain(np.float32(code)) if storage == "float" else code
            labels[int(typed) if isinstance(typed, float) and typed.is_integer() else typed] = text
    return labels


def _check_transport(path: Path, kind: str, row_bytes: int) -> None:
    """pyreadstat would take a file that was cut short for a shorter table.

    Its rows run on through records of 80 bytes, and blanks fill the last record.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stored:
        tables = [(match.start(), match[1] or b"") for match in _XPORT_ROWS.finditer(stored)]
        if len(tables) > 1:
            raise DataError(f"The file holds {len(tables)} tables. Export the one to read alone.")
        if not tables or not row_bytes:
            raise damaged(kind, "it has no table")
        start, count = tables[0]
        promised = int(count) if count.strip().isdigit() else 0  # Only version 8 counts its rows.
        rows, spare = divmod(len(stored) - start - _XPORT_RECORD, row_bytes)
        padding = stored[len(stored) - spare :]
        if len(stored) % _XPORT_RECORD or padding.strip(b" ") or rows < promised:
            raise damaged(kind, "it was cut short")
