"""The log density of each person's records and latent values, as a function of the continuous ones.

A *class* is one combination of the discrete values that are treated apart, as traits are. Each
class of each person has its own path of continuous values. Discrete states are summed out.

Tensors begin with the axes (draw, class, particle). Paths then have (path, person), and a term's
values have (combination, row), for the combinations of the discrete states that it reads.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from causalrl.inference.latent.chains import IMPOSSIBLE, forward
from causalrl.inference.latent.gaussian import Gaussian
from causalrl.inference.latent.stencil import stencil
from causalrl.inference.latent.window import Window, combinations
from causalrl.model.bound import Values
from causalrl.model.equation import Equation
from causalrl.model.nodes import Parent

OWN = ""
"""The name of a node's own value, among its parents'."""

_WALL = -5.0
"""What a stencil takes a density to fall by, beyond the end of its support."""


class Term(NamedTuple):
    """One equation's rows. Its parents, and its `OWN` value, are each either latent or known."""

    equation: Equation
    person: Tensor
    step: Tensor
    latent: Mapping[str, Parent]
    known: Values
    """(1 or draw, row)."""


class Placement(NamedTuple):
    """Where each path is expanded. All are (draw, class, path, person)."""

    centre: Tensor
    width: Tensor
    """How far a stencil reaches."""
    pivots: Tensor
    """Those of the last expansion."""


class Expansion(NamedTuple):
    """The density of each path to second order, as a normal for the offset from the centre."""

    value: Tensor
    """The log density at the centre: (draw, class, person)."""
    normal: Gaussian
    diagonal: Tensor
    """Each variable's precision given all the others: (draw, class, path, person)."""


class _Layout:
    """Where a term's latent inputs lie, in the flattened arrays of some `Paths`."""

    def __init__(self, term: Term, paths: Paths) -> None:
        window = paths.window
        people = paths.people
        self.continuous = {name: x for name, x in term.latent.items() if x in window.keys}
        step = term.step if window.states else 0 * term.step
        places = [
            window.place(key, step) * people + term.person for key in self.continuous.values()
        ]
        slots = torch.tensor([window.keys.index(key) for key in self.continuous.values()]).long()
        rows = step * len(window) + slots[:, None]
        self.in_path = torch.stack(places) if places else rows
        """(input, row)."""
        self.in_gradient = (rows * people + term.person).flatten()
        pairs = rows[:, None] * len(window) + slots[:, None]
        self.in_precision = (pairs * people + term.person).flatten()

        discrete = [key for key in term.latent.values() if key in paths.digits]
        self.levels = combinations(window.model, discrete)
        self.combination = torch.zeros(paths.combinations, dtype=torch.long)
        """Which of its own combinations each of the window's has."""
        for key in discrete:
            self.combination *= window.model.nodes[key.node].space.levels
            self.combination += paths.digits[key].long()


@dataclass(eq=False)
class Paths:
    """The density of some people's paths, for some draws of the parameters."""

    window: Window
    """That of the continuous values."""
    exists: Tensor
    """Which places of a path hold a value: (path, person)."""
    classes: Mapping[Parent, Tensor]
    """Each class's levels: (class,)."""
    terms: Sequence[Term]
    chain: Window | None = None
    """That of the discrete states, if there are any to sum out."""
    absent: Tensor | None = None
    """The combinations that give a level to a state that does not exist, as a table."""
    prior: tuple[Tensor, Tensor] | None = None
    """A mean, (draw, variable, person), and a precision for the front of the first window."""

    def __post_init__(self) -> None:
        self.people = self.exists.shape[1]
        self.digits = combinations(self.window.model, self.chain.keys if self.chain else [])
        self.combinations = max(map(len, self.digits.values()), default=1)
        self.layouts = [_Layout(term, self) for term in self.terms]

    @cached_property
    def levels(self) -> int:
        """How many combinations the discrete states have at one step."""
        return round(self.combinations ** (1 / (self.chain.depth + 1))) if self.chain else 1

    @property
    def _steps(self) -> int:
        """How many windows a path has."""
        states = len(self.window.states)
        return (len(self.exists) - len(self.window)) // states + 1 if states else 1

    def _log_density(self, parameters: Values, term: Term, layout: _Layout, free: Tensor) -> Tensor:
        """A term's log density, for `free` continuous inputs: (..., input, row)."""
        inputs = {name: x[:, None, None, None] for name, x in term.known.items()}
        jacobian: Tensor | float = 0.0
        for name, key in term.latent.items():
            if key in self.classes:
                inputs[name] = self.classes[key].view(1, -1, 1, 1, 1)
            elif key in layout.levels:
                inputs[name] = layout.levels[key].view(1, 1, 1, -1, 1)
        for (name, key), x in zip(layout.continuous.items(), free.split(1, 3), strict=False):
            transform = self.window.transforms[key.node]
            inputs[name] = transform(x)
            if name == OWN:
                jacobian = transform.log_abs_det_jacobian(x, inputs[name])
        shape = *torch.broadcast_shapes(*(x.shape[1:4] for x in inputs.values())), len(term.person)
        flat = {name: x.expand(-1, *shape).flatten(1, 3) for name, x in inputs.items()}
        value = flat.pop(OWN)
        density = term.equation.log_density(parameters, flat, value).unflatten(1, shape[:3])
        return (density + jacobian).nan_to_num(IMPOSSIBLE, IMPOSSIBLE, IMPOSSIBLE)

    def _inputs(self, paths: Tensor, layout: _Layout) -> Tensor:
        """A term's continuous inputs, (..., input, row), from (..., path, person)."""
        places = layout.in_path
        return paths.flatten(-2).index_select(-1, places.flatten()).unflatten(-1, places.shape)

    def _table(self, densities: Sequence[Tensor]) -> Tensor:
        """The terms' densities added up: (draw, class, particle, combination, step, person).

        Without discrete states, the steps are added up too.
        """
        steps = 1 if self.absent is None else self.absent.shape[1]
        shape = torch.broadcast_shapes((1, 1, 1), *(x.shape[:3] for x in densities))
        table = torch.zeros(*shape, self.combinations, steps * self.people, dtype=torch.float64)
        for term, layout, density in zip(self.terms, self.layouts, densities, strict=True):
            cells = term.person
            if self.chain:
                density = density.index_select(3, layout.combination)
                cells = term.step * self.people + cells
            table.index_add_(-1, cells, density.expand(*table.shape[:4], -1))
        table = table.unflatten(-1, (steps, self.people))
        return table if self.absent is None else table + IMPOSSIBLE * self.absent

    def total(self, table: Tensor) -> Tensor:
        """Each person's log density, with the discrete states summed out: (..., person)."""
        return forward(table, self.levels)[-1].logsumexp(-2) if self.chain else table[..., 0, 0, :]

    def table(self, parameters: Values, paths: Tensor) -> Tensor:
        """The table of some paths, (draw, class, particle, path, person)."""
        return self._table(
            [
                self._log_density(parameters, term, layout, self._inputs(paths, layout))
                for term, layout in zip(self.terms, self.layouts, strict=True)
            ]
        )

    def _at_centre(self, densities: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor | float]]:
        """The log density, and the posterior probability of each term's combinations."""
        if not self.chain:
            return self.total(self._table(densities)).detach(), [1.0] * len(densities)
        shape = torch.broadcast_shapes(*(x.shape[:3] for x in densities))
        leaves = [x.detach().expand(*shape, -1, -1).clone().requires_grad_() for x in densities]
        with torch.enable_grad():
            value = self.total(self._table(leaves))
            return value.detach(), torch.autograd.grad(value.sum(), leaves)

    def expand(self, parameters: Values, placement: Placement) -> Expansion:
        """The density to second order about the centres. Gradients pass through the normal.

        Each term is averaged over the posterior of the discrete states at the centre, as in EM.
        """
        size = len(self.window)
        widths = [self._inputs(placement.width, layout) for layout in self.layouts]
        densities = []
        for term, layout, width in zip(self.terms, self.layouts, widths, strict=True):
            points = self._inputs(placement.centre, layout)[:, :, None]
            if layout.continuous:
                points = (
                    points + stencil(len(layout.continuous)).offsets[..., None] * width[:, :, None]
                )
            densities.append(self._log_density(parameters, term, layout, points))
        value, shares = self._at_centre([x[:, :, :1] for x in densities])
        value = value[:, :, 0]

        batch = torch.broadcast_shapes(value.shape[:2], placement.centre.shape[:2])
        gradient = value.new_zeros(*batch, self._steps * size * self.people)
        precision = value.new_zeros(*batch, self._steps * size * size * self.people)
        for layout, width, density, share in zip(
            self.layouts, widths, densities, shares, strict=True
        ):
            if layout.continuous:
                _, to_gradient, to_curvature = stencil(len(layout.continuous))
                centre = density[:, :, :1]
                changes = (density - centre).where(density > IMPOSSIBLE, _WALL)
                changes = (changes.where(centre > IMPOSSIBLE, 0.0) * share).sum(3)
                areas = (width[:, :, None] * width[:, :, :, None]).flatten(2, 3)
                slopes = (to_gradient @ changes / width).flatten(2)
                bends = (to_curvature @ changes / areas).flatten(2)
                gradient.index_add_(2, layout.in_gradient, slopes.expand(*batch, -1))
                precision.index_add_(2, layout.in_precision, bends.expand(*batch, -1))
        gradient = gradient.view(*batch, -1, size, self.people)
        precision = precision.view(*batch, -1, size, size, self.people)
        if self.prior:
            mean, matrix = (x[:, None] for x in self.prior)
            front = slice(mean.shape[2])
            distance = placement.centre[:, :, front] - mean
            pull = (matrix * distance[:, :, None]).sum(3)
            value = value - (pull * distance).sum(2) / 2
            gradient[:, :, 0, front] -= pull
            precision[:, :, 0, front, front] += matrix

        counts = len(self.window.traits), len(self.window.states)
        normal = Gaussian(gradient, precision, *counts, self.exists, placement.pivots)
        steps = torch.arange(self._steps)
        places = torch.stack([self.window.place(key, steps) for key in self.window.keys], 1)
        diagonals = precision.detach().diagonal(0, 3, 4).movedim(-1, 3).flatten(2, 3)
        diagonal = value.new_zeros(*batch, *self.exists.shape).index_add_(
            2, places.flatten(), diagonals
        )
        return Expansion(value, normal, diagonal)
