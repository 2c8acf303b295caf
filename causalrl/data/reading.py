"""Read a cohort, or a batch of histories, from a file as people really save it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from causalrl.data.clock import Step
from causalrl.data.ingest.codes import Codes, Missing, Real, one_or_several
from causalrl.data.ingest.design.stages import Stages
from causalrl.data.ingest.infer import Endings, Names, Worlds, name_roles
from causalrl.data.ingest.spacing import named_clock
from causalrl.data.io.table_file import TableFile
from causalrl.data.schema import LISTED_ROLES, Schema
from causalrl.data.trajectories import Trajectories
from causalrl.data.writing import FilePath

_FILE_KEYWORDS = ("path", "sheet", "dayfirst", "decimal", "encoding")
"""The arguments that `read` has, and `Trajectories.from_frame` has not."""


def read(
    path: FilePath,
    *,
    id: str | None = None,
    time: str | None = None,
    sensitive: Names,
    states: Names,
    action: Names | None = None,
    reward: str | None = None,
    covariates: Names = (),
    context: Names = (),
    score: str | None = None,
    terminal: str | None = None,
    numeric: Names = (),
    worlds: Worlds | None = None,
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
    lower_is_better: bool = False,
    randomised: bool = False,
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
    keywords = dict(locals())
    options = {name: keywords.pop(name) for name in _FILE_KEYWORDS}
    for role in *LISTED_ROLES, "action", "numeric":  # Reading twice would spend an iterator.
        if keywords[role] is not None:
            keywords[role] = tuple(one_or_several(keywords[role]))
    roles = name_roles(keywords)
    if visits is not None:
        roles = replace(roles, clock=named_clock(visits))
    source = TableFile(schema=roles, codes=Codes(roles, missing, real), endings=endings, **options)
    frame = source.table()
    if id is not None and time is None and not roles.wide:
        frame = frame.join(source.unnamed_columns())
    resolved = replace(source, path=source.file.resolve())
    again = partial(resolved.further_column, resolved.stamp())
    with source.naming():
        return replace(Trajectories.from_frame(frame, **keywords), _unnamed=again)


def read_table(
    path: FilePath,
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
    codes = Codes(schema, {name: x.missing for name, x in schema.columns.items() if x.missing})
    return TableFile(path, schema, codes, None, sheet, dayfirst, decimal, encoding).table()
