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
from causalrl.model.equation import Equation, Site, sources
from causalrl.model.graph import Graph, Names
from causalrl.model.nodes import Node, Phase, Slot, Table, descendants, names_of
from causalrl.model.specification import Specification
from causalrl.model.summaries import Summary
from causalrl.model.table import node_table


@dataclass(frozen=True)
class Model:
    """A structural causal model, bound to the columns and levels of a data set.

    Tuples of nodes are in the table's order, so causes come before their effects.
    """

    schema: Schema
    graph: Graph
    nodes: Table
    equations: Mapping[str, Equation] = field(default_factory=dict)
    """By the names of their slots. The action's may be left empty."""
    summaries: Mapping[str, Summary] = field(default_factory=dict)
    """The derived nodes that the package added, to carry the past."""
    history: bool = True
    """Whether the default mechanisms were offered such summaries."""

    @classmethod
    def of(cls, spec: Specification, schema: Schema) -> Model:
        """The table, with no equations yet."""
        return cls(schema, spec.graph, node_table(spec, schema), history=spec.history)

    # Nodes.

    @cached_property
    def action(self) -> Node | None:
        """The node that a policy sets, if the study has one."""
        return next((node for node in self.nodes.values() if node.is_action), None)

    @cached_property
    def fixed(self) -> Names:
        """Covariates that are taken as given, in every world, and the site."""
        return names_of(self.nodes, Phase.BASELINE, "given")[len(self.schema.sensitive) :]

    @property
    def given(self) -> Names:
        """What is taken from each person's record: the `fixed` nodes and numeric attributes."""
        return self.fixed + self.schema.graded

    @cached_property
    def baseline(self) -> Names:
        """Per-person nodes with noise: latent traits, and covariates that have causes."""
        return names_of(self.nodes, Phase.BASELINE, "recorded", "latent")

    @cached_property
    def background(self) -> Names:
        """What has a mechanism and yet is the same in every world: the context, and the
        covariates that only have one because of their blanks."""
        return tuple(name for name in self.baseline + self.states if self.nodes[name].held)

    @cached_property
    def traits(self) -> Names:
        """The latent nodes that have one value for each person."""
        return names_of(self.nodes, Phase.BASELINE, "latent")

    @cached_property
    def latent_states(self) -> Names:
        """The latent nodes that have a value at each step."""
        return names_of(self.nodes, Phase.STATE, "latent")

    @property
    def latent(self) -> Names:
        """The nodes that have noise and no record: the traits, and then the latent states."""
        return self.traits + self.latent_states

    @cached_property
    def dropout(self) -> Names:
        """The node that says who leaves, if the graph has one."""
        return names_of(self.nodes, Phase.OUTCOME, "dropout")

    @cached_property
    def confounded(self) -> Names:
        """Those of the action and dropout that a latent node causes.

        If there are any, the recorded decisions are no fair sample of what a decision does.
        """
        return tuple(
            name
            for name, node in self.nodes.items()
            if (node.is_action or node.kind == "dropout")
            and any(source in self.latent for source, _ in node.parents.values())
        )

    @cached_property
    def states(self) -> Names:
        """The recorded nodes that are known at each decision."""
        return names_of(self.nodes, Phase.STATE, "recorded")

    @cached_property
    def outcomes(self) -> Names:
        """What follows the action: the reward, unless it is a state, and termination."""
        return names_of(self.nodes, Phase.OUTCOME, "recorded")

    @cached_property
    def derived(self) -> Names:
        """The derived nodes that the user wrote, and any treatments, but not the summaries."""
        nodes = self.nodes
        return tuple(x for x in nodes if nodes[x].kind == "derived" and x not in self.summaries)

    @cached_property
    def moving(self) -> set[str]:
        """The derived nodes whose values depend on parameters."""
        derived = {name: self.nodes[name] for name in self.derived}
        return descendants(derived, [e.node for e in self.stated if e.sites and e.node in derived])

    @cached_property
    def affected(self) -> set[str]:
        """What an attribute reaches while the actions stay as they were."""
        return descendants(self.nodes, self.schema.sensitive)

    @cached_property
    def unseen(self) -> set[str]:
        """What no policy may read: the outcomes, and whatever is computed from them."""
        return descendants(self.nodes, self.outcomes + self.dropout)

    @cached_property
    def depths(self) -> dict[str, int]:
        """How many steps each node's value must be kept. Any policy sees the last action."""
        depths = {name: int(x is self.action or x.stands) for name, x in self.nodes.items()}
        for node in self.nodes.values():
            for source, lag in node.parents.values():
                depths[source] = max(depths[source], lag)
        return depths

    @cached_property
    def worlds(self) -> dict[str, np.ndarray]:
        """The worlds that are compared, as interventions: what each sets each attribute to."""
        return self.schema.world_values

    @property
    def has_reward(self) -> bool:
        """Whether the reward is in the graph as well as in the data."""
        return self.schema.reward in self.nodes

    def require_reward(self, purpose: str) -> None:
        """Refuse, in the name of this purpose, a model that has no reward."""
        if not self.has_reward:
            raise ModelError(f"{purpose} needs a reward, in the data and in the graph.")

    # Equations.

    def equation(self, node: str, stage: int) -> Equation | None:
        """A node's equation at a stage, if it has one.

        A stage that the data never reached goes on with the equation before it, but for the action.
        """
        row = self.nodes[node]
        for slot in row.schedule[stage::-1]:
            if slot and slot.name in self.equations:
                return self.equations[slot.name]
            if row is self.action or not row.exists(stage):
                break
        return None

    def equations_of(self, node: str | None) -> list[Equation]:
        """A node's equations, with the main one first."""
        return [equation for equation in self.equations.values() if equation.node == node]

    def slot_of(self, equation: Equation) -> Slot:
        """The slot that an equation fills."""
        return next(x for x in self.nodes[equation.node].slots if x.name == equation.name)

    @property
    def stated(self) -> list[Equation]:
        """The equations of the graph's own nodes: all but the summaries'."""
        return [e for e in self.equations.values() if e.node not in self.summaries]

    @property
    def behaviour(self) -> list[Equation]:
        """The action's equations: the behaviour policy, which made the records."""
        return self.equations_of(self.action.name) if self.action else []

    @property
    def dynamics(self) -> list[Equation]:
        """The `stated` equations of all nodes but the action."""
        return [e for e in self.stated if self.nodes[e.node] is not self.action]

    @property
    def likelihood(self) -> list[Equation]:
        """The equations of `scm.model`. The action's is among them only if the user wrote it, or if
        it tells of a latent node."""
        return [
            equation
            for equation in self.equations.values()
            if equation.declared
            or equation.node in self.confounded
            or not self.nodes[equation.node].is_action
        ]

    @property
    def behaviour_reads_outcomes(self) -> bool:
        """Whether the behaviour policy reads something that is `unseen` by any other policy."""
        return not self.unseen.isdisjoint(sources(self.behaviour))

    @property
    def compiled(self) -> bool:
        """Whether no mechanism needs a turn at Pyro's handlers, so that threads can run it."""
        return all(e.mechanism.self_contained for e in self.stated if e.declared or e.sites)

    def trimmed(self) -> Model:
        """The model without the summaries that no equation reads."""
        read = sources(self.stated)
        read |= sources(
            e for e in self.equations.values() if e.node in read
        )  # Such as the newness.
        idle = set(self.summaries) - read
        nodes = {
            name: replace(
                node, parents={p: x for p, x in node.parents.items() if x.node not in idle}
            )
            for name, node in self.nodes.items()
            if name not in idle
        }
        equations = {name: e for name, e in self.equations.items() if e.node in nodes}
        summaries = {name: x for name, x in self.summaries.items() if name in nodes}
        return replace(self, nodes=nodes, equations=equations, summaries=summaries)

    # Parameters.

    @property
    def sites(self) -> dict[str, Site]:
        """The parameters of all the equations."""
        return {name: site for e in self.equations.values() for name, site in e.sites.items()}

    @property
    def copula_site(self) -> str:
        """The name of the states' correlations, among the parameters."""
        return apart("copula", {*self.nodes, *self.equations, *self.sites})

    def correlations_from(self, given: Tensor, draws: int = -1) -> Tensor:
        """The user's value of the `copula_site`, checked and laid out as a `Copula` has it.

        The user lists the states as the schema does.
        """
        listed = self.schema.states
        shape = 2, self.schema.worlds, len(listed), len(listed)
        with suppress(RuntimeError):  # Another shape.
            matrices = given.double().reshape(draws, *given.shape[-4:]).expand(-1, *shape)
            if given.shape[-2:] == shape[2:] and corr_matrix.check(matrices).all():
                order = [listed.index(state) for state in self.states]
                return matrices[..., order, :][..., order]
        raise ModelError(
            f"The site {self.copula_site!r} needs correlation matrices with the shape {shape}: "
            "(first or later step, world, state, state). The first two axes may have length one."
        )


@dataclass(frozen=True)
class Draws:
    """A model with one or more values of its parameters, such as draws from their posterior."""

    model: Model
    parameters: Mapping[str, Tensor]
    """By site: (draw, ...)."""
    shares: np.ndarray
    """The population's share of each group: (draw, world)."""
    copula: Copula
    exceptions: np.ndarray | None = None
    """The behaviour policy's probability of an action where it is barred: (draw, world, action)."""

    def __len__(self) -> int:
        return len(self.shares)

    def take(self, positions: np.ndarray | slice) -> Draws:
        """The draws at these positions."""
        return Draws(
            self.model,
            {site: values[positions] for site, values in self.parameters.items()},
            self.shares[positions],
            self.copula.take(positions),
            None if self.exceptions is None else self.exceptions[positions],
        )

    def without_default_behaviour(self) -> Draws:
        """The draws with only the equations of the `likelihood`, and the nodes that those read."""
        model = replace(self.model, equations={e.name: e for e in self.model.likelihood}).trimmed()
        parameters = {site: self.parameters[site] for site in model.sites}
        return replace(self, model=model, parameters=parameters)
