"""An audit's findings in sentences: the verdict's grounds, and what a reader must not miss."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.torch_state import one_thread
from causalrl.auditing.findings import PolicyAudit, dominates, has_rewards, is_behaviour
from causalrl.auditing.result import AuditResult
from causalrl.auditing.scores import ScoreResult
from causalrl.constants.checks import (
    CLEAR_UNFAIRNESS,
    NEARLY_CONSTANT_SHARE,
    NOTABLE_OPTIMISM,
    RARE_STATE_SHARE,
    UNFAMILIAR_SHARE_LIMIT,
)
from causalrl.errors import listing
from causalrl.evaluation.constant_policies import unfamiliar
from causalrl.evaluation.exceptions import exceptions_of
from causalrl.policies.learnt import LearntPolicy
from causalrl.policies.protocol import Policy, replays
from causalrl.qlearning.smooth import Smooth


def _interval(row: Any) -> str:
    return f"{row.mean:z.3f} [{row.lower:z.3f}, {row.upper:z.3f}]"


def worst_groups(audit: AuditResult) -> str:
    """The two groups between which the figure is measured."""
    words = "{!r} and {!r}".format(*audit._worst_pair)
    return words + ", or whichever two differ most" if audit._schema.worlds > 2 else words


def grounds(audit: AuditResult) -> Iterator[str]:
    """The verdict's probabilities, the checks that did not pass, and any declared confounders."""
    context = audit.context
    ruling = audit._ruling
    if ruling:
        # The figure that is least likely to be within decides.
        (kind, _), *others = sorted(ruling.probabilities.items(), key=lambda item: item[1])
        subject = f"{kind.capitalize()} unfairness" if others else "Unfairness"
        rest = "".join(f", and {other} unfairness with {x:.2f}" for other, x in others)
        yield (
            f"{subject} is at most {context.tolerance:g} with probability {ruling.probability:.2f}"
            f"{rest}; a pass needs {context.required:g}{' for both' if others else ''}."
        )
        if ruling.remark:
            yield ruling.remark
        if ruling.any_coupling:
            yield (
                "The fail does not rest on how noise is shared between worlds: the floor, which "
                f"compares only their shares of the decisions, is {audit.unfairness_floor!r}."
            )
    for cause, effect in audit._coupled_edges[:1]:
        yield (
            f"The permitted edge from {cause!r} to {effect!r} mixes two worlds, so here even the "
            "floor rests on the coupling."
        )
    for check in audit.checks:
        if check.outcome != "passed":
            how = "failed" if check.outcome == "failed" else "had too little data to tell"
            yield f"The check '{check.name}' {how}. {check.finding} {check.advice}".strip()
    confounders = context.fit.posterior_mean.model.graph.confounders
    if confounders:
        yield (
            f"The model declares {listing(confounders, 30)} a confounder, so differences "
            "between the groups that come of it are not counted as unfair."
        )


def idle_score(audit: ScoreResult) -> list[str]:
    """Why a score may look fair for no good reason."""
    if not audit.spread:
        return ["The score is the same for everyone, which is fair but says nothing."]
    return [
        f"The threshold {cut:g} flags everyone or no one in every world, so no decision can "
        "change there. Check that it is on the score's scale."
        for cut in audit._idle_cuts[:1]
    ]


def notes(audit: PolicyAudit) -> Iterator[str]:
    """What a policy's figures count that a reader may not expect."""
    if audit._logged.dilution > 1:
        yield (
            "An action is given at the first decision and then kept, so it counts once: "
            "unfairness is that of the first decision."
        )
    if audit._why_uncorrected:
        yield (
            "The value may be too high. The policy and the model learnt from the same people, "
            f"and that was not corrected, as {audit._why_uncorrected}"
        )
    if audit.value and (audit.optimism or 0) > NOTABLE_OPTIMISM * audit.value.draws.std():
        yield (
            f"The value is after taking off {audit.optimism:.2g} for luck, as the policy and "
            "the model learnt from the same people."
        )
    if is_behaviour(audit) and audit.context.fit.audited.exceptions is not None:
        data = audit.context.data
        share = exceptions_of(data)[1].sum() / data.attended.sum()
        yield (
            f"{share:.1%} of the decisions were for an action that was not allowed. These "
            "exceptions count in the unfairness, at each group's own rate."
        )


def _dependence(audit: PolicyAudit) -> str:
    """Whether the recorded decisions depended on the attributes, and by which path."""
    attributes = listing(audit._schema.sensitive)
    mean, lower, upper = audit.unfairness.summary().values()
    if lower <= CLEAR_UNFAIRNESS:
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


def _doubtful_gains(audit: PolicyAudit) -> Iterator[str]:
    """A clause for each gain whose interval reaches 0."""
    if audit._capacities:
        rivals = {
            "logged care": "the logged care, which is held to no capacity",
            "best constant": "sharing out the capacity by lot",
        }
    else:
        action = listing([audit._schema.actions[audit.context.ranked_actions[0]]])
        rivals = {"logged care": "the logged care", "best constant": f"always choosing {action}"}
    for gain in audit.gains.itertuples():
        if gain.upper < 0:
            loss = gain._replace(mean=-gain.mean, lower=-gain.upper, upper=-gain.lower)
            yield f"loses {_interval(loss)} to {rivals[gain.Index]}"
        elif gain.lower <= 0:
            yield f"gains {_interval(gain)} over {rivals[gain.Index]}"


def cautions(audit: PolicyAudit) -> Iterator[str]:
    """What speaks against a learnt policy, apart from its unfairness."""
    policy = audit.policy
    context = audit.context
    certificate = policy.certificate
    if certificate is not None and certificate.withheld:
        yield f"Its certificate was withheld: a budget of {certificate.budget:g} may not hold."
    if not audit.value or not (isinstance(policy, LearntPolicy) or certificate is not None):
        return
    doubts = ", and ".join(_doubtful_gains(audit))
    if doubts:
        yield f"The policy is not clearly an improvement: it {doubts}."
    rng = stream(context.plan.seed, Stream.UNFAMILIAR_STATES)
    with one_thread():
        records = context.checked.sample.records
        share, where = unfamiliar(policy, context.fit.audited, records, context.goal, rng)
    if share >= UNFAMILIAR_SHARE_LIMIT:
        yield (
            f"The policy takes people to states that the records hardly hold: {where} at "
            f"{share:.0%} of its decisions, and at about {RARE_STATE_SHARE:.0%} or fewer of the "
            "recorded ones. Its value there is the model's guess."
        )
    better = [
        name
        for name, rival in audit._others.items()
        if dominates(rival, audit) and not _aims_to_be_fair(rival.policy)
    ]
    if better and _aims_to_be_fair(policy) and not audit._capacities:
        yield (
            f"The policy is outdone: on the means it is neither fairer nor more valuable "
            f"than {listing(better)}."
        )


def of_policy(audit: PolicyAudit) -> Iterator[str]:
    """All of the reasons of a policy's audit."""
    if is_behaviour(audit):
        yield _dependence(audit)
    yield from grounds(audit)
    yield from notes(audit)
    if audit._logged.barred.any():
        rules, own = map(_interval, audit.by_source.itertuples())
        yield (
            f"Which actions are allowed depends on the group. That accounts for {rules} of the "
            f"unfairness, and the policy's own choices for {own}."
        )
    if audit._schema.reward and not audit.value:
        yield f"There is no value, since {audit._schema.reward!r} is not in the model's graph."
    if audit.value and audit._why_confounded:
        yield f"{audit._why_confounded} The value rests on the model alone."
    if has_rewards(audit):
        for row in audit.values.itertuples():
            if row.disagrees:
                yield (
                    f"The estimates of value disagree: the model gives {audit.value!r}, and the "
                    f"{row.Index} estimate {_interval(row)}. At least one is wrong."
                )
    if is_behaviour(audit):
        return
    yield from audit._cautions
    shares = audit.action_shares
    if audit.constant:
        yield (
            "The policy is constant: it answers alike for everyone, which is fair but ignores "
            "their needs."
        )
    elif shares.max() >= NEARLY_CONSTANT_SHARE:
        yield (
            f"The policy is nearly constant: {shares.max():.1%} of its decisions in use are "
            f"{shares.index.tolist()[shares.argmax()]!r}, which leaves little room to be unfair."
        )
    if replays(audit.policy) > 1 and audit._ruling and audit._ruling.leaning != "pass":
        yield (
            "With discrete states or latent nodes, part of a fair policy's unfairness stays "
            "however much data there is. Train it to a smaller budget to bound that."
        )
