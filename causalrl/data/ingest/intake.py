"""Turn a DataFrame into arrays: for training, or at decision time with a frozen schema.

For training, `Trajectories.from_frame` calls `training_table`, `place_rows`, `infer.add_types`
and `as_draft` in turn.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd

from causalrl.data.cells import is_blank, is_missing_label, per_row, row_name
from causalrl.data.clock import Step
from causalrl.data.ingest import row_checks
from causalrl.data.ingest.codes import Codes
from causalrl.data.ingest.design.draft import Draft
from causalrl.data.ingest.design.stages import Stages
from causalrl.data.ingest.design.survival import until_the_end
from causalrl.data.ingest.grid import Table, with_columns
from causalrl.data.ingest.row_order import count_rows, with_steps
from causalrl.data.ingest.spacing import Spacing
from causalrl.data.ingest.tidying import as_visits
from causalrl.data.ingest.wide import first_stage
from causalrl.data.schema import Schema
from causalrl.errors import DataError, listing, warn


def training_table(
    frame: pd.DataFrame, roles: Schema, codes: Codes, drop_missing_sensitive: bool
) -> Table:
    """A row for each visit of the people who count, with blanks for the codes for missing."""
    frame = as_visits(codes.blanked(with_columns(frame), roles), roles)
    table = Table(codes.labelled(with_columns(frame, roles.table_columns), roles), roles)
    if roles.weights is not None:
        table.keep(_with_weight(table, roles.weights))
    if drop_missing_sensitive:
        table.keep(_with_group(table))
    row_checks.check_ids(table)
    return table


def place_rows(table: Table, spacing: Spacing, stages: Stages | None) -> None:
    """Work out the clock, and give each row its step."""
    roles = table.schema
    if roles.has_id and not roles.has_time:
        count_rows(table, spacing.step)
    if roles.wide:
        table.declare(first_stage=first_stage(table.frame[roles.time]))
    if table.schema.has_time:
        table.declare(clock=spacing.clock(table))
    elif spacing.visits is not None:
        raise DataError("visits= lists the values of the time column. Name that with time=.")
    if roles.end and table.schema.clock.irregular:
        raise DataError(
            'end= is not supported with step="irregular": the wait after a last visit is cut '
            "short, which would bias survival. Put the visits in windows, with step= and "
            'window="nearest".'
        )
    table.place()
    if spacing.step is None and spacing.visits is None:
        row_checks.check_gaps(table)
    row_checks.check_layout_blanks(table, stages if isinstance(stages, Mapping) else ())


def as_draft(table: Table, step: Step | None) -> Draft:
    """The arrays of a table whose rows are placed and whose columns have their types."""
    row_checks.check_fill(table)
    values = _with_endings(table, step)
    _declare_incomplete(table)
    _refuse_partial_actions(table)
    schema = table.schema
    for name in schema.baseline:
        cells = table.encode(name)
        values[name] = table.per_person(name, cells)
        blanks = (np.isnan(cells) & ~np.isnan(values[name])[table.person]).sum()
        if blanks:
            warn(
                f"Column {name!r} is blank in {blanks:,} rows. Each took the value on that "
                "person's other rows."
            )
    row_checks.report_repeats(table)
    weights = None
    if schema.weights is not None:
        weights = table.per_person(schema.weights, table.encode(schema.weights))
    sites = values[schema.cluster].astype(np.int64) if schema.cluster else None
    return Draft(schema, table.ids, table.start, table.present, values, weights, sites)


def _declare_incomplete(table: Table) -> None:
    """Note the covariates that some people have on none of their rows, and say so."""
    lacking = {
        name: ~table.people_with(~np.isnan(table.encode(name))) for name in table.schema.covariates
    }
    table.declare(incomplete=[name for name in lacking if lacking[name].any()])
    for name in table.schema.incomplete:
        if not lacking[name].all():  # That is refused later.
            warn(
                f"The covariate {name!r} is blank for {lacking[name].sum():,} of "
                f"{len(table.ids):,} people. They are kept, and the model imputes it from the rest "
                "of their records."
            )


def _refuse_partial_actions(table: Table) -> None:
    """Refuse a blank treatment beside a recorded one: it may be unknown, or not given."""
    blank = np.isnan([table.encode(name) for name in table.schema.treatments])
    partial = blank.any(0) & ~blank.all(0)
    if partial.any():
        raise DataError(
            f"In {partial.sum():,} rows, the first for {table.name(partial.argmax())}, only some "
            f"of {listing(table.schema.treatments)} are recorded. If a blank means that a "
            "treatment was not given, write that in. If nobody knows, leave them all blank there."
        )


def _with_endings(table: Table, step: Step | None) -> dict[str, np.ndarray]:
    """The variables that change, with a flag at each step, and any reward that endings imply."""
    schema = table.schema
    terminal = str(schema.terminal)
    # What is earned by going on through a step, and by ending in it.
    whole = lived = 0.0
    if schema.end:
        flags, share = until_the_end(table, by_default=step is None and table.steps == 1)
        values = table.stepwise(x for x in schema.events if x != terminal)
        values[terminal] = flags
        whole = schema.clock.step
        lived = whole * share
    else:
        values = table.stepwise(schema.events)
        if schema.terminal and not (values[terminal] == 0).any():
            # A column that marks only the endings: its blanks mean "no", not "unknown".
            values[terminal] = table.per_step(terminal, np.nan_to_num(table.encode(terminal)))
    if schema.reward is None and (schema.end or schema.endings):
        # Where every ending is a harm, the time until it cannot be one too. Value is then a risk.
        if schema.lower_is_better and min(schema.endings) > 0:
            whole = lived = 0.0
        table.schema = schema.with_made("reward", "survival" if whole else "reward")
        table.declare(payoffs=(whole, *[lived] * schema.ending_kinds))
        values[str(table.schema.reward)] = table.schema.payoff(values[terminal])
    return values


def _with_weight(table: Table, name: str) -> np.ndarray:
    """(people,): the person's sampling weight is not 0, so that they stand for somebody."""
    weights = table.encode(name)
    if (weights < 0).any() or not (weights > 0).any():
        row = np.argmax(weights < 0)
        raise DataError(
            f"Column {name!r} has {weights[row]:g} in {row_name(table.frame, row)}. Sampling "
            "weights cannot be negative, and some must be above 0."
        )
    zero = table.people_with(weights == 0) & ~table.people_with(weights > 0)
    if zero.any():
        people = listing(table.ids[zero].tolist())
        warn(f"Left out {zero.sum():,} people whose {name!r} is 0: {people}.")
    return ~zero


def _with_group(table: Table) -> np.ndarray:
    """(people,): the person has every sensitive attribute on some row."""
    keep = np.ones(len(table.ids), bool)
    for name in table.schema.sensitive:
        series = table.frame[name]
        is_missing = is_blank if series.dtype == "category" else is_missing_label
        keep &= table.people_with(~per_row(series, is_missing, True))
    if not keep.any():
        raise DataError(
            f"No one has a value for {listing(table.schema.sensitive)}, so no rows are left. "
            "Fill it in, or name another column."
        )
    if not keep.all():
        warn(
            f"Left out {(~keep).sum():,} of {len(keep):,} people whose sensitive attribute is "
            f"missing: {listing(table.ids[~keep].tolist())}. Results describe the rest."
        )
    return keep


def decision_rows(frame: pd.DataFrame, schema: Schema) -> tuple[Table, dict[str, np.ndarray]]:
    """Lay out the rows that a policy may read. Rewards and terminal flags come back as NaN."""
    needed = [name for name in schema.table_columns if name not in schema.in_tables(schema.events)]
    table = Table(with_columns(frame, needed), schema)
    if schema.counted:
        table.frame = with_steps(table.frame, schema, table.person)
    table.place()
    row_checks.refuse_split_ids(table)
    if len(table.repeats) and not schema.clock.window:
        first = table.name(table.repeats[0])
        raise DataError(f"There are duplicate rows for {first}. {table.duplicate_advice()}")
    values = {name: table.per_person(name, table.encode(name)) for name in schema.baseline}
    values |= table.stepwise(())
    values |= {name: np.full(table.present.shape, np.nan) for name in schema.events}
    action = schema.action
    if action is not None and (schema.action_names[0] in table.frame or table.steps > 1):
        table.frame = with_columns(table.frame, schema.action_names)
        values[action] = table.per_step(action, table.encode(action))
    return table, values
