"""The latent values that one step can read, and how they are laid out."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from causalrl.constants.work import MAX_LATENT_COMBINATIONS
from causalrl.errors import ModelError, listing
from causalrl.model.graph import Names
from causalrl.model.model import Model
from causalrl.model.nodes import Parent


def combinations(model: Model, keys: list[Parent]) -> dict[Parent, Tensor]:
    """Each discrete node's level in every combination of them, with the last changing fastest."""
    levels = [model.nodes[key.node].space.levels for key in keys]
    if math.prod(levels) > MAX_LATENT_COMBINATIONS:
        raise ModelError(
            f"The discrete latent values {listing(map(str, keys))} have {math.prod(levels):,} "
            f"combinations, and the limit is {MAX_LATENT_COMBINATIONS:,}. Use fewer levels or lags."
        )
    table = torch.tensor(list(product(*map(range, levels))), dtype=torch.float64)
    return dict(zip(keys, table.T, strict=True))


def of_kind(model: Model, names: Names, *, discrete: bool) -> Names:
    """The discrete or the continuous ones among some latent nodes."""
    return tuple(name for name in names if bool(model.nodes[name].space.levels) == discrete)


@dataclass(frozen=True)
class Window:
    """Some latent traits, and some latent states at the lags from `depth` down to 0.

    A person's *path* is a vector of the traits and then each step's states, which begins `depth`
    steps before the first. So the window at any step is the traits and one stretch of the path.
    """

    model: Model
    traits: Names
    states: Names
    depth: int

    @cached_property
    def keys(self) -> list[Parent]:
        """Its values in order: the traits, and then the states from the oldest."""
        lags = range(self.depth, -1, -1)
        return [*map(Parent, self.traits), *(Parent(x, lag) for lag in lags for x in self.states)]

    def __len__(self) -> int:
        return len(self.keys)

    def place(self, key: Parent, step: Any) -> Any:
        """Where in a path lies the value that has this key at this step."""
        return self.keys.index(key) + step * len(self.states) * (key.node in self.states)

    def path_length(self, steps: int) -> int:
        return len(self.traits) + (self.depth + steps) * len(self.states)

    @cached_property
    def transforms(self) -> dict[str, Transform]:
        """For continuous nodes, the map from the real line, on which a path holds them."""
        supports = {x: self.model.nodes[x].space.support for x in self.traits + self.states}
        return {name: biject_to(support or constraints.real) for name, support in supports.items()}
