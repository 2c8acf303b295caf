"""Plots of how unfair policies are, and to whom."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from causalrl.auditing.findings import PolicyAudit, behaviour_first, value_of
from causalrl.auditing.scores import ScoreResult
from causalrl.data.extremes import Extent
from causalrl.evaluation.estimate import Estimate
from causalrl.report import disclosure
from causalrl.report.breakdown import one_hot
from causalrl.report.plots.canvas import (
    BLUE,
    GREY,
    LITERAL,
    RED,
    SMALL,
    STEP,
    UNFAIRNESS,
    AnyAudit,
    Audits,
    Chart,
    Forest,
    label,
    largest,
    named_audits,
    percent,
    require,
    round_ticks,
    series_style,
    subject_audit,
    subject_or_score,
    value_title,
)

_BARS = 25
"""The bars of the histogram of people's unfairness, before any are merged."""


def summaries(estimates: Iterable[Estimate]) -> pd.DataFrame:
    """A row for each estimate, with its `mean`, `lower` and `upper`."""
    return pd.DataFrame(map(Estimate.summary, estimates))


def _names(audits: Audits, lines: int) -> list[str]:
    """The policies' labels, which say so if a policy is constant."""
    return [
        label(name, 18, lines) + (" (constant)" if audit.constant and name != "constant" else "")
        for name, audit in named_audits(audits).items()
    ]


def _largest(table: pd.DataFrame, most: int, what: str) -> tuple[pd.DataFrame, str]:
    """The rows furthest from zero, in their own order, and a note if some were left out."""
    kept, note = largest(abs(table["mean"]), most, what)
    return table.iloc[kept], note


def policies(audits: Audits, *, ax: Axes | None = None) -> Axes:
    """Each policy's logged and deployed unfairness, against the tolerance."""
    audits = behaviour_first(named_audits(audits))
    chart = Forest(ax, _names(audits, 2), 0.16)
    logged = summaries(audit.unfairness for audit in audits.values())
    deployed = summaries(audit.deployed_unfairness for audit in audits.values())
    chart.intervals(logged, name="logged", shift=-0.15)
    chart.intervals(deployed, name="deployed", shift=0.15, **series_style(1))
    chart.unfairness_axis("x", subject_audit(audits).context.tolerance)
    return chart.finish(UNFAIRNESS)


def _spread(wanted: np.ndarray, gap: float) -> np.ndarray:
    """Ascending places from 0 to 1, moved apart until `gap` separates each from the next."""
    steps = gap * np.arange(len(wanted))
    slack = wanted - steps
    pushed = (np.maximum.accumulate(slack) + np.minimum.accumulate(slack[::-1])[::-1]) / 2
    return pushed.clip(gap / 2, 1 - gap / 2 - steps[-1]) + steps


def frontier(audits: Audits, *, ax: Axes | None = None) -> Axes:
    """Value against logged unfairness. The best policies lie towards the top left or, if the
    reward is a harm, the bottom left."""
    audits = named_audits(audits)
    chart = Chart(ax, max(3.0, 1.0 + 0.2 * len(audits)))
    ax = chart.ax
    x, left, right = summaries(audit.unfairness for audit in audits.values()).to_numpy().T
    y, bottom, top = summaries(map(value_of, audits.values())).to_numpy().T
    ax.hlines(y, left, right, BLUE, lw=1.4, alpha=0.6)
    ax.vlines(x, bottom, top, BLUE, lw=1.4, alpha=0.6)
    chart.line(x, y, "o", ms=5.5)
    chart.unfairness_axis("x", subject_audit(audits).context.tolerance)
    # Points often coincide, so the names stand in a column at the side, where they cannot collide.
    low, high = ax.get_ylim()
    order = np.lexsort((x, y))
    heights = _spread((y[order] - low) / (high - low), 1 / max(len(audits), 11))
    names = _names(audits, 1)
    for k, height in zip(order, heights, strict=True):
        ax.annotate(
            names[k],
            (x[k], y[k]),
            (1.04, height),
            textcoords="axes fraction",
            va="center",
            fontsize=SMALL,
            arrowprops={"arrowstyle": "-", "color": GREY, "lw": 0.6, "ls": ":", "relpos": (0, 0.5)},
            **LITERAL,
        )
    return chart.finish(UNFAIRNESS, value_title(subject_audit(audits)._schema))


def by_pair(audit: Audits, *, most: int = 12, ax: Axes | None = None) -> Axes:
    """Logged unfairness for each pair of worlds, worst first, up to `most` of them."""
    audit = subject_audit(audit)
    ranked = audit.by_pair.sort_values("mean", ascending=False, kind="stable")
    table, note = _largest(ranked, most, "pairs")
    pairs = [(label(world, 24, 1), label(other, 24, 1)) for world, other in table.index]
    between = "\nvs " if max(len(world + other) for world, other in pairs) > 20 else " vs "
    chart = Forest(ax, list(map(between.join, pairs)))
    chart.intervals(table)
    chart.unfairness_axis("x", audit.context.tolerance)
    return chart.finish(UNFAIRNESS + note)


def by_variable(audit: AnyAudit, *, most: int = 12, ax: Axes | None = None) -> Axes:
    """Each variable's part of logged unfairness, or of a shift: the `most` largest."""
    audit = subject_or_score(audit)
    table, note = _largest(audit.by_variable, most, "parts")
    chart = Forest(ax, list(map(label, table.index)))
    ax = chart.ax
    ax.axvline(0, color=GREY, lw=0.8)
    direct = table.index.isin(audit.context.data.schema.sensitive)
    chart.intervals(table, direct, RED, "s", "directly")
    chart.intervals(table, ~direct, name="through this variable")
    if isinstance(audit, ScoreResult):
        return chart.finish(f"Part of the shift in the score{note}")
    if audit._schema.dosed:
        return chart.finish(f"Part of the shift in {label(audit._schema.action, 24, 1)}{note}")
    ax.update_datalim([(0.01, 0)], updatey=False)  # So that a trifle looks like one.
    ax.autoscale_view(scaley=False)
    percent(ax.xaxis, "")
    return chart.finish(f"Part of unfairness (percentage points){note}")


def _curve(table: pd.DataFrame, tolerance: float | None, ax: Axes | None) -> Chart:
    """Unfairness along the table's index, as a line with a band."""
    chart = Chart(ax, 2.8)
    chart.band(table.index, table["lower"], table["upper"])
    marker = "o" if len(table) <= 40 else ""
    chart.line(table["mean"], lw=1.5 if len(table) <= 200 else 0.6, marker=marker, ms=3.5)
    chart.unfairness_axis("y", tolerance)
    return chart


def thresholds(audit: ScoreResult) -> pd.DataFrame:
    """`by_threshold`, without those that only a few people's scores reach, or fall short of."""
    table = audit.by_threshold
    sides = np.minimum(table["most"], 1 - table["fewest"]) * len(audit.context.data)
    return table[~disclosure.few(sides.round(6))]


def by_threshold(audit: ScoreResult, *, ax: Axes | None = None) -> Axes:
    """The share of decisions that change between worlds, at each threshold of a score."""
    require(audit, ScoreResult, "the result of causalrl.audit_score")
    chart = _curve(thresholds(audit), audit.context.tolerance, ax)
    return chart.finish("Threshold of the score", "Decisions that change")


def by_step(audit: Audits, *, ax: Axes | None = None) -> Axes:
    """Logged unfairness at each step of follow-up, for that step's worst pair of worlds.

    Steps with fewer than five people are left out, and one more if the whole would give them back.
    """
    audit = subject_audit(audit)
    pooled = disclosure.pools(audit.context.data.attended)[-1]
    table = audit.by_step.drop(pooled if len(pooled) > 1 else [])
    chart = _curve(table, audit.context.tolerance, ax)
    chart.step_axis(max(table.index, default=0))
    return chart.finish(STEP, "Unfairness")


def _by_world(audit: PolicyAudit, most: int, ax: Axes | None) -> Axes:
    """How much higher or lower the dose is in each world than over all worlds."""
    table, note = _largest(audit.by_world, most, "differences")
    chart = Forest(ax, [label(world, 24, 1) for world in table.index])
    chart.ax.axvline(0, color=GREY, lw=0.8)
    chart.intervals(table)
    reach = 1.1 * max(abs(table[["lower", "upper"]]).max(axis=None), (audit.margin or 1) / 2)
    chart.ax.set_xlim(-reach, reach)
    return chart.finish(f"← lower      higher →\n({label(audit._schema.action, 24, 1)}){note}")


def by_action(audit: Audits, *, most: int = 16, ax: Axes | None = None) -> Axes:
    """How much more or less often each action is chosen in each world than over all worlds.

    Only the `most` largest differences are drawn. For a dose, they are in its mean.
    """
    audit = subject_audit(audit)
    if audit._schema.dosed:
        return _by_world(audit, most, ax)
    table, note = _largest(audit.by_action, most, "differences")
    names = [f"{label(world, 18, 1)}: {label(action, 12, 1)}" for world, action in table.index]
    chart = Forest(ax, names, -0.03)
    chart.ax.axvline(0, color=GREY, lw=0.8)
    for k, action in enumerate(audit.context.data.schema.actions):
        chart.intervals(table, [taken == action for _, taken in table.index], **series_style(k))
    reach = 1.1 * max(abs(table[["mean", "lower", "upper"]]).max(axis=None), 0.005)
    chart.ax.set_xlim(-reach, reach)
    percent(chart.ax.xaxis, "")
    return chart.finish(f"← less often      more often →\n(percentage points){note}")


def by_person(audit: Audits, *, ax: Axes | None = None) -> Axes:
    """How many people have each share of their decisions changed. It shows no one's id.

    A bar of fewer than five is merged with its neighbours, and the last takes all who lie beyond.
    """
    shares = subject_audit(audit).by_person["unfairness"].dropna().to_numpy()
    reached = Extent.of(shares).high
    top = next((share for share in (0.01, 0.02, 0.05, 0.1, 0.25, 0.5) if share >= reached), 1.0)
    edges = np.linspace(0, top, _BARS + 1)
    held = one_hot(np.digitize(shares, edges[1:-1]), _BARS)
    chart = Chart(ax, 2.8)
    for run in disclosure.runs(held):
        left = edges[run.start + held[:, run].any(0).argmax()]
        width = edges[run.stop] - left - 0.004 * top
        chart.ax.bar(left, held[:, run].sum(), width, align="edge", color=BLUE)
    chart.unfairness_axis("x")
    chart.ax.yaxis.set_major_locator(round_ticks(6, integer=True))
    return chart.finish("Share of a person's decisions that change", "People")
