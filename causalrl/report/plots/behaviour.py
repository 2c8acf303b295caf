"""The plot of what a policy decides."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from causalrl.auditing.findings import PolicyAudit
from causalrl.data.extremes import Extent
from causalrl.errors import CausalRLError, listing
from causalrl.report import disclosure
from causalrl.report.breakdown import groups_of
from causalrl.report.discretion import Discretion
from causalrl.report.plots import canvas
from causalrl.report.plots.canvas import label
from causalrl.report.plots.unfairness import Audits

_BINS, _ROWS, _MOST_GROUPS = 16, 50, 6


def _stretches(values: np.ndarray, person: np.ndarray, *, labelled: bool) -> np.ndarray:
    """For one group's decisions, the stretch of the state that each is in, or -1 if none is."""
    distinct, places = np.unique(values, return_inverse=True)
    if not labelled and len(distinct) > 12:
        count = int(np.clip(len(values) // _ROWS, 3, _BINS))
        places = np.quantile(values, np.arange(1, count) / count).searchsorted(values)
    people, own = np.unique(person, return_inverse=True)
    held = np.zeros((len(people), places.max() + 1), bool)
    held[own, places] = True
    stretch = np.full(held.shape[1], -1)
    for k, run in enumerate(disclosure.runs(held)):
        stretch[run] = k
    return stretch[places]


def _binned(audit: PolicyAudit, state: str) -> Iterator[pd.DataFrame]:
    """For each action, where it was allowed: by group and stretch of the state, the state's mean
    `x`, the action's `share` and the number of decisions."""
    data = audit.context.data
    person, values = np.nonzero(data.attended)[0], data.values[state][data.attended]
    known, labelled = ~np.isnan(values), bool(data.schema.columns[state].levels)
    if known.any():  # So that no point, and no end of the axis, is pulled to an outlier.
        values[known] = Extent.of(values[known], person[known]).inner
    group = np.argmax([x.members for x in groups_of(data)], 0)[person]
    for chosen, allowed in zip(audit._chosen.T, data.choices[data.attended].T, strict=True):
        places = np.full(len(values), -1)
        for own in (known & allowed & (group == k) for k in np.unique(group[known & allowed])):
            places[own] = _stretches(values[own], person[own], labelled=labelled)
        rows = pd.DataFrame({"mass": 1.0, "x": values, "share": chosen}).mul(data.mass[person], 0)
        kept = places >= 0
        cells = rows[kept].groupby([group[kept], places[kept]])
        yield cells[["x", "share"]].sum().div(cells.mass.sum(), axis=0).assign(rows=cells.size())


def responses(audit: PolicyAudit, state: str) -> np.ndarray:
    """For each action, how much its share varies along the state, within groups."""
    return np.array(
        [
            cells.rows @ (cells.share - cells.share.groupby(level=0).transform("mean")) ** 2
            for cells in _binned(audit, state)
        ]
    )


def _nearest(values: np.ndarray, means: np.ndarray) -> np.ndarray:
    distinct = np.unique(values[~np.isnan(values)])
    return distinct[np.abs(means[:, None] - distinct).argmin(1)]


def decisions(
    audit: Audits, state: str | None = None, *, action: Any = None, ax: Axes | None = None
) -> Axes:
    """How often the policy takes an action along a state, for each group's own people.

    By default they are the state and the action that go together most. Each point stands for at
    least five people, and is rounded to five of its decisions or more. The six largest groups are
    drawn. Other states vary along a line too, so it does not show this one's effect.
    """
    audit = canvas.one(audit)
    data, schema = audit.context.data, audit.context.data.schema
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
    pools = groups_of(data)
    groups = sorted(sorted(drawn, key=lambda k: -pools[k].people)[:_MOST_GROUPS])
    levels, entries = schema.columns[state].levels, []
    joined = not levels or schema.columns[state].ordered or len(levels) == 2
    styles = canvas.styles(range(schema.worlds), [pools[k].worlds[0] for k in groups])
    # An exact mean of a few distinct values would tell how many people had each.
    discrete = levels or len(np.unique(data.values[state])) <= 13
    for k, (colour, marker) in zip(groups, styles, strict=True):
        x, y, rows = (cells.loc[k, name].to_numpy() for name in ("x", "share", "rows"))
        units = np.array([disclosure.unit(count) for count in rows])
        x = _nearest(data.values[state], x) if discrete else x
        style: dict[str, Any] = {"color": colour, "marker": marker, "ms": 4, "lw": 1.3 * joined}
        entries.append((ax.plot(x, (y / units).round() * units, **style)[0], pools[k].name))
    if entries:
        canvas.legend(ax, entries, label(", ".join(schema.sensitive), 40, 1))
    else:
        ax.text(0.5, 0.5, "Too few decisions to draw", ha="center", transform=ax.transAxes)
    if levels:
        rare = Discretion(data).rare_labels.get(state, ())
        canvas.ticks(ax.xaxis, ["" if level in rare else level for level in levels])
    elif set(cells["x"].round(9)) <= {0, 1}:
        ax.set_xticks([0, 1])
    ax.set_ylim(-0.03, 1.03)
    canvas.percent(ax.yaxis)
    where = ", where allowed" * bool(schema.allowed)
    note = f"\nThe {len(groups)} largest of {len(drawn)} groups" * (len(drawn) > len(groups))
    canvas.name_axes(ax, label(state, 40, 1) + note, label(f"Chooses {action}{where}", 26))
    return ax
