"""An audit at a glance: the verdict in a line, and the few reasons that decide it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from causalrl.auditing.findings import PolicyAudit, has_rewards, is_behaviour
from causalrl.auditing.result import AuditResult
from causalrl.data import Schema
from causalrl.errors import listing
from causalrl.report.reasons import Reason, depends_on_group
from causalrl.report.words import exact, number, percent, tally


def headline(audit: AuditResult) -> str:
    """The verdict and what it turns on or, without a tolerance, the figure."""
    context = audit.context
    ruling = audit._ruling
    if not ruling or context.tolerance is None:
        if isinstance(audit, PolicyAudit) and is_behaviour(audit) and not depends_on_group(audit):
            return "No clear sign that the decisions depended on a person\u2019s group"
        share = percent(audit.unfairness.mean)
        if isinstance(audit, PolicyAudit) and audit.shift:
            shift = number(audit.shift.mean, 10 * audit._schema.action_column.resolution)
            return f"The dose moves by an estimated {shift} with a person\u2019s group"
        return f"An estimated {share} of decisions depend on a person\u2019s group"
    tolerance = f"the {exact(context.tolerance)} tolerance"
    figure = "unfairness in use" if ruling.only_in_use else "unfairness"
    if audit.verdict == "pass":
        return f"Pass: unfairness is within {tolerance}"
    if audit.verdict == "fail":
        return f"Fail: {figure} exceeds {tolerance}"
    if ruling.leaning == "fail":
        return f"Inconclusive: {figure} looks beyond {tolerance}, but the model failed a check"
    if ruling.leaning == "inconclusive":
        return f"Inconclusive: {figure} may or may not be within {tolerance}"
    failed = sum(check.outcome == "failed" for check in audit.checks)
    obstacle = "a check had too little data"
    if failed:
        obstacle = "a check failed" if failed == 1 else f"{failed} checks failed"
    elif ruling.verdict == "pass":
        obstacle = "no threshold tests it"
    return f"Inconclusive: unfairness looks within {tolerance}, but {obstacle}"


def meaning(schema: Schema) -> str:
    """What a policy's figures of unfairness are."""
    if schema.dosed:
        words = (
            f"Unfairness is the share of decisions at which {schema.action!r} would move by more "
            f"than {schema.action_column.margin:g} with a person's group, and shift is its mean "
            "move."
        )
    else:
        words = "Unfairness is the share of decisions that would change with a person's group."
    for name in schema.graded:
        words += f" {name!r} is compared at {listing(schema.columns[name].marks)}."
    return words


def opening(audit: AuditResult, name: str = "") -> Iterator[str]:
    """The lines above the figures: whom they are about, and the headline."""
    subgroup = audit.context.subgroup
    if subgroup:
        people = tally(len(audit.context.data), "person", "people")
        yield f"Among the {people} whose first row has {subgroup.text}."
    yield f"{headline(audit)}." + f" This and the remarks are about {name!r}." * bool(name)


def closing(
    reasons: Sequence[Reason], shortcuts: Sequence[str], others: Mapping[str, PolicyAudit]
) -> Iterator[str]:
    """The lines below the figures: the decisive reasons, and where the rest is."""
    yield from (f"- {reason}" for reason in reasons if reason.decisive)
    doubted = [
        name
        for name, audit in others.items()
        if any(check.outcome == "failed" for check in audit.checks)
        or (has_rewards(audit) and audit.values["disagrees"].any())
    ]
    if doubted:
        yield (
            f"- For {listing(doubted)}, a check failed or the estimates of value disagree. Read "
            "their own reasons before you compare."
        )
    if shortcuts:
        limits = tally(len(shortcuts), "limit")
        yield f"The rest is in `reasons`, `checks` and `shortcuts` ({limits} on work)."
    else:
        yield "The rest is in `reasons` and `checks`."
