"""The derivatives of a `Flexible` distribution's rows, in closed form.

With e = (warped position - location) / scale and r = e * width + middle, the score is z = sinh(a)
for a = power * asinh(r) - skew. So dz = √(1 + z²) da, and the rest is the chain rule.
"""

import math

import numpy as np

from causalrl.kernels.jit import BLOCK, Array3, IntMatrix, Matrix, Vector, helper, kernel
from causalrl.kernels.maths import asinh, copy, exp, index
from causalrl.kernels.normal import HALF_LOG_TAU
from causalrl.mechanisms.regression.kernels.latent import (
    BOTTOM,
    ENDS,
    ERROR,
    KNOTS,
    MAX_LOG_SCALE,
    MIDDLE,
    PARTS,
    PIECE,
    POINTS,
    POSITION,
    POWER,
    REST,
    SCALE,
    SCORE,
    SHAPES,
    STRETCHED,
    TOP,
    WIDTH,
    Batch,
    Law,
    log_densities,
    transform,
)

_CAPPED = math.exp(MAX_LOG_SCALE)


@helper
def _slopes(batch: Batch, side: int, out: Array3) -> None:
    """Slopes by the linear predictors of location, scale, skew and tail, as (2, part, row): first
    those of one end's normal score, and then those of the rest of its log density."""
    law, _, parts, ends, count = batch
    error = ends[ERROR + side]
    scale = parts[SCALE]
    of_score = out[0]
    of_rest = out[1]
    for i in range(count):
        of_score[0, i] = -1 / scale[i]
        of_rest[0, i] = 0.0
    for i in range(count):
        of_rest[1, i] = -1 - law.floor * of_score[0, i] if scale[i] < _CAPPED else 0.0
        of_score[1, i] = of_rest[1, i] * error[i]
    if not law.shaped:
        return
    angle = of_score[3]
    for i in range(count):
        angle[i] = asinh(error[i] * parts[WIDTH, i] + parts[MIDDLE, i])
    for i in range(count):
        power = parts[POWER, i]
        width = parts[WIDTH, i]
        e = error[i]
        z = ends[SCORE + side, i]
        raw = e * width + parts[MIDDLE, i]
        steep = math.sqrt(1 + z * z)
        flat = 1 / (1 + raw * raw)
        along = steep * power * math.sqrt(flat)
        of_raw = (
            of_score[0, i] * width,
            of_score[1, i] * width,
            parts[7, i] + e * parts[8, i],
            parts[10, i] + e * parts[11, i],
        )
        direct = 0.0, 0.0, -steep * parts[6, i], steep * angle[i] * parts[9, i]
        beside = 0.0, of_rest[1, i], parts[8, i] / width, parts[11, i] / width + parts[9, i] / power
        up = z / (1 + z * z)
        for k in range(4):
            of_score[k, i] = along * of_raw[k] + direct[k]
            of_rest[k, i] = up * of_score[k, i] - raw * flat * of_raw[k] + beside[k]


@helper
def _density_slopes(ends: Matrix, side: int, density: Vector, out: Vector, count: int) -> None:
    """The log density's slopes by one of the pair."""
    score = ends[SCORE + side]
    for i in range(count):
        out[i] = exp(-0.5 * score[i] * score[i] - HALF_LOG_TAU - density[i])
    for i in range(count):
        # Products of what is all but zero would be subnormal, and slow.
        height = 0.0 if out[i] < 1e-100 else (1.0 - 2 * side) * out[i]
        out[i] = height if ends[STRETCHED, i] else 1.0 if side else -score[i]


@kernel
def linearise(
    law: Law,
    warp: Matrix,
    predictors: Matrix,
    values: Vector,
    out: Matrix,
    slopes: Array3,
    pieces: IntMatrix,
) -> None:
    """Each row's log density as a function of a pair: (score, rest), or a stretch's (upper, lower).

    `out` gets the density, whether the row is a stretch, the pair, the density's slopes by the
    pair and, with a warp, how far along their `pieces` the two positions lie. `slopes` gets the
    pair's, (2, part, row), for as many parts as it has room. With none, the density is all.
    """
    parts = np.empty((PARTS, BLOCK))
    ends = np.empty((ENDS, BLOCK))
    shapes = np.full((SHAPES, PARTS), np.nan)
    by_side = np.empty((2, 2, 4, BLOCK))
    stretched = ends[STRETCHED]
    for first in range(0, len(values), BLOCK):
        count = min(BLOCK, len(values) - first)
        batch = Batch(law, warp, parts, ends, count)
        density = out[0, first:]
        for k in range(len(predictors)):
            copy(predictors[k, first:], parts[k], count)
        transform(batch, shapes)
        log_densities(batch, values[first:], density)
        if not slopes.size:
            continue
        copy(stretched, out[1, first:], count)
        for side in range(2):
            pair = out[2 + side, first:]
            is_open = ends[BOTTOM if side else TOP]
            score = ends[SCORE + side]
            other = ends[REST if side else SCORE]
            for i in range(count):
                pair[i] = score[i] if stretched[i] else other[i]
            _density_slopes(ends, side, density, out[4 + side, first:], count)
            if side == 0 or law.kind != POINTS:
                _slopes(batch, side, by_side[side])
            for k in range(slopes.shape[1]):
                row = slopes[side, k, first:]
                of_end = by_side[side, 0, k]
                of_point = by_side[0, side, k]
                for i in range(count):
                    slope = of_end[i] if stretched[i] else of_point[i]
                    row[i] = 0.0 if is_open[i] else slope
            if warp.size:
                for i in range(count):
                    piece = index(ends[PIECE + side, i])
                    pieces[side, first + i] = piece
                    out[6 + side, first + i] = ends[POSITION + side, i] - warp[KNOTS, piece]
