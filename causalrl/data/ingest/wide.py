"""The wide layout, in which trials come: a row for each person, such as `x1, a1, x2, a2, y`."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data.cells import filled, folded
from causalrl.data.ingest.grid import with_columns, with_row_ids
from causalrl.data.schema import Schema
from causalrl.errors import DataError, listing


def numbered(header: list, schema: Schema) -> dict[str, dict[int, str]]:
    """For each variable that changes, its columns by stage: `x1`, `x_1`, `X.1` or `x 1`."""
    found: dict[str, dict[int, str]] = {}
    own = {schema.id, *schema.baseline, *schema.changing, schema.weights}
    for stem in schema.changing:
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


def _columns(frame: pd.DataFrame, schema: Schema) -> dict[str, dict[int, str]]:
    """Each variable's columns by stage. A state or action with no number belongs to the first."""
    header = list(frame)
    columns = _outcomes_by_action(_by_action(numbered(header, schema), header, schema), schema)
    first = min((k for stages in columns.values() for k in stages), default=schema.first_stage or 1)
    for stem in schema.changing:
        if stem in columns and stem in header:
            raise DataError(
                f"There is a column {stem!r}, and also {listing(columns[stem].values())}. Rename "
                "or remove the one, or the others."
            )
        if stem in (*schema.states, schema.action) and stem in header:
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
    return columns


def _outcomes_by_action(
    columns: dict[str, dict[int, str]], schema: Schema
) -> dict[str, dict[int, str]]:
    """The columns, with each outcome under the number of the action that it follows.

    In `x0, a0, r1, x1, a1, r2`, it has the number of the next stage instead.
    """
    if not (actions := columns.get(str(schema.action))):
        return columns
    late = {
        name: {k - 1: column for k, column in own.items()}
        for name, own in columns.items()
        if name in schema.events and min(own) > min(actions) and max(own) == max(actions) + 1
    }
    return columns | late


def _by_action(
    columns: dict[str, dict[int, str]], header: list, schema: Schema
) -> dict[str, dict[int, str]]:
    """The columns, with each state under the number of the action that was taken on it.

    In `x0, a1, x1, a2, x2`, a state has the number of the action that led to it instead.
    """
    actions = columns.get(str(schema.action), {})
    states = {name: own for name, own in columns.items() if name in schema.states}
    first = schema.first_stage if schema.columns else min(actions, default=None)
    earliest = min((min(own) for own in states.values()), default=None)
    if first is None or earliest is None or earliest >= first:
        return columns
    if not schema.columns:
        _refuse_other_numbering(states, actions, header)
    return columns | {name: {k + 1: x for k, x in own.items()} for name, own in states.items()}


def _refuse_other_numbering(
    states: dict[str, dict[int, str]], actions: dict[int, str], header: list
) -> None:
    """The states before the first action may also be a baseline, with `x1` seen before `a1`."""
    first = min(actions)
    places = {k: header.index(column) for k, column in actions.items()}
    cells = [(k, header.index(column)) for own in states.values() for k, column in own.items()]
    if any(min(places.values()) < place < max(places.values()) for _, place in cells):
        # States stand among the actions, so the order of the columns is that of time.
        follows = all((k >= j) == (place > at) for k, place in cells for j, at in places.items())
    else:
        follows = all(min(own) == first - 1 for own in states.values())
    if follows and min(cells)[0] == first - 1 and {k - 1 for k in actions} <= set(dict(cells)):
        return
    early = [x for own in states.values() for k, x in own.items() if k < first]
    raise DataError(
        f"There is no action at stage {first - 1}, beside {listing(early)}. If that is the state "
        f"on which {actions[first]!r} was taken, give each state the number of the action that "
        f"was taken on it. If it is from an earlier visit, which had no decision, add an empty "
        "column for the action at that stage."
    )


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
    header = list(with_columns(frame).columns) if schema.wide else []
    if not schema.wide or (schema.time in header and not numbered(header, schema)):
        return frame
    if schema.id in schema.made:
        frame = with_row_ids(frame, schema)
    fixed = [schema.id, *schema.baseline, *[x for x in (schema.weights,) if x and x in frame]]
    frame = with_columns(frame, fixed)
    columns = _columns(frame, schema)
    stages = sorted({k for some in columns.values() for k in some})
    table = frame[fixed].iloc[np.arange(len(frame)).repeat(len(stages))]
    table = table.assign(**{schema.time: np.tile(stages, len(frame))})
    reached = np.tile(np.equal(stages, stages[0]), (len(frame), 1))
    for stem in dict.fromkeys((*schema.states, *columns)):
        table[stem] = _stacked(frame, columns.get(stem, {}), stages)
        reached |= filled(table[stem]).reshape(reached.shape)
    if schema.reward in columns and not schema.columns:
        _refuse_blank_rewards(frame, columns[schema.reward], schema.reward)
    if schema.reward in frame and schema.action in columns:
        # The one outcome goes beside the last decision that each person reached.
        decided = reached & np.less_equal(stages, max(columns[schema.action]))
        last = decided & (_remaining(decided) == 1)
        places = np.where(last, np.arange(len(frame))[:, None], -1).ravel()
        outcome = frame[schema.reward].convert_dtypes().array
        table[schema.reward] = outcome.take(places, allow_fill=True)
    return table[_remaining(reached).ravel() > 0]


def _refuse_blank_rewards(frame: pd.DataFrame, own: dict[int, str], name: str) -> None:
    """A stage with no column has no reward. An empty column may mean that too, or a lost one."""
    blank = [column for column in own.values() if not filled(frame[column]).any()]
    # Before a final outcome, the columns may well be empty.
    final = len(own) - len(blank) == 1 and own[max(own)] not in blank
    if blank and len(blank) < len(own) and not final:
        raise DataError(
            f"Column {blank[0]!r} is blank for everyone. If nothing is earned at that stage, "
            "remove it. If the reward was not recorded, remove it and pass "
            f"stages={{{name!r}: 'all'}}."
        )
