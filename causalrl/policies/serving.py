"""One decision for one person, with a memory that fits in a JSON record."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from causalrl.data import Schema
from causalrl.errors import DataError, listing
from causalrl.policies.visit import Memory, Visit, catch_up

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


def _check(memory: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    if not isinstance(memory, Mapping) or not {*expected, "step", "time", "arrays"} <= set(memory):
        raise DataError("This is not a memory from `decide`. Pass the last decision's `memory`.")
    if memory["policy"] != expected["policy"]:
        raise DataError("This memory comes from another policy. Replay the history with this one.")
    if None not in (memory["id"], expected["id"]) and memory["id"] != expected["id"]:
        raise DataError(f"This is the memory of person {memory['id']}, not of {expected['id']}.")
    if changed := [n for n, x in expected["baseline"].items() if memory["baseline"].get(n) != x]:
        raise DataError(
            f"{listing(changed)} differs from this person's earlier visits. Is it the right memory?"
        )


def serve(
    step: Callable[[Visit, Memory], tuple[np.ndarray, Memory]],
    schema: Schema,
    mark: str,
    check: Callable[[Visit], None],
    observation: Mapping[str, Any],
    memory: Mapping[str, Any] | None,
    previous_action: Any,
    seed: int | None,
) -> Decision:
    values, person = _read(schema, observation), observation.get(schema.id)
    baseline = {name: values[name] for name in schema.baseline}
    text = None if person is None else str(person).removesuffix(".0")
    record = {"policy": mark, "id": text, "baseline": baseline}
    if schema.has_time and schema.time not in observation:
        raise DataError(f"The observation lacks its time, {schema.time!r}.")
    time = schema.clock.read_one(observation[schema.time]) if schema.has_time else 0.0
    before, action, arrays = None, np.nan, None
    if memory is not None:
        _check(memory, record)
        if previous_action is UNSAID:
            raise DataError("Give previous_action: the one really taken, or None if nobody knows.")
        before = np.array([memory["time"]])
        action = schema.columns[str(schema.action)].encode_one(previous_action)
        arrays = {key: np.array([x]) for key, x in memory["arrays"].items()} or None
    rows = {name: np.array([x]) for name, x in values.items()}
    visit = Visit(schema, 0, np.array([person]), np.array([time]), rows, np.array([action]))
    visit, (gap,) = visit.after(before)
    visit = replace(visit, step=0 if memory is None else memory["step"] + int(gap))
    check(visit)
    (probabilities,), arrays = catch_up(step, visit, gap, arrays)
    chosen = probabilities.argmax()
    if probabilities[chosen] < 1:
        rng = np.random.default_rng(seed)
        chosen = rng.choice(len(probabilities), p=probabilities / probabilities.sum())
    stored = {
        key: x[0].tolist() if x.ndim > 1 else x.tolist()[0] for key, x in (arrays or {}).items()
    }
    return Decision(
        schema.actions[chosen],
        dict(zip(schema.actions, probabilities.tolist(), strict=True)),
        record | {"step": visit.step, "time": float(visit.time[0]), "arrays": stored},
    )
