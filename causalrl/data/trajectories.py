"""The cohort that users hold: its ways in and out, and its subsets."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from causalrl.data import tables
from causalrl.data.arrays import as_frame
from causalrl.data.clock import Step
from causalrl.data.cohort import Cohort
from causalrl.data.ingest import checks, intake, row_checks
from causalrl.data.ingest.codes import Codes, Missing, Real
from causalrl.data.ingest.design import Stages, settle
from causalrl.data.ingest.design.decisions import switches
from causalrl.data.ingest.design.draft import first_of
from causalrl.data.ingest.infer import Endings, Names, Worlds, add_types, name_roles
from causalrl.data.ingest.spacing import Spacing
from causalrl.data.ingest.unnamed import probabilities_in
from causalrl.data.schema import ALWAYS, Schema, existence
from causalrl.data.writing import FilePath, check_destination, write_table
from causalrl.errors import DataError, listing, warn


@dataclass(frozen=True, eq=False, repr=False)
class Trajectories(Cohort):
    """People followed over time. Step 0 is each person's own first row.

    `values` holds (people,) arrays for attributes and covariates, and (people, steps) arrays for
    the rest. Whatever the table's layout, `action[t]`, `reward[t]` and `terminal[t]` follow
    `state[t]`. Labels are level numbers. NaN is a missing cell, or a step after the end.
    """

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        *,
        id: str | None = None,
        time: str | None = None,
        sensitive: Names,
        states: Names,
        action: Names | None = None,
        reward: str | None = None,
        covariates: Names = (),
        context: Names = (),
        score: str | None = None,
        terminal: str | None = None,
        numeric: Names = (),
        worlds: Worlds | None = None,
        layout: str = "decision",
        step: Step | None = None,
        unit: Step | None = None,
        window: str | None = None,
        visits: Sequence[Any] | None = None,
        stages: Stages | None = None,
        allowed: Mapping[Any, str] | None = None,
        endings: Endings | None = None,
        end: str | None = None,
        weights: str | None = None,
        cluster: str | None = None,
        lower_is_better: bool = False,
        randomised: bool = False,
        missing: Missing | None = None,
        real: Real | None = None,
        drop_missing_sensitive: bool = False,
    ) -> Trajectories:
        """Check a table with one row per person and time, in any order.

        In the "decision" layout a row holds a state, the action taken on it and the reward that
        followed. In the "outcome" layout it holds an action, and the reward and state that it led
        to. In the "wide" one it holds all of a person's stages, such as `x1, a1, x2, a2, y`.
        Without `time`, a person's rows are their steps, in order. Without `id` too, each row is a
        person.

        `states` are what the group may affect, and may be empty. `covariates` are fixed for each
        person, and may have blanks. `context` changes over time, and neither the group nor the
        action affects it. `score` is a recorded score that was worked out from those, for
        `audit_score`. With `lower_is_better` the reward is a harm. `randomised` says that chance
        assigned the actions.

        The action and the attributes are labels, but for those named in `numeric`, such as a dose
        or an age. `worlds` gives the values at which a numeric attribute is compared, as in
        {"age": [30, 70]}; by default they are its 10%, 50% and 90% quantiles. A list of columns as
        the `action` means treatments that are given together.

        `step` is the time between decisions, such as 2 or "1 week"; by default it is the usual gap
        between a person's rows. With a `window` ("nearest", "first", "last" or "mean"), visits go
        to the nearest step, and that rule merges those that share one. With `step="irregular"`
        each visit is a step, and dates need the `unit` of time. `visits` lists the values of the
        time column in order, such as ["Baseline", "Mid-course", "End"], and each is then one step.

        `stages` maps a state, the action or the reward to the steps at which it exists, or to
        "all". A final outcome is "last", and an action that is given once and kept is "once". By
        default the blanks tell, and a table that could mean two things is refused. `allowed` maps
        an action to the condition under which it exists, such as "age < 70". `endings` maps labels
        of the terminal column to what each is worth. `end` names a column with the time at which
        follow-up ended; without a `reward`, the time survived is the reward. `weights` names
        sampling weights, and `cluster` sites.

        `missing` maps columns to the codes that mean a blank, such as {"pain": [-999]}; a plain
        list holds for every column. `real` maps columns to odd values that are true, or names
        columns whose values all are.
        """
        roles = name_roles(locals())
        codes = Codes(roles, missing, real)
        table = intake.training_table(frame, roles, codes, drop_missing_sensitive)
        intake.place_rows(table, Spacing(step, unit, window, visits), stages)
        if roles.id not in codes.real:
            row_checks.refuse_split_ids(table)
        add_types(table, codes, endings, allowed, worlds)
        draft = intake.as_draft(table, step)
        del table  # Its arrays are as large as the cohort's.
        draft = settle(draft, stages)
        checks.check_cohort(draft, codes)
        data = cls(*(getattr(draft, part.name) for part in fields(draft)))
        return replace(data, _unnamed=probabilities_in(frame, roles))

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
        stages: Stages | None = None,
        missing: Missing | None = None,
        real: Real | None = None,
    ) -> Trajectories:
        """Check arrays in PyCFRL's shapes: (n, k), (n, T + 1, d), (n, T) and (n, T).

        `stages`, `missing` and `real` are as in `from_frame`.
        """
        arrays = zs, states, actions, rewards
        frame, roles = as_frame(arrays, ids, sensitive_names, state_names, action_name, reward_name)
        return cls.from_frame(frame, **roles, stages=stages, missing=missing, real=real)

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Attributes, states, actions and rewards, in the shapes of `from_arrays`.

        Numeric labels are kept; text labels become level numbers. Covariates are left out.
        """
        return tables.as_arrays(self)

    def to_frame(self, layout: str | None = None) -> pd.DataFrame:
        """The table again, sorted by id and time, in its own layout or the one given."""
        return tables.as_table(self, self.schema.layout if layout is None else layout)

    def to_csv(self, path: FilePath, *, layout: str | None = None) -> None:
        """Write `to_frame(layout)`. The old file stays whole if the write fails."""
        typed = check_destination(path) == ".parquet"
        write_table(tables.as_table(self, layout or self.schema.layout, levels=typed), path)

    def summary(self) -> pd.DataFrame:
        """By group: people, steps, decisions, the share of cells missing, and action counts."""
        return tables.summary(self)

    def take(self, positions: ArrayLike | slice) -> Trajectories:
        """The people at these positions, in that order, with the same schema and `steps`."""
        rows = np.atleast_1d(np.arange(len(self))[positions])  # type: ignore[index]
        weights, sites = (None if x is None else x[rows] for x in (self.weights, self.sites))
        return replace(
            self,
            ids=self.ids[rows],
            start=self.start[rows],
            present=self.present[rows],
            values={name: values[rows] for name, values in self.values.items()},
            weights=weights,
            sites=sites,
        )

    def _in_groups(self, world: np.ndarray | int) -> Trajectories:
        """The same records, with each person put in the group at this position among the worlds."""
        worlds = np.broadcast_to(world, len(self))
        attributes = {name: values[worlds] for name, values in self.schema.world_values.items()}
        return replace(self, values={**self.values, **attributes})

    def split(self, fraction: float, *, seed: int) -> tuple[Trajectories, Trajectories]:
        """A random `fraction` of each group's people, and the rest."""
        if not 0 < fraction < 1:
            raise DataError(f"The fraction to split off must lie between 0 and 1, not {fraction}.")
        rng = np.random.default_rng(seed)
        first = np.zeros(len(self), bool)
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
        _check_design(own, schema)
        _check_decisions(self, schema)
        start = self._restarted(schema)
        values = {name: self.values[name] for name in schema.timing}
        for role in ("baseline", "states", "events"):
            for name in getattr(schema, role):
                if name in schema.made and name not in self.values:
                    # In training, one value of the reward may have been an event that ends.
                    event = schema.payoffs[1] if schema.payoffs else None
                    ends = self.values.get(str(schema.reward), np.nan) == event
                    values[name] = np.where(self.decisions, ends, np.nan)
                    continue
                swapped = (name == schema.action) != (name == own.action)
                if swapped or name not in getattr(own, role):
                    raise DataError(
                        f"These data have no column {name!r} in the role that it had "
                        "in training. Read them with the same keywords."
                    )
                values[name] = self._recoded(name, schema)
        for name in set(own.incomplete) & set(schema.covariates) - set(schema.incomplete):
            blank = np.isnan(values[name])
            if blank.any():
                raise DataError(
                    f"The covariate {name!r} is blank for the people "
                    f"{listing(self.ids[blank].tolist())}. It had no blanks in training, so the "
                    "model cannot impute it. Fill it in, or fit the model to these data."
                )
        if schema.reward in schema.made and schema.terminal:
            values[schema.reward] = schema.payoff(values[schema.terminal])
        for name, presence in schema.stages.items():
            absent = ~existence(presence, self.steps)
            if np.nan_to_num(values[name][:, absent]).any():
                if name not in schema.states:
                    raise DataError(
                        f"These data have {name!r} at a stage where the model has no reward. Fit "
                        "the model to these data, or to data that were read in the same way."
                    )
                warn_of_absent(name)
            values[name] = np.where(absent, np.nan, values[name])
        return replace(self, schema=schema, start=start, values=values)

    def _recoded(self, name: str, schema: Schema) -> np.ndarray:
        """A column's cells, in the level numbers of another schema."""
        old = self.schema.columns[name]
        new = schema.columns[name]
        cells = self.values[name]
        if old.levels == new.levels:
            return cells
        codes, where = np.unique(cells, return_inverse=True)
        recoded = np.array([*map(new.encode_one, old.decode(codes).tolist())])
        return recoded[where].reshape(cells.shape)

    def _restarted(self, schema: Schema) -> np.ndarray:
        """Each person's start on another schema's clock, which must have the same step."""
        old = self.schema.clock
        new = schema.clock
        if old == new:
            return self.start
        person, step = np.nonzero(self.present)
        times = new.read(pd.Series(old.instants(self.times[person, step]), name=self.schema.time))
        start = times[step == 0]
        counted, exact = new.count(start[person], times)
        irregular = old.irregular or new.irregular
        alike = old.describe() == new.describe() if irregular else (exact & (counted == step)).all()
        if not alike:
            raise DataError(
                f"A step is {old.describe()} in these data, but was {new.describe()} "
                "in training. Read them with step= set to the training step."
            )
        return start

    def __repr__(self) -> str:
        schema = self.schema
        named = "; ".join(f"{role}: {', '.join(names)}" for role, names in schema.roles.items())
        named += "; lower is better" * schema.lower_is_better + "; randomised" * schema.randomised
        return (
            f"<Trajectories: {len(self):,} people in {schema.worlds} groups, up to "
            f"{self.steps:,} {'irregular ' if schema.clock.irregular else ''}"
            f"{'step' if self.steps == 1 else 'steps'}"
            f"{f', in {schema.horizon} stages' if schema.horizon else ''}; {named}>"
        )

    def _repr_html_(self) -> str:
        table = self.summary().to_html(escape=True, float_format="{:.3g}".format)
        return f"<p>{html.escape(repr(self)[1:-1])}</p>\n{table}"


def warn_of_absent(name: str) -> None:
    """Say that a state has values at a stage at which the model does not read it."""
    warn(
        f"{name!r} has values at a stage where nobody had it in training, and they are not used. "
        f"To use them, train on data that have them, or read with stages={{{name!r}: 'all'}}."
    )


def _check_decisions(data: Cohort, schema: Schema) -> None:
    """Refuse a decision where the model has none, and the lack of one where it expects one."""
    if data.schema.action is None or not (schema.decides or data.schema.decides):
        return
    expected = existence(schema.decides or ALWAYS, data.steps)
    blank = np.isnan(data.taken)
    chosen = switches(data.taken) if schema.kept else ~blank
    differs = np.where(expected, data.decisions & ~data.decided & blank, chosen)
    if differs.any():
        raise DataError(
            f"These data and the model differ in whether there is a decision for "
            f"{first_of(data, differs)}. Fit the model to these data, or read both with "
            f"stages={{{schema.action!r}: 'all'}}."
        )


def _check_design(own: Schema, theirs: Schema) -> None:
    """Refuse declarations that a model or a policy lacks. They would be lost without a word."""

    def declared(schema: Schema) -> dict[str, Any]:
        return {
            "allowed": {a: x for a, x in zip(schema.actions, schema.allowed, strict=False) if x},
            "endings": dict(zip(schema.levels(schema.terminal)[1:], schema.endings, strict=False)),
            "cluster": schema.cluster,
            "context": schema.context,
            "score": schema.score,
            "lower_is_better": schema.lower_is_better,
            "randomised": schema.randomised,
            "numeric": sorted(schema.numeric),
            "worlds": {x: list(c.marks) for x, c in schema.columns.items() if x in stated},
        }

    stated = [name for name in own.graded if own.columns[name].stated]

    for keyword, ours in declared(own).items():
        other = declared(theirs)[keyword]
        if ours and ours != other:
            raise DataError(
                f"These data have {keyword}={ours!r}, but the model was fitted with "
                f"{other or None!r}. Read them with the same keywords, or fit again."
            )


def histories(frame: pd.DataFrame, schema: Schema) -> tuple[Trajectories, np.ndarray, np.ndarray]:
    """Read people's rows so far with a training schema, and say where each row went.

    Returns the trajectories, and each row's person and step. One person or one step is fine.
    Rewards and terminal flags are never read, and come back as NaN.
    """
    table, values = intake.decision_rows(frame, schema)
    data = Trajectories(schema, table.ids, table.start, table.present, values)
    return data, table.person, table.step
