"""The passes over the data that make the audits of some policies."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from causalrl._runtime.threads import side_by_side
from causalrl.auditing.context import AuditContext
from causalrl.auditing.findings import PolicyAudit
from causalrl.auditing.orders import order_of_states
from causalrl.auditing.result import AuditResult
from causalrl.constants.checks import MIN_CHECKED_PEOPLE
from causalrl.errors import CausalRLError, DataError
from causalrl.evaluation.checks.blind_spots import refuse_peeking
from causalrl.evaluation.checks.compared import compared_values
from causalrl.evaluation.checks.concentration import concentration
from causalrl.evaluation.logged import Disagreement, Logged
from causalrl.policies.behaviour import BehaviourPolicy, LoggedCare
from causalrl.policies.protocol import Policy, answers, replays
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.tree import Tree
from causalrl.qlearning.greedy import Greedy
from causalrl.training.optimism import CrossFit


def with_tolerance_checks(
    audit: AuditResult, on_records: Logged | None, in_use: Disagreement | None = None
) -> Any:
    """The audit with the checks that hold its figures against a limit, or the tolerance.

    `on_records` and `in_use` are its decisions' logged and deployed unfairness. Without the
    former, steps and subgroups are not checked.
    """
    context = audit.context
    standard = context.standard
    if on_records:
        figures = on_records.unfairness, on_records.from_real
        compared = compared_values(context.data.schema, *figures, context.tolerance)
        audit = replace(audit, checks=(*audit.checks, *compared))
    if not standard:
        return audit
    checks = list(audit.checks)
    if on_records:
        checks.append(
            concentration(
                audit._decider,
                on_records,
                in_use,
                context.fit.audited,
                context.data,
                context.plan,
                standard.tolerance,
            )
        )
    return replace(audit, checks=(*checks, *order_of_states(audit, standard)))


def _without_optimism(audit: PolicyAudit, cross_fits: dict) -> PolicyAudit:
    """The audit with its values less what a learnt policy owes to luck that the model shares.

    Policies that were learnt from the same people share one of the `cross_fits`.
    """
    context = audit.context
    policy = audit.policy
    if not (audit.value and isinstance(policy, Greedy | Tree) and policy._source):
        return audit
    fit = context.fit
    fitted = context.everyone if fit.fitted_to == context.everyone.digest else context.fitted
    if fitted is None:
        if policy._source.digest == fit.fitted_to:
            cause = "their records are not here. Audit it on those data."
            return replace(audit, _why_uncorrected=cause)
        return audit
    shared = policy._source.among(fitted)
    if len(shared) < min(MIN_CHECKED_PEOPLE, len(fitted)):
        return audit
    halves = CrossFit(fit, fitted, shared, context.plan.for_people(fit, fitted))
    try:
        optimism = cross_fits.setdefault(shared.tobytes(), halves).optimism(policy, context.goal)
    except CausalRLError as error:  # Half of a small study may be too few to learn from.
        cause = f"it could not be learnt again from half of them. {error}"
        return replace(audit, _why_uncorrected=cause)
    seed = context.plan.seed
    sign = context.data.schema.sign
    groups = {k: sign * optimism.removed(sign * x, seed, k) for k, x in audit._group_values.items()}
    value = sign * optimism.removed(sign * audit.value, seed)
    return replace(audit, value=value, _group_values=groups, _optimism=optimism)


def _checked(policies: dict[str, Policy], context: AuditContext, behaviour: bool) -> list:
    """For each policy: what answers for it on the records, its answers there, and its checks."""
    data = context.data
    results = []
    for name, policy in policies.items():
        if behaviour:
            policy = BehaviourPolicy(
                data.schema, context.fit.posterior_mean, TrainingRange.of(context.everyone)
            )
        refuse_peeking(f"policy {name!r}", policy, data)
        # The behaviour policy keeps to the allowed actions by itself, but for its exceptions.
        chosen = answers(policy, data, bound=not behaviour)[data.attended]
        checks = context.checked.checks(policy, chosen, context.tolerance, is_behaviour=behaviour)
        results.append((policy, chosen, tuple(checks)))
    return results


def audit_policies(
    kind: type[PolicyAudit], policies: dict[str, Policy], shared: AuditContext
) -> dict[str, Any]:
    """An audit of this class for each policy, by name.

    The work is planned by a policy's own cost, and only policies of one cost share a pass. The
    behaviour policy has passes of its own. So no figure depends on which others are audited.
    """
    batches: dict[tuple, dict] = {}
    for name, policy in policies.items():
        batches.setdefault((isinstance(policy, LoggedCare), replays(policy)), {})[name] = policy
    audits: dict[str, Any] = dict.fromkeys(policies)
    cross_fits: dict = {}
    for (behaviour, _), batch in sorted(batches.items()):
        if behaviour and np.isnan(shared.data.taken).all():
            raise DataError("These data record no action, so there is no logged care to audit.")
        context = shared.for_behaviour if behaviour else shared
        model = context.fit.audited.model
        asked = list(batch.values())
        taken: list[str] = []
        # The checks come first, as they may refuse a policy, and then the longest pass.
        tasks = [
            partial(_checked, batch, context, behaviour),
            *(partial(context.measure, x, asked) for x in ("logged", "value", "deployed")),
        ]
        with context.noting(taken):
            passes = side_by_side(tasks, threads=context.plan.threaded(model, asked))
        steps = np.nonzero(context.data.attended)[1]
        _, first, place = np.unique(steps, return_index=True, return_inverse=True)
        for name, (policy, chosen, checks), on_records, performance, in_use in zip(
            batch, *passes, strict=True
        ):
            # The behaviour policy's answers are themselves the model's, so they prove nothing.
            spread = abs(chosen - chosen[first[place]]).max(initial=0)
            alike = not behaviour and in_use.alike and bool(spread < 1e-9)
            audit = kind(
                context=context,
                checks=checks,
                unfairness=on_records.unfairness,
                _asked=batch[name],
                _decider=batch[name],
                _alike=alike,
                _logged=on_records,
                _taken=list(taken),
                name=name,
                policy=policy,
                deployed_unfairness=in_use.unfairness,
                value=performance.value if model.has_reward else None,
                _group_values=performance.group_values,
                _performance=performance,
                _chosen=chosen,
                _others=audits,
            )
            with context.noting(audit._taken):
                audit = _without_optimism(audit, cross_fits)
                audits[name] = with_tolerance_checks(audit, on_records, in_use)
    return audits
