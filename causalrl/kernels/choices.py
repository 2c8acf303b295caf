"""A Q function's curves and products, and the actions that it then prefers."""

from __future__ import annotations

import numpy as np

from causalrl.kernels.jit import BLOCK, floats, integers, kernel
from causalrl.kernels.maths import clamp

AT_ONCE = 4
"""Terms come in fours, so that a sum is read and written once for them all."""


@kernel(floats(2), floats(2), integers(2), floats(1), floats(2), floats(2))
def add_terms(
    x: np.ndarray,
    ranges: np.ndarray,
    factors: np.ndarray,
    knots: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add to `out`, (action, row), each term by its weights, (action, term).

    Each row of `x` is first moved and bounded by its `ranges`: a shift, a low and a high end. A
    term is the product of its two `factors` or, if the second is -1, |first - knot|.
    """
    bounded, terms = np.empty((len(x), BLOCK)), np.empty((AT_ONCE, BLOCK))
    for start in range(0, out.shape[1], BLOCK):
        count = min(BLOCK, out.shape[1] - start)
        for k in range(len(x)):
            own, shift, low, high = x[k, start:], ranges[k, 0], ranges[k, 1], ranges[k, 2]
            for i in range(count):
                bounded[k, i] = clamp(own[i] + shift, low, high)
        for first in range(0, len(knots), AT_ONCE):
            for k in range(AT_ONCE):
                one, other, knot = factors[first + k, 0], factors[first + k, 1], knots[first + k]
                term, left, right = terms[k], bounded[one], bounded[other]
                for i in range(count if other < 0 else 0):
                    term[i] = abs(left[i] - knot)
                for i in range(0 if other < 0 else count):
                    term[i] = left[i] * right[i]
            for action in range(len(out)):
                total, w = out[action, start:], weights[action, first:]
                a, b, c, d = w[0], w[1], w[2], w[3]
                for i in range(count):
                    total[i] += (
                        a * terms[0, i] + b * terms[1, i] + c * terms[2, i] + d * terms[3, i]
                    )


@kernel(floats(2), floats(2))
def share_best(scores: np.ndarray, out: np.ndarray) -> bool:
    """Equal chances for the best scores, (action, row). Says whether all of those are finite."""
    best, ties, finite = np.empty(BLOCK), np.empty(BLOCK), True
    for start in range(0, out.shape[1], BLOCK):
        count = min(BLOCK, out.shape[1] - start)
        for i in range(count):
            best[i], ties[i] = -np.inf, 0.0
        for action in range(len(out)):
            own = scores[action, start:]
            for i in range(count):
                best[i] = own[i] if (own[i] > best[i]) | (own[i] != own[i]) else best[i]
        for action in range(len(out)):
            own = scores[action, start:]
            for i in range(count):
                ties[i] += 1.0 if own[i] == best[i] else 0.0
        for i in range(count):
            finite &= abs(best[i]) < np.inf
            ties[i] = 1 / ties[i]
        for action in range(len(out)):
            own, found = scores[action, start:], out[action, start:]
            for i in range(count):
                found[i] = ties[i] * (1.0 if own[i] == best[i] else 0.0)
    return finite
