"""The warp: a monotone transformation of the latent scale, which is learnt with the regression."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Warp:
    """The increasing, piecewise linear maps whose log slope takes a step at each inner knot.

    Location and scale belong to other parameters, so the knots keep their mean and SD.
    """

    def __init__(self, knots: Sequence[float]) -> None:
        self.knots = np.array(knots, float)
        self._later = np.tri(len(knots), len(knots) - 2, -1)
        """(knot, step): the steps that add up to the log slope after each knot."""
        rises = np.tri(len(knots), k=-1) * np.diff(knots, append=0)
        self._rises = rises - rises.mean(0)
        """(knot, knot): from the slopes to the heights, less their mean."""
        self._mean = self.knots.mean()
        self._norm = np.linalg.norm(self.knots - self._mean)

    def table(self, steps: Any) -> tuple[Any, ...]:
        """Each knot, its height, and the slope after it and its log, each (..., knot).

        The steps, (..., step), may be a tensor or an array, and the results are of the same kind.
        """
        xp: Any = torch if isinstance(steps, Tensor) else np
        logs = steps @ xp.asarray(self._later.T)
        heights = xp.exp(logs) @ xp.asarray(self._rises.T)
        stretch = (heights**2).sum(-1)[..., None] ** -0.5 * self._norm
        logs = logs + xp.log(stretch)
        knots = xp.broadcast_to(xp.asarray(self.knots), logs.shape)
        return knots, heights * stretch + self._mean, xp.exp(logs), logs

    def jacobian(self, table: np.ndarray) -> np.ndarray:
        """The slopes of a table's last three rows by the steps: (3, knot, step)."""
        heights = table[1] - self._mean
        slopes = table[2, :, None]
        raised = self._rises @ (slopes * self._later)
        stretch = heights @ raised / -(self._norm**2)
        logs = self._later + stretch
        return np.stack([raised + np.outer(heights, stretch), slopes * logs, logs])
