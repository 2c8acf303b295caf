"""Work out a training table's schema from the roles that the user named."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from operator import eq
from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.names import apart
from causalrl.constants.checks import FEW_DISTINCT_LABELS, FREE_TEXT_LABELS, MOST_ACTION_CODES
from causalrl.constants.work import MOST_ACTIONS, MOST_COLUMN_LABELS, MOST_SITES, MOST_WORLDS
from causalrl.data import limits
from causalrl.data.cells import (
    Label,
    as_number,
    distinct,
    folded,
    is_among,
    is_blank,
    is_missing_label,
    is_number,
    per_row,
    plain,
    row_name,
    sorted_labels,
    truth_value,
)
from causalrl.data.column import Column, as_marks
from causalrl.data.ingest.codes import Codes, one_or_several
from causalrl.data.ingest.grid import Table
from causalrl.data.ingest.numeric import attribute_column, dose_column
from causalrl.data.ingest.suspects import bare_spelling, twins
from causalrl.data.schema import ELAPSED, LISTED_ROLES, Schema, joint_action
from causalrl.errors import DataError, listing, warn

Names = str | Iterable[str]
Endings = Mapping[Any, float] | Iterable[Any]
"""The keyword `endings`: labels of the terminal column, with or without what each is worth."""
Worlds = Mapping[str, Iterable[float]]
"""The keyword `worlds`: the values at which numeric attributes are compared."""

_SINGLE_ROLES = ("id", "time", "reward", "terminal", "weights", "cluster", "end", "score")
_TWINS = {
    folded: "case, spaces or type. Spell them alike. If they are really two levels",
    bare_spelling: "zeros or a hyphen. If they are one, spell it one way. If they are two",
}
"""The ways in which two labels may be one, each with the middle of its error."""
_FORMATTED_NUMBER = re.compile(r"[-+\u2212($€£\s]*\d[\d.,'\s]*[%)$€£]?")
_BOUND = re.compile(r"\s*(?:[<>≤≥]|less than|below|above)\s*=?\s*[-+]?[\d.,]", re.IGNORECASE)
_NUMBER_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s*[^\W\d][\w/]*")


def name_roles(keywords: Mapping[str, Any]) -> Schema:
    """A schema with roles but no types yet, from the keywords of `from_frame`."""
    roles = {role: keywords[role] for role in _SINGLE_ROLES}
    named = [(role, name) for role, name in roles.items() if name is not None]
    for role in LISTED_ROLES:
        roles[role] = () if keywords[role] is None else tuple(one_or_several(keywords[role]))
        named += [(role, name) for name in roles[role]]
    actions = () if keywords["action"] is None else tuple(one_or_several(keywords["action"]))
    layout = keywords["layout"]
    taken = _role_of_each(named + [("action", name) for name in actions], layout)
    roles["action"] = joint_action(actions) or None
    if len(actions) > 1:
        roles["treatments"] = actions
        _role_of_each([*named, ("action", roles["action"])], layout)
    roles["numeric"] = _numeric(keywords, (*roles["sensitive"], *actions), taken)
    if not roles["sensitive"]:
        raise DataError("sensitive= is empty. Name at least one column.")
    roles["states"] += (*roles["context"], *filter(None, [roles["score"]]))
    roles |= _declarations(keywords)
    id = roles.pop("id")
    time = roles.pop("time")
    wide = layout == "wide"
    unfolds = wide or roles["end"] is not None  # One row becomes several steps.
    if roles["end"] is not None and (roles["terminal"] is None or layout != "decision"):
        raise DataError(
            "end= needs the decision layout, and terminal= for the column that says how each "
            "person's follow-up ended."
        )
    if time is not None and id is None and not unfolds:
        raise DataError(
            "time= needs id= as well, to say whose rows belong together. "
            "For one row per person, leave both out."
        )
    if layout == "outcome" and id is None:
        raise DataError(
            "layout='outcome' needs id=, because an action sits one row "
            "after its state. For one row per person, use layout='decision'."
        )
    key = id or apart("id", taken)
    return Schema(
        id=key,
        time=time or apart("stage" if wide else "time", taken),
        has_id=id is not None or unfolds,
        has_time=time is not None or wide,
        layout="decision" if wide else layout,
        wide=wide,
        made=(key,) if unfolds and id is None else (),
        **roles,
    )


def _numeric(keywords: Mapping[str, Any], labelled: tuple, taken: Mapping[str, str]) -> list[str]:
    """Those of the columns that would be `labelled` which the user declared to be quantities."""
    names = [] if keywords["numeric"] is None else list(one_or_several(keywords["numeric"]))
    for name in (x for x in names if x not in labelled):
        fix = "Check the name."
        if name in taken:
            fix = "Leave it out: any other column of numbers is a quantity already."
        raise DataError(
            f"numeric= names {name!r}, but is for the action and the attributes, which are "
            f"{listing(labelled, 30)}. {fix}"
        )
    worlds = {} if keywords["worlds"] is None else keywords["worlds"]
    if not isinstance(worlds, Mapping):
        raise DataError("worlds= maps a numeric attribute to values, such as {'age': [30, 70]}.")
    for name in worlds:
        if name not in names or taken[name] != "sensitive":
            raise DataError(
                f"worlds= names {name!r}, which is not a numeric attribute. Name it in both "
                "sensitive= and numeric=. A labelled attribute is compared at all of its labels."
            )
    return [name for name in labelled if name in names]


def _declarations(keywords: Mapping[str, Any]) -> dict[str, bool]:
    """The keywords that are true or false, once they are seen to suit the study."""
    flags = {name: keywords[name] for name in ("lower_is_better", "randomised")}
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise DataError(f"{name}= is True or False, not {flag!r}.")
    if flags["randomised"] and keywords["action"] is None:
        raise DataError("randomised=True needs action=, for the column that was randomised.")
    if flags["lower_is_better"] and keywords["reward"] is None and keywords["endings"] is None:
        fix = "Name it with reward=."
        if keywords["terminal"]:
            fix = "If it is the ending, give that a worth, as in endings={1: 1}. Value is its risk."
        if keywords["end"]:
            fix += " If it is the wait for the ending, as for a recovery, pass endings={1: 0}."
        raise DataError(f"lower_is_better=True needs to know what the harm is. {fix}")
    return {name: bool(flag) for name, flag in flags.items()}


def _role_of_each(named: list[tuple[str, Any]], layout: str) -> dict[str, str]:
    """Each column's role, from pairs of a role and a name. Only a reward may be a state too."""
    taken: dict[str, str] = {}
    for role, name in named:
        if not isinstance(name, str):
            raise DataError(
                f"{role}= has {name!r} where the name of one column, as text, is expected."
            )
        shared = (taken.get(name), role) == ("reward", "states")
        if shared and layout != "outcome":
            raise DataError(
                f"{name!r} is both a state and the reward. That needs "
                "layout='outcome', where a row's state follows its action."
            )
        if name in taken and not shared:
            raise DataError(
                f"Column {name!r} is named twice, in {taken[name]}= and in "
                f"{role}=. Give each column one role."
            )
        taken[name] = role
    return taken


def add_types(
    table: Table,
    codes: Codes,
    endings: Endings | None,
    allowed: Mapping[Any, str] | None,
    worlds: Worlds | None,
) -> None:
    """Add each column's type to the table's schema, with the keywords that name its labels."""
    schema = table.schema
    frame = table.frame
    columns = {name: _attribute(table, name, codes, worlds or {}) for name in schema.sensitive}
    columns |= {name: _measurement(frame[name]) for name in schema.covariates + schema.states}
    for name in schema.states:
        count = len(columns[name].levels or ())
        if count > limits.MODELLED_LEVELS:
            warn(
                f"The state {name!r} has {count:,} labels, and a default mechanism takes at most "
                f"{limits.MODELLED_LEVELS}. Merge some before you fit, or write its mechanism."
            )
    if schema.score and columns[schema.score].levels:
        raise DataError(
            f"The score {schema.score!r} must be numeric, but it holds labels: "
            f"{listing(columns[schema.score].levels or ())}. Write "
            "it as numbers or, if it is a decision, name it with action=."
        )
    if schema.clock.irregular and ELAPSED in schema.table_columns:
        raise DataError(f"Rename the column {ELAPSED!r}: that is the gap between irregular visits.")
    columns |= {name: Column(name) for name in schema.events + schema.timing}
    if schema.cluster is not None:
        columns[schema.cluster] = _sites(frame[schema.cluster])
    if schema.action is not None:
        columns |= _actions(table, codes)
    if schema.reward is not None:
        levels = columns[schema.reward].levels or ()
        if not all(isinstance(level, bool) for level in levels):
            raise DataError(
                f"The reward {schema.reward!r} must be numeric, but it holds labels: "
                f"{listing(levels)}. Add a column of numbers for the reward."
            )
        columns[schema.reward] = Column(schema.reward)
    table.declare(columns=columns)
    if table.schema.worlds > MOST_WORLDS:
        raise DataError(
            f"The attributes {listing(schema.sensitive)} have {table.schema.worlds:,} "
            f"combinations, and the limit is {MOST_WORLDS} worlds. Merge some "
            "levels, or use fewer attributes."
        )
    if endings is not None:
        _add_endings(table, endings)
    if allowed is not None:
        _add_allowed(table, allowed)
    # A policy in use then reads these codes as blanks too.
    columns = {
        name: replace(column, missing=codes.missing.get(name, ()))
        for name, column in table.schema.columns.items()
    }
    table.declare(columns=columns)


def _quantities(series: pd.Series, role: str) -> np.ndarray:
    """The cells of a column that was declared numeric."""
    labels = [label for label in _tally(series) if not is_missing_label(label)]
    if not labels:
        raise _blank(series, role)
    for word in (label for label in labels if not is_number(label)):
        row = per_row(series, partial(eq, word), False).argmax()
        raise DataError(
            f"The {role} {series.name!r} is numeric, but {row_name(series, row)} has {word!r}. "
            f"Write a number there, such as 0 for none. If it means missing, pass "
            f"missing={{{series.name!r}: [{word!r}]}}."
        )
    return Column(series.name).encode(series)


def _attribute(table: Table, name: str, codes: Codes, worlds: Worlds) -> Column:
    """The type of a sensitive attribute."""
    role = "sensitive attribute"
    if name not in table.schema.numeric:
        return _grouping(table.frame[name], role, MOST_WORLDS, codes)
    values = table.per_person(name, _quantities(table.frame[name], role))
    return attribute_column(name, values, worlds.get(name))


def _actions(table: Table, codes: Codes) -> dict[str, Column]:
    """The type of the action, and of any treatments that make it up."""
    schema = table.schema
    columns = {}
    for name in schema.action_names:
        series = table.frame[name][table.event_rows]
        if name not in schema.numeric:
            columns[name] = _grouping(series, "action", MOST_ACTIONS, codes)
            continue
        doses = _quantities(series, "action")
        known = ~np.isnan(doses)
        if schema.treatments:  # Each of its doses makes actions of its own.
            columns[name] = Column(name, marks=as_marks(np.unique(doses[known])))
        else:
            columns[name] = dose_column(name, doses[known], table.person[table.event_rows][known])
    if not schema.treatments:
        return columns
    options = [column.options for column in columns.values()]
    if math.prod(map(len, options)) > MOST_ACTIONS:
        raise DataError(
            f"The treatments {listing(columns)} have {' x '.join(str(len(x)) for x in options)} "
            f"combinations, and the limit is {MOST_ACTIONS}. Merge some labels, or round a dose to "
            "a few amounts. A dose may take any amount only if it is the one action."
        )
    return columns | {str(schema.action): Column(str(schema.action), tuple(product(*options)))}


def _add_endings(table: Table, endings: Endings) -> None:
    """Give the terminal column labels: first the one for going on, then each kind of ending."""
    name = table.schema.terminal
    if name is None:
        raise DataError("endings= needs terminal=, for the column that holds their labels.")
    if not isinstance(endings, Mapping):  # Endings that are only named are worth 0.
        endings = dict.fromkeys(one_or_several(endings), 0.0)
    amounts = [as_number(x) for x in endings.values()]
    if not amounts or not all(x is not None and math.isfinite(x) for x in amounts):
        raise DataError("endings= gives each kind of ending a number, such as {'death': -10}.")
    written = [x for x in _tally(table.frame[name][table.event_rows]) if not is_missing_label(x)]
    kinds = []
    for label in endings:
        same = [x for x in written if is_among(truth_value(x), [truth_value(label)])]
        if len(same) != 1 or same[0] in kinds:
            raise DataError(
                f"endings= names {label!r}, but column {name!r} has {listing(written, 20)}. "
                "Name each ending once, and spell it one way."
            )
        kinds += same
    others = [x for x in written if x not in kinds]
    if len(others) > 1:
        raise DataError(
            f"Column {name!r} has {listing(others)}, which endings= does not name. Only "
            "one label can mean that the process did not end: name the rest, or merge them."
        )
    blank = "none" if isinstance(kinds[0], str) else 0 if 0 not in kinds else -1
    column = Column(name, (*(others or [blank]), *kinds))
    table.declare(
        columns={**table.schema.columns, name: column}, endings=[x or 0.0 for x in amounts]
    )


def _add_allowed(table: Table, allowed: Mapping[Any, str]) -> None:
    """Put the conditions in the order of the actions."""
    schema = table.schema
    if not isinstance(allowed, Mapping) or schema.action is None:
        raise DataError(
            "allowed= needs action=, and maps actions to conditions: {'treat': 'age < 70'}."
        )
    if allowed and schema.dosed:
        raise DataError(
            f"allowed= names labels, and {schema.action!r} is numeric. Put the limits in your "
            "rule, give fqi the candidates as doses=, or leave it out of numeric=."
        )
    texts: list[str | None] = [None] * len(schema.actions)
    for label, text in allowed.items():
        try:
            texts[schema.action_column.position(label)] = text or ""
        except ValueError:
            raise DataError(
                f"allowed= names {label!r}, but the actions are {listing(schema.actions, 30)}."
            ) from None
    if allowed:
        table.declare(allowed=texts)


def _tally(series: pd.Series) -> dict:
    """How often each label occurs."""
    codes, values = distinct(series)
    counts = np.bincount(codes[codes >= 0])
    return {plain(value): counts[k] for k, value in enumerate(values) if not is_blank(value)}


def _are_measured(series: pd.Series, labels: Collection, role: str, codes: Codes) -> bool:
    """Whether so many different numbers are likelier a quantity than the codes of labels."""
    numbers = sorted(float(label) for label in labels if is_number(label))
    vouched = series.dtype == "category" or codes.real.get(series.name, ()) is None
    if vouched or len(numbers) <= FEW_DISTINCT_LABELS:
        return False
    # Actions are often numbered, as the 5 x 5 bands of two drugs are.
    numbered = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    return not (role == "action" and numbered and len(numbers) <= MOST_ACTION_CODES)


def _blank(series: pd.Series, role: str) -> DataError:
    """The error for an attribute or an action that has no value."""
    return DataError(
        f"The {role} {series.name!r} is blank in every row that counts. Fill it in, or "
        "name another column."
    )


def _grouping(series: pd.Series, role: str, most: int, codes: Codes) -> Column:
    """The type of an attribute or of the action that has labels, and at `most` so many."""
    name = series.name
    counts = _tally(series)
    cells = sum(counts.values())
    values = f"{len(counts):,} different values, such as {listing(list(counts)[:3])}"
    if _are_measured(series, counts, role, codes):
        coded = f" If they are codes for labels, pass real={name!r}." * (len(counts) <= most)
        raise DataError(
            f"The {role} {name!r} has {values}, so it looks like an id or a continuous measure. "
            f"If it is a quantity, such as an age or a dose, pass numeric={name!r}.{coded}"
        )
    if len(counts) > min(most, max(cells / 2, FEW_DISTINCT_LABELS)):
        raise DataError(
            f"The {role} {name!r} has {values}, so it looks like an id or a continuous "
            f"measure. Name another column, or cut it into a few levels (at most {most}). If it "
            f"is a quantity, pass numeric={name!r}."
        )
    if series.dtype == "category":
        # A group with no one in it is no world. An action that no one took is still an option.
        unused = role == "action" and len(series.cat.categories) <= most
        return _categorical(series if unused else series.cat.remove_unused_categories())
    if math.inf in counts or -math.inf in counts:
        Column(name).encode(series)
    if all(map(is_missing_label, counts)):
        raise _blank(series, role)
    words = [label for label in counts if not (is_number(label) or is_missing_label(label))]
    # Doses of 10, 20 and "none" are labels. One "refused" among hundreds of codes is a slip.
    if words and 10 * sum(counts[word] for word in words) < cells:
        raise _stray(series, words[0])
    return Column(name, _levels(name, counts))


def _sites(series: pd.Series) -> Column:
    """The type of the cluster column, with a spare label for the sites that a policy meets
    later."""
    name = series.name
    levels = _levels(name, _tally(series))
    if not 2 <= len(levels) <= MOST_SITES:
        raise DataError(
            f"cluster= needs from 2 to {MOST_SITES} sites, but {name!r} has {len(levels):,}. "
            "Name another column, or merge small clusters, as into regions."
        )
    return Column(name, (*levels, apart("(new)", levels)), spare=True)


def _measurement(series: pd.Series) -> Column:
    """A state or a covariate: numeric unless it holds text, truth values or categories."""
    name = series.name
    if series.dtype.kind in "mMc":
        raise DataError(
            f"Column {name!r} has type {series.dtype}, which cannot be modelled. "
            "Turn it into real numbers, such as days since entry."
        )
    if series.dtype == "category":
        column = _categorical(series)
    elif series.dtype.kind in "iuf":
        return Column(name)
    else:
        tally = _tally(series)
        counts = {label: n for label, n in tally.items() if not is_missing_label(label)}
        if counts and all(isinstance(label, bool) for label in counts):
            return Column(name, (False, True))
        words = [label for label in counts if as_number(label) is None]
        if not words:
            return Column(name)
        numbers = {
            label: n
            for label, n in counts.items()
            if is_number(label)
            or _FORMATTED_NUMBER.fullmatch(label)
            or (len(counts) > FEW_DISTINCT_LABELS and _NUMBER_WITH_UNIT.fullmatch(label))
        }
        if 2 * sum(numbers.values()) > sum(counts.values()):
            raise _stray(series, words[0])
        # Beside numbers, these words mark a measurement that was out of range.
        bounds = [
            x for x in words if x not in numbers and (len(numbers) > 2 or _BOUND.match(str(x)))
        ]
        if numbers and bounds:
            raise DataError(
                f"Column {name!r} holds numbers, such as {listing(list(numbers)[:2])}, beside "
                f"{listing(bounds, 3)}. If it is measured, write plain numbers: for a bound such "
                f"as <5, the limit. If they are labels, with no order or size, pass real={name!r}."
            )
        column = Column(name, _levels(name, tally))
    levels = column.levels or ()
    if len(levels) > min(MOST_COLUMN_LABELS, max(FREE_TEXT_LABELS, series.count() / 2)):
        raise DataError(
            f"Column {name!r} has {len(levels):,} different labels, such as "
            f"{listing(levels[:3])}, so it looks like an id or free text. Leave it "
            f"out, or merge its labels into a few (at most {MOST_COLUMN_LABELS:,})."
        )
    return column


def _categorical(series: pd.Series) -> Column:
    """A Categorical keeps its own levels, and their order."""
    levels = tuple(level for level in series.cat.categories if not is_blank(level))
    if not levels:
        raise DataError(
            f"Column {series.name!r} is blank in every row. Fill it in, or name another column."
        )
    return Column(series.name, levels, bool(series.cat.ordered))


def _levels(name: str, spellings: Collection) -> tuple:
    """A column's labels in order, less the spellings of missing. Near twins are refused."""
    labels = [label for label in spellings if not is_missing_label(label)]
    blanks = [*filter(is_missing_label, spellings)]
    # NA means missing, unless it stands among labels like it, as it does for North America.
    if "NA" in blanks and all(re.fullmatch("[A-Z]{2,4}", str(label)) for label in labels):
        raise DataError(
            f"Column {name!r} has 'NA' among labels such as {listing(labels, 3)}. If it means "
            f"missing, pass missing={{{name!r}: ['NA']}}. If it is a label, pass "
            f"real={{{name!r}: ['NA']}}."
        )
    if blanks:
        warn(f"In column {name!r}, {listing(blanks)} counts as missing.")
    for spelling, advice in _TWINS.items():
        for one, other in twins(labels, spelling):
            raise DataError(
                f"Column {name!r} has the labels {labels[one]!r} and {labels[other]!r}, which "
                f"differ only in {advice}, pass real={name!r}."
            )
    return tuple(sorted_labels(labels))


def _stray(series: pd.Series, word: Label) -> DataError:
    """The error for a word in a column of numbers."""
    row = per_row(series, lambda cell: plain(cell) == word, False).argmax()
    return DataError(
        f"Column {series.name!r} is mostly numbers, but {row_name(series, row)} has "
        f"{word!r}. Write a plain number there. If it means missing, pass "
        f"missing={{{series.name!r}: [{word!r}]}}. If the values are labels, pass "
        f"real={series.name!r}."
    )
