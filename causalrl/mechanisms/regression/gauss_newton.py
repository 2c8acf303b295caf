"""A default regression's likelihood as a quadratic, in its weights and in ones that it lacks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from causalrl._runtime.slices import end_to_end
from causalrl.constants.work import GAUSS_NEWTON_STEPS, MAX_MODE_STEPS
from causalrl.mechanisms.regression.design import Rows
from causalrl.mechanisms.regression.form import Regression
from causalrl.mechanisms.regression.slopes import Pairs, paired
from causalrl.mechanisms.regression.terms import PREDICTED, Term

_HALVINGS = 12
"""How often a step that does not improve the posterior is halved."""
_CONVERGED = 0.1
"""The squared length of a Newton step, in posterior SDs, that is not worth taking."""
_AT_ONCE = 48
"""About so many columns of absent terms are built at a time, to stay in the cache."""


class Linearisation:
    """Some rows' likelihood at given weights, part by part.

    The Gauss-Newton information is J'J, where J is R times the derivative of a row's pair. For a
    continuous value R is the identity. For a stretch, R'R is minus the Hessian of
    log(Φ(upper) - Φ(lower)). That is concave in the ends (Pratt 1981), so steps stay sound where a
    value is all but certain, or all but impossible.

    A weight moves the pair through one of the row's few linear predictors, so J is never built:
    each block of J'J is that of two design matrices, with a number for each row between them.
    """

    def __init__(self, regression: Regression, weights: np.ndarray, rows: Rows) -> None:
        self.design = rows.design(regression)
        self.matrices = self.design.matrices(regression)
        self.counts = rows.weights
        predictors = self.design.predictors(regression, weights)
        self.pairs = Pairs(regression, weights, predictors, rows.value.numpy())

    @cached_property
    def _jacobian(self) -> dict[str, np.ndarray]:
        """The two rows of J: (2, row) by each linear predictor, and (2, step, row) by the warp."""
        slopes = self.pairs.jacobian()
        stretched = self.pairs.stretched
        if stretched.any():  # R is upper triangular, with these three entries.
            upper, lower = self.pairs.pair
            a, b = self.pairs.by_pair
            first = np.where(stretched, np.sqrt((a * (a + upper)).clip(min=1e-12)), 1)
            cross = np.where(stretched, a * b / first, 0)
            second = np.where(stretched, np.sqrt((b * (b + lower) - cross**2).clip(min=1e-12)), 1)
            slopes = np.stack([first * slopes[0] + cross * slopes[1], second * slopes[1]])
        slopes = slopes * np.sqrt(self.counts)
        by_part, by_step = np.split(slopes, [self.pairs.slopes.shape[1]], 1)
        return dict(zip(PREDICTED, by_part.swapaxes(0, 1), strict=False), warp=by_step)

    @cached_property
    def scores(self) -> dict[str, np.ndarray]:
        """The likelihood's slopes by each row's linear predictors, and by the warp's steps."""
        by_predictor, by_step = self.pairs.total_scores(self.counts)
        return dict(zip(PREDICTED, by_predictor, strict=False), warp=by_step)

    def between(self, part: str, other: str) -> np.ndarray:
        """Each row's information between a linear predictor and another part."""
        return paired(self._jacobian[part], self._jacobian[other])

    def _facing(self, part: str, other: str) -> np.ndarray:
        """What a design matrix of `part` is multiplied by, for its information with `other`."""
        between = self.between(part, other)
        return between if other == "warp" else self.matrices[other] * between

    def information(self, part: str, other: str) -> np.ndarray:
        """The block of two parts' weights."""
        if part == other == "warp":
            return np.add(*(x @ x.T for x in self._jacobian[part]))
        if part == other:
            return self.design.gram(self.matrices[part], self.between(part, part))
        if part == "warp" or len(self.matrices[part]) < len(self.matrices.get(other, ())):
            return self.information(other, part).T  # It is cheaper to scale the smaller matrix.
        return self.matrices[part] @ self._facing(part, other).T

    def gradient(self, part: str) -> np.ndarray:
        return self.scores[part] if part == "warp" else self.matrices[part] @ self.scores[part]

    def additions(self, terms: Sequence[Term], present: Iterable[str]) -> Iterator[np.ndarray]:
        """For each absent term of one part, what `Fit.additions` gives, side by side."""
        part = terms[0].part
        if part == "warp":
            blocks = [self.information(part, other) for other in (part, *present)]
            yield np.column_stack([*blocks, self.gradient(part)])
            return
        # With the rows scaled by the root of their information, a term's own is its square.
        root = np.sqrt(self.between(part, part)).clip(min=1e-100)
        facing = np.vstack([*(self._facing(part, other) for other in present), self.scores[part]])
        facing /= root
        coding_of = cache(lambda by: self.design.basis("by", by) * root)
        widths = np.array(list(map(self.design.regression.width, terms)))
        room = np.empty((_AT_ONCE + widths.max(), len(root)))
        for batch in end_to_end(filter(None, np.bincount(widths.cumsum() // _AT_ONCE))):
            columns = self.design.fill(terms[batch], room, coding_of)
            products = columns @ facing.T
            for span in end_to_end(widths[batch]):
                yield np.concatenate([columns[span] @ columns[span].T, products[span]], 1)


@dataclass
class Fit:
    """A regression on some rows, at some weights."""

    regression: Regression
    rows: Rows
    weights: np.ndarray
    _kept: Linearisation | None = field(default=None, init=False)

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.regression.terms

    def by_term(self) -> dict[Term, np.ndarray]:
        return {term: self.weights[block] for term, block in self.regression.blocks.items()}

    def with_terms(
        self, terms: Iterable[Term], given: Mapping[Term, Any] | None = None, **changes: Any
    ) -> Fit:
        """The fit of a regression with these terms, and any other `changes`.

        Each term has the weights that it is `given`, or else those that it had, or else zeros.
        """
        regression = replace(self.regression, terms=tuple(terms), **changes)
        known = {**self.by_term(), **(given or {})}
        weights = np.zeros(len(regression.owners))
        for term, block in regression.blocks.items():
            weights[block] = known.get(term, 0)
        return Fit(regression, self.rows, weights)

    def chunks(self) -> Iterator[Linearisation]:
        """The rows, a chunk at a time. A lone chunk is kept, as the slope follows the height."""
        for rows in self.rows.chunks():
            chunk = self._kept or Linearisation(self.regression, self.weights, rows)
            if rows is self.rows:
                self._kept = chunk
            yield chunk

    @np.errstate(all="ignore")
    def log_posterior(self) -> float:
        """But for a constant. It is -∞ where a wild step gives NaN."""
        total = sum(chunk.pairs.density @ chunk.counts for chunk in self.chunks())
        return np.fmax(total - self.weights**2 @ self.regression.prior_precision / 2, -np.inf)

    @np.errstate(all="ignore")
    def quadratic(self, informed: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The likelihood's information, which is left at zero unless `informed`, and gradient."""
        spans = self.regression.spans
        gradient = np.zeros(len(self.weights))
        information = np.diag(gradient)
        for chunk in self.chunks():
            gradient += np.concatenate([chunk.gradient(part) for part in spans])
            for one, other in combinations_with_replacement(spans, 2) if informed else ():
                information[spans[one], spans[other]] += chunk.information(one, other)
                information[spans[other], spans[one]] = information[spans[one], spans[other]].T
        return information, gradient

    @np.errstate(all="ignore")
    def additions(self, absent: Sequence[Term]) -> dict[Term, tuple[np.ndarray, ...]]:
        """For each absent term: its information, that shared with the present, and its gradient."""
        present = self.regression.parts
        parts = replace(self.regression, terms=tuple(absent)).parts
        # A part that has no term yet gets a constant of zero, so that its slopes are worked out.
        new = [Term(part) for part in parts if part not in present]
        totals: dict[Term, Any] = dict.fromkeys(absent, 0)
        for chunk in self.with_terms([*self.terms, *new]).chunks():
            for terms in parts.values():
                for term, blocks in zip(terms, chunk.additions(terms, present), strict=True):
                    totals[term] += blocks
        return {term: (x[:, : len(x)], x[:, len(x) : -1], x[:, -1]) for term, x in totals.items()}


def optimise(fit: Fit) -> tuple[Fit, np.ndarray, np.ndarray]:
    """The posterior mode, with the likelihood's information and gradient there.

    A few Gauss-Newton steps usually reach it. Where they creep, as along a ridge between a shape
    and a warp, the curvature is instead corrected by each step's change of slope (BFGS).
    """
    best = fit.log_posterior()
    step = slope = np.zeros(0)
    for turn in range(MAX_MODE_STEPS):
        measured = turn < GAUSS_NEWTON_STEPS or not turn % GAUSS_NEWTON_STEPS
        information, gradient = fit.quadratic(measured)
        if measured:
            covariance = fit.regression.covariance(information)
        before = slope
        slope = gradient - fit.regression.prior_precision * fit.weights
        if turn >= GAUSS_NEWTON_STEPS:
            covariance = _bfgs_update(covariance, step, before - slope)
        step = covariance @ slope
        if slope @ step < _CONVERGED or turn == MAX_MODE_STEPS - 1:
            break
        step /= max(1.0, np.abs(step).max() / 2)
        for _ in range(_HALVINGS):
            trial = replace(fit, weights=fit.weights + step)
            reached = trial.log_posterior()
            if reached > best:
                fit = trial
                best = reached
                break
            step /= 2
        else:
            break
    return fit, information if measured else fit.quadratic()[0], gradient


def _bfgs_update(covariance: np.ndarray, step: np.ndarray, fall: np.ndarray) -> np.ndarray:
    """The nearest inverse curvature under which this step makes the slope fall so much."""
    along = step @ fall
    if not along > 0:
        return covariance
    implied = covariance @ fall
    change = np.outer(step * (1 + fall @ implied / along) / 2 - implied, step) / along
    return covariance + change + change.T
