"""Turning a history into the features that a Q function reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data import Column, Schema, Trajectories
from causalrl.data.extremes import Extent
from causalrl.data.limits import FEW_STAGES
from causalrl.errors import CausalRLError
from causalrl.policies.replies import reply
from causalrl.policies.splits import Known
from causalrl.policies.visit import Memory, Visit, along_records
from causalrl.storage.fields import saved_as


@dataclass(frozen=True)
class Sample:
    """A visit's features, for one or more particles: sampled sets of the person's worlds."""

    features: np.ndarray
    """(feature, particle, person)."""
    weights: np.ndarray | None = None
    """The particles' weights, (particle, person), if they are unequal."""
    known: Known = field(default_factory=dict)
    """What the support constraint may read, (particle, world, person), if not the visit itself."""
    behaviour: np.ndarray | None = None
    """If asked for, the behaviour policy's probabilities, averaged over worlds: (action, particle,
    person)."""

    def average(self, values: np.ndarray) -> np.ndarray:
        """The mean of (..., particle, person) over particles."""
        if values.shape[-2] == 1:
            return values[..., 0, :]
        return values.mean(-2) if self.weights is None else (values * self.weights).sum(-2)

    def summary(self) -> Sample:
        """One particle in place of these weighted ones: their mean, and what the heaviest knows."""
        assert self.weights is not None
        heaviest = self.weights.argmax(0)[None, None]
        known = {
            name: np.take_along_axis(x, heaviest, 0) if np.ndim(x) == 3 else x
            for name, x in self.known.items()
        }
        behaviour = None if self.behaviour is None else self.average(self.behaviour)[:, None]
        return Sample(self.average(self.features)[:, None], None, known, behaviour)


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


class Encoder(Preprocessor):
    """A preprocessor that works on level numbers, and may give several particles for a person."""

    @property
    def kind(self) -> tuple:
        """What tells its memories from those of other encoders. Users store a hash of its text."""
        raise NotImplementedError

    def encode(self, visit: Visit, memory: Memory) -> tuple[Sample, Memory]:
        """A visit's features, and the next memory."""
        raise NotImplementedError

    def shown(self, schema: Schema, known: Known) -> Known:
        """What the support constraint may read of the records."""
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
    def kind(self) -> tuple:
        return type(self.preprocessor).__name__, None

    def rewards(self, data: Trajectories) -> np.ndarray:
        return self.preprocessor.rewards(data)

    def encode(self, visit: Visit, memory: Memory) -> tuple[Sample, Memory]:
        answer, after = reply("preprocessor", self.preprocessor.step, visit, memory)
        features = np.asarray(answer, float)
        if features.shape[:1] != (len(visit),) or not np.isfinite(features).all():
            raise CausalRLError("A preprocessor must give finite numbers, a row for each person.")
        known = self.shown(visit.schema, visit.known)
        return Sample(features.reshape(len(visit), -1).T[:, None], known=known), after

    def shown(self, schema: Schema, known: Known) -> Known:
        """All but the real states, whose link to the group it may be there to remove."""
        return {name: known[name] for name in known if name not in schema.states}


def indicators(column: Column | None) -> tuple:
    """The labels that get a 0/1 feature each, or none if one number will do."""
    if column and column.levels and len(column.levels) > 2 and not column.ordered:
        return column.levels
    return ()


def numbers(values: np.ndarray, levels: int) -> list[np.ndarray]:
    """A column's features: itself, or an indicator for each of its unordered levels."""
    return [(values == k) * 1.0 for k in range(levels)] or [values]


def action_numbers(actions: np.ndarray, schema: Schema) -> list[np.ndarray]:
    """An action's features: an indicator for each label, or the dose. A blank gives zeros."""
    return [np.nan_to_num(x) for x in numbers(actions, len(schema.levels(schema.action)))]


def carried_forward(visit: Visit, memory: Memory, typical: Mapping[str, float]) -> dict:
    """The last observation carried forward over a blank, for the columns that have a `typical`
    value to start from. The result is also the next memory."""
    earlier = memory or typical
    now = visit.values
    return {name: np.where(np.isnan(now[name]), earlier[name], now[name]) for name in typical}


@saved_as("aware typical stages")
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
        """The encoder of a cohort, with each state's mode or robust mean as its typical value."""
        typical = {}
        for name in data.schema.states + data.schema.incomplete:
            known = ~np.isnan(data.values[name])
            values = data.values[name][known]
            if not len(values):
                typical[name] = 0.0
            elif indicators(data.schema.columns[name]):
                typical[name] = float(np.bincount(values.astype(int)).argmax())
            else:
                typical[name] = Extent.of(values, np.nonzero(known)[0]).centre
        return cls(data.schema, aware, typical, data.horizon if data.horizon <= FEW_STAGES else 0)

    @property
    def kind(self) -> tuple:
        return "Observed", self.aware

    def encode(self, visit: Visit, memory: Memory) -> tuple[Sample, Memory]:
        schema = self.schema
        latest = carried_forward(visit, memory, self.typical)
        values = visit.values | latest
        features = []
        for name in schema.states + schema.covariates + (schema.sensitive if self.aware else ()):
            features += numbers(values[name], len(indicators(schema.columns[name])))
        features += [np.full(len(visit), visit.step >= k, float) for k in range(1, self.stages)]
        if schema.horizon:
            features += action_numbers(visit.previous_action, schema)
        return Sample(np.reshape(features, (-1, 1, len(visit)))), latest
