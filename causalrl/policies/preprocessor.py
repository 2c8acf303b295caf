"""Turning a history into the numbers that a Q function reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data import Column, Schema, Trajectories
from causalrl.data.extremes import Extent
from causalrl.data.limits import FEW_STAGES
from causalrl.errors import CausalRLError
from causalrl.policies.replies import shown_to
from causalrl.policies.visit import Memory, Visit, along_records, checked_memory


@dataclass(frozen=True)
class Sample:
    """Features, (feature, particle, person), and the particles' weights if they are unequal."""

    features: np.ndarray
    weights: np.ndarray | None = None
    known: Mapping[str, np.ndarray] | None = None
    """What the guard may read, (particle, world, person), if not the visit itself."""
    care: np.ndarray | None = None
    """The logged care's chances, averaged over worlds: (action, particle, person)."""

    def average(self, values: np.ndarray) -> np.ndarray:
        """The mean of (..., particle, person) over particles."""
        if values.shape[-2] == 1:
            return values[..., 0, :]
        return values.mean(-2) if self.weights is None else (values * self.weights).sum(-2)


class Preprocessor:
    """Subclass this and write `step` to give `fqi` features of your own."""

    def step(
        self, now: pd.DataFrame, previous_action: pd.Series | None, memory: Memory
    ) -> tuple[Any, Memory]:
        """As `Policy.step`, but return a table of finite numbers, with a row for each person."""
        raise NotImplementedError(f"{type(self).__name__} must define step().")

    def rewards(self, data: Trajectories) -> np.ndarray:
        """The rewards to learn from, (person, step). By default, the recorded ones."""
        return data.rewards


class Encoder:
    """A preprocessor that works on level numbers, and may give several particles for a person."""

    @property
    def kind(self) -> tuple[str, bool | None]:
        """What tells its memories from those of other encoders. Users store a hash of it."""
        raise NotImplementedError

    def encode(self, visit: Visit, memory: Memory) -> tuple[Sample, Memory]:
        raise NotImplementedError

    def rewards(self, data: Trajectories) -> np.ndarray:
        return data.rewards

    def shown(self, schema: Schema, known: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """What the guard may read of the records."""
        return known

    def histories(self, data: Trajectories) -> np.ndarray:
        """(feature, person, step) for recorded histories, averaged over particles."""
        features = np.zeros(0)
        for step, people, sample, _ in along_records(self.encode, data):
            if step == 0:
                features = np.zeros((len(sample.features), *data.present.shape))
            features[:, people, step] = sample.average(sample.features)
        return features


@dataclass(frozen=True)
class UserEncoder(Encoder):
    """The user's `Preprocessor`."""

    preprocessor: Preprocessor

    @property
    def kind(self) -> tuple[str, bool | None]:
        return type(self.preprocessor).__name__, None

    def rewards(self, data: Trajectories) -> np.ndarray:
        return self.preprocessor.rewards(data)

    def encode(self, visit: Visit, memory: Memory) -> tuple[Sample, Memory]:
        with shown_to("preprocessor", visit) as now:
            answer, memory = self.preprocessor.step(now, visit.previous_labels(), memory)
        features, memory = np.asarray(answer, float), checked_memory(memory, len(visit))
        if features.shape[:1] != (len(visit),) or not np.isfinite(features).all():
            raise CausalRLError("A preprocessor must give finite numbers, a row for each person.")
        known = self.shown(visit.schema, visit.known)
        return Sample(features.reshape(len(visit), -1).T[:, None], known=known), memory

    def shown(self, schema: Schema, known: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Not the real states, whose link to the group the preprocessor may be there to remove."""
        return {name: x for name, x in known.items() if name not in schema.states}


def indicators(column: Column | None) -> tuple:
    """The labels that get a 0/1 feature each, or none if one number will do."""
    unordered = column.levels or () if column and not column.ordered else ()
    return unordered if len(unordered) > 2 else ()


def numbers(values: np.ndarray, levels: int) -> list[np.ndarray]:
    """A column's features: itself, or an indicator for each of its unordered levels."""
    return [(values == k) * 1.0 for k in range(levels)] if levels else [values]


@dataclass(frozen=True)
class ObservedStates(Encoder):
    """States and covariates as recorded, and the group if `aware`. A gap repeats the last value."""

    schema: Schema
    aware: bool
    typical: Mapping[str, float]
    """What stands in for a state that has not yet been recorded."""
    stages: int = 0
    """How many of the first steps it tells apart. In a staged study it sees the last action too."""

    @classmethod
    def of(cls, data: Trajectories, *, aware: bool) -> ObservedStates:
        typical = {}
        for name in data.schema.states:
            known = ~np.isnan(data.values[name])
            values = data.values[name][known]
            if not len(values):
                typical[name] = 0.0
            elif indicators(data.schema.columns[name]):
                typical[name] = float(np.bincount(values.astype(int)).argmax())
            else:
                typical[name] = Extent.of(values, np.nonzero(known)[0]).centre
        return cls(data.schema, aware, typical, data.horizon * (data.horizon <= FEW_STAGES))

    @property
    def kind(self) -> tuple[str, bool | None]:
        return "Observed", self.aware

    def encode(self, visit: Visit, memory: Memory) -> tuple[Sample, Memory]:
        schema, earlier = self.schema, memory or self.typical
        latest = {
            n: np.where(np.isnan(visit.values[n]), earlier[n], visit.values[n])
            for n in schema.states
        }
        values = {**visit.values, **latest}
        names = (*schema.states, *schema.covariates, *schema.sensitive * self.aware)
        columns = [x for n in names for x in numbers(values[n], len(indicators(schema.columns[n])))]
        columns += [np.full(len(visit), visit.step >= k) * 1.0 for k in range(1, self.stages)]
        columns += numbers(visit.previous_action, len(schema.actions)) if schema.horizon else []
        return Sample(np.stack(columns)[:, None]), latest
