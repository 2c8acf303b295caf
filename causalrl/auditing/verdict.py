"""The verdict: what the figures say of the tolerance, and what the checks let stand.

A pass needs every figure within the tolerance with the required probability, and no check in its
way. A fail needs one figure as surely beyond it. A failed check of the model casts doubt on that
too, unless the records show the failure without the model. A check of the coupling alone casts none
on a fail that the floor shows too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from causalrl.evaluation.checks.check import Check
from causalrl.evaluation.checks.compared import COMPARED_VALUES
from causalrl.evaluation.estimate import Estimate

Figures = dict[str, Estimate]
"""Unfairness by its kind: 'logged' and, for a policy, 'deployed'."""

ORDER_OF_STATES = "order of states"
"""The name of the one check that is only about the coupling."""

_OF_THE_ANSWERS = {"allowed actions", "blanks", COMPARED_VALUES}
"""Checks for answers that only look alike, so that they bear on a constant policy too."""

_ONLY_HIDING = {
    *_OF_THE_ANSWERS,
    "identities",
    "proxies",
    "record keeping",
    "steps and subgroups",
}
"""Checks for unfairness that the figures miss. Any other is a check of the model."""


class Ruling(NamedTuple):
    """A verdict, with its grounds."""

    verdict: str
    leaning: str
    """What the figures alone would give."""
    probabilities: dict[str, float]
    """The probability that each figure is within the tolerance."""
    probability: float
    """The least of those, which decides."""
    only_in_use: bool
    """Whether logged unfairness alone would lean otherwise."""
    remark: str
    """What the failed checks did to the verdict, where that needs saying."""
    any_coupling: bool
    """Whether it is a fail that does not rest on how noise is shared between worlds."""


class Standard(NamedTuple):
    """A tolerance, and the probability that a pass or a fail needs."""

    tolerance: float
    required: float

    def leaning(self, probability: float) -> str:
        """The verdict that this probability of being within gives, before any check."""
        if 1 - probability >= self.required - 1e-12:
            return "fail"
        return "pass" if probability >= self.required else "inconclusive"

    def probabilities(self, figures: Figures) -> dict[str, float]:
        """The probability that each figure is within the tolerance."""
        return {kind: figures[kind].probability_at_most(self.tolerance) for kind in figures}

    def ruling(
        self,
        figures: Figures,
        checks: Sequence[Check],
        evidence: Callable[[], str],
        alike: bool,
        floor: Callable[[], Estimate] | None,
    ) -> Ruling:
        """The ruling on these figures.

        `evidence` says how the records show a failure without the model, or nothing if they do
        not. `alike` says whether everyone got the same answer at each step. `floor` gives what no
        coupling takes logged unfairness below, if that is known.
        """
        probabilities = self.probabilities(figures)
        least = min(probabilities.values())
        verdict = leaning = self.leaning(least)
        on_records = self.leaning(probabilities["logged"])
        barring = {check.name for check in checks if not check.passed}
        doubts = {check.name for check in checks if check.outcome == "failed"} - _ONLY_HIDING
        if on_records == "fail":
            doubts.discard("overlap")  # Logged unfairness keeps to the recorded actions.
        floor_fails = (
            on_records == "fail"
            and floor is not None
            and self.leaning(floor().probability_at_most(self.tolerance)) == "fail"
        )
        if floor_fails:
            doubts.discard(ORDER_OF_STATES)
        remark = ""
        if leaning == "pass" and barring:
            if (
                not alike
                or barring & _OF_THE_ANSWERS
                or any(x.draws.any() for x in figures.values())
            ):
                verdict = "inconclusive"
            else:
                remark = (
                    "Everyone gets the same answer at each step, so what the checks found cannot "
                    "make that unfair. The pass stands."
                )
        elif leaning == "fail" and doubts:
            shown = evidence()
            if shown:
                remark = f"The fail stands despite the checks, as it needs no model: {shown}."
            else:
                verdict = "inconclusive"
                remark = (
                    "The figures would fail, but they rest on a model that failed a check, and the "
                    "records alone do not show the failure. So the verdict is inconclusive."
                )
        only_in_use = on_records != leaning
        any_coupling = floor_fails and verdict == "fail"
        return Ruling(verdict, leaning, probabilities, least, only_in_use, remark, any_coupling)
