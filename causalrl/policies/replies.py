"""Calling a user's rule, policy, preprocessor or score, and reading what it answers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any

import numpy as np
import pandas as pd
from pandas.errors import UndefinedVariableError

from causalrl.data import Schema
from causalrl.errors import CausalRLError, DataError, listing
from causalrl.policies.serving.request import present_request
from causalrl.policies.visit import Visit

_QUOTED = re.compile(r"'([^']*)'")


@contextmanager
def shown_to(reader: str, visit: Visit) -> Iterator[pd.DataFrame]:
    """The visit's rows, for the user's code to read. `reader` is what an error calls that code."""
    now = visit.frame()
    columns = list(now.columns)
    try:
        with present_request().under_way():
            yield now
    except (AttributeError, KeyError, UndefinedVariableError) as error:
        if not _looked_in(columns, error) or not (names := _sought(error, columns)):
            raise
        raise CausalRLError(
            f"The {reader} reads {listing(names)}, but is shown only {listing(columns, 30)}. "
            f"{_advice(visit.schema, names[0])}"
        ) from error


def _labels(holder: Any) -> list:
    """The columns of a table, of one of its rows, or of the table behind `.loc`."""
    if type(holder).__module__ == "pandas.core.indexing":
        holder = holder.obj
    if isinstance(holder, pd.DataFrame | pd.Series):
        return list(holder.axes[-1])
    return list(getattr(holder, "_fields", ())) if isinstance(holder, tuple) else []


def _looked_in(columns: list[str], error: Exception) -> bool:
    """Whether the failed look-up was in the rows, and not in a table or a dict of the user's."""
    holders = [getattr(error, "obj", None)]
    for frame, _ in reversed(list(walk_tb(error.__traceback__))):
        if not frame.f_globals.get("__name__", "").startswith("pandas."):
            break
        holders.append(frame.f_locals.get("self"))
    return any(set(columns) <= set(_labels(holder)) for holder in holders)


def _sought(error: Exception, columns: list[str]) -> list[str]:
    """The names that were not found. For several, pandas gives a sentence that quotes them."""
    if isinstance(error, AttributeError):
        return [error.name] if error.name else []
    if not error.args or not isinstance(said := error.args[0], str):
        return []
    quoted = _QUOTED.findall(said.partition("dtype=")[0])
    return [name for name in quoted or [said] if name not in columns]


def _advice(schema: Schema, name: str) -> str:
    if name in (schema.action, schema.last_action):
        return "The last action is the previous_action of a Policy's or a Preprocessor's step()."
    if name in schema.events:
        return "That follows the decision. To use the last one, copy it into a state a row later."
    return "Check the spelling, or name the column in states= or covariates= when reading the data."


def probabilities_of(answer: Any, now: pd.DataFrame, schema: Schema) -> np.ndarray:
    """A user's answer as (row, action), refusing anything that could pass for a decision."""
    column, actions = schema.action_column, len(schema.actions)
    indexed = isinstance(answer, pd.Series | pd.DataFrame)
    if indexed and answer.index.sort_values().equals(now.index):
        answer = answer.sort_index()
    if np.ndim(answer) == 0:
        answer = [answer] * len(now)
    if len(answer) != len(now):
        raise CausalRLError(f"The policy gave {len(answer)} answers for {len(now)} rows.")
    try:
        labels = getattr(answer, "columns", schema.actions) if np.ndim(answer) == 2 else answer
        codes = column.encode(pd.Series(labels, name=column.name))
    except DataError as error:
        raise CausalRLError(
            f"The policy must answer with the actions {listing(schema.actions)}. {error}"
        ) from error
    if np.isnan(codes).any():
        raise CausalRLError(
            "The policy gave no action for some rows. If a state can be missing, say what to do "
            "then, for instance with fillna."
        )
    chosen = np.eye(actions)[codes.astype(int)]
    if np.ndim(answer) == 1:
        return chosen
    table = np.asarray(answer, float)
    if (
        table.shape[1] != len(chosen)
        or not (table >= 0).all()
        or abs(table.sum(1) - 1).max() > 1e-5
    ):
        raise CausalRLError(
            f"The policy's probabilities need a column for each of {listing(schema.actions)}, no "
            "negative or missing number, and rows that sum to 1."
        )
    return table @ chosen
