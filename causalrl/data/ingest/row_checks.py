"""What the ids, times and blanks of a table's rows must satisfy, and what its user is told."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from causalrl.constants.checks import NEARLY_ALL_ROWS, STRAY_JUMP_STEPS, TELLING_COUNT
from causalrl.data import limits
from causalrl.data.cells import filled
from causalrl.data.ingest.grid import Table, time_name
from causalrl.data.ingest.suspects import bare_spelling, twins
from causalrl.errors import DataError, listing, warn


def check_ids(table: Table) -> None:
    """Refuse ids that differ only in the spaces around them, which are a slip for certain."""
    ids = table.ids
    if isinstance(ids[0], str):
        for one, other in twins(ids, str.strip):
            raise DataError(
                f"Column {table.schema.id!r} has the ids {ids[one]!r} and {ids[other]!r}, which "
                "differ only in spaces. Spell each person's id one way."
            )


def refuse_split_ids(table: Table) -> None:
    """Refuse two spellings of one id, which would cut a history in two.

    Two who were seen at once are two people. In training, the schema has no types yet.
    """
    if not isinstance(table.ids[0], str) or (table.steps == 1 and not np.ptp(table.start)):
        return
    pairs = list(twins(table.ids, bare_spelling))
    times = table.by_person(table.times).agg(set) if pairs else {}
    for one, other in pairs:
        if table.schema.counted or not times[one] & times[other]:
            name = table.schema.id
            fix = "ask about them separately" if table.schema.columns else f"pass real={name!r}"
            raise DataError(
                f"Column {name!r} has the ids {listing(table.ids[[one, other]])}, which differ "
                "only in zeros, case or a hyphen. If they are one person, spell the id one way. If "
                f"they are two, {fix}."
            )


def check_gaps(table: Table) -> None:
    """Refuse a stray time, and steps at which no one was seen."""
    schema = table.schema
    if table.steps == 1:
        return
    seen = np.flatnonzero(table.present.any(0))
    jumps = np.diff(seen)
    if jumps.max() > max(STRAY_JUMP_STEPS, 2 * len(seen)):
        row = np.argmax(table.step == seen[jumps.argmax() + 1])
        first = time_name(schema, table.start[table.person[row]])
        raise DataError(
            f"Column {schema.time!r} jumps {jumps.max():,} steps to {table.name(row)}, "
            f"who starts at {first}. Correct the time if it is a stray value. Write "
            "dates as 2024-01-31. If the times are codes, such as 202312 and 202401, list them in "
            "order with visits=. If that many visits were really missed, confirm it with step=."
        )
    calendar = np.unique(table.times)
    gaps = np.diff(calendar)
    if gaps.max() > limits.STEPS * schema.clock.step:
        late = table.times > calendar[gaps.argmax()]
        row = np.argmax(late if late.mean() < 0.5 else ~late)
        raise DataError(
            f"The row of {table.name(row)} is over {limits.STEPS:,} steps from most "
            "others. Correct the time if it is a stray value. If it is real, confirm "
            "it with step=."
        )
    _check_empty_steps(table, 0 * table.start)
    _check_empty_steps(table, np.rint((table.start - table.start.min()) / schema.clock.step))


def _check_empty_steps(table: Table, entry: np.ndarray) -> None:
    """Refuse steps that many people passed through with no row, counting from their `entry`."""
    places = entry[table.person] + table.step
    last = entry + table.last_step
    seen = np.unique(places)
    empty = seen[:-1][np.diff(seen) > 1] + 1
    passing = np.sort(entry).searchsorted(empty) - np.sort(last).searchsorted(empty)
    attendance = _attendance(table)
    telling = passing * attendance >= min(TELLING_COUNT, len(entry) * attendance)
    if not telling.any():
        return
    schema = table.schema
    row = np.argmax(places == empty[telling][0] - 1)
    raise DataError(
        f"Taking a step in {schema.time!r} to be {schema.clock.describe()}, nobody has a row at "
        f"the step after that of {table.name(row)}. If a visit was due then and was missed, "
        "confirm the length of a step with step=. If none was due, as between codes such as 20234 "
        "and 20241, list the times in order with visits=, and each is one step."
    )


def _attendance(table: Table) -> float:
    """The share of the steps of follow-up that have a row."""
    return table.present.sum() / (table.last_step + 1).sum()


def check_fill(table: Table) -> None:
    """A step far shorter than the gaps between visits leaves a table of blanks."""
    attendance = _attendance(table)
    if attendance < 0.5:
        warn(
            f"With a step of {table.schema.clock.describe()}, {1 - attendance:.1%} of the steps "
            'of follow-up have no row, and must be filled in by the model. Pass step="irregular" '
            'to make each visit a step, or use a longer step with window="nearest".'
        )


def check_layout_blanks(table: Table, settled: Iterable[str]) -> None:
    """Refuse a layout that blank first or last rows contradict, unless stages explain them."""
    schema = table.schema
    if schema.wide or table.steps == 1:
        if schema.layout == "outcome":
            raise DataError(
                "Everyone has one row, and layout='outcome' ignores a first row's "
                "action and reward. Use layout='decision', or check id= and time=."
            )
        return
    last_step = table.last_step[table.person]
    first = (last_step > 0) & (table.step == 0)
    last = (last_step > 0) & (table.step == last_step)
    # Blanks on the `edge` rows, and not on the `other` ones, are the mark of the other `layout`.
    edge, other, where, layout = (
        (first, last, "first", "outcome")
        if schema.layout == "decision"
        else (last, first, "last", "decision")
    )
    for name in schema.events:
        # A reward that is blank on first rows may be a final outcome, which the design settles.
        late = name == schema.reward and schema.action and schema.layout == "decision"
        if late or name in (schema.terminal, *settled):
            continue
        blank = ~np.any([filled(table.frame[x]) for x in schema.in_tables([name])], 0)
        if (
            blank[edge].mean() < NEARLY_ALL_ROWS
            or max(blank[other].mean(), blank[~edge].mean()) >= 0.5
        ):
            continue
        fix = f"Pass layout={layout!r}."
        if name == schema.reward and schema.action:
            fix = "If each is on the row before its action, move the column down a row."
            fix += f" If the last ones were not recorded, pass stages={{{name!r}: 'all'}}."
        elif name == schema.action:
            stages = f"range(1, {table.steps})" if layout == "outcome" else "'all'"
            fix += (
                f" If the layout is right, and those rows have no action, pass "
                f"stages={{{name!r}: {stages}}}."
            )
        raise DataError(
            f"Column {name!r} is blank on people's {where} rows and filled on their others, which "
            f"is the mark of the {layout} layout. {fix}"
        )


def report_repeats(table: Table) -> None:
    """Warn of rows that were merged within a window, or left out as duplicates."""
    if not len(table.repeats):
        return
    first = table.name(table.repeats[0])
    schema = table.schema
    rule = schema.clock.window
    if rule:
        added = ", and their rewards added up" if schema.has_own_reward else ""
        warn(
            f"{len(table.repeats):,} rows share a window with an earlier one, the first for "
            f"{first}. They were merged by the rule {rule!r}{added}."
        )
    else:
        warn(
            f"Kept one copy of each duplicate row and left out {len(table.repeats):,}, the first "
            f"for {first}."
        )
