"""People's records as arrays of people by steps, and who was followed and decided on when."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from causalrl.data.cells import plain
from causalrl.data.schema import Schema


def _frozen(array: ArrayLike, dtype: type | None = None) -> np.ndarray:
    view = np.asarray(array, dtype=dtype).view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """The arrays of `Trajectories`."""

    schema: Schema
    ids: np.ndarray
    start: np.ndarray
    present: np.ndarray
    values: Mapping[str, np.ndarray]

    def __post_init__(self) -> None:
        object.__setattr__(self, "ids", _frozen(self.ids))
        object.__setattr__(self, "start", _frozen(self.start, float))
        object.__setattr__(self, "present", _frozen(self.present, bool))
        object.__setattr__(self, "values", {k: _frozen(v, float) for k, v in self.values.items()})

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def steps(self) -> int:
        return self.present.shape[1]

    @cached_property
    def lengths(self) -> np.ndarray:
        """Steps from each person's first row to their last, skipped visits included."""
        return _frozen(self.steps - self.present[:, ::-1].argmax(1))

    @cached_property
    def followed(self) -> np.ndarray:
        """(people, steps): the step lies within the person's follow-up."""
        return _frozen(np.arange(self.steps) < self.lengths[:, None])

    @cached_property
    def acted(self) -> np.ndarray:
        """(people, steps): an action was taken, whether or not it was recorded."""
        if self.schema.action is None:
            return _frozen(np.zeros_like(self.present))
        inner = np.arange(self.steps) < self.lengths[:, None] - 1
        recorded = ~np.isnan(self.values[self.schema.action])
        # A step that ended the process is a decision even if its action is blank: leaving it out
        # would turn a death into a dropout.
        return _frozen((inner | recorded | self.ends) & self._running)

    @cached_property
    def decisions(self) -> np.ndarray:
        """(people, steps): `acted`, or every step of follow-up if there is no action column."""
        return _frozen(self._running) if self.schema.action is None else self.acted

    @cached_property
    def attended(self) -> np.ndarray:
        """(people, steps): the `decisions` that have a row, so not those at skipped visits."""
        return _frozen(self.decisions & self.present)

    @cached_property
    def rewards(self) -> np.ndarray:
        """(people, steps): the reward that followed each decision, and NaN elsewhere."""
        rewards = np.full(self.present.shape, np.nan)
        if self.schema.reward is not None:
            shift = int(self.schema.reward_is_state)
            rewards[:, : self.steps - shift] = self.values[self.schema.reward][:, shift:]
        return _frozen(np.where(self.decisions, rewards, np.nan))

    @cached_property
    def known(self) -> Mapping[str, np.ndarray]:
        """The `values`, and what follows from them: whoever was seen again had not ended."""
        if (terminal := self.schema.terminal) is None:
            return self.values
        again = self.decisions & (np.arange(self.steps) < self.lengths[:, None] - 1)
        flags = self.values[terminal]
        return {**self.values, terminal: _frozen(np.where(again & np.isnan(flags), 0, flags))}

    @cached_property
    def world(self) -> np.ndarray:
        """Each person's group, as a position in `schema.world_names`."""
        codes = [self.values[name].astype(np.int64) for name in self.schema.sensitive]
        return _frozen(np.ravel_multi_index(codes, self.schema.world_shape))

    @cached_property
    def times(self) -> np.ndarray:
        """(people, steps): model time, which runs on past the end of follow-up."""
        return _frozen(self.start[:, None] + np.arange(self.steps) * self.schema.clock.step)

    @cached_property
    def horizon(self) -> int:
        """The most decisions that anyone faced."""
        return int(self.decisions.sum(1).max(initial=0))

    @cached_property
    def digest(self) -> str:
        """A SHA-256 fingerprint of the schema and the records, whatever the order of the rows."""
        steps = int(self.lengths.max(initial=1))
        parts = [self.start, self.present, *(self.values[name] for name in sorted(self.values))]
        records = np.column_stack([p if p.ndim == 1 else p[:, :steps] for p in parts])
        records = np.where(np.isnan(records), np.inf, records + 0.0)  # one NaN, and one zero
        # Without an id column the ids are row positions, which say nothing about the people.
        order = np.argsort(self.ids) if self.schema.has_id else np.lexsort(records.T)
        ids = [plain(id) for id in self.ids[order].tolist()] if self.schema.has_id else []
        heading = json.dumps([self.schema.to_dict(), ids], sort_keys=True)
        return hashlib.sha256(heading.encode() + records[order].astype("<f8").tobytes()).hexdigest()

    @property
    def ends(self) -> np.ndarray:
        """(people, steps): the step ended the process."""
        if self.schema.terminal is None:
            return np.zeros_like(self.present)
        return self.values[self.schema.terminal] == 1

    @property
    def _running(self) -> np.ndarray:
        """Followed, and not ended by an earlier step."""
        if self.schema.terminal is None:
            return self.followed
        ends = self.ends
        return self.followed & (ends.cumsum(1) == ends)
