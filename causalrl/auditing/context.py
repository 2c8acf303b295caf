"""What an audit measures against, and the work that its policies share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import ledger
from causalrl._runtime.torch_state import one_thread
from causalrl.auditing.verdict import Standard
from causalrl.data import Trajectories
from causalrl.errors import ModelError
from causalrl.evaluation.checks.context import CheckContext
from causalrl.evaluation.constant_policies import ranked_actions
from causalrl.evaluation.deployed import ValueDefinition, deployed, performance
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.exceptions import with_exceptions
from causalrl.evaluation.logged import logged
from causalrl.evaluation.plan import Plan
from causalrl.inference.behaviour import fit_behaviour
from causalrl.inference.fit import Fit
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.rules import ConstantPolicy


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
    acts: bool
    """False if it is a score that is audited."""
    fitted: Trajectories | None
    """The data that the model was fitted to, if they are at hand."""
    _constant_values: dict = field(default_factory=dict, init=False)

    @property
    def standard(self) -> Standard | None:
        return None if self.tolerance is None else Standard(self.tolerance, self.required)

    @contextmanager
    def noting(self, shortcuts: list[str]) -> Iterator[None]:
        """Work at the audit's effort, with one thread for linear algebra, and add the shortcuts
        that are taken to this list."""
        with one_thread(), ledger(self.plan.effort) as taken:
            yield
        shortcuts += taken

    def measure(self, kind: str, policies: list, draws: Any = None, **changes: Any) -> list:
        """One pass for these policies: 'logged' or 'deployed' unfairness, or 'value'.

        It gives a `Logged`, a `Deployed` or a `Performance` for each. Other `draws`, and `changes`
        to the plan, stand in for the audit's own.
        """
        draws = draws or self.fit.audited
        plan = replace(self.plan, **changes)
        if kind == "logged":
            return logged(policies, draws, self.data, plan, floor=True)
        simulate = deployed if kind == "deployed" else performance
        return simulate(policies, draws, self.data, self.goal, plan)

    @cached_property
    def checked(self) -> CheckContext:
        """The checks of the model, and what those of the policies need."""
        with ledger(self.plan.effort) as taken:
            return CheckContext.of(self.fit, self.data, self.plan.seed, taken, acts=self.acts)

    @cached_property
    def ranked_actions(self) -> list[int]:
        """The actions by their value if everyone got them, the best first."""
        return ranked_actions(self.fit.audited, self.data, self.goal, self.plan)

    def best_constant(self, *capacities: float) -> Estimate:
        """The value of the best constant policy within each action's capacity. It gives the best
        action up to its capacity, then the next, and so on."""
        if capacities not in self._constant_values:
            reached = np.take(capacities, self.ranked_actions).cumsum().clip(max=1)
            probabilities = np.diff(reached, prepend=0.0)[np.argsort(self.ranked_actions)]
            policy = ConstantPolicy(self.data.schema, probabilities)
            self._constant_values[capacities] = self.measure("value", [policy])[0].value
        return self._constant_values[capacities]

    @cached_property
    def behaviour_value(self) -> Estimate | None:
        """The behaviour policy's value. None if the records or the model cannot say what that
        policy is over the whole horizon."""
        if np.isnan(self.data.taken).all():
            return None
        try:
            return self.for_behaviour.measure("value", [LoggedCare()])[0].value
        except ModelError:
            return None

    @cached_property
    def for_behaviour(self) -> AuditContext:
        """The same, with a model whose behaviour policy is the one that made these records."""
        seed = self.plan.seed
        taken: list[str] = []
        with self.noting(taken):
            fit = fit_behaviour(self.fit, self.data, stream(seed, Stream.BEHAVIOUR_FIT))
        fit = with_exceptions(fit, self.data, stream(seed, Stream.EXCEPTIONS))
        if fit is self.fit:
            return self
        return replace(self, fit=replace(fit, shortcuts=[*fit.shortcuts, *taken]))
