"""Treatments that are given together: from a column for each to one action, and back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from causalrl.data.schema import Schema
from causalrl.errors import DataError, listing


def combined(schema: Schema, treatments: Iterable[np.ndarray]) -> np.ndarray:
    """The action's level numbers, from each treatment's cells. It is blank where any of them is."""
    levels = np.zeros(())
    for name, cells in zip(schema.treatments, treatments, strict=True):
        column = schema.columns[name]
        strays = np.setdiff1d(cells[~np.isnan(cells)], column.values)
        if len(strays):
            raise DataError(
                f"Column {name!r} has {strays[0]:g}, an amount that was not seen in training. "
                f"Beside other treatments it must be one of {listing(column.options, 20)}."
            )
        levels = levels * len(column.options) + column.nearest(cells)
    return levels


def separated(schema: Schema, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each treatment's cells, from the action's among these `values`."""
    cells = {}
    for name in schema.treatments:
        levels = np.nan_to_num(values[str(schema.action)], nan=-1).astype(int)
        cells[name] = np.append(schema.treatment_values(name), np.nan)[levels]
    return cells
