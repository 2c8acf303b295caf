"""The model's likelihood as a Pyro program, with one site for all the rows of an equation."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.do_messenger import DoMessenger
from torch import Tensor

from causalrl._runtime.names import apart
from causalrl.data import Trajectories
from causalrl.engine.coupling import Coupling, copula_roots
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


def weighted(data: Trajectories, equation: Equation, people: np.ndarray) -> AbstractContextManager:
    """Count these people's rows by their sampling weights, if they have any."""
    if data.weights is None:
        return nullcontext()
    return pyro.poutine.scale(scale=torch.from_numpy(data.evidence(equation.parents)[people]))


def intervened(model: Model) -> set[str]:
    """The names under `poutine.do` that stand for a node: as it is, at a lag, or at a step."""
    ours = {*model.nodes, *model.equations, *model.graph.dag}
    asked = set_by(DoMessenger) - set(model.sites)
    return {name for name in asked if {name, name.rpartition("[")[0]} & ours}


class Likelihood:
    """Each equation has a plate of rows, and an observed site with the equation's own name."""

    def __init__(self, records: Records) -> None:
        self.records, self.equations = records, records.model.likelihood

    @cached_property
    def cells(self) -> dict[str, Cells]:
        records = self.records
        rows = [e for e in self.equations if records.model.nodes[e.node].kind != "derived"]
        cells = {equation.name: records.whole(equation) for equation in rows}
        if left_out := sum(
            records.free(e.node)[records.cells(e)].sum() - len(cells[e.name][0]) for e in rows
        ):
            warn(
                f"scm.model leaves out the {left_out:,} terms that have a missing cell. "
                "scm.fit imputes them."
            )
        return cells

    def _refuse_interventions(self) -> None:
        """Rows read their recorded parents, so `do` would move no child of a recorded node."""
        model = self.records.model
        read = {node for e in self.equations for node, _ in e.parents.values()} - {*model.traits}
        read |= {*model.derived, *model.summaries}
        last = {e.name for e in self.equations if e.node not in read}
        if names := sorted(intervened(model) - last):
            raise ModelError(
                f"An intervention on {listing(names)} would not reach its descendants, since "
                "scm.model gives every row its recorded parents. Intervene on scm.program, or use "
                "posterior.counterfactuals(data, do=...)."
            )

    def __call__(self, observe: bool) -> None:
        self._refuse_interventions()
        model, sites = self.records.model, self.records.model.sites
        drawn = sample_parameters(e for e in self.equations if e.node in model.derived)
        records = replace(self.records, values=dict(self.records.values))
        if drawn:
            records = records.derive({site: value[None] for site, value in drawn.items()})
        coupling, followed = None, records.data.followed
        if (roots := copula_roots(model)) is not None:
            person, step = np.nonzero(followed)
            coupling = Coupling(model, model.copula_site, roots, step, records.data.world[person])
        numbered = followed.cumsum().reshape(followed.shape) - 1
        for name, cells in self.cells.items():
            equation, rows = model.equations[name], len(cells[0])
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
            with plate, weighted(records.data, equation, cells[0]):
                value = pyro.sample(apart(name, sites), distribution, obs=seen)
            if coupling and name not in set_by(DoMessenger):
                flat = value[..., 0] if equation.space.shape else value
                coupling.record(distribution, numbered[cells], flat)
            if latent:
                records.values[equation.node] = value.double().reshape(1, -1).expand(1, rows)
