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
from scipy import special

from causalrl.constants.priors import MIN_BOOTSTRAP_CONCENTRATION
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
