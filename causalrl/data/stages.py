"""Telling what is absent from what is missing: stages, a final outcome, and rewards of endings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from causalrl.data import limits
from causalrl.data.cohort import Cohort
from causalrl.data.column import Column
from causalrl.data.conditions import variables_of
from causalrl.data.grid import visit_name
from causalrl.data.schema import TIME, Presence
from causalrl.errors import DataError, listing, warn
from causalrl.names import apart

Stages = Mapping[str, int | Iterable[int] | str]
Data = TypeVar("Data", bound=Cohort)

_TELLING = (
    8  # So many values must have been expected, for finding none to mean that there are none.
)


def steps_given(name: str, stages: Any) -> tuple[int, ...]:
    steps = list(stages) if isinstance(stages, Iterable) else [stages]
    if not steps or not all(isinstance(x, Integral) and 0 <= int(x) < limits.STEPS for x in steps):
        raise DataError(
            f"The stages of {name!r} must be whole numbers below {limits.STEPS:,}, counted from 0 "
            "at each person's first step, such as [1] or range(2, 10)."
        )
    return tuple(sorted(set(map(int, steps))))


def only_at(steps: Iterable[int]) -> Presence:
    steps = set(steps)
    return tuple(k in steps for k in range(max(steps) + 2))


def _with(data: Data, values: Mapping[str, np.ndarray] | None = None, **changes: Any) -> Data:
    schema = replace(data.schema, **changes)
    return replace(data, schema=schema, values={**data.values, **(values or {})})


def _presence(seen: np.ndarray, due: np.ndarray, *, sure: bool) -> np.ndarray:
    """Whether a variable exists at each stage. One with too few people is like the one before."""
    exists, counts = np.array(seen.any(0)), due.sum(0)
    rate = (seen & due).sum() / max(counts[exists].sum(), 1) or 1.0
    for stage in np.flatnonzero(~exists & (counts * rate < (1e-9 if sure else _TELLING))):
        exists[stage] = exists[stage - 1] if stage else True
    return exists


def _with_presence(data: Data, name: str, exists: Iterable[bool], *, say: bool) -> Data:
    pattern = list(map(bool, exists))
    if all(pattern):
        return data
    if say:
        steps = [k for k, x in enumerate(pattern[: data.horizon]) if not x]
        warn(
            f"Nobody has {name!r} at the stage{'s' * (len(steps) > 1)} {listing(steps)}, counted "
            f"from 0, so it is taken not to exist there. If it is only missing, pass "
            f"stages={{{name!r}: 'all'}}."
        )
    while len(pattern) > 1 and pattern[-1] == pattern[-2]:
        pattern.pop()
    return _with(data, stages={**data.schema.stages, name: tuple(pattern)})


def _state(data: Data, name: str) -> Data:
    seen, wide = ~np.isnan(data.values[name]), data.schema.wide
    exists = _presence(seen, data.attended, sure=wide)
    if not wide and (seen[:, 1:] & seen[:, :-1]).any():
        # Its course is known, so a stage between two others can be filled in like any blank.
        exists = np.maximum.accumulate(exists) & np.maximum.accumulate(exists[::-1])[::-1]
    return _with_presence(data, name, exists, say=not wide) if seen.any() else data


def _last_decisions(data: Cohort) -> np.ndarray:
    return np.arange(data.steps) == data.decisions.sum(1, keepdims=True) - 1


def _beside_its_decision(data: Data, name: str) -> Data:
    """An outcome that is only ever on a last row with no action followed the decision before."""
    values = data.values[name]
    after = np.roll(np.where(data.followed & ~data.decisions, values, np.nan), -1, 1)
    moved = _last_decisions(data) & ~np.isnan(after)
    if np.nan_to_num(values[data.decisions]).any() or not after[moved].any():
        return data
    warn(
        f"Column {name!r} has values only on people's last rows, which have no action. Each "
        "counts as the outcome of the decision before."
    )
    return _with(data, {name: np.where(moved, after, np.where(data.decisions, values, np.nan))})


def _ended_by_outcome(data: Data, name: str, outcomes: np.ndarray) -> Data:
    """Follow-up ends at different times, and the outcome comes with the end."""
    schema, last = data.schema, np.arange(data.steps) == data.horizon - 1
    if (terminal := schema.terminal) is None:
        terminal = apart("ended", {schema.id, schema.time, *schema.columns})
        flags = np.where(data.decisions, outcomes | last, np.nan)
        columns, made = {**schema.columns, terminal: Column(terminal)}, (*schema.made, terminal)
        data = _with(data, {terminal: flags}, terminal=terminal, columns=columns, made=made)
        return _with(data, final=True, payoffs=(0.0, None))
    if (early := outcomes & ~data.ends & ~last).any():
        person, step = np.argwhere(early)[0]
        found = (
            f"{early.sum():,} people have the final outcome {name!r} before the last stage, where "
            f"{terminal!r} shows no ending, such as "
            f"{visit_name(schema, data.ids[person], data.times[person, step])}."
        )
        if schema.endings:
            raise DataError(
                f"{found} Give that kind of ending a label, or leave the outcome blank."
            )
        warn(
            f"{found} {terminal!r} counts as true there. If they dropped out, leave {name!r} blank."
        )
        data = _with(data, {terminal: np.where(early, 1.0, data.values[terminal])})
    final = (outcomes & ~data.ends).any() or data.ends[data.decisions & last].all()
    return _with(data, final=bool(final), payoffs=(0.0, *[None] * max(len(schema.endings), 1)))


def _reward(data: Data, name: str, *, final: bool) -> Data:
    """`final` if the user said so. No reward may be written as a blank, or as 0."""
    data = _beside_its_decision(data, name)
    values, last, wide = data.values[name], _last_decisions(data), data.schema.wide
    recorded, earlier = data.decisions & ~np.isnan(values), data.decisions & ~last
    paid = recorded & (values != 0)
    if final and (paid & earlier).any():
        person, step = np.argwhere(paid & earlier)[0]
        raise DataError(
            f"{name!r} is given as a final outcome, but is {values[person, step]:g} for "
            f"{visit_name(data.schema, data.ids[person], data.times[person, step])}, who goes on. "
            "Leave it blank before each person's last decision."
        )
    telling = final or wide or paid[last].mean() * earlier.sum() >= _TELLING
    if (paid & earlier).any() or not (telling and earlier.any() and paid.any()):
        exists = _presence(paid, data.attended, sure=wide and not (recorded & ~paid).any())
        return _with_presence(data, name, exists, say=not wide) if paid.any() else data
    if not (final or wide):
        warn(
            f"Column {name!r} has values only at each person's last decision, so it is taken as "
            f"one final outcome. Pass stages={{{name!r}: 'last'}} to confirm that, or "
            f"stages={{{name!r}: 'all'}} if the earlier rewards are real or missing."
        )
    zeros = recorded[earlier].mean() > 0.5
    if not (paid if zeros else recorded & last)[:, : data.horizon - 1].any():
        return _with_presence(data, name, np.arange(data.horizon) == data.horizon - 1, say=False)
    # Where zeros stand for no outcome, only a terminal column can tell them from real ones.
    return _ended_by_outcome(
        data, name, paid if zeros and data.schema.terminal else recorded & last
    )


def _payoffs(data: Data) -> Data:
    """Find the rewards that the terminal flag fixes, as it does if the reward is survival."""
    schema = data.schema
    flags, values = data.known[str(schema.terminal)], data.values[str(schema.reward)]
    due = data.decisions & data.exists(str(schema.reward))
    found = list(schema.payoffs or [None] * (1 + max(len(schema.endings), 1)))
    declared = schema.endings or schema.payoffs or schema.reward in schema.stages
    for level in (k for k, x in enumerate(found) if x is None):
        own, rest = (
            values[due & ~np.isnan(values + flags) & x] for x in (flags == level, flags != level)
        )
        if level and declared and not len(own):
            found[level] = 0.0
        elif len(own) > 2 and len(rest) and not np.ptp(own):
            found[level] = float(own[0]) if (rest == own[0]).mean() ** len(own) < 1e-4 else None
    return _with(data, payoffs=tuple(found)) if any(x is not None for x in found) else data


def _is_staged(data: Cohort) -> bool:
    """Whether the decisions are a fixed series, and not a stretch of a process that goes on."""
    schema, horizon = data.schema, data.horizon
    if schema.action is None or horizon < 2:
        return False
    marked = schema.wide or schema.final or schema.reward in schema.stages
    if marked and replace(schema, horizon=horizon).finite:
        return True
    if horizon > limits.FEW_STAGES:
        return False
    taken = data.values[schema.action][:, :horizon]
    counts = (taken[..., None] == np.arange(len(schema.actions))).sum(0)
    expected = np.outer(counts.sum(1), counts.sum(0)) / max(counts.sum(), 1)
    differ = ((counts == 0) & (expected >= _TELLING)).any()
    timed = TIME in variables_of(*schema.conditions)
    return bool(differ or timed or schema.stages or data.steps == 2)


def _as_given(data: Data, name: str, given: Any) -> Data:
    exists = np.take(only_at(steps_given(name, given)), np.arange(data.steps), mode="clip")
    values = data.values[name]
    stray = ~np.isnan(values) & ~exists & ((values != 0) | (name in data.schema.states))
    for person, step in np.argwhere(stray)[:1]:
        raise DataError(
            f"{name!r} has a value outside its stages, for "
            f"{visit_name(data.schema, data.ids[person], data.times[person, step])}. Leave it "
            "blank, or give it more stages. Stages count from 0, and a reward has the stage of "
            "the decision that it follows."
        )
    last = data.horizon if name not in data.schema.states else data.steps
    return _with_presence(data, name, exists[:last], say=False)


def recognise(data: Data, stages: Stages | None) -> Data:
    """The data with a schema that says what exists when, from `stages` or else from the blanks."""
    schema, stages = data.schema, {} if stages is None else stages
    names = dict.fromkeys(filter(None, (*schema.states, schema.reward)))
    if not isinstance(stages, Mapping) or not set(stages) <= set(names):
        raise DataError(
            f"stages= maps any of {listing(names, 30)} to its stages, such as [1], or to 'all'. "
            "The reward may also be 'last'."
        )
    for name in names if data.horizon and data.steps > 1 else ():
        given, is_state = stages.get(name), name in schema.states
        word = given if isinstance(given, str) else None
        if word == "all" or name in schema.made:
            continue
        if given is None or (word == "last" and not is_state):
            data = _state(data, name) if is_state else _reward(data, name, final=bool(word))
        else:
            data = _as_given(data, name, given)
    if data.schema.terminal and schema.reward in schema.events:
        data = _payoffs(data)
    if not _is_staged(data):
        return data
    data, last = _with(data, horizon=data.horizon), data.horizon - 1
    closed = data.ends[data.decisions[:, last], last].all() and not data.schema.endings
    return _with(data, closed=bool(closed and data.schema.finite))
