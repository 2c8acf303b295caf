"""A plot as inline SVG: the same bytes every time, with real text, and without pyplot."""

from __future__ import annotations

import io
import re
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


class _Renderer(RendererSVG):
    """Writes text as text, so that a reader can search it, and a browser can show any script.

    Matplotlib offers this only through its global settings.
    """

    def draw_text(
        self,
        gc: Any,
        x: float,
        y: float,
        s: str,
        prop: Any,
        angle: float,
        ismath: Any = False,
        mtext: Any = None,
    ) -> None:
        if ismath:
            super().draw_text(gc, x, y, s, prop, angle, ismath, mtext)
            return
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
    # Matplotlib's style is global, so the user's is set aside while one plot is drawn.
    with _DRAWING, style.context("default"), warnings.catch_warnings():
        figure, text = Sheet(dpi=72, layout="constrained"), io.StringIO()
        FigureCanvasSVG(figure)
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        draw(ax=figure.add_subplot())
        width, height = figure.get_size_inches() * 72
        renderer = _Renderer(width, height, text)
        figure.draw(renderer)
        renderer.finalize()
    root = ElementTree.fromstring(text.getvalue())
    _tidy(root, key)
    root.attrib = {
        "viewBox": f"0 0 {width:.1f} {height:.1f}",
        "style": f"--width:{width:.0f}px",
        "role": "img",
        "aria-label": description,
    }
    return Markup(ElementTree.tostring(root, "unicode"))


def _tidy(root: ElementTree.Element, key: str) -> None:
    """Drop the date, the style sheet and the namespaces, and number the random ids."""
    ids: dict[str, str] = {}

    def renamed(old: str) -> str:
        return ids.setdefault(old, f"{key}-{len(ids)}")

    for element in list(root.iter()):
        element.tag, element.tail = element.tag.rpartition("}")[2], None
        element.text = element.text if element.tag == "text" else None
        element[:] = [child for child in element if not child.tag.endswith(("}metadata", "}style"))]
        attributes = {}
        for name, value in element.attrib.items():
            if name.endswith("href"):
                attributes["href"] = "#" + renamed(value[1:])
            elif name != "id":
                value = re.sub(r"url\(#([^)]+)\)", lambda m: f"url(#{renamed(m[1])})", value)
                attributes[name] = " ".join(value.split())
            elif element.tag != "g":
                attributes[name] = renamed(value)
        element.attrib = attributes
