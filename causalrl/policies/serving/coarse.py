"""Extremes that may be saved, since they are not those of a few people."""

from __future__ import annotations

import math

import numpy as np

from causalrl.data.limits import FEWEST


def highest_of_several(values: np.ndarray) -> float:
    """Of one value for each person, the highest that `FEWEST` of them reach."""
    return float(np.sort(values)[-min(FEWEST, len(values))])


def rounded_up(value: float, width: float) -> float:
    """To two digits of a range's `width`, so that it repeats nobody's own value."""
    digits = 1 - math.floor(math.log10(width))
    return round(math.ceil(value * 10.0**digits - 1e-6) / 10.0**digits, digits)
