"""Trajectories as tensors, from which an equation's rows are picked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from causalrl.data import Trajectories
from causalrl.scm.graph import PREVIOUS, TIME
from causalrl.scm.model import INITIAL, Model

Cells = tuple[np.ndarray, np.ndarray]
"""The person and the step of each row."""


@dataclass(frozen=True)
class Panel:
    """Values shaped (draw, person) or (draw, person, step). Unknown ones are NaN.

    The first axis has length one until missing cells or latent traits are filled in.
    """

    model: Model
    data: Trajectories
    values: dict[str, Tensor]

    @classmethod
    def of(cls, model: Model, data: Trajectories) -> Panel:
        arrays = {**data.values, TIME: data.times}
        arrays |= {trait: np.full(len(data), np.nan) for trait in model.graph.latent}
        values = {name: torch.tensor(x, dtype=torch.float64)[None] for name, x in arrays.items()}
        return cls(model, data, values)

    def pick(self, name: str, cells: Cells) -> Tensor:
        """A node's values at these cells: (draw, row)."""
        person, step = cells
        if name not in self.values:
            name, step = name.removesuffix(PREVIOUS), step - 1
        values = self.values[name]
        return values[:, person] if values.ndim == 2 else values[:, person, step]

    def rows(self, names: Iterable[str], cells: Cells) -> dict[str, Tensor]:
        return {name: self.pick(name, cells) for name in names}

    def exists(self, node: str) -> np.ndarray:
        """Where a node has a value, recorded or not: (person, step)."""
        if node in self.model.states:
            return self.data.followed
        if self.values[node].ndim == 2:
            return np.broadcast_to(np.arange(self.data.steps) == 0, self.data.followed.shape)
        return self.data.decisions

    def governed(self, name: str, names: Iterable[str]) -> np.ndarray:
        """Where the equation called `name` applies, given the `names` of all equations."""
        node = name if name in self.values else name.removesuffix(INITIAL)
        first = np.arange(self.data.steps) == 0
        if name != node:
            return self.exists(node) & first
        return self.exists(node) & ~first if node + INITIAL in names else self.exists(node)

    def cells(self, name: str) -> Cells:
        person, step = np.nonzero(self.governed(name, self.model.equations))
        return person, step

    def known(self, names: Iterable[str], cells: Cells) -> Cells:
        """Those of the cells at which all these nodes have a value."""
        keep = np.ones(len(cells[0]), bool)
        for name in names:
            keep &= ~self.pick(name, cells)[0].isnan().numpy()
        return cells[0][keep], cells[1][keep]

    def gaps(self, node: str) -> np.ndarray:
        """Where a per-step node exists but was not recorded: (person, step)."""
        return self.exists(node) & np.isnan(self.data.values[node])

    def draw(self, position: int) -> Panel:
        values = {name: x[[min(position, len(x) - 1)]] for name, x in self.values.items()}
        return replace(self, values=values)

    def take(self, people: np.ndarray) -> Panel:
        values = {name: x[:, people] for name, x in self.values.items()}
        return Panel(self.model, self.data.take(people), values)
