"""Where each person's process ends: at a terminal flag, or at a reward that is an event."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from causalrl._runtime.names import apart
from causalrl.data.cohort import Cohort
from causalrl.data.column import Column
from causalrl.data.ingest.design.stages import STRAY, TELLING, Data, changed, first_of, has_state
from causalrl.errors import DataError, warn


def _after(cells: np.ndarray) -> np.ndarray:
    """(person, step): the step comes after one of these cells."""
    return cells.cumsum(1) > cells


def until_endings(data: Data) -> Data:
    """The data without what follows each person's ending, but for the state that it led to.

    Exports often carry the flag forward, or fill the treatment in to the end of the study.
    """
    _refuse_going_on(data)
    _refuse_late_flags(data)
    return _cut(data, _after(data.ends))


def _refuse_going_on(data: Cohort) -> None:
    """Records may follow an ending only if its flag is carried forward beside them."""
    schema = data.schema
    flags = data.values[str(schema.terminal)]
    after = _after(data.ends)
    ending = data.ends & ~after

    def at_ending(values: np.ndarray) -> np.ndarray:
        return np.where(ending, values, 0).sum(1, keepdims=True)

    measured = _after(after) & has_state(data)
    if schema.reward in schema.events and schema.reward not in schema.made:
        rewards = data.values[str(schema.reward)]
        measured |= after & (np.nan_to_num(rewards) != 0) & (rewards != at_ending(rewards))
    # A flag that is true from everyone's first row is their status, and does not say when.
    carried = (flags == at_ending(flags)) & ending[:, 1:].any()
    going_on = (measured & ~carried) | (after & (flags > 0) & (flags != at_ending(flags)))
    if schema.action:
        going_on |= after & (flags == 0) & has_state(data) & ~np.isnan(data.values[schema.action])
    if going_on.any():
        row = np.roll(ending & going_on.any(1, keepdims=True), int(schema.layout == "outcome"), 1)
        raise DataError(
            f"Column {schema.terminal!r} ends the process for {first_of(data, row)}, but later "
            "rows go on. Remove them, or mark only the step that ended it as terminal. If it is "
            "the person's final status, name the time at which follow-up ended with end=."
        )


def _refuse_late_flags(data: Cohort) -> None:
    """A flag beside the state that a step led to would add a step to everyone who ended."""
    schema = data.schema
    if schema.action is None or schema.layout != "decision" or schema.end or not data.ends.any():
        return
    acted = ~np.isnan(data.values[schema.action])
    ending = data.ends & ~_after(data.ends)
    just_acted = np.roll(acted, 1, 1) & (np.arange(data.steps) > 0)
    if not acted[ending].any() and just_acted[ending].mean() > 0.9:
        raise DataError(
            f"Column {schema.terminal!r} is true only on last rows with no action, as for "
            f"{first_of(data, ending)}. Put it beside the action and reward of the step that ended "
            "the process, one row earlier."
        )


def _cut(data: Data, after: np.ndarray) -> Data:
    """The data without the events `after` an ending, and the rows beyond the state it led to."""
    schema = data.schema
    beyond = _after(after)
    events = np.zeros_like(after)
    for name in (x for x in schema.events if x not in schema.made):
        cells = data.values[name]
        events |= ~np.isnan(cells) & ((cells != 0) | (name == schema.action))
    if (unused := (after & events) | (beyond & has_state(data))).any():
        warn(
            f"Left out what {unused.sum():,} rows record after the process had ended, the first "
            f"for {first_of(data, unused)}."
        )
    values = dict(data.values)
    for name in schema.events:
        values[name] = np.where(after, np.nan, values[name])
    for name in (*schema.states, *schema.timing):
        values[name] = np.where(beyond, np.nan, values[name])
    emptied = unused & ~has_state(data) & (schema.layout == "decision")
    return replace(data, present=data.present & ~beyond & ~emptied, values=values)


def with_made_terminal(data: Data, flags: np.ndarray) -> Data:
    """The data with a terminal column of these flags, (person, step)."""
    schema = data.schema
    name = apart("ended", {schema.id, schema.time, *schema.columns})
    columns = {**schema.columns, name: Column(name)}
    return changed(data, {name: flags}, terminal=name, columns=columns, made=(*schema.made, name))


def _ends_follow_up(data: Cohort, rewards: np.ndarray, value: float) -> bool:
    """Whether nobody goes on after this reward, though many would have after another."""
    recorded = ~np.isnan(rewards)
    hit = rewards == value
    after = _after(hit)
    early = np.arange(data.steps) < np.flatnonzero(recorded.any(0))[-1]
    others = recorded & ~hit & early
    followed = _after(recorded[:, ::-1])[:, ::-1]
    # By stage, since a reward that comes only late has few stages left in which to go on.
    rates = (followed & others).sum(0) / others.sum(0).clip(min=1)
    expected = rates @ (hit & ~after).sum(0)
    going_on = after & recorded & (~hit | has_state(data))
    people = going_on.any(1).sum()
    if expected < TELLING * (1 + people) or people > STRAY * expected:
        return False
    if people:
        name = data.schema.reward
        raise DataError(
            f"Hardly anyone goes on after {name!r} is {value:g}, but {people:,} did, such as "
            f"{first_of(data, going_on)}. If it ends the process, remove their later rows. If the "
            f"others only dropped out, pass stages={{{name!r}: 'all'}}."
        )
    return True


def with_event(data: Data) -> Data:
    """The data with a terminal column, if there are rewards after which nobody goes on."""
    name = str(data.schema.reward)
    rewards = data.values[name]
    recorded = ~np.isnan(rewards)
    values, counts = np.unique(rewards[recorded], return_counts=True)
    common = np.argsort(-counts, kind="stable")[:20]
    candidates = values[common][counts[common] >= TELLING]
    endings = [x for x in candidates if _ends_follow_up(data, rewards, x)]
    if not endings:
        _refuse_carried_event(data, rewards)
        _refuse_parting_rewards(data, rewards)
        return data
    ends = np.isin(rewards, endings)
    rest = recorded & ~ends
    last = data.last_decisions
    if not rewards[rest & ~last].any():
        if rewards[rest].any():
            return data  # It is a final outcome, with zeros before it.
        refuse_early_zeros(data, rest & last)
    if endings == [0] and ends.any(1).all():
        raise DataError(
            f"Column {name!r} is 0 on everyone's last row, and nowhere else. If that stands for a "
            f"blank, pass missing={{{name!r}: [0]}}. If the process ends there, mark those rows in "
            "a terminal= column."
        )
    warn(
        f"Nobody goes on after {name!r} is {' or '.join(f'{x:g}' for x in endings)}, so that ends "
        "the process, and counts once."
    )
    data = with_made_terminal(data, np.where(recorded, ends, np.nan))
    return _cut(data, _after(ends))


def refuse_early_zeros(data: Cohort, last_zeros: np.ndarray) -> None:
    """Where 0 stands for no outcome yet, a last 0 may be a dropout's, or a real outcome."""
    name = str(data.schema.reward)
    rewards = data.values[name]
    stages = np.flatnonzero((~np.isnan(rewards)).any(0))
    early = last_zeros & (np.arange(data.steps) < stages[-1])
    if early.any():
        events = np.unique(rewards[np.nan_to_num(rewards) != 0])
        fix = "add a terminal= column that marks where the others' process ended"
        if len(events) <= 5:
            endings = ", ".join(f"{x:g}: {x:g}" for x in events)
            fix = f"pass reward=None, terminal={name!r} and endings={{{endings}}}"
        raise DataError(
            f"Column {name!r} is 0 until each person's last step, and {early.sum():,} stop early "
            f"with a 0, such as {first_of(data, early)}. If they dropped out, {fix}. If 0 is their "
            f"final outcome, pass stages={{{name!r}: 'last'}}."
        )


def _refuse_parting_rewards(data: Cohort, rewards: np.ndarray) -> None:
    """Last rewards unlike any of those who went on, as a penalty for death is, mark an ending."""
    name = str(data.schema.reward)
    recorded = ~np.isnan(rewards)
    last = data.last_decisions
    went_on = recorded & ~last
    if not rewards[went_on].any():
        return  # It may be a final outcome.
    lowest = np.where(went_on, rewards, np.inf).min(0)
    highest = np.where(went_on, rewards, -np.inf).max(0)
    left = recorded & last & went_on.any(0)
    unlike = left & ((rewards < lowest) | (rewards > highest))
    by_chance = (2 * left.sum(0) / (went_on.sum(0) + 1)).sum()
    if unlike.sum() >= max(TELLING, by_chance / STRAY):
        raise DataError(
            f"{unlike.sum():,} people stop early on a {name!r} unlike that of anyone who went on, "
            f"such as {first_of(data, unlike)}. If their process ended, mark those rows in a "
            f"terminal= column. If they only dropped out, pass stages={{{name!r}: 'all'}}."
        )


def _refuse_carried_event(data: Cohort, rewards: np.ndarray) -> None:
    """A reward that turns from 0 to 1 and stays so may be one event, or be earned at each step."""
    name = str(data.schema.reward)
    after = _after(rewards == 1)
    if not np.isin(rewards[~np.isnan(rewards)], (0, 1)).all() or (after & (rewards == 0)).any():
        return
    zeros = (rewards == 0).sum(0) / (~np.isnan(rewards)).sum(0).clip(min=1)
    turns = (rewards == 1) & ~after & _after(rewards == 0)
    if zeros @ (after & (rewards == 1)).sum(0) >= TELLING and turns.any():
        raise DataError(
            f"Column {name!r} stays 1 once it has become 1, as for {first_of(data, turns)}. If it "
            f"is an event that counts once, pass reward=None, terminal={name!r} and "
            f"endings={{1: 1}}. If it is earned again at every step, pass "
            f"stages={{{name!r}: 'all'}}."
        )
