"""A regression's linear predictors as sums of lookups, for the millions of rows of an audit.

A part's predictor is η = Σ over terms of (contrasts of the term's labels) ⊗ basis(x) · w. Within a
cell, which is one combination of labels, that is a line in x or, for a smooth, a line between each
two knots. So the weights are first mapped to tables with a coefficient for each cell, and then

    η = Σ over lookups of table[the row's cell] * the row's number.

No basis is ever built. The torch definition and the kernels both read these lookups.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from causalrl.data.schema import STAGE
from causalrl.mechanisms import network
from causalrl.mechanisms.regression.terms import Input, Names, Term, contrast
from causalrl.model.bound import Values

Inputs = Mapping[str, Input]
Column = tuple[str, Names]
"""A kind of column, and the parents that it is of. Each row has:

- cell: the index of its combination of those parents' levels, or pieces between knots;
- standard: the one parent's standardised value;
- linear, bounded: the product of those, each held within its `Input.bounds`;
- neural: the last hidden layer's units.
"""


class Lookup(NamedTuple):
    """One summand of a linear predictor. Its table is `weights[places] @ matrix`."""

    part: str
    cell: Names
    """The parents whose cell picks an entry of the table."""
    number: Column
    """What that entry is multiplied by. With no parents, it is 1."""
    places: np.ndarray
    matrix: np.ndarray

    def __call__(self, weights: Tensor, features: Features) -> Tensor:
        table = weights[self.places] @ torch.from_numpy(self.matrix)
        kind, of = self.number
        if kind == "neural":  # Each cell has an entry for each unit.
            units = features[kind, of]
            if not self.cell:
                return units @ table
            return (table.view(-1, units.shape[1])[features["cell", self.cell]] * units).sum(1)
        entry = table.index_select(0, features["cell", self.cell]) if self.cell else table[0]
        return entry * features[kind, of] if of else entry


def crossed(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The product of each row of `left` with each of `right`: the Khatri-Rao product."""
    return (left[:, None] * right).reshape(len(left) * len(right), -1)


def coding(inputs: Inputs, labels: Sequence[str], cell: Sequence[str]) -> np.ndarray:
    """The contrasts of the parents `labels`, in every `cell` of some parents: (weight, cell)."""
    sizes = [inputs[name].levels for name in cell]
    levels = dict(zip(cell, np.indices(sizes), strict=True))
    matrix = np.ones((1, math.prod(sizes)))
    for name in labels:
        matrix = crossed(matrix, contrast(inputs[name].levels)[levels[name].ravel()].T)
    return matrix


def _expansion(term: Term, inputs: Inputs, units: int) -> Iterator[tuple[Names, Column, Any]]:
    """What adds up to a term's basis: each an index, a number, and a (feature, entry) matrix."""
    if term.basis in ("smooth", "curve"):
        spec = inputs[term.of[0]]
        slopes = 1 - 2 * np.tri(len(spec.knots), spec.cells)
        intercepts = (-slopes.T * spec.knots - spec.offsets).T
        if term.basis == "curve":
            line, *bends = spec.curve
            slopes = line + [bends] @ slopes
            intercepts = [bends] @ intercepts
        yield term.of, ("bounded", ()), intercepts
        yield term.of, ("bounded", term.of), slopes
    elif term.basis == "past":
        for name, feature in zip(term.of, np.eye(len(term.of)), strict=True):
            yield (), ("linear", (name,)), feature[:, None]
    elif term.basis == "neural":
        yield (), ("neural", term.of), np.eye(units)
    else:
        labels = tuple(name for name in term.of if inputs[name].levels)
        numbers = tuple(name for name in term.of if name not in labels)
        kind = "linear" if term.basis == "linear" else "bounded"
        yield labels, (kind, numbers), coding(inputs, labels, labels)


def lookups_of(blocks: Mapping[Term, slice], inputs: Inputs, units: int) -> list[Lookup]:
    """The lookups of some terms, whose weights lie in these `blocks`.

    Terms that differ only in their labelled moderators share theirs. A numeric one is a factor of
    the number. `units` is a neural basis's width.
    """
    shared = defaultdict(list)
    for term in blocks:
        if term.part != "warp":
            labels = tuple(name for name in term.by if inputs[name].levels)
            factors = tuple(name for name in term.by if name not in labels)
            for index, (kind, of), matrix in _expansion(term, inputs, units):
                shared[term.part, index, (kind, of + factors)].append((term, labels, matrix))
    lookups = []
    for (part, index, number), members in shared.items():
        by = sorted({name for _, labels, _ in members for name in labels})
        places = np.hstack([np.r_[blocks[term]] for term, *_ in members])
        matrix = np.vstack([np.kron(coding(inputs, labels, by), x) for _, labels, x in members])
        lookups.append(Lookup(part, (*by, *index), number, places, matrix))
    return lookups


@dataclass
class Features(dict[Column, Tensor]):
    """The columns of some rows, each computed when it is first asked for."""

    inputs: Inputs
    layers: network.Layers
    parents: Values

    def __missing__(self, column: Column) -> Tensor:
        return self.setdefault(column, self._make(*column))

    def _make(self, kind: str, of: Names) -> Tensor:
        """One column of this kind from these parents. Several give a product, or a joint cell."""
        if kind == "neural":
            return network.forward(self.layers, self.matrix("bounded", of)).tanh()
        spec = self.inputs[of[-1]]
        if len(of) > 1:
            outer = self[kind, of[:-1]]
            inner = self[kind, of[-1:]]
            return inner.add(outer, alpha=spec.cells) if kind == "cell" else outer * inner
        values = self.parents[of[0]]
        if kind == "standard":
            values = (values + spec.offset).clamp(min=1e-300).log() if spec.log else values
            return (values - spec.centre).mul_(1 / spec.spread)
        if kind != "cell":
            return self["standard", of].clamp(*spec.bounds(kind))
        if not spec.levels:
            return torch.bucketize(self["bounded", of], values.new_tensor(spec.knots))
        if of[0] == STAGE:  # Those after the last that was seen are like it.
            values = (values - spec.low).clamp(0, spec.levels - 1)
        return values.long()

    def matrix(self, kind: str, of: Names) -> Tensor:
        """Side by side, each parent's contrasts or its linear or bounded value: (row, feature)."""
        columns = []
        for name in of:
            if self.inputs[name].levels:
                contrasts = torch.from_numpy(contrast(self.inputs[name].levels))
                columns.append(contrasts[self["cell", (name,)]])
            else:
                columns.append(self[kind, (name,)])
        return torch.column_stack(columns)
