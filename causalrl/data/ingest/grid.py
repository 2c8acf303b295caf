"""Check that a table has its columns, and lay its rows out as people by steps."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data import limits
from causalrl.data.cells import (
    as_number,
    distinct,
    folded,
    has_number_dtype,
    is_blank,
    is_number,
    plain,
    row_name,
    truth_value,
)
from causalrl.data.clock import irregular_advice
from causalrl.data.column import Column
from causalrl.data.schema import ELAPSED, Schema
from causalrl.data.treatments import combined
from causalrl.errors import DataError, listing


def with_columns(frame: pd.DataFrame, names: Collection[str] = ()) -> pd.DataFrame:
    """The frame, once it is known to have rows and each named column exactly once."""
    if not isinstance(frame, pd.DataFrame):
        raise DataError(
            f"Expected a pandas DataFrame, not {type(frame).__name__}. "
            "For a file, use causalrl.read."
        )
    have = list(frame)
    indexed = [name for name in names if name not in have and name in frame.index.names]
    if indexed:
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
    """The error for a column that is not among those that a table has, with the closest name."""
    spellings = {folded(column): column for column in have}
    close = get_close_matches(folded(name), spellings, n=1)
    hint = f" Did you mean {spellings[close[0]]!r}?" if close else ""
    return DataError(f"There is no column {name!r}.{hint} The columns are {listing(have, 30)}.")


def with_row_ids(frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """The table with each row as a person, whose id is its position."""
    return frame.assign(**{schema.id: range(len(frame))})


def _read_ids(series: pd.Series) -> tuple[np.ndarray, np.ndarray]:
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


@dataclass
class Grid:
    """Where each row of a table belongs, among people by steps."""

    schema: Schema
    ids: np.ndarray
    """(people,), sorted."""
    start: np.ndarray
    """(people,): the model time of each person's first row."""
    person: np.ndarray
    """(rows,): each row's position among the `ids`."""
    step: np.ndarray
    """(rows,): each row's step, counted from that person's first row."""
    present: np.ndarray
    """(people, steps): the step has a row, or is the `last` that was given to `lay_out`."""
    times: np.ndarray
    """(rows,): each row's own model time."""

    @property
    def places(self) -> np.ndarray:
        """(rows,): a number that is shared by the rows of one person at one step."""
        return self.person * self.present.shape[1] + self.step

    @cached_property
    def repeats(self) -> np.ndarray:
        """The positions of the rows that share their person and step with an earlier row."""
        return np.flatnonzero(pd.Series(self.places).duplicated())

    def name(self, row: int | np.integer) -> str:
        """A row's person and time, for a message."""
        return visit_name(self.schema, self.ids[self.person[row]], self.times[row])

    def per_step(self, name: str, cells: np.ndarray) -> np.ndarray:
        """A column's cells, (rows,), as (people, steps). In the outcome layout, events move back a
        step, to sit beside the state that they follow."""
        if self.schema.clock.window:
            cells = self._merged(name, cells)
        values = np.full(self.present.shape, np.nan)
        values[self.person, self.step] = cells
        if len(self.repeats):
            kept = values[self.person, self.step]
            differs = ~np.isclose(kept, cells, 0, 0, equal_nan=True)
            if differs.any():
                raise DataError(
                    f"There are duplicate rows for {self.name(differs.argmax())}, and they differ "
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

    def _merged(self, name: str, cells: np.ndarray) -> np.ndarray:
        """Each row's cell, once those that share a window have become one. Blanks do not count."""
        schema = self.schema
        rule = schema.clock.window
        if name in schema.events and name != schema.action:
            rule = "max" if name == schema.terminal else "sum"
        rank = self.times
        if rule == "nearest" or (rule == "mean" and schema.levels(name)):
            rule = "first"
            rank = abs(rank - self.start[self.person] - self.step * schema.clock.step)
        rows = pd.DataFrame({"place": self.places, "cell": cells, "time": self.times, "rank": rank})
        known = rows.dropna().drop_duplicates().sort_values(["rank", "time", "cell"])
        return known.groupby("place").cell.agg(rule).reindex(rows.place).to_numpy(float)


class Table(Grid):
    """A user's table on its way to arrays, changed in place by each step of reading.

    From the start it knows whose each row is. The rest of the grid exists once `place` is called.
    """

    def __init__(self, frame: pd.DataFrame, schema: Schema) -> None:
        self.frame = frame
        self.schema = schema
        if schema.has_id:
            self.ids, self.person = _read_ids(frame[schema.id])
        else:
            self.person = np.arange(len(frame))
            self.ids = self.person.copy()

    def declare(self, **fields: Any) -> None:
        """Set fields of the schema."""
        self.schema = replace(self.schema, **fields)

    def by_person(self, cells: np.ndarray) -> Any:
        """Cells, (rows,), grouped by person."""
        return pd.Series(cells).groupby(self.person)

    def people_with(self, rows: np.ndarray) -> np.ndarray:
        """(people,): the person has one of the rows in this mask."""
        return np.bincount(self.person, rows) > 0

    def keep(self, people: np.ndarray) -> None:
        """Leave out all but this mask of people. Ids that are row positions are not renumbered.
        Call `place` afterwards."""
        if not people.all():
            rows = people[self.person]
            self.frame = self.frame[rows]
            self.ids = self.ids[people]
            self.person = people.cumsum()[self.person[rows]] - 1

    def place(self) -> None:
        """Give each row its step by the schema's clock, counting from its person's first row."""
        schema = self.schema
        clock = schema.clock
        times = (
            clock.read(self.frame[schema.time]) if schema.has_time else np.zeros(len(self.frame))
        )
        self.times = times
        self.start = np.full(len(self.ids), np.inf)
        np.minimum.at(self.start, self.person, times)
        step, exact = clock.count(self.start[self.person], times)
        if clock.irregular:
            step = self.by_person(times.round(9)).rank("dense").to_numpy() - 1
        if step.max() >= limits.STEPS:
            raise DataError(
                f"In column {schema.time!r}, {self._span(step.argmax())}, which is "
                f"{step.max():,.0f} steps later. The limit is {limits.STEPS:,} steps. "
                "Correct the time if it is a stray value, or use longer steps."
            )
        if not clock.irregular and not exact.all():
            raise DataError(
                f"The times in {schema.time!r} are irregular: a step is "
                f"{clock.describe()}, but {self._span(exact.argmin())}. "
                f"{irregular_advice(clock.origin is not None)}"
            )
        self.lay_out(step)

    def _span(self, row: np.integer) -> str:
        """A row's time and that of its person's first, for a message."""
        person = self.person[row]
        first = time_name(self.schema, self.start[person])
        last = time_name(self.schema, self.times[row])
        return f"person {plain(self.ids[person])!r} has rows at {first} and at {last}"

    def lay_out(self, step: np.ndarray, last: np.ndarray | None = None) -> None:
        """Put the rows at these steps, with everyone followed until their `last`, if given."""
        self.steps = int((step if last is None else last).max()) + 1
        if self.steps > limits.STEPS:
            raise DataError(
                f"Column {self.schema.end!r} is up to {self.steps - 1:,} steps after a first row, "
                f"and the limit is {limits.STEPS:,}. Correct it, or use longer steps."
            )
        limits.check_cells(len(self.ids), self.steps, len(self.schema.changing))
        self.step = step.astype(int)
        self.present = np.zeros((len(self.ids), self.steps), bool)
        self.present[self.person, self.step] = True
        if last is not None:
            self.present[np.arange(len(last)), last.astype(int)] = True
        vars(self).pop("repeats", None)  # What was cached is for the old steps.

    @property
    def last_step(self) -> np.ndarray:
        """(people,): the step of each person's last row."""
        return self.steps - 1 - self.present[:, ::-1].argmax(1)

    @property
    def event_rows(self) -> np.ndarray:
        """(rows,): the row's action, reward and terminal flag are read. In the outcome layout a
        first row may hold a placeholder, such as "baseline", that is no action."""
        return (self.step > 0) | (self.schema.layout == "decision")

    def encode(self, name: str) -> np.ndarray:
        """(rows,): a column as numbers or level numbers, with NaN where it is blank or not read."""
        schema = self.schema
        if name == schema.action and schema.treatments:
            return combined(schema, map(self.encode, schema.treatments))
        read = schema.column(name).encode
        if name in schema.events and name != schema.action and not schema.levels(name):
            read = partial(_outcomes, terminal=name == schema.terminal)
        if schema.layout == "decision" or name not in schema.in_tables(schema.events):
            return read(self.frame[name])
        cells = np.full(len(self.frame), np.nan)
        cells[self.event_rows] = read(self.frame[name][self.event_rows])
        return cells

    def stepwise(self, events: Iterable[str]) -> dict[str, np.ndarray]:
        """The states, these `events` and any gap since the visit before, as (people, steps)."""
        names = (*self.schema.states, *events)
        values = {name: self.per_step(name, self.encode(name)) for name in names}
        if self.schema.timing:
            times = np.full(self.present.shape, np.nan)
            times[self.person, self.step] = self.times
            values[ELAPSED] = np.diff(times, prepend=np.nan).round(10)
        return values

    def per_person(self, name: str, cells: np.ndarray) -> np.ndarray:
        """A column that is fixed for each person, who may have it on only some of their rows."""
        known = ~np.isnan(cells)
        values = np.full(len(self.ids), np.nan)
        values[self.person[known]] = cells[known]
        role = "column"
        if_changing = "Correct it."
        if_blank = ""
        if name in self.schema.sensitive:
            role = "sensitive attribute"
            if_blank = ", or in training pass drop_missing_sensitive=True to leave them out"
        elif name in self.schema.covariates:
            role = "covariate"
            if_changing = "Make it a state or context=, or use its first value."
            if_blank = ": it may be blank only if it was so for someone in training"
        changes = known & (cells != values[self.person])
        if changes.any():
            person = self.person[changes][0]
            both = self.schema.column(name).decode([cells[changes][0], values[person]])
            raise DataError(
                f"The {role} {name!r} changes within person {plain(self.ids[person])!r}: "
                f"{listing(both.tolist())}. It must be fixed for each person. {if_changing}"
            )
        people = self.ids[np.isnan(values)].tolist()
        if people and name not in self.schema.incomplete:
            who = "id" if self.schema.has_id else "row position"
            raise DataError(
                f"The {role} {name!r} is missing for {len(people)} of {len(self.ids)} "
                f"people ({who} {listing(people)}). Fill it in{if_blank}."
            )
        return values


def time_name(schema: Schema, time: float) -> str:
    """A model time as the user would write it, for a message."""
    return str(schema.clock.label([time])[0]).removesuffix("T00:00:00")


def visit_name(schema: Schema, id: object, time: float) -> str:
    """A person and a model time, for a message."""
    when = f" at {schema.time} {time_name(schema, time)}" if schema.has_time else ""
    return f"person {plain(id)!r}{when}"


def _outcomes(series: pd.Series, *, terminal: bool) -> np.ndarray:
    """The reward or the `terminal` flag as numbers. Either may be written as yes and no."""
    name = series.name
    if not has_number_dtype(series):
        codes, values = distinct(series)
        truths = [*map(truth_value, values)]
        words = [x for x in truths if as_number(x) is None]
        if terminal and words:
            raise DataError(
                f"The terminal column {name!r} has {listing(words)}. Name the labels that end the "
                "process with endings=, or use 1 and 0."
            )
        # Beside numbers other than 0 and 1, "no" is a stray word.
        if terminal or {as_number(x) for x in truths if is_number(x)} <= {0, 1}:
            series = pd.Series(np.array([*truths, None], object)[codes], series.index, object, name)
    cells = Column(name).encode(series)
    odd = (abs(cells) > 0) & (cells != 1)
    if terminal and odd.any():
        raise DataError(
            f"The terminal column {name!r} has {cells[odd][0]:g} in "
            f"{row_name(series, odd.argmax())}. Use 1 and 0, true and false, or yes and no. For "
            "several kinds of ending, give endings=."
        )
    return cells
