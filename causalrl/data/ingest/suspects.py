"""Values and spellings that may be facts, but may as well be codes or slips."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from causalrl.data.cells import folded, plain
from causalrl.errors import DataError, listing, warn

_LARGE = [n * 10**k + last for k, n in enumerate((9, 9.9, 9.99, 9.999), 1) for last in (7, 8, 9)]
_LARGE += [int(digit * count) for digit in "6789" for count in range(2, 10)] + [99.9, 999.9]
MISSING_CODES = np.unique(np.round([-1, -2, -3, -7, -8, -9, 9, *_LARGE, *np.negative(_LARGE)], 1))
"""Numbers that codebooks commonly use for missing, refused or not applicable."""

_BOUND = re.compile(r"\s*(?:[<>≤≥]|less than|below|above)\s*=?\s*[-+]?[\d.,]", re.IGNORECASE)
_JOINT = re.compile(r"(?<=[^\W\d_])[-_ ](?=\d)")
_ZEROS = re.compile(r"(?<![\d.,])0+(?=\d)|(?<=\d)[.,]0+$")


def _codes(values: np.ndarray, counts: np.ndarray, reward: bool) -> np.ndarray:
    """Which of the sorted distinct values are usual codes, and stand apart from the rest."""
    # A small cost is no code, unless it is the exception among many other amounts.
    cost = (abs(values) <= 3) & ((len(values) <= 12) | (counts > counts.sum() / 5))
    usual = np.isin(values, MISSING_CODES) & ~(reward & cost)
    if len(rest := values[~usual]) < 2:
        return np.zeros(len(values), bool)
    whole = (rest == rest.round()).all()
    # Those that follow on from the rest are values, as 97, 98 and 99 are in a saturation.
    while (near := usual & (np.maximum(rest[0] - values, values - rest[-1]) <= 1) & whole).any():
        usual &= ~near
        rest = values[~usual]
    gap = np.maximum(rest[0] - values, values - rest[-1])
    spacing = np.where(values < rest[0], np.diff(rest[:4]).mean(), np.diff(rest[-4:]).mean())
    repeated = (counts >= 3) & (gap >= 1) & (gap > 3 * spacing)
    only_negative = (values <= -9) & (rest[0] >= 0)
    return usual & (repeated | only_negative | ((gap > np.ptp(rest)) & (abs(values) > 10)))


def _beyond(values: np.ndarray, counts: np.ndarray, reward: bool) -> np.ndarray:
    """Which of the sorted distinct values lie above a gap that dwarfs the spread below it."""
    below = counts.cumsum()[:-1]
    above, quartile = counts.sum() - below, values[counts.cumsum().searchsorted(counts.sum() / 4)]
    spread, gap = values[:-1] - quartile, np.diff(values)
    # A rare event may be worth far more than an ordinary step, so many cells need a wider gap.
    few = 2 if reward else max(1, counts.sum() / 100)
    times = np.where(above <= few, 20, np.where(above <= counts.sum() / 100, 1_000, 10_000))
    return np.r_[False, ((above < below) & (spread > 0) & (gap > times * spread)).cumsum() > 0]


def odd_numbers(known: np.ndarray, *, reward: bool) -> np.ndarray:
    """The distinct values that are usual codes for missing, or lie far from all the others."""
    values, counts = np.unique(known, return_counts=True)
    odd = _codes(values, counts, reward)
    rest = values[~odd]
    if len(rest) > 2:
        tally = counts[~odd]
        odd[~odd] = _beyond(rest, tally, reward) | _beyond(-rest[::-1], tally[::-1], reward)[::-1]
    return values[odd]


def odd_labels(known: np.ndarray) -> np.ndarray:
    """The numeric labels of an action or an attribute that are usual codes for missing."""
    values, counts = np.unique(known, return_counts=True)
    return values[_codes(values, counts, reward=True)]


def refusal(name: str, known: np.ndarray, odd: list[float]) -> DataError:
    """The error for a column's `odd` values, among all that are `known`."""
    others = known[~np.isin(known, odd)]
    cells = len(known) - len(others)
    shown = [int(x) if x % 1 == 0 and abs(x) < 1e15 else plain(x) for x in odd]
    found = (
        f"Column {name!r} has {listing(shown, 4)} in {cells:,} cell{'s' * (cells > 1)}, far from "
        f"its other values ({others.min():.4g} to {others.max():.4g})."
    )
    if len(odd) > 8:
        return DataError(
            f"{found} If they are slips, correct them or leave them blank. If they are real, pass "
            f"real={name!r}."
        )
    return DataError(
        f"{found} If that is a code or a slip, pass missing={{{name!r}: {shown}}}. If it is a real "
        f"value, pass real={{{name!r}: {shown}}}."
    )


def censored(numbers: Mapping[object, int], words: Iterable[object]) -> list[object]:
    """The words that, beside these numbers, mark a measurement that was out of range."""
    return [word for word in words if len(numbers) > 2 or (numbers and _BOUND.match(str(word)))]


def check_blank_labels(name: str, blanks: list, labels: list) -> None:
    """`NA` means missing, unless it stands among labels like it, as it does for North America."""
    if "NA" in blanks and all(re.fullmatch("[A-Z]{2,4}", str(label)) for label in labels):
        raise DataError(
            f"Column {name!r} has 'NA' among labels such as {listing(labels, 3)}. If it means "
            f"missing, pass missing={{{name!r}: ['NA']}}. If it is a label, pass "
            f"real={{{name!r}: ['NA']}}."
        )
    warn(f"In column {name!r}, {listing(blanks)} counts as missing.")


def twin_spellings(labels: Iterable[object]) -> Iterator[tuple[int, int]]:
    """The positions of two spellings that differ only in zeros, case or a hyphen."""
    seen: dict[str, int] = {}
    for place, label in enumerate(labels):
        other = seen.setdefault(_ZEROS.sub("", _JOINT.sub("", folded(label))), place)
        if other != place:
            yield other, place


def refuse_twin_labels(name: str, labels: list) -> None:
    for one, other in twin_spellings(labels):
        raise DataError(
            f"Column {name!r} has the labels {labels[one]!r} and {labels[other]!r}, which differ "
            f"only in zeros or a hyphen. If they are one, spell it one way. If they are two, pass "
            f"real={name!r}."
        )
