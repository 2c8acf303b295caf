"""From each block's posterior to the draws that an audit uses, and the estimate for policies.

The doubtful forms of an attribute's effect are averaged over, some draws are left with no effect,
and a policy's estimate keeps the gaps that the records bear out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from causalrl.inference import no_effect
from causalrl.inference.averaging import Doubtful, Placed, sample_forms
from causalrl.inference.blocks import Block
from causalrl.scm.model import Model

Null = tuple[str, bool]
"""A node, and whether it is the attributes that do nothing to it, or else the records."""


def _null_of(placed: Placed) -> Null:
    node, attributes = placed.question
    return node, bool(attributes)


def _places(doubts: Sequence[Placed]) -> np.ndarray:
    return np.concatenate([placed.places for placed in doubts])


def _doubtful(block: Block, doubts: Sequence[Placed]) -> Doubtful:
    return Doubtful(block.centre, block.covariance, doubts)


def _gap_tests(blocks: Sequence[Block], wanted: Callable[[Placed], bool]) -> dict[Null, float]:
    """Wald tests of each node's unshrunk gaps, with the other forms of the effect at zero."""
    squares, freedom = defaultdict[Null, float](float), defaultdict[Null, int](int)
    for block in blocks:
        for null in dict.fromkeys(map(_null_of, block.doubts)):
            own = [placed for placed in block.doubts if _null_of(placed) == null]
            tested = [x for x in own if not x.doubt.averaged and wanted(x)]
            if not tested:
                continue
            others = [x for x in own if x.doubt.averaged]
            normal = block.centre, block.covariance
            squares[null] += no_effect.wald(*normal, _places(tested + others))
            squares[null] -= no_effect.wald(*normal, _places(others)) if others else 0
            freedom[null] += len(_places(tested))
    return {null: float(stats.chi2.sf(squares[null], freedom[null])) for null in squares}


def _p_values(blocks: Sequence[Block], model: Model) -> dict[Null, float]:
    """For the nodes that a decision can rest on. The inverse of a Bayes factor is a p-value too."""
    factors = defaultdict[Null, float](float)
    for block in blocks:
        averaged = [placed for placed in block.doubts if placed.doubt.averaged]
        for question in dict.fromkeys(placed.question for placed in averaged):
            own = [placed for placed in averaged if placed.question == question]
            factors[_null_of(own[0])] += _doubtful(block, own).log_bayes_factor()
    found = _gap_tests(blocks, lambda _: True)
    for null, factor in factors.items():
        found[null] = min(found.get(null, 1.0), float(np.exp(-max(factor, 0))))
    hidden = () if model.care_reads_outcomes else model.unseen
    return no_effect.adjusted({null: p for null, p in found.items() if null[0] not in hidden})


def _with_nulls(block: Block, points: np.ndarray, p_values: dict[Null, float]) -> np.ndarray:
    """The `points`, of which some are the block's own with the effects on a node removed."""
    nulls = [null for null in dict.fromkeys(map(_null_of, block.doubts)) if null in p_values]
    removed: list[Placed] = []
    points = points.copy()
    for null in sorted(nulls, key=p_values.__getitem__, reverse=True):
        removed += [placed for placed in block.doubts if _null_of(placed) == null]
        chosen = no_effect.without_effect(len(points), p_values[null])
        points[chosen] = no_effect.zeroed(block.points[chosen], block.covariance, _places(removed))
    return points


def _credences(blocks: Sequence[Block], model: Model, main: bool) -> dict[Null, float]:
    """A state's gap counts if it is clear by itself, or if the states' are together."""
    tests = _gap_tests(blocks, lambda placed: placed.doubt.main == main)
    states = [p for (node, _), p in tests.items() if node in model.states]
    together = no_effect.combined(states) if states else 1.0
    return {
        null: no_effect.credence(min(p, together) if null[0] in model.states else p)
        for null, p in tests.items()
    }


def _frozen(block: Block, credences: dict[bool, dict[Null, float]]) -> np.ndarray:
    """The shrunk estimate, with each gap released as far as its credence says."""
    gaps = [placed for placed in block.doubts if not placed.doubt.averaged]
    weights = [credences[placed.doubt.main][_null_of(placed)] for placed in gaps]
    levels = np.unique([0.0, *weights, 1.0])
    estimates = [
        block.shrunk([x for x, weight in zip(gaps, weights, strict=True) if weight >= level])
        for level in levels[1:]
    ]
    return np.diff(levels) @ estimates


def _averaged(blocks: Sequence[Block], action: str | None) -> list[Block]:
    """The forms have a fixed seed, so that the centre does not depend on the fit's. The care's are
    drawn apart, and leave the rest as they would be without it."""
    found, sets = list(blocks), dict[bool, dict[int, Doubtful]]()
    for k, block in enumerate(blocks):
        if doubts := [placed for placed in block.doubts if placed.doubt.averaged]:
            is_care = block.objective.equations[0].node == action
            sets.setdefault(is_care, {})[k] = _doubtful(block, doubts)
    for parts in sets.values():
        forms = sample_forms(list(parts.values()), np.random.default_rng(0))
        for (k, part), own in zip(parts.items(), forms, strict=True):
            points, centre = part.given(own, blocks[k].points)
            found[k] = replace(blocks[k], points=points, averaged=centre)
    return found


def with_group_effects(blocks: Sequence[Block], model: Model) -> list[Block]:
    """The blocks, with their final draws and their frozen estimates."""
    p_values = _p_values(blocks, model)
    credences = {main: _credences(blocks, model, main) for main in (False, True)}
    return [
        replace(
            spread,
            points=_with_nulls(block, spread.points, p_values),
            frozen=_frozen(block, credences),
        )
        for block, spread in zip(blocks, _averaged(blocks, model.schema.action), strict=True)
    ]
