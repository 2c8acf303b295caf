"""The behaviour policy of a numeric action: its distribution at a decision, and draws from it."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from scipy import special, stats

from causalrl.constants.work import DOSE_QUADRATURE_POINTS
from causalrl.engine.prescriptions import prescribed
from causalrl.engine.worlds import Worlds
from causalrl.errors import ModelError
from causalrl.model.bound import Values
from causalrl.model.equation import Equation


def behaviour_equation(worlds: Worlds) -> Equation | None:
    """The action's equation at the step in hand, or None if that has no decision."""
    action = worlds.model.action
    if not (action and action.exists(worlds.step)):
        return None
    equation = worlds.model.equation(action.name, worlds.step)
    if not equation or set(equation.parents.values()) - worlds.factual.keys():
        raise ModelError(
            f"The action has no mechanism at step {worlds.step}, so the care there is unknown. "
            "Give a policy, or a shorter horizon."
        )
    return equation


@cache
def _even_noise(count: int, width: int) -> torch.Tensor:
    """So many evenly spread points of standard normal noise, from Sobol's sequence."""
    points = stats.qmc.Sobol(width, scramble=False).random(count) + 0.5 / count
    return torch.from_numpy(special.ndtri(points))


def _plausible(
    equation: Equation, parameters: Values, parents: Values, noise: torch.Tensor
) -> np.ndarray:
    """The doses that this noise gives, within any limits of the mechanism."""
    doses = equation.replay(parameters, parents, noise).numpy()
    limits = equation.mechanism.limits()
    return doses.clip(limits[0], limits[1]) if limits else doses


def quadrature(
    equation: Equation, parameters: Values, parents: Values, shape: tuple[int, ...], count: int
) -> np.ndarray:
    """An equation's distribution as prescriptions of `count` doses, for rows of a `shape` that
    begins with the draws. The noise is the same for every row, so a mass at one dose is kept."""
    flat = {
        name: x.expand(len(x), *shape[1:]).reshape(len(x), 1, -1) for name, x in parents.items()
    }
    rows = int(np.prod(shape[1:]))
    noise = _even_noise(count if not equation.deterministic else 1, equation.rule.width)
    doses = _plausible(equation, parameters, flat, noise[None, :, None].expand(-1, -1, rows, -1))
    return prescribed(doses.swapaxes(1, 2).reshape(len(doses), *shape[1:], -1))


def behaviour_prescriptions(worlds: Worlds, *, others: bool) -> np.ndarray:
    """The behaviour policy, in the factual world or the others: (draw, world, person, column)."""
    shape = 1, worlds.n_others if others else 1, len(worlds)
    equation = behaviour_equation(worlds)
    if not equation:  # The last dose stands.
        last = worlds.get((worlds.schema.action, 1), 0.0)
        return prescribed(last.expand(-1, *shape[1:]).numpy()[..., None])
    parents = worlds.parents(equation, others=others)
    return quadrature(equation, worlds.draws.parameters, parents, shape, DOSE_QUADRATURE_POINTS)


def behaviour_doses(
    worlds: Worlds, uniform: np.ndarray, rng: np.random.Generator, *, others: bool
) -> np.ndarray:
    """Draws from the behaviour policy, (draw, world, person), with the same noise in each world.

    The `uniform` numbers, (draw, 1, person), are those by which any policy's dose is drawn. Any
    further noise has a stream of its own, so that all policies go on to meet the same people.
    """
    equation = behaviour_equation(worlds)
    if not equation:
        return worlds.get((worlds.schema.action, 1), 0.0).numpy() + 0 * uniform
    noise = rng.spawn(1)[0].standard_normal((*uniform.shape, equation.rule.width))
    noise[..., 0] = special.ndtri(uniform.clip(1e-12))
    parents = worlds.parents(equation, others=others)
    return _plausible(equation, worlds.draws.parameters, parents, torch.from_numpy(noise))
