"""The findings of one policy's audit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.parallel import one_thread
from causalrl._runtime.seeds import Stream, stream
from causalrl.auditing.result import AuditResult, summarised
from causalrl.auditing.verdict import Figures
from causalrl.errors import CausalRLError, listing
from causalrl.evaluation.constant_policies import OFTEN, unfamiliar
from causalrl.evaluation.deployed import Deployed
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.exceptions import exceptions_of
from causalrl.evaluation.off_policy.estimators import Evaluation, OffPolicy
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy, replays
from causalrl.policies.tree import Tree
from causalrl.qlearning.greedy import Greedy
from causalrl.qlearning.smooth import Smooth
from causalrl.training.optimism import Optimism

CLEAR = 0.005
"""Unfairness is spoken of as real if its interval starts above this."""
_NOTABLE = 0.25  # From so many SDs of the value, its optimism is mentioned.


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
    _optimism: Optimism | None = field(repr=False)
    _uncorrected_value: Estimate | None = field(repr=False)
    _why_uncorrected: str = field(repr=False)
    """Why the optimism is unknown, if it is."""
    _group_values: Mapping[int, Estimate] = field(repr=False)
    _deployed: Deployed = field(repr=False)
    _shares_in_use: np.ndarray = field(repr=False)
    _chosen: np.ndarray = field(repr=False)
    """The policy's probabilities at the recorded decisions: (decision, action)."""
    _others: dict[str, PolicyAudit] = field(repr=False)
    """The audits that were made together with it."""

    @property
    def optimism(self) -> float | None:
        """What was taken off the value, since the policy and the model learnt from the same
        people. None if they did not."""
        return self._optimism.mean if self._optimism else None

    @property
    def constant(self) -> bool:
        """Whether it gave every recorded decision the same answer."""
        return bool(np.ptp(self._chosen, 0).max() < 1e-9)

    @property
    def _figures(self) -> Figures:
        return {"logged": self.unfairness, "deployed": self.deployed_unfairness}

    @property
    def _alike(self) -> bool:
        # The logged care's answers are themselves the model's.
        if is_care(self) or not self._deployed.alike:
            return False
        step = np.nonzero(self.context.data.attended)[1]
        _, first, place = np.unique(step, return_index=True, return_inverse=True)
        return bool(np.abs(self._chosen - self._chosen[first[place]]).max() < 1e-9)

    @property
    def _notes(self) -> list[str]:
        """What the figures count that a reader may not expect."""
        said = []
        if self._logged.dilution > 1:
            said.append(
                "An action is given at the first decision and then kept, so it counts once: "
                "unfairness is that of the first decision."
            )
        if self._why_uncorrected:
            said.append(
                "The value may be too high. The policy and the model learnt from the same people, "
                f"and that was not corrected, as {self._why_uncorrected}"
            )
        if self.value and self.optimism and self.optimism > _NOTABLE * self.value.draws.std():
            said.append(
                f"The value is after taking off {self.optimism:.2g} for luck, as the policy and "
                "the model learnt from the same people."
            )
        if is_care(self) and self.context.fit.audited.exceptions is not None:
            data = self.context.data
            share = exceptions_of(data)[1].sum() / data.attended.sum()
            said.append(
                f"{share:.1%} of the decisions were for an action that was not allowed. These "
                "exceptions count in the unfairness, at each group's own rate."
            )
        return said

    @property
    def reasons(self) -> list[str]:
        """The verdict's grounds, and anything else that a reader must not miss."""
        said, within, schema = self._grounds, self.probability_within, self.context.data.schema
        if is_care(self):
            said.insert(0, self._dependence())
        said += self._notes
        if schema.allowed and self._logged.barred.any():
            rules, own = map(_interval, self.by_source.itertuples())
            said.append(
                f"Which actions are allowed depends on the group. That accounts for {rules} of the "
                f"unfairness, and the policy's own choices for {own}."
            )
        if schema.reward and self.value is None:
            said.append(f"There is no value, since {schema.reward!r} is not in the model's graph.")
        if has_rewards(self):
            table = self.values
            said += [
                f"The estimates of value disagree: the model gives {self.value!r}, and the "
                f"{row.Index} estimate {_interval(row)}. At least one is wrong."
                for row in table[table.disagrees].itertuples()
            ]
        if is_care(self):
            return said
        said += self._cautions
        if self.constant:
            said.append(
                "The policy is constant: it answers alike for everyone, which is fair but "
                "ignores their needs."
            )
        elif (shares := self.action_shares).max() >= 0.99:
            said.append(
                f"The policy is nearly constant: {shares.max():.1%} of its decisions in use are "
                f"{shares.index.tolist()[shares.argmax()]!r}, which leaves little room to be "
                "unfair."
            )
        if (
            replays(self.policy) > 1
            and self.verdict in ("fail", "inconclusive")
            and (within or 0) < self.context.required
        ):
            said.append(
                "With discrete states or latent traits, part of a fair policy's unfairness stays "
                "however much data there is. Train it to a smaller budget to bound that."
            )
        return said

    @property
    def _limits(self) -> dict[Any, float]:
        """The capacity of each action, if the policy was held to one."""
        if not isinstance(policy := self.policy, Greedy) or not policy.capacity_constraint:
            return {}
        return dict(zip(policy.schema.actions, policy.capacity_constraint.limits, strict=True))

    @property
    def gains(self) -> pd.DataFrame:
        """Value less that of the logged care, and of the best single action for everyone, with
        the `probability` that the gain is above zero. They are computed when first asked for."""
        value, context, actions = value_of(self), self.context, self.context.data.schema.actions
        care = next((x.value for x in self._others.values() if is_care(x)), None)
        care = care or context.value_of_care
        constant = context.best_constant([self._limits.get(x, 1) for x in actions])
        gains = {"logged care": value - care} if care else {}
        gains["best constant"] = self._over_constant(constant)
        rows = [x.summary() | {"probability": np.mean(x.draws > 0)} for x in gains.values()]
        return pd.DataFrame(rows, pd.Index(gains, name="over"))

    def _over_constant(self, constant: Estimate) -> Estimate:
        gain = (self._uncorrected_value or value_of(self)) - constant
        if self._optimism is None or not gain.draws.any():
            return gain
        return self._extra_optimism.removed(gain, self.context.plan.seed)

    @cached_property
    def _extra_optimism(self) -> Optimism:
        assert self._optimism is not None
        return self._optimism.beyond_best_constant(self.context.goal)

    @cached_property
    def _cautions(self) -> list[str]:
        """What speaks against a learnt policy, apart from its unfairness."""
        policy, context, said = self.policy, self.context, list[str]()
        if (promise := policy.certificate) is not None and not promise:
            said.append(
                f"Its certificate was withheld: a budget of {promise.budget:g} may not hold."
            )
        learnt = isinstance(policy, Greedy | Tree) or promise is not None
        if not learnt or self.value is None:
            return said
        action = listing([context.data.schema.actions[context.ranked_actions[0]]])
        names = {"logged care": "the logged care", "best constant": f"always choosing {action}"}
        if self._limits:
            names = {
                "logged care": "the logged care, which is held to no capacity",
                "best constant": "sharing out the capacity by lot",
            }
        if doubts := [_gain(x, names[x.Index]) for x in self.gains.itertuples() if x.lower <= 0]:
            said.append(f"The policy is not clearly an improvement: it {', and '.join(doubts)}.")
        with one_thread():
            given = context.fit.audited, context.groundwork.records, context.goal
            share, words = unfamiliar(
                policy, *given, stream(context.plan.seed, Stream.EXTRAPOLATION)
            )
        said += [words] * (share >= OFTEN)
        rivals = {n: x for n, x in self._others.items() if not _aims_to_be_fair(x.policy)}
        better = [name for name, x in rivals.items() if dominates(x, self)]
        if better and _aims_to_be_fair(policy) and not self._limits:
            said.append(
                f"The policy is outdone: on the means it is neither fairer nor more valuable "
                f"than {listing(better)}."
            )
        return said

    def _dependence(self) -> str:
        """Whether the recorded decisions depended on the attributes, and by which path."""
        attributes = listing(self.context.data.schema.sensitive)
        lower, upper = self.unfairness.interval()
        if lower <= CLEAR:
            return (
                f"The recorded decisions show no clear dependence on {attributes}: with "
                f"probability 0.95, at most {upper:.1%} of them would have changed with it."
            )
        paths = self.by_path
        straight, indirect = (
            f"{100 * x.mean:z.1f} ({100 * x.lower:z.1f} to {100 * x.upper:z.1f})"
            for x in paths.itertuples()
        )
        words = (
            f"The recorded decisions depended on {attributes}: {self.unfairness.mean:.1%} of them "
            f"({lower:.1%} to {upper:.1%}) would differ between the groups {self._between}. "
            f"In points, {straight} of that is direct, and {indirect} comes through the states."
        )
        if (direct := paths.loc["direct"]).alone > self.unfairness.mean + 2 * CLEAR:
            words += (
                f" The two offset each other: the direct path alone would change "
                f"{direct.alone:.1%} ({direct.alone_lower:.1%} to {direct.alone_upper:.1%})."
            )
        return words

    @property
    def shortcuts(self) -> list[str]:
        """The work that was cut short. Each names the call whose `effort` lifts the limit."""
        own = self.evaluation.shortcuts if has_rewards(self) else []
        return self._cut_short(self.policy.shortcuts, own)

    @property
    def by_source(self) -> pd.DataFrame:
        """Logged unfairness in two parts that add up to it. `eligibility` is the share of decisions
        that are for an action which their own world allows and the other does not. The rest is the
        `policy`'s, with any exceptions that the logged care made."""
        pairs, barred = self._logged.pairs, self._logged.barred
        rules = barred[np.arange(len(pairs)), pairs.argmax(1)]
        index = pd.Index(["eligibility", "policy"], name="source")
        return summarised(np.c_[rules, pairs.max(1) - rules], index)

    @property
    def by_step(self) -> pd.DataFrame:
        """Logged unfairness at each step of follow-up, for that step's worst pair."""
        steps = np.flatnonzero(~np.isnan(self._logged.steps[0]))
        return summarised(self._logged.steps[:, steps], pd.Index(steps, name="step"))

    @property
    def by_action(self) -> pd.DataFrame:
        """Who gets less of what: an action's `share` of decisions were everyone in one world,
        and by how much that exceeds its share over all worlds."""
        shares, actions = self._logged.actions, self.context.data.schema.actions
        index = pd.MultiIndex.from_product([self._worlds, actions], names=["world", "action"])
        table = summarised((shares - shares.mean(1, keepdims=True)).reshape(len(shares), -1), index)
        table.insert(0, "share", shares.mean(0).ravel())
        return table

    @property
    def value_by_group(self) -> pd.DataFrame:
        value_of(self)
        index = pd.Index([self._worlds[g] for g in self._group_values], name="group")
        return pd.DataFrame([value.summary() for value in self._group_values.values()], index)

    @cached_property
    def _real_shares(self) -> np.ndarray:
        """The weight of the recorded decisions that go to each action: (world, action)."""
        data, chosen = self.context.data, self._chosen
        if is_care(self):
            taken = data.taken[data.attended]
            chosen = taken[:, None] == np.arange(chosen.shape[1])
        shares, person = np.zeros(self._logged.actions.shape[1:]), np.nonzero(data.attended)[0]
        np.add.at(shares, data.world[person], chosen * data.mass[person, None])
        return shares

    @property
    def action_shares(self) -> pd.Series:
        """The policy's share of each action in use, when it chooses the actions and meets blanks
        like the records'. The logged care's are the recorded ones."""
        shares = self._real_shares.sum(0) if is_care(self) else self._shares_in_use
        return pd.Series(
            shares / max(shares.sum(), 1e-300),
            pd.Index(self.context.data.schema.actions, name="action"),
            name="share",
        )

    @property
    def shares_by_group(self) -> pd.DataFrame:
        """Each action's share on the recorded histories of each group's own people."""
        present = self._real_shares.sum(1) > 0
        counts, index = self._real_shares[present], pd.Index(self._worlds, name="group")[present]
        return pd.DataFrame(counts / counts.sum(1, keepdims=True), index, self.action_shares.index)

    @property
    def demographic_parity(self) -> float:
        """The largest total variation between two groups' action shares, on the recorded
        histories. It compares different people, so it is not a counterfactual measure."""
        shares = self.shares_by_group.to_numpy()
        return float(np.abs(shares[:, None] - shares).sum(-1).max() / 2)

    @cached_property
    def evaluation(self) -> Evaluation:
        context, summaries = self.context, self.context.fit.centre.model.summaries
        with one_thread():
            care, effort = context.groundwork.care, context.plan.effort
            return Evaluation(self.policy, context.earned, context.goal, care, summaries, effort)

    @cached_property
    def off_policy(self) -> OffPolicy:
        """Values that do not use the causal model. They are computed when first asked for."""
        with one_thread():
            return self.evaluation.estimates(stream(self.context.plan.seed, Stream.OFF_POLICY))

    @property
    def values(self) -> pd.DataFrame:
        """Every estimate of value. One `disagrees` if its interval misses the model's."""
        value, found = value_of(self), self.off_policy
        estimates = {
            "model": value,
            "FQE": found.fqe,
            "doubly robust": found.doubly_robust,
            "logged care": found.logged_care,
        }
        table = pd.DataFrame(
            [x.summary() for x in estimates.values()], pd.Index(estimates, name="estimator")
        )
        lower, upper = value.interval()
        misses = (table.lower > upper) | (table.upper < lower)
        table["disagrees"] = misses & ((table.index != "logged care") | is_care(self))
        return table


def _interval(row: Any) -> str:
    return f"{row.mean:z.3f} [{row.lower:z.3f}, {row.upper:z.3f}]"


def _gain(row: Any, rival: str) -> str:
    if row.upper >= 0:
        return f"gains {_interval(row)} over {rival}"
    loss = row._replace(mean=-row.mean, lower=-row.upper, upper=-row.lower)
    return f"loses {_interval(loss)} to {rival}"


def _aims_to_be_fair(policy: Policy) -> bool:
    return policy.certificate is not None or isinstance(policy, Smooth) or replays(policy) > 0


def dominates(one: PolicyAudit, other: PolicyAudit) -> bool:
    """Whether one is, on the means, as fair as the other and as valuable, and not its equal."""
    if one.value is None or other.value is None:
        return False
    leads = other.unfairness.mean - one.unfairness.mean, one.value.mean - other.value.mean
    return min(leads) >= 0 and max(leads) > 0


def is_care(findings: PolicyAudit) -> bool:
    return isinstance(findings._asked, LoggedCare)


def has_rewards(findings: PolicyAudit) -> bool:
    """Whether the model's value can be held against the records."""
    return findings.value is not None and not np.isnan(findings.context.data.rewards).all()


def value_of(findings: PolicyAudit) -> Estimate:
    if findings.value is None:
        raise CausalRLError("This audit has no value: that takes a reward, in the data and graph.")
    return findings.value


def subject_of(audits: Mapping[str, PolicyAudit]) -> str:
    """The first policy, or the logged care if there is no other."""
    return min(audits, key=lambda name: is_care(audits[name]))


def care_first(audits: Mapping[str, PolicyAudit]) -> dict[str, PolicyAudit]:
    return dict(sorted(audits.items(), key=lambda row: not is_care(row[1])))
