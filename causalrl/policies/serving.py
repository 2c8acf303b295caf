"""One decision for one person, with a memory that fits in a JSON record."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from causalrl.data import Schema, Trajectories
from causalrl.errors import DataError, listing
from causalrl.policies.visit import Memory, Visit

UNSAID: Any = ...


@dataclass(frozen=True)
class Decision:
    """An action, the probabilities that it was drawn from, and what to pass in next time."""

    action: Any
    probabilities: dict[Any, float]
    memory: dict[str, Any]


def _read(schema: Schema, observation: Mapping[str, Any]) -> dict[str, float]:
    names = (*schema.baseline, *schema.states)
    observation = {**dict.fromkeys(set(schema.stages) & set(schema.states)), **observation}
    if absent := [name for name in names if name not in observation]:
        raise DataError(f"The observation lacks {listing(absent)}. Give None for a missing state.")
    values = {name: schema.columns[name].encode_one(observation[name]) for name in names}
    if blank := [name for name in schema.baseline if np.isnan(values[name])]:
        raise DataError(f"{listing(blank)} is blank. Attributes and covariates must be known.")
    return values


def _owner(mark: str, visit: Visit) -> dict[str, Any]:
    person = visit.ids.tolist()[0]
    return {
        "policy": mark,
        "id": None if person is None else str(person).removesuffix(".0"),
        "baseline": {name: float(visit.values[name][0]) for name in visit.schema.baseline},
    }


def record_of(mark: str, visit: Visit, arrays: Memory) -> dict[str, Any]:
    """The memory after one person's visit, as plain JSON values."""
    stored = {
        key: x[0].tolist() if x.ndim > 1 else x.tolist()[0] for key, x in (arrays or {}).items()
    }
    when = {"step": visit.step, "time": float(visit.time[0])}
    return _owner(mark, visit) | when | {"arrays": stored}


def _check(memory: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    if not isinstance(memory, Mapping) or not {*expected, "step", "time", "arrays"} <= set(memory):
        raise DataError("This is not a memory from `decide`. Pass the last decision's `memory`.")
    if memory["policy"] != expected["policy"]:
        raise DataError(
            "This memory comes from another policy. Give the person's earlier rows as past=."
        )
    if None not in (memory["id"], expected["id"]) and memory["id"] != expected["id"]:
        raise DataError(f"This is the memory of person {memory['id']}, not of {expected['id']}.")
    if changed := [n for n, x in expected["baseline"].items() if memory["baseline"].get(n) != x]:
        raise DataError(
            f"{listing(changed)} differs from this person's earlier visits. Is it the right memory?"
        )


def last_action(past: Trajectories, observation: Mapping[str, Any]) -> Any:
    """What followed the last of one person's rows. The outcome layout has it on the next."""
    action = str(past.schema.action)
    if past.schema.layout == "outcome":
        return observation.get(action, UNSAID)
    (label,) = past.schema.columns[action].decode(past.values[action][:, -1]).tolist()
    return UNSAID if np.isnan(past.values[action][0, -1]) else label


def arrival(
    schema: Schema,
    mark: str,
    observation: Mapping[str, Any],
    memory: Mapping[str, Any] | None,
    previous_action: Any,
) -> tuple[Visit, int, Memory]:
    """The visit, how many steps it comes after the last, and the memory's arrays."""
    rows = {name: np.array([x]) for name, x in _read(schema, observation).items()}
    person, blank = np.array([observation.get(schema.id)]), np.array([np.nan])
    visit = Visit(schema, 0, person, np.zeros(1), rows, blank)
    if memory is not None:
        _check(memory, _owner(mark, visit))
    if schema.has_time and schema.time in observation:
        visit = replace(visit, time=np.array([schema.clock.read_one(observation[schema.time])]))
    elif schema.counted:
        visit = replace(visit, time=np.array([0.0 if memory is None else memory["time"] + 1]))
    elif schema.has_time:
        raise DataError(f"The observation lacks its time, {schema.time!r}.")
    if memory is None:
        return visit.after(None)[0], 1, None
    if previous_action is UNSAID:
        raise DataError("Give previous_action: the one really taken, or None if nobody knows.")
    action = np.array([schema.columns[str(schema.action)].encode_one(previous_action)])
    visit, (gap,) = visit.after(np.array([memory["time"]]))
    arrays = {key: np.array([x]) for key, x in memory["arrays"].items()} or None
    return replace(visit, step=memory["step"] + int(gap), previous_action=action), int(gap), arrays


def drawn(
    schema: Schema, probabilities: np.ndarray, memory: dict[str, Any], seed: int | None
) -> Decision:
    chosen = int(probabilities.argmax())
    if probabilities[chosen] < 1:
        rng = np.random.default_rng(seed)
        chosen = rng.choice(len(probabilities), p=probabilities / probabilities.sum())
    chances = dict(zip(schema.actions, probabilities.tolist(), strict=True))
    return Decision(schema.actions[chosen], chances, memory)
