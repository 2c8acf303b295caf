"""Plots that compare the real groups."""

import numpy as np
from matplotlib.axes import Axes

from causalrl.auditing.scores import ScoreResult
from causalrl.evaluation.observed import group_metrics
from causalrl.report.breakdown import Groups
from causalrl.report.disclosure import headcount, rounded
from causalrl.report.plots.canvas import MOST_GROUPS, Chart, largest, percent, require, series_style

_FEWEST_IN_A_POINT = 50
"""The fewest people behind a point, so that rounding moves it by five points at most."""


def calibration(audit: ScoreResult, *, ax: Axes | None = None) -> Axes:
    """How often the outcome followed at each score, in each of the six largest groups.

    Rates are rounded to five people's worth, and a point needs fifty people.
    """
    require(audit, ScoreResult, "the result of causalrl.audit_score")
    decisions = audit._groups.decisions
    bands = audit._bands
    groups = Groups(decisions.data)
    shown = dict(zip(groups.names, groups.members, strict=True))
    rates = group_metrics.calibration(decisions, bands, [shown], audit.context.plan.seed)["mean"]
    known = ~np.isnan(np.asarray(group_metrics.outcomes_of(decisions)))
    counted = np.transpose([*bands.values()]) & known[:, None]
    people = decisions.by_person(1.0 * counted) > 0
    kept, note = largest(groups.members.sum(1), MOST_GROUPS)
    chart = Chart(ax, 3.1)
    for number, group in enumerate(kept):
        name = groups.names[group]
        points = [
            (score, rounded(rates[score, name], count))
            for score, count in zip(bands, headcount(people[shown[name]]), strict=True)
            if count >= _FEWEST_IN_A_POINT
        ]
        if points:
            chart.line(*np.transpose(points), name=name, **series_style(number, ms=4, lw=1.2))
    chart.ax.set_ylim(0, 1)
    percent(chart.ax.yaxis)
    return chart.finish(f"Score{note}", "Share with the outcome")
