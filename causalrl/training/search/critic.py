"""The critic of the policy search: a network for the action values of the policy in hand.

It is regressed on λ-returns (Sutton and Barto 2018), which end with the horizon:

    G_t = r_t + gamma [V(h_t+1) + λ (G_t+1 - Q(h_t+1, a_t+1))],   V = Σ_a π Q.

A spline basis is too stiff for this where an outcome needs several states to be right at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causalrl.mechanisms import network

_UNITS, _BATCH, _RATE, _TRACE = 48, 512, 0.008, 0.7


@dataclass(frozen=True)
class Episodes:
    """Simulated people's own worlds. Every tensor begins with the axes (step, person)."""

    inputs: Tensor
    probabilities: Tensor
    """The policy's, by action."""
    action: Tensor
    reward: Tensor
    discount: Tensor
    """What the next step counts for: 0 after an ending."""
    alive: Tensor


def trainable(sizes: list[int], rng: np.random.Generator) -> network.Layers:
    """A network in single precision, whose outputs start near 0."""
    layers = network.new_layers(sizes, rng)
    scales = [0.7] * (len(layers) - 1) + [0.1]
    return [
        ((scale * weight).float().requires_grad_(), (scale * bias).float().requires_grad_())
        for (weight, bias), scale in zip(layers, scales, strict=True)
    ]


def optimiser_of(layers: network.Layers) -> torch.optim.Adam:
    return torch.optim.Adam([x for layer in layers for x in layer], fused=True)


def descend(optimiser: torch.optim.Adam, rate: float, steps: int) -> Iterator[int]:
    """Each step's number. The caller finds a gradient, and the rate falls to 0."""
    for step in range(steps):
        optimiser.zero_grad()
        yield step
        optimiser.param_groups[0]["lr"] = rate * (1 - step / steps)
        optimiser.step()


class ActionValues:
    """Q as a state's value plus each action's advantage (Wang et al. 2016)."""

    def __init__(self, inputs: int, actions: int, rng: np.random.Generator) -> None:
        self.rng = rng
        self.layers = trainable([inputs, _UNITS, _UNITS, 1 + actions], rng)
        self.optimiser = optimiser_of(self.layers)

    def __call__(self, inputs: Tensor) -> Tensor:
        found = network.forward(self.layers, inputs)
        advantages = found[..., 1:]
        return found[..., :1] + advantages - advantages.mean(-1, keepdim=True)

    def _targets(self, episodes: Episodes) -> Tensor:
        values, taken = self(episodes.inputs), episodes.action[..., None]
        own = values.gather(-1, taken)[..., 0]
        expected = (episodes.probabilities * values).sum(-1)
        targets = episodes.reward.clone()
        for step in range(len(targets) - 1, 0, -1):
            ahead = expected[step] + _TRACE * (targets[step] - own[step])
            targets[step - 1] += episodes.discount[step - 1] * ahead
        return targets

    def fit(self, episodes: Episodes, steps: int) -> None:
        inputs = episodes.inputs[episodes.alive]
        taken = episodes.action[episodes.alive][:, None]
        targets = self._targets(episodes)[episodes.alive][:, None]
        for _ in descend(self.optimiser, _RATE, steps):
            rows = torch.from_numpy(self.rng.integers(len(inputs), size=_BATCH))
            with torch.enable_grad():
                errors = self(inputs[rows]).gather(1, taken[rows]) - targets[rows]
                errors.square().mean().backward()
