"""The correlation between the noises of a step's states, which a simulation must keep."""

from __future__ import annotations

import numpy as np
import torch

from causalrl.scm.model import Draws, independent
from causalrl.scm.panel import Cells, Panel


def abducted(
    draws: Draws, panel: Panel, name: str, rng: np.random.Generator
) -> tuple[Cells, np.ndarray]:
    """The noise of an equation wherever its node was recorded: (draw, row, width)."""
    equation = draws.model.equations[name]
    cells = Panel.of(draws.model, panel.data).known([equation.node], panel.cells(name))
    cells = panel.known(equation.parents, cells)
    if not len(cells[0]):
        return cells, np.zeros((len(draws), 0, equation.rule.width))
    fresh = torch.from_numpy(rng.standard_normal((len(draws), len(cells[0]), equation.rule.width)))
    parents, value = panel.rows(equation.parents, cells), panel.pick(equation.node, cells)
    return cells, equation.abduct(draws.parameters, parents, value, fresh).numpy()


def fit_copula(centre: Draws, panel: Panel, rng: np.random.Generator) -> np.ndarray:
    """Correlations at the first step and at later ones.

    A discrete value reveals only part of its noise, which weakens correlations. Two abductions
    of the same value agree by just that part, so dividing by their agreement restores them.
    """
    model, copula = centre.model, independent(centre.model)
    if len(model.states) == 1:
        return copula
    noise = np.full((2, len(model.states), *panel.data.present.shape), np.nan)
    for name, equation in model.equations.items():
        if equation.node in model.states and equation.rule.ordered:
            for twin in noise:
                cells, values = abducted(centre, panel, name, rng)
                twin[model.states.index(equation.node)][cells] = values[0, :, 0].clip(-5, 5)
    for k, steps in enumerate((slice(1), slice(1, None))):
        one, other = noise[..., steps].reshape(2, len(model.states), -1)
        seen, one, other = np.isfinite(one) * 1.0, np.nan_to_num(one), np.nan_to_num(other)
        counts = seen @ seen.T + 2
        moments = (one + other) @ (one + other).T / 4 / counts
        variance = (one**2).sum(1) / np.diag(counts)
        revealed = ((one * other).sum(1) / np.diag(counts)).clip(min=0.2)
        reach = revealed / np.sqrt(variance.clip(min=0.2))
        matrix = (moments / np.outer(reach, reach)).clip(-0.999, 0.999)
        np.fill_diagonal(matrix, 1.0)
        strengths, axes = np.linalg.eigh(matrix)
        matrix = (axes * strengths.clip(min=1e-3)) @ axes.T
        copula[k] = matrix / np.sqrt(np.outer(np.diag(matrix), np.diag(matrix)))
    return copula
