"""Columns with no role, which may yet be named as the propensities of the recorded actions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pandas as pd

from causalrl.data.cells import has_number_dtype
from causalrl.data.ingest.wide import numbered
from causalrl.data.schema import Schema

Unnamed = Callable[[str], pd.DataFrame | None]
"""From a column's name to its cells beside their id and time, if the table had it."""


def _like_probabilities(column: pd.Series) -> bool:
    """Most must be, so that a slip among them can be named later. A 0/1 flag is none."""
    if column.dtype.kind != "f":
        return False
    inside = column.gt(0) & column.le(1)
    return bool(2 * inside.sum() > column.count() and (inside & column.lt(1)).any())


def probabilities_in(frame: pd.DataFrame, roles: Schema) -> Unnamed | None:
    """Keep a copy of the columns that could be probabilities."""
    named, keys = set(roles.table_columns), roles.key_columns
    once = frame.columns.drop_duplicates(keep=False)
    spare = [x for x in once if x not in named and (roles.wide or _like_probabilities(frame[x]))]
    if roles.wide:  # At one stage the probabilities may all be 1.
        spare = [x for x in spare if has_number_dtype(frame[x]) and not frame[x].median() > 1]
    if not spare:
        return None
    return partial(_picked, frame[[*(x for x in keys if x in frame), *spare]].copy(), roles)


def _picked(table: pd.DataFrame, roles: Schema, name: str) -> pd.DataFrame | None:
    stages = numbered(list(table), replace(roles, states=(name,))) if roles.wide else {}
    own = [name] if name in table else list(stages.get(name, {}).values())
    table = table[[*(x for x in roles.key_columns if x in table), *own]]
    by_row = not roles.has_id or roles.id in roles.made
    return (table.assign(**{roles.id: range(len(table))}) if by_row else table) if own else None
