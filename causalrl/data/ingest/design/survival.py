"""Time to an event: from the time at which follow-up ended to a terminal flag at every step.

A person who is censored part of the way through a step ran part of its risk. To count all such
people as survivors would lower its hazard, and to count none would raise it: to 1, where a trial
closes. So a share of them count, which leaves the odds of an ending those of a whole step.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from causalrl.constants.checks import MOST_STEPS_BY_DEFAULT
from causalrl.data import limits
from causalrl.data.cells import plain
from causalrl.data.ingest.design.decisions import switches
from causalrl.data.ingest.grid import Table, time_name
from causalrl.errors import DataError, listing

SUGGESTED_SURVIVAL_STEPS = 20
"""The error for a longer one suggests a step that gives about so many."""
_ROUNDING = 1e-9


def _within_step(
    whole: np.ndarray, part: np.ndarray, ended: np.ndarray
) -> tuple[np.ndarray, float]:
    """How much of a step's risk each person ran, and the mean share of one lived by who `ended`.

    Each person was followed for `whole` steps and a `part` f of the next. With S the Kaplan-
    Meier (1958) curve over the course of one step, all steps pooled, the risk run is the odds of
    an ending within that part over those within a whole step: (1 / S(f) - 1) / (1 / S(1) - 1).
    """
    shares, endings = np.unique(part[ended], return_counts=True)
    at_risk = whole.sum() + len(part) - np.sort(part).searchsorted(shares)
    survival = np.cumprod(np.r_[1.0, 1 - endings / at_risk])
    lived = 0.5
    if (
        ended.sum() >= limits.FEWEST
    ):  # Rounded, and of several people, since a saved model holds it.
        lived = round(float(np.average(shares, weights=-np.diff(survival))), 2)
    if not 0 < survival[-1] < 1:
        return part, lived
    odds = 1 / survival - 1
    return odds[shares.searchsorted(part, "right")] / odds[-1], lived


def until_the_end(table: Table, *, by_default: bool) -> tuple[np.ndarray, float]:
    """Extend the table's grid to the time in the `end` column, for everyone.

    Returns the terminal column, (people, steps), and the mean share of a step that is lived by
    those who end in it. The step is 1 `by_default` if neither the user nor any visits gave it.
    """
    schema = table.schema
    end = _ends(table)
    kind = _statuses(table)
    ended = kind > 0
    lasted = ((end - table.start) / schema.clock.step).round(9)
    if by_default and lasted.max() > MOST_STEPS_BY_DEFAULT:
        size = int(float(f"{lasted.max() / SUGGESTED_SURVIVAL_STEPS:.1g}"))
        example = repr(f"{size} days") if schema.clock.origin else size
        raise DataError(
            f"Follow-up in {schema.end!r} lasts up to {lasted.max():,.0f} steps of "
            f"{schema.clock.describe()}. Give the length of a step, such as step={example}. A "
            "horizon then counts those steps."
        )
    # An ending at the turn of a step closes the one before, unless a decision was still made.
    closes = ended & (lasted > 0) & ~_decided_at_the_end(table, lasted)
    whole = np.where(closes, np.ceil(lasted) - 1, np.floor(lasted))
    part = (lasted - whole).round(9)
    risk_run, lived = _within_step(whole, part, ended)
    counted = ended | _share_of(np.where(ended, 0, risk_run), table, whole)
    steps = whole + counted
    last_row = steps - (ended & bool(schema.clock.window))
    table.lay_out(np.minimum(table.step, last_row[table.person]), steps)
    left = steps[:, None] - np.arange(table.steps)
    return np.select([left > 1, left == 1], [0, kind[:, None]], np.nan), lived


def _ends(table: Table) -> np.ndarray:
    """Each person's end of follow-up, in model time."""
    schema = table.schema
    written = table.frame[schema.end]
    given = written.notna().to_numpy()
    cells = np.full(len(written), np.nan)
    if given.any():
        cells[given] = schema.clock.read(written[given])
    end = table.per_person(written.name, cells)
    late = table.times > end[table.person] + _ROUNDING
    if late.any():
        row = late.argmax()
        person = table.person[row]
        raise DataError(
            f"Column {schema.end!r} ends the follow-up of person {plain(table.ids[person])!r} at "
            f"{time_name(schema, end[person])}, before their row at "
            f"{time_name(schema, table.times[row])}. Give both on the clock of {schema.time!r}, or "
            "remove the row."
        )
    return end


def _latest(table: Table, *names: str | None) -> np.ndarray:
    """(columns, people): each person's last known value in those of the columns that exist."""
    order = np.argsort(table.times, kind="stable")
    rows = pd.DataFrame({name: table.encode(name)[order] for name in names if name})
    return rows.groupby(table.person[order]).last().to_numpy().T


def _statuses(table: Table) -> np.ndarray:
    """How each person's follow-up ended. A blank is censoring in a column that marks no other."""
    name = table.schema.terminal
    [status] = _latest(table, name)
    if np.isnan(status).any() and (status == 0).any():
        people = listing(table.ids[np.isnan(status)].tolist())
        raise DataError(
            f"Column {name!r} is blank for the people {people}. If they were alive at their end, "
            "mark them as the other survivors are. If nobody knows, give the last time at which "
            "they were known to be, and mark them so."
        )
    return np.nan_to_num(status)


def _decided_at_the_end(table: Table, lasted: np.ndarray) -> np.ndarray:
    """Who has a new action, or a reward, on a row at the very time of their end."""
    schema = table.schema
    filled = np.zeros(len(table.frame), bool)
    for name in filter(None, (schema.action, schema.reward)):
        cells = table.encode(name)
        if name != schema.action or switches(table.per_step(name, cells)).any():
            filled |= ~np.isnan(cells)
    return table.people_with(filled & (table.step == lasted[table.person]))


def _share_of(probabilities: np.ndarray, table: Table, step: np.ndarray) -> np.ndarray:
    """People picked with these probabilities by systematic sampling, evenly in each arm and
    group, and at each `step`."""
    schema = table.schema
    strata = _latest(table, schema.action, *schema.sensitive, *schema.covariates, *schema.states)
    order = np.lexsort([probabilities, *strata[::-1], step])
    picked = np.zeros(len(probabilities), bool)
    picked[order] = np.diff(np.floor(probabilities[order].cumsum() + 0.5), prepend=0) > 0
    return picked
