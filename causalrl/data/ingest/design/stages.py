"""The stages at which a variable exists, as the user gives them or as its blanks show them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from causalrl.constants.checks import TELLING_COUNT
from causalrl.data import limits
from causalrl.data.schema import Presence
from causalrl.errors import DataError, listing

Stages = Mapping[str, int | Iterable[int] | str]
"""The keyword `stages`: for each column, the steps at which it exists, or a word such as "all"."""

EXCEPTION_SHARE = 1 / 3
"""A smaller share of some rows is the exception among them."""


def steps_given(name: str, stages: Any) -> tuple[int, ...]:
    """The stages that a user listed, checked and in order."""
    steps = list(stages) if isinstance(stages, Iterable) else [stages]
    if not steps or not all(isinstance(x, Integral) and 0 <= int(x) < limits.STEPS for x in steps):
        raise DataError(
            f"The stages of {name!r} must be whole numbers below {limits.STEPS:,}, counted from 0 "
            "at each person's first step, such as [1] or range(2, 10)."
        )
    return tuple(sorted(set(map(int, steps))))


def stage_names(stages: np.ndarray) -> str:
    """A mask over the stages, for a message."""
    steps = np.flatnonzero(stages).tolist()
    return f"the stage{'s' if len(steps) > 1 else ''} {listing(steps)} (counted from 0)"


def stage_list(stages: np.ndarray) -> str:
    """A mask over the stages, as it would be given in `stages=`."""
    steps = np.flatnonzero(stages).tolist()
    if len(steps) > 4 and steps[-1] - steps[0] == len(steps) - 1:
        return f"range({steps[0]}, {steps[-1] + 1})"
    return str(steps)


def seen_stages(seen: np.ndarray, due: np.ndarray, *, sure: bool = False) -> np.ndarray:
    """Whether a variable exists at each stage, from the (people, steps) cells in which it was `due`
    and `seen`. Unless `sure`, a stage with too few people to tell is like the one before."""
    exists = np.array(seen.any(0))
    counts = due.sum(0)
    rate = (seen & due).sum() / max(counts[exists].sum(), 1) or 1.0
    for stage in np.flatnonzero(~exists & (counts * rate < (1e-9 if sure else TELLING_COUNT))):
        exists[stage] = exists[stage - 1] if stage else True
    return exists


def holes(exists: np.ndarray) -> np.ndarray:
    """The stages at which a variable is lacking, between two at which it exists."""
    return ~exists & np.maximum.accumulate(exists) & np.maximum.accumulate(exists[::-1])[::-1]


def as_presence(exists: Iterable[bool]) -> Presence:
    """The shortest pattern whose last stage, going on for ever, gives this one."""
    pattern = list(map(bool, exists))
    while len(pattern) > 1 and pattern[-1] == pattern[-2]:
        pattern.pop()
    return tuple(pattern)
