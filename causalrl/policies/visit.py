"""What a policy is shown at one step, and what it remembers until the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data import Column, Schema, Trajectories
from causalrl.engine.prescriptions import padded
from causalrl.engine.step import follow_up
from causalrl.errors import CausalRLError, DataError

Arrays = dict[str, np.ndarray]
"""Arrays by name."""

Memory = Arrays | None
"""What a policy keeps between visits, with a row for each person. None before the first."""

Answer = tuple[np.ndarray, Memory]
"""A policy's probabilities, (row, action), and its next memory."""


def checked_memory(memory: Any, rows: int) -> Memory:
    """A memory that came from the user, as a new dict of arrays."""
    if memory is None:
        return None
    if not isinstance(memory, Mapping) or any(np.shape(x)[:1] != (rows,) for x in memory.values()):
        raise CausalRLError(
            "A memory must be None, or a dict of arrays with a row for each person."
        )
    return {key: np.asarray(array) for key, array in memory.items()}


def remembered(memory: Memory, rows: np.ndarray | None) -> Memory:
    """The memory of some of the people, given as a mask or as positions. None keeps them all."""
    if rows is None or not memory:
        return memory
    rows = np.flatnonzero(rows) if rows.dtype == bool else rows
    # In a fair state's arrays, neighbouring people lie side by side, and are kept so.
    return {k: x[rows] if x.flags.c_contiguous else x.T.take(rows, -1).T for k, x in memory.items()}


def shown_columns(schema: Schema) -> tuple[str, ...]:
    """The columns whose values a policy is shown."""
    return schema.baseline + schema.states + schema.timing


def _recode(codes: np.ndarray, old: Column, new: Column) -> np.ndarray:
    """Values that were numbered by one table's levels, numbered by another's."""
    if old.levels == new.levels:
        return codes
    distinct, places = np.unique(codes, return_inverse=True)
    return np.array([new.encode_one(label) for label in old.decode(distinct).tolist()])[places]


@dataclass(frozen=True)
class Visit:
    """People who are all at the same step of their own follow-up.

    Arrays are (row,), where a row is a person, or a person in one draw and world. Labels are level
    numbers, times are model times, and NaN is a blank.
    """

    schema: Schema
    step: int
    ids: np.ndarray
    """Repeated as often as it takes to cover the rows."""
    time: np.ndarray
    values: Arrays
    """The values of the `shown_columns`, each (person,)."""
    previous_action: np.ndarray
    passing: bool = False
    """Whether the memory goes straight on to the next step, and so may be in any form."""

    @classmethod
    def recorded(cls, data: Trajectories, people: np.ndarray, step: int) -> Visit:
        """The records at one step, of the people at these positions."""
        schema = data.schema
        values = {name: data.values[name][people] for name in schema.baseline}
        values |= {name: data.values[name][people, step] for name in schema.states + schema.timing}
        previous = np.full(len(people), np.nan)
        if step and schema.action:
            previous = data.in_force[people, step - 1]
        return cls(schema, step, data.ids[people], data.times[people, step], values, previous)

    def __len__(self) -> int:
        return len(self.time)

    @cached_property
    def shared(self) -> dict:
        """Work that several policies, shown this very history, need not repeat."""
        return {}

    @property
    def known(self) -> Arrays:
        """What a condition may read."""
        return self.schema.known_at(self.step, self.values, self.time, self.previous_action)

    @property
    def choices(self) -> np.ndarray:
        """Which actions are allowed: (row, action)."""
        return self.schema.choices(self.known).T

    @property
    def world(self) -> np.ndarray:
        """Each row's group, as a position among the worlds."""
        return self.schema.group_of(self.values)

    def take(self, rows: np.ndarray) -> Visit:
        """The visit of some of the rows."""
        values = {name: codes[rows] for name, codes in self.values.items()}
        ids = np.resize(self.ids, len(self))[rows]
        return Visit(
            self.schema, self.step, ids, self.time[rows], values, self.previous_action[rows]
        )

    def conform(self, schema: Schema) -> Visit:
        """The same visit, in the levels and the clock that a policy was trained with."""
        old = self.schema
        if schema is old or schema == old:
            return self
        if schema.clock.describe() != old.clock.describe():
            raise DataError(
                f"A step was {schema.clock.describe()} when the policy was trained, but is "
                f"{old.clock.describe()} here. Read both tables with the same step."
            )
        values = {}
        for name in shown_columns(schema):
            if name not in self.values:
                raise DataError(f"The policy reads {name!r}, which these data and model lack.")
            values[name] = _recode(self.values[name], old.columns[name], schema.columns[name])
        for name in set(old.incomplete) & set(schema.baseline) - set(schema.incomplete):
            if np.isnan(values[name]).any():
                raise DataError(
                    f"The covariate {name!r} has blanks here, and had none when the policy was "
                    "trained. Fill them in, or train it on these data."
                )
        previous = self.previous_action
        if schema.action and old.action:
            previous = _recode(previous, old.action_column, schema.action_column)
        time = self.time
        if schema.clock != old.clock:
            time = schema.clock.read(pd.Series(old.clock.instants(time), name=schema.time))
        return replace(self, schema=schema, time=time, values=values, previous_action=previous)


Ask = Callable[[Visit, Memory], tuple[Any, Memory]]
"""Gives an answer to a visit, such as probabilities by (row, action), and the next memory."""


def along_records(ask: Ask, data: Trajectories) -> Iterator[tuple[int, np.ndarray, Any, Memory]]:
    """At each step of the recorded histories: the step, who is followed, the answer, the memory."""
    memory = None
    for step, people, kept in follow_up(data.lengths):
        answer, memory = ask(Visit.recorded(data, people, step), remembered(memory, kept))
        yield step, people, answer, memory


def along_table(ask: Ask, data: Trajectories, width: int) -> np.ndarray:
    """The answers to recorded histories, (person, step, column), and 0 after follow-up ends.
    Prescriptions may need more columns than `width`."""
    table = np.zeros((*data.present.shape, width))
    for step, people, answer, _ in along_records(ask, data):
        table = padded(table, answer.shape[1])
        table[people, step, : answer.shape[1]] = answer
    return table
