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

ByStage = dict[int, str]
"""The columns of one variable, by the number of their stage."""


def numbered(header: list, schema: Schema) -> dict[str, ByStage]:
    """For each variable that changes, its columns by stage: `x1`, `x_1`, `X.1` or `x 1`."""
    columns: dict[str, ByStage] = {}
    stems = schema.in_tables(schema.changing)
    named = {schema.id, *schema.baseline, *stems, schema.weights}
    for stem in stems:
        pattern = re.compile(re.escape(folded(stem.replace("_", " "))) + r"[ .]?(\d{1,6})")
        for column in (x for x in header if x not in named):
            match = pattern.fullmatch(folded(str(column).replace("_", " ")))
            if not match:
                continue
            other = columns.setdefault(stem, {}).setdefault(int(match[1]), column)
            if other != column:
                raise DataError(
                    f"The columns {other!r} and {column!r} are both {stem!r} at stage "
                    f"{int(match[1])}. Rename or remove one."
                )
    return columns


def _columns(frame: pd.DataFrame, schema: Schema) -> dict[str, ByStage]:
    """Each variable's columns by stage. A state or action with no number belongs to the first."""
    header = list(frame)
    columns = _by_action(header, schema)
    first = min((k for stages in columns.values() for k in stages), default=schema.first_stage or 1)
    for stem in schema.in_tables(schema.changing):
        if stem in columns and stem in header:
            raise DataError(
                f"There is a column {stem!r}, and also {listing(columns[stem].values())}. Rename "
                "or remove the one, or the others."
            )
        if stem in (*schema.states, *schema.action_names) and stem in header:
            columns[stem] = {first: stem}
        elif not (stem in columns or schema.columns or (stem == schema.reward and stem in header)):
            raise DataError(
                f"There are no columns {stem + '1'!r}, {stem + '2'!r}, ... In the wide layout, "
                "name each variable without its stage's number. The columns are "
                f"{listing(header, 30)}."
            )
    return columns


def _decisions(columns: dict[str, ByStage], schema: Schema) -> ByStage:
    """An action's column for each stage that has one."""
    return {k: x for name in schema.action_names for k, x in columns.get(name, {}).items()}


def _by_action(header: list, schema: Schema) -> dict[str, ByStage]:
    """The `numbered` columns, with states and outcomes under the number of their action.

    In `x0, a1, x1, a2, x2`, a state has the number of the action that led to it instead. In
    `x0, a0, r1, x1, a1, r2`, an outcome has the number of the next stage.
    """
    columns = numbered(header, schema)
    actions = _decisions(columns, schema)
    states = [columns[name] for name in schema.states if name in columns]
    first = schema.first_stage if schema.columns else min(actions, default=0)
    early = any(min(stages) < first for stages in states)
    if early and not schema.columns:
        _refuse_other_numbering(states, actions, header)
    for name, stages in columns.items():
        if name in schema.states:
            shift = int(early)
        elif name in schema.action_names:
            shift = 0
        else:
            late = actions and min(stages) > min(actions) and max(stages) == max(actions) + 1
            shift = -1 if late else 0
        columns[name] = {k + shift: column for k, column in stages.items()}
    return columns


def _refuse_other_numbering(states: list[ByStage], actions: ByStage, header: list) -> None:
    """The states before the first action may also be a baseline, with `x1` seen before `a1`."""
    first = min(actions)
    places = {k: header.index(column) for k, column in actions.items()}
    cells = [(k, header.index(column)) for by_stage in states for k, column in by_stage.items()]
    if any(min(places.values()) < place < max(places.values()) for _, place in cells):
        # States stand among the actions, so the order of the columns is that of time.
        follows = all((k >= j) == (place > at) for k, place in cells for j, at in places.items())
    else:
        follows = all(min(by_stage) == first - 1 for by_stage in states)
    if follows and min(cells)[0] == first - 1 and {k - 1 for k in actions} <= set(dict(cells)):
        return
    early = [x for by_stage in states for k, x in by_stage.items() if k < first]
    raise DataError(
        f"There is no action at stage {first - 1}, beside {listing(early)}. If that is the state "
        f"on which {actions[first]!r} was taken, give each state the number of the action that "
        f"was taken on it. If it is from an earlier visit, which had no decision, add an empty "
        "column for the action at that stage."
    )


def _taken(cells: pd.Series, places: np.ndarray, exists: np.ndarray) -> Any:
    """The cells at these (people, stages) places, flattened, and blank where nothing `exists`."""
    return cells.convert_dtypes().array.take(np.where(exists, places, -1).ravel(), allow_fill=True)


def _remaining(reached: np.ndarray) -> np.ndarray:
    """(person, stage): how many of the stages from this one on were reached."""
    return reached[:, ::-1].cumsum(1)[:, ::-1]


def as_long(frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """A row for each stage that a person reached. A table that is long already is left."""
    if not schema.wide:
        return frame
    if schema.time in with_columns(frame) and not numbered(list(frame), schema):
        return frame
    if schema.id in schema.made:
        frame = with_row_ids(frame, schema)
    fixed = [schema.id, *schema.baseline]
    if schema.weights and schema.weights in frame:
        fixed.append(schema.weights)
    frame = with_columns(frame, fixed)
    columns = _columns(frame, schema)
    stages = sorted(set().union(*columns.values()))
    # Both are (people, stages).
    person, stage = np.meshgrid(range(len(frame)), stages, indexing="ij")
    table = frame[fixed].iloc[person.ravel()].assign(**{schema.time: stage.ravel()})
    reached = stage == stages[0]
    for stem in dict.fromkeys((*schema.states, *columns)):
        # Only the columns that exist decide the variable's type.
        by_stage = columns.get(stem, {})
        cells = pd.concat([frame[x] for x in by_stage.values()] or [pd.Series(dtype=float)])
        block = pd.Index(by_stage).get_indexer(stages)
        table[stem] = _taken(cells, block * len(frame) + person, block >= 0)
        reached |= filled(table[stem]).reshape(reached.shape)
    if schema.reward in columns and not schema.columns:
        _refuse_blank_rewards(frame, columns[schema.reward], schema.reward)
    actions = _decisions(columns, schema)
    if schema.reward in frame and actions:
        # The one outcome goes beside the last decision that each person reached.
        decided = reached & (stage <= max(actions))
        last = decided & (_remaining(decided) == 1)
        table[schema.reward] = _taken(frame[schema.reward], person, last)
    return table[_remaining(reached).ravel() > 0]


def first_stage(stages: pd.Series) -> int:
    """The least of a long table's stages, which are numbers if the table was ever wide."""
    numbers = pd.to_numeric(stages.astype(str), errors="coerce")
    if numbers.isna().all():
        raise DataError(
            f"Column {stages.name!r} holds times and not the numbers of stages, so the table has a "
            "row for each visit. Leave out layout='wide', which needs a row for each person."
        )
    return int(numbers.min())


def _refuse_blank_rewards(frame: pd.DataFrame, by_stage: ByStage, name: str) -> None:
    """A stage with no column has no reward. An empty column may mean that too, or a lost one."""
    blank = [column for column in by_stage.values() if not filled(frame[column]).any()]
    # Before a final outcome, the columns may well be empty.
    final = len(by_stage) - len(blank) == 1 and by_stage[max(by_stage)] not in blank
    if blank and len(blank) < len(by_stage) and not final:
        raise DataError(
            f"Column {blank[0]!r} is blank for everyone. If nothing is earned at that stage, "
            "remove it. If the reward was not recorded, remove it and pass "
            f"stages={{{name!r}: 'all'}}."
        )
