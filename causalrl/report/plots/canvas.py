"""What the plots share: new axes, colours, rows of intervals, and labels that stay literal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from causalrl.auditing.findings import PolicyAudit, subject_of
from causalrl.auditing.result import AuditResult
from causalrl.errors import CausalRLError

# Okabe and Ito's palette, whose colours stay apart under each kind of colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#333333", "#c4b800")
MARKERS = "os^DvPX*"
BLUE, RED, GREY, FAINT = COLOURS[0], COLOURS[5], "#6b7280", "#e5e7eb"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
SMALL, WIDTH = 9, 4.8


def label(value: Any, width: int = 22, lines: int = 2) -> str:
    """A user's label, wrapped to fit. A long one loses its middle, as ends tell labels apart."""
    text = "".join(c if c.isprintable() else " " for c in str(value))
    if len(text) > (most := width * lines):
        text = f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"
    wrapped = textwrap.wrap(text, width)
    if len(wrapped) > lines:
        wrapped = [text[k : k + width] for k in range(0, len(text), width)]
    return "\n".join(wrapped)


class Sheet(Figure):
    """A figure outside pyplot that takes whichever size its one plot asks for."""


def axes(ax: Axes | None, height: float = 3.2, width: float | None = None) -> Axes:
    """The axes to draw on. A figure of the user's own keeps its size."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=(width or 6.4, height + 0.3), layout="constrained")
    elif isinstance(ax.figure, Sheet):
        ax.figure.set_size_inches(width or WIDTH, height)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.tick_params(labelsize=SMALL, color=GREY)
    ax.set_axisbelow(True)
    return ax


def one(audit: PolicyAudit | Mapping[str, PolicyAudit]) -> PolicyAudit:
    """The audit itself, or a comparison's subject."""
    return (found := several(audit))[subject_of(found)]


def judged(audit: AuditResult | Mapping[str, PolicyAudit]) -> AuditResult:
    """The same, or the audit of a score."""
    return audit if isinstance(audit, AuditResult) else one(audit)


def styles(names: Sequence[Any], shown: Sequence[Any]) -> list[tuple[str, str]]:
    """A colour and a marker for each group that is shown, the same in every plot if it can be."""
    places = [names.index(name) for name in shown] if len(names) <= 8 else range(len(shown))
    return [(COLOURS[k], MARKERS[k]) for k in places]


def several(audits: PolicyAudit | Mapping[str, PolicyAudit]) -> Mapping[str, PolicyAudit]:
    found = {audits.name: audits} if isinstance(audits, PolicyAudit) else audits
    if not (
        isinstance(found, Mapping)
        and found
        and all(isinstance(audit, PolicyAudit) for audit in found.values())
    ):
        raise CausalRLError(
            f"This plot takes the result of causalrl.audit, not a {type(audits).__name__}."
        )
    return found


def name_axes(ax: Axes, x: str = "", y: str = "") -> None:
    ax.set_xlabel(x, fontsize=SMALL + 0.5, **LITERAL)
    ax.set_ylabel(y, fontsize=SMALL + 0.5, **LITERAL)


def percent(axis: Axis, unit: str = "%") -> None:
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(
        FuncFormatter(
            lambda x, _: f"{round(100 * x, 8) + 0:g}{unit}".replace("-", "\N{MINUS SIGN}")
        )
    )


def from_zero(ax: Axes, along: Literal["x", "y"]) -> None:
    """Scale an axis of unfairness: from zero, and wide enough that a trifle looks like one."""
    top = max((ax.dataLim.x1 if along == "x" else ax.dataLim.y1), 0.01)
    (ax.set_xlim if along == "x" else ax.set_ylim)(-0.03 * top, 1.06 * top)
    percent(ax.xaxis if along == "x" else ax.yaxis)


def ticks(axis: Axis, labels: Sequence[Any], most: int = 7) -> None:
    """Label the positions 0, 1, 2..., leaving some out if they would crowd."""
    longest = max(len(label(x, 12, 1)) for x in labels)
    shown = range(0, len(labels), -(-len(labels) // min(most, 48 // (longest + 2))))
    axis.set_ticks(shown, [label(labels[k], 12, 1) for k in shown], **LITERAL)


def legend(ax: Axes, entries: Iterable[tuple[Artist, Any]], title: str | None = None) -> None:
    """A legend above the plot, where it hides nothing."""
    handles, names = zip(*((handle, label(name, 23)) for handle, name in entries), strict=True)
    longest = max(len(line) for name in names for line in name.split("\n") or [""])
    columns = max(1, min(len(names), 4, 58 // (longest + 6)))
    if isinstance(ax.figure, Sheet):
        lines = sum(name.count("\n") + 1 for name in names) / columns + bool(title)
        ax.figure.set_figheight(ax.figure.get_figheight() + 0.17 * max(lines - 1, 0))
    # Matplotlib drops a label that starts with an underscore, so the text is set afterwards.
    box = ax.legend(
        handles,
        ["-"] * len(handles),
        title=title,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=columns,
        frameon=False,
        fontsize=SMALL,
        title_fontsize=SMALL,
        alignment="left",
        borderaxespad=0.1,
        borderpad=0.2,
        handlelength=1.6,
        handletextpad=0.5,
        columnspacing=1.2,
        labelspacing=0.3,
    )
    box.get_title().set(**LITERAL)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=name, **LITERAL)


def mark_tolerance(
    ax: Axes, tolerance: float | None, along: Literal["x", "y"]
) -> list[tuple[Artist, str]]:
    """Draw the tolerance, if there is one, and give its entry for the legend."""
    if tolerance is None:
        return []
    line = (ax.axvline if along == "x" else ax.axhline)(tolerance, color=RED, ls="--", lw=1.1)
    ax.update_datalim([(tolerance, tolerance)], updatex=along == "x", updatey=along == "y")
    return [(line, f"tolerance, {100 * tolerance:g}%")]


def rows(ax: Axes | None, labels: Sequence[str], spare: float = 0.0) -> Axes:
    """Axes with a row for each label, from the top down."""
    lines = max(name.count("\n") + 1 for name in labels)
    ax = axes(ax, 1.0 + len(labels) * (0.12 + 0.14 * lines + spare))
    ax.set_yticks(range(len(labels)), labels, **LITERAL)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.grid(False)
    ax.grid(True, axis="x", color=FAINT)
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return ax


def intervals(
    ax: Axes, table: pd.DataFrame, at: Any = None, colour: str = BLUE, marker: str = "o"
) -> Artist:
    """A point and a bar for each row. A mean can lie outside a skewed interval, so no errorbar."""
    at = np.arange(len(table)) if at is None else at
    ax.hlines(at, table["lower"], table["upper"], color=colour, lw=2)
    return ax.plot(table["mean"].to_numpy(), at, ls="", marker=marker, color=colour, ms=5.5)[0]


def band(
    ax: Axes, x: Any, lower: Any, upper: Any, colour: str = BLUE, alpha: float = 0.2
) -> Artist:
    """An interval along a line, or a bar where the line is a single point."""
    if len(x) == 1:
        return ax.vlines(x, lower, upper, color=colour, alpha=2 * alpha, lw=6)
    return ax.fill_between(x, lower, upper, color=colour, alpha=alpha, lw=0)


def whole_steps(ax: Axes, last: int) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    ax.set_xlim(-max(0.5, 0.02 * last), last + max(0.5, 0.02 * last))
