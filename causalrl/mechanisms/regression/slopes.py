"""The log densities of a regression's rows, and their slopes by its predictors and its warp."""

from __future__ import annotations

import numpy as np
import torch
from scipy import special

from causalrl.kernels.normal import HALF_LOG_TAU, log_cdf
from causalrl.mechanisms.regression.design import Rows
from causalrl.mechanisms.regression.distribution import Directed, Flexible
from causalrl.mechanisms.regression.form import Form, Regression
from causalrl.mechanisms.regression.kernels.slopes import linearise


class Pairs:
    """Some rows' log densities, each as a function of a pair of numbers, linearised.

    The pair is (score, rest) for a continuous value, whose log density is `rest - score² / 2`, and
    (upper, lower) for a stretch of the latent scale, which has `log(Φ(upper) - Φ(lower))`.

    `predictors` are (part, row), and of the `weights` only the warp's are read. Without `slopes`,
    the densities alone are worked out.
    """

    def __init__(
        self,
        regression: Regression,
        weights: np.ndarray,
        predictors: np.ndarray,
        values: np.ndarray,
        slopes: bool = True,
    ) -> None:
        self._regression = regression
        self._warp = regression.warp_table(weights)
        sides = 2 if self._warp.size else 0
        out = np.empty((6 + sides, len(values)))
        self.slopes = np.empty((2, len(predictors) if slopes else 0, len(values)))
        """The pair's, by the linear predictors: (2, part, row)."""
        self._pieces = np.empty((sides, len(values)), np.int64)
        values = np.require(values, float, ["C", "W"])
        linearise(regression.law, self._warp, predictors, values, out, self.slopes, self._pieces)
        self.density = out[0]
        self.stretched = out[1] > 0
        self.pair = out[2:4]
        self.by_pair = out[4:6]
        """The log density's slopes by the pair."""
        self._along = out[6:]

    def jacobian(self) -> np.ndarray:
        """The pair's slopes by the predictors, and then by the warp's steps: (2, slope, row)."""
        if not self._warp.size:
            return self.slopes
        heights, slopes, logs = self._regression.warp.jacobian(self._warp).swapaxes(1, 2)
        out = np.empty((2, self._regression.depth + len(logs), len(self.density)))
        out[:, : -len(logs)] = self.slopes
        by_step = out[:, -len(logs) :]
        for k, piece in enumerate(self._pieces):
            # A warped position counts as minus the location does.
            position = heights.take(piece, 1) + slopes.take(piece, 1) * self._along[k]
            by_step[k] = position * -self.slopes[k, 0]
        by_step[1] += logs.take(self._pieces[0], 1) * ~self.stretched
        return out

    def row_scores(self) -> np.ndarray:
        """Each log density's slopes by the same: (slope, row)."""
        return paired(self.by_pair, self.jacobian())

    def total_scores(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slopes of `density @ weights` by each row's predictors, and by the steps."""
        by_pair = self.by_pair * weights
        by_predictor = paired(by_pair, self.slopes)
        knots = self._warp.shape[1]
        if not knots:
            return by_predictor, np.zeros(0)
        lifts = -by_pair * self.slopes[:, 0]
        pieces = self._pieces.ravel()
        totals = [np.bincount(pieces, x.ravel(), knots) for x in (lifts, lifts * self._along)]
        totals.append(np.bincount(self._pieces[0], by_pair[1] * ~self.stretched, knots))
        by_entry = np.concatenate(self._regression.warp.jacobian(self._warp))
        return by_predictor, np.concatenate(totals) @ by_entry


def paired(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The inner product over the first axis, which has the two members of a pair."""
    return left[0] * right[0] + left[1] * right[1]


class Sides:
    """What being `Directed` adds to rows' log densities: log Φ(side * moved) - log Φ(side * cut).

    `values` is (row,) or (copy, row), and is read flat.
    """

    def __init__(self, form: Form, rows: Rows, values: np.ndarray) -> None:
        (self._regression,) = form.regressions
        taken = rows.actions(form)
        ways = np.array(form.ways)[taken]
        self.which = np.flatnonzero(np.broadcast_to(ways, values.shape))
        """The rows whose action has a direction."""
        row = self.which % len(rows)
        way = torch.from_numpy(ways[row])
        value = torch.from_numpy(values.ravel()[self.which])
        previous = rows.parents[str(form.previous)][row]
        directed = Directed(Flexible(self._regression.family, 0 * value), previous, way, 0 * value)
        self._previous = previous.numpy()
        self._slip = special.ndtri(form.slips)[taken[row]]
        self._sign = directed.sign.numpy()
        self._side = directed.side(value).numpy()
        self._from_below = (directed.strict != (way > 0)).numpy()
        self._at_slip = special.log_ndtr(self._side * self._sign * self._slip)

    def __call__(
        self, weights: np.ndarray, predictors: np.ndarray, moved: np.ndarray | None = None
    ) -> tuple[Pairs, np.ndarray]:
        """What is added to the rows `which`, by their previous values' pairs, and which cuts moved.

        The latter may be given, since the slope jumps where a cut meets its slip.
        """
        pairs = Pairs(self._regression, weights, predictors.take(self.which, 1), self._previous)
        lower = pairs.stretched & self._from_below
        cut = np.where(lower, pairs.pair[1], pairs.pair[0])
        moved = self._sign * cut > self._slip if moved is None else moved
        at_cut = np.empty(len(cut))
        log_cdf(self._side * cut, at_cut)
        slope = -self._side * np.exp(-(cut**2) / 2 - HALF_LOG_TAU - at_cut) * moved
        pairs.density = (self._at_slip - at_cut) * moved
        pairs.by_pair = np.stack([slope * ~lower, slope * lower])
        return pairs, moved
