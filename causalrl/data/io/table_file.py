"""From a file of any format to a table in the long layout, with its cells read by their roles."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from causalrl.data.cells import MISSING_NUMBER, is_blank
from causalrl.data.ingest import dates, spelling
from causalrl.data.ingest.codes import Codes
from causalrl.data.ingest.grid import with_row_ids
from causalrl.data.ingest.infer import Endings
from causalrl.data.ingest.spelling import Cells
from causalrl.data.ingest.wide import as_long, numbered
from causalrl.data.io import typed, workbooks
from causalrl.data.io.files import OTHER_FORMAT_ADVICE, Wanted, text_table
from causalrl.data.io.value_labels import LabelReader
from causalrl.data.schema import Schema
from causalrl.data.writing import FilePath
from causalrl.errors import DataError, holding_warnings

_OTHER_FORMATS = (
    ".xls",
    ".xlsb",
    ".ods",
    ".numbers",
    ".rda",
    ".rds",
    ".rdata",
    ".feather",
    ".json",
    ".pkl",
    ".gz",
    ".zip",
)


@dataclass(frozen=True)
class TableFile:
    """A file, and all that is known of how to read it.

    The `schema` is a training schema, whose types then decide, or else it has only the roles.
    The other fields are keywords of `read`.
    """

    path: FilePath
    schema: Schema
    codes: Codes
    endings: Endings | None
    sheet: str | int | None
    dayfirst: bool | None
    decimal: str | None
    encoding: str

    @property
    def file(self) -> Path:
        return Path(self.path).expanduser()

    def table(self) -> pd.DataFrame:
        """The schema's columns under its names, cleaned, and indexed by row number in the file."""
        if not isinstance(self.path, str | os.PathLike):
            raise DataError(
                f"Expected the path of a file, not {type(self.path).__name__}. For a DataFrame, "
                "use Trajectories.from_frame."
            )
        if self.decimal not in (None, ".", ","):
            raise DataError(f"decimal= must be '.' or ',', not {self.decimal!r}.")
        with self.naming():
            frame, separator = self._stored(_wanted(self.schema))
            frame = as_long(frame, self.schema)
            if not separator:
                frame = dates.with_durations(frame, self.schema)
            return self._with_times(frame) if separator is None else self._cleaned(frame, separator)

    def unnamed_columns(self) -> pd.DataFrame:
        """The columns with no role, by which the order of the rows is checked."""
        wanted = _wanted(self.schema)

        def unnamed(header: list) -> list:
            taken = wanted.positions(header).values()
            names = [x for k, x in enumerate(header) if k not in taken and not is_blank(x)]
            return [x for x in names if header.count(x) == 1]

        # No fault in a column that the user did not ask for may stop the reading.
        with holding_warnings(), suppress(DataError):
            frame = self._stored(replace(wanted, further=unnamed))[0]
            return frame.drop(columns=wanted.required)
        return pd.DataFrame()

    def stamp(self) -> tuple[int, int] | None:
        """The file's size and time of change, if it still exists."""
        if not self.file.exists():
            return None
        status = self.file.stat()
        return status.st_size, status.st_mtime_ns

    def further_column(self, stamp: tuple[int, int] | None, name: str) -> pd.DataFrame:
        """One more column beside the keys, from a file that had this `stamp` when it was read."""
        if self.stamp() != stamp:
            raise DataError(
                f"{self.path} has changed or moved since it was read. Read it again for {name!r}."
            )
        roles = replace(self.schema, states=(*self.schema.states, name))
        with holding_warnings():  # They were given the first time.
            frame = replace(self, schema=roles).table()
        if not roles.has_id or (roles.id in roles.made and not roles.wide):
            frame = with_row_ids(frame, roles)
        return frame.filter([roles.id, roles.time, name])

    @contextmanager
    def naming(self) -> Iterator[None]:
        """Put the file's name at the start of any error."""
        try:
            yield
        except DataError as error:
            raise DataError(f"{os.fspath(self.path)}: {error}") from None
        except OSError as error:
            raise DataError(
                f"{os.fspath(self.path)}: The file cannot be read ({error.strerror or error}). "
                "Check that it is whole, and that you may open it."
            ) from None

    def _stored(self, wanted: Wanted) -> tuple[pd.DataFrame, str | None]:
        """The wanted columns, and the separator: "" for a workbook, None for a file with types."""
        file = self.file
        suffix = file.suffix.lower()
        if file.is_dir():
            raise DataError("This is a folder. Name a file in it.")
        if not file.exists():
            raise DataError("There is no such file. Check the name and the folder.")
        if suffix in _OTHER_FORMATS:
            raise DataError(f"{suffix} files are not read. {OTHER_FORMAT_ADVICE}")
        if suffix in workbooks.SUFFIXES:
            return workbooks.excel_table(file, wanted, self.sheet), ""
        if self.sheet is not None:
            raise DataError("sheet= is for Excel workbooks, and this is not one. Leave it out.")
        if suffix in typed.PARQUET:
            return typed.parquet_table(file, wanted), None
        if suffix in typed.READERS:
            # These files name their own encoding, as a rule.
            named = None if self.encoding == "utf-8-sig" else self.encoding
            labels = LabelReader(self.schema, self.endings, self.dayfirst, self.codes)
            return typed.labelled_table(file, wanted, named, labels), None
        return text_table(file, wanted, self.encoding)

    def _with_times(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A typed file may still hold its times as text, or as numbers such as 20240131."""
        for name in self.schema.timed_columns:
            if name in frame and frame[name].dtype.kind in "Oiu" and not self.schema.clock.visits:
                cells = Cells(frame[name])
                if not self._is_numeric(cells):
                    times = cells.spread(dates.times(cells, self.dayfirst))
                    if not any(
                        isinstance(x, str) for x in times.unique()
                    ):  # Names keep their order.
                        frame[name] = times
        return frame

    def _cleaned(self, frame: pd.DataFrame, separator: str) -> pd.DataFrame:
        """A table of text or of a workbook's cells, read as numbers, ids, times and labels."""
        schema = self.schema
        columns = [Cells(frame[name]) for name in frame]
        numeric = [*filter(self._is_numeric, columns)]
        marks = spelling.decimal_marks(numeric, self.decimal, separator)
        blanks = {
            text for cells in numeric for text in cells.texts if text.lower() in MISSING_NUMBER
        }

        def values(cells: Cells) -> list:
            name = cells.name
            if name in marks:
                numbers = spelling.numbers(cells, marks[name])
                if not schema.columns and name not in (*schema.sensitive, *schema.key_columns):
                    spelling.check_zeros(cells, numbers, self.codes)
                return numbers
            if name in (schema.id, schema.cluster):
                return spelling.ids(cells)
            if name in schema.timed_columns:
                return cells.values if schema.clock.visits else dates.times(cells, self.dayfirst)
            return spelling.labels(cells, schema, blanks, self.codes)

        return pd.DataFrame({cells.name: cells.spread(values(cells)) for cells in columns})

    def _is_numeric(self, cells: Cells) -> bool:
        """Whether a column holds numbers. A training schema decides, or else the cells do."""
        schema = self.schema
        if cells.name in (schema.id, schema.cluster) or schema.has_text(cells.name):
            return False
        if cells.name in schema.timed_columns:
            may_be_dates = not (schema.columns or schema.clock.visits) or schema.clock.origin
            if may_be_dates and dates.compact_dates(cells):
                return False
        return spelling.is_numeric(
            cells, labelled=cells.name in (*schema.sensitive, *schema.action_names)
        )


def _wanted(schema: Schema) -> Wanted:
    """The columns to look for. In use, the events and those that reading made may be absent."""
    optional = []
    if schema.wide:
        optional = list(
            dict.fromkeys((schema.time, *schema.in_tables(schema.changing), *schema.made))
        )
    elif schema.columns:
        optional = [
            *schema.in_tables(schema.events),
            *(x for x in (schema.id, schema.time) if x in schema.made),
        ]
    required = [name for name in schema.table_columns if name not in (*optional, *schema.made)]
    keys = [name for name in schema.key_columns if name in required]

    def staged(header: list) -> list:
        return [x for stages in numbered(header, schema).values() for x in stages.values()]

    if schema.wide:
        return Wanted(required, optional, keys, staged)
    return Wanted(required, optional, keys, once=[x for x in schema.events if x != schema.action])
