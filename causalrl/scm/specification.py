"""What the user declares: a graph, some mechanisms, and choices for the default ones."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field

from causalrl.errors import ModelError, listing
from causalrl.scm.default.family import Override
from causalrl.scm.equation import Mechanism
from causalrl.scm.graph import PREVIOUS, Graph
from causalrl.scm.noise import NoiseRule


@dataclass(frozen=True)
class Specification:
    """A model that has not yet met data. `mechanisms` is keyed by the equations' names."""

    graph: Graph
    mechanisms: Mapping[str, Mechanism] = field(default_factory=dict)
    rules: Mapping[type, NoiseRule] = field(default_factory=dict)
    families: Mapping[str, Override] = field(default_factory=dict)
    neural: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    additive: bool = False


def first_parents(parents: tuple[str, ...]) -> tuple[str, ...]:
    """The parents that exist at a person's first step."""
    return tuple(name for name in parents if not name.endswith(PREVIOUS))


def arguments(function: Mechanism, name: str, parents: tuple[str, ...]) -> tuple[str, ...]:
    """The parents that a function asks for. One that takes `**parents` gets them all."""
    signature = inspect.signature(function).parameters.values()
    named = [p for p in signature if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if strangers := [p.name for p in named if p.name not in parents and p.default is p.empty]:
        raise ModelError(
            f"The mechanism of {name!r} takes {listing(strangers)}, which is not among its "
            f"parents ({listing(parents, 30) or 'it has none'}). Add the edge to the graph, or "
            "remove the argument."
        )
    if any(p.kind is p.VAR_KEYWORD for p in signature):
        return parents
    return tuple(parent for parent in parents if parent in {p.name for p in named})
