"""Loops over prescriptions: how far the dose moves between worlds, and how it is distributed."""

import numpy as np

from causalrl.kernels.jit import Array3, Vector, kernel


@kernel
def moves(prescriptions: Array3, margin: float, out: Array3) -> None:
    """Walk up both quantile functions at once, for each pair of worlds.

    Args:
        prescriptions: Doses in order, each followed by its probability: (column, world, row).
        margin: The largest move that does not count.
        out: Receives the probability of a larger move, and the mean move: (2, pair, row).
    """
    width, worlds, rows = prescriptions.shape
    pair = 0
    for one in range(worlds):
        for other in range(one + 1, worlds):
            for row in range(rows):
                i = j = 0
                reached = share = shift = 0.0
                mine = prescriptions[1, one, row]
                theirs = prescriptions[1, other, row]
                while i < width and j < width:
                    level = np.minimum(mine, theirs)
                    if level - reached > 1e-12:
                        move = abs(prescriptions[i, one, row] - prescriptions[j, other, row])
                        shift += (level - reached) * move
                        share += (level - reached) * (move > margin)
                    reached = level
                    if mine <= theirs:
                        i += 2
                        mine += prescriptions[min(i + 1, width - 1), one, row]
                    else:
                        j += 2
                        theirs += prescriptions[min(j + 1, width - 1), other, row]
                out[0, pair, row] = share
                out[1, pair, row] = shift
            pair += 1


@kernel
def tally(prescriptions: Array3, weights: Vector, edges: Vector, out: Array3) -> None:
    """Add up the weight of the doses between each two edges, and their weighted sum.

    Args:
        prescriptions: Doses in order, each followed by its probability: (column, line, person).
        weights: Each person's: (person,).
        edges: In order. A dose on one counts with those below it.
        out: Zeros, which receive the weights and the sums: (2, line, edge + 1).
    """
    width, lines, people = prescriptions.shape
    places = np.empty(people, np.int64)
    for line in range(lines):
        places[:] = np.searchsorted(edges, prescriptions[0, line])
        for column in range(0, width, 2):
            for person in range(people):
                dose = prescriptions[column, line, person]
                weight = weights[person] * prescriptions[column + 1, line, person]
                while places[person] < len(edges) and edges[places[person]] < dose:
                    places[person] += 1
                out[0, line, places[person]] += weight
                out[1, line, places[person]] += weight * dose
