"""Columns with no role, which may yet be named as the propensities of the recorded actions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pandas as pd

from causalrl.data.cells import has_number_dtype
from causalrl.data.ingest.grid import with_row_ids
from causalrl.data.ingest.wide import numbered
from causalrl.data.schema import Schema


def _like_probabilities(column: pd.Series, wide: bool) -> bool:
    """Whether most cells are probabilities, so that a slip among them can be named later."""
    if wide:  # At one stage the probabilities may all be 1.
        return has_number_dtype(column) and not column.median() > 1
    if column.dtype.kind != "f":
        return False
    inside = column[column.between(0, 1, "right")]
    return 2 * len(inside) > column.count() and inside.min() < 1  # A 0/1 flag is none.


def probabilities_in(frame: pd.DataFrame, roles: Schema) -> Callable | None:
    """Keep a copy of the columns that could be probabilities, if there are any.

    Returns a function from a column's name to its cells beside their id and time, or to None if
    the table did not have it.
    """
    once = frame.columns.drop_duplicates(keep=False)
    spare = [
        x
        for x in once
        if x not in roles.table_columns and _like_probabilities(frame[x], roles.wide)
    ]
    keys = [name for name in roles.key_columns if name in frame]
    return partial(_picked, frame[keys + spare].copy(), roles) if spare else None


def _picked(table: pd.DataFrame, roles: Schema, name: str) -> pd.DataFrame | None:
    """A kept column, or in a wide table those of its stages, beside the keys."""
    stages = numbered(list(table), replace(roles, states=(name,))) if roles.wide else {}
    columns = [name] if name in table else stages.get(name, {}).values()
    if not columns:
        return None
    table = table.filter([*roles.key_columns, *columns])
    return table if roles.has_id and roles.id not in roles.made else with_row_ids(table, roles)
