"""What an audit measures against."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from causalrl._runtime.parallel import one_thread
from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import ledger
from causalrl.auditing.verdict import Standard
from causalrl.constants.checks import FEWEST
from causalrl.data import Trajectories
from causalrl.errors import ModelError
from causalrl.evaluation.checks.context import CheckContext
from causalrl.evaluation.constant_policies import best_constant_probabilities, ranked_actions
from causalrl.evaluation.deployed import ValueDefinition, values
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.exceptions import with_exceptions
from causalrl.evaluation.plan import Plan
from causalrl.inference.behaviour import with_care_of
from causalrl.inference.fit import Fit
from causalrl.inference.latent.imputation import Sampler
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.tree import Tree
from causalrl.qlearning.greedy import Greedy
from causalrl.training.optimism import CrossFit, Optimism


@dataclass(frozen=True, eq=False)
class AuditContext:
    """What the policies of one audit were all measured against."""

    fit: Fit
    data: Trajectories
    goal: ValueDefinition
    plan: Plan
    tolerance: float | None
    required: float
    """The probability that a pass or a fail needs."""
    acts: bool = True
    """False if it is a score that is audited."""
    fitted: Trajectories | None = None
    """The data that the model was fitted to, if they are at hand."""

    @property
    def standard(self) -> Standard | None:
        return None if self.tolerance is None else Standard(self.tolerance, self.required)

    @cached_property
    def groundwork(self) -> CheckContext:
        with ledger(self.plan.effort) as taken:
            return CheckContext.of(self.fit, self.data, self.plan.seed, taken, acts=self.acts)

    @cached_property
    def _cross_fits(self) -> dict[bytes, CrossFit]:
        return {}

    def optimism(self, policy: Policy) -> Optimism | None:
        """That of a policy which was learnt from people whom the model was fitted to."""
        fitted = self.data if self.fit.fitted_to == self.data.digest else self.fitted
        if fitted is None or not isinstance(policy, Greedy | Tree) or policy._source is None:
            return None
        if len(shared := policy._source.among(fitted)) < min(FEWEST, len(fitted)):
            return None
        folds = CrossFit(self.fit, fitted, shared, self.plan.for_people(self.fit, fitted))
        return self._cross_fits.setdefault(shared.tobytes(), folds).optimism(policy, self.goal)

    @cached_property
    def ranked_actions(self) -> list[int]:
        return ranked_actions(self.fit.audited, self.data, self.goal, self.plan)

    @cached_property
    def _lotteries(self) -> dict[tuple[float, ...], Estimate]:
        return {}

    def best_constant(self, limits: Sequence[float]) -> Estimate:
        """The value of the best policy that treats everyone alike, within these capacities."""
        if (
            probabilities := best_constant_probabilities(self.ranked_actions, limits)
        ) not in self._lotteries:
            given = self.fit.audited, self.data, self.goal, self.plan
            self._lotteries[probabilities] = values(
                [ConstantPolicy(self.data.schema, np.array(probabilities))], *given
            )[0][0]
        return self._lotteries[probabilities]

    @cached_property
    def value_of_care(self) -> Estimate | None:
        """None if the records or the model cannot say what the care is over the whole horizon."""
        if np.isnan(self.data.taken).all():
            return None
        try:
            draws = self.of_care.fit.audited
            return values([LoggedCare()], draws, self.data, self.goal, self.plan)[0][0]
        except ModelError:
            return None

    @cached_property
    def earned(self) -> Trajectories:
        """The data with a reward of 0 at the stages that have none, since it is not missing."""
        data, reward = self.data, str(self.data.schema.reward)
        node = self.fit.centre.model.nodes.get(reward)
        if node is None or node.presence == data.schema.presence(reward):
            return data
        stages = {**data.schema.stages, reward: node.presence}
        return replace(data, schema=replace(data.schema, stages=stages))

    @cached_property
    def of_care(self) -> AuditContext:
        """The same, with a model whose care is the one that made these records."""
        with one_thread(), ledger(self.plan.effort) as taken:
            fit = with_care_of(
                self.data, self.fit, Sampler, stream(self.plan.seed, Stream.BEHAVIOUR_FIT)
            )
        fit = with_exceptions(fit, self.data, stream(self.plan.seed, Stream.EXCEPTIONS))
        if fit is self.fit:
            return self
        return replace(self, fit=replace(fit, shortcuts=[*fit.shortcuts, *taken]))
