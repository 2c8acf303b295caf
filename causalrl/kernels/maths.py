"""Elementary functions without a branch or a call, so that a loop takes several rows at once.

That is some five times as quick as the C library's, and as good to the last digit or two.
"""

import math

import numpy as np

from causalrl.kernels.jit import Vector, helper, inlined

_LOG_2 = 0.6931471803691238, 1.9082149292705877e-10  # In two parts, the first of few bits.
_WHOLE = 1.5 * 2**52  # Adding it leaves the nearest whole number in a float's last bits.
_EXP = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_ATANH = tuple(2 / k for k in range(19, 0, -2))
_ONE, _ROOT_HALF, _WHOLE_BITS = np.array([1, math.sqrt(0.5), _WHOLE]).view(np.int64).tolist()


@inlined
def clamp(x: float, low: float, high: float) -> float:
    """The nearest number between the two ends. NaN stays NaN, and an end of NaN is no end."""
    x = low if x < low else x
    return high if x > high else x


@inlined
def polynomial(coefficients: tuple, x: float) -> float:
    """Horner's rule, highest power first. Odd and even terms are summed apart, and so at once."""
    odd = coefficients[0]
    even = coefficients[1]
    for k in range(2, len(coefficients), 2):
        odd = odd * (x * x) + coefficients[k]
        even = even * (x * x) + coefficients[k + 1]
    return odd * x + even


@inlined
def exp(x: float) -> float:
    """2^k times a Taylor series. It is flat beyond ±708, where floats all but end."""
    x = clamp(x, -708.0, 708.0)
    shifted = np.float64(x * (1 / math.log(2)) + _WHOLE)
    k = shifted - _WHOLE
    power = np.int64((shifted.view(np.int64) << 52) + _ONE)
    return polynomial(_EXP, x - k * _LOG_2[0] - k * _LOG_2[1]) * power.view(np.float64)


@inlined
def log(x: float) -> float:
    """k log 2 + 2 atanh((m - 1) / (m + 1)), for x = 2^k m with m near 1, and x not subnormal."""
    bits = np.float64(x).view(np.int64)
    exponent = np.int64(np.uint64(bits - _ROOT_HALF + _ONE) >> np.uint64(52)) - 1023
    near = np.int64(bits - (exponent << 52)).view(np.float64)
    k = np.int64(exponent + _WHOLE_BITS).view(np.float64) - _WHOLE
    ratio = (near - 1) / (near + 1)
    result = k * _LOG_2[0] + (ratio * polynomial(_ATANH, ratio * ratio) + k * _LOG_2[1])
    result = result if x < math.inf else x
    result = result if x >= 0 else math.nan
    return -math.inf if x == 0 else result


@inlined
def asinh(x: float) -> float:
    return math.copysign(log(abs(x) + math.sqrt(1 + x * x)), x)


@inlined
def sinh(x: float) -> float:
    grown = exp(x)
    return 0.5 * (grown - 1 / grown)


@inlined
def index(x: float) -> int:
    """A whole number that is known to lie in a table, unsigned so that it needs no wrapping."""
    return np.uint32(np.int32(x))  # type: ignore[return-value]


@helper
def logs(x: Vector, count: int) -> None:
    """Replace the first `count` numbers by their logarithms."""
    for i in range(count):
        x[i] = log(x[i])


@helper
def copy(source: Vector, out: Vector, count: int) -> None:
    """`out[:count] = source[:count]`, which Numba would compile to something far slower."""
    for i in range(count):
        out[i] = source[i]


@helper
def bucketize(x: Vector, marks: Vector, out: Vector, count: int) -> None:
    """How many of the marks lie below each x."""
    out[:count] = 0.0
    for k in range(len(marks)):
        mark = marks[k]
        for i in range(count):
            out[i] += 1.0 if x[i] > mark else 0.0
