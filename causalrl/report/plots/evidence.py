"""Plots of value, and of how far the model and its assumptions can be trusted."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from causalrl.auditing.findings import value_of
from causalrl.auditing.sensitivity import Sensitivity
from causalrl.errors import CausalRLError, listing
from causalrl.report.breakdown import groups_of, value_for
from causalrl.report.plots import canvas
from causalrl.report.plots.canvas import BLUE, GREY, RED, label
from causalrl.report.plots.unfairness import Audits

_VALUE, _MOST_GROUPS, _FEWEST = "Value (higher is better)", 6, 10


def value_by_group(audit: Audits, *, ax: Axes | None = None) -> Axes:
    """The policy's value for each group's own people, against its value for everyone.

    A group of fewer than five people is merged with others.
    """
    audit = canvas.one(audit)
    found = [(group.name, value_for(audit, group)) for group in groups_of(audit.context.data)]
    ax = canvas.rows(ax, [label(name) for name, value in found if value])
    canvas.intervals(ax, pd.DataFrame([value.summary() for _, value in found if value]))
    canvas.legend(ax, [(ax.axvline(value_of(audit).mean, color=GREY, ls=":"), "everyone")])
    canvas.name_axes(ax, _VALUE)
    return ax


def values(audit: Audits, *, ax: Axes | None = None) -> Axes:
    """The policy's value by the model, by FQE and by the doubly robust estimate, beside the
    logged care's. An estimate whose interval misses the model's is marked."""
    table = canvas.one(audit).values
    flags = table["disagrees"].to_numpy()
    names = [name + "\n(disagrees)" * int(x) for name, x in zip(table.index, flags, strict=True)]
    ax, care = canvas.rows(ax, names, 0.08), table.index == "logged care"
    ax.axvspan(table["lower"].iloc[0], table["upper"].iloc[0], color=BLUE, alpha=0.1, lw=0)
    for chosen, colour, marker in (
        (~flags & ~care, BLUE, "o"),
        (flags, RED, "X"),
        (care, GREY, "s"),
    ):
        if chosen.any():
            canvas.intervals(ax, table[chosen], np.flatnonzero(chosen), colour, marker)
    canvas.name_axes(ax, _VALUE)
    return ax


def _checked(audit: Audits, node: str | None) -> tuple[pd.DataFrame, str]:
    """A node's rows in the check of predictions. By default it is the first that was checked."""
    table = canvas.judged(audit).predictions
    if table.empty:
        raise CausalRLError("No node's predictions were checked: none is both noisy and recorded.")
    node = table["node"].iloc[0] if node is None else node
    return _rows_of(table, "node", node), node


def _largest_groups(
    audit: Audits, table: pd.DataFrame
) -> tuple[list[tuple[Any, tuple[str, str]]], str]:
    """Each one's name, colour and marker, and the title of the axis of steps."""
    sizes = table.groupby("group", sort=False)["people"].sum()
    worlds = canvas.judged(audit).context.data.schema.world_names
    groups = [name for name in worlds if name in sizes.nlargest(_MOST_GROUPS).index]
    note = f"\nThe {len(groups)} largest of {len(sizes)} groups" * (len(sizes) > len(groups))
    styled = list(zip(groups, canvas.styles(worlds, groups), strict=True))
    return styled, "Step of follow-up (0 is the first)" + note


def residuals(audit: Audits, node: str | None = None, *, ax: Axes | None = None) -> Axes:
    """How far a node's mean, by group and step, is from its prediction, in standard errors.

    Unlike `predictions` it shows no mean, so no count of a rare event can be read from it. The six
    largest groups are drawn, at the steps at which they have ten people.
    """
    table, node = _checked(audit, node)
    table = table[table["people"] >= _FEWEST]
    groups, steps = _largest_groups(audit, table)
    ax, last = canvas.axes(ax, 3.1), table["step"].to_numpy().max(initial=0)
    band = ax.axhspan(-1.645, 1.645, color=GREY, alpha=0.13, lw=0)
    entries: list[tuple[Artist, Any]] = []
    for name, (colour, marker) in groups:
        own = table[table["group"] == name]
        gaps = (own["observed"] - own["predicted"]) / own["error"].clip(lower=1e-3 * own["sd"])
        style: dict[str, Any] = {
            "marker": marker,
            "color": colour,
            "ms": 3.5 if last <= 60 else 1.2,
        }
        entries.append((ax.plot(own["step"].to_numpy(), gaps.to_numpy(), ls="", **style)[0], name))
    canvas.legend(ax, [*entries, (band, "90% band")])
    canvas.whole_steps(ax, last)
    canvas.name_axes(ax, steps, "Observed less predicted\n(standard errors)")
    return ax


def predictions(
    audit: Audits, node: str | None = None, *, group: Any = None, ax: Axes | None = None
) -> Axes:
    """A node's observed mean by group and step, against its prediction from the step before.

    The node is by default the first that was checked. Without a `group`, the six largest are
    drawn. Means of fewer than ten people are left out, unless there are no others.
    """
    table, node = _checked(audit, node)
    table = table if group is None else _rows_of(table, "group", group)
    table = table[table["people"] >= _FEWEST] if table["people"].max() >= _FEWEST else table
    groups, title = _largest_groups(audit, table)
    ax, last = canvas.axes(ax, 3.1), table["step"].max()
    entries: list[tuple[Artist, Any]] = []
    for name, (colour, marker) in groups:
        own = table[table["group"] == name]
        steps, predicted, error = (own[key].to_numpy() for key in ("step", "predicted", "error"))
        canvas.band(ax, steps, predicted - 1.645 * error, predicted + 1.645 * error, colour, 0.13)
        ax.plot(steps, predicted, color=colour, lw=1.2, marker="_" * (len(own) == 1), ms=16)
        size = 3.5 if last <= 60 else 1.2
        ax.plot(steps, own["observed"].to_numpy(), ls="", marker=marker, color=colour, ms=size)
        entries.append((Line2D([], [], color=colour, marker=marker, ms=4), name))
    canvas.legend(ax, entries, "Points are observed, lines predicted")
    canvas.whole_steps(ax, last)
    canvas.name_axes(ax, title, label(f"Mean of {node}", 28))
    return ax


def _rows_of(table: pd.DataFrame, key: str, wanted: Any) -> pd.DataFrame:
    if not (chosen := table[key] == wanted).any():
        raise CausalRLError(
            f"There are no predictions for the {key} {wanted!r}. Choose from "
            f"{listing(table[key].unique().tolist(), 30)}."
        )
    return table[chosen]


def sensitivity(analysis: Sensitivity, *, ax: Axes | None = None) -> Axes:
    """An audit's sensitivity to noise, to confounding or to rival models, and its tipping point."""
    if not isinstance(analysis, Sensitivity):
        raise CausalRLError(
            "This plot takes an analysis, such as audit.noise_sensitivity(), not a "
            f"{type(analysis).__name__}."
        )
    threshold = analysis.threshold
    if analysis.kind == "rivals":
        return _rivals(analysis, threshold, ax)
    ax, table = canvas.axes(ax, 3.0), analysis.table
    # The strengths span orders of magnitude, so they are spaced evenly and named.
    grid, at = table.index.to_numpy(float), np.arange(len(table))
    entries = [(canvas.band(ax, at, table["lower"], table["upper"]), "90% interval")]
    if analysis.kind == "noise":
        ax.plot(at, table["mean"].to_numpy(), "o-", color=BLUE, ms=4)
        entries += canvas.mark_tolerance(ax, threshold, "y")
        canvas.from_zero(ax, "y")
        canvas.ticks(ax.xaxis, [f"{1 - strength:g}" for strength in grid])
        canvas.name_axes(ax, "Correlation of a person's noise between worlds", "Unfairness")
    else:
        lines = ax.plot(at, table[["lowest", "highest"]].to_numpy(), "o-", color=BLUE, ms=4)
        entries.append((lines[0], "bounds on the mean"))
        if threshold is not None:
            entries.append((ax.axhline(threshold, color=RED, ls="--", lw=1.1), "value to beat"))
        canvas.ticks(ax.xaxis, [f"{odds:g}" for odds in grid])
        canvas.name_axes(ax, "Factor by which a hidden cause changes an action's odds", "Value")
    if analysis.tipping_point is not None:
        place = float(np.interp(analysis.tipping_point, grid, at))
        entries.append((ax.axvline(place, color=GREY, ls=":", lw=1.6), "tipping point"))
    canvas.legend(ax, entries)
    return ax


def _rivals(analysis: Sensitivity, tolerance: float | None, ax: Axes | None) -> Axes:
    table = analysis.table
    notes = [
        " (worst)" * int(row.worst) + "\n(fails a check)" * int(not row.checks_passed)
        for row in table.itertuples()
    ]
    ax = canvas.rows(ax, [label(n, 18) + note for n, note in zip(table.index, notes, strict=True)])
    canvas.intervals(ax, table)
    if limit := canvas.mark_tolerance(ax, tolerance, "x"):
        canvas.legend(ax, limit)
    canvas.from_zero(ax, "x")
    canvas.name_axes(ax, "Unfairness (decisions that change)")
    return ax
