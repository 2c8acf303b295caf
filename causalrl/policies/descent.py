"""The actor of the policy search: a softmax network, trained on a Lagrangian.

With histories h_w of the same person in each world, each round takes the network from π' to the π
that maximises

    E Σ_w share_w [Σ_a π(a | h_w) Q'(h_w, a) - β KL(π ‖ π')]  -  λ U  -  Σ_a price_a E π(a),

where Q' and the histories are those of π'. Without β it would leap between extremes (Schulman et
al. 2015). U is the mean total variation between two worlds: for the worst pair, and the worse of
logged and deployed histories. The multiplier λ rises while U is over its level, and falls while it
is under, by proportional and integral control (Stooke et al. 2020). So does an action's price.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causalrl.mechanisms import network
from causalrl.policies.action_values import optimiser_of, trainable
from causalrl.policies.learners import Network

_UNITS, _BATCH, _RATE = 32, 1800, 0.018
_TRUST = 0.3  # β, in SDs of the advantages.
_GAIN, _DUAL_RATE = 1.5, 0.06  # How log λ answers log(U / level): at once, and step by step.
_RANGE = 0.3, 100  # Of λ. One that sank any lower would take too long to come back.
_SOFT, _MEMORY = 0.1, 0.3  # The maximum's softness, as a share of U, and its estimates' fading.
_BARRED, _FLOOR, _DAMPING = -1e4, -7.0, 10.0


@dataclass(frozen=True)
class Histories:
    """Decisions in every world. Every tensor begins with the axes (decision, world)."""

    inputs: Tensor
    """Standardised."""
    permitted: Tensor
    """1 for each action that the design and the guard let through."""
    excused: Tensor
    """1 for each action that the design does not allow, if eligibility is not to count."""
    weight: np.ndarray
    """(decision,)."""

    def picks(self, steps: int, size: int, rng: np.random.Generator) -> Tensor:
        """Decisions in proportion to their weights: (step, so many)."""
        chances = self.weight / self.weight.sum()
        return torch.from_numpy(rng.choice(len(chances), (steps, size), p=chances))


class Actor:
    def __init__(
        self, logged: Histories, shares: np.ndarray, limits: np.ndarray, rng: np.random.Generator
    ) -> None:
        """`shares` are the groups', and `limits` the actions' capacities."""
        self.logged = logged
        self.rng = rng
        self.shares = torch.tensor(shares, dtype=torch.float32)
        self.limits = torch.tensor(limits, dtype=torch.float32)
        self.layers = trainable([logged.inputs.shape[-1], _UNITS, len(limits)], rng)
        self.multiplier = float(_RANGE[0])
        self.prices = torch.zeros_like(self.limits)
        self.recent = torch.zeros(1, dtype=torch.float32)
        """A fading mean of the total variations: (logged or deployed, pair of worlds)."""

    def _logs(self, inputs: Tensor, permitted: Tensor) -> Tensor:
        """With the actions first, sums over them run along long rows, which is far quicker."""
        logits = network.forward(self.layers, inputs)
        return (logits + _BARRED * (1 - permitted)).movedim(-1, 0).contiguous().log_softmax(0)

    def _gaps(self, chances: Tensor, excused: Tensor) -> Tensor:
        """Each pair's mean total variation, from (action, logged or deployed, decision, world)."""
        one, other = np.triu_indices(len(self.shares), 1)
        first, second = chances[..., one], chances[..., other]
        gaps = (first - second).abs().sum(0) / 2
        if excused.any():
            forced = (first * excused[..., other]).sum(0), (second * excused[..., one]).sum(0)
            gaps = gaps - torch.maximum(*forced)
        return gaps.mean(1)

    def _batch(self, deployed: Histories, recorded: Tensor, own: Tensor) -> list[Tensor]:
        """The inputs, `permitted` and `excused`: (logged or deployed, decision, world, ...)."""
        return [
            torch.stack([getattr(self.logged, name)[recorded], getattr(deployed, name)[own]])
            for name in ("inputs", "permitted", "excused")
        ]

    def _step(self, batch: list[Tensor], pull: Tensor, levels: Tensor) -> None:
        """Find the gradient, and move the multipliers."""
        inputs, permitted, excused = batch
        with torch.enable_grad():
            logs = self._logs(inputs, permitted)
            chances = logs.exp()
            value = (chances[:, 1] * (pull - _TRUST * logs[:, 1])).sum(0).mean(0) @ self.shares
            gaps = self._gaps(chances, excused.movedim(-1, 0))
            # A batch is too small to say which gaps are largest, so the earlier ones do.
            self.recent = self.recent + _MEMORY * (gaps.detach() - self.recent)
            used = (self.recent / levels[:, None]).flatten()
            focus = (used / (_SOFT * used.max() + 1e-9)).softmax(0)
            over = float(used.max().clamp(0.5, 2).log())
            excess = chances[:, 1].mean(1) @ self.shares - self.limits
            # The square damps the prices, which would overshoot (Hestenes 1969).
            crowding = (self.prices + _DAMPING * excess).relu().square().sum() / (2 * _DAMPING)
            penalty = self.multiplier * math.exp(_GAIN * over) * (focus @ gaps.flatten())
            (penalty + crowding - value).backward()
        self.multiplier = float(np.clip(self.multiplier * np.exp(_DUAL_RATE * over), *_RANGE))
        self.prices = (self.prices + 2.5 * _DUAL_RATE * excess.detach()).clamp(min=0)

    def train(
        self, deployed: Histories, advantages: Tensor, levels: np.ndarray, steps: int
    ) -> None:
        """One round, on the histories that the policy leads to, and its advantages there.

        The `levels` are for logged and for deployed unfairness.
        """
        # The floor lets an action come back that was all but given up.
        before = self._logs(deployed.inputs, deployed.permitted).clamp(min=_FLOOR)
        pull = advantages.movedim(-1, 0) + _TRUST * before
        size = max(_BATCH // (2 * len(self.shares)), 50)
        picks = [x.picks(steps, size, self.rng) for x in (self.logged, deployed)]
        # A new one, as gradients shrink by orders of magnitude when the policy grows sure.
        optimiser = optimiser_of(self.layers)
        for step, (recorded, own) in enumerate(zip(*picks, strict=True)):
            optimiser.zero_grad()
            self._step(
                self._batch(deployed, recorded, own), pull[:, own], torch.tensor(levels).float()
            )
            optimiser.param_groups[0]["lr"] = _RATE * (1 - step / steps)
            optimiser.step()

    def network(self, centre: Tensor, spread: Tensor) -> Network:
        """For inputs as they were before they were standardised by these."""
        layers = [[x.detach().double().numpy() for x in layer] for layer in self.layers]
        return Network(centre[:, None].numpy(), spread[:, None].numpy(), layers)
