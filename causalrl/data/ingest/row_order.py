"""A table with no time column, in which the order of each person's rows gives their steps."""

from __future__ import annotations

import numpy as np
import pandas as pd

from causalrl._runtime.names import apart
from causalrl.constants.checks import (
    FEWEST_ORDERED_GAPS,
    FOLLOWED_PEOPLE_SHARE,
    MOST_REPEATED_TIMES,
    NEARLY_ALL_ROWS,
)
from causalrl.data.cells import as_number, distinct, filled, plain, with_index_columns
from causalrl.data.clock import Step, as_stamp, read_times
from causalrl.data.ingest import dates
from causalrl.data.ingest.grid import Table, with_columns
from causalrl.data.ingest.spelling import Cells
from causalrl.data.schema import Schema
from causalrl.errors import DataError, warn


def count_rows(table: Table, step: Step | None) -> None:
    """Give the table a time that starts at 0, if its people are followed over time."""
    frame = table.frame
    roles = table.schema
    # Rows that repeat one another, or a second row for a rare person, are duplicates instead.
    cells = [distinct(frame[name])[0] for name in roles.in_tables(roles.changing)]
    different = np.bincount(table.person, ~pd.DataFrame(np.c_[table.person, *cells]).duplicated())
    followed = (different > 1).mean() >= FOLLOWED_PEOPLE_SHARE
    if followed:
        _refuse_other_order(table)
        warn(
            "With no time column, each person's rows count as consecutive steps, in the order of "
            "the table. If they are in another order or skip a visit, name the column with time=."
        )
    elif not roles.end:
        return
    if roles.end and any(map(as_stamp, frame[roles.end].dropna()[:1])):
        raise DataError(
            f"Column {roles.end!r} holds dates. Name the column of the dates of entry with time=, "
            "or give each person's length of follow-up as a number."
        )
    time = apart("time" if roles.end else "step", {*frame, *frame.index.names})
    table.declare(time=time, has_time=True, made=(*roles.made, time))
    steps = np.where(followed, _rows_before(table.person), 0)
    table.frame = frame.assign(**{time: steps * (as_number(step or 1) or 1)})


def _rows_before(person: np.ndarray) -> np.ndarray:
    """For each row, how many of that person's rows stand above it."""
    return pd.Series(person).groupby(person).cumcount().to_numpy()


def with_steps(frame: pd.DataFrame, schema: Schema, person: np.ndarray) -> pd.DataFrame:
    """The table with a time column that counts each person's rows, unless it has one."""
    if schema.time in (*frame, *frame.index.names):
        return with_columns(frame, [schema.time])
    return frame.assign(**{schema.time: _rows_before(person) * schema.clock.step})


def _refuse_other_order(table: Table) -> None:
    """Refuse rows that a column with no role shows to be out of order, or to skip visits."""
    for name, column in with_index_columns(table.frame).items():
        if name in table.schema.table_columns:
            continue
        try:
            who = _out_of_order(_as_times(column), table.person)
        except DataError:
            continue
        if who is not None:
            raise DataError(
                f"With no time=, each person's rows count as consecutive steps, but column "
                f"{name!r} shows those of person {plain(table.ids[who])!r} in another order, or "
                f"skipping a visit. If it is the time, pass time={name!r}. If the rows are "
                "in order, remove that column."
            )


def _as_times(column: pd.Series) -> np.ndarray:
    """The column as numbers, with NaN for a blank. One that cannot be a time raises DataError."""
    known = filled(column)
    cells = column[known]
    if cells.dtype == "category" and cells.cat.ordered:
        cells = cells.cat.codes
    elif cells.dtype.kind == "O":
        spelt = Cells(cells)
        try:
            read = dates.times(spelt, None)
        except DataError:  # The day and the month are in doubt, but either shows the order.
            read = dates.times(spelt, True)
        cells = spelt.spread(read)
    times = np.full(len(column), np.nan)
    times[known] = read_times(cells).astype(float)
    return times


def _out_of_order(times: np.ndarray, person: np.ndarray) -> int | None:
    """Someone whose rows go back or skip a visit, if these numbers count visits."""
    rows = pd.DataFrame({"person": person, "time": times}).dropna()
    repeated = rows.duplicated()
    if len(rows) < NEARLY_ALL_ROWS * len(times) or repeated.mean() > MOST_REPEATED_TIMES:
        return None
    rows = rows[~repeated]
    gaps = rows.time.groupby(rows.person).diff().dropna()
    if len(gaps) < FEWEST_ORDERED_GAPS:
        return None
    values = rows.time.nunique()
    shared = values <= len(rows) / 3
    lengths = rows.groupby("person").size()
    # A measurement with so few values would have come twice for many people.
    unrepeated = (
        lengths * (lengths - 1) / 2
    ).sum() / values >= FEWEST_ORDERED_GAPS + 10 * repeated.sum()
    if max((gaps > 0).mean(), (gaps < 0).mean()) <= NEARLY_ALL_ROWS and not (shared and unrepeated):
        return None
    sizes = gaps.abs().round(9).value_counts()
    even = shared and sizes.iloc[0] > len(gaps) / 2 and len(rows) == len(times)
    wrong = (gaps < 0) | (even & (gaps > 1.5 * sizes.index[0]))
    return int(rows.person[wrong.idxmax()]) if wrong.any() else None
