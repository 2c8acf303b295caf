"""The derivatives of a `Flexible` distribution's rows, in closed form.

With e = (warped position - location) / scale and r = e * width + middle, the score is z = sinh(a)
for a = power * asinh(r) - skew. So dz = √(1 + z²) da, and the rest is the chain rule.
"""

from __future__ import annotations

import math

import numpy as np

from causalrl.kernels.jit import BLOCK, floats, helper, integers, kernel
from causalrl.kernels.maths import asinhs, exps, index
from causalrl.kernels.normal import HALF_LOG_TAU
from causalrl.mechanisms.regression.kernels.latent import (
    BOTTOM,
    ENDS,
    ERROR,
    KNOTS,
    LAW,
    MIDDLE,
    PARTS,
    PIECE,
    POINTS,
    POSITION,
    POWER,
    REST,
    SCALE,
    SCORE,
    STRETCHED,
    TOP,
    WIDTH,
    Law,
    find_ends,
    log_densities,
    no_shapes,
    settle,
)

_CAPPED = math.exp(20)


@helper
def _slopes(
    law: Law, parts: np.ndarray, ends: np.ndarray, side: int, out: np.ndarray, count: int
) -> None:
    """By the sums for location, scale, skew and tail: those of one end's score in `out[0]`, and
    those of the rest of its log density in `out[1]`."""
    error, score = ends[ERROR + side], ends[SCORE + side]
    scale, own = parts[SCALE], out[0]
    rest = out[1]
    for i in range(count):
        own[0, i], rest[0, i] = -1 / scale[i], 0.0
    for i in range(count):
        rest[1, i] = -1 - law.floor * own[0, i] if scale[i] < _CAPPED else 0.0
        own[1, i] = rest[1, i] * error[i]
    if not law.shaped:
        return
    angle = own[3]
    for i in range(count):
        angle[i] = error[i] * parts[WIDTH, i] + parts[MIDDLE, i]
    asinhs(angle, count)
    for i in range(count):
        power, width, e, z = parts[POWER, i], parts[WIDTH, i], error[i], score[i]
        raw, steep = e * width + parts[MIDDLE, i], math.sqrt(1 + z * z)
        flat = 1 / (1 + raw * raw)
        along, up, down = steep * power * math.sqrt(flat), z / (1 + z * z), raw * flat
        by_raw = (
            own[0, i] * width,
            own[1, i] * width,
            parts[7, i] + e * parts[8, i],
            parts[10, i] + e * parts[11, i],
        )
        direct = 0.0, 0.0, -steep * parts[6, i], steep * angle[i] * parts[9, i]
        beside = 0.0, rest[1, i], parts[8, i] / width, parts[11, i] / width + parts[9, i] / power
        for k in range(4):
            own[k, i] = along * by_raw[k] + direct[k]
            rest[k, i] = up * own[k, i] - down * by_raw[k] + beside[k]


@helper
def _pulls(ends: np.ndarray, side: int, density: np.ndarray, out: np.ndarray, count: int) -> None:
    """The density's slopes by one of the pair."""
    score, stretched, sign = ends[SCORE + side], ends[STRETCHED], 1.0 - 2 * side
    for i in range(count):
        out[i] = -0.5 * score[i] * score[i] - HALF_LOG_TAU - density[i]
    exps(out, count)
    for i in range(count):
        # Products of what is all but zero would be subnormal, and slow.
        height = 0.0 if out[i] < 1e-100 else sign * out[i]
        out[i] = height if stretched[i] else 1.0 if side else -score[i]


@kernel(LAW, floats(2), floats(2), floats(1), floats(2), floats(3), integers(2))
def linearise(
    law: Law,
    warp: np.ndarray,
    sums: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
    slopes: np.ndarray,
    pieces: np.ndarray,
) -> None:
    """Each row's log density as a function of a pair: (score, rest), or a stretch's (upper, lower).

    `out` gets the density, whether the row is a stretch, the pair, the density's slopes by the
    pair and, with a warp, how far along their `pieces` the two positions lie. `slopes` gets the
    pair's, (2, sum, row), for as many sums as it has room. With room for none, the density is all.
    """
    parts, ends, shapes = np.empty((PARTS, BLOCK)), np.empty((ENDS, BLOCK)), no_shapes()
    found, stretched = np.empty((2, 2, 4, BLOCK)), ends[STRETCHED]
    for first in range(0, len(values), BLOCK):
        count = min(BLOCK, len(values) - first)
        for k in range(len(sums)):
            own = sums[k, first:]
            for i in range(count):
                parts[k, i] = own[i]
        settle(law, parts, count, shapes)
        find_ends(law, warp, parts, values[first:], ends, count)
        log_densities(law, warp, parts, ends, out[0, first:], count)
        if not slopes.shape[1]:
            continue
        kinds = out[1, first:]
        for i in range(count):
            kinds[i] = stretched[i]
        for side in range(2):
            pair, opened = out[2 + side, first:], ends[BOTTOM if side else TOP]
            score, other = ends[SCORE + side], ends[REST if side else SCORE]
            for i in range(count):
                pair[i] = score[i] if stretched[i] else other[i]
            _pulls(ends, side, out[0, first:], out[4 + side, first:], count)
            _slopes(law, parts, ends, side, found[side], count * (side == 0 or law.kind != POINTS))
            for k in range(slopes.shape[1]):
                own, of_end = slopes[side, k, first:], found[side, 0, k]
                of_point = found[0, side, k]
                for i in range(count):
                    slope = of_end[i] if stretched[i] else of_point[i]
                    own[i] = 0.0 if opened[i] else slope
            for i in range(count if warp.shape[1] else 0):
                piece = index(ends[PIECE + side, i])
                pieces[side, first + i] = piece
                out[6 + side, first + i] = ends[POSITION + side, i] - warp[KNOTS, piece]
