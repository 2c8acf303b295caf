"""Find the table among a file's rows, and return the wanted columns as they were saved."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from causalrl.constants.work import TITLE_ROWS
from causalrl.data.cells import folded, is_blank
from causalrl.data.ingest.grid import no_such_column
from causalrl.data.writing import unguard
from causalrl.errors import DataError, listing, warn

_SEPARATORS = ",;\t| "
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|mean|average)( ?\(.*\))?:?")
_CONTROL_BYTE = re.compile(rb"[\x01-\x08\x0e-\x19\x1c-\x1f]")
_WIDE_TEXT = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
_reader = partial(csv.reader, skipinitialspace=True)
OTHER_FORMAT_ADVICE = (
    "Save the table as .csv, .xlsx or .parquet, or load it into a DataFrame and use "
    "Trajectories.from_frame."
)

Row = tuple[int, Sequence[Any]]
"""A row's number, as an editor or a spreadsheet shows it, and its cells."""


@dataclass(frozen=True)
class Wanted:
    """The columns to look for. `keys` are those of them that say whose row it is, and when."""

    required: Sequence[str]
    optional: Sequence[str]
    keys: Sequence[str]
    further: Callable[[list], list] = lambda header: []
    """Picks more columns from the header, which keep their own names."""
    once: Sequence[str] = ()
    """The columns whose cells add up, so that a cell merged over several rows counts once."""

    def positions(self, header: Sequence[Any]) -> dict[str, int]:
        """Where each column is. Case and spaces are ignored unless they tell two columns apart."""
        positions: dict[str, int] = {}
        for name in (*self.required, *self.optional, *self.further(list(header))):
            matches = [i for i, cell in enumerate(header) if cell == name] or [
                i for i, cell in enumerate(header) if _spelling(cell) == _spelling(name)
            ]
            if len(matches) > 1:
                raise DataError(
                    f"Columns {listing(i + 1 for i in matches)} are all named "
                    f"{name!r}. Rename or remove all but one."
                )
            if matches and matches[0] in positions.values():
                raise DataError(
                    f"Column {header[matches[0]]!r} is named twice, in different "
                    "spellings. Give each column one role."
                )
            if matches:
                positions[name] = matches[0]
            elif name in self.required:
                raise no_such_column(name, [header[k] for k in _filled(header)])
        return positions


def _spelling(cell: Any) -> str:
    """A column's name with its case, spaces and underscores ignored."""
    return folded(unguard(str(cell)).replace("_", " ")) if cell is not None else ""


def text_table(path: Path, wanted: Wanted, encoding: str) -> tuple[pd.DataFrame, str]:
    """The wanted columns of a delimited file, and its separator."""
    stored = path.read_bytes()
    try:
        text = stored.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise unknown_encoding(encoding) from None
    except UnicodeError:
        raise _not_text(stored, encoding) from None
    if "\0" in text:
        raise _not_text(stored, encoding)
    start = text[:1_000_000]
    headers = {mark: header_among(_top(start, mark), wanted) for mark in _SEPARATORS}
    separator = max(headers, key=lambda mark: headers[mark][0])
    return body(_records(text, separator, headers[separator][1]), wanted), separator


def unknown_encoding(encoding: str) -> DataError:
    return DataError(f"Unknown encoding {encoding!r} for this file. Try 'utf-8' or 'cp1252'.")


def _not_text(stored: bytes, encoding: str) -> DataError:
    """Why a file could not be decoded. No encoding would help a binary one."""
    if _CONTROL_BYTE.search(stored[:4096]) and not stored.startswith(_WIDE_TEXT):
        return DataError(
            "The file is binary, and its suffix names no format that is read. If it is Excel, "
            f"Parquet, Stata, SAS or SPSS, give it that suffix. {OTHER_FORMAT_ADVICE}"
        )
    return DataError(
        f"The file is not {encoding.removesuffix('-sig')} text. Save it as CSV UTF-8, or name its "
        "encoding, such as encoding='cp1252' or 'utf-16'."
    )


def _top(text: str, separator: str) -> Iterator[Row]:
    """The first lines, each on its own, so that a quote in a title cannot swallow the header."""
    for number, line in enumerate(islice(io.StringIO(text, newline=""), TITLE_ROWS), 1):
        with suppress(csv.Error):
            yield number, next(_reader([line], delimiter=separator))


def _records(text: str, separator: str, first: int) -> Iterator[Row]:
    """The rows of delimited text from the line `first` on. One may span several lines."""
    lines = islice(io.StringIO(text, newline=""), first - 1, None)
    reader = _reader(lines, delimiter=separator, strict=True)
    number = first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"Row {number} has a quotation mark that is not closed, or text after a "
            f"closing one ({error}). Correct the quotes."
        ) from None


def header_among(rows: Iterable[Row], wanted: Wanted) -> tuple[tuple[int, int], int]:
    """How well the likeliest header among these rows fits, and its row number.

    The fit is the number of required columns that it names or, after a 0, its number of cells:
    with no name to go by, the widest row is the best guess to show in the error.
    """
    fits = {1: (0, 0)}
    for number, cells in rows:
        spellings = set(map(_spelling, cells))
        named = sum(_spelling(name) in spellings for name in wanted.required)
        fits[number] = named, 0 if named else len(_filled(cells))
    best = max(fits, key=fits.__getitem__)
    return fits[best], best


def _filled(cells: Sequence[Any]) -> list[int]:
    """The positions of the cells that are not blank."""
    return [k for k, cell in enumerate(cells) if not is_blank(cell)]


def body(rows: Iterator[Row], wanted: Wanted, delimited: bool = True) -> pd.DataFrame:
    """The rows under a header, indexed by row number."""
    header = list(next(rows, (0, []))[1])
    if all(map(is_blank, header)):
        raise DataError("The file is empty. It needs a header, and one row per person and step.")
    positions = wanted.positions(header)
    width = len(header)
    named = _filled(header)[-1] + 1
    numbers = []
    kept = []
    short = []
    repeats = []
    for number, cells in rows:
        if all(map(is_blank, cells)):
            continue
        if delimited and len(cells) > width and not all(map(is_blank, cells[width:])):
            raise DataError(
                f"Row {number} has {len(cells)} cells, but the header has {width}. "
                'Quote any cell that holds the separator, such as "1,5".'
            )
        if len(cells) < width:
            if delimited and len(cells) < named:
                short.append(number)
            cells = [*cells, *[None] * (width - len(cells))]
        if cells[named - 1] == header[named - 1] and list(cells[1:named]) == header[1:named]:
            repeats.append(number)
            continue
        numbers.append(number)
        kept.append(tuple(cells))  # unlike a million lists, these do not burden the collector
    if repeats:
        warn(f"Left out the repeats of the header in rows {listing(repeats)}.")
    end = _without_footer(kept, numbers, [positions[key] for key in wanted.keys])
    short = [number for number in short if end and number <= numbers[end - 1]]
    if short:
        raise DataError(
            f"Rows {listing(short)} have fewer cells than the header. If cells were cut off or "
            "left out, put them back. If the last ones are just blank, end each row with their "
            "separators, as a spreadsheet does when it saves the file."
        )
    columns = {name: [cells[i] for cells in kept[:end]] for name, i in positions.items()}
    return pd.DataFrame(columns, numbers[:end], dtype=object)


def _without_footer(rows: list[tuple], numbers: list[int], keys: list[int]) -> int:
    """How many rows are left without the totals and notes at the end."""
    end = len(rows)
    while end > 1:
        cells = rows[end - 1]
        filled = _filled(cells)
        # A row that has all of its keys is a record, unless the word is one of them.
        keyed = keys and set(keys) <= set(filled)
        # A word that other rows have in the same column is a label, whatever it says.
        lone = [
            i
            for i in (keys if keyed else {filled[0], *keys})
            if isinstance(cells[i], str)
            and (_TOTAL.fullmatch(folded(cells[i])) or (filled == [0] and " " in cells[i]))
            and sum(row[i] == cells[i] for row in rows) == 1
        ]
        if not lone:
            break
        warn(f"Left out row {numbers[end - 1]}, {cells[lone[0]]!r}, as a total or a note.")
        end -= 1
    return end


def damaged(kind: str, error: object) -> DataError:
    """The error for a file that the library for its `kind` could not read."""
    return DataError(
        f"The file is damaged, or is not {kind} ({error}). Save it again, or give it "
        "the suffix of its real format."
    )
