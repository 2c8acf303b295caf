"""The verdict: what the figures say of the tolerance, and what the checks let stand.

A pass needs every figure within the tolerance with the required probability, and no check in its
way. A fail needs one figure as surely beyond it. A failed check of the model casts doubt on that
too, unless the records show the failure without the model.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from causalrl.evaluation.checks.check import Check
from causalrl.evaluation.estimate import Estimate

Figures = Mapping[str, Estimate]
"""Unfairness by its kind: 'logged' and, for a policy, 'deployed'."""

_ONLY_HIDING = frozenset(
    {
        "allowed actions",
        "blanks",
        "identities",
        "proxies",
        "record keeping",
        "steps and subgroups",
    }
)
"""Checks for unfairness that the figures miss. Any other is a check of the model."""

_OF_THE_ANSWERS = frozenset({"allowed actions", "blanks"})
"""Checks for answers that only look alike, so that they bear on a constant policy too."""


@dataclass(frozen=True)
class Standard:
    """A tolerance, and the probability that a pass or a fail needs."""

    tolerance: float
    required: float

    def probabilities(self, figures: Figures) -> dict[str, float]:
        """The probability that each figure is within the tolerance."""
        return {kind: x.probability_at_most(self.tolerance) for kind, x in figures.items()}

    def leaning(self, chance: float) -> str:
        """The verdict that this probability gives, before any check."""
        if 1 - chance >= self.required - 1e-12:
            return "fail"
        return "pass" if chance >= self.required else "inconclusive"


@dataclass(frozen=True)
class Ruling:
    """A verdict, with its grounds."""

    verdict: str
    leaning: str
    """What the figures alone would give."""
    probabilities: Mapping[str, float]
    """The probability that each figure is within the tolerance."""
    only_in_use: bool
    """Whether logged unfairness alone would lean otherwise."""
    remark: str = ""
    """What the failed checks did to the verdict, where that needs saying."""

    @property
    def figure(self) -> str:
        """The kind of unfairness that decided: the one least likely to be within."""
        return min(self.probabilities, key=self.probabilities.__getitem__)

    @property
    def probability(self) -> float:
        return self.probabilities[self.figure]


def _casts_doubt(check: Check, logged_fails: bool) -> bool:
    """Whether a check weakens a fail. Overlap is about actions that the records lack, and logged
    unfairness keeps to the recorded ones."""
    if check.name in _ONLY_HIDING or (check.name == "overlap" and logged_fails):
        return False
    return check.outcome == "failed"


def ruling(
    standard: Standard,
    figures: Figures,
    checks: Sequence[Check],
    evidence: Callable[[], str],
    *,
    alike: bool,
) -> Ruling:
    """`evidence` says how the records show a failure without the model, or nothing if they do not.
    `alike` says whether everyone got the same answer at each step."""
    probabilities = standard.probabilities(figures)
    leaning = standard.leaning(min(probabilities.values()))
    on_records = standard.leaning(probabilities["logged"])
    plain = Ruling(leaning, leaning, probabilities, only_in_use=on_records != leaning)
    barring = {check.name for check in checks if not check.passed}
    if leaning == "pass" and barring:
        constant = alike and not any(x.draws.any() for x in figures.values())
        if not constant or barring & _OF_THE_ANSWERS:
            return replace(plain, verdict="inconclusive")
        remark = (
            "Everyone gets the same answer at each step, so what the checks found cannot make "
            "that unfair. The pass stands."
        )
        return replace(plain, remark=remark)
    if leaning != "fail" or not any(_casts_doubt(check, on_records == "fail") for check in checks):
        return plain
    if shown := evidence():
        remark = f"The fail stands despite the checks, as it needs no model: {shown}."
        return replace(plain, remark=remark)
    remark = (
        "The figures would fail, but they rest on a model that failed a check, and the records "
        "alone do not show the failure. So the verdict is inconclusive."
    )
    return replace(plain, verdict="inconclusive", remark=remark)
