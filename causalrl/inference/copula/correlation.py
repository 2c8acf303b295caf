"""The posterior of a correlation matrix that may differ between groups.

A matrix is written as the partial correlation of each pair given the states listed before both
(Lewandowski, Kurowicka and Joe 2009). These vary freely, and their Fisher transforms are close to
independent normals. A pair's differences between groups are averaged over, as any effect of an
attribute is: they may be zero, and are more likely so the more pairs there are.
"""

from __future__ import annotations

import numpy as np
import torch
from scipy import special, stats
from torch.distributions import CorrCholeskyTransform

from causalrl.constants.checks import CORRELATION_TEST_MULTIPLIER, NEGLIGIBLE_CORRELATION_GAP
from causalrl.constants.priors import TYPICAL_CORRELATION_GAP
from causalrl.constants.work import CORRELATION_MEAN_DRAWS
from causalrl.inference.effects.averaging import Slab, case_prior
from causalrl.inference.effects.no_effect import without_effect
from causalrl.mechanisms.regression.terms import contrast

_CHOLESKY = CorrCholeskyTransform()
"""From the pairs' Fisher transforms, row by row below the diagonal, to the matrix's root."""


def _by_group(
    values: np.ndarray, rows: np.ndarray, pairs: int, count: int, rng: np.random.Generator
) -> np.ndarray | None:
    """Draws of one pair's transform, (draw, group), or None if the groups seem alike.

    `values` are the groups' estimates, and `rows` their precisions. The prior odds that they
    differ are 1 to 1 + `pairs`.
    """
    groups = np.count_nonzero(rows)
    if groups < 2:
        return None
    overall = np.average(values, weights=rows)
    statistic = rows @ (values - overall) ** 2
    log_odds_against = np.log1p(pairs)
    threshold = special.logit(NEGLIGIBLE_CORRELATION_GAP) + log_odds_against
    # No prior's Bayes factor exceeds the best fit's likelihood ratio, which settles most pairs.
    if statistic / 2 < threshold:
        return None
    coding = contrast(len(rows))
    centred = coding - np.average(coding, 0, rows)  # So the common level is a matter apart.
    slab = Slab(centred.T * rows @ centred, TYPICAL_CORRELATION_GAP, coding)
    score = rows * (values - overall) @ centred
    factors = slab.factor(score)
    prior = case_prior(len(factors))
    if special.logsumexp(factors + prior) < threshold:
        return None
    probabilities = special.softmax(prior + np.logaddexp(log_odds_against, factors))
    cases = rng.choice(len(prior), count, p=probabilities)
    _, weights = slab.draw(np.tile(score, (count, 1)), np.full(count, 1 / (2 + pairs)), cases, rng)
    p_value = stats.chi2.sf(statistic, groups - 1)
    weights[without_effect(count, CORRELATION_TEST_MULTIPLIER * pairs * p_value)] = 0
    return overall + weights @ centred.T


def posterior(
    estimates: np.ndarray, groups: list[np.ndarray], count: int, rng: np.random.Generator
) -> np.ndarray:
    """The posterior mean and then so many draws: (1 + draw, world, state, state).

    `estimates`, (1 + world, 2, state, state), holds for everyone, and then for any worlds, the
    correlations and the number of fully observed rows that each is worth. For each state, `groups`
    numbers the worlds among which its correlation with the earlier states may differ. If none does,
    the axis of worlds has length one.
    """
    size = len(groups)
    later, earlier = np.tril_indices(size, -1)
    roots = torch.from_numpy(np.linalg.cholesky(estimates[:, 0]))
    values = _CHOLESKY.inv(roots).numpy()
    rows = estimates[:, 1, later, earlier]
    fisher = np.tile(values[0], (1 + count, 1, 1))
    for pair, state in enumerate(later if len(estimates) > 1 else ()):
        group = groups[state]
        totals = np.bincount(group, rows[1:, pair])
        means = np.bincount(group, values[1:, pair] * rows[1:, pair]) / totals.clip(1e-9)
        drawn = _by_group(means, totals, len(later), count + CORRELATION_MEAN_DRAWS, rng)
        if drawn is not None:
            if fisher.shape[1] == 1:
                fisher = fisher.repeat(len(group), 1)
            fisher[..., pair] = np.vstack([drawn.mean(0), drawn[:count]])[:, group]
    errors = np.where(rows[0], (rows[0] + 4) ** -0.5, 0)  # With no rows, the estimate stays put.
    fisher[1:] += errors * rng.standard_normal((count, 1, size, size))[..., later, earlier]
    roots = _CHOLESKY(torch.from_numpy(fisher.clip(-5, 5)))
    return (1 - 1e-6) * (roots @ roots.mT).numpy() + 1e-6 * np.eye(size)
