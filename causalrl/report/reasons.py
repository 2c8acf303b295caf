"""An audit's findings in sentences: the verdict's grounds, and what a reader must not miss."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from causalrl.auditing.findings import PolicyAudit, dominates, has_rewards, is_behaviour
from causalrl.auditing.result import AuditResult
from causalrl.auditing.scores import ScoreResult
from causalrl.constants.checks import (
    CLEAR_SHIFT,
    CLEAR_UNFAIRNESS,
    NEARLY_CONSTANT_SHARE,
    NOTABLE_OPTIMISM,
    RARE_STATE_SHARE,
    UNFAMILIAR_SHARE_LIMIT,
)
from causalrl.constants.work import MAX_PRINTED_CHECKS
from causalrl.errors import listing
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.exceptions import exceptions_of
from causalrl.policies.learnt import LearntPolicy
from causalrl.policies.protocol import Policy, replays
from causalrl.qlearning.confident import Confident
from causalrl.qlearning.smooth import Smooth
from causalrl.report.words import number


class Reason(NamedTuple):
    """One finding, and what the user can do about it."""

    finding: str
    advice: str = ""
    decisive: bool = False
    """Whether it decides the verdict or what the figures mean, and so is printed with them."""

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}".strip()


def _interval(row: Any) -> str:
    return f"{row.mean:z.3f} [{row.lower:z.3f}, {row.upper:z.3f}]"


def worst_groups(audit: AuditResult) -> str:
    """The two groups between which the figure is measured."""
    words = "{!r} and {!r}".format(*audit._worst_pair)
    return words + ", or whichever two differ most" if audit._schema.worlds > 2 else words


def _next_step(audit: AuditResult, leaning: str) -> str:
    """What to do about figures that lean this way."""
    tolerance = audit.context.tolerance or 0
    if leaning == "pass":
        return ""
    advice = "More people would narrow the interval."
    if leaning == "fail":
        advice = "`by_variable`, or the report, shows where it comes from."
    if not isinstance(audit, PolicyAudit) or not audit.value or is_behaviour(audit):
        return advice
    if audit.by_source["mean"]["eligibility"] <= tolerance:  # No training removes that part.
        certificate = audit.policy.certificate
        # A budget holds with a lower probability than a pass needs, so it must be the tighter.
        budget = 0.8 * min(tolerance, 1 if certificate is None else certificate.budget)
        advice += f" For a fairer policy, train with budget={budget:.2g}."
    return advice


def _of_ruling(audit: AuditResult) -> Iterator[Reason]:
    """The verdict's probabilities, and what the checks and the floor did to it."""
    context = audit.context
    ruling = audit._ruling
    if not ruling:
        return
    # The figure that is least likely to be within decides.
    (kind, _), *others = sorted(ruling.probabilities.items(), key=lambda item: item[1])
    subject = f"{kind.capitalize()} unfairness" if others else "Unfairness"
    rest = "".join(f", and {other} unfairness with {x:.2f}" for other, x in others)
    yield Reason(
        f"{subject} is at most {context.tolerance:g} with probability {ruling.probability:.2f}"
        f"{rest}; a pass needs {context.required:g}{' for both' if others else ''}.",
        _next_step(audit, ruling.leaning),
        decisive=True,
    )
    if ruling.remark:
        yield Reason(ruling.remark, decisive=True)
    if ruling.any_coupling:
        yield Reason(
            "The fail does not rest on how noise is shared between worlds: the floor, which "
            f"compares only their shares of the decisions, is {audit.unfairness_floor!r}."
        )


def _of_checks(audit: AuditResult) -> Iterator[Reason]:
    """The checks that did not pass. They decide, unless a pass or a fail stands despite them."""
    barring = [x for x in audit.checks if not x.passed and audit.verdict not in ("pass", "fail")]
    barring.sort(key=lambda check: check.outcome != "failed")
    for check in audit.checks:
        if check.outcome != "passed":
            how = "failed" if check.outcome == "failed" else "had too little data to tell"
            finding = f"The check '{check.name}' {how}. {check.finding}"
            yield Reason(finding, check.advice, check in barring[:MAX_PRINTED_CHECKS])
    others = [check.name for check in barring[MAX_PRINTED_CHECKS:]]
    if others:
        yield Reason(f"Also in the way: {listing(others, 30)}.", "See `checks`.", decisive=True)


def _uncounted(audit: AuditResult) -> Iterator[Reason]:
    """The differences between groups that the user's declarations leave out."""
    graph = audit.context.fit.posterior_mean.model.graph
    uncounted = "so differences between the groups that come of it are not counted as unfair."
    if graph.confounders:
        yield Reason(
            f"The model declares {listing(graph.confounders, 30)} a confounder, {uncounted}",
            "If the group moves it, declare it affected.",
            decisive=True,
        )
    if audit._schema.context:
        yield Reason(
            f"The data declare {listing(audit._schema.context, 30)} context, {uncounted}",
            "If the group moves it, make it a state.",
            decisive=True,
        )


def grounds(audit: AuditResult) -> Iterator[Reason]:
    """The verdict's probabilities, the checks that did not pass, and what is not counted."""
    yield from _of_ruling(audit)
    for cause, effect in audit._coupled_edges[:1]:
        yield Reason(
            f"The permitted edge from {cause!r} to {effect!r} mixes two worlds, so here even the "
            "floor rests on the coupling."
        )
    yield from _of_checks(audit)
    yield from _uncounted(audit)
    if audit.verdict == "pass" and not audit._alike:
        advice = "misrecording_sensitivity(), or --misrecorded, says how many wrong labels undo it."
        if not audit.context.acts or audit._schema.graded:
            advice = "Find out how it was."
        finding = "A pass assumes that each person's group is recorded rightly."
        yield Reason(finding, advice, decisive=True)


def idle_score(audit: ScoreResult) -> Iterator[Reason]:
    """Why a score may look fair for no good reason."""
    if not audit.spread:
        finding = "The score is the same for everyone, which is fair but says nothing."
        yield Reason(finding, "Check the columns that it reads.", decisive=True)
        return
    for cut in audit._idle_cuts[:1]:
        yield Reason(
            f"The threshold {cut:g} flags everyone or no one in every world, so no decision can "
            "change there.",
            "Check that it is on the score's scale.",
            decisive=True,
        )


def of_score(audit: ScoreResult) -> Iterator[Reason]:
    """All of the reasons of a score's audit."""
    yield from grounds(audit)
    yield from idle_score(audit)
    if audit._column not in (None, audit._schema.score):
        yield Reason(
            f"{audit._column!r} is an ordinary state, so all of its shift counts as indirect.",
            f"To see how much is direct, read it with score={audit._column!r}.",
            decisive=True,
        )


def depends_on_group(audit: PolicyAudit) -> bool:
    """Whether its decisions clearly depend on the group."""
    if audit.shift:  # Every dose may move, by less than the margin.
        return audit.shift.interval()[0] > CLEAR_SHIFT * audit._schema.action_column.resolution
    return audit.unfairness.interval()[0] > CLEAR_UNFAIRNESS


def notes(audit: PolicyAudit) -> Iterator[Reason]:
    """What a policy's figures count that a reader may not expect."""
    if audit._logged.dilution > 1:
        yield Reason(
            "An action is given at the first decision and then kept, so it counts once: "
            "unfairness is that of the first decision."
        )
    if audit._why_uncorrected:
        flattering = "low" if audit._schema.lower_is_better else "high"
        yield Reason(
            f"The value may be too {flattering}. The policy and the model learnt from the same "
            f"people, and that was not corrected, as {audit._why_uncorrected}",
            decisive=True,
        )
    if audit.value and (audit.optimism or 0) > NOTABLE_OPTIMISM * audit.value.draws.std():
        change = "adding" if audit._schema.lower_is_better else "taking off"
        yield Reason(
            f"The value is after {change} {audit.optimism:.2g} for luck, as the policy and "
            "the model learnt from the same people."
        )
    if is_behaviour(audit) and audit._schema.randomised and depends_on_group(audit):
        yield Reason(
            "The actions were randomised, so this is a chance imbalance, unless the chances "
            "themselves went by the group or the states.",
            "Hold it against the protocol.",
            decisive=True,
        )
    if is_behaviour(audit) and audit.context.fit.audited.exceptions is not None:
        data = audit.context.data
        share = exceptions_of(data)[1].sum() / data.attended.sum()
        yield Reason(
            f"{share:.1%} of the decisions were for an action that was not allowed. These "
            "exceptions count in the unfairness, at each group's own rate."
        )


def _dose_dependence(audit: PolicyAudit, shift: Estimate) -> str:
    """How much of the recorded doses depended on the attributes, and by which path."""
    attributes = listing(audit._schema.sensitive)
    action = audit._schema.action

    def amount(x: float) -> str:
        return number(x, 10 * audit._schema.action_column.resolution)

    def ranged(row: Any) -> str:
        return f"{amount(row['mean'])} ({amount(row['lower'])} to {amount(row['upper'])})"

    moves = f"{action!r} would differ by {ranged(shift.summary())} on average"
    if not depends_on_group(audit):
        return f"The recorded doses show no clear dependence on {attributes}: {moves}."
    direct, indirect = (ranged(row) for _, row in audit.by_path.iterrows())
    return (
        f"The recorded doses depended on {attributes}: {moves} between the groups "
        f"{worst_groups(audit)}. Of that, {direct} is direct, and {indirect} comes through the "
        "states."
    )


def _dependence(audit: PolicyAudit) -> str:
    """Whether the recorded decisions depended on the attributes, and by which path."""
    if audit.shift:
        return _dose_dependence(audit, audit.shift)
    attributes = listing(audit._schema.sensitive)
    mean, lower, upper = audit.unfairness.summary().values()
    if not depends_on_group(audit):
        return (
            f"The recorded decisions show no clear dependence on {attributes}: with "
            f"probability 0.95, at most {upper:.1%} of them would have changed with it."
        )
    direct, indirect = audit.by_path.itertuples()
    straight, through = (
        f"{100 * x.mean:z.1f} ({100 * x.lower:z.1f} to {100 * x.upper:z.1f})"
        for x in (direct, indirect)
    )
    words = (
        f"The recorded decisions depended on {attributes}: {mean:.1%} of them ({lower:.1%} to "
        f"{upper:.1%}) would differ between the groups {worst_groups(audit)}. In points, "
        f"{straight} of that is direct, and {through} comes through the states."
    )
    if direct.alone > mean + 2 * CLEAR_UNFAIRNESS:
        words += (
            f" The two offset each other: the direct path alone would change "
            f"{direct.alone:.1%} ({direct.alone_lower:.1%} to {direct.alone_upper:.1%})."
        )
    return words


def _aims_to_be_fair(policy: Policy) -> bool:
    return policy.certificate is not None or isinstance(policy, Smooth) or replays(policy) > 0


def _doubtful_gains(audit: PolicyAudit, gains: pd.DataFrame) -> Iterator[str]:
    """A clause for each gain whose interval reaches 0."""
    if audit._capacities:
        rivals = {
            "logged care": "the logged care, which is held to no capacity",
            "best constant": "sharing out the capacity by lot",
        }
    else:
        action = listing([audit._schema.actions[audit.context.ranked_actions[0]]])
        rivals = {"logged care": "the logged care", "best constant": f"always choosing {action}"}
    for gain in gains.itertuples():
        if gain.lower == gain.upper == 0:
            yield f"gains nothing over {rivals[gain.Index]}"
        elif gain.upper < 0:
            loss = gain._replace(mean=-gain.mean, lower=-gain.upper, upper=-gain.lower)
            yield f"loses {_interval(loss)} to {rivals[gain.Index]}"
        elif gain.lower <= 0:
            yield f"gains {_interval(gain)} over {rivals[gain.Index]}"


def cautions(audit: PolicyAudit) -> Iterator[Reason]:
    """What speaks against a learnt policy, apart from its unfairness."""
    policy = audit.policy
    certificate = policy.certificate
    if certificate is not None and certificate.withheld:
        yield Reason(
            f"Its certificate was withheld: a budget of {certificate.budget:g} may not hold.",
            "The policy's certificate says why.",
            decisive=True,
        )
    if not audit.value or not (isinstance(policy, LearntPolicy) or certificate is not None):
        return
    gains = audit.gains
    # A constant policy is called so below. That it gains nothing over itself is no further doubt.
    itself = audit.constant & (gains.lower == 0) & (gains.upper == 0)
    if (gains.lower[~itself] <= 0).any():
        doubts = ", and ".join(_doubtful_gains(audit, gains))
        yield Reason(
            f"The policy is not clearly an improvement: it {doubts}.",
            "Prefer the simpler choice, or get more people.",
            decisive=True,
        )
    share, where = audit._unfamiliar
    if share >= UNFAMILIAR_SHARE_LIMIT:
        confident = isinstance(policy, Confident)
        yield Reason(
            f"The policy takes people to states that the records hardly hold: {where} at "
            f"{share:.0%} of its decisions, and at about {RARE_STATE_SHARE:.0%} or fewer of the "
            "recorded ones. Its value there is the model's guess.",
            "Get records of such states." if confident else "Train with confidence=0.9.",
            decisive=True,
        )
    better = [
        name
        for name, rival in audit._others.items()
        if dominates(rival, audit) and not _aims_to_be_fair(rival.policy)
    ]
    if better and _aims_to_be_fair(policy) and not audit._capacities:
        yield Reason(
            f"The policy is outdone: on the means it is neither fairer nor more valuable "
            f"than {listing(better)}.",
            "Consider that one instead.",
        )


def _of_value(audit: PolicyAudit) -> Iterator[Reason]:
    """Why there is no value, or why it is in doubt."""
    if audit._schema.reward and not audit.value:
        finding = f"There is no value, since {audit._schema.reward!r} is not in the model's graph."
        yield Reason(finding, "Add its edges.", decisive=True)
    if audit.value and audit._why_confounded:
        yield Reason(
            f"{audit._why_confounded} The value rests on the model alone.",
            "Try other accounts of that cause, with model_sensitivity().",
            decisive=True,
        )
    for row in audit.values.itertuples() if has_rewards(audit) else ():
        if row.disagrees:
            yield Reason(
                f"The estimates of value disagree: the model gives {audit.value!r}, and the "
                f"{row.Index} estimate {_interval(row)}. At least one is wrong.",
                "Rely on neither until another model agrees with one.",
                decisive=True,
            )


def _of_choices(audit: PolicyAudit) -> Iterator[Reason]:
    """Why a policy's fairness says little, or cannot be bettered by more data."""
    shares = audit.action_shares
    if audit.constant:
        yield Reason(
            "The policy is constant: it answers alike for everyone, which is fair but ignores "
            "their needs.",
            "Judge it by its value." if audit.value else "",
            decisive=True,
        )
    elif shares.max() >= NEARLY_CONSTANT_SHARE:
        yield Reason(
            f"The policy is nearly constant: {shares.max():.1%} of its decisions in use are "
            f"{shares.index.tolist()[shares.argmax()]!r}, which leaves little room to be unfair."
        )
    if replays(audit.policy) > 1 and audit._ruling and audit._ruling.leaning != "pass":
        yield Reason(
            "With discrete states or latent nodes, part of a fair policy's unfairness stays "
            "however much data there is.",
            "Train it to a smaller budget to bound that.",
        )


def of_policy(audit: PolicyAudit) -> Iterator[Reason]:
    """All of the reasons of a policy's audit."""
    if is_behaviour(audit):
        yield Reason(_dependence(audit), decisive=True)
    yield from grounds(audit)
    yield from notes(audit)
    if audit._logged.barred.any():
        rules, own = map(_interval, audit.by_source.itertuples())
        yield Reason(
            f"Which actions are allowed depends on the group. That accounts for {rules} of the "
            f"unfairness, and the policy's own choices for {own}.",
            "Only a change of those conditions can mend the first.",
            decisive=True,
        )
    yield from _of_value(audit)
    if not is_behaviour(audit):
        yield from cautions(audit)
        yield from _of_choices(audit)
