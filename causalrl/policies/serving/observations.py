"""Reading the one row that `decide` is given, in any layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data import Schema, Trajectories, histories
from causalrl.data.ingest.grid import time_name, with_columns
from causalrl.data.ingest.wide import as_long, numbered
from causalrl.errors import DataError, listing


def id_text(person: Any) -> str | None:
    """An id as a memory holds it. A row of numbers turns the id 7 into 7.0."""
    return None if person is None else str(person).removesuffix(".0")


def _require_columns(observation: Mapping[str, Any], names: list[str]) -> None:
    if absent := [name for name in names if name not in observation]:
        raise DataError(f"The observation lacks {listing(absent)}. Give None for a missing state.")


def _constant_states(schema: Schema) -> list[str]:
    """Those that exist at every stage. The others may be left out of a row."""
    return [name for name in schema.states if name not in schema.stages]


def values_in(
    observation: Mapping[str, Any], schema: Schema, fixed: Mapping[str, float]
) -> dict[str, np.ndarray]:
    """The attributes, covariates and states as numbers, with `fixed` ones in place of blanks."""
    _require_columns(observation, [*schema.baseline, *_constant_states(schema)])
    values = {}
    for name in (*schema.baseline, *schema.states):
        value = schema.columns[name].encode_one(observation.get(name))
        values[name] = np.array([fixed.get(name, value) if np.isnan(value) else value])
    if blank := [name for name in schema.baseline if np.isnan(values[name][0])]:
        raise DataError(f"{listing(blank)} is blank. Attributes and covariates must be known.")
    return values


def stages_in(
    observation: Mapping[str, Any], schema: Schema
) -> tuple[Mapping[str, Any], pd.DataFrame | None]:
    """The row to decide on and, if the observation is a wide row, those of its earlier stages.

    That is the stage which the row names, or else the last that it has reached.
    """
    if isinstance(observation, pd.DataFrame) or not hasattr(observation, "keys"):
        raise DataError(
            f"The observation must map columns to one person's values, and not be a "
            f"{type(observation).__name__}. For a table, use action_probabilities."
        )
    observation = dict(observation)
    if not schema.wide or not numbered(list(observation), schema):
        return observation, None
    rows = as_long(pd.DataFrame([observation]), schema)
    if schema.id in schema.made:
        rows[schema.id] = observation.get(schema.id, 0)
    if schema.time in observation:
        stage = schema.clock.read_one(observation[schema.time])
        if stage not in rows[schema.time].tolist():
            raise DataError(f"The observation has no values for {schema.time} {stage:g}.")
        rows = rows[rows[schema.time] <= stage]
    return rows.to_dict("records")[-1], rows[:-1]


def history_with(
    observation: Mapping[str, Any], past: pd.DataFrame, schema: Schema
) -> Trajectories:
    """One person's `past` rows and the one that follows them, read as a single table."""
    _require_columns(observation, _constant_states(schema))
    acted = [str(schema.action)] * (len(past) > 1)
    needed = [*schema.key_columns, *schema.baseline, *_constant_states(schema), *acted]
    past = with_columns(past, needed)
    row = dict.fromkeys([*schema.states, str(schema.action)]) | dict(observation)
    people = past[schema.id].nunique() if schema.has_id else len(past)
    if people > 1 or not schema.has_time:
        raise DataError(f"past= must hold one person's rows, but holds {people:,} people's.")
    if schema.has_id:
        person = past[schema.id].iloc[0]
        named = id_text(row.get(schema.id))
        if schema.id not in schema.made and named not in (None, id_text(person)):
            raise DataError(f"past= holds the rows of person {id_text(person)}, not of {named}.")
        row[schema.id] = person
    if schema.counted:
        if schema.time not in past:
            past = past.assign(**{schema.time: np.arange(len(past)) * schema.clock.step})
        row.setdefault(schema.time, past[schema.time].max() + schema.clock.step)
    if schema.time not in row:
        raise DataError(f"The observation lacks its time, {schema.time!r}.")
    last = schema.clock.read(past[schema.time]).max()
    if (time := schema.clock.read_one(row[schema.time])) <= last:
        raise DataError(
            f"past= runs to {schema.time} {time_name(schema, last)}, and the observation is at "
            f"{time_name(schema, time)}. Give only the rows that come before it."
        )
    return histories(pd.DataFrame([*past.to_dict("records"), row]), schema)[0]
