"""The behaviour policy, which made the records. Users know it as the logged care."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch

from causalrl.engine.actions import behaviour_probabilities
from causalrl.engine.step import Layer
from causalrl.engine.worlds import Worlds
from causalrl.errors import CausalRLError
from causalrl.inference.latent.filtering import Belief, Filter, classes_of
from causalrl.model.model import Draws
from causalrl.policies.protocol import CodedPolicy, Policy
from causalrl.policies.replay import advance, factual, worlds_before
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.visit import Answer, Arrays, Memory, Visit

_PARTICLES = 12
"""The particles of each class, over which a hidden cause of the action is averaged."""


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

    Its memory holds the factual value of each node that the model still reads, as `lag.node`. If a
    latent node causes the action, a filter follows that from the states and actions so far. The
    answer is then a mean over its belief, and the memory has that too, and a value by particle.
    """

    posterior_mean: Draws
    _training_range: TrainingRange | None = None

    _mark = "EstimatedCare"

    @cached_property
    def _filter(self) -> Filter | None:
        model = self.posterior_mean.model
        if self.schema.action not in model.confounded:
            return None
        return Filter(model, classes_of(model) * _PARTICLES, gridded=False, informed=True)

    def _advance(self, worlds: Worlds, visit: Visit, memory: Arrays) -> Belief | None:
        """Move the worlds on to the visit. Any belief's particles then spread over its normal."""
        model = worlds.model
        seen = {name: factual(values) for name, values in visit.values.items()}
        outcomes = model.behaviour_reads_outcomes
        if not self._filter:
            advance(worlds, visit.previous_action, seen, outcomes=outcomes)
            return None
        arrays = [torch.tensor(memory[x]).movedim(0, -1) for x in Belief._fields if memory]
        nodes = (() if memory else model.baseline) + model.states + self.schema.timing
        belief = self._filter.advance(
            worlds,
            Belief(*arrays) if memory else None,
            {str(self.schema.action): factual(visit.previous_action)},
            {node: seen[node] for node in nodes if node in seen},
            Layer(),
            outcomes=outcomes,
        )
        worlds.factual |= {
            key: x
            for key, x in self._filter.draw(belief, self._filter.even_noise()).items()
            if key in worlds.factual
        }
        return belief

    @torch.no_grad()
    def answer(self, visit: Visit, memory: Memory) -> Answer:
        """The action's own mechanism at the posterior mean. The memory holds its lagged parents."""
        schema = self.schema
        model = self.posterior_mean.model
        worlds = worlds_before(visit, self.posterior_mean, 0, resumed=memory is not None)
        for key, values in (memory or {}).items():
            if key not in Belief._fields:
                lag, name = key.split(".", 1)
                worlds.factual[name, int(lag)] = factual(values.T)
        belief = self._advance(worlds, visit, memory or {})
        weights = belief.log_weights.exp().numpy() if belief else np.ones((1, len(visit)))
        after = {
            f"{lag}.{name}": values[:, 0].expand(weights.shape).squeeze(0).numpy().T
            for (name, lag), values in worlds.factual.items()
            if model.nodes[name].kind != "given"
        }
        if belief:
            after |= {name: x.movedim(-1, 0).numpy() for name, x in belief._asdict().items()}
        ended = schema.finite and visit.step >= (schema.horizon or 0)
        if ended or not model.equation(str(schema.action), visit.step):
            count = len(schema.actions)
            return np.full((len(visit), count), 1 / count), after  # Nobody decided then.
        probabilities = behaviour_probabilities(worlds, others=False)[:, 0]
        return (weights[..., None] * probabilities).sum(0), after

    def __repr__(self) -> str:
        return "<Policy: an estimate of the logged care>"
