"""A normal distribution over each person's path, by eliminating one variable after another.

Its log density is a sum over steps of g'x - x'Px / 2, where x is a step's window. Eliminating the
oldest variable leaves a term of the same form in the rest, so the work is linear in the steps. That
is the Cholesky factorisation of a banded matrix with a border (Rue and Held 2005, section 2.4), and
forwards it is the information filter.

Arrays end with the axes (variable, person), or (variable, variable, person), after any others.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_FLATTEST = 0.01
"""The least that a pivot may be, as a share of what it was at the last expansion."""


class _Conditional(NamedTuple):
    """One variable, given those that are eliminated after it: N(offset - slopes · x, 1 / pivot)."""

    place: int
    given: list[int]
    slopes: Tensor
    offset: Tensor
    pivot: Tensor


class Gaussian:
    """The normal with these terms for its log density.

    Args:
        gradient: g at each step, (..., step, window, person).
        precision: P at each step, (..., step, window, window, person).
        traits: How many of a window's variables, at its front, are the same at every step.
        states: By how many variables the rest moves on at each step.
        exists: Which variables of a path are real, (path, person). The others are standard normal.
        before: The pivots of an earlier expansion, (..., path, person). Where the density is not
            concave they stand in, so that there always is a normal.
    """

    def __init__(
        self,
        gradient: Tensor,
        precision: Tensor,
        traits: int,
        states: int,
        exists: Tensor,
        before: Tensor,
    ) -> None:
        self.exists = exists
        self._before = before
        self._conditionals: list[_Conditional] = []
        size = gradient.shape[-2]
        self._front = list(range(size - states))
        """The variables that the terms so far have left to eliminate."""
        self._gradient = torch.zeros_like(gradient[..., 0, states:, :])
        self._precision = torch.zeros_like(precision[..., 0, states:, states:, :])
        for step, terms in enumerate(zip(gradient.unbind(-3), precision.unbind(-4), strict=True)):
            self._front += range(size + (step - 1) * states, size + step * states)
            self._gradient = pad(self._gradient, (0, 0, 0, states)) + terms[0]
            self._precision = pad(self._precision, (0, 0, 0, states, 0, states)) + terms[1]
            for _ in range(states):
                self._eliminate(traits)
        self._last = list(self._front)
        while self._front:
            self._eliminate(len(self._front) - 1)

    def _eliminate(self, position: int) -> None:
        """Integrate out the variable at this position of the front."""
        rest = torch.tensor([k for k in range(len(self._front)) if k != position], dtype=torch.long)
        place = self._front.pop(position)
        row = self._precision[..., position, :, :]
        pivot = row[..., position, :]
        before = self._before[..., place, :]
        pivot = torch.where(pivot > 0, pivot.maximum(_FLATTEST * before), (-pivot).maximum(before))
        pivot = pivot.where(self.exists[place], 1.0)
        row = row.index_select(-2, rest)
        slopes = row / pivot[..., None, :]
        offset = self._gradient[..., position, :] / pivot
        self._gradient = self._gradient.index_select(-2, rest) - row * offset[..., None, :]
        others = self._precision.index_select(-3, rest).index_select(-2, rest)
        self._precision = others - row[..., None, :] * slopes[..., None, :, :]
        self._conditionals.append(_Conditional(place, list(self._front), slopes, offset, pivot))

    @cached_property
    def pivots(self) -> Tensor:
        """Each variable's precision, given those that are eliminated after it."""
        return torch.stack([x.pivot for x in sorted(self._conditionals)], -2)

    def at(self, noise: Tensor) -> Tensor:
        """The paths that standard normal noise gives. Both are (..., particle, path, person)."""
        values: dict[int, Tensor] = {}
        noises = noise.unbind(-2)
        for place, given, slopes, offset, pivot in reversed(self._conditionals):
            value = offset[..., None, :] + noises[place] * pivot.rsqrt()[..., None, :]
            for other, slope in zip(given, slopes.unbind(-2), strict=True):
                value = value - slope[..., None, :] * values[other]
            values[place] = value
        return torch.stack([values[place] for place in range(len(values))], -2)

    @cached_property
    def mean(self) -> Tensor:
        return self.at(self.exists.new_zeros(1, len(self.exists), 1))[..., 0, :, :]

    def log_density(self, noise: Tensor) -> Tensor:
        """The log density of the paths `at` this noise: (..., particle, person)."""
        each = (self.pivots / math.tau).log()[..., None, :, :] - noise**2
        return (each * self.exists).sum(-2) / 2

    @property
    def log_mass(self) -> Tensor:
        """The log of the integral of the exponential of the terms, but for a constant."""
        return sum(x.pivot * x.offset**2 - x.pivot.log() for x in self._conditionals) / 2  # type: ignore[return-value]

    def last_window(self) -> tuple[list[int], Tensor]:
        """The places of the variables that a next step could read, and their marginal precision."""
        precision = torch.zeros(()).double()
        for k, conditional in enumerate(reversed(self._conditionals[-len(self._last) :])):
            row = pad(conditional.slopes, (0, 0, 0, 1), value=1.0)
            outer = conditional.pivot[..., None, None, :] * row[..., None, :] * row[..., None, :, :]
            precision = outer + (pad(precision, (0, 0, 0, 1, 0, 1)) if k else 0)
        return self._last, precision
