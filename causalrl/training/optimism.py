"""How much of a learnt policy's value is owed to luck that it shares with the model.

A policy prefers the actions that happened to do well in its records, and a model of the same
records agrees with it. Cross-fitting measures that. The people are split in two. From each half j
the policy is learnt again, as π_j, and the model is fitted again, as θ_j. Then

    [V(π_1, θ_1) - V(π_1, θ_2) + V(π_2, θ_2) - V(π_2, θ_1)] / 2

is what a policy is worth to the model of its own people, less what it is worth to that of the
others: its optimism (Efron 1983). That is 0 if both halves give the same policy. It is averaged
over a few splits. Half as many people have more luck, but the halves keep the fit's choice of
terms, and so miss the luck in that. Where no action matters, the two about cancel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial

import numpy as np

from causalrl._runtime.parallel import one_thread
from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import allowance, ledger, shortcut
from causalrl._runtime.threads import side_by_side
from causalrl.data import Trajectories
from causalrl.errors import holding_warnings
from causalrl.evaluation.deployed import ValueDefinition, values
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.plan import Plan
from causalrl.inference.fit import Fit
from causalrl.inference.latent.imputation import complete
from causalrl.inference.refits import perturbed
from causalrl.model.model import Draws
from causalrl.model.records import Records
from causalrl.policies.fair_states import FairStates
from causalrl.policies.preprocessor import Sample
from causalrl.policies.protocol import Policy, answers, self_contained
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.tree import Tree
from causalrl.policies.tree_view import View
from causalrl.policies.visit import Memory, Visit, along_records
from causalrl.qlearning.confident import Confident
from causalrl.qlearning.fqi import Training
from causalrl.qlearning.greedy import Greedy, QModel
from causalrl.qlearning.smooth import Smooth
from causalrl.training.trainer import Trainer
from causalrl.training.tree_growth import grow

_SPLITS, _REPEATS, _MOST_DECISIONS = 4, 6, 20_000
_OWN_DOUBT = 0.5
"""The SD of the true optimism about its estimate, as a share of it. One sample cannot show that.
At this size, the lower end for the best of several equal actions is too high in about 5%."""


@dataclass(frozen=True)
class Optimism:
    """Each split's estimate of it, for everyone and by group."""

    overall: np.ndarray
    by_group: dict[int, np.ndarray]
    halves: CrossFit

    @property
    def mean(self) -> float:
        return max(float(self.overall.mean()), 0.0)

    def beyond_best_constant(self, goal: ValueDefinition) -> Optimism:
        """That of the gain over the best single action, which has luck of its own."""
        return Optimism(self.overall - self.halves.of_best_constant(goal), {}, self.halves)

    def removed(self, value: Estimate, seed: int, group: int | None = None) -> Estimate:
        """The value less the optimism, and with the doubt about that."""
        splits = self.overall if group is None else self.by_group.get(group, self.overall)
        size = max(splits.mean(), 0)
        error = np.hypot(splits.std(ddof=1) / np.sqrt(len(splits)), _OWN_DOUBT * size)
        noise = stream(seed, Stream.OPTIMISM_NOISE).standard_normal(len(value.draws))
        return replace(value, draws=value.draws - size + error * (noise - noise.mean()))


def _relearnt_critic(critic: QModel, trainer: Trainer, confidence: float | None) -> QModel:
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
    return replace(trainer, training=training).critic(encoder, confidence)


@dataclass(frozen=True, eq=False, repr=False)
class _Tilted(Smooth):
    """A smooth policy as other people would have taught it, to first order. A search takes too long
    to repeat, so its logits move with the Q function, by as much as they vary with it."""

    relearnt: QModel | None = None
    slope: float = 0.0

    def scores(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Sample, Memory]:
        assert self.relearnt is not None
        logits, sample, after = super().scores(visit, memory)
        own = self._own(memory, 0)
        new, old = (x.values(visit, own)[0] for x in (self.relearnt, self.q_models[0]))
        return logits + self.slope * (new - old), sample, after


def _slope(policy: Smooth, data: Trajectories) -> float:
    """How far the logits vary between decisions, for each unit by which the advantages do."""

    def both(visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        assert policy.network is not None
        inputs, _, after = policy.inputs(visit, memory)
        values = policy.q_models[0].values(visit, policy._own(memory, 0))[0][:, 0]
        return np.stack([policy.network(inputs), values]), after

    table = np.concatenate([found for _, _, found, _ in along_records(both, data)], -1)
    logits, advantages = (table - table.mean(1, keepdims=True)).var(-1).sum(1)
    return float(np.sqrt(logits / advantages)) if advantages > 0 else 0.0


def _relearnt(policy: Greedy | Tree, trainer: Trainer) -> Policy:
    """The policy with its Q functions learnt again. Its budget's and capacity's settings stay."""
    data = trainer.data
    if isinstance(policy, Tree):
        horizon = data.horizon if trainer.training.gamma == 1 or data.schema.horizon else None
        training = replace(trainer.training, horizon=horizon, simulate=False)
        teacher = Greedy(data.schema, (replace(trainer, training=training).critic(),))
        view = View.of(data, policy._fair and teacher._fair, policy._view.world)
        return grow(answers(teacher, data)[data.attended], data, policy._depth, view)
    if isinstance(policy, Smooth):
        critic = _relearnt_critic(policy.q_models[0], trainer, None)
        parts = {x.name: getattr(policy, x.name) for x in fields(Smooth)}
        return _Tilted(**parts, relearnt=critic, slope=_slope(policy, data))
    sure = policy.improvement if isinstance(policy, Confident) else None
    confidence = sure.confidence if sure else None
    q_models = [_relearnt_critic(critic, trainer, confidence) for critic in policy.q_models]
    return replace(policy, schema=data.schema, q_models=q_models)


@dataclass(frozen=True, eq=False)
class CrossFit:
    """Halves of the people whom a policy and a fit both learnt from."""

    fit: Fit
    fitted: Trajectories
    """The fit's data."""
    shared: np.ndarray
    """Those people's positions in them."""
    plan: Plan

    @cached_property
    def _people(self) -> Trajectories:
        """All of them, or a sample."""
        most = max(int(allowance(_MOST_DECISIONS) / self.fitted.lengths.mean()), 300)
        if most < len(self.shared):
            shortcut(f"The policy's optimism was measured on {most:,} of its people.")
        chosen = stream(self.plan.seed, Stream.OPTIMISM_PEOPLE).permutation(self.shared)[:most]
        return self.fitted.take(np.sort(chosen))

    @property
    def _splits(self) -> int:
        """Like any simulation, they follow the effort."""
        return max(round(_SPLITS * self.plan.crowd), 2)

    @cached_property
    def _halves(self) -> list[np.ndarray]:
        """Each split's two, one after the other. Every group is dealt evenly between them."""
        rng, world = stream(self.plan.seed, Stream.OPTIMISM_SPLITS), self._people.world
        orders = (np.lexsort((rng.random(len(world)), world)) for _ in range(self._splits))
        return [np.sort(order[side::2]) for order in orders for side in (0, 1)]

    @cached_property
    def _models(self) -> Draws:
        """θ for each half. Its people count twice, so that priors shrink it as they do the fit."""
        centre, people = self.fit.centre, self._people
        completed = complete(centre, people, stream(self.plan.seed, Stream.OPTIMISM_IMPUTATION))
        filled = {node: completed.values[node] for node in completed.gapped}
        records = Records.of(centre.model, people, filled)
        return perturbed(centre, [records.take(half.repeat(2)) for half in self._halves])

    def _trainer(self, half: int, gamma: float) -> Trainer:
        data = self._people.take(self._halves[half])
        fit = replace(self.fit, draws=self._models.take(np.array([half])), fitted_to=data.digest)
        training = Training(gamma, progress=False, effort=self.plan.effort)
        return Trainer(data, fit, training, self.plan.seed, rough=True)

    def _values(
        self, policies: Sequence[Policy], goal: ValueDefinition, split: int
    ) -> dict[int | None, np.ndarray]:
        """(policy, model of the split's half): by group and, under None, for everyone."""
        models = self._models.take((np.arange(2) + 2 * split).repeat(_REPEATS))
        plan = replace(self.plan, seed=self.plan.seed + split, workers=1, progress=False)
        found = values(policies, models, self._people, goal, plan)
        each = [{None: value, **groups} for value, groups in found]
        return {
            key: np.array([own[key].draws.reshape(2, -1).mean(1) for own in each])
            for key in each[0]
        }

    def _of(self, tables: np.ndarray) -> np.ndarray:
        """Each split's optimism, from values that are (split, half's policy, half's model)."""
        leads = tables[:, 0] - tables[:, 1]  # Both policies met the same noise.
        # Luck falls as the root of the people, and bears on the model by their share of it.
        scale = np.sqrt(len(self._people) * len(self.shared)) / len(self.fitted)
        return scale * (leads[:, 0] - leads[:, 1]) / 2

    def _split(
        self, policy: Greedy | Tree, goal: ValueDefinition, split: int
    ) -> dict[int | None, np.ndarray]:
        # What the policy's own training had to say has been said.
        with holding_warnings(), ledger(self.plan.effort):
            trainers = (self._trainer(2 * split + side, goal.gamma) for side in (0, 1))
            return self._values([_relearnt(policy, x) for x in trainers], goal, split)

    def optimism(self, policy: Greedy | Tree, goal: ValueDefinition) -> Optimism:
        if isinstance(policy, Greedy) and not any(policy.weights):
            return Optimism(self.of_best_constant(goal), {}, self)
        ours = self._models.model.compiled and self_contained(policy)
        tasks = [partial(self._split, policy, goal, split) for split in range(self._splits)]
        found = side_by_side(tasks, threads=ours)
        by_key = {key: self._of(np.array([one[key] for one in found])) for key in found[0]}
        groups = {key: x for key, x in by_key.items() if key is not None}
        return Optimism(by_key[None], groups, self)

    def of_best_constant(self, goal: ValueDefinition) -> np.ndarray:
        """Each split's optimism for the best single action, which is chosen by the model too."""
        schema = self.fitted.schema
        constants = [
            ConstantPolicy(schema, probabilities) for probabilities in np.eye(len(schema.actions))
        ]
        with one_thread(), ledger(self.plan.effort):
            tables = [self._values(constants, goal, k)[None] for k in range(self._splits)]
        return self._of(np.array([table[table.argmax(0)] for table in tables]))
