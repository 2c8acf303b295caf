"""What a decision tree reads at a visit: the records, or the person as they would be in a group."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from causalrl.data import Trajectories
from causalrl.data.schema import STAGE
from causalrl.policies.fair_states import FairStates
from causalrl.policies.preprocessor import Sample, carried_forward
from causalrl.policies.splits import levels_of, shortest
from causalrl.policies.visit import Memory, Visit
from causalrl.storage.fields import plain, saved_as


@saved_as("typical states=fair world", fair=FairStates)
@dataclass(frozen=True)
class View:
    """The values on which a tree splits."""

    typical: dict[str, float]
    """What stands in for a state that has no value yet."""
    fair: FairStates | None = None
    """The fair state from which the values come, if they are not the recorded ones."""
    world: int | None = None
    """With `fair`, the world whose states are read. None reads their mean over the groups."""

    @classmethod
    def of(
        cls, data: Trajectories, fair: FairStates | None = None, world: int | None = None
    ) -> View:
        """The view of a cohort, with each state's mode or rounded median as its typical value."""
        typical = {}
        for name in data.schema.states + data.schema.timing + data.schema.incomplete:
            values = data.values[name][~np.isnan(data.values[name])]
            if not len(values):
                typical[name] = 0.0
            elif levels_of(data.schema, name):
                typical[name] = float(np.bincount(values.astype(int)).argmax())
            else:
                typical[name] = shortest(*np.quantile(values, [0.45, 0.55, 0.5], method="lower"))
        return cls(typical, fair, world)

    def only(self, names: set[str]) -> View:
        """A view with no more than it takes to read these variables."""
        typical = {name: value for name, value in self.typical.items() if name in names}
        return replace(self, typical=typical) if names & self.moved else View(typical)

    @property
    def moved(self) -> set[str]:
        """The variables that are read in the `world`, and not as recorded."""
        return self.fair.frozen.model.affected if self.fair else set()

    def read(self, visit: Visit, memory: Memory) -> tuple[Sample, Memory]:
        """A sample whose `known` values are each (particle, person), and the next memory.

        A recorded blank holds the last value, and the fair state predicts one.
        """
        values: dict
        if self.fair:
            sample, memory = self.fair.encode(visit, memory)
            values = {**self.typical, **sample.known}
            for name, worlds in sample.known.items():
                if worlds.ndim < 3:  # It is the visit's own, and not (particle, world, person).
                    continue
                if worlds.shape[1] == 1:
                    values[name] = worlds[:, 0]
                elif self.world is None:
                    values[name] = self.fair.frozen.shares[0] @ worlds
                else:
                    values[name] = worlds[:, self.world]
        else:
            sample = Sample(np.zeros((0, 1, len(visit))))
            latest = carried_forward(visit, memory, self.typical)
            values = visit.values | latest
            memory = latest or None
        values[STAGE] = float(visit.step)
        values[visit.schema.last_action] = np.nan_to_num(visit.previous_action, nan=-1)
        known = {name: np.broadcast_to(values[name], sample.features.shape[1:]) for name in values}
        return replace(sample, known=known), memory


@plain.register(View)
def _view_to_dict(view: View) -> dict:
    """Only a view of the fair state is saved with `states` and a `world`."""
    return plain.dispatch(object)(view) if view.fair else {"typical": view.typical}
