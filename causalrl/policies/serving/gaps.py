"""Carrying a policy's memory over the visits that a person skipped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from causalrl.data import Schema
from causalrl.errors import DataError, listing
from causalrl.policies.visit import Memory, Visit

Ask = Callable[[Visit, Memory], tuple[np.ndarray, Memory]]


def actions_around(
    schema: Schema, gap: int, given: np.ndarray, on_row: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The action that followed the last visit, and the one just before a visit `gap` steps later.

    The caller has `given` the first. In the outcome layout the second is `on_row`, and where it
    is recorded it counts alone, as it does in a table.
    """
    recorded = ~np.isnan(on_row)
    if gap > 1:
        return np.where(recorded, np.nan, given), on_row
    if (differ := recorded & ~np.isnan(given) & (given != on_row)).any():
        said, shown = schema.action_column.decode([given[differ][0], on_row[differ][0]])
        raise DataError(
            f"previous_action is {listing([said])}, but the row's {schema.action!r} is "
            f"{listing([shown])}. In the outcome layout they are the same action. Correct one."
        )
    taken = np.where(recorded, on_row, given)
    return taken, taken


@dataclass(frozen=True)
class Gap:
    """The way from people's last visit to this one. The steps between had nothing recorded."""

    steps: int
    on_row: np.ndarray
    """The action on this visit's row in the outcome layout, and otherwise NaN."""
    standing: np.ndarray
    """The action that was in force before the last visit."""

    def previous_actions(self, visit: Visit) -> list[np.ndarray]:
        """For each step up to the visit's, the action before it."""
        schema = visit.schema
        first, last = actions_around(schema, self.steps, visit.previous_action, self.on_row)
        taken = [first, *[np.full(len(visit), np.nan)] * (self.steps - 1)]
        taken[-1] = last
        found = [self.standing]
        for step, action in enumerate(taken, visit.step - self.steps):
            stands = step >= 0 and not schema.decides_at(step)
            found.append(found[-1] if stands else action)
        return found[1:]


def catch_up(
    ask: Ask, visit: Visit, gap: Gap, memory: Memory, *, remembers: bool
) -> tuple[Visit, np.ndarray, Memory]:
    """The visit with the action just before it, its answer, and the next memory.

    Blank steps change nothing for a policy that does not remember them, so it is spared them.
    """
    schema = visit.schema
    unseen = {**visit.values, **dict.fromkeys(schema.states, np.full(len(visit), np.nan))}
    *earlier, last = gap.previous_actions(visit)
    for left in range(gap.steps - 1, 0, -1) if remembers else ():
        time = visit.time - left * schema.clock.step
        skipped = Visit(schema, visit.step - left, visit.ids, time, unseen, earlier[-left])
        memory = ask(skipped, memory)[1]
    visit = replace(visit, previous_action=last)
    return visit, *ask(visit, memory)
