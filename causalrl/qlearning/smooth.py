"""A policy whose probabilities are a smooth function of the group and the recent visits."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from causalrl.policies.learnt import short_hash
from causalrl.policies.preprocessor import Sample, action_numbers, indicators
from causalrl.policies.visit import Memory, Visit
from causalrl.qlearning.greedy import Convergence, Greedy
from causalrl.qlearning.regression.learners import Network
from causalrl.storage.fields import saved_as

_FADING = 0.7
"""The weight of the past in the fading mean of states. Saved networks were trained with it."""


@saved_as("network", network=Network)
@dataclass(frozen=True, eq=False, repr=False)
class Smooth(Greedy):
    """A softmax of a small network, which the policy search trains.

    Its first Q model sees the group, and brings the support constraint. It reads the second, on
    fair states, if that one's weight is not 0.
    """

    network: Network | None = None
    """None while the search only needs the `inputs`."""

    softness = 1.0

    @cached_property
    def _mark(self) -> str:
        assert self.network
        return short_hash(self.network.layers[-1][0].tobytes())

    @property
    def convergence(self) -> Convergence:
        """How fitted Q-iteration ended for the plain policy, beside which it was searched for."""
        return self.q_models[-1].convergence

    @property
    def replays(self) -> int:
        return super().replays if any(self.weights[1:]) else 0

    def inputs(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, np.ndarray, Memory]:
        """What the network reads, (input, row); the permitted actions, (action, row); the memory.

        It reads the first Q model's features, the last states, a fading mean of those before, the
        last action, and the Q models' advantages.
        """
        schema = self.schema
        results, after = self._evaluate(visit, memory, 2 if self.replays else 1)
        first = results[0]
        features = first.sample.features[:, 0]
        states = features[: sum(len(indicators(schema.columns[x])) or 1 for x in schema.states)]
        last = memory["last"].T if memory else states
        usual = memory["usual"].T if memory else states
        after.update(last=states.T, usual=(_FADING * usual + (1 - _FADING) * last).T)
        taken = action_numbers(visit.previous_action, schema)
        advantages = [q.sample.average(q.values - q.values.mean(0)) for q in results]
        permitted = np.broadcast_to(first.permitted, first.values.shape)[:, 0]
        return np.vstack([features, last, usual, *taken, *advantages]), permitted, after

    def scores(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Sample, Memory]:
        assert self.network
        inputs, permitted, memory = self.inputs(visit, memory)
        return np.where(permitted, self.network(inputs), -np.inf)[:, None], Sample(inputs), memory

    def _kind(self) -> str:
        return "a smooth function of the group and the recent visits"
