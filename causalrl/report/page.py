"""The audit report: one HTML page that needs no network and no scripts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import resources
from itertools import count
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from causalrl._runtime.parallel import one_thread
from causalrl.auditing.findings import (
    CLEAR,
    PolicyAudit,
    care_first,
    has_rewards,
    is_care,
    subject_of,
)
from causalrl.auditing.result import AuditResult
from causalrl.auditing.scores import ScoreResult
from causalrl.auditing.sensitivity import Sensitivity
from causalrl.auditing.story import story_column
from causalrl.data import Trajectories
from causalrl.data.limits import FEWEST
from causalrl.errors import CausalRLError, DataError, listing
from causalrl.model.model import Model
from causalrl.policies.tree import Tree
from causalrl.report import breakdown, disclosure, plots, svg, words
from causalrl.report.discretion import Discretion
from causalrl.report.plots import canvas, cohort
from causalrl.report.plots.behaviour import responses
from causalrl.report.plots.person import Story
from causalrl.report.plots.unfairness import thresholds
from causalrl.training.imitation import tree_of
from causalrl.training.tree_growth import readable

_FILTERS = ("points", "percent", "share", "exact", "chance", "number", "cell", "tally", "describe")
_MOST_PLOTS, _MOST_ROWS = 6, 60
"""The most plots of one kind, and the longest table, that the page holds."""

Provenance = Callable[[], dict[str, Any]]
"""Asked for last, so that it lists the shortcuts of what the page itself computes."""


def _environment() -> jinja2.Environment:
    folder = resources.files("causalrl.report") / "templates"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (folder / name).read_text(encoding="utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {name: getattr(words, name) for name in _FILTERS} | {"listing": listing}
    return environment


def _person(subject: PolicyAudit, wanted: Any) -> dict[str, Any] | None:
    """The one with this id or, for True, the most affected."""
    if wanted is None or wanted is False:
        return None
    people = subject.by_person
    id = people.index[0] if wanted is True else wanted
    story, first = Story.of(subject, id), people.loc[[id]].iloc[0]
    schema = story.schema
    other = schema.world_names.index(first["world"])
    states, chances = (
        [story.column(story_column(state)) for state in schema.states],
        story.probabilities,
    )
    rows = [
        {
            "time": time,
            "world": schema.world_names[world],
            "real": world == story.own,
            "states": [column[step].tolist()[world] for column in states],
            "chances": list(zip(schema.actions, chances[step, world], strict=True)),
            "logged": story.column("logged action")[step].tolist()[world],
        }
        for step, time in enumerate(story.times[:_MOST_ROWS])
        for world in (story.own, other)
    ]
    return {
        "id": id,
        "extreme": wanted is True,
        "group": schema.world_names[story.own],
        "world": schema.world_names[other],
        "unfairness": first["unfairness"],
        "steps": len(story.times),
        "story": story,
        "rows": rows,
    }


def _direction(subject: PolicyAudit) -> dict[str, Any] | None:
    """The action whose share differs most between two worlds, of those that clearly differ."""
    schema, table = subject.context.data.schema, subject.by_action
    shares = table["share"].to_numpy().reshape(schema.worlds, -1)
    clear = ((table["lower"] > 0) | (table["upper"] < 0)).to_numpy().reshape(shares.shape).any(0)
    gaps = np.ptp(shares, 0) * clear
    action = gaps.argmax()
    column = shares[:, action]
    if gaps[action] < 0.001:
        return None
    return {
        "action": schema.actions[action],
        "most": (schema.world_names[column.argmax()], column.max()),
        "least": (schema.world_names[column.argmin()], column.min()),
    }


def _groups(subject: PolicyAudit, chosen: breakdown.Breakdown) -> list[dict[str, Any]]:
    data = subject.context.data
    mixes = chosen.mixes(data.schema.actions)[1:]
    return [
        {
            "name": group.name,
            "people": group.people,
            "value": subject.value and breakdown.value_for(subject, group),
            "shares": mix if shares.any() else None,
        }
        for group, mix, shares in zip(
            breakdown.groups_of(data), mixes, chosen.shares[1:], strict=True
        )
    ]


def _missing(data: Trajectories) -> dict[str, str]:
    """The shares of states and of rewards that are missing, unless only a few people's are."""
    blank = np.isnan(data.rewards)
    rewards = np.c_[(data.attended & ~blank).sum(1), (data.attended & blank).sum(1)]
    found = {}
    for name, amounts in {"states": cohort.blank_states(data), "rewards": rewards}.items():
        share = amounts[:, 1].sum() / max(amounts.sum(), 1)
        if len(disclosure.pools(amounts)) == 2:
            found[name] = words.share(share)
        else:
            found[name] = "hardly any" if share < 0.5 else "nearly all"
    return found


def _has_rare_outcome(data: Trajectories) -> bool:
    """Whether the mean of the recorded rewards would give a count of a few people."""
    return disclosure.few((disclosure.unusual(data.rewards) | data.ends).any(1).sum())


def _spread(subject: PolicyAudit) -> dict[str, float | None]:
    """Quantiles of people's unfairness, each only if five people lie beyond it."""
    shares = subject.by_person["unfairness"].dropna()
    return {
        "median": shares.median() if len(shares) >= 2 * FEWEST else None,
        "tenth": shares.quantile(0.9) if len(shares) >= 10 * FEWEST else None,
    }


def _mechanisms(model: Model) -> list[dict[str, Any]]:
    rows = []
    for equation in model.stated:
        name = equation.name
        node = model.nodes[equation.node]
        family = equation.mechanism.family
        when = ", as recorded" * (node.name == model.schema.action)
        if name != node.slots[0].name or node.slots[0].when is not None:
            steps = [k for k, slot in enumerate(node.schedule) if slot and slot.name == name]
            onward = " and later" * (steps[-1] == len(node.schedule) - 1)
            first = steps == [0] and not onward
            when += (
                ", first step"
                if first
                else f", step{'s' * (len(steps) > 1)} {listing(steps)}{onward}"
            )
        rows.append(
            {
                "node": node.name,
                "when": when,
                "family": "the model's own" if family == "own" else family,
                "form": equation.form,
                "chosen": not equation.declared and node.kind == "recorded",
            }
        )
    kinds = {
        f"{x.kind}(…)" if x.source and x.stage is None else name: model.equations[name].form
        for name, x in model.summaries.items()
    }
    common = {"when": "", "family": "history", "chosen": False}
    return rows + [{"node": name, "form": form, **common} for name, form in kinds.items()]


def _checked_nodes(subject: AuditResult) -> list[str]:
    """The nodes whose predictions were checked, the furthest off first."""
    table = subject.predictions.query("people >= 10")
    if table.empty:
        return []
    excess = ((table["observed"] - table["predicted"]).abs() - 3 * table["error"]) / table["sd"]
    worst = excess.groupby(table["node"]).max()
    return worst.sort_values(ascending=False, kind="stable").index.tolist()


def _trouble_sharing(subject: AuditResult) -> str | None:
    """Why the page shows no `by_variable`. A policy or a model may refuse a mixed history."""
    if not subject._logged.pairs.any():
        return "Nothing changes between worlds, so there is nothing to share among the variables."
    try:
        subject.by_variable  # noqa: B018
    except Exception as error:  # Whatever a user's function raises. Its words may name people.
        return (
            f"It could not be shared among the variables: a history that mixes two worlds raised "
            f"{type(error).__name__}. Ask for by_variable to see why."
        )
    return None


def _tree(subject: PolicyAudit) -> Tree:
    if isinstance(subject.policy, Tree):
        return subject.policy
    with one_thread():
        given = subject.policy, subject._chosen, subject.context.data, 3
        try:
            return tree_of(*given)
        except DataError:  # The policy's own model does not suit these data, so describe them.
            return tree_of(*given, readable(subject.context.data.schema))


def _published(provenance: dict[str, Any], data: Trajectories) -> dict[str, Any]:
    """The count of decisions would tell that a few people left, and so may the default horizon."""
    found = {key: x for key, x in provenance.items() if key != "decisions"}
    if found.get("horizon") == data.horizon > cohort.longest(data):
        found["horizon"] = "the longest follow-up"
    return found


def _render(template: str, subject: AuditResult, provenance: Provenance, **more: Any) -> str:
    context, model, numbers = subject.context, subject.context.fit.draws.model, count(1)
    data = context.data
    if len(data) < FEWEST:
        raise DataError(
            f"A report on fewer than {FEWEST} people would show their records. Audit more people, "
            "or print the result."
        )

    def plot(draw: Callable[..., Any], description: str, *given: Any, **options: Any) -> Markup:
        return svg.inline(partial(draw, *given, **options), f"p{next(numbers)}", description)

    page = _environment().get_template(template)
    return page.render(
        subject=subject,
        context=context,
        schema=data.schema,
        model=model,
        unshared=_trouble_sharing(subject),
        provenance=_published(provenance(), data),
        people=len(data),
        fewest=FEWEST,
        discretion=Discretion(data),
        longest=cohort.longest(data),
        missing=_missing(data),
        some_left=(data.decisions.sum(1) < data.horizon).sum() >= FEWEST,
        failed=[check for check in subject.checks if check.outcome == "failed"],
        untold=[check for check in subject.checks if check.outcome == "too little data"],
        pairs=subject.by_pair.sort_values("mean", ascending=False, kind="stable"),
        nodes=_checked_nodes(subject),
        mechanisms=_mechanisms(model),
        cohort=cohort,
        plot=plot,
        plots=plots,
        words=words,
        most_plots=_MOST_PLOTS,
        most_rows=_MOST_ROWS,
        **more,
    )


def render(
    audits: Mapping[str, PolicyAudit],
    provenance: Provenance,
    sensitivity: Sequence[Sensitivity],
    person: Any,
    why_no_care: str | None,
) -> str:
    """The page for the subject of `audits`, with the others for comparison."""
    analyses = [sensitivity] if isinstance(sensitivity, Sensitivity) else list(sensitivity)
    if not all(isinstance(analysis, Sensitivity) for analysis in analyses):
        raise CausalRLError(
            "sensitivity takes a list of analyses, such as [audit.noise_sensitivity()]."
        )
    subject, care = canvas.one(audits), next(filter(is_care, audits.values()), None)
    data = subject.context.data
    if rare := _has_rare_outcome(data):
        analyses = [analysis for analysis in analyses if analysis.kind != "confounding"]
    own = breakdown.chosen_actions(subject)
    values = subject.values if has_rewards(subject) else None
    thin = values is not None and subject.off_policy.effective_sample_size < max(30, len(data) / 20)
    ends = np.array([one.value.interval() for one in audits.values() if one.value] or [(0, 1)])
    # Values get enough digits to show their intervals.
    scale = min(np.abs(ends).max(), 10 * np.ptp(ends, 1).max() or np.inf)
    return _render(
        "page.html",
        subject,
        provenance,
        person=_person(subject, person),
        audits=care_first(audits),
        name=subject_of(audits),
        care=care,
        why_no_care=why_no_care,
        rare_outcome=rare,
        care_unshared=care and _trouble_sharing(care),
        clear=CLEAR,
        cautions=subject._cautions,
        analyses=analyses,
        values=values,
        thin=thin,
        recorded=breakdown.recorded_actions(data, weighted=True).mixes(data.schema.actions)[0],
        choices={name: breakdown.actions_in_use(one) for name, one in audits.items()},
        parity=breakdown.parity(own),
        scale=scale,
        direction=_direction(subject),
        spread=_spread(subject),
        groups=_groups(subject, own),
        tree=_tree(subject),
        states=sorted(data.schema.states, key=lambda name: -responses(subject, name).max()),
    )


def render_score(subject: ScoreResult, provenance: Provenance) -> str:
    scale = max(subject.spread, subject.shift.mean)
    return _render("score.html", subject, provenance, scale=scale, cuts=thresholds(subject))
