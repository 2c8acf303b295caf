"""What a training cohort must satisfy, and what its user should be told."""

from __future__ import annotations

from itertools import compress

import numpy as np

from causalrl.constants.checks import RARE_ACTION_COUNT, RARE_ACTION_SHARE
from causalrl.data.cells import is_number, plain
from causalrl.data.ingest.codes import Codes
from causalrl.data.ingest.design.draft import Draft
from causalrl.data.ingest.grid import visit_name
from causalrl.data.ingest.suspects import refuse_odd_values
from causalrl.data.tables import action_counts
from causalrl.data.treatments import separated
from causalrl.errors import DataError, listing, warn


def check_cohort(data: Draft, codes: Codes) -> None:
    """Refuse a training cohort that cannot be used, and warn of what may mislead."""
    _check_groups(data)
    _check_one_row_survival(data, codes)
    _check_columns(data)
    _check_endings_of_harm(data)
    _check_values(data, codes)
    _check_allowed(data)
    _warn_of_small_groups(data)
    _warn_of_rare_actions(data)
    _check_placeholder_action(data, codes)


def _check_allowed(data: Draft) -> None:
    """Name the records that break a condition. A blank that leaves it open breaks nothing."""
    schema = data.schema
    if not schema.allowed:
        return
    possible = data.allowed(unknown=True)

    def named(cells: np.ndarray) -> str:
        visits = (
            visit_name(schema, data.ids[p], data.times[p, t]) for p, t in np.argwhere(cells)[:3]
        )
        return "; ".join(visits) + (f"; and {cells.sum() - 3:,} more" if cells.sum() > 3 else "")

    stuck = data.attended & ~possible.any(-1)
    if stuck.any():
        raise DataError(
            f"allowed= leaves no action for {named(stuck)}. Widen a condition, or leave one "
            "action out of allowed=, so that it always exists."
        )
    for k, text in enumerate(schema.allowed):
        broken = (data.taken == k) & ~possible[..., k]
        if broken.any():
            warn(
                f"The action {schema.actions[k]!r} is allowed where {text!r}, but was taken "
                f"outside that by {named(broken)}. Those records are kept, and no policy will do "
                "the same. Correct them, or the condition."
            )


def _check_groups(data: Draft) -> None:
    """Each attribute needs two groups or more, and must not look like an id."""
    for name in (x for x in data.schema.sensitive if x not in data.schema.numeric):
        levels = data.schema.levels(name)
        if len(levels) < 2:
            raise DataError(
                f"The sensitive attribute {name!r} has one group only, {levels[0]!r}. "
                "Fairness compares groups: include people from at least two."
            )
        if len(levels) > max(4, len(data) / 2):
            raise DataError(
                f"The sensitive attribute {name!r} has {len(levels)} levels among "
                f"{len(data)} people, so it looks like an id or a continuous measure. "
                f"Name another column, cut it into a few groups, or pass numeric={name!r}."
            )


def _check_one_row_survival(data: Draft, codes: Codes) -> None:
    """With a status and one row each, the time or the reward may be the length of follow-up."""
    schema = data.schema
    if data.steps > 1 or schema.end or data.ends.all() or not data.ends.any():
        return
    columns = {schema.time: data.start} if schema.clock.origin is None else {}
    if schema.has_own_reward and not any(schema.payoffs):
        columns[data.reward] = data.amounts
    for name, lengths in columns.items():
        if len(np.unique(lengths)) > 3 and not (lengths < 0).any() and name not in codes.real:
            raise DataError(
                f"Everyone has one row, with a status in {schema.terminal!r}. If {name!r} is how "
                f"long they were followed, name it with end={name!r} alone, and give the length of "
                f"a step with step=. If it is not, pass real={name!r}."
            )


def _check_endings_of_harm(data: Draft) -> None:
    """An ending stops a harm from adding up. If it is a death, a policy would seek it."""
    schema = data.schema
    if not schema.lower_is_better or schema.endings or schema.terminal in (None, *schema.made):
        return
    known = ~np.isnan(data.rewards)
    early = data.ends[:, : data.horizon - 1].any()
    going_on = data.rewards[known & ~data.ends]
    ended = data.rewards[known & data.ends]
    if not (early and len(going_on) and going_on.mean() > 0):
        return
    if not len(ended) or ended.mean() <= going_on.max():  # Otherwise the reward has a penalty.
        raise DataError(
            f"Lower is better, and an ending in {schema.terminal!r} stops {schema.reward!r} from "
            "adding up, so a policy would seek one. If it is bad, as a death is, say how much harm "
            "it counts for, as in endings={1: 100}. If it is good, pass endings={1: 0}."
        )


def _check_columns(data: Draft) -> None:
    """Refuse a column that is always blank, and warn of one that is constant."""
    schema = data.schema
    for name in schema.covariates + schema.changing:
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


def _check_values(data: Draft, codes: Codes) -> None:
    """Refuse numbers that may be codes or slips, until the user says which they are."""
    schema = data.schema
    values = {**data.values, **separated(schema, data.values)}
    for name in schema.sensitive + schema.covariates + schema.in_tables(schema.changing):
        column = schema.columns[name]
        if name in (schema.terminal, *schema.made) or not all(map(is_number, schema.levels(name))):
            continue
        cells = values[name]
        if name in schema.events and name == schema.reward and any(schema.payoffs[1:]):
            cells = cells[~data.ends]  # What an ending is worth may be any number.
        known = column.decode(cells[~np.isnan(cells)]).astype(float)
        refuse_odd_values(
            column, known, codes, reward=name in schema.events and name != schema.action
        )


def _warn_of_small_groups(data: Draft) -> None:
    names = data.schema.world_names
    sizes = np.bincount(data.world, minlength=len(names))
    empty = list(compress(names, sizes == 0))
    if empty:
        warn(
            f"No one is in these groups: {listing(empty)}. Their worlds rest on the model's "
            "assumptions alone. Consider merging levels."
        )
    small = list(compress(names, np.isin(sizes, (1, 2))))
    if small:
        warn(
            f"These groups have only one or two people: {listing(small)}. Little can be learned "
            "about them. Consider merging levels."
        )


def _warn_of_rare_actions(data: Draft) -> None:
    """Warn of the actions that a group never got, or rarely."""
    schema = data.schema
    if len(schema.actions) < 2 or schema.dosed:
        return
    counts = action_counts(data)
    totals = counts.sum(1, keepdims=True)
    rare = (counts == 0) | (counts < np.minimum(RARE_ACTION_COUNT, RARE_ACTION_SHARE * totals))
    names = schema.world_names
    peopled = np.unique(data.world)
    cases = [
        f"group {names[w]!r} "
        + (
            f"rarely got {schema.actions[a]!r} ({counts[w, a]} of {totals[w, 0]:,} decisions)"
            if counts[w, a]
            else f"never got {schema.actions[a]!r}"
        )
        for w, a in np.argwhere(rare)
        if w in peopled
    ]
    if cases:
        more = f"; and {len(cases) - 5} more" if len(cases) > 5 else ""
        warn(
            f"In column {schema.action!r}, {'; '.join(cases[:5])}{more}. The effect of such an "
            "action in that group rests on the model, not on data. See data.summary()."
        )


def _check_placeholder_action(data: Draft, codes: Codes) -> None:
    """A word such as "None" on last rows would add an action, and a decision to everyone."""
    schema = data.schema
    if schema.action is None or schema.layout == "outcome" or data.steps == 1:
        return
    final = data.taken[data.last_rows]
    if ((data.taken == final[0]) != data.last_rows).any():
        return
    name = data.action
    (label,) = schema.action_column.decode(final[:1]).tolist()
    if schema.treatments:
        name = schema.treatments[0]
        label = label[0]
    if not codes.is_real(name, label):
        raise DataError(
            f"In column {name!r}, {label!r} is on everyone's last row and nowhere else. If it "
            f"means that no action was taken, pass missing={{{name!r}: [{label!r}]}}. If it is "
            f"an action, pass real={{{name!r}: [{label!r}]}}."
        )
