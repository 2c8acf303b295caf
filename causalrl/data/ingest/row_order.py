"""A table with no time column, in which the order of each person's rows gives their steps."""

from __future__ import annotations

import numpy as np
import pandas as pd

from causalrl.data.cells import distinct, filled, plain
from causalrl.data.clock import read_times
from causalrl.data.ingest import dates
from causalrl.data.ingest.grid import with_columns
from causalrl.data.ingest.infer import table_columns
from causalrl.data.ingest.spelling import Cells
from causalrl.data.schema import Schema
from causalrl.errors import DataError

_FEW_DUPLICATES = 0.1
_FEWEST_GAPS = 20


def followed_over_time(frame: pd.DataFrame, roles: Schema, person: np.ndarray) -> bool:
    """Rows that repeat one another, or a second row for a rare person, are duplicates instead."""
    cells = [distinct(frame[name])[0] for name in (*roles.states, *roles.events)]
    different = np.bincount(person[~pd.DataFrame(np.c_[person, *cells]).duplicated()])
    return bool((different > 1).mean() >= _FEW_DUPLICATES)


def rows_before(person: np.ndarray) -> np.ndarray:
    """For each row, how many of that person's rows stand above it."""
    return pd.Series(person).groupby(person).cumcount().to_numpy()


def with_steps(frame: pd.DataFrame, schema: Schema, person: np.ndarray) -> pd.DataFrame:
    """The table with a time column that counts each person's rows, unless it has one."""
    if schema.time in (*frame.columns, *frame.index.names):
        return with_columns(frame, [schema.time])
    return frame.assign(**{schema.time: rows_before(person) * schema.clock.step})


def refuse_other_order(
    frame: pd.DataFrame, roles: Schema, ids: np.ndarray, person: np.ndarray
) -> None:
    """Refuse rows that a column with no role shows to be out of order, or to skip visits."""
    named = table_columns(roles)
    levels = [x for x in frame.index.names if x is not None and x not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    for place in (k for k, name in enumerate(frame.columns) if name not in named):
        column = frame.iloc[:, place]
        try:
            who = _out_of_order(_as_times(column), person)
        except DataError:
            continue
        if who is not None:
            raise DataError(
                f"With no time=, each person's rows count as consecutive steps, but column "
                f"{column.name!r} shows those of person {plain(ids[who])!r} in another order, or "
                f"skipping a visit. If it is the time, pass time={column.name!r}. If the rows are "
                "in order, remove that column."
            )


def _as_times(column: pd.Series) -> np.ndarray:
    """The column as numbers, with NaN for a blank. One that cannot be a time raises DataError."""
    known = filled(column)
    cells = column[known]
    if isinstance(cells.dtype, pd.CategoricalDtype) and cells.cat.ordered:
        cells = cells.cat.codes
    elif cells.dtype.kind == "O":
        spelt = Cells.of(cells)
        try:
            cells = spelt.spread(dates.times(spelt, None))
        except DataError:  # The day and the month are in doubt, but either shows the order.
            cells = spelt.spread(dates.times(spelt, True))
    times = np.full(len(column), np.nan)
    times[known] = read_times(cells).astype(float)
    return times


def _out_of_order(times: np.ndarray, person: np.ndarray) -> int | None:
    """Someone whose rows go back or skip a visit, if these numbers count visits."""
    rows = pd.DataFrame({"person": person, "time": times}).dropna()
    repeated = rows.duplicated()
    if len(rows) < 0.9 * len(times) or repeated.mean() > 0.02:
        return None
    rows = rows[~repeated]
    gaps = rows.time.groupby(rows.person).diff().dropna()
    if len(gaps) < _FEWEST_GAPS:
        return None
    values = rows.time.nunique()
    shared = values <= len(rows) / 3
    lengths = rows.groupby("person").size()
    # A measurement with so few values would have come twice for many people.
    unrepeated = (lengths * (lengths - 1) / 2).sum() / values >= _FEWEST_GAPS + 10 * repeated.sum()
    if max((gaps > 0).mean(), (gaps < 0).mean()) <= 0.9 and not (shared and unrepeated):
        return None
    sizes = gaps.abs().round(9).value_counts()
    even = shared and sizes.iloc[0] > len(gaps) / 2 and len(rows) == len(times)
    wrong = (gaps < 0) | (even & (gaps > 1.5 * sizes.index[0]))
    return int(rows.person[wrong.idxmax()]) if wrong.any() else None
