"""The moments in which a model must agree with the records: mean residuals, person by person."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

_MARKS = 33
"""How many quantiles a column's normal scores are interpolated between."""


@dataclass(frozen=True)
class NormalScores:
    """A column's map to a standard normal, which no outlier or unit can sway."""

    marks: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> NormalScores:
        """The map that gives each of some quantiles of these values the score of its midrank."""
        ordered = np.sort(values)
        shares = special.ndtr(np.linspace(-2.8, 2.8, _MARKS))
        marks = ordered[(shares * len(ordered)).astype(int)]
        marks = np.unique(np.r_[ordered[0], marks, ordered[-1]])
        below, through = (ordered.searchsorted(marks, side) for side in ("left", "right"))
        return cls(marks, special.ndtri((below + through) / 2 / len(ordered)))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.interp(values, self.marks, self.scores)


def by_person(rows: np.ndarray, person: np.ndarray) -> np.ndarray:
    """Sums over each person's rows, from (..., row) to (..., person)."""
    owner = np.unique(person, return_inverse=True)[1]
    return rows @ sparse.csr_array((np.ones(len(owner)), (np.arange(len(owner)), owner)))


def moment_covariance(
    instruments: np.ndarray, residuals: np.ndarray, weights: np.ndarray, person: np.ndarray
) -> np.ndarray:
    """The covariance of Σ weights * instrument * residual, for (moment, row) arrays of both.

    People are independent, and their rows are not (Liang and Zeger 1986). Each person counts for
    more the more leverage they have, as in the jackknife (MacKinnon and White 1985).
    """
    weighted = instruments * weights
    projection = np.linalg.pinv(weighted @ instruments.T, hermitian=True) @ weighted
    centred = residuals - residuals @ projection.T @ instruments
    rows = by_person(np.ones(len(weights)), person)
    # A person's rows may share a cell, or fall in many. The mean over cells suits both.
    leverage = by_person((projection * instruments).sum(0), person) / np.sqrt(rows)
    totals = by_person(weighted * centred, person) / (1 - leverage.clip(max=0.5))
    return totals @ totals.T
