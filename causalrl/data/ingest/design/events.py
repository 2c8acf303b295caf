"""Where each person's process ends: at a terminal flag, or at a reward that is an event."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from causalrl.constants.checks import NEARLY_ALL_ROWS, STRAY_CELL_SHARE, TELLING_COUNT
from causalrl.constants.work import MOST_EVENT_CANDIDATES
from causalrl.data.ingest.design.draft import Draft, first_of
from causalrl.errors import DataError, warn


def _after(cells: np.ndarray) -> np.ndarray:
    """(people, steps): the step comes after one of these cells."""
    return cells.cumsum(1) > cells


def value_at(cell: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(people, 1): each person's value in their one marked cell, or 0 if they have none."""
    return np.where(cell, values, 0).sum(1, keepdims=True)


def _before_last_reward(data: Draft) -> np.ndarray:
    """(steps,): the stages before the last at which anyone has a reward."""
    return np.arange(data.steps) < np.flatnonzero(data.has_reward.any(0))[-1]


def until_endings(data: Draft) -> Draft:
    """The data without what follows each person's ending, but for the state that it led to.

    Exports often carry the flag forward, or fill the treatment in to the end of the study.
    """
    after = _after(data.ends)
    ending = data.ends & ~after
    _refuse_going_on(data, ending, after)
    _refuse_late_flags(data, ending)
    return _cut(data, after)


def _refuse_going_on(data: Draft, ending: np.ndarray, after: np.ndarray) -> None:
    """Records may follow an ending only if its flag is carried forward beside them."""
    schema = data.schema
    flags = data.values[str(schema.terminal)]
    same_flag = flags == value_at(ending, flags)
    measured = _after(after) & data.has_state
    if schema.has_own_reward:
        measured |= after & data.paid & (data.amounts != value_at(ending, data.amounts))
    # A flag that is true from everyone's first row is their status, and does not say when.
    carried = same_flag & ending[:, 1:].any()
    going_on = (measured & ~carried) | (after & (flags > 0) & ~same_flag)
    if schema.action:
        going_on |= after & (flags == 0) & data.has_state & data.has_action
    if going_on.any():
        row = np.roll(ending & going_on.any(1, keepdims=True), int(schema.layout == "outcome"), 1)
        raise DataError(
            f"Column {schema.terminal!r} ends the process for {first_of(data, row)}, but later "
            "rows go on. Remove them, or mark only the step that ended it as terminal. If it is "
            "the person's final status, name the time at which follow-up ended with end=."
        )


def _refuse_late_flags(data: Draft, ending: np.ndarray) -> None:
    """A flag beside the state that a step led to would add a step to everyone who ended."""
    schema = data.schema
    if schema.action is None or schema.layout != "decision" or schema.end or not ending.any():
        return
    just_acted = np.roll(data.has_action, 1, 1)
    just_acted[:, 0] = False
    if not data.has_action[ending].any() and just_acted[ending].mean() > NEARLY_ALL_ROWS:
        raise DataError(
            f"Column {schema.terminal!r} is true only on last rows with no action, as for "
            f"{first_of(data, ending)}. Put it beside the action and reward of the step that ended "
            "the process, one row earlier."
        )


def _cut(data: Draft, after: np.ndarray) -> Draft:
    """The data without the events `after` an ending, and the rows beyond the state it led to."""
    schema = data.schema
    beyond = _after(after)
    unused = beyond & data.has_state
    values = dict(data.values)
    for name in schema.events:
        if name not in schema.made:
            unused |= after & data.recorded(name) & ((values[name] != 0) | (name == schema.action))
        values[name] = np.where(after, np.nan, values[name])
    if unused.any():
        warn(
            f"Left out what {unused.sum():,} rows record after the process had ended, the first "
            f"for {first_of(data, unused)}."
        )
    for name in schema.states + schema.timing:
        values[name] = np.where(beyond, np.nan, values[name])
    emptied = unused & ~data.has_state & (schema.layout == "decision")
    return replace(data, present=data.present & ~beyond & ~emptied, values=values)


def _ends_follow_up(data: Draft, value: float) -> bool:
    """Whether nobody goes on after this reward, though many would have after another."""
    hit = data.amounts == value
    after = _after(hit)
    others = data.has_reward & ~hit & _before_last_reward(data)
    followed = _after(data.has_reward[:, ::-1])[:, ::-1]
    # By stage, since a reward that comes only late has few stages left in which to go on.
    rates = (followed & others).sum(0) / others.sum(0).clip(min=1)
    expected = rates @ (hit & ~after).sum(0)
    going_on = after & data.has_reward & (~hit | data.has_state)
    people = going_on.any(1).sum()
    if expected < TELLING_COUNT * (1 + people) or people > STRAY_CELL_SHARE * expected:
        return False
    if people:
        raise DataError(
            f"Hardly anyone goes on after {data.reward!r} is {value:g}, but {people:,} did, such "
            f"as {first_of(data, going_on)}. If it ends the process, remove their later rows. If "
            f"the others only dropped out, pass stages={{{data.reward!r}: 'all'}}."
        )
    return True


def with_event(data: Draft) -> Draft:
    """The data with a terminal column, if there are rewards after which nobody goes on."""
    values, counts = np.unique(data.amounts[data.has_reward], return_counts=True)
    common = np.argsort(-counts, kind="stable")[:MOST_EVENT_CANDIDATES]
    endings = [
        values[k] for k in common if counts[k] >= TELLING_COUNT and _ends_follow_up(data, values[k])
    ]
    if not endings:
        _refuse_carried_event(data)
        _refuse_parting_rewards(data)
        return data
    ends = np.isin(data.amounts, endings)
    rest = data.has_reward & ~ends
    if not data.amounts[rest & ~data.last_decisions].any():
        if data.amounts[rest].any():
            return data  # It is a final outcome, with zeros before it.
        refuse_early_zeros(data, rest & data.last_decisions)
    if endings == [0] and ends.any(1).all():
        raise DataError(
            f"Column {data.reward!r} is 0 on everyone's last row, and nowhere else. If that stands "
            f"for a blank, pass missing={{{data.reward!r}: [0]}}. If the process ends there, mark "
            "those rows in a terminal= column."
        )
    warn(
        f"Nobody goes on after {data.reward!r} is {' or '.join(f'{x:g}' for x in endings)}, so "
        "that ends the process, and counts once."
    )
    data = data.with_terminal(np.where(data.has_reward, ends, np.nan))
    return _cut(data, _after(ends))


def refuse_early_zeros(data: Draft, last_zeros: np.ndarray) -> None:
    """Where 0 stands for no outcome yet, a last 0 may be a dropout's, or a real outcome."""
    early = last_zeros & _before_last_reward(data)
    if early.any():
        events = np.unique(data.amounts[data.paid])
        fix = "add a terminal= column that marks where the others' process ended"
        if len(events) <= 5:
            endings = ", ".join(f"{x:g}: {x:g}" for x in events)
            fix = f"pass reward=None, terminal={data.reward!r} and endings={{{endings}}}"
        raise DataError(
            f"Column {data.reward!r} is 0 until each person's last step, and {early.sum():,} stop "
            f"early with a 0, such as {first_of(data, early)}. If they dropped out, {fix}. If 0 is "
            f"their final outcome, pass stages={{{data.reward!r}: 'last'}}."
        )


def _refuse_parting_rewards(data: Draft) -> None:
    """Last rewards unlike any of those who went on, as a penalty for death is, mark an ending."""
    rewards = data.amounts
    went_on = data.has_reward & ~data.last_decisions
    if not rewards[went_on].any():
        return  # It may be a final outcome.
    lowest = np.where(went_on, rewards, np.inf).min(0)
    highest = np.where(went_on, rewards, -np.inf).max(0)
    left = data.has_reward & data.last_decisions & went_on.any(0)
    unlike = left & ((rewards < lowest) | (rewards > highest))
    by_chance = (2 * left.sum(0) / (went_on.sum(0) + 1)).sum()
    if unlike.sum() >= max(TELLING_COUNT, by_chance / STRAY_CELL_SHARE):
        raise DataError(
            f"{unlike.sum():,} people stop early on a {data.reward!r} unlike that of anyone who "
            f"went on, such as {first_of(data, unlike)}. If their process ended, mark those rows "
            "in a terminal= column. If they only dropped out, pass "
            f"stages={{{data.reward!r}: 'all'}}."
        )


def _refuse_carried_event(data: Draft) -> None:
    """A reward that turns from 0 to 1 and stays so may be one event, or be earned at each step."""
    ones = data.amounts == 1
    zeros = data.amounts == 0
    after = _after(ones)
    if (data.paid & ~ones).any() or (after & zeros).any():
        return
    zero_rates = zeros.sum(0) / data.has_reward.sum(0).clip(min=1)
    turns = ones & ~after & _after(zeros)
    if zero_rates @ (after & ones).sum(0) >= TELLING_COUNT and turns.any():
        raise DataError(
            f"Column {data.reward!r} stays 1 once it has become 1, as for {first_of(data, turns)}. "
            f"If it is an event that counts once, pass reward=None, terminal={data.reward!r} and "
            f"endings={{1: 1}}. If it is earned again at every step, pass "
            f"stages={{{data.reward!r}: 'all'}}."
        )
