"""Rounding the numbers that a mechanism keeps, so that a saved model repeats nobody's value."""

from __future__ import annotations

import math

import numpy as np


def nearest_power_of_two(number: float) -> float:
    """With the number's own sign. Zero stays zero."""
    return math.copysign(2.0 ** round(math.log2(abs(number))), number) if number else 0.0


def log_offset(values: np.ndarray) -> float:
    """What to add to values from 0 up before taking logs: nothing, or else a small typical one."""
    return 0.0 if values.min() > 0 else nearest_power_of_two(np.quantile(values[values > 0], 0.1))
