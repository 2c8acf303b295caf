"""Rows of a `Flexible` distribution: between values, their latent positions and their scores."""

import math
from typing import NamedTuple

import numpy as np

from causalrl.kernels.jit import Matrix, Vector, helper, inlined
from causalrl.kernels.maths import asinh, bucketize, clamp, copy, exp, index, log, logs, sinh
from causalrl.kernels.normal import HALF_LOG_TAU, log_masses

LINKS = "identity", "logit", "log", "softplus", "root"
_LOGIT, _LOG, _SOFTPLUS, _ROOT = range(1, 5)
POINTS, CENSORED, LISTED, COUNTS, ROUNDED = range(5)
"""The kinds of support. From `LISTED` on, every value is a stretch of the latent scale."""
OPEN = 40.0
"""So many SDs stand for an end that is open, and keep gradients finite."""
MAX_LOG_SCALE = 20.0
"""The cap on the scale's predictor, which keeps a wild step of the fit from overflowing."""

LOCATION, SCALE, SKEW, POWER, MIDDLE, WIDTH = range(6)
"""The rows of `Batch.parts`. Six more may hold the last four's slopes: see `_shape`."""
PARTS = 12
SHAPES = 256
"""How many pairs of skew and tail are remembered: see `transform`."""
KNOTS, HEIGHTS, SLOPES, LOG_SLOPES = range(4)
"""The rows of a warp's table."""
POSITION, PIECE, ERROR, SCORE = range(0, 8, 2)
BOTTOM, TOP, REST, STRETCHED, ENDS = range(8, 13)
"""The rows of `Batch.ends`. The first four are pairs, for a value's upper end and its lower one.

The error is the warped position's distance from the location, in scales. `BOTTOM` and `TOP` say
which ends are open, and the rest is the log density of a point but for -score² / 2.
"""


class Law(NamedTuple):
    """A `Family`, and which parts its regression has."""

    kind: int
    link: int
    scaled: bool
    shaped: bool
    marks: Matrix
    """For listed values, three rows: they, and above each the midpoint and the latent cut."""
    low: float
    high: float
    margin: float
    bend: float
    grid: float
    origin: float
    digits: float
    centre: float
    spread: float
    floor: float
    offset: float


class Batch(NamedTuple):
    """The distributions of some rows under one draw, with room to work on their values."""

    law: Law
    warp: Matrix
    """Its table, which has no columns if there is no warp."""
    parts: Matrix
    ends: Matrix
    size: int
    """How many rows there are."""


@helper
def _shape(skew: float, tail: float, out: Vector) -> None:
    """The skew, power, middle and width, and then the slopes of (skew, middle, width) by the
    skew's predictor and of (power, middle, width) by the tail's."""
    lean = math.tanh(skew)
    weight = math.tanh(tail)
    out[SKEW:] = 0.0
    out[SKEW] = skew = 1.5 * lean
    out[POWER] = power = math.exp(0.9 * weight)
    out[6] = 1.5 * (1 - lean * lean)
    out[9] = 0.9 * power * (1 - weight * weight)
    for side in range(-1, 2):
        angle = (math.asinh(1.5 * side) + skew) / power
        place, share = (WIDTH, side / 3) if side else (MIDDLE, 1.0)
        slope = share * math.cosh(angle) / power
        out[place] += share * math.sinh(angle)
        out[place + 3] += slope * out[6]
        out[place + 6] -= slope * angle * out[9]


@helper
def transform(batch: Batch, shapes: Matrix) -> None:
    """Turn the linear predictors of scale, skew and tail into as many parts as there is room for.

    Rows have few shapes among them, so each is kept in the hash table `shapes`, (SHAPES, PARTS),
    after the two predictors that gave it. That table starts as NaN.
    """
    law, _, parts, _, count = batch
    scale = parts[SCALE]
    if law.scaled:
        for i in range(count):
            scale[i] = law.floor + exp(clamp(scale[i], -math.inf, MAX_LOG_SCALE))
    else:
        scale[:count] = 1.0
    if not law.shaped:
        return
    for i in range(count):
        skew = parts[SKEW, i]
        tail = parts[POWER, i]
        key = abs(skew * 104729.0 + tail * 1299709.0)
        known = shapes[np.uint64(int(key) & (SHAPES - 1) if key < 1e18 else 0)]
        if known[0] != skew or known[1] != tail:
            known[0] = skew
            known[1] = tail
            _shape(skew, tail, known)
        for k in range(SKEW, len(parts)):
            parts[k, i] = known[k]


@inlined
def _rounded(law: Law, value: float) -> float:
    """The nearest grid point, as in `Family.rounded`."""
    nearest = np.rint((value - law.origin) / law.grid) * law.grid + law.origin
    return clamp(np.rint(nearest * law.digits) / law.digits, law.low, law.high)


@helper
def _link(law: Law, x: Vector, slope: Vector, count: int) -> None:
    """Apply the link in place, and give the log of its slope."""
    if law.link == _LOGIT:
        width = law.high - law.low
        for i in range(count):
            share = clamp(x[i] - law.low, law.margin, width - law.margin) / width
            x[i] = share / (1 - share)
            slope[i] = 1 / (width * share * (1 - share))
        logs(x, count)
        logs(slope, count)
    elif law.link == _LOG:
        for i in range(count):
            x[i] = log(clamp(x[i] + law.offset, law.margin, math.inf))
            slope[i] = -x[i]
    elif law.link == _SOFTPLUS:
        for i in range(count):
            x[i] = clamp(x[i], law.margin, math.inf)
            slope[i] = exp(-x[i] / law.bend)
        for i in range(count):
            near = x[i] < 0.01 * law.bend
            slope[i] = -1 / (math.expm1(-x[i] / law.bend) if near else slope[i] - 1)
        logs(slope, count)
        for i in range(count):
            x[i] -= law.bend * slope[i]


@helper
def _stretch(law: Law, values: Vector, ends: Matrix, count: int) -> None:
    """The latent positions of each value's ends, and which are open, as in `Family.stretch`."""
    end = ends[POSITION]
    start = ends[POSITION + 1]
    bottom = ends[BOTTOM]
    top = ends[TOP]
    if law.kind == LISTED:
        level = ends[PIECE]
        cuts = law.marks[2]
        last = len(cuts) - 1.0
        bucketize(values, law.marks[1, :-1], level, count)
        for i in range(count):
            start[i] = cuts[index(max(level[i] - 1, 0))]
            end[i] = cuts[index(min(level[i], last - 1))]
        for i in range(count):
            bottom[i] = level[i] == 0
            top[i] = level[i] == last
        return
    if law.kind == COUNTS:
        for i in range(count):
            whole = clamp(np.rint(values[i]), 0.0, math.inf)
            start[i] = math.sqrt(clamp(whole - 0.5, 0.0, math.inf))
            end[i] = math.sqrt(whole + 0.5)
            bottom[i] = whole == 0
            top[i] = 0.0
    elif law.kind == ROUNDED:
        for i in range(count):
            value = _rounded(law, values[i])
            start[i] = value - 0.5 * law.grid
            end[i] = value + 0.5 * law.grid
            bottom[i] = value <= law.low
            top[i] = value >= law.high
    else:
        low, high = (law.low, law.high) if law.kind == CENSORED else (math.nan, math.nan)
        for i in range(count):
            end[i] = clamp(values[i], low, high)
            ends[REST, i] = 0.0
            bottom[i] = values[i] <= low
            top[i] = values[i] >= high
        _link(law, end, ends[REST], count)
    for side in range(1 + (law.kind > CENSORED)):
        for i in range(count):
            ends[side, i] = (ends[side, i] - law.centre) / law.spread


@helper
def _scores(batch: Batch, side: int) -> None:
    """From the latent position of the upper end (side 0) or the lower one to its normal score."""
    law, warp, parts, ends, count = batch
    x = ends[POSITION + side]
    piece = ends[PIECE + side]
    error = ends[ERROR + side]
    score = ends[SCORE + side]
    if warp.size:
        bucketize(x, warp[KNOTS, 1:-1], piece, count)
        for i in range(count):
            k = index(piece[i])
            score[i] = warp[HEIGHTS, k] + warp[SLOPES, k] * (x[i] - warp[KNOTS, k])
        x = score
    for i in range(count):
        error[i] = (x[i] - parts[LOCATION, i]) / parts[SCALE, i]
    if law.shaped:
        for i in range(count):
            score[i] = asinh(error[i] * parts[WIDTH, i] + parts[MIDDLE, i])
        for i in range(count):
            score[i] = sinh(parts[POWER, i] * score[i] - parts[SKEW, i])
    else:
        copy(error, score, count)


@helper
def find_ends(batch: Batch, values: Vector) -> None:
    """The scores between which the noise gives each value, and the steps on the way to them."""
    law, _, _, ends, count = batch
    discrete = law.kind > CENSORED
    _stretch(law, values, ends, count)
    for side in range(1 + discrete):
        _scores(batch, side)
    if not discrete:
        for row in range(0, BOTTOM, 2):
            copy(ends[row], ends[row + 1], count)
    upper = ends[SCORE]
    lower = ends[SCORE + 1]
    for i in range(count):
        high = upper[i]
        low = lower[i]
        lower[i] = clamp(high, -math.inf, 0.0) - OPEN if ends[BOTTOM, i] else low
        upper[i] = clamp(low, 0.0, math.inf) + OPEN if ends[TOP, i] else high
    for i in range(count):
        ends[STRETCHED, i] = discrete + ends[BOTTOM, i] + ends[TOP, i]


@helper
def log_densities(batch: Batch, values: Vector, out: Vector) -> None:
    """The log density, or log probability, of each value. It leaves the batch's `ends` complete."""
    law, warp, parts, ends, count = batch
    find_ends(batch, values)
    score = ends[SCORE]
    rest = ends[REST]
    if law.kind <= CENSORED:
        for i in range(count):
            out[i] = 1 / (parts[SCALE, i] * law.spread)
        if law.shaped:
            for i in range(count):
                raw = ends[ERROR, i] * parts[WIDTH, i] + parts[MIDDLE, i]
                ratio = (1 + score[i] * score[i]) / (1 + raw * raw)
                out[i] *= parts[POWER, i] * parts[WIDTH, i] * math.sqrt(ratio)
        logs(out, count)
        if warp.size:
            for i in range(count):
                out[i] += warp[LOG_SLOPES, index(ends[PIECE, i])]
        for i in range(count):
            rest[i] += out[i] - HALF_LOG_TAU
    if law.kind != POINTS:
        log_masses(ends[SCORE + 1], score, out, count)
    if law.kind <= CENSORED:
        for i in range(count):
            out[i] = out[i] if ends[STRETCHED, i] else rest[i] - 0.5 * score[i] * score[i]


@helper
def _unlink(law: Law, x: Vector, spare: Vector, count: int) -> None:
    """Replace latent positions by values, as in `Family.value`."""
    if law.kind == LISTED:
        bucketize(x, law.marks[2, :-1], spare, count)
        for i in range(count):
            x[i] = law.marks[0, index(spare[i])] + 0 * x[i]  # A NaN gets through, to be reported.
        return
    for i in range(count):
        x[i] = x[i] * law.spread + law.centre
    if law.link == _LOGIT:
        for i in range(count):
            x[i] = law.low + (law.high - law.low) / (1 + exp(-clamp(x[i], -30.0, 30.0)))
    elif law.link == _LOG:
        for i in range(count):
            x[i] = exp(clamp(x[i], -600.0, 600.0)) - law.offset
    elif law.link == _SOFTPLUS:
        for i in range(count):
            spare[i] = exp(clamp(x[i] / law.bend, -600.0, math.inf))
        for i in range(count):
            whole = 1 + spare[i]
            # log1p: the second term puts back what adding 1 rounded away.
            soft = log(whole) + (spare[i] - (whole - 1)) / whole
            x[i] = x[i] if x[i] > 20 * law.bend else law.bend * soft
    elif law.kind == ROUNDED:
        for i in range(count):
            x[i] = _rounded(law, x[i])
    elif law.link == _ROOT:
        for i in range(count):
            x[i] = np.rint(clamp(x[i], 0.0, math.inf) ** 2)
    if law.kind == CENSORED:
        for i in range(count):
            x[i] = clamp(x[i], law.low, law.high)


@helper
def to_values(batch: Batch, x: Vector, spare: Vector) -> None:
    """Replace normal scores by the values that they give, as in `Flexible.quantile`."""
    law, warp, parts, _, count = batch
    if law.shaped:
        for i in range(count):
            x[i] = (asinh(x[i]) + parts[SKEW, i]) / parts[POWER, i]
        for i in range(count):
            x[i] = (sinh(x[i]) - parts[MIDDLE, i]) / parts[WIDTH, i]
    for i in range(count):
        x[i] = parts[LOCATION, i] + parts[SCALE, i] * x[i]
    if warp.size:
        bucketize(x, warp[HEIGHTS, 1:-1], spare, count)
        for i in range(count):
            k = index(spare[i])
            x[i] = warp[KNOTS, k] + (x[i] - warp[HEIGHTS, k]) / warp[SLOPES, k]
    _unlink(law, x, spare, count)
