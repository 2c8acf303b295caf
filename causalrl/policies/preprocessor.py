"""Turning a history into the numbers that a Q function reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data import Column, Schema, Trajectories
from causalrl.errors import CausalRLError
from causalrl.policies.base import checked_memory
from causalrl.policies.visit import Memory, Visit, remembered, visits


@dataclass(frozen=True)
class Sample:
    """Features, (feature, particle, person), and the particles' weights if they are unequal."""

    features: np.ndarray
    weights: np.ndarray | None = None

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

    def _step(self, visit: Visit, memory: Memory) -> tuple[Sample, Memory]:
        answer, memory = self.step(visit.frame(), visit.previous_labels(), memory)
        features = np.asarray(answer, float)
        if features.shape[:1] != (len(visit),) or not np.isfinite(features).all():
            raise CausalRLError("A preprocessor must give finite numbers, a row for each person.")
        return Sample(features.reshape(len(visit), -1).T[:, None]), checked_memory(
            memory, len(visit)
        )

    def _run(self, data: Trajectories) -> np.ndarray:
        """(feature, person, step) for recorded histories, averaged over particles."""
        features, memory = np.zeros(0), None
        for people, kept, visit in visits(data):
            sample, memory = self._step(visit, remembered(memory, kept))
            if visit.step == 0:
                features = np.zeros((len(sample.features), *data.present.shape))
            features[:, people, visit.step] = sample.average(sample.features)
        return features


def indicators(column: Column) -> tuple:
    """The labels that get a 0/1 feature each, or none if one number will do."""
    return column.levels if column.levels and len(column.levels) > 2 and not column.ordered else ()


def numbers(values: np.ndarray, levels: int) -> list[np.ndarray]:
    """A column's features: itself, or an indicator for each of its unordered levels."""
    return [(values == k) * 1.0 for k in range(levels)] if levels else [values]


@dataclass(frozen=True)
class Observed(Preprocessor):
    """States and covariates as recorded, and the group if `aware`. A gap repeats the last value."""

    schema: Schema
    aware: bool
    typical: Mapping[str, float]
    """What stands in for a state that has not yet been recorded."""

    @classmethod
    def of(cls, data: Trajectories, *, aware: bool) -> Observed:
        typical = {}
        for name in data.schema.states:
            values = data.values[name][~np.isnan(data.values[name])]
            if not len(values):
                typical[name] = 0.0
            elif indicators(data.schema.columns[name]):
                typical[name] = float(np.bincount(values.astype(int)).argmax())
            else:
                typical[name] = float(values.mean())
        return cls(data.schema, aware, typical)

    def _step(self, visit: Visit, memory: Memory) -> tuple[Sample, Memory]:
        schema, earlier = self.schema, memory or self.typical
        latest = {
            n: np.where(np.isnan(visit.values[n]), earlier[n], visit.values[n])
            for n in schema.states
        }
        values = {**visit.values, **latest}
        names = (*schema.states, *schema.covariates, *schema.sensitive * self.aware)
        columns = [x for n in names for x in numbers(values[n], len(indicators(schema.columns[n])))]
        return Sample(np.stack(columns)[:, None]), latest
