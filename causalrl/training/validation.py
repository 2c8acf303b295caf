"""The most valuable policy within a limit, among some candidates and their dilutions.

The best policy under a constraint is a mixture of policies (Altman 1999). Mixing in the one that is
fallen back on scales both a candidate's unfairness and its gain, so any limit can be met exactly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from causalrl.constants.checks import MIN_DILUTED_SHARE
from causalrl.constants.work import RANKING_DRAWS
from causalrl.data import Trajectories
from causalrl.evaluation.deployed import deployed
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.logged import Logged, logged
from causalrl.evaluation.plan import Plan
from causalrl.model.model import Draws
from causalrl.qlearning.greedy import Greedy
from causalrl.training.trainer import PolicySearch, spread_over


def _at_any_value(unfairness: Estimate, on_records: Logged) -> Estimate:
    """Logged unfairness or, where it is more, that between the real and the compared worlds. A
    policy must not be fair only at the values of a numeric attribute that are compared."""
    eligibility = on_records.unfairness.draws - unfairness.draws
    from_real = on_records.from_real.draws - eligibility
    return replace(unfairness, draws=np.maximum(unfairness.draws, from_real))


@dataclass(frozen=True, eq=False)
class Validation:
    """Measures candidates under some of each model's draws."""

    models: Sequence[tuple[Draws, Trajectories]]
    search: PolicySearch
    plan: Plan
    excusing: bool = False
    """Whether to leave out the unfairness that comes of eligibility."""

    def unfairness(self, results: Sequence) -> list[Estimate]:
        """What counts of some logged or deployed passes' results."""
        return [result.own if self.excusing else result.unfairness for result in results]

    def measure(self, *policies: Greedy) -> list[Candidate]:
        """The policies as candidates, from one pass over each model's records."""
        passes = [logged(policies, draws, data, self.plan) for draws, data in self.models]
        return [
            Candidate(policy, list(map(_at_any_value, self.unfairness(results), results)), self)
            for policy, *results in zip(policies, *passes, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A policy and its unfairness under each model. It is simulated only if need be."""

    policy: Greedy
    logged: list[Estimate]
    validation: Validation

    @cached_property
    def deployed(self) -> list[Estimate]:
        validation = self.validation
        plan = validation.plan
        if not validation.excusing:  # A budget reads the tails, which simulation's noise widens.
            plan = replace(plan, effort=3 * plan.effort)
        results = [
            deployed([self.policy], draws, data, validation.search.goal, plan, strict=True)[0]
            for draws, data in validation.models
        ]
        return validation.unfairness(results)

    @cached_property
    def utility(self) -> Estimate:
        """The utility under the first model."""
        draws, _ = self.validation.models[0]
        return self.validation.search.utility(self.policy, spread_over(draws, RANKING_DRAWS))


def best_within(
    candidates: Sequence[Candidate],
    fallback: Candidate,
    bound: Callable[[Candidate, str], float],
    limit: float,
) -> tuple[Candidate, float]:
    """The candidate that gains most over the fallback once it is diluted, and how much is kept.

    `bound` gives what is held to the limit, for a candidate's 'logged' or 'deployed' unfairness.
    """

    def kept(candidate: Candidate, kind: str) -> float:
        undiluted = bound(candidate, kind)
        if undiluted <= limit:
            return 1.0
        least = bound(fallback, kind)
        share = (limit - least) / (undiluted - least) if least < limit else 0.0
        return share if share >= MIN_DILUTED_SHARE else 0.0

    def gain(dilution: tuple[Candidate, float]) -> float:
        candidate, share = dilution
        return share and share * (candidate.utility.mean - fallback.utility.mean)

    # Deployed unfairness is costly, and can only lower a gain, so the most hopeful come first.
    hopes = [(candidate, kept(candidate, "logged")) for candidate in candidates]
    best = fallback, 1.0
    for candidate, share in sorted(hopes, key=gain, reverse=True):
        if gain((candidate, share)) > gain(best):
            best = max(best, (candidate, min(share, kept(candidate, "deployed"))), key=gain)
    return best
