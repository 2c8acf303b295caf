"""What a training cohort must satisfy, and what its user should be told."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd

from causalrl.data import limits
from causalrl.data.cells import filled, is_number, plain
from causalrl.data.cohort import Cohort
from causalrl.data.ingest import suspects
from causalrl.data.ingest.codes import Codes
from causalrl.data.ingest.design.eligibility import check_allowed
from causalrl.data.ingest.design.stages import TELLING
from causalrl.data.ingest.grid import Grid, time_name
from causalrl.data.tables import action_counts
from causalrl.errors import DataError, listing, warn

RARE_COUNT, RARE_SHARE = 5, 0.05
"""A group rarely got an action if it is below both: in number, and as a share of its actions."""


def check_ids(ids: np.ndarray, name: str) -> None:
    """Spaces around an id are a slip for certain."""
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
    """Refuse a stray time, and steps at which no one was seen."""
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
            "dates as 2024-01-31. If the times are codes, such as 202312 and 202401, list them in "
            "order with visits=. If that many visits were really missed, confirm it with step=."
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
    _check_empty_steps(grid, 0 * grid.start)
    _check_empty_steps(grid, np.rint((grid.start - grid.start.min()) / schema.clock.step))


def _check_empty_steps(grid: Grid, entry: np.ndarray) -> None:
    """Refuse steps that many people passed through with no row, counting from their `entry`."""
    places = entry[grid.person] + grid.step
    last = pd.Series(places).groupby(grid.person).max().to_numpy()
    seen = np.unique(places)
    empty = seen[:-1][np.diff(seen) > 1] + 1
    passing = np.sort(entry).searchsorted(empty) - np.sort(last).searchsorted(empty)
    attendance = (len(places) - grid.repeats) / (last - entry + 1).sum()
    if not (telling := passing * attendance >= min(TELLING, len(entry) * attendance)).any():
        return
    schema = grid.schema
    row = np.argmax(places == empty[telling][0] - 1)
    raise DataError(
        f"Taking a step in {schema.time!r} to be {schema.clock.describe()}, nobody has a row at "
        f"the step after that of {grid.name(row)}. If a visit was due then and was missed, confirm "
        "the length of a step with step=. If none was due, as between codes such as 20234 and "
        "20241, list the times in order with visits=, and each is one step."
    )


def check_fill(grid: Grid) -> None:
    """A step far shorter than the gaps between visits leaves a table of blanks."""
    schema, steps = grid.schema, grid.present.shape[1]
    filled = len(grid.person) - grid.repeats
    due = (steps - grid.present[:, ::-1].argmax(1)).sum()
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
        # A reward that is blank on first rows may be a final outcome, which the design settles.
        late = name == schema.reward and schema.action and schema.layout == "decision"
        if late or name in (schema.terminal, *settled):
            continue
        blank = ~filled(frame[name])
        if blank[edge].mean() < 0.9 or max(blank[other].mean(), blank[~edge].mean()) >= 0.5:
            continue
        fix = f"Pass layout={layout!r}."
        if name == schema.reward and schema.action:
            fix = "If each is on the row before its action, move the column down a row."
            fix += f" If the last ones were not recorded, pass stages={{{name!r}: 'all'}}."
        elif name == schema.action:
            stages = f"range(1, {last_step.max() + 1})" if layout == "outcome" else "'all'"
            fix += (
                f" If the layout is right, and those rows have no action, pass "
                f"stages={{{name!r}: {stages}}}."
            )
        raise DataError(
            f"Column {name!r} is blank on people's {where} rows and filled on their others, which "
            f"is the mark of the {layout} layout. {fix}"
        )


def check_cohort(data: Cohort, codes: Codes) -> None:
    _check_groups(data)
    _check_one_row_survival(data, codes)
    _check_columns(data)
    _check_values(data, codes)
    check_allowed(data)
    _warn_of_small_groups(data)
    _warn_of_rare_actions(data)
    _check_placeholder_action(data, codes)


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


def _check_one_row_survival(data: Cohort, codes: Codes) -> None:
    """With a status and one row each, the time or the reward may be the length of follow-up."""
    schema = data.schema
    if data.steps > 1 or schema.end or data.ends.all() or not data.ends.any():
        return
    columns = {schema.time: data.start} if schema.clock.origin is None else {}
    if schema.reward and schema.reward not in schema.made and not any(schema.payoffs):
        columns[schema.reward] = data.values[schema.reward]
    for name, lengths in columns.items():
        if len(np.unique(lengths)) > 3 and not (lengths < 0).any() and name not in codes.real:
            raise DataError(
                f"Everyone has one row, with a status in {schema.terminal!r}. If {name!r} is how "
                f"long they were followed, name it with end={name!r} alone, and give the length of "
                f"a step with step=. If it is not, pass real={name!r}."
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


def _check_values(data: Cohort, codes: Codes) -> None:
    """Refuse numbers that may be codes or slips, until the user says which they are."""
    schema = data.schema
    for name in (*schema.sensitive, *schema.covariates, *schema.states, *schema.events):
        column = schema.columns[name]
        if name in (schema.terminal, *schema.made) or not all(map(is_number, column.levels or ())):
            continue
        cells = data.values[name]
        if name in schema.events and name == schema.reward and any(schema.payoffs[1:]):
            cells = cells[~data.ends]  # What an ending is worth may be any number.
        known = column.decode(cells[~np.isnan(cells)]).astype(float)
        if column.levels:
            odd = suspects.odd_labels(known)
        else:
            odd = suspects.odd_numbers(known, reward=name in schema.events)
        if unsaid := [x for x in odd.tolist() if not codes.is_real(name, x)]:
            raise suspects.refusal(name, known, unsaid)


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


def _check_placeholder_action(data: Cohort, codes: Codes) -> None:
    """A word such as "None" on last rows would add an action, and a decision to everyone."""
    schema = data.schema
    if schema.action is None or schema.layout == "outcome" or data.steps == 1:
        return
    actions = data.values[schema.action]
    final = actions[data.last_rows]
    only_last = (final == final[0]).all() and (actions == final[0]).sum() == len(data)
    if not only_last:
        return
    name, label = schema.action, schema.actions[int(final[0])]
    if not codes.is_real(name, label):
        raise DataError(
            f"In column {name!r}, {label!r} is on everyone's last row and nowhere else. If it "
            f"means that no action was taken, pass missing={{{name!r}: [{label!r}]}}. If it is "
            f"an action, pass real={{{name!r}: [{label!r}]}}."
        )
