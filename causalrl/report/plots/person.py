"""Plots of one person's history in each world."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from causalrl.auditing import story as telling
from causalrl.auditing.findings import PolicyAudit
from causalrl.errors import require_among
from causalrl.evaluation.observed.group_metrics import MEAN_DOSE
from causalrl.report.plots.canvas import (
    COLOURS,
    GREY,
    LITERAL,
    MOST_GROUPS,
    Audits,
    Chart,
    Forest,
    Style,
    label,
    series_style,
    subject_audit,
)

_HATCHES = ("", "///", "...", "xxx")
"""What tells actions apart once the colours have run out."""


class Story:
    """A person's histories in each world. `person` is an id, or True for the most affected."""

    def __init__(self, audit: PolicyAudit, person: Any) -> None:
        self.most_affected = person is True
        self.id = audit.by_person.index[0] if person is True else person
        self.data = audit.context.data
        schema = self.schema = self.data.schema
        self.table = telling.story(audit, self.id)
        self.names = telling.story_worlds(schema)
        self.times = self.table.index.get_level_values(0)[:: len(self.names)].astype(str).tolist()
        self.own = self.column("factual")[0].argmax()
        """The person's real world."""
        columns = [MEAN_DOSE] if schema.dosed else [f"p({action})" for action in schema.actions]
        self.answers = np.dstack([*map(self.column, columns)])
        """The probabilities, or else the mean dose alone: (step, world, action)."""
        changes = abs(self.answers - self.answers[:, [self.own]]).sum(-1).mean(0)
        changes[self.own] = np.inf
        worlds = np.argsort(-changes, kind="stable")[:MOST_GROUPS]
        self.shown = {world: str(self.names[world]) for world in worlds}
        """The real world, and then those in which the decisions change most, with their names."""
        self.shown[self.own] += " (real)"

    def column(self, name: str) -> np.ndarray:
        """A column of the table, as (step, world)."""
        return self.table[name].to_numpy().reshape(-1, len(self.names))

    def state(self, name: str) -> np.ndarray:
        """A state's numbers or labels, as (step, world)."""
        return self.column(telling.story_column(name))

    def mix(self, step: int, world: int) -> zip:
        """Each action with its probability, at a step in a world."""
        return zip(self.schema.actions, self.answers[step, world], strict=True)

    def draw(self, state: str | None, ax: Axes | None) -> Axes:
        """Plot a state in each world or, without one, the decisions."""
        if state is None and self.schema.dosed:
            state = str(self.schema.action)
        chart = self._decisions(ax) if state is None else self._course(state, ax)
        chart.ax.set_xlim(-0.5, len(self.times) - 0.5)
        chart.label_axis(self.times)
        time = label(self.schema.time, 40, 1)
        if len(self.names) > MOST_GROUPS:
            time += f"\nThe real world, and the {MOST_GROUPS - 1} that differ most"
        if state is None:
            return chart.finish(time, legend="The policy's choice")
        return chart.finish(time, label(state, 26))

    def _decisions(self, ax: Axes | None) -> Chart:
        """A row for each world, in which each step's bar is split among the actions."""
        chart = Forest(ax, [label(name, 16) for name in self.shown.values()], 0.16)
        chart.ax.grid(False)
        edges = np.arange(len(self.times) + 1) - 0.5
        heights = 0.8 * self.answers[:, list(self.shown)].T  # (action, row, step)
        tops = np.arange(len(self.shown))[:, None] + 0.4 - heights.cumsum(0)
        for k, action in enumerate(self.schema.actions):
            if heights[k].any():
                style: Style = {"fc": COLOURS[k % 8], "hatch": _HATCHES[k // 8 % 4], "lw": 0}
                for top, height in zip(tops[k], heights[k], strict=True):
                    chart.ax.stairs(top, edges, baseline=top + height, fill=True, **style)
                chart.keys[Patch(**style)] = action
        if len(self.times) <= 60:
            chart.ax.vlines(edges, -0.4, len(self.shown) - 0.6, "white", lw=0.6)
        return chart

    def _course(self, state: str, ax: Axes | None) -> Chart:
        """A line for the state, or for the policy's dose, in each world."""
        chart = Chart(ax, 2.7)
        ax = chart.ax
        column = self.schema.columns[state]
        shown = self.answers if state == self.schema.action else self.state(state)
        values = column.encode(shown.ravel()).reshape(len(self.times), -1)
        for k, (world, name) in enumerate(self.shown.items()):
            style = series_style(world if len(self.names) <= MOST_GROUPS else k - 1, lw=1.2, ms=4.5)
            if world == self.own:
                style = series_style(0, color=COLOURS[6], lw=1.8, ms=3, zorder=3)
            if len(values) > 60:
                style["marker"] = ""
            if len(values) > 200:
                style["lw"] = 0.6
            chart.line(values[:, world], name=name, **style)
        known = values[~np.isnan(values)]
        if column.levels is not None:
            used = np.unique(known).astype(int)
            ax.set_yticks(used, [label(column.levels[k], 14, 1) for k in used], **LITERAL)
        if len(known):
            # On an axis that spans less than people differ by, a trifle would look large.
            everyone = self.data.values[state]
            ends = known.mean() + np.nanstd(everyone) * np.array([-1, 1])
            ends = ends.clip(np.nanmin(everyone), np.nanmax(everyone))
            ax.update_datalim(np.c_[ends, ends], updatex=False)
            ax.autoscale_view()
        else:
            ax.text(0.5, 0.5, "Never recorded", ha="center", color=GREY, transform=ax.transAxes)
        return chart


def story(
    audit: Audits, person: Any = None, *, state: str | None = None, ax: Axes | None = None
) -> Axes:
    """The policy's decisions for one person in each world or, given a `state`, its course there.

    The person is by default the most affected. A decision's bar is split by the chance of each
    action. Of many worlds, the real one is drawn with the five in which decisions change most.
    """
    audit = subject_audit(audit)
    if state is not None:
        require_among(state, audit.context.data.schema.states, "No state is named")
    return Story(audit, True if person is None else person).draw(state, ax)
