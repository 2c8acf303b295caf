"""How the doses are distributed in each world, and the floor of unfairness that follows."""

from __future__ import annotations

import numpy as np

from causalrl.data import Column
from causalrl.kernels import doses


def dose_tallies(
    prescriptions: np.ndarray, weights: np.ndarray, column: Column
) -> dict[str, np.ndarray]:
    """Weighted sums over people, of prescriptions that are (column, draw, world, person).

    They are of the 'dose', (draw, world); of each candidate's share in it, under 'actions'; and of
    whether it is 'at most' each candidate, and a margin more: (draw, world, 2, action).
    """
    width, draws, worlds, people = prescriptions.shape
    limits = column.values + 1e-9 * column.resolution + np.array([[0], [column.margin]])
    edges = np.unique(limits)
    lines = np.ascontiguousarray(prescriptions.swapaxes(1, 2)).reshape(width, -1, people)
    out = np.zeros((2, worlds * draws, len(edges) + 1))
    doses.tally(lines, np.array(weights, float), edges, out)
    mass, total = out.reshape(2, worlds, draws, -1).swapaxes(1, 2)
    # Between two edges a candidate's share is linear in the dose, so their mean dose gives it.
    ends = column.values[[0, -1]]
    below = np.r_[ends[0], edges].clip(*ends)
    above = np.r_[edges, ends[1]].clip(*ends)
    lengths = np.where(above > below, above - below, np.inf)
    upper = ((total - mass * below) / lengths).clip(0, mass)
    return {
        "dose": total.sum(-1),
        "actions": (mass - upper) @ column.spread(below) + upper @ column.spread(above),
        "at most": mass.cumsum(-1)[..., edges.searchsorted(limits)],
    }


def dose_floors(at_most: np.ndarray) -> np.ndarray:
    """The floor for each pair of worlds, (draw, pair), from the shares that are 'at most'.

    If more doses are at most t in one world than are at most t + margin in another, the excess
    must have moved by more than the margin (Makarov 1982).
    """
    excess = (at_most[:, :, None, 0] - at_most[:, None, :, 1]).max(-1)
    one, other = np.triu_indices(at_most.shape[1], 1)
    return np.maximum(excess[:, one, other], excess[:, other, one])
