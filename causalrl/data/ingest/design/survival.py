"""Time to an event: from the time at which follow-up ended to a terminal flag at every step.

A person who is censored part of the way through a step ran part of its risk. To count all such
people as survivors would lower its hazard, and to count none would raise it: to 1, where a trial
closes. So a share of them count, which leaves the odds of an ending those of a whole step.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from causalrl.data import limits
from causalrl.data.cells import plain
from causalrl.data.ingest.design.decisions import switches
from causalrl.data.ingest.grid import Grid, encode, time_name
from causalrl.errors import DataError, listing

_ROUNDING = 1e-9


@dataclass(frozen=True)
class FollowUp:
    """The rows on a grid that runs to each person's end, and how their follow-up ended."""

    grid: Grid
    flags: np.ndarray
    """The terminal column, (person, step)."""
    lived: float
    """The mean share of a step that is lived by those who end in it."""


@dataclass(frozen=True)
class _WithinStep:
    """The Kaplan-Meier (1958) curve over the course of one step, with all steps pooled."""

    shares: np.ndarray
    """How far through its step each ending came, in order."""
    survival: np.ndarray
    """Before the first of them, and after each."""

    @classmethod
    def of(cls, whole: np.ndarray, part: np.ndarray, ended: np.ndarray) -> _WithinStep:
        """Each person was followed for `whole` steps and a `part` of the next."""
        shares, endings = np.unique(part[ended], return_counts=True)
        at_risk = whole.sum() + len(part) - np.sort(part).searchsorted(shares)
        return cls(shares, np.cumprod(np.r_[1.0, 1 - endings / at_risk]))

    def risk_run(self, part: np.ndarray) -> np.ndarray:
        """The odds of an ending within this part of a step, over those within a whole one."""
        if not 0 < self.survival[-1] < 1:
            return part
        odds = 1 / self.survival - 1
        return odds[self.shares.searchsorted(part, "right")] / odds[-1]

    @property
    def mean_share(self) -> float:
        return float(np.average(self.shares, weights=-np.diff(self.survival)))


def until_the_end(grid: Grid, frame: pd.DataFrame, *, by_default: bool) -> FollowUp:
    """Follow everyone to the time in the `end` column. The step is 1 `by_default` if neither the
    user nor any visits gave it."""
    schema = grid.schema
    end = _ends(grid, frame)
    kind = _statuses(grid, frame)
    ended = kind > 0
    lasted = ((end - grid.start) / schema.clock.step).round(9)
    if by_default and lasted.max() > limits.DEFAULT_STEPS:
        size = int(float(f"{lasted.max() / 20:.1g}"))
        example = repr(f"{size} days") if schema.clock.origin else size
        raise DataError(
            f"Follow-up in {schema.end!r} lasts up to {lasted.max():,.0f} steps of "
            f"{schema.clock.describe()}. Give the length of a step, such as step={example}. A "
            "horizon then counts those steps."
        )
    # An ending at the turn of a step closes the one before, unless a decision was still made.
    closes = ended & (lasted > 0) & ~_decided_at_the_end(grid, frame, lasted)
    whole = np.where(closes, np.ceil(lasted) - 1, np.floor(lasted))
    part = (lasted - whole).round(9)
    curve = _WithinStep.of(whole, part, ended)
    counted = ended | _share_of(np.where(ended, 0, curve.risk_run(part)), grid, frame, whole)
    steps = whole + counted
    last_row = steps - (ended & bool(schema.clock.window))
    grid = grid.ending(np.minimum(grid.step, last_row[grid.person]), steps)
    places = np.arange(grid.present.shape[1])
    flags = np.where(places == steps[:, None] - 1, kind[:, None], 0.0)
    # Rounded, and of several people, since a saved model holds it.
    lived = round(curve.mean_share, 2) if ended.sum() >= limits.FEWEST else 0.5
    return FollowUp(grid, np.where(places < steps[:, None], flags, np.nan), lived)


def _ends(grid: Grid, frame: pd.DataFrame) -> np.ndarray:
    """Each person's end of follow-up, in model time."""
    schema = grid.schema
    name = str(schema.end)
    given = frame[name].notna().to_numpy()
    cells = np.full(len(frame), np.nan)
    cells[given] = schema.clock.read(frame[name][given]) if given.any() else []
    end = grid.per_person(name, cells)
    for row in np.flatnonzero(grid.times > end[grid.person] + _ROUNDING)[:1]:
        raise DataError(
            f"Column {name!r} ends the follow-up of person {plain(grid.ids[grid.person[row]])!r} "
            f"at {time_name(schema, end[grid.person[row]])}, before "
            f"their row at {time_name(schema, grid.times[row])}. Give both on the clock of "
            f"{schema.time!r}, or remove the row."
        )
    return end


def _statuses(grid: Grid, frame: pd.DataFrame) -> np.ndarray:
    """How each person's follow-up ended. A blank is censoring in a column that marks no other."""
    name = str(grid.schema.terminal)
    cells = pd.Series(encode(frame, grid.schema, name)).iloc[np.argsort(grid.times)]
    status = cells.groupby(grid.person[cells.index]).last().to_numpy()
    if np.isnan(status).any() and (status == 0).any():
        people = listing(grid.ids[np.isnan(status)].tolist())
        raise DataError(
            f"Column {name!r} is blank for the people {people}. If they were alive at their end, "
            "mark them as the other survivors are. If nobody knows, give the last time at which "
            "they were known to be, and mark them so."
        )
    return np.nan_to_num(status)


def _decided_at_the_end(grid: Grid, frame: pd.DataFrame, lasted: np.ndarray) -> np.ndarray:
    """Who has a new action, or a reward, on a row at the very time of their end."""
    schema = grid.schema
    filled = np.zeros(len(frame), bool)
    for name in (x for x in schema.events if x != schema.terminal):
        cells = encode(frame, schema, name)
        if name != schema.action or switches(grid.per_step(name, cells)).any():
            filled |= ~np.isnan(cells)
    then = filled & (grid.step == lasted[grid.person])
    return np.bincount(grid.person[then], minlength=len(lasted)) > 0


def _share_of(
    probabilities: np.ndarray, grid: Grid, frame: pd.DataFrame, step: np.ndarray
) -> np.ndarray:
    """People picked with these chances by systematic sampling, evenly in each arm and group."""
    schema = grid.schema
    names = filter(None, (schema.action, *schema.sensitive, *schema.covariates, *schema.states))
    rows = pd.DataFrame({name: encode(frame, schema, name) for name in names})
    people = rows.iloc[np.argsort(grid.times, kind="stable")]
    people = people.groupby(grid.person[people.index]).last()
    order = np.lexsort([probabilities, *people.to_numpy().T[::-1], step])
    picked = np.zeros(len(probabilities), bool)
    picked[order] = np.diff(np.floor(probabilities[order].cumsum() + 0.5), prepend=0) > 0
    return picked
