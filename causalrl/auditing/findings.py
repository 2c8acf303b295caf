"""The findings of one policy's audit. `report.reasons` puts them in words."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.torch_state import one_thread
from causalrl.auditing.result import AuditResult, summarised, table_of
from causalrl.auditing.verdict import Figures
from causalrl.engine.prescriptions import mean_dose
from causalrl.errors import CausalRLError, listing
from causalrl.evaluation.checks.check import Decisions
from causalrl.evaluation.constant_policies import unfamiliar
from causalrl.evaluation.deployed import Performance
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.observed.kaplan_meier import kaplan_meier
from causalrl.evaluation.off_policy.estimators import FittedQEvaluation, OffPolicy
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy, margin_for, responses
from causalrl.qlearning.greedy import Greedy
from causalrl.training.optimism import Optimism


@dataclass(frozen=True, eq=False, repr=False)
class PolicyAudit(AuditResult):
    """One policy's audit."""

    name: str
    policy: Policy
    """The one that was audited or, for the logged care, its estimate."""
    deployed_unfairness: Estimate
    """Unfairness for people like these, when the policy chooses the actions with no blanks."""
    value: Estimate | None
    """The expected discounted reward from the first step. None if the model has no reward."""
    _group_values: dict[int, Estimate]
    _performance: Performance
    """What it earned and chose in simulation, before any optimism was taken off."""
    _chosen: np.ndarray
    """The policy's probabilities at the recorded decisions: (decision, action)."""
    _others: dict[str, PolicyAudit]
    """The audits that were made together with it."""
    _optimism: Optimism | None = None
    _why_uncorrected: str = ""
    """Why the optimism is unknown, if it is."""

    @property
    def optimism(self) -> float | None:
        """By how much the value was made worse, since the policy and the model learnt from the
        same people. None if they did not."""
        return self._optimism.mean if self._optimism else None

    @property
    def shift(self) -> Estimate | None:
        """How far the dose moves between the worst pair of worlds, on average over the recorded
        decisions and in its own units. None unless the action is numeric."""
        shifts = self._logged.shifts
        return None if shifts is None else Estimate(shifts.max(1))

    @property
    def margin(self) -> float | None:
        """The largest move of a dose that `unfairness` does not count."""
        return margin_for(self._asked, self._schema)

    @property
    def by_world(self) -> pd.DataFrame:
        """Who gets the higher dose: the mean `dose` were everyone in one world, and by how much
        that exceeds its mean over all worlds."""
        if not self._schema.dosed:
            raise CausalRLError("by_world is for a numeric action. For labels, see by_action.")
        means = self._logged.tallies["dose"]
        table = summarised(means - means.mean(1, keepdims=True), self._schema.world_names, "world")
        table.insert(0, "dose", means.mean(0))
        return table

    @property
    def _mean_dose(self) -> float:
        """The mean of the doses that `action_shares` describes."""
        if is_behaviour(self):
            decisions = self._decisions
            return float(
                decisions.doses @ decisions.weights / self._recorded_weights.to_numpy().sum()
            )
        return self._performance.doses / self._performance.actions.sum()

    @property
    def constant(self) -> bool:
        """Whether it gave every recorded decision the same answer, in every world."""
        return bool(np.ptp(self._chosen, 0).max() < 1e-9 and self.unfairness.mean < 1e-9)

    @property
    def _figures(self) -> Figures:
        return {"logged": self.unfairness, "deployed": self.deployed_unfairness}

    @property
    def _capacities(self) -> dict:
        """The capacity of each action, if the policy was held to any."""
        policy = self.policy
        if isinstance(policy, Greedy) and policy.capacity_constraint:
            return dict(zip(policy.schema.actions, policy.capacity_constraint.limits, strict=True))
        return {}

    @cached_property
    def _unfamiliar(self) -> tuple[float, str]:
        """The share of its decisions in use that are in states which the records hardly hold, and
        which states those are."""
        context = self.context
        rng = stream(context.plan.seed, Stream.UNFAMILIAR_STATES)
        with one_thread():
            records = context.checked.sample.records
            return unfamiliar(self.policy, context.fit.audited, records, context.goal, rng)

    def _gains(self, group: int | None = None) -> dict[str, Estimate]:
        """The gain over each rival, for everyone or for one group's people."""
        context = self.context
        sign = self._schema.sign

        def utility(performance: Performance) -> Estimate:
            return sign * (performance.value if group is None else performance.group_values[group])

        audited = [audit._performance for audit in self._others.values() if is_behaviour(audit)]
        own = value_of(self) if group is None else self._group_values[group]
        behaviour = audited[0] if audited else context.behaviour
        gains = {"logged care": sign * own - utility(behaviour)} if behaviour else {}
        capacities = (self._capacities.get(action, 1) for action in self._schema.actions)
        gain = utility(self._performance) - utility(context.best_constant(*capacities))
        if self._optimism and gain.draws.any():  # The best constant has luck of its own.
            excess = self._optimism.beyond_best_constant(context.goal)
            gain = excess.removed(gain, context.plan.seed)
        return gains | {"best constant": gain}

    @property
    def gains(self) -> pd.DataFrame:
        """How much better the value is than the logged care's, and than that of the best single
        action for everyone, with the `probability` that it is. If the reward is a harm, a gain is a
        fall. They are computed when first asked for."""
        return _with_probability(self._gains(), "over")

    @property
    def _group_gains(self) -> dict[str, dict[int, Estimate]]:
        """For each rival, the gain over it in each group that has people."""
        rivals = self._gains()
        gains = {group: self._gains(group) for group in self._group_values}
        return {rival: {group: gains[group][rival] for group in gains} for rival in rivals}

    @property
    def gains_by_group(self) -> pd.DataFrame:
        """The `gains` among each group's own people, by (over, group)."""
        names = self._schema.world_names
        gains = {
            (rival, names[group]): gain
            for rival, by_group in self._group_gains.items()
            for group, gain in by_group.items()
        }
        return _with_probability(gains, ("over", "group"))

    @property
    def value_by_step(self) -> pd.DataFrame:
        """The value so far, after each step's decision. If the reward is an event, it is the
        curve of its risk. The last row is `value`, and any optimism comes off in even parts."""
        correction = value_of(self).draws - self._performance.value.draws
        so_far = self._performance.so_far
        steps = np.arange(so_far.shape[1])
        so_far = so_far + np.outer(correction, (steps + 1) / len(steps))
        return self._directed(summarised(so_far, steps, "step"))

    @property
    def survival(self) -> pd.DataFrame:
        """The share of people whose process has not ended, after each step under the policy."""
        _require_endings(self)
        curve = self._performance.survival
        return summarised(curve, range(curve.shape[1]), "step")

    @property
    def kaplan_meier(self) -> pd.DataFrame:
        """The same share in the records, and so under the logged care, with the people `at_risk`.
        It uses no model."""
        _require_endings(self)
        return kaplan_meier(self.context.data, self.context.plan.seed)

    def _directed(self, values: pd.DataFrame) -> pd.DataFrame:
        """A table of values, under a heading that says which way is better."""
        return values.rename_axis(columns=self._schema.direction)

    @property
    def _own_shortcuts(self) -> list[str]:
        return [*self._taken, *self.evaluation.shortcuts] if has_rewards(self) else self._taken

    @property
    def by_source(self) -> pd.DataFrame:
        """Logged unfairness in two parts that add up to it. `eligibility` is the share of decisions
        that are for an action which their own world allows and the other does not. The rest is the
        `policy`'s, with any exceptions that the logged care made."""
        pairs = self._logged.pairs
        barred = self._logged.barred[np.arange(len(pairs)), pairs.argmax(1)]
        return summarised(np.c_[barred, pairs.max(1) - barred], ["eligibility", "policy"], "source")

    @property
    def by_step(self) -> pd.DataFrame:
        """Logged unfairness at each step of follow-up, for that step's worst pair."""
        steps = np.flatnonzero(~np.isnan(self._logged.steps[0]))
        return summarised(self._logged.steps[:, steps], steps, "step")

    @property
    def by_action(self) -> pd.DataFrame:
        """Who gets less of what: an action's `share` of decisions were everyone in one world,
        and by how much that exceeds its share over all worlds."""
        shares = self._logged.tallies["actions"]
        excess = (shares - shares.mean(1, keepdims=True)).reshape(len(shares), -1)
        labels = product(self._schema.world_names, self._schema.actions)
        table = summarised(excess, labels, ("world", "action"))
        table.insert(0, "share", shares.mean(0).ravel())
        return table

    @property
    def value_by_group(self) -> pd.DataFrame:
        """Value among each group's own people."""
        value_of(self)
        names = self._schema.world_names
        values = {names[group]: value for group, value in self._group_values.items()}
        return self._directed(table_of(values, "group"))

    @cached_property
    @one_thread()
    def _decisions(self) -> Decisions:
        data = self.context.data
        decisions = Decisions(data, self._chosen)
        if is_behaviour(self):
            decisions.chosen = decisions.recorded
        if data.schema.dosed:
            doses = data.taken if is_behaviour(self) else mean_dose(responses(self.policy, data))
            decisions.doses = np.nan_to_num(doses[decisions.cells])
        return decisions

    @property
    def _answering(self) -> Policy:
        return self.policy

    @cached_property
    def _recorded_weights(self) -> pd.DataFrame:
        """The weight of the recorded decisions that go to each action, in each group with any."""
        decisions = self._decisions
        chosen = decisions.chosen
        weights = np.zeros((self._schema.worlds, chosen.shape[1]))
        np.add.at(weights, decisions.group, chosen * decisions.weights[:, None])
        groups = pd.Index(self._schema.world_names, name="group")
        actions = pd.Index(self._schema.actions, name="action", tupleize_cols=False)
        table = pd.DataFrame(weights, groups, actions)
        return table[weights.any(1)]

    @property
    def action_shares(self) -> pd.Series:
        """The policy's share of each action in use, when it chooses the actions and meets blanks
        like the records'. The logged care's are the recorded ones."""
        recorded = self._recorded_weights
        weights = recorded.sum() if is_behaviour(self) else self._performance.actions
        return pd.Series(weights / max(weights.sum(), 1e-300), recorded.columns, name="share")

    @property
    def shares_by_group(self) -> pd.DataFrame:
        """Each action's share on the recorded histories of each group's own people."""
        return self._recorded_weights.div(self._recorded_weights.sum(axis=1), axis=0)

    @property
    def demographic_parity(self) -> float:
        """The largest total variation between two groups' action shares, on the recorded
        histories. It compares different people, so it is not a counterfactual measure. For a dose,
        it is the largest gap in the share up to any amount."""
        shares = self.shares_by_group.to_numpy()
        if self._schema.dosed:
            return float(np.ptp(shares.cumsum(1), 0).max())
        return float(abs(shares[:, None] - shares).sum(-1).max() / 2)

    @property
    def _why_confounded(self) -> str:
        """Why estimates of value from the records alone do not apply, or nothing if they do."""
        confounded = self.context.fit.posterior_mean.model.confounded
        if not confounded:
            return ""
        return (
            f"In this model a latent node causes {listing(confounded)}. Estimates of value that "
            "assume no such cause, as FQE and the doubly robust estimate do, do not apply."
        )

    @cached_property
    @one_thread()
    def evaluation(self) -> FittedQEvaluation:
        context = self.context
        data = context.data
        model = context.fit.posterior_mean.model
        reward = model.nodes.get(str(data.schema.reward))
        if reward and reward.presence != data.schema.presence(reward.name):
            # At the stages that the model gives no reward, it is 0 and not missing.
            stages = {**data.schema.stages, reward.name: reward.presence}
            data = replace(data, schema=replace(data.schema, stages=stages))
        propensities = context.checked.propensities[context.members]
        return FittedQEvaluation(
            self.policy, data, context.goal, propensities, model.summaries, context.plan.effort
        )

    @cached_property
    @one_thread()
    def off_policy(self) -> OffPolicy:
        """Values that do not use the causal model. They are computed when first asked for, and
        do not apply if a latent node causes the action or dropout."""
        if self._why_confounded:
            raise CausalRLError(f"{self._why_confounded} Use the audit's `value`.")
        return self.evaluation.estimates(stream(self.context.plan.seed, Stream.OFF_POLICY))

    @property
    def values(self) -> pd.DataFrame:
        """The estimates of value that apply. One `disagrees` if its interval misses the model's."""
        lower, upper = value_of(self).interval()
        estimates = {"model": self.value}
        if not self._why_confounded:
            estimates["FQE"] = self.off_policy.fqe
            estimates["doubly robust"] = self.off_policy.doubly_robust
            estimates["logged care"] = self.off_policy.logged_care
        table = self._directed(table_of(estimates, "estimator"))
        misses = (table.lower > upper) | (table.upper < lower)
        return table.assign(
            disagrees=misses & ((table.index != "logged care") | is_behaviour(self))
        )


def _with_probability(gains: dict, name: Any) -> pd.DataFrame:
    """A table of gains, with the probability that each is above zero."""
    above_zero = [np.mean(gain.draws > 0) for gain in gains.values()]
    return table_of(gains, name).assign(probability=above_zero)


def _require_endings(audit: PolicyAudit) -> None:
    if not audit._schema.terminal:
        raise CausalRLError("Survival takes an ending. Name its column with terminal=.")


def dominates(one: PolicyAudit, other: PolicyAudit) -> bool:
    """Whether one is, on the means, as fair as the other and as valuable, and not its equal."""
    if not (one.value and other.value):
        return False
    gain = one._schema.sign * (one.value.mean - other.value.mean)
    leads = other.unfairness.mean - one.unfairness.mean, gain
    return min(leads) >= 0 and max(leads) > 0


def is_behaviour(audit: PolicyAudit) -> bool:
    """Whether this is the audit of the behaviour policy."""
    return isinstance(audit._asked, LoggedCare)


def has_rewards(audit: PolicyAudit) -> bool:
    """Whether the model's value can be held against the records."""
    recorded = not np.isnan(audit.context.data.rewards).all()
    return audit.value is not None and recorded and not audit._why_confounded


def value_of(audit: PolicyAudit) -> Estimate:
    """The audit's value, or an error that says why it has none."""
    if audit.value is None:
        raise CausalRLError("This audit has no value: that takes a reward, in the data and graph.")
    return audit.value


def subject_of(audits: Mapping[str, PolicyAudit]) -> str:
    """The name of the first policy, or of the behaviour policy if there is no other."""
    return min(audits, key=lambda name: is_behaviour(audits[name]))


def behaviour_first(audits: Mapping[str, PolicyAudit]) -> dict[str, PolicyAudit]:
    """The audits in their order, but with the behaviour policy's first."""
    return dict(sorted(audits.items(), key=lambda row: not is_behaviour(row[1])))
