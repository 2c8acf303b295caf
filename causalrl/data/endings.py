"""How follow-up ends: kinds of ending, and a column that gives the time of the end."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data.cells import as_number, distinct, folded, plain
from causalrl.data.column import Column
from causalrl.data.grid import Grid, encode, time_name
from causalrl.data.infer import is_missing_label
from causalrl.data.schema import Schema
from causalrl.errors import DataError, listing, warn

Endings = Mapping[Any, float] | Iterable[Any]


def _alike(one: Any, other: Any) -> bool:
    number = as_number(one)
    return folded(one) == folded(other) or (number is not None and number == as_number(other))


def as_mapping(endings: Endings) -> Mapping[Any, float]:
    """Endings that are only named are worth 0."""
    if isinstance(endings, Mapping):
        return endings
    single = isinstance(endings, str) or not isinstance(endings, Iterable)
    return dict.fromkeys([endings] if single else endings, 0.0)


def with_kinds(schema: Schema, series: pd.Series, endings: Endings) -> Schema:
    """The terminal column as labels: first the one for going on, and then each kind of ending."""
    endings = as_mapping(endings)
    worth = [as_number(x) for x in endings.values()]
    if not worth or not all(x is not None and math.isfinite(x) for x in worth):
        raise DataError("endings= gives each kind of ending a number, such as {'death': -10}.")
    found = [plain(x) for x in distinct(series)[1] if not is_missing_label(x)]
    kinds = []
    for label in endings:
        same = [x for x in found if _alike(x, label)]
        if len(same) != 1 or same[0] in kinds:
            raise DataError(
                f"endings= names {label!r}, but column {series.name!r} has {listing(found, 20)}. "
                "Name each ending once, and spell it one way."
            )
        kinds += same
    if len(others := [x for x in found if x not in kinds]) > 1:
        raise DataError(
            f"Column {series.name!r} has {listing(others)}, which endings= does not name. Only "
            "one label can mean that the process did not end: name the rest, or merge them."
        )
    blank = "none" if isinstance(kinds[0], str) else 0 if 0 not in kinds else -1
    column = Column(str(series.name), (*(others or [blank]), *kinds))
    values = tuple(float(x or 0) for x in worth)
    return replace(schema, columns={**schema.columns, column.name: column}, endings=values)


def until_the_end(grid: Grid, frame: pd.DataFrame) -> tuple[Grid, np.ndarray]:
    """The grid up to each person's end of follow-up, and the terminal flag at every step.

    As in a life table, someone who is censored within a step has survived it if they were followed
    for half of it. To leave them all out, while counting the deaths, would inflate the hazard.
    """
    schema, name, times = grid.schema, str(grid.schema.end), grid.times
    given = frame[name].notna().to_numpy()
    cells = np.full(len(frame), np.nan)
    cells[given] = schema.clock.read(frame[name][given]) if given.any() else []
    end = grid.per_person(name, cells)
    for row in np.flatnonzero(times > end[grid.person] + 1e-9)[:1]:
        raise DataError(
            f"Column {name!r} ends the follow-up of person {plain(grid.ids[grid.person[row]])!r} "
            f"at {time_name(schema, end[grid.person[row]])}, before "
            f"their row at {time_name(schema, times[row])}. Give both on the clock of "
            f"{schema.time!r}, or remove the row."
        )
    status = pd.Series(encode(frame, schema, str(schema.terminal))).iloc[np.argsort(times)]
    kind = status.groupby(grid.person[status.index]).last().fillna(0).to_numpy()
    lasted = (end - grid.start) / schema.clock.step
    decisions = np.where(kind > 0, np.ceil(lasted - 1e-9).clip(min=1), np.floor(lasted + 0.5))
    grid = grid.ending(np.minimum(grid.step, (decisions - (kind > 0))[grid.person]), decisions)
    steps = np.arange(grid.present.shape[1])
    flags = np.where(steps == decisions[:, None] - 1, kind[:, None], 0.0)
    return grid, np.where(steps < decisions[:, None], flags, np.nan)


def same_action_throughout(grid: Grid, actions: np.ndarray, decided: np.ndarray) -> np.ndarray:
    """If nobody ever changed their action, as in the arms of a trial, neither did they unseen."""
    known = pd.DataFrame(actions)
    own, blank = known.max(axis=1).to_numpy(), decided & np.isnan(actions)
    changed = (known.min(axis=1) < own).any()
    if changed or (known.count(axis=1) > 1).sum() < 20 or not blank.any():
        return actions
    warn(
        f"Nobody's {grid.schema.action!r} ever changed, so each person keeps theirs at the "
        f"{blank.sum():,} steps that have none recorded."
    )
    return np.where(blank, own[:, None], actions)
