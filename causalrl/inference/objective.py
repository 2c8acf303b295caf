"""The log posterior of some equations, as a function of one unconstrained vector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.distributions import biject_to

from causalrl.scm.equation import Equation, Values
from causalrl.scm.handlers import seeded, unvalidated
from causalrl.scm.panel import Cells, Panel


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
            parameters[name] = self.transforms[name](free)
            jacobian = (
                jacobian + self.transforms[name].log_abs_det_jacobian(free, parameters[name]).sum()
            )
        return parameters, jacobian

    def point(self, parameters: Values) -> Tensor:
        return torch.cat(
            [t.inv(parameters[name]).reshape(-1) for name, t in self.transforms.items()]
        )

    def start(self, hints: Values) -> Tensor:
        """The hints and, for other sites, just off the prior's median, which may be a saddle."""
        if all(name in hints for name in self.shapes):
            return self.point(hints)
        with seeded(0), unvalidated():
            samples = [self._prior_draw() for _ in range(41)]
        free = torch.stack([self.point({**sample, **hints}) for sample in samples]).nan_to_num()
        low, middle, high = free.quantile(torch.tensor([0.25, 0.5, 0.75], dtype=free.dtype), 0)
        # A median within sampling error of zero is zero: a vague prior's would start far away.
        middle = torch.where(middle.abs() < (high - low) / 2, 0, middle)
        return middle + 0.1 * (high - low).clamp(max=1)

    def _prior_draw(self) -> dict[str, Tensor]:
        used = [equation.run(None, equation.example)[1].sites for equation in self.equations]
        return {name: value for sites in used for name, (_, value) in sites.items()}


class Objective:
    """Equations that are independent given their rows. Rows with a gap are left out."""

    def __init__(self, panel: Panel, names: Sequence[str]) -> None:
        self.panel, self.names = panel, names
        self.equations = [panel.model.equations[name] for name in names]
        self.coordinates = Coordinates(self.equations)

    @cached_property
    def cells(self) -> list[Cells]:
        latent, panel = self.panel.model.graph.latent, self.panel
        return [
            panel.known([n for n in (e.node, *e.parents) if n not in latent], panel.cells(e.name))
            for e in self.equations
        ]

    @cached_property
    def rows(self) -> list[dict[str, Tensor]]:
        return [
            {name: self.panel.pick(name, cells)[0] for name in (equation.node, *equation.parents)}
            for equation, cells in zip(self.equations, self.cells, strict=True)
        ]

    def terms(
        self, parameters: Values, rows: Sequence[Mapping[str, Tensor]]
    ) -> tuple[list[Tensor], Tensor]:
        """Each equation's log density, row by row, and the log prior."""
        densities, prior = [], torch.zeros((), dtype=torch.float64)
        with unvalidated():
            for equation, values in zip(self.equations, rows, strict=True):
                distribution, used = equation.run(parameters, values)
                densities.append(equation.log_prob(distribution, values[equation.node]))
                prior = prior + sum(site.log_prob(x).sum() for site, x in used.sites.values())
        return densities, prior

    def likelihood_and_prior(self, parameters: Values) -> tuple[Tensor, Tensor]:
        densities, prior = self.terms(parameters, self.rows)
        return torch.stack([density.sum() for density in densities]).sum(), prior

    def __call__(self, point: Tensor, weight: float = 1.0) -> Tensor:
        """The log posterior, with the likelihood counted `weight` times."""
        parameters, jacobian = self.coordinates.with_jacobian(point)
        likelihood, prior = self.likelihood_and_prior(parameters)
        return weight * likelihood + prior + jacobian

    def gradient(self, point: np.ndarray, weight: float = 1.0) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            leaf = torch.tensor(point, requires_grad=True)
            height = self(leaf, weight)
            return float(height.detach()), torch.autograd.grad(height, leaf)[0].numpy()

    def height(self, point: np.ndarray) -> float:
        with torch.no_grad():
            height = float(self(torch.tensor(point)))
        return height if np.isfinite(height) else -np.inf

    def curvature(self, point: np.ndarray) -> np.ndarray:
        """Minus the Hessian."""
        with torch.enable_grad():
            hessian = torch.autograd.functional.hessian(self, torch.tensor(point)).numpy()
        return -(hessian + hessian.T) / 2

    def adapt(self, point: np.ndarray) -> bool:
        """Prepare for evaluation near this point. Says whether that changes the function."""
        return False

    def on(self, panel: Panel) -> Objective:
        return type(self)(panel, self.names)
