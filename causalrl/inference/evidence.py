"""How much the data support a block of weights, and how hard to shrink it."""

from __future__ import annotations

import numpy as np

_MULTIPLES = np.geomspace(0.003, 30, 48)
_LOG_PRIOR = np.log(_MULTIPLES / (1 + _MULTIPLES**2))
_LOG_PRIOR -= np.logaddexp.reduce(_LOG_PRIOR)


def weigh(information: np.ndarray, pull: np.ndarray, typical: float) -> tuple[float, float]:
    """The log Bayes factor of a block against zero, and a prior scale for its weights.

    The likelihood is `pull @ w - w @ information @ w / 2`, with the other weights integrated
    out. The weights are N(0, τ²), and τ is half-Cauchy with scale `typical`. The scale returned
    shrinks as much as τ's posterior does on average. Unlike the mode of τ, it is never zero,
    so a doubtful effect keeps its uncertainty.
    """
    strengths, axes = np.linalg.eigh(information)
    kept = strengths > 1e-9 * max(strengths[-1], 1.0)
    variances = (typical * _MULTIPLES[:, None]) ** 2
    signal, pulls = variances * strengths[kept], (pull @ axes)[kept]
    log_weights = _LOG_PRIOR + (pulls**2 * variances / (1 + signal) - np.log1p(signal)).sum(1) / 2
    factor = float(np.logaddexp.reduce(log_weights))
    if not kept.any():
        return factor, typical
    freedom = (signal / (1 + signal)).sum(1)
    mean = np.exp(log_weights - factor) @ freedom
    return factor, typical * float(np.exp(np.interp(mean, freedom, np.log(_MULTIPLES))))
