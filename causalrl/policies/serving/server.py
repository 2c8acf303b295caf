"""One decision for one person, with a memory that fits in a JSON record."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data import Schema, Trajectories
from causalrl.errors import DataError, listing
from causalrl.policies.serving.batch import long_rows
from causalrl.policies.serving.gaps import Ask, Gap, actions_around, catch_up
from causalrl.policies.serving.gate import Gate
from causalrl.policies.serving.observations import history_with, id_text, stages_in, values_in
from causalrl.policies.serving.request import Request
from causalrl.policies.visit import Memory, Visit, along_records

UNSAID: Any = ...

MEMORY_VERSION = 1
"""That of the record which `decide` returns. One that has no version is of the first."""

_NO_ACTION = "Give previous_action: the one really taken, or None if nobody knows."


@dataclass(frozen=True)
class Decision:
    """An action, the probabilities that it was drawn from, and what to pass in next time.

    At a visit with no decision, the action is None and there are no probabilities.
    """

    action: Any
    probabilities: dict[Any, float]
    memory: dict[str, Any]


@dataclass(frozen=True)
class Server:
    """A policy as it is served."""

    gate: Gate
    mark: str
    """What tells the policy's memories from another's."""
    ask: Ask

    @property
    def schema(self) -> Schema:
        return self.gate.schema

    def answer(
        self, visit: Visit, gap: Gap, memory: Memory, request: Request
    ) -> tuple[Visit, np.ndarray, Memory]:
        """Check and answer a visit that comes a `gap` after the one in the memory."""
        self.gate.admit(visit, request)
        with request.under_way():
            visit, probabilities, after = catch_up(
                self.ask, visit, gap, memory, remembers=self.gate.remembers
            )
        if self.gate.steady and visit.step and memory is None and after:
            raise DataError(
                "This memory has lost its arrays. Store it whole, or rebuild it with past=."
            )
        return visit, probabilities, after

    def decide(
        self,
        observation: Mapping[str, Any],
        memory: Mapping[str, Any] | None,
        previous_action: Any,
        past: pd.DataFrame | Trajectories | None,
        request: Request,
        seed: int | None,
    ) -> Decision:
        """`Policy.decide`."""
        schema = self.schema
        observation, earlier = stages_in(observation, schema)
        if earlier is not None and len(earlier):
            if memory is None and past is None:
                past = earlier
            elif previous_action is UNSAID or previous_action is None:
                previous_action = earlier.iloc[-1].get(schema.action, previous_action)
        if past is not None and len(past):
            found = self._recalled(observation, long_rows(past, schema), previous_action, request)
        elif memory is not None:
            found = self._resumed(observation, memory, previous_action, request)
        else:
            found = self._begun(observation, previous_action, request)
        visit, (probabilities,), arrays = found
        if visit.actionless[0]:
            return Decision(None, {}, self._record(visit, arrays))
        return _drawn(schema, probabilities, self._record(visit, arrays), seed)

    def _begun(
        self, observation: Mapping[str, Any], previous_action: Any, request: Request
    ) -> tuple[Visit, np.ndarray, Memory]:
        """The answer at a first visit."""
        schema = self.schema
        visit = self._visit(observation, previous_action, 0.0).after(None)[0]
        on_row = self._action(None)
        with suppress(DataError):  # A first row may hold a placeholder, such as "baseline".
            on_row = self._action_on(observation)
        request = replace(
            request,
            untimed=schema.counted and schema.time not in observation,
            bare=previous_action is UNSAID,
            doubt="" if np.isnan(on_row[0]) else "the row holds an action that led to it",
        )
        self.gate.admit(visit, request)
        visit = replace(visit, previous_action=self._action(None))
        with request.under_way():
            return visit, *self.ask(visit, None)

    def _resumed(
        self,
        observation: Mapping[str, Any],
        memory: Mapping[str, Any],
        previous_action: Any,
        request: Request,
    ) -> tuple[Visit, np.ndarray, Memory]:
        """The answer at a later visit, from the last one's memory."""
        schema = self.schema
        self._check_memory(memory, observation)
        # A table may hold the attributes on a person's first row alone. An id shows whose they are.
        named = None not in (memory["id"], observation.get(schema.id))
        fixed = memory["baseline"] if named else {}
        visit = self._visit(observation, previous_action, memory["time"] + schema.clock.step, fixed)
        baseline = self._baseline(visit)
        if changed := [name for name, x in baseline.items() if memory["baseline"].get(name) != x]:
            raise DataError(
                f"{listing(changed)} differs from this person's earlier visits. Is it the right "
                "memory?"
            )
        decided = schema.decides_at(memory["step"])
        if decided and previous_action is UNSAID and not self._holds_action(observation):
            raise DataError(_NO_ACTION)
        visit, (steps,) = visit.after(np.array([memory["time"]]))
        visit = replace(visit, step=memory["step"] + int(steps))
        arrays = {key: np.array([x]) for key, x in memory["arrays"].items()} or None
        standing = np.array([memory.get("standing")], float)
        gap = Gap(int(steps), self._action_on(observation), standing)
        return self.answer(visit, gap, arrays, request)

    def _recalled(
        self,
        observation: Mapping[str, Any],
        past: pd.DataFrame,
        previous_action: Any,
        request: Request,
    ) -> tuple[Visit, np.ndarray, Memory]:
        """The answer at a later visit, as a table of the past rows and this one would get it."""
        schema = self.schema
        action = str(schema.action)
        recorded = self._holds_action(observation) or (
            schema.layout != "outcome" and action in past
        )
        if previous_action is UNSAID and not recorded:
            raise DataError(_NO_ACTION)
        data = history_with(observation, past, schema)
        given = self._action(previous_action)
        if data.steps > 1 and not np.isnan(given[0]):
            last = np.flatnonzero(data.present[0])[-2]
            on_row = self._action_on(observation)
            taken = data.values[action].copy()
            followed = actions_around(schema, data.steps - 1 - last, given, on_row)[0]
            taken[:, last] = np.where(np.isnan(followed), taken[:, last], followed)
            data = replace(data, values={**data.values, action: taken})
        request = self.gate.admit_records(data, request, deciding=True)
        with request.under_way():
            ((step, people, probabilities, arrays),) = deque(
                along_records(self.ask, data), maxlen=1
            )
        return Visit.recorded(data, people, step), probabilities, arrays

    def _action(self, label: Any) -> np.ndarray:
        column = self.schema.action_column
        return np.array([np.nan if label is UNSAID else column.encode_one(label)])

    def _holds_action(self, observation: Mapping[str, Any]) -> bool:
        """Whether the row has the action that led to it, as one in the outcome layout does."""
        return self.schema.layout == "outcome" and self.schema.action in observation

    def _action_on(self, observation: Mapping[str, Any]) -> np.ndarray:
        held = self._holds_action(observation)
        return self._action(observation[str(self.schema.action)] if held else UNSAID)

    def _visit(
        self,
        observation: Mapping[str, Any],
        previous_action: Any,
        count: float,
        fixed: Mapping[str, float] | None = None,
    ) -> Visit:
        """`count` is the time if training had none, and `fixed` fills a blank baseline."""
        schema = self.schema
        values = values_in(observation, schema, fixed or {})
        if schema.has_time and schema.time in observation:
            time = schema.clock.read_one(observation[schema.time])
        elif schema.has_time and not schema.counted:
            raise DataError(f"The observation lacks its time, {schema.time!r}.")
        else:
            time = float(count) * schema.counted
        person = np.array([observation.get(schema.id)])
        return Visit(schema, 0, person, np.array([time]), values, self._action(previous_action))

    def _baseline(self, visit: Visit) -> dict[str, float]:
        return {name: float(visit.values[name][0]) for name in self.schema.baseline}

    def _record(self, visit: Visit, arrays: Memory) -> dict[str, Any]:
        """The memory after one person's visit, as plain JSON values."""
        record = {
            "version": MEMORY_VERSION,
            "policy": self.mark,
            "id": id_text(visit.ids.tolist()[0]),
            "baseline": self._baseline(visit),
            "step": visit.step,
            "time": float(visit.time[0]),
            "arrays": {
                key: x[0].tolist() if x.ndim > 1 else x.tolist()[0]
                for key, x in (arrays or {}).items()
            },
        }
        if self.schema.decides:
            action = float(visit.previous_action[0])
            record["standing"] = None if np.isnan(action) else action
        return record

    def _check_memory(self, memory: Mapping[str, Any], observation: Mapping[str, Any]) -> None:
        keys = {"policy", "id", "baseline", "step", "time", "arrays"}
        keys |= {"standing"} if self.schema.decides else set()
        if not isinstance(memory, Mapping) or not keys <= set(memory):
            raise DataError(
                "This is not a memory from `decide`. Pass the last decision's `memory`."
            )
        if (version := memory.get("version", 1)) != MEMORY_VERSION:
            raise DataError(
                f"This memory has version {version!r}, and this release reads {MEMORY_VERSION}. "
                "Upgrade causalrl-scm, or give the person's earlier rows as past=."
            )
        if memory["policy"] != self.mark:
            raise DataError(
                "This memory comes from another policy. Give the person's earlier rows as past=."
            )
        person = id_text(observation.get(self.schema.id))
        if None not in (memory["id"], person) and memory["id"] != person:
            raise DataError(f"This is the memory of person {memory['id']}, not of {person}.")


def _drawn(
    schema: Schema, probabilities: np.ndarray, memory: dict[str, Any], seed: int | None
) -> Decision:
    chosen = int(probabilities.argmax())
    if probabilities[chosen] < 1:
        rng = np.random.default_rng(seed)
        chosen = rng.choice(len(probabilities), p=probabilities / probabilities.sum())
    by_action = dict(zip(schema.actions, probabilities.tolist(), strict=True))
    return Decision(schema.actions[chosen], by_action, memory)
