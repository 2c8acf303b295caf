"""The passes over the data that make an audit's findings."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from causalrl.errors import CausalRLError, DataError
from causalrl.evaluation import blind_spots
from causalrl.evaluation.concentration import concentration
from causalrl.evaluation.deployed import deployed, in_use
from causalrl.evaluation.logged import logged
from causalrl.evaluation.orders import Measures, order_of_states
from causalrl.evaluation.setting import Setting
from causalrl.parallel import one_thread
from causalrl.policies.care import EstimatedCare, LoggedCare
from causalrl.policies.familiar import Familiar
from causalrl.policies.greedy import Greedy
from causalrl.policies.protocol import Policy, answers, replays
from causalrl.policies.tree import Tree
from causalrl.shortcuts import ledger
from causalrl.threads import side_by_side

Fields = dict[str, Any]
"""Those of one policy's `Findings`."""


def _on_records(name: str, asked: Policy, setting: Setting) -> Fields:
    """The fields that need no pass over all the draws."""
    data, groundwork = setting.data, setting.groundwork
    care = isinstance(asked, LoggedCare)
    policy = EstimatedCare(data.schema, setting.fit.centre, Familiar.of(data)) if care else asked
    blind_spots.refuse_peeking(f"policy {name!r}", policy, data)
    # The care keeps to the allowed actions by itself, but for the exceptions that it made.
    chosen = answers(policy, data, bound=not care)[data.attended]
    with ledger(setting.plan.effort) as taken:
        checks = groundwork.checks(policy, chosen, setting.tolerance, care=care)
    return {
        "name": name,
        "policy": policy,
        "_asked": asked,
        "setting": setting,
        "checks": checks,
        "value": None,
        "_optimism": None,
        "_uncorrected_value": None,
        "_why_uncorrected": "",
        "_group_values": {},
        "_chosen": chosen,
        "_taken": taken,
    }


def _by_cost(policies: Mapping[str, Policy]) -> list[dict[str, Policy]]:
    costs = dict.fromkeys(map(replays, policies.values()))
    return [{name: x for name, x in policies.items() if replays(x) == cost} for cost in costs]


def _on_histories(policies: Mapping[str, Policy], setting: Setting) -> dict[str, Fields]:
    found = {}
    for alike in _by_cost(policies):
        with ledger(setting.plan.effort) as taken:
            passes = logged(list(alike.values()), setting.fit.audited, setting.data, setting.plan)
        for name, one in zip(alike, passes, strict=True):
            found[name] = {"unfairness": one.unfairness, "_logged": one, "_taken": taken}
    return found


def _in_use(policies: Mapping[str, Policy], setting: Setting) -> dict[str, Fields]:
    given = setting.fit.audited, setting.data, setting.goal, setting.plan
    with ledger(setting.plan.effort) as taken:
        uses = in_use(list(policies.values()), *given)
    found: dict[str, Fields] = {}
    for name, use in zip(policies, uses, strict=True):
        found[name] = {"_shares_in_use": use.action_shares, "_taken": taken}
        if setting.fit.audited.model.has_reward:
            found[name] |= {"value": use.value, "_group_values": use.group_values}
    for alike in _by_cost(policies):
        with ledger(setting.plan.effort) as taken:
            passes = deployed(list(alike.values()), *given)
        for name, one in zip(alike, passes, strict=True):
            found[name] |= {
                "deployed_unfairness": one.unfairness,
                "_deployed": one,
                "_taken": found[name]["_taken"] + taken,
            }
    return found


def _with_closer_checks(fields: Fields) -> Fields:
    """With the checks that hold the measured figures against the tolerance, if there is one."""
    setting, policy = fields["setting"], fields["_asked"]
    if (standard := setting.standard) is None:
        return fields
    draws, data, goal, plan = setting.fit.audited, setting.data, setting.goal, setting.plan
    figures = {"logged": fields["unfairness"], "deployed": fields["deployed_unfairness"]}
    measures: Measures = {
        "logged": lambda some, how: logged([policy], some, data, how)[0].unfairness,
        "deployed": lambda some, how: deployed([policy], some, data, goal, how)[0].unfairness,
    }
    passes = fields["_logged"], fields["_deployed"]
    with one_thread(), ledger(plan.effort) as taken:
        checks = (
            *fields["checks"],
            concentration(policy, *passes, draws, data, plan, standard.tolerance),
            *order_of_states(figures, measures, draws, plan, standard),
        )
    return fields | {"checks": checks, "_taken": fields["_taken"] + taken}


def _without_optimism(fields: Fields) -> Fields:
    """With the values less what a learnt policy owes to luck that the model shares."""
    setting, policy = fields["setting"], fields["_asked"]
    if fields["value"] is None:
        return fields
    with one_thread(), ledger(setting.plan.effort) as taken:
        try:
            optimism = setting.optimism(policy)
        except CausalRLError as error:  # Half of a small study may be too few to learn from.
            cause = f"it could not be learnt again from half of them. {error}"
            return fields | {"_why_uncorrected": cause}
    if optimism is None:
        source = policy._source if isinstance(policy, Greedy | Tree) else None
        if source and source.digest == setting.fit.fitted_to:
            return fields | {
                "_why_uncorrected": "their records are not here. Audit it on those data."
            }
        return fields
    seed = setting.plan.seed
    groups = {k: optimism.removed(x, seed, k) for k, x in fields["_group_values"].items()}
    return fields | {
        "value": optimism.removed(fields["value"], seed),
        "_optimism": optimism,
        "_uncorrected_value": fields["value"],
        "_group_values": groups,
        "_taken": fields["_taken"] + taken,
    }


def _checked(policies: Mapping[str, Policy], setting: Setting) -> dict[str, Fields]:
    return {name: _on_records(name, policy, setting) for name, policy in policies.items()}


def _measured(policies: Mapping[str, Policy], setting: Setting) -> list[Fields]:
    # A user's policy is checked first, as it may be refused. Otherwise the longest part starts.
    threads = setting.plan.threaded(setting.fit.audited.model, policies.values())
    parts = _checked, _in_use, _on_histories
    tasks = [partial(part, policies, setting) for part in parts[:: -1 if threads else 1]]
    found = side_by_side(tasks, threads=threads)[:: -1 if threads else 1]
    return [
        found[0][name]
        | found[1][name]
        | found[2][name]
        | {"_taken": [x for part in found for x in part[name]["_taken"]]}
        for name in policies
    ]


def measure(policies: Mapping[str, Policy], setting: Setting) -> list[Fields]:
    """The work is planned by a policy's own cost, and only policies of one cost share a pass. The
    logged care has passes of its own. So no figure depends on which other policies are audited."""
    others = {name: x for name, x in policies.items() if not isinstance(x, LoggedCare)}
    found = _measured(others, setting) if others else []
    if names := [name for name in policies if name not in others]:
        if np.isnan(setting.data.values[str(setting.data.schema.action)]).all():
            raise DataError("These data record no action, so there is no logged care to audit.")
        found += _measured({name: policies[name] for name in names}, setting.of_care)
    found = [_with_closer_checks(_without_optimism(fields)) for fields in found]
    return sorted(found, key=lambda fields: list(policies).index(fields["name"]))
