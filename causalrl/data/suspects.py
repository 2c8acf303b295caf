"""Values and spellings that are read as they stand, but are likelier to be slips than facts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import numpy as np

from causalrl.data.cells import folded
from causalrl.errors import listing, warn

_LARGE = [n * 10**k + last for k, n in enumerate((9, 9.9, 9.99, 9.999), 1) for last in (7, 8, 9)]
_LARGE += [int(digit * count) for digit in "6789" for count in range(2, 10)] + [99.9, 999.9]
MISSING_CODES = np.unique(np.round([-1, -2, -3, -7, -8, -9, 9, *_LARGE, *np.negative(_LARGE)], 1))
"""Numbers that codebooks commonly use for missing, refused or not applicable."""

_BOUND = re.compile(r"\s*(?:[<>≤≥]|less than|below|above)\s*=?\s*[-+]?[\d.,]", re.IGNORECASE)
_ZEROS = re.compile(r"(?<![\d.,])0+(?=\d)|(?<=\d)[.,]0+$")


def _codes(values: np.ndarray, counts: np.ndarray, reward: bool) -> np.ndarray:
    """Which of the sorted distinct values are usual codes, and stand apart from the rest."""
    usual = np.isin(values, MISSING_CODES) & ~(reward & (abs(values) < 10))  # A cost of 1 is none.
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


def _beyond(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Which of the sorted distinct values lie above a gap that dwarfs the spread below it."""
    below = counts.cumsum()[:-1]
    above, quartile = counts.sum() - below, values[counts.cumsum().searchsorted(counts.sum() / 4)]
    spread, gap = values[:-1] - quartile, np.diff(values)
    # A rare event may be worth far more than an ordinary step, so many cells need a wider gap.
    times = np.where(above <= max(1, counts.sum() / 100), 20, 10_000)
    return np.r_[False, ((above < below) & (spread > 0) & (gap > times * spread)).cumsum() > 0]


def warn_of_numbers(name: str, known: np.ndarray, *, reward: bool) -> None:
    values, counts = np.unique(known, return_counts=True)
    codes = _codes(values, counts, reward)
    far = np.zeros_like(codes)
    if len(rest := values[~codes]) > 2:
        far[~codes] = (
            _beyond(rest, counts[~codes]) | _beyond(-rest[::-1], counts[~codes][::-1])[::-1]
        )
    others = values[~codes & ~far]
    for odd, fix in (codes, "If it means missing"), (far, "If it is a slip or a code"):
        if odd.any() and len(others):
            cells = counts[odd].sum()
            warn(
                f"Column {name!r} has {', '.join(f'{x:g}' for x in values[odd][:4])} in {cells:,} "
                f"cell{'s' * int(cells > 1)}, far from its other values ({others[0]:.4g} to "
                f"{others[-1]:.4g}), and it counts as a number. {fix}, leave it blank."
            )


def censored(numbers: Mapping[object, int], words: Iterable[object]) -> list[object]:
    """The words that, beside these numbers, mark a measurement that was out of range."""
    return [word for word in words if len(numbers) > 2 or (numbers and _BOUND.match(str(word)))]


def warn_of_twins(name: str, labels: Iterable[object], kind: str, counted: str) -> None:
    """Two spellings of one id cut a person's history in two."""
    seen: dict[str, object] = {}
    for label in labels:
        if (other := seen.setdefault(_ZEROS.sub("", folded(label)), label)) != label:
            how = "zeros" if folded(other) != folded(label) else "case or spaces"
            warn(
                f"Column {name!r} has the {kind}s {listing([other])} and {listing([label])}, which "
                f"differ only in {how}. They count as two {counted}. If they are one, spell the "
                f"{kind} one way."
            )
            return
