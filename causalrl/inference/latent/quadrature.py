"""Integrating out each person's latent traits, by adaptive Gauss-Hermite quadrature.

A *class* is one combination of the discrete traits' levels. Each class of each person has its own
grid of nodes, in the noise of the continuous traits. A *particle* is one node of one class.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from causalrl.constants.work import MAX_GRID_MOVES, QUADRATURE_NODES
from causalrl.inference.objective import Objective, blocks
from causalrl.model.bound import Values
from causalrl.model.equation import Equation
from causalrl.model.handlers import thawing
from causalrl.model.records import Records

_CLOSE = 0.1, 1.2
"""The shift in SDs, and the ratio of variances, within which a grid lies over its posterior."""


def _combinations(axes: Iterable) -> Tensor:
    """The Cartesian product: (combination, axis). That of no axes has one empty row."""
    return torch.tensor(list(product(*axes)), dtype=torch.float64)


class _Grid:
    """Particles at `mean + root @ node`, for each (class, person)."""

    def __init__(self, marginal: Marginal, parameters: Values, mean: Tensor, root: Tensor) -> None:
        self.placement = mean, root
        nodes = marginal.nodes
        noise = mean[:, None] + torch.einsum("cpij,nj->cnpi", root, nodes)
        classes = torch.arange(len(mean))[:, None, None].expand(marginal.shape).flatten(0, 1)
        traits, density = marginal.traits(parameters, classes, noise.flatten(0, 1))
        self.traits = traits
        weights = marginal.weights.log() + nodes.square().sum(1) / 2
        weights = weights[:, None] + root.slogdet()[1][:, None] - noise.square().sum(-1) / 2
        self.offset = weights.flatten(0, 1) - density
        """The log quadrature weight over the prior density: (particle, person)."""
        self.rows = [
            {
                name: traits[name][:, person].flatten()
                if name in traits
                else x.repeat(len(classes))
                for name, x in columns.items()
            }
            for columns, (person, _) in zip(marginal.rows, marginal.cells, strict=True)
        ]
        """The objective's rows, with a copy for each particle."""


class _Posterior:
    """A grid's particles, weighted under one draw of the parameters.

    The moments are in the grid's own units, for each (class, person).
    """

    def __init__(self, marginal: Marginal, grid: _Grid, parameters: Values) -> None:
        self.grid = grid
        self.log_weights, self.log_prior = marginal.by_person(parameters, grid.rows, grid.offset)
        logs = self.log_weights.detach().nan_to_num(-np.inf, neginf=-np.inf).reshape(marginal.shape)
        self.share = logs.logsumexp(1).softmax(0).nan_to_num(1 / len(logs))
        weights = logs.softmax(1).mT
        # Where no particle is possible there is nothing to move towards.
        weights = marginal.weights.where(weights.isnan(), weights)
        nodes = marginal.nodes
        self.shift = shift = weights @ nodes
        squares = torch.einsum("cpn,nij->cpij", weights, nodes[..., None] * nodes[:, None])
        covariance = squares - shift[..., None] * shift[..., None, :]
        self.variances, self.axes = torch.linalg.eigh(covariance)
        self.edge = marginal.edge

    def beyond(self, shift: float, ratio: float) -> Tensor:
        """The people for whom a class that matters is off the grid's centre, or of another size."""
        off = (self.shift.abs() > shift) | (self.variances > ratio) | (self.variances < 1 / ratio)
        return (off.any(-1) & (self.share > 1e-9)).any(0)

    def placement(self) -> tuple[Tensor, Tensor]:
        """The mean and root to move the grid to. It shrinks by steps, so as to keep the peak."""
        mean, root = self.grid.placement
        mean = mean + (root @ self.shift[..., None])[..., 0]
        # Mass on the outermost node has its peak further out, and a wider grid gets there sooner.
        outside = (self.shift.abs() > 0.9 * self.edge).any(-1)
        outside &= root.square().sum((-1, -2)) < 1
        sizes = self.variances.clamp(0.25, 4).sqrt()
        sizes[outside] = 2
        return mean.clamp(-30, 30), root @ (self.axes * sizes[..., None, :]) @ self.axes.mT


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
        self.continuous = {}
        """The equation of each continuous trait."""
        levels = {}
        for trait in filter(None, (model.equation(node, 0) for node in model.traits)):
            if trait.space.levels:
                levels[trait.node] = range(trait.space.levels)
            else:
                self.continuous[trait.node] = trait
        classes = _combinations(levels.values())
        self.classes = dict(zip(levels, classes.T, strict=True))
        size = len(self.continuous)
        nodes, weights = np.polynomial.hermite_e.hermegauss(QUADRATURE_NODES[size])
        self.nodes = _combinations([nodes] * size)
        self.weights = _combinations([weights / weights.sum()] * size).prod(1)
        self.edge = nodes[-1]
        self.reach = 0.35 * self.edge, 2.0
        """The shift and the ratio of variances within which the sum is accurate."""
        self.shape = len(classes), len(self.nodes), len(records.data)
        self.grid: _Grid | None = None
        mean = self.nodes.new_zeros(len(classes), len(records.data), size)
        self._placement = mean, torch.diag_embed(mean + 1)
        """Where a search for the posterior starts: at first, over the prior."""

    @thawing
    def traits(self, parameters: Values, classes: Tensor, noise: Tensor) -> tuple[Values, Tensor]:
        """The traits, and the continuous ones' log density, all (particle, person).

        `classes` has that shape too, and `noise` has one more axis, of continuous traits.
        """
        draw = {site: value[None] for site, value in parameters.items()}
        traits = {node: levels[classes] for node, levels in self.classes.items()}
        density = noise.new_zeros(classes.shape)
        for k, (node, equation) in enumerate(self.continuous.items()):
            parents = {p: traits.get(p, self.records.values[p])[None] for p in equation.parents}
            value = equation.replay(draw, parents, noise[None, ..., k, None])
            traits[node] = value[0]
            density += equation.log_density(draw, parents, value)[0]
        return traits, density

    @torch.no_grad()
    def _search(self, parameters: Values, limits: tuple[float, float]) -> _Posterior:
        """Move each person's grid to within `limits` of the moments that it finds."""
        placement = self._placement
        for _ in range(MAX_GRID_MOVES):
            posterior = _Posterior(self, _Grid(self, parameters, *placement), parameters)
            if not (posterior.beyond(*limits) & self.fitted).any():
                break
            placement = posterior.placement()
        return posterior

    def _lay(self, parameters: Values) -> _Grid:
        """Lay the grid for these parameters. Whoever it cannot fit is not tried again."""
        self.fitted: Tensor | bool = True
        posterior = self._search(parameters, _CLOSE)
        self.fitted = ~posterior.beyond(*_CLOSE)
        self.grid = posterior.grid
        self._placement = self.grid.placement
        return self.grid

    def adapt(self, point: np.ndarray) -> bool:
        self._lay(self.coordinates.parameters(point))
        return True

    def smooth(self, parameters: Values) -> tuple[Tensor, Tensor, Values]:
        posterior = _Posterior(self, self.grid or self._lay(parameters), parameters)
        # A long record pins a trait down, and then a small change of parameters leaves the grid.
        if (posterior.beyond(*self.reach) & self.fitted).any():
            posterior = _Posterior(self, self._search(parameters, self.reach).grid, parameters)
        return posterior.log_weights, posterior.log_prior, posterior.grid.traits

    def likelihood_and_prior(self, parameters: Values) -> tuple[Tensor, Tensor]:
        weights, prior, _ = self.smooth(parameters)
        read = {parent for equation in self.equations for parent in equation.parents}
        return weights.logsumexp(0) @ torch.tensor(self.records.data.evidence(read)), prior

    @torch.no_grad()
    def sample(self, draws: Iterable[Values], rng: np.random.Generator) -> Iterator[Values]:
        """The traits, (1, person), under each draw of the parameters in turn.

        A class is drawn by its posterior share, and then the noise from a normal with its moments.
        """
        people = torch.arange(self.shape[2])
        before = None
        for draw in draws:
            if before is None or not all(draw[site].equal(before[site]) for site in draw):
                if not self.grid:
                    self._lay(draw)
                posterior = self._search(draw, self.reach)
                mean, root = posterior.placement()
                before = draw
            uniform = torch.from_numpy(rng.random(len(people)))
            classes = (posterior.share.cumsum(0)[:-1] < uniform).sum(0)
            fresh = torch.from_numpy(rng.standard_normal((*mean.shape[1:], 1)))
            noise = mean[classes, people] + (root[classes, people] @ fresh)[..., 0]
            yield self.traits(draw, classes[None], noise[None])[0]


def objectives(records: Records, equations: Sequence[Equation]) -> list[Objective]:
    """One for each independent block. That of the latent traits, if there are any, comes last."""
    traits = records.model.traits
    return [
        (Marginal if any(e.node in traits for e in block) else Objective)(records, block)
        for block in blocks(records.model, equations)
    ]
