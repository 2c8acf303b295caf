"""A policy whose probabilities are a smooth function of the group and the recent visits."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from causalrl.policies.preprocessor import Sample, indicators, numbers
from causalrl.policies.visit import Memory, Visit
from causalrl.qlearning.greedy import Convergence, Greedy
from causalrl.qlearning.learners import Network

_FADING = 0.7


@dataclass(frozen=True, eq=False, repr=False)
class Smooth(Greedy):
    """A softmax of a small network. Its first critic sees the group, and brings the guard.

    It reads the values of the critics whose `weights` are not 0.
    """

    network: Network | None = None

    softness: ClassVar[float] = 1.0

    @cached_property
    def _mark(self) -> str:
        assert self.network is not None
        return hashlib.sha256(self.network.layers[-1][0].tobytes()).hexdigest()[:16]

    @property
    def convergence(self) -> Convergence:
        """That of the plain policy which it was searched for beside."""
        return self.q_models[-1].convergence

    @property
    def replays(self) -> int:
        return super().replays * any(self.weights[1:])

    def inputs(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, np.ndarray, Memory]:
        """What the network reads, and the actions that may be taken, each by row.

        It reads what the critic does, the last states, a fading mean of those before, the last
        action, and the critics' advantages.
        """
        critic, schema = self.q_models[0], self.schema
        values, allowed, sample, after = critic.values(visit, self._own(memory, 0))
        values, features = values[:, 0], sample.features[:, 0]
        now = features[: sum(len(indicators(schema.columns[x])) or 1 for x in schema.states)]
        last, usual = (now, now) if memory is None else (memory["last"].T, memory["usual"].T)
        taken = numbers(visit.previous_action, len(schema.actions))
        kept = {"last": now.T, "usual": (_FADING * usual + (1 - _FADING) * last).T}
        allowed = np.broadcast_to(True if allowed is None else allowed[:, 0], values.shape)
        inputs = [features, last, usual, np.array(taken), values - values.mean(0)]
        memories = [after]
        if self.replays:
            values, _, sample, after = self.q_models[1].values(visit, self._own(memory, 1))
            inputs.append(sample.average(values - values.mean(0)))
            memories.append(after)
        return np.vstack(inputs), allowed, (self._kept(memories) or {}) | kept

    def scores(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Sample, Memory]:
        assert self.network is not None
        inputs, allowed, memory = self.inputs(visit, memory)
        return np.where(allowed, self.network(inputs), -np.inf)[:, None], Sample(inputs), memory

    def _kind(self) -> str:
        return "a smooth function of the group and the recent visits"
