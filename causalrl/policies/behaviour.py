"""The care that made the records, as a policy."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch

from causalrl.data import Schema
from causalrl.engine.layers import Observe, care_in
from causalrl.engine.step import from_decision, to_decision
from causalrl.errors import CausalRLError
from causalrl.model.model import Draws
from causalrl.policies.protocol import CodedPolicy, Policy
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.visit import Memory, Visit, worlds_before

_UNKNOWN = (
    "LoggedCare() is known only through a posterior. Audit it; the result's `policy` is then its "
    "estimate, which answers like any other."
)


class LoggedCare(Policy):
    """The `Policy` that made the records: `audit(LoggedCare(), posterior, data)`.

    It is the action's mechanism, so each draw has its own, and intervals hold the doubt about it.
    If the posterior came from other data, the audit fits the care afresh to those that it is given.
    """

    def step(
        self, now: pd.DataFrame, previous_action: pd.Series | None, memory: Memory
    ) -> tuple[Any, Memory]:
        raise CausalRLError(_UNKNOWN)

    def _schema(self) -> Schema:
        raise CausalRLError(_UNKNOWN)

    def __repr__(self) -> str:
        return "<Policy: the logged care>"


@dataclass(frozen=True, eq=False, repr=False)
class BehaviourPolicy(CodedPolicy):
    """The care at the posterior's centre. It takes a blank to be what the model predicts."""

    schema: Schema = field()
    centre: Draws = field()
    _training_range: TrainingRange | None = None

    @property
    def _mark(self) -> str:
        return "EstimatedCare"

    @torch.no_grad()
    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        model, action = self.centre.model, str(self.schema.action)
        worlds = worlds_before(visit, self.centre, 0, resumed=memory is not None)
        outcomes = model.care_reads_outcomes
        for key, x in (memory or {}).items():
            lag, _, name = key.partition(".")
            worlds.factual[name, int(lag)] = torch.tensor(x)[None, None]
        if memory is not None:
            taken = {action: torch.tensor(visit.previous_action)[None, None]}
            from_decision(worlds, [Observe(taken)], outcomes=outcomes)
        seen = {name: torch.tensor(x)[None, None] for name, x in visit.values.items()}
        to_decision(worlds, [Observe(seen)], outcomes=outcomes)
        after = {
            f"{lag}.{name}": x.expand(1, 1, len(visit))[0, 0].numpy()
            for (name, lag), x in worlds.factual.items()
            if model.nodes[name].kind != "given"
        }
        count = len(self.schema.actions)
        if model.equation(action, visit.step) is None or visit.step >= _end(self.schema):
            return np.full((len(visit), count), 1 / count), after  # Nobody decided then.
        return care_in(worlds, others=False)[0, 0], after

    def __repr__(self) -> str:
        return "<Policy: an estimate of the logged care>"


def _end(schema: Schema) -> float:
    return (schema.horizon or np.inf) if schema.finite else np.inf
