"""Slices that cut work into pieces."""

from collections.abc import Iterable
from itertools import accumulate, pairwise

import numpy as np


def spans(count: int, size: int) -> list[slice]:
    """Near-equal slices of at most `size` that cover `count`."""
    ends = np.linspace(0, count, -(-count // max(size, 1)) + 1).round().astype(int)
    return [slice(start, end) for start, end in pairwise(ends)]


def end_to_end(sizes: Iterable[int], start: int = 0) -> list[slice]:
    """The slices of things of these sizes, laid one after another."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=start))]
