"""Trajectories on their way out: as a table, as arrays, and as a summary by group."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data.cohort import Cohort
from causalrl.data.column import Column
from causalrl.data.schema import check_layout
from causalrl.data.treatments import separated
from causalrl.errors import DataError


def as_table(data: Cohort, layout: str, *, levels: bool = False) -> pd.DataFrame:
    """A row for each person and step, in the user's labels and times.

    With `levels`, a state or covariate whose labels are numbers is a Categorical too.
    """
    check_layout(layout)
    schema = data.schema
    if layout == "outcome" and not schema.has_time:
        raise DataError("Data with no time column have no outcome layout. Use layout='decision'.")
    columns = {name: data.values[name] for name in schema.changing}
    if layout == "decision" and schema.reward_is_state:
        columns[f"{schema.reward}_next"] = data.rewards
    # One spare step, because the outcome layout puts a last action on a row of its own.
    rows = np.pad(data.present, [(0, 0), (0, 1)])
    cells = {name: np.c_[values, np.full(len(data), np.nan)] for name, values in columns.items()}
    for name, values in cells.items():
        if layout == "decision":
            rows |= ~np.isnan(values)
        elif name in schema.events:
            rows[:, 1:] |= data.decisions & ~np.isnan(columns[name])
            cells[name] = np.roll(values, 1, 1)

    person, step = np.nonzero(rows)
    times = np.c_[data.times, data.times[:, -1] + schema.clock.step]

    table = {}
    if schema.has_id:
        table[schema.id] = data.ids[person]
    if schema.has_time:
        table[schema.time] = schema.clock.column(times[person, step])
    codes = {name: data.values[name][person] for name in schema.baseline}
    if schema.weights and data.weights is not None:
        codes[schema.weights] = data.weights[person]
    codes |= {name: values[person, step] for name, values in cells.items()}
    codes |= separated(schema, codes)
    for name in dict.fromkeys(schema.in_tables(codes)):
        measured = name in schema.covariates + schema.states
        table[name] = _labels(schema.column(name), codes[name], levels and measured)
    return pd.DataFrame(table)


def _labels(column: Column, codes: np.ndarray, levels: bool) -> Any:
    """Labels in a dtype that gives the same levels when it is read again."""
    if column.levels is None:
        return codes
    kinds = set(map(type, column.levels))
    numbers = levels and not isinstance(column.levels[0], str | bool)
    if numbers or column.ordered or len(kinds) > 1 or list(column.levels) != sorted(column.levels):
        return pd.Categorical.from_codes(
            np.nan_to_num(codes, nan=-1).astype(int), list(column.levels), column.ordered
        )
    labels = column.decode(codes)
    if labels.dtype == object and kinds in ({int}, {bool}):
        return pd.array(labels, dtype="Int64" if kinds == {int} else "boolean")
    return labels


def action_counts(data: Cohort) -> np.ndarray:
    """Recorded actions, (worlds, actions)."""
    shape = data.schema.worlds, len(data.schema.actions)
    person, step = np.nonzero(data.decided & ~np.isnan(data.taken))
    pairs = data.world[person] * shape[1] + data.taken[person, step].astype(int)
    return np.bincount(pairs, minlength=math.prod(shape)).reshape(shape)


def summary(data: Cohort) -> pd.DataFrame:
    """A row for each group, as `Trajectories.summary` describes it."""
    schema = data.schema

    def count(cells: np.ndarray) -> np.ndarray:
        return np.bincount(data.world, cells.sum(1), schema.worlds).astype(int)

    table = {
        "people": np.bincount(data.world, minlength=schema.worlds),
        "steps": count(data.followed),
        "decisions": count(data.decided),
    }
    if schema.terminal is not None:
        table["terminated"] = count(data.decisions & data.ends)
        for k, kind in enumerate(schema.levels(schema.terminal)[1:], 1):
            table[f"{schema.terminal} = {kind}"] = count(data.values[schema.terminal] == k)
    for name in schema.changing:
        due = (data.followed if name in schema.states else data.decisions) & data.exists(name)
        cells = data.known if name == schema.reward else data.values
        missing = count(due & np.isnan(cells[name]))
        table[f"missing {name}"] = missing / np.maximum(count(due), 1)
    if schema.dosed:
        doses = np.where(data.decided, data.taken, np.nan)
        total = np.bincount(data.world, np.nansum(doses, 1), schema.worlds)
        recorded = count(~np.isnan(doses))
        table[f"mean {schema.action}"] = total / np.where(recorded, recorded, np.nan)
    elif schema.action is not None:
        for k, counts in enumerate(action_counts(data).T):
            table[f"{schema.action} = {schema.actions[k]}"] = counts
    return pd.DataFrame(table, index=pd.Index(schema.world_names, name=", ".join(schema.sensitive)))


def as_arrays(data: Cohort) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Attributes (n, k), states (n, T + 1, d), actions (n, T) and rewards (n, T), as PyCFRL has
    them."""
    schema = data.schema
    horizon = data.horizon
    if not schema.states:
        raise DataError("These arrays need at least one state, and the data have none.")
    if schema.action is None or schema.reward is None:
        raise DataError("The arrays need an action and a reward column. Use to_frame() instead.")

    def numbers(name: str) -> np.ndarray:
        codes = data.values[name]
        coded = schema.has_text(name) or (name == schema.action and schema.treatments)
        return (codes if coded else schema.columns[name].decode(codes)).astype(float)

    states = np.stack([*map(numbers, schema.states)], 2)
    states = np.pad(states, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)[:, : horizon + 1]
    zs = np.stack([*map(numbers, schema.sensitive)], 1)
    return zs, states, numbers(schema.action)[:, :horizon], data.rewards[:, :horizon].copy()
