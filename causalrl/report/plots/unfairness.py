"""Plots of how unfair policies are, and to whom."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from causalrl.auditing.findings import PolicyAudit, care_first, value_of
from causalrl.auditing.result import AuditResult
from causalrl.auditing.scores import ScoreResult
from causalrl.data.extremes import Extent
from causalrl.errors import CausalRLError
from causalrl.report import disclosure
from causalrl.report.plots import canvas
from causalrl.report.plots.canvas import BLUE, COLOURS, GREY, LITERAL, MARKERS, RED, SMALL, label

Audits = PolicyAudit | Mapping[str, PolicyAudit]
_UNFAIRNESS = "Unfairness (decisions that change)"


def _summaries(audits: Mapping[str, PolicyAudit], measure: str) -> pd.DataFrame:
    return pd.DataFrame([getattr(audit, measure).summary() for audit in audits.values()])


def _named(name: str, audit: PolicyAudit, width: int, lines: int) -> str:
    flag = " (constant)" if audit.constant and name != "constant" else ""
    return label(name, width, lines) + flag


def _largest(table: pd.DataFrame, most: int, what: str) -> tuple[pd.DataFrame, str]:
    """The rows furthest from zero, in their own order, and a note if some were left out."""
    if most < 1:
        raise CausalRLError(f"most must be at least 1, not {most}.")
    kept = np.sort(np.argsort(-table["mean"].abs().to_numpy(), kind="stable")[:most])
    return table.iloc[kept], f"\nThe {most} largest of {len(table)} {what}" * (len(table) > most)


def policies(audits: Audits, *, ax: Axes | None = None) -> Axes:
    """Each policy's logged and deployed unfairness, against the tolerance."""
    found = care_first(canvas.several(audits))
    ax = canvas.rows(ax, [_named(name, audit, 18, 2) for name, audit in found.items()], 0.16)
    at = np.arange(len(found))
    logged = canvas.intervals(ax, _summaries(found, "unfairness"), at - 0.15)
    deployed = canvas.intervals(
        ax, _summaries(found, "deployed_unfairness"), at + 0.15, COLOURS[1], "s"
    )
    limit = canvas.mark_tolerance(ax, canvas.one(found).context.tolerance, "x")
    canvas.legend(ax, [(logged, "logged"), (deployed, "deployed"), *limit])
    canvas.from_zero(ax, "x")
    canvas.name_axes(ax, _UNFAIRNESS)
    return ax


def _spread(wanted: np.ndarray, gap: float) -> np.ndarray:
    """Ascending places from 0 to 1, moved apart until `gap` separates each from the next."""
    steps = gap * np.arange(len(wanted))
    slack = wanted - steps
    pushed = (np.maximum.accumulate(slack) + np.minimum.accumulate(slack[::-1])[::-1]) / 2
    return pushed.clip(gap / 2, 1 - gap / 2 - steps[-1]) + steps


def frontier(audits: Audits, *, ax: Axes | None = None) -> Axes:
    """Value against logged unfairness. The best policies lie towards the top left."""
    found = canvas.several(audits)
    ax = canvas.axes(ax, max(3.0, 1.0 + 0.2 * len(found)))
    x = _summaries(found, "unfairness")
    y = pd.DataFrame([value_of(audit).summary() for audit in found.values()])
    ax.hlines(y["mean"], x["lower"], x["upper"], color=BLUE, lw=1.4, alpha=0.6)
    ax.vlines(x["mean"], y["lower"], y["upper"], color=BLUE, lw=1.4, alpha=0.6)
    ax.plot(x["mean"].to_numpy(), y["mean"].to_numpy(), "o", color=BLUE, ms=5.5)
    if limit := canvas.mark_tolerance(ax, canvas.one(found).context.tolerance, "x"):
        canvas.legend(ax, limit)
    canvas.from_zero(ax, "x")
    # Points often coincide, so the names stand in a column at the side, where they cannot collide.
    (low, high), order = ax.get_ylim(), np.lexsort((x["mean"], y["mean"]))
    heights = _spread((y["mean"].to_numpy()[order] - low) / (high - low), 1 / max(len(found), 11))
    names = [_named(name, audit, 18, 1) for name, audit in found.items()]
    for k, height in zip(order, heights, strict=True):
        ax.annotate(
            names[k],
            (x["mean"][k], y["mean"][k]),
            (1.04, height),
            textcoords="axes fraction",
            va="center",
            fontsize=SMALL,
            arrowprops={"arrowstyle": "-", "color": GREY, "lw": 0.6, "ls": ":", "relpos": (0, 0.5)},
            **LITERAL,
        )
    canvas.name_axes(ax, _UNFAIRNESS, "Value (higher is better)")
    return ax


def by_pair(audit: Audits, *, most: int = 12, ax: Axes | None = None) -> Axes:
    """Logged unfairness for each pair of worlds, worst first, up to `most` of them."""
    audit = canvas.one(audit)
    ranked = audit.by_pair.sort_values("mean", ascending=False, kind="stable")
    table, note = _largest(ranked, most, "pairs")
    pairs = [(label(world, 24, 1), label(other, 24, 1)) for world, other in table.index]
    between = "\nvs " if max(len(a + b) for a, b in pairs) > 20 else " vs "
    ax = canvas.rows(ax, [between.join(pair) for pair in pairs])
    canvas.intervals(ax, table)
    if limit := canvas.mark_tolerance(ax, audit.context.tolerance, "x"):
        canvas.legend(ax, limit)
    canvas.from_zero(ax, "x")
    canvas.name_axes(ax, _UNFAIRNESS + note)
    return ax


def by_variable(
    audit: AuditResult | Mapping[str, PolicyAudit], *, most: int = 12, ax: Axes | None = None
) -> Axes:
    """Each variable's part of logged unfairness, or of a score's shift: the `most` largest."""
    audit = canvas.judged(audit)
    table, note = _largest(audit.by_variable, most, "parts")
    ax = canvas.rows(ax, [label(name) for name in table.index])
    ax.axvline(0, color=GREY, lw=0.8)
    direct = table.index.isin(audit.context.data.schema.sensitive)
    paths = (direct, RED, "s", "directly"), (~direct, BLUE, "o", "through this variable")
    canvas.legend(
        ax,
        [
            (canvas.intervals(ax, table[rows], np.flatnonzero(rows), colour, marker), words)
            for rows, colour, marker, words in paths
            if rows.any()
        ],
    )
    if isinstance(audit, ScoreResult):
        canvas.name_axes(ax, "Part of the shift in the score" + note)
        return ax
    ax.update_datalim([(0.01, 0)], updatey=False)  # So that a trifle looks like one.
    ax.autoscale_view(scaley=False)
    canvas.percent(ax.xaxis, "")
    canvas.name_axes(ax, "Part of unfairness (percentage points)" + note)
    return ax


def thresholds(audit: ScoreResult) -> pd.DataFrame:
    """`by_threshold`, without those that only a few people's scores reach, or fall short of."""
    table, people = audit.by_threshold, len(audit.context.data)
    sides = np.minimum(table["most"], 1 - table["fewest"]) * people
    return table[[not disclosure.few(round(side, 6)) for side in sides]]


def by_threshold(audit: ScoreResult, *, ax: Axes | None = None) -> Axes:
    """The share of decisions that change between worlds, at each threshold of a score."""
    if not isinstance(audit, ScoreResult):
        raise CausalRLError(
            f"This plot takes the result of causalrl.audit_score, not a {type(audit).__name__}."
        )
    ax, table = canvas.axes(ax, 2.8), thresholds(audit)
    cuts = table.index.to_numpy()
    canvas.band(ax, cuts, table["lower"], table["upper"])
    ax.plot(cuts, table["mean"].to_numpy(), color=BLUE, marker="o" * (len(cuts) <= 40), ms=3.5)
    if limit := canvas.mark_tolerance(ax, audit.context.tolerance, "y"):
        canvas.legend(ax, limit)
    canvas.from_zero(ax, "y")
    canvas.name_axes(ax, "Threshold of the score", "Decisions that change")
    return ax


def by_step(audit: Audits, *, ax: Axes | None = None) -> Axes:
    """Logged unfairness at each step of follow-up, for that step's worst pair of worlds.

    Steps with fewer than five people are left out, and one more if the whole would give them back.
    """
    audit, ax = canvas.one(audit), canvas.axes(ax, 2.8)
    pooled = disclosure.pools(audit.context.data.attended)[-1]
    table = audit.by_step.drop(pooled if len(pooled) > 1 else [])
    steps = table.index.to_numpy()
    canvas.band(ax, steps, table["lower"], table["upper"])
    marker, width = "o" * (len(steps) <= 40), 1.5 if len(steps) <= 200 else 0.6
    ax.plot(steps, table["mean"].to_numpy(), color=BLUE, lw=width, marker=marker, ms=3.5)
    if limit := canvas.mark_tolerance(ax, audit.context.tolerance, "y"):
        canvas.legend(ax, limit)
    canvas.whole_steps(ax, steps.max(initial=0))
    canvas.from_zero(ax, "y")
    canvas.name_axes(ax, "Step of follow-up (0 is the first)", "Unfairness")
    return ax


def by_action(audit: Audits, *, most: int = 16, ax: Axes | None = None) -> Axes:
    """How much more or less often each action is chosen in each world than over all worlds.

    Only the `most` largest differences are drawn.
    """
    audit = canvas.one(audit)
    table, note = _largest(audit.by_action, most, "differences")
    ax = canvas.rows(ax, [f"{label(w, 18, 1)}: {label(a, 12, 1)}" for w, a in table.index], -0.03)
    ax.axvline(0, color=GREY, lw=0.8)
    for k, action in enumerate(audit.context.data.schema.actions):
        if len(at := np.flatnonzero([taken == action for _, taken in table.index])):
            canvas.intervals(ax, table.iloc[at], at, COLOURS[k % 8], MARKERS[k % 8])
    reach = 1.1 * max(table[["mean", "lower", "upper"]].abs().to_numpy().max(), 0.005)
    ax.set_xlim(-reach, reach)
    canvas.percent(ax.xaxis, "")
    canvas.name_axes(ax, "← less often      more often →\n(percentage points)" + note)
    return ax


def by_person(audit: Audits, *, ax: Axes | None = None) -> Axes:
    """How many people have each share of their decisions changed. It shows no one's id.

    A bar of fewer than five is merged with its neighbours, and the last takes all who lie beyond.
    """
    shares, ax = canvas.one(audit).by_person["unfairness"].dropna(), canvas.axes(ax, 2.8)
    reached = Extent.of(shares.to_numpy()).high
    top = next((x for x in (0.01, 0.02, 0.05, 0.1, 0.25, 0.5) if x >= reached), 1.0)
    edges = np.linspace(0, top, 26)
    held = edges[1:-1].searchsorted(shares, "right")[:, None] == np.arange(25)
    for run in disclosure.runs(held):
        left = edges[run.start + held[:, run].any(0).argmax()]
        width = edges[run.stop] - left - 0.004 * top
        ax.bar(left, held[:, run].sum(), width, align="edge", color=BLUE)
    canvas.from_zero(ax, "x")
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    canvas.name_axes(ax, "Share of a person's decisions that change", "People")
    return ax
