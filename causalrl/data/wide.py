"""The wide layout, in which trials come: a row for each person, such as `x1, a1, x2, a2, y`."""

from __future__ import annotations

import re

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


def as_long(frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """A row for each stage that a person reached. A table that has the time already is left."""
    if not schema.wide or schema.time in with_columns(frame, []).columns:
        return frame
    if schema.id in schema.made:
        frame = frame.assign(**{schema.id: np.arange(len(frame))})
    fixed = [schema.id, *schema.baseline, *[x for x in (schema.weights,) if x and x in frame]]
    frame = with_columns(frame, fixed)
    columns = _columns(frame, schema)
    stages = sorted({k for some in columns.values() for k in some})
    person, place = np.divmod(np.arange(len(frame) * len(stages)), len(stages))
    table = frame[fixed].iloc[person].assign(**{schema.time: np.take(stages, place)})
    reached = place == 0
    for stem in (*schema.states, *columns.keys() - set(schema.states)):
        own = columns.get(stem, {})
        # Stacking only the columns that exist keeps their type, such as an order of labels.
        cells = pd.concat(
            [frame[x] for x in own.values()] or [pd.Series(dtype=float)]
        ).convert_dtypes()
        start = np.array([list(own).index(k) * len(frame) if k in own else -1 for k in stages])
        table[stem] = cells.array.take(
            np.where(start[place] < 0, -1, start[place] + person), allow_fill=True
        )
        reached |= _filled(table[stem])
    if schema.reward in frame and schema.action in columns:
        reached |= _add_outcome(
            table,
            frame[schema.reward],
            schema,
            reached.reshape(len(frame), -1),
            max(columns[schema.action]),
        )
    return table[reached.reshape(len(frame), -1)[:, ::-1].cumsum(1)[:, ::-1].ravel() > 0]


def _add_outcome(
    table: pd.DataFrame, outcome: pd.Series, schema: Schema, reached: np.ndarray, final: int
) -> np.ndarray:
    """Put the one outcome beside the last decision that each person reached, and say where."""
    offered = reached & (table[schema.time].to_numpy() <= final).reshape(reached.shape)
    last = offered & (offered[:, ::-1].cumsum(1)[:, ::-1] == 1)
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
    return places >= 0
