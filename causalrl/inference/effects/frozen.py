"""The one estimate that a policy freezes: the effects of the group that the records bear out.

A gap that is mere chance makes a policy unfair, and so does a real one that is shrunk. So a
mechanism's `shrinkage` of an effect is lifted by a test. The effect's *credence* is 1 at a p-value
of 0, and 0 from a limit up. The limit is lax for gaps, the constant shifts between groups, and
strict for forms: all other weights that may be zero.
"""

from __future__ import annotations

import numpy as np
from scipy import stats

from causalrl.constants.checks import FROZEN_FORM_LEVEL, FROZEN_GAP_LEVEL
from causalrl.inference.effects.blocks import Block, Effect, places_of
from causalrl.inference.effects.no_effect import combined, gap_tests, wald
from causalrl.model.model import Model


def _form_credences(block: Block) -> dict[Effect, float]:
    """The credence of each form that has any.

    It is by forward selection, since forms that are alike would hide each other in a joint test.
    """
    places = places_of(block.forms)
    square = np.ix_(places, places)
    precision = np.zeros_like(block.covariance)  # That of the forms alone.
    precision[square] = np.linalg.pinv(block.covariance[square], hermitian=True)
    score = precision @ block.mean
    waiting = list(block.forms)
    credences = {}
    while waiting:
        # A score test: the score's covariance is the precision.
        squares = np.array([wald(score, precision, [effect]) for effect in waiting])
        sizes = [len(effect.places) for effect in waiting]
        # Noise in an effect of many weights, such as a curve, compounds over a person's steps.
        ratios = stats.chi2.sf(squares, sizes) / FROZEN_FORM_LEVEL ** np.sqrt(sizes)
        if ratios.min() >= 1:
            break
        best = waiting.pop(np.lexsort((-squares, ratios))[0])
        credences[best] = 1 - ratios.min()
        rows = precision[best.places]
        slopes = np.linalg.lstsq(rows[:, best.places], rows)[0]
        score -= score[best.places] @ slopes
        precision -= rows.T @ slopes
    return credences


def _estimate(block: Block, credences: dict[Effect, float]) -> np.ndarray:
    """A blend of estimates, in which each effect is left unshrunk as often as its credence says.

    Each is (I + C P)⁻¹ m: the mean of N(m, C) after a further prior N(0, P⁻¹) (Lindley and Smith
    1972). P is diagonal, and holds the mechanisms' `shrinkage`.
    """
    shrinkage = np.zeros_like(block.mean)
    for equation in block.objective.equations:
        for site, precision in equation.scoped(equation.mechanism.shrinkage()).items():
            shrinkage[block.objective.coordinates.places[site]] = precision
    released = np.zeros_like(block.mean)
    for effect, credence in credences.items():
        released[effect.places] = released[effect.places].clip(min=credence)
    levels = np.union1d([0, 1], released)
    identity = np.eye(len(shrinkage))
    return np.diff(levels) @ [
        np.linalg.solve(identity + block.covariance * (shrinkage * (released < x)), block.mean)
        for x in levels[1:]
    ]


def frozen_estimates(blocks: list[Block], model: Model) -> list[np.ndarray]:
    """The point that a policy keeps, for each block."""
    credences = {block: _form_credences(block) if block.forms else {} for block in blocks}
    kept = set().union(*credences.values())
    gaps = {}
    for main in (False, True):
        p_values = gap_tests(blocks, main, kept)
        # A state's gap counts if it is clear by itself, or if the states' are together.
        states = [x for x in p_values if x in model.states and x not in model.background]
        together = combined([p_values[x] for x in states] or [1])
        for node, p_value in p_values.items():
            if node in states:
                p_value = min(p_value, together)
            gaps[node, main] = max(1 - p_value / FROZEN_GAP_LEVEL, 0)
    for block, released in credences.items():
        # Add the gaps to `credences`. A released form would move the groups' means, so each gap
        # is released at least as far as any form that reads an attribute.
        least = max((released[x] for x in released if x.doubt.attributes), default=0)
        for effect in block.doubts:
            if not effect.doubt.averaged:
                released[effect] = max(gaps.get((effect.node, effect.doubt.main), 0), least)
    return [_estimate(block, credences[block]) for block in blocks]
