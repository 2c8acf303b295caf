"""The model's likelihood as a Pyro program, with one site for all the rows of an equation."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.do_messenger import DoMessenger
from torch import Tensor

from causalrl._runtime.names import apart
from causalrl.data import Trajectories
from causalrl.engine.coupling import Coupling, copula_roots, sample_node
from causalrl.errors import ModelError, listing, warn
from causalrl.model.equation import Equation
from causalrl.model.handlers import Scope, set_by, unvalidated
from causalrl.model.model import Model
from causalrl.model.records import Cells, Records


def sample_parameters(equations: Iterable[Equation]) -> dict[str, Tensor]:
    """Show Pyro each of these equations' parameters once, and nothing else of them."""
    drawn: dict[str, Tensor] = {}
    made_up = pyro.poutine.block(hide_fn=lambda site: "_deterministic" in (site["infer"] or {}))
    for equation in equations:
        with made_up, Scope(equation.name, drawn), unvalidated():
            equation.call(equation.example)
    return drawn


def weighted(data: Trajectories, equation: Equation, people: np.ndarray) -> Any:
    """The handler that counts these people's rows by their sampling weights, if they have any."""
    weights = torch.from_numpy(data.evidence(equation.parents)[people])
    return pyro.poutine.scale(scale=1.0 if data.weights is None else weights)


def intervened(model: Model) -> set[str]:
    """The names under `poutine.do` that stand for a node: as it is, at a lag, or at a step."""
    ours = {*model.nodes, *model.equations, *model.graph.dag}
    asked = set_by(DoMessenger) - set(model.sites)
    return {name for name in asked if {name, name.rpartition("[")[0]} & ours}


class Likelihood:
    """`scm.model`: each equation has a plate of rows, and a site with the equation's own name."""

    def __init__(self, records: Records) -> None:
        self.records = records

    @cached_property
    def cells(self) -> dict[str, Cells]:
        """The complete rows of each equation that has a site."""
        records = self.records
        cells = {}
        left_out = 0
        for equation in records.model.likelihood:
            if records.model.nodes[equation.node].kind != "derived":
                person, _ = cells[equation.name] = records.whole(equation)
                left_out += records.described(equation).sum() - len(person)
        if left_out:
            warn(
                f"scm.model leaves out the {left_out:,} terms that have a missing cell. "
                "scm.fit imputes them."
            )
        return cells

    def __call__(self, observe: bool) -> None:
        """Run the program. Unless it is to `observe` them, rows are drawn from their parents."""
        model = self.records.model
        data = self.records.data
        sites = model.sites
        _refuse_interventions(model)
        drawn = sample_parameters(e for e in model.stated if e.node in model.derived)
        # It is a copy in any case, since the latent traits are written to it.
        records = self.records.derive(
            {site: value[None] for site, value in drawn.items()}, only=model.moving
        )
        roots = copula_roots(model)
        coupling = None
        if roots is not None:
            person, step = np.nonzero(data.followed)
            coupling = Coupling(model, model.copula_site, roots, step, data.world[person])
        numbered = data.followed.cumsum().reshape(data.followed.shape) - 1
        for name, cells in self.cells.items():
            equation = model.equations[name]
            rows = len(cells[0])
            parents, value = records.inputs(equation, cells)
            with Scope(name, drawn):
                distribution = equation.call({p: x[0] for p, x in parents.items()})
            if isinstance(distribution, dist.Delta) or not rows:
                continue
            latent = equation.node in model.traits
            seen = equation.as_drawn(distribution, value[0]) if observe and not latent else None
            if coupling:
                distribution = coupling.conditional(equation, distribution, numbered[cells])
            plate = pyro.plate(apart(f"{name}.rows", {*sites, *self.cells}), rows)
            with plate, weighted(data, equation, cells[0]):
                value = sample_node(apart(name, sites), distribution, obs=seen)
            if latent:
                records.values[equation.node] = value.double().reshape(1, -1).expand(1, rows)


def _refuse_interventions(model: Model) -> None:
    """Rows read their recorded parents, so `do` would move no child of a recorded node."""
    read = {node for e in model.likelihood for node, _ in e.parents.values()} - {*model.traits}
    read |= {*model.derived, *model.summaries}
    names = sorted(intervened(model) - {e.name for e in model.likelihood if e.node not in read})
    if names:
        raise ModelError(
            f"An intervention on {listing(names)} would not reach its descendants, since "
            "scm.model gives every row its recorded parents. Intervene on scm.program, or use "
            "posterior.counterfactuals(data, do=...)."
        )
