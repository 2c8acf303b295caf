"""The best policy within a budget of unfairness, and its certificate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import stats

from causalrl.constants.checks import CERTIFICATE_CONFIDENCE
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, warn
from causalrl.evaluation.checks.concentration import concentration
from causalrl.evaluation.checks.context import CheckContext
from causalrl.evaluation.deployed import deployed
from causalrl.evaluation.logged import logged
from causalrl.inference.fit import Fit
from causalrl.policies.protocol import Certificate, answers
from causalrl.qlearning.greedy import Greedy
from causalrl.training.trainer import PolicySearch, certifying, choosing
from causalrl.training.validation import Candidate, Validation, best_within

_MARGINS = 4.0, 1.2, 0.5, 0.1, -0.3
"""Room below the limit, in standard deviations beyond what a normal posterior would need. The first
is enough at the default probability for a posterior of any shape, by Cantelli's inequality."""


@dataclass(frozen=True)
class Budget:
    """A limit on unfairness, and the probability with which it must hold under each model."""

    limit: float
    required: float
    models: Sequence[tuple[Fit, Trajectories]]

    def needed(self, draws: int) -> int:
        """How many of so many draws must be within the limit, or all if even that is too few."""
        return int(min(stats.binom.ppf(CERTIFICATE_CONFIDENCE, draws, self.required) + 1, draws))

    def probability(self, draws: np.ndarray) -> float:
        """The lower confidence limit of P(unfairness ≤ limit) (Clopper and Pearson 1934)."""
        within = np.sum(draws <= self.limit)
        least = stats.beta.ppf(1 - CERTIFICATE_CONFIDENCE, within, len(draws) - within + 1)
        return float(least if within else 0)

    def bound(self, draws: np.ndarray) -> float:
        """The least limit that these draws of unfairness would certify."""
        return float(np.sort(draws)[self.needed(len(draws)) - 1])


def _spreads_above(spreads: float, candidate: Candidate, kind: str) -> float:
    return max(x.mean + spreads * x.draws.std() for x in getattr(candidate, kind))


def _shortlist(
    candidates: Sequence[Candidate], limit: float, level: float
) -> list[tuple[Candidate, float]]:
    """The fallback, and then ever more valuable dilutions that are ever less sure to pass.

    A failure ends the list, so the order is by the risk of one (Laufer-Goldshtein et al. 2023).
    On so few draws, a mean and a spread tell that more steadily than a quantile would.
    """
    fallback, *others = candidates
    bounds = (partial(_spreads_above, stats.norm.ppf(level) + margin) for margin in _MARGINS)
    listed = (best_within(others, fallback, bound, limit) for bound in bounds)
    return list(dict.fromkeys([(fallback, 1.0), *listed]))


def _doubts(policy: Greedy, budget: Budget, search: PolicySearch) -> str:
    """The first model's failed checks, in words, unless some model passes them all.

    The certificate holds under every model, so one sound one will do.
    """
    plan = search.plan
    doubts = ""
    for fit, data in budget.models:
        draws = choosing(fit)
        (on_records,) = logged([policy], draws, data, plan)
        (in_use,) = deployed([policy], draws, data, search.goal, plan)
        chosen = answers(policy, data)[data.attended]
        checks = (
            *CheckContext.of(fit, data, plan.seed, ()).checks(policy, chosen, budget.limit),
            concentration(policy, on_records, in_use, draws, data, plan, budget.limit),
        )
        failures = [
            f"The check '{x.name}' {'failed' if x.outcome == 'failed' else 'had too little data'}. "
            f"{x.finding} {x.advice}".strip()
            for x in checks
            if not x.passed
        ]
        if not failures:
            return ""
        doubts = doubts or " ".join(failures)
    return doubts


def within_budget(candidates: Sequence[Greedy], budget: Budget, search: PolicySearch) -> Greedy:
    """The best dilution of a candidate that can be certified. The first is the fallback.

    Some draws fix a short list. The others certify it from its safe end, and stop at the first
    failure, so a retry cannot fish for a pass (Angelopoulos et al. 2025).
    """
    data = search.data
    limit = budget.limit
    chooser = Validation([(choosing(fit), x) for fit, x in budget.models], search, search.plan)
    plan = replace(search.plan, seed=search.seed + 1)
    certifier = Validation([(certifying(fit), x) for fit, x in budget.models], search, plan)
    count = len(certifier.models[0][0])
    shortlist = _shortlist(chooser.measure(*candidates), limit, budget.needed(count) / (count + 1))

    def certify(policy: Greedy) -> tuple[float, float]:
        """The probability that the policy is within the limit, and the bound on its unfairness."""
        (candidate,) = certifier.measure(policy)
        draws = [estimate.draws for estimate in candidate.logged + candidate.deployed]
        return min(map(budget.probability, draws)), max(map(budget.bound, draws))

    chosen, *others = candidates
    constant = chosen.is_constant
    guard = chosen.q_models[0].guard
    # Where actions are limited by conditions, even one for all differs between worlds.
    certain = constant and not guard and not data.schema.allowed
    probability, upper = (1.0, 0.0) if certain else certify(chosen)
    if upper > limit:
        if constant and guard:  # The support constraint itself is too unfair.
            return within_budget([search.fallback(), *others], budget, search)
        cause = (
            "Which actions are allowed depends on the group, so that even the plainest"
            if data.schema.allowed
            else "Even the logged care, averaged over worlds,"
        )
        raise CausalRLError(
            f"No policy was found within a budget of {limit:g}. {cause} has an unfairness "
            f"of up to {upper:.3f}. Raise the budget."
        )
    for candidate, kept in shortlist[1:]:
        policy = search.diluted(candidate.policy, kept)
        figures = certify(policy)
        if figures[1] > limit:
            break
        chosen = policy
        certain = False
        probability, upper = figures

    varies = np.ptp(answers(chosen, data)[data.attended], 0).max() > 1e-9
    trivial = chosen.is_constant or not varies
    if trivial and limit < 1:
        warn(
            f"The best policy within a budget of {limit:g} at probability {budget.required:g} is a "
            "trivial one, which treats everyone alike. Raise the budget, or get more data."
        )
    if certain or limit == 1:
        doubts = ""
    elif probability < budget.required:
        draws = math.ceil(4 / 3 * math.log(1 - CERTIFICATE_CONFIDENCE, budget.required)) + 1
        doubts = (
            f"A probability of {budget.required:g} cannot be shown with fewer than {draws:,} draws."
        )
    else:
        doubts = _doubts(chosen, budget, search)
    if doubts:
        probability = upper = np.nan
        warn(f"The certificate is withheld, so the budget may not be met. {doubts}")
    certificate = Certificate(limit, budget.required, probability, upper, trivial, doubts)
    return replace(chosen, certificate=certificate)
