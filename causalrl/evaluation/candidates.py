"""The policies that compete to be the default, for a budget, or for a place on the frontier."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from causalrl.data import Trajectories
from causalrl.evaluation.capacity import rationed
from causalrl.evaluation.deployed import Goal, values
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.plan import Plan
from causalrl.evaluation.search import Level, Search, draws_for
from causalrl.evaluation.trainer import Lesson, Trainer
from causalrl.policies.fair_states import particles_for
from causalrl.policies.greedy import Greedy
from causalrl.policies.preprocessor import Observed
from causalrl.policies.protocol import Policy
from causalrl.policies.rules import Lottery
from causalrl.policies.smooth import Smooth
from causalrl.scm.model import Draws
from causalrl.seeds import stream
from causalrl.shortcuts import allowance

_VALUE_DRAWS = 50


def spread_over(draws: Draws, usual: int) -> Draws:
    """So many at the usual effort, evenly spaced among the draws. Too few are repeated."""
    count = max(min(allowance(usual), len(draws)), usual)
    return draws.take(np.arange(count) * len(draws) // count)


@dataclass(frozen=True, eq=False)
class Workshop:
    """Makes and values candidates, on the draws that are set aside for that."""

    trainer: Trainer
    draws: Draws
    goal: Goal
    plan: Plan
    limits: np.ndarray | None = None
    """Each action's capacity."""

    @property
    def data(self) -> Trajectories:
        return self.trainer.data

    @property
    def _limits(self) -> np.ndarray:
        return np.ones(len(self.data.schema.actions)) if self.limits is None else self.limits

    def worth(self, policies: Sequence[Policy], draws: Draws) -> list[Estimate]:
        """Their values. All meet the same people and noise, so differences are precise."""
        found = values(policies, spread_over(draws, _VALUE_DRAWS), self.data, self.goal, self.plan)
        return [value for value, _ in found]

    def _within_capacity(self, policy: Greedy) -> Greedy:
        if self.limits is None:
            return policy
        return rationed(policy, self.limits, self.draws, self.data, self.goal, self.plan)

    def _greedy(self, lesson: Lesson) -> Greedy:
        return self._within_capacity(Greedy(self.data.schema, (lesson.critic,)))

    @property
    def exact(self) -> bool:
        """Whether a person's states fix those of their other worlds."""
        return particles_for(self.draws.model) == 1

    @cached_property
    def _lesson(self) -> Lesson:
        return self.trainer.lesson()

    @cached_property
    def plain(self) -> Greedy:
        """Fitted Q-iteration on the fair states."""
        policy = self._greedy(self._lesson)
        if policy.ration and policy.ration.prices.any() and self.goal.horizon > 1:
            # The median, since a step at which the action is barred says nothing of its price.
            prices = np.median(policy.ration.prices, 0)
            return self._greedy(self.trainer.priced(self._lesson, prices))
        return policy

    @cached_property
    def unaware(self) -> Greedy:
        return self._greedy(self.trainer.baseline(Observed.of(self.data, aware=False)))

    @cached_property
    def full(self) -> Greedy:
        return self._greedy(self.trainer.baseline(Observed.of(self.data, aware=True)))

    @cached_property
    def _ranks(self) -> list[int]:
        """Each action's, by its value if everyone got it. The best has the highest."""
        schema = self.data.schema
        worth = self.worth([Lottery(schema, x) for x in np.eye(len(schema.actions))], self.draws)
        free = self._lesson.free_shares
        # Actions that the guard mostly bars come last, whatever the model makes of them.
        order = np.lexsort((np.array([x.mean for x in worth]), free >= min(0.5, free.max())))
        return order.argsort().tolist()

    def constant(self, *, guarded: bool) -> Greedy:
        """The best action for everyone who may have it, then the next best, and so on."""
        critic = self.plain.critics[0] if guarded else replace(self.unaware.critics[0], guard=None)
        return self._within_capacity(Greedy(self.data.schema, (critic,), (0,), self._ranks))

    def diluted(self, policy: Greedy, kept: float) -> Greedy:
        if kept == 1:
            return policy
        order = np.argsort(self._ranks)[::-1].tolist()
        return self._within_capacity(policy.diluted(kept, order, self._limits.tolist()))

    def path(self, levels: Sequence[Level], *, excusing: bool = False) -> list[Greedy]:
        """The search's policies at these falling levels of unfairness. If `excusing`, that which
        comes of eligibility does not count."""
        # Sampled worlds are costly, and tell the network little that the states do not.
        critics = *self.full.critics, *self.plain.critics
        blank = Smooth(self.data.schema, critics, (1, int(self.exact)))
        given = (
            spread_over(self.draws, draws_for(self.data, self.goal)),
            self.data,
            self.goal,
            self.trainer.training,
        )
        search = Search(blank, *given, stream(self.plan.seed, 18), excusing)
        networks = search.path(levels, self._limits)
        return [self._within_capacity(replace(blank, network=x)) for x in networks]
