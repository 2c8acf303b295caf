"""A plot as inline SVG: the same bytes every time, with real text, and without pyplot."""

import io
import threading
import warnings
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree

from markupsafe import Markup
from matplotlib import style
from matplotlib.backends.backend_svg import FigureCanvasSVG, RendererSVG
from matplotlib.colors import to_hex

from causalrl.report.plots.canvas import Sheet

_DRAWING = threading.Lock()
"""Matplotlib's style is global, so the user's is set aside for one plot at a time."""


class _Renderer(RendererSVG):
    """Writes text as text, so that a reader can search it, and a browser can show any script.

    Matplotlib offers this only through its global settings. No plot has mathematical text.
    """

    def draw_text(
        self, gc: Any, x: float, y: float, s: str, prop: Any, angle: float, *_: Any, **__: Any
    ) -> None:
        attributes = {
            "transform": f"translate({x:.2f} {y:.2f}) rotate({-angle:g})",
            "font-size": f"{prop.get_size_in_points():g}",
            "fill": to_hex(gc.get_rgb()),
            # The reader's font may differ from the one that the layout was measured with.
            "textLength": f"{self.get_text_width_height_descent(s, prop, False)[0]:.2f}",
            "lengthAdjust": "spacingAndGlyphs",
        }
        self.writer.element("text", s, attrib=attributes)


def inline(draw: Callable[..., Any], key: str, description: str) -> Markup:
    """What `draw(ax=...)` plots. `key` keeps its ids apart from those of the page's other plots."""
    # With a salt, ids are digests of it and of what they name. Without one they are random.
    with _DRAWING, style.context(["default", {"svg.hashsalt": key}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Sheet(dpi=72, layout="constrained")
        FigureCanvasSVG(figure)
        draw(ax=figure.add_subplot())
        width, height = figure.bbox.size
        text = io.StringIO()
        renderer = _Renderer(width, height, text)
        figure.draw(renderer)
        renderer.finalize()
    root = ElementTree.fromstring(text.getvalue())
    _tidy(root)
    root.attrib = {
        "viewBox": f"0 0 {width:.1f} {height:.1f}",
        "style": f"--width:{width:.0f}px",
        "role": "img",
        "aria-label": description,
    }
    return Markup(ElementTree.tostring(root, "unicode"))


def _tidy(element: ElementTree.Element) -> None:
    """Drop the date, the style sheet, the namespaces, the groups' ids and needless white space."""
    element.tag = element.tag.rpartition("}")[2]
    element.tail = None
    if element.tag != "text":
        element.text = None
    element.attrib = {
        name.rpartition("}")[2]: " ".join(value.split())
        for name, value in element.items()
        if (element.tag, name) != ("g", "id")
    }
    for child in list(element):
        _tidy(child)
        if child.tag in ("metadata", "style"):
            element.remove(child)
