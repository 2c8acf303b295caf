"""The behaviour policy, which made the records. Users know it as the logged care."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from causalrl.engine.actions import behaviour_probabilities
from causalrl.errors import CausalRLError
from causalrl.model.model import Draws
from causalrl.policies.protocol import CodedPolicy, Policy
from causalrl.policies.replay import advance, factual, worlds_before
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.visit import Answer, Memory, Visit


class LoggedCare(Policy):
    """The `Policy` that made the records: `audit(LoggedCare(), posterior, data)`.

    It is the action's mechanism, so each draw has its own, and intervals hold the doubt about it.
    If the posterior came from other data, the audit fits the care afresh to those that it is given.
    """

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CausalRLError(
            "LoggedCare() is known only through a posterior. Audit it; the result's `policy` is "
            "then its estimate, which answers like any other."
        )

    step = _serving = _refuse

    def __repr__(self) -> str:
        return "<Policy: the logged care>"


@dataclass(frozen=True, eq=False)
class BehaviourPolicy(CodedPolicy):
    """The action's mechanism at the posterior mean. It takes a blank to be what the model predicts.

    Its memory holds the factual value of each node that the model still reads, as `lag.node`.
    """

    posterior_mean: Draws
    _training_range: TrainingRange | None = None

    _mark = "EstimatedCare"

    @torch.no_grad()
    def answer(self, visit: Visit, memory: Memory) -> Answer:
        """The action's own mechanism at the posterior mean. The memory holds its lagged parents."""
        schema = self.schema
        model = self.posterior_mean.model
        worlds = worlds_before(visit, self.posterior_mean, 0, resumed=memory is not None)
        for key, values in (memory or {}).items():
            lag, name = key.split(".", 1)
            worlds.factual[name, int(lag)] = factual(values)
        seen = {name: factual(values) for name, values in visit.values.items()}
        advance(worlds, visit.previous_action, seen, outcomes=model.behaviour_reads_outcomes)
        after = {
            f"{lag}.{name}": values.expand(1, 1, len(visit))[0, 0].numpy()
            for (name, lag), values in worlds.factual.items()
            if model.nodes[name].kind != "given"
        }
        ended = schema.finite and visit.step >= (schema.horizon or 0)
        if ended or not model.equation(str(schema.action), visit.step):
            count = len(schema.actions)
            return np.full((len(visit), count), 1 / count), after  # Nobody decided then.
        return behaviour_probabilities(worlds, others=False)[0, 0], after

    def __repr__(self) -> str:
        return "<Policy: an estimate of the logged care>"
