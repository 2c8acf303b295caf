"""A regression as the kernels read it: its family's law, a plan, and a table for each draw."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
from scipy import sparse

from causalrl.data.schema import STAGE
from causalrl.mechanisms.regression.family import Family
from causalrl.mechanisms.regression.kernels import latent
from causalrl.mechanisms.regression.kernels.lookups import CELL, LEVEL, NUMBER, PIECE, PRODUCT, Plan
from causalrl.mechanisms.regression.predictor import Inputs, Lookup
from causalrl.mechanisms.regression.terms import PREDICTED, Names

LEADING = 6
"""How many operands come before the parents: those from `flexible.VALUE` to `flexible.TAKEN`."""


def law_of(family: Family, parts: Collection[str]) -> latent.Law:
    """The family of a regression that has these parts."""
    marks = np.zeros((3, len(family.values)))
    kind = latent.CENSORED if family.censored else latent.POINTS
    if family.values:
        kind = latent.LISTED
        marks[0] = family.values
        marks[1:, :-1] = family.middles, family.cuts
    elif family.discrete:
        kind = latent.COUNTS if family.name == "count" else latent.ROUNDED
    link = latent.LINKS.index(family.link)
    shaped = "skew" in parts or "tail" in parts
    numbers = *family.ends, *(getattr(family, name) for name in latent.Law._fields[7:])
    return latent.Law(kind, link, "scale" in parts, shaped, marks, *map(float, numbers))


class Tables:
    """The `plan` of a regression's lookups, and the linear map from its weights to their tables.

    The operands are the `LEADING` ones, of which the last is one of so many `actions`, and then
    the parents `names`.
    """

    def __init__(
        self, lookups: Sequence[Lookup], inputs: Inputs, names: Sequence[str], actions: int
    ) -> None:
        self._inputs = inputs
        self._names = names
        leading: list[tuple] = [(NUMBER, k, 0, 0, 1, -np.inf, np.inf) for k in range(LEADING - 1)]
        self._columns = [(NUMBER, -1, 0), *leading, (LEVEL, LEADING - 1, actions)]
        """For each: its kind, a and b, and then its settings."""
        rows = []
        size = 0
        for part, cell, number, _, matrix in lookups:
            columns = self._column("cell", cell), self._column(*number)
            rows.append((PREDICTED.index(part), *columns, size))
            size += matrix.shape[1]
        width = max(8, *map(len, self._columns))
        padded = np.array([x + (0.0,) * (width - len(x)) for x in self._columns])
        self.plan = Plan(
            padded[:, :3].astype(np.int64), padded[:, 3:].copy(), np.array(sorted(rows), np.int64)
        )
        self.places = np.hstack([lookup.places for lookup in lookups])
        self.matrix = sparse.block_diag([lookup.matrix for lookup in lookups], "csr")
        """The tables, end to end, are `weights[places] @ matrix`."""
        self._transposed = self.matrix.T

    def _column(self, kind: str, of: Names) -> int:
        """The place in the plan of a `Column`, which is added if it is new."""
        if not of:
            return 0
        spec = self._inputs[of[-1]]
        operand = LEADING + self._names.index(of[-1])
        column: tuple
        if len(of) > 1:
            pair = self._column(kind, of[:-1]), self._column(kind, of[-1:])
            column = (CELL, *pair, spec.cells) if kind == "cell" else (PRODUCT, *pair)
        elif kind != "cell":
            settings = spec.centre, 1 / spec.spread, *spec.bounds(kind), spec.offset
            column = NUMBER, operand, spec.log, *settings
        elif not spec.levels:
            column = PIECE, self._column("bounded", of), len(spec.knots), *spec.knots
        elif of[0] == STAGE:
            column = LEVEL, operand, spec.levels, spec.low, True
        else:
            column = LEVEL, operand, spec.levels
        if column not in self._columns:
            self._columns.append(column)
        return self._columns.index(column)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """From (..., weight) to (..., entry), with at most one axis of draws."""
        return np.ascontiguousarray((self._transposed @ weights.T[self.places]).T)
