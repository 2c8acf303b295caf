"""From a table as it came to one with a row for each visit, and an id on each."""

from __future__ import annotations

import numpy as np
import pandas as pd

from causalrl.data.cells import filled, plain
from causalrl.data.ingest.grid import with_columns, with_row_ids
from causalrl.data.ingest.wide import as_long
from causalrl.data.schema import Schema
from causalrl.errors import DataError, listing, warn


def as_visits(frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """The visits of any table, in training or in use. One that has just those is left alone."""
    if schema.wide:
        return as_long(frame, schema)
    keyed = schema.columns and {schema.id, schema.time} <= set(with_columns(frame))
    if schema.id in schema.made and not keyed:
        return with_row_ids(frame, schema)
    return _without_enrolments(with_columns(frame), schema)


def _without_enrolments(frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """The table without the rows that have no time and nothing that changes, as REDCap exports
    them. What they held goes onto each of the person's visits."""
    names = set(frame.columns.drop_duplicates(keep=False))
    if (
        not ({schema.id, schema.time} <= names and schema.has_time)
        or filled(frame[schema.time]).all()
    ):
        return frame
    fixed = [str(schema.terminal)] if schema.end else []
    for name in filter(names.__contains__, schema.action_names):  # A trial's arm may be there too.
        arms = frame[name].where(filled(frame[name]))
        if arms.groupby(frame[schema.id]).nunique().max() == 1:
            fixed.append(name)
    enrols = filled(frame[schema.id])
    changing = schema.time, *schema.in_tables(schema.changing)
    for name in names.intersection(changing).difference(fixed):
        enrols = enrols & ~filled(frame[name])
    if enrols.all() or not enrols.any():
        return frame
    visits = frame[~enrols].copy()
    person, ids = pd.factorize(frame[schema.id])
    once = filter(None, (*schema.baseline, schema.weights, schema.end, *fixed))
    for name in filter(names.__contains__, once):
        given = enrols & filled(frame[name])
        if given.any():
            visits[name] = _carried(frame[name], given, person, ids)[~enrols]
    unseen = np.setdiff1d(person[enrols], person[~enrols])
    if len(unseen):
        warn(
            f"Left out {len(unseen):,} people who were enrolled and have no visit: "
            f"{listing(ids[unseen].tolist())}."
        )
    return visits


def _carried(column: pd.Series, given: np.ndarray, person: np.ndarray, ids: pd.Index) -> pd.Series:
    """The column with each blank holding the value on the person's enrolment row."""
    source = np.full(len(ids) + 1, -1)
    source[person[given]] = np.flatnonzero(given)
    enrolled = np.where(source[person] >= 0, source[person], np.arange(len(column)))
    codes = pd.factorize(column)[0]
    for row in np.flatnonzero(filled(column) & (codes != codes[enrolled]))[:1]:
        raise DataError(
            f"Column {column.name!r} changes within person {plain(ids[person[row]])!r}: "
            f"{listing([plain(column.iloc[x]) for x in (enrolled[row], row)])}. It must be fixed "
            "for each person. Correct it."
        )
    return column.iloc[enrolled].set_axis(column.index)
