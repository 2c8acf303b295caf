"""How much of a learnt policy's value is owed to luck that it shares with the model.

A policy prefers the actions that happened to do well in its records, and a model of the same
records agrees with it. Cross-fitting measures that. The people are dealt into K folds. Without
fold j the policy is learnt again, as π_j, and without fold k the model is fitted again, as θ_k. As
θ is close to a mean over people, a model of fold j alone is θ_j reflected in their mean, so

    optimism = K · mean over j of [V(π_j, θ_j) - mean over k of V(π_j, θ_k)]

is what π_j is worth to the model of its own people, less what it is worth to that of the others:
the jackknife's estimate of a bias (Efron 1983). It is 0 for a policy that no fold would change.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from causalrl.counterfactuals.imputation import complete
from causalrl.data import Trajectories
from causalrl.errors import holding_warnings
from causalrl.evaluation.deployed import Goal, values
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.plan import Plan
from causalrl.evaluation.trainer import Trainer
from causalrl.inference.fit import Fit
from causalrl.inference.refits import jackknifed
from causalrl.policies.confident import Confident
from causalrl.policies.fair_states import FairStates
from causalrl.policies.fqi import Training
from causalrl.policies.greedy import Critic, Greedy
from causalrl.policies.protocol import Policy, answers
from causalrl.policies.safe import with_doubt
from causalrl.policies.tree import Tree, grow
from causalrl.scm.model import Draws
from causalrl.scm.records import Records
from causalrl.seeds import stream
from causalrl.shortcuts import allowance, ledger, shortcut

_FOLDS, _REPEATS, _MOST_DECISIONS = 3, 6, 20_000


@dataclass(frozen=True)
class Optimism:
    """Each fold's estimate of it, for everyone and by group."""

    overall: np.ndarray
    by_group: dict[int, np.ndarray]

    def removed(self, value: Estimate, seed: int, group: int | None = None) -> Estimate:
        """The value less the optimism, and with the doubt about that."""
        folds = self.overall if group is None else self.by_group.get(group, self.overall)
        error = folds.std(ddof=1) / np.sqrt(len(folds))
        noise = stream(seed, 31).standard_normal(len(value.draws))
        return replace(value, draws=value.draws - max(folds.mean(), 0) + error * noise)


def _relearnt_critic(critic: Critic, trainer: Trainer, confidence: float | None) -> Critic:
    """A critic that reads what this one does, and looks as far, from the trainer's people."""
    ended = critic.convergence
    training = replace(
        trainer.training,
        horizon=ended.horizon,
        iterations=None if ended.horizon else max(ended.iterations, 1),
        guard=critic.guard is not None,
        simulate=bool(ended.simulated),
    )
    encoder = None if isinstance(critic.encoder, FairStates) else critic.encoder
    lesson = replace(trainer, training=training).lesson(encoder, with_care=confidence is not None)
    if confidence is None:
        return lesson.critic
    rng = stream(trainer.seed, 19)
    return with_doubt(lesson.critic, lesson.recorded, trainer.data, training, confidence, rng)


def _relearnt(policy: Greedy | Tree, trainer: Trainer) -> Policy:
    """The policy with its Q functions learnt again. Its budget's and capacity's settings stay."""
    data = trainer.data
    if isinstance(policy, Tree):
        horizon = data.horizon if trainer.training.gamma == 1 or data.schema.horizon else None
        training = replace(trainer.training, horizon=horizon, simulate=False)
        teacher = Greedy(data.schema, (replace(trainer, training=training).lesson().critic,))
        return grow(answers(teacher, data)[data.attended], data, policy._depth, None)
    sure = policy.improvement if isinstance(policy, Confident) else None
    confidence = sure and sure.confidence
    critics = [_relearnt_critic(critic, trainer, confidence) for critic in policy.critics]
    return replace(policy, schema=data.schema, critics=critics)


@dataclass(frozen=True, eq=False)
class CrossFit:
    """The folds of the people whom a policy and a fit both learnt from."""

    fit: Fit
    fitted: Trajectories
    """The fit's data."""
    shared: np.ndarray
    """Those people's positions in them."""
    plan: Plan

    @cached_property
    def _people(self) -> Trajectories:
        """All of them, or a sample, in an order that deals each group evenly into the folds."""
        order = stream(self.plan.seed, 30).permutation(self.shared)
        most = max(int(allowance(_MOST_DECISIONS) / self.fitted.lengths.mean()), 300)
        if most < len(order):
            shortcut(f"The policy's optimism was measured on {most:,} of its people.")
        order = order[:most]
        return self.fitted.take(order[np.argsort(self.fitted.world[order], kind="stable")])

    @cached_property
    def _kept(self) -> list[np.ndarray]:
        folds = np.arange(len(self._people)) % _FOLDS
        return [np.flatnonzero(folds != k) for k in range(_FOLDS)]

    @cached_property
    def _models(self) -> Draws:
        """θ_k for each fold."""
        centre, people = self.fit.centre, self._people
        completed = complete(centre, people, stream(self.plan.seed, 32))
        filled = {node: completed.values[node] for node in completed.gapped}
        records = Records.of(centre.model, people, filled)
        return jackknifed(centre, [records.take(kept) for kept in self._kept])

    def _trainer(self, fold: int, gamma: float) -> Trainer:
        data = self._people.take(self._kept[fold])
        fit = replace(self.fit, draws=self._models.take(np.array([fold])), fitted_to=data.digest)
        training = Training(gamma, progress=False, effort=self.plan.effort)
        return Trainer(data, fit, training, self.plan.seed)

    def optimism(self, policy: Greedy | Tree, goal: Goal) -> Optimism:
        models = self._models.take(np.arange(_FOLDS).repeat(_REPEATS))
        # What the policy's own training had to say has been said.
        with holding_warnings(), ledger(self.plan.effort):
            relearnt = [_relearnt(policy, self._trainer(k, goal.gamma)) for k in range(_FOLDS)]
            found = values(relearnt, models, self._people, goal, self.plan)
        # Luck falls as the root of the people, and bears on the model by their share of it.
        scale = np.sqrt(len(self._people) * len(self.shared)) / len(self.fitted)

        def by_fold(estimates: list[Estimate]) -> np.ndarray:
            table = np.array([x.draws.reshape(_FOLDS, -1).mean(1) for x in estimates])
            table -= table.mean(0)  # The policies met the same noise, which now cancels.
            return _FOLDS * scale * (table.diagonal() - table.mean(1))

        groups = {g: by_fold([own[g] for _, own in found]) for g in found[0][1]}
        return Optimism(by_fold([value for value, _ in found]), groups)
