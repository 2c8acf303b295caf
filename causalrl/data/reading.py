"""Read a cohort, or a batch of histories, from a file as people really save it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from causalrl.data import dates, files, spelling
from causalrl.data.cells import MISSING_NUMBER
from causalrl.data.clock import Step
from causalrl.data.infer import Names, name_roles, table_columns
from causalrl.data.schema import Schema
from causalrl.data.spelling import Cells
from causalrl.data.trajectories import Trajectories
from causalrl.errors import DataError

_OTHER_FORMATS = (
    ".xls",
    ".xlsb",
    ".ods",
    ".numbers",
    ".sav",
    ".sas7bdat",
    ".rds",
    ".rdata",
    ".feather",
    ".json",
    ".pkl",
    ".gz",
    ".zip",
)


def read(
    path: str | os.PathLike[str],
    *,
    id: str | None = None,
    time: str | None = None,
    sensitive: Names,
    states: Names,
    action: str | None = None,
    reward: str | None = None,
    covariates: Names = (),
    terminal: str | None = None,
    layout: str = "decision",
    step: Step | None = None,
    drop_missing_sensitive: bool = False,
    sheet: str | int | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> Trajectories:
    """Read a CSV, TSV, Parquet, Excel or Stata file. See `Trajectories.from_frame` for the roles.

    `sheet`, `dayfirst` and `decimal` are needed only where the file leaves them in doubt, and an
    error then asks for them. `encoding` is needed for text that is not UTF-8.
    """
    roles = name_roles(
        id=id,
        time=time,
        sensitive=sensitive,
        states=states,
        action=action,
        reward=reward,
        covariates=covariates,
        terminal=terminal,
        layout=layout,
    )
    frame = read_table(
        path, roles, sheet=sheet, dayfirst=dayfirst, decimal=decimal, encoding=encoding
    )
    with _naming(path):
        return Trajectories.from_frame(
            frame,
            id=id,
            time=time,
            sensitive=roles.sensitive,
            states=roles.states,
            action=action,
            reward=reward,
            covariates=roles.covariates,
            terminal=terminal,
            layout=layout,
            step=step,
            drop_missing_sensitive=drop_missing_sensitive,
        )


def read_table(
    path: str | os.PathLike[str],
    schema: Schema,
    *,
    sheet: str | int | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> pd.DataFrame:
    """A file's columns under the schema's names, cleaned, and indexed by row number in the file.

    With a training schema, the action, reward and terminal columns may be absent.
    """
    if not isinstance(path, str | os.PathLike):
        raise DataError(
            f"Expected the path of a file, not {type(path).__name__}. For a DataFrame, "
            "use Trajectories.from_frame."
        )
    if decimal not in (None, ".", ","):
        raise DataError(f"decimal= must be '.' or ',', not {decimal!r}.")
    file, names = Path(path).expanduser(), table_columns(schema)
    optional = schema.events if schema.columns else ()
    wanted = files.Wanted(
        [name for name in names if name not in optional],
        optional,
        names[: schema.has_id + schema.has_time],
    )
    suffix = file.suffix.lower()
    with _naming(path):
        if not file.exists() or file.is_dir():
            raise DataError(
                "This is a folder. Name a file in it."
                if file.is_dir()
                else "There is no such file. Check the name and the folder."
            )
        if suffix in _OTHER_FORMATS:
            raise DataError(
                f"{suffix} files are not read. Save the table as .csv, .xlsx, .parquet "
                "or .dta, or load it with pandas and use Trajectories.from_frame."
            )
        if suffix in (".xlsx", ".xlsm"):
            frame, separator = files.excel_table(file, wanted, sheet), ""
        elif sheet is not None:
            raise DataError("sheet= is for Excel workbooks, and this is not one. Leave it out.")
        elif suffix in (".parquet", ".pq", ".dta"):
            frame = files.typed_table(file, wanted)
            if schema.has_time and frame[schema.time].dtype.kind in "Oiu":
                frame[schema.time] = _typed_times(frame[schema.time], schema, dayfirst)
            return frame
        else:
            frame, separator = files.text_table(file, wanted, encoding)
        return _cleaned(frame, schema, separator, dayfirst, decimal)


@contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{os.fspath(path)}: {error}") from None
    except OSError as error:
        raise DataError(
            f"{os.fspath(path)}: The file cannot be read ({error.strerror or error}). "
            "Check that it is whole, and that you may open it."
        ) from None


def _typed_times(series: pd.Series, schema: Schema, dayfirst: bool | None) -> pd.Series:
    cells = Cells.of(series)
    if _is_numeric(schema.time, cells, schema):
        return series
    return cells.spread(dates.times(cells, dayfirst))


def _cleaned(
    frame: pd.DataFrame, schema: Schema, separator: str, dayfirst: bool | None, decimal: str | None
) -> pd.DataFrame:
    columns = {name: Cells.of(frame[name]) for name in frame.columns}
    numeric = {name: cells for name, cells in columns.items() if _is_numeric(name, cells, schema)}
    marks = spelling.decimal_marks(numeric, decimal, separator)
    blanks = {
        text
        for cells in numeric.values()
        for text in cells.texts()
        if text.lower() in MISSING_NUMBER
    }

    def values(name: str, cells: Cells) -> list[Any]:
        if name in numeric:
            return spelling.numbers(cells, marks[name])
        if name == schema.id:
            return spelling.ids(cells)
        if name == schema.time:
            return dates.times(cells, dayfirst)
        known = schema.columns.get(name)
        return spelling.labels(cells, known.levels if known else None, blanks)

    return pd.DataFrame({name: c.spread(values(name, c)) for name, c in columns.items()})


def _is_numeric(name: str, cells: Cells, schema: Schema) -> bool:
    """A training schema decides. Without one, the cells do."""
    if name == schema.id:
        return False
    if name == schema.time:
        may_be_dates = not schema.columns or schema.clock.origin is not None
        if may_be_dates and dates.compact_dates(cells):
            return False
        return spelling.is_numeric(cells, labelled=False)
    levels = schema.columns[name].levels if schema.columns else None
    if any(isinstance(level, str) for level in levels or ()):
        return False
    return spelling.is_numeric(cells, labelled=name in (*schema.sensitive, schema.action))
