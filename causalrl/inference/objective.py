"""The log posterior of some equations, as a function of one unconstrained vector: a *point*."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import networkx as nx
import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.distributions import biject_to

from causalrl._runtime.slices import spans
from causalrl.constants.work import MAX_DENSITIES_AT_ONCE
from causalrl.model.bound import LogPosterior, Values
from causalrl.model.equation import Equation, log_prior
from causalrl.model.handlers import thawing, unvalidated
from causalrl.model.model import Model
from causalrl.model.records import Cells, Records

_LATENT = (None,)
"""What ties all the equations that read a latent node. No site or node can have this key."""


class Coordinates:
    """The sites of some equations, each mapped to the real line, and laid end to end."""

    def __init__(self, equations: Sequence[Equation]) -> None:
        self.transforms = {}
        self.places = {}
        """Each site's positions in a point, in the shape that it has when unconstrained."""
        self.sizes: list[int] = []
        sites = {name: site for equation in equations for name, site in equation.sites.items()}
        for name, site in sites.items():
            self.transforms[name] = biject_to(site.support)
            shape = torch.Size(self.transforms[name].inverse_shape(site.shape))
            self.places[name] = (sum(self.sizes) + np.arange(shape.numel())).reshape(shape)
            self.sizes.append(shape.numel())

    def with_jacobian(self, point: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Each site's values, on its own support, and log |dθ / d point|."""
        parameters = {}
        jacobian = point.new_zeros(())
        for name, piece in zip(self.places, point.split(self.sizes, -1), strict=True):
            transform = self.transforms[name]
            free = piece.reshape(point.shape[:-1] + self.places[name].shape)
            parameters[name] = transform(free)
            jacobian = jacobian + transform.log_abs_det_jacobian(free, parameters[name]).sum()
        return parameters, jacobian

    def parameters(self, points: np.ndarray) -> dict[str, Tensor]:
        """Each site's values at points shaped (..., coordinate)."""
        return self.with_jacobian(torch.tensor(points))[0]

    def point(self, parameters: Values) -> Tensor:
        """The inverse of `parameters`, for one draw or for many."""
        pieces = [
            transform.inv(parameters[name])[..., None].flatten(-1 - self.places[name].ndim)
            for name, transform in self.transforms.items()
        ]
        return torch.cat(pieces, -1)


def blocks(model: Model, equations: Sequence[Equation]) -> list[list[Equation]]:
    """Groups of equations whose posteriors are independent, given complete records.

    Equations are tied by a shared site, a latent node, or a derived node that has parameters. The
    block of the latent nodes comes last.
    """
    unknown = dict.fromkeys(model.latent, _LATENT) | {node: (node,) for node in model.moving}
    ties = nx.Graph()
    for k, equation in enumerate(equations):
        nodes = equation.node, *(parent.node for parent in equation.parents.values())
        nx.add_star(ties, [k, *equation.sites, *filter(None, map(unknown.get, nodes))])
    parts = sorted(nx.connected_components(ties), key=lambda part: _LATENT in part)
    return [[e for k, e in enumerate(equations) if k in part] for part in parts]


def _sparse_hessian(sizes: Sequence[int], times: Callable[..., np.ndarray]) -> np.ndarray:
    """A Hessian, from as few products with it as its block structure allows.

    One random product for each site, of these `sizes`, shows which sites interact. Those that do
    not then share each product (Curtis, Powell and Reid 1974).
    """
    site = np.repeat(np.arange(len(sizes)), sizes)
    part = 0 * site
    if 6 <= len(sizes) <= len(site) / 3:  # Or else looking would cost more than it could save.
        noise = np.random.default_rng(0).standard_normal(len(site))
        products = (times(noise * (site == k)) for k in range(len(sizes)))
        links = np.array([np.bincount(site, abs(product), len(sizes)) for product in products])
        scales = np.sqrt(links.diagonal())
        part = connected_components(~(links <= 1e-11 * np.outer(scales, scales)))[1][site]
    together = part[:, None] == part
    rank = np.tril(together, -1).sum(1)  # Each coordinate's position within its part.
    rows = np.array([times(1.0 * (rank == k)) for k in range(rank.max() + 1)])
    return np.where(together, rows[rank], 0)


class Objective:
    """log p(θ | rows) = Σ log p(value | parents, θ) + log p(θ) + log |dθ / d point| + constant.

    The sum is over the rows of these equations. Rows with a gap are left out. With sampling
    weights, each counts by its person's `evidence`: a pseudo-posterior (Savitsky and Toth 2016).

    A subclass integrates latent nodes out, by overriding `smooth`, `likelihood_and_prior` and
    `adapt`. Optimisers and samplers need not know that it does.
    """

    def __init__(self, records: Records, equations: Sequence[Equation]) -> None:
        self.records = records
        self.equations = equations
        self.names = [equation.name for equation in equations]
        self.node = equations[0].node
        """The node that it is about, or the first of them."""
        self.moving = records.model.moving & {equation.node for equation in equations}
        """Its derived nodes that depend on the parameters."""
        self.moving_bounds = any(equation.moving_bounds for equation in equations)
        """Whether some parameters may be impossible, because an end of a support moves."""

    def on(self, records: Records) -> Objective:
        """The log posterior of the same equations, given other records."""
        other = type(self)(records, self.equations)
        other.coordinates = self.coordinates
        return other

    @cached_property
    def coordinates(self) -> Coordinates:
        return Coordinates(self.equations)

    @cached_property
    def cells(self) -> list[Cells]:
        """The person and the step of each equation's rows."""
        return [self.records.whole(equation) for equation in self.equations]

    @cached_property
    def rows(self) -> list[dict[str, Tensor]]:
        """Each equation's parents and its node, by name: (row,)."""
        return [
            {name: x[0] for name, x in self.records.rows(equation.parents, cells).items()}
            | {equation.node: self.records.pick(equation.node, cells)[0]}
            for equation, cells in zip(self.equations, self.cells, strict=True)
        ]

    @cached_property
    def masses(self) -> list[Tensor]:
        """The sampling weight of each equation's rows."""
        return [
            torch.from_numpy(self.records.data.evidence(equation.parents)[person])
            for equation, (person, _) in zip(self.equations, self.cells, strict=True)
        ]

    @thawing
    def terms(self, parameters: Values) -> tuple[list[Tensor], Tensor]:
        """Each equation's log density, row by row, and the log prior, for one draw."""
        densities = []
        runs = []
        if self.moving:
            draw = {site: x[None] for site, x in parameters.items()}
            records = self.records.derive(draw, only=self.moving)
        with unvalidated():
            for k, equation in enumerate(self.equations):
                values = self.rows[k]
                for name, parent in equation.parents.items():
                    if parent.node in self.moving:
                        derived = records.pick(parent.node, self.cells[k], parent.lag)[0]
                        values = {**values, name: derived}
                distribution, used = equation.run(parameters, values)
                densities.append(equation.log_prob(distribution, values[equation.node]))
                runs.append((equation, used))
            return densities, log_prior(runs)

    def smooth(self, parameters: Values) -> tuple[Tensor, Tensor, Values]:
        """The smoothing distribution of the latent nodes, as weighted particles, for one draw.

        Returns the log weights, the log prior, and each latent node's values. Weights and values
        are (particle, person), and a person's weights sum to their marginal likelihood. Here
        nothing is latent, so there is one particle.
        """
        densities, prior = self.terms(parameters)
        total = torch.zeros(len(self.records.data)).double()
        for density, (person, _) in zip(densities, self.cells, strict=True):
            total = total.index_add(0, torch.from_numpy(person), density)
        return total[None], prior, {}

    def likelihood_and_prior(self, parameters: Values) -> tuple[Tensor, Tensor]:
        """The log likelihood and the log prior of one draw."""
        densities, prior = self.terms(parameters)
        if self.records.data.weights is not None:
            densities = list(map(torch.mul, densities, self.masses))
        return torch.stack([density.sum() for density in densities]).sum(), prior

    def adapt(self, point: np.ndarray) -> bool:
        """Prepare for evaluation near this point. Says whether that changes the function."""
        return False

    def __call__(self, point: Tensor, weight: float = 1.0) -> Tensor:
        """The log posterior, with the likelihood counted `weight` times."""
        parameters, jacobian = self.coordinates.with_jacobian(point)
        likelihood, prior = self.likelihood_and_prior(parameters)
        return weight * likelihood + prior + jacobian

    @cached_property
    def _compiled(self) -> LogPosterior | None:
        """A lone equation's own log posterior, if its mechanism has one. A constant apart."""
        first, *others = self.equations
        if others:
            return None
        return first.mechanism.log_posterior(self.records.fitted_rows(first, self.cells[0]))

    @torch.no_grad()
    def log_posterior(self, point: np.ndarray) -> float:
        """The log posterior, or -inf if it is not finite."""
        density = (
            self._compiled.value(point) if self._compiled else float(self(torch.tensor(point)))
        )
        return density if np.isfinite(density) else -np.inf

    def rules_out(self, point: np.ndarray) -> bool:
        """Whether the data or the prior have no density at this point."""
        return self.log_posterior(point) == -np.inf

    def log_posteriors(self, points: np.ndarray) -> np.ndarray:
        """The log posterior of each point, but for a constant. A kernel reads the rows once."""
        if not self._compiled:
            return np.array([self.log_posterior(point) for point in points])
        equation = self.equations[0]
        weights = self.masses[0]
        rows = {name: x[None] for name, x in self.rows[0].items()}
        totals = self._compiled.log_prior(points)
        if len(weights):
            for span in spans(len(points), MAX_DENSITIES_AT_ONCE // len(weights)):
                parameters = self.coordinates.parameters(points[span])
                densities = equation.log_density(parameters, rows, rows[equation.node])
                totals[span] += (densities @ weights).numpy()
        return totals

    def gradient(self, point: np.ndarray, weight: float = 1.0) -> tuple[float, np.ndarray]:
        """The log posterior and its gradient, with the likelihood counted `weight` times."""
        if self._compiled:
            return self._compiled.gradient(point, weight)
        with torch.enable_grad():
            leaf = torch.tensor(point, requires_grad=True)
            density = self(leaf, weight)
            return density.item(), torch.autograd.grad(density, leaf)[0].numpy()

    def curvature(self, point: np.ndarray) -> np.ndarray:
        """Minus the Hessian of the log posterior."""
        if self._compiled:
            return self._compiled.curvature(point)
        with torch.enable_grad():
            leaf = torch.tensor(point, requires_grad=True)
            (slope,) = torch.autograd.grad(self(leaf), leaf, create_graph=True)

        @torch.enable_grad()
        def times(vector: np.ndarray) -> np.ndarray:
            if not slope.requires_grad:
                return 0 * vector
            product = slope @ torch.from_numpy(vector)  # With grad_outputs, torch imports SymPy.
            return torch.autograd.grad(product, leaf, retain_graph=True)[0].numpy()

        hessian = _sparse_hessian(self.coordinates.sizes, times)
        return -(hessian + hessian.T) / 2
