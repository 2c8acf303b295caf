"""Carrying a policy's memory over the visits that a person skipped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from causalrl.data import Trajectories
from causalrl.errors import DataError, warn
from causalrl.policies.visit import Memory, Visit, remembered

Ask = Callable[[Visit, Memory], tuple[np.ndarray, Memory]]

# A skipped step costs as much as a decision, and a model soon forgets. So a long gap is bridged by
# its first steps, which see the last action and the early stages out, and by its last.
_FIRST, _LAST = 32, 224


def _bridged(since: np.ndarray, until: np.ndarray) -> np.ndarray:
    """Of steps that lie so far after one recorded visit and before the next."""
    return (since <= _FIRST) | (until <= _LAST)


def warn_of_gap(longest: int) -> None:
    if longest > _FIRST + _LAST + 1:
        warn(
            f"A visit comes {longest:,} steps after the last, and the policy models only the first "
            f"{_FIRST} and the last {_LAST} of those between. Correct the time if it is wrong."
        )


def catch_up(
    ask: Ask, visit: Visit, gap: int, memory: Memory, *, every: bool, just: bool = False
) -> tuple[np.ndarray, Memory]:
    """Answer a visit that comes `gap` steps after the last. Those between had nothing recorded.

    The previous action followed the last visit, unless it came `just` before this one.
    """
    schema, blank = visit.schema, np.full(len(visit), np.nan)
    unseen = {**visit.values, **dict.fromkeys(schema.states, blank)}
    until, emptied = np.arange(gap - 1, 0, -1), visit.step > 0 and memory is None and not every
    for left in until[every | _bridged(gap - until, until)].tolist():
        time = visit.time - left * schema.clock.step
        action = visit.previous_action if left == gap - 1 and not just else blank
        memory = ask(Visit(schema, visit.step - left, visit.ids, time, unseen, action), memory)[1]
    chances, memory = ask(
        replace(visit, previous_action=blank) if gap > 1 and not just else visit, memory
    )
    if emptied and memory:
        raise DataError(
            "This memory has lost its arrays. Store it whole, or rebuild it with past=."
        )
    return chances, memory


def _distances(data: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    """(person, step): the steps since the last row, and until the next."""
    steps = np.arange(data.steps)
    since = steps - np.maximum.accumulate(np.where(data.present, steps, 0), 1)
    ahead = np.minimum.accumulate(np.where(data.present, steps, data.steps)[:, ::-1], 1)[:, ::-1]
    return since, ahead - steps


def longest_gap(data: Trajectories) -> int:
    return int(_distances(data)[0][data.followed].max()) + 1


def over_gaps(ask: Ask, data: Trajectories) -> Ask:
    """For `along_records`: ask only at the steps that `catch_up` would, so that the two agree."""
    if (bridged := _bridged(*_distances(data)) | ~data.followed).all():
        return ask

    def some(visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        rows = np.flatnonzero(bridged[data.lengths > visit.step, visit.step])
        if len(rows) == len(visit):
            return ask(visit, memory)
        table = np.zeros((len(visit), len(data.schema.actions)))
        if len(rows):
            table[rows], after = ask(visit.take(rows), remembered(memory, rows))
            memory = memory and {key: x.copy() for key, x in memory.items()}
            for key, x in (memory or {}).items():
                x[rows] = (after or {})[key]
        return table, memory

    return some
