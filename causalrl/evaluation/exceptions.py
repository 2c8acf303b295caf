"""Exceptions: recorded actions that the conditions did not allow.

They are part of the behaviour policy. The action's mechanism describes the choice among the allowed
actions. Beside it, each group has its own rate of each action among the decisions that barred it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import stats

from causalrl.constants.priors import MAX_POOLED_EXCEPTION_DRAWS, POOLED_EXCEPTION_DRAWS_PER_P
from causalrl.data import Trajectories
from causalrl.inference.fit import Fit


def exceptions_of(data: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    """How many recorded decisions surely barred an action, and at how many of those it was taken:
    both (person, action)."""
    taken = data.taken[..., None]
    barred = ~data.allowed(unknown=True) & data.attended[..., None] & ~np.isnan(taken)
    made = barred & (taken == np.arange(len(data.schema.actions)))
    return barred.sum(1), made.sum(1)


def _rates(
    data: Trajectories, barred: np.ndarray, made: np.ndarray, draws: int, rng: np.random.Generator
) -> np.ndarray:
    """One action's rate of exceptions, (draw, world), from each person's counts.

    It is a beta posterior on the effective number of decisions, which allows for the correlation
    within a person by the design effect (Kish 1965). Some draws give all groups one rate.
    """
    by_group = partial(np.bincount, data.world, minlength=data.schema.worlds)
    total = by_group(data.mass * barred)
    rates = by_group(data.mass * made) / total.clip(min=1e-300)
    pooled = np.average(rates, weights=total).clip(1e-6, 1 - 1e-6)
    own = rates[data.world]
    variance = barred * own * (1 - own)
    most = variance @ (barred - 1)
    excess = ((made - barred * own) ** 2 - variance).sum()
    correlation = np.clip(excess / most, 0, 1) if most > 0 else 1.0
    design_effect = 1 + correlation * (barred - 1)
    sizes = total**2 / by_group(data.mass**2 * barred * design_effect).clip(min=1e-300)
    apart = rng.beta(sizes * rates + pooled, sizes * (1 - rates) + 1 - pooled, (draws, len(sizes)))
    common = rng.beta(sizes.sum() * pooled + 0.5, sizes.sum() * (1 - pooled) + 0.5, (draws, 1))
    statistic = sizes @ (rates - np.average(rates, weights=sizes)) ** 2 / (pooled * (1 - pooled))
    p_value = stats.chi2.sf(statistic, max(np.count_nonzero(total) - 1, 1))
    share = min(POOLED_EXCEPTION_DRAWS_PER_P * p_value, MAX_POOLED_EXCEPTION_DRAWS)
    return np.where(rng.random((draws, 1)) < share, common, apart)


def with_exceptions(fit: Fit, data: Trajectories, rng: np.random.Generator) -> Fit:
    """The fit, with a behaviour policy that makes exceptions as these records do. If they make
    none, it is the very same fit."""
    if not data.schema.allowed:
        return fit
    barred, made = exceptions_of(data)
    if not made.any():
        return fit
    rates = np.zeros((*fit.audited.shares.shape, made.shape[1]))
    for action in np.flatnonzero(made.any(0)):
        rates[..., action] = _rates(data, barred[:, action], made[:, action], len(rates), rng)
    draws = replace(fit.audited, exceptions=rates)
    posterior_mean = replace(fit.posterior_mean, exceptions=rates.mean(0, keepdims=True))
    return replace(fit, draws=draws, posterior_mean=posterior_mean)
