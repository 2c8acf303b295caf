"""The causal graph as the user draws it, and what makes one usable before any data are seen."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import networkx as nx

from causalrl.data import Schema
from causalrl.data.schema import PREVIOUS, STAGE, TIME
from causalrl.errors import ModelError, listing

Names = tuple[str, ...]
"""The names of some nodes, in order."""

DROPOUT = "dropout"
"""The node that is 1 if follow-up stops after a step, without an ending."""


@dataclass(frozen=True)
class Graph:
    """A DAG over one step, in which `x_prev` is `x` one step earlier and `x_prev2` two."""

    dag: nx.DiGraph
    sensitive: Names
    action: str | None = None
    reward: str | None = None
    terminal: str | None = None
    latent: Names = ()
    permitted: tuple[tuple[str, str], ...] = ()
    """The edges along which every world passes on the factual value: a path-specific effect."""
    stages: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The only steps at which these nodes exist."""
    treatments: Names = ()
    """The nodes that make up the `action`, if it is several treatments."""

    def __post_init__(self) -> None:
        """Refuse a graph that is no DAG, or whose edges go against its nodes' roles."""
        dag = self.dag
        if not isinstance(dag, nx.DiGraph):
            raise ModelError(
                "The graph must be a networkx.DiGraph, with edges from cause to effect."
            )
        odd = [node for node in dag if not isinstance(node, str)]
        if odd:
            raise ModelError(f"Nodes are named by text, as columns are; {listing(odd)} is not.")
        if not nx.is_directed_acyclic_graph(dag):
            cycle = [cause for cause, _ in nx.find_cycle(dag)]
            raise ModelError(
                f"The graph has a cycle: {' -> '.join([*cycle, cycle[0]])}. For an effect that "
                f"takes a step, use the earlier value as the cause, such as '{cycle[0]}_prev'."
            )
        if not self.sensitive:
            raise ModelError("Name at least one sensitive attribute.")
        for node in [*self.sensitive, *self.latent, self.reward, self.terminal, *self.stages]:
            if node is not None and node not in dag:
                raise ModelError(f"{node!r} is not in the graph, which has {listing(dag, 30)}.")
        for node in dag:
            if node == TIME or node.endswith(PREVIOUS):
                self.refuse_parents(node)
        for node in self.confounders:
            if self.parents(node) or node in (*self.sensitive, *self.latent):
                raise _no_confounder(node)
        for name in self.latent:
            if name.endswith(PREVIOUS):
                raise ModelError(
                    f"{name!r} is an earlier value. Declare {name.removesuffix(PREVIOUS)!r} latent."
                )
        taken = [name for name in self.latent if name in self.sensitive]
        if taken:
            raise ModelError(f"{listing(taken)} is given, so it cannot be declared latent.")
        for edge in self.permitted:
            if len(edge) != 2 or not dag.has_edge(*edge):
                raise ModelError(f"The permitted edge {edge!r} is not an edge of the graph.")

    def parents(self, node: str | None) -> Names:
        """A node's direct causes, in sorted order. One that is not in the graph has none."""
        return tuple(sorted(self.dag.predecessors(node))) if node in self.dag else ()

    @property
    def confounders(self) -> Names:
        """The covariates that may go with the group, and that it does not cause."""
        return tuple(sorted({node for name in self.sensitive for node in self.parents(name)}))

    @property
    def has_dropout(self) -> bool:
        """Whether it says why people leave: by a node of that name that causes nothing, and has no
        other role."""
        if DROPOUT in (*self.sensitive, *self.latent, self.action, self.reward, self.terminal):
            return False
        return DROPOUT in self.dag and not self.dag.out_degree(DROPOUT)

    @property
    def reward_causes_ending(self) -> bool:
        """Whether an edge leads from the reward to the terminal node."""
        return self.reward in self.parents(self.terminal)

    def refuse_parents(self, node: str) -> None:
        """Refuse any edge into the clock or into an earlier value."""
        if self.parents(node):
            raise ModelError(
                f"{node!r} cannot have a parent, but {listing(self.parents(node))} points to "
                "it. Time and earlier values are given; remove the edge."
            )

    def ordered(self, nodes: Iterable[str | None], joints: Iterable[Names] = ()) -> Names:
        """The nodes, causes first, in an order that does not depend on how the graph was typed.

        The members of each of the `joints` keep their order, and come after the causes of any.
        """
        dag = nx.DiGraph(self.dag)
        for joint in joints:
            dag.add_edges_from((cause, joint[0]) for name in joint for cause in self.parents(name))
            nx.add_path(dag, joint)
            if not nx.is_directed_acyclic_graph(dag):
                raise ModelError(
                    f"{listing(joint)} have one mechanism, so none of them can cause another, and "
                    "they need one order at all steps. Remove the path between them, or write a "
                    "mechanism for each."
                )
        wanted = set(nodes)
        return tuple(n for n in nx.lexicographical_topological_sort(dag) if n in wanted)

    def check_roles(self, schema: Schema) -> None:
        """Refuse a graph that gives the columns other roles than the data do."""
        if set(self.sensitive) != set(schema.sensitive):
            raise ModelError(
                f"The model's sensitive attributes are {listing(self.sensitive)} but the data's "
                f"are {listing(schema.sensitive)}. Name the same in both."
            )
        for role in ("action", "reward", "terminal"):
            ours = getattr(self, role)
            theirs = getattr(schema, role)
            # A graph may leave out the action, the reward, or a terminal flag that reading made.
            optional = role != "terminal" or theirs in schema.made
            if ours != theirs and (ours or not optional):
                raise ModelError(
                    f"The model has {role}={ours!r} but the data have {role}={theirs!r}. "
                    "Name the same in both."
                )
        absent = [state for state in schema.states if state not in self.dag]
        if absent:
            raise ModelError(
                f"The state {listing(absent)} is not in the graph, so it has no counterfactual. "
                "Add it to the graph, or leave it out of `states`."
            )
        seen = [node for node in self.latent if node in schema.columns]
        if seen:
            raise ModelError(f"{listing(seen)} is declared latent but has a column.")
        for node in set(self.confounders) - set(schema.baseline):
            raise _no_confounder(node)
        check_names(schema)


def _no_confounder(name: str) -> ModelError:
    """The error for a cause of an attribute that cannot be a confounder."""
    return ModelError(
        f"{name!r} points to a sensitive attribute, and only a confounder may: a recorded "
        "covariate, or the site, with no causes of its own. Remove that edge, or those into it."
    )


def unmeasured(name: str) -> ModelError:
    """The error for a node that has earlier values, and neither a column nor a formula."""
    return ModelError(
        f"{name!r} has no column and yet has earlier values. If nobody measured it, pass "
        f"latent=[{name!r}]. If it is computed from other nodes, write its mechanism, which "
        "returns a tensor."
    )


def check_names(schema: Schema) -> None:
    """Refuse a column whose name means something else in a graph."""
    taken = [name for name in schema.columns if name in (TIME, STAGE) or name.endswith(PREVIOUS)]
    if taken:
        raise ModelError(
            f"Rename the column {listing(taken)}: in a graph, 'time' is the clock and a name "
            "that ends in '_prev' is an earlier value."
        )


def lagged(name: str, lag: int) -> str:
    """What a graph calls a node's value so many steps earlier: `x`, `x_prev`, `x_prev2`."""
    return f"{name}{PREVIOUS}{lag if lag > 1 else ''}" if lag else name
