"""`Policy.decide`: one decision for one person, with a memory that fits in a JSON record."""

from __future__ import annotations

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data import Trajectories, histories
from causalrl.data.ingest.grid import time_name, with_columns
from causalrl.data.ingest.wide import as_long, numbered
from causalrl.errors import DataError, listing
from causalrl.policies.serving.stepper import Answered, Stepper, action_in, actions_around
from causalrl.policies.visit import Memory, Visit, along_records

UNSAID: Any = ...
"""A `previous_action` that was left out, which is not the same as one that nobody knows."""

MEMORY_VERSION = 1
"""The version of the record that `decide` returns. A record that has none is of the first."""

Record = Mapping[str, Any]
"""An observation by column, or a memory as `decide` returns it."""


@dataclass(frozen=True)
class Decision:
    """An action, the probabilities that it was drawn from, and what to pass in next time.

    At a visit with no decision, the action is None and there are no probabilities.
    """

    action: Any
    probabilities: dict[Any, float]
    memory: dict[str, Any]


def _or_none(value: np.ndarray) -> float | None:
    """One number as JSON holds it, which has no NaN."""
    return None if np.isnan(value.item()) else value.item()


def _id_text(person: Any) -> str | None:
    """An id as a memory holds it. A row of numbers turns the id 7 into 7.0."""
    return None if person is None else str(person).removesuffix(".0")


class Server(Stepper):
    """A stepper that also takes one person's observation, in any layout."""

    row: dict
    """The observation that is being decided on, as a row of a long table."""
    previous_action: Any
    """The label of the action that followed the last visit, None if unknown, or `UNSAID`."""

    def decide(
        self,
        observation: Record,
        memory: Record | None,
        previous_action: Any,
        past: pd.DataFrame | Trajectories | None,
        seed: int | None,
    ) -> Decision:
        """`Policy.decide`, which describes the arguments."""
        schema = self.schema
        if isinstance(observation, pd.DataFrame) or not hasattr(observation, "keys"):
            raise DataError(
                "The observation must map columns to one person's values, and not be a "
                f"{type(observation).__name__}. For a table, use action_probabilities."
            )
        self.row = dict(observation)
        if schema.wide and numbered(list(self.row), schema):
            stages = self._stages()
            *earlier, self.row = stages.to_dict("records")
            if earlier and memory is None and past is None:
                past = stages[:-1]
            elif earlier and (previous_action is UNSAID or previous_action is None):
                previous_action = self._label(earlier[-1], previous_action)
        self.previous_action = previous_action

        if past is not None and len(past):
            answered = self._from_past(self.long_rows(past))
        elif memory is not None:
            answered = self._from_memory(memory)
        else:
            answered = self._from_nothing()
        visit, (probabilities,), arrays = answered
        record = self._record(visit, arrays)
        if np.isnan(probabilities).any():
            return Decision(None, {}, record)
        by_action = dict.fromkeys(schema.actions, 0.0)
        if schema.dosed:  # A rule's dose need not be a candidate.
            for dose, probability in probabilities.reshape(-1, 2).tolist():
                if probability:
                    by_action[dose] = by_action.get(dose, 0.0) + probability
        else:
            by_action.update(zip(schema.actions, probabilities.tolist(), strict=True))
        probabilities = np.array([*by_action.values()])
        chosen = int(probabilities.argmax())
        if probabilities[chosen] < 1:
            rng = np.random.default_rng(seed)
            chosen = rng.choice(len(probabilities), p=probabilities / probabilities.sum())
        return Decision([*by_action][chosen], by_action, record)

    def _label(self, row: Record, absent: Any = None) -> Any:
        """The action that a row holds."""
        names = self.schema.action_names
        if not set(names) <= row.keys():
            return absent
        return tuple(row[name] for name in names) if self.schema.treatments else row[names[0]]

    def _from_nothing(self) -> Answered:
        """The answer at a first visit. The gate is told of any sign that it is not one."""
        request = self.request
        request.untimed = self.schema.counted and self.schema.time not in self.row
        request.bare = self.previous_action is UNSAID
        request.doubt = ""
        with suppress(DataError):  # A first row may hold a placeholder, such as "baseline".
            if not np.isnan(self._on_row()):
                request.doubt = "the row holds an action that led to it"
        return self.advance(self._visit(0.0, {}))

    def _from_memory(self, memory: Record) -> Answered:
        """The answer at a later visit, from the record of the last one."""
        schema = self.schema
        keys = {"policy", "id", "baseline", "step", "time", "arrays"}
        if schema.decides:
            keys.add("standing")
        if not isinstance(memory, Mapping) or keys - memory.keys():
            raise DataError(
                "This is not a memory from `decide`. Pass the last decision's `memory`."
            )
        version = memory.get("version", 1)
        if version != MEMORY_VERSION:
            raise DataError(
                f"This memory has version {version!r}, and this release reads {MEMORY_VERSION}. "
                "Upgrade causalrl-scm, or give the person's earlier rows as past=."
            )
        if memory["policy"] != self.mark:
            raise DataError(
                "This memory comes from another policy. Give the person's earlier rows as past=."
            )
        person = _id_text(self.row.get(schema.id))
        named = None not in (memory["id"], person)
        if named and memory["id"] != person:
            raise DataError(f"This is the memory of person {memory['id']}, not of {person}.")

        # A table may hold the attributes on a person's first row alone. An id shows whose they are.
        baseline = {name: np.nan if x is None else x for name, x in memory["baseline"].items()}
        visit = self._visit(memory["time"] + schema.clock.step, baseline if named else {})
        changed = [
            name
            for name in schema.baseline
            if not np.array_equal(visit.values[name], [baseline.get(name, np.inf)], equal_nan=True)
        ]
        if changed:
            raise DataError(
                f"{listing(changed)} differs from this person's earlier visits. Is it the right "
                "memory?"
            )
        if schema.decides_at(memory["step"]):
            self._require_action()
        visit, (gap,) = self.since(visit, np.array([memory["time"]]))
        visit = replace(visit, step=memory["step"] + int(gap))
        arrays = {key: np.array([values]) for key, values in memory["arrays"].items()}
        standing = np.array([memory.get("standing")], float)
        return self.advance(visit, arrays or None, gap, self._on_row(), standing)

    def _from_past(self, past: pd.DataFrame) -> Answered:
        """The answer at a later visit, as a table of the past rows and this one would get it."""
        schema = self.schema
        self._require_action(past)
        data = self._history(past)
        given = self._action(self.previous_action)
        if data.steps > 1 and not np.isnan(given):
            last = np.flatnonzero(data.present)[-2]
            followed, _ = actions_around(schema, data.steps - 1 - last, given, self._on_row())
            if not np.isnan(followed):
                taken = data.taken.copy()
                taken[:, last] = followed
                data = replace(data, values={**data.values, str(schema.action): taken})
        with self.gate.admit_records(data, self.request, deciding=True).under_way():
            step, people, probabilities, arrays = list(along_records(self.ask, data))[-1]
        return Visit.recorded(data, people, step), probabilities, arrays

    def _record(self, visit: Visit, arrays: Memory) -> dict[str, Any]:
        """The memory after a visit, as plain JSON values. `docs/format.md` describes it."""
        record = {
            "version": MEMORY_VERSION,
            "policy": self.mark,
            "id": _id_text(visit.ids.item()),
            "baseline": {name: _or_none(visit.values[name]) for name in self.schema.baseline},
            "step": visit.step,
            "time": float(visit.time[0]),
            "arrays": {key: array.tolist()[0] for key, array in (arrays or {}).items()},
        }
        if self.schema.decides:
            record["standing"] = _or_none(visit.previous_action)
        return record

    def _action(self, label: Any) -> np.ndarray:
        """An action's level number or dose, or NaN: (1,)."""
        if self.schema.treatments and isinstance(label, Mapping):
            label = self._label(label, label)
        if isinstance(label, tuple | list) and len(label) == len(self.schema.treatments):
            row = pd.DataFrame([label], columns=list(self.schema.treatments))
            return action_in(row, self.schema)
        return np.array(
            [np.nan if label is UNSAID else self.schema.action_column.encode_one(label)]
        )

    def _on_row(self) -> np.ndarray:
        """The action that led to the row, which one in the outcome layout may hold."""
        outcome = self.schema.layout == "outcome"
        return self._action(self._label(self.row) if outcome else None)

    def _require_action(self, past: Container[str] = ()) -> None:
        """Refuse a later visit with no word of the last action: from the caller, on the row, or
        among these columns of the past rows."""
        columns = self.row if self.schema.layout == "outcome" else past
        if self.previous_action is UNSAID and self.schema.action_names[0] not in columns:
            raise DataError("Give previous_action: the one really taken, or None if nobody knows.")

    def _required(self, *names: str) -> list[str]:
        """Check that the row has these columns, and the states that exist at every stage."""
        required = [name for name in names + self.schema.states if name not in self.schema.stages]
        absent = [name for name in required if name not in self.row]
        if absent:
            raise DataError(
                f"The observation lacks {listing(absent)}. Give None for a missing state."
            )
        return required

    def _time(self, counted: float) -> float:
        """The row's model time. If the rows' order gave the steps, it defaults to `counted`."""
        schema = self.schema
        if not schema.has_time:
            return 0.0
        if schema.time in self.row:
            return schema.clock.read_one(self.row[schema.time])
        if not schema.counted:
            raise DataError(f"The observation lacks its time, {schema.time!r}.")
        return counted

    def _visit(self, counted: float, baseline: Record) -> Visit:
        """The row as a first visit. `baseline` fills blanks, and `counted` is as in `_time`."""
        schema = self.schema
        self._required(*schema.baseline)
        values = {}
        for name in schema.baseline + schema.states:
            value = schema.columns[name].encode_one(self.row.get(name))
            values[name] = np.array([baseline.get(name, value) if np.isnan(value) else value])
        ids = np.array([self.row.get(schema.id)])
        time = np.array([self._time(counted)])
        return self.as_visit(ids, time, values, self._action(self.previous_action))

    def _stages(self) -> pd.DataFrame:
        """A wide row's stages, up to the one that it names, or else the last that it reached."""
        schema = self.schema
        stages = as_long(pd.DataFrame([self.row]), schema)
        if schema.id in schema.made:
            stages[schema.id] = self.row.get(schema.id, 0)
        if schema.time not in self.row:
            return stages
        stage = schema.clock.read_one(self.row[schema.time])
        if stage not in stages[schema.time].tolist():
            raise DataError(f"The observation has no values for {schema.time} {stage:g}.")
        return stages[stages[schema.time] <= stage]

    def _history(self, past: pd.DataFrame) -> Trajectories:
        """One person's `past` rows and the one that follows them, read as a single table."""
        schema = self.schema
        actions = schema.action_names
        needed = [*schema.key_columns, *schema.baseline, *self._required()]
        past = with_columns(past, [*needed, *actions] if len(past) > 1 else needed)
        row = dict.fromkeys([*schema.states, *actions]) | self.row
        people = past[schema.id].nunique() if schema.has_id else len(past)
        if people > 1 or not schema.has_time:
            raise DataError(f"past= must hold one person's rows, but holds {people:,} people's.")
        if schema.has_id:
            named = _id_text(row.get(schema.id))
            row[schema.id] = past[schema.id].iloc[0]
            person = _id_text(row[schema.id])
            if schema.id not in schema.made and named not in (None, person):
                raise DataError(f"past= holds the rows of person {person}, not of {named}.")
        if schema.counted and schema.time not in past:
            past = past.assign(**{schema.time: np.arange(len(past)) * schema.clock.step})
        last = schema.clock.read(past[schema.time]).max()
        time = self._time(last + schema.clock.step)
        if time <= last:
            raise DataError(
                f"past= runs to {schema.time} {time_name(schema, last)}, and the observation is at "
                f"{time_name(schema, time)}. Give only the rows that come before it."
            )
        row.setdefault(schema.time, time)
        return histories(pd.DataFrame([*past.to_dict("records"), row]), schema)[0]
