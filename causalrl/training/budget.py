"""The best policy within a budget, and its certificate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import stats

from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, warn
from causalrl.evaluation.checks.concentration import concentration
from causalrl.evaluation.checks.context import CheckContext
from causalrl.evaluation.deployed import deployed
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.logged import logged
from causalrl.inference.fit import Fit
from causalrl.model.model import Draws
from causalrl.policies.protocol import Certificate, Policy, answers
from causalrl.qlearning.greedy import Greedy
from causalrl.training.candidates import PolicySearch
from causalrl.training.validation import Candidate, Validation, best_within

_SURE = 0.95  # The confidence with which a certificate allows for its Monte Carlo error.
# Room below the limit, in standard deviations beyond what a normal posterior would need. The first
# is enough at the default probability for a posterior of any shape, by Cantelli's inequality.
_MARGINS = (4.0, 1.2, 0.5, 0.1, -0.3)


def choosing(draws: Draws) -> Draws:
    """A quarter of the draws make and choose the candidates, and the rest certify one."""
    return draws.take(slice(0, None, 4))


def certifying(draws: Draws) -> Draws:
    return draws.take(np.flatnonzero(np.arange(len(draws)) % 4))


def least_chance(within: int, draws: int) -> float:
    """The lower confidence limit of a probability (Clopper and Pearson 1934)."""
    return float(stats.beta.ppf(1 - _SURE, within, draws - within + 1)) if within else 0.0


@dataclass(frozen=True)
class Budget:
    limit: float
    required: float

    def needed(self, draws: int) -> int:
        """How many of so many draws must be within the limit, or all if even that is too few."""
        return int(min(stats.binom.ppf(_SURE, draws, self.required) + 1, draws))

    def chance(self, estimates: Sequence[Estimate]) -> float:
        return min(least_chance((x.draws <= self.limit).sum(), len(x.draws)) for x in estimates)

    def bound(self, estimates: Sequence[Estimate]) -> float:
        return max(float(np.sort(x.draws)[self.needed(len(x.draws)) - 1]) for x in estimates)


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


def _failed_checks(
    policy: Policy, fit: Fit, data: Trajectories, limit: float, workshop: PolicySearch
) -> str:
    draws, plan = choosing(fit.audited), workshop.plan
    (on_records,) = logged([policy], draws, data, plan)
    (in_use,) = deployed([policy], draws, data, workshop.goal, plan)
    chosen = answers(policy, data)[data.attended]
    checks = (
        *CheckContext.of(fit, data, plan.seed, ()).checks(policy, chosen, limit),
        concentration(policy, on_records, in_use, draws, data, plan, limit),
    )
    return " ".join(
        f"The check '{x.name}' {'failed' if x.outcome == 'failed' else 'had too little data'}. "
        f"{x.finding} {x.advice}".strip()
        for x in checks
        if not x.passed
    )


def _doubts(
    policy: Policy,
    models: Sequence[tuple[Fit, Trajectories]],
    budget: Budget,
    chance: float,
    workshop: PolicySearch,
) -> str:
    """Why the certificate cannot be given. It holds under every model, so one sound one will do."""
    if chance < budget.required:
        draws = int(np.ceil(4 / 3 * np.log(1 - _SURE) / np.log(budget.required))) + 1
        return (
            f"A probability of {budget.required:g} cannot be shown with fewer than {draws:,} draws."
        )
    first = _failed_checks(policy, *models[0], budget.limit, workshop)
    sound = first and any(
        not _failed_checks(policy, *x, budget.limit, workshop) for x in models[1:]
    )
    return "" if sound else first


def within_budget(
    candidates: Sequence[Greedy],
    models: Sequence[tuple[Fit, Trajectories]],
    budget: Budget,
    workshop: PolicySearch,
) -> Greedy:
    """The first candidate is the one to fall back on.

    The choice fixes a short list. That is certified from its safe end, and stops at the first
    failure, so a retry cannot fish for a pass (Angelopoulos et al. 2025).
    """
    plan, data = workshop.plan, workshop.data
    chooser = Validation([(choosing(fit.audited), own) for fit, own in models], workshop, plan)
    rest = [(certifying(fit.audited), own) for fit, own in models]
    validation, count = (
        Validation(rest, workshop, replace(plan, seed=plan.seed + 1)),
        len(rest[0][0]),
    )
    level = budget.needed(count) / (count + 1)
    fallback, *others = candidates
    blind = not any(fallback.weights) and not fallback.q_models[0].guard
    # Where actions are limited by conditions, even one for all differs between worlds.
    certain = blind and not data.schema.allowed
    chosen, chance, upper = fallback, 1.0, 0.0
    listed = _shortlist(chooser.hear(candidates), budget.limit, level)
    for place, (candidate, kept) in list(enumerate(listed))[certain:]:
        policy = workshop.diluted(candidate.policy, kept) if kept < 1 else candidate.policy
        (tried,) = validation.hear([policy])
        found = tried.on_record + tried.in_use
        if place and budget.bound(found) > budget.limit:
            break
        chosen, certain = policy, False
        chance, upper = budget.chance(found), budget.bound(found)
        if upper > budget.limit:
            break
    if upper > budget.limit and not (blind or any(fallback.weights)):  # The guard is too unfair.
        return within_budget([workshop.constant(guarded=False), *others], models, budget, workshop)
    if upper > budget.limit:
        cause = (
            "Which actions are allowed depends on the group, so that even the plainest"
            if data.schema.allowed
            else "Even the logged care, averaged over worlds,"
        )
        raise CausalRLError(
            f"No policy was found within a budget of {budget.limit:g}. {cause} has an unfairness "
            f"of up to {upper:.3f}. Raise the budget."
        )
    varies = np.ptp(answers(chosen, data)[data.attended], 0).max() > 1e-9
    trivial = not (varies and any(chosen.weights))
    if trivial and budget.limit < 1:
        warn(
            f"The best policy within a budget of {budget.limit:g} at probability "
            f"{budget.required:g} is a trivial one, which treats everyone alike. Raise the budget, "
            "or get more data."
        )
    doubts = (
        "" if certain or budget.limit == 1 else _doubts(chosen, models, budget, chance, workshop)
    )
    if doubts:
        chance, upper = np.nan, np.nan
        warn(f"The certificate is withheld, so the budget may not be met. {doubts}")
    promise = Certificate(budget.limit, budget.required, chance, upper, trivial, doubts)
    return replace(chosen, certificate=promise)
