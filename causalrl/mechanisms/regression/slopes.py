"""The slopes of a regression's rows by its sums and by the steps of its warp."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from causalrl.mechanisms.regression.kernels.latent import HEIGHTS, KNOTS, SLOPES, Law
from causalrl.mechanisms.regression.kernels.slopes import linearise
from causalrl.mechanisms.regression.tables import warps


class Pairs:
    """Each row's log density is a function of a pair: (score, rest) for a continuous value, which
    has `rest - score² / 2`, and (upper, lower) for a stretch of the latent scale."""

    def __init__(
        self,
        law: Law,
        knots: Sequence[float],
        steps: np.ndarray,
        sums: np.ndarray,
        values: np.ndarray,
        *,
        slopes: bool = True,
    ) -> None:
        self.warp = warps(knots, steps[None])[0]
        out, bent = np.empty((8 if len(steps) else 6, len(values))), 2 * bool(len(steps))
        self.slopes = np.empty((2, len(sums) * slopes, len(values)))
        self._pieces = np.empty((bent, len(values)), np.int64)
        """The pair's, by the sums: (2, sum, row)."""
        linearise(
            law,
            self.warp,
            sums,
            np.require(values, float, ["C", "W"]),
            out,
            self.slopes,
            self._pieces,
        )
        self.density, self.stretched, self.pair = out[0], out[1] > 0, out[2:4]
        self.pulls, self._along = out[4:6], out[6:]
        """The density's slopes by the pair."""

    @cached_property
    def _by_step(self) -> np.ndarray:
        """The slopes of each piece's height, slope and log slope: (3, piece, step)."""
        knots, heights, slopes = self.warp[[KNOTS, HEIGHTS, SLOPES]]
        later = np.tri(len(knots), len(knots) - 2, -1)
        raised = np.zeros(later.shape)
        raised[1:] = (later[:-1] * (slopes[:-1] * np.diff(knots))[:, None]).cumsum(0)
        centred = heights - heights.mean()
        stretch = -(centred @ raised) / (centred @ centred)
        raised += np.outer(centred, stretch) - raised.mean(0)
        return np.stack([raised, slopes[:, None] * (later + stretch), later + stretch])

    def bends(self) -> np.ndarray:
        """The pair's slopes by the warp's steps: (2, step, row)."""
        heights, slopes, logs = self._by_step.swapaxes(1, 2)
        found = np.empty((2, len(heights), len(self.density)))
        for k, (piece, along) in enumerate(zip(self._pieces, self._along, strict=True)):
            # A warped position counts as minus the location does.
            found[k] = (heights.take(piece, 1) + slopes.take(piece, 1) * along) * -self.slopes[k, 0]
        found[1] += logs.take(self._pieces[0], 1) * ~self.stretched
        return found

    def by_row(self, pulls: np.ndarray) -> np.ndarray:
        """From slopes by each row's pair, its slopes by its sums and the steps: (slope, row)."""
        slopes = np.concatenate([self.slopes, self.bends()], 1) if self.warp.size else self.slopes
        return pulls[0] * slopes[0] + pulls[1] * slopes[1]

    def chained(self, pulls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From a total's slopes by each row's pair, those by its sums and those by the steps."""
        by_sum = pulls[0] * self.slopes[0] + pulls[1] * self.slopes[1]
        if not (count := self.warp.shape[1]):
            return by_sum, np.zeros(0)
        lifts, pieces = -pulls * self.slopes[:, 0], self._pieces.ravel()
        totals = [np.bincount(pieces, x.ravel(), count) for x in (lifts, lifts * self._along)]
        totals.append(np.bincount(self._pieces[0], pulls[1] * ~self.stretched, count))
        return by_sum, np.concatenate(totals) @ np.concatenate(self._by_step)
