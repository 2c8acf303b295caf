"""Which column plays which role, and each column's type: all that is frozen at training."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from itertools import product
from typing import Any

import numpy as np

from causalrl.data.clock import Clock
from causalrl.data.column import Column
from causalrl.errors import DataError

LAYOUTS = ("decision", "outcome")


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise DataError(
            f"Unknown layout {layout!r}. Use 'decision' if a row holds a state and the "
            "action taken on it, or 'outcome' if it holds an action and the state "
            "that it led to."
        )


@dataclass(frozen=True)
class Schema:
    """The roles and types of a table's columns. It holds no one's records."""

    id: str = "id"
    time: str = "time"
    has_id: bool = True
    has_time: bool = True
    sensitive: tuple[str, ...] = ()
    states: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    action: str | None = None
    reward: str | None = None
    terminal: str | None = None
    layout: str = "decision"
    columns: Mapping[str, Column] = field(default_factory=dict, hash=False)
    clock: Clock = field(default_factory=Clock)

    def __post_init__(self) -> None:
        check_layout(self.layout)
        for role in ("sensitive", "states", "covariates"):
            object.__setattr__(self, role, tuple(getattr(self, role)))

    @property
    def actions(self) -> tuple:
        """The action labels, in the order of their level numbers."""
        return () if self.action is None else self.columns[self.action].levels or ()

    @property
    def world_shape(self) -> tuple[int, ...]:
        """The number of levels of each attribute."""
        return tuple(len(self.columns[name].levels or ()) for name in self.sensitive)

    @property
    def worlds(self) -> int:
        return math.prod(self.world_shape)

    @property
    def world_names(self) -> tuple:
        """The levels of one attribute, or text such as "White, 1" for several."""
        levels = [self.columns[name].levels or () for name in self.sensitive]
        if len(levels) == 1:
            return levels[0]
        return tuple(", ".join(map(str, world)) for world in product(*levels))

    @property
    def world_codes(self) -> np.ndarray:
        """Level numbers, (worlds, attributes). The first attribute changes slowest."""
        return np.array(list(np.ndindex(*self.world_shape)), dtype=np.int64)

    @property
    def reward_is_state(self) -> bool:
        return self.reward in self.states

    @property
    def baseline(self) -> tuple[str, ...]:
        """The columns with one value per person."""
        return (*self.sensitive, *self.covariates)

    @property
    def events(self) -> tuple[str, ...]:
        """The columns that follow a state: the ones that the outcome layout puts a row later."""
        names = (self.action, self.reward, self.terminal)
        return tuple(name for name in names if name is not None and name not in self.states)

    def to_dict(self) -> dict[str, Any]:
        """The schema as plain JSON values, for digests."""
        entries = {f.name: getattr(self, f.name) for f in fields(self)}
        entries = {key: list(v) if isinstance(v, tuple) else v for key, v in entries.items()}
        columns = [
            {
                "name": c.name,
                "levels": None if c.levels is None else list(c.levels),
                "ordered": c.ordered,
            }
            for c in self.columns.values()
        ]
        return {**entries, "columns": columns, "clock": asdict(self.clock)}
