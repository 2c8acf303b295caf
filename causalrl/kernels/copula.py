"""Correlated normal noises: their copula's density, and a Gibbs sweep between their ends."""

from __future__ import annotations

import math

import numpy as np

from causalrl.kernels import normal
from causalrl.kernels.jit import BLOCK, floats, integers, kernel
from causalrl.kernels.maths import clamp


@kernel(floats(2), floats(2), floats(2), integers(1), floats(2), floats(2))
def redraw(
    precision: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    vague: np.ndarray,
    fresh: np.ndarray,
    noise: np.ndarray,
) -> None:
    """Draw each of the `vague` states' noise given the others', in place: (state, row)."""
    interval, work = np.empty((normal.INTERVAL, BLOCK)), np.empty((4, BLOCK))
    mean, low, high, drawn = work[0], work[1], work[2], work[3]
    for start in range(0, noise.shape[1], BLOCK):
        count = min(BLOCK, noise.shape[1] - start)
        for turn in range(len(vague)):
            k = vague[turn]
            own, bottom, top = noise[k, start:], lower[k, start:], upper[k, start:]
            for i in range(count):
                mean[i] = own[i]
            for j in range(len(noise)):
                other, slope = noise[j, start:], precision[k, j] / precision[k, k]
                for i in range(count):
                    mean[i] -= slope * other[i]
            sharp = math.sqrt(precision[k, k])
            for i in range(count):
                low[i], high[i] = (bottom[i] - mean[i]) * sharp, (top[i] - mean[i]) * sharp
            normal.intervals(low, high, interval, count)
            normal.between(interval, fresh[turn, start:], drawn, count)
            for i in range(count):
                value = clamp(mean[i] + drawn[i] / sharp, -5.0, 5.0)
                own[i] = value if top[i] - bottom[i] > 1e-9 else own[i]


@kernel(floats(4), integers(1), floats(3), floats(2))
def log_density(excess: np.ndarray, kind: np.ndarray, scores: np.ndarray, out: np.ndarray) -> None:
    """-z' E z / 2 for scores z, (state, chain, row), and a symmetric E for each chain and kind."""
    for chain in range(len(out)):
        own = excess[min(chain, len(excess) - 1)]
        for i in range(len(kind)):
            total = 0.0
            for j in range(len(scores)):
                inner = 0.5 * own[kind[i], j, j] * scores[j, chain, i]
                for k in range(j):
                    inner += own[kind[i], j, k] * scores[k, chain, i]
                total -= inner * scores[j, chain, i]
            out[chain, i] = total
