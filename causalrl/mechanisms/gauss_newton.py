"""The likelihood of a default regression, as a quadratic in its weights and in ones it lacks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causalrl.mechanisms.form import Regression
from causalrl.mechanisms.terms import Term
from causalrl.scm.equation import Values

Weights = Mapping[Term, np.ndarray]
_CHUNK, _NUDGE = 50_000, 1e-6


def by_part(regression: Regression, weights: Weights) -> dict[str, Tensor]:
    """The weights as the mechanism's sites hold them."""
    parts: dict[str, list[np.ndarray]] = {}
    for term in regression.terms:
        parts.setdefault(term.part, []).append(weights[term])
    return {part: torch.from_numpy(np.concatenate(blocks)) for part, blocks in parts.items()}


class _Chunk:
    """Some rows at given weights. A row's log likelihood is `rest - score² / 2`.

    With J the derivative of (score, rest), J'J is the Gauss-Newton information of a continuous
    value, and the outer product of gradients for a discrete one.
    """

    def __init__(self, regression: Regression, weights: Weights, parents: Values, value: Tensor):
        self.regression, self.value, sites = regression, value, by_part(regression, weights)
        self.features, self.steps = regression.features(parents), sites.get("warp")
        self.parts = regression.predict(sites, self.features)
        self.base = self._split(self.parts, self.steps)
        self.residual = torch.cat([-self.base[0], torch.ones_like(value)])
        self._slopes: dict[str, Tensor] = {}

    def _split(self, parts: Values, steps: Tensor | None) -> Tensor:
        return torch.stack(self.regression.distribution(parts, steps).split(self.value))

    def jacobian(self, term: Term) -> Tensor:
        """(2 * row, weight), or (row, weight) where `rest` does not move."""
        if term.part == "warp":
            nudges = _NUDGE * torch.eye(len(self.regression.knots) - 2, dtype=torch.float64)
            nudged = nudges if self.steps is None else nudges + self.steps
            moved = torch.stack([self._split(self.parts, steps) for steps in nudged], -1)
            return ((moved - self.base[..., None]) / _NUDGE).flatten(0, 1)
        if term.part not in self._slopes:
            nudged = self.parts.get(term.part, self.value.new_zeros(())) + _NUDGE
            moved = self._split({**self.parts, term.part: nudged}, self.steps)
            slope = (moved - self.base) / _NUDGE
            self._slopes[term.part] = slope if slope[1].any() else slope[:1]
        columns = self.features.columns(term, len(self.value))
        return (self._slopes[term.part][..., None] * columns).flatten(0, 1)

    def jacobians(self, terms: Sequence[Term]) -> Tensor:
        blocks = [self.jacobian(term) for term in terms]
        whole = self.value.new_zeros(2 * len(self.value), sum(b.shape[1] for b in blocks))
        column = 0
        for block in blocks:
            whole[: len(block), column : column + block.shape[1]] = block
            column += block.shape[1]
        return whole


@dataclass(frozen=True)
class Rows:
    """A node's recorded values and their parents."""

    parents: Values
    value: Tensor

    def __len__(self) -> int:
        return len(self.value)

    def take(self, rows: Tensor | slice) -> Rows:
        return Rows({name: x[rows] for name, x in self.parents.items()}, self.value[rows])

    def _chunks(self, regression: Regression, weights: Weights) -> Iterator[_Chunk]:
        for start in range(0, len(self), _CHUNK):
            rows = self.take(slice(start, start + _CHUNK))
            yield _Chunk(regression, weights, rows.parents, rows.value)

    def log_posterior(self, regression: Regression, weights: Weights) -> float:
        chunks = self._chunks(regression, weights)
        total = sum(float((chunk.base[1] - chunk.base[0].square() / 2).sum()) for chunk in chunks)
        return total - sum(np.sum((weights[t] / t.prior_scale) ** 2) / 2 for t in regression.terms)

    def quadratic(self, regression: Regression, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        """The likelihood's information and gradient."""
        size = sum(len(weights[term]) for term in regression.terms)
        information, gradient = np.zeros((size, size)), np.zeros(size)
        for chunk in self._chunks(regression, weights):
            jacobian = chunk.jacobians(regression.terms)
            information += (jacobian.T @ jacobian).numpy()
            gradient += (chunk.residual @ jacobian).numpy()
        return information, gradient

    def additions(
        self, regression: Regression, weights: Weights, candidates: Sequence[Term]
    ) -> dict[Term, list[np.ndarray]]:
        """For each absent term: its information, that shared with the others, and its gradient."""
        totals: dict[Term, list[np.ndarray]] = {}
        for chunk in self._chunks(regression, weights):
            present = chunk.jacobians(regression.terms)
            for term in candidates:
                new = chunk.jacobian(term)
                sums = new.T @ new, new.T @ present[: len(new)], chunk.residual[: len(new)] @ new
                before = totals.get(term, [0.0] * 3)
                totals[term] = [old + x.numpy() for old, x in zip(before, sums, strict=True)]
        return totals


def blocks(terms: Sequence[Term], weights: Weights) -> dict[Term, slice]:
    ends = np.cumsum([len(weights[term]) for term in terms])
    return {t: slice(end - len(weights[t]), end) for t, end in zip(terms, ends, strict=True)}


def prior_precision(terms: Sequence[Term], weights: Weights) -> np.ndarray:
    return np.concatenate([np.full(len(weights[t]), t.prior_scale**-2.0) for t in terms])


def climb(
    rows: Rows, regression: Regression, weights: Weights
) -> tuple[Weights, np.ndarray, np.ndarray]:
    """The posterior mode, with the likelihood's information and gradient there."""
    terms, best = regression.terms, rows.log_posterior(regression, weights)
    where, precision = blocks(terms, weights), prior_precision(terms, weights)
    for remaining in reversed(range(40)):
        information, gradient = rows.quadratic(regression, weights)
        flat = np.concatenate([weights[term] for term in terms])
        slope = gradient - precision * flat
        step = np.linalg.solve(information + np.diag(precision), slope)
        if slope @ step < 0.1 or not remaining:
            break
        step /= max(1.0, np.abs(step).max() / 2)
        for _ in range(12):
            trial = {term: (flat + step)[where[term]] for term in terms}
            if (reached := rows.log_posterior(regression, trial)) > best:
                weights, best = trial, reached
                break
            step /= 2
        else:
            break
    return weights, information, gradient
