"""What the checks read: a sample of completed records, and a policy's recorded decisions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from causalrl._runtime.shortcuts import allowance
from causalrl.data import Trajectories
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.step import Layer, run
from causalrl.engine.worlds import Worlds
from causalrl.model.equation import Equation
from causalrl.model.model import Draws, Model
from causalrl.model.noise.rules import Deterministic
from causalrl.model.records import Cells, Records

MIN_SAMPLED_PEOPLE = 200  #: work
"""The people whom a check reads, however long their follow-up is."""


def people_within(data: Trajectories, rows: int) -> int:
    """How many people have about so many rows between them, at the usual effort."""
    return max(int(allowance(rows) / data.lengths.mean()), MIN_SAMPLED_PEOPLE)


@dataclass(frozen=True)
class CheckedSample:
    """Some people's records, completed at the posterior mean, with a source of replicates."""

    centre: Draws
    """The posterior mean, as one draw."""
    records: Records
    rng: np.random.Generator
    """Shared by the checks, so that the order in which they run decides their random numbers."""

    @property
    def model(self) -> Model:
        return self.centre.model

    @property
    def data(self) -> Trajectories:
        return self.records.data

    @property
    def equations(self) -> list[Equation]:
        """The equations that can be held against the records: those of noisy, recorded nodes,
        other than the action and the gaps between visits."""
        schema = self.model.schema
        return [
            equation
            for equation in self.model.stated
            if equation.node not in (schema.action, *schema.timing, *self.model.traits)
            and not isinstance(equation.rule, Deterministic)
        ]

    def values(self, equation: Equation, cells: Cells) -> np.ndarray:
        """The values of the equation's node at these cells: (row,)."""
        return self.records.pick(equation.node, cells)[0].numpy()

    def noise(self, equation: Equation, cells: Cells, copies: int) -> np.ndarray:
        """Fresh standard normal noise for an equation: (copy, row, width)."""
        return self.rng.standard_normal((copies, len(cells[0]), equation.rule.width))

    def replay(self, equation: Equation, cells: Cells, noise: np.ndarray) -> np.ndarray:
        """The values that this noise gives with the recorded parents: (copy, row)."""
        parents = self.records.rows(equation.parents, cells)
        return equation.replay(self.centre.parameters, parents, torch.from_numpy(noise)).numpy()

    def retrace(self, worlds: Worlds, *layers: Layer) -> Iterator[int]:
        """Run these worlds along the records, without outcomes, and yield each step."""
        layers = Recorded(self.records), FreshNoise(self.rng), *layers
        return run(worlds, layers, self.data.lengths, outcomes=False)


class Decisions:
    """Recorded decisions, a row for each, and what a policy answered at them.

    `chosen` is (decision, answer). `cells` is a (person, step) mask of the decisions, by default
    all that were attended. `person`, `step`, `group` and `weights` are (decision,).
    """

    def __init__(self, data: Trajectories, chosen: np.ndarray, cells: Any = None) -> None:
        self.data = data
        self.chosen = chosen
        self.cells = data.attended if cells is None else cells
        self.person, self.step = np.nonzero(self.cells)
        self.group = data.world[self.person]
        self.weights = data.mass[self.person]

    @property
    def recorded(self) -> np.ndarray:
        """The recorded actions, one-hot: (decision, action). An unknown one is all false."""
        return self.data.taken[self.cells, None] == np.arange(self.chosen.shape[1])

    def previous(self, table: np.ndarray, at_entry: float) -> np.ndarray:
        """A (person, step) table's values a step before each decision, or else `at_entry`."""
        return np.where(self.step, table[self.person, self.step - 1], at_entry)

    def mean(self, values: np.ndarray, rows: Any = ...) -> np.ndarray:
        """The weighted mean of (decision, ...) values, in a stratum of `rows` or in all."""
        return np.average(values[rows], 0, self.weights[rows])
