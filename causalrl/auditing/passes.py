"""The passes over the data that make an audit's findings."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from causalrl._runtime.parallel import one_thread
from causalrl._runtime.shortcuts import ledger
from causalrl._runtime.threads import side_by_side
from causalrl.auditing.context import AuditContext
from causalrl.auditing.orders import Measures, order_of_states
from causalrl.errors import CausalRLError, DataError
from causalrl.evaluation.checks import blind_spots
from causalrl.evaluation.checks.concentration import concentration
from causalrl.evaluation.deployed import deployed, in_use
from causalrl.evaluation.logged import logged
from causalrl.policies.behaviour import BehaviourPolicy, LoggedCare
from causalrl.policies.protocol import Policy, answers, replays
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.tree import Tree
from causalrl.qlearning.greedy import Greedy

Fields = dict[str, Any]
"""Those of one policy's `PolicyAudit`."""


def _on_records(name: str, asked: Policy, context: AuditContext) -> Fields:
    """The fields that need no pass over all the draws."""
    data, groundwork = context.data, context.groundwork
    care = isinstance(asked, LoggedCare)
    policy = (
        BehaviourPolicy(data.schema, context.fit.centre, TrainingRange.of(data)) if care else asked
    )
    blind_spots.refuse_peeking(f"policy {name!r}", policy, data)
    # The care keeps to the allowed actions by itself, but for the exceptions that it made.
    chosen = answers(policy, data, bound=not care)[data.attended]
    with ledger(context.plan.effort) as taken:
        checks = groundwork.checks(policy, chosen, context.tolerance, care=care)
    return {
        "name": name,
        "policy": policy,
        "_asked": asked,
        "context": context,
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


def _on_histories(policies: Mapping[str, Policy], context: AuditContext) -> dict[str, Fields]:
    found = {}
    for alike in _by_cost(policies):
        with ledger(context.plan.effort) as taken:
            passes = logged(list(alike.values()), context.fit.audited, context.data, context.plan)
        for name, one in zip(alike, passes, strict=True):
            found[name] = {"unfairness": one.unfairness, "_logged": one, "_taken": taken}
    return found


def _in_use(policies: Mapping[str, Policy], context: AuditContext) -> dict[str, Fields]:
    given = context.fit.audited, context.data, context.goal, context.plan
    with ledger(context.plan.effort) as taken:
        uses = in_use(list(policies.values()), *given)
    found: dict[str, Fields] = {}
    for name, use in zip(policies, uses, strict=True):
        found[name] = {"_shares_in_use": use.action_shares, "_taken": taken}
        if context.fit.audited.model.has_reward:
            found[name] |= {"value": use.value, "_group_values": use.group_values}
    for alike in _by_cost(policies):
        with ledger(context.plan.effort) as taken:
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
    context, policy = fields["context"], fields["_asked"]
    if (standard := context.standard) is None:
        return fields
    draws, data, goal, plan = context.fit.audited, context.data, context.goal, context.plan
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
    context, policy = fields["context"], fields["_asked"]
    if fields["value"] is None:
        return fields
    with one_thread(), ledger(context.plan.effort) as taken:
        try:
            optimism = context.optimism(policy)
        except CausalRLError as error:  # Half of a small study may be too few to learn from.
            cause = f"it could not be learnt again from half of them. {error}"
            return fields | {"_why_uncorrected": cause}
    if optimism is None:
        source = policy._source if isinstance(policy, Greedy | Tree) else None
        if source and source.digest == context.fit.fitted_to:
            return fields | {
                "_why_uncorrected": "their records are not here. Audit it on those data."
            }
        return fields
    seed = context.plan.seed
    groups = {k: optimism.removed(x, seed, k) for k, x in fields["_group_values"].items()}
    return fields | {
        "value": optimism.removed(fields["value"], seed),
        "_optimism": optimism,
        "_uncorrected_value": fields["value"],
        "_group_values": groups,
        "_taken": fields["_taken"] + taken,
    }


def _checked(policies: Mapping[str, Policy], context: AuditContext) -> dict[str, Fields]:
    return {name: _on_records(name, policy, context) for name, policy in policies.items()}


def _measured(policies: Mapping[str, Policy], context: AuditContext) -> list[Fields]:
    # A user's policy is checked first, as it may be refused. Otherwise the longest part starts.
    threads = context.plan.threaded(context.fit.audited.model, policies.values())
    parts = _checked, _in_use, _on_histories
    tasks = [partial(part, policies, context) for part in parts[:: -1 if threads else 1]]
    found = side_by_side(tasks, threads=threads)[:: -1 if threads else 1]
    return [
        found[0][name]
        | found[1][name]
        | found[2][name]
        | {"_taken": [x for part in found for x in part[name]["_taken"]]}
        for name in policies
    ]


def measure(policies: Mapping[str, Policy], context: AuditContext) -> list[Fields]:
    """The work is planned by a policy's own cost, and only policies of one cost share a pass. The
    logged care has passes of its own. So no figure depends on which other policies are audited."""
    others = {name: x for name, x in policies.items() if not isinstance(x, LoggedCare)}
    found = _measured(others, context) if others else []
    if names := [name for name in policies if name not in others]:
        if np.isnan(context.data.taken).all():
            raise DataError("These data record no action, so there is no logged care to audit.")
        found += _measured({name: policies[name] for name in names}, context.of_care)
    found = [_with_closer_checks(_without_optimism(fields)) for fields in found]
    return sorted(found, key=lambda fields: list(policies).index(fields["name"]))
