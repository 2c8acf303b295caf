"""A layered layout of a DAG (Sugiyama et al. 1981): causes on the left, effects on the right.

The layouts of networkx place nodes alone, so an edge that skips a column may run through a node.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import networkx as nx
import numpy as np

Edge = tuple[str, str]
Point = tuple[int, float]
_LANE = 0.28
"""The height that an edge takes as it passes a column. A node takes 1."""


def layout(
    dag: nx.DiGraph, rank: Callable[[str], Any]
) -> tuple[dict[str, Point], dict[Edge, list[Point]]]:
    """Each node's column and height, and the points that each edge passes on its way.

    `rank` orders the nodes of a column where that costs no crossings.
    """
    order = list(nx.lexicographical_topological_sort(dag))
    column: dict[Any, int] = {}
    for node in order:
        column[node] = max((column[parent] + 1 for parent in dag.predecessors(node)), default=0)
    for node in order:
        if not dag.in_degree(node) and dag.out_degree(node):
            column[node] = min(column[child] for child in dag.successors(node)) - 1
    # An edge gets a place of its own in each column that it skips, so it never crosses a node.
    nodes, chains, joined = sorted(dag, key=rank), {}, nx.DiGraph()
    joined.add_nodes_from(nodes)
    for cause in nodes:
        for effect in sorted(dag.successors(cause)):
            lanes = [(cause, effect, k) for k in range(column[cause] + 1, column[effect])]
            column |= {lane: lane[2] for lane in lanes}
            chains[cause, effect] = [cause, *lanes, effect]
            nx.add_path(joined, chains[cause, effect])
    columns = [[n for n in joined if column[n] == k] for k in range(max(column.values()) + 1)]
    height = _untangled(joined, columns)
    places = {node: (column[node], height[node]) for node in joined}
    routes = {edge: [places[stop] for stop in chain] for edge, chain in chains.items()}
    return {node: places[node] for node in nodes}, routes


def _stacked(column: list[Any]) -> dict[Any, float]:
    sizes = np.array([1.0 if isinstance(node, str) else _LANE for node in column])
    return dict(zip(column, (sizes.sum() / 2 - sizes.cumsum() + sizes / 2).tolist(), strict=True))


def _crossings(joined: nx.DiGraph, columns: list[list[Any]], height: dict[Any, float]) -> int:
    total = 0
    for column, _ in pairwise(columns):
        ends = np.array([(height[a], height[b]) for a, b in joined.out_edges(column)])
        left, right = ends.reshape(-1, 2).T
        total += int(((left[:, None] < left) & (right[:, None] > right)).sum())
    return total


def _untangled(joined: nx.DiGraph, columns: list[list[Any]]) -> dict[Any, float]:
    """Sweep back and forth, moving each node towards its neighbours, and keep the best."""
    height = {node: y for column in columns for node, y in _stacked(column).items()}
    tried = []
    for sweep in range(7):
        neighbours = joined.successors if sweep % 2 else joined.predecessors
        for column in columns[::-1] if sweep % 2 else columns:
            pull = {
                node: round(np.mean([height[n] for n in neighbours(node)] or [height[node]]), 9)
                for node in column
            }
            column.sort(key=pull.__getitem__, reverse=True)
            height |= _stacked(column)
        tried.append(dict(height))
    return min(tried, key=lambda one: _crossings(joined, columns, one))
