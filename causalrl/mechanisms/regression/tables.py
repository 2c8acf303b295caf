"""A regression as the kernels read it: a plan of columns and terms, and a table for each draw."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from operator import itemgetter

import numpy as np

from causalrl.data.schema import STAGE
from causalrl.mechanisms.regression.family import Family
from causalrl.mechanisms.regression.form import PREDICTED, Regression
from causalrl.mechanisms.regression.kernels import latent
from causalrl.mechanisms.regression.kernels.sums import CELL, LEVEL, NUMBER, PIECE, PRODUCT, Plan
from causalrl.mechanisms.regression.predictor import Predictor
from causalrl.mechanisms.regression.terms import contrast

_NUMBERS = "margin bend grid origin digits centre spread floor offset"
_ONE = np.ones((1, 1))

Factor = tuple[np.ndarray, int, int]
"""A basis: (feature, entry) weights of a table's entries, the column that picks an entry, and
the column that multiplies it."""


def law_of(family: Family, parts: Collection[str]) -> latent.Law:
    marks = np.zeros((3, len(family.values)))
    kind = latent.CENSORED if family.censored else latent.POINTS
    if family.values:
        middles = [(low + high) / 2 for low, high in pairwise(family.values)]
        kind, marks[0], marks[1:, :-1] = latent.LISTED, family.values, (middles, family.cuts)
    elif family.discrete:
        kind = latent.COUNTS if family.name == "count" else latent.ROUNDED
    link, shaped = latent.LINKS.index(family.link), "skew" in parts or "tail" in parts
    low, high = map(float, family.ends)
    numbers = {name: float(getattr(family, name)) for name in _NUMBERS.split()}
    return latent.Law(kind, link, "scale" in parts, shaped, low, high, **numbers, marks=marks)


def sums_of(law: latent.Law) -> int:
    """How many of the `PREDICTED` parts, from the first, its kernels read."""
    return 4 if law.shaped else 1 + law.scaled


def warps(knots: Sequence[float], steps: np.ndarray) -> np.ndarray:
    """`Warp` for each draw of the steps, as the kernels take it."""
    found = np.zeros((len(steps), 4, len(knots) if steps.shape[1] else 0))
    if steps.shape[1]:
        at, heights, slopes, logs = found.swapaxes(0, 1)
        at[:], logs[:, 1:-1] = knots, steps.cumsum(1)
        heights[:, 1:] = (np.exp(logs[:, :-1]) * (at[0, 1:] - at[0, :-1])).cumsum(1)
        centre = sum(knots) / len(knots)
        heights -= heights.sum(1, keepdims=True) / len(knots)
        stretch = np.sqrt(((at[0] - centre) ** 2).sum() / (heights**2).sum(1, keepdims=True))
        heights[:], logs[:] = heights * stretch + centre, logs + np.log(stretch)
        slopes[:] = np.exp(logs)
    return found


class Tables:
    """The parents are the operands `names`, after some that the `leading` columns read as they
    are: each a number, or else one of so many levels."""

    def __init__(
        self, regression: Regression, names: Sequence[str], leading: Sequence[int] = ()
    ) -> None:
        self.inputs, self.law = regression.inputs, law_of(regression.family, regression.parts)
        self._operands = {name: len(leading) + k for k, name in enumerate(names)}
        self._columns: dict[tuple[float, ...], int] = {(NUMBER, -1, 0): 0}
        for k, levels in enumerate(leading):
            self._column(*((LEVEL, k, levels) if levels else (NUMBER, k, 0, 0, 1, -np.inf, np.inf)))
        self._terms: list[tuple[int, ...]] = []
        self.size = 0
        self._maps = [self._map(PREDICTED.index(x), y) for x, y in regression.predictors.items()]
        settings = np.zeros((len(self._columns), max(5, *map(len, self._columns)) - 3))
        for row, column in zip(settings, self._columns, strict=True):
            row[: len(column) - 3] = column[3:]
        columns = np.array([column[:3] for column in self._columns], np.int64)
        self.plan = Plan(
            columns, settings, np.array(sorted(self._terms, key=itemgetter(0, 2)), np.int64)
        )

    def _column(self, *description: float) -> int:
        return self._columns.setdefault(description, len(self._columns))

    def _cell(self, outer: int, inner: int, count: int) -> int:
        return self._column(CELL, outer, inner, count) if outer and inner else outer or inner

    def _factor(self, name: str, *, bounded: bool = False) -> Factor:
        spec, operand = self.inputs[name], self._operands[name]
        if spec.levels:
            clamped = (spec.low, 1) if name == STAGE else ()
            return contrast(spec.levels).T, self._column(LEVEL, operand, spec.levels, *clamped), 0
        reach = 0 if bounded else spec.reach
        settings = spec.centre, 1 / spec.spread, spec.low - reach, spec.high + reach
        return _ONE, 0, self._column(NUMBER, operand, spec.log, *settings, spec.offset)

    def _factors(self, kind: str, of: tuple[str, ...]) -> Iterator[tuple[int, Factor]]:
        """What adds up to a basis, each with the first of the features that it is about."""
        if kind == "constant":
            yield 0, (_ONE, 0, 0)
        elif kind in ("smooth", "curve"):
            spec, x = self.inputs[of[0]], self._factor(of[0], bounded=True)[2]
            piece = self._column(PIECE, x, len(spec.knots), *spec.knots)
            for weights, number in zip(spec.lines[kind].numpy(), (0, x), strict=True):
                yield 0, (weights, piece, number)
        elif kind == "product":
            (a, i, x), (b, j, y) = (self._factor(name, bounded=True) for name in of)
            number = self._column(PRODUCT, x, y) if x and y else x or y
            yield 0, (np.kron(a, b), self._cell(i, j, b.shape[1]), number)
        else:
            yield from enumerate(self._factor(name, bounded=kind == "bounded") for name in of)

    def _map(self, part: int, predictor: Predictor) -> tuple[np.ndarray, ...]:
        """Plan its terms. Its table is `(coding @ weights[place] @ spread).flat[order]`."""
        cell, cells, left, blocks, entries, start = 0, len(predictor.coding), 0, [], [], 0
        for name, levels in predictor.levels.items():
            cell = self._cell(cell, self._factor(name)[1], levels)
        for (kind, of, moderated), width in zip(predictor.bases, predictor.widths, strict=True):
            for first, (weights, index, number) in self._factors(kind, of):
                count = weights.shape[1]
                self._terms.append(
                    (part, self.size, self._cell(cell * moderated, index, count), number)
                )
                blocks.append((left + first, start, weights))
                entries.append(np.mgrid[: cells if moderated else 1, start : start + count])
                start, self.size = start + count, self.size + entries[-1][0].size
            left += width
        spread = np.zeros((left, start))
        for row, column, weights in blocks:
            spread[row : row + len(weights), column : column + weights.shape[1]] = weights
        order = np.concatenate([(row * start + column).ravel() for row, column in entries])
        return predictor.coding.numpy(), predictor.place.numpy(), spread, order

    def __call__(self, weights: Sequence[np.ndarray]) -> np.ndarray:
        """(draw, entry), from each predicted part's (draw, weight)."""
        found = []
        for own, (coding, place, spread, order) in zip(weights, self._maps, strict=False):
            padded = np.concatenate([np.zeros((len(own), 1)), own], 1)
            found.append(
                (coding @ (padded[:, place] @ spread)).reshape(len(own), -1).take(order, 1)
            )
        return np.concatenate(found, 1)

    def transposed(self, slopes: np.ndarray) -> np.ndarray:
        """From a function's slopes by a table's entries, those by the predicted parts' weights."""
        found = []
        for coding, place, spread, order in self._maps:
            whole = np.zeros((len(coding), spread.shape[1]))
            whole.ravel()[order], slopes = slopes[: len(order)], slopes[len(order) :]
            found.append(np.bincount(place.ravel(), (coding.T @ whole @ spread.T).ravel())[1:])
        return np.concatenate(found)
