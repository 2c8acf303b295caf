"""The model's likelihood as a Pyro program, with one site for all the rows of an equation."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import pyro
import torch

from causalrl._runtime.names import apart
from causalrl.engine.generative_program import generate
from causalrl.engine.sites import (
    Coupling,
    asked_of,
    copula_roots,
    joint_of,
    leads,
    sample_node,
    sample_parameters,
    weighted,
)
from causalrl.errors import ModelError, listing, warn
from causalrl.model.equation import sources
from causalrl.model.handlers import Scope
from causalrl.model.model import Model
from causalrl.model.nodes import Parent
from causalrl.model.records import Cells, Records


@dataclass
class Likelihood:
    """`scm.model`: each equation has a plate of rows, and a site with the equation's own name."""

    records: Records

    @cached_property
    def cells(self) -> dict[str, Cells]:
        """The complete rows of each equation that has a site."""
        records = self.records
        cells = {}
        left_out = 0
        for equation in records.model.likelihood:
            if records.model.nodes[equation.node].kind != "derived" and leads(equation):
                complete = records.complete(map(Parent, equation.joint))
                person, _ = cells[equation.name] = records.whole(equation, complete)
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
        if model.latent_states:  # A step's rows cannot be drawn before the last step's.
            generate(self.records, observe)
            return
        _refuse_interventions(model)
        drawn = sample_parameters(e for e in model.stated if e.node in model.derived)
        # It is a copy in any case, since the latent traits are written to it.
        records = self.records.derive(
            {site: value[None] for site, value in drawn.items()}, only=model.moving
        )
        person, step = data.followed.nonzero()
        coupling = Coupling(model, model.copula_site, copula_roots(model), step, data.world[person])
        numbered = data.followed.cumsum().reshape(data.followed.shape) - 1
        for name, cells in self.cells.items():
            equation = model.equations[name]
            rows = len(cells[0])
            parents, value = records.inputs(equation, cells)
            with Scope(equation.scope, drawn):
                distribution = equation.call({p: x[0] for p, x in parents.items()})
            if equation.deterministic or not rows:
                continue
            latent = equation.node in model.traits
            observed = observe and not latent
            if equation.joint:
                seen = torch.stack([records.pick(node, cells)[0] for node in equation.joint], -1)
                distribution = joint_of(distribution)
            else:
                seen = equation.as_drawn(distribution, value[0])
                distribution = coupling.conditional(equation, distribution, numbered[cells])
            plate = pyro.plate(apart(f"{name}.rows", {*sites, *self.cells}), rows)
            with plate, weighted(data, equation, cells[0]):
                site = apart(equation.scope, sites)
                value = sample_node(site, distribution, obs=seen if observed else None)
            nodes = equation.joint or [equation.node]
            if latent:
                columns = value.double().reshape(-1, len(nodes)).T[:, None].expand(-1, 1, rows)
                records.values.update(zip(nodes, columns, strict=True))


def _refuse_interventions(model: Model) -> None:
    """Rows read their recorded parents, so `do` would move no child of a recorded node."""
    read = sources(model.likelihood) - {*model.traits}
    read |= {*model.derived, *model.summaries}
    names = sorted(asked_of(model) - {e.name for e in model.likelihood if e.node not in read})
    if names:
        raise ModelError(
            f"An intervention on {listing(names)} would not reach its descendants, since "
            "scm.model gives every row its recorded parents. Intervene on scm.program, or use "
            "posterior.counterfactuals(data, do=...)."
        )
