"""Heaping: numbers that people choose, such as doses, are mostly round ones.

A density that may bend freely makes a spike of each heap, and then finds groups to differ in those.
"""

from __future__ import annotations

import numpy as np

from causalrl.constants.checks import HEAPED_SHARE, MAX_MARKS_PER_SD
from causalrl.data.ingest.numeric import round_numbers


def heap_of(values: np.ndarray) -> float:
    """The largest round step of which most values but 0 are multiples, or 0 if it is a fine one."""
    values = values[values != 0]
    if not len(values):
        return 0.0
    size = float(np.sqrt(np.mean(values**2)))
    heap = 0.0
    for step in round_numbers((values.std() or size) / MAX_MARKS_PER_SD, whole=False):
        if step > 2 * size:
            break
        if np.mean(abs(values / step - np.round(values / step)) < 1e-6) >= HEAPED_SHARE:
            heap = step
    return heap
