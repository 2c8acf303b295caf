"""A validated cohort, held as arrays of people by steps."""

from __future__ import annotations

import hashlib
import html
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from causalrl.data import arrays, checks, tables
from causalrl.data.cells import plain
from causalrl.data.clock import Step
from causalrl.data.infer import Names, name_roles
from causalrl.data.intake import decision_rows, training_rows
from causalrl.data.schema import Schema
from causalrl.data.writing import write_table
from causalrl.errors import DataError


def _frozen(array: ArrayLike, dtype: type | None = None) -> np.ndarray:
    view = np.asarray(array, dtype=dtype).view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, eq=False, repr=False)
class Trajectories:
    """People followed over time. Step 0 is each person's own first row.

    `values` holds (people,) arrays for attributes and covariates, and (people, steps) arrays for
    the rest. Whatever the table's layout, `action[t]`, `reward[t]` and `terminal[t]` follow
    `state[t]`. Labels are level numbers. NaN is a missing cell, or a step after the end.
    """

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

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        *,
        id: str | None = None,
        time: str | None = None,
        sensitive: Names,
        states: Names,
        action: str | None = None,
        reward: str | None = None,
        covariates: Names = (),
        terminal: str | None = None,
        layout: str = "decision",
        step: Step | None = None,
        drop_missing_sensitive: bool = False,
    ) -> Trajectories:
        """Check a table with one row per person and time, in any order.

        In the "decision" layout a row holds a state, the action taken on it and the reward that
        followed. In the "outcome" layout it holds an action, and the reward and state that it led
        to. Without `id` and `time`, each row is a person. `step` is the time between decisions,
        such as 2 or "1 week"; by default it is the usual gap between a person's rows.
        """
        roles = name_roles(
            id=id,
            time=time,
            sensitive=sensitive,
            states=states,
            action=action,
            reward=reward,
            covariates=covariates,
            terminal=terminal,
            layout=layout,
        )
        grid, values = training_rows(frame, roles, step, drop_missing_sensitive)
        data = cls(grid.schema, grid.ids, grid.start, grid.present, values)
        checks.check_cohort(data)
        return data

    @classmethod
    def from_arrays(
        cls,
        zs: ArrayLike,
        states: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        *,
        ids: ArrayLike | None = None,
        sensitive_names: Sequence[str] | None = None,
        state_names: Sequence[str] | None = None,
        action_name: str = "action",
        reward_name: str = "reward",
    ) -> Trajectories:
        """Check arrays in PyCFRL's shapes: (n, k), (n, T + 1, d), (n, T) and (n, T)."""
        frame, roles = arrays.as_frame(
            zs,
            states,
            actions,
            rewards,
            ids,
            sensitive_names,
            state_names,
            action_name,
            reward_name,
        )
        return cls.from_frame(frame, **roles)

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Attributes, states, actions and rewards, in the shapes of `from_arrays`.

        Numeric labels are kept; text labels become level numbers. Covariates are left out.
        """
        return arrays.as_arrays(self)

    def to_frame(self, layout: str | None = None) -> pd.DataFrame:
        """The table again, sorted by id and time, in its own layout or the one given."""
        return tables.as_table(self, self.schema.layout if layout is None else layout)

    def to_csv(self, path: str | os.PathLike[str], *, layout: str | None = None) -> None:
        """Write `to_frame(layout)`. The old file stays whole if the write fails."""
        write_table(self.to_frame(layout), path)

    def summary(self) -> pd.DataFrame:
        """By group: people, steps, decisions, the share of cells missing, and action counts."""
        return tables.summary(self)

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
        return _frozen((inner | recorded | self._ends) & self._running)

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
    def _ends(self) -> np.ndarray:
        if self.schema.terminal is None:
            return np.zeros_like(self.present)
        return self.values[self.schema.terminal] == 1

    @property
    def _running(self) -> np.ndarray:
        """Followed, and not ended by an earlier step."""
        if self.schema.terminal is None:
            return self.followed
        ends = self._ends
        return self.followed & (ends.cumsum(1) == ends)

    def take(self, positions: ArrayLike | slice) -> Trajectories:
        """The people at these positions, in that order, with the same schema and `steps`."""
        rows = np.atleast_1d(np.arange(len(self))[positions])  # type: ignore[index]
        return Trajectories(
            self.schema,
            self.ids[rows],
            self.start[rows],
            self.present[rows],
            {name: values[rows] for name, values in self.values.items()},
        )

    def split(self, fraction: float, *, seed: int) -> tuple[Trajectories, Trajectories]:
        """A random `fraction` of each group's people, and the rest."""
        if not 0 < fraction < 1:
            raise DataError(f"The fraction to split off must lie between 0 and 1, not {fraction}.")
        rng, first = np.random.default_rng(seed), np.zeros(len(self), dtype=bool)
        for world in np.unique(self.world):
            members = rng.permutation(np.flatnonzero(self.world == world))
            # Both parts get someone from every group of two or more.
            first[members[: max(1, min(round(fraction * len(members)), len(members) - 1))]] = True
        if first.all():
            raise DataError("No group has two people, so the data cannot be split.")
        return self.take(first), self.take(~first)

    def conform(self, schema: Schema) -> Trajectories:
        """The same people, in the levels and the clock of another table's schema."""
        own = self.schema
        if schema is own or schema == own:
            return self
        values = {}
        for role in ("baseline", "states", "events"):
            for name in getattr(schema, role):
                swapped = (name == schema.action) != (name == own.action)
                if swapped or name not in getattr(own, role):
                    raise DataError(
                        f"These data have no column {name!r} in the role that it had "
                        "in training. Read them with the same keywords."
                    )
                values[name] = self._recoded(name, schema)
        return replace(self, schema=schema, start=self._restarted(schema), values=values)

    def _recoded(self, name: str, schema: Schema) -> np.ndarray:
        old, new, cells = self.schema.columns[name], schema.columns[name], self.values[name]
        if old == new:
            return cells
        codes, where = np.unique(cells, return_inverse=True)
        recoded = np.array([new.encode_one(label) for label in old.decode(codes).tolist()])
        return recoded[where].reshape(cells.shape)

    def _restarted(self, schema: Schema) -> np.ndarray:
        old, new = self.schema.clock, schema.clock
        if old == new:
            return self.start
        person, step = np.nonzero(self.present)
        times = new.read(pd.Series(old.label(self.times[person, step]), name=self.schema.time))
        start = times[step == 0]
        counted, exact = new.count(start[person], times)
        if not (exact & (counted == step)).all():
            raise DataError(
                f"A step is {old.describe()} in these data, but was {new.describe()} "
                "in training. Read them with step= set to the training step."
            )
        return start

    def __repr__(self) -> str:
        schema = self.schema
        roles: dict[str, Any] = {
            role: getattr(schema, role)
            for role in ("sensitive", "covariates", "states", "action", "reward", "terminal")
        }
        named = "; ".join(
            f"{role}: {names if isinstance(names, str) else ', '.join(names)}"
            for role, names in roles.items()
            if names
        )
        return (
            f"<Trajectories: {len(self):,} people in {schema.worlds} groups, up to "
            f"{self.steps:,} step{'s' * (self.steps != 1)}; {named}>"
        )

    def _repr_html_(self) -> str:
        table = self.summary().to_html(escape=True, float_format="{:.3g}".format)
        return f"<p>{html.escape(repr(self)[1:-1])}</p>\n{table}"


def histories(frame: pd.DataFrame, schema: Schema) -> tuple[Trajectories, np.ndarray, np.ndarray]:
    """Read people's rows so far with a training schema, and say where each row went.

    Returns the trajectories, and each row's person and step. One person or one step is fine.
    Rewards and terminal flags are never read, and come back as NaN.
    """
    grid, values = decision_rows(frame, schema)
    return Trajectories(schema, grid.ids, grid.start, grid.present, values), grid.person, grid.step
