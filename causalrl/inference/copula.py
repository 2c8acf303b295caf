"""The Gaussian copula that joins the noises of a step's states."""

from __future__ import annotations

import numpy as np
import torch

from causalrl.scm.equation import Equation
from causalrl.scm.model import Draws, independent
from causalrl.scm.records import Cells, Records


def abducted(
    draws: Draws, records: Records, equation: Equation, rng: np.random.Generator
) -> tuple[Cells, np.ndarray]:
    """The noise of an equation wherever its node was recorded: (draw, row, width)."""
    cells = records.observed(equation)
    if not len(cells[0]):
        return cells, np.zeros((len(draws), 0, equation.rule.width))
    fresh = torch.from_numpy(rng.standard_normal((len(draws), len(cells[0]), equation.rule.width)))
    parents, value = records.rows(equation.parents, cells), records.pick(equation.node, cells)
    return cells, equation.abduct(draws.parameters, parents, value, fresh).numpy()


def fit_copula(centre: Draws, records: Records, rng: np.random.Generator) -> np.ndarray:
    """The correlations of the noises' normal scores, at the first step and at later ones.

    For continuous states that is the two-stage estimate of Joe and Xu (1996). A discrete value
    reveals only part of its noise, which weakens correlations. Two abductions z and z' of the same
    value agree by just that part, so with m = (z + z') / 2,

        R_jk = E[m_j m_k] / (a_j a_k),   a_j = E[z_j z'_j] / SD(z_j),

    which is exact to first order in R. The result is then made positive definite.
    """
    model, copula = centre.model, independent(centre.model)
    noise = np.full((2, len(model.states), *records.data.present.shape), np.nan)
    for equation in model.equations.values():
        if equation.node in model.states and equation.rule.ordered:
            for twin in noise:
                cells, values = abducted(centre, records, equation, rng)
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
