"""The actions that the user allowed, and whether the records keep to that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from causalrl.data.cohort import Cohort
from causalrl.data.ingest.grid import visit_name
from causalrl.data.schema import Schema
from causalrl.errors import DataError, listing, warn


def with_allowed(schema: Schema, allowed: Mapping[Any, str]) -> Schema:
    if not isinstance(allowed, Mapping) or schema.action is None:
        raise DataError(
            "allowed= needs action=, and maps actions to conditions: {'treat': 'age < 70'}."
        )
    texts: list[str | None] = [None] * len(schema.actions)
    for label, text in allowed.items():
        try:
            texts[int(schema.columns[schema.action].encode_one(label))] = text or ""
        except ValueError:
            raise DataError(
                f"allowed= names {label!r}, but the actions are {listing(schema.actions, 30)}."
            ) from None
    return replace(schema, allowed=tuple(texts)) if allowed else schema


def check_allowed(data: Cohort) -> None:
    """Name the records that break a condition. A blank that leaves it open breaks nothing."""
    schema = data.schema
    if not schema.allowed:
        return
    possible, taken = data.allowed(unknown=True), data.values[str(schema.action)]

    def named(cells: np.ndarray) -> str:
        some = (
            visit_name(schema, data.ids[p], data.times[p, t]) for p, t in np.argwhere(cells)[:3]
        )
        return "; ".join(some) + (f"; and {cells.sum() - 3:,} more" if cells.sum() > 3 else "")

    if (stuck := data.attended & ~possible.any(-1)).any():
        raise DataError(
            f"allowed= leaves no action for {named(stuck)}. Widen a condition, or leave one "
            "action out of allowed=, so that it always exists."
        )
    for k, (action, text) in enumerate(zip(schema.actions, schema.allowed, strict=True)):
        if (broken := (taken == k) & ~possible[..., k]).any():
            warn(
                f"The action {action!r} is allowed where {text!r}, but was taken outside that by "
                f"{named(broken)}. Those records are kept, and no policy will do the same. Correct "
                "them, or the condition."
            )
