"""The node table with its equations, and draws of their parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from causalrl.data import Schema
from causalrl.errors import ModelError
from causalrl.model.equation import Equation, Site
from causalrl.model.graph import Graph
from causalrl.model.nodes import Node, Phase, Slot, descendants, node_table, unseen
from causalrl.model.specification import Specification
from causalrl.model.summaries import Summary


@dataclass(frozen=True)
class Model:
    """An SCM bound to the columns and levels of a data set."""

    schema: Schema
    graph: Graph
    nodes: Mapping[str, Node]
    equations: Mapping[str, Equation] = field(default_factory=dict)
    """By the names of their slots. The action's may be left empty."""
    summaries: Mapping[str, Summary] = field(default_factory=dict)
    """The derived nodes that the package added, to carry the past."""

    @classmethod
    def of(cls, spec: Specification, schema: Schema) -> Model:
        """The table, with no equations yet."""
        return cls(schema, spec.graph, node_table(spec, schema))

    def equation(self, node: str, stage: int) -> Equation | None:
        """A stage that the data never reached goes on with the equation before it."""
        row = self.nodes[node]
        if not (slot := row.slot(stage)):
            return None
        if slot.name in self.equations or row.phase == Phase.ACTION:
            return self.equations.get(slot.name)
        earlier = (self.equations.get(x.name) for x in row.schedule[stage::-1] if x)
        return next(filter(None, earlier), None)

    def trimmed(self) -> Model:
        """Without the summaries that no equation reads."""
        used = {x.node for equation in self.stated for x in equation.parents.values()}
        used |= {x.node for n in used & set(self.summaries) for x in self.nodes[n].parents.values()}
        idle = set(self.summaries) - used
        nodes = {
            name: replace(
                node, parents={p: x for p, x in node.parents.items() if x.node not in idle}
            )
            for name, node in self.nodes.items()
            if name not in idle
        }
        equations = {name: e for name, e in self.equations.items() if e.node not in idle}
        summaries = {name: x for name, x in self.summaries.items() if name not in idle}
        return replace(self, nodes=nodes, equations=equations, summaries=summaries)

    def slot_of(self, equation: Equation) -> Slot:
        return next(x for x in self.nodes[equation.node].slots if x.name == equation.name)

    def equations_of(self, node: str | None) -> list[Equation]:
        return [equation for equation in self.equations.values() if equation.node == node]

    def levels(self, node: str) -> int:
        """How many labels a node has, or 0 for a number."""
        if self.nodes[node].kind == "latent":
            return self.equations_of(node)[0].levels
        return len(self.schema.columns[node].levels or ()) if node in self.schema.columns else 0

    def _named(self, phase: Phase | None, *kinds: str) -> tuple[str, ...]:
        rows = self.nodes.items()
        return tuple(n for n, x in rows if x.kind in kinds and phase in (None, x.phase))

    @cached_property
    def baseline(self) -> tuple[str, ...]:
        """Per-person nodes with noise: latent traits, and covariates that have causes."""
        return self._named(Phase.BASELINE, "recorded", "latent")

    @cached_property
    def fixed(self) -> tuple[str, ...]:
        """Covariates that are taken as given, in every world, and the site."""
        names = self.schema.baseline[len(self.schema.sensitive) :]
        return tuple(name for name in names if self.nodes[name].kind == "given")

    @cached_property
    def states(self) -> tuple[str, ...]:
        return self._named(Phase.STATE, "recorded")

    @cached_property
    def outcomes(self) -> tuple[str, ...]:
        """What follows the action: the reward, unless it is a state, and termination."""
        return self._named(Phase.OUTCOME, "recorded")

    @cached_property
    def traits(self) -> tuple[str, ...]:
        return self._named(None, "latent")

    @cached_property
    def derived(self) -> tuple[str, ...]:
        """Those that the user wrote."""
        return tuple(name for name in self._named(None, "derived") if name not in self.summaries)

    @cached_property
    def moving(self) -> set[str]:
        """The derived nodes whose values depend on parameters."""
        own = [node for node in self.derived if any(e.sites for e in self.equations_of(node))]
        return descendants({name: self.nodes[name] for name in self.derived}, own)

    @cached_property
    def affected(self) -> set[str]:
        """What an attribute reaches while the actions stay as they were."""
        return descendants(self.nodes, self.schema.sensitive)

    @cached_property
    def unseen(self) -> set[str]:
        return unseen(self.nodes)

    @property
    def care_reads_outcomes(self) -> bool:
        read = (x.node for e in self.equations_of(self.schema.action) for x in e.parents.values())
        return not self.unseen.isdisjoint(read)

    @cached_property
    def depths(self) -> dict[str, int]:
        """How many steps each node's value must be kept. Any policy sees the last action."""
        depths = {name: int(x.phase == Phase.ACTION or x.stands) for name, x in self.nodes.items()}
        for node in self.nodes.values():
            for source, lag in node.parents.values():
                depths[source] = max(depths[source], lag)
        return depths

    @property
    def likelihood(self) -> list[Equation]:
        """The equations of `scm.model`, which include the action's only if the user wrote it."""
        return [e for e in self.equations.values() if e.declared or e.node != self.schema.action]

    @property
    def stated(self) -> list[Equation]:
        """The equations of the graph's own nodes: all but the summaries'."""
        return [e for e in self.equations.values() if e.node not in self.summaries]

    @property
    def compiled(self) -> bool:
        """Whether every mechanism is the package's own, and so needs no turn at Pyro's handlers."""
        return not any(e.declared or (e.sites and not e.kernel) for e in self.stated)

    @property
    def sites(self) -> dict[str, Site]:
        return {name: site for e in self.equations.values() for name, site in e.sites.items()}

    @property
    def has_reward(self) -> bool:
        return self.schema.reward in self.nodes

    def require_reward(self, purpose: str) -> None:
        if not self.has_reward:
            raise ModelError(f"{purpose} needs a reward, in the data and in the graph.")


@dataclass(frozen=True)
class Draws:
    """A model with one or more values of its parameters, on the first axis of each."""

    model: Model
    parameters: Mapping[str, Tensor]
    shares: np.ndarray
    """The population's share of each group: (draw, world)."""
    copula: np.ndarray
    """Correlation of the states' noises: (draw, first or later step, world, state, state).

    The axes of draws and of worlds have length one if it is the same in all.
    """
    exceptions: np.ndarray | None = None
    """The care's chance of an action where that is not allowed: (draw, world, action)."""

    def __len__(self) -> int:
        return len(self.shares)

    def take(self, positions: np.ndarray | slice) -> Draws:
        parameters = {site: values[positions] for site, values in self.parameters.items()}
        copula = self.copula[positions] if len(self.copula) > 1 else self.copula
        return replace(
            self,
            parameters=parameters,
            shares=self.shares[positions],
            copula=copula,
            exceptions=None if self.exceptions is None else self.exceptions[positions],
        )

    @cached_property
    def _factored(self) -> dict[tuple, np.ndarray]:
        return {}

    def roots(self, step: int, states: Sequence[str]) -> Tensor:
        """The Cholesky roots of the copula of these states: (draw, world, state, state)."""
        if (key := (min(step, 1), tuple(states))) not in self._factored:
            places = [self.model.states.index(name) for name in states]
            copula = self.copula[:, key[0]][..., places, :][..., places]
            self._factored[key] = np.linalg.cholesky(copula)
        return torch.from_numpy(self._factored[key])

    def recouplings(self, step: int, states: Sequence[str], slots: int) -> np.ndarray:
        """(L_w - L) L⁻¹, for the `roots` L of a group and L_w of the world in each of its slots:
        (draw, slot, state, state, group)."""
        if (key := (min(step, 1), tuple(states), slots)) not in self._factored:
            roots = self.roots(step, states).numpy()
            ring = (np.arange(1, slots + 1)[:, None] + np.arange(roots.shape[1])) % roots.shape[1]
            changes = (roots[:, ring] - roots[:, None]) @ np.linalg.inv(roots)[:, None]
            self._factored[key] = np.moveaxis(changes, 2, -1)
        return self._factored[key]

    def without_default_care(self) -> Draws:
        """Less the action's equations, unless the user wrote them, and what only they read."""
        model = replace(self.model, equations={e.name: e for e in self.model.likelihood}).trimmed()
        parameters = {site: x for site, x in self.parameters.items() if site in model.sites}
        return replace(self, model=model, parameters=parameters)


def independent(model: Model) -> np.ndarray:
    """The copula of states whose noises are unrelated."""
    return np.tile(np.eye(len(model.states)), (1, 2, 1, 1, 1))
