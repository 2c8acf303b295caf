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

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from causalrl.constants.work import ACTOR_BATCH, ACTOR_UNITS
from causalrl.mechanisms import network
from causalrl.training.search.critic import Perceptron

_LEARNING_RATE = 0.018

_TRUST = 0.3
"""β, in SDs of the advantages."""

_PROPORTIONAL_GAIN = 1.5
_INTEGRAL_GAIN = 0.06
"""How log λ answers log(U / level): at once, and step by step."""

_MULTIPLIER_RANGE = 0.3, 100.0
"""A λ that sank any lower would take too long to come back."""

_SOFTNESS = 0.1
"""The temperature of the soft maximum over pairs, as a share of U."""

_FADING = 0.3
"""The weight of each batch in the running estimates of the total variations."""

_BARRED_LOGIT = -1e4

_LEAST_LOG_PROBABILITY = -7.0
"""A floor on π', which lets an action come back that was all but given up."""


class Histories(NamedTuple):
    """Decisions in every world."""

    table: Tensor
    """(decision, world, column). For each action, 1 if it is permitted; for each, 1 if it is not
    allowed and that is to be excused; and then the network's standardised inputs."""
    weight: np.ndarray


class Actor(Perceptron):
    """The policy's network, and the Lagrange multiplier λ."""

    def __init__(
        self, logged: Histories, shares: np.ndarray, actions: int, rng: np.random.Generator
    ) -> None:
        super().__init__([logged.table.shape[-1] - 2 * actions, ACTOR_UNITS, actions], rng)
        self.logged = logged
        self.shares = torch.tensor(shares).float()
        self.actions = actions
        self.multiplier = _MULTIPLIER_RANGE[0]
        self.recent: Tensor | float = 0
        """A fading mean of the total variations: (logged or deployed, pair of worlds)."""

    def log_probabilities(self, table: Tensor) -> Tensor:
        """log π, (action, ...). Sums over the actions then run along long rows, which is quick."""
        logits = network.forward(self.layers, table[..., 2 * self.actions :])
        logits = logits + _BARRED_LOGIT * (1 - table[..., : self.actions])
        return logits.movedim(-1, 0).contiguous().log_softmax(0)

    def _gaps(self, probabilities: Tensor, batch: Tensor) -> Tensor:
        """Each pair's mean total variation, from (action, logged or deployed, decision, world)."""
        one, other = np.triu_indices(len(self.shares), 1)
        first = probabilities[..., one]
        second = probabilities[..., other]
        gaps = abs(first - second).sum(0) / 2
        excused = batch[..., self.actions : 2 * self.actions].movedim(-1, 0)
        if excused.any():
            forced = (first * excused[..., other]).sum(0), (second * excused[..., one]).sum(0)
            gaps = gaps - torch.maximum(*forced)
        return gaps.mean(1)

    def train(
        self, deployed: Histories, advantages: Tensor, level: float | np.ndarray, steps: int
    ) -> None:
        """One round, on the histories that the policy leads to, and its advantages there.

        The `level` of unfairness is one number, or one for logged histories and one for deployed.
        """
        before = self.log_probabilities(deployed.table).clamp(_LEAST_LOG_PROBABILITY)
        scores = advantages.movedim(-1, 0) + _TRUST * before
        levels = torch.tensor(level).float().view(-1, 1)
        shape = steps, max(ACTOR_BATCH // (2 * len(self.shares)), 50)
        recorded, simulated = (
            torch.from_numpy(self.rng.choice(len(weight), shape, p=weight / weight.sum()))
            for _, weight in (self.logged, deployed)
        )

        def loss(step: int) -> Tensor:
            """The Lagrangian on one batch. It also moves the multiplier."""
            rows = simulated[step]
            batch = torch.stack([self.logged.table[recorded[step]], deployed.table[rows]])
            logs = self.log_probabilities(batch)
            probabilities = logs.exp()
            gains = probabilities[:, 1] * (scores[:, rows] - _TRUST * logs[:, 1])
            value = gains.sum(0).mean(0) @ self.shares
            gaps = self._gaps(probabilities, batch)
            # A batch is too small to say which gaps are largest, so the earlier ones do.
            self.recent += _FADING * (gaps.detach() - self.recent)
            used = (self.recent / levels).flatten()
            focus = (used / (_SOFTNESS * used.max() + 1e-9)).softmax(0)
            over = float(used.max().clamp(0.5, 2))
            penalty = self.multiplier * over**_PROPORTIONAL_GAIN * (focus @ gaps.flatten())
            self.multiplier = float(
                np.clip(self.multiplier * over**_INTEGRAL_GAIN, *_MULTIPLIER_RANGE)
            )
            return penalty - value

        self.reset_optimiser()  # Gradients shrink by orders of magnitude as the policy grows sure.
        self.descend(loss, _LEARNING_RATE, steps)
