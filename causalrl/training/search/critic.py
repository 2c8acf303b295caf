"""The critic of the policy search: a network for the action values of the policy in hand.

It is regressed on λ-returns (Sutton and Barto 2018), which end with the horizon:

    G_t = r_t + gamma [V(h_t+1) + λ (G_t+1 - Q(h_t+1, a_t+1))],   V = Σ_a π Q.

A spline basis is too stiff for this where an outcome needs several states to be right at once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causalrl.constants.work import CRITIC_BATCH, CRITIC_STEPS
from causalrl.mechanisms import network

_LEARNING_RATE = 0.008

_TRACE = 0.7
"""The λ of the returns."""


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


class Perceptron:
    """A network in single precision, whose outputs start near 0, with its Adam optimiser."""

    def __init__(self, sizes: list[int], rng: np.random.Generator) -> None:
        self.rng = rng
        self.layers: list = []
        for depth, layer in enumerate(network.new_layers(sizes, rng), 2):
            scale = 0.7 if depth < len(sizes) else 0.1
            self.layers.append([(scale * part).float().requires_grad_() for part in layer])
        self.reset_optimiser()

    def reset_optimiser(self) -> None:
        self.optimiser = torch.optim.Adam([x for layer in self.layers for x in layer], fused=True)

    @torch.enable_grad()
    def descend(self, loss: Callable[[int], Tensor], rate: float, steps: int) -> None:
        """Minimise the loss, which is given each step's number, at a rate that falls to 0."""
        for step in range(steps):
            self.optimiser.zero_grad()
            loss(step).backward()
            self.optimiser.param_groups[0]["lr"] = rate * (1 - step / steps)
            self.optimiser.step()


class Critic(Perceptron):
    """Q as a state's value plus each action's advantage (Wang et al. 2016)."""

    def __call__(self, inputs: Tensor) -> Tensor:
        """Q, (..., action), from inputs that are (..., input)."""
        outputs = network.forward(self.layers, inputs)
        advantages = outputs[..., 1:]
        return outputs[..., :1] + advantages - advantages.mean(-1, keepdim=True)

    def fit(self, episodes: Episodes) -> None:
        """One turn of regression on the λ-returns."""
        values = self(episodes.inputs)
        taken = episodes.action[..., None]
        of_taken = values.gather(-1, taken)[..., 0]
        expected = (episodes.probabilities * values).sum(-1)
        returns = episodes.reward.clone()
        for step in range(len(returns) - 1, 0, -1):
            ahead = expected[step] + _TRACE * (returns[step] - of_taken[step])
            returns[step - 1] += episodes.discount[step - 1] * ahead
        inputs, taken, returns = (x[episodes.alive] for x in (episodes.inputs, taken, returns))

        def loss(_: int) -> Tensor:
            rows = torch.from_numpy(self.rng.integers(len(inputs), size=CRITIC_BATCH))
            return (self(inputs[rows]).gather(1, taken[rows])[:, 0] - returns[rows]).square().mean()

        self.descend(loss, _LEARNING_RATE, CRITIC_STEPS)
