"""Read the numbers, labels and ids that a file holds as text."""

from __future__ import annotations

import re
import unicodedata
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data.cells import MISSING, MISSING_NUMBER, distinct, is_among, is_blank, row_name
from causalrl.data.ingest.codes import Codes
from causalrl.data.schema import Schema
from causalrl.data.writing import unguard
from causalrl.errors import DataError


def _number_pattern(point: str, thousands: str) -> re.Pattern[str]:
    """Numbers with this decimal mark, and with that mark or a space between thousands."""
    whole = rf"[1-9]\d{{0,2}}(?:[{thousands} '\u2019\u00a0\u202f\u2009]\d{{2,3}})*(?<=\d{{3}})|\d+"
    return re.compile(rf"[-+\u2212]?(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][-+]?\d+)?")


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_DIGITS = {
    mark: str.maketrans({**dict.fromkeys(".,' \u2019\u00a0\u202f\u2009"), mark: ".", "\u2212": "-"})
    for mark in _NUMBER
}
_WHOLE_ID = re.compile(r"0|-?[1-9]\d{0,17}")
_FLOAT_ID = re.compile(r"(0|-?[1-9]\d{0,14})([.,]0)?")
_ROUNDED_ID = re.compile(r"\d[.,]\d{1,5}E\+\d\d")
_NO_ID = {"NA", "NaN", "nan", "NULL", "N/A", "#N/A"}
_PADDED = re.compile(r"0\d")
_DASHES = {"-", "--", "\u2013", "\u2014"}
_NO_LABEL = MISSING | _DASHES | {"?", ".."}
_NULLS = {"", ".", "NaN", "nan", "NULL", "<NA>", "NaT", "#N/A", "\\N"}
"""How programs write a blank, and nobody writes a label."""
_TWO_CAPITALS = re.compile(r"[A-Z]{2}")


class Cells:
    """A column as its distinct cells, trimmed, so that each spelling is read only once.

    `values` holds those cells, and `codes` each row's position among them, or -1 for a null.
    """

    def __init__(self, series: pd.Series) -> None:
        self.series = series
        self.name = series.name
        self.codes, values = distinct(series)
        self.values = [
            unguard(unicodedata.normalize("NFC", x.strip())) if isinstance(x, str) else x
            for x in values
        ]
        self.texts = [x for x in self.values if isinstance(x, str)]

    @cached_property
    def floats(self) -> list[float | None] | None:
        """The cells, if they are decimals as a program writes them: the common case, read fast."""
        try:
            text = "".join(self.values)
            if "." in text and not re.search(r"[^-+.\deE]", text):
                return [float(value) + 0.0 if value else None for value in self.values]  # no -0.0
        except (TypeError, ValueError):
            pass
        return None

    def where(self, value: Any) -> str:
        """A cell and its first row, for a message."""
        row = np.argmax(self.codes == self.values.index(value))
        return f"{value!r} in {row_name(self.series, row)}"

    def spread(self, values: list[Any]) -> pd.Series:
        """The column, with each distinct cell replaced, in the dtype that suits the result."""
        values = [None if is_blank(value) else value for value in values]
        kinds = set(map(type, values)) - {type(None)}
        dtype: Any = object
        if kinds == {bool}:
            dtype = "boolean"
        elif kinds == {int}:
            dtype = "Int64"
        elif kinds - {int} == {float}:
            dtype = "float64"
        array = pd.array([*values, None], dtype)
        series = pd.Series(array[self.codes], self.series.index, dtype, self.name)
        if dtype in ("boolean", "Int64") and not series.hasnans:
            return series.astype(kinds.pop())
        return series


def decimal_marks(columns: list[Cells], decimal: str | None, separator: str) -> dict[str, str]:
    """Each column's decimal mark: from its own numbers if they show it, or else from the file's."""
    marks = {cells.name: decimal or "." for cells in columns}
    if decimal or (separator != ";" and not any("," in x for c in columns for x in c.texts)):
        return marks
    clues = [*map(_clues, columns)]
    shown = {mark for examples in clues for mark in examples if len(mark) == 1}
    for cells, examples in zip(columns, clues, strict=True):
        if "." in examples and "," in examples:
            raise DataError(
                f"Column {cells.name!r} mixes decimal marks: {cells.where(examples['.'])} and "
                f"{cells.where(examples[','])}. Use one of them throughout."
            )
        likely = set(examples) & {".", ","} or shown
        if len(likely) != 1 and ".," in examples:
            raise DataError(
                f"Column {cells.name!r} has {cells.where(examples['.,'])}, where the mark may "
                "set off decimals or thousands. Say which is the decimal mark, with "
                "decimal='.' or decimal=','."
            )
        if len(likely) == 1:
            marks[cells.name] = min(likely)
    return marks


def _marks(text: str) -> str:
    """The decimal marks with which a text is a number: ".", ",", both or neither."""
    return "".join(mark for mark in _NUMBER if _NUMBER[mark].fullmatch(text))


def _clues(cells: Cells) -> dict[str, str]:
    """The first number that can be read only with ".", only with ",", and with either."""
    return {_marks(text): text for text in reversed(cells.texts) if "." in text or "," in text}


def _number(text: str, mark: str) -> int | float | None:
    """The number that a text spells with this decimal mark, if any."""
    if not _NUMBER[mark].fullmatch(text):
        return None
    digits = text.translate(_DIGITS[mark])
    return int(digits) if len(digits) < 19 and digits.lstrip("+-").isdigit() else float(digits)


def numbers(cells: Cells, mark: str) -> list[Any]:
    """Numbers where the cells hold them. Words stay, for the checks on the column to judge."""
    if mark == "." and cells.floats is not None:
        return cells.floats
    read = []
    for value in cells.values:
        if isinstance(value, str):
            number = _number(value, mark)
            if number is None and _marks(value):
                raise DataError(
                    f"Column {cells.name!r} has {cells.where(value)}, but the "
                    f"decimal mark is {mark!r}. Correct the cell, or change decimal=."
                )
            if number is not None or value.lower() in MISSING_NUMBER:
                value = number
        read.append(value)
    return read


def is_numeric(cells: Cells, labelled: bool) -> bool:
    """Whether a column is to be read as numbers. As labels, 01 and "none" are text."""
    if not labelled and cells.floats is not None:
        return True
    missing = _NO_LABEL if labelled else MISSING_NUMBER
    words = {
        text
        for text in cells.texts
        if text.lower() not in missing
        and not (_NUMBER["."].fullmatch(text) or _NUMBER[","].fullmatch(text))
    }
    if labelled:
        return not words and not any(map(_PADDED.match, cells.texts))
    # Words count against the column, and any other cell that is not missing counts for it.
    votes = [-1 if x in words else str(x).lower() not in missing for x in cells.values]
    return not words or np.array([*votes, 0])[cells.codes].sum() > 0


def check_zeros(cells: Cells, read: list[Any], codes: Codes) -> None:
    """Refuse "none" or a dash in a column of amounts that come close to 0 and never write it."""
    name = cells.name
    amounts = [x for x in read if isinstance(x, int | float)]
    if not amounts or not 0 < min(amounts) <= max(amounts) / 2:
        return
    for text in cells.texts:
        if text.lower() in {"none", *_DASHES} and not is_among(text, codes.missing.get(name, ())):
            raise DataError(
                f"Column {name!r} has {cells.where(text)}, and never a 0. If {text!r} means zero, "
                f"write 0. If it means missing, pass missing={{{name!r}: [{text!r}]}}."
            )


def labels(cells: Cells, schema: Schema, usual: set[str], codes: Codes) -> list[Any]:
    """Text labels or truth values, with None for a blank.

    A spelling that may be a blank or a label is refused, unless it is among the `usual` ones,
    with which the file's numeric columns spell a blank.
    """
    name = cells.name
    levels = schema.levels(name)
    real = {*levels, *(text for text in cells.texts if codes.is_real(name, text))}
    if "+" in cells.values:
        real |= {"-", "--"}
    blanks = {text for text in cells.texts if text.lower() in _NO_LABEL} - real
    if any(_TWO_CAPITALS.fullmatch(text) for text in set(cells.texts) - blanks):
        usual = usual - {"NA"}  # Beside EU, it may well be North America.
    unclear = [
        text for text in blanks - _NULLS - usual if not is_among(text, codes.missing.get(name, ()))
    ]
    if unclear and not levels:
        text = min(unclear)
        raise DataError(
            f"Column {name!r} has {cells.where(text)}. If that means missing, pass "
            f"missing={{{name!r}: [{text!r}]}}. If it is a label, pass "
            f"real={{{name!r}: [{text!r}]}}."
        )
    read = [None if value in blanks else value for value in cells.values]
    words = {str(value).lower() for value in read if value is not None}
    if words <= {"true", "false"} and not schema.has_text(name):
        return [None if value is None else str(value).lower() == "true" for value in read]
    return [None if value is None else str(value) for value in read]


def ids(cells: Cells) -> list[Any]:
    """Ids as numbers if that loses nothing, and otherwise all as text."""
    texts = [None if is_blank(x) or x in _NO_ID else str(x) for x in cells.values]
    if all(map(_WHOLE_ID.fullmatch, filter(None, texts))):
        return [text and int(text) for text in texts]
    if all(map(_FLOAT_ID.fullmatch, filter(None, texts))):
        return [text and float(text.replace(",", ".")) for text in texts]
    rounded = [*filter(_ROUNDED_ID.fullmatch, cells.texts)]
    if rounded:
        raise DataError(
            f"Column {cells.name!r} has {cells.where(rounded[0])}: an id that a "
            "spreadsheet has rounded. Export the ids again, formatted as text."
        )
    return texts
