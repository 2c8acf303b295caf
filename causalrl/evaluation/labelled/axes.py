"""The axes that labelled results share: (draw, world, id, time)."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from causalrl._runtime.names import apart
from causalrl.data import Clock, Trajectories, limits
from causalrl.errors import CausalRLError
from causalrl.model.model import Model
from causalrl.model.nodes import Phase

DIMS = ("draw", "world", "id", "time")


def is_late(model: Model, node: str) -> bool:
    """Whether the node is written on the row after its step's, as in the outcome layout."""
    return model.schema.layout == "outcome" and model.nodes[node].phase > Phase.STATE


@dataclass(frozen=True)
class Timeline:
    """The time axis of some records: every time at which anyone was followed."""

    clock: Clock
    times: np.ndarray
    """Each record's model time on that clock: (person, step)."""
    axis: np.ndarray
    """The distinct model times, in order: (time,)."""
    places: np.ndarray
    """Each record's position on the axis: (person, step). It means nothing after follow-up."""

    @classmethod
    def of(cls, data: Trajectories) -> Timeline:
        """The time axis of these data. Irregular visits share no times, so go by their numbers."""
        clock = data.schema.clock
        times = data.times
        if clock.irregular:
            clock = Clock()
            times = 0 * times + np.arange(data.steps)
        rounded = times.round(9)
        axis = np.unique(rounded[data.followed])
        return cls(clock, times, axis, axis.searchsorted(rounded))

    def __len__(self) -> int:
        return len(self.axis)

    @property
    def labels(self) -> np.ndarray:
        """The axis in the user's own times or dates: (time,)."""
        return self.clock.label(self.axis)


def coordinates(data: Trajectories, draws: int, variables: Collection[str] = ()) -> dict[str, Any]:
    """The labels of the four `DIMS`, each person's group, and the times of irregular visits.

    The last two give way to any of the `variables` that has their name.
    """
    schema = data.schema
    timeline = Timeline.of(data)
    labels = {
        "draw": np.arange(draws),
        "world": list(schema.world_names),
        "id": np.array(data.ids),
        "time": timeline.labels,
        apart("own_world", variables): ("id", np.array(schema.world_names)[data.world]),
    }
    if schema.clock.irregular:
        visits = np.where(data.followed, data.times, np.nan)[:, : len(timeline)]
        labels[apart("visit_time", variables)] = ("id", "time"), schema.clock.label(visits)
    return labels


def refuse_too_large(subject: str, *sizes: int) -> None:
    """Refuse an array with axes of these sizes, before it is made. `subject` is a plural noun."""
    cells = np.prod(sizes, dtype=float)
    if cells > limits.CELLS:
        raise CausalRLError(
            f"These {subject} have {cells:,.0f} cells, and the limit is "
            f"{limits.CELLS:,}. Take them in parts: fewer people with data.take(slice(0, 1000)), "
            "or fewer draws with draws=. An audit needs no such array."
        )
