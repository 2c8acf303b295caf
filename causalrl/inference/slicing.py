"""Draws from a posterior that ends at a wall, where a normal would spill over."""

from __future__ import annotations

import numpy as np

from causalrl.inference.laplace import Normal
from causalrl.inference.objective import Objective

_WARMUP, _ROUNDS, _THIN = 30, 3, 3


def _slide(
    objective: Objective, point: np.ndarray, axis: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    level = objective.log_posterior(point) - rng.exponential()
    low = -rng.random()
    high = low + 1
    for _ in range(60):
        if objective.log_posterior(moved := point + (t := rng.uniform(low, high)) * axis) > level:
            return moved
        low, high = (t, high) if t < 0 else (low, t)
    return point


def slice_sample(
    objective: Objective, normal: Normal, draws: int, rng: np.random.Generator
) -> np.ndarray:
    """Slice sampling along one axis after another (Neal 2003), which needs no gradient.

    A move is uniform on {t: p(point + t axis) > u p(point)}, for uniform u, and is found by
    shrinking a bracket. The axes start as the normal's, and are then learnt from the warm-up.
    """
    point, axes = normal.mean, 6 * normal.root.T
    for length in (*[_WARMUP] * _ROUNDS, draws * _THIN):
        trail = []
        for _ in range(length):
            for axis in axes:
                point = _slide(objective, point, axis, rng)
            trail.append(point)
        variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(np.array(trail).T, bias=True)))
        if variances[0] > 1e-12 * variances[-1]:
            axes = 8 * (directions * np.sqrt(variances)).T
    return np.array(trail[::_THIN])
