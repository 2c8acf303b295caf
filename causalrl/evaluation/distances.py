"""How far a policy's answers differ between worlds."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def total_variation(probabilities: Tensor) -> Tensor:
    """The total variation between each pair of worlds: half the sum of |p(a) - p'(a)|.

    From (action, draw, world, person) to (draw, pair, person), in the order of `np.triu_indices`.
    """
    gaps = [
        (probabilities[:, :, world, None] - probabilities[:, :, world + 1 :]).abs_().sum(0)
        for world in range(probabilities.shape[2] - 1)
    ]
    return (gaps[0] if len(gaps) == 1 else torch.cat(gaps, 1)).mul_(0.5)


def barred(probabilities: Tensor, allowed: Tensor) -> np.ndarray:
    """The part of the `total_variation` that is on actions which one world allows and the other
    does not, the larger of the two ways round. `allowed` is 0 where an action is not."""
    closed = allowed.numpy() == 0
    lost = np.einsum("adwp,advp->dwvp", probabilities.numpy() * ~closed, closed * 1.0)
    one, other = np.triu_indices(lost.shape[1], 1)
    return np.maximum(lost[:, one, other], lost[:, other, one])
