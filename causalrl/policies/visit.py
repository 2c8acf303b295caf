"""What a policy is shown at one step, and what it remembers until the next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from causalrl.counterfactuals.step import Scene
from causalrl.data import Column, Schema, Trajectories
from causalrl.errors import DataError
from causalrl.scm.graph import PREVIOUS, TIME

Memory = dict[str, np.ndarray] | None
"""Arrays with a row for each person. None before the first step."""


def remembered(memory: Memory, rows: np.ndarray | None) -> Memory:
    """The memory of the people who are still followed."""
    return memory if rows is None or not memory else {key: x[rows] for key, x in memory.items()}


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

    def __len__(self) -> int:
        return len(self.time)

    @property
    def world(self) -> np.ndarray:
        world = np.zeros(len(self))
        for name, levels in zip(self.schema.sensitive, self.schema.world_shape, strict=True):
            world = world * levels + self.values[name]
        return world.astype(np.int64)

    def frame(self) -> pd.DataFrame:
        schema = self.schema
        columns = {
            schema.id: np.resize(self.ids, len(self)),
            schema.time: schema.clock.label(self.time),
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
        previous, time = self.previous_action, self.time
        if schema.action and old.action:
            previous = recode(previous, old.columns[old.action], schema.columns[schema.action])
        if schema.clock != old.clock:
            time = schema.clock.read(pd.Series(old.clock.label(time), name=schema.time))
        return Visit(schema, self.step, self.ids, time, values, previous)


def visits(data: Trajectories) -> Iterator[tuple[np.ndarray, np.ndarray | None, Visit]]:
    """For each step: who is followed, which of the last step's people they are, and the visit."""
    schema, people = data.schema, np.arange(len(data))
    for step in range(int(data.lengths.max(initial=0))):
        followed = data.lengths[people] > step
        people = people[followed]
        values = {name: data.values[name][people] for name in schema.baseline}
        values |= {name: data.values[name][people, step] for name in schema.states}
        previous = np.full(len(people), np.nan)
        if step and schema.action:
            previous = data.values[schema.action][people, step - 1]
        visit = Visit(schema, step, data.ids[people], data.times[people, step], values, previous)
        yield people, None if followed.all() else followed, visit


def visit_of(
    scene: Scene, step: int, ids: np.ndarray, draws: int, *, others: bool, like: Visit | None = None
) -> Visit:
    """A scene's factual world or its other ones, flattened from (draw, slot, person).

    Whatever is missing from `like`, the recorded visit, is missing in every world.
    """
    schema, shape = scene.schema, (draws, scene.slots if others else 1, len(scene.world))

    def flat(name: str, recorded: np.ndarray | None) -> np.ndarray:
        values = (scene.others if others and name in scene.others else scene.factual)[name].numpy()
        if recorded is not None and np.isnan(recorded).any():
            values = np.where(np.isnan(recorded), np.nan, values)
        return np.broadcast_to(values, shape).flatten()

    names = (*schema.baseline, *schema.states)
    values = {name: flat(name, like.values[name] if like else None) for name in names}
    time = flat(TIME, None)
    previous = np.full(len(time), np.nan)
    if step and schema.action:
        previous = flat(schema.action + PREVIOUS, like.previous_action if like else None)
    return Visit(schema, step, ids, time, values, previous)
