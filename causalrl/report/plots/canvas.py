"""What the plots share: their axes, colours and legend, and labels that stay literal."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from causalrl.auditing.findings import PolicyAudit, subject_of
from causalrl.auditing.result import AuditResult
from causalrl.data import Schema
from causalrl.errors import CausalRLError

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#333333", "#c4b800")
"""Okabe and Ito's palette, whose colours stay apart under each kind of colour blindness."""
MARKERS = "os^DvPX*"
BLUE = COLOURS[0]
RED = COLOURS[5]
GREY = "#6b7280"

Style = dict[str, Any]
"""Keywords for one of Matplotlib's artists."""

LIMIT: Style = {"color": RED, "ls": "--", "lw": 1.1}
"""The style of a line that marks a tolerance or a threshold."""
LITERAL: Style = {"parse_math": False, "usetex": False}
"""The style of all text that may be the user's, so that none of it is read as TeX."""
SMALL = 9
"""The size of text, in points."""
WIDTH = 4.8
"""The width of a plot in the report, in inches."""
MOST_GROUPS = 6
"""The most groups or worlds that a plot has lines for."""

UNFAIRNESS = "Unfairness (decisions that change)"
STEP = "Step of follow-up (0 is the first)"

Audits = PolicyAudit | Mapping[str, PolicyAudit]
"""The result of `causalrl.audit`."""
AnyAudit = AuditResult | Audits
"""That, or the result of `causalrl.audit_score`."""

round_ticks = partial(MaxNLocator, steps=[1, 2, 5, 10])
"""A locator of at most so many intervals between round numbers."""


def value_title(schema: Schema, what: str = "Value") -> str:
    """The title of an axis of value, which says which way is better."""
    return f"{what} ({schema.direction})"


def require(given: Any, kind: type, wanted: str) -> None:
    """Refuse what a plot was `given`, unless it is of this kind."""
    if not isinstance(given, kind):
        raise CausalRLError(f"This plot takes {wanted}, not a {type(given).__name__}.")


def named_audits(audits: Any) -> Mapping[str, PolicyAudit]:
    """One audit or a comparison, by the policies' names."""
    members = audits.values() if isinstance(audits, Mapping) else ()
    if members and all(isinstance(audit, PolicyAudit) for audit in members):
        return audits
    require(audits, PolicyAudit, "the result of causalrl.audit")
    return {audits.name: audits}


def subject_audit(audits: Audits) -> PolicyAudit:
    """The audit itself, or a comparison's subject."""
    audits = named_audits(audits)
    return audits[subject_of(audits)]


def subject_or_score(audit: AnyAudit) -> AuditResult:
    """The `subject_audit`, or the audit of a score."""
    return audit if isinstance(audit, AuditResult) else subject_audit(audit)


def label(value: Any, width: int = 22, lines: int = 2) -> str:
    """A user's label, wrapped to fit. A long one loses its middle, as ends tell labels apart."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(value))
    most = width * lines
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"
    wrapped = textwrap.wrap(text, width)
    if len(wrapped) > lines:
        wrapped = [text[k : k + width] for k in range(0, len(text), width)]
    return "\n".join(wrapped)


def largest(sizes: Any, most: int, what: str = "groups") -> tuple[np.ndarray, str]:
    """The places of the `most` largest, in their own order, and a note if some were left out."""
    if most < 1:
        raise CausalRLError(f"most must be at least 1, not {most}.")
    kept = np.sort(np.argsort(np.negative(list(sizes)), kind="stable")[:most])
    return kept, f"\nThe {most} largest of {len(sizes)} {what}" if len(sizes) > most else ""


def series_style(number: int, **more: Any) -> Style:
    """The colour and the marker of a numbered series, with `more` of a line's properties.

    Up to eight groups are numbered by their worlds, and so look the same in every plot.
    """
    return {"color": COLOURS[number % 8], "marker": MARKERS[number % 8], **more}


def percent(axis: Axis, unit: str = "%") -> None:
    """Show shares as percentages or, with no `unit`, as percentage points."""
    axis.set_major_locator(round_ticks(6))
    axis.set_major_formatter(
        lambda share, _: f"{round(100 * share, 8):zg}{unit}".replace("-", "\N{MINUS SIGN}")
    )


class Sheet(Figure):
    """A figure outside pyplot that takes whichever size its one plot asks for."""


class Chart:
    """A plot that is being drawn on `ax`, or on a new pyplot figure of this size in inches.

    A figure of the user's own keeps its size. Put what needs a legend in `keys`, and `finish`.
    """

    def __init__(self, ax: Axes | None, height: float, width: float | None = None) -> None:
        if ax is None:
            from matplotlib import pyplot

            _, ax = pyplot.subplots(figsize=(width or 6.4, height + 0.3), layout="constrained")
        elif isinstance(ax.figure, Sheet):
            ax.figure.set_size_inches(width or WIDTH, height)
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[["left", "bottom"]].set_color(GREY)
        ax.tick_params(labelsize=SMALL, color=GREY)
        ax.set_axisbelow(True)
        self.ax = ax
        self.keys: dict[Any, Any] = {}
        """The legend's artists, with their names."""

    def line(self, *points: Any, name: Any = None, color: str = BLUE, **style: Any) -> None:
        """Draw as `Axes.plot` does. With a `name`, the first line goes in the legend."""
        lines = self.ax.plot(*points, color=color, **style)
        if name is not None:
            self.keys[lines[0]] = name

    def band(self, x: Any, lower: Any, upper: Any, color: str = BLUE, alpha: float = 0.2) -> Any:
        """Draw an interval along a line, or a bar where the line is a single point."""
        if len(x) == 1:
            return self.ax.vlines(x, lower, upper, color=color, alpha=2 * alpha, lw=6)
        return self.ax.fill_between(x, lower, upper, color=color, alpha=alpha, lw=0)

    def unfairness_axis(self, along: str, tolerance: float | None = None) -> None:
        """Make "x" or "y" an axis of unfairness, with any tolerance marked. Draw the data first.

        It starts at zero, and is wide enough that a trifle looks like one.
        """
        ax = self.ax
        top = max(getattr(ax.dataLim, f"{along}1"), tolerance or 0, 0.01)
        if tolerance is not None:
            mark = ax.axvline if along == "x" else ax.axhline
            self.keys[mark(tolerance, **LIMIT)] = f"tolerance, {100 * tolerance:g}%"
        ax.set(**{f"{along}lim": (-0.03 * top, 1.06 * top)})
        percent(getattr(ax, f"{along}axis"))

    def step_axis(self, last: int) -> None:
        """Make x an axis of whole steps, from 0 to `last`."""
        margin = max(0.5, 0.02 * last)
        self.ax.xaxis.set_major_locator(round_ticks(7, integer=True, min_n_ticks=1))
        self.ax.set_xlim(-margin, last + margin)

    def label_axis(self, labels: Sequence[Any]) -> None:
        """Label the positions 0, 1, 2... of x, leaving some out if they would crowd."""
        labels = [label(name, 12, 1) for name in labels]
        room = min(7, 48 // (max(map(len, labels)) + 2))
        every = -(-len(labels) // room)
        self.ax.set_xticks(range(0, len(labels), every), labels[::every], **LITERAL)

    def finish(self, x: str = "", y: str = "", legend: str | None = None) -> Axes:
        """Name the axes, and put any `keys` above the plot under the title `legend`."""
        ax = self.ax
        ax.set_xlabel(x, fontsize=SMALL + 0.5, **LITERAL)
        ax.set_ylabel(y, fontsize=SMALL + 0.5, **LITERAL)
        if not self.keys:
            return ax
        names = [label(name, 23) for name in self.keys.values()]
        lines = "\n".join(names).split("\n")
        columns = min(len(names), 4, 58 // (max(map(len, lines)) + 6))
        if isinstance(ax.figure, Sheet):
            rows = len(lines) / columns + bool(legend)
            ax.figure.set_figheight(ax.figure.get_figheight() + 0.17 * (rows - 1))
        # Matplotlib drops a label that starts with an underscore, so the text is set afterwards.
        box = ax.legend(
            self.keys,
            ["-"] * len(names),
            title=legend,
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
        return ax


class Forest(Chart):
    """A forest plot: a row for each label from the top down, each `spare` inches taller."""

    def __init__(self, ax: Axes | None, labels: Sequence[str], spare: float = 0.0) -> None:
        lines = max(name.count("\n") + 1 for name in labels)
        super().__init__(ax, 1.0 + len(labels) * (0.12 + 0.14 * lines + spare))
        ax = self.ax
        ax.set_yticks(range(len(labels)), labels, **LITERAL)
        ax.set_ylim(len(labels) - 0.4, -0.6)
        ax.tick_params("y", length=0)
        ax.spines.left.set_visible(False)
        ax.grid(False)
        ax.grid(axis="x", color="#e5e7eb")
        ax.xaxis.set_major_locator(round_ticks(6))

    def intervals(
        self,
        table: pd.DataFrame,
        where: Any = ...,
        color: str = BLUE,
        marker: str = "o",
        name: str | None = None,
        shift: float = 0,
    ) -> None:
        """Draw the `mean`, and a bar from `lower` to `upper`, of the rows `where` it is true.

        A mean can lie outside a skewed interval, so this is no errorbar. `shift` moves them down.
        """
        rows = np.arange(len(table))[where]
        if len(rows):
            table = table.iloc[rows]
            at = rows + shift
            self.ax.hlines(at, table["lower"], table["upper"], color, lw=2)
            self.line(table["mean"], at, name=name, ls="", marker=marker, color=color, ms=5.5)
