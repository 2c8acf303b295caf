"""Integrating out each person's latent traits, by adaptive Gauss-Hermite quadrature."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from causalrl.inference.objective import Objective
from causalrl.scm.equation import Values
from causalrl.scm.model import Model
from causalrl.scm.panel import Panel


def tied(model: Model) -> list[str]:
    """The equations of the latent traits and of their children, which are fitted together."""
    latent = set(model.graph.latent)
    return [name for name, e in model.equations.items() if latent & {e.node, *e.parents}]


class Marginal(Objective):
    """The likelihood of each person, summed over a grid of that person's traits.

    A continuous trait's grid is laid over the posterior of its noise. It then stays put while
    the parameters move, as in importance sampling. A discrete trait is enumerated.
    """

    def __init__(self, panel: Panel, names: Sequence[str]) -> None:
        super().__init__(panel, names)
        model, people = panel.model, len(panel.data)
        self.traits = [model.equations[node] for node in model.graph.ordered(model.graph.latent)]
        nodes, weights = np.polynomial.hermite_e.hermegauss({1: 11, 2: 7}.get(len(self.traits), 5))
        smooth = list(zip(nodes, np.log(weights / weights.sum()), strict=True))
        axes = [[(k, 0.0) for k in range(t.levels)] if t.levels else smooth for t in self.traits]
        grid = torch.tensor(list(product(*axes)), dtype=torch.float64)
        self.grid, self.grid_weight = grid[..., 0], grid[..., 1].sum(1)
        self.mean = torch.zeros(len(self.traits), people, dtype=torch.float64)
        self.spread = torch.ones_like(self.mean)
        self.values: dict[str, Tensor] = {}

    def _place(self, parameters: Values) -> Tensor:
        """Lay the grid, and return its noise: (point, trait, person)."""
        noise = self.mean + self.spread * self.grid[..., None]
        batched = {site: value[None] for site, value in parameters.items()}
        self.offset = self.grid_weight[:, None]
        for k, trait in enumerate(self.traits):
            if trait.levels:
                self.values[trait.node] = self.grid[:, k, None].expand_as(noise[:, k])
                continue
            parents = {p: self.values.get(p, self.panel.values[p])[None] for p in trait.parents}
            value = trait.replay(batched, parents, noise[None, :, k, :, None])
            self.values[trait.node] = value[0]
            ratio = (self.grid[:, k, None].square() - noise[:, k].square()) / 2 + self.spread[
                k
            ].log()
            self.offset = self.offset + ratio - trait.log_density(batched, parents, value)[0]
        self.grid_rows = [
            {
                name: self.values[name][:, person].flatten()
                if name in self.values
                else values.repeat(len(self.grid))
                for name, values in rows.items()
            }
            for rows, (person, _) in zip(self.rows, self.cells, strict=True)
        ]
        return noise

    def joint(self, parameters: Values) -> tuple[Tensor, Tensor]:
        """The log weight of each grid point for each person, and the log prior."""
        densities, prior = self.terms(parameters, self.grid_rows)
        total = self.offset.expand(len(self.grid), len(self.panel.data))
        for density, (person, _) in zip(densities, self.cells, strict=True):
            rows = density.reshape(len(self.grid), len(person))
            total = total.index_add(1, torch.from_numpy(person), rows)
        return total, prior

    def likelihood_and_prior(self, parameters: Values) -> tuple[Tensor, Tensor]:
        total, prior = self.joint(parameters)
        return total.logsumexp(0).sum(), prior

    @torch.no_grad()
    def settle(self, parameters: Values) -> None:
        """Move each person's grid to the mean and SD of the noise that it itself finds."""
        for _ in range(15):
            noise = self._place(parameters)
            weights = self.joint(parameters)[0].nan_to_num(-np.inf).softmax(0)[:, None]
            mean = (weights * noise).sum(0).nan_to_num().clamp(-8, 8)
            spread = (weights * (noise - mean).square()).sum(0).sqrt().nan_to_num(1.0)
            smooth = torch.tensor([not trait.levels for trait in self.traits])[:, None]
            moved = ((mean - self.mean).abs() + (spread - self.spread).abs()) / self.spread
            if (moved * smooth).max() < 0.1:
                return
            self.mean, self.spread = mean, torch.maximum(spread, self.spread / 2).clamp(1e-3, 1.5)
        self._place(parameters)

    def adapt(self, point: np.ndarray) -> bool:
        self.settle(self.coordinates.parameters(torch.tensor(point)))
        return True
