"""Where the search for a person's latent path begins: on the path that the prior expects."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from causalrl.inference.latent.paths import Placement
from causalrl.inference.latent.window import Window
from causalrl.model.bound import Values
from causalrl.model.nodes import Parent
from causalrl.model.records import Records


def with_stand_ins(values: Tensor) -> Tensor:
    """The values, with their median in place of any blank.

    A latent node needs its own equation even where a parent has yet to be imputed.
    """
    blank = values.isnan()
    return values.where(~blank, values.detach().nanmedian().nan_to_num()) if blank.any() else values


@torch.no_grad()
def prior_path(records: Records, window: Window, parameters: Values, score: float) -> Placement:
    """Each latent node at its median given the earlier ones, for one draw of the parameters.

    The first step's noise is this normal `score`. Widths are the nodes' own spreads.
    """
    model = records.model
    people = len(records.data)
    shape = window.path_length(records.data.steps), people
    centre = torch.zeros(shape, dtype=torch.float64)
    width = centre + 1
    medians: dict[tuple[str, int], Tensor] = {}

    def read(node: str, step: int) -> Tensor:
        if node in model.latent:
            return medians[node, step * (node in model.latent_states)]
        return with_stand_ins(records.at(node, step)[:1])

    for step in range(records.data.steps):
        for node in model.latent_states if step else model.latent:
            equation = model.equation(node, step)
            if not equation or not model.nodes[node].exists(step):
                continue
            parents = {x: read(source, step - lag) for x, (source, lag) in equation.parents.items()}
            scores = torch.tensor(np.r_[0 if step else score, -1, 1]).view(1, 3, 1, 1)
            noise = scores.expand(1, 3, people, equation.rule.width)
            values = equation.replay(parameters, {k: x[:, None] for k, x in parents.items()}, noise)
            medians[node, step] = values[:, 0]
            if node in window.transforms:
                middle, low, high = window.transforms[node].inv(values[0])
                place = window.place(Parent(node), step)
                centre[place] = middle.nan_to_num(0, 0, 0)
                spread = (high - low).abs() / 2
                width[place] = spread.where(spread.isfinite() & (spread > 0), 1.0)
    return Placement(centre[None, None], width[None, None], width[None, None] ** -2)
