"""Actions and attributes that are quantities: the candidate doses, and the compared values.

Both are saved with a model, so they are round numbers, or values that several people share.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np
from scipy import stats

from causalrl.constants.checks import COMPARED_QUANTILES, DOSE_MARGIN_SDS, LISTED_DOSE_SHARE
from causalrl.constants.work import MOST_DEFAULT_DOSES, RARE_DOSE_SHARE
from causalrl.data.column import Column, as_marks
from causalrl.data.extremes import Extent
from causalrl.data.limits import FEWEST
from causalrl.errors import DataError, listing


def round_numbers(limit: float, whole: bool) -> Iterator[float]:
    """1, 2, 2.5 and 5 times the powers of ten, upward from the last that is within the `limit`."""
    first = math.floor(math.log10(limit))
    numbers = (float(f"{x}e{power}") for power in count(first) for x in (1, 2, 2.5, 5))
    usable = (x for x in numbers if not whole or x % 1 == 0)
    last = next(usable)
    for number in usable:
        if number > limit:
            yield last
        last = number


def _shared(doses: np.ndarray, person: np.ndarray) -> np.ndarray:
    """The distinct doses that several people got."""
    pairs = np.unique(np.c_[doses, person], axis=0)
    values, people = np.unique(pairs[:, 0], return_counts=True)
    return values[people >= FEWEST]


def _typical_spread(extent: Extent) -> float:
    """The doses' SD or, if less, what the median distance of those that differ from their median
    makes of it. So a few high doses do not make every ordinary change look small."""
    distances = abs(extent.values - np.median(extent.values))
    if not distances.any():
        return extent.width
    robust = np.median(distances[distances > 0]) / stats.norm.ppf(0.75)
    return min(float(extent.inner.std()) or float(extent.values.std()), float(robust))


def dose_column(name: str, doses: np.ndarray, person: np.ndarray) -> Column:
    """The type of a numeric action, from its recorded values and whose each is.

    The candidates are the recorded doses if those are few. Otherwise they are a grid over their
    range. Its step is the margin where it can be, so that rounding is no move that matters.
    """
    extent = Extent.of(doses, person)
    whole = bool((doses == doses.round()).all())
    small = DOSE_MARGIN_SDS * _typical_spread(extent)
    steps = round_numbers(small, whole)
    step = next(steps)
    margin = step if step <= small else next(round_numbers(small, whole=False))
    shared = _shared(doses, person)
    if 0 < len(shared) <= MOST_DEFAULT_DOSES and np.isin(doses, shared).mean() >= LISTED_DOSE_SHARE:
        return Column(name, marks=as_marks(shared), resolution=step, margin=margin)
    given = extent.inner[doses != 0] if doses.any() else doses
    low, high = np.quantile(given, [RARE_DOSE_SHARE, 1 - RARE_DOSE_SHARE])
    while (high - low) / step > MOST_DEFAULT_DOSES - 3:
        step = next(steps)
    grid = step * np.arange(round(low / step), round(high / step) + 1)
    marks = {float(f"{x:.12g}") for x in grid}
    if 0 in shared:
        marks.add(0.0)
    elif doses.min() > 0 and len(marks) > 1:
        marks.discard(0.0)
    return Column(name, marks=as_marks(marks), resolution=step, margin=margin)


def _quantiles(values: np.ndarray) -> set[float]:
    """The default values to compare: a low, a middle and a high one, to two digits of the range."""
    extent = Extent.of(values)
    found = np.quantile(extent.inner, COMPARED_QUANTILES, method="nearest")
    if not np.ptp(found):  # Nearly everyone has one value.
        found = np.array([extent.low, found[0], extent.high])
    digits = 1 - math.floor(math.log10(np.ptp(found) or extent.width))
    return set(found.round(digits).tolist())


def attribute_column(name: str, values: np.ndarray, compared: Iterable[Any] | None) -> Column:
    """The type of a numeric attribute, from each person's value and any that are `compared`."""
    marks = as_marks(_quantiles(values) if compared is None else compared, f"worlds= for {name!r}")
    if len(marks) < 2:
        cause = "worlds= gives it one value"
        if compared is None:
            cause = "hardly anyone differs from the rest"
        raise DataError(
            f"The sensitive attribute {name!r} cannot be compared: {cause}. Give two or more, as "
            f"in worlds={{{name!r}: [30, 70]}}, and include people who are near each."
        )
    outside = [x for x in marks if not values.min() <= x <= values.max()]
    if outside and compared is not None:
        raise DataError(
            f"worlds= compares {name!r} at {listing(outside)}, but people's values run from "
            f"{values.min():g} to {values.max():g}, and the records say nothing beyond them. "
            "Give values in that range."
        )
    return Column(name, marks=marks, stated=compared is not None)
