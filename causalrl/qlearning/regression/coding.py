"""How actions enter a Q function: Q(s, a) = Σ over parts p of ψ_p(a) q_p(s).

Labels have a part each. Doses share a few smooth curves, and treatments that are given together
share their main effects and their interactions.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np

from causalrl.data import Schema, Trajectories
from causalrl.data.extremes import Extent
from causalrl.mechanisms.regression.terms import contrast

HIGHEST_ORDER = 3
"""The order of a dose's bends, and of the largest interaction between treatments."""

_KNOTS = 0.15, 0.5, 0.85
"""The quantiles of the recorded doses at which their cubic spline may bend."""


@dataclass(frozen=True)
class ActionCoding:
    """The parts ψ of a study's actions."""

    at: Callable[[np.ndarray], np.ndarray]
    """From level numbers or doses, (row,), to (row, part)."""
    matrix: np.ndarray
    """The same at each of the schema's actions: (action, part)."""
    orders: np.ndarray | None = None
    """If the parts are shared, each one's order: 0 for the constant, which comes first."""

    @property
    def parts(self) -> int:
        return self.matrix.shape[1]

    @classmethod
    def of(cls, data: Trajectories) -> ActionCoding:
        schema = data.schema
        if schema.dosed:
            at, orders = _curves(data)
            return cls(at, at(schema.action_column.values), orders)
        matrix, shared = (
            _factorial(schema) if schema.treatments else (np.eye(len(schema.actions)), None)
        )
        return cls(lambda actions: matrix[actions.astype(int)], matrix, shared)


def _factorial(schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """The contrasts of a factorial design, (action, part), and how many treatments each joins."""
    sizes = [len(schema.columns[name].options) for name in schema.treatments]
    factors = [np.c_[np.ones(size), contrast(size)] for size in sizes]
    orders = np.count_nonzero([*product(*map(range, sizes))], 1)
    kept = orders <= HIGHEST_ORDER
    return reduce(np.kron, factors)[:, kept], orders[kept]


def _curves(data: Trajectories) -> tuple[Callable, np.ndarray]:
    """A line, a parabola, a cubic spline and a jump at no dose, and the order of each.

    They are orthonormal on the recorded doses, less any that add nothing to the ones before.
    So a higher order can be shrunk away without harm to the lower ones.
    """
    known = ~np.isnan(data.taken)
    marks = data.schema.action_column.values
    extent = Extent.of(data.taken[known], known.nonzero()[0]) if known.any() else Extent.of(marks)
    knots = np.quantile(extent.inner, _KNOTS)
    low = min(extent.low, marks[0])
    high = max(extent.high, marks[-1])

    def raw(doses: np.ndarray) -> np.ndarray:
        held = doses.clip(low, high)[:, None]
        z = (held - extent.centre) / extent.width
        return np.c_[z ** np.arange(3), abs((held - knots) / extent.width) ** 3, doses == 0]

    recorded = raw(extent.values)
    recorded[:, -1] *= 0.02 < recorded[:, -1].mean() < 0.98  # A few zeros make no jump.
    kept = [0]
    for k in range(1, recorded.shape[1]):
        if np.linalg.matrix_rank(recorded[:, [*kept, k]], rtol=1e-5) > len(kept):
            kept.append(k)
    root = np.linalg.qr(recorded[:, kept] / np.sqrt(len(recorded))).R
    mixing = np.linalg.inv(root) * np.sign(root.diagonal())
    return lambda doses: raw(doses)[:, kept] @ mixing, np.minimum(kept, HIGHEST_ORDER)
