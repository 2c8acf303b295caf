"""Refusing the requests to which a policy's answer would not be the audited one."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from causalrl.data import Schema, Trajectories
from causalrl.data.conditions import Condition, variables_of
from causalrl.data.ingest.grid import time_name
from causalrl.data.schema import STAGE
from causalrl.engine.step import follow_up
from causalrl.errors import DataError, listing
from causalrl.model.admissible import check_step
from causalrl.model.model import Model
from causalrl.policies.serving.entry import Entry
from causalrl.policies.serving.request import Request
from causalrl.policies.serving.training_range import UNKNOWN, TrainingRange
from causalrl.policies.visit import Visit

_REBUILD = (
    "Without the earlier visits the decision is not the one that was audited, and may be unfair. "
    "Include the earlier rows; for decide(), give the last memory, or those rows as past=."
)


def reads_the_past(schema: Schema, *conditions: Condition | None) -> bool:
    """Whether the conditions read something that today's row alone does not tell."""
    past = {schema.last_action, STAGE, *schema.timing, *schema.stages}
    return bool(variables_of(*conditions) & past)


def _whose(visit: Visit, rows: np.ndarray) -> str:
    known = [x for x in dict.fromkeys(visit.ids[rows].tolist()) if x is not None]
    return f" for {'the people' if len(known) > 1 else 'person'} {listing(known, 3)}" * bool(known)


def _when(visit: Visit, rows: np.ndarray) -> str:
    schema = visit.schema
    return f" at {schema.time} {time_name(schema, visit.time[rows][0])}" * schema.has_time


@dataclass(frozen=True)
class Gate:
    """What one policy needs of the rows that it serves."""

    schema: Schema
    familiar: TrainingRange | None = None
    remembers: bool = True
    """Whether earlier visits can change its answer to a row that has no blank."""
    carried: Collection[str] = ()
    """The columns whose last recorded value stands in for a blank."""
    reads_values: bool = True
    steady: bool = True
    """Whether it is known to keep arrays in its memory either after every visit or after none."""
    horizon: int | None = None
    """How many decisions it was learnt for, if it was learnt for a fixed number."""
    model: Model | None = None
    """The model that builds its fair state."""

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
            doubt="nobody has more than one row" * (lone and len(data) > 1),
            closing=data.steps - 1 if data.horizon < data.steps and not deciding else None,
        )
        for step, people, _ in follow_up(data.lengths):
            self.admit(Visit.recorded(data, people, step), request)
        return request

    def admit(self, visit: Visit, request: Request) -> None:
        """Check people who are at the same step. Those at step 0 came with no history."""
        if request.supposed or not len(visit):
            return
        if visit.step == 0:
            self._check_history(visit, request)
        self._check_horizon(visit, request)
        if self.reads_values or self.schema.allowed:
            self._check_values(visit, request)

    def _check_history(self, visit: Visit, request: Request) -> None:
        schema = self.schema
        by_design = bool(schema.decides) or reads_the_past(schema, *schema.conditions)
        at_stake = np.full(len(visit), self.remembers or by_design)
        for name in self.carried:
            at_stake |= np.isnan(visit.values[name]) & schema.exists(name, 0)
        if (rows := at_stake & ~np.isnan(visit.previous_action)).any():
            raise DataError(
                f"The history is lost{_whose(visit, rows)}: there is a previous action, but no "
                f"memory. {_REBUILD} At a first visit, leave out previous_action."
            )
        if request.first_visit or not at_stake.any():
            return
        for suspects, sign in self._signs_of_loss(visit.time, request):
            if (rows := suspects & at_stake).any():
                begins = f"it begins{_when(visit, rows)}, and " * (not request.untimed)
                raise DataError(
                    f"The history may be lost{_whose(visit, rows)}: {begins}{sign}. {_REBUILD} "
                    "If there were no earlier visits, say so with first_visit=True."
                )

    def _signs_of_loss(
        self, starts: np.ndarray, request: Request
    ) -> Iterator[tuple[np.ndarray, str]]:
        """For each sign, whose first row shows it."""
        entry = self.familiar.entry if self.familiar else Entry.presumed(self.schema.clock)
        if entry is None:
            return
        yield entry.too_late(starts), "that is after the usual time of entry"
        yield entry.cut_off(starts), "far more people begin then than did at once in training"
        if request.doubt:
            yield request.untimed | entry.could_follow_a_visit(starts), request.doubt
        if request.bare:
            unknown = request.untimed | entry.after_the_records(starts)
            yield unknown, "nothing shows whether that is a first visit"

    def _check_horizon(self, visit: Visit, request: Request) -> None:
        if self.horizon is None or visit.step < self.horizon or visit.step == request.closing:
            return
        if (rows := visit.choices.sum(1) > 1).any():
            raise DataError(
                f"This policy was learnt for {self.horizon} decisions, and is asked about number "
                f"{visit.step + 1}{_whose(visit, rows)}{_when(visit, rows)}. Its last rule looks "
                "no further ahead. Leave out the later rows, or train for more decisions: with a "
                "longer horizon=, or on data that have those stages."
            )

    def _check_values(self, visit: Visit, request: Request) -> None:
        familiar = self.familiar or TrainingRange({}, {}, None)
        unvouched = dict(visit.values)
        for name, cells in visit.values.items():
            if self.schema.columns[name].levels is not None:
                continue
            if name in request.real:
                cells = np.where(request.vouches_for(name, cells), np.nan, cells)
                unvouched[name] = cells
            if not (rows := familiar.limits.get(name, UNKNOWN).exceeded(cells)).any():
                continue
            what = "a usual code for a missing value"
            if usual := familiar.ranges.get(name):
                what = f"far outside the training data (mostly {usual[0]:.4g} to {usual[1]:.4g})"
            fix = "If it means missing, leave it blank."
            if name in self.schema.timing:
                fix = "Correct the time if it is wrong."
            raise DataError(
                f"{name!r} is {listing(np.unique(cells[rows]).tolist(), 3)}{_whose(visit, rows)}"
                f"{_when(visit, rows)}, {what}. {fix} If it is real, say so with real={name!r}."
            )
        if self.model:
            check_step(self.model, visit.step, visit.ids, unvouched)
