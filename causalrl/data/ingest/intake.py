"""Turn a DataFrame into arrays: for training, or at decision time with a frozen schema."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.names import apart
from causalrl.data.cells import as_number, distinct, is_blank, is_missing_label, row_name
from causalrl.data.clock import Clock, Step, as_stamp
from causalrl.data.cohort import Cohort
from causalrl.data.column import Column
from causalrl.data.ingest import checks, suspects
from causalrl.data.ingest.codes import Codes
from causalrl.data.ingest.design import Stages
from causalrl.data.ingest.design.eligibility import with_allowed
from causalrl.data.ingest.design.survival import until_the_end
from causalrl.data.ingest.endings import Endings, with_kinds
from causalrl.data.ingest.grid import Grid, encode, read_ids, with_columns
from causalrl.data.ingest.infer import table_columns, with_types
from causalrl.data.ingest.row_order import (
    followed_over_time,
    refuse_other_order,
    rows_before,
    with_steps,
)
from causalrl.data.ingest.spacing import clock_for, has_named_visits, named_clock
from causalrl.data.ingest.tidying import as_visits
from causalrl.data.ingest.unnamed import chances_in
from causalrl.data.schema import Schema
from causalrl.errors import DataError, listing, warn

Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class Design:
    """The keywords of `from_frame` that say how the study was run, and how it was recorded."""

    step: Step | None
    unit: Step | None
    window: str | None
    visits: Sequence[Any] | None
    stages: Stages | None
    endings: Endings | None
    allowed: Mapping[Any, str] | None
    codes: Codes
    drop_missing_sensitive: bool


def training_rows(frame: pd.DataFrame, roles: Schema, design: Design) -> Cohort:
    """Infer the schema of a cohort, and lay its rows out."""
    given = frame
    frame = as_visits(design.codes.blanked(with_columns(frame, []), roles), roles)
    frame = design.codes.labelled(with_columns(frame, table_columns(roles)), roles)
    unnamed = chances_in(given, roles)
    ids, person = _people(frame, roles)
    if roles.weights is not None:
        frame, ids, person = _among(frame, ids, person, _with_weight(frame, roles, ids, person))
    if design.drop_missing_sensitive:
        frame, ids, person = _among(frame, ids, person, _with_group(frame, roles, ids, person))
    checks.check_ids(ids, roles.id)
    if roles.has_id and not roles.has_time:
        frame, roles = _timed(frame, roles, design, ids, person)
    if roles.wide:
        roles = replace(roles, first_stage=int(frame[roles.time].min()))
    grid = _placed(frame, roles, design, ids, person)
    if roles.id not in design.codes.real:
        suspects.refuse_split_ids(grid, training=True)
    grid = replace(grid, schema=design.codes.kept_in(_typed(frame, grid, design)))
    grid, values = _with_endings(frame, grid, design)
    schema = grid.schema
    for name in schema.baseline:
        cells = encode(frame, schema, name)
        values[name] = grid.per_person(name, cells)
        if blanks := int(np.isnan(cells).sum()):
            warn(
                f"Column {name!r} is blank in {blanks:,} rows. Each took the value on that "
                "person's other rows."
            )
    _report_repeats(grid)
    weights = None
    if schema.weights is not None:
        weights = grid.per_person(
            schema.weights, Column(schema.weights).encode(frame[schema.weights])
        )
    sites = values[schema.cluster].astype(np.int64) if schema.cluster else None
    return Cohort(schema, grid.ids, grid.start, grid.present, values, weights, sites, unnamed)


def _timed(
    frame: pd.DataFrame, roles: Schema, design: Design, ids: np.ndarray, person: np.ndarray
) -> tuple[pd.DataFrame, Schema]:
    """The table with a time that starts at 0, if its people are followed over time."""
    several = followed_over_time(frame, roles, person)
    if not several and not roles.end:
        return frame, roles
    if several:
        refuse_other_order(frame, roles, ids, person)
        warn(
            "With no time column, each person's rows count as consecutive steps, in the order of "
            "the table. If they are in another order or skip a visit, name the column with time=."
        )
    if roles.end and any(map(as_stamp, frame[roles.end].dropna()[:1])):
        raise DataError(
            f"Column {roles.end!r} holds dates. Name the column of the dates of entry with time=, "
            "or give each person's length of follow-up as a number."
        )
    time = apart("time" if roles.end else "step", {*frame.columns, *frame.index.names})
    roles = replace(roles, time=time, has_time=True, made=(*roles.made, time))
    steps = rows_before(person) * several
    return frame.assign(**{time: steps * (as_number(design.step or 1) or 1)}), roles


def _clock(written: pd.Series, person: np.ndarray, design: Design) -> Clock:
    if design.visits is None and not has_named_visits(written):
        return clock_for(written, person, design.step, design.unit, design.window)
    if design.step not in (None, 1) or design.unit or design.window:
        raise DataError(
            f"The visits in {written.name!r} have names, so each is one step. Leave out step=, "
            "unit= and window=, or give the times as numbers."
        )
    return named_clock(written.cat.categories if design.visits is None else design.visits)


def _placed(
    frame: pd.DataFrame, roles: Schema, design: Design, ids: np.ndarray, person: np.ndarray
) -> Grid:
    times = np.zeros(len(frame))
    if roles.has_time:
        written = frame[roles.time]
        roles = replace(roles, clock=_clock(written, person, design))
        times = roles.clock.read(written)
    elif design.visits is not None:
        raise DataError("visits= lists the values of the time column. Name that with time=.")
    if roles.end and roles.clock.irregular:
        raise DataError(
            'end= is not supported with step="irregular": the wait after a last visit is cut '
            "short, which would bias survival. Put the visits in windows, with step= and "
            'window="nearest".'
        )
    grid = Grid.of(roles, ids, person, times)
    if design.step is None and design.visits is None:
        checks.check_gaps(grid, times)
    checks.check_layout_blanks(
        grid, frame, design.stages if isinstance(design.stages, Mapping) else ()
    )
    return grid


def _typed(frame: pd.DataFrame, grid: Grid, design: Design) -> Schema:
    schema = with_types(grid.schema, frame, _counted(grid))
    if design.endings is not None:
        if schema.terminal is None:
            raise DataError("endings= needs terminal=, for the column that holds their labels.")
        schema = with_kinds(schema, frame[schema.terminal][_counted(grid)], design.endings)
    return schema if design.allowed is None else with_allowed(schema, design.allowed)


def _with_endings(frame: pd.DataFrame, grid: Grid, design: Design) -> tuple[Grid, Values]:
    """The variables that change, with a flag at each step, and any reward that endings imply."""
    schema = grid.schema
    terminal = str(schema.terminal)
    checks.check_fill(grid)
    whole = lived = 0.0
    visited = bool(grid.step.any())
    if schema.end:
        follow_up = until_the_end(grid, frame, by_default=design.step is None and not visited)
        grid = follow_up.grid
        values = _changing(frame, grid, [x for x in schema.events if x != terminal])
        values[terminal] = follow_up.flags
        whole = schema.clock.step
        lived = whole * follow_up.lived
    else:
        values = _changing(frame, grid, schema.events)
        if schema.terminal and not (values[terminal] == 0).any():
            # A column that marks only the endings: its blanks mean "no", not "unknown".
            flags = np.nan_to_num(encode(frame, schema, terminal))
            values[terminal] = grid.per_step(terminal, flags)
    if schema.reward is None and (schema.end or design.endings is not None):
        taken = {schema.id, schema.time, *schema.columns}
        reward = apart("survival" if schema.end else "reward", taken)
        schema = replace(
            schema,
            reward=reward,
            columns={**schema.columns, reward: Column(reward)},
            payoffs=(whole, *[lived] * max(len(schema.endings), 1)),
            made=(*schema.made, reward),
        )
        values[reward] = schema.payoff(values[terminal])
    return replace(grid, schema=schema), values


def _changing(frame: pd.DataFrame, grid: Grid, events: Iterable[str]) -> Values:
    values = {name: _stepwise(frame, grid, name) for name in (*grid.schema.states, *events)}
    return values | dict.fromkeys(grid.schema.timing, grid.elapsed)


def _report_repeats(grid: Grid) -> None:
    if not grid.repeats:
        return
    first, schema = grid.name(grid.repeated.argmax()), grid.schema
    if rule := schema.clock.window:
        added = ", and their rewards added up" * (
            schema.reward not in (None, *schema.made, *schema.states)
        )
        warn(
            f"{grid.repeats:,} rows share a window with an earlier one, the first for {first}. "
            f"They were merged by the rule {rule!r}{added}."
        )
    else:
        warn(
            f"Kept one copy of each duplicate row and left out {grid.repeats:,}, the first for "
            f"{first}."
        )


def _among(
    frame: pd.DataFrame, ids: np.ndarray, person: np.ndarray, keep: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """The people to `keep`. Those who were numbered by their row keep their numbers."""
    rows = keep[person]
    return frame if keep.all() else frame[rows], ids[keep], (keep.cumsum() - 1)[person[rows]]


def _with_weight(
    frame: pd.DataFrame, schema: Schema, ids: np.ndarray, person: np.ndarray
) -> np.ndarray:
    """Who stands for somebody."""
    name = str(schema.weights)
    weights = Column(name).encode(frame[name])
    if (weights < 0).any() or not (weights > 0).any():
        row = np.argmax(weights < 0)
        raise DataError(
            f"Column {name!r} has {weights[row]:g} in {row_name(frame[name], row)}. Sampling "
            "weights cannot be negative, and some must be above 0."
        )
    zero = (np.bincount(person, weights == 0) > 0) & (np.bincount(person, weights > 0) == 0)
    if zero.any():
        warn(f"Left out {zero.sum():,} people whose {name!r} is 0: {listing(ids[zero].tolist())}.")
    return ~zero


def decision_rows(frame: pd.DataFrame, schema: Schema) -> tuple[Grid, Values]:
    """Lay out the rows that a policy may read."""
    frame = with_columns(frame, [n for n in table_columns(schema) if n not in schema.events])
    ids, person = _people(frame, schema)
    frame = with_steps(frame, schema, person) if schema.counted else frame
    times = schema.clock.read(frame[schema.time]) if schema.has_time else np.zeros(len(frame))
    grid = Grid.of(schema, ids, person, times)
    suspects.refuse_split_ids(grid, training=False)
    if grid.repeats and not schema.clock.window:
        row = grid.repeated.argmax()
        raise DataError(f"There are duplicate rows for {grid.name(row)}. {grid.duplicate_advice()}")
    values = {name: grid.per_person(name, encode(frame, schema, name)) for name in schema.baseline}
    values |= _changing(frame, grid, ())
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


def _with_group(
    frame: pd.DataFrame, schema: Schema, ids: np.ndarray, person: np.ndarray
) -> np.ndarray:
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
    return keep
