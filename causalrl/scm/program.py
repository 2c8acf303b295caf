"""The whole model as one ordinary Pyro program."""

from __future__ import annotations

from dataclasses import replace

import pyro
import pyro.distributions as dist
import torch

from causalrl.errors import warn
from causalrl.scm.handlers import Scope
from causalrl.scm.panel import Panel


class Program:
    """Each equation has a plate of rows, and an observed site with the equation's own name."""

    def __init__(self, panel: Panel) -> None:
        model = panel.model
        self.panel, self.cells, left_out = panel, {}, 0
        for name, equation in model.equations.items():
            if equation.node != model.schema.action:
                seen = [
                    n for n in (equation.node, *equation.parents) if n not in model.graph.latent
                ]
                self.cells[name] = panel.known(seen, panel.cells(name))
                left_out += len(panel.cells(name)[0]) - len(self.cells[name][0])
        if left_out:
            warn(
                f"scm.model leaves out the {left_out:,} terms that have a missing cell. "
                "scm.fit imputes them."
            )

    def __call__(self, observe: bool) -> None:
        panel = replace(self.panel, values=dict(self.panel.values))
        for name, cells in self.cells.items():
            equation, rows = panel.model.equations[name], len(cells[0])
            latent = equation.node in panel.model.graph.latent
            with Scope(name):
                distribution = equation.call(
                    {p: x[0] for p, x in panel.rows(equation.parents, cells).items()}
                )
            if isinstance(distribution, dist.Delta) or not rows:
                continue
            value = panel.pick(equation.node, cells)[0]
            value = (
                value.long() if isinstance(distribution, torch.distributions.Categorical) else value
            )
            value = value[:, None] if equation.trailing else value
            with pyro.plate(f"{name}.rows", rows):
                drawn = pyro.sample(
                    name, distribution, obs=value if observe and not latent else None
                )
            if latent:
                panel.values[name] = drawn.double().reshape(1, rows)
