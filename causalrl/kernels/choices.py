"""A Q function's curves and products, and the actions that it then prefers."""

import numpy as np

from causalrl.kernels.jit import BLOCK, IntMatrix, Matrix, Vector, kernel
from causalrl.kernels.maths import clamp

AT_ONCE = 4
"""Terms come in fours, so that a sum is read and written once for them all."""


@kernel
def add_terms(
    x: Matrix, ranges: Matrix, factors: IntMatrix, knots: Vector, weights: Matrix, out: Matrix
) -> None:
    """Add to `out`, (action, row), each term by its weights, (action, term).

    Each row of `x` is first moved and bounded by its `ranges`: a shift, a low and a high end. A
    term is the product of its two `factors` or, if the second is -1, |first - knot|.
    """
    bounded = np.empty((len(x), BLOCK))
    terms = np.empty((AT_ONCE, BLOCK))
    for start in range(0, out.shape[1], BLOCK):
        count = min(BLOCK, out.shape[1] - start)
        for k, (shift, low, high) in enumerate(ranges):
            values = x[k, start:]
            for i in range(count):
                bounded[k, i] = clamp(values[i] + shift, low, high)
        for first in range(0, len(knots), AT_ONCE):
            for k in range(AT_ONCE):
                one, other = factors[first + k]
                knot = knots[first + k]
                if other < 0:
                    for i in range(count):
                        terms[k, i] = abs(bounded[one, i] - knot)
                else:
                    for i in range(count):
                        terms[k, i] = bounded[one, i] * bounded[other, i]
            for action in range(len(out)):
                total = out[action, start:]
                a, b, c, d = weights[action, first : first + AT_ONCE]
                for i in range(count):
                    total[i] += (
                        a * terms[0, i] + b * terms[1, i] + c * terms[2, i] + d * terms[3, i]
                    )


@kernel
def greedy_probabilities(scores: Matrix, out: Matrix) -> bool:
    """Equal probabilities for the best scores, (action, row). Says whether all those are finite."""
    best, ties = np.empty((2, BLOCK))
    finite = True
    for start in range(0, out.shape[1], BLOCK):
        count = min(BLOCK, out.shape[1] - start)
        best[:] = -np.inf
        ties[:] = 0.0
        for action in range(len(out)):
            score = scores[action, start:]
            for i in range(count):
                best[i] = score[i] if (score[i] > best[i]) | (score[i] != score[i]) else best[i]
        for action in range(len(out)):
            score = scores[action, start:]
            for i in range(count):
                ties[i] += 1.0 if score[i] == best[i] else 0.0
        for i in range(count):
            finite &= abs(best[i]) < np.inf
            ties[i] = 1 / ties[i]
        for action in range(len(out)):
            score = scores[action, start:]
            probability = out[action, start:]
            for i in range(count):
                probability[i] = ties[i] * (1.0 if score[i] == best[i] else 0.0)
    return finite
