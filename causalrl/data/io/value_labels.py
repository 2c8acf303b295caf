"""What the value labels of a Stata or SPSS column stand for, by the column's role."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from causalrl.data.cells import (
    as_number,
    folded,
    is_among,
    is_missing_label,
    is_number,
    plain,
    truth_value,
)
from causalrl.data.clock import read_times
from causalrl.data.ingest.codes import Codes, one_or_several
from causalrl.data.ingest.dates import times
from causalrl.data.ingest.infer import Endings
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
        variables: dict[str, dict[str, Labels]] = defaultdict(dict)
        for column in labels:
            name, frame[column], kept = self._without_missing(frame[column], labels[column])
            variables[name][column] = kept
        for name, columns in variables.items():
            self._read_together(frame, name, columns)

    def numbers(self, series: pd.Series, labels: Labels) -> pd.Series:
        """A column's stored numbers whatever its role, less those that stand for no answer."""
        return _Variable(self, *self._without_missing(series, labels)).as_numbers()

    def _without_missing(self, series: pd.Series, labels: Labels) -> tuple[str, pd.Series, Labels]:
        """A column's variable, and its cells and labels without the codes given in `missing`.

        In the wide layout the variable is the column's name without the number of its stage. The
        label of a code that is declared missing says nothing about the other values.
        """
        stems = numbered([series.name], self.schema) if self.schema.wide else {}
        name = next(iter(stems), series.name)
        missing = self.codes.missing.get(name, ())
        codes = {*missing, *_named(missing, labels)}
        kept = {code: text for code, text in labels.items() if code not in codes}
        return name, _blanked(series, codes), kept

    def _read_together(self, frame: pd.DataFrame, name: str, columns: Mapping[str, Labels]) -> None:
        """A variable's columns, one for each stage, share their labels unless those disagree."""
        pairs = [pair for labels in columns.values() for pair in labels.items()]
        shared = dict(pairs)
        if len(set(pairs)) > len(shared):
            for column, labels in columns.items():
                self._read_together(frame, name, {column: labels})
        elif shared:
            stacked = pd.concat({column: frame[column] for column in columns})
            meant = _Variable(self, name, stacked, shared).meant()
            for column in columns:
                frame[column] = meant[column]


class _Variable:
    """A variable's stored codes and their value labels, and each way of reading them.

    `real` holds the labelled codes that the user has called real, one by one. `answers` holds the
    labels of those, and of all that do not say that there was no answer. Amounts and times go by
    these, and not by the values that occur, so a few of a file's rows are read as the whole was.
    """

    def __init__(self, reader: LabelReader, name: str, series: pd.Series, labels: Labels) -> None:
        self.reader = reader
        self.name = name
        self.series = series
        self.labels = labels
        self.real = _named(reader.codes.real.get(name) or (), labels)
        if reader.schema.columns:
            # Training refused a code in doubt unless it was declared, and keeps only the missing.
            self.real |= {x for x, text in labels.items() if _is_in_doubt(x, text)}
        self.answers = {
            x: text for x, text in labels.items() if x in self.real or not _is_no_answer(text)
        }
        self.all_labelled = series.dropna().isin([*labels, ""]).all()

    def meant(self) -> pd.Series:
        """The cells, read in the way that the variable's type or role asks for."""
        name = self.name
        schema = self.reader.schema
        if name in schema.timed_columns:
            return self._as_times()
        if name in schema.columns and name != schema.reward:
            kinds = set(map(type, schema.levels(name)[: -schema.columns[name].spare or None]))
            labelled = str in kinds
            amounts = not labelled and (bool in kinds or name == schema.terminal)
        elif name == schema.terminal and self.reader.endings is not None:
            endings = set(map(folded, one_or_several(self.reader.endings)))
            named = endings.intersection(map(folded, self.labels.values()))
            return self._as_labels() if named else self.series
        else:
            amounts = name in (schema.reward, schema.terminal, schema.weights)
            # A score that has labels only here and there stays a score.
            grouping = {*schema.sensitive, *schema.action_names} - {*schema.numeric}
            labelled = name in grouping or self.all_labelled
        if amounts:
            return self._as_amounts()
        return self._as_labels() if labelled else self.as_numbers()

    def as_numbers(self) -> pd.Series:
        """The stored numbers, less those whose label says that there was no answer."""
        name = self.name
        series = self.series
        blanks = {
            x: text
            for x, text in self.labels.items()
            if x not in self.answers and (series == x).any()
        }
        for code, text in blanks.items():
            if _is_in_doubt(code, text):
                # Stacked columns have the row last in their index.
                row = series.index.get_level_values(-1)[series.isin([code])][0]
                raise DataError(
                    f"Column {name!r} has {code:g}, labelled {text!r}, in row {row}. "
                    f"If that means no answer, pass missing={{{name!r}: [{code:g}]}}. If it is a "
                    f"value like the others, pass real={{{name!r}: [{code:g}]}}."
                )
        if blanks:
            warn(
                f"In column {name!r}, {series.isin(list(blanks)).sum():,} cells hold "
                f"{listing(map(plain, blanks))}, labelled {listing(blanks.values())}. "
                "They count as missing."
            )
        return _blanked(series, blanks)

    def _as_amounts(self) -> pd.Series:
        """The stored numbers or, where the labels spell values as "Yes" and "No" do, the labels."""
        series = self.as_numbers()
        answers = self.answers
        unspelt = [x for x in answers if not is_number(truth_value(answers[x]))]
        contradicted = [
            x for x in answers if x not in unspelt and as_number(truth_value(answers[x])) != x
        ]
        if contradicted and not unspelt:
            return _spelt_out(series, answers)
        if self.reader.schema.columns or self.real.issuperset(contradicted):
            return series
        raise DataError(
            f"Column {self.name!r} stores {answers[contradicted[0]]!r} as "
            f"{listing(contradicted[:1])}, and {answers[unspelt[0]]!r} names no amount. If the "
            f"stored numbers are the amounts, pass real={{{self.name!r}: {contradicted}}}. If "
            f"{answers[unspelt[0]]!r} means no answer, pass missing={{{self.name!r}: {unspelt}}}. "
            "Otherwise add a column of the amounts."
        )

    def _as_times(self) -> pd.Series:
        """The labels if they are all times, as "Week 4" is, and otherwise the stored numbers."""
        series = self.as_numbers()
        if not self.answers:
            return series
        cells = Cells(pd.Series(self.answers, dtype=object, name=self.name))
        try:
            spelt = read_times(cells.spread(times(cells, self.reader.dayfirst))).tolist()
        except DataError as error:
            if "dayfirst=True" in str(error):
                raise
            return series
        return series if spelt == list(self.answers) else _spelt_out(series, self.answers)

    def _as_labels(self) -> pd.Series:
        """The labels, as levels with no order. Two codes that share a label stay two."""
        uses = Counter(self.labels.values())
        unique = {
            x: text if uses[text] == 1 else f"{text} ({x})" for x, text in self.labels.items()
        }
        present = sorted(set(map(plain, self.series.dropna().unique())) - {""})
        names = {x: unique.get(x, x) for x in present}
        named = self.series.astype(object).map(names).astype(object)
        if not self.all_labelled and any(map(is_missing_label, names.values())):
            return named  # Numbers, with a label on a code for missing.
        return named.astype(pd.CategoricalDtype(list(dict.fromkeys(names.values()))))


def _named(values: Collection[Any], labels: Labels) -> set[Any]:
    """The labelled codes that these values name, by their number or by their label."""
    return {x for x, text in labels.items() if is_among(x, values) or text in values}


def _blanked(series: pd.Series, codes: Collection[Any]) -> pd.Series:
    blank = series.isin(list(codes))
    return series.mask(blank) if blank.any() else series


def _is_no_answer(text: str) -> bool:
    """Whether a label says, or may say, that there was no answer."""
    patterns = _NO_ANSWER, _PERHAPS_NO_ANSWER
    return is_missing_label(text) or any(x.fullmatch(folded(text)) for x in patterns)


def _is_in_doubt(code: Any, text: str) -> bool:
    """Whether a label may as well name a point of a scale as the lack of an answer."""
    return code in _SCALE and bool(_PERHAPS_NO_ANSWER.fullmatch(folded(text)))


def _spelt_out(series: pd.Series, labels: Labels) -> pd.Series:
    """A column with its labels in place of the codes that have one."""
    return series.astype(object).map(lambda x: labels.get(x, x), na_action="ignore").astype(object)
