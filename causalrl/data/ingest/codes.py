"""What the user says of a column's odd values: that they mean missing, or that they are real."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from causalrl.data.cells import (
    distinct,
    is_among,
    is_blank,
    is_missing_label,
    is_number,
    per_row,
    plain,
    sorted_labels,
)
from causalrl.data.ingest.wide import numbered
from causalrl.data.schema import Schema
from causalrl.errors import DataError, listing

Missing = Mapping[str, Any] | Iterable[Any] | float | str
Real = Mapping[str, Any] | Iterable[str] | str


def one_or_several(values: Any) -> Iterable[Any]:
    """The values of a keyword that takes several, where one may stand alone."""
    return values if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _listed(values: Any) -> tuple:
    """One value or several, as a tuple of plain ones."""
    return tuple(map(plain, one_or_several(values)))


class Codes:
    """The keywords `missing` and `real`, checked, as a tuple of values for each column.

    `real` has None for a column whose values all are.
    """

    def __init__(self, roles: Schema, missing: Missing | None, real: Real | None = None) -> None:
        names = [name for name in roles.table_columns if name not in roles.key_columns]
        if missing is not None and not isinstance(missing, Mapping):
            missing = dict.fromkeys(names, _listed(missing))
        if real is not None and not isinstance(real, Mapping):
            real = dict.fromkeys(_listed(real))
        self.missing = {name: _listed(x) for name, x in (missing or {}).items()}
        self.real = {name: None if x is None else _listed(x) for name, x in (real or {}).items()}
        for keyword, given in ("missing", self.missing), ("real", self.real):
            for name in (x for x in given if x not in roles.table_columns):
                raise DataError(
                    f"{keyword}= names {name!r}, but the columns are {listing(names, 30)}. Map "
                    f"each column to its values, as in {keyword}={{{names[-1]!r}: [-999]}}."
                )

    def is_real(self, name: str, value: Any) -> bool:
        """Whether the user has said that this value of a column is no code and no slip."""
        values = self.real.get(name, ())
        return values is None or is_among(value, values)

    def blanked(self, frame: pd.DataFrame, roles: Schema) -> pd.DataFrame:
        """The table with a blank in place of each code for missing."""
        stages = numbered(list(frame), roles) if roles.wide and self.missing else {}
        once = frame.columns.drop_duplicates(keep=False)
        blanked = {
            column: _blanked(frame[column], codes)
            for name, codes in self.missing.items()
            for column in (name, *stages.get(name, {}).values())
            if column in once
        }
        return frame.assign(**blanked) if blanked else frame

    def labelled(self, frame: pd.DataFrame, roles: Schema) -> pd.DataFrame:
        """The table with a Categorical for each column whose text is real, so that it stays."""
        groups = (*roles.sensitive, *roles.action_names)
        for name in set(self.real) & {*groups, *roles.covariates, *roles.states} - {*roles.numeric}:
            if frame[name].dtype == "category":
                continue
            values = [x for x in distinct(frame[name])[1] if not is_blank(x)]
            real = [x for x in values if isinstance(x, str) and self.is_real(name, x)]
            if real and (name in groups or not all(map(is_number, real))):
                levels = sorted_labels(x for x in values if x in real or not is_missing_label(x))
                kept = frame[name].where(frame[name].isin(levels))
                frame = frame.assign(**{name: pd.Categorical(kept, levels)})
        return frame


def _blanked(series: pd.Series, codes: tuple) -> pd.Series:
    """A column with a blank in place of these codes."""
    if series.dtype == "category":
        levels = series.cat.categories
        return series.cat.remove_categories([x for x in levels if is_among(x, codes)])
    coded = per_row(series, lambda cell: is_among(cell, codes), False)
    if not coded.any():
        return series
    # A nullable type, so that the action 1 does not become 1.0.
    return (series.convert_dtypes() if series.dtype.kind in "biu" else series).mask(coded)
