"""The default policy: the most valuable whose own unfairness is within a limit, and the unaware
baseline's. Of those whose values cannot be told apart, it is the fairest."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from causalrl.errors import warn
from causalrl.model.model import Draws
from causalrl.qlearning.greedy import Greedy
from causalrl.training.candidates import PolicySearch, spread_over
from causalrl.training.validation import RANKING_DRAWS, Candidate, Validation, best_within

LIMIT = 0.10
_RESOLUTION = 0.002  # Simulation cannot rank two policies whose unfairness is closer than this.
_CLEAR = 0.8  # The probability of a gain from which two values are told apart.
_SHARES_OF_LIMIT = 0.95, 0.85, 0.7, 0.4  # The levels at which the search stops on its way down.
_AIM, _TRIES = 0.98, 3  # A dilution aims just short of the limit, and is then measured.


def _load(unaware: Candidate, candidate: Candidate, kind: str) -> float:
    """The posterior mean and twice its Monte Carlo error, as a share of the nearer limit."""
    (own,), (baseline,) = getattr(candidate, kind), getattr(unaware, kind)
    return max(
        (own.mean + 2 * own.mc_error) / LIMIT,
        (own.mean + 2 * (own - baseline).mc_error) / (baseline.mean + _RESOLUTION),
    )


def _qualifies(candidate: Candidate, unaware: Candidate) -> bool:
    return all(_load(unaware, candidate, kind) <= 1 for kind in ("on_record", "in_use"))


def _clearly_beats(one: Candidate, other: Candidate) -> bool:
    return bool(np.mean((one.value - other.value).draws > 0) >= _CLEAR)


def _most_valuable(
    candidates: Sequence[Candidate], constant: Candidate, unaware: Candidate
) -> list[Candidate]:
    """The best of their dilutions, if one qualifies."""
    validation = constant.validation
    for _ in range(_TRIES):
        best, kept = best_within(candidates, constant, partial(_load, unaware), _AIM)
        if kept == 1:
            break
        candidates = validation.hear([validation.workshop.diluted(best.policy, kept)])
        if _qualifies(candidates[0], unaware):
            return candidates
    return []


def _fairest_of_the_best(candidates: Sequence[Candidate], unaware: Candidate) -> Candidate | None:
    def unfairness(candidate: Candidate) -> float:
        return candidate.on_record[0].mean

    hopeful = [x for x in candidates if _load(unaware, x, "on_record") <= 1]
    ranked = sorted(hopeful, key=lambda x: -x.value.mean)
    if (best := next((x for x in ranked if _qualifies(x, unaware)), None)) is None:
        return None
    fairer = (x for x in ranked if unfairness(x) < unfairness(best) - _RESOLUTION)
    tied = sorted((x for x in fairer if not _clearly_beats(best, x)), key=unfairness)
    return next((x for x in tied if _qualifies(x, unaware)), best)


def default_policy(workshop: PolicySearch, draws: Draws) -> Greedy:
    """The `draws` judge the candidates. The workshop's own would flatter them a little."""
    models = [(spread_over(draws, RANKING_DRAWS), workshop.data)]
    validation = Validation(models, workshop, workshop.plan, excusing=True)
    simple = workshop.plain, workshop.constant(guarded=True), workshop.unaware
    plain, constant, unaware = validation.hear(simple)
    # The baseline stands in for the plain policy where too little of the group's effect shows.
    rivals = [plain if _qualifies(plain, unaware) else unaware, constant]
    chosen = _fairest_of_the_best(rivals, unaware)
    # Sampled worlds blur a Q function, so it may have missed a gain that is there.
    doubtful = not workshop.exact and not _clearly_beats(plain, constant)
    if not chosen or doubtful or _clearly_beats(plain, chosen) or _clearly_beats(constant, plain):
        limits = np.clip([unaware.on_record[0].mean, unaware.in_use[0].mean], _RESOLUTION, LIMIT)
        path = validation.hear(workshop.path([x * limits for x in _SHARES_OF_LIMIT], excusing=True))
        mixed = _most_valuable([plain, *path], constant, unaware)
        chosen = _fairest_of_the_best([*rivals, *path, *mixed], unaware)
    if chosen:
        return chosen.policy
    warn(
        f"No policy that keeps to the guard has an unfairness within {LIMIT:g}, so this one "
        "treats everyone alike, even where the records say nothing of its action. Pass a budget "
        "to allow more."
    )
    return workshop.constant(guarded=False)
