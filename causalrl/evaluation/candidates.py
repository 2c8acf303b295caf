"""The policies that compete for a budget or a place on the frontier."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from causalrl.data import Trajectories
from causalrl.evaluation.capacity import rationed
from causalrl.evaluation.deployed import Goal, values
from causalrl.evaluation.plan import Plan
from causalrl.evaluation.search import smooth_policies
from causalrl.evaluation.trainer import Lesson, Trainer
from causalrl.policies.fqi import shortfalls
from causalrl.policies.greedy import Greedy
from causalrl.policies.preprocessor import Observed
from causalrl.policies.protocol import Policy
from causalrl.policies.rules import Lottery
from causalrl.scm.model import Draws
from causalrl.shortcuts import allowance, shortcut

_RANKING_DRAWS = 24
_KEPT = (0.03, 0.07, 0.11, 0.15, 0.19, 0.23, 0.27, 0.31, 0.35, 0.4, 0.45, 0.52, 0.6, 0.7, 0.85)
_BLENDS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.14, 0.18, 0.23, 0.3, 0.37, 0.45, 0.55, 0.75)

Ladder = dict[str, Greedy | Lottery]
"""Policies by name, from the safest to the boldest."""


@dataclass(frozen=True, eq=False)
class Workshop:
    """Makes and ranks candidates, on the draws that are set aside for that."""

    trainer: Trainer
    draws: Draws
    goal: Goal
    plan: Plan
    limits: np.ndarray | None = None
    """Each action's capacity."""

    @property
    def data(self) -> Trajectories:
        return self.trainer.data

    def worth(self, policies: Sequence[Policy]) -> np.ndarray:
        """Values good enough to rank by, as all policies meet the same noise."""
        if len(self.draws) > (most := allowance(_RANKING_DRAWS)):
            shortcut(f"The candidate policies were ranked by value on {most} draws.")
        found = values(policies, self.draws.take(slice(most)), self.data, self.goal, self.plan)
        return np.array([value.mean for value, _ in found])

    def within_capacity(self, policy: Greedy, softer: float = 1.0) -> Greedy:
        if self.limits is None:
            return policy
        return rationed(policy, self.limits, self.draws, self.data, self.goal, self.plan, softer)

    def learnt(self, *, aware: bool = False) -> tuple[Greedy, Lesson]:
        """The fair policy, or else the one that sees the group."""
        lesson = self.trainer.lesson(Observed.of(self.data, aware=True) if aware else None)
        policy = self.within_capacity(Greedy(self.data.schema, (lesson.critic,)))
        if policy.ration and policy.ration.prices.any() and self.goal.horizon > 1:
            # The median, since a step at which the action is barred says nothing of its price.
            lesson = self.trainer.priced(lesson, np.median(policy.ration.prices, 0))
            policy = self.within_capacity(replace(policy, critics=(lesson.critic,)))
        return policy, lesson

    def ladders(self, levels: Sequence[float], factors: Sequence[float]) -> tuple[Ladder, Ladder]:
        """One from constant, through fair, to unconstrained, and one of smooth policies.

        Below the fair policy, a bonus for the best single action leaves only the clearest cases
        treated differently, and few of those lie near a boundary that model error could move.
        Above it, the fair Q function is blended with one that sees the group.
        """
        (fair, lesson), (full, _) = self.learnt(), self.learnt(aware=True)
        schema, (losses, allowed) = self.data.schema, shortfalls(lesson.critic, lesson.recorded)
        singles, allowed = [Lottery(schema, x) for x in np.eye(len(losses))], allowed.mean(1)
        worth = self.worth(singles)
        # Actions that the guard mostly bars come last, whatever the model makes of them.
        ranks = np.lexsort((worth, allowed >= min(0.5, allowed.max()))).argsort()
        constant, thin = singles[ranks.argmax()], 1 if self.limits is None else 3
        rungs: Ladder = {"constant": constant}
        if self.limits is not None:  # The best action by lot, up to its capacity, and so on down.
            blind = replace(full.critics[0], guard=None)
            rungs["constant"] = self.within_capacity(Greedy(schema, (blind,), (0,), ranks.tolist()))
        gains = -constant.probabilities @ losses
        for kept in _KEPT[::thin] if gains.any() else ():
            bonus = np.quantile(gains[gains > 0], 1 - kept) * constant.probabilities
            # A price would undo the bonus, so under a capacity more is also left to the lot.
            cautious = replace(fair, bonus=bonus.tolist())
            rungs[f"cautious {kept:g}"] = self.within_capacity(cautious, kept**-1.5)
        rungs["fair"] = fair
        for share in _BLENDS[::thin]:
            blend = Greedy(schema, (*fair.critics, *full.critics), (1 - share, share))
            rungs[f"blend {share:g}"] = self.within_capacity(blend)
        if not any(levels):
            return rungs | {"full": full}, {}
        given = levels, factors, self.draws, self.data, self.goal, self.plan
        found = smooth_policies(full, self.trainer.evaluator(*full.critics), *given)
        smooth = zip(np.outer(levels, factors).flat, map(self.within_capacity, found), strict=True)
        return rungs | {"full": full}, {f"smooth {level:g}": x for level, x in smooth}
