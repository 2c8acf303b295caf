"""Elementary functions without a branch or a call, so that a loop takes several rows at once.

That is some five times as quick as the C library's, and as good to the last digit or two.
"""

from __future__ import annotations

import math

import numpy as np

from causalrl.kernels.jit import helper, inlined

_LOG_2 = 0.6931471803691238, 1.9082149292705877e-10  # In two parts, the first of few bits.
_WHOLE = 1.5 * 2**52  # Adding it leaves the nearest whole number in a float's last bits.
_EXP = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_ATANH = tuple(2 / k for k in range(19, 0, -2))
_ONE, _ROOT_HALF, _WHOLE_BITS = np.array([1, math.sqrt(0.5), _WHOLE]).view(np.int64).tolist()


@inlined
def clamp(x: float, low: float, high: float) -> float:
    """NaN stays NaN."""
    x = low if x < low else x
    return high if x > high else x


@inlined
def polynomial(coefficients: tuple, x: float) -> float:
    """The highest power comes first. Its odd and even terms are summed apart, and so at once."""
    odd, even = coefficients[0], coefficients[1]
    for k in range(2, len(coefficients), 2):
        odd, even = odd * (x * x) + coefficients[k], even * (x * x) + coefficients[k + 1]
    return odd * x + even


@inlined
def exp(x: float) -> float:
    """2^k times a Taylor series. It is flat beyond ±708, where floats all but end."""
    x = clamp(x, -708.0, 708.0)
    shifted = np.float64(x * (1 / math.log(2)) + _WHOLE)
    k, power = shifted - _WHOLE, np.int64((shifted.view(np.int64) << 52) + _ONE)
    return polynomial(_EXP, x - k * _LOG_2[0] - k * _LOG_2[1]) * power.view(np.float64)


@inlined
def log(x: float) -> float:
    """k log 2 + 2 atanh((m - 1) / (m + 1)), for x = 2^k m with m near 1, and x not subnormal."""
    bits = np.float64(x).view(np.int64)
    exponent = np.int64(np.uint64(bits - _ROOT_HALF + _ONE) >> np.uint64(52)) - 1023
    near = np.int64(bits - (exponent << 52)).view(np.float64)
    k, ratio = np.int64(exponent + _WHOLE_BITS).view(np.float64) - _WHOLE, (near - 1) / (near + 1)
    found = k * _LOG_2[0] + (ratio * polynomial(_ATANH, ratio * ratio) + k * _LOG_2[1])
    found = found if x < math.inf else x
    found = found if x >= 0 else math.nan
    return -math.inf if x == 0 else found


@helper
def exps(x: np.ndarray, count: int) -> None:
    for i in range(count):
        x[i] = exp(x[i])


@helper
def logs(x: np.ndarray, count: int) -> None:
    for i in range(count):
        x[i] = log(x[i])


@helper
def log1ps(x: np.ndarray, count: int) -> None:
    """The second term puts back what adding 1 rounded away."""
    for i in range(count):
        whole = 1 + x[i]
        x[i] = log(whole) + (x[i] - (whole - 1)) / whole


@helper
def asinhs(x: np.ndarray, count: int) -> None:
    for i in range(count):
        x[i] = math.copysign(log(abs(x[i]) + math.sqrt(1 + x[i] * x[i])), x[i])


@helper
def sinhs(x: np.ndarray, count: int) -> None:
    for i in range(count):
        grown = exp(x[i])
        x[i] = 0.5 * (grown - 1 / grown)


@helper
def passed(x: np.ndarray, marks: np.ndarray, out: np.ndarray, count: int) -> None:
    """How many of the marks lie below each x."""
    for i in range(count):
        out[i] = 0.0
    for k in range(len(marks)):
        mark = marks[k]
        for i in range(count):
            out[i] += 1.0 if x[i] > mark else 0.0


@inlined
def index(x: float) -> int:
    """A whole number that is known to lie in a table."""
    return np.uint32(np.int32(x))  # type: ignore[return-value]
