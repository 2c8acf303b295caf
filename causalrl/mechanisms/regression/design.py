"""The design matrices of a regression's terms, with weights on the first axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from causalrl.mechanisms.regression.form import Regression
from causalrl.mechanisms.regression.terms import Term
from causalrl.model.bound import Values


class Design:
    """For some rows, and any regression that has these inputs."""

    def __init__(
        self, regression: Regression, parents: Values, rows: int, made: dict[Any, Any] | None = None
    ) -> None:
        """What is `made` may be shared with others that have the same rows and inputs."""
        self.regression, self.features, self.rows = regression, regression.features(parents), rows
        self._made = {} if made is None else made
        self._latest: dict[str, tuple[Sequence[Term], np.ndarray]] = {}
        self._plain: tuple[Any, Any] = None, None

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def suits(self, regression: Regression) -> bool:
        ours = self.regression
        return ours.inputs is regression.inputs and ours.layers is regression.layers

    def basis(self, kind: str, of: tuple[str, ...]) -> np.ndarray:
        """(feature, row). The kind `by` is the coding of some moderators."""
        if (found := self._made.get((kind, of))) is not None:
            return found
        if kind == "product":  # There are too many to keep.
            return _crossed(*(self.basis("bounded", (name,)) for name in of))
        if kind == "past":
            found = np.vstack([self.basis("linear", (name,)) for name in of])
        elif kind != "by":
            found = np.ascontiguousarray(self.features.basis(kind, of).numpy().T)
        elif of:
            found = _crossed(self.basis("by", of[:-1]), self.basis("linear", of[-1:]))
        else:
            found = np.ones((1, self.rows))
        return self._made.setdefault((kind, of), found)

    def fill(
        self,
        terms: Sequence[Term],
        out: np.ndarray,
        codings: Callable[[tuple[str, ...]], np.ndarray] | None = None,
    ) -> np.ndarray:
        """As many of the first rows of `out` as the terms have weights, holding their columns."""
        start = 0
        for term in terms:
            coding = codings(term.by) if codings else self.basis("by", term.by)
            basis = self.basis(term.basis if term.of else "by", term.of)
            block = out[start : (start := start + len(coding) * len(basis))]
            np.multiply(
                coding[:, None], basis, out=block.reshape(len(coding), len(basis), self.rows)
            )
        return out[:start]

    def matrix(self, part: str, terms: Sequence[Term]) -> np.ndarray:
        """That of one part's terms. It is kept for as long as they stay the same."""
        if part not in self._latest or self._latest[part][0] != terms:
            out = np.empty((sum(map(self.regression.width, terms)), self.rows))
            self._latest[part] = terms, self.fill(terms, out)
        return self._latest[part][1]

    def gram(self, matrix: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """X diag(weights) X' for a `matrix` X. With one scale for everyone the weights are all
        alike, and X X' serves for every step of a climb."""
        if np.ptp(weights):
            scaled = matrix * np.sqrt(weights)
            return scaled @ scaled.T
        if self._plain[0] is not matrix:
            self._plain = matrix, matrix @ matrix.T
        return weights[0] * self._plain[1]


def _crossed(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left[:, None] * right).reshape(len(left) * len(right), -1)
