"""Plots of value, and of how far the model and its assumptions can be trusted."""

from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from causalrl.auditing.findings import value_of
from causalrl.auditing.sensitivity import Sensitivity
from causalrl.errors import CausalRLError, require_among
from causalrl.report.breakdown import Groups, value_for
from causalrl.report.plots.canvas import (
    BLUE,
    GREY,
    LIMIT,
    MOST_GROUPS,
    RED,
    STEP,
    UNFAIRNESS,
    Audits,
    Chart,
    Forest,
    label,
    largest,
    require,
    series_style,
    subject_audit,
    subject_or_score,
    value_title,
)
from causalrl.report.plots.unfairness import summaries

FEWEST_IN_A_MEAN = 10
"""The fewest people whose mean at a step is drawn against its prediction."""

_Z90 = 1.645
"""The standard errors on either side of a 90% interval."""


def value_by_group(audit: Audits, *, ax: Axes | None = None) -> Axes:
    """The policy's value for each group's own people, against its value for everyone.

    A group of fewer than five people is merged with others.
    """
    audit = subject_audit(audit)
    overall = value_of(audit).mean
    groups = Groups(audit.context.data)
    estimates = [
        value_for(audit._group_values, audit.context.data, worlds) for worlds in groups.worlds
    ]
    chart = Forest(ax, [label(name) for name in compress(groups.names, estimates)])
    chart.intervals(summaries(filter(None, estimates)))
    chart.keys[chart.ax.axvline(overall, color=GREY, ls=":")] = "everyone"
    return chart.finish(value_title(audit._schema))


def values(audit: Audits, *, ax: Axes | None = None) -> Axes:
    """The policy's value by the model, by FQE and by the doubly robust estimate, beside the
    logged care's. An estimate whose interval misses the model's is marked."""
    table = subject_audit(audit).values
    disagrees = table["disagrees"]
    names = [f"{name}\n(disagrees)" if flag else name for name, flag in disagrees.items()]
    chart = Forest(ax, names, 0.08)
    chart.ax.axvspan(*table[["lower", "upper"]].iloc[0], color=BLUE, alpha=0.1, lw=0)
    behaviour = table.index == "logged care"
    chart.intervals(table, ~disagrees & ~behaviour)
    chart.intervals(table, disagrees, RED, "X")
    chart.intervals(table, behaviour, GREY, "s")
    return chart.finish(value_title(subject_audit(audit)._schema))


def _rows_of(table: pd.DataFrame, key: str, wanted: Any) -> pd.DataFrame:
    """The rows of the predictions for one node or group."""
    choices = table[key].unique().tolist()
    require_among(wanted, choices, f"There are no predictions for the {key}")
    return table[table[key] == wanted]


def _checked(audit: Audits, node: str | None) -> pd.DataFrame:
    """A node's rows in the check of predictions. By default it is the first that was checked."""
    table = subject_or_score(audit).predictions
    if table.empty:
        raise CausalRLError("No node's predictions were checked: none is both noisy and recorded.")
    return _rows_of(table, "node", table["node"].iloc[0] if node is None else node)


def _by_group(audit: Audits, table: pd.DataFrame, ax: Axes | None) -> tuple[Chart, list, str]:
    """Begin a plot of rows of the check of predictions, along the steps.

    Gives the chart; the largest groups, each with its name, its rows by step and the style of its
    points; and the title of the axis of steps.
    """
    names = subject_or_score(audit).context.data.schema.world_names
    sizes = table.groupby("group", sort=False)["people"].sum()
    kept, note = largest(sizes, MOST_GROUPS)
    last = max(table["step"], default=0)
    groups = []
    for k, world in enumerate(sorted(map(names.index, sizes.index[kept]))):
        rows = table[table["group"] == names[world]].set_index("step")
        style = series_style(world if len(names) <= 8 else k, ls="", ms=3.5 if last <= 60 else 1.2)
        groups.append((names[world], rows, style))
    chart = Chart(ax, 3.1)
    chart.step_axis(last)
    return chart, groups, STEP + note


def residuals(audit: Audits, node: str | None = None, *, ax: Axes | None = None) -> Axes:
    """How far a node's mean, by group and step, is from its prediction, in standard errors.

    Unlike `predictions` it shows no mean, so no count of a rare event can be read from it. The six
    largest groups are drawn, at the steps at which they have ten people.
    """
    table = _checked(audit, node)
    chart, groups, steps = _by_group(audit, table[table["people"] >= FEWEST_IN_A_MEAN], ax)
    band = chart.ax.axhspan(-_Z90, _Z90, color=GREY, alpha=0.13, lw=0)
    for name, rows, style in groups:
        gaps = (rows["observed"] - rows["predicted"]) / rows["error"].clip(1e-3 * rows["sd"])
        chart.line(gaps, name=name, **style)
    chart.keys[band] = "90% band"
    return chart.finish(steps, "Observed less predicted\n(standard errors)")


def predictions(
    audit: Audits, node: str | None = None, *, group: Any = None, ax: Axes | None = None
) -> Axes:
    """A node's observed mean by group and step, against its prediction from the step before.

    The node is by default the first that was checked. Without a `group`, the six largest are
    drawn. Means of fewer than ten people are left out, unless there are no others.
    """
    table = _checked(audit, node)
    title = label(f"Mean of {table['node'].iloc[0]}", 28)
    if group is not None:
        table = _rows_of(table, "group", group)
    enough = table["people"] >= FEWEST_IN_A_MEAN
    chart, groups, steps = _by_group(audit, table[enough] if enough.any() else table, ax)
    for name, rows, style in groups:
        predicted = rows["predicted"]
        margin = _Z90 * rows["error"]
        color = style["color"]
        chart.band(rows.index, predicted - margin, predicted + margin, color, 0.13)
        chart.line(predicted, color=color, lw=1.2, marker="_" if len(rows) == 1 else "", ms=16)
        chart.line(rows["observed"], **style)
        chart.keys[Line2D([], [], color=color, marker=style["marker"], ms=4)] = name
    return chart.finish(steps, title, "Points are observed, lines predicted")


def sensitivity(analysis: Sensitivity, *, ax: Axes | None = None) -> Axes:
    """An audit's sensitivity to one assumption, and its tipping point."""
    require(analysis, Sensitivity, "an analysis, such as audit.noise_sensitivity()")
    if analysis.kind == "rivals":
        return _rivals(analysis, ax)
    table = analysis.table
    chart = Chart(ax, 3.0)
    # The strengths span orders of magnitude, so they are spaced evenly and named.
    strengths = table.index
    at = range(len(table))
    chart.keys[chart.band(at, table["lower"], table["upper"])] = "90% interval"
    if analysis.kind != "confounding":
        chart.line(at, table["mean"], "o-", ms=4)
        chart.unfairness_axis("y", analysis.threshold)
    if analysis.kind == "noise":
        chart.label_axis([f"{1 - strength:g}" for strength in strengths])
        titles = "Correlation of a person's noise between worlds", "Unfairness"
    elif analysis.kind == "misrecording":
        chart.label_axis([f"{100 * share:g}%" for share in strengths])
        titles = "Share of a group's labels that are wrong", "Unfairness"
    else:
        chart.line(at, table[["lowest", "highest"]], "o-", name="bounds on the mean", ms=4)
        if analysis.threshold is not None:
            chart.keys[chart.ax.axhline(analysis.threshold, **LIMIT)] = "value to beat"
        chart.label_axis([f"{odds:g}" for odds in strengths])
        titles = (
            "Factor by which a hidden cause changes an action's odds",
            f"Value ({table.columns.name})",
        )
    if analysis.tipping_point is not None:
        place = np.interp(analysis.tipping_point, strengths, at)
        chart.keys[chart.ax.axvline(place, color=GREY, ls=":", lw=1.6)] = "tipping point"
    return chart.finish(*titles)


def _rivals(analysis: Sensitivity, ax: Axes | None) -> Axes:
    """Unfairness under each rival model."""
    names = [
        label(row.Index, 18)
        + (" (worst)" if row.worst else "")
        + ("" if row.checks_passed else "\n(fails a check)")
        for row in analysis.table.itertuples()
    ]
    chart = Forest(ax, names)
    chart.intervals(analysis.table)
    chart.unfairness_axis("x", analysis.threshold)
    return chart.finish(UNFAIRNESS)
