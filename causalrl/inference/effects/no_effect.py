"""Draws in which the group does nothing, as many as the records allow.

Unfairness is a distance, so noise alone keeps all of its draws above zero. The lower end is
therefore set by a test. For each node, p is the p-value of "no attribute affects it", adjusted for
the other nodes. A share p of the draws, and at most 8%, have no such effect. So if the group does
nothing, an interval for unfairness starts at 0 in 95% of studies, while the rest of the draws, and
with them the upper end, are not shrunk at all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import compress

import numpy as np
from scipy import stats

from causalrl.inference.effects.averaging import Placed, SpikeAndSlab
from causalrl.inference.effects.blocks import Block
from causalrl.model.model import Model

_MOST, _FOR_MANY = 0.08, 0.25
_LEVEL, _FOR_CARE = 0.05, 0.5
"""Noise in the care adds to whatever real effects pass through it, so the draws without that noise
must be enough to span them: if its test does not reject, also the half nearest to no effect."""
_GOLDEN = (5**0.5 - 1) / 2

Null = tuple[str, bool]
"""A node, and whether it is the attributes that do nothing to it, or else the records."""


def _null_of(placed: Placed) -> Null:
    node, attributes = placed.question
    return node, bool(attributes)


def places_of(doubts: Sequence[Placed]) -> np.ndarray:
    return np.concatenate([placed.places for placed in doubts])


def wald(mean: np.ndarray, covariance: np.ndarray, places: np.ndarray) -> float:
    """The χ² statistic for these coordinates of a normal being zero."""
    precision = np.linalg.pinv(covariance[np.ix_(places, places)], hermitian=True)
    return float(mean[places] @ precision @ mean[places])


def combined(p_values: Sequence[float]) -> float:
    """The p-value of all these nulls at once.

    Bonferroni's test finds one large effect and Fisher's many small ones. They share the level.
    """
    if len(p_values) == 1:
        return p_values[0]
    fisher = stats.combine_pvalues(np.maximum(p_values, 1e-300)).pvalue
    bonferroni = len(p_values) * min(p_values)
    return float(min(fisher / _FOR_MANY, bonferroni / (1 - _FOR_MANY), 1))


def _adjusted(p_values: Mapping[Null, float]) -> dict[Null, float]:
    """Step-down p-values: an effect stands only if it does among all the weaker ones."""
    order = sorted(p_values, key=p_values.__getitem__)
    levels = [combined([p_values[key] for key in order[k:]]) for k in range(len(order))]
    return dict(zip(order, np.maximum.accumulate(levels).tolist(), strict=True))


def gap_tests(
    blocks: Sequence[Block], wanted: Callable[[Placed], bool], free: Collection[Placed] = ()
) -> dict[str, float]:
    """For each node, the Wald test of its `wanted` gaps. The group's other forms are taken to be
    zero, but for those that are `free`."""
    squares = defaultdict[str, float](float)
    freedom = defaultdict[str, int](int)
    for block in blocks:
        for node in dict.fromkeys(placed.question[0] for placed in block.doubts):
            own = [placed for placed in block.doubts if _null_of(placed) == (node, True)]
            tested = [x for x in own if not x.doubt.averaged and wanted(x)]
            others = [x for x in own if x.doubt.averaged and x not in free]
            if tested:
                normal = block.centre, block.covariance
                squares[node] += wald(*normal, places_of(tested + others))
                squares[node] -= wald(*normal, places_of(others)) if others else 0
                freedom[node] += len(places_of(tested))
    return {node: float(stats.chi2.sf(squares[node], freedom[node])) for node in squares}


def p_values(blocks: Sequence[Block], model: Model) -> dict[Null, float]:
    """The adjusted p-values, for the nodes that a decision can rest on.

    Each is that of the node's gaps or, if less, the inverse of the Bayes factor for its other
    terms, which is a cautious p-value too (Vovk and Wang 2021).
    """
    factors = defaultdict[Null, float](float)
    for block in blocks:
        forms = [placed for placed in block.doubts if placed.doubt.averaged]
        for question in dict.fromkeys(placed.question for placed in forms):
            own = [placed for placed in forms if placed.question == question]
            part = SpikeAndSlab(block.centre, block.covariance, own)
            factors[_null_of(own[0])] += part.log_bayes_factor()
    found = {(node, True): p for node, p in gap_tests(blocks, lambda _: True).items()}
    for null, factor in factors.items():
        found[null] = min(found.get(null, 1.0), float(np.exp(-max(factor, 0))))
    hidden = () if model.care_reads_outcomes else model.unseen
    of_groups = {null: p for null, p in found.items() if null[1] and null[0] not in hidden}
    return _adjusted(of_groups) | {null: p for null, p in found.items() if not null[1]}


def without_effect(draws: int, p_value: float) -> np.ndarray:
    """Which draws have no effect. They are evenly spread, and nested for different p-values."""
    turns = ((np.arange(draws) + 0.5) * _GOLDEN % 1).argsort().argsort()
    return turns < round(draws * min(p_value, _MOST))


def _zeroed(points: np.ndarray, covariance: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Draws of a normal, each moved to a draw given that these coordinates are zero."""
    slopes = np.linalg.solve(covariance[np.ix_(places, places)], covariance[places])
    moved = points - points[..., places] @ slopes
    moved[..., places] = 0  # Exactly, so that the worlds agree exactly.
    return moved


def _nearest(block: Block, share: float) -> np.ndarray:
    """The share of the draws in which the block's doubtful weights are nearest to zero."""
    places = places_of(block.doubts)
    own = block.points[:, places]
    precision = np.linalg.pinv(block.covariance[np.ix_(places, places)], hermitian=True)
    return (own @ precision * own).sum(1).argsort().argsort() < share * len(own)


def mixed_in(block: Block, points: np.ndarray, p_values: Mapping[Null, float]) -> np.ndarray:
    """The `points`, some of them replaced by the block's own with a node's effects removed."""
    if not any(_null_of(placed) in p_values for placed in block.doubts):
        return points
    removed: dict[Null, np.ndarray] = {}
    places: dict[Null, np.ndarray] = {}
    for null in (x for x in dict.fromkeys(map(_null_of, block.doubts)) if x in p_values):
        places[null] = places_of([x for x in block.doubts if _null_of(x) == null])
        removed[null] = without_effect(len(points), p_values[null])
        if null[0] == block.objective.records.data.schema.action and p_values[null] >= _LEVEL:
            removed[null] |= _nearest(block, _FOR_CARE)
    points = points.copy()
    table = np.array([*removed.values()]).T
    for pattern in np.unique(table[table.any(1)], axis=0):
        rows = (table == pattern).all(1)
        zero = np.concatenate(list(compress(places.values(), pattern)))
        points[rows] = _zeroed(block.points[rows], block.covariance, zero)
    return points
