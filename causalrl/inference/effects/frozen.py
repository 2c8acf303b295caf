"""The one estimate that a policy freezes: the effects of the group that the records bear out.

A gap that is mere chance makes a policy unfair, and so does a real one that is shrunk. So a
mechanism's `shrinkage` of a doubtful block is lifted by a test: wholly at a p-value of 0, and not
at all from a limit up. The limit is lax for the plain gaps, and strict for the many other forms.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
from scipy import stats

from causalrl.inference.effects import no_effect
from causalrl.inference.effects.averaging import Placed
from causalrl.inference.effects.blocks import Block
from causalrl.model.model import Model

_GAP_LIMIT, _FORM_LIMIT = 0.2, 0.01


def _gap_credences(
    blocks: Sequence[Block], model: Model, forms: Collection[Placed], *, main: bool
) -> dict[str, float]:
    """By node. A state's gap counts if it is clear by itself, or if the states' are together."""
    tests = no_effect.gap_tests(blocks, lambda placed: placed.doubt.main == main, forms)
    states = [p for node, p in tests.items() if node in model.states]
    together = no_effect.combined(states) if states else 1.0
    return {
        node: max(1 - (min(p, together) if node in model.states else p) / _GAP_LIMIT, 0.0)
        for node, p in tests.items()
    }


def _form_credences(block: Block) -> dict[Placed, float]:
    """By forward selection, since forms that are alike would hide each other in a joint test."""
    forms = [placed for placed in block.doubts if placed.doubt.averaged]
    if not forms:
        return {}
    found = np.zeros(len(forms))
    places = no_effect.places_of(forms)
    owner = np.repeat(np.arange(len(forms)), [len(placed.places) for placed in forms])
    precision = np.linalg.pinv(block.covariance[np.ix_(places, places)], hermitian=True)
    pull = precision @ block.centre[places]
    sizes = np.bincount(owner)
    # Noise in a block of many weights, such as a curve, compounds over a person's steps.
    limits = _FORM_LIMIT ** np.sqrt(sizes)
    while not found.all():
        waiting = np.flatnonzero(found == 0)
        squares = [no_effect.wald(pull, precision, np.flatnonzero(owner == k)) for k in waiting]
        ratios = stats.chi2.sf(squares, sizes[waiting]) / limits[waiting]
        if ratios.min() >= 1:
            break
        best = waiting[np.lexsort((-np.array(squares), ratios))[0]]
        found[best] = 1 - ratios.min()
        own = owner == best
        slopes = np.linalg.lstsq(precision[np.ix_(own, own)], precision[own])[0]
        pull = pull - pull[own] @ slopes
        precision = precision - precision[:, own] @ slopes
    return {placed: x for placed, x in zip(forms, found.tolist(), strict=True) if x}


def _estimate(
    block: Block, forms: dict[Placed, float], gaps: dict[bool, dict[str, float]]
) -> np.ndarray:
    """A blend of estimates, in which each block is released as often as its credence says."""
    released = dict(forms)
    # Any other form of an effect moves the groups' means, unless the gaps are free to hold them.
    least = max((x for placed, x in forms.items() if placed.doubt.attributes), default=0)
    for placed in (placed for placed in block.doubts if not placed.doubt.averaged):
        credence = gaps[placed.doubt.main][placed.question[0]]
        released[placed] = max(credence, least)
    levels = np.unique([0.0, *released.values(), 1.0])
    estimates = [
        block.shrunk(but=[placed for placed, credence in released.items() if credence >= level])
        for level in levels[1:]
    ]
    return np.diff(levels) @ estimates


def frozen_estimates(blocks: Sequence[Block], model: Model) -> list[np.ndarray]:
    """One for each block, on the unconstrained scale."""
    forms = [_form_credences(block) for block in blocks]
    kept = {placed for own in forms for placed in own}
    gaps = {main: _gap_credences(blocks, model, kept, main=main) for main in (False, True)}
    return [_estimate(block, own, gaps) for block, own in zip(blocks, forms, strict=True)]
