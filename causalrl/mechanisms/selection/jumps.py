"""A jump along a numeric attribute, as where care changes at the age of 65.

A smooth curve would round it off, and leave the rest to a person's past, which is the same in every
world. That would understate the attribute's effect.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from causalrl.constants.checks import JUMP_ERRORS, MIN_CHECKED_PEOPLE
from causalrl.mechanisms.regression.design import Rows
from causalrl.mechanisms.regression.terms import Input


def _clearest_gap(x: np.ndarray, y: np.ndarray) -> tuple[float, float] | None:
    """The two neighbouring values of x between which y most clearly leaves a cubic, if it does."""
    order = np.argsort(x)
    x = x[order]
    cubic = np.linalg.qr(np.vander(x, 4)).Q
    residuals = y[order] - cubic @ (cubic.T @ y[order])
    below = np.arange(1, len(x))
    information = below - np.square(cubic.cumsum(0)[:-1]).sum(1)
    usable = (np.diff(x) > 0) & (np.minimum(below, len(x) - below) >= MIN_CHECKED_PEOPLE)
    sizes = usable * abs(residuals.cumsum()[:-1]) / np.sqrt(information.clip(min=1))
    if sizes.max(initial=0) <= JUMP_ERRORS * residuals.std() + 1e-9 * abs(y).max():
        return None
    return x[sizes.argmax()], x[sizes.argmax() + 1]


def with_jump(spec: Input, name: str, rows: Rows) -> Input:
    """The attribute's input, with a step as its `curve` if people's mean values show one."""
    _, first, person = np.unique(rows.person, return_index=True, return_inverse=True)
    values = rows.parents[name].numpy()
    x = ((np.log(values + spec.offset) if spec.log else values) - spec.centre) / spec.spread
    if len(np.unique(x)) <= 4:  # A cubic goes through them all.
        return spec
    gap = _clearest_gap(x[first], np.bincount(person, rows.value.numpy()) / np.bincount(person))
    if gap is None:
        return spec
    # Rounded, as other knots are, so that neither repeats anybody's value.
    middle = round(sum(gap) / 2, 2)
    half = max(np.floor(100 * (gap[1] - gap[0]) / 2) / 100, 0.005)
    start = round(middle - half, 3)
    end = round(middle + half, 3)
    knots = np.unique([*spec.knots, start, end])
    step = (1.0 * (knots == start) - (knots == end)) / (end - start)
    return replace(spec.bent(knots, x), curve=[0.0, *step.tolist()])
