"""The node table with its equations, and draws of their parameters."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from pyro.distributions.constraints import corr_matrix
from torch import Tensor

from causalrl._runtime.names import apart
from causalrl.data import Schema
from causalrl.errors import ModelError
from causalrl.model.copula import Copula
from causalrl.model.equation import Equation, Site
from causalrl.model.graph import Graph
from causalrl.model.nodes import Node, Parent, Phase, Slot, descendants, node_table, unseen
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

    @cached_property
    def action(self) -> Node | None:
        """The node that a policy sets, if the study has one."""
        return next((node for node in self.nodes.values() if node.phase == Phase.ACTION), None)

    @property
    def behaviour(self) -> list[Equation]:
        """The action's equations: the behaviour policy, which made the records."""
        return self.equations_of(self.action.name) if self.action else []

    @property
    def dynamics(self) -> list[Equation]:
        """The `stated` equations of all nodes but the action."""
        return [e for e in self.stated if self.nodes[e.node].phase != Phase.ACTION]

    @property
    def copula_site(self) -> str:
        """The name of the states' correlations, among the parameters."""
        return apart("copula", {*self.nodes, *self.equations, *self.sites})

    def correlations_from(self, given: Tensor, draws: int = -1) -> Tensor:
        """A value of the `copula_site`, checked and laid out as a `Copula` has it."""
        listed = self.schema.states
        shape = 2, self.schema.worlds, len(listed), len(listed)
        with suppress(RuntimeError):  # Another shape.
            matrices = given.double().reshape(draws, *given.shape[-4:]).expand(-1, *shape)
            if matrices.shape[-2:] == given.shape[-2:] and corr_matrix.check(matrices).all():
                order = [listed.index(state) for state in self.states]
                return matrices[..., order, :][..., order]
        raise ModelError(
            f"The site {self.copula_site!r} needs correlation matrices with the shape {shape}: "
            "(first or later step, world, state, state). The first two axes may have length one."
        )

    @cached_property
    def endings(self) -> set[Parent]:
        """The nodes that can end a person's process."""
        return {Parent(name) for name, node in self.nodes.items() if node.ends}

    @cached_property
    def worlds(self) -> dict[str, np.ndarray]:
        """The worlds that are compared, as interventions: what each sets each attribute to."""
        return dict(zip(self.schema.sensitive, self.schema.world_codes.T * 1.0, strict=True))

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
        read = (x.node for e in self.behaviour for x in e.parents.values())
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
        return [
            e
            for e in self.equations.values()
            if e.declared or self.nodes[e.node] is not self.action
        ]

    @property
    def stated(self) -> list[Equation]:
        """The equations of the graph's own nodes: all but the summaries'."""
        return [e for e in self.equations.values() if e.node not in self.summaries]

    @property
    def compiled(self) -> bool:
        """Whether no mechanism needs a turn at Pyro's handlers, so that threads can run it."""
        return all(e.mechanism.self_contained or not (e.declared or e.sites) for e in self.stated)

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
    copula: Copula
    exceptions: np.ndarray | None = None
    """The care's chance of an action where that is not allowed: (draw, world, action)."""

    def __len__(self) -> int:
        return len(self.shares)

    def take(self, positions: np.ndarray | slice) -> Draws:
        parameters = {site: values[positions] for site, values in self.parameters.items()}
        return replace(
            self,
            parameters=parameters,
            shares=self.shares[positions],
            copula=self.copula.take(positions),
            exceptions=None if self.exceptions is None else self.exceptions[positions],
        )

    def without_default_care(self) -> Draws:
        """Less the action's equations, unless the user wrote them, and what only they read."""
        model = replace(self.model, equations={e.name: e for e in self.model.likelihood}).trimmed()
        parameters = {site: x for site, x in self.parameters.items() if site in model.sites}
        return replace(self, model=model, parameters=parameters)
