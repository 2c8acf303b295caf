"""The likelihood of a default regression, as a quadratic in its weights and in ones it lacks."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations_with_replacement, groupby
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.parallel import end_to_end
from causalrl.mechanisms.regression.design import Design
from causalrl.mechanisms.regression.form import PREDICTED, Regression
from causalrl.mechanisms.regression.slopes import Pairs
from causalrl.mechanisms.regression.tables import law_of, sums_of
from causalrl.mechanisms.regression.terms import Term
from causalrl.model.bound import Values

Weights = Mapping[Term, np.ndarray]
_CHUNK, _AT_ONCE = 50_000, 48


def by_part(regression: Regression, weights: Weights) -> dict[str, Tensor]:
    """The weights as the mechanism's sites hold them."""
    parts: dict[str, list[np.ndarray]] = {}
    for term in regression.terms:
        parts.setdefault(term.part, []).append(weights[term])
    return {part: torch.from_numpy(np.concatenate(blocks)) for part, blocks in parts.items()}


def _roots(pairs: Pairs) -> tuple[np.ndarray, ...]:
    """For each row, the three entries of an upper triangular R.

    For a stretch, R'R is minus the Hessian of log(Φ(upper) - Φ(lower)). It is concave in the ends
    (Pratt 1981), so steps stay sound where a value is all but certain, or all but impossible. For
    a continuous value R is the identity.
    """
    (upper, lower), (a, b), stretched = pairs.pair, pairs.pulls, pairs.stretched
    first = np.where(stretched, np.sqrt((a * (a + upper)).clip(min=1e-12)), 1)
    cross = np.where(stretched, a * b / first, 0)
    second = np.where(stretched, np.sqrt((b * (b + lower) - cross**2).clip(min=1e-12)), 1)
    return first, cross, second


class _Chunk:
    """Some rows at given weights.

    The Gauss-Newton information is J'J, where J is R times the derivative of a row's pair. A weight
    moves the pair through one of the row's few sums, so J is never built: each block of J'J is
    that of two design matrices, with a number for each row between them.
    """

    def __init__(
        self, regression: Regression, weights: Weights, rows: Rows, also: Collection[str] = ()
    ) -> None:
        """The parts in `also` are wanted, though the regression may have no term for them."""
        self.design, parts = rows.design(regression), regression.parts
        self.mass = np.ones(len(rows)) if rows.mass is None else rows.mass.numpy()
        self.columns = {x: self.design.matrix(x, parts[x]) for x in parts if x != "warp"}
        own = {x: np.concatenate([weights[term] for term in terms]) for x, terms in parts.items()}
        law = law_of(regression.family, [*parts, *also])
        sums = np.zeros((sums_of(law), len(rows)))
        for part, matrix in self.columns.items():
            sums[PREDICTED.index(part)] = own[part] @ matrix
        steps = own.get("warp", np.zeros((len(regression.knots) - 2) * ("warp" in also)))
        values = rows.value.numpy()
        self.pairs, self.parts = Pairs(law, regression.knots, steps, sums, values), list(parts)

    @cached_property
    def _root(self) -> tuple[np.ndarray, ...]:
        return _roots(self.pairs)

    def _rooted(self, slopes: np.ndarray) -> np.ndarray:
        if self.pairs.stretched.any():
            first, cross, second = self._root
            slopes = np.stack([first * slopes[0] + cross * slopes[1], second * slopes[1]])
        return slopes * np.sqrt(self.mass)

    @cached_property
    def _by_sum(self) -> np.ndarray:
        return self._rooted(self.pairs.slopes)

    @cached_property
    def _by_step(self) -> np.ndarray:
        return self._rooted(self.pairs.bends())

    def slopes(self, part: str) -> np.ndarray:
        """The two rows of J: (2, row) by a sum, and (2, step, row) by the warp."""
        return self._by_step if part == "warp" else self._by_sum[:, PREDICTED.index(part)]

    def between(self, one: str, other: str) -> np.ndarray:
        left, right = self.slopes(one), self.slopes(other)
        return left[0] * right[0] + left[1] * right[1]

    @cached_property
    def _pulls(self) -> tuple[np.ndarray, np.ndarray]:
        return self.pairs.chained(self.pairs.pulls * self.mass)

    def pull(self, part: str) -> np.ndarray:
        """The likelihood's slope by each row's sum."""
        return self._pulls[0][PREDICTED.index(part)]

    def facing(self, part: str, other: str) -> np.ndarray:
        """What a design matrix of `part` is multiplied by, for its information with `other`."""
        between = self.between(part, other)
        return between if other == "warp" else self.columns[other] * between

    def information(self, part: str, other: str) -> np.ndarray:
        """The block of two present parts, or of the warp and a present one."""
        if part == other == "warp":
            return np.add(*(x @ x.T for x in self._by_step))
        if part == other:
            return self.design.gram(self.columns[part], self.between(part, part))
        if part == "warp" or (
            other != "warp" and len(self.columns[part]) < len(self.columns[other])
        ):
            return self.information(other, part).T
        return self.columns[part] @ self.facing(part, other).T

    def gradient(self, part: str) -> np.ndarray:
        return self._pulls[1] if part == "warp" else self.columns[part] @ self.pull(part)

    def additions(self, part: str, terms: Sequence[Term]) -> Iterator[tuple[np.ndarray, ...]]:
        """For each absent term of a part, as in `Rows.additions`, with the present by part."""
        if part == "warp":
            shared = np.hstack([self.information(part, other) for other in self.parts])
            yield self.information(part, part), shared, self.gradient(part)
            return
        # With the rows scaled by the root of their information, a term's own is its square.
        root = np.sqrt(self.between(part, part)).clip(min=1e-100)
        facing = np.vstack([*(self.facing(part, other) for other in self.parts), self.pull(part)])
        facing /= root
        codings = cache(lambda by: self.design.basis("by", by) * root)
        widths = list(map(self.design.regression.width, terms))
        room, each = np.empty((_AT_ONCE + max(widths), len(root))), zip(terms, widths, strict=True)
        for _, batch in groupby(
            zip(np.cumsum(widths) // _AT_ONCE, each, strict=True), itemgetter(0)
        ):
            some = dict(pair for _, pair in batch)
            columns = self.design.fill(list(some), room, codings)
            found, start = columns @ facing.T, 0
            for width in some.values():
                span = slice(start, start := start + width)
                yield columns[span] @ columns[span].T, found[span, :-1], found[span, -1]


@dataclass(frozen=True)
class Rows:
    """A node's recorded values and their parents."""

    parents: Values
    value: Tensor
    mass: Tensor | None = None
    """How much each row counts, if not all alike."""
    shared: dict[Any, Any] | None = None
    """By the id of some inputs, the work on them that other nodes with these rows share."""
    person: np.ndarray | None = None
    """Whose each row is."""

    def __len__(self) -> int:
        return len(self.value)

    def take(self, rows: Tensor | slice) -> Rows:
        rows = (
            rows.nonzero()[:, 0] if isinstance(rows, Tensor) and rows.dtype == torch.bool else rows
        )
        parents = {name: x[rows] for name, x in self.parents.items()}
        mass = None if self.mass is None else self.mass[rows]
        person = None if self.person is None else torch.tensor(self.person)[rows].numpy()
        return Rows(parents, self.value[rows], mass, person=person)

    def sample(self, most: int) -> Rows:
        """All of them, or so many at random."""
        if len(self) <= most:
            return self
        return self.take(torch.from_numpy(np.random.default_rng(0).choice(len(self), most, False)))

    def chunks(self) -> Iterator[Rows]:
        """Parts whose design matrices fit in memory. They are kept only if there is one."""
        for start in range(0, len(self), _CHUNK):
            yield self if len(self) <= _CHUNK else self.take(slice(start, start + _CHUNK))

    @cached_property
    def _latest(self) -> dict[str, Any]:
        return {}

    def design(self, regression: Regression) -> Design:
        if "design" not in self._latest or not self._latest["design"].suits(regression):
            made = None if regression.layers else (self.shared or {}).get(id(regression.inputs))
            self._latest["design"] = Design(regression, self.parents, len(self), made)
        return self._latest["design"]

    def _at(self, regression: Regression, weights: Weights) -> _Chunk:
        """A climb measures the slope where it has just found the height."""
        last = self._latest.get("chunk")
        if not (last and last[0] is regression and last[1] is weights):
            self._latest["chunk"] = last = regression, weights, _Chunk(regression, weights, self)
        return last[2]

    @np.errstate(all="ignore")  # A wild step gives NaN, and is turned down.
    def log_posterior(self, regression: Regression, weights: Weights) -> float:
        chunks = (rows._at(regression, weights) for rows in self.chunks())
        total = sum(chunk.pairs.density @ chunk.mass for chunk in chunks)
        return total - sum(weights[t] @ weights[t] / t.prior_scale**2 for t in regression.terms) / 2

    @np.errstate(all="ignore")
    def quadratic(self, regression: Regression, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        """The likelihood's information and gradient."""
        spans, order = _by_part(regression, weights)
        information, gradient = np.zeros((len(order),) * 2), np.zeros(len(order))
        for chunk in (rows._at(regression, weights) for rows in self.chunks()):
            for one, other in combinations_with_replacement(spans, 2):
                information[spans[one], spans[other]] += chunk.information(one, other)
                information[spans[other], spans[one]] = information[spans[one], spans[other]].T
            gradient += np.concatenate([chunk.gradient(part) for part in spans])
        return information[np.ix_(order, order)], gradient[order]

    @np.errstate(all="ignore")
    def gradient(self, regression: Regression, weights: Weights) -> np.ndarray:
        chunks = (rows._at(regression, weights) for rows in self.chunks())
        found = np.sum([np.concatenate([x.gradient(part) for part in x.parts]) for x in chunks], 0)
        return found[_by_part(regression, weights)[1]]

    def scores(self, regression: Regression, weights: Weights) -> dict[str, tuple[np.ndarray, ...]]:
        """For the location and any scale, each row's slope and information."""
        chunk = self._at(regression, weights)
        return {x: (chunk.pull(x), chunk.between(x, x)) for x in PREDICTED[:2] if x in chunk.parts}

    @np.errstate(all="ignore")
    def additions(
        self, regression: Regression, weights: Weights, candidates: Sequence[Term]
    ) -> dict[Term, list[np.ndarray]]:
        """For each absent term: its information, that shared with the others, and its gradient."""
        totals: dict[Term, list[Any]] = {term: [0.0] * 3 for term in candidates}
        parts, order = dict.fromkeys(t.part for t in candidates), _by_part(regression, weights)[1]
        for chunk in (_Chunk(regression, weights, rows, parts) for rows in self.chunks()):
            for part in parts:
                terms = [term for term in candidates if term.part == part]
                for term, (own, shared, pull) in zip(
                    terms, chunk.additions(part, terms), strict=True
                ):
                    before = totals[term]
                    totals[term] = [before[0] + own, before[1] + shared[:, order], before[2] + pull]
        return totals


def _by_part(regression: Regression, weights: Weights) -> tuple[dict[str, slice], np.ndarray]:
    """With the weights laid out part by part: each part's span, and where each weight then is."""
    where = blocks([term for terms in regression.parts.values() for term in terms], weights)
    spans = {x: slice(where[t[0]].start, where[t[-1]].stop) for x, t in regression.parts.items()}
    return spans, np.concatenate(
        [np.arange(where[t].start, where[t].stop) for t in regression.terms]
    )


def blocks(terms: Sequence[Term], weights: Weights) -> dict[Term, slice]:
    return dict(zip(terms, end_to_end(len(weights[term]) for term in terms), strict=True))


def prior_precision(terms: Sequence[Term], weights: Weights) -> np.ndarray:
    return np.repeat([t.prior_scale**-2.0 for t in terms], [len(weights[t]) for t in terms])
