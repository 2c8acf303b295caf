"""Exceptions: recorded actions that the conditions did not allow. They are part of the logged care.

The action's mechanism describes the choice among the allowed actions. Beside it, each group has its
own rate of each action among the decisions at which that was barred.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import stats

from causalrl.data import Trajectories
from causalrl.inference.fit import Fit

_MOST_POOLED = 0.5
_POOLED_BY_P = 4  # At p = 0.05 a fifth of the draws are pooled, so the lower end shows no gap.


def exceptions_of(data: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    """How many recorded decisions surely barred an action, and at how many of those it was taken:
    both (person, action)."""
    taken = data.taken
    barred = ~data.allowed(unknown=True) & (data.attended & ~np.isnan(taken))[..., None]
    made = barred & (taken[..., None] == np.arange(len(data.schema.actions)))
    return barred.sum(1), made.sum(1)


def _rates(
    data: Trajectories, barred: np.ndarray, made: np.ndarray, draws: int, rng: np.random.Generator
) -> np.ndarray:
    """One action's rate of exceptions, (draw, world), from each person's counts.

    It is a beta posterior on the effective number of decisions, as one person's are alike.
    """

    def by_group(values: np.ndarray) -> np.ndarray:
        return np.bincount(data.world, values, data.schema.worlds)

    mass = data.mass
    total = by_group(mass * barred)
    rates = by_group(mass * made) / total.clip(min=1e-300)
    pooled = float(np.clip(total @ rates / total.sum(), 1e-6, 1 - 1e-6))
    # The correlation within a person, from the spread of their counts (Kish 1965).
    variance = (rates * (1 - rates))[data.world]
    excess = (made - barred * rates[data.world]) ** 2 - barred * variance
    most = (barred * (barred - 1)) @ variance
    alike = np.clip(excess.sum() / most, 0, 1) if most > 0 else 1.0
    sizes = total**2 / by_group(mass**2 * barred * (1 + alike * (barred - 1))).clip(min=1e-300)
    own = rng.beta(sizes * rates + pooled, sizes * (1 - rates) + 1 - pooled, (draws, len(sizes)))
    common = rng.beta(sizes.sum() * pooled + 0.5, sizes.sum() * (1 - pooled) + 0.5, (draws, 1))
    statistic = sizes @ (rates - np.average(rates, weights=sizes)) ** 2 / (pooled * (1 - pooled))
    p_value = stats.chi2.sf(statistic, max(np.count_nonzero(total) - 1, 1))
    no_gap = rng.random((draws, 1)) < min(_POOLED_BY_P * p_value, _MOST_POOLED)
    return np.where(no_gap, common, own)


def with_exceptions(fit: Fit, data: Trajectories, rng: np.random.Generator) -> Fit:
    """The fit, with a care that makes exceptions as these records do. It is itself if none do."""
    if not data.schema.allowed:
        return fit
    barred, made = exceptions_of(data)
    if not made.any():
        return fit
    rates = np.zeros((len(fit.audited), data.schema.worlds, len(data.schema.actions)))
    for action in np.flatnonzero(made.any(0)):
        rates[..., action] = _rates(data, barred[:, action], made[:, action], len(rates), rng)
    draws = replace(fit.audited, exceptions=rates)
    centre = replace(fit.centre, exceptions=rates.mean(0, keepdims=True))
    return replace(fit, draws=draws, centre=centre)
