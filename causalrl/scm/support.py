"""Checking that recorded values are ones that their mechanisms could have given."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import torch

from causalrl.data import Trajectories
from causalrl.errors import DataError, ModelError, listing, warn
from causalrl.scm.default.mechanism import Default
from causalrl.scm.model import Draws, Model
from causalrl.scm.noise import Deterministic
from causalrl.scm.panel import Panel


def check_support(model: Model, data: Trajectories, nodes: Collection[str] | None = None) -> None:
    """Refuse a value outside a user's distribution; warn of one outside a guessed family."""
    panel, warned = Panel.of(model, data), set()
    for name, equation in model.equations.items():
        node = equation.node
        if node in model.graph.latent or node in warned or (nodes and node not in nodes):
            continue
        everywhere = panel.cells(name)
        cells = panel.known([node], everywhere)
        values = panel.pick(node, cells)[0]
        if isinstance(equation.rule, Deterministic):
            if len(panel.known(equation.parents, everywhere)[0]) < len(everywhere[0]):
                raise ModelError(
                    f"{node!r} is deterministic, but one of its parents is latent or has missing "
                    "cells, and no filled-in value would match it exactly. Give it a little noise."
                )
            continue
        if isinstance(equation.function, Default):
            outside = ~equation.function.family.holds(values.numpy())
        elif equation.support is not None:
            outside = ~equation.support.check(values).numpy()
        else:
            continue
        if not outside.any():
            continue
        found = (
            f"{node!r} is {listing(np.unique(values[outside]).tolist(), 3)} for the people "
            f"{listing(data.ids[np.unique(cells[0][outside])].tolist(), 3)}"
        )
        if not isinstance(equation.function, Default):
            raise DataError(
                f"{found}, which its mechanism cannot give ({equation.support}). Correct the "
                "data, or choose a distribution that allows it."
            )
        warned.add(node)
        warn(
            f"{found}, outside the {equation.function.family.name} family that it was fitted "
            "with. Its noise is read from the nearest value inside. To avoid that, refit with "
            f"families={{{node!r}: 'real'}} or another wide enough."
        )


def check_first_step(model: Model, data: Trajectories, node: str) -> None:
    """A default first step takes the support of the later ones, which must then hold for all."""
    if not isinstance(model.equations[node].rule, Deterministic):
        check_support(model, data, [node])


def check_deterministic(centre: Draws, panel: Panel) -> None:
    """A deterministic node must give back the data, or its counterfactuals mean nothing."""
    for name, equation in centre.model.equations.items():
        cells = panel.known([equation.node, *equation.parents], panel.cells(name))
        if not isinstance(equation.rule, Deterministic) or not len(cells[0]):
            continue
        seen = panel.pick(equation.node, cells)
        parents = panel.rows(equation.parents, cells)
        given = equation.replay(centre.parameters, parents, torch.zeros_like(seen)[..., None])
        wrong = ~torch.isclose(given, seen, 1e-5, 1e-5 * float(seen.abs().mean()))[0].numpy()
        if wrong.any():
            raise ModelError(
                f"The mechanism of {name!r} is deterministic, but does not give the recorded value "
                "for the people "
                f"{listing(panel.data.ids[np.unique(cells[0][wrong])].tolist(), 3)}. "
                "Correct the formula, or return a distribution."
            )
