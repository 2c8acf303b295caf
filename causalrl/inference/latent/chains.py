"""Discrete latent states, summed out or drawn exactly, as in a hidden Markov model.

A *table* holds the log density of each step's rows for every combination of the levels in its
window: (..., combination, step, person). The oldest values are a combination's leading digits. The
forward algorithm sums over paths (Rabiner 1989), and backward sampling draws one (Chib 1996).
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

IMPOSSIBLE = -1e30
"""What stands for a log density of minus infinity, through which no gradient could pass."""


def forward(table: Tensor, levels: int) -> list[Tensor]:
    """For each step, log p(its window's levels, the rows so far): (..., combination, person).

    `levels` is the number of combinations at one step. Before the first step all levels are 0.
    """
    past = table.new_full((table.shape[-3] // levels, 1), IMPOSSIBLE)
    past[0] = 0
    joints = []
    for step in table.unbind(-2):
        joint = (past[..., None, :] + step.unflatten(-2, (-1, levels))).flatten(-3, -2)
        past = joint.unflatten(-2, (levels, -1)).logsumexp(-3)
        joints.append(joint)
    return joints


def choose(logs: Tensor, rng: np.random.Generator) -> Tensor:
    """An index along the last axis but one, with probability in proportion to exp(`logs`)."""
    reached = logs.softmax(-2).cumsum(-2)[..., :-1, :]
    uniform = torch.from_numpy(rng.random(logs[..., :1, :].shape))
    return (reached < uniform).sum(-2)


def backward_sample(table: Tensor, levels: int, rng: np.random.Generator) -> Tensor:
    """A path from its posterior, as each step's combination: (..., person, step)."""
    *earlier, last = forward(table, levels)
    remembered = last.shape[-2] // levels
    windows = [choose(last, rng)]
    for joint in reversed(earlier):
        known = windows[-1] // levels
        options = joint.unflatten(-2, (levels, -1)).take_along_dim(known[..., None, None, :], -2)
        windows.append(choose(options[..., 0, :], rng) * remembered + known)
    return torch.stack(windows[::-1], -1) % levels
