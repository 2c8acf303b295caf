"""What a policy is shown at one step, and what it remembers until the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from causalrl.data import Column, Schema, Trajectories
from causalrl.data.limits import STEPS
from causalrl.data.schema import ELAPSED, TIME
from causalrl.engine.step import follow_up
from causalrl.engine.worlds import Worlds
from causalrl.errors import CausalRLError, DataError, listing
from causalrl.model.model import Draws

Memory = dict[str, np.ndarray] | None
"""Arrays with a row for each person. None before the first step."""


Answer = TypeVar("Answer")


def checked_memory(memory: Any, rows: int) -> Memory:
    if memory is None:
        return None
    arrays = {k: np.asarray(x) for k, x in memory.items()} if isinstance(memory, Mapping) else None
    if arrays is None or any(x.shape[:1] != (rows,) for x in arrays.values()):
        raise CausalRLError(
            "A memory must be None, or a dict of arrays with a row for each person."
        )
    return arrays


def remembered(memory: Memory, rows: np.ndarray | None) -> Memory:
    """The memory of the people who are still followed."""
    if rows is None or not memory:
        return memory
    rows = np.flatnonzero(rows) if rows.dtype == bool else rows
    # In a fair state's, neighbouring people lie side by side, and are kept so.
    return {k: x[rows] if x.flags.c_contiguous else x.T.take(rows, -1).T for k, x in memory.items()}


def recode(codes: np.ndarray, old: Column, new: Column) -> np.ndarray:
    """Values that were numbered by one table's levels, numbered by another's."""
    if old.levels == new.levels:
        return codes
    distinct, where = np.unique(codes, return_inverse=True)
    return np.array([new.encode_one(label) for label in old.decode(distinct).tolist()])[where]


def _labels(column: Column, codes: np.ndarray) -> Any:
    """Ordered text stays ordered, or `now.pain >= "mild"` would compare alphabetically."""
    if not column.ordered or not any(isinstance(level, str) for level in column.levels or ()):
        return column.decode(codes)
    return pd.Categorical.from_codes(
        np.nan_to_num(codes, nan=-1).astype(int), column.levels, ordered=True
    )


@dataclass(frozen=True)
class Visit:
    """People who are all at the same step of their own follow-up. Labels are level numbers."""

    schema: Schema
    step: int
    ids: np.ndarray
    """Repeated as often as it takes to cover the rows."""
    time: np.ndarray
    values: Mapping[str, np.ndarray]
    previous_action: np.ndarray
    shared: dict[Any, Any] = field(default_factory=dict)
    """Work that several policies, shown this very history, need not repeat."""
    passing: bool = False
    """Whether the memory goes straight on to the next step, and so may be in any form."""

    @classmethod
    def recorded(cls, data: Trajectories, people: np.ndarray, step: int) -> Visit:
        schema = data.schema
        values = {name: data.values[name][people] for name in schema.baseline}
        values |= {n: data.values[n][people, step] for n in (*schema.states, *schema.timing)}
        previous = np.full(len(people), np.nan)
        if step and schema.action:
            previous = data.in_force[people, step - 1]
        return cls(schema, step, data.ids[people], data.times[people, step], values, previous)

    @classmethod
    def read(cls, schema: Schema, now: pd.DataFrame, previous_action: pd.Series | None) -> Visit:
        """The inverse of `frame` and `previous_labels`, but for the step, which is left at 0."""
        names, action = (*schema.baseline, *schema.states), schema.action_column
        timed = schema.has_time and not schema.counted
        if absent := [n for n in (*names, *[schema.time] * timed) if n not in now]:
            raise DataError(f"The rows lack {listing(absent)}. Leave a missing state blank.")
        values = {name: schema.columns[name].encode(now[name]) for name in names}
        if blank := [name for name in schema.baseline if np.isnan(values[name]).any()]:
            raise DataError(f"{listing(blank)} is blank. Attributes and covariates must be known.")
        time = schema.clock.read(now[schema.time]) if schema.time in now else np.zeros(len(now))
        previous = np.full(len(now), np.nan)
        if previous_action is not None:
            previous = action.encode(previous_action)
        if len(previous) != len(now):
            raise DataError(f"previous_action needs one action for each of {len(now)} rows.")
        ids = now[schema.id].to_numpy() if schema.id in now else np.full(len(now), None)
        return cls(schema, 0, ids, time, values, previous)

    def __len__(self) -> int:
        return len(self.time)

    @property
    def known(self) -> dict[str, np.ndarray]:
        """What a condition may read."""
        return self.schema.known_at(self.step, self.values, self.time, self.previous_action)

    @property
    def choices(self) -> np.ndarray:
        """Which actions are allowed: (row, action)."""
        return self.schema.choices(self.known).T

    @property
    def actionless(self) -> np.ndarray:
        """The rows that have no action to give: there is no decision, and no known arm is kept."""
        if self.schema.decides_at(self.step):
            return np.zeros(len(self), bool)
        return np.isnan(self.previous_action) | (not self.schema.kept)

    def after(self, before: np.ndarray | None) -> tuple[Visit, np.ndarray]:
        """The visit as it stands to the last one's time, and how many steps later it comes."""
        schema, clock = self.schema, self.schema.clock
        gaps = (
            np.ones(len(self), int) if before is None else _steps_between(schema, before, self.time)
        )
        elapsed = self.time * np.nan if before is None else (self.time - before).round(10)
        time = before + gaps * clock.step if clock.window and before is not None else self.time
        values = {**self.values, **dict.fromkeys(schema.timing, elapsed)}
        return replace(self, time=time, values=values), gaps

    @property
    def world(self) -> np.ndarray:
        world = np.zeros(len(self))
        for name, levels in zip(self.schema.sensitive, self.schema.world_shape, strict=True):
            world = world * levels + self.values[name]
        return world.astype(np.int64)

    def frame(self) -> pd.DataFrame:
        schema = self.schema
        clock = schema.clock
        columns = {
            schema.id: np.resize(self.ids, len(self)),
            schema.time: (clock.column if clock.visits else clock.label)(self.time),
        }
        return pd.DataFrame(
            columns | {n: _labels(schema.columns[n], x) for n, x in self.values.items()}
        )

    def previous_labels(self) -> pd.Series | None:
        if self.step == 0 or self.schema.action is None:
            return None
        return pd.Series(_labels(self.schema.columns[self.schema.action], self.previous_action))

    def take(self, rows: np.ndarray) -> Visit:
        values = {name: x[rows] for name, x in self.values.items()}
        ids = np.resize(self.ids, len(self))[rows]
        return Visit(
            self.schema, self.step, ids, self.time[rows], values, self.previous_action[rows]
        )

    def conform(self, schema: Schema) -> Visit:
        """The same visit, in the levels and the clock that a policy was trained with."""
        old = self.schema
        if schema is old or schema == old:
            return self
        names = (*schema.baseline, *schema.states)
        if absent := [name for name in names if name not in self.values]:
            raise DataError(f"The policy reads {absent[0]!r}, which these data and model lack.")
        if schema.clock.describe() != old.clock.describe():
            raise DataError(
                f"A step was {schema.clock.describe()} when the policy was trained, but is "
                f"{old.clock.describe()} here. Read both tables with the same step."
            )
        values = {n: recode(self.values[n], old.columns[n], schema.columns[n]) for n in names}
        values |= {name: self.values[name] for name in schema.timing}
        previous, time = self.previous_action, self.time
        if schema.action and old.action:
            previous = recode(previous, old.columns[old.action], schema.columns[schema.action])
        if schema.clock != old.clock:
            time = schema.clock.read(pd.Series(old.clock.instants(time), name=schema.time))
        return Visit(schema, self.step, self.ids, time, values, previous, passing=self.passing)


def worlds_before(visit: Visit, draws: Draws, n_others: int, *, resumed: bool) -> Worlds:
    """The visit's people, before their first step or, if `resumed`, at their last one."""
    clock = draws.model.schema.clock
    given = {name: visit.values[name] for name in draws.model.fixed}
    given[TIME] = visit.time - visit.step * clock.step
    if clock.irregular:  # Its clock runs on from the last visit.
        given[TIME] = visit.time - np.nan_to_num(visit.values[ELAPSED])
    worlds = Worlds.in_ring(draws, visit.world, given, n_others)
    if resumed:
        worlds.set_step(visit.step - 1)
    return worlds


def along_records(
    answer: Callable[[Visit, Memory], tuple[Answer, Memory]], data: Trajectories
) -> Iterator[tuple[int, np.ndarray, Answer, Memory]]:
    """At each step of the recorded histories: who is followed, the answer and the memory."""
    memory: Memory = None
    for step, people, kept in follow_up(data.lengths):
        found, memory = answer(Visit.recorded(data, people, step), remembered(memory, kept))
        yield step, people, found, memory


def _steps_between(schema: Schema, before: np.ndarray, now: np.ndarray) -> np.ndarray:
    steps, exact = schema.clock.count(before, now)
    when = (
        f"a whole number of steps ({schema.clock.describe()}) after the last, and within {STEPS:,}"
    )
    if schema.clock.irregular:
        steps, exact, when = np.ones(len(now)), now > before, "after the last"
    elif schema.clock.window:
        when = f"in a later window than the last, and within {STEPS:,} of them"
    for row in np.flatnonzero(~exact | (steps < 1) | (steps > STEPS))[:1]:
        last, this = schema.clock.label([before[row], now[row]])
        fix = ""
        if schema.clock.window and steps[row] == 0:
            fix = " To merge two in one window, give decide() the person's earlier rows as past=."
        raise DataError(
            f"The last visit was at {last} and this one is at {this}. A visit must come {when}."
            + fix
        )
    return steps.astype(int)
