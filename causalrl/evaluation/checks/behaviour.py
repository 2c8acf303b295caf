"""Checks that involve the behaviour policy: its model's fit, and another policy's overlap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from causalrl.constants.checks import (
    MIN_CHECKED_PEOPLE,
    RECORDED_SHARE_LIMIT,
    RECORDED_STRATUM_ERRORS,
    RECORDED_STRATUM_SHARE_LIMIT,
    UNSUPPORTED_PROPENSITY,
    UNSUPPORTED_SHARE_LIMIT,
    VIOLATING_SHARE_LIMIT,
)
from causalrl.data.conditions import holds
from causalrl.evaluation.checks.check import (
    Check,
    Decisions,
    Effect,
    by_group,
    high_doses,
    informative,
    judge,
)
from causalrl.evaluation.checks.remedies import remedy
from causalrl.evaluation.off_policy.estimators import unrecorded_doses
from causalrl.inference.diagnostics import problems
from causalrl.inference.fit import Fit
from causalrl.policies.protocol import Policy
from causalrl.qlearning.positivity import PositivityViolation, decisions_of

Strata = Iterator[tuple[str, np.ndarray]]
"""Masks of the decisions, each with the words that say which they are."""


def _split(words: str, values: np.ndarray, labels: tuple | None) -> Strata:
    """The decisions at each of a column's labels, or in each third of its numbers."""
    known = values[~np.isnan(values)]
    if labels:
        for code in np.unique(known):
            yield f" where {words} {labels[int(code)]!r}", values == code
    elif len(known):
        low, high = np.quantile(known, [1 / 3, 2 / 3])
        yield f" where {words} low", values <= low
        yield f" where {words} high", values > high
        yield f" where {words} middling", (values > low) & (values <= high)


def _kinds(decisions: Decisions) -> Strata:
    """Kinds of decision, by what the behaviour policy may have responded to."""
    schema = decisions.data.schema
    values = decisions.data.values
    for name in (*schema.covariates, *schema.states):
        yield from _split(f"{name!r} was", decisions.column(name), schema.columns[name].levels)
    for name in schema.graded:  # Care often turns at an age, more sharply than a curve can.
        numbers = decisions.column(name)
        tenths = np.searchsorted(np.quantile(numbers, np.arange(1, 10) / 10), numbers)
        for tenth in np.unique(tenths):
            yield f" where {name!r} was in its decile {tenth + 1}", tenths == tenth
    for name in (*schema.states, str(schema.action)):
        before = decisions.previous(values[name], np.nan)
        yield from _split(f"{name!r} had last been", before, schema.columns[name].levels)
    yield from _split("the step's number was", decisions.step, None)


def _calibration(decisions: Decisions) -> Iterator[Effect]:
    """Each action's recorded share less its mean probability, by group and kind of decision."""
    data = decisions.data
    events = high_doses(data) if data.schema.dosed else informative(data.schema.actions, "action")
    masks = np.array([mask for mask, _ in events]).T
    expected = decisions.chosen @ masks
    residuals = decisions.recorded @ masks - expected
    variances = (expected * (1 - expected)).clip(min=0.01)
    # Where a state is blank the probabilities are for a guess at it, and the decider saw more.
    whole = decisions.recorded.any(1)
    for name in data.schema.states:
        whole &= ~(np.isnan(data.values[name]) & data.exists(name))[decisions.cells]
    for name in data.schema.incomplete:
        whole &= ~np.isnan(decisions.column(name))
    groups = [(f" in the group {name!r}", rows) for name, rows in by_group(data, decisions.person)]
    strata = product([("", whole), *_kinds(decisions)], [("", whole), *groups])
    for (where, kind), (who, members) in strata:
        rows = np.flatnonzero(kind & members & whole)
        if len(rows) < MIN_CHECKED_PEOPLE:
            continue
        shares = decisions.weights[rows] / decisions.weights[rows].sum()
        limit = RECORDED_STRATUM_SHARE_LIMIT if where else RECORDED_SHARE_LIMIT
        for k, (_, action) in enumerate(events):
            size = shares @ residuals[rows, k]
            error = np.sqrt(shares**2 @ variances[rows, k])
            if where and RECORDED_STRATUM_ERRORS * error > max(limit, abs(size)):
                continue
            yield Effect(
                size,
                error,
                limit,
                f"the share of {action}{who}{where} is "
                f"{100 * abs(size):.1f} points {'higher' if size > 0 else 'lower'} "
                f"than the model of the care expects (the limit is {100 * limit:g})",
            )


def recorded_actions(fit: Fit, decisions: Decisions) -> Check:
    """The check that the action's mechanism, whose `decisions` these are, gives the recorded
    actions, and that its own fit raised no problem."""
    model = fit.posterior_mean.model
    advice = "The care responded to something that its mechanism misses, so its unfairness may be "
    advice += f"wrong. {remedy(model, [str(model.schema.action)], 'respond to that')}"
    check = judge("recorded actions", _calibration(decisions), advice, rows=0)
    for equation in model.behaviour:
        figures = {} if equation.declared else fit.diagnostics.get(equation.name, {})
        raised = problems("the logged care", figures, len(fit.draws))
        if raised:
            return replace(check, passed=False, outcome="failed", finding=" ".join(raised))
    return check


def overlap(
    policy: Policy,
    decisions: Decisions,
    propensities: np.ndarray,
    violations: Sequence[PositivityViolation],
) -> Check:
    """The check of positivity: how much of a policy's choice goes to actions that the behaviour
    policy all but never took. The latter's `propensities` are (person, step, action).

    A decision counts by the probability that the policy took the action before it, as a policy
    that always treats never meets someone who went untreated at the last step.
    """
    data = decisions.data
    chosen = decisions.chosen
    agreed = np.ones(data.present.shape)
    recorded = decisions.recorded
    agreed[decisions.cells] = np.where(recorded.any(1), (chosen * recorded).sum(1), 1)
    weights = decisions.previous(agreed, 1) * decisions.weights
    known = decisions_of(data, (decisions.person, decisions.step))
    effects = []
    for violation in violations:
        stray = chosen[:, violation.action] * holds(violation.condition, known)
        share = np.average(stray, weights=weights)
        words = (
            f"{violation.words}, and {share:.1%} of the policy's choices are to do just that (the "
            f"limit is {VIOLATING_SHARE_LIMIT:.0%})"
        )
        error = np.sqrt(share * (1 - share) / len(data))
        effects.append(Effect(share, error, VIOLATING_SHARE_LIMIT, words))
    rare = propensities[decisions.cells] < min(UNSUPPORTED_PROPENSITY, 0.2 / chosen.shape[1])
    stray = (chosen * rare).sum(1)
    if data.schema.dosed:
        stray = np.maximum(stray, unrecorded_doses(policy, data)[decisions.cells[data.attended]])
    for group in np.unique(decisions.group):
        share = np.average(stray, weights=weights * (decisions.group == group))
        words = (
            f"{share:.1%} of the policy's choices for the group {data.schema.world_names[group]!r} "
            f"were hardly ever made in such states (the limit is {UNSUPPORTED_SHARE_LIMIT:.0%})"
        )
        error = np.sqrt(share * (1 - share) / np.sum(data.world == group))
        effects.append(Effect(share, error, UNSUPPORTED_SHARE_LIMIT, words))
    advice = "What those actions do is a guess. Restrict the policy, or log more varied care."
    return judge("overlap", effects, advice)
