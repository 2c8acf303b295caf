"""Vectors, as several nodes of one number each.

A joint mechanism gives several columns. A latent vector `own` becomes the nodes `own[0]`, `own[1]`
and so on, with a joint mechanism, and a function that asks for `own` gets them stacked again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import networkx as nx
import torch
from torch import Tensor

from causalrl.data import Schema
from causalrl.errors import ModelError, listing
from causalrl.model.equation import EXAMPLE_ROWS
from causalrl.model.graph import Graph, Names, lagged
from causalrl.model.handlers import Parameters, seeded, unvalidated
from causalrl.model.mechanism import Mechanism, Member, PyroFunction, as_mechanism, members
from causalrl.model.nodes import Parent
from causalrl.model.specification import Specification
from causalrl.model.weights import substituting


@dataclass(frozen=True)
class _Stacked(Mechanism):
    """A function that takes some of its parents as vectors: (row, coordinate)."""

    function: PyroFunction
    vectors: Mapping[str, Names]
    """The coordinates of each parent that is a vector."""

    def reads(self, parents: Sequence[str]) -> Names:
        wholes = {part: name for name, parts in self.vectors.items() for part in parts}
        read = as_mechanism(self.function).reads([wholes.get(x, x) for x in parents])
        return tuple(parent for parent in parents if wholes.get(parent, parent) in read)

    def __call__(self, /, **parents: Tensor) -> Any:
        for name, parts in self.vectors.items():
            if parts[0] in parents:
                coordinates = torch.broadcast_tensors(*map(parents.pop, parts))
                parents[name] = torch.stack(coordinates, -1)
        return self.function(**parents)

    def describe(self) -> str:
        return f"{getattr(self.function, '__name__', 'a function')}, of {', '.join(self.vectors)}"


def _length(
    function: PyroFunction, parents: Names, schema: Schema, lengths: Mapping[str, int]
) -> int:
    """How many numbers a latent node's mechanism gives, given the `lengths` of earlier ones."""
    example = {}
    for name in as_mechanism(function).reads(parents):
        node = Parent.named(name).node
        shape = (EXAMPLE_ROWS, lengths[node]) if lengths.get(node, 1) > 1 else (EXAMPLE_ROWS,)
        labelled = node in schema.columns and schema.columns[node].levels
        example[name] = torch.zeros(shape).long() if labelled else torch.ones(shape).double()
    # Whether a latent parent has labels is not known yet, so both types are tried.
    indices = {name: x.long() for name, x in example.items() if name in lengths}
    for given in example, example | indices:
        try:
            with seeded(0), unvalidated(), Parameters("", {}), substituting():
                return function(**given).event_shape.numel()
        except Exception:  # Tracing will say what is wrong with it.
            continue
    return 1


def _latent_vectors(spec: Specification, schema: Schema) -> dict[str, Names]:
    """The coordinates of each latent node that is a vector, as its first step's mechanism says."""
    graph = spec.graph
    lengths: dict[str, int] = {}
    for node in graph.ordered(graph.latent):
        written = {when: x for (name, when), x in spec.mechanisms.items() if name == node}
        first = next((x for when, x in written.items() if when), written.get(None))
        alone = first is not None and not isinstance(first, Member)
        parents = tuple(x for x in graph.parents(node) if Parent.named(x).node != node)
        lengths[node] = _length(first, parents, schema, lengths) if first and alone else 1
    return {
        node: tuple(f"{node}[{k}]" for k in range(length))
        for node, length in lengths.items()
        if length > 1
    }


def _split(graph: Graph, parts: Mapping[str, Names]) -> Graph:
    """The graph with some nodes replaced by their `parts`, which inherit their edges."""

    def edges(pairs: Any) -> list:
        return [x for pair in pairs for x in product(*(parts.get(end, [end]) for end in pair))]

    dag = nx.DiGraph(edges(graph.dag.edges))
    dag.add_nodes_from(part for node in graph.dag for part in parts.get(node, [node]))
    return replace(
        graph,
        dag=dag,
        latent=tuple(part for node in graph.latent for part in parts.get(node, [node])),
        permitted=tuple(edges(graph.permitted)),
        stages={part: x for node, x in graph.stages.items() for part in parts.get(node, [node])},
    )


def in_scalars(spec: Specification, schema: Schema) -> Specification:
    """The specification with a node for each coordinate of its latent vectors."""
    vectors = _latent_vectors(spec, schema)
    if not vectors:
        return spec
    graph = spec.graph
    parts = {
        name: tuple(lagged(part, lag) for part in vectors[node])
        for name in graph.dag
        for node, lag in [Parent.named(name)]
        if node in vectors
    }
    taken = [part for names in parts.values() for part in names if part in graph.dag]
    if taken:
        raise ModelError(f"Rename {listing(taken)}, which is also a coordinate of a latent vector.")

    def stacked(function: PyroFunction) -> PyroFunction:
        if isinstance(function, Member):
            return replace(function, function=stacked(function.function))
        read = as_mechanism(function).reads(tuple(parts))
        # One that adapts to the data sees each coordinate as a parent, as the default does.
        if not read or type(as_mechanism(function)).adapt is not Mechanism.adapt:
            return function
        return _Stacked(function, {name: parts[name] for name in read})

    mechanisms: dict = {}
    for (node, when), function in spec.mechanisms.items():
        whole = stacked(function)
        each = members(whole, vectors[node], node) if node in vectors else {node: whole}
        mechanisms |= {(name, when): x for name, x in each.items()}
    return replace(spec, graph=_split(graph, parts), mechanisms=mechanisms)
