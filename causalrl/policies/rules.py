"""The policies that need no training."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data import Schema, Trajectories
from causalrl.engine.actions import restricted
from causalrl.errors import listing
from causalrl.policies.protocol import CodedPolicy, Policy, actions_of
from causalrl.policies.serving.gate import Gate
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.visit import Answer, Memory, Visit
from causalrl.storage.fields import saved_as


class Rule(Policy):
    """A `Policy` that is a function of the current rows: `Rule(lambda now: now.pain > 5)`.

    The function gets id, time, attributes, covariates and states, with missing ones blank. It
    returns a label or a dose for each row, or a table of probabilities with a column per action.
    For treatments that are given together, it returns a tuple with a column for each.
    Give `data` to use the rule outside an audit.
    """

    def __init__(
        self, function: Callable[[pd.DataFrame], Any], *, data: Trajectories | None = None
    ):
        self.function = function
        if data is not None:
            self.schema = data.schema
            self._training_range = TrainingRange.of(data)

    def _serving_gate(self) -> Gate:
        return Gate(self._training_range, remembers=False, steady=False)

    def step(
        self, now: pd.DataFrame, previous_action: pd.Series | None, memory: Memory
    ) -> tuple[Any, Memory]:
        return self.function(now), None

    def __repr__(self) -> str:
        return f"<Rule: {getattr(self.function, '__name__', type(self.function).__name__)}>"


@saved_as("probabilities")
@dataclass(frozen=True, eq=False)
class ConstantPolicy(CodedPolicy):
    """The same probabilities for everyone: random actions, or always one of them."""

    probabilities: np.ndarray
    """(action,), before they are held to the actions that are allowed."""

    self_contained = True
    _mark = "Lottery"
    _user_code = ""

    @classmethod
    def even(cls, schema: Schema) -> ConstantPolicy:
        """The policy that takes every action equally often."""
        count = len(actions_of(schema))
        return cls(schema, np.full(count, 1 / count))

    def _serving_gate(self) -> Gate:
        return Gate(remembers=False, reads_values=False)

    def answer(self, visit: Visit, memory: Memory) -> Answer:
        table = np.tile(self.probabilities, (len(visit), 1))
        return restricted(table, visit.choices) if self.schema.restricts else table, None

    def __repr__(self) -> str:
        if self.probabilities.max() == 1:
            where = ", where it is allowed" if self.schema.allowed else ""
            return f"<Policy: always {self.schema.actions[self.probabilities.argmax()]!r}{where}>"
        return f"<Policy: at random among {listing(self.schema.actions)}>"
