"""What a check is: a statistic, the strata in which it is computed, and a limit.

A check fails when an effect exceeds a size that matters by more than chance explains. So a small
sample does not fail by luck, and a large one does not fail on a trifle. It passes when no
effect exceeds that size, and the data could have shown one. Otherwise there is too little data.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from causalrl.data import Trajectories

CHECK_LEVEL = 0.05  #: check
"""The probability that chance alone fails a check, over all of the effects that it looks at."""

MIN_CHECKED_ROWS = 30  #: check
"""With fewer rows, a check that finds no effect to look at has too little data."""


class Effect(NamedTuple):
    """One statistic in one stratum, which is near 0 if all is well."""

    size: float
    error: float
    """The standard error of the size."""
    limit: float
    """The absolute size that matters."""
    words: str
    """The size and the limit for a lay reader, as a clause with no capital and no full stop."""


@dataclass(frozen=True)
class Check:
    """One check, with the effect that came nearest to failing it.

    Its `outcome` is 'passed', 'failed' or 'too little data'. `passed` says whether it allows a
    pass. Too little data does, unless the check is for a flaw that no interval includes.
    """

    name: str
    passed: bool
    effect: float
    limit: float
    finding: str
    advice: str = ""
    outcome: str = ""

    def __post_init__(self) -> None:
        if not self.outcome:
            object.__setattr__(self, "outcome", "passed" if self.passed else "failed")

    @classmethod
    def of(
        cls,
        name: str,
        outcome: str,
        effect: float,
        limit: float,
        finding: str,
        advice: str = "",
        *,
        vital: bool = False,
    ) -> Check:
        passed = outcome == "passed" or (outcome != "failed" and not vital)
        advice = "" if passed else advice
        return cls(name, passed, float(abs(effect)), float(limit), finding, advice, outcome)


def critical_value(tries: float) -> float:
    """The standard errors that chance explains in the largest of so many one-sided tests, by
    Bonferroni's correction."""
    return -special.ndtri(CHECK_LEVEL / tries)


def sentence(clause: str) -> str:
    """The clause with a capital and a full stop."""
    return f"{clause[0].upper()}{clause[1:]}."


def judge(
    name: str, effects: Iterable[Effect], advice: str, *, vital: bool = False, rows: float = np.inf
) -> Check:
    """The check that these effects amount to.

    Too little data bars a pass only if the check is `vital`. Without any effects, the number of
    `rows` tells whether there was nothing to look at, or too little to look with.
    """
    effects = list(effects)
    if not effects:
        if rows >= MIN_CHECKED_ROWS:
            return Check(name, True, 0.0, 0.0, "There was nothing to check.")
        effects = [Effect(0.0, np.inf, 0.1, "there are too few rows to check")]
    critical = critical_value(len(effects))

    def excess(effect: Effect) -> float:
        return (abs(effect.size) - critical * effect.error) / effect.limit

    over = [effect for effect in effects if abs(effect.size) > effect.limit]
    worst = max(over, key=excess) if over else max(effects, key=lambda x: abs(x.size) / x.limit)
    outcome = "too little data"
    finding = sentence(worst.words)
    if excess(worst) > 1:
        outcome = "failed"
    elif over:
        finding += " That is over the limit, but may be chance."
    elif not all(effect.error > effect.limit for effect in effects):
        outcome = "passed"
        finding = f"At worst, {worst.words}."
    elif np.isfinite(worst.error):
        finding += " Even a flaw of twice the limit could be missed."
    return Check.of(name, outcome, worst.size, worst.limit, finding, advice, vital=vital)


def by_group(data: Trajectories, person: Any = ...) -> list[tuple[Any, np.ndarray]]:
    """The name of each group that has rows, and a mask of those rows.

    `person` says whose each row is. By default there is a row for each person.
    """
    world = data.world[person]
    return [(data.schema.world_names[group], world == group) for group in np.unique(world)]


def informative(labels: tuple) -> list[tuple[int, Any]]:
    """The answers whose shares are checked, with their positions. Of two, one's share says all."""
    return list(enumerate(labels))[1 if len(labels) == 2 else 0 :]
