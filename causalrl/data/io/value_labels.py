"""What the value labels of a Stata or SPSS column stand for, by the column's role."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from causalrl.data.cells import (
    TRUTHS,
    as_number,
    folded,
    is_among,
    is_missing_label,
    is_number,
    plain,
    row_name,
)
from causalrl.data.clock import read_times
from causalrl.data.ingest.codes import Codes
from causalrl.data.ingest.dates import times
from causalrl.data.ingest.infer import Endings, as_mapping
from causalrl.data.ingest.spelling import Cells
from causalrl.data.ingest.wide import numbered
from causalrl.data.schema import Schema
from causalrl.errors import DataError, listing, warn

Labels = Mapping[Any, str]
"""The value labels of a column, by its stored numbers."""

_NO_ANSWER = re.compile(
    r"dk|(don.?t|do not) know|inapplicable|no (answer|data)|missing\b.*|unknown|\?"
    r"|not (known|answered|asked|available|recorded|assessed|measured)"
)
# These may also name a point of a scale, as "No response" does before "Partial response".
_PERHAPS_NO_ANSWER = re.compile(
    r"refus(ed|al)|no response|not (applicable|done)|missing (?!value|data)\w.*"
)
_SCALE = range(-1, 7)
"""Where scales start. Codebooks put no answer further out, as at 7, 9, 99 or -9."""


@dataclass(frozen=True)
class LabelReader:
    """Reads labelled columns as a training schema has them, or else as their roles ask."""

    schema: Schema
    endings: Endings | None
    dayfirst: bool | None
    codes: Codes

    def read(self, frame: pd.DataFrame, labels: Mapping[str, Labels]) -> None:
        """Replace each column of stored codes by what it stands for."""
        variables: dict[str, dict[str, Labels]] = {}
        for column, own in labels.items():
            name = self._variable(column)
            frame[column], own = self._without_missing(name, frame[column], own)
            variables.setdefault(name, {})[column] = own
        for name, columns in variables.items():
            self._read_together(frame, name, columns)

    def numbers(self, series: pd.Series, labels: Labels) -> pd.Series:
        """A column's stored numbers whatever its role, less those that stand for no answer."""
        name = self._variable(series.name)
        return self._as_numbers(name, *self._without_missing(name, series, labels))

    def _variable(self, column: str) -> str:
        """In the wide layout, a column's name without the number of its stage."""
        return next(iter(numbered([column], self.schema) if self.schema.wide else {}), column)

    def _without_missing(
        self, name: str, series: pd.Series, labels: Labels
    ) -> tuple[pd.Series, Labels]:
        """The label of a code that is declared missing says nothing about the other values."""
        missing = self.codes.missing.get(name, ())
        codes = {*missing, *_named(missing, labels)}
        kept = {code: text for code, text in labels.items() if code not in codes}
        return _blanked(series, codes), kept

    def _read_together(self, frame: pd.DataFrame, name: str, columns: Mapping[str, Labels]) -> None:
        """A variable's columns, one for each stage, share their labels unless those disagree."""
        labels = {x: text for own in columns.values() for x, text in own.items()}
        if any(labels[x] != text for own in columns.values() for x, text in own.items()):
            for column, own in columns.items():
                self._read_together(frame, name, {column: own})
        elif labels:
            stacked = pd.concat({column: frame[column] for column in columns}).rename(name)
            read = self._meant(name, stacked, labels)
            for column in columns:
                frame[column] = read[column]

    def _meant(self, name: str, series: pd.Series, labels: Labels) -> pd.Series:
        schema = self.schema
        if name in schema.timed_columns:
            return self._as_times(name, series, labels)
        if (known := schema.columns.get(name)) and name != schema.reward:
            kinds = set(map(type, (known.levels or ())[: -known.spare or None]))
            if str in kinds:
                return _as_labels(series, labels)
            if bool in kinds or name == schema.terminal:
                return self._as_amounts(name, series, labels)
            return self._as_numbers(name, series, labels)
        if name == schema.terminal and self.endings is not None:
            named = set(map(folded, as_mapping(self.endings))) & set(map(folded, labels.values()))
            return _as_labels(series, labels) if named else series
        if name in (schema.reward, schema.terminal, schema.weights):
            return self._as_amounts(name, series, labels)
        if name in (*schema.sensitive, schema.action) or _all_labelled(series, labels):
            return _as_labels(series, labels)
        # A score that has labels only here and there stays a score.
        return self._as_numbers(name, series, labels)

    def _real(self, name: str, labels: Labels) -> set[Any]:
        """The labelled codes that the user has called real, one by one."""
        real = _named(self.codes.real.get(name) or (), labels)
        if self.schema.columns:
            # Training refused a code in doubt unless it was declared, and keeps only the missing.
            real |= {x for x, text in labels.items() if _is_in_doubt(x, text)}
        return real

    def _answers(self, name: str, labels: Labels) -> Labels:
        real = self._real(name, labels)
        return {x: text for x, text in labels.items() if x in real or not _is_no_answer(text)}

    def _as_numbers(self, name: str, series: pd.Series, labels: Labels) -> pd.Series:
        """The stored numbers, less those whose label says that there was no answer."""
        answers = self._answers(name, labels)
        found = {x: text for x, text in labels.items() if x not in answers and (series == x).any()}
        for code, text in found.items():
            if _is_in_doubt(code, text):
                raise DataError(
                    f"Column {name!r} has {code:g}, labelled {text!r}, in {_first(series, code)}. "
                    f"If that means no answer, pass missing={{{name!r}: [{code:g}]}}. If it is a "
                    f"value like the others, pass real={{{name!r}: [{code:g}]}}."
                )
        if found:
            warn(
                f"In column {name!r}, {series.isin(list(found)).sum():,} cells hold "
                f"{listing(map(plain, found))}, labelled {listing(found.values())}. "
                "They count as missing."
            )
        return _blanked(series, found)

    # The next two go by all of the labels, and not by the values that occur. So a few of a file's
    # rows are read as the whole file was.
    def _as_amounts(self, name: str, series: pd.Series, labels: Labels) -> pd.Series:
        """Where the labels spell values, as "Yes" and "No" do, the stored numbers are codes."""
        series = self._as_numbers(name, series, labels)
        answers = self._answers(name, labels)
        spelt = {
            x: TRUTHS.get(folded(text), as_number(text))
            for x, text in answers.items()
            if folded(text) in TRUTHS or is_number(text)
        }
        contradicted = [x for x, amount in spelt.items() if amount != x]
        if contradicted and len(spelt) == len(answers):
            return _spelt_out(series, answers)
        if self.schema.columns or self._real(name, labels).issuperset(contradicted):
            return series
        unspelt = [x for x in answers if x not in spelt]
        raise DataError(
            f"Column {name!r} stores {answers[contradicted[0]]!r} as {listing(contradicted[:1])}, "
            f"and {answers[unspelt[0]]!r} names no amount. If the stored numbers are the amounts, "
            f"pass real={{{name!r}: {contradicted}}}. If {answers[unspelt[0]]!r} means no answer, "
            f"pass missing={{{name!r}: {unspelt}}}. Otherwise add a column of the amounts."
        )

    def _as_times(self, name: str, series: pd.Series, labels: Labels) -> pd.Series:
        """The labels if they are all times, as "Week 4" is, and otherwise the stored numbers."""
        series = self._as_numbers(name, series, labels)
        answers = self._answers(name, labels)
        if not answers:
            return series
        cells = Cells.of(pd.Series(answers, dtype=object, name=name))
        try:
            spelt = read_times(cells.spread(times(cells, self.dayfirst))).tolist()
        except DataError as error:
            if "dayfirst=True" in str(error):
                raise
            return series
        return series if spelt == list(answers) else _spelt_out(series, answers)


def _named(values: Collection[Any], labels: Labels) -> set[Any]:
    """The labelled codes that these values name, by their number or by their label."""
    return {x for x, text in labels.items() if is_among(x, values) or text in values}


def _blanked(series: pd.Series, codes: Collection[Any]) -> pd.Series:
    blank = series.isin(list(codes))
    return series.mask(blank) if blank.any() else series


def _first(series: pd.Series, code: Any) -> str:
    """The first row with this code. Stacked columns have the row last in their index."""
    rows = series.set_axis(series.index.get_level_values(-1))
    return row_name(rows, rows.isin([code]).to_numpy().argmax())


def _is_no_answer(text: str) -> bool:
    patterns = _NO_ANSWER, _PERHAPS_NO_ANSWER
    return is_missing_label(text) or any(x.fullmatch(folded(text)) for x in patterns)


def _is_in_doubt(code: Any, text: str) -> bool:
    return code in _SCALE and bool(_PERHAPS_NO_ANSWER.fullmatch(folded(text)))


def _all_labelled(series: pd.Series, labels: Labels) -> bool:
    return bool(series.dropna().isin([*labels, ""]).all())


def _names(series: pd.Series, labels: Labels) -> dict[Any, Any]:
    """Each stored value's label, if it has one. Two that share a label stay two."""
    present = sorted(x for x in map(plain, series.dropna().unique()) if x != "")
    uses = Counter(labels.values())
    return {
        x: x if x not in labels else labels[x] if uses[labels[x]] == 1 else f"{labels[x]} ({x})"
        for x in present
    }


def _as_labels(series: pd.Series, labels: Labels) -> pd.Series:
    """For a group or an action. Value labels name the levels, but do not claim an order."""
    names = _names(series, labels)
    named = series.astype(object).map(names).astype(object)
    if not _all_labelled(series, labels) and any(map(is_missing_label, names.values())):
        return named  # Numbers, with a label on a code for missing.
    return named.astype(pd.CategoricalDtype(pd.Index(list(dict.fromkeys(names.values())))))


def _spelt_out(series: pd.Series, labels: Labels) -> pd.Series:
    return series.astype(object).map(lambda x: labels.get(x, x), na_action="ignore").astype(object)
