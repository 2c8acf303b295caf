"""Trajectories as DataFrames: the rows again, and a summary by group."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from causalrl.data.cohort import Cohort
from causalrl.data.column import Column
from causalrl.data.schema import check_layout
from causalrl.errors import DataError


def as_table(data: Cohort, layout: str, *, levels: bool = False) -> pd.DataFrame:
    """With `levels`, a state or covariate whose labels are numbers is a Categorical too."""
    check_layout(layout)
    schema = data.schema
    if layout == "outcome" and not schema.has_time:
        raise DataError("Data with no time column have no outcome layout. Use layout='decision'.")
    # One spare step, because the outcome layout puts a last action on a row of its own.
    cells = {
        name: np.pad(data.values[name], [(0, 0), (0, 1)], constant_values=np.nan)
        for name in schema.changing
    }
    rows = np.pad(data.present, [(0, 0), (0, 1)])
    if layout == "decision" and schema.reward_is_state:
        cells[f"{schema.reward}_next"] = np.pad(
            data.rewards, [(0, 0), (0, 1)], constant_values=np.nan
        )
    if layout == "outcome":
        cells |= {name: np.roll(cells[name], 1, axis=1) for name in schema.events}
        for name in schema.events:
            rows[:, 1:] |= data.decisions & ~np.isnan(cells[name][:, 1:])
    else:
        for name in cells:
            rows |= ~np.isnan(cells[name])

    person, step = np.nonzero(rows)
    times = np.c_[data.times, data.times[:, -1] + schema.clock.step]
    table: dict[str, Any] = {}
    if schema.has_id:
        table[schema.id] = data.ids[person]
    if schema.has_time:
        table[schema.time] = schema.clock.column(times[person, step])
    for name in schema.baseline:
        table[name] = _labels(schema.columns[name], data.values[name][person])
    if schema.weights and data.weights is not None:
        table[schema.weights] = data.weights[person]
    for name, values in cells.items():
        table[name] = _labels(schema.columns.get(name, Column(name)), values[person, step])
    for name in (*schema.covariates, *schema.states) * levels:
        if (column := schema.columns[name]).levels and not isinstance(column.levels[0], str | bool):
            table[name] = pd.Categorical(table[name], list(column.levels), column.ordered)
    return pd.DataFrame(table)


def _labels(column: Column, codes: np.ndarray) -> Any:
    """Labels in a dtype that gives the same levels when it is read again."""
    if column.levels is None:
        return codes
    kinds = {type(level) for level in column.levels}
    if column.ordered or len(kinds) > 1 or list(column.levels) != sorted(column.levels):
        return _categorical(column, codes)
    labels = column.decode(codes)
    if labels.dtype == object and kinds in ({int}, {bool}):
        return pd.array(labels, dtype="Int64" if kinds == {int} else "boolean")
    return labels


def _categorical(column: Column, codes: np.ndarray) -> pd.Categorical:
    return pd.Categorical.from_codes(
        np.nan_to_num(codes, nan=-1).astype(np.int64),
        list(column.levels or ()),
        ordered=column.ordered,
    )


def action_counts(data: Cohort) -> np.ndarray:
    """Recorded actions, (worlds, actions)."""
    shape = data.schema.worlds, len(data.schema.actions)
    actions = data.values[str(data.schema.action)]
    person, step = np.nonzero(data.decided & ~np.isnan(actions))
    pairs = data.world[person] * shape[1] + actions[person, step].astype(np.int64)
    return np.bincount(pairs, minlength=shape[0] * shape[1]).reshape(shape)


def summary(data: Cohort) -> pd.DataFrame:
    schema = data.schema

    def count(cells: np.ndarray) -> np.ndarray:
        return np.bincount(data.world, cells.sum(1), minlength=schema.worlds).astype(np.int64)

    table = {
        "people": np.bincount(data.world, minlength=schema.worlds),
        "steps": count(data.followed),
        "decisions": count(data.decided),
    }
    if schema.terminal is not None:
        table["terminated"] = count(data.decisions & data.ends)
        for k, kind in enumerate((schema.levels(schema.terminal))[1:], 1):
            table[f"{schema.terminal} = {kind}"] = count(data.values[schema.terminal] == k)
    for name in schema.changing:
        due = (data.followed if name in schema.states else data.decisions) & data.exists(name)
        cells = data.known if name == schema.reward else data.values
        missing = count(due & np.isnan(cells[name]))
        table[f"missing {name}"] = missing / np.maximum(count(due), 1)
    if schema.action is not None:
        for label, counts in zip(schema.actions, action_counts(data).T, strict=True):
            table[f"{schema.action} = {label}"] = counts
    return pd.DataFrame(table, index=pd.Index(schema.world_names, name=", ".join(schema.sensitive)))
