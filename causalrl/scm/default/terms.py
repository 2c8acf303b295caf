"""The terms of a default regression: a basis in some parents, by some groups or actions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from causalrl.scm.equation import Values


@dataclass(frozen=True)
class Input:
    """How a parent enters. Numbers are standardised, and held near the range of the data."""

    levels: int = 0
    moderates: bool = False
    """Whether other terms may differ by its level: true of attributes and the action."""
    log: bool = False
    centre: float = 0.0
    spread: float = 1.0
    low: float = -4.0
    high: float = 4.0
    reach: float = 0.0
    """How far beyond the range a linear term keeps going."""
    knots: Sequence[float] = ()
    offsets: Sequence[float] = ()
    curve: Sequence[float] = ()
    """Weights of the linear and smooth bases: one shape, which groups and actions can scale."""

    @classmethod
    def numeric(cls, values: np.ndarray, *, log: bool, extrapolate: bool) -> Input:
        values = np.log(values) if log else values
        centre, spread = float(values.mean()), float(values.std() if np.ptp(values) else 1.0)
        x = (values - centre) / spread
        # Rounded, so that units do not matter and no knot repeats anybody's value.
        low, high = math.floor(x.min() * 8 - 1e-6) / 8, math.ceil(x.max() * 8 + 1e-6) / 8
        count = int(np.clip(0.7 * len(x) ** (1 / 3), 3, 16))
        knots = np.quantile(x, (np.arange(count) + 0.5) / count)
        knots = np.unique(knots[(knots > x.min()) & (knots < x.max())].round(2))
        offsets = [float(np.abs(x - knot).mean()) for knot in knots]
        reach = high - low if extrapolate else 0.0
        return cls(0, False, log, centre, spread, low, high, reach, knots.tolist(), offsets)

    def standardise(self, values: Tensor) -> Tensor:
        values = values.clamp(min=1e-300).log() if self.log else values
        return (values - self.centre) / self.spread


@dataclass(frozen=True)
class Term:
    """A block of weights that share a prior scale."""

    part: str
    """What it adds to: location, scale, skew, tail, or the warp."""
    basis: str = "constant"
    of: tuple[str, ...] = ()
    by: tuple[str, ...] = ()
    prior_scale: float = field(default=1.0, compare=False)

    def __str__(self) -> str:
        shape = f"{self.basis}({', '.join(self.of)})" if self.of else ""
        return " x ".join(filter(None, [shape, *self.by])) or "constant"


@cache
def contrast(levels: int) -> np.ndarray:
    """Sum-to-zero coding under which independent weights make the levels exchangeable."""
    return linalg.helmert(levels).T * math.sqrt(levels / max(levels - 1, 1))


class Features:
    """The bases of some rows, each computed once."""

    def __init__(self, inputs: Mapping[str, Input], layers: Sequence[Any], parents: Values) -> None:
        self.inputs, self.layers, self.parents = inputs, layers, parents
        self._made: dict[tuple[str, tuple[str, ...]], Tensor] = {}

    def basis(self, kind: str, of: tuple[str, ...]) -> Tensor:
        """(row, feature)."""
        if (kind, of) not in self._made:
            self._made[kind, of] = self._make(kind, of)
        return self._made[kind, of]

    def _make(self, kind: str, of: tuple[str, ...]) -> Tensor:
        if kind == "neural":
            hidden = torch.cat([self.basis("bounded", (name,)) for name in of], -1)
            for weight, bias in self.layers:
                hidden = torch.tanh(hidden @ weight + bias)
            return hidden
        if kind == "product":
            left, right = (self.basis("bounded", (name,)) for name in of)
            return (left[:, :, None] * right[:, None, :]).flatten(1)
        spec, values = self.inputs[of[0]], self.parents[of[0]]
        if spec.levels:
            return torch.from_numpy(contrast(spec.levels))[values.long()]
        if kind == "curve":
            weights = torch.tensor(spec.curve, dtype=torch.float64)[:, None]
            return self.basis("bounded", of) * weights[0] + self.basis("smooth", of) @ weights[1:]
        if kind == "smooth":
            knots, offsets = (
                torch.tensor(x, dtype=torch.float64) for x in (spec.knots, spec.offsets)
            )
            return (self.basis("bounded", of) - knots).abs() - offsets
        reach = spec.reach if kind == "linear" else 0.0
        return spec.standardise(values).clamp(spec.low - reach, spec.high + reach)[:, None]

    def columns(self, term: Term, rows: int) -> Tensor:
        """The term's design matrix: (row, weight)."""
        factors = [self.basis("linear", (name,)) for name in term.by]
        factors += [self.basis(term.basis, term.of)] if term.of else []
        ones = torch.ones(rows, 1, dtype=torch.float64)
        return reduce(lambda a, b: (a[:, :, None] * b[:, None, :]).flatten(1), factors, ones)


class Predictor:
    """A sum of terms, evaluated through a table with a row of slopes per group and action."""

    def __init__(self, terms: Sequence[Term], inputs: Mapping[str, Input], units: int) -> None:
        self.levels = {name: inputs[name].levels for term in terms for name in term.by}
        self.bases = list(dict.fromkeys((t.basis, t.of) for t in terms if t.of))
        moderators = list(dict.fromkeys(term.by for term in terms))
        codings = [self._coding(by) for by in moderators]
        widths = [1] + [_width(kind, of, inputs, units) for kind, of in self.bases]
        tops, lefts = np.cumsum([0] + [c.shape[1] for c in codings]), np.cumsum([0, *widths])
        place, scales = np.zeros((tops[-1], lefts[-1]), int), list[float]()
        self.labels: list[str] = []
        for term in terms:
            row = moderators.index(term.by)
            column = 1 + self.bases.index((term.basis, term.of)) if term.of else 0
            block = place[tops[row] : tops[row + 1], lefts[column] : lefts[column + 1]]
            block[:] = 1 + len(scales) + np.arange(block.size).reshape(block.shape)
            scales += [term.prior_scale] * block.size
            self.labels += [f"{term}{f' {k + 1}' * (block.size > 1)}" for k in range(block.size)]
        self.coding, self.place = torch.from_numpy(np.hstack(codings)), torch.from_numpy(place)
        self.prior_scales = torch.tensor(scales, dtype=torch.float64)

    def _coding(self, by: tuple[str, ...]) -> np.ndarray:
        cells = np.indices(tuple(self.levels.values())).reshape(
            len(self.levels), -1 if self.levels else 1
        )
        coding = np.ones((cells.shape[1], 1))
        for name in by:
            factor = contrast(self.levels[name])[cells[list(self.levels).index(name)]]
            coding = (coding[:, :, None] * factor[:, None, :]).reshape(len(coding), -1)
        return coding

    def __call__(self, weights: Tensor, features: Features) -> Tensor:
        table = self.coding @ torch.cat([weights.new_zeros(1), weights])[self.place]
        cell: Any = 0
        for name, levels in self.levels.items():
            cell = cell * levels + features.parents[name].long()
        if not self.bases:
            return table[:, 0][cell]
        bases = [features.basis(*key) for key in self.bases]
        x = bases[0] if len(bases) == 1 else torch.cat(bases, -1)
        if not self.levels:
            return x @ table[0, 1:] + table[0, 0]
        if x.shape[-1] <= 2:
            return sum(
                (table[:, 1 + k][cell] * x[:, k] for k in range(x.shape[-1])), table[:, 0][cell]
            )
        if len(table) > 2 * x.shape[-1]:
            return table[:, 0][cell] + (table[:, 1:][cell] * x).sum(-1)
        return table[:, 0][cell] + (x @ table[:, 1:].T).gather(-1, cell[:, None])[:, 0]


def _width(kind: str, of: tuple[str, ...], inputs: Mapping[str, Input], units: int) -> int:
    if kind == "neural":
        return units
    if kind == "smooth":
        return len(inputs[of[0]].knots)
    return math.prod(max(inputs[name].levels - 1, 1) for name in of)
