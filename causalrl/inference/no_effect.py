"""Draws in which the group does nothing, as many as the records allow.

Unfairness is a distance, so noise alone keeps all of its draws above zero. The lower end is
therefore set by a test. For each node, p is the p-value of "no attribute affects it", adjusted for
the other nodes. A share p of the draws, and at most a tenth, have no such effect. So if the group
does nothing, an interval for unfairness starts at 0 in 95% of studies, while nine tenths of the
draws, and with them the upper end, are not shrunk at all.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from scipy import stats

_MOST = 0.1
_GOLDEN = (5**0.5 - 1) / 2
_DOUBTFUL = 0.2  # From this p-value up, a policy takes a gap to be mostly chance.

Key = TypeVar("Key", bound=Hashable)


def wald(mean: np.ndarray, covariance: np.ndarray, places: np.ndarray) -> float:
    """The χ² statistic for these coordinates of a normal being zero."""
    return float(mean[places] @ np.linalg.solve(covariance[np.ix_(places, places)], mean[places]))


def combined(p_values: Sequence[float]) -> float:
    """The p-value of all these nulls at once.

    Bonferroni's test finds one large effect and Fisher's many small ones. Each gets half the level.
    """
    if len(p_values) == 1:
        return p_values[0]
    fisher = stats.combine_pvalues(np.maximum(p_values, 1e-300)).pvalue
    return float(min(2 * fisher, 2 * len(p_values) * min(p_values), 1))


def adjusted(p_values: Mapping[Key, float]) -> dict[Key, float]:
    """Step-down p-values: an effect stands only if it does among all the weaker ones."""
    order = sorted(p_values, key=p_values.__getitem__)
    levels = [combined([p_values[key] for key in order[k:]]) for k in range(len(order))]
    return dict(zip(order, np.maximum.accumulate(levels).tolist(), strict=True))


def without_effect(draws: int, p_value: float) -> np.ndarray:
    """Which draws have no effect. They are evenly spread, and nested for different p-values."""
    return (np.arange(draws) + 0.5) * _GOLDEN % 1 < min(p_value, _MOST)


def zeroed(points: np.ndarray, covariance: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Draws of a normal, each moved to a draw given that these coordinates are zero."""
    slopes = np.linalg.solve(covariance[np.ix_(places, places)], covariance[places])
    moved = points - points[..., places] @ slopes
    moved[..., places] = 0  # Exactly, so that the worlds agree exactly.
    return moved


def credence(p_value: float) -> float:
    """How far a policy's frozen estimate goes from the shrunk gap to the recorded one."""
    return max(1 - p_value / _DOUBTFUL, 0.0)
