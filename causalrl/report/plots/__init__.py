"""Plots of audits and models.

Each function draws on `ax`, or else on a new pyplot figure, and returns the axes. Points are
means, and bars and bands are 90% intervals.
"""

from causalrl.report.plots.behaviour import decisions
from causalrl.report.plots.cohort import flow
from causalrl.report.plots.curves import arms, survival, value_by_step
from causalrl.report.plots.diagram import dag
from causalrl.report.plots.evidence import (
    predictions,
    residuals,
    sensitivity,
    value_by_group,
    values,
)
from causalrl.report.plots.forecasts import forecast
from causalrl.report.plots.groups import calibration
from causalrl.report.plots.person import story
from causalrl.report.plots.unfairness import (
    by_action,
    by_pair,
    by_person,
    by_step,
    by_threshold,
    by_variable,
    frontier,
    policies,
)

__all__ = [
    "arms",
    "by_action",
    "by_pair",
    "by_person",
    "by_step",
    "by_threshold",
    "by_variable",
    "calibration",
    "dag",
    "decisions",
    "flow",
    "forecast",
    "frontier",
    "policies",
    "predictions",
    "residuals",
    "sensitivity",
    "story",
    "survival",
    "value_by_group",
    "value_by_step",
    "values",
]
