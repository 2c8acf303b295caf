"""The drawing of a causal graph."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch, Patch
from matplotlib.path import Path

from causalrl.data.schema import TIME
from causalrl.errors import CausalRLError
from causalrl.model.graph import Graph
from causalrl.model.nodes import Parent
from causalrl.report.plots import canvas
from causalrl.report.plots.canvas import COLOURS, GREY, LITERAL, RED, SMALL, label
from causalrl.report.plots.layout import Point, layout

# The outline differs with the fill, so that roles stay apart in grey print.
_ROLES: dict[str, dict[str, Any]] = {
    "sensitive": {"fc": "#fbd9c0", "ec": RED, "lw": 2.2},
    "latent": {"fc": "white", "ec": "#333333", "lw": 1.2, "ls": "--"},
    "state or covariate": {"fc": "#d6eaf8", "ec": COLOURS[0], "lw": 1.0},
    "time or earlier value": {"fc": "#f1f2f4", "ec": "#c3c7cd", "lw": 0.8},
    "action": {"fc": "#fdf3b3", "ec": "#333333", "lw": 1.2},
    "outcome": {"fc": "#00694d", "ec": "#00694d", "lw": 1.0},
}
_EDGES: dict[str, dict[str, Any]] = {
    "": {"color": GREY, "lw": 0.7, "alpha": 0.7, "zorder": 1},
    "effect of the attribute": {"color": RED, "lw": 1.3, "zorder": 2},
    "permitted edge": {"color": COLOURS[2], "lw": 1.6, "ls": (0, (3, 1.5)), "zorder": 2},
}
_ROW, _LETTER, _LINE = 0.46, 0.074, 0.15
"""Inches, which are also the data's units."""


def _role(graph: Graph, node: str) -> str:
    if node in graph.sensitive:
        return "sensitive"
    if node in graph.latent:
        return "latent"
    if node == graph.action:
        return "action"
    if node in (graph.reward, graph.terminal):
        return "outcome"
    earlier = node == TIME or (Parent.named(node).lag and not graph.parents(node))
    return "time or earlier value" if earlier else "state or covariate"


def _kind(graph: Graph, edge: tuple[str, str]) -> str:
    if edge in graph.permitted:
        return "permitted edge"
    return "effect of the attribute" if edge[0] in graph.sensitive else ""


def _curve(stops: list[Point], centres: np.ndarray, widths: np.ndarray, arrival: float) -> Path:
    """Level through each column, and an S between columns. `arrival` shifts the arrow's head."""
    points = [(centres[stops[0][0]] + widths[stops[0][0]] / 2, stops[0][1] * _ROW)]
    codes = [Path.MOVETO]
    for (_, before), (column, height) in pairwise(stops):
        last, start = column == stops[-1][0], points[-1][0]
        edge, y = centres[column] - widths[column] / 2, height * _ROW + arrival * last
        end = edge - 0.1 * last
        middle = (start + end) / 2
        points += [(middle, before * _ROW), (middle, y), (end, y)]
        points.append((edge if last else edge + widths[column], y))
        codes += [Path.CURVE4] * 3 + [Path.LINETO]
    return Path(points, codes)


def dag(graph: Any, ax: Axes | None = None) -> Axes:
    """The causal graph of an SCM, with causes on the left and each node coloured by its role."""
    # An SCM belongs to a later layer, so it is known by what it holds.
    graph = getattr(getattr(graph, "_spec", None), "graph", graph)
    if not isinstance(graph, Graph):
        raise CausalRLError(f"This plot takes a causalrl.SCM, not a {type(graph).__name__}.")
    roles = {node: _role(graph, node) for node in graph.dag}
    places, routes = layout(graph.dag, lambda node: (list(_ROLES).index(roles[node]), node))
    names = {node: label(node, 20) for node in places}
    widths = np.zeros(max(column for column, _ in places.values()) + 1)
    for node, (column, _) in places.items():
        letters = max(map(len, names[node].split("\n")))
        widths[column] = max(widths[column], 0.22 + _LETTER * letters)
    gap = 1.1 if len(widths) <= 3 and len(routes) > 16 else 0.6
    centres = (widths + gap).cumsum() - gap - widths / 2
    heights = [y for stops in [*routes.values(), places.values()] for _, y in stops]
    width, reach = widths.sum() + gap * (len(widths) - 1), (max(map(abs, heights)) + 0.55) * _ROW
    ax = canvas.axes(ax, 2 * reach + 0.8, max(width + 0.25, canvas.WIDTH))

    for node, (column, y) in places.items():
        tall = 0.1 + _LINE * (names[node].count("\n") + 1)
        corner = (centres[column] - widths[column] / 2, y * _ROW - tall / 2)
        shape = f"round,pad=0,rounding_size={0.01 if roles[node] == 'action' else 0.08}"
        ax.add_patch(
            FancyBboxPatch(corner, widths[column], tall, shape, zorder=3, **_ROLES[roles[node]])
        )
        ink = "white" if roles[node] == "outcome" else "#111111"
        text = {"ha": "center", "va": "center", "fontsize": SMALL, "color": ink, **LITERAL}
        ax.text(centres[column], y * _ROW, names[node], zorder=4, **text)
    for edge, stops in routes.items():
        # Arrows reach a node side by side, in the order that they come from.
        rivals = sorted(graph.dag.in_edges(edge[1]), key=lambda other: routes[other][-2][1])
        arrival = (rivals.index(edge) - (len(rivals) - 1) / 2) * min(0.06, 0.17 / len(rivals))
        path, style = _curve(stops, centres, widths, arrival), _EDGES[_kind(graph, edge)]
        ax.add_patch(FancyArrowPatch(path=path, arrowstyle="-|>", mutation_scale=8, **style))

    kinds = {_kind(graph, edge) for edge in routes}
    entries: list[tuple[Artist, str]] = [
        (Patch(**style), role) for role, style in _ROLES.items() if role in roles.values()
    ]
    entries += [(Line2D([], [], **_EDGES[kind]), kind) for kind in _EDGES if kind and kind in kinds]
    canvas.legend(ax, entries)
    margin = max(0.05, (canvas.WIDTH - 0.15 - width) / 2)
    ax.set(xlim=(-margin, width + margin), ylim=(-reach, reach))
    ax.set_axis_off()
    return ax
