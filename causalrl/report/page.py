"""The audit report: one HTML page that needs no network and no scripts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from inspect import getmembers, isfunction
from itertools import count
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from causalrl._runtime.torch_state import one_thread
from causalrl.auditing.findings import (
    PolicyAudit,
    behaviour_first,
    has_rewards,
    is_behaviour,
    subject_of,
)
from causalrl.auditing.result import AuditResult
from causalrl.auditing.scores import ScoreResult
from causalrl.auditing.sensitivity import Sensitivity
from causalrl.constants.checks import THIN_EFFECTIVE_SAMPLE
from causalrl.constants.work import MAX_REPORT_PLOTS, MAX_REPORT_ROWS
from causalrl.data.limits import FEWEST
from causalrl.errors import CausalRLError, DataError
from causalrl.model.model import Model
from causalrl.policies.tree import Tree
from causalrl.report import breakdown, comparisons, disclosure, plots, reasons, summary, svg, words
from causalrl.report.discretion import Discretion
from causalrl.report.plots import cohort
from causalrl.report.plots.behaviour import ranked_states
from causalrl.report.plots.evidence import FEWEST_IN_A_MEAN
from causalrl.report.plots.person import Story
from causalrl.report.plots.unfairness import thresholds
from causalrl.training.imitation import tree_of
from causalrl.training.tree_growth import readable

_TREE_DEPTH = 3
"""The depth of the decision tree that describes a policy."""

Provenance = Callable[[], dict[str, Any]]
"""Asked for last, so that it lists the shortcuts of what the page itself computes."""


def _direction(subject: PolicyAudit) -> dict[str, Any] | None:
    """The action whose share differs most between two worlds, of those that clearly differ; or
    the mean dose, if that does."""
    schema = subject.context.data.schema
    table = subject.by_world if schema.dosed else subject.by_action
    table = table.drop(columns="mean")
    shares, lower, upper = table.to_numpy().reshape(schema.worlds, -1, 3).T  # (action, world)
    gaps = np.ptp(shares, 1) * ((lower > 0) | (upper < 0)).any(1)
    if gaps.max() < 0.001 * (schema.action_column.resolution or 1):
        return None
    shares = shares[gaps.argmax()]
    return {
        "action": schema.actions[gaps.argmax()],
        "most": (schema.world_names[shares.argmax()], shares.max()),
        "least": (schema.world_names[shares.argmin()], shares.min()),
    }


def _missing(amounts: np.ndarray) -> str:
    """The share of values that are missing, unless only a few people's are, or are not."""
    share = amounts[:, 1].sum() / max(amounts.sum(), 1)
    if len(disclosure.pools(amounts)) == 2:
        return words.share(share)
    return "hardly any" if share < 0.5 else "nearly all"


def _mechanisms(model: Model) -> Iterator[tuple[str, str, Any, Any]]:
    """For each equation and kind of summary: its node, when it applies, its family and its form."""
    for equation in (e for e in model.stated if e.node not in model.schema.treatments):
        node = model.nodes[equation.node]
        when = ", as recorded" if node.is_action else ""
        if equation.name != node.slots[0].name or node.slots[0].when is not None:
            steps = [
                k for k, slot in enumerate(node.schedule) if slot and slot.name == equation.name
            ]
            if steps[-1] == len(node.schedule) - 1:
                when += f", {words.listed_steps(steps)} and later"
            else:
                when += ", first step" if steps == [0] else f", {words.listed_steps(steps)}"
        family = equation.mechanism.family
        yield node.name, when, "the model's own" if family == "own" else family, equation.form
    kinds = {
        f"{x.kind}(…)" if x.source and x.stage is None else name: model.equations[name].form
        for name, x in model.summaries.items()
    }
    for name, form in kinds.items():
        yield name, "", "history", form


def _checked_nodes(subject: AuditResult) -> list[str]:
    """The nodes whose predictions were checked, the furthest off first."""
    table = subject.predictions.query(f"people >= {FEWEST_IN_A_MEAN}")
    excess = (abs(table["observed"] - table["predicted"]) - 3 * table["error"]) / table["sd"]
    worst = excess.groupby(table["node"]).max()
    return list(worst.sort_values(ascending=False, kind="stable").index)


def _trouble_sharing(subject: AuditResult) -> str | None:
    """Why the page shows no `by_variable`. A policy or a model may refuse a mixed history."""
    if not subject._shared.any():
        return "Nothing changes between worlds, so there is nothing to share among the variables."
    try:
        subject.by_variable  # noqa: B018
    except Exception as error:  # Whatever a user's function raises. Its words may name people.
        return (
            f"It could not be shared among the variables: a history that mixes two worlds raised "
            f"{type(error).__name__}. Ask for by_variable to see why."
        )
    return None


@one_thread()
def _tree(subject: PolicyAudit) -> Tree:
    """The policy if it is a decision tree, or else a short one that imitates it."""
    if isinstance(subject.policy, Tree):
        return subject.policy
    data = subject.context.data
    imitate = partial(tree_of, subject.policy, subject._chosen, data, _TREE_DEPTH)
    try:
        return imitate()
    except DataError:  # The policy's own model does not suit these data, so describe them.
        return imitate(readable(data.schema))


def _render(template: str, subject: AuditResult, provenance: Provenance, **more: Any) -> str:
    """Fill a template with what the reports on a policy and on a score share, and with `more`."""
    data = subject.context.data
    model = subject.context.fit.draws.model
    if len(data) < FEWEST:
        raise DataError(
            f"A report on fewer than {FEWEST} people would show their records. Audit more people, "
            "or print the result."
        )
    subgroup = subject.context.subgroup
    if subgroup:
        disclosure.refuse_few_left_out(subgroup)
    unshared = _trouble_sharing(subject)
    longest = cohort.longest(data)
    # The count of decisions would tell that a few people left, and so may the default horizon.
    published = {key: value for key, value in provenance().items() if key != "decisions"}
    if published.get("horizon") == data.horizon > longest:
        published["horizon"] = "the longest follow-up"
    numbers = count(1)

    def plot(draw: Callable[..., Any], description: str, *arguments: Any) -> Markup:
        return svg.inline(partial(draw, *arguments), f"p{next(numbers)}", description)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("causalrl.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(getmembers(words, isfunction))
    return environment.get_template(template).render(
        subject=subject,
        context=subject.context,
        schema=data.schema,
        model=model,
        unshared=unshared,
        provenance=published,
        people=len(data),
        fewest=FEWEST,
        discretion=Discretion(data, subgroup.everyone if subgroup else None),
        headline=summary.headline(subject),
        tables=comparisons.GroupTables(subject),
        meanings=comparisons.MEANINGS,
        held=[*model.fixed, *model.background],
        longest=longest,
        missing_states=_missing(cohort.blank_states(data)),
        missing_rewards=_missing(cohort.blanks(data.rewards, data.attended)),
        some_left=(data.decisions.sum(1) < data.horizon).sum() >= FEWEST,
        failed=[check for check in subject.checks if check.outcome == "failed"],
        untold=[check for check in subject.checks if check.outcome == "too little data"],
        pairs=subject.by_pair.sort_values("mean", ascending=False, kind="stable"),
        nodes=_checked_nodes(subject),
        mechanisms=_mechanisms(model),
        terms_chosen=any(
            not x.declared and model.nodes[x.node].kind == "recorded" for x in model.stated
        ),
        cohort=cohort,
        plot=plot,
        plots=plots,
        words=words,
        most_plots=MAX_REPORT_PLOTS,
        most_rows=MAX_REPORT_ROWS,
        **more,
    )


def render(
    audits: Mapping[str, PolicyAudit],
    provenance: Provenance,
    sensitivity: Sequence[Sensitivity],
    person: Any,
    why_no_behaviour: str | None,
) -> str:
    """The page for the subject of `audits`, with the others for comparison.

    `person` is the id of one whose story it tells, or True for the most affected.
    """
    analyses = [sensitivity] if isinstance(sensitivity, Sensitivity) else list(sensitivity)
    if not all(isinstance(analysis, Sensitivity) for analysis in analyses):
        raise CausalRLError(
            "sensitivity takes a list of analyses, such as [audit.noise_sensitivity()]."
        )
    name = subject_of(audits)
    subject = audits[name]
    care = next(filter(is_behaviour, audits.values()), None)
    data = subject.context.data
    # The mean of the recorded rewards would then give a count of a few people.
    rare_outcome = disclosure.few((disclosure.unusual(data.rewards) | data.ends).any(1).sum())
    if rare_outcome:
        analyses = [analysis for analysis in analyses if analysis.kind != "confounding"]
    rewarded = has_rewards(subject)
    ends = [audit.value.interval() for audit in audits.values() if audit.value] or [(0, 1)]
    shares = subject.by_person["unfairness"].dropna()
    return _render(
        "page.html",
        subject,
        provenance,
        person=None if person is None or person is False else Story(subject, person),
        audits=behaviour_first(audits),
        name=name,
        care=care,
        why_no_behaviour=why_no_behaviour,
        rare_outcome=rare_outcome,
        care_unshared=care and _trouble_sharing(care),
        depends_on_group=reasons.depends_on_group,
        cautions=[caution.finding for caution in reasons.cautions(subject)],
        effects=[] if rare_outcome else list(comparisons.effects(subject)),
        analyses=analyses,
        values=subject.values if rewarded else None,
        thin=rewarded
        and subject.off_policy.effective_sample_size < max(THIN_EFFECTIVE_SAMPLE, len(data) / 20),
        recorded=breakdown.recorded_actions(data).mix(),
        chosen=breakdown.chosen_actions(subject),
        choices={key: breakdown.actions_in_use(audit) for key, audit in audits.items()},
        # Values get enough digits to show their intervals.
        scale=min(np.abs(ends).max(), 10 * np.ptp(ends, 1).max() or np.inf),
        direction=_direction(subject),
        # Doses get the digits of a move between two candidates.
        dose_scale=10 * data.schema.action_column.resolution,
        # A quantile of people's unfairness is given only if five people lie beyond it.
        median=shares.median() if len(shares) >= 2 * FEWEST else None,
        tenth=shares.quantile(0.9) if len(shares) >= 10 * FEWEST else None,
        groups=breakdown.Groups(data),
        value_for=breakdown.value_for,
        tree=_tree(subject),
        states=ranked_states(subject),
    )


def render_score(subject: ScoreResult, provenance: Provenance) -> str:
    """The page for the audit of a score."""
    scale = max(subject.spread, subject.shift.mean)
    return _render(
        "score.html",
        subject,
        provenance,
        scale=scale,
        of_care=False,
        dose_scale=0,
        recorded_score=subject._column,
        cuts=thresholds(subject),
    )
