"""Training the hidden layers of a small network, for use as a basis or as a Q function."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from causalrl.constants.work import MAX_NETWORK_BATCHES, NETWORK_BATCH_ROWS

Layers = list[tuple[Tensor, Tensor]]
"""Each layer's weight, (input, output), and its bias."""


def new_layers(sizes: Sequence[int], rng: np.random.Generator) -> Layers:
    """Random layers between these numbers of units, with weights of variance 1 / inputs."""
    return [
        (torch.tensor(rng.normal(0, 1 / math.sqrt(a), (a, b))), torch.tensor(rng.normal(0, 0.3, b)))
        for a, b in pairwise(sizes)
    ]


def forward(layers: Layers, x: Tensor) -> Tensor:
    """From (..., input) to (..., output), with tanh after every layer but the last."""
    *hidden, (last, last_bias) = layers
    for weight, bias in hidden:
        x = torch.tanh(x @ weight + bias)
    return x @ last + last_bias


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
    training = np.flatnonzero(~held_out)
    checking = np.flatnonzero(held_out) if held_out.any() else training
    best = layers
    lowest = float(loss(layers, checking))
    waited = 0
    live = [(w.clone().requires_grad_(), b.clone().requires_grad_()) for w, b in layers]
    optimiser = torch.optim.Adam([x for layer in live for x in layer], lr=learning_rate)
    batches = min(len(training) // NETWORK_BATCH_ROWS + 1, MAX_NETWORK_BATCHES)
    for _ in range(epochs):
        with torch.enable_grad():
            for batch in np.array_split(rng.permutation(training), batches):
                optimiser.zero_grad()
                loss(live, batch).backward()
                optimiser.step()
        frozen = [(w.detach().clone(), b.detach().clone()) for w, b in live]
        reached = float(loss(frozen, checking))
        waited += 1
        if reached < lowest:
            best = frozen
            lowest = reached
            waited = 0
        elif waited >= patience:
            break
    return best
