"""How much of a learnt policy's value is owed to luck that it shares with the model.

A policy prefers the actions that happened to do well in its records, and a model of the same
records agrees with it. Cross-fitting measures that. The people are split in two. From each half j
the policy is learnt again, as π_j, and the model is fitted again, as θ_j. Then

    [V(π_1, θ_1) - V(π_1, θ_2) + V(π_2, θ_2) - V(π_2, θ_1)] / 2

is a policy's value in the model of its own people, less its value in that of the others: its
optimism (Efron 1983). That is 0 if both halves give the same policy. It is averaged over a few
splits. Half as many people have more luck, but the halves keep the fit's choice of terms, and so
miss the luck in that. Where no action matters, the two about cancel. The best single action rests
on no choice of terms, so its halves' luck is scaled back by √2.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import allowance, ledger, shortcut
from causalrl._runtime.threads import side_by_side
from causalrl.constants.priors import OPTIMISM_RELATIVE_SD
from causalrl.constants.work import MAX_OPTIMISM_DECISIONS, OPTIMISM_REPEATS, OPTIMISM_SPLITS
from causalrl.data import Trajectories
from causalrl.errors import holding_warnings
from causalrl.evaluation.deployed import ValueDefinition, performance
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.plan import Plan
from causalrl.inference.fit import Fit
from causalrl.inference.latent.imputation import complete
from causalrl.inference.refits import perturbed
from causalrl.model.model import Draws
from causalrl.model.records import Records
from causalrl.policies.fair_states import FairStates
from causalrl.policies.protocol import Policy, answers, self_contained
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.tree import Tree
from causalrl.policies.tree_view import View
from causalrl.policies.visit import Memory, Visit, along_records
from causalrl.qlearning.fqi import Training
from causalrl.qlearning.greedy import Greedy, QModel
from causalrl.qlearning.smooth import Smooth
from causalrl.training.trainer import Trainer
from causalrl.training.tree_growth import TreeGrower

_EVERYONE = -1
"""What stands beside the groups' numbers for the whole population."""


@dataclass(frozen=True)
class Optimism:
    """Estimates of a policy's optimism, in utility: luck is positive even if value is a harm."""

    splits: pd.DataFrame
    """A row for each split, with a column for everyone, and perhaps one for each group."""
    halves: CrossFit

    @property
    def mean(self) -> float:
        return max(float(self.splits[_EVERYONE].mean()), 0.0)

    def beyond_best_constant(self, goal: ValueDefinition) -> Optimism:
        """The optimism of the gain over the best single action, which has luck of its own."""
        return Optimism(self.splits[[_EVERYONE]] - self.halves.of_best_constant(goal), self.halves)

    def removed(self, utility: Estimate, seed: int, group: int = _EVERYONE) -> Estimate:
        """A utility or a gain less the optimism, and with the doubt about that."""
        splits = self.splits.get(group, self.splits[_EVERYONE])
        size = max(splits.mean(), 0)
        error = np.hypot(splits.sem(), OPTIMISM_RELATIVE_SD * size)
        noise = stream(seed, Stream.OPTIMISM_NOISE).standard_normal(len(utility.draws))
        return replace(utility, draws=utility.draws - size + error * (noise - noise.mean()))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Tilted(Smooth):
    """A smooth policy as other people would have taught it, to first order. A search takes too long
    to repeat, so its logits move with the Q function, by as much as they vary with it."""

    relearnt: QModel
    slope: float

    def scores(self, visit: Visit, memory: Memory) -> tuple:
        logits, sample, after = super().scores(visit, memory)
        memory = self._own(memory, 0)
        new, old = (x.values(visit, memory)[0] for x in (self.relearnt, self.q_models[0]))
        return logits + self.slope * (new - old), sample, after


def _slope(policy: Smooth, data: Trajectories) -> float:
    """How far the logits vary between decisions, for each unit by which the advantages do."""

    def logits_and_q(visit: Visit, memory: Memory) -> tuple[list, Memory]:
        assert policy.network
        inputs, _, after = policy.inputs(visit, memory)
        q_values = policy.q_models[0].values(visit, policy._own(memory, 0))[0]
        return [policy.network(inputs), q_values[:, 0]], after

    table = np.dstack([pair for _, _, pair, _ in along_records(logits_and_q, data)])
    logits, advantages = (table - table.mean(1, keepdims=True)).var(-1).sum(1)
    return (logits / advantages) ** 0.5 if advantages else 0.0


def _relearnt(policy: Greedy | Tree, trainer: Trainer) -> Policy:
    """The policy with its Q functions learnt again. Its budget's and capacity's settings stay."""
    data = trainer.data
    if data.schema.dosed:  # It chooses among its own candidates again.
        data = replace(data, schema=data.schema.with_doses(policy.schema.actions))
        fit = trainer.fit and trainer.fit.with_schema(data.schema)
        trainer = replace(trainer, data=data, fit=fit)
    if isinstance(policy, Tree):
        horizon = data.horizon if trainer.training.gamma == 1 or data.schema.horizon else None
        training = replace(trainer.training, horizon=horizon, simulate=False)
        teacher = Greedy(data.schema, (replace(trainer, training=training).q_model(),))
        view = View.of(data, policy._fair and teacher._fair, policy._view.world)
        return TreeGrower(answers(teacher, data)[data.attended], data, view).grow(policy._depth)
    improvement = getattr(policy, "improvement", None)

    def again(q_model: QModel) -> QModel:
        """A Q model that reads what this one does, and looks as far, from the trainer's people."""
        ended = q_model.convergence
        training = replace(
            trainer.training,
            horizon=ended.horizon,
            iterations=None if ended.horizon else max(ended.iterations, 1),
            guard=bool(q_model.guard),
            simulate=bool(ended.simulated),
        )
        encoder = None if isinstance(q_model.encoder, FairStates) else q_model.encoder
        confidence = improvement and improvement.confidence
        return replace(trainer, training=training).q_model(encoder, confidence)

    if isinstance(policy, Smooth):
        parts = {x.name: getattr(policy, x.name) for x in fields(Smooth)}
        return _Tilted(**parts, relearnt=again(policy.q_models[0]), slope=_slope(policy, data))
    return replace(policy, schema=data.schema, q_models=list(map(again, policy.q_models)))


@dataclass(frozen=True, eq=False)
class CrossFit:
    """Halves of the people whom a policy and a fit both learnt from."""

    fit: Fit
    fitted: Trajectories
    """The fit's data."""
    shared: np.ndarray
    """The positions in the data of the people whom the policy and the fit share."""
    plan: Plan
    _constants: dict = field(default_factory=dict)
    """What `of_best_constant` gave for each definition of value."""

    @cached_property
    def _halves(self) -> tuple[Trajectories, list[np.ndarray], Draws]:
        """The people or a sample of them; each split's two halves, one after the other; and θ for
        each half.

        Every group is dealt evenly between the halves. A half's people count twice, so that priors
        shrink its θ as they do the fit.
        """
        seed = self.plan.seed
        most = max(int(allowance(MAX_OPTIMISM_DECISIONS) / self.fitted.lengths.mean()), 300)
        if most < len(self.shared):
            shortcut(f"The policy's optimism was measured on {most:,} of its people.")
        chosen = stream(seed, Stream.OPTIMISM_PEOPLE).permutation(self.shared)[:most]
        people = self.fitted.take(np.sort(chosen))
        splits = max(round(OPTIMISM_SPLITS * self.plan.crowd), 2)
        halves = []
        for keys in stream(seed, Stream.OPTIMISM_SPLITS).random((splits, len(people))):
            order = np.lexsort((keys, people.world))
            halves += [np.sort(order[::2]), np.sort(order[1::2])]
        mean = self.fit.posterior_mean
        completed = complete(mean, people, stream(seed, Stream.OPTIMISM_IMPUTATION))
        filled = {node: completed.values[node] for node in completed.gapped}
        records = Records.of(mean.model, people, filled)
        return people, halves, perturbed(mean, [records.take(half.repeat(2)) for half in halves])

    def _split(self, policy: Greedy | Tree | None, goal: ValueDefinition, split: int) -> pd.Series:
        """One split's optimism, by group: of the policy or, for None, of the best single action."""
        people, halves, models = self._halves
        pair = 2 * split, 2 * split + 1
        plan = replace(self.plan, seed=self.plan.seed + split, workers=1, progress=False)
        training = Training(goal.gamma, progress=False, effort=plan.effort)

        def trainer(half: int) -> Trainer:
            data = people.take(halves[half])
            fit = replace(self.fit, draws=models.take(np.array([half])), fitted_to=data.digest)
            return Trainer(data, fit, training, self.plan.seed, rough=True)

        # A search chooses among the single actions too, so each half has that choice again.
        searched = isinstance(policy, Smooth) and not policy.capacity_constraint
        schema = people.schema
        constants = []
        if searched or not policy:
            constants = [ConstantPolicy(schema, row) for row in np.eye(len(schema.actions))]
        # What the policy's own training had to say has been said.
        with holding_warnings(), ledger(plan.effort):
            relearnt = [_relearnt(policy, trainer(half)) for half in pair] if policy else []
            repeated = models.take(np.repeat(pair, OPTIMISM_REPEATS))
            results = performance([*relearnt, *constants], repeated, people, goal, plan)
        estimates = [{_EVERYONE: x.value, **x.group_values} for x in results]
        # (policy, group, half's model)
        table = np.array([[x.draws.reshape(2, -1).mean(1) for x in y.values()] for y in estimates])
        table *= schema.sign
        offered = table[:, 0].copy()
        if relearnt:  # Neither half knows the other's policy.
            offered[1, 0] = offered[0, 1] = -np.inf
        first, second = table[offered.argmax(0)]
        leads = first - second  # Both policies met the same noise.
        # Luck falls as the root of the people, and bears on the model by their share of it.
        scale = np.sqrt(len(people) * len(self.shared)) / len(self.fitted)
        if not policy:
            scale /= np.sqrt(2)
        return pd.Series(scale * (leads[:, 0] - leads[:, 1]) / 2, list(estimates[0]))

    def _splits(self, policy: Greedy | Tree | None, goal: ValueDefinition) -> pd.DataFrame:
        _, halves, models = self._halves
        tasks = [partial(self._split, policy, goal, split) for split in range(len(halves) // 2)]
        threads = policy is not None and models.model.compiled and self_contained(policy)
        return pd.DataFrame(side_by_side(tasks, threads=threads))

    def of_best_constant(self, goal: ValueDefinition) -> pd.DataFrame:
        """Each split's optimism for the best single action, which is chosen by the model too."""
        if goal not in self._constants:
            self._constants[goal] = self._splits(None, goal)[[_EVERYONE]]
        return self._constants[goal]

    def optimism(self, policy: Greedy | Tree, goal: ValueDefinition) -> Optimism:
        """The optimism of a policy that was learnt from these people."""
        constant = isinstance(policy, Greedy) and policy.is_constant
        return Optimism(
            self.of_best_constant(goal) if constant else self._splits(policy, goal), self
        )
