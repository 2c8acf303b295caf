"""Lay the rows of a table out as people by steps."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property

import numpy as np
import pandas as pd

from causalrl.data import limits
from causalrl.data.cells import TRUTHS, as_number, distinct, folded, is_blank, plain, row_name
from causalrl.data.clock import irregular_advice
from causalrl.data.column import Column
from causalrl.data.schema import Schema
from causalrl.errors import DataError, listing


def with_columns(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """The frame, once it is known to have rows and each named column exactly once."""
    if not isinstance(frame, pd.DataFrame):
        raise DataError(
            f"Expected a pandas DataFrame, not {type(frame).__name__}. "
            "For a file, use causalrl.read."
        )
    names, have = list(names), list(frame.columns)
    if indexed := [name for name in names if name not in have and name in frame.index.names]:
        frame = frame.reset_index(indexed)
        have += indexed
    for name in names:
        if name not in have:
            raise no_such_column(name, have)
        if have.count(name) > 1:
            raise DataError(f"{have.count(name)} columns are named {name!r}. Keep one of them.")
    if not len(frame):
        raise DataError("The table has no rows. It needs one row per person and step.")
    return frame


def no_such_column(name: str, have: list) -> DataError:
    spellings = {folded(column): column for column in have}
    close = get_close_matches(folded(name), spellings, n=1)
    hint = f" Did you mean {spellings[close[0]]!r}?" if close else ""
    return DataError(f"There is no column {name!r}.{hint} The columns are {listing(have, 30)}.")


def read_ids(series: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """The sorted ids, and each row's position among them."""
    codes, values = distinct(series)
    blank = np.array([*map(is_blank, values), True])[codes]
    if blank.any():
        raise DataError(
            f"Column {series.name!r} is blank in {row_name(series, blank.argmax())}. "
            "Every row needs an id: fill it in, or remove the row."
        )
    ids = pd.Index(values, tupleize_cols=False).to_numpy()
    try:
        order = np.argsort(ids, kind="stable")
    except TypeError:
        kinds = {type(value): value for value in values}
        raise DataError(
            f"Column {series.name!r} mixes kinds of id, such as "
            f"{listing(kinds.values())}. Make them all text or all numbers."
        ) from None
    return ids[order], np.argsort(order)[codes]


@dataclass(frozen=True)
class Grid:
    """Where each row of a table belongs."""

    schema: Schema
    ids: np.ndarray
    start: np.ndarray
    person: np.ndarray
    step: np.ndarray
    present: np.ndarray
    times: np.ndarray
    """Each row's own model time."""

    @classmethod
    def of(cls, schema: Schema, ids: np.ndarray, person: np.ndarray, times: np.ndarray) -> Grid:
        """Place rows by person and model time, each person starting at their own first row."""
        clock, start = schema.clock, np.full(len(ids), np.inf)
        np.minimum.at(start, person, times)
        step, exact = clock.count(start[person], times)
        if clock.irregular:
            step = pd.Series(times.round(9)).groupby(person).rank("dense").to_numpy() - 1
            exact = np.ones(len(step), bool)

        def span(row: np.integer) -> str:
            first, last = (time_name(schema, time) for time in (start[person[row]], times[row]))
            return f"person {plain(ids[person[row]])!r} has rows at {first} and at {last}"

        if step.max() >= limits.STEPS:
            raise DataError(
                f"In column {schema.time!r}, {span(step.argmax())}, which is "
                f"{step.max():,.0f} steps later. The limit is {limits.STEPS:,} steps. "
                "Correct the time if it is a stray value, or use longer steps."
            )
        if not exact.all():
            raise DataError(
                f"The times in {schema.time!r} are irregular: a step is "
                f"{clock.describe()}, but {span(exact.argmin())}. "
                f"{irregular_advice(clock.origin is not None)}"
            )
        return cls(schema, ids, start, person, step, np.zeros(0), times).ending(step, None)

    def ending(self, step: np.ndarray, last: np.ndarray | None) -> Grid:
        """The rows at these steps, with everyone followed until their `last`, if that is given."""
        if (steps := int((step if last is None else last).max()) + 1) > limits.STEPS:
            raise DataError(
                f"Column {self.schema.end!r} is up to {steps - 1:,} steps after a first row, and "
                f"the limit is {limits.STEPS:,}. Correct it, or use longer steps."
            )
        limits.check_cells(len(self.ids), steps, len(self.schema.states) + len(self.schema.events))
        present, step = np.zeros((len(self.ids), steps), dtype=bool), step.astype(np.int64)
        present[self.person, step] = True
        if last is not None:
            present[np.arange(len(last)), last.astype(np.int64)] = True
        return replace(self, step=step, present=present)

    @property
    def repeats(self) -> int:
        """How many rows share their person and step with an earlier row."""
        return int(self.repeated.sum())

    @cached_property
    def repeated(self) -> np.ndarray:
        return pd.Series(self.person * self.present.shape[1] + self.step).duplicated().to_numpy()

    @property
    def elapsed(self) -> np.ndarray:
        """(people, steps): the time since the visit before."""
        times = np.full(self.present.shape, np.nan)
        times[self.person, self.step] = self.times
        return np.diff(times, prepend=np.nan).round(10)

    def name(self, row: int | np.integer) -> str:
        """A row's person and time, for a message."""
        return visit_name(self.schema, self.ids[self.person[row]], self.times[row])

    def _merged(self, name: str, cells: np.ndarray) -> np.ndarray:
        """Each row's cell, once those that share a window have become one. Blanks do not count."""
        schema, rule = self.schema, self.schema.clock.window
        if name in schema.events and name != schema.action:
            rule = "max" if name == schema.terminal else "sum"
        elif rule == "mean" and schema.columns[name].levels:
            rule = "nearest"
        rank = self.times
        if rule == "nearest":
            rule, rank = (
                "first",
                abs(rank - self.start[self.person] - self.step * schema.clock.step),
            )
        rows = pd.DataFrame(
            {"place": self.person * self.present.shape[1] + self.step, "cell": cells}
        )
        rows = rows.assign(time=self.times, rank=rank)
        known = rows.dropna().drop_duplicates().sort_values(["rank", "time", "cell"])
        return known.groupby("place").cell.agg(rule).reindex(rows.place).to_numpy(float)

    def per_step(self, name: str, cells: np.ndarray) -> np.ndarray:
        """A column as (people, steps), in decision alignment."""
        values = np.full(self.present.shape, np.nan)
        cells = self._merged(name, cells) if self.schema.clock.window else cells
        values[self.person, self.step] = cells
        if self.repeats:
            kept = values[self.person, self.step]
            for row in np.flatnonzero((kept != cells) & ~(np.isnan(kept) & np.isnan(cells)))[:1]:
                raise DataError(
                    f"There are duplicate rows for {self.name(row)}, and they differ "
                    f"in {name!r}. {self.duplicate_advice()}"
                )
        if self.schema.layout == "outcome" and name in self.schema.events:
            values[:, :-1] = values[:, 1:]
            values[:, -1] = np.nan
        return values

    def duplicate_advice(self) -> str:
        if self.schema.has_time:
            return "Keep one row per person and time."
        return "Keep one row per person, or name the time column with time= in training."

    def per_person(self, name: str, cells: np.ndarray) -> np.ndarray:
        """A column that is fixed for each person, who may have it on only some of their rows."""
        known, values = ~np.isnan(cells), np.full(len(self.ids), np.nan)
        values[self.person[known]] = cells[known]
        sensitive = name in self.schema.sensitive
        role = "sensitive attribute" if sensitive else "covariate"
        covariate = name in self.schema.covariates
        role = role if sensitive or covariate else "column"
        for row in np.flatnonzero(known & (cells != values[self.person]))[:1]:
            column = self.schema.columns.get(name, Column(name))
            both = column.decode([cells[row], values[self.person[row]]])
            fix = "Make it a state, or use its first value." if covariate else "Correct it."
            raise DataError(
                f"The {role} {name!r} changes within person "
                f"{plain(self.ids[self.person[row]])!r}: {listing(both.tolist())}. "
                f"It must be fixed for each person. {fix}"
            )
        if np.isnan(values).any():
            people = self.ids[np.isnan(values)].tolist()
            who = "id" if self.schema.has_id else "row position"
            fix = (
                ", or in training pass drop_missing_sensitive=True to leave them out"
                if sensitive
                else ", or make it a state, which may have missing cells" * covariate
            )
            raise DataError(
                f"The {role} {name!r} is missing for {len(people)} of {len(self.ids)} "
                f"people ({who} {listing(people)}). Fill it in{fix}."
            )
        return values


def time_name(schema: Schema, time: float) -> str:
    return str(schema.clock.label([time])[0]).removesuffix("T00:00:00")


def visit_name(schema: Schema, id: object, time: float) -> str:
    when = f" at {schema.time} {time_name(schema, time)}" if schema.has_time else ""
    return f"person {plain(id)!r}{when}"


def encode(frame: pd.DataFrame, schema: Schema, name: str) -> np.ndarray:
    """One column as numbers. The reward and the terminal flag may be written as yes and no."""
    series = frame[name]
    if name not in schema.events or schema.columns[name].levels:
        return schema.columns[name].encode(series)
    if series.dtype.kind not in "biuf":
        codes, values = distinct(series)
        truths = np.array([*(TRUTHS.get(folded(v), v) for v in values), None], dtype=object)
        if name == schema.terminal or not any(_is_amount(value) for value in truths[:-1]):
            series = pd.Series(truths[codes], index=series.index, name=name, dtype=object)
    flags = distinct(series)[1] if name == schema.terminal else ()
    if words := [x for x in flags if as_number(x) is None]:
        raise DataError(
            f"The terminal column {name!r} has {listing(words)}. Name the labels that end the "
            "process with endings=, or use 1 and 0."
        )
    cells = Column(name).encode(series)
    if name == schema.terminal:
        for row in np.flatnonzero((cells != 0) & (cells != 1) & ~np.isnan(cells))[:1]:
            raise DataError(
                f"The terminal column {name!r} has {cells[row]:g} in "
                f"{row_name(series, row)}. Use 1 and 0, true and false, or yes and no. For "
                "several kinds of ending, give endings=."
            )
    return cells


def _is_amount(value: object) -> bool:
    """Whether a cell is a number other than 0 or 1. Beside such numbers, "no" is a stray word."""
    number = as_number(value)
    return number is not None and not np.isnan(number) and number not in (0, 1)
