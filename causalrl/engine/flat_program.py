"""The model's likelihood as a Pyro program, with one site for all the rows of an equation."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import pyro
import pyro.distributions as dist

from causalrl._runtime.names import apart
from causalrl.engine.sites import (
    Coupling,
    asked_of,
    copula_roots,
    sample_node,
    sample_parameters,
    weighted,
)
from causalrl.errors import ModelError, listing, warn
from causalrl.model.equation import sources
from causalrl.model.handlers import Scope
from causalrl.model.model import Model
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
        person, step = data.followed.nonzero()
        coupling = Coupling(model, model.copula_site, copula_roots(model), step, data.world[person])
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
            distribution = coupling.conditional(equation, distribution, numbered[cells])
            plate = pyro.plate(apart(f"{name}.rows", {*sites, *self.cells}), rows)
            with plate, weighted(data, equation, cells[0]):
                value = sample_node(apart(name, sites), distribution, obs=seen)
            if latent:
                records.values[equation.node] = value.double().reshape(1, -1).expand(1, rows)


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
