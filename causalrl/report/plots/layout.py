"""A layered layout of a DAG (Sugiyama et al. 1981): causes on the left, effects on the right.

The layouts of networkx place nodes alone, so an edge that skips a column may run through a node.
"""

from collections.abc import Callable
from typing import Any

import networkx as nx
import numpy as np

Point = tuple[int, float]
"""A column and a height."""

_SWEEPS = 7
"""The passes over the columns in search of fewer crossings."""
_LANE = 0.28
"""The height that an edge takes as it passes a column. A node takes 1."""


def layout(
    dag: nx.DiGraph, rank: Callable[[str], Any]
) -> tuple[dict[str, Point], dict[tuple, list[Point]]]:
    """Each node's column and height, and the points that each edge (cause, effect) passes.

    `rank` orders the nodes of a column where that costs no crossings.
    """
    column: dict[Any, int] = {}
    for k, generation in enumerate(nx.topological_generations(dag)):
        column |= dict.fromkeys(generation, k)
    nodes = sorted(dag, key=rank)
    # An edge gets a place of its own in each column that it skips, so it never crosses a node.
    joined = nx.empty_graph(nodes, nx.DiGraph)
    chains = {}
    for cause in nodes:
        effects = sorted(dag[cause])
        if not column[cause]:  # A root stands just before its first effect.
            column[cause] = min(map(column.__getitem__, effects), default=1) - 1
        for effect in effects:
            lanes = {(cause, effect, k): k for k in range(column[cause] + 1, column[effect])}
            column |= lanes
            chains[cause, effect] = [cause, *lanes, effect]
            nx.add_path(joined, chains[cause, effect])
    columns = [
        [stop for stop in joined if column[stop] == k] for k in range(max(column.values()) + 1)
    ]
    height = _untangled(joined, columns)
    places = {node: (column[node], height[node]) for node in nodes}
    routes = {edge: [(column[x], height[x]) for x in chain] for edge, chain in chains.items()}
    return places, routes


def _untangled(joined: nx.DiGraph, columns: list[list[Any]]) -> dict[Any, float]:
    """The heights of the nodes and lanes, by the barycentre heuristic.

    It sweeps back and forth, orders each column by its neighbours' mean heights, and keeps the
    sweep with the fewest crossings.
    """
    height: dict[Any, float] = {}

    def stack(column: list[Any]) -> None:
        sizes = np.array([1.0 if isinstance(stop, str) else _LANE for stop in column])
        height.update(zip(column, sizes.sum() / 2 - sizes.cumsum() + sizes / 2, strict=True))

    def barycentre(stop: Any) -> Any:
        return round(np.mean([height[other] for other in neighbours[stop] or [stop]]), 9)

    for column in columns:
        stack(column)
    tried: dict[int, dict[Any, float]] = {}
    for sweep in range(_SWEEPS):
        neighbours = joined.succ if sweep % 2 else joined.pred
        for column in columns[::-1] if sweep % 2 else columns:
            column.sort(key=barycentre, reverse=True)
            stack(column)
        crossings = 0
        for column in columns:
            ends = [(height[start], height[end]) for start, end in joined.out_edges(column)]
            left, right = np.reshape(ends, (-1, 2)).T
            crossings += np.sum((left[:, None] < left) & (right[:, None] > right))
        tried.setdefault(crossings, height.copy())
    return tried[min(tried)]
