"""How far a policy's answers differ between worlds."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from causalrl.kernels import doses

_NO_GAP = 1e-12
"""Shares that differ by less than this differ by rounding."""


def total_variation(probabilities: Tensor) -> Tensor:
    """The total variation between each pair of worlds: half the sum of |p(a) - p'(a)|.

    From (action, draw, world, person) to (draw, pair, person), in the order of `np.triu_indices`.
    """
    gaps = [
        (probabilities[:, :, world, None] - probabilities[:, :, world + 1 :]).abs_().sum(0)
        for world in range(probabilities.shape[2] - 1)
    ]
    return (gaps[0] if len(gaps) == 1 else torch.cat(gaps, 1)).mul_(0.5)


def dose_moves(prescriptions: Tensor, margin: float) -> np.ndarray:
    """For each pair of worlds, the probability that the dose moves by more than the margin, and
    how far it moves on average. The two doses are at the same quantile, so the latter is the
    Wasserstein distance, the least that any pairing gives.

    From (column, draw, world, person) to (2, draw, pair, person).
    """
    width, draws, worlds, people = prescriptions.shape
    rows = np.ascontiguousarray(prescriptions.numpy().swapaxes(1, 2)).reshape(width, worlds, -1)
    out = np.empty((2, worlds * (worlds - 1) // 2, draws * people))
    doses.moves(rows, margin * (1 + 1e-9), out)  # A move of just the margin does not count.
    return out.reshape(2, -1, draws, people).swapaxes(1, 2)


def changes(answers: Tensor, margin: float | None) -> Sequence[np.ndarray]:
    """How much of each decision changes, (draw, pair, person), and for doses, which have a
    `margin`, how far they move."""
    if margin is None:
        return [total_variation(answers).numpy()]
    return list(dose_moves(answers, margin))


def barred(probabilities: Tensor, allowed: Tensor) -> np.ndarray:
    """The part of the `total_variation` that is on actions which one world allows and the other
    does not, the larger of the two ways round. `allowed` is 0 where an action is not."""
    closed = allowed.numpy() == 0
    lost = np.einsum("adwp,advp->dwvp", probabilities.numpy() * ~closed, closed * 1.0)
    one, other = np.triu_indices(lost.shape[1], 1)
    return np.maximum(lost[:, one, other], lost[:, other, one])


def share_gaps(shares: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """How far each answer's share lies apart between two worlds, step by step, cross-fitted.

    The size |g| of a gap in a sample is too large on average, since noise adds to it whichever way
    it falls, and a mean over steps keeps that bias. So each half of the people says which way the
    other half's gap is counted:

        sign(g₁) g₂ + sign(g₂) g₁,    where g = g₁ + g₂.

    That is |g| where the halves agree, and negative where they do not. So it is never above |g|,
    and its expectation is never above the size of the true gap.

    Args:
        shares: Each half's part of an answer's share: (draw, half, world, answer, step).
        weights: The weight of each step's decisions: (step,).

    Returns:
        The weighted mean over the steps, (draw, pair, answer), which noise can take below 0.
    """
    weights = weights / weights.sum().clip(min=1e-100)
    sizes = []
    for one, other in combinations(range(shares.shape[2]), 2):
        gaps = shares[:, :, one] - shares[:, :, other]
        # A half that shows no gap at a step goes by its gap over all the steps.
        overall = (gaps @ weights)[..., None]
        signs = np.sign(np.where(abs(gaps) > _NO_GAP, gaps, overall))
        sizes.append((signs[:, ::-1] * gaps).sum(1) @ weights)
    return np.stack(sizes, 1)
