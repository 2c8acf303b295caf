"""Training the hidden layers of a small network, for use as a basis or as a Q function."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

Layers = list[tuple[Tensor, Tensor]]


def new_layers(sizes: Sequence[int], rng: np.random.Generator) -> Layers:
    def drawn(*shape: int, scale: float) -> Tensor:
        return torch.from_numpy(rng.normal(0, scale, shape))

    return [(drawn(a, b, scale=1 / math.sqrt(a)), drawn(b, scale=0.3)) for a, b in pairwise(sizes)]


def forward(layers: Layers, x: Tensor) -> Tensor:
    for weight, bias in layers[:-1]:
        x = torch.tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def train(
    layers: Layers,
    loss: Callable[[Layers, np.ndarray], Tensor],
    held_out: np.ndarray,
    rng: np.random.Generator,
    *,
    learning_rate: float,
    epochs: int,
    patience: int,
) -> Layers:
    """Adam on minibatches, stopped when the loss on the held-out rows no longer falls."""
    training, checking = np.flatnonzero(~held_out), np.flatnonzero(held_out)
    checking = checking if len(checking) else training
    best, lowest, waited = layers, float(loss(layers, checking)), 0
    live = [
        (weight.clone().requires_grad_(), bias.clone().requires_grad_()) for weight, bias in layers
    ]
    optimiser = torch.optim.Adam([x for layer in live for x in layer], lr=learning_rate)
    batches = min(len(training) // 256 + 1, 200)
    for _ in range(epochs):
        with torch.enable_grad():
            for batch in np.array_split(rng.permutation(training), batches):
                optimiser.zero_grad()
                loss(live, batch).backward()
                optimiser.step()
        frozen = [(weight.detach().clone(), bias.detach().clone()) for weight, bias in live]
        if (reached := float(loss(frozen, checking))) < lowest:
            best, lowest, waited = frozen, reached, 0
        elif (waited := waited + 1) >= patience:
            break
    return best
