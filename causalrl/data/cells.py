"""What a single cell means: blank, a number, a truth value or a label."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from causalrl.errors import DataError

Label = bool | int | float | str

MISSING = frozenset({"", "na", "n/a", "n.a.", "nan", "null", "<na>", "nat", "#n/a", ".", "\\n"})
"""Spellings of a missing cell, in lower case."""

MISSING_NUMBER = MISSING | {"none", "missing", "unknown", "-", "--", "\u2013", "\u2014", "?", ".."}
"""Among numbers these are missing too. Among labels, "none" may well be a treatment."""

TRUTHS = {"true": 1.0, "yes": 1.0, "t": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "f": 0.0, "n": 0.0}


def is_blank(value: Any) -> bool:
    """Whether a cell is empty: only spaces, NaN, or any of the nulls of Python and pandas."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or value is pd.NA or value is pd.NaT


def plain(value: Any) -> Label:
    """A label as a Python value that JSON can hold."""
    if isinstance(value, np.float32 | np.float16):
        return float(value if value.is_integer() else str(value))
    if isinstance(value, np.bool_ | np.number | np.str_):
        value = value.item()
    if isinstance(value, Decimal):
        return float(value)
    return value if isinstance(value, bool | int | float | str) else str(value)


def folded(value: object) -> str:
    """Text with its letter case, its spacing and the way its accents are stored ignored."""
    return " ".join(unicodedata.normalize("NFC", str(value)).split()).casefold()


def as_number(value: Any) -> float | None:
    """The number in a cell: NaN if it is missing, None if it holds something else."""
    if isinstance(value, str):
        if "_" in value:  # Python reads 1_2 as twelve
            return None
        if value.strip().lower() in MISSING_NUMBER:
            return math.nan
    elif is_blank(value):
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def is_number(value: Any) -> bool:
    """Whether a cell holds a number, also as text, and not a blank."""
    number = as_number(value)
    return number is not None and not math.isnan(number)


def is_among(value: Any, codes: Iterable[Label]) -> bool:
    """Whether a cell is one of these, by its value if it is a number and else by its spelling."""
    if is_number(value):
        return any(as_number(value) == as_number(code) for code in codes)
    return any(folded(value) == folded(code) for code in codes)


def as_written(series: pd.Series) -> pd.Series:
    """Single precision as the decimals that were typed: 0.1, and not 0.10000000149."""
    if series.dtype.kind != "f" or series.dtype.itemsize == 8:
        return series
    narrow = series.to_numpy(f"f{series.dtype.itemsize}", na_value=np.nan)
    values, where = np.unique(narrow, return_inverse=True)
    typed = np.where(values == values.round(), values, values.astype(str).astype(float))  # or an id
    return pd.Series(typed[where], series.index, name=series.name)


def distinct(series: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Each row's position among the distinct values (-1 for a null), and those values."""
    try:
        codes, values = pd.factorize(as_written(series))
    except (TypeError, NotImplementedError):
        raise DataError(
            f"Column {series.name!r} holds lists or other containers. "
            "Give each value a column of its own."
        ) from None
    return codes, values.tolist()


def per_row(series: pd.Series, function: Callable[[Any], Any], null: Any) -> np.ndarray:
    """A function of each row's cell, called once for each distinct value. Nulls give `null`."""
    codes, values = distinct(series)
    return np.array([*map(function, values), null])[codes]


def is_missing_label(value: object) -> bool:
    """Whether a cell among labels is blank, or spells missing as "NA" does."""
    return is_blank(value) or (isinstance(value, str) and folded(value) in MISSING)


def filled(series: pd.Series) -> np.ndarray:
    """The rows that are neither blank nor a spelling of missing."""
    if has_number_dtype(series):
        return series.notna().to_numpy()
    return ~per_row(series, is_missing_label, True)


def has_number_dtype(series: pd.Series) -> bool:
    return series.dtype.kind in "biuf"


def row_name(series: pd.Series | pd.DataFrame, position: int | np.integer) -> str:
    """A row as the user would look it up: by the table's own index."""
    return f"row {series.index[int(position)]}"


def sorted_labels(labels: Iterable[Any]) -> list:
    """Labels in the order of their levels: the numbers, and then the text."""
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


def truth_value(value: Any) -> Any:
    """1 or 0 for a word such as "yes" or "false". Any other cell is returned as it is."""
    return TRUTHS.get(folded(value), value)


def with_index_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with the named levels of its index as columns, unless it has those already."""
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(levels) if levels else frame
