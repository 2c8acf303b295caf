"""From the points of separate blocks to draws of a whole model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from causalrl.inference.objective import Objective
from causalrl.model.bound import Values
from causalrl.model.copula import Copula
from causalrl.model.model import Draws, Model


class Part(Protocol):
    """Any account of one block's posterior."""

    objective: Objective


def parameters_at(blocks: Sequence[Part], points: Sequence) -> Values:
    """All sites' draws, from each block's points: (draw, coordinate), or (coordinate,) for one."""
    parameters: dict = {}
    for block, point in zip(blocks, points, strict=True):
        parameters |= block.objective.coordinates.parameters(np.atleast_2d(point))
    return parameters


def as_draws(model: Model, parameters: Values, base: Draws | None = None) -> Draws:
    """Draws of the model with these parameters, and with all else from the `base`.

    Whichever of the two has a single draw is repeated. Without a base the states' noises are
    independent, and the groups' shares are placeholders.
    """
    base = base or Draws(
        model, {}, np.zeros((1, model.schema.worlds)), Copula.independent(model.states)
    )
    count = max([len(base), *map(len, parameters.values())])
    sites = model.sites
    parameters = {
        site: values.expand(count, *sites[site].shape)
        for site, values in {**base.parameters, **parameters}.items()
        if site in sites
    }
    return replace(base.take(np.arange(count) % len(base)), model=model, parameters=parameters)
