"""The stepper, which carries a policy's memory from one visit to the next, and its two uses on
tables: a learnt policy's `step`, and `action_probabilities`."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.names import apart
from causalrl.data import Schema, Trajectories, histories
from causalrl.data.column import as_marks
from causalrl.data.ingest.tidying import as_visits
from causalrl.data.limits import STEPS
from causalrl.data.treatments import combined
from causalrl.engine.prescriptions import padded, to_table
from causalrl.errors import DataError, listing
from causalrl.policies.serving.gate import Gate
from causalrl.policies.serving.request import Request
from causalrl.policies.visit import (
    Arrays,
    Ask,
    Memory,
    Visit,
    along_table,
    checked_memory,
    remembered,
)

Answered = tuple[Visit, np.ndarray, Memory]
"""A visit with the action that was in force before it, the response, and the next memory."""


def actions_around(schema: Schema, gap: int, given: np.ndarray, on_row: Any) -> tuple[Any, Any]:
    """The action that followed the last visit, and the one just before a visit `gap` steps later.

    The caller has `given` the first. In the outcome layout the second is `on_row`, and where it
    is recorded it counts alone, as it does in a table. All are level numbers by person, or NaN.
    """
    blank = np.isnan(on_row)
    if gap > 1:
        return np.where(blank, given, np.nan), on_row
    for row in np.flatnonzero(abs(given - on_row) > 0):
        said, shown = schema.action_column.decode([given[row], on_row[row]])
        raise DataError(
            f"previous_action is {listing([said])}, but the row's {schema.action!r} is "
            f"{listing([shown])}. In the outcome layout they are the same action. Correct one."
        )
    taken = np.where(blank, given, on_row)
    return taken, taken


def action_in(rows: pd.DataFrame, schema: Schema) -> np.ndarray:
    """The level number or the dose that each of some rows holds. Without its columns, NaN."""
    if not set(schema.action_names) <= set(rows):
        return np.full(len(rows), np.nan)
    cells = [schema.columns[name].encode(rows[name]) for name in schema.action_names]
    return combined(schema, cells) if schema.treatments else cells[0]


def probability_table(responses: np.ndarray, index: pd.Index, schema: Schema) -> pd.DataFrame:
    """Responses, (row, column), as a table with a column for each action.

    A dose between two candidates is shared between them. If any lies beyond them all, the furthest
    gets a column too, so that each row's mean is its own.
    """
    column = schema.action_column
    if schema.dosed:
        given = np.r_[responses[:, ::2][responses[:, 1::2] > 0], column.values]
        column = replace(column, marks=as_marks([given.min(), *column.marks, given.max()]))
        responses = to_table(responses, column.values)
    if schema.treatments:
        labels = pd.MultiIndex.from_tuples(column.options, names=schema.treatments)
        return pd.DataFrame(responses, index, labels)
    return pd.DataFrame(responses, index, list(column.options))


@dataclass
class Stepper:
    """A policy, as it serves one request."""

    schema: Schema
    gate: Gate
    mark: str
    """What tells the policy's memories from another's."""
    ask: Ask
    request: Request

    def advance(
        self,
        visit: Visit,
        memory: Memory = None,
        gap: int = 1,
        on_row: Any = np.nan,
        standing: Any = np.nan,
    ) -> Answered:
        """Check and answer a visit, after taking the memory through the steps that were skipped.

        Args:
            visit: People at one step, whose `previous_action` followed their last visit.
            memory: The policy's arrays after that visit, or None at a first one.
            gap: The steps since then. Those in between are shown with blank states, unless the
                policy has no use for the past.
            on_row: The action on this visit's row in the outcome layout: (person,).
            standing: The action that was in force before the last visit: (person,).
        """
        schema = self.schema
        self.gate.admit(visit, self.request)
        blank = np.full(len(visit), np.nan)
        unseen = visit.values | dict.fromkeys(schema.states, blank)
        first, last = actions_around(schema, gap, visit.previous_action, on_row)
        start = visit.step - gap + 1
        taken = {start: first, visit.step: last}
        after = memory
        with self.request.under_way():
            for step in range(start, visit.step + 1):
                if step == 0 or schema.decides_at(step - 1):
                    standing = taken.get(step, blank)
                early = visit.step - step
                if early and self.gate.remembers:
                    time = visit.time - early * schema.clock.step
                    _, after = self.ask(
                        Visit(schema, step, visit.ids, time, unseen, standing), after
                    )
            visit = replace(visit, previous_action=standing)
            probabilities, after = self.ask(visit, after)
        if self.gate.steady and visit.step and memory is None and after:
            raise DataError(
                "This memory has lost its arrays. Store it whole, or rebuild it with past=."
            )
        return visit, probabilities, after

    def since(self, visit: Visit, before: np.ndarray) -> tuple[Visit, np.ndarray]:
        """Place a visit after the last one, which was at the model times `before`.

        Returns it with any elapsed time among its values and its time moved to its window, and
        how many steps later it comes: (person,).
        """
        clock = self.schema.clock
        time = visit.time
        gaps, valid = clock.count(before, time)
        when = f"a whole number of steps ({clock.describe()}) after the last, and within {STEPS:,}"
        if clock.irregular:
            gaps = np.ones(len(visit))
            valid = time > before
            when = "after the last"
        elif clock.window:
            when = f"in a later window than the last, and within {STEPS:,} of them"
        for row in np.flatnonzero(~valid | (gaps < 1) | (gaps > STEPS)):
            last, this = clock.label([before[row], time[row]])
            problem = (
                f"The last visit was at {last} and this one is at {this}. A visit must come {when}."
            )
            if clock.window and gaps[row] == 0:
                problem += (
                    " To merge two in one window, give decide() the person's earlier rows as past=."
                )
            raise DataError(problem)
        values = visit.values | dict.fromkeys(self.schema.timing, (time - before).round(10))
        if clock.window:
            time = before + gaps * clock.step
        return replace(visit, time=time, values=values), gaps.astype(int)

    def as_visit(
        self, ids: np.ndarray, time: np.ndarray, values: Arrays, previous: np.ndarray
    ) -> Visit:
        """Rows that were just read, as a visit at step 0, with no time elapsed yet."""
        needed = [name for name in self.schema.baseline if name not in self.schema.incomplete]
        blank = [name for name in needed if np.isnan(values[name]).any()]
        if blank:
            raise DataError(
                f"{listing(blank)} is blank. Attributes and covariates must be known, unless a "
                "covariate had blanks in training too."
            )
        values |= dict.fromkeys(self.schema.timing, time * np.nan)
        return Visit(self.schema, 0, ids, time, values, previous)

    def _read(self, now: pd.DataFrame, previous_action: pd.Series | None) -> Visit:
        """The arguments of `Policy.step`, as a first visit."""
        schema = self.schema
        names = schema.baseline + schema.states
        absent = [x for x in (*names, *schema.key_columns) if x not in (*now, schema.id)]
        if absent:
            raise DataError(f"The rows lack {listing(absent)}. Leave a missing state blank.")
        values = {name: schema.columns[name].encode(now[name]) for name in names}
        time = schema.clock.read(now[schema.time]) if schema.time in now else np.zeros(len(now))
        previous = np.full(len(now), np.nan)
        if previous_action is not None:
            previous = schema.action_column.encode(previous_action)
        if len(previous) != len(now):
            raise DataError(f"previous_action needs one action for each of {len(now)} rows.")
        return self.as_visit(np.asarray(now.get(schema.id, [None])), time, values, previous)

    def step(
        self, now: pd.DataFrame, previous_action: pd.Series | None, memory: Memory
    ) -> tuple[pd.DataFrame, Memory]:
        """A learnt policy's `step`: one visit for many people, who may be at different steps.

        Beside the policy's own arrays, the memory has each row's `step`, `time` and `group`, a
        mark of the `policy`, and the `standing` action if some stages have no decision. All are
        numbers, so that a wrapper can treat the whole memory alike.
        """
        schema = self.schema
        visit = self._read(now, previous_action)
        count = len(now)
        memory = checked_memory(memory, count)
        owner = {"policy": np.full(count, zlib.crc32(self.mark.encode())), "group": visit.world}
        steps = np.zeros(count, int)
        gaps = steps + 1
        on_row = standing = np.full(count, np.nan)
        # A state may have the name of one of the memory's own keys, and is then kept apart.
        reserved = ["step", "time", *owner, *(["standing"] if schema.decides else [])]
        stored_as = {key: apart(key, {key, *schema.columns}) for key in reserved}
        if memory is not None:
            if {"step", "time", *owner} - memory.keys():
                raise DataError(
                    "This is not a memory from this policy's `step`. Pass the last one."
                )
            if (memory.pop("policy") != owner["policy"]).any():
                raise DataError("This memory comes from another policy. Keep one for each policy.")
            strangers = np.flatnonzero(memory.pop("group") != owner["group"]).tolist()
            if strangers:
                raise DataError(
                    f"The rows {listing(strangers, 3)} are of another group than their memory. "
                    "Give `now` and the memory's arrays the same people, in the same order."
                )
            before = memory.pop("time")
            if schema.counted and schema.time not in now:
                visit = replace(visit, time=before + schema.clock.step)
            visit, gaps = self.since(visit, before)
            steps = memory.pop("step") + gaps
            if schema.decides:
                standing = memory.pop("standing")
            if schema.layout == "outcome":
                on_row = action_in(now, schema)
            memory |= {key: memory.pop(kept) for key, kept in stored_as.items() if kept in memory}

        table = np.zeros((count, 2 if schema.dosed else len(schema.actions)))
        after: Arrays = {}
        for (step, gap), rows in pd.Series(steps).groupby([steps, gaps]).indices.items():
            cohort = replace(visit.take(rows), step=int(step))
            cohort, responses, arrays = self.advance(
                cohort, remembered(memory, rows) or None, gap, on_row[rows], standing[rows]
            )
            table = padded(table, responses.shape[1])
            table[rows] = padded(responses, table.shape[1])
            arrays = {stored_as.get(key, key): array for key, array in (arrays or {}).items()}
            if schema.decides:
                arrays["standing"] = cohort.previous_action
            for key, array in arrays.items():
                after.setdefault(key, np.zeros((count, *array.shape[1:]), array.dtype))[rows] = (
                    array
                )
        after.update(owner, step=steps, time=visit.time)
        return probability_table(table, now.index, schema), after

    def long_rows(self, frame: pd.DataFrame | Trajectories) -> pd.DataFrame:
        """Histories in any layout, as a row for each person and visit."""
        if isinstance(frame, Trajectories):
            frame = frame.to_frame(self.schema.layout)
        return as_visits(frame, self.schema)

    def table(self, frame: pd.DataFrame | Trajectories) -> pd.DataFrame:
        """`Policy.action_probabilities`: the answer to each row of people's whole histories."""
        schema = self.schema
        frame = self.long_rows(frame)
        data, person, step = histories(frame, schema)
        untimed = schema.counted and schema.time not in (*frame, *frame.index.names)
        with self.gate.admit_records(data, replace(self.request, untimed=untimed)).under_way():
            table = along_table(self.ask, data, 0)
        keys = {
            schema.id: data.ids[person],
            schema.time: schema.clock.label(data.times[person, step]),
        }
        keys |= {name: frame[name].array for name in keys if name in frame}
        index = pd.MultiIndex.from_arrays(list(keys.values()), names=list(keys))
        return probability_table(table[person, step], index, schema)
