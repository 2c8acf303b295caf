"""Refusing the requests to which a policy's answer would not be the audited one: a lost history,
a decision beyond the horizon, and a value that the training data give no reason to believe."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from causalrl.data import Schema, Trajectories
from causalrl.data.conditions import variables_of
from causalrl.data.ingest.grid import time_name
from causalrl.data.schema import STAGE
from causalrl.engine.step import follow_up
from causalrl.errors import DataError, listing
from causalrl.model.admissible import check_step
from causalrl.model.model import Model
from causalrl.policies.serving.request import Request
from causalrl.policies.serving.training_range import UNKNOWN, TrainingRange
from causalrl.policies.visit import Visit

_REBUILD = (
    "Without the earlier visits the decision is not the one that was audited, and may be unfair. "
    "Include the earlier rows; for decide(), give the last memory, or those rows as past=."
)


def reads_the_past(schema: Schema, variables: set[str]) -> bool:
    """Whether any of these variables is one that today's row alone does not tell."""
    return bool(variables & {schema.last_action, STAGE, *schema.timing, *schema.stages})


def _whose(visit: Visit, rows: np.ndarray) -> str:
    """The people of some rows, for a message, if they have ids."""
    ids = [person for person in dict.fromkeys(visit.ids[rows].tolist()) if person is not None]
    return f" for {'the people' if len(ids) > 1 else 'person'} {listing(ids, 3)}" if ids else ""


def _when(visit: Visit, rows: np.ndarray) -> str:
    """The time of the first of some rows, for a message, if the study has times."""
    schema = visit.schema
    return f" at {schema.time} {time_name(schema, visit.time[rows][0])}" if schema.has_time else ""


@dataclass(frozen=True)
class Gate:
    """What one policy needs of the rows that it serves."""

    training_range: TrainingRange | None = None
    model: Model | None = None
    """The model that builds its fair state."""
    remembers: bool = True
    """Whether earlier visits can change its answer to a row that has no blank."""
    carried: Collection[str] = ()
    """The columns whose last recorded value stands in for a blank."""
    horizon: int | None = None
    """How many decisions it was learnt for, if it was learnt for a fixed number."""
    reads_values: bool = True
    steady: bool = True
    """Whether it is known to keep arrays in its memory either after every visit or after none."""

    def admit_records(
        self, data: Trajectories, request: Request, *, deciding: bool = False
    ) -> Request:
        """Check people's whole histories. The request comes back with what they show.

        With `deciding`, the caller has said which rows are the past, and will act on the last.
        """
        lone = data.steps == 1 and not deciding
        request = replace(
            request,
            bare=lone,
            doubt="nobody has more than one row" if lone and len(data) > 1 else "",
            closing=data.steps - 1 if data.horizon < data.steps and not deciding else None,
        )
        for step, people, _ in follow_up(data.lengths):
            self.admit(Visit.recorded(data, people, step), request)
        return request

    def admit(self, visit: Visit, request: Request) -> None:
        """Check people who are at the same step. Those at step 0 came with no history."""
        if request.internal or not len(visit):
            return
        training = self.training_range or TrainingRange.presumed(visit.schema.clock)
        if visit.step == 0:
            self._check_history(visit, request, training)
        if self.horizon and self.horizon <= visit.step != request.closing:
            rows = visit.choices.sum(1) > 1
            if rows.any():
                raise DataError(
                    f"This policy was learnt for {self.horizon} decisions, and is asked about "
                    f"number {visit.step + 1}{_whose(visit, rows)}{_when(visit, rows)}. Its last "
                    "rule looks no further ahead. Leave out the later rows, or train for more "
                    "decisions: with a longer horizon=, or on data that have those stages."
                )
        if self.reads_values or visit.schema.allowed:
            self._check_values(visit, request, training)

    def _check_history(self, visit: Visit, request: Request, training: TrainingRange) -> None:
        """Refuse first rows that look like later ones, where the past could change the answer."""
        schema = visit.schema
        by_design = bool(schema.decides) or reads_the_past(schema, variables_of(*schema.conditions))
        at_stake = np.full(len(visit), self.remembers or by_design)
        for name in self.carried:
            at_stake |= np.isnan(visit.values[name]) & schema.exists(name, 0)
        rows = at_stake & ~np.isnan(visit.previous_action)
        if rows.any():
            raise DataError(
                f"The history is lost{_whose(visit, rows)}: there is a previous action, but no "
                f"memory. {_REBUILD} At a first visit, leave out previous_action."
            )
        if request.first_visit or not training.entry or not at_stake.any():
            return
        for sign, suspects in training.entry.signs_of_loss(visit.time, request).items():
            rows = suspects & at_stake
            if rows.any():
                begins = "" if request.untimed else f"it begins{_when(visit, rows)}, and "
                raise DataError(
                    f"The history may be lost{_whose(visit, rows)}: {begins}{sign}. {_REBUILD} "
                    "If there were no earlier visits, say so with first_visit=True."
                )

    def _check_values(self, visit: Visit, request: Request, training: TrainingRange) -> None:
        """Refuse codes for missing, far values, and those that the model rules out, unless the
        caller has called them real."""
        unvouched = dict(visit.values)
        if visit.schema.dosed:
            unvouched[str(visit.schema.action)] = visit.previous_action
        for name, real in request.real.items():
            if name in unvouched:
                vouched = real is None or np.isin(unvouched[name], real)
                unvouched[name] = np.where(vouched, np.nan, unvouched[name])
        for name, cells in unvouched.items():
            rows = training.limits.get(name, UNKNOWN).exceeded(cells)
            if not rows.any():
                continue
            what = "a usual code for a missing value"
            if name in training.ranges:
                low, high = training.ranges[name]
                what = f"far outside the training data (mostly {low:.4g} to {high:.4g})"
            fix = "If it means missing, leave it blank."
            if name in visit.schema.timing:
                fix = "Correct the time if it is wrong."
            raise DataError(
                f"{name!r} is {listing(np.unique(cells[rows]).tolist(), 3)}{_whose(visit, rows)}"
                f"{_when(visit, rows)}, {what}. {fix} If it is real, say so with real={name!r}."
            )
        if self.model:
            check_step(self.model, visit.step, visit.ids, {x: unvouched[x] for x in visit.values})
