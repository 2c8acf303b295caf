"""What the user declares: a graph, some mechanisms, and choices for the default ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from causalrl.data.ingest.design import steps_given
from causalrl.errors import DataError, ModelError
from causalrl.model.graph import Graph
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
    mechanisms: Mapping[tuple[str, When], Callable[..., Any]] = field(default_factory=dict)
    rules: Mapping[type, NoiseRule] = field(default_factory=dict)
    families: Mapping[str, Override] = field(default_factory=dict)
    neural: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    additive: bool = False
    history: bool = False


def read_stages(node: str, stages: int | Iterable[int]) -> tuple[int, ...]:
    try:
        return steps_given(node, stages)
    except DataError as error:
        raise ModelError(str(error)) from None
