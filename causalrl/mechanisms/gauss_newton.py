"""The likelihood of a default regression, as a quadratic in its weights and in ones it lacks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from causalrl.mechanisms.form import Regression
from causalrl.mechanisms.terms import Term
from causalrl.scm.equation import Values
from causalrl.scm.scores import log_mass

Weights = Mapping[Term, np.ndarray]
_CHUNK, _NUDGE = 50_000, 1e-6


def by_part(regression: Regression, weights: Weights) -> dict[str, Tensor]:
    """The weights as the mechanism's sites hold them."""
    parts: dict[str, list[np.ndarray]] = {}
    for term in regression.terms:
        parts.setdefault(term.part, []).append(weights[term])
    return {part: torch.from_numpy(np.concatenate(blocks)) for part, blocks in parts.items()}


def _interval_rows(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """For log(Φ(upper) - Φ(lower)): R, (2, 2, row), and r, (2, row), in the ends (upper, lower).

    R'R is minus its Hessian and R'r its gradient. It is concave in the ends (Pratt 1981), so steps
    stay sound where a value is all but certain, or all but impossible.
    """
    mass = log_mass(lower, upper) + 0.5 * math.log(2 * math.pi)
    a, b = ((-(end**2) / 2 - mass).exp() for end in (upper, lower))
    first = (a * (a + upper)).clamp(min=1e-12).sqrt()
    cross = -a * b / first
    second = (b * (b - lower) - cross**2).clamp(min=1e-12).sqrt()
    root = torch.stack([torch.stack([first, cross]), torch.stack([0 * first, second])])
    return root, torch.stack([a / first, (-b - cross * a / first) / second])


class _Chunk:
    """Some rows at given weights, each as two residuals r with a Jacobian J.

    J'r is the gradient and J'J the Gauss-Newton information. For a continuous value, whose log
    likelihood is `rest - score² / 2`, J is the derivative of (score, rest). For one that is a
    stretch of the latent scale, it is R times the derivative of the stretch's ends.
    """

    def __init__(self, regression: Regression, weights: Weights, rows: Rows):
        self.regression, self.value, sites = regression, rows.value, by_part(regression, weights)
        self.features, self.steps = regression.features(rows.parents), sites.get("warp")
        self.mass = rows.value.new_ones(()) if rows.mass is None else rows.mass
        self.parts = regression.predict(sites, self.features)
        self._slopes: dict[str, Tensor] = {}

    def log_likelihood(self) -> float:
        density = self.regression.distribution(self.parts, self.steps).log_prob(self.value)
        return float((density * self.mass).sum())

    @cached_property
    def _stretched(self) -> Tensor:
        family = self.regression.family
        if family.discrete or not family.censored:
            return torch.full(self.value.shape, family.discrete)
        return torch.logical_or(*family.stretch(self.value)[2:])

    def _pair(self, parts: Values, steps: Tensor | None) -> Tensor:
        """(score, rest) or (upper, lower), for each row."""
        distribution, stretched = self.regression.distribution(parts, steps), self._stretched
        if not stretched.any():
            return torch.stack(distribution.split(self.value))
        ends = torch.stack(distribution.ends(self.value)[::-1])
        if stretched.all():
            return ends
        return ends.where(stretched, torch.stack(distribution.split(self.value)))

    @cached_property
    def _base(self) -> tuple[Tensor, Tensor | None, Tensor]:
        """The pair, its R if that is not the identity, and the residuals."""
        pair, stretched = self._pair(self.parts, self.steps), self._stretched
        residual = torch.stack([-pair[0], torch.ones_like(self.value)])
        if not stretched.any():
            return pair, None, residual
        root, own = _interval_rows(pair[1], pair[0])
        root = root.where(stretched, torch.eye(2, dtype=torch.float64)[..., None])
        return pair, root, own.where(stretched, residual)

    @property
    def residual(self) -> Tensor:
        return (self._base[2] * self.mass.sqrt()).flatten()

    def _slope(self, parts: Values, steps: Tensor | None) -> Tensor:
        pair, root, _ = self._base
        slope = (self._pair(parts, steps) - pair) * (self.mass.sqrt() / _NUDGE)
        return slope if root is None else (root * slope).sum(1)

    def jacobian(self, term: Term) -> Tensor:
        """(2 * row, weight), or (row, weight) where the second residual does not move."""
        if term.part == "warp":
            nudges = _NUDGE * torch.eye(len(self.regression.knots) - 2, dtype=torch.float64)
            nudged = nudges if self.steps is None else nudges + self.steps
            return torch.stack([self._slope(self.parts, x) for x in nudged], -1).flatten(0, 1)
        if term.part not in self._slopes:
            nudged = self.parts.get(term.part, self.value.new_zeros(())) + _NUDGE
            slope = self._slope({**self.parts, term.part: nudged}, self.steps)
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
    mass: Tensor | None = None
    """How much each row counts, if not all alike."""

    def __len__(self) -> int:
        return len(self.value)

    def take(self, rows: Tensor | slice) -> Rows:
        parents = {name: x[rows] for name, x in self.parents.items()}
        return Rows(parents, self.value[rows], None if self.mass is None else self.mass[rows])

    def _chunks(self, regression: Regression, weights: Weights) -> Iterator[_Chunk]:
        for start in range(0, len(self), _CHUNK):
            yield _Chunk(regression, weights, self.take(slice(start, start + _CHUNK)))

    def log_posterior(self, regression: Regression, weights: Weights) -> float:
        total = sum(chunk.log_likelihood() for chunk in self._chunks(regression, weights))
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
