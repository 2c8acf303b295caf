"""The wide layout, in which trials come: a row for each person, such as `x1, a1, x2, a2, y`."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data.cells import distinct, folded, row_name
from causalrl.data.grid import with_columns
from causalrl.data.infer import is_missing_label
from causalrl.data.schema import Schema
from causalrl.errors import DataError, listing, warn

_MOST_UNDECIDED = 0.1


def numbered(header: list, schema: Schema) -> dict[str, dict[int, str]]:
    """For each variable that changes, its columns by stage: `x1`, `x_1`, `X.1` or `x 1`."""
    found: dict[str, dict[int, str]] = {}
    own = {schema.id, *schema.baseline, *schema.states, *schema.events, schema.weights}
    for stem in (*schema.states, *schema.events):
        pattern = re.compile(re.escape(folded(stem.replace("_", " "))) + r"[ .]?(\d{1,6})")
        for column in (x for x in header if x not in own):
            if not (match := pattern.fullmatch(folded(str(column).replace("_", " ")))):
                continue
            if (other := found.setdefault(stem, {}).setdefault(int(match[1]), column)) != column:
                raise DataError(
                    f"The columns {other!r} and {column!r} are both {stem!r} at stage "
                    f"{int(match[1])}. Rename or remove one."
                )
    return found


def _filled(series: pd.Series) -> np.ndarray:
    codes, labels = distinct(series)
    return ~np.array([*map(is_missing_label, labels), True])[codes]


def _columns(frame: pd.DataFrame, schema: Schema) -> dict[str, dict[int, str]]:
    """A state with no number belongs to the first stage."""
    columns, header = numbered(list(frame.columns), schema), list(frame.columns)
    first = min((k for stages in columns.values() for k in stages), default=1)
    for stem in (*schema.states, *schema.events):
        if stem in columns and stem in header:
            raise DataError(
                f"There is a column {stem!r}, and also {listing(columns[stem].values())}. Rename "
                "or remove the one, or the others."
            )
        if stem in schema.states and stem in header:
            columns[stem] = {first: stem}
        elif (
            stem not in columns
            and not schema.columns
            and (stem != schema.reward or stem not in header)
        ):
            raise DataError(
                f"There are no columns {stem + '1'!r}, {stem + '2'!r}, ... In the wide layout, "
                "name each variable without its stage's number. The columns are "
                f"{listing(header, 30)}."
            )
    acted = columns.get(str(schema.action), {first: ""})
    if first not in acted:
        early = [stages[first] for stages in columns.values() if first in stages]
        raise DataError(
            f"There is no action at stage {first}, beside {listing(early)}. Give each state the "
            f"number of the action that was taken on it, which starts at {acted[min(acted)]!r}."
        )
    return columns


def _stacked(frame: pd.DataFrame, own: dict[int, str], stages: list[int]) -> Any:
    """A variable's cells by person and stage. Only the columns that exist decide their type."""
    cells = pd.concat([frame[x] for x in own.values()] or [pd.Series(dtype=float)])
    starts = np.array([list(own).index(k) * len(frame) if k in own else -1 for k in stages])
    places = np.where(starts < 0, -1, starts + np.arange(len(frame))[:, None])
    return cells.convert_dtypes().array.take(places.ravel(), allow_fill=True)


def _remaining(reached: np.ndarray) -> np.ndarray:
    """(person, stage): how many of the stages from this one on were reached."""
    return reached[:, ::-1].cumsum(1)[:, ::-1]


def as_long(frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """A row for each stage that a person reached. A table that is long already is left."""
    header = list(with_columns(frame, []).columns) if schema.wide else []
    if not schema.wide or (schema.time in header and not numbered(header, schema)):
        return frame
    if schema.id in schema.made:
        frame = frame.assign(**{schema.id: np.arange(len(frame))})
    fixed = [schema.id, *schema.baseline, *[x for x in (schema.weights,) if x and x in frame]]
    frame = with_columns(frame, fixed)
    columns = _columns(frame, schema)
    stages = sorted({k for some in columns.values() for k in some})
    table = frame[fixed].iloc[np.arange(len(frame)).repeat(len(stages))]
    table = table.assign(**{schema.time: np.tile(stages, len(frame))})
    reached = np.tile(np.equal(stages, stages[0]), (len(frame), 1))
    for stem in dict.fromkeys((*schema.states, *columns)):
        table[stem] = _stacked(frame, columns.get(stem, {}), stages)
        reached |= _filled(table[stem]).reshape(reached.shape)
    if schema.reward in frame and schema.action in columns:
        decided = reached & np.less_equal(stages, max(columns[schema.action]))
        _add_outcome(table, frame[schema.reward], schema, decided & (_remaining(decided) == 1))
    return table[_remaining(reached).ravel() > 0]


def _add_outcome(table: pd.DataFrame, outcome: pd.Series, schema: Schema, last: np.ndarray) -> None:
    """Put the one outcome beside the `last` decision that each person reached."""
    undecided = ~_filled(table[schema.action])[last.ravel()] & _filled(outcome)
    if undecided.any():
        found = (
            f"{undecided.sum():,} people have {outcome.name!r}, but no {schema.action!r} at the "
            f"last stage that they reached, as in {row_name(outcome, undecided.argmax())}."
        )
        fix = "If they had no choice, write a label such as 'stay' there, and give allowed=."
        if undecided.mean() > _MOST_UNDECIDED:
            raise DataError(f"{found} {fix}")
        warn(f"{found} They count as having dropped out before it. {fix}")
    places = np.where(last & ~undecided[:, None], np.arange(len(last))[:, None], -1).ravel()
    table[outcome.name] = outcome.convert_dtypes().array.take(places, allow_fill=True)
