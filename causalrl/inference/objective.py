"""The log posterior of some equations, as a function of one unconstrained vector."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from causalrl._runtime.parallel import spans
from causalrl.errors import ModelError
from causalrl.model.bound import LogPosterior, Values
from causalrl.model.equation import Equation, prior_draw
from causalrl.model.handlers import seeded, thawing, unvalidated
from causalrl.model.mechanism import Doubt
from causalrl.model.model import Model
from causalrl.model.noise import supports
from causalrl.model.records import Cells, Records

_AT_ONCE = 1_000_000


class Coordinates:
    """The parameters of some equations, laid end to end on the real line."""

    def __init__(self, equations: Sequence[Equation]) -> None:
        self.equations = equations
        sites = {name: site for equation in equations for name, site in equation.sites.items()}
        self.transforms = {name: biject_to(site.support) for name, site in sites.items()}
        self.shapes = {
            n: torch.Size(self.transforms[n].inverse_shape(s.shape)) for n, s in sites.items()
        }
        self.sizes = [shape.numel() for shape in self.shapes.values()]

    def _pieces(self, point: Tensor) -> dict[str, Tensor]:
        pieces = zip(self.shapes.items(), point.split(self.sizes, -1), strict=True)
        return {name: piece.reshape(point.shape[:-1] + shape) for (name, shape), piece in pieces}

    def parameters(self, point: Tensor) -> dict[str, Tensor]:
        return {name: self.transforms[name](x) for name, x in self._pieces(point).items()}

    def with_jacobian(self, point: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        parameters, jacobian = {}, point.new_zeros(())
        for name, free in self._pieces(point).items():
            transform = self.transforms[name]
            parameters[name] = transform(free)
            jacobian = jacobian + transform.log_abs_det_jacobian(free, parameters[name]).sum()
        return parameters, jacobian

    def point(self, parameters: Values) -> Tensor:
        """The inverse of `parameters`, for one draw or for many."""
        free = {name: t.inv(parameters[name]) for name, t in self.transforms.items()}
        leading = {name: x.shape[: x.ndim - len(self.shapes[name])] for name, x in free.items()}
        return torch.cat([x.reshape(*leading[name], -1) for name, x in free.items()], -1)

    def per_site(self, values: Iterable[Mapping[str, Any]]) -> np.ndarray:
        """Numbers given for some of the sites, spread over their coordinates; 0 for the rest."""
        given = {site: np.asarray(x, float) for some in values for site, x in some.items()}
        spread = (
            np.broadcast_to(given.get(site, 0.0), shape) for site, shape in self.shapes.items()
        )
        return np.concatenate([x.ravel() for x in spread])

    def places(self, equation: Equation, doubt: Doubt) -> np.ndarray:
        """The coordinates that one of a mechanism's doubts covers."""
        (site,) = equation.scoped({doubt.site: None})
        k = list(self.shapes).index(site)
        entries = np.arange(self.sizes[k]) if doubt.entries is None else np.array(doubt.entries)
        support = equation.sites[site].support
        real = isinstance(getattr(support, "base_constraint", support), type(constraints.real))
        if not (real and np.isin(entries, range(self.sizes[k])).all() and len(entries)):
            raise ModelError(
                f"A Doubt of {equation.name!r} must name entries of {site!r}, from 0 to "
                f"{self.sizes[k] - 1}, and that site must have a normal prior."
            )
        return sum(self.sizes[:k]) + entries

    @cached_property
    def hints(self) -> dict[str, Tensor]:
        """The mechanisms' own starting values."""
        hints = {}
        for equation in self.equations:
            for name, given in equation.scoped(equation.mechanism.start()).items():
                hints[name] = equation.sites[name].checked(name, given)
        return hints

    @cached_property
    def prior_points(self) -> Tensor:
        """Draws from the prior, but for the sites with hints."""
        with seeded(0):
            samples = [prior_draw(self.equations) for _ in range(41)]
        return torch.stack([self.point(sample | self.hints) for sample in samples]).nan_to_num()

    def start(self) -> Tensor:
        """The hints and, for other sites, just off the prior's median, which may be a saddle."""
        if set(self.shapes) <= set(self.hints):
            return self.point(self.hints)
        free = self.prior_points
        low, middle, high = free.quantile(torch.tensor([0.25, 0.5, 0.75], dtype=free.dtype), 0)
        # A median within sampling error of zero is zero: a vague prior's would start far away.
        middle = torch.where(middle.abs() < (high - low) / 2, 0, middle)
        return middle + 0.1 * (high - low).clamp(max=1)


def blocks(model: Model, equations: Iterable[Equation]) -> list[list[Equation]]:
    """Groups of equations whose posteriors are independent, given complete records.

    Equations are tied by a shared site, a latent trait, or a derived node that has parameters.
    """
    listed, ties = list(equations), nx.Graph()
    unknown = dict.fromkeys(model.traits, "latent") | {node: (node,) for node in model.moving}
    for k, equation in enumerate(listed):
        nodes = equation.node, *(node for node, _ in equation.parents.values())
        ties.add_node(k)
        ties.add_edges_from((k, ("site", site)) for site in equation.sites)
        ties.add_edges_from((k, unknown[node]) for node in nodes if node in unknown)
    parts = sorted(nx.connected_components(ties), key=lambda part: "latent" in part)
    return [[e for k, e in enumerate(listed) if k in part] for part in parts]


def _separate(sizes: Sequence[int], times: Callable[..., np.ndarray]) -> list[np.ndarray]:
    """Sets of coordinates between which the Hessian is zero, by a random product for each site."""
    site = np.repeat(np.arange(len(sizes)), sizes)
    if not 6 <= len(sizes) <= len(site) / 3:  # Looking would cost more than it could save.
        return [np.arange(len(site))]
    rng = np.random.default_rng(0)
    products = (times(site == k, rng.standard_normal(size)) for k, size in enumerate(sizes))
    links = np.array([np.bincount(site, abs(product), len(sizes)) for product in products])
    own = np.sqrt(np.diag(links))
    ties = nx.from_numpy_array(~(links <= 1e-11 * np.outer(own, own)))
    return [np.flatnonzero(np.isin(site, list(part))) for part in nx.connected_components(ties)]


class Objective:
    """log p(θ | rows) = Σ log p(value | parents, θ) + log p(θ) + log |dθ / d point| + constant.

    The sum is over the rows of these equations. Rows with a gap are left out. With sampling
    weights, each counts by its person's `evidence`: a pseudo-posterior (Savitsky and Toth 2016).
    """

    def __init__(self, records: Records, equations: Sequence[Equation]) -> None:
        self.records, self.equations = records, equations
        self.names = [equation.name for equation in equations]
        self.coordinates = Coordinates(equations)
        self.moving = records.model.moving & {equation.node for equation in equations}

    @property
    def walled(self) -> bool:
        """Whether some parameters may be impossible, because an end of a support moves."""
        return any(equation.walled for equation in self.equations)

    @cached_property
    def cells(self) -> list[Cells]:
        return [self.records.whole(equation) for equation in self.equations]

    @cached_property
    def rows(self) -> list[dict[str, Tensor]]:
        return [
            {name: x[0] for name, x in self.records.rows(equation.parents, cells).items()}
            | {equation.node: self.records.pick(equation.node, cells)[0]}
            for equation, cells in zip(self.equations, self.cells, strict=True)
        ]

    def _rederived(self, parameters: Values, rows: Sequence[Values]) -> list[Values]:
        """The rows, which may be several copies, with the derived parents for these parameters."""
        drawn = {site: x[None] for site, x in parameters.items()}
        records, found = self.records.derive(drawn, only=self.moving), list[Values]()
        for equation, cells, values in zip(self.equations, self.cells, rows, strict=True):
            changed = {p: x for p, x in equation.parents.items() if x.node in self.moving}
            copies = len(values[equation.node]) // max(len(cells[0]), 1)
            fresh = {p: x[0].repeat(copies) for p, x in records.rows(changed, cells).items()}
            found.append({**values, **fresh})
        return found

    @thawing
    def terms(self, parameters: Values, rows: Sequence[Values]) -> tuple[list[Tensor], Tensor]:
        """Each equation's log density, row by row, and the log prior."""
        densities, sites = [], dict[str, Any]()
        rows = self._rederived(parameters, rows) if self.moving else rows
        with unvalidated():
            for equation, values in zip(self.equations, rows, strict=True):
                distribution, used = equation.run(parameters, values)
                densities.append(equation.log_prob(distribution, values[equation.node]))
                sites |= used.sites
            priors = (supports.log_prob(prior, x).sum() for prior, x in sites.values())
            return densities, sum(priors, torch.zeros((), dtype=torch.float64))

    def likelihood_and_prior(self, parameters: Values) -> tuple[Tensor, Tensor]:
        densities, prior = self.terms(parameters, self.rows)
        if self.records.data.weights is not None:
            densities = [x * mass for x, mass in zip(densities, self.masses, strict=True)]
        return torch.stack([density.sum() for density in densities]).sum(), prior

    @cached_property
    def masses(self) -> list[Tensor]:
        """How much each of each equation's rows counts."""
        evidence = self.records.data.evidence
        return [
            torch.from_numpy(evidence(equation.parents)[person])
            for equation, (person, _) in zip(self.equations, self.cells, strict=True)
        ]

    def __call__(self, point: Tensor, weight: float = 1.0) -> Tensor:
        """The log posterior, with the likelihood counted `weight` times."""
        parameters, jacobian = self.coordinates.with_jacobian(point)
        likelihood, prior = self.likelihood_and_prior(parameters)
        return weight * likelihood + prior + jacobian

    @cached_property
    def _compiled(self) -> LogPosterior | None:
        """A lone equation's own, if its mechanism has one. It differs by a constant."""
        first, *others = self.equations
        if others:
            return None
        return first.mechanism.log_posterior(self.records.fitted_rows(first, self.cells[0]))

    def gradient(self, point: np.ndarray, weight: float = 1.0) -> tuple[float, np.ndarray]:
        if self._compiled:
            return self._compiled.gradient(point, weight)
        with torch.enable_grad():
            leaf = torch.tensor(point, requires_grad=True)
            density = self(leaf, weight)
            return float(density.detach()), torch.autograd.grad(density, leaf)[0].numpy()

    def log_posterior(self, point: np.ndarray) -> float:
        with torch.no_grad():
            density = (
                self._compiled.value(point) if self._compiled else float(self(torch.tensor(point)))
            )
        return density if np.isfinite(density) else -np.inf

    def log_posteriors(self, points: np.ndarray) -> np.ndarray:
        """At several points, and but for a constant. A kernel reads the rows once for them all."""
        if not self._compiled:
            return np.array([self.log_posterior(point) for point in points])
        (equation,), (mass,), found = self.equations, self.masses, self._compiled.log_prior(points)
        rows = {name: x[None] for name, x in self.rows[0].items()}
        for some in spans(len(points), _AT_ONCE // max(len(mass), 1)) if len(mass) else ():
            parameters = self.coordinates.parameters(torch.from_numpy(points[some]))
            found[some] += (
                equation.log_density(parameters, rows, rows[equation.node]) @ mass
            ).numpy()
        return found

    def curvature(self, point: np.ndarray) -> np.ndarray:
        """Minus the Hessian. Parts that do not interact share each backward pass (Curtis, Powell
        and Reid 1974)."""
        if self._compiled:
            return self._compiled.curvature(point)
        with torch.enable_grad():
            leaf = torch.tensor(point, requires_grad=True)
            (slope,) = torch.autograd.grad(self(leaf), leaf, create_graph=True)

        @torch.enable_grad()
        def times(places: np.ndarray, entries: np.ndarray | float) -> np.ndarray:
            vector = np.zeros(len(point))
            vector[places] = entries
            if not slope.requires_grad:
                return 0 * vector
            product = slope @ torch.from_numpy(vector)  # With grad_outputs, torch imports SymPy.
            return torch.autograd.grad(product, leaf, retain_graph=True)[0].numpy()

        parts, hessian = _separate(self.coordinates.sizes, times), np.zeros((len(point),) * 2)
        for k in range(max(map(len, parts))):
            long = [part for part in parts if len(part) > k]
            product = times(np.array([part[k] for part in long]), 1.0)
            for part in long:
                hessian[part[k], part] = product[part]
        return -(hessian + hessian.T) / 2

    def adapt(self, point: np.ndarray) -> bool:
        """Prepare for evaluation near this point. Says whether that changes the function."""
        return False

    def on(self, records: Records) -> Objective:
        return type(self)(records, self.equations)

    def refilled(self, records: Records) -> Objective:
        """The same, on records that differ only in how their gaps were filled."""
        found = self.on(records)
        found.cells, found.coordinates = self.cells, self.coordinates
        return found
