"""The plot of what a policy decides."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from causalrl.data.limits import FEWEST
from causalrl.errors import CausalRLError, listing
from causalrl.evaluation.findings import Findings
from causalrl.report import canvas
from causalrl.report.canvas import label
from causalrl.report.unfairness import Audits

_BINS, _FEWEST, _MOST_GROUPS = 16, 10, 6


def _binned(audit: Findings, state: str) -> Iterator[pd.DataFrame]:
    """For each action, where it was allowed: by group and stretch of the state, the state's mean
    `x`, the action's `share` and the number of decisions."""
    data = audit.setting.data
    person, values = np.nonzero(data.attended)[0], data.values[state][data.attended]
    known, allowed, world = ~np.isnan(values), data.choices[data.attended], data.world[person]
    places = values.copy()
    smooth = not data.schema.columns[state].levels and len(np.unique(values[known])) > 12
    for own in (known & (world == k) for k in np.unique(world[known]) if smooth):
        count = int(np.clip(own.sum() // 30, 3, _BINS))
        places[own] = np.quantile(values[own], np.arange(1, count) / count).searchsorted(
            values[own]
        )
    for chosen, open_ in zip(audit._chosen.T, allowed.T, strict=True):
        rows = pd.DataFrame({"mass": 1.0, "x": values, "share": chosen}).mul(data.mass[person], 0)
        kept = known & open_
        cells = rows.assign(person=person)[kept].groupby([world[kept], places[kept]])
        means = cells[["x", "share"]].sum().div(cells.mass.sum(), axis=0).assign(rows=cells.size())
        yield means[(means.rows >= _FEWEST) & (cells.person.nunique() >= FEWEST)]


def responses(audit: Findings, state: str) -> np.ndarray:
    """For each action, how much its share varies along the state, within groups."""
    return np.array(
        [
            cells.rows @ (cells.share - cells.share.groupby(level=0).transform("mean")) ** 2
            for cells in _binned(audit, state)
        ]
    )


def decisions(
    audit: Audits, state: str | None = None, *, action: Any = None, ax: Axes | None = None
) -> Axes:
    """How often the policy takes an action along a state, for each group's own people.

    By default they are the state and the action that go together most. Each point stands for at
    least ten recorded decisions, and the six largest groups are drawn. Other states vary along a
    line too, so it does not show this one's effect.
    """
    audit = canvas.one(audit)
    data, schema = audit.setting.data, audit.setting.data.schema
    if state is None:
        state = max(schema.states, key=lambda name: responses(audit, name).max())
    if state not in schema.states:
        raise CausalRLError(
            f"No state is named {state!r}. Choose from {listing(schema.states, 30)}."
        )
    if action is None:  # Of two that tie, the later is usually the active one.
        action = schema.actions[::-1][responses(audit, state).round(9)[::-1].argmax()]
    if action not in schema.actions:
        raise CausalRLError(f"No action is {action!r}. Choose from {listing(schema.actions, 30)}.")
    cells, ax = [*_binned(audit, state)][schema.actions.index(action)], canvas.axes(ax, 2.9)
    drawn = cells.index.get_level_values(0).unique()
    groups = sorted(sorted(drawn, key=lambda k: -data.group_sizes[k])[:_MOST_GROUPS])
    levels, entries = schema.columns[state].levels, []
    joined = not levels or schema.columns[state].ordered or len(levels) == 2
    for k, (colour, marker) in zip(
        groups, canvas.styles(range(schema.worlds), groups), strict=True
    ):
        x, y = cells.loc[k, "x"], cells.loc[k, "share"]
        style: dict[str, Any] = {"color": colour, "marker": marker, "ms": 4, "lw": 1.3 * joined}
        entries.append((ax.plot(x.to_numpy(), y.to_numpy(), **style)[0], schema.world_names[k]))
    if entries:
        canvas.legend(ax, entries, label(", ".join(schema.sensitive), 40, 1))
    else:
        ax.text(0.5, 0.5, "Too few decisions to draw", ha="center", transform=ax.transAxes)
    if levels:
        canvas.ticks(ax.xaxis, levels)
    elif set(cells["x"].round(9)) <= {0, 1}:
        ax.set_xticks([0, 1])
    ax.set_ylim(-0.03, 1.03)
    canvas.percent(ax.yaxis)
    where = ", where allowed" * bool(schema.allowed)
    note = f"\nThe {len(groups)} largest of {len(drawn)} groups" * (len(drawn) > len(groups))
    canvas.name_axes(ax, label(state, 40, 1) + note, label(f"Chooses {action}{where}", 26))
    return ax
