"""The actor of the policy search: a softmax network, trained on a Lagrangian.

With histories h_w of the same person in each world, each round takes the network from π' to the π
that maximises

    E Σ_w share_w [Σ_a π(a | h_w) Q'(h_w, a) - β KL(π ‖ π')]  -  λ U,

where Q' and the histories are those of π'. Without β it would leap between extremes (Schulman et
al. 2015). U is the mean total variation between two worlds: for the worst pair, and the worse of
logged and deployed histories. The multiplier λ rises while U is over its level, and falls while it
is under, by proportional and integral control (Stooke et al. 2020).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causalrl.mechanisms import network
from causalrl.training.search.critic import descend, optimiser_of, trainable

_UNITS, _BATCH, _RATE = 32, 1800, 0.018
_TRUST = 0.3  # β, in SDs of the advantages.
_GAIN, _DUAL_RATE = 1.5, 0.06  # How log λ answers log(U / level): at once, and step by step.
_RANGE = 0.3, 100.0  # Of λ. One that sank any lower would take too long to come back.
_SOFT, _MEMORY = 0.1, 0.3  # The maximum's softness, as a share of U, and its estimates' fading.
_BARRED, _FLOOR = -1e4, -7.0

Level = float | np.ndarray
"""A level of unfairness, or one for logged histories and one for deployed."""


@dataclass(frozen=True)
class Histories:
    """Decisions in every world."""

    table: Tensor
    """(decision, world, column). For each action, 1 if it is permitted; for each, 1 if it is not
    allowed and that is to be excused; and then the network's standardised inputs."""
    weight: np.ndarray

    def picks(self, steps: int, size: int, rng: np.random.Generator) -> Tensor:
        """Decisions in proportion to their weights: (step, so many)."""
        probabilities = self.weight / self.weight.sum()
        return torch.from_numpy(rng.choice(len(probabilities), (steps, size), p=probabilities))


class Actor:
    def __init__(
        self, logged: Histories, shares: np.ndarray, actions: int, rng: np.random.Generator
    ) -> None:
        self.logged = logged
        self.shares = torch.tensor(shares, dtype=torch.float32)
        self.actions = actions
        self.rng = rng
        self.layers = trainable([logged.table.shape[-1] - 2 * actions, _UNITS, actions], rng)
        self.multiplier = _RANGE[0]
        self.recent = torch.zeros(1, dtype=torch.float32)
        """A fading mean of the total variations: (logged or deployed, pair of worlds)."""

    def log_chances(self, table: Tensor) -> Tensor:
        """With the actions first, sums over them run along long rows, which is far quicker."""
        logits = network.forward(self.layers, table[..., 2 * self.actions :])
        logits = logits + _BARRED * (1 - table[..., : self.actions])
        return logits.movedim(-1, 0).contiguous().log_softmax(0)

    def _gaps(self, probabilities: Tensor, batch: Tensor) -> Tensor:
        """Each pair's mean total variation, from (action, logged or deployed, decision, world)."""
        one, other = np.triu_indices(len(self.shares), 1)
        first, second = probabilities[..., one], probabilities[..., other]
        gaps = (first - second).abs().sum(0) / 2
        if (excused := batch[..., self.actions : 2 * self.actions].movedim(-1, 0)).any():
            forced = (first * excused[..., other]).sum(0), (second * excused[..., one]).sum(0)
            gaps = gaps - torch.maximum(*forced)
        return gaps.mean(1)

    @torch.enable_grad()
    def _step(self, batch: Tensor, pull: Tensor, levels: Tensor) -> None:
        """Find the gradient, and move the multiplier."""
        logs = self.log_chances(batch)
        probabilities = logs.exp()
        value = (probabilities[:, 1] * (pull - _TRUST * logs[:, 1])).sum(0).mean(0) @ self.shares
        gaps = self._gaps(probabilities, batch)
        # A batch is too small to say which gaps are largest, so the earlier ones do.
        self.recent = self.recent + _MEMORY * (gaps.detach() - self.recent)
        used = (self.recent / levels).flatten()
        focus = (used / (_SOFT * used.max() + 1e-9)).softmax(0)
        over = float(used.max().clamp(0.5, 2))
        (self.multiplier * over**_GAIN * (focus @ gaps.flatten()) - value).backward()
        self.multiplier = float(np.clip(self.multiplier * over**_DUAL_RATE, *_RANGE))

    def train(self, deployed: Histories, advantages: Tensor, level: Level, steps: int) -> None:
        """One round, on the histories that the policy leads to, and its advantages there."""
        # The floor lets an action come back that was all but given up.
        before = self.log_chances(deployed.table).clamp(min=_FLOOR)
        pull = advantages.movedim(-1, 0) + _TRUST * before
        levels = torch.tensor(level).float().view(-1, 1)
        size = max(_BATCH // (2 * len(self.shares)), 50)
        recorded, own = (x.picks(steps, size, self.rng) for x in (self.logged, deployed))
        # A new optimiser, as gradients shrink by orders of magnitude when the policy grows sure.
        for step in descend(optimiser_of(self.layers), _RATE, steps):
            batch = torch.stack([self.logged.table[recorded[step]], deployed.table[own[step]]])
            self._step(batch, pull[:, own[step]], levels)
