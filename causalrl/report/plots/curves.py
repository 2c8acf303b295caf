"""Plots of what happens over follow-up: value so far, and survival."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from causalrl.auditing.context import AuditContext
from causalrl.auditing.findings import behaviour_first, is_behaviour
from causalrl.auditing.result import summarised
from causalrl.data import Trajectories
from causalrl.data.limits import FEWEST
from causalrl.errors import CausalRLError
from causalrl.evaluation.observed.kaplan_meier import kaplan_meier
from causalrl.report.comparisons import arms_of
from causalrl.report.disclosure import rounded
from causalrl.report.plots.canvas import (
    COLOURS,
    GREY,
    MOST_GROUPS,
    Audits,
    Chart,
    named_audits,
    percent,
    round_ticks,
    subject_audit,
    value_title,
)

_RECORDED: dict[str, Any] = {"ls": "", "marker": "o", "ms": 4, "mfc": "white"}
"""The style of the points that come from the records."""


class _Curves(Chart):
    """Curves from entry, at which all have the value `start`, to the end of each step."""

    def __init__(self, ax: Axes | None, context: AuditContext, start: float) -> None:
        super().__init__(ax, 3.2)
        schema = context.data.schema
        self.horizon = context.goal.horizon
        clock = schema.clock
        column = schema.end or (schema.has_time and not schema.counted and schema.time)
        timed = column and not (clock.irregular or clock.origin or clock.visits or schema.wide)
        self.step = clock.step if timed else 1
        self.title = f"Follow-up, in units of {column}" if timed else "Steps of follow-up"
        self.start = start
        self.ax.xaxis.set_major_locator(round_ticks(7, integer=self.step >= 1))

    def curve(self, table: pd.DataFrame, name: Any, number: int) -> None:
        """Draw a numbered curve, with its band."""
        times = self.step * np.r_[0, table.index + 1]
        mean, lower, upper = (np.r_[self.start, table[x]] for x in ("mean", "lower", "upper"))
        self.band(times, lower, upper, COLOURS[number], 0.13)
        self.line(times, mean, name=name, color=COLOURS[number], lw=1.6)

    def recorded(self, data: Trajectories, number: int, risk: bool = False) -> None:
        """Draw these people's Kaplan-Meier estimate, or its complement, beside a numbered curve.

        It is rounded to five people's worth, and stops where fewer are at risk.
        """
        if len(data) < FEWEST:
            return
        table = kaplan_meier(data, 0).query(f"at_risk >= {FEWEST} and step < {self.horizon}")
        shares = rounded(table["mean"], len(data))
        times = self.step * (table.index + 1)
        self.line(times, 1 - shares if risk else shares, color=COLOURS[number], **_RECORDED)
        if "Kaplan-Meier" not in self.keys.values():
            self.keys[Line2D([], [], color=GREY, **_RECORDED)] = "Kaplan-Meier"

    def done(self, title: str) -> Axes:
        self.ax.set_xlim(left=0)
        self.keys = dict(sorted(self.keys.items(), key=lambda key: key[1] == "Kaplan-Meier"))
        return self.finish(self.title, title)


def _shown(audits: Audits) -> list[tuple[int, Any, Any]]:
    """The first few audits, numbered, with the logged care's first."""
    named = list(behaviour_first(named_audits(audits)).items())[:MOST_GROUPS]
    return [(number, name, audit) for number, (name, audit) in enumerate(named)]


def _number_of_records(shown: list[tuple[int, Any, Any]]) -> int:
    """The records have the logged care's colour if that is drawn, and otherwise their own."""
    _, _, first = shown[0]
    return 0 if is_behaviour(first) else MOST_GROUPS


def value_by_step(audits: Audits, *, ax: Axes | None = None) -> Axes:
    """The value so far under each of up to six policies. If that is the risk of an ending, the
    points are one less the Kaplan-Meier estimate."""
    context = subject_audit(audits).context
    schema = context.data.schema
    chart = _Curves(ax, context, 0.0)
    shown = _shown(audits)
    for number, name, audit in shown:
        chart.curve(audit.value_by_step, name, number)
    is_risk = schema.reward in schema.made and not any(schema.payoffs) and {*schema.endings} == {1}
    if is_risk and context.goal.gamma == 1:
        chart.recorded(context.data, _number_of_records(shown), risk=True)
    return chart.done(value_title(schema, "Value so far"))


def _survival_axis(chart: _Curves) -> Axes:
    chart.ax.set_ylim(top=1.02)
    percent(chart.ax.yaxis)
    return chart.done("Share with no ending yet")


def survival(audits: Audits, *, ax: Axes | None = None) -> Axes:
    """Survival under each of up to six policies, beside the records' Kaplan-Meier estimate."""
    context = subject_audit(audits).context
    chart = _Curves(ax, context, 1.0)
    shown = _shown(audits)
    for number, name, audit in shown:
        chart.curve(audit.survival, name, number)
    chart.recorded(context.data, _number_of_records(shown))
    return _survival_axis(chart)


def arms(audit: Audits, *, ax: Axes | None = None) -> Axes:
    """Each arm of a trial, were everyone in it: its survival or, with no ending, its value so far.

    If an arm is given once and kept, the points are the Kaplan-Meier estimate of its own people.
    """
    audit = subject_audit(audit)
    data = audit.context.data
    schema = data.schema
    performances = arms_of(audit)
    if not performances:
        raise CausalRLError(
            "This plot takes a trial of a few arms, with a reward. Read it with randomised=True."
        )
    ends = schema.terminal and not schema.closed
    chart = _Curves(ax, audit.context, 1.0 if ends else 0.0)
    for number, (action, performance) in enumerate(performances.items()):
        draws = performance.survival if ends else performance.so_far
        chart.curve(summarised(draws, range(draws.shape[1]), "step"), action, number)
        if ends and schema.kept:
            chart.recorded(
                data.take(schema.action_column.nearest(data.taken[:, 0]) == number), number
            )
    return _survival_axis(chart) if ends else chart.done(value_title(schema, "Value so far"))
