"""Correlated normal noises: their copula's density, and a Gibbs sweep between their ends."""

import math
from typing import Annotated

import numpy as np
from numba import types

from causalrl.kernels import normal
from causalrl.kernels.jit import BLOCK, Array3, IntVector, Matrix, kernel
from causalrl.kernels.maths import clamp, copy

Array4 = Annotated[np.ndarray, types.float64[:, :, :, ::1]]


@kernel
def redraw(
    precision: Matrix, lower: Matrix, upper: Matrix, states: IntVector, fresh: Matrix, noise: Matrix
) -> None:
    """One Gibbs sweep of a truncated normal: draw each of the `states`' noise given the others'.

    `noise` is changed in place. It and its ends are (state, row), and the standard normal `fresh`
    has a row for each of the `states`.
    """
    interval = np.empty((normal.INTERVAL, BLOCK))
    mean = np.empty(BLOCK)
    low = np.empty(BLOCK)
    high = np.empty(BLOCK)
    drawn = np.empty(BLOCK)
    for start in range(0, noise.shape[1], BLOCK):
        count = min(BLOCK, noise.shape[1] - start)
        for turn, k in enumerate(states):
            current = noise[k, start:]
            bottom = lower[k, start:]
            top = upper[k, start:]
            copy(current, mean, count)
            for j in range(len(noise)):
                other = noise[j, start:]
                slope = precision[k, j] / precision[k, k]
                for i in range(count):
                    mean[i] -= slope * other[i]
            sharpness = math.sqrt(precision[k, k])
            for i in range(count):
                low[i] = (bottom[i] - mean[i]) * sharpness
                high[i] = (top[i] - mean[i]) * sharpness
            normal.intervals(low, high, interval, count)
            normal.between(interval, fresh[turn, start:], drawn, count)
            for i in range(count):
                value = clamp(mean[i] + drawn[i] / sharpness, -5.0, 5.0)
                current[i] = value if top[i] - bottom[i] > 1e-9 else current[i]


@kernel
def log_density(excess: Array4, kind: IntVector, scores: Array3, out: Matrix) -> None:
    """-z' E z / 2 for scores z, (state, chain, row), and a symmetric E for each chain and kind."""
    for chain in range(len(out)):
        matrices = excess[min(chain, len(excess) - 1)]
        for i in range(len(kind)):
            total = 0.0
            for j in range(len(scores)):
                inner = 0.5 * matrices[kind[i], j, j] * scores[j, chain, i]
                for k in range(j):
                    inner += matrices[kind[i], j, k] * scores[k, chain, i]
                total -= inner * scores[j, chain, i]
            out[chain, i] = total
