"""Calling a user's rule, policy, preprocessor or score, and reading what it answers."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from traceback import walk_tb
from typing import Any

import numpy as np
import pandas as pd
from pandas.errors import UndefinedVariableError

from causalrl.data import Column
from causalrl.engine.prescriptions import from_table, prescribed
from causalrl.errors import CausalRLError, DataError, listing
from causalrl.policies.serving.request import Request
from causalrl.policies.visit import Memory, Visit, checked_memory


def _labels(column: Column, codes: np.ndarray) -> Any:
    """Level numbers as labels. Ordered text stays ordered, or `now.pain >= "mild"` would compare
    alphabetically."""
    if column.ordered and any(isinstance(level, str) for level in column.levels or ()):
        places = np.nan_to_num(codes, nan=-1).astype(int)
        return pd.Categorical.from_codes(places, column.levels, ordered=True)
    return column.decode(codes)


def reply(reader: str, step: Callable, visit: Visit, memory: Memory) -> tuple[Any, Memory]:
    """Call a user's `step` on a visit's rows, and return its answer and its next memory.

    An answer that pandas has reordered is put back in the rows' order. Reading a column that is not
    shown gives an error that says so, in which `reader` names the code.
    """
    schema = visit.schema
    clock = schema.clock
    now = pd.DataFrame(
        {
            schema.id: np.resize(visit.ids, len(visit)),
            schema.time: (clock.column if clock.visits else clock.label)(visit.time),
            **{name: _labels(schema.columns[name], codes) for name, codes in visit.values.items()},
        }
    )
    columns = list(now)
    previous_action = None
    if visit.step and schema.action:
        previous_action = pd.Series(_labels(schema.action_column, visit.previous_action))
    try:
        with Request.present().under_way():
            answer, memory = step(now, previous_action, memory)
    except (AttributeError, KeyError, UndefinedVariableError) as error:
        names = _names_sought(error, columns)
        if not names or not _looked_in(columns, error):
            raise
        fix = (
            "Check the spelling, or name the column in states= or covariates= when reading the "
            "data."
        )
        if names[0] in (schema.action, schema.last_action):
            fix = "The last action is the previous_action of a Policy's or a Preprocessor's step()."
        elif names[0] in schema.events:
            fix = (
                "That follows the decision. To use the last one, copy it into a state a row later."
            )
        raise CausalRLError(
            f"The {reader} reads {listing(names)}, but is shown only {listing(columns, 30)}. {fix}"
        ) from error
    indexed = isinstance(answer, pd.Series | pd.DataFrame)
    if indexed and answer.index.sort_values().equals(now.index):
        answer = answer.sort_index()
    return answer, checked_memory(memory, len(visit))


def _columns_of(holder: Any) -> Any:
    """The columns of a table, of one of its rows, or of the table behind `.loc`."""
    if type(holder).__module__ == "pandas.core.indexing":
        holder = holder.obj
    if isinstance(holder, pd.DataFrame | pd.Series):
        return holder.keys()
    return getattr(holder, "_fields", ()) if isinstance(holder, tuple) else ()


def _looked_in(columns: list[str], error: Exception) -> bool:
    """Whether the failed look-up was in the rows, and not in a table or a dict of the user's."""
    holders = [getattr(error, "obj", None)]
    for frame, _ in reversed(list(walk_tb(error.__traceback__))):
        if not frame.f_globals.get("__name__", "").startswith("pandas."):
            break
        holders.append(frame.f_locals.get("self"))
    return any(set(columns).issubset(_columns_of(holder)) for holder in holders)


def _names_sought(error: Exception, columns: list[str]) -> list[str]:
    """The names that were not found. For several, pandas gives a sentence that quotes them."""
    said = error.name if isinstance(error, AttributeError) else next(iter(error.args), None)
    if not isinstance(said, str):
        return []
    quoted = re.findall(r"'([^']*)'", said.partition("dtype=")[0])
    return [name for name in quoted or [said] if name not in columns]


def are_probabilities(table: np.ndarray) -> bool:
    """Whether each row of a (row, action) table is a distribution, up to rounding."""
    return table.min() >= 0 and abs(table.sum(1) - 1).max() <= 1e-5


def _as_actions(answer: Any, visit: Visit) -> Any:
    """An answer with an entry for each row. Treatments that are given together may come as a
    column for each, or as a tuple of such columns."""
    schema = visit.schema
    names = schema.treatments
    if names and isinstance(answer, pd.DataFrame | Mapping) and set(answer) == set(names):
        answer = tuple(answer[name] for name in names)
    if names and isinstance(answer, tuple) and len(answer) == len(names):
        parts = (np.broadcast_to(np.asarray(part, object), len(visit)) for part in answer)
        answer = list(zip(*parts, strict=True))
    if names and isinstance(answer, list) and all(isinstance(row, tuple) for row in answer):
        return pd.Series(answer)
    return [answer] * len(visit) if np.ndim(answer) == 0 else answer


def probabilities_of(answer: Any, visit: Visit) -> np.ndarray:
    """A user's labels or probabilities as (row, action), or their doses as prescriptions. Anything
    else that could pass for a decision is refused."""
    schema = visit.schema
    answer = _as_actions(answer, visit)
    if len(answer) != len(visit):
        raise CausalRLError(f"The policy gave {len(answer)} answers for {len(visit)} rows.")
    labels = getattr(answer, "columns", schema.actions) if np.ndim(answer) == 2 else answer
    try:
        labels = labels.tolist() if isinstance(labels, pd.MultiIndex) else labels
        codes = schema.action_column.encode(pd.Series(labels, name=schema.action))
    except DataError as error:
        wanted = "doses" if schema.dosed else f"the actions {listing(schema.actions)}"
        raise CausalRLError(f"The policy must answer with {wanted}. {error}") from error
    if schema.dosed and np.asarray(labels).dtype == bool:
        raise CausalRLError(
            f"The policy answered True or False, but {schema.action!r} is numeric. Return doses, "
            "as in np.where(now.pain > 5, 20, 0)."
        )
    if np.isnan(codes).any():
        raise CausalRLError(
            "The policy gave no action for some rows. If a state can be missing, say what to do "
            "then, for instance with fillna."
        )
    if np.ndim(answer) == 1:
        return prescribed(codes[:, None]) if schema.dosed else schema.action_column.spread(codes)
    table = np.asarray(answer, float)
    if table.shape[1] != len(codes) or not are_probabilities(table):
        raise CausalRLError(
            f"The policy's probabilities need a column for each of {listing(schema.actions)}, no "
            "negative or missing number, and rows that sum to 1."
        )
    if schema.dosed:
        return from_table(table[:, codes.argsort()], np.sort(codes))
    return table @ schema.action_column.spread(codes)
