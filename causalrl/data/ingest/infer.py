"""Work out a training table's schema from the roles that the user named."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from causalrl._runtime.names import apart
from causalrl.data import limits
from causalrl.data.cells import (
    Label,
    as_number,
    distinct,
    folded,
    has_number_dtype,
    is_blank,
    is_missing_label,
    is_number,
    plain,
    row_name,
)
from causalrl.data.column import Column
from causalrl.data.ingest import suspects
from causalrl.data.schema import ELAPSED, Schema
from causalrl.errors import DataError, listing, warn

Names = str | Iterable[str]

_FORMATTED_NUMBER = re.compile(r"[-+\u2212($€£\s]*\d[\d.,'\s]*[%)$€£]?")
_NUMBER_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s*[^\W\d][\w/]*")


def name_roles(
    *,
    id: str | None,
    time: str | None,
    sensitive: Names,
    states: Names,
    action: str | None,
    reward: str | None,
    covariates: Names,
    terminal: str | None,
    layout: str,
    weights: str | None = None,
    cluster: str | None = None,
    end: str | None = None,
) -> Schema:
    """A schema with roles but no types yet."""
    single = {"id": id, "time": time, "action": action, "reward": reward, "terminal": terminal}
    single |= {"weights": weights, "cluster": cluster, "end": end}
    roles: dict[str, tuple] = {k: () if name is None else (name,) for k, name in single.items()}
    for role, names in {"sensitive": sensitive, "states": states, "covariates": covariates}.items():
        roles[role] = (
            (
                (names,)
                if isinstance(names, str) or not isinstance(names, Iterable)
                else tuple(names)
            )
            if names is not None
            else ()
        )
    taken: dict[str, str] = {}
    for role, names in roles.items():
        for name in names:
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
    for role in ("sensitive", "states"):
        if not roles[role]:
            raise DataError(f"{role}= is empty. Name at least one column.")
    wide = layout == "wide"
    if end is not None and (terminal is None or layout != "decision"):
        raise DataError(
            "end= needs the decision layout, and terminal= for the column that says how each "
            "person's follow-up ended."
        )
    unfolds = wide or end is not None  # One row becomes several steps.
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
        key,
        time or apart("stage" if wide else "time", taken),
        id is not None or unfolds,
        time is not None or wide,
        roles["sensitive"],
        roles["states"],
        roles["covariates"],
        action,
        reward,
        terminal,
        "decision" if wide else layout,
        weights=weights,
        cluster=cluster,
        end=end,
        wide=wide,
        made=(key,) * (unfolds and id is None),
    )


def table_columns(schema: Schema) -> list[str]:
    """Every column that a table with this schema has. Only training reads weights and ends."""
    once = () if schema.columns else filter(None, (schema.weights, schema.end))
    return [*schema.key_columns, *schema.baseline, *schema.states, *schema.events, *once]


def with_types(schema: Schema, frame: pd.DataFrame, used: np.ndarray) -> Schema:
    """Add each column's type. `used` marks the rows whose action counts."""
    columns = {
        name: _grouping(frame[name], "sensitive attribute", limits.WORLDS)
        for name in schema.sensitive
    }
    columns |= {name: _measurement(frame[name]) for name in (*schema.covariates, *schema.states)}
    for name in schema.states:
        if (count := len(columns[name].levels or ())) > limits.MODELLED_LEVELS:
            warn(
                f"The state {name!r} has {count:,} labels, and a default mechanism takes at most "
                f"{limits.MODELLED_LEVELS}. Merge some before you fit, or write its mechanism."
            )
    if schema.clock.irregular and ELAPSED in table_columns(schema):
        raise DataError(f"Rename the column {ELAPSED!r}: that is the gap between irregular visits.")
    columns |= {name: Column(name) for name in (*schema.events, *schema.timing)}
    if schema.cluster is not None:
        columns[schema.cluster] = _sites(frame[schema.cluster])
    if schema.action is not None:
        columns[schema.action] = _grouping(frame[schema.action][used], "action", limits.ACTIONS)
    if schema.reward is not None and (levels := columns[schema.reward].levels) is not None:
        if not all(isinstance(level, bool) for level in levels):
            raise DataError(
                f"The reward {schema.reward!r} must be numeric, but it holds labels: "
                f"{listing(levels)}. Add a column of numbers for the reward."
            )
        columns[schema.reward] = Column(schema.reward)
    schema = replace(schema, columns=columns)
    if schema.worlds > limits.WORLDS:
        raise DataError(
            f"The attributes {listing(schema.sensitive)} have {schema.worlds:,} "
            f"combinations, and the limit is {limits.WORLDS} worlds. Merge some "
            "levels, or use fewer attributes."
        )
    return schema


def _tally(series: pd.Series) -> dict:
    """How often each label occurs."""
    codes, values = distinct(series)
    counts = np.bincount(codes[codes >= 0], minlength=len(values))
    return {plain(v): int(n) for v, n in zip(values, counts, strict=True) if not is_blank(v)}


def _grouping(series: pd.Series, role: str, most: int) -> Column:
    """An attribute or the action: always labelled."""
    name, counts = str(series.name), _tally(series)
    fractional = any(isinstance(label, float) and label % 1 for label in counts)
    cells = sum(counts.values())
    if len(counts) > most or (len(counts) > 12 and (fractional or 2 * len(counts) > cells)):
        raise DataError(
            f"The {role} {name!r} has {len(counts):,} different values, such as "
            f"{listing(list(counts)[:3])}, so it looks like an id or a continuous "
            f"measure. Name another column, or cut it into a few levels (at most "
            f"{most})."
        )
    if isinstance(series.dtype, pd.CategoricalDtype):
        # A group with no one in it is no world. An action that no one took is still an option.
        unused = role == "action" and len(series.cat.categories) <= most
        return _categorical(series.cat.remove_unused_categories() if not unused else series)
    if math.inf in counts or -math.inf in counts:
        Column(name).encode(series)
    spellings = list(counts)
    counts = {label: n for label, n in counts.items() if not is_missing_label(label)}
    if not counts:
        raise DataError(
            f"The {role} {name!r} is blank in every row that counts. Fill it in, or "
            "name another column."
        )
    words = [label for label in counts if not is_number(label)]
    # Doses of 10, 20 and "none" are labels. One "refused" among hundreds of codes is a slip.
    if words and 10 * sum(counts[word] for word in words) < cells:
        raise _stray(series, words[0])
    return _labelled(name, spellings)


def _sites(series: pd.Series) -> Column:
    """Labels, and a spare one for the sites that a policy will meet later."""
    name, labels = str(series.name), list(_tally(series))
    levels = _labelled(name, labels).levels or ()
    if not 2 <= len(levels) <= limits.SITES:
        raise DataError(
            f"cluster= needs from 2 to {limits.SITES} sites, but {name!r} has {len(levels):,}. "
            "Name another column, or merge small clusters, as into regions."
        )
    return Column(name, (*levels, apart("(new)", levels)), spare=True)


def _measurement(series: pd.Series) -> Column:
    """A state or a covariate: numeric unless it holds text, truth values or categories."""
    name = str(series.name)
    if series.dtype.kind in "mMc":
        raise DataError(
            f"Column {name!r} has type {series.dtype}, which cannot be modelled. "
            "Turn it into real numbers, such as days since entry."
        )
    if isinstance(series.dtype, pd.CategoricalDtype):
        column = _categorical(series)
    elif has_number_dtype(series) and series.dtype.kind != "b":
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
            or (len(counts) > 12 and _NUMBER_WITH_UNIT.fullmatch(label))
        }
        if 2 * sum(numbers.values()) > sum(counts.values()):
            raise _stray(series, words[0])
        if bounds := suspects.censored(numbers, [x for x in words if x not in numbers]):
            found = (
                f"Column {name!r} holds numbers, such as {listing(list(numbers)[:2])}, beside "
                f"{listing(bounds, 3)}."
            )
            raise DataError(
                f"{found} If it is measured, write plain numbers: for a bound such as <5, the "
                f"limit. If they are labels, with no order or size, pass real={name!r}."
            )
        column = _labelled(name, list(tally))
    levels = column.levels or ()
    if _too_many(len(levels), series):
        raise DataError(
            f"Column {name!r} has {len(levels):,} different labels, such as "
            f"{listing(levels[:3])}, so it looks like an id or free text. Leave it "
            f"out, or merge its labels into a few (at most {limits.LEVELS:,})."
        )
    return column


def _too_many(labels: int, series: pd.Series) -> bool:
    return labels > limits.LEVELS or labels > max(20, series.count() / 2)


def _categorical(series: pd.Series) -> Column:
    levels = tuple(level for level in series.cat.categories if not is_blank(level))
    if not levels:
        raise DataError(
            f"Column {series.name!r} is blank in every row. Fill it in, or name another column."
        )
    return Column(str(series.name), levels, bool(series.cat.ordered))


def _labelled(name: str, spellings: list) -> Column:
    labels = [label for label in spellings if not is_missing_label(label)]
    if blanks := [label for label in spellings if is_missing_label(label)]:
        suspects.check_blank_labels(name, blanks, labels)
    seen: dict[str, object] = {}
    for label in labels:
        if (other := seen.setdefault(folded(label), label)) != label:
            raise DataError(
                f"Column {name!r} has the labels {other!r} and {label!r}, which differ "
                "only in case, spaces or type. Spell them alike. If they are really "
                f"two levels, pass real={name!r}."
            )
    suspects.refuse_twin_labels(name, labels)
    return Column(name, tuple(sorted(labels, key=lambda label: (isinstance(label, str), label))))


def _stray(series: pd.Series, word: Label) -> DataError:
    codes, values = distinct(series)
    row = np.argmax(codes == [plain(value) for value in values].index(word))
    return DataError(
        f"Column {series.name!r} is mostly numbers, but {row_name(series, row)} has "
        f"{word!r}. Write a plain number there. If it means missing, pass "
        f"missing={{{series.name!r}: [{word!r}]}}. If the values are labels, pass "
        f"real={series.name!r}."
    )
