"""Plots of one person's history in each world."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from causalrl.auditing import story as telling
from causalrl.auditing.findings import PolicyAudit
from causalrl.data import Schema, Trajectories
from causalrl.errors import CausalRLError, listing
from causalrl.report.plots import canvas
from causalrl.report.plots.canvas import COLOURS, GREY, LITERAL, MARKERS, label
from causalrl.report.plots.unfairness import Audits

_MOST_WORLDS, _HATCHES = 6, ("", "///", "...", "xxx")


@dataclass(frozen=True)
class Story:
    """A person's table of histories, as arrays whose first two axes are (step, world)."""

    data: Trajectories
    table: pd.DataFrame

    @classmethod
    def of(cls, audit: PolicyAudit, person: Any) -> Story:
        return cls(audit.context.data, telling.story(audit, person))

    @property
    def schema(self) -> Schema:
        return self.data.schema

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy().reshape(-1, self.schema.worlds)

    @property
    def times(self) -> list[str]:
        return self.table.index.get_level_values(0)[:: self.schema.worlds].astype(str).tolist()

    @property
    def own(self) -> int:
        return int(self.column("factual")[0].argmax())

    @property
    def probabilities(self) -> np.ndarray:
        return np.stack([self.column(f"p({action})") for action in self.schema.actions], -1)

    @property
    def changes(self) -> np.ndarray:
        """The total variation from the decision in the person's own world."""
        return np.abs(self.probabilities - self.probabilities[:, [self.own]]).sum(-1) / 2

    @property
    def shown(self) -> dict[int, str]:
        """The person's own world, then those in which most changes, with their names."""
        names = self.schema.world_names
        ranked = np.argsort(-self.changes.mean(0), kind="stable")
        others = [int(world) for world in ranked if world != self.own][: _MOST_WORLDS - 1]
        return {self.own: f"{names[self.own]} (real)"} | {w: str(names[w]) for w in others}

    def draw(self, state: str | None, ax: Axes | None) -> Axes:
        ax = self._decisions(ax) if state is None else self._state(state, ax)
        ax.set_xlim(-0.5, len(self.times) - 0.5)
        canvas.ticks(ax.xaxis, self.times)
        note = f"\nThe real world, and the {_MOST_WORLDS - 1} that differ most"
        canvas.name_axes(
            ax,
            label(self.schema.time, 40, 1) + note * (self.schema.worlds > _MOST_WORLDS),
            "" if state is None else label(state, 26),
        )
        return ax

    def _decisions(self, ax: Axes | None) -> Axes:
        shown, chances = self.shown, self.probabilities
        ax = canvas.rows(ax, [label(name, 16) for name in shown.values()], 0.16)
        ax.grid(False)
        edges, tops = np.arange(len(chances) + 1) - 0.5, chances.cumsum(-1)
        entries: list[tuple[Artist, Any]] = []
        for k, action in enumerate(self.schema.actions):
            style: dict[str, Any] = {"fc": COLOURS[k % 8], "hatch": _HATCHES[k // 8 % 4], "lw": 0}
            if not chances[:, list(shown), k].any():
                continue
            for row, world in enumerate(shown):
                top = row + 0.4 - 0.8 * tops[:, world, k]
                bottom = top + 0.8 * chances[:, world, k]
                ax.stairs(top, edges, baseline=bottom, fill=True, **style)
            entries.append((Patch(**style), action))
        if len(chances) <= 60:
            ax.vlines(edges, -0.4, len(shown) - 0.6, color="white", lw=0.6)
        canvas.legend(ax, entries, "The policy's choice")
        return ax

    def _state(self, state: str, ax: Axes | None) -> Axes:
        ax, column = canvas.axes(ax, 2.7), self.schema.columns[state]
        values = column.encode(self.table[telling.story_column(state)]).reshape(
            -1, self.schema.worlds
        )
        entries: list[tuple[Artist, Any]] = []
        for k, (world, name) in enumerate(self.shown.items()):
            real, style = world == self.own, world if self.schema.worlds <= _MOST_WORLDS else k - 1
            (line,) = ax.plot(
                values[:, world],
                color=COLOURS[6 if real else style],
                lw=(1.8 if real else 1.2) if len(values) <= 200 else 0.6,
                marker=MARKERS[0 if real else style] if len(values) <= 60 else "",
                ms=3 if real else 4.5,
                zorder=3 if real else 2,
            )
            entries.append((line, name))
        if column.levels is not None:
            used = np.unique(values[~np.isnan(values)]).astype(int)
            ax.set_yticks(used, [label(column.levels[k], 14, 1) for k in used], **LITERAL)
        if np.isnan(values).all():
            ax.text(0.5, 0.5, "Never recorded", ha="center", color=GREY, transform=ax.transAxes)
        else:
            # On an axis that spans less than people differ by, a trifle would look large.
            everyone = self.data.values[state]
            ends = np.nanmean(values) + np.nanstd(everyone) * np.array([-1, 1])
            ends = ends.clip(np.nanmin(everyone), np.nanmax(everyone))
            ax.update_datalim(np.c_[np.zeros(2), ends], updatex=False)
            ax.autoscale_view()
        canvas.legend(ax, entries)
        return ax


def story(
    audit: Audits, person: Any = None, *, state: str | None = None, ax: Axes | None = None
) -> Axes:
    """The policy's decisions for one person in each world or, given a `state`, its course there.

    The person is by default the most affected. A decision's bar is split by the chance of each
    action. Of many worlds, the real one is drawn with the five in which decisions change most.
    """
    audit = canvas.one(audit)
    states = audit.context.data.schema.states
    if state is not None and state not in states:
        raise CausalRLError(f"No state is named {state!r}. Choose from {listing(states, 30)}.")
    return Story.of(audit, audit.by_person.index[0] if person is None else person).draw(state, ax)
