"""The most valuable policy within a limit, among some candidates and their dilutions.

The best policy under a constraint is a mixture of policies (Altman 1999). Mixing in the one that is
fallen back on scales both a candidate's unfairness and its gain, so any limit can be met exactly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from causalrl.data import Trajectories
from causalrl.evaluation.deployed import deployed, values
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.logged import logged
from causalrl.evaluation.plan import Plan
from causalrl.model.model import Draws
from causalrl.qlearning.greedy import Greedy
from causalrl.training.candidates import PolicySearch, spread_over

RANKING_DRAWS = 50
_LEAST_KEPT = 0.02  # With less of a candidate than this, a mixture is not worth the trouble.


@dataclass(frozen=True, eq=False)
class Validation:
    """Measures candidates under some of each model's draws."""

    models: Sequence[tuple[Draws, Trajectories]]
    workshop: PolicySearch
    plan: Plan
    excusing: bool = False
    """Whether to leave out the unfairness that comes of eligibility."""

    def hear(self, policies: Sequence[Greedy]) -> list[Candidate]:
        passes = zip(*(logged(policies, *one, self.plan) for one in self.models), strict=True)
        return [
            Candidate(policy, [x.own if self.excusing else x.unfairness for x in found], self)
            for policy, found in zip(policies, passes, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A policy and its unfairness under each model. It is simulated only if need be."""

    policy: Greedy
    on_record: list[Estimate]
    validation: Validation

    @cached_property
    def in_use(self) -> list[Estimate]:
        validation = self.validation
        # Noise from simulation widens a posterior's tails, but not its mean.
        plan = replace(
            validation.plan, effort=validation.plan.effort * (1 if validation.excusing else 3)
        )
        given = validation.workshop.goal, plan
        found = (deployed([self.policy], *one, *given, strict=True)[0] for one in validation.models)
        return [x.own if validation.excusing else x.unfairness for x in found]

    @cached_property
    def value(self) -> Estimate:
        """All candidates meet the same people and noise, so differences are precise."""
        (draws, data), workshop = self.validation.models[0], self.validation.workshop
        given = spread_over(draws, RANKING_DRAWS), data, workshop.goal, workshop.plan
        return values([self.policy], *given)[0][0]


Bound = Callable[[Candidate, str], float]
"""What is held to the limit, for a candidate's unfairness 'on_record' or 'in_use'."""


def best_within(
    candidates: Sequence[Candidate], fallback: Candidate, bound: Bound, limit: float
) -> tuple[Candidate, float]:
    """The candidate that gains most over the fallback once it is diluted, and how much is kept."""

    def kept(candidate: Candidate, kind: str) -> float:
        if (own := bound(candidate, kind)) <= limit:
            return 1.0
        least = bound(fallback, kind)
        share = (limit - least) / (own - least) if least < limit else 0.0
        return share if share >= _LEAST_KEPT else 0.0

    def gain(candidate: Candidate, share: float) -> float:
        return share and share * (candidate.value.mean - fallback.value.mean)

    best = fallback, 1.0
    for candidate in sorted(candidates, key=lambda x: -gain(x, kept(x, "on_record"))):
        if gain(candidate, share := kept(candidate, "on_record")) <= gain(*best):
            break
        share = min(share, kept(candidate, "in_use"))
        best = max(best, (candidate, share), key=lambda pair: gain(*pair))
    return best
