"""People's records as arrays of people by steps, and who was followed and decided on when."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from causalrl.data.cells import plain
from causalrl.data.conditions import holds
from causalrl.data.schema import ELAPSED, STAGE, Schema, existence, latest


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
    weights: np.ndarray | None = None
    """Each person's sampling weight, as it was given."""
    sites: np.ndarray | None = None
    """A number for each person's site, which tells apart even those that are new to a model."""
    _unnamed: Callable[[str], Any] | None = None
    """Gives a column of the user's table that had no role. See `ingest/unnamed.py`."""

    def __post_init__(self) -> None:
        # Read-only views, since what is cached below would not follow a change.
        vars(self).update(
            ids=_frozen(self.ids),
            start=_frozen(self.start, float),
            present=_frozen(self.present, bool),
            values={name: _frozen(cells, float) for name, cells in self.values.items()},
        )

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

    @property
    def taken(self) -> np.ndarray:
        """(people, steps): the recorded action's level number or dose, or NaN."""
        return self.values[str(self.schema.action)]

    @cached_property
    def acted(self) -> np.ndarray:
        """(people, steps): an action was taken or stood, whether or not it was recorded."""
        schema = self.schema
        if schema.action is None:
            return _frozen(np.zeros_like(self.present))
        # A last row counts if anything followed its state: leaving it out would lose a reward, or
        # turn a death into a dropout.
        counts = self.ends | ~self.last_rows
        for name in set(schema.events) - {schema.terminal}:
            counts |= ~np.isnan(self.values[name])
        return _frozen(counts & self._running)

    @property
    def last_rows(self) -> np.ndarray:
        """(people, steps): the step is the last of the person's follow-up."""
        return np.arange(self.steps) == self.lengths[:, None] - 1

    @property
    def last_decisions(self) -> np.ndarray:
        """(people, steps): the step is the last of the person's `decisions`."""
        return np.arange(self.steps) == self.decisions.sum(1, keepdims=True) - 1

    @cached_property
    def dropouts(self) -> np.ndarray:
        """(people, steps): 1 if follow-up stopped after the step, and 0 if it went on.

        It is NaN where there was no leaving: at an ending, at the last step that anyone reached,
        and at the last time of the records, when a calendar closed on everyone.
        """
        closed = self.times >= self.times[self.followed].max(initial=-np.inf) - 1e-9
        closed[:, self.lengths.max(initial=1) - 1 :] = True
        at_risk = self._running & ~self.ends & ~closed
        return _frozen(np.where(at_risk, self.last_rows, np.nan))

    @cached_property
    def decisions(self) -> np.ndarray:
        """(people, steps): `acted`, or every step of follow-up if there is no action column."""
        return _frozen(self._running) if self.schema.action is None else self.acted

    @cached_property
    def attended(self) -> np.ndarray:
        """(people, steps): the `decided` steps that have a row, so not skipped visits."""
        return _frozen(self.decided & self.present)

    @property
    def decided(self) -> np.ndarray:
        """(people, steps): the `decisions` at which there was a choice, and no action stood."""
        return self.decisions & self.exists(str(self.schema.action))

    @cached_property
    def in_force(self) -> np.ndarray:
        """(people, steps): the action that was taken or that stands. NaN before the first."""
        if not self.schema.decides:
            return self.taken
        taken = self.taken[:, latest(self.schema.decides, self.steps)]
        return _frozen(np.where(self.followed, taken, np.nan))

    @cached_property
    def rewards(self) -> np.ndarray:
        """(people, steps): the reward that followed each decision, and NaN elsewhere.

        It is 0 where none exists, and includes what an ending is worth.
        """
        rewards = np.full(self.present.shape, np.nan)
        schema = self.schema
        if schema.reward is not None:
            shift = int(schema.reward_is_state)
            earned = np.where(self.exists(schema.reward), self.known[schema.reward], 0)
            rewards[:, : self.steps - shift] = earned[:, shift:]
        if schema.endings:
            flags = self.known[str(schema.terminal)]
            rewards += schema.ending_value(flags) + 0 * flags
        return _frozen(np.where(self.decisions, rewards, np.nan))

    @cached_property
    def known(self) -> Mapping[str, np.ndarray]:
        """The `values`, and what follows from them: whoever was seen again had not ended, and an
        ending may fix the reward."""
        terminal = self.schema.terminal
        if terminal is None:
            return self.values
        again = self.decisions & ~self.last_rows
        flags = self.values[terminal]
        known = {**self.values, terminal: _frozen(np.where(again & np.isnan(flags), 0, flags))}
        reward = str(self.schema.reward)
        steps = np.arange(self.steps)[None]
        for condition, amount in self.schema.fixed.get(reward, ()):
            fixed = holds(condition, {terminal: known[terminal], STAGE: steps})
            unrecorded = np.isnan(known[reward]) & self.exists(reward)
            known[reward] = _frozen(np.where(fixed & unrecorded, amount, known[reward]))
        return known

    def exists(self, name: str) -> np.ndarray:
        """For each step, whether the variable exists at that stage."""
        return existence(self.schema.presence(name), self.steps)

    def known_at(self, step: int) -> dict[str, np.ndarray]:
        """What a condition may read at a step, for everyone."""
        schema = self.schema
        values = {name: self.values[name] for name in schema.covariates}
        values |= {name: self.values[name][:, step] for name in schema.states + schema.timing}
        previous = self.in_force[:, step - 1] if schema.action else np.nan
        return schema.known_at(step, values, self.times[:, step], previous)

    def allowed(self, *, unknown: bool = False) -> np.ndarray:
        """(people, steps, actions): `Schema.open_actions` for every record."""
        steps = map(self.known_at, range(self.steps))
        return np.stack([self.schema.open_actions(x, unknown=unknown).T for x in steps], 1)

    @property
    def choices(self) -> np.ndarray:
        """(people, steps, actions): `Schema.choices` for every record."""
        return np.stack([self.schema.choices(self.known_at(k)).T for k in range(self.steps)], 1)

    @cached_property
    def mass(self) -> np.ndarray:
        """How much each person counts. The weights are scaled to add up to the number of equally
        weighted people who would tell as much, (Σ w)² / Σ w² (Kish 1965)."""
        if self.weights is None:
            return _frozen(np.ones(len(self)))
        relative = self.weights / self.weights.max()
        return _frozen(relative * relative.sum() / (relative @ relative))

    def evidence(self, given: Collection[str]) -> np.ndarray:
        """How much each person counts in a likelihood that is `given` these columns.

        It is the `mass`, scaled within the groups of the attributes among them. So a group that
        was oversampled tells as much about itself as its people do, however little they weigh.
        """
        if self.weights is None:
            return self.mass
        read = [k for k, name in enumerate(self.schema.sensitive) if name in given]
        strata = np.unique(self.schema.world_codes[:, read], axis=0, return_inverse=True)[1]
        stratum = strata.ravel()[self.world]
        totals, squares = (np.bincount(stratum, self.mass**power) for power in (1, 2))
        return self.mass * totals[stratum] / squares[stratum]

    @property
    def group_sizes(self) -> np.ndarray:
        """The `mass` of each world's people."""
        return np.bincount(self.world, self.mass, self.schema.worlds)

    def representatives(self) -> np.ndarray:
        """People who, counted equally, stand for each weighted group. Some may come twice."""
        if self.weights is None:
            return np.arange(len(self))
        counts = self.evidence(self.schema.sensitive)
        order = np.lexsort((counts, self.world))
        marks = np.arange(0.5, counts.sum())
        return np.sort(order[counts[order].cumsum().searchsorted(marks)])

    @cached_property
    def world(self) -> np.ndarray:
        """Each person's group, as a position in `schema.world_names`."""
        return _frozen(self.schema.group_of(self.values))

    @cached_property
    def times(self) -> np.ndarray:
        """(people, steps): model time, which runs on past the end of follow-up."""
        if self.schema.clock.irregular:
            gaps = np.nan_to_num(self.values[ELAPSED], nan=1.0) * (np.arange(self.steps) > 0)
            return _frozen((self.start[:, None] + gaps.cumsum(1)).round(10))
        return _frozen(self.start[:, None] + np.arange(self.steps) * self.schema.clock.step)

    @cached_property
    def waits(self) -> np.ndarray:
        """(people, steps): the units of time until the next step, for a discount. Where nobody
        knows, it is the usual wait."""
        if not self.schema.clock.irregular:
            return np.broadcast_to(1.0, self.present.shape)
        waits = np.roll(self.values[ELAPSED], -1, 1)
        known = waits[~np.isnan(waits)]
        return _frozen(np.nan_to_num(waits, nan=np.median(known) if len(known) else 1.0))

    @cached_property
    def horizon(self) -> int:
        """The most decisions that anyone faced."""
        return int(self.decisions.sum(1).max(initial=0))

    @cached_property
    def digest(self) -> str:
        """A SHA-256 fingerprint of the schema and the records, whatever the order of the rows."""
        steps = int(self.lengths.max(initial=1))
        parts = [self.start, self.present, *(self.values[name] for name in sorted(self.values))]
        if self.weights is not None:
            parts.append(self.weights)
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
        return self.values[self.schema.terminal] > 0

    @property
    def _running(self) -> np.ndarray:
        """Followed, and not ended by an earlier step."""
        if self.schema.terminal is None:
            return self.followed
        ends = self.ends
        return self.followed & (ends.cumsum(1) == ends)
