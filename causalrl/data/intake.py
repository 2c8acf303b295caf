"""Turn a DataFrame into arrays: for training, or at decision time with a frozen schema."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from causalrl.data import checks
from causalrl.data.cells import distinct, is_blank
from causalrl.data.clock import Step, infer_clock, read_times
from causalrl.data.grid import Grid, encode, read_ids, with_columns
from causalrl.data.infer import is_missing_label, table_columns, with_types
from causalrl.data.schema import Schema
from causalrl.errors import DataError, listing, warn

Values = dict[str, np.ndarray]


def training_rows(
    frame: pd.DataFrame, roles: Schema, step: Step | None, drop_missing_sensitive: bool
) -> tuple[Grid, Values]:
    """Infer the schema of a cohort, and lay its rows out."""
    frame = with_columns(frame, table_columns(roles))
    ids, person = _people(frame, roles)
    if drop_missing_sensitive:
        frame, ids, person = _with_known_group(frame, roles, ids, person)
    checks.check_ids(ids, roles.id)
    times = np.zeros(len(frame))
    if roles.has_time:
        written = read_times(frame[roles.time])
        roles = replace(roles, clock=infer_clock(written, person, step, roles.time))
        times = roles.clock.place(written, roles.time)
    grid = Grid.of(roles, ids, person, times)
    if step is None:
        checks.check_gaps(grid, times)
    checks.check_layout_blanks(grid, frame)

    schema = with_types(roles, frame, _counted(grid))
    grid = replace(grid, schema=schema)
    values = {name: _stepwise(frame, grid, name) for name in (*schema.states, *schema.events)}
    for name in schema.baseline:
        cells = encode(frame, schema, name)
        values[name] = grid.per_person(name, cells)
        if blanks := int(np.isnan(cells).sum()):
            warn(
                f"Column {name!r} is blank in {blanks:,} rows. Each took the value on that "
                "person's other rows."
            )
    if grid.repeats:
        first = pd.Series(grid.person * grid.present.shape[1] + grid.step).duplicated().argmax()
        warn(
            f"Kept one copy of each duplicate row and left out {grid.repeats:,}, the first for "
            f"{grid.name(first)}."
        )
    if schema.terminal is not None and not (values[schema.terminal] == 0).any():
        # A column that marks only the endings: its blanks mean "no", not "unknown".
        flags = np.nan_to_num(encode(frame, schema, schema.terminal))
        values[schema.terminal] = grid.per_step(schema.terminal, flags)
    return grid, values


def decision_rows(frame: pd.DataFrame, schema: Schema) -> tuple[Grid, Values]:
    """Lay out the rows that a policy may read."""
    frame = with_columns(frame, [n for n in table_columns(schema) if n not in schema.events])
    ids, person = _people(frame, schema)
    times = schema.clock.read(frame[schema.time]) if schema.has_time else np.zeros(len(frame))
    grid = Grid.of(schema, ids, person, times)
    if grid.repeats:
        row = pd.Series(person * grid.present.shape[1] + grid.step).duplicated().argmax()
        raise DataError(f"There are duplicate rows for {grid.name(row)}. {grid.duplicate_advice()}")
    values = {name: grid.per_person(name, encode(frame, schema, name)) for name in schema.baseline}
    values |= {name: _stepwise(frame, grid, name) for name in schema.states}
    values |= {name: np.full(grid.present.shape, np.nan) for name in schema.events}
    if schema.action is not None and (schema.action in frame.columns or grid.step.any()):
        frame = with_columns(frame, [schema.action])
        values[schema.action] = _stepwise(frame, grid, schema.action)
    return grid, values


def _people(frame: pd.DataFrame, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    if schema.has_id:
        return read_ids(frame[schema.id])
    return np.arange(len(frame)), np.arange(len(frame))


def _counted(grid: Grid) -> np.ndarray:
    """The rows whose action, reward and terminal flag are read."""
    return grid.step >= (1 if grid.schema.layout == "outcome" else 0)


def _stepwise(frame: pd.DataFrame, grid: Grid, name: str) -> np.ndarray:
    schema = grid.schema
    if schema.layout == "decision" or name in schema.states:
        return grid.per_step(name, encode(frame, schema, name))
    # A first row may hold a placeholder, such as "baseline", that is no action.
    cells, counted = np.full(len(frame), np.nan), _counted(grid)
    cells[counted] = encode(frame[[name]][counted], schema, name)
    return grid.per_step(name, cells)


def _with_known_group(
    frame: pd.DataFrame, schema: Schema, ids: np.ndarray, person: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    keep = np.ones(len(ids), dtype=bool)
    for name in schema.sensitive:
        codes, labels = distinct(frame[name])
        missing = is_blank if frame[name].dtype == "category" else is_missing_label
        known = ~np.array([*map(missing, labels), True])[codes]
        keep &= np.bincount(person[known], minlength=len(ids)) > 0
    if not keep.any():
        raise DataError(
            f"No one has a value for {listing(schema.sensitive)}, so no rows are left. "
            "Fill it in, or name another column."
        )
    if not keep.all():
        warn(
            f"Left out {(~keep).sum():,} of {len(ids):,} people whose sensitive attribute is "
            f"missing: {listing(ids[~keep].tolist())}. Results describe the rest."
        )
    rows = keep[person]
    return frame[rows], ids[keep], (keep.cumsum() - 1)[person[rows]]
