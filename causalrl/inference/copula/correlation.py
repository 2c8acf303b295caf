"""The posterior of a correlation matrix that may differ between groups.

A matrix is written as the partial correlation of each pair given the states listed before both
(Lewandowski, Kurowicka and Joe 2009). These vary freely, and their Fisher transforms are close to
independent normals. A pair's differences between groups are averaged over, as any effect of an
attribute is: they may be zero, and are more likely so the more pairs there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special, stats

from causalrl.inference.effects.averaging import Slab, case_prior
from causalrl.inference.effects.no_effect import without_effect
from causalrl.mechanisms.regression.terms import contrast

_TYPICAL, _NEGLIGIBLE, _FOR_THE_MEAN = 0.2, 0.15, 400
_TESTS = 10  # Each of the two copulas gets a tenth of the level at which "no effect" is rejected.


@dataclass(frozen=True)
class Correlation:
    """An estimate, and for each pair the number of fully observed rows that it is worth."""

    matrix: np.ndarray
    rows: np.ndarray

    @cached_property
    def fisher(self) -> np.ndarray:
        """Below the diagonal, the Fisher transforms of the partial correlations."""
        root = np.linalg.cholesky(self.matrix)
        left = 1 - np.cumsum(root**2, 1) + root**2
        return np.arctanh(np.tril(root / np.sqrt(left.clip(min=1e-12)), -1).clip(-0.9999, 0.9999))


def _matrices(fisher: np.ndarray) -> np.ndarray:
    partial, one = np.tanh(np.tril(fisher, -1).clip(-5, 5)), np.eye(fisher.shape[-1])
    left = np.cumprod(1 - partial**2, -1) / (1 - partial**2)
    root = (partial + one) * np.sqrt(left)
    return (1 - 1e-6) * root @ root.swapaxes(-1, -2) + 1e-6 * one


def _by_group(
    values: np.ndarray, rows: np.ndarray, pairs: int, count: int, rng: np.random.Generator
) -> np.ndarray | None:
    """Draws of one pair's transform in each group, or None if the groups seem alike."""
    if (rows > 0).sum() < 2:
        return None
    coding, overall = contrast(len(rows)), rows @ values / rows.sum()
    chance = 1 / (2 + pairs)
    # No prior's Bayes factor exceeds the best fit's likelihood ratio, which settles most pairs.
    if special.expit(special.logit(chance) + rows @ (values - overall) ** 2 / 2) < _NEGLIGIBLE:
        return None
    coding = coding - np.average(coding, 0, rows)  # So the common level is a matter apart.
    slab = Slab(coding.T * rows @ coding, _TYPICAL, contrast(len(rows)))
    pull = rows * (values - overall) @ coding
    factors = slab.factor(pull) + case_prior(len(slab.shares))
    if special.expit(special.logit(chance) + special.logsumexp(factors)) < _NEGLIGIBLE:
        return None
    odds = np.logaddexp(np.log1p(-chance) + case_prior(len(factors)), np.log(chance) + factors)
    cases = rng.choice(len(odds), count, p=special.softmax(odds))
    weights = slab.draw(np.tile(pull, (count, 1)), np.full(count, chance), cases, rng)[1]
    p_value = stats.chi2.sf(rows @ (values - overall) ** 2, (rows > 0).sum() - 1)
    weights[without_effect(count, _TESTS * pairs * p_value)] = 0
    return overall + weights @ coding.T


def posterior(
    pooled: Correlation,
    own: Sequence[Correlation],
    groups: Sequence[np.ndarray],
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The centre and so many draws, each (draw, world, state, state).

    `own` holds each world's estimate. For each state, `groups` numbers the worlds among which its
    correlation with the earlier states may differ.
    """
    size, differing = len(pooled.matrix), {}
    for later, earlier in np.transpose(np.tril_indices(size * bool(own), -1)).tolist():
        values, rows = np.array([(x.fisher[later, earlier], x.rows[later, earlier]) for x in own]).T
        sums, totals = (np.bincount(groups[later], x) for x in (values * rows, rows))
        means, pairs = sums / totals.clip(min=1e-9), size * (size - 1) // 2
        if (drawn := _by_group(means, totals, pairs, count + _FOR_THE_MEAN, rng)) is not None:
            differing[later, earlier] = drawn[:, groups[later]]
    fisher = np.tile(pooled.fisher, (1 + count, len(own) if differing else 1, 1, 1))
    for (later, earlier), drawn in differing.items():
        fisher[:, :, later, earlier] = np.vstack([drawn.mean(0), drawn[:count]])
    errors = np.where(pooled.rows > 0, (pooled.rows + 4) ** -0.5, 0)
    fisher[1:] += errors * rng.standard_normal((count, 1, size, size))
    return _matrices(fisher[:1]), _matrices(fisher[1:])
