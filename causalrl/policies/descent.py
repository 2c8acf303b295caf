"""Training softmax networks for the most value at each of several levels of unfairness.

With histories h_w of the same person in each world, each round takes a network from π' to the π
that maximises

    E Σ_w share_w [Σ_a π(a | h_w) Q'(h_w, a) - β KL(π ‖ π')]  -  λ U,

where Q' and the histories are those of π'. Without β it would leap between extremes (Schulman et
al. 2015). U is a soft maximum of the mean total variation between two worlds: over pairs, posterior
draws, and logged and deployed histories. λ rises while U is over the level, and falls while it is
under (Cotter et al. 2019). A limited action has a price, which moves in the same way.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from causalrl.mechanisms import network
from causalrl.policies.learners import Network

_UNITS, _BATCH, _RATE, _DUAL_RATE, _TRUST = 24, 1200, 0.01, 0.02, 0.3
_SOFT, _MEMORY = 0.2, 0.02  # The maximum's softness, as a share of U, and its estimates' fading.
_BARRED, _FLOOR, _DAMPING = -1e4, -7.0, 10.0


@dataclass(frozen=True)
class Histories:
    """Decisions in every world."""

    table: Tensor
    """(decision, world, column): each action's advantage, whether it may be taken, the inputs."""
    draw: np.ndarray
    weight: np.ndarray

    def picks(self, steps: int, size: int, rng: np.random.Generator) -> np.ndarray:
        """Decisions in proportion to their weights: (step, draw, so many)."""
        rows = (np.flatnonzero(self.draw == k) for k in np.unique(self.draw))
        chances = ((x, self.weight[x] / self.weight[x].sum()) for x in rows)
        return np.stack([rng.choice(x, (steps, size), p=p) for x, p in chances], 1)


class Descent:
    """A network for each level, all trained at once."""

    def __init__(
        self,
        levels: Sequence[float],
        logged: Histories,
        shares: np.ndarray,
        limits: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.logged, self.rng, self.actions = logged, rng, len(limits)
        self.levels, self.shares, self.limits = (
            torch.tensor(x, dtype=torch.float32) for x in (levels, shares, limits)
        )
        inputs = logged.table[..., 2 * self.actions :].flatten(0, 1)
        self.centre, spread = inputs.mean(0), inputs.std(0, correction=0)
        self.spread = spread.where(spread > 1e-6 * self.centre.abs(), 1)
        self.unit = float(logged.table[..., : self.actions].std(correction=0)) or 1.0
        self.costs, self.prices = (
            torch.full((len(levels),), 0.3),
            torch.zeros(len(levels), self.actions),
        )
        self.recent = torch.zeros(len(levels), 1)
        fresh = network.new_layers([len(spread), _UNITS, self.actions], rng)
        self.layers = [
            (
                size * weight.float().repeat(len(levels), 1, 1),
                size * bias.float().repeat(len(levels), 1, 1),
            )
            for (weight, bias), size in zip(fresh, (0.5, 0.1), strict=True)
        ]

    def branch(self, factors: Sequence[float]) -> None:
        """Go on with a copy of each network for each multiple of its level."""
        self.levels = self.levels.outer(torch.tensor(factors).float()).flatten()
        copied = partial(torch.repeat_interleave, repeats=len(factors), dim=0)
        self.costs, self.prices, self.recent = map(copied, (self.costs, self.prices, self.recent))
        self.layers = [(copied(w.detach()), copied(b.detach())) for w, b in self.layers]

    def _logs(self, layers: network.Layers, batch: Tensor) -> Tensor:
        """With the actions first, sums over them run along long rows, which is far quicker."""
        _, allowed, x = batch.tensor_split([self.actions, 2 * self.actions], -1)
        logits = network.forward(layers, ((x - self.centre) / self.spread).flatten(1, -2))
        logits = logits.reshape(allowed.shape) + _BARRED * (1 - allowed)
        return logits.movedim(-1, 0).contiguous().log_softmax(0)

    def _step(self, batch: Tensor, before: network.Layers, slack: float) -> None:
        """Find the gradient, from (level, logged or deployed, draw, decision, world, column)."""
        deployed, (one, other) = batch[:, 1], np.triu_indices(len(self.shares), 1)
        pull = deployed[..., : self.actions].movedim(-1, 0) / self.unit
        # The floor lets an action come back that was all but given up.
        pull = pull + _TRUST * self._logs(before, deployed).clamp(min=_FLOOR)
        with torch.enable_grad():
            chances = (logs := self._logs(self.layers, batch)).exp()
            worth = (chances[:, :, 1] * (pull - _TRUST * logs[:, :, 1])).sum(0) @ self.shares
            gaps = (chances[..., one] - chances[..., other]).abs().sum(0).mean(3).flatten(1) / 2
            # A batch is too small to say which gaps are largest, so the earlier ones do.
            focus = (self.recent / (_SOFT * self.recent.mean(1, keepdim=True) + 1e-9)).softmax(1)
            unfairness = (focus.expand_as(gaps) * gaps).sum(1) / focus.expand_as(gaps).sum(1)
            excess = (chances[:, :, 1] @ self.shares).mean((2, 3)).T - self.limits
            # Squares damp the prices and the costs, which would overshoot (Hestenes 1969).
            over = (unfairness.detach() / (slack * self.levels) - 1).clamp(max=2)
            crowding = (self.prices + _DAMPING * excess).relu().square().sum() / (2 * _DAMPING)
            (
                (self.costs * (1 + over)) @ unfairness + crowding - worth.mean((1, 2)).sum()
            ).backward()
        self.recent = self.recent + _MEMORY * (gaps.detach() - self.recent)
        self.costs = (self.costs * (_DUAL_RATE * over).exp()).clamp(0.01, 100)
        self.prices = (self.prices + 5 * _DUAL_RATE * excess.detach()).clamp(min=0)

    def train(
        self, deployed: Sequence[Histories], steps: int, slack: float = 1.0, *, last: bool = False
    ) -> None:
        """One round. `deployed` holds the histories that each level's policy leads to.

        The levels are raised by the factor `slack`.
        """
        before = [(weight.detach().clone(), bias.detach().clone()) for weight, bias in self.layers]
        optimiser = torch.optim.Adam([x.requires_grad_() for own in self.layers for x in own])
        size = max(_BATCH // (2 * len(np.unique(self.logged.draw)) * len(self.shares)), 2)
        sets = [(x.table, x.picks(steps, size, self.rng)) for x in (self.logged, *deployed)]
        for step in range(steps):
            logged, *own = (table[picks[step]] for table, picks in sets)
            optimiser.zero_grad()
            self._step(torch.stack([torch.stack([logged, x]) for x in own]), before, slack)
            optimiser.param_groups[0]["lr"] = _RATE * (1 - last * step / steps)
            optimiser.step()

    @property
    def networks(self) -> list[Network]:
        centre, spread = (x[:, None].double().numpy() for x in (self.centre, self.spread))
        layers = [[x.detach().double().numpy() for x in layer] for layer in self.layers]
        own = ([(w[k], b[k, 0]) for w, b in layers] for k in range(len(self.levels)))
        return [Network(centre, spread, x) for x in own]
