"""The normal distribution's functions, as in `model.noise.normal_scores`.

Each takes a block of rows by a quick route, and then mends the few that lie far out in a tail.
"""

import math

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy import special

from causalrl.kernels.jit import Matrix, Vector, helper, inlined, kernel
from causalrl.kernels.maths import clamp, index, logs, polynomial

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
_FARTHEST = 37.0
"""The score beyond which a tail probability underflows."""
_FAR = 0.5 - 1.4e-11
"""How far from 1/2 a probability must be to need the far tail's quantile function."""

# The numerators and denominators of Wichura's (1988) quantile function, highest power first.
# fmt: off
_MIDDLE = (
    (2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987,
     13731.69376550946, 1971.5909503065513, 133.14166789178438, 3.3871328727963665),
    (5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
     5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0),
)
_TAIL = (
    (0.0007745450142783414, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
     3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835),
    (1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457, 0.14810397642748008,
     0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0),
)
_FAR_TAIL = (
    (2.0103343992922881e-07, 2.7115555687434876e-05, 0.0012426609473880784, 0.026532189526576124,
     0.29656057182850487, 1.7848265399172913, 5.463784911164114, 6.657904643501103),
    (2.0442631033899397e-15, 1.421511758316446e-07, 1.8463183175100548e-05, 0.0007868691311456133,
     0.014875361290850615, 0.1369298809227358, 0.599832206555888, 1.0),
)
# fmt: on


def _series() -> Matrix:
    """Φ's Taylor series about each 1/32 from -8 to 9, after a row of zeros for all below."""
    at = np.arange(-8 * 32, 9 * 32 + 1) / 32
    orders = np.arange(1, 8)
    slopes = hermevander(-at, 6) * np.exp(-(at**2) / 2 - HALF_LOG_TAU)[:, None]
    series = np.c_[special.ndtr(at), slopes / special.factorial(orders) / 32.0**orders]
    return np.vstack([np.zeros(8), series[:, ::-1]])


_SERIES = _series()


@inlined
def cdf(score: float) -> float:
    """Φ: by `erfc` from -39 to -8, and elsewhere by the nearest of the tabulated series."""
    if abs(score + 23.5) <= 15.5:
        return 0.5 * math.erfc(score * -math.sqrt(0.5))
    place = clamp(32 * score, -8 * 32 - 1, 9 * 32)
    nearest = np.rint(place)
    row = index(nearest + 8 * 32 + 1 if place == place else 0.0)
    return polynomial(_SERIES[row], place - nearest)


@helper
def _log_cdf(score: float) -> float:
    """log Φ, by Mills' ratio far out in the lower tail."""
    if score <= -30:
        return -0.5 * score * score - math.log(-score) - HALF_LOG_TAU - 1 / (score * score)
    return math.log(0.5 * math.erfc(score * -math.sqrt(0.5)))


@helper
def log_masses(lower: Vector, upper: Vector, out: Vector, count: int) -> None:
    """log(Φ(upper) - Φ(lower)). An interval is mirrored if need be, to lie mostly below zero."""
    for i in range(count):
        out[i] = cdf(min(upper[i], -lower[i])) - cdf(min(lower[i], -upper[i]))
    logs(out, count)
    for i in range(count):
        if not out[i] > -450:
            top = _log_cdf(min(upper[i], -lower[i]))
            gap = _log_cdf(min(lower[i], -upper[i])) - top
            out[i] = top + math.log(-math.expm1(clamp(gap, -math.inf, -1e-300)))


@helper
def log_cdfs(scores: Vector, out: Vector, count: int) -> None:
    for i in range(count):
        out[i] = cdf(scores[i])
    logs(out, count)
    for i in range(count):
        if scores[i] <= -30:
            out[i] = _log_cdf(scores[i])


@inlined
def _rational(coefficients: tuple, x: float) -> float:
    return polynomial(coefficients[0], x) / polynomial(coefficients[1], x)


@helper
def quantiles(shares: Vector, out: Vector, count: int) -> None:
    """The inverse of Φ (Wichura 1988)."""
    for i in range(count):
        out[i] = 1 - shares[i] if shares[i] > 0.5 else shares[i]
    logs(out, count)
    for i in range(count):
        out[i] = _rational(_TAIL, math.sqrt(-out[i]) - 1.6)
    for i in range(count):
        off = shares[i] - 0.5
        tail = out[i]
        middle = off * _rational(_MIDDLE, 0.180625 - off * off)
        out[i] = math.copysign(tail, off) if abs(off) > 0.425 else middle
    far = False  # Unless the loop is skipped whole, the compiler works out both its branches.
    for i in range(count):
        far |= abs(shares[i] - 0.5) > _FAR
    for i in range(count if far else 0):
        if abs(shares[i] - 0.5) > _FAR:
            least = min(shares[i], 1 - shares[i])
            size = _rational(_FAR_TAIL, math.sqrt(-math.log(least)) - 5)
            out[i] = math.copysign(size if least > 0 else math.inf, shares[i] - 0.5)


START, MASS, SIGN, ANCHOR, _SHARE, INTERVAL = range(6)
"""The rows that describe truncated normals, and how many they are.

A draw from one is `anchor + sign * quantile(start + mass * uniform)`.
"""


@helper
def intervals(lower: Vector, upper: Vector, out: Matrix, count: int) -> None:
    """Describe the standard normal truncated to each interval, in the rows of `out`.

    Where the ends meet, or Φ underflows, all the mass sits at the anchor.
    """
    start = out[START]
    mass = out[MASS]
    sign = out[SIGN]
    for i in range(count):
        start[i] = cdf(min(lower[i], -upper[i]))
        mass[i] = cdf(min(upper[i], -lower[i])) - start[i]
    for i in range(count):
        sign[i] = -1.0 if lower[i] > -upper[i] else 1.0
        out[ANCHOR, i] = 0.0
    for i in range(count):
        top = min(upper[i], -lower[i])
        if top < -_FARTHEST or not upper[i] > lower[i]:
            out[ANCHOR, i] = sign[i] * (max(top, -1e6) - 1e-6) if upper[i] > lower[i] else lower[i]
            start[i] = 0.5
            mass[i] = sign[i] = 0.0


@helper
def between(interval: Matrix, fresh: Vector, out: Vector, count: int) -> None:
    """Turn standard normal draws into ones from the `intervals`."""
    share = interval[_SHARE]
    last = tail = math.nan
    for i in range(count):
        if fresh[i] != last:  # A policy's particle has the same for everyone.
            last = fresh[i]
            tail = cdf(-abs(last))
        out[i] = tail
    for i in range(count):
        share[i] = interval[START, i] + interval[MASS, i] * (
            out[i] if fresh[i] * interval[SIGN, i] < 0 else 1 - out[i]
        )
    quantiles(share, out, count)
    for i in range(count):
        out[i] = interval[ANCHOR, i] + interval[SIGN, i] * out[i]


@helper
def carry(score: Vector, cut: Vector, to: Vector, work: Matrix, count: int) -> None:
    """Each score keeps its quantile within its side, while the `cut` moves `to` another place.

    `work` has three rows.
    """
    side = work[0]
    share = work[1]
    moved = work[2]
    for i in range(count):
        side[i] = 1.0 if score[i] < cut[i] else -1.0
    for i in range(count):
        point = side[i] * score[i]
        before = side[i] * cut[i]
        after = side[i] * to[i]
        if cut[i] == to[i]:
            share[i] = 0.5
        elif min(point, before, after) > -20:
            share[i] = min(cdf(point) / cdf(before) * cdf(after), 1 - 1e-16)
        else:
            total = _log_cdf(point) - _log_cdf(before) + _log_cdf(after)
            share[i] = math.exp(clamp(total, -700.0, -1e-16))
    quantiles(share, moved, count)
    for i in range(count):
        score[i] = score[i] if cut[i] == to[i] else side[i] * moved[i]


@kernel
def log_cdf(scores: Vector, out: Vector) -> None:
    """log Φ of each score."""
    log_cdfs(scores, out, len(out))
