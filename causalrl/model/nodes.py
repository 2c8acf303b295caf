"""A node: what one variable is, what it reads, and which equation gives it at each stage.

A stage is a step, counted from 0 at a person's first row. `table.node_table` builds the nodes.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

import networkx as nx
import numpy as np

from causalrl.data.conditions import Condition
from causalrl.data.schema import ALWAYS, PREVIOUS, Presence, existence
from causalrl.model.graph import Names, lagged
from causalrl.model.spaces import NUMBER, Space
from causalrl.model.specification import When

_LAGGED_NAME = re.compile(rf"(.+){PREVIOUS}([2-9]|[1-9][0-9]+)?", re.DOTALL)

Kind = Literal["given", "recorded", "latent", "derived", "dropout"]
"""Where a node's values come from.

- given: it has no mechanism, as an attribute, a site, the clock or an uncaused covariate has none;
- recorded: it has a column, and a mechanism with noise;
- latent: it has a mechanism with noise, and no column;
- derived: it is a function of its parents alone;
- dropout: it has a mechanism with noise, and its values are read from where the records stop.
"""


class Parent(NamedTuple):
    """A node's value so many steps earlier."""

    node: str
    lag: int = 0

    @classmethod
    def named(cls, name: str) -> Parent:
        """The parent that a name in the graph stands for: `('x', 2)` for `x_prev2`."""
        match = _LAGGED_NAME.fullmatch(name)
        return cls(match[1], int(match[2] or 1)) if match else cls(name)

    def __str__(self) -> str:
        return lagged(*self)


Parents = Mapping[str, Parent]
"""Parents by the names under which a mechanism gets them, such as `x_prev`."""

Cases = tuple[tuple[Condition, float], ...]
"""Conditions on a node's parents, each with the one value that the node has where it holds."""


class Phase(IntEnum):
    """When a node gets its value: once for each person, or in one part of every step."""

    BASELINE = 0
    """Before the first step: attributes, covariates and latent traits."""
    ARRIVAL = 1
    """The gap since the last visit, if visits are irregular."""
    STATE = 2
    """All else that comes before the action: the states, recorded or latent."""
    ACTION = 3
    OUTCOME = 4
    """What follows the action: the reward, the end of the process, and dropout."""


@dataclass(frozen=True)
class Slot:
    """The place for one of a node's equations."""

    name: str
    """The equation's name, such as `pain` or `pain.initial`. Saved files hold it."""
    parents: Parents
    """The node's parents that have a value at all of the slot's stages."""
    when: When
    """The key under which the specification would hold its mechanism."""


@dataclass(frozen=True)
class Node:
    """One row of the table."""

    name: str
    phase: Phase
    kind: Kind
    parents: Parents
    presence: Presence = ALWAYS
    """Whether it exists at each stage. The last entry goes on for ever."""
    held: bool = False
    """Whether every world keeps its factual value, and not just its noise."""
    schedule: tuple[Slot | None, ...] = (None,)
    """The slot at each stage. The last goes on for ever."""
    fixed: Cases = ()
    """Where the design fixes its value, whatever its mechanism says."""
    stands: bool = False
    """Whether its last value stands, for others to read, at the stages where it does not exist."""
    constant: bool = False
    """Whether a value that stands acts as it did when it was new."""
    space: Space = NUMBER
    """A recorded node's is its column's, and a latent node's is its mechanism's."""
    ends: bool = False
    """Whether any value but 0 ends the person's process, so that no node exists after it."""

    @property
    def always(self) -> bool:
        """Whether it exists at every stage."""
        return self.presence == ALWAYS

    @property
    def is_action(self) -> bool:
        """Whether a policy sets it."""
        return self.phase == Phase.ACTION

    @property
    def has_past(self) -> bool:
        """Whether it has earlier values. The clock has none, and nor has a node at baseline."""
        return self.phase > Phase.BASELINE and self.kind != "given"

    def exists(self, stage: int) -> bool:
        """Whether it gets a new value at this stage, for anyone whose process has not ended."""
        return stage >= 0 and self.presence[min(stage, len(self.presence) - 1)]

    def readable(self, stage: int) -> bool:
        """Whether it has a value at this stage, new or standing."""
        return stage >= self.presence.index(True) if self.stands else self.exists(stage)

    def acts(self, stage: int) -> bool:
        """Whether it has a value at this stage that acts as a new one does."""
        return self.readable(stage) if self.constant else self.exists(stage)

    def existence(self, steps: int) -> np.ndarray:
        """`exists` for each of the first so many steps."""
        return existence(self.presence, steps)

    def slot(self, stage: int) -> Slot | None:
        """The slot at this stage. There is none where the node is absent, or if it is given."""
        return self.schedule[min(stage, len(self.schedule) - 1)]

    @property
    def slots(self) -> list[Slot]:
        """Each slot once. The main one is first, since the others take their support from it."""
        distinct = {slot.name: slot for slot in self.schedule if slot}
        return sorted(distinct.values(), key=lambda slot: slot.when is not None)


Table = Mapping[str, Node]
"""The nodes by name, in the order in which a step gives them their values."""


def descendants(nodes: Table, sources: Collection[str]) -> set[str]:
    """The sources and all that they reach, now or at a later step, while held nodes stay put."""
    flow = nx.DiGraph(
        (parent.node, name)
        for name, node in nodes.items()
        for parent in node.parents.values()
        if not node.held
    )
    return set(sources).union(*(nx.descendants(flow, name) for name in sources if name in flow))


def names_of(nodes: Table, phase: Phase, *kinds: Kind) -> Names:
    """The nodes of one phase that are of these kinds."""
    return tuple(name for name, node in nodes.items() if node.phase == phase and node.kind in kinds)
