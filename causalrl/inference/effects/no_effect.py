"""Draws in which the group does nothing, as many as the records allow.

Unfairness is a distance, so noise alone keeps all of its draws above zero. The lower end is
therefore set by a test. For each node, p is the p-value of "no attribute affects it", adjusted for
the other nodes. A share p of the draws, and at most 8%, have no such effect. So if the group does
nothing, an interval for unfairness starts at 0 in 95% of studies, while the rest of the draws, and
with them the upper end, are not shrunk at all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import numpy as np
from scipy import constants, special, stats

from causalrl.constants.checks import (
    BEHAVIOUR_NULL_LEVEL,
    BEHAVIOUR_NULL_SHARE,
    FISHER_SHARE_OF_LEVEL,
    MAX_NO_EFFECT_SHARE,
)
from causalrl.inference.effects.averaging import SpikeAndSlab, with_tier_prior
from causalrl.inference.effects.blocks import Block, Effect, grouped, places_of
from causalrl.model.model import Model


def wald(values: np.ndarray, covariance: np.ndarray, effects: list[Effect]) -> np.ndarray:
    """The χ² statistic for these effects being zero, for values shaped (..., coordinate)."""
    places = places_of(effects)
    tested = values[..., places]
    precision = np.linalg.pinv(covariance[np.ix_(places, places)], hermitian=True)
    return (tested @ precision * tested).sum(-1)


def combined(p_values: list[float]) -> float:
    """The p-value of all these null hypotheses at once.

    Bonferroni's test finds one large effect and Fisher's many small ones. They share the level.
    """
    if len(p_values) == 1:
        return p_values[0]
    fisher = stats.combine_pvalues(np.maximum(p_values, 1e-300)).pvalue
    bonferroni = len(p_values) * min(p_values)
    return min(fisher / FISHER_SHARE_OF_LEVEL, bonferroni / (1 - FISHER_SHARE_OF_LEVEL), 1)


def gap_tests(
    blocks: list[Block], main: bool | None = None, free: Collection[Effect] = ()
) -> dict[str, float]:
    """For each node, the p-value of Wald's test of its gaps: all, or those that are `main` or not.

    The group's other forms are taken to be zero, but for those that are `free`.
    """
    totals: dict = defaultdict(lambda: np.zeros(2))  # The statistic and its degrees of freedom.
    for block in blocks:
        for (node, of_group), effects in grouped(block.doubts, lambda x: x.null).items():
            gaps = [x for x in effects if not x.doubt.averaged and main in (None, x.doubt.main)]
            zero = [x for x in effects if x.doubt.averaged and x not in free]
            if of_group and gaps:
                statistic = wald(block.mean, block.covariance, gaps + zero)
                if zero:
                    statistic -= wald(block.mean, block.covariance, zero)
                totals[node] += statistic, len(places_of(gaps))
    return {node: stats.chi2.sf(*total) for node, total in totals.items()}


def p_values(blocks: list[Block], parts: list[SpikeAndSlab], model: Model) -> dict[tuple, float]:
    """The p-value of each `Effect.null` that a decision can rest on.

    Each is that of the node's gaps or, if less, the inverse of the Bayes factor for its other
    terms, which is a cautious p-value too (Vovk and Wang 2021). Those about the group are adjusted
    step by step: an effect stands only if it does among all the weaker ones.
    """
    log_factors: dict = defaultdict(float)
    for part in parts:
        for (node, attributes), evidence in part.evidence.items():
            log_factors[node, bool(attributes)] += special.logsumexp(with_tier_prior(evidence))
    raw = {(node, True): p for node, p in gap_tests(blocks).items()}
    for null, log_factor in log_factors.items():
        raw[null] = min(raw.get(null, 1.0), np.exp(-max(log_factor, 0)))
    # No decision can change with the group through these.
    hidden = {*model.background, *(() if model.behaviour_reads_outcomes else model.unseen)}
    adjusted = {null: p for null, p in raw.items() if not null[1]}
    waiting = [null for null in raw if null[1] and null[0] not in hidden]
    waiting.sort(key=raw.__getitem__)
    level = 0.0
    for k, null in enumerate(waiting):
        adjusted[null] = level = max(level, combined([raw[x] for x in waiting[k:]]))
    return adjusted


def without_effect(draws: int, p_value: float) -> np.ndarray:
    """Which draws have no effect. They are evenly spread, and nested for different p-values."""
    turns = ((np.arange(draws) + 0.5) / constants.golden % 1).argsort().argsort()
    return turns < round(draws * min(p_value, MAX_NO_EFFECT_SHARE))


def mixed_in(block: Block, points: np.ndarray, p_values: dict[tuple, float]) -> np.ndarray:
    """The `points`, some of them replaced by the block's own with a node's effects removed.

    To remove them is to move a draw of the normal to a draw given that their weights are zero.
    """
    zero = np.zeros(points.shape, bool)
    for null, effects in grouped(block.doubts, lambda x: x.null).items():
        if null in p_values:
            draws = without_effect(len(points), p_values[null])
            is_action = block.objective.records.model.nodes[null[0]].is_action
            if is_action and p_values[null] >= BEHAVIOUR_NULL_LEVEL:
                distances = wald(block.points, block.covariance, block.doubts)
                draws |= distances.argsort().argsort() < BEHAVIOUR_NULL_SHARE * len(points)
            zero[np.ix_(draws, places_of(effects))] = True
    points = points.copy()
    for rows in grouped(np.flatnonzero(zero.any(1)), lambda k: zero[k].tobytes()).values():
        places = zero[rows[0]]
        slopes = np.linalg.solve(block.covariance[np.ix_(places, places)], block.covariance[places])
        points[rows] = block.points[rows] - block.points[np.ix_(rows, places)] @ slopes
    points[zero] = 0  # Exactly, so that the worlds agree exactly.
    return points
