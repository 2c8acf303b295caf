"""Read a cohort, or a batch of histories, from a file as people really save it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from causalrl.data.cells import is_blank
from causalrl.data.clock import Step
from causalrl.data.ingest import dates, spelling
from causalrl.data.ingest.codes import Codes, Missing, Real
from causalrl.data.ingest.design import Stages
from causalrl.data.ingest.endings import Endings
from causalrl.data.ingest.infer import Names, name_roles, table_columns
from causalrl.data.ingest.spacing import named_clock
from causalrl.data.ingest.spelling import Cells
from causalrl.data.ingest.wide import as_long, numbered
from causalrl.data.io import files, typed, workbooks
from causalrl.data.io.value_labels import LabelReader
from causalrl.data.schema import Schema
from causalrl.data.trajectories import Trajectories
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
    unit: Step | None = None,
    window: str | None = None,
    visits: Sequence[Any] | None = None,
    stages: Stages | None = None,
    allowed: Mapping[Any, str] | None = None,
    endings: Endings | None = None,
    end: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    missing: Missing | None = None,
    real: Real | None = None,
    drop_missing_sensitive: bool = False,
    sheet: str | int | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> Trajectories:
    """Read a CSV, TSV, Parquet, Excel, Stata, SAS or SPSS file. `Trajectories.from_frame` has
    the roles.

    `sheet`, `dayfirst` and `decimal` are needed only where the file leaves them in doubt, and an
    error then asks for them. `encoding` is needed for text that is not UTF-8.
    """
    named: dict[str, Any] = {"id": id, "time": time, "action": action, "reward": reward}
    named |= {
        "terminal": terminal,
        "layout": layout,
        "weights": weights,
        "cluster": cluster,
        "end": end,
    }
    roles = name_roles(sensitive=sensitive, states=states, covariates=covariates, **named)
    if visits is not None:
        roles = replace(roles, clock=named_clock(visits))
    options = sheet, dayfirst, decimal, encoding, endings, Codes.of(roles, missing, real)
    frame = _table(path, roles, *options)
    if id is not None and time is None and not roles.wide:
        frame = frame.join(_unnamed_columns(Path(path).expanduser(), roles, sheet, encoding))
    file = Path(path).expanduser().resolve()
    again = partial(_read_again, file, _stamp(file), roles, options)
    with _naming(path):
        data = Trajectories.from_frame(
            frame,
            sensitive=roles.sensitive,
            states=roles.states,
            covariates=roles.covariates,
            step=step,
            unit=unit,
            window=window,
            visits=visits,
            missing=missing,
            real=real,
            stages=stages,
            allowed=allowed,
            endings=endings,
            drop_missing_sensitive=drop_missing_sensitive,
            **named,
        )
    return replace(data, _unnamed=again)


def _unnamed_columns(
    file: Path, roles: Schema, sheet: str | int | None, encoding: str
) -> pd.DataFrame:
    """The columns with no role, by which the order of the rows is checked."""
    wanted = _wanted(roles)

    def unnamed(header: list) -> list:
        taken = wanted.positions(header).values()
        names = [x for k, x in enumerate(header) if k not in taken and not is_blank(x)]
        return [x for x in names if header.count(x) == 1]

    labels = LabelReader(roles, None, None, Codes({}, {}))
    # No fault in a column that the user did not ask for may stop the reading.
    with holding_warnings(), suppress(DataError):
        frame = _stored(file, replace(wanted, further=unnamed), sheet, encoding, labels)[0]
        return frame.drop(columns=[*wanted.required, *wanted.optional], errors="ignore")
    return pd.DataFrame()


def _stamp(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else None


def _read_again(
    file: Path, stamp: tuple[int, int] | None, roles: Schema, options: tuple, name: str
) -> pd.DataFrame:
    """One more column of the file, beside the keys."""
    if _stamp(file) != stamp:
        raise DataError(
            f"{file} has changed or moved since it was read. Read it again for {name!r}."
        )
    with holding_warnings():  # They were given the first time.
        frame = _table(file, replace(roles, states=(*roles.states, name)), *options)
    if not roles.has_id or (roles.id in roles.made and not roles.wide):
        frame[roles.id] = range(len(frame))
    return frame[[x for x in (roles.id, roles.time, name) if x in frame]]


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
    return _table(path, schema, sheet, dayfirst, decimal, encoding, None)


def _table(
    path: str | os.PathLike[str],
    schema: Schema,
    sheet: str | int | None,
    dayfirst: bool | None,
    decimal: str | None,
    encoding: str,
    endings: Endings | None,
    codes: Codes | None = None,
) -> pd.DataFrame:
    if not isinstance(path, str | os.PathLike):
        raise DataError(
            f"Expected the path of a file, not {type(path).__name__}. For a DataFrame, "
            "use Trajectories.from_frame."
        )
    if decimal not in (None, ".", ","):
        raise DataError(f"decimal= must be '.' or ',', not {decimal!r}.")
    file = Path(path).expanduser()
    codes = codes or Codes({name: x.missing for name, x in schema.columns.items()}, {})
    with _naming(path):
        _check_file(file, sheet)
        labels = LabelReader(schema, endings, dayfirst, codes)
        frame, separator = _stored(file, _wanted(schema), sheet, encoding, labels)
        if separator is None:
            return _with_times(_long(frame, schema), schema, dayfirst)
        frame = as_long(frame, schema) if separator else _long(frame, schema)
        return _cleaned(frame, schema, separator, dayfirst, decimal, codes)


def _stored(
    file: Path,
    wanted: files.Wanted,
    sheet: str | int | None,
    encoding: str,
    labels: LabelReader,
) -> tuple[pd.DataFrame, str | None]:
    """A file's wanted columns, and its separator: "" for a workbook, and None if it has types."""
    suffix = file.suffix.lower()
    if suffix in typed.PARQUET:
        return typed.parquet_table(file, wanted), None
    if suffix in typed.READERS:
        # These files name their own encoding, as a rule.
        named = None if encoding == "utf-8-sig" else encoding
        return typed.labelled_table(file, wanted, named, labels), None
    if suffix in workbooks.SUFFIXES:
        return workbooks.excel_table(file, wanted, sheet), ""
    return files.text_table(file, wanted, encoding)


def _check_file(file: Path, sheet: str | int | None) -> None:
    suffix = file.suffix.lower()
    if file.is_dir():
        raise DataError("This is a folder. Name a file in it.")
    if not file.exists():
        raise DataError("There is no such file. Check the name and the folder.")
    if suffix in _OTHER_FORMATS:
        raise DataError(f"{suffix} files are not read. {files.OTHER_FORMAT_ADVICE}")
    if sheet is not None and suffix not in workbooks.SUFFIXES:
        raise DataError("sheet= is for Excel workbooks, and this is not one. Leave it out.")


def _wanted(schema: Schema) -> files.Wanted:
    names, keys = table_columns(schema), schema.key_columns
    optional = schema.events * bool(schema.columns)
    optional += tuple(x for x in (schema.id, schema.time) if x in schema.made and schema.columns)
    if not schema.wide:
        required = [name for name in names if name not in (*optional, *schema.made)]
        keys = [key for key in keys if key in required]
        once = [name for name in schema.events if name != schema.action]
        return files.Wanted(required, optional, keys, once=once)
    optional = (schema.time, *schema.states, *schema.events, *schema.made)
    required = [name for name in names if name not in optional]
    return files.Wanted(
        required,
        list(dict.fromkeys(optional)),
        [key for key in keys if key in required],
        lambda header: [x for some in numbered(header, schema).values() for x in some.values()],
    )


def _long(frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """A table of typed cells in the long layout, with its durations read."""
    return dates.with_durations(as_long(frame, schema), schema)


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


def _with_times(frame: pd.DataFrame, schema: Schema, dayfirst: bool | None) -> pd.DataFrame:
    """A typed file may still hold its times as text, or as numbers such as 20240131."""
    for name in dates.timed_columns(schema):
        if name in frame and frame[name].dtype.kind in "Oiu" and not schema.clock.visits:
            cells = Cells.of(frame[name])
            if not _is_numeric(name, cells, schema):
                times = cells.spread(dates.times(cells, dayfirst))
                if not any(isinstance(x, str) for x in times.unique()):  # Names keep their order.
                    frame[name] = times
    return frame


def _cleaned(
    frame: pd.DataFrame,
    schema: Schema,
    separator: str,
    dayfirst: bool | None,
    decimal: str | None,
    codes: Codes,
) -> pd.DataFrame:
    columns = {name: Cells.of(frame[name]) for name in frame.columns}
    numeric = {name: cells for name, cells in columns.items() if _is_numeric(name, cells, schema)}
    marks = spelling.decimal_marks(numeric, decimal, separator)
    blanks = spelling.blank_spellings(numeric.values())

    def values(name: str, cells: Cells) -> list[Any]:
        if name in numeric:
            numbers = spelling.numbers(cells, marks[name])
            if not schema.columns and name not in (*schema.sensitive, *schema.key_columns):
                spelling.check_zeros(cells, numbers, codes)
            return numbers
        if name in (schema.id, schema.cluster):
            return spelling.ids(cells)
        if name in dates.timed_columns(schema):
            return cells.values if schema.clock.visits else dates.times(cells, dayfirst)
        known = schema.columns.get(name)
        return spelling.labels(cells, known.levels if known else None, blanks, codes)

    return pd.DataFrame({name: c.spread(values(name, c)) for name, c in columns.items()})


def _is_numeric(name: str, cells: Cells, schema: Schema) -> bool:
    """A training schema decides. Without one, the cells do."""
    if name in (schema.id, schema.cluster):
        return False
    if name in dates.timed_columns(schema):
        may_be_dates = not (schema.columns or schema.clock.visits) or schema.clock.origin
        if may_be_dates and dates.compact_dates(cells):
            return False
        return spelling.is_numeric(cells, labelled=False)
    levels = schema.columns[name].levels if schema.columns else None
    if any(isinstance(level, str) for level in levels or ()):
        return False
    return spelling.is_numeric(cells, labelled=name in (*schema.sensitive, schema.action))
