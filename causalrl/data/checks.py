"""What a training cohort must satisfy, and what its user should be told."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd

from causalrl.data import limits, suspects
from causalrl.data.cells import distinct, plain
from causalrl.data.cohort import Cohort
from causalrl.data.eligibility import check_allowed
from causalrl.data.grid import Grid, time_name, visit_name
from causalrl.data.infer import is_missing_label
from causalrl.data.tables import action_counts
from causalrl.errors import DataError, listing, warn

RARE_COUNT, RARE_SHARE = 5, 0.05
"""A group rarely got an action if it is below both: in number, and as a share of its actions."""


def check_ids(ids: np.ndarray, name: str) -> None:
    """Spaces around an id are a slip for certain. Other spellings only get a warning."""
    if not isinstance(ids[0], str):
        return
    trimmed: dict[str, str] = {}
    for id in ids:
        if (other := trimmed.setdefault(id.strip(), id)) != id:
            raise DataError(
                f"Column {name!r} has the ids {other!r} and {id!r}, which differ only "
                "in spaces. Spell each person's id one way."
            )


def check_gaps(grid: Grid, times: np.ndarray) -> None:
    """Name a stray time, and steps at which no one was seen."""
    schema, steps = grid.schema, grid.present.shape[1]
    if steps == 1:
        return
    seen = np.flatnonzero(grid.present.any(0))
    jumps = np.diff(seen)
    if jumps.max() > max(50, 2 * len(seen)):
        row = np.argmax(grid.step == seen[jumps.argmax() + 1])
        first = time_name(schema, grid.start[grid.person[row]])
        raise DataError(
            f"Column {schema.time!r} jumps {jumps.max():,} steps to {grid.name(row)}, "
            f"who starts at {first}. Correct the time if it is a stray value. Write "
            "dates as 2024-01-31. If the gap is real, confirm it with step=."
        )
    calendar = np.unique(times)
    if np.diff(calendar).max() > limits.STEPS * schema.clock.step:
        late = times > calendar[np.diff(calendar).argmax()]
        row = np.argmax(late if late.mean() < 0.5 else ~late)
        raise DataError(
            f"The row of {grid.name(row)} is over {limits.STEPS:,} steps from most "
            "others. Correct the time if it is a stray value. If it is real, confirm "
            "it with step=."
        )
    if len(seen) < steps:
        warn(
            f"No one has a row at {steps - len(seen):,} of the {steps:,} steps, taking a step in "
            f"{schema.time!r} to be {schema.clock.describe()}. They count as missed visits. If "
            "none was due, number the visits 0, 1, 2, ... and use that column as the time."
        )


def check_fill(grid: Grid) -> None:
    """A step far shorter than the gaps between visits leaves a table of blanks."""
    schema, steps = grid.schema, grid.present.shape[1]
    filled = len(grid.person) - grid.repeats
    due = (steps - grid.present[:, ::-1].argmax(1)).sum() - len(grid.ids) * bool(schema.end)
    if filled < due / 2:
        warn(
            f"With a step of {schema.clock.describe()}, {1 - filled / due:.1%} of the steps of "
            'follow-up have no row, and must be filled in by the model. Pass step="irregular" to '
            'make each visit a step, or use a longer step with window="nearest".'
        )


def check_layout_blanks(grid: Grid, frame: pd.DataFrame, settled: Iterable[str]) -> None:
    """Refuse a layout that blank first or last rows contradict, unless stages explain them."""
    schema, last_step = grid.schema, np.zeros(len(grid.ids), dtype=np.int64)
    np.maximum.at(last_step, grid.person, grid.step)
    if schema.wide or not last_step.any():
        if schema.layout == "outcome":
            raise DataError(
                "Everyone has one row, and layout='outcome' ignores a first row's "
                "action and reward. Use layout='decision', or check id= and time=."
            )
        return
    several = last_step[grid.person] > 0
    first, last = several & (grid.step == 0), several & (grid.step == last_step[grid.person])
    edge, other = (first, last) if schema.layout == "decision" else (last, first)
    where, layout = ("first", "outcome") if schema.layout == "decision" else ("last", "decision")
    for name in schema.events:
        if name in (schema.terminal, *settled):
            continue
        if frame[name].dtype.kind in "biuf":
            blank = frame[name].isna().to_numpy()
        else:
            codes, labels = distinct(frame[name])
            blank = np.array([*map(is_missing_label, labels), True])[codes]
        if blank[edge].mean() < 0.9 or max(blank[other].mean(), blank[~edge].mean()) >= 0.5:
            continue
        found = f"Column {name!r} is blank on people's {where} rows and filled on their others"
        if name == schema.action or schema.action is None:
            raise DataError(
                f"{found}, which is the mark of the {layout} layout. Pass layout={layout!r}."
            )
        warn(
            f"{found}, as in the {layout} layout. Check that each reward sits on the same row as "
            "the action that earned it."
        )


def check_cohort(data: Cohort) -> None:
    _check_groups(data)
    _check_terminal(data)
    _check_columns(data)
    check_allowed(data)
    _warn_of_small_groups(data)
    _warn_of_rare_actions(data)
    _warn_of_placeholder_action(data)


def _check_groups(data: Cohort) -> None:
    for name in data.schema.sensitive:
        levels = data.schema.columns[name].levels or ()
        if len(levels) < 2:
            raise DataError(
                f"The sensitive attribute {name!r} has one group only, {levels[0]!r}. "
                "Fairness compares groups: include people from at least two."
            )
        if len(levels) > max(4, len(data) / 2):
            raise DataError(
                f"The sensitive attribute {name!r} has {len(levels)} levels among "
                f"{len(data)} people, so it looks like an id or a continuous measure. "
                "Name another column, or cut it into a few groups."
            )


def _check_terminal(data: Cohort) -> None:
    schema = data.schema
    if schema.terminal is None:
        return
    ends = data.ends
    people = np.flatnonzero(ends.any(1))
    step = ends[people].argmax(1)
    after = data.lengths[people] - 1 - step
    continues = after > 1
    for name in set(schema.events) - {schema.terminal}:
        following = data.values[name][people, np.minimum(step + 1, data.steps - 1)]
        continues |= (after == 1) & ~np.isnan(following)
    for i in np.flatnonzero(continues)[:1]:
        row = step[i] + (schema.layout == "outcome")
        visit = visit_name(schema, data.ids[people[i]], data.times[people[i], row])
        raise DataError(
            f"Column {schema.terminal!r} ends the process for {visit}, but later rows "
            "go on. Remove them, or mark only the step that ended it as terminal."
        )
    if schema.action is not None and schema.layout == "decision" and len(people):
        unrecorded = np.isnan(data.values[schema.action][people, step])
        if (unrecorded & (after == 0)).all():
            visit = visit_name(schema, data.ids[people[0]], data.times[people[0], step[0]])
            raise DataError(
                f"Column {schema.terminal!r} is true only on last rows with no action, "
                f"as for {visit}. Put it beside the action and reward of the step "
                "that ended the process, one row earlier."
            )


def _check_columns(data: Cohort) -> None:
    schema = data.schema
    for name in (*schema.covariates, *schema.states, *schema.events):
        if name in (schema.terminal, *schema.made):
            continue
        cells = data.rewards if name == schema.reward else data.values[name]
        known = cells[~np.isnan(cells) & (data.exists(name) if name in schema.events else True)]
        if not len(known):
            raise DataError(
                f"Column {name!r} is blank in every row that counts. Fill it in, or "
                "name another column."
            )
        if known.min() == known.max():
            value = plain(schema.columns[name].decode(known[:1])[0])
            effect = (
                "no other action can be learned about"
                if name == schema.action
                else "it carries no information"
            )
            warn(
                f"Column {name!r} is constant: it is always {value!r}, so {effect}. Check that "
                "it is the column you meant."
            )
        elif schema.columns[name].levels is None:
            suspects.warn_of_numbers(name, known, reward=name in schema.events)


def _warn_of_small_groups(data: Cohort) -> None:
    names = data.schema.world_names
    sizes = np.bincount(data.world, minlength=len(names))
    if empty := [names[i] for i in np.flatnonzero(sizes == 0)]:
        warn(
            f"No one is in these groups: {listing(empty)}. Their worlds rest on the model's "
            "assumptions alone. Consider merging levels."
        )
    if small := [names[i] for i in np.flatnonzero((sizes > 0) & (sizes < 3))]:
        warn(
            f"These groups have only one or two people: {listing(small)}. Little can be learned "
            "about them. Consider merging levels."
        )


def _warn_of_rare_actions(data: Cohort) -> None:
    schema = data.schema
    if len(schema.actions) < 2:
        return
    counts = action_counts(data)
    totals = counts.sum(1, keepdims=True)
    peopled = np.bincount(data.world, minlength=schema.worlds)[:, None] > 0
    rare = peopled & ((counts == 0) | ((counts < RARE_COUNT) & (counts < RARE_SHARE * totals)))
    names = schema.world_names
    cases = [
        f"group {names[w]!r} "
        + (
            f"rarely got {schema.actions[a]!r} ({counts[w, a]} of {totals[w, 0]:,} decisions)"
            if counts[w, a]
            else f"never got {schema.actions[a]!r}"
        )
        for w, a in np.argwhere(rare)
    ]
    if cases:
        more = f"; and {len(cases) - 5} more" if len(cases) > 5 else ""
        warn(
            f"In column {schema.action!r}, {'; '.join(cases[:5])}{more}. The effect of such an "
            "action in that group rests on the model, not on data. See data.summary()."
        )


def _warn_of_placeholder_action(data: Cohort) -> None:
    """A word such as "None" on last rows would add an action, and a decision to everyone."""
    schema = data.schema
    if schema.action is None or schema.layout == "outcome" or data.steps == 1:
        return
    actions, last = data.values[schema.action], (np.arange(len(data)), data.lengths - 1)
    final = actions[last]
    only_last = (final == final[0]).all() and (actions == final[0]).sum() == len(data)
    if only_last and np.isnan(data.rewards[last]).all():
        warn(
            f"In column {schema.action!r}, {schema.actions[int(final[0])]!r} is on everyone's "
            "last row and nowhere else, and it counts as an action. If it means that none was "
            "taken, leave those cells blank."
        )
