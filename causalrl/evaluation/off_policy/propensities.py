"""Known propensities, as a trial has them: the chance that each recorded action had."""

from __future__ import annotations

import re
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data import Column, Trajectories
from causalrl.data.cells import plain
from causalrl.data.ingest.grid import Grid, visit_name, with_columns
from causalrl.data.ingest.row_order import with_steps
from causalrl.errors import CausalRLError, DataError, listing

_STANDARD_ERRORS, _GAP = 5, 0.15


def known_propensities(given: Any, data: Trajectories) -> np.ndarray:
    """(person, step), from `off_policy_value`'s `logging`. It is 1 where no action is recorded."""
    if isinstance(given, str):
        probabilities = _from_column(given, data)
    elif isinstance(given, pd.Series | pd.DataFrame):
        probabilities = _from_table(given, data)
    elif isinstance(given, Real | np.ndarray | list | tuple) and not isinstance(given, bool):
        probabilities = _from_array(given, data)
    else:
        raise CausalRLError(
            "logging must be a Policy, or the probability of each recorded action: a column's "
            f"name, a table such as {_example(data)}, an array or one number. It is a "
            f"{type(given).__name__}." + " Wrap a function in causalrl.Rule." * callable(given)
        )
    recorded = data.decided & ~np.isnan(data.taken)
    probabilities = np.where(recorded, probabilities, 1.0)
    _check_range(probabilities, data)
    _check_frequencies(probabilities, recorded, data)
    return probabilities


def without_column(data: Trajectories, name: str) -> Trajectories:
    """The chance of the action that was taken gives that action away, so no regression may read it
    as if it were known beforehand."""
    hidden = {name: np.zeros_like(data.values[name])} if name in data.values else {}
    return replace(data, values={**data.values, **hidden})


def _keys(data: Trajectories) -> list[str]:
    """The columns of the user's own table that tell its rows apart."""
    schema = data.schema
    made = {*schema.made, *[schema.time] * schema.wide}
    return [name for name in schema.key_columns if name not in made]


def _example(data: Trajectories, name: str = "p") -> str:
    if data.schema.id not in _keys(data):
        return f"logging={name!r}"
    columns = [f"{name}1", f"{name}2"] if data.schema.wide else [name]
    return f"logging=frame[{[*_keys(data), *columns]}]"


def _from_column(name: str, data: Trajectories) -> np.ndarray:
    schema = data.schema
    if name not in {*schema.states, *schema.covariates} - {schema.reward}:
        table = data._unnamed(name) if data._unnamed and name not in schema.columns else None
        if table is None:
            raise DataError(
                f"The data's table had no column {name!r} of probabilities, which are numbers "
                f"above 0 and at most 1. Check the name."
                + f" Or give {_example(data, name)}."
                * (schema.id in _keys(data))
            )
        return _from_table(table, data)
    codes = data.values[name]
    labels = pd.Series(schema.columns[name].decode(codes.ravel()), name=name)
    cells = Column(name).encode(labels).reshape(len(data), -1)
    if codes.ndim == 2 and schema.layout == "outcome":  # A row's action came before its state.
        return np.c_[cells[:, 1:], np.full(len(data), np.nan)]
    return cells


def _from_array(given: Any, data: Trajectories) -> np.ndarray:
    try:
        cells: np.ndarray = np.ma.filled(np.ma.asarray(given, float), np.nan)
    except (TypeError, ValueError):
        raise DataError("logging must hold numbers, with as many for each person.") from None
    if cells.ndim == 0:
        return cells
    if cells.shape == (len(data),) and not data.schema.has_id:
        return cells[:, None]
    if cells.shape not in ((len(data), data.horizon), data.present.shape):
        raise DataError(
            f"An array for logging has the shape {(len(data), data.horizon)}: a row for each of "
            f"data.ids, and a column for each decision. This one has {cells.shape}. The data are "
            f"sorted, so give a column of your table with its keys, as {_example(data)}."
        )
    return np.pad(cells, [(0, 0), (0, data.steps - cells.shape[1])], constant_values=np.nan)


def _from_table(given: pd.Series | pd.DataFrame, data: Trajectories) -> np.ndarray:
    schema, table = data.schema, _keyed(given, data)
    names = [x for x in table.columns if x not in (schema.id, schema.time)]
    if len(names) != 1:
        raise DataError(
            "Beside its keys, a table for logging has one column: the probability of the action "
            f"that was taken, as in {_example(data)}. This one has {listing(names) or 'none'}."
        )
    person = pd.Index(data.ids).get_indexer(table[schema.id])
    if (person < 0).all():
        raise DataError(
            f"No {schema.id!r} in logging is in the data. It has "
            f"{listing(table[schema.id].unique().tolist(), 3)}, and the data have "
            f"{listing(data.ids.tolist(), 3)}. Write them alike."
        )
    table, person = table[person >= 0], person[person >= 0]  # The data may be a part of the table.
    timed = schema.time in table
    times = schema.clock.read(table[schema.time]) if timed else data.start[person]
    step = _steps(data, person, times)
    # What stands on a first row of the outcome layout is beside no action.
    used = (step >= (timed and schema.layout == "outcome")) & (step < data.steps)
    person, step, times = person[used], step[used].astype(int), times[used]
    cells = Column(str(names[0])).encode(table[names[0]][used])
    rows = pd.DataFrame({"person": person, "time": times, "cell": cells}).dropna().drop_duplicates()
    for row in rows.index[rows.duplicated(["person", "time"])][:1]:
        raise DataError(
            f"logging has different probabilities for "
            f"{visit_name(schema, data.ids[person[row]], times[row])}. Give one for each "
            f"decision, as {_example(data, str(names[0]))}."
        )
    kept = rows.index.to_numpy()
    if not timed:
        return pd.Series(cells[kept], person[kept]).reindex(range(len(data))).to_numpy()[:, None]
    # They are laid out as the actions were: merged within windows, and moved with the layout.
    grid = Grid(schema, data.ids, data.start, person[kept], step[kept], data.present, times[kept])
    return grid.per_step(str(schema.action), cells[kept])


def _keyed(given: pd.Series | pd.DataFrame, data: Trajectories) -> pd.DataFrame:
    """A long table with the id as a column, and the time too unless it has a value per person."""
    schema, keys = data.schema, (data.schema.id, data.schema.time)
    table = given.to_frame(given.name or "logging") if isinstance(given, pd.Series) else given
    table = with_columns(table, [*table.columns, *(x for x in keys if x in table.index.names)])
    if schema.id not in table:
        fix = f"Give it the keys, as {_example(data)}."
        raise DataError(
            f"logging has no {schema.id!r}, so its rows cannot be matched to the data. "
            + (fix if schema.id in _keys(data) else "Give the name of its column in their table.")
        )
    if schema.counted and table[schema.id].duplicated().any():
        table = with_steps(table, schema, pd.factorize(table[schema.id])[0])
    endings = {x: re.search(r"\d+$", str(x)) for x in table.columns if x != schema.id}
    if schema.wide and schema.time not in table and all(endings.values()):
        stages = [
            pd.DataFrame({schema.id: table[schema.id], schema.time: int(k[0]), "logging": table[x]})
            for x, k in endings.items()
            if k
        ]
        return pd.concat(stages) if stages else table
    return table


def _steps(data: Trajectories, person: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The step of each row, or -1 if the person has none at that time."""
    if not data.schema.clock.irregular:
        step, exact = data.schema.clock.count(data.start[person], times)
        return np.where(exact, step, -1)
    who, step = np.nonzero(data.present)
    visits = pd.DataFrame({"person": who, "time": data.times[who, step], "step": step})
    rows = pd.DataFrame({"person": person, "time": times}).sort_values("time")
    found = pd.merge_asof(
        rows, visits.sort_values("time"), "time", by="person", tolerance=1e-6, direction="nearest"
    )
    return found["step"].fillna(-1).set_axis(rows.index).sort_index().to_numpy()


def _check_range(probabilities: np.ndarray, data: Trajectories) -> None:
    if not (bad := np.argwhere(~((probabilities > 0) & (probabilities <= 1)))).size:
        return
    (person, step), schema = bad[0], data.schema
    row = min(step + (schema.layout == "outcome"), data.steps - 1)
    where = visit_name(schema, data.ids[person], data.times[person, row])
    found = (
        "missing" if np.isnan(probabilities[person, step]) else f"{probabilities[person, step]:g}"
    )
    raise DataError(
        f"logging is {found} for {where}, and unusable for {len(bad):,} recorded actions in all. "
        "Each needs its probability, above 0 and at most 1, on the action's own row. Write 1 where "
        "there was no choice."
    )


def _check_frequencies(probabilities: np.ndarray, recorded: np.ndarray, data: Trajectories) -> None:
    """Whatever came before, those who got an action, weighted by 1 / p, are as many as those who
    could have (Horvitz and Thompson 1952). The chance of treatment, given for everyone, fails."""
    actions = np.nan_to_num(data.taken, nan=-1).astype(int)
    person, step = np.nonzero(recorded & (probabilities < 1))
    taken = actions[person, step, None] == np.arange(len(data.schema.actions))
    before = np.where(step > 0, actions[person, step - 1], -1)
    possible = data.choices[person, step]
    for stratum in step, before:  # An action that nobody got there may not have been on offer.
        possible = possible & pd.DataFrame(taken).groupby(stratum).transform("any").to_numpy(bool)
    weighted = taken / probabilities[person, step, None]
    for rows in (before == k for k in np.unique(before)):
        found, expected = weighted[rows].sum(0), possible[rows].sum(0)
        error = np.sqrt(np.square(weighted[rows] - possible[rows]).sum(0))
        off = abs(found - expected) > np.maximum(_STANDARD_ERRORS * error, _GAP * expected)
        for k in np.flatnonzero(off)[:1]:
            raise DataError(
                f"logging does not fit the records: by its weights, {found[k]:,.0f} decisions "
                f"could have been {plain(data.schema.actions[k])!r} where there are "
                f"{expected[k]:,}. Give the probability of the action that was taken, so 1 - p "
                "for the untreated, and 1 where an arm was just kept. If some people could not "
                "get an action, say so with allowed=."
            )
