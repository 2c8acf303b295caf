"""Checks that the abducted noise is what the model says: new at each step, and alike for all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from causalrl.evaluation.checks import FEWEST, Check, Effect, checked_equations, judge, too_few
from causalrl.inference.copula import abducted
from causalrl.scm.equation import Equation
from causalrl.scm.model import Draws
from causalrl.scm.nodes import Phase
from causalrl.scm.records import Records

_LAGS, _REPLICATES = 4, 4


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    x, y = x - x.mean(), y - y.mean()
    varies = min(np.ptp(x), np.ptp(y)) > 1e-12
    return float(x @ y / np.sqrt((x @ x) * (y @ y))) if varies else 0.0


def _by_group(noise: np.ndarray, world: np.ndarray, names: tuple, what: str) -> Iterator[Effect]:
    order = np.argsort(noise)
    for group in np.unique(world)[: 1 if len(names) == 2 else None]:
        inside = world == group
        own, rest = noise[inside], noise[~inside]
        if min(len(own), len(rest)) < FEWEST or not own.std() or not rest.std():
            continue
        error, where = np.sqrt(1 / len(own) + 1 / len(rest)), f"in the group {names[group]!r}"
        shift, ratio = (own.mean() - rest.mean()) / noise.std(), own.std() / rest.std()
        yield shift, error, 0.1, f"{what} is {shift:+.2f} SD {where}, against the others"
        heavy = np.sqrt(max(np.mean(((noise - noise.mean()) / noise.std()) ** 4) - 1, 1)) / 2
        yield (
            np.log(ratio),
            heavy * error,
            0.15,
            f"{what} is {ratio:.2f} times as wide {where} as in the others",
        )
        gap = np.abs(np.cumsum(np.where(inside[order], 1 / len(own), -1 / len(rest)))).max()
        yield (
            gap,
            0.6 * error,
            0.05,
            f"{what} has another distribution {where} (distance {gap:.2f})",
        )


def _by_parent(noise: np.ndarray, parent: np.ndarray, what: str, name: str) -> Iterator[Effect]:
    ranks = np.searchsorted(np.sort(parent), parent) / len(parent) - 0.5
    shapes = {
        "correlates": (noise, ranks),
        "curves": (noise, ranks**2),
        "changes in spread": (abs(noise), ranks),
    }
    for verb, pair in shapes.items():
        size = _correlation(*pair)
        yield size, len(noise) ** -0.5, 0.1, f"{what} {verb} with {name!r} (r = {size:.2f})"


def _is_noise_free(centre: Draws, records: Records, equation: Equation) -> bool:
    cells = records.whole(equation)
    parents, value = records.inputs(equation, cells)
    typical = equation.replay(
        centre.parameters, parents, value.new_zeros(*value.shape, equation.rule.width)
    )
    return bool((typical - value).square().mean().sqrt() <= 0.05 * value.std())


