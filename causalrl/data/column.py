"""One variable's type, and the translation between its labels and numbers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from causalrl.data.cells import (
    MISSING,
    TRUTHS,
    as_number,
    distinct,
    folded,
    has_number_dtype,
    is_among,
    is_blank,
    plain,
    row_name,
)
from causalrl.errors import DataError, listing, warn


def as_marks(values: Iterable[Any], keyword: str = "") -> tuple:
    """Distinct numbers in order, as ints if all are whole. `keyword` says where they were given."""
    listed = isinstance(values, Iterable) and not isinstance(values, str)
    numbers = [*map(as_number, values)] if listed else []
    finite = [x for x in numbers if x is not None and math.isfinite(x)]
    if not finite or len(finite) < len(numbers):
        raise DataError(f"{keyword} takes a list of numbers, not {values!r}.")
    whole = all(x % 1 == 0 for x in finite)
    return tuple(sorted({int(x) if whole else x + 0.0 for x in finite}))


def _label(value: Any) -> Any:
    """A plain label or, for treatments that are given together, a tuple of them."""
    return tuple(map(plain, value)) if isinstance(value, tuple | list) else plain(value)


@dataclass(frozen=True)
class Column:
    """A numeric variable or, if it has `levels`, a labelled one held as level numbers."""

    name: str
    levels: tuple | None = None
    ordered: bool = False
    spare: bool = False
    """Whether the last level stands for every label that was not seen in training."""
    missing: tuple = ()
    """The codes that the user said mean a blank."""
    marks: tuple = ()
    """For a numeric action, the candidate doses. For a numeric attribute, the compared values."""
    stated: bool = False
    """Whether the user chose the marks."""
    resolution: float = 0.0
    """For a numeric action, how near a recorded dose must be to speak for another."""
    margin: float = 0.0
    """For a numeric action, the largest change that does not matter."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "missing", tuple(self.missing))
        object.__setattr__(self, "marks", tuple(self.marks))
        if self.levels is not None:
            object.__setattr__(self, "levels", tuple(map(_label, self.levels)))

    # An action's or an attribute's values, among its options.

    @property
    def options(self) -> tuple:
        """The labels or the marks: what a policy chooses among, or what the worlds are."""
        return self.levels or self.marks

    @property
    def values(self) -> np.ndarray:
        """The number by which each of the `options` is held."""
        return np.array(self.marks or range(len(self.options)), float)

    def nearest(self, values: ArrayLike) -> np.ndarray:
        """The position of each value among the `options`, as a float. A blank stays blank."""
        values = np.asarray(values, float)
        if not self.marks:
            return values
        return np.searchsorted((self.values[1:] + self.values[:-1]) / 2, values) + 0 * values

    def spread(self, values: ArrayLike) -> np.ndarray:
        """Values as weights on the `options`, on a new last axis. A blank has none.

        A label has all of its own. A number is shared between the marks on either side of it, so
        that its mean is kept.
        """
        place = np.asarray(values, float)
        if self.marks:
            place = np.interp(place, self.values, np.arange(len(self.marks)))
        return np.fmax(1 - abs(place[..., None] - np.arange(len(self.options))), 0)

    def near(self, values: ArrayLike) -> np.ndarray:
        """How far values speak for each of the `options`: as `spread`, but a dose does so only
        within the `resolution`, by a triangular kernel."""
        if not self.marks:
            return self.spread(values)
        distances = abs(np.asarray(values, float)[..., None] - self.values)
        return np.fmax(1 - distances / self.resolution, 0)

    def within(self, low: Any, high: Any) -> np.ndarray:
        """Which of the marks lie between these bounds, give or take half of the `resolution`."""
        return np.maximum(low - self.values, self.values - high) <= self.resolution / 2

    def position(self, label: Any) -> int:
        """Where an option that the user named is. Anything else is a `ValueError`."""
        return self.values.tolist().index(self.encode_one(label))

    # Labels and numbers.

    def encode(self, series: pd.Series) -> np.ndarray:
        """The column as float64: numbers or level numbers, and NaN for a blank."""
        series = series if isinstance(series, pd.Series) else pd.Series(series)
        if self.levels is None and has_number_dtype(series):
            numbers = series.to_numpy(dtype=float, na_value=np.nan, copy=True)
            numbers[np.isin(numbers, [x for x in self.missing if not isinstance(x, str)])] = np.nan
            for position in np.flatnonzero(np.isinf(numbers))[:1]:
                raise self._refusal(numbers[position], f" in {row_name(series, position)}")
            return numbers
        codes, values = distinct(series)
        known = [*map(self._code, values)]
        if None in known:
            bad = known.index(None)
            raise self._refusal(values[bad], f" in {row_name(series, np.argmax(codes == bad))}")
        return np.array([*known, np.nan], dtype=float)[codes]

    def encode_one(self, value: Any) -> float:
        """`encode` for a single cell."""
        code = self._code(value)
        if code is None:
            raise self._refusal(value, "")
        return code

    def decode(self, codes: ArrayLike) -> np.ndarray:
        """The labels for level numbers. A blank is NaN among floats and None otherwise."""
        numbers = np.array(codes, dtype=float)
        if self.levels is None:
            return numbers
        blank = np.isnan(numbers)
        kinds = set(map(type, self.levels))
        positions = np.where(blank, -1, numbers).astype(np.intp)
        if kinds == {float}:
            return np.array([*self.levels, np.nan])[positions]
        if kinds in ({int}, {bool}) and not blank.any():
            return np.array(self.levels)[positions]
        return np.fromiter([*self.levels, None], object)[positions]

    @cached_property
    def _positions(self) -> dict[Any, float]:
        """The level number of each label."""
        # Python hashes 1, 1.0 and True alike, so numeric labels match by value.
        positions = {level: float(i) for i, level in enumerate(self.levels or ())}
        # 0.1 is also the 0.10000000149 that single precision makes of it, and the other way round.
        narrow = {
            np.float32(x): i for x, i in positions.items() if type(x) is float and abs(x) < 1e38
        }
        # On a command line, treatments that are given together are written with commas.
        joined = {",".join(map(str, x)): i for x, i in positions.items() if type(x) is tuple}
        return {f(x): i for x, i in narrow.items() for f in (float, plain)} | joined | positions

    def _code(self, value: Any) -> float | None:
        """A cell's number or level number: NaN for a blank, and None if it must be refused."""
        if is_among(value, self.missing):
            return math.nan
        code = self._known_code(value)
        if code is None and self.spare:
            warn(
                f"Column {self.name!r} has {plain(value)!r}, which was not seen in training. It is "
                "taken to be a new one, of which nothing is known but what the others share."
            )
            return len(self.levels or ()) - 1.0
        return code

    def _known_code(self, value: Any) -> float | None:
        """`_code` by the levels of training alone."""
        if self.levels is None:
            number = as_number(value)
            return None if number is None or math.isinf(number) else number
        if is_blank(value):
            return math.nan
        label = _label(value)
        if label in self._positions:
            return self._positions[label]
        if isinstance(label, tuple):
            return math.nan if any(map(is_blank, label)) else None
        if not isinstance(label, str):
            return self._positions.get(str(int(label) if label % 1 == 0 else label))
        if folded(label) in MISSING:
            return math.nan
        if isinstance(self.levels[0], bool):
            return self._positions.get(TRUTHS.get(folded(label), as_number(label)))
        return self._positions.get(as_number(label))

    def _refusal(self, value: Any, where: str) -> DataError:
        """The error for a cell that has no code."""
        cause = f"Column {self.name!r} has {_label(value)!r}{where}"
        if self.levels is not None:
            return DataError(
                f"{cause}, a level that was not seen in training. "
                f"Use one of {listing(self.levels, 20)}."
            )
        if as_number(value) is None:
            return DataError(f"{cause}, which is not a number. Correct it, or leave it blank.")
        return DataError(
            f"{cause}. An infinite value cannot be modelled: correct it, or leave it blank."
        )
