"""The plot of what a policy decides."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from causalrl.auditing.findings import PolicyAudit
from causalrl.data.extremes import Extent
from causalrl.errors import require_among
from causalrl.report import disclosure
from causalrl.report.breakdown import Groups
from causalrl.report.discretion import rare_labels
from causalrl.report.plots.canvas import (
    MOST_GROUPS,
    Audits,
    Chart,
    label,
    largest,
    percent,
    series_style,
    subject_audit,
)

_MOST_BINS = 16
"""The most points on a group's line."""
_ROWS_PER_BIN = 50
"""The decisions that a point should stand for."""
_FEW_VALUES = 12
"""A state with no more distinct values than this has a point at each."""


def _bins(values: np.ndarray, person: np.ndarray, labelled: bool) -> Any:
    """For one group's decisions, the bin of the state that each is in, or NaN if there is none.

    Bins are levels or quantiles, merged with their neighbours until each has five people.
    """
    distinct, places = np.unique(values, return_inverse=True)
    if not labelled and len(distinct) > _FEW_VALUES:
        count = np.clip(len(values) // _ROWS_PER_BIN, 3, _MOST_BINS)
        places = np.quantile(values, np.arange(1, count) / count).searchsorted(values)
    people, rows = np.unique(person, return_inverse=True)
    held = np.zeros((len(people), places.max() + 1), bool)
    held[rows, places] = True
    ends = [run.stop for run in disclosure.runs(held)]
    return np.digitize(places, ends) if ends else np.nan


def _binned(audit: PolicyAudit, state: str) -> Iterator[pd.DataFrame]:
    """For each action, a table of the decisions at which it was allowed, by group and bin.

    It has the state's mean `x`, the action's `share` and the number of `rows`. For a numeric action
    there is one table, whose `share` is the mean dose.
    """
    data = audit.context.data
    person = np.nonzero(data.attended)[0]
    values = data.values[state][data.attended]
    known = ~np.isnan(values)
    if known.any():  # So that no point, and no end of the axis, is pulled to an outlier.
        values[known] = Extent.of(values[known], person[known]).inner
    group = Groups(data).members.argmax(0)[person]
    columns = audit._chosen.T, data.choices[data.attended].T
    if data.schema.dosed:
        decisions = audit._decisions
        columns = np.array([decisions.doses]), decisions.chosen.sum(1)[None] > 0
    for chosen, allowed in zip(*columns, strict=True):
        bins = np.full(len(values), np.nan)
        for k in np.unique(group[known & allowed]):
            own = known & allowed & (group == k)
            bins[own] = _bins(values[own], person[own], bool(data.schema.columns[state].levels))
        rows = pd.DataFrame({"weight": 1.0, "x": values, "share": chosen}).mul(data.mass[person], 0)
        cells = rows.groupby([group, bins])
        yield cells.sum().div(cells.weight.sum(), 0).assign(rows=cells.size())


def _responses(audit: PolicyAudit, state: str) -> np.ndarray:
    """For each action, the sum of squares of its share along the state, within groups."""
    return np.array(
        [
            cells.rows @ (cells.share - cells.share.groupby(level=0).transform("mean")) ** 2
            for cells in _binned(audit, state)
        ]
    )


def ranked_states(audit: PolicyAudit) -> list[str]:
    """The states, beginning with the one that goes with the decision most."""
    return sorted(audit.context.data.schema.states, key=lambda name: -_responses(audit, name).max())


def decisions(
    audit: Audits, state: str | None = None, *, action: Any = None, ax: Axes | None = None
) -> Axes:
    """How often the policy takes an action, or its mean dose, along a state, for each group's own
    people.

    By default they are the state and the action that go together most. Each point stands for at
    least five people, and is rounded to five of its decisions or more. The six largest groups are
    drawn. Other states vary along a line too, so it does not show this one's effect.
    """
    audit = subject_audit(audit)
    data = audit.context.data
    schema = data.schema
    if state is None:
        state = ranked_states(audit)[0]
    require_among(state, schema.states, "No state is named")
    if action is None:  # Of two that tie, the later is usually the active one.
        action = schema.actions[::-1][_responses(audit, state).round(9)[::-1].argmax()]
    require_among(action, schema.actions, "No action is")
    cells = list(_binned(audit, state))[0 if schema.dosed else schema.actions.index(action)]
    groups = Groups(data)
    drawn = cells.index.unique(0)
    kept, note = largest(groups.members[drawn].sum(1), MOST_GROUPS)
    levels = schema.columns[state].levels
    joined = not levels or schema.columns[state].ordered or len(levels) == 2
    distinct = np.unique(data.values[state])
    chart = Chart(ax, 2.9)
    for k, group in enumerate(drawn[kept]):
        _, x, shares, rows = cells.loc[group].to_numpy().T
        # An exact mean of a few distinct values would tell how many people had each.
        if levels or len(distinct) <= _FEW_VALUES + 1:  # The one is for NaN.
            x = distinct[np.nanargmin(abs(x[:, None] - distinct), 1)]
        units = list(map(disclosure.unit, rows))
        if schema.dosed:
            units = [schema.action_column.resolution / 5] * len(rows)
        number = groups.worlds[group][0] if schema.worlds <= 8 else k
        style = series_style(number, ms=4, lw=1.3 if joined else 0, name=groups.names[group])
        chart.line(x, (shares / units).round() * units, **style)
    ax = chart.ax
    if cells.empty:
        ax.text(0.5, 0.5, "Too few decisions to draw", ha="center", transform=ax.transAxes)
    if levels:
        rare = rare_labels(data, state)
        chart.label_axis(["" if level in rare else level for level in levels])
    elif set(cells.x.round(9)) <= {0, 1}:
        ax.set_xticks([0, 1])
    title = f"Mean {schema.action}"
    if not schema.dosed:
        ax.set_ylim(-0.03, 1.03)
        percent(ax.yaxis)
        title = f"Chooses {action}" + ", where allowed" * bool(schema.allowed)
    return chart.finish(
        label(state, 40, 1) + note,
        label(title, 26),
        legend=label(", ".join(schema.sensitive), 40, 1),
    )
