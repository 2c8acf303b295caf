"""Finding mechanisms that jump as a continuous latent parent moves, as one with `z > 0` does."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from causalrl.inference.latent.paths import OWN, Paths, Term
from causalrl.model.bound import Values

_ROWS = 32
"""The rows of each equation that are tried."""

_JUMP = 0.001
"""The least change in a log density that counts."""


def _jumps(density: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> bool:
    """Whether any row's density jumps between these ends. Each pass closes in on its worst bend."""
    for _ in range(4):
        points = torch.lerp(low, high, torch.linspace(0, 1, 64).double()[:, None])
        bends = density(points).diff(2, 0).abs().nan_to_num(0, 0)
        worst = bends.argmax(0)[None]
        low, high = (points.take_along_dim(worst + k, 0) for k in (0, 2))
    return bool(bends.max() > _JUMP)


def _density(term: Term, parameters: Values, inputs: Values, name: str, points: Tensor) -> Tensor:
    """The term's log density with one of its inputs at these points: (point, row)."""
    parents = {**inputs, name: points[None]}
    value = parents.pop(OWN)
    return term.equation.log_density(parameters, parents, value)[0]


@torch.no_grad()
def has_thresholds(paths: Paths, parameters: Values, particles: Tensor) -> bool:
    """Whether a density jumps within the range of some particles: (particle, path, person)."""
    window = paths.window
    for term in paths.terms:
        rows = slice(None, None, len(term.person) // _ROWS + 1)
        inputs = {name: x[:1, None, rows] for name, x in term.known.items()}
        ranges = {}
        for name, key in term.latent.items():
            if key in window.keys:
                free = particles[:, window.place(key, term.step), term.person]
                values = window.transforms[key.node](free)
                inputs[name] = values[None, :1, rows]
                ranges[name] = [x.expand_as(values[:1, rows]) for x in values.aminmax()]
            else:  # The rows take a discrete node's levels in turn.
                levels = window.model.nodes[key.node].space.levels
                inputs[name] = (torch.arange(len(term.person[rows])) % levels).double()[None, None]
        for name in ranges.keys() - {OWN}:
            if _jumps(partial(_density, term, parameters, inputs, name), *ranges[name]):
                return True
    return False
