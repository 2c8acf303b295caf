"""What the user declares: a graph, some mechanisms, and choices for the default ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from causalrl.data.ingest.design import steps_given
from causalrl.errors import DataError, ModelError
from causalrl.model.graph import Graph, Names
from causalrl.model.mechanism import Member, PyroFunction
from causalrl.model.noise.rules import NoiseRule

INITIAL = "initial"

When = str | tuple[int, ...] | None
"""Where a mechanism applies: at these stages, at the `INITIAL` ones, or else wherever it can."""

Override = str | tuple[float, float]
"""A family's name, or the two ends of a bounded column."""


@dataclass(frozen=True)
class Specification:
    """A model that has not yet met data."""

    graph: Graph
    mechanisms: Mapping[tuple[str, When], PyroFunction] = field(default_factory=dict)
    """The mechanisms that the user wrote, by node and by where each applies."""
    rules: Mapping[type, NoiseRule] = field(default_factory=dict)
    """The user's noise rules, by the class of distribution."""
    families: Mapping[str, Override] = field(default_factory=dict)
    """The families of default mechanisms, where the user chose them."""
    neural: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The sizes of the hidden layers, for the default mechanisms that have a neural basis."""
    additive: bool = False
    """Whether default mechanisms are kept additive."""
    history: bool = False
    """Whether default mechanisms are offered summaries of the past."""

    @property
    def written(self) -> list[str]:
        """The node of each of the `mechanisms`."""
        return [node for node, _ in self.mechanisms]

    @property
    def joints(self) -> list[Names]:
        """The nodes of each mechanism that gives several."""
        return sorted({x.joint for x in self.mechanisms.values() if isinstance(x, Member)})


def read_stages(node: str, stages: int | Iterable[int]) -> tuple[int, ...]:
    """The stages that the user listed for a node, checked and in order."""
    try:
        return steps_given(node, stages)
    except DataError as error:
        raise ModelError(str(error)) from None
