"""The stages at which a variable exists, as the user gives them or as its blanks show them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from causalrl.data import limits
from causalrl.data.cohort import Cohort
from causalrl.data.ingest.grid import visit_name
from causalrl.data.schema import Presence, existence, only_at
from causalrl.errors import DataError, listing

Stages = Mapping[str, int | Iterable[int] | str]
Data = TypeVar("Data", bound=Cohort)

TELLING = 8
"""So many of something must have been expected, for finding none to mean that there are none."""
FEW = 1 / 3
"""A smaller share of some rows is the exception among them."""
STRAY = 0.1
"""Cells that are so much rarer than expected may be strays, and not the rule."""


def steps_given(name: str, stages: Any) -> tuple[int, ...]:
    """The stages that a user listed, checked and in order."""
    steps = list(stages) if isinstance(stages, Iterable) else [stages]
    if not steps or not all(isinstance(x, Integral) and 0 <= int(x) < limits.STEPS for x in steps):
        raise DataError(
            f"The stages of {name!r} must be whole numbers below {limits.STEPS:,}, counted from 0 "
            "at each person's first step, such as [1] or range(2, 10)."
        )
    return tuple(sorted(set(map(int, steps))))


def changed(data: Data, values: Mapping[str, np.ndarray] | None = None, **fields: Any) -> Data:
    """The data with other values in some columns, or other fields in the schema."""
    schema = replace(data.schema, **fields)
    return replace(data, schema=schema, values={**data.values, **(values or {})})


def first_of(data: Cohort, cells: np.ndarray) -> str:
    """The person and the time of the first of these (person, step) cells, for a message."""
    person, step = np.argwhere(cells)[0]
    return visit_name(data.schema, data.ids[person], data.times[person, step])


def stage_names(stages: np.ndarray) -> str:
    """A mask over the stages, for a message."""
    steps = np.flatnonzero(stages).tolist()
    return f"the stage{'s' * (len(steps) > 1)} {listing(steps)} (counted from 0)"


def stage_list(stages: np.ndarray) -> str:
    """A mask over the stages, as it would be given in `stages=`."""
    steps = np.flatnonzero(stages).tolist()
    if len(steps) > 4 and steps[-1] - steps[0] == len(steps) - 1:
        return f"range({steps[0]}, {steps[-1] + 1})"
    return str(steps)


def has_state(data: Cohort) -> np.ndarray:
    """(person, step): some state is recorded."""
    return np.any([~np.isnan(data.values[name]) for name in data.schema.states], 0)


def visited(data: Cohort) -> np.ndarray:
    """(person, step): the steps that have a row. An empty row is a visit that did not take place,
    unless the states are only ever recorded at entry."""
    states = has_state(data)
    own = (x for x in data.schema.events if x != data.schema.terminal and x not in data.schema.made)
    filled = np.any([states, *(~np.isnan(data.values[name]) for name in own)], 0)
    return data.decisions & data.present & (filled | ~states[:, 1:].any())


def seen_stages(seen: np.ndarray, due: np.ndarray, *, sure: bool = False) -> np.ndarray:
    """Whether a variable exists at each stage, from the (person, step) cells in which it was `due`
    and `seen`. Unless `sure`, a stage with too few people to tell is like the one before."""
    exists = np.array(seen.any(0))
    counts = due.sum(0)
    rate = (seen & due).sum() / max(counts[exists].sum(), 1) or 1.0
    for stage in np.flatnonzero(~exists & (counts * rate < (1e-9 if sure else TELLING))):
        exists[stage] = exists[stage - 1] if stage else True
    return exists


def holes(exists: np.ndarray) -> np.ndarray:
    """The stages at which a variable is lacking, between two at which it exists."""
    return ~exists & np.maximum.accumulate(exists) & np.maximum.accumulate(exists[::-1])[::-1]


def given_stages(data: Cohort, name: str, given: Any) -> np.ndarray:
    """The stages that the user listed, as a mask. A value at any other is an error."""
    exists = existence(only_at(steps_given(name, given)), data.steps)
    values = data.values[name]
    stray = ~np.isnan(values) & ~exists
    if name == data.schema.reward and not data.schema.reward_is_state:
        stray &= values != 0  # No reward may also be written as 0.
    if stray.any():
        raise DataError(
            f"{name!r} has a value outside its stages, for {first_of(data, stray)}. Leave it "
            "blank, or give it more stages. Stages count from 0, and a reward has the stage of "
            "the decision that it follows."
        )
    return exists


def as_presence(exists: Iterable[bool]) -> Presence:
    """The shortest pattern whose last stage, going on for ever, gives this one."""
    pattern = list(map(bool, exists))
    while len(pattern) > 1 and pattern[-1] == pattern[-2]:
        pattern.pop()
    return tuple(pattern)


def with_stages(data: Data, name: str, exists: np.ndarray) -> Data:
    """The data with a state or the reward that exists only at these stages."""
    if exists.all():
        return data
    return changed(data, stages={**data.schema.stages, name: as_presence(exists)})
