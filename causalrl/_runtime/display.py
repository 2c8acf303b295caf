"""HTML for notebooks. All text is escaped here, since names and labels are the user's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

_LEFT = 'style="text-align: left; vertical-align: top"'

_NO_MATHS = 'class="tex2jax_ignore mathjax_ignore"'
"""Without these classes, a notebook typesets whatever lies between two dollar signs."""


def html_table(title: str, rows: Iterable[Sequence[str]], columns: Sequence[str] = ()) -> str:
    """A title over a table of text, in which each row's first cell is its heading."""
    lines = []
    if columns:
        lines.append("".join(_cell("th", text) for text in columns))
    for heading, *cells in rows:
        lines.append(_cell("th", heading) + "".join(_cell("td", text) for text in cells))
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    table = f"<table>{body}</table>" if body else ""
    caption = f"<p><b>{escape(title)}</b></p>" if title else ""
    return f"<div {_NO_MATHS}>{caption}{table}</div>"


def _cell(tag: str, text: str) -> str:
    return f"<{tag} {_LEFT}>{escape(text)}</{tag}>"
