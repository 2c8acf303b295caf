"""The log posterior of a default mechanism's weights, with its gradient in closed form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import linalg, special
from torch import Tensor

from causalrl._runtime.parallel import end_to_end
from causalrl.kernels.jit import operands
from causalrl.kernels.normal import HALF_LOG_TAU, log_cdf
from causalrl.mechanisms.regression.design import Design
from causalrl.mechanisms.regression.distribution import Directed, Flexible
from causalrl.mechanisms.regression.form import PREDICTED, STAY_SCALE, Form, Regression
from causalrl.mechanisms.regression.gauss_newton import Rows
from causalrl.mechanisms.regression.kernels.sums import product
from causalrl.mechanisms.regression.slopes import Pairs
from causalrl.mechanisms.regression.tables import Tables, sums_of
from causalrl.model.bound import Values

# The location and the warp may count in units of a very small scale, unlike the other sums.
_NUDGES = np.array([2e-8, 1e-5, 1e-5, 1e-5])


def _hazard(score: np.ndarray) -> np.ndarray:
    """The slope of log Φ."""
    return np.sqrt(2 / np.pi) / special.erfcx(-score / np.sqrt(2))


class _Stay:
    """A probit for each action under which the value may hold."""

    def __init__(self, stayed: np.ndarray, moved: np.ndarray) -> None:
        self.counts, self.signs = np.stack([stayed, moved]), np.array([[1], [-1]])

    def gradient(self, stay: np.ndarray, slopes: bool = True) -> tuple[float, np.ndarray]:
        scores = self.signs * stay
        total = (self.counts * special.log_ndtr(scores)).sum()
        return total, (self.counts * self.signs * _hazard(scores)).sum(0)

    def curvature(self, stay: np.ndarray) -> np.ndarray:
        scores = self.signs * stay
        return np.diag((self.counts * _hazard(scores) * (_hazard(scores) + scores)).sum(0))


class Sides:
    """What being `Directed` adds to some rows: log Φ(side * moved) - log Φ(side * cut)."""

    def __init__(self, form: Form, rows: Rows) -> None:
        taken = actions_in(form, rows)
        ways, slips = np.array(form.ways)[taken], special.ndtri(form.slips)[taken]
        self.which = np.flatnonzero(ways)
        previous, value = rows.parents[str(form.previous)][self.which], rows.value[self.which]
        way, self.slip = torch.from_numpy(ways[self.which]), slips[self.which]
        free = Flexible(form.regressions[0].family, 0 * value)
        directed = Directed(free, previous, way, 0 * value)
        self.previous, self.sign = previous.numpy(), directed.sign.numpy()
        self.side = np.where(directed.strays(value).numpy(), self.sign, -self.sign)
        self.from_below = (directed.strict != (way > 0)).numpy()
        self.at_slip = special.log_ndtr(self.side * self.sign * self.slip)

    def __call__(self, pairs: Pairs, moved: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """For the previous values' pairs: what is added, its slopes by them, and which cuts were
        `moved`. That may be given, since the slope jumps where a cut meets its slip."""
        lower = pairs.stretched & self.from_below
        cut = np.where(lower, pairs.pair[1], pairs.pair[0])
        moved = self.sign * cut > self.slip if moved is None else moved
        log_cdf(self.side * cut, own := np.empty(len(cut)))
        slope = -self.side * np.exp(-(cut**2) / 2 - HALF_LOG_TAU - own) * moved
        return (self.at_slip - own) * moved, np.stack([slope * ~lower, slope * lower]), moved


class _Regressed:
    """The likelihood of one regression's weights, on some of its rows."""

    def __init__(
        self, regression: Regression, tables: Tables, rows: Rows, sides: Sides | None
    ) -> None:
        self.regression, self.tables, self.rows, self.sides = regression, tables, rows, sides
        self.operands = operands([x[None] for x in rows.parents.values()], [0])
        self.values = rows.value.numpy()
        self.mass = np.ones(len(rows)) if rows.mass is None else rows.mass.numpy()
        sizes = (len(predictor.terms) for predictor in regression.predictors.values())
        self.spans = dict(zip(regression.predictors, end_to_end(sizes), strict=True))
        self.predicted = max(span.stop for span in self.spans.values())
        """How many of the weights come before the warp's."""

    def _product(self, table: np.ndarray, sums: np.ndarray, transposed: bool) -> None:
        assert self.operands is not None
        product(self.tables.plan, self.operands.table, table, sums, transposed)

    def _sums(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predicted parts, (sum, row), and the warp's steps."""
        parts = [weights[None, span] for span in self.spans.values()]
        sums = np.empty((sums_of(self.tables.law), len(self.values)))
        self._product(self.tables(parts)[0], sums, False)
        return sums, weights[self.predicted :]

    def _slopes(self, sums: np.ndarray, steps: np.ndarray, moved: Any = None) -> tuple[Any, ...]:
        """The log likelihood, its slopes by the sums and by the steps, and the `moved` cuts."""
        given = self.tables.law, self.regression.knots, steps
        pairs = Pairs(*given, sums, self.values)
        total, (by_sum, by_step) = pairs.density @ self.mass, pairs.chained(pairs.pulls * self.mass)
        if sides := self.sides:
            pairs = Pairs(*given, sums.take(sides.which, 1), sides.previous)
            (added, pulls, moved), mass = sides(pairs, moved), self.mass[sides.which]
            more, further = pairs.chained(pulls * mass)
            by_sum[:, sides.which] += more
            total, by_step = total + added @ mass, by_step + further
        return total, by_sum, by_step, moved

    def gradient(self, weights: np.ndarray, slopes: bool = True) -> tuple[float, np.ndarray]:
        sums, steps = self._sums(weights)
        if not (slopes or self.sides):
            given = self.tables.law, self.regression.knots, steps, sums, self.values
            return Pairs(*given, slopes=False).density @ self.mass, 0 * weights
        total, by_sum, by_step, _ = self._slopes(sums, steps)
        self._product(table := np.zeros(self.tables.size), by_sum, True)
        return total, np.concatenate([self.tables.transposed(table), by_step])

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        """A row's second derivatives by its few sums are differences of its slopes. The design
        matrices then carry them to the weights."""
        (sums, steps), regression = self._sums(weights), self.regression
        design = Design(regression, self.rows.parents, len(self.values))
        parts = {
            PREDICTED.index(part): (span, design.matrix(part, regression.parts[part]))
            for part, span in self.spans.items()
        }
        moved = self._slopes(sums, steps)[3] if self.sides else None

        def change(nudge: np.ndarray) -> list[np.ndarray]:
            of_sums, of_steps = nudge[: len(sums), None], nudge[len(sums) :]
            up, down = (
                self._slopes(sums + k * of_sums, steps + k * of_steps, moved) for k in (1, -1)
            )
            return [(down[k] - up[k]) / (2 * nudge.max()) for k in (1, 2)]

        nudges = np.diag(np.r_[_NUDGES[: len(sums)], _NUDGES[0] + 0 * steps])
        found, last = np.zeros((len(weights),) * 2), self.predicted
        for k, (own, matrix) in parts.items():
            by_sum = change(nudges[k])[0]
            for j, (theirs, other) in parts.items():
                if j >= k:
                    found[own, theirs] = matrix * by_sum[j] @ other.T
        for m, nudge in enumerate(nudges[len(sums) :], last):
            by_sum, found[last:, m] = change(nudge)
            for k, (own, matrix) in parts.items():
                found[own, m] = matrix @ by_sum[k]
        return np.triu(found) + np.triu(found, 1).T


class FormPosterior:
    """The weights fall into blocks whose likelihoods are apart: the regressions', and `stay`."""

    def __init__(
        self,
        form: Form,
        tables: Sequence[Tables],
        parents: Values,
        value: Tensor,
        mass: Tensor | None,
    ) -> None:
        rows, scales = Rows(parents, value, mass), []
        self.blocks: list[list[_Regressed | _Stay]] = []

        if form.holding:
            holding, action = np.array(form.holding), actions_in(form, rows)
            stayed = _stayed(form, rows)
            each = 1.0 if mass is None else mass.numpy()
            counts = (
                np.bincount(action, x * each, len(holding))[holding] for x in (stayed, ~stayed)
            )
            stay = _Stay(*counts)
        for k, (regression, own) in enumerate(zip(form.regressions, tables, strict=True)):
            self.blocks.append(
                [
                    _Regressed(regression, own, x, Sides(form, x) if form.ways else None)
                    for x in modelled_rows(form, k, rows).chunks()
                ]
            )
            scales.append(torch.cat(list(regression.prior_scales.values())).numpy())
        if form.holding:
            self.blocks.append([stay])
            scales.append(np.full(sum(form.holding), STAY_SCALE))
        self.precision, self.spans = np.concatenate(scales) ** -2.0, end_to_end(map(len, scales))

    def gradient(
        self, point: np.ndarray, weight: float = 1.0, slopes: bool = True
    ) -> tuple[float, np.ndarray]:
        gradient = -self.precision * point
        total = gradient @ point / 2
        with np.errstate(all="ignore"):  # A wild point gives NaN, and is turned down.
            for span, parts in zip(self.spans, self.blocks, strict=True):
                for value, own in (part.gradient(point[span], slopes) for part in parts):
                    total, gradient[span] = total + weight * value, gradient[span] + weight * own
        return float(total), gradient

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        return points**2 @ self.precision / -2

    def value(self, point: np.ndarray) -> float:
        return self.gradient(point, slopes=False)[0]

    def curvature(self, point: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            blocks = [
                sum((part.curvature(point[span]) for part in parts), np.diag(self.precision[span]))
                for span, parts in zip(self.spans, self.blocks, strict=True)
            ]
        return linalg.block_diag(*blocks)


def actions_in(form: Form, rows: Rows) -> np.ndarray:
    """The action that each row follows."""
    taken = rows.parents[form.action].numpy() if form.action else np.zeros(len(rows))
    return taken.astype(int)


def _stayed(form: Form, rows: Rows) -> np.ndarray:
    """The rows in which an action held the value."""
    repeats = (rows.value == rows.parents[str(form.previous)]).numpy()
    return repeats & np.array(form.holding)[actions_in(form, rows)]


def modelled_rows(form: Form, k: int, rows: Rows) -> Rows:
    """The rows in which the kth regression has a say, with the outcome that it models."""
    kept = torch.ones(len(rows), dtype=torch.bool)
    if form.holding:
        kept = torch.from_numpy(~_stayed(form, rows))
    if form.family.name == "categorical":
        level = form.family.level(rows.value)
        rows, kept = replace(rows, value=(level == k).double()), level >= k
    if form.allowed:
        kept = kept & (form.forced(k, rows.parents) == 0)
    return rows if kept.all() else rows.take(kept)
