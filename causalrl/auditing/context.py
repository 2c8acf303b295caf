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
from causalrl.data.subgroup import Subgroup
from causalrl.errors import ModelError
from causalrl.evaluation.checks.context import CheckContext
from causalrl.evaluation.constant_policies import ranked_actions
from causalrl.evaluation.deployed import Performance, ValueDefinition, deployed, performance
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
    subgroup: Subgroup | None = None
    """What picked the `data`, if they are only some of the people who were given."""
    _constants: dict = field(default_factory=dict, init=False)

    @property
    def everyone(self) -> Trajectories:
        """All the people who were given. The model is checked, and the care learnt, on these."""
        return self.subgroup.everyone if self.subgroup else self.data

    @property
    def members(self) -> np.ndarray:
        """Which of `everyone` are audited."""
        return self.subgroup.members if self.subgroup else np.ones(len(self.data), bool)

    @property
    def picked_by_effects(self) -> list[str]:
        """The columns that picked the audited people, of those that the group moves. With any, one
        group's people are not like the other's in another world."""
        model = self.fit.posterior_mean.model
        moved = model.affected - {*model.schema.sensitive}
        return sorted(self.subgroup.reads & moved) if self.subgroup else []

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
            return CheckContext.of(
                self.fit, self.everyone, self.plan.seed, taken, acts=self.acts, members=self.members
            )

    @cached_property
    def ranked_actions(self) -> list[int]:
        """The actions by their value if everyone got them, the best first."""
        return ranked_actions(self.fit.audited, self.data, self.goal, self.plan)

    def constant(self, *probabilities: float) -> Performance:
        """The performance of giving everyone these probabilities of the actions."""
        if probabilities not in self._constants:
            policy = ConstantPolicy(self.data.schema, np.array(probabilities))
            (self._constants[probabilities],) = self.measure("value", [policy])
        return self._constants[probabilities]

    def best_constant(self, *capacities: float) -> Performance:
        """The best constant policy's, within each action's capacity. It gives the best action up
        to its capacity, then the next, and so on."""
        reached = np.take(capacities, self.ranked_actions).cumsum().clip(max=1)
        return self.constant(*np.diff(reached, prepend=0.0)[np.argsort(self.ranked_actions)])

    @cached_property
    def behaviour(self) -> Performance | None:
        """The behaviour policy's performance. None if the records or the model cannot say what
        that policy is over the whole horizon."""
        if np.isnan(self.everyone.taken).all():
            return None
        try:
            return self.for_behaviour.measure("value", [LoggedCare()])[0]
        except ModelError:
            return None

    @cached_property
    def for_behaviour(self) -> AuditContext:
        """The same, with a model whose behaviour policy is the one that made these records."""
        seed = self.plan.seed
        taken: list[str] = []
        with self.noting(taken):
            fit = fit_behaviour(self.fit, self.everyone, stream(seed, Stream.BEHAVIOUR_FIT))
        fit = with_exceptions(fit, self.everyone, stream(seed, Stream.EXCEPTIONS))
        if fit is self.fit:
            return self
        return replace(self, fit=replace(fit, shortcuts=[*fit.shortcuts, *taken]))
