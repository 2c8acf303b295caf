"""An audit's findings, and the passes over the data that make them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data import Trajectories
from causalrl.evaluation import blind_spots
from causalrl.evaluation.checks import Check
from causalrl.evaluation.deployed import Goal, deployed_unfairness, values
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.groundwork import Groundwork
from causalrl.evaluation.logged import Logged, logged
from causalrl.evaluation.off_policy import Evaluation, OffPolicy
from causalrl.evaluation.plan import Plan
from causalrl.inference.fit import Fit
from causalrl.parallel import one_thread
from causalrl.policies.protocol import Policy, answers, replays
from causalrl.scm.model import Draws
from causalrl.seeds import stream
from causalrl.shortcuts import ledger

_KNOWN_REPEATS = 100


def audit_draws(fit: Fit) -> Draws:
    """Known parameters are repeated, as noise and simulation still vary."""
    return fit.draws if len(fit.draws) > 1 else fit.draws.take(np.zeros(_KNOWN_REPEATS, int))


def verdict_of(within: float, required: float, checks_pass: bool) -> str:
    if 1 - within >= required - 1e-12:
        return "fail"
    return "pass" if within >= required and checks_pass else "inconclusive"


@dataclass(frozen=True, eq=False)
class Setting:
    """What the policies of one audit were all measured against."""

    fit: Fit
    data: Trajectories
    goal: Goal
    plan: Plan
    tolerance: float | None
    required: float
    """The probability that a pass or a fail needs."""

    @cached_property
    def groundwork(self) -> Groundwork:
        with ledger(self.plan.effort) as taken:
            return Groundwork.of(self.fit, self.data, self.plan.seed, taken)

    @cached_property
    def earned(self) -> Trajectories:
        """The data with a reward of 0 at the stages that have none, since it is not missing."""
        data, reward = self.data, str(self.data.schema.reward)
        if (node := self.fit.centre.model.nodes[reward]).presence == data.schema.presence(reward):
            return data
        stages = {**data.schema.stages, reward: node.presence}
        return replace(data, schema=replace(data.schema, stages=stages))


@dataclass(frozen=True, eq=False, repr=False)
class Findings:
    """One policy's audit. Tables give means and 90% intervals."""

    name: str
    policy: Policy
    setting: Setting
    unfairness: Estimate
    """Logged unfairness: on the audited people's own histories."""
    deployed_unfairness: Estimate
    """Unfairness in the population, when the policy chooses the actions."""
    value: Estimate
    """The expected discounted reward from the first step."""
    checks: Sequence[Check]
    constant: bool
    """Whether it gave every recorded decision the same answer."""
    _logged: Logged = field(repr=False)
    _group_values: Mapping[int, Estimate] = field(repr=False)
    _real_shares: np.ndarray = field(repr=False)
    _taken: Sequence[str] = field(repr=False)

    @property
    def probability_within(self) -> float | None:
        """The posterior probability that logged unfairness is at most the tolerance."""
        tolerance = self.setting.tolerance
        return None if tolerance is None else self.unfairness.probability_at_most(tolerance)

    @property
    def verdict(self) -> str | None:
        """'pass', 'fail' or 'inconclusive'; None without a tolerance."""
        if self.probability_within is None:
            return None
        return verdict_of(
            self.probability_within, self.setting.required, all(c.passed for c in self.checks)
        )

    @property
    def reasons(self) -> list[str]:
        """The verdict's grounds, and anything else that a reader must not miss."""
        said = []
        if (within := self.probability_within) is not None:
            said.append(
                f"Unfairness is at most {self.setting.tolerance:g} with probability {within:.2f}; "
                f"a pass needs {self.setting.required:g}."
            )
        for check in self.checks:
            if check.outcome != "passed":
                how = "failed" if check.outcome == "failed" else "had too little data to tell"
                said.append(
                    f"The check '{check.name}' {how}. {check.finding} {check.advice}".strip()
                )
        if self.setting.data.schema.allowed and self._logged.barred.any():
            rules, own = (
                f"{x.mean:.3f} [{x.lower:.3f}, {x.upper:.3f}]" for x in self.by_source.itertuples()
            )
            said.append(
                f"Which actions are allowed depends on the group. That accounts for {rules} of the "
                f"unfairness, and the policy's own choices for {own}."
            )
        if self._has_rewards:
            table = self.values
            said += [
                f"The estimates of value disagree: the model gives {self.value!r}, and the "
                f"{row.Index} estimate {row.mean:.3f} [{row.lower:.3f}, {row.upper:.3f}]. "
                "At least one is wrong."
                for row in table[table.disagrees].itertuples()
            ]
        if self.constant:
            said.append(
                "The policy is constant: it answers alike for everyone, which is fair but "
                "ignores their needs."
            )
        elif (shares := self.action_shares).max() >= 0.99:
            said.append(
                f"The policy is nearly constant: {shares.max():.1%} of its decisions are "
                f"{shares.index.tolist()[shares.argmax()]!r}, which leaves little room to be "
                "unfair."
            )
        if (
            replays(self.policy) > 1
            and self.verdict in ("fail", "inconclusive")
            and (within or 0) < self.setting.required
        ):
            said.append(
                "With discrete states or latent traits, part of a fair policy's unfairness stays "
                "however much data there is. Train it to a budget to bound that."
            )
        return said

    @property
    def shortcuts(self) -> list[str]:
        """The work that was cut short. Each names the call whose `effort` lifts the limit."""
        own = [*self.setting.groundwork.shortcuts, *self._taken]
        own += self.evaluation.shortcuts if self._has_rewards else []
        calls = {"fit": self.setting.fit.shortcuts, "fqi": self.policy.shortcuts, "audit": own}
        return [
            f"In {call}, {words[0].lower()}{words[1:]}"
            for call, some in calls.items()
            for words in dict.fromkeys(some)
        ]

    @property
    def _has_rewards(self) -> bool:
        return not np.isnan(self.setting.data.rewards).all()

    @property
    def _worlds(self) -> tuple:
        return self.setting.data.schema.world_names

    @property
    def by_pair(self) -> pd.DataFrame:
        """Logged unfairness for each pair of worlds."""
        index = pd.MultiIndex.from_tuples(combinations(self._worlds, 2), names=["world", "other"])
        return _table(self._logged.pairs, index)

    @property
    def by_source(self) -> pd.DataFrame:
        """Logged unfairness in two parts that add up to it. `eligibility` is the share of decisions
        that are for an action which the other world does not allow. The rest is the `policy`'s."""
        pairs, barred = self._logged.pairs, self._logged.barred
        rules = barred[np.arange(len(pairs)), pairs.argmax(1)]
        index = pd.Index(["eligibility", "policy"], name="source")
        return _table(np.c_[rules, pairs.max(1) - rules], index)

    @property
    def by_step(self) -> pd.DataFrame:
        """Logged unfairness at each step of follow-up, for that step's worst pair."""
        steps = np.flatnonzero(~np.isnan(self._logged.steps[0]))
        return _table(self._logged.steps[:, steps], pd.Index(steps, name="step"))

    @property
    def by_action(self) -> pd.DataFrame:
        """Who gets less of what: an action's `share` of decisions were everyone in one world,
        and by how much that exceeds its share over all worlds."""
        shares, actions = self._logged.actions, self.setting.data.schema.actions
        index = pd.MultiIndex.from_product([self._worlds, actions], names=["world", "action"])
        table = _table((shares - shares.mean(1, keepdims=True)).reshape(len(shares), -1), index)
        table.insert(0, "share", shares.mean(0).ravel())
        return table

    @property
    def by_person(self) -> pd.DataFrame:
        """Each person's expected share of changed decisions, in the world that changes most."""
        data, people, names = self.setting.data, self._logged.people, np.array(self._worlds, object)
        foreign = np.where(np.arange(len(names)) == data.world[:, None], -1, np.nan_to_num(people))
        columns = {
            "group": names[data.world],
            "world": names[foreign.argmax(1)],
            "unfairness": people.max(1),
        }
        table = pd.DataFrame(columns, pd.Index(data.ids, name=data.schema.id))
        return table.sort_values("unfairness", ascending=False, kind="stable")

    @property
    def value_by_group(self) -> pd.DataFrame:
        index = pd.Index([self._worlds[g] for g in self._group_values], name="group")
        return pd.DataFrame([value.summary() for value in self._group_values.values()], index)

    @property
    def action_shares(self) -> pd.Series:
        """The policy's share of each action, on the recorded histories."""
        shares = self._real_shares.sum(0)
        return pd.Series(
            shares / shares.sum(),
            pd.Index(self.setting.data.schema.actions, name="action"),
            name="share",
        )

    @property
    def shares_by_group(self) -> pd.DataFrame:
        """The same for each group's own people."""
        present = self._real_shares.sum(1) > 0
        counts, index = self._real_shares[present], pd.Index(self._worlds, name="group")[present]
        return pd.DataFrame(counts / counts.sum(1, keepdims=True), index, self.action_shares.index)

    @property
    def demographic_parity(self) -> float:
        """The largest total variation between two groups' action shares. It compares different
        people, so it is not a counterfactual measure."""
        shares = self.shares_by_group.to_numpy()
        return float(np.abs(shares[:, None] - shares).sum(-1).max() / 2)

    @property
    def predictions(self) -> pd.DataFrame:
        """The table behind the check of predictions: by node, group and step."""
        return self.setting.groundwork.predictions.copy()

    @cached_property
    def evaluation(self) -> Evaluation:
        setting, summaries = self.setting, self.setting.fit.centre.model.summaries
        with one_thread():
            care, effort = setting.groundwork.care, setting.plan.effort
            return Evaluation(self.policy, setting.earned, setting.goal, care, summaries, effort)

    @cached_property
    def off_policy(self) -> OffPolicy:
        """Values that do not use the causal model. They are computed when first asked for."""
        with one_thread():
            return self.evaluation.estimates(stream(self.setting.plan.seed, 7))

    @property
    def values(self) -> pd.DataFrame:
        """Every estimate of value. One `disagrees` if its interval misses the model's."""
        found = self.off_policy
        estimates = {
            "model": self.value,
            "FQE": found.fqe,
            "doubly robust": found.doubly_robust,
            "logged care": found.logged_care,
        }
        table = pd.DataFrame(
            [x.summary() for x in estimates.values()], pd.Index(estimates, name="estimator")
        )
        lower, upper = self.value.interval()
        misses = (table.lower > upper) | (table.upper < lower)
        table["disagrees"] = misses & (table.index != "logged care")
        return table


def _table(draws: np.ndarray, index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame([Estimate(column).summary() for column in draws.T], index)


def _on_records(name: str, policy: Policy, setting: Setting) -> dict[str, Any]:
    """The fields of `Findings` that need no pass over all the draws."""
    data, groundwork = setting.data, setting.groundwork
    blind_spots.refuse_peeking(name, policy, data)
    chosen = answers(policy, data)[data.attended]
    shares = np.zeros((data.schema.worlds, len(data.schema.actions)))
    person = np.nonzero(data.attended)[0]
    np.add.at(shares, data.world[person], chosen * data.mass[person, None])
    with ledger(setting.plan.effort) as taken:
        checks = groundwork.checks(policy, chosen, audit_draws(setting.fit), setting.tolerance)
    return {
        "name": name,
        "policy": policy,
        "setting": setting,
        "checks": checks,
        "constant": bool(np.ptp(chosen, 0).max() < 1e-9),
        "_real_shares": shares,
        "_taken": taken,
    }


def measure(policies: Mapping[str, Policy], setting: Setting) -> list[dict[str, Any]]:
    """The fields of each policy's `Findings`.

    The work is planned by a policy's own cost, and only policies of one cost share a pass. So no
    figure depends on which other policies are audited.
    """
    with one_thread():
        found = [_on_records(name, policy, setting) for name, policy in policies.items()]
    draws, data, goal, plan = audit_draws(setting.fit), setting.data, setting.goal, setting.plan
    with ledger(plan.effort) as taken:
        worth = values(list(policies.values()), draws, data, goal, plan)
    for fields, (value, groups) in zip(found, worth, strict=True):
        fields |= {"value": value, "_group_values": groups, "_taken": fields["_taken"] + taken}
    for cost in dict.fromkeys(map(replays, policies.values())):
        alike = [fields for fields in found if replays(fields["policy"]) == cost]
        subjects = [fields["policy"] for fields in alike], draws, data
        with ledger(plan.effort) as taken:
            passes = logged(*subjects, plan), deployed_unfairness(*subjects, goal, plan)
        for fields, on_record, in_use in zip(alike, *passes, strict=True):
            fields |= {"unfairness": on_record.unfairness, "_logged": on_record}
            fields |= {"deployed_unfairness": in_use, "_taken": fields["_taken"] + taken}
    return found
