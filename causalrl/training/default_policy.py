"""The default policy: the most valuable whose own unfairness is within a limit, and the unaware
baseline's. Of those whose values cannot be told apart, it is the fairest."""

from __future__ import annotations

import numpy as np

from causalrl.constants.checks import (
    CLEAR_GAIN_PROBABILITY,
    DEFAULT_UNFAIRNESS_LIMIT,
    UNFAIRNESS_RESOLUTION,
)
from causalrl.constants.work import DILUTION_TRIES, RANKING_DRAWS
from causalrl.errors import warn
from causalrl.qlearning.greedy import Greedy
from causalrl.training.search.paths import searched
from causalrl.training.trainer import PolicySearch, certifying, spread_over
from causalrl.training.validation import Candidate, Validation, best_within

_SHARES_OF_LIMIT = 0.95, 0.85, 0.7, 0.4
"""The levels at which the search stops on its way down."""

_AIM = 0.98
"""A dilution aims just short of the limit."""


def _clearly_beats(one: Candidate, other: Candidate) -> bool:
    return ((one.utility - other.utility).draws > 0).mean() >= CLEAR_GAIN_PROBABILITY


def _unfairness(candidate: Candidate) -> float:
    return candidate.logged[0].mean


def default_policy(search: PolicySearch) -> Greedy:
    """The plain policy, a baseline or a constant if one will do, and otherwise a searched one."""
    # The search's own draws would flatter its candidates a little, but of few, a mean needs all.
    draws = certifying(search.fit) if len(search.fit.audited) > 100 else search.fit.audited
    models = [(spread_over(draws, RANKING_DRAWS), search.data)]
    measure = Validation(models, search, search.plan, excusing=True).measure
    plain, constant, unaware = measure(search.plain, search.constant(guarded=True), search.unaware)

    def load(candidate: Candidate, kind: str) -> float:
        """The posterior mean and twice its Monte Carlo error, as a share of the nearer limit."""
        (own,) = getattr(candidate, kind)
        (baseline,) = getattr(unaware, kind)
        return max(
            (own.mean + 2 * own.mc_error) / DEFAULT_UNFAIRNESS_LIMIT,
            (own.mean + 2 * (own - baseline).mc_error) / (baseline.mean + UNFAIRNESS_RESOLUTION),
        )

    def qualifies(candidate: Candidate) -> bool:
        return load(candidate, "logged") <= 1 and load(candidate, "deployed") <= 1

    def fairest_of_the_best(candidates: list[Candidate]) -> Candidate | None:
        """Deployed unfairness is costly, so is measured in order, and only as far as need be."""
        hopeful = [x for x in candidates if load(x, "logged") <= 1]
        ranked = sorted(hopeful, key=lambda x: -x.utility.mean)
        for best in filter(qualifies, ranked):
            fairer = _unfairness(best) - UNFAIRNESS_RESOLUTION
            tied = [x for x in ranked if _unfairness(x) < fairer and not _clearly_beats(best, x)]
            return next(filter(qualifies, sorted(tied, key=_unfairness)), best)
        return None

    # The baseline stands in for the plain policy where too little of the group's effect shows.
    rivals = [plain if qualifies(plain) else unaware, constant]
    chosen = fairest_of_the_best(rivals)
    # Sampled worlds blur a Q function, so it may have missed a gain that is there.
    blurred = not search.exact and not _clearly_beats(plain, constant)
    if not chosen or blurred or _clearly_beats(plain, chosen) or _clearly_beats(constant, plain):
        baseline = _unfairness(unaware), unaware.deployed[0].mean
        limits = np.clip(baseline, UNFAIRNESS_RESOLUTION, DEFAULT_UNFAIRNESS_LIMIT)
        path = measure(
            *searched(search, np.outer(_SHARES_OF_LIMIT, limits), excusing=True).values()
        )
        rivals += path
        dilutable = [plain, *path]
        for _ in range(DILUTION_TRIES):
            best, kept = best_within(dilutable, constant, load, _AIM)
            if kept == 1:
                break
            dilutable = measure(search.diluted(best.policy, kept))
            if qualifies(*dilutable):
                rivals += dilutable
                break
        chosen = fairest_of_the_best(rivals)
    if chosen:
        return chosen.policy
    fallback = search.fallback()
    warn(
        f"No policy that keeps to the guard has an unfairness within {DEFAULT_UNFAIRNESS_LIMIT:g}, "
        "so this one treats everyone alike, even where the records say nothing of its action. Pass "
        "a budget to allow more."
    )
    return fallback
