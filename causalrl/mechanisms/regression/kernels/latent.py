"""Rows of a `Flexible` distribution: between values, their latent positions and their scores."""

from __future__ import annotations

import math
from typing import NamedTuple

import numba
import numpy as np

from causalrl.kernels.jit import helper, inlined, maker
from causalrl.kernels.maths import asinhs, clamp, exps, index, log1ps, logs, passed, sinhs
from causalrl.kernels.normal import HALF_LOG_TAU, log_masses

LINKS = "identity", "logit", "log", "softplus", "root"
_LOGIT, _LOG, _SOFTPLUS, _ROOT = range(1, 5)
POINTS, CENSORED, LISTED, COUNTS, ROUNDED = range(5)
OPEN = 40.0
"""So many SDs stand for an end that is open, and keep gradients finite."""

LOCATION, SCALE, SKEW, POWER, MIDDLE, WIDTH = range(6)
"""The rows of `parts`. Six more hold the last four's slopes: see `_shape`."""
PARTS, SHAPES = 12, 256
KNOTS, HEIGHTS, SLOPES, LOG_SLOPES = range(4)
"""The rows of a warp, which has no columns if there is none."""
POSITION, PIECE, ERROR, SCORE = range(0, 8, 2)
BOTTOM, TOP, REST, STRETCHED, ENDS = range(8, 13)
"""The rows of `ends`. The first four are pairs, for a value's upper end and then its lower one.

The error is the warped position's distance from the location, in scales. The next two say which
ends are open, and the rest is the log density of a point but for -score² / 2.
"""


class Law(NamedTuple):
    """A `Family`, and which parts its regression has."""

    kind: int
    link: int
    scaled: bool
    shaped: bool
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
    marks: np.ndarray
    """For listed values, three rows: they, and above each the midpoint and the latent cut."""


LAW = numba.typeof(Law(0, 0, False, False, *[0.0] * 11, np.zeros((3, 0))))  # type: ignore[call-arg, arg-type]


@helper
def _shape(skew: float, tail: float, out: np.ndarray) -> None:
    """The skew, power, middle and width, and then the slopes of (skew, middle, width) by the
    skew's sum and of (power, middle, width) by the tail's."""
    lean, weight = math.tanh(skew), math.tanh(tail)
    skew, power = 1.5 * lean, math.exp(0.9 * weight)
    for k in range(SKEW, PARTS):
        out[k] = 0.0
    out[SKEW], out[POWER] = skew, power
    out[6], out[9] = 1.5 * (1 - lean * lean), 0.9 * power * (1 - weight * weight)
    for side in range(-1, 2):
        angle = (math.asinh(1.5 * side) + skew) / power
        place, share = (WIDTH, side / 3) if side else (MIDDLE, 1.0)
        slope = share * math.cosh(angle) / power
        out[place] += share * math.sinh(angle)
        out[place + 3] += slope * out[6]
        out[place + 6] -= slope * angle * out[9]


@maker
def no_shapes() -> np.ndarray:
    shapes = np.empty((SHAPES, PARTS))
    for k in range(SHAPES):
        shapes[k, 0] = math.nan
    return shapes


@helper
def settle(law: Law, parts: np.ndarray, count: int, shapes: np.ndarray) -> None:
    """Turn the sums for scale, skew and tail into as many `parts` as there is room for.

    Rows have few shapes among them, so each is kept in `shapes` after the two sums that gave it.
    """
    scale, floor, scaled = parts[SCALE], law.floor, law.scaled
    for i in range(count):
        scale[i] = clamp(scale[i], -math.inf, 20.0)
    exps(scale, count if scaled else 0)
    for i in range(count):
        scale[i] = floor + scale[i] if scaled else 1.0
    for i in range(count if law.shaped else 0):
        skew, tail = parts[SKEW, i], parts[POWER, i]
        key = abs(skew * 104729.0 + tail * 1299709.0)
        known = shapes[np.uint64(int(key) & (SHAPES - 1) if key < 1e18 else 0)]
        if known[0] != skew or known[1] != tail:
            known[0], known[1] = skew, tail
            _shape(skew, tail, known)
        for k in range(SKEW, len(parts)):
            parts[k, i] = known[k]


@inlined
def _rounded(law: Law, value: float) -> float:
    nearest = np.rint((value - law.origin) / law.grid) * law.grid + law.origin
    return clamp(np.rint(nearest * law.digits) / law.digits, law.low, law.high)


@helper
def _link(law: Law, x: np.ndarray, slope: np.ndarray, count: int) -> None:
    """Apply the link, and give the log of its slope."""
    if law.link == _LOGIT:
        width = law.high - law.low
        for i in range(count):
            share = clamp(x[i] - law.low, law.margin, width - law.margin) / width
            x[i], slope[i] = share / (1 - share), 1 / (width * share * (1 - share))
        logs(x, count)
        logs(slope, count)
    elif law.link == _LOG:
        for i in range(count):
            x[i] = clamp(x[i] + law.offset, law.margin, math.inf)
        logs(x, count)
        for i in range(count):
            slope[i] = -x[i]
    elif law.link == _SOFTPLUS:
        for i in range(count):
            x[i] = clamp(x[i], law.margin, math.inf)
            slope[i] = -x[i] / law.bend
        exps(slope, count)
        for i in range(count):
            near = x[i] < 0.01 * law.bend
            slope[i] = -1 / (math.expm1(-x[i] / law.bend) if near else slope[i] - 1)
        logs(slope, count)
        for i in range(count):
            x[i] -= law.bend * slope[i]


@helper
def _stretch(law: Law, values: np.ndarray, ends: np.ndarray, count: int) -> None:
    end, start, bottom, top = ends[POSITION], ends[POSITION + 1], ends[BOTTOM], ends[TOP]
    slope = ends[REST]
    if law.kind == LISTED:
        level, cuts, last = ends[PIECE], law.marks[2], law.marks.shape[1] - 1.0
        passed(values, law.marks[1, :-1], level, count)
        for i in range(count):
            start[i] = cuts[index(max(level[i] - 1, 0))]
            end[i] = cuts[index(min(level[i], last - 1))]
        for i in range(count):
            bottom[i], top[i] = level[i] == 0, level[i] == last
        return
    if law.kind == COUNTS:
        for i in range(count):
            whole = clamp(np.rint(values[i]), 0.0, math.inf)
            start[i], end[i] = math.sqrt(clamp(whole - 0.5, 0.0, math.inf)), math.sqrt(whole + 0.5)
            bottom[i], top[i] = whole == 0, 0.0
    elif law.kind == ROUNDED:
        for i in range(count):
            value = _rounded(law, values[i])
            start[i], end[i] = value - 0.5 * law.grid, value + 0.5 * law.grid
            bottom[i], top[i] = value <= law.low, value >= law.high
    else:
        low, high = (law.low, law.high) if law.kind == CENSORED else (math.nan, math.nan)
        for i in range(count):
            end[i], slope[i] = clamp(values[i], low, high), 0.0
            bottom[i], top[i] = values[i] <= low, values[i] >= high
        _link(law, end, slope, count)
    for side in range(1 + (law.kind > CENSORED)):
        x = ends[POSITION + side]
        for i in range(count):
            x[i] = (x[i] - law.centre) / law.spread


@helper
def _scores(
    law: Law, warp: np.ndarray, parts: np.ndarray, ends: np.ndarray, side: int, count: int
) -> None:
    x, piece = ends[POSITION + side], ends[PIECE + side]
    error, score = ends[ERROR + side], ends[SCORE + side]
    location, scale = parts[LOCATION], parts[SCALE]
    if warp.shape[1]:
        passed(x, warp[KNOTS, 1:-1], piece, count)
        for i in range(count):
            k = index(piece[i])
            score[i] = warp[HEIGHTS, k] + warp[SLOPES, k] * (x[i] - warp[KNOTS, k])
        x = score
    for i in range(count):
        error[i] = (x[i] - location[i]) / scale[i]
    if not law.shaped:
        for i in range(count):
            score[i] = error[i]
        return
    skew, power, middle, width = parts[SKEW], parts[POWER], parts[MIDDLE], parts[WIDTH]
    for i in range(count):
        score[i] = error[i] * width[i] + middle[i]
    asinhs(score, count)
    for i in range(count):
        score[i] = power[i] * score[i] - skew[i]
    sinhs(score, count)


@helper
def find_ends(
    law: Law, warp: np.ndarray, parts: np.ndarray, values: np.ndarray, ends: np.ndarray, count: int
) -> None:
    """The scores between which the noise gives each value, and the steps on the way to them."""
    _stretch(law, values, ends, count)
    for side in range(1 + (law.kind > CENSORED)):
        _scores(law, warp, parts, ends, side, count)
    for row in range(0, BOTTOM * (law.kind <= CENSORED), 2):
        own, other = ends[row], ends[row + 1]
        for i in range(count):
            other[i] = own[i]
    upper, lower, bottom, top = ends[SCORE], ends[SCORE + 1], ends[BOTTOM], ends[TOP]
    stretched, always = ends[STRETCHED], 1.0 * (law.kind > CENSORED)
    for i in range(count):
        high, low = upper[i], lower[i]
        lower[i] = clamp(high, -math.inf, 0.0) - OPEN if bottom[i] else low
        upper[i] = clamp(low, 0.0, math.inf) + OPEN if top[i] else high
    for i in range(count):
        stretched[i] = always + bottom[i] + top[i]


@helper
def log_densities(
    law: Law, warp: np.ndarray, parts: np.ndarray, ends: np.ndarray, out: np.ndarray, count: int
) -> None:
    """Those of the values whose `ends` were found. It completes their rest."""
    rest, score, error, stretched = ends[REST], ends[SCORE], ends[ERROR], ends[STRETCHED]
    if law.kind <= CENSORED:
        for i in range(count):
            out[i] = 1 / (parts[SCALE, i] * law.spread)
        for i in range(count if law.shaped else 0):
            raw = error[i] * parts[WIDTH, i] + parts[MIDDLE, i]
            ratio = (1 + score[i] * score[i]) / (1 + raw * raw)
            out[i] *= parts[POWER, i] * parts[WIDTH, i] * math.sqrt(ratio)
        logs(out, count)
        for i in range(count if warp.shape[1] else 0):
            out[i] += warp[LOG_SLOPES, index(ends[PIECE, i])]
        for i in range(count):
            rest[i] += out[i] - HALF_LOG_TAU
    if law.kind != POINTS:
        log_masses(ends[SCORE + 1], score, out, count)
    for i in range(count if law.kind <= CENSORED else 0):
        out[i] = out[i] if stretched[i] else rest[i] - 0.5 * score[i] * score[i]


@helper
def _unlink(law: Law, x: np.ndarray, spare: np.ndarray, count: int) -> None:
    """From latent positions to values."""
    if law.kind == LISTED:
        passed(x, law.marks[2, :-1], spare, count)
        values = law.marks[0]
        for i in range(count):
            x[i] = values[index(spare[i])] + 0 * x[i]  # A NaN gets through, to be reported.
        return
    for i in range(count):
        x[i] = x[i] * law.spread + law.centre
    if law.link == _LOGIT:
        for i in range(count):
            x[i] = -clamp(x[i], -30.0, 30.0)
        exps(x, count)
        for i in range(count):
            x[i] = law.low + (law.high - law.low) / (1 + x[i])
    elif law.link == _LOG:
        for i in range(count):
            x[i] = clamp(x[i], -600.0, 600.0)
        exps(x, count)
        for i in range(count if law.kind == CENSORED else 0):
            x[i] = clamp(x[i] - law.offset, law.low, law.high)
    elif law.link == _SOFTPLUS:
        for i in range(count):
            spare[i] = clamp(x[i] / law.bend, -600.0, math.inf)
        exps(spare, count)
        log1ps(spare, count)
        for i in range(count):
            x[i] = x[i] if x[i] > 20 * law.bend else law.bend * spare[i]
    elif law.kind == ROUNDED:
        for i in range(count):
            x[i] = _rounded(law, x[i])
    elif law.link == _ROOT:
        for i in range(count):
            x[i] = np.rint(clamp(x[i], 0.0, math.inf) ** 2)
    elif law.kind == CENSORED:
        for i in range(count):
            x[i] = clamp(x[i], law.low, law.high)


@helper
def to_values(
    law: Law, warp: np.ndarray, parts: np.ndarray, x: np.ndarray, spare: np.ndarray, count: int
) -> None:
    """Replace scores by the values that they give."""
    if law.shaped:
        skew, power, middle, width = parts[SKEW], parts[POWER], parts[MIDDLE], parts[WIDTH]
        asinhs(x, count)
        for i in range(count):
            x[i] = (x[i] + skew[i]) / power[i]
        sinhs(x, count)
        for i in range(count):
            x[i] = (x[i] - middle[i]) / width[i]
    location, scale = parts[LOCATION], parts[SCALE]
    for i in range(count):
        x[i] = location[i] + scale[i] * x[i]
    if warp.shape[1]:
        passed(x, warp[HEIGHTS, 1:-1], spare, count)
        for i in range(count):
            k = index(spare[i])
            x[i] = warp[KNOTS, k] + (x[i] - warp[HEIGHTS, k]) / warp[SLOPES, k]
    _unlink(law, x, spare, count)
