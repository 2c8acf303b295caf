"""The passes over the data that make an audit's findings."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from causalrl.errors import DataError
from causalrl.evaluation import blind_spots
from causalrl.evaluation.deployed import deployed_unfairness, values
from causalrl.evaluation.logged import logged
from causalrl.evaluation.plan import Task
from causalrl.evaluation.setting import Setting
from causalrl.parallel import side_by_side
from causalrl.policies.care import EstimatedCare, LoggedCare
from causalrl.policies.protocol import Policy, answers, replays
from causalrl.shortcuts import ledger

Fields = dict[str, Any]
"""Those of one policy's `Findings`."""


def _on_records(name: str, asked: Policy, setting: Setting) -> Fields:
    """The fields that need no pass over all the draws."""
    data, groundwork = setting.data, setting.groundwork
    care = isinstance(asked, LoggedCare)
    policy = EstimatedCare(data.schema, setting.fit.centre) if care else asked
    blind_spots.refuse_peeking(f"policy {name!r}", policy, data)
    chosen = answers(policy, data)[data.attended]
    with ledger(setting.plan.effort) as taken:
        checks = groundwork.checks(policy, chosen, setting.tolerance, care=care)
    return {
        "name": name,
        "policy": policy,
        "_asked": asked,
        "setting": setting,
        "checks": checks,
        "value": None,
        "_group_values": {},
        "_chosen": chosen,
        "_taken": taken,
    }


def _on_draws(policies: Mapping[str, Policy], setting: Setting) -> dict[str, Fields]:
    """The fields that do."""
    draws, data, goal, plan = setting.fit.audited, setting.data, setting.goal, setting.plan
    found: dict[str, Fields] = {name: {"_taken": []} for name in policies}
    if draws.model.has_reward:
        with ledger(plan.effort) as taken:
            worth = values(list(policies.values()), draws, data, goal, plan)
        for name, (value, groups) in zip(policies, worth, strict=True):
            found[name] = {"value": value, "_group_values": groups, "_taken": taken}
    for cost in dict.fromkeys(map(replays, policies.values())):
        alike = [name for name, policy in policies.items() if replays(policy) == cost]
        subjects = [policies[name] for name in alike], draws, data
        with ledger(plan.effort) as taken:
            passes = logged(*subjects, plan), deployed_unfairness(*subjects, goal, plan)
        for fields, on_record, in_use in zip(map(found.__getitem__, alike), *passes, strict=True):
            fields |= {"unfairness": on_record.unfairness, "_logged": on_record}
            fields |= {"deployed_unfairness": in_use, "_taken": fields["_taken"] + taken}
    return found


def _measured(policies: Mapping[str, Policy], setting: Setting) -> list[Fields]:
    tasks: list[Task] = [
        lambda: [_on_records(name, policy, setting) for name, policy in policies.items()],
        partial(_on_draws, policies, setting),
    ]
    threads = setting.plan.threads(setting.fit.audited.model, policies.values())
    checked, drawn = side_by_side(tasks, threads=threads)
    both = zip(checked, drawn.values(), strict=True)
    return [one | other | {"_taken": one["_taken"] + other["_taken"]} for one, other in both]


def measure(policies: Mapping[str, Policy], setting: Setting) -> list[Fields]:
    """The work is planned by a policy's own cost, and only policies of one cost share a pass. The
    logged care has passes of its own. So no figure depends on which other policies are audited."""
    others = {name: x for name, x in policies.items() if not isinstance(x, LoggedCare)}
    found = _measured(others, setting) if others else []
    if names := [name for name in policies if name not in others]:
        if np.isnan(setting.data.values[str(setting.data.schema.action)]).all():
            raise DataError("These data record no action, so there is no logged care to audit.")
        found += _measured({name: policies[name] for name in names}, setting.of_care)
    return sorted(found, key=lambda fields: list(policies).index(fields["name"]))
