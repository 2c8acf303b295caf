"""Known propensities, as a trial has them: the probability that each recorded action had."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from causalrl.constants.checks import PROPENSITY_GAP, PROPENSITY_STANDARD_ERRORS
from causalrl.data import Column, Trajectories
from causalrl.data.cells import plain
from causalrl.data.ingest.grid import Grid, visit_name, with_columns
from causalrl.data.ingest.row_order import with_steps
from causalrl.errors import CausalRLError, DataError, listing


def known_propensities(given: Any, data: Trajectories) -> np.ndarray:
    """(person, step), from `off_policy_value`'s `logging`. It is 1 where no action is recorded."""
    column = data.schema.action_column
    if not np.isin(data.taken[~np.isnan(data.taken)], column.values).all():
        raise DataError(
            f"{column.name!r} takes too many amounts for each to have a probability. Give the "
            "policy that chose them as logging=, or leave that out."
        )
    if isinstance(given, str):
        probabilities = _from_column(given, data)
    elif isinstance(given, pd.Series | pd.DataFrame):
        probabilities = _from_table(given, data)
    elif isinstance(given, Real | np.ndarray | list | tuple) and not isinstance(given, bool):
        probabilities = _from_array(given, data)
    else:
        fix = " Wrap a function in causalrl.Rule." if callable(given) else ""
        raise CausalRLError(
            "logging must be a Policy, or the probability of each recorded action: a column's "
            f"name, a table such as {_example(data)}, an array or one number. It is a "
            f"{type(given).__name__}.{fix}"
        )
    probabilities = np.where(data.decided & ~np.isnan(data.taken), probabilities, 1.0)
    _check_range(probabilities, data)
    _check_frequencies(probabilities, data)
    return probabilities


def without_column(data: Trajectories, name: str) -> Trajectories:
    """The data with a column of propensities set to 0. The probability of the action that was taken
    gives that action away, so no regression may read it as if it were known beforehand."""
    return replace(
        data, values={key: np.zeros_like(x) if key == name else x for key, x in data.values.items()}
    )


def _keys(data: Trajectories) -> list[str]:
    """The columns of the user's own table that tell its rows apart, if it had an id."""
    schema = data.schema
    made = {*schema.made, schema.time} if schema.wide else schema.made
    keys = [name for name in schema.key_columns if name not in made]
    return keys if schema.id in keys else []


def _example(data: Trajectories, name: str = "p") -> str:
    """How this user could give a column of propensities, for an error's message."""
    columns = [f"{name}1", f"{name}2"] if data.schema.wide else [name]
    return f"logging=frame[{_keys(data) + columns}]" if _keys(data) else f"logging={name!r}"


def _from_column(name: str, data: Trajectories) -> np.ndarray:
    """Propensities from a state, a covariate, or a column that was given no role."""
    schema = data.schema
    if name in schema.states + schema.covariates and name != schema.reward:
        labels = schema.columns[name].decode(data.values[name].ravel())
        cells = Column(name).encode(pd.Series(labels, name=name)).reshape(len(data), -1)
        if name in schema.states and schema.layout == "outcome":
            # A row's action came before its state.
            return np.c_[cells[:, 1:], np.full(len(data), np.nan)]
        return cells
    table = data._unnamed(name) if data._unnamed and name not in schema.columns else None
    if table is None:
        fix = f" Or give {_example(data, name)}." if _keys(data) else ""
        raise DataError(
            f"The data's table had no column {name!r} of probabilities, which are numbers "
            f"above 0 and at most 1. Check the name.{fix}"
        )
    return _from_table(table, data)


def _from_array(given: Any, data: Trajectories) -> np.ndarray:
    """Propensities from one number, one for each row of a table with no id, or (person, step)."""
    try:
        cells: np.ndarray = np.ma.filled(np.ma.asarray(given, float), np.nan)
    except (TypeError, ValueError):
        raise DataError("logging must hold numbers, with as many for each person.") from None
    if cells.ndim == 0:
        return cells
    if cells.shape == (len(data),) and not data.schema.has_id:
        return cells[:, None]
    shape = len(data), data.horizon
    if cells.shape not in (shape, data.present.shape):
        raise DataError(
            f"An array for logging has the shape {shape}: a row for each of data.ids, and a column "
            f"for each decision. This one has {cells.shape}. The data are sorted, so give a column "
            f"of your table with its keys, as {_example(data)}."
        )
    # The steps that are added hold no decision, and so are not read.
    return np.pad(cells, [(0, 0), (0, data.steps - cells.shape[1])])


def _from_table(given: pd.Series | pd.DataFrame, data: Trajectories) -> np.ndarray:
    """Propensities from a table that is keyed as the data's was."""
    schema = data.schema
    table = _keyed(given, data)
    names = [name for name in table if name not in (schema.id, schema.time)]
    if len(names) != 1:
        raise DataError(
            "Beside its keys, a table for logging has one column: the probability of the action "
            f"that was taken, as in {_example(data)}. This one has {listing(names) or 'none'}."
        )
    (name,) = names
    person = pd.Index(data.ids).get_indexer(table[schema.id])
    if (person < 0).all():
        raise DataError(
            f"No {schema.id!r} in logging is in the data. It has "
            f"{listing(table[schema.id].unique().tolist(), 3)}, and the data have "
            f"{listing(data.ids.tolist(), 3)}. Write them alike."
        )
    table = table[person >= 0]  # The data may be a part of the table.
    person = person[person >= 0]
    timed = schema.time in table
    times = schema.clock.read(table[schema.time]) if timed else data.start[person]
    step = _steps(data, person, times)
    # What stands on a first row of the outcome layout is beside no action.
    used = (step >= (timed and schema.layout == "outcome")) & (step < data.steps)
    rows = pd.DataFrame({"person": person, "step": step.astype(int), "time": times})[used]
    rows = rows.assign(cell=Column(str(name)).encode(table[name][used])).dropna().drop_duplicates()
    person, step, times, cells = (rows[column].to_numpy() for column in rows)
    for row in np.flatnonzero(rows.duplicated(["person", "time"])):
        raise DataError(
            "logging has different probabilities for "
            f"{visit_name(schema, data.ids[person[row]], times[row])}. Give one for each "
            f"decision, as {_example(data, str(name))}."
        )
    if not timed:
        return pd.DataFrame(cells, person).reindex(range(len(data))).to_numpy()
    # They are laid out as the actions were: merged within windows, and moved with the layout.
    grid = Grid(schema, data.ids, data.start, person, step, data.present, times)
    return grid.per_step(str(schema.action), cells)


def _keyed(given: pd.Series | pd.DataFrame, data: Trajectories) -> pd.DataFrame:
    """A long table with the id as a column, and the time too unless it has a value per person."""
    schema = data.schema
    table = given.to_frame(given.name or "logging") if isinstance(given, pd.Series) else given
    indexed = [key for key in (schema.id, schema.time) if key in table.index.names]
    table = with_columns(table, [*table, *indexed])
    if schema.id not in table:
        fix = (
            f"Give it the keys, as {_example(data)}."
            if _keys(data)
            else "Give the name of its column in their table."
        )
        raise DataError(
            f"logging has no {schema.id!r}, so its rows cannot be matched to the data. {fix}"
        )
    if schema.counted and not table[schema.id].is_unique:
        table = with_steps(table, schema, pd.factorize(table[schema.id])[0])
    if schema.wide and schema.time not in table:
        wide = table.set_index(schema.id)
        stages = wide.columns.astype(str).str.extract(r"(\d+)$", expand=False)
        if len(stages) and not stages.hasnans:
            wide.columns = stages.astype(int).rename(schema.time)
            return wide.melt(value_name="logging", ignore_index=False).reset_index()
    return table


def _steps(data: Trajectories, person: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The step of each row, or -1 if the person has none at that time."""
    if data.schema.clock.irregular:
        who, steps = np.nonzero(data.present)
        # Complex numbers are ordered by their real parts first: here by person, and then by time.
        visits = who + 1j * data.times[data.present]
        rows = person + 1j * times
        nearest = visits[:-1].searchsorted(rows - 1e-6j)
        return np.where(abs(visits[nearest] - rows) <= 1e-6, steps[nearest], -1)
    step, exact = data.schema.clock.count(data.start[person], times)
    return np.where(exact, step, -1)


def _check_range(probabilities: np.ndarray, data: Trajectories) -> None:
    """Refuse a propensity that is missing, or is no probability above 0."""
    bad = np.argwhere(~((probabilities > 0) & (probabilities <= 1)))
    if len(bad):
        person, step = bad[0]
        row = min(step + (data.schema.layout == "outcome"), data.steps - 1)
        where = visit_name(data.schema, data.ids[person], data.times[person, row])
        value = f"{probabilities[person, step]:g}".replace("nan", "missing")
        raise DataError(
            f"logging is {value} for {where}, and unusable for {len(bad):,} recorded actions in "
            "all. Each needs its probability, above 0 and at most 1, on the action's own row. "
            "Write 1 where there was no choice."
        )


def _check_frequencies(probabilities: np.ndarray, data: Trajectories) -> None:
    """Refuse propensities that do not fit the records, such as that of treatment, given for all.

    Whatever the previous action, those who got an action, weighted by 1 / p, are as many as those
    who could have (Horvitz and Thompson 1952).
    """
    actions = np.nan_to_num(data.schema.action_column.nearest(data.taken), nan=-1)
    person, step = cells = np.nonzero(probabilities < 1)
    taken = actions[cells][:, None] == range(len(data.schema.actions))
    before = np.where(step, actions[person, step - 1], -1)
    possible = data.choices[cells]
    for stratum in step, before:  # An action that nobody got there may not have been on offer.
        possible &= pd.DataFrame(taken).groupby(stratum).transform("any").to_numpy(bool)
    weighted = taken / probabilities[cells][:, None]
    for previous in np.unique(before):
        rows = before == previous
        implied = weighted[rows].sum(0)
        expected = possible[rows].sum(0)
        error = np.linalg.norm(weighted[rows] - possible[rows], axis=0)
        limit = np.maximum(PROPENSITY_STANDARD_ERRORS * error, PROPENSITY_GAP * expected)
        for k in np.flatnonzero(abs(implied - expected) > limit):
            raise DataError(
                f"logging does not fit the records: by its weights, {implied[k]:,.0f} decisions "
                f"could have been {plain(data.schema.actions[k])!r} where there are "
                f"{expected[k]:,}. Give the probability of the action that was taken, so 1 - p "
                "for the untreated, and 1 where an arm was just kept. If some people could not "
                "get an action, say so with allowed=."
            )
