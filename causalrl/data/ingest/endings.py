"""Kinds of ending: the labels of the terminal column, and what each is worth."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from causalrl.data.cells import (
    TRUTHS,
    as_number,
    distinct,
    folded,
    is_among,
    is_missing_label,
    plain,
)
from causalrl.data.column import Column
from causalrl.data.schema import Schema
from causalrl.errors import DataError, listing

Endings = Mapping[Any, float] | Iterable[Any]


def _alike(one: Any, other: Any) -> bool:
    """Whether two labels are the same, as 1, 1.0 and "yes" are."""
    first, second = (TRUTHS.get(folded(label), label) for label in (one, other))
    return is_among(first, [second])


def as_mapping(endings: Endings) -> Mapping[Any, float]:
    """Endings that are only named are worth 0."""
    if isinstance(endings, Mapping):
        return endings
    single = isinstance(endings, str) or not isinstance(endings, Iterable)
    return dict.fromkeys([endings] if single else endings, 0.0)


def with_kinds(schema: Schema, series: pd.Series, endings: Endings) -> Schema:
    """The terminal column as labels: first the one for going on, and then each kind of ending."""
    endings = as_mapping(endings)
    worth = [as_number(x) for x in endings.values()]
    if not worth or not all(x is not None and math.isfinite(x) for x in worth):
        raise DataError("endings= gives each kind of ending a number, such as {'death': -10}.")
    found = [plain(x) for x in distinct(series)[1] if not is_missing_label(x)]
    kinds = []
    for label in endings:
        same = [x for x in found if _alike(x, label)]
        if len(same) != 1 or same[0] in kinds:
            raise DataError(
                f"endings= names {label!r}, but column {series.name!r} has {listing(found, 20)}. "
                "Name each ending once, and spell it one way."
            )
        kinds += same
    if len(others := [x for x in found if x not in kinds]) > 1:
        raise DataError(
            f"Column {series.name!r} has {listing(others)}, which endings= does not name. Only "
            "one label can mean that the process did not end: name the rest, or merge them."
        )
    blank = "none" if isinstance(kinds[0], str) else 0 if 0 not in kinds else -1
    column = Column(str(series.name), (*(others or [blank]), *kinds))
    values = tuple(float(x or 0) for x in worth)
    return replace(schema, columns={**schema.columns, column.name: column}, endings=values)
