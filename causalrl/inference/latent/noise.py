"""An equation's noise at some rows of the records: drawn afresh, or abducted."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from causalrl.model.bound import Values
from causalrl.model.equation import Equation
from causalrl.model.model import Draws
from causalrl.model.records import Cells, Records


def fresh_noise(equation: Equation, shape: tuple, rng: np.random.Generator) -> Tensor:
    """Standard normal noise for values of this shape: (*shape, width)."""
    return torch.from_numpy(rng.standard_normal((*shape, equation.rule.width)))


def draw_rows(
    draws: Draws, records: Records, equation: Equation, cells: Cells, rng: np.random.Generator
) -> Tensor:
    """The node at these cells, drawn afresh given its parents in the records: (draw, row)."""
    noise = fresh_noise(equation, (len(draws), len(cells[0])), rng)
    if not len(cells[0]):
        return noise.sum(-1)
    return equation.replay(draws.parameters, records.rows(equation.parents, cells), noise)


def normal_scores(
    equation: Equation, parameters: Values, within: np.ndarray, parents: Values, value: Tensor
) -> np.ndarray:
    """The noise that ranks each value, for several tries at once: (draw, try, row).

    A discrete value leaves a range of noise open, and the normal scores `within`, of that same
    shape, say where in the range it lies. Parents and values are (draw, row).
    """
    fresh = torch.from_numpy(within)[..., None].expand(*within.shape, equation.rule.width)
    parents = {name: x[:, None] for name, x in parents.items()}
    return equation.abduct(parameters, parents, value[:, None], fresh).numpy()[..., 0]


def abducted(
    draws: Draws, records: Records, equation: Equation, rng: np.random.Generator
) -> tuple[Cells, np.ndarray]:
    """The cells at which an equation's node was recorded, and its noise: (draw, row, width)."""
    cells = records.observed(equation)
    noise = fresh_noise(equation, (len(draws), len(cells[0])), rng)
    if len(cells[0]):
        noise = equation.abduct(draws.parameters, *records.inputs(equation, cells), noise)
    return cells, noise.numpy()
