"""The drawing of a causal graph."""

from itertools import chain
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch, Patch
from matplotlib.path import Path

from causalrl.data.schema import TIME
from causalrl.model.graph import Graph
from causalrl.model.nodes import Parent
from causalrl.report.plots.canvas import (
    COLOURS,
    GREY,
    LITERAL,
    RED,
    SMALL,
    WIDTH,
    Chart,
    Style,
    label,
    require,
)
from causalrl.report.plots.layout import Point, layout

_ROLES: dict[str, Style] = {
    "sensitive": {"fc": "#fbd9c0", "ec": RED, "lw": 2.2},
    "latent": {"fc": "white", "ec": "#333333", "lw": 1.2, "ls": "--"},
    "state or covariate": {"fc": "#d6eaf8", "ec": COLOURS[0], "lw": 1.0},
    "time or earlier value": {"fc": "#f1f2f4", "ec": "#c3c7cd", "lw": 0.8},
    "action": {"fc": "#fdf3b3", "ec": "#333333", "lw": 1.2},
    "outcome": {"fc": "#00694d", "ec": "#00694d", "lw": 1.0},
}
"""The style of each kind of node. Outlines differ too, so that they stay apart in grey print."""
_EDGES: dict[str, Style] = {
    "": {"color": GREY, "lw": 0.7, "alpha": 0.7, "zorder": 1},
    "effect of the attribute": {"color": RED, "lw": 1.3, "zorder": 2},
    "permitted edge": {"color": COLOURS[2], "lw": 1.6, "ls": (0, (3, 1.5)), "zorder": 2},
}
"""The style of each kind of edge."""

# In inches, which are also the data's units.
_ROW = 0.46
"""The height of a node's place in its column."""
_LETTER = 0.074
"""The width of a letter of a node's name."""
_LINE = 0.15
"""The height of a line of a node's name."""


def _role(graph: Graph, node: str) -> str:
    """A node's kind, among the `_ROLES`."""
    if node in graph.sensitive:
        return "sensitive"
    if node in graph.latent:
        return "latent"
    if node in (graph.action, *graph.treatments):
        return "action"
    if node in (graph.reward, graph.terminal):
        return "outcome"
    if node == TIME or (Parent.named(node).lag and not graph.parents(node)):
        return "time or earlier value"
    return "state or covariate"


def _curve(stops: list[Point], lefts: np.ndarray, rights: np.ndarray, arrival: float) -> Path:
    """An edge's path: level through each column, and an S between columns.

    `lefts` and `rights` are the columns' sides, and `arrival` raises the arrow's head.
    """
    column, y = stops[0]
    points = [(rights[column], y * _ROW)]
    for column, y in stops[1:]:
        start, before = points[-1]
        y *= _ROW
        bend = lefts[column]
        end = rights[column]
        if column == stops[-1][0]:
            y += arrival
            end = bend
            bend -= 0.1
        middle = (start + bend) / 2
        points += [(middle, before), (middle, y), (bend, y), (end, y)]
    return Path(points, [Path.MOVETO] + ([Path.CURVE4] * 3 + [Path.LINETO]) * (len(stops) - 1))


def dag(graph: Any, ax: Axes | None = None) -> Axes:
    """The causal graph of an SCM, with causes on the left and each node coloured by its role."""
    # An SCM belongs to a later layer, so it is known by what it holds.
    graph = getattr(getattr(graph, "_spec", None), "graph", graph)
    require(graph, Graph, "a causalrl.SCM")
    roles = {node: _role(graph, node) for node in graph.dag}
    places, routes = layout(graph.dag, lambda node: (list(_ROLES).index(roles[node]), node))
    names = {node: label(node, 20) for node in places}
    widths = np.zeros(max(places.values())[0] + 1)
    for node, (column, _) in places.items():
        letters = max(map(len, names[node].split("\n")))
        widths[column] = max(widths[column], 0.22 + _LETTER * letters)
    gap = 1.1 if len(widths) <= 3 and len(routes) > 16 else 0.6
    rights = (widths + gap).cumsum() - gap
    lefts = rights - widths
    highest = max(abs(y) for _, y in chain(places.values(), *routes.values()))
    reach = (highest + 0.55) * _ROW
    chart = Chart(ax, 2 * reach + 0.8, max(rights[-1] + 0.25, WIDTH))
    ax = chart.ax

    for node, (column, y) in places.items():
        role = roles[node]
        y *= _ROW
        width = widths[column]
        height = 0.1 + _LINE * (names[node].count("\n") + 1)
        corner = lefts[column], y - height / 2
        shape = "round,pad=0,rounding_size=" + ("0.01" if role == "action" else "0.08")
        ax.add_patch(FancyBboxPatch(corner, width, height, shape, zorder=3, **_ROLES[role]))
        ink = "white" if role == "outcome" else "#111111"
        x = lefts[column] + width / 2
        ax.text(x, y, names[node], ha="center", va="center", size=SMALL, c=ink, zorder=4, **LITERAL)
    kinds = set(roles.values())
    for edge, stops in routes.items():
        cause, effect = edge
        kind = "effect of the attribute" if cause in graph.sensitive else ""
        if edge in graph.permitted:
            kind = "permitted edge"
        kinds.add(kind)
        # Arrows reach a node side by side, in the order that they come from.
        rivals = sorted(graph.dag.in_edges(effect), key=lambda other: routes[other][-2][1])
        arrival = (rivals.index(edge) - (len(rivals) - 1) / 2) * min(0.06, 0.17 / len(rivals))
        path = _curve(stops, lefts, rights, arrival)
        ax.add_patch(FancyArrowPatch(path=path, arrowstyle="-|>", mutation_scale=8, **_EDGES[kind]))

    for kind, style in (_ROLES | _EDGES).items():
        if kind and kind in kinds:
            chart.keys[Patch(**style) if kind in _ROLES else Line2D([], [], **style)] = kind
    margin = max(0.05, (WIDTH - 0.15 - rights[-1]) / 2)
    ax.set(xlim=(-margin, rights[-1] + margin), ylim=(-reach, reach))
    ax.set_axis_off()
    return chart.finish()
