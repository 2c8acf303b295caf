"""The causal graph, the role of each node, and what makes a graph usable."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import networkx as nx

from causalrl.data import Schema
from causalrl.errors import ModelError, listing

TIME = "time"
PREVIOUS = "_prev"


@dataclass(frozen=True)
class Graph:
    """A DAG over one step, in which `x_prev` is `x` one step earlier."""

    dag: nx.DiGraph
    sensitive: tuple[str, ...]
    action: str | None = None
    reward: str | None = None
    terminal: str | None = None
    latent: tuple[str, ...] = ()
    permitted: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.dag, nx.DiGraph):
            raise ModelError(
                "The graph must be a networkx.DiGraph, with edges from cause to effect."
            )
        if odd := [node for node in self.dag if not isinstance(node, str)]:
            raise ModelError(f"Nodes are named by text, as columns are; {listing(odd)} is not.")
        if not nx.is_directed_acyclic_graph(self.dag):
            cycle = [cause for cause, _ in nx.find_cycle(self.dag)]
            raise ModelError(
                f"The graph has a cycle: {' -> '.join([*cycle, cycle[0]])}. For an effect that "
                f"takes a step, use the earlier value as the cause, such as '{cycle[0]}_prev'."
            )
        if not self.sensitive:
            raise ModelError("Name at least one sensitive attribute.")
        for node in [*self.sensitive, *self.latent, self.reward, self.terminal]:
            if node is not None and node not in self.dag:
                raise ModelError(
                    f"{node!r} is not in the graph, which has {listing(self.dag, 30)}."
                )
        for node in self.dag:
            given = node in self.sensitive or node == TIME or node.endswith(PREVIOUS)
            if given and self.parents(node):
                raise ModelError(
                    f"{node!r} cannot have a parent, but {listing(self.parents(node))} points to "
                    "it. Sensitive attributes, time and earlier values are given; remove the edge."
                )
        if taken := [n for n in self.latent if n in self.sensitive or n.endswith(PREVIOUS)]:
            raise ModelError(f"{listing(taken)} is given, so it cannot be declared latent.")
        if self.action in self.dag and (
            hidden := [node for node in self.parents(str(self.action)) if node in self.latent]
        ):
            raise ModelError(
                f"The latent trait {listing(hidden)} cannot cause the action {self.action!r}: "
                "actions are taken to depend only on what was recorded. To see what a hidden cause "
                "could do, remove the edge and use the audit's confounding_sensitivity."
            )
        for edge in self.permitted:
            if len(edge) != 2 or not self.dag.has_edge(*edge):
                raise ModelError(f"The permitted edge {edge!r} is not an edge of the graph.")

    def parents(self, node: str) -> tuple[str, ...]:
        return tuple(sorted(self.dag.predecessors(node)))

    def ordered(self, nodes: Iterable[str | None]) -> tuple[str, ...]:
        """The nodes, causes first, in an order that does not depend on how the graph was typed."""
        wanted = set(nodes)
        return tuple(n for n in nx.lexicographical_topological_sort(self.dag) if n in wanted)

    def check(self, schema: Schema) -> None:
        """Refuse a graph that does not describe these columns."""
        self._check_roles(schema)
        baseline = {*schema.sensitive, *schema.covariates, *self.latent}
        carried = {name + PREVIOUS for name in (*schema.states, schema.action) if name}
        now = {*baseline, *carried, *schema.states, TIME}
        known = now | {name for name in (schema.action, schema.reward, schema.terminal) if name}
        for node in self.dag:
            if (
                node.removesuffix(PREVIOUS) in {schema.reward, schema.terminal}
                and node not in known
            ):
                raise ModelError(
                    f"{node!r} cannot be a cause: a policy never reads rewards, so it could not "
                    "follow this edge. Record that outcome as a state."
                )
            if node not in known:
                raise ModelError(
                    f"The node {node!r} has no column. The data offer "
                    f"{listing(sorted(known), 30)}. "
                    f"Rename it, or declare a trait that nobody measured with latent=[{node!r}]."
                )
        for cause, effect in self.dag.edges:
            if effect in baseline and cause not in baseline:
                raise ModelError(
                    f"{effect!r} is fixed at baseline, so {cause!r}, which changes, cannot "
                    "cause it."
                )
            if effect in (*schema.states, schema.action) and cause not in now:
                hint = f" Use '{cause}_prev'." if cause == schema.action else ""
                raise ModelError(f"{cause!r} comes after {effect!r}, so cannot cause it.{hint}")

    def _check_roles(self, schema: Schema) -> None:
        if set(self.sensitive) != set(schema.sensitive):
            raise ModelError(
                f"The model's sensitive attributes are {listing(self.sensitive)} but the data's "
                f"are {listing(schema.sensitive)}. Name the same in both."
            )
        for role in ("action", "reward", "terminal"):
            ours, theirs = getattr(self, role), getattr(schema, role)
            if ours != theirs and (ours is not None or role == "terminal"):
                raise ModelError(
                    f"The model has {role}={ours!r} but the data have {role}={theirs!r}. "
                    "Name the same in both."
                )
        if absent := [state for state in schema.states if state not in self.dag]:
            raise ModelError(
                f"The state {listing(absent)} is not in the graph, so it has no counterfactual. "
                "Add it to the graph, or leave it out of `states`."
            )
        if seen := [node for node in self.latent if node in schema.columns]:
            raise ModelError(f"{listing(seen)} is declared latent but has a column.")
        _check_names(schema)

    def to_dict(self) -> dict[str, Any]:
        return {
            "nodes": sorted(self.dag),
            "edges": sorted(map(list, self.dag.edges)),
            "sensitive": sorted(self.sensitive),
            "action": self.action,
            "reward": self.reward,
            "terminal": self.terminal,
            "latent": sorted(self.latent),
            "permitted": sorted(map(list, self.permitted)),
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Graph:
        dag = nx.DiGraph(map(tuple, saved["edges"]))
        dag.add_nodes_from(saved["nodes"])
        roles = (saved[role] for role in ("action", "reward", "terminal"))
        permitted = tuple((cause, effect) for cause, effect in saved["permitted"])
        action, reward, terminal = roles
        sensitive, latent = tuple(saved["sensitive"]), tuple(saved["latent"])
        return cls(dag, sensitive, action, reward, terminal, latent, permitted)


def _check_names(schema: Schema) -> None:
    if taken := [name for name in schema.columns if name == TIME or name.endswith(PREVIOUS)]:
        raise ModelError(
            f"Rename the column {listing(taken)}: in a graph, 'time' is the clock and a name "
            "that ends in '_prev' is an earlier value."
        )


def standard_dag(schema: Schema, steps: int) -> nx.DiGraph:
    """Every state depends on the whole step before, and every outcome on the whole step."""
    _check_names(schema)
    baseline = [*schema.sensitive, *schema.covariates]
    now = [name for name in (*schema.states, schema.action) if name]
    clock = [TIME] if steps > 2 else []
    before = [name + PREVIOUS for name in now] if steps > 1 else []
    outcomes = [n for n in (schema.reward, schema.terminal) if n and n not in schema.states]
    dag = nx.DiGraph([(c, state) for state in schema.states for c in baseline + before + clock])
    dag.add_edges_from((c, outcome) for outcome in outcomes for c in baseline + now + clock)
    return dag
