"""Values and spellings that may be facts, but may as well be codes or slips."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from causalrl.constants.checks import FEW_DISTINCT_LABELS, MIN_SPREAD_CELLS, SLIP_GAP_RATIOS
from causalrl.data.cells import folded
from causalrl.data.column import Column
from causalrl.data.ingest.codes import Codes
from causalrl.errors import DataError, listing

_LARGE = [n * 10**k + last for k, n in enumerate((9, 9.9, 9.99, 9.999), 1) for last in (7, 8, 9)]
_LARGE += [int(digit * count) for digit in "6789" for count in range(2, 10)] + [99.9, 999.9]
MISSING_CODES = np.unique(np.round([-1, -2, -3, -7, -8, -9, 9, *_LARGE, *np.negative(_LARGE)], 1))
"""Numbers that codebooks commonly use for missing, refused or not applicable."""

_JOINT = re.compile(r"(?<=[^\W\d_])[-_ ](?=\d)")
_ZEROS = re.compile(r"(?<![\d.,])0+(?=\d)|(?<=\d)[.,]0+$")


def _codes(values: np.ndarray, counts: np.ndarray, reward: bool) -> np.ndarray:
    """Which of the sorted distinct values are usual codes, and stand apart from the rest.

    In a `reward`, or among numeric labels, small negative numbers are taken for values.
    """
    # A small cost is no code, unless it is the exception among many other amounts.
    cost = (abs(values) <= 3) & ((len(values) <= FEW_DISTINCT_LABELS) | (counts > counts.sum() / 5))
    usual = np.isin(values, MISSING_CODES) & ~(reward & cost)
    rest = values[~usual]
    if len(rest) < 2:
        return np.zeros(len(values), bool)
    whole = (rest == rest.round()).all()
    # Those that follow on from the rest are values, as 97, 98 and 99 are in a saturation.
    while True:
        gap = np.maximum(rest[0] - values, values - rest[-1])
        near = usual & (gap <= 1) & whole
        if not near.any():
            break
        usual &= ~near
        rest = values[~usual]
    spacing = np.where(values < rest[0], np.diff(rest[:4]).mean(), np.diff(rest[-4:]).mean())
    repeated = (counts >= 3) & (gap >= 1) & (gap > 3 * spacing)
    only_negative = (values <= -9) & (rest[0] >= 0)
    return usual & (repeated | only_negative | ((gap > np.ptp(rest)) & (abs(values) > 10)))


def _beyond(values: np.ndarray, counts: np.ndarray, reward: bool) -> np.ndarray:
    """Which of the sorted distinct values lie above a gap that dwarfs the spread below it."""
    total = counts.sum()
    below = counts.cumsum()[:-1]
    above = total - below
    quartile = values[below.searchsorted(total / 4)]
    spread = values[:-1] - quartile
    gap = np.diff(values)
    # A rare event may be worth far more than an ordinary step, so many cells need a wider gap.
    few = 2 if reward else max(1, total / 100)
    times = np.select([above <= few, above <= total / 100, True], SLIP_GAP_RATIOS)
    # Where many cells share one value, its rounding errors or its nearest neighbour are no spread.
    apart = (spread > 0) & ~np.isclose(values[:-1], quartile, rtol=1e-12, atol=1e-12)
    measured = (counts[:-1] * apart).cumsum() >= np.minimum(above, MIN_SPREAD_CELLS)
    return np.r_[False, ((above < below) & measured & (gap > times * spread)).cumsum() > 0]


def refuse_odd_values(column: Column, known: np.ndarray, codes: Codes, *, reward: bool) -> None:
    """Refuse usual codes for missing, and numbers far from all others, unless they are `real`.

    `known` holds the column's cells, with no blanks. Numeric labels are only checked for codes.
    """
    name = column.name
    values, counts = np.unique(known, return_counts=True)
    odd = _codes(values, counts, reward or bool(column.levels))
    rest = values[~odd]
    if len(rest) > 2 and not column.levels:
        tally = counts[~odd]
        odd[~odd] = _beyond(rest, tally, reward) | _beyond(-rest[::-1], tally[::-1], reward)[::-1]
    unsaid = [x for x in values[odd].tolist() if not codes.is_real(name, x)]
    if not unsaid:
        return
    others = known[~np.isin(known, unsaid)]
    cells = len(known) - len(others)
    shown = [int(x) if x % 1 == 0 and abs(x) < 1e15 else x for x in unsaid]
    fix = (
        "If they are slips, correct them or leave them blank. If they are real, pass "
        f"real={name!r}."
        if len(unsaid) > 8
        else f"If that is a code or a slip, pass missing={{{name!r}: {shown}}}. If it is a real "
        f"value, pass real={{{name!r}: {shown}}}."
    )
    raise DataError(
        f"Column {name!r} has {listing(shown, 4)} in {cells:,} cell{'s' if cells > 1 else ''}, far "
        f"from its other values ({others.min():.4g} to {others.max():.4g}). {fix}"
    )


def bare_spelling(label: object) -> str:
    """A label or an id with its case, its padding zeros and a hyphen before a number ignored."""
    return _ZEROS.sub("", _JOINT.sub("", folded(label)))


def twins(labels: Iterable, spelling: Callable[[Any], str]) -> Iterator[tuple[int, int]]:
    """The positions of two labels that have the same `spelling`."""
    seen: dict[str, int] = {}
    for place, label in enumerate(labels):
        other = seen.setdefault(spelling(label), place)
        if other != place:
            yield other, place
