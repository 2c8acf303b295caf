"""The Bayesian bootstrap (Rubin 1981) over people or sites, widened for few of them.

Under Dirichlet(alpha) weights, the mean of m units with sample variance s² has the variance
s² (m - 1) / m / (m alpha + 1). With t and z the 95% points of Student's t on m - 1 degrees of
freedom and of the normal, the 90% interval is as wide as the t interval if

    m alpha + 1 = (m - 1) (z / t)².

Units of unequal size tell as much as k = (Σ size)² / Σ size² equal ones (Kish 1965). Then t has
k - 1 degrees of freedom, and m - 1 on the right becomes m (k - 1) / k.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import sparse, special

from causalrl._runtime.slices import spans
from causalrl.constants.priors import MIN_BOOTSTRAP_CONCENTRATION
from causalrl.constants.work import MAX_RESAMPLED_WEIGHTS
from causalrl.data import Trajectories

_LEAST_WEIGHT = 1e-9
"""So that a group which only one site has keeps its people."""


def effective_size(weights: np.ndarray) -> np.ndarray:
    """Kish's effective sample size, (Σ w)² / Σ w², over the last axis. It is 0 without weight."""
    return weights.sum(-1) ** 2 / (weights**2).sum(-1).clip(min=1e-300)


def units_of(data: Trajectories) -> np.ndarray:
    """What is resampled, numbered from 0 for each person: the site if there are several."""
    if data.sites is None or not np.ptp(data.sites):
        return np.arange(len(data))
    return np.unique(data.sites, return_inverse=True)[1]


def bootstrap_weights(sizes: np.ndarray, resamples: int, rng: np.random.Generator) -> np.ndarray:
    """Dirichlet weights that are not yet scaled, (resample, unit), for units of these sizes."""
    effective = effective_size(sizes).clip(min=2)
    widening = special.stdtrit(effective - 1, 0.95) / special.ndtri(0.95)
    alpha = max((1 - 1 / effective) / widening**2 - 1 / len(sizes), MIN_BOOTSTRAP_CONCENTRATION)
    weights = rng.gamma(alpha, size=(resamples, len(sizes))).clip(min=1e-300)
    return (weights / weights.max(1, keepdims=True)).clip(min=_LEAST_WEIGHT)


def resampled_sums(
    data: Trajectories,
    table: np.ndarray,
    resamples: int,
    rng: np.random.Generator,
    members: np.ndarray | None = None,
) -> np.ndarray:
    """The sums of a table, (person, ...), as they are and then under each resampling of the people
    or sites: (1 + resample, ...). With `members`, (person, group), a group axis comes second."""
    units = units_of(data)
    sizes = np.bincount(units, data.mass)
    flat = table.reshape(len(data), -1)
    groups = np.ones((1, len(data)), bool) if members is None else members.T
    parts = []
    for rows in groups:
        own, place = np.unique(units[rows], return_inverse=True)
        adding = sparse.csr_array(
            (np.ones(len(place)), (place, range(len(place)))), (len(own), len(place))
        )
        parts.append((own, adding @ flat[rows]))
    sums = [[totals.sum(0, keepdims=True) for _, totals in parts]]
    for span in spans(resamples, MAX_RESAMPLED_WEIGHTS // len(sizes)):
        weights = bootstrap_weights(sizes, len(range(resamples)[span]), rng)
        weights *= sizes.sum() / (weights @ sizes)[:, None]
        sums.append([weights[:, own] @ totals for own, totals in parts])
    joined = np.concatenate(sums, 1).swapaxes(0, 1).reshape(-1, len(groups), *table.shape[1:])
    return joined[:, 0] if members is None else joined


def with_intervals(figures: np.ndarray, index: pd.Index) -> pd.DataFrame:
    """The records' own figures as the `mean`, with 90% intervals that hold them, from `figures`
    that are (1 + resample, row)."""
    own = figures[0]
    lower, upper = np.quantile(figures[1:], [0.05, 0.95], 0) if len(own) else (own, own)
    return pd.DataFrame(
        {"mean": own, "lower": lower.clip(max=own), "upper": upper.clip(own)}, index
    )
