"""What a decision tree reads at a visit: the records, or the person as they would be in a group."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from causalrl.data import Trajectories
from causalrl.data.schema import STAGE
from causalrl.policies.fair_states import FairStates
from causalrl.policies.preprocessor import Sample
from causalrl.policies.splits import levels_of, shortest
from causalrl.policies.visit import Memory, Visit


@dataclass(frozen=True)
class View:
    typical: Mapping[str, float]
    """What stands in for a state that has no value yet."""
    fair: FairStates | None = None
    world: int | None = None
    """With `fair`, the world whose states are read. None reads their mean over the groups."""

    @classmethod
    def of(
        cls, data: Trajectories, fair: FairStates | None = None, world: int | None = None
    ) -> View:
        schema, typical = data.schema, {}
        for name in (*schema.states, *schema.timing):
            values = data.values[name][~np.isnan(data.values[name])]
            if not len(values):
                typical[name] = 0.0
            elif levels_of(schema, name):
                typical[name] = float(np.bincount(values.astype(int)).argmax())
            else:
                typical[name] = shortest(*np.quantile(values, [0.45, 0.55, 0.5], method="lower"))
        return cls(typical, fair, world)

    def only(self, names: set[str]) -> View:
        """No more than it takes to read these."""
        typical = {name: x for name, x in self.typical.items() if name in names}
        return replace(self, typical=typical) if names & self.moved else View(typical)

    @property
    def moved(self) -> set[str]:
        """What is read in the `world`, and not as recorded."""
        return self.fair.frozen.model.affected if self.fair else set()

    def _in_world(self, values: np.ndarray) -> np.ndarray:
        """The values are (particle, world, person), or else the same in all."""
        if values.ndim < 3 or values.shape[1] == 1:
            return values if values.ndim < 3 else values[:, 0]
        assert self.fair is not None
        return self.fair.frozen.shares[0] @ values if self.world is None else values[:, self.world]

    def read(self, visit: Visit, memory: Memory) -> tuple[Sample, Memory]:
        """A sample whose `known` values are each (particle, person).

        A recorded blank holds the last value, and the fair state predicts one.
        """
        values: dict[str, Any]
        if self.fair:
            sample, memory = self.fair.encode(visit, memory)
            assert sample.known is not None
            values = {**self.typical, **{n: self._in_world(x) for n, x in sample.known.items()}}
        else:
            earlier, now = memory or self.typical, visit.values
            latest = {n: np.where(np.isnan(now[n]), earlier[n], now[n]) for n in self.typical}
            sample, memory = Sample(np.zeros((0, 1, len(visit)))), latest or None
            values = {**now, **latest}
        values[STAGE] = float(visit.step)
        values[visit.schema.last_action] = np.nan_to_num(visit.previous_action, nan=-1)
        known = {name: np.broadcast_to(x, sample.features.shape[1:]) for name, x in values.items()}
        return replace(sample, known=known), memory
