"""Sampling missing cells and latent traits given the parameters and all that was recorded."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from causalrl.data import Trajectories
from causalrl.inference.latent import Marginal, tied
from causalrl.scm.equation import Equation, compile_equation
from causalrl.scm.graph import PREVIOUS
from causalrl.scm.model import Draws, Model
from causalrl.scm.panel import Cells, Panel

# How much of its noise a proposal keeps, in turn: none explores, and most suits a tight child.
_PERSISTENCE = (0.0, 0.9, 0.0, 0.99, 0.6, 0.999)


def gapped(panel: Panel) -> list[str]:
    """The per-step nodes that have gaps and that something else depends on."""
    model = panel.model
    causes = {parent for equation in model.equations.values() for parent in equation.parents}
    nodes = (*model.states, model.schema.action, *(n for n in model.outcomes if n in causes))
    return [node for node in nodes if node and panel.gaps(node).any()]


def _with_logging(model: Model, data: Trajectories) -> Model:
    """A model fitted on complete data has no equation for the action: use its frequencies."""
    action = str(model.schema.action)
    taken = data.values[action]
    counts = np.bincount(taken[~np.isnan(taken)].astype(int), minlength=len(model.schema.actions))
    logging = dist.Categorical(torch.from_numpy(counts + 0.5))
    equation = compile_equation(action, action, lambda: logging, (), frozenset(), {})
    return replace(model, equations={**model.equations, action: equation})


class Sampler:
    """Metropolis-Hastings with a chain for each draw of the parameters.

    A proposal perturbs a cell's noise in a way that keeps it standard normal, so the cell's own
    density cancels and its children decide. Cells two steps apart share no child, so all odd
    steps are updated at once, and then all even ones.
    """

    def __init__(self, draws: Draws, data: Trajectories, rng: np.random.Generator) -> None:
        model, self.rng, self.turn = draws.model, rng, 0
        self.nodes = gapped(Panel.of(model, data))
        if model.schema.action in self.nodes and model.schema.action not in model.equations:
            model = _with_logging(model, data)
        self.panel, self.parameters, self.chains = (
            Panel.of(model, data),
            draws.parameters,
            len(draws),
        )
        self.traits = model.graph.ordered(model.graph.latent)
        self.governed = {
            name: self.panel.governed(name, model.equations) for name in model.equations
        }
        self.unknown = {node: self.panel.gaps(node) for node in self.nodes}
        self.unknown |= {trait: self.panel.exists(trait) for trait in self.traits}
        if self.traits:
            self._start_traits()
        for node in self.nodes:
            self.panel.values[node] = self.panel.values[node].repeat(self.chains, 1, 1)
        for step in np.flatnonzero(sum(self.unknown[node].any(0) for node in self.nodes)):
            for node in self.nodes:
                person = np.flatnonzero(self.unknown[node][:, step])
                if len(person):
                    equation, cells = model.equation(node, step == 0), (person, 0 * person + step)
                    self._put(
                        node, cells, self._replay(equation, cells, self._fresh(equation, cells))
                    )

    def _start_traits(self) -> None:
        """Begin at each person's posterior under each draw, as quadrature finds it."""
        marginal = Marginal(self.panel, tied(self.panel.model))
        self.panel.values.update(marginal.sample(self.parameters, self.chains, self.rng))

    def _fresh(self, equation: Equation, cells: Cells) -> Tensor:
        shape = self.chains, len(cells[0]), equation.rule.width
        return torch.from_numpy(self.rng.standard_normal(shape))

    def _replay(self, equation: Equation, cells: Cells, noise: Tensor) -> Tensor:
        return equation.replay(self.parameters, self.panel.rows(equation.parents, cells), noise)

    def _put(self, node: str, cells: Cells, values: Tensor) -> None:
        if node in self.traits:
            self.panel.values[node][:, cells[0]] = values
        else:
            self.panel.values[node][:, cells[0], cells[1]] = values

    def _children(self, node: str, cells: Cells) -> list[tuple[Equation, Cells, Tensor]]:
        """The rows that these cells are parents of, and which of the cells each row hangs on."""
        found, (person, step) = [], cells
        for name, child in self.panel.model.equations.items():
            usable = self.governed[name]
            if self.panel.values[child.node].ndim == 3:
                usable = usable & ~self.panel.values[child.node][0].isnan().numpy()
            for lag in (lag for lag, p in enumerate((node, node + PREVIOUS)) if p in child.parents):
                if node in self.traits:
                    owner, at = np.nonzero(usable)
                else:
                    owner = np.flatnonzero(np.pad(usable, ((0, 0), (0, 1)))[person, step + lag])
                    at = step[owner] + lag
                if len(owner):
                    found.append((child, (person[owner], at), torch.from_numpy(owner)))
        return found

    def _support(self, children: list[tuple[Equation, Cells, Tensor]], size: int) -> Tensor:
        total = torch.zeros(self.chains, size, dtype=torch.float64)
        for child, cells, owner in children:
            parents, value = (
                self.panel.rows(child.parents, cells),
                self.panel.pick(child.node, cells),
            )
            total.index_add_(1, owner, child.log_density(self.parameters, parents, value))
        return total.nan_to_num(-np.inf)

    def _update(self, equation: Equation, cells: Cells, persistences: list[float]) -> None:
        node, size = equation.node, len(cells[0])
        children, current = self._children(node, cells), self.panel.pick(node, cells)
        support = self._support(children, size)
        for keep in persistences[: None if equation.rule.exact else 2]:
            noise = self._fresh(equation, cells)
            if keep and equation.rule.exact:
                parents = self.panel.rows(equation.parents, cells)
                own = equation.abduct(
                    self.parameters, parents, current, self._fresh(equation, cells)
                )
                noise = keep * own + (1 - keep**2) ** 0.5 * noise
            proposal = self._replay(equation, cells, noise)
            self._put(node, cells, proposal)
            offered = self._support(children, size)
            chance = torch.from_numpy(self.rng.exponential(size=(self.chains, size)))
            accept = (offered + chance > support) & proposal.isfinite()
            current, support = proposal.where(accept, current), offered.where(accept, support)
            self._put(node, cells, current)

    @torch.no_grad()
    def sweep(self, times: int) -> Panel:
        """Update every unknown, with a few proposals each, so many times."""
        odd = np.arange(self.panel.data.steps) % 2 == 1
        for _ in range(times):
            self.turn += 1
            persistences = list(_PERSISTENCE[self.turn % 2 * 3 :][:3])
            for name, equation in self.panel.model.equations.items():
                for steps in (odd, ~odd) if equation.node in self.unknown else ():
                    person, step = np.nonzero(
                        self.unknown[equation.node] & self.governed[name] & steps
                    )
                    if len(person):
                        self._update(equation, (person, step), persistences)
        return self.panel


def complete(draws: Draws, data: Trajectories, rng: np.random.Generator) -> Panel:
    """The data with their gaps and latent traits filled in, once for each draw."""
    panel = Panel.of(draws.model, data)
    if not draws.model.graph.latent and not gapped(panel):
        return panel
    return Sampler(draws, data, rng).sweep(4)
