"""Integrating out each person's latent traits, by adaptive Gauss-Hermite quadrature."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from causalrl.inference.objective import Objective, blocks
from causalrl.model.bound import Values
from causalrl.model.equation import Equation
from causalrl.model.handlers import thawing
from causalrl.model.records import Records

_NODES = {1: 11, 2: 7, 3: 5}  # On each axis, by the number of continuous traits.
_CLOSE = 0.1, 1.2  # A shift in SDs, and a ratio of variances.


@dataclass(frozen=True)
class _Grid:
    """Nodes at `mean + root @ node` in the continuous traits' noise, for each (class, person).

    A class is one combination of the discrete traits' levels.
    """

    mean: Tensor
    root: Tensor
    offset: Tensor
    """The log quadrature weight over the prior density, (point, person)."""
    rows: list[dict[str, Tensor]]
    traits: dict[str, Tensor]


@dataclass(frozen=True)
class _Found:
    """The posterior that a grid finds, in the grid's own units, for each (class, person)."""

    share: Tensor
    shift: Tensor
    variances: Tensor
    axes: Tensor

    def beyond(self, shift: float, ratio: float) -> Tensor:
        """The people for whom a class that matters is off the grid's centre, or of another size."""
        off = (self.shift.abs() > shift) | (self.variances > ratio) | (self.variances < 1 / ratio)
        return (off.any(-1) & (self.share > 1e-9)).any(0)


class Marginal(Objective):
    """The likelihood of each person, summed over a grid of that person's traits.

    p(records) ≈ Σ_k w_k p(records | u_k) p(u_k) / q(u_k), at the Gauss-Hermite nodes u_k of a
    normal q (Naylor and Smith 1982).

    Discrete traits are enumerated. The grid of the continuous ones is laid over the posterior of
    their noise. It then stays put while the parameters move a little, as in importance sampling.
    """

    def __init__(self, records: Records, equations: Sequence[Equation]) -> None:
        super().__init__(records, equations)
        model = records.model
        self.traits = [e for node in model.traits if (e := model.equation(node, 0))]
        self.smooth = [trait.node for trait in self.traits if not trait.space.levels]
        levels = {
            trait.node: range(trait.space.levels) for trait in self.traits if trait.space.levels
        }
        classes = torch.tensor(list(product(*levels.values())), dtype=torch.float64)
        self.classes, size = dict(zip(levels, classes.T, strict=True)), len(self.smooth)
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES.get(size, 1))
        self.edge = float(nodes[-1])
        self.reach = 0.35 * self.edge, 2.0  # Within these limits, the sum is accurate.
        self.nodes, masses = (
            torch.tensor(list(product(x, repeat=size)), dtype=torch.float64)
            for x in (nodes, np.log(weights / weights.sum()))
        )
        self.log_weights = masses.sum(1) + self.nodes.square().sum(1) / 2
        self.shape = len(classes), len(self.nodes), len(records.data)
        self.grid: _Grid | None = None
        self.settled = torch.ones(len(records.data), dtype=torch.bool)

    @thawing
    def _values(
        self, parameters: Values, levels: Values, noise: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The traits for noise shaped (point, person, trait), and the continuous ones' density."""
        batched = {site: value[None] for site, value in parameters.items()}
        values, density = dict(levels), torch.zeros(noise.shape[:-1], dtype=torch.float64)
        for trait in (trait for trait in self.traits if not trait.space.levels):
            parents = {p: values.get(p, self.records.values[p])[None] for p in trait.parents}
            own = noise[None, ..., self.smooth.index(trait.node), None]
            value = trait.replay(batched, parents, own)
            values[trait.node] = value[0]
            density = density + trait.log_density(batched, parents, value)[0]
        return values, density

    def _place(self, parameters: Values, mean: Tensor, root: Tensor) -> _Grid:
        noise = mean[:, None] + torch.einsum("cpij,nj->cnpi", root, self.nodes)
        levels = {
            node: x[:, None, None].expand(self.shape).flatten(0, 1)
            for node, x in self.classes.items()
        }
        values, density = self._values(parameters, levels, noise.flatten(0, 1))
        volume = torch.linalg.slogdet(root)[1][:, None]
        weights = self.log_weights[:, None] + volume - noise.square().sum(-1) / 2
        rows = [
            {
                name: values[name][:, person].flatten()
                if name in values
                else x.repeat(len(density))
                for name, x in columns.items()
            }
            for columns, (person, _) in zip(self.rows, self.cells, strict=True)
        ]
        return _Grid(mean, root, weights.flatten(0, 1) - density, rows, values)

    def _joint(self, parameters: Values, grid: _Grid) -> tuple[Tensor, Tensor]:
        """The log weight of each (point, person), and the log prior."""
        (densities, prior), total = self.terms(parameters, grid.rows), grid.offset
        for density, (person, _) in zip(densities, self.cells, strict=True):
            rows = density.reshape(len(total), len(person))
            total = total.index_add(1, torch.from_numpy(person), rows)
        return total, prior

    def _found(self, total: Tensor) -> _Found:
        total = total.detach().nan_to_num(-np.inf, neginf=-np.inf).reshape(self.shape)
        weights, size = total.softmax(1), len(self.smooth)
        # Where no point is possible there is nothing to move towards.
        even = (self.log_weights - self.nodes.square().sum(1) / 2).exp()[:, None]
        weights = torch.where(weights.isnan(), even, weights).transpose(1, 2)
        shift = weights @ self.nodes
        squares = weights @ (self.nodes[:, :, None] * self.nodes[:, None]).flatten(1)
        spread = squares.reshape(*shift.shape, size) - shift[..., None] * shift[..., None, :]
        share = total.logsumexp(1).softmax(0).nan_to_num(1 / len(total))
        return _Found(share, shift, *torch.linalg.eigh(spread))

    def _moved(self, grid: _Grid, found: _Found) -> tuple[Tensor, Tensor]:
        """The mean and root that a grid finds. It shrinks by steps, so as not to lose the peak."""
        mean = grid.mean + (grid.root @ found.shift[..., None])[..., 0]
        # Mass on the outermost node has its peak further out, and a wider grid gets there sooner.
        outside = (found.shift.abs() > 0.9 * self.edge).any(-1, keepdim=True)
        outside &= grid.root.square().sum((-1, -2))[..., None] < 1
        sizes = torch.where(outside, 2, found.variances.clamp(0.25, 4).sqrt())
        return mean.clamp(-30, 30), grid.root @ (found.axes * sizes[..., None, :]) @ found.axes.mT

    @torch.no_grad()
    def _settle(self, parameters: Values, limits: tuple[float, float]) -> tuple[_Grid, _Found]:
        """Each person's grid, moved to within `limits` of the mean and spread that it finds."""
        grid = self.grid
        if grid is None:
            size = len(self.smooth)
            mean = torch.zeros(self.shape[0], self.shape[2], size, dtype=torch.float64)
            root = torch.eye(size, dtype=torch.float64).expand(*mean.shape, size)
        else:
            mean, root = grid.mean, grid.root
        for _ in range(20):
            grid = self._place(parameters, mean, root)
            found = self._found(self._joint(parameters, grid)[0])
            if not (found.beyond(*limits) & self.settled).any():
                break
            mean, root = self._moved(grid, found)
        assert grid is not None
        return grid, found

    def settle(self, parameters: Values) -> None:
        """Lay the grid for these parameters. Whoever it cannot fit is not tried again."""
        self.settled = torch.ones_like(self.settled)
        self.grid, found = self._settle(parameters, _CLOSE)
        self.settled = ~found.beyond(*_CLOSE)

    def by_point(self, parameters: Values) -> tuple[Tensor, Tensor, Values]:
        """The terms of the sum, (point, person), as logs; the log prior; and the traits there."""
        if self.grid is None:
            self.settle(parameters)
        assert self.grid is not None
        grid = self.grid
        total, prior = self._joint(parameters, grid)
        # A long record pins a trait down, and then a small change of parameters leaves the grid.
        if (self._found(total).beyond(*self.reach) & self.settled).any():
            grid = self._settle(parameters, self.reach)[0]
            total, prior = self._joint(parameters, grid)
        return total, prior, grid.traits

    def likelihood_and_prior(self, parameters: Values) -> tuple[Tensor, Tensor]:
        total, prior, _ = self.by_point(parameters)
        read = {parent for equation in self.equations for parent in equation.parents}
        return total.logsumexp(0) @ torch.tensor(self.records.data.evidence(read)), prior

    def adapt(self, point: np.ndarray) -> bool:
        self.settle(self.coordinates.parameters(torch.tensor(point)))
        return True

    @torch.no_grad()
    def sample(self, parameters: Values, draws: int, rng: np.random.Generator) -> dict[str, Tensor]:
        """Each trait, (draw, person): a class by its posterior share, and then normal noise."""
        sites, people = self.coordinates.shapes, torch.arange(self.shape[2])
        samples, before = [], None
        for k in range(draws):
            own = {site: parameters[site][k % len(parameters[site])] for site in sites}
            if before is None or not all(torch.equal(own[site], before[site]) for site in sites):
                if self.grid is None:
                    self.settle(own)
                grid, found = self._settle(own, self.reach)
                (mean, root), before = self._moved(grid, found), own
            chance = torch.from_numpy(rng.random(len(people)))
            chosen = (found.share.cumsum(0)[:-1] < chance).sum(0)
            fresh = torch.from_numpy(rng.standard_normal((len(people), len(self.smooth), 1)))
            noise = mean[chosen, people] + (root[chosen, people] @ fresh)[..., 0]
            levels = {node: x[chosen][None] for node, x in self.classes.items()}
            samples.append(self._values(own, levels, noise[None])[0])
        return {t.node: torch.cat([sample[t.node] for sample in samples]) for t in self.traits}


def objectives(records: Records, equations: Iterable[Equation]) -> list[Objective]:
    """One for each independent block. That of the latent traits, if there are any, comes last."""
    traits = records.model.traits
    return [
        (Marginal if any(e.node in traits for e in block) else Objective)(records, block)
        for block in blocks(records.model, equations)
    ]
