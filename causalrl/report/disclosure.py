"""Statistical disclosure control: what to merge or withhold, so that no figure, and no difference
of figures, is about fewer than five people.

`amounts` are (person, part): how much each person has of each part, such as a group, a label or a
step. Whoever has 1 or more counts in full, and a chance counts as that much of a person.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from causalrl.data.limits import FEWEST
from causalrl.data.subgroup import Subgroup
from causalrl.errors import DataError

_UNITS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5, 1.0)
"""The round shares to which a figure may be rounded."""


def few(people: Any) -> Any:
    """Whether a count, or each of an array of counts, may not be told.

    That nobody has something is a fact about everyone.
    """
    return (people > 0) & (people < FEWEST)


def refuse_few_left_out(subgroup: Subgroup) -> None:
    """Refuse a report on all but a few of a group, whose figures everyone's would give back."""
    if few(np.bincount(subgroup.everyone.world[~subgroup.members])).any():
        raise DataError(
            f"The condition in among= leaves out fewer than {FEWEST} people of some group, and a "
            "report would show them by subtraction. Change the condition, or only print the result."
        )


def headcount(amounts: np.ndarray) -> Any:
    """How many people have each part or, of amounts that were summed over parts, any of them."""
    return np.minimum(amounts, 1).sum(0).round()


def pools(amounts: np.ndarray) -> list[list[int]]:
    """The parts, with those of few people merged, and joined by the next smallest if need be.

    A pool lists its largest part first, and the one that was merged comes last.
    """
    sizes = headcount(amounts)
    merged: list[int] = []
    # Of parts that tie the later goes first, since a late step matters less than an early one.
    for part in sorted(np.flatnonzero(sizes)[::-1].tolist(), key=sizes.item):
        if not few(sizes[part]):
            people = headcount(amounts[:, merged].sum(1))
            # Six parts that hold six people would be known to hold one each.
            if not merged or FEWEST <= people != len(merged):
                break
        merged.append(part)
    alone = [[part] for part in range(len(sizes)) if part not in merged]
    return [*alone, merged[::-1]] if merged else alone


def runs(amounts: np.ndarray) -> list[slice]:
    """`pools` for parts in a row, such as steps or the bars of a histogram, which merge only with
    their neighbours. The last run takes what is left, and few people in all make no run."""
    ends = [0]
    held = np.zeros(len(amounts))
    for end, part in enumerate(amounts.T, 1):
        held += part
        if headcount(held) >= FEWEST:
            ends.append(end)
            held[:] = 0
    if held.any() and len(ends) > 1:
        ends[-1] = np.flatnonzero(amounts.any(0))[-1] + 1
    return [slice(*pair) for pair in pairwise(ends)]


def withheld(groups: Sequence[np.ndarray]) -> np.ndarray:
    """Which cells of a table to withhold, (group, part), given each group's `amounts`.

    They are those of few people, and others to cover for them: complementary cell suppression
    (Cox 1980). The cells form a rectangle, so all that the totals give back is the sum of each of
    its rows and columns, and it grows until none of those is of few people.
    """
    sizes = np.array(list(map(headcount, groups)))
    rows = few(sizes).any(1)
    columns = few(sizes).any(0)

    def widen(chosen: np.ndarray, line: np.ndarray) -> None:
        """Add the line's smallest cell that is still shown, if it has one."""
        spare = np.flatnonzero(~chosen & (line > 0))
        if len(spare):
            chosen[spare[line[spare].argmin()]] = True

    while True:
        before = np.outer(rows, columns)
        for row in np.flatnonzero(rows).tolist():
            if few(headcount(groups[row][:, columns].sum(1))):
                widen(columns, sizes[row])
        for line in sizes.T[columns]:
            if few(line[rows].sum()):
                widen(rows, line)
        if (np.outer(rows, columns) == before).all():
            return before


def unit(count: float) -> float:
    """A round share that is at least five of `count`. It is for figures that form no table."""
    return next((share for share in _UNITS if share * count >= FEWEST), 1.0)


def rounded(share: Any, count: float) -> Any:
    """Shares of `count` people, to the nearest `unit`."""
    return np.round(share / unit(count)) * unit(count)


def unusual(values: np.ndarray) -> np.ndarray:
    """Which values are known, less the one that most of them are, if there is one.

    A mean of values that are nearly all alike is a figure about the exceptions.
    """
    known = ~np.isnan(values)
    distinct, counts = np.unique(values[known], return_counts=True)
    return known & ~np.isin(values, distinct[2 * counts > known.sum()])
