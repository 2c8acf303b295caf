"""The policies that compete to be the default, for a budget, or for a place on the frontier."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import allowance
from causalrl.data import Trajectories
from causalrl.evaluation.constant_policies import ranked_actions
from causalrl.evaluation.deployed import ValueDefinition
from causalrl.evaluation.plan import Plan
from causalrl.model.model import Draws
from causalrl.policies.fair_states import particles_for
from causalrl.policies.preprocessor import ObservedStates
from causalrl.qlearning.greedy import Greedy
from causalrl.qlearning.smooth import Smooth
from causalrl.training.capacity import rationed
from causalrl.training.search.actor_critic import ActorCritic, Level, draws_for
from causalrl.training.trainer import Trainer


def spread_over(draws: Draws, usual: int) -> Draws:
    """So many at the usual effort, evenly spaced among the draws. Too few are repeated."""
    count = max(min(allowance(usual), len(draws)), usual)
    return draws.take(np.arange(count) * len(draws) // count)


@dataclass(frozen=True, eq=False)
class PolicySearch:
    """Makes candidates, on the draws that are set aside for that."""

    trainer: Trainer
    draws: Draws
    goal: ValueDefinition
    plan: Plan
    limits: np.ndarray | None = None
    """Each action's capacity."""

    @property
    def data(self) -> Trajectories:
        return self.trainer.data

    def _within_capacity(self, policy: Greedy) -> Greedy:
        if self.limits is None:
            return policy
        return rationed(policy, self.limits, self.draws, self.data, self.goal, self.plan)

    def _greedy(self, encoder: ObservedStates | None) -> Greedy:
        return self._within_capacity(Greedy(self.data.schema, (self.trainer.critic(encoder),)))

    @property
    def exact(self) -> bool:
        """Whether a person's states fix those of their other worlds."""
        return particles_for(self.draws.model) == 1

    @cached_property
    def plain(self) -> Greedy:
        """Fitted Q-iteration on the fair states."""
        return self._greedy(None)

    @cached_property
    def unaware(self) -> Greedy:
        return self._greedy(ObservedStates.of(self.data, aware=False))

    @cached_property
    def full(self) -> Greedy:
        return self._greedy(ObservedStates.of(self.data, aware=True))

    @cached_property
    def _order(self) -> list[int]:
        return ranked_actions(self.draws, self.data, self.goal, self.plan)

    def constant(self, *, guarded: bool) -> Greedy:
        """The best action for everyone who may have it, then the next best, and so on."""
        critic = (
            self.plain.q_models[0] if guarded else replace(self.unaware.q_models[0], guard=None)
        )
        bonus = np.argsort(self._order[::-1]).tolist()
        return self._within_capacity(Greedy(self.data.schema, (critic,), (0,), bonus))

    def diluted(self, policy: Greedy, kept: float) -> Greedy:
        limits = [1.0] * len(self._order) if self.limits is None else self.limits.tolist()
        return self._within_capacity(policy.diluted(kept, self._order, limits))

    def path(self, levels: Sequence[Level], *, excusing: bool = False) -> list[Greedy]:
        """The search's policies at these falling levels of unfairness. If `excusing`, that which
        comes of eligibility does not count."""
        # Sampled worlds are costly, and tell the network little that the states do not.
        q_models = *self.full.q_models, *self.plain.q_models
        blank = Smooth(self.data.schema, q_models, (1, int(self.exact)))
        draws = spread_over(self.draws, draws_for(self.data, self.goal))
        search = ActorCritic(
            blank,
            draws,
            self.data,
            self.goal,
            stream(self.plan.seed, Stream.POLICY_SEARCH),
            excusing,
        )
        return [self._within_capacity(x) for x in search.path(levels, self.plan.progress)]
