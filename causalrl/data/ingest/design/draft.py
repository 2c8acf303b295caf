"""A cohort whose design is still being settled, and the questions that are asked of its blanks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from causalrl.data.cohort import Cohort
from causalrl.data.ingest.design.stages import as_presence
from causalrl.data.ingest.grid import visit_name
from causalrl.data.schema import existence, only_at
from causalrl.errors import DataError


class Draft(Cohort):
    """A cohort with the cells as they were written. Masks of cells are (people, steps), and masks
    of stages are (steps,)."""

    @property
    def action(self) -> str:
        """The name of the action column."""
        return str(self.schema.action)

    @property
    def reward(self) -> str:
        """The name of the reward column."""
        return str(self.schema.reward)

    @property
    def amounts(self) -> np.ndarray:
        """The reward column as it was written. `rewards` is that column read by the design."""
        return self.values[self.reward]

    def recorded(self, *names: str) -> np.ndarray:
        """Where any of these columns has a value."""
        return sum((~np.isnan(self.values[name]) for name in names), np.zeros_like(self.present))

    @cached_property
    def has_state(self) -> np.ndarray:
        return self.recorded(*self.schema.states)

    @cached_property
    def has_action(self) -> np.ndarray:
        return self.recorded(self.action)

    @cached_property
    def has_reward(self) -> np.ndarray:
        return self.recorded(self.reward)

    @property
    def paid(self) -> np.ndarray:
        """Where the reward is neither blank nor 0."""
        return self.has_reward & (self.amounts != 0)

    @property
    def earlier_decisions(self) -> np.ndarray:
        """The decisions before each person's last."""
        return self.decisions & ~self.last_decisions

    @property
    def visited(self) -> np.ndarray:
        """The decisions that have a row. An empty row is a visit that did not take place, unless
        the states are only ever recorded at entry."""
        filled = self.recorded(
            *set(self.schema.changing) - {self.schema.terminal, *self.schema.made}
        )
        return self.decisions & self.present & (filled | ~self.has_state[:, 1:].any())

    def changed(self, **fields: Any) -> Draft:
        """The data with other fields in their schema."""
        return replace(self, schema=replace(self.schema, **fields))

    def with_values(self, name: str, values: np.ndarray) -> Draft:
        """The data with other cells in one column."""
        return replace(self, values={**self.values, name: values})

    def with_terminal(self, flags: np.ndarray) -> Draft:
        """The data with a terminal column that the user's table did not have."""
        schema = self.schema.with_made("terminal", "ended")
        return replace(self, schema=schema).with_values(str(schema.terminal), flags)

    def with_stages(self, name: str, exists: np.ndarray) -> Draft:
        """The data with a state or the reward that exists only at this mask over the stages."""
        if exists.all():
            return self
        return self.changed(stages={**self.schema.stages, name: as_presence(exists)})

    def given_stages(self, name: str, given: Iterable[int]) -> np.ndarray:
        """The stages that the user listed, as a mask. A value at any other is an error."""
        exists = existence(only_at(given), self.steps)
        # No reward may also be written as 0.
        is_reward = name == self.schema.reward and not self.schema.reward_is_state
        stray = (self.paid if is_reward else self.recorded(name)) & ~exists
        if stray.any():
            raise DataError(
                f"{name!r} has a value outside its stages, for {first_of(self, stray)}. Leave it "
                "blank, or give it more stages. Stages count from 0, and a reward has the stage of "
                "the decision that it follows."
            )
        return exists


def first_of(data: Cohort, cells: np.ndarray) -> str:
    """The person and the time of the first of these (person, step) cells, for a message."""
    person, step = np.argwhere(cells)[0]
    return visit_name(data.schema, data.ids[person], data.times[person, step])
