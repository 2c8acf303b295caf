"""Evaluating a sum of terms quickly, for the millions of rows of an audit."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalrl.mechanisms.regression.terms import Features, Input, Term, contrast


def width(kind: str, of: tuple[str, ...], inputs: Mapping[str, Input], units: int) -> int:
    if kind == "neural":
        return units
    if kind == "past":
        return len(of)
    if kind == "smooth":
        return len(inputs[of[0]].knots)
    return math.prod(max(inputs[name].levels - 1, 1) for name in of)


class Predictor:
    """The weights become a table with a row for each cell: a combination of groups and action.

    The sum is η = Σ over terms of (contrasts of the term's groups and action) ⊗ basis(x) · w. A
    smooth has the basis |x - knot| less its mean, which spans the linear splines (de Boor 1978).

    A data row then looks up its coefficients. Within a cell, a smooth is a line between each two
    knots, so no basis is ever built for it.
    """

    def __init__(self, terms: Sequence[Term], inputs: Mapping[str, Input], units: int) -> None:
        self.inputs = inputs
        self.levels = {name: inputs[name].levels for term in terms for name in term.by}
        bases = list(dict.fromkeys([("constant", ()), *((t.basis, t.of) for t in terms)]))
        moderators = list(dict.fromkeys(term.by for term in terms))
        codings = [self._coding(by) for by in moderators]
        self.widths = [width(kind, of, inputs, units) for kind, of in bases]
        tops, lefts = np.cumsum([0] + [c.shape[1] for c in codings]), np.cumsum([0, *self.widths])
        place = np.zeros((tops[-1], lefts[-1]), int)
        self.terms: list[Term] = []
        self.labels: list[str] = []
        for term in terms:
            row, column = moderators.index(term.by), bases.index((term.basis, term.of))
            block = place[tops[row] : tops[row + 1], lefts[column] : lefts[column + 1]]
            block[:] = 1 + len(self.terms) + np.arange(block.size).reshape(block.shape)
            self.terms += [term] * block.size
            self.labels += [f"{term}{f' {k + 1}' * (block.size > 1)}" for k in range(block.size)]
        moderated = {(term.basis, term.of) for term in terms if term.by}
        self.bases = [(*basis, basis in moderated) for basis in bases]
        self.coding, self.place = torch.from_numpy(np.hstack(codings)), torch.from_numpy(place)
        self.prior_scales = torch.tensor([t.prior_scale for t in self.terms], dtype=torch.float64)

    def _coding(self, by: tuple[str, ...]) -> np.ndarray:
        shape = tuple(self.levels.values())
        cells = dict(zip(self.levels, np.indices(shape).reshape(-1, math.prod(shape)), strict=True))
        coding = np.ones((math.prod(shape), 1))
        for name in by:
            factor = contrast(self.levels[name])[cells[name]]
            coding = (coding[:, :, None] * factor[:, None, :]).reshape(len(coding), -1)
        return coding

    def __call__(self, weights: Tensor, features: Features) -> Tensor:
        table = self.coding @ torch.cat([weights.new_zeros(1), weights])[self.place]
        cell: Any = None
        for name, levels in self.levels.items():
            level = features.parents[name].long()
            cell = level if cell is None else torch.add(level, cell, alpha=levels)

        def look_up(values: Tensor, moderated: bool, column: Tensor | None = None) -> Tensor:
            """From (cell, column), each row's entry."""
            if column is None:
                return values[:, 0].index_select(0, cell) if moderated else values[0, 0]
            index = torch.add(column, cell, alpha=values.shape[1]) if moderated else column
            return values.flatten().index_select(0, index)

        blocks = table.split(self.widths, 1)
        total = look_up(blocks[0], self.bases[0][2])
        for (kind, of, moderated), block in zip(self.bases[1:], blocks[1:], strict=True):
            spec = self.inputs[of[0]]
            if kind in ("smooth", "curve"):
                piece = features.basis("piece", of)
                start, slope = (look_up(x, moderated, piece) for x in block @ spec.lines[kind])
                total = torch.addcmul(total + start, slope, features.basis("bounded", of)[:, 0])
            elif spec.levels and kind in ("linear", "bounded"):
                effects = block @ torch.from_numpy(contrast(spec.levels)).T
                total = total + look_up(effects, moderated, features.parents[of[0]].long())
            elif block.shape[1] == 1:
                total = torch.addcmul(
                    total, look_up(block, moderated), features.basis(kind, of)[:, 0]
                )
            elif kind == "past":  # Column by column, so that no matrix is built.
                for name, column in zip(of, block.split(1, 1), strict=True):
                    values = features.basis("linear", (name,))[:, 0]
                    total = torch.addcmul(total, look_up(column, moderated), values)
            elif moderated:
                total = total + (block[cell] * features.basis(kind, of)).sum(-1)
            else:
                total = total + features.basis(kind, of) @ block[0]
        return total
