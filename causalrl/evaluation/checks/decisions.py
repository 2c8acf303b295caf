"""Checks of the model just where a policy is sensitive to it, by asking the policy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl._runtime.slices import spans
from causalrl.constants.checks import (
    DECISION_SHARE_LIMIT,
    DECISION_STEP_SHARE_LIMIT,
    MIN_BLANKS_HEADROOM,
    MIN_BLANKS_LIMIT,
    MIN_CHECKED_PEOPLE,
    NEGLIGIBLE_BLANKS,
)
from causalrl.constants.work import (
    BLANKS_CHECK_DRAWS,
    BLANKS_CHECK_PEOPLE,
    REPLICATED_PEOPLE_AT_ONCE,
    STATE_REPLICATES,
)
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.step import Message, follow_up, to_decision
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.checks.check import (
    Check,
    CheckedSample,
    Effect,
    by_group,
    high_doses,
    informative,
    judge,
)
from causalrl.evaluation.checks.remedies import remedy
from causalrl.evaluation.logged import logged
from causalrl.evaluation.plan import Plan
from causalrl.model.model import Draws
from causalrl.model.nodes import Phase
from causalrl.policies.protocol import Policy, ask, gives_doses, labels_of
from causalrl.policies.visit import Visit, remembered


class _RecordedBaseline(Recorded):
    """Gives the recorded values of what comes before the states, and leaves those to be drawn."""

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        if messages[0].node.phase < Phase.STATE:
            super().before(worlds, messages)


def replicated_states(sample: CheckedSample) -> dict[str, np.ndarray]:
    """Each state as it was, and then drawn afresh from the real past: (1 + copy, person, step)."""
    data = sample.data
    copies = {
        state: sample.records.values[state].repeat(1 + STATE_REPLICATES, 1, 1).numpy()
        for state in data.schema.states
    }
    worlds = Worlds.of(sample.posterior_mean.take(np.zeros(STATE_REPLICATES, int)), data, 0)

    def draw_next() -> None:
        ahead = worlds.copy()
        layers = _RecordedBaseline(sample.records), FreshNoise(sample.rng)
        to_decision(ahead, layers, outcomes=False)
        for state, values in copies.items():
            values[1:, ahead.people, ahead.step] = ahead.real(state, np.nan)

    draw_next()
    for step in sample.retrace(worlds):
        if step + 1 < data.steps:
            draw_next()
    return copies


def replicated_decisions(
    policy: Policy, sample: CheckedSample, copies: dict[str, np.ndarray]
) -> Check:
    """A posterior predictive check (Gelman, Meng and Stern 1996) whose statistic is the decision.

    An effect is an answer's share on the real states less that on the `replicated_states`, in a
    group overall or at one step. The policy has its memory of the real past for all of them. Each
    replicate is one step from that past, so the errors of different steps are unrelated.
    """
    data = sample.data
    labels = labels_of(policy, data.schema)
    surplus = np.zeros((*data.present.shape, len(labels)))
    for batch in spans(len(data), REPLICATED_PEOPLE_AT_ONCE):
        memory = None
        for step, followed, kept in follow_up(data.lengths[batch]):
            people = batch.start + followed
            visit = Visit.recorded(data, people, step)
            memory = remembered(memory, kept)
            rows = np.tile(np.arange(len(people)), 1 + STATE_REPLICATES)
            many = visit.take(rows)
            states = {state: values[:, people, step].ravel() for state, values in copies.items()}
            many = replace(many, values={**many.values, **states})
            answered = ask(policy, many, remembered(memory, rows))[0]
            real, *replicated = np.split(answered, 1 + STATE_REPLICATES)
            surplus[people, step] = real - np.mean(replicated, 0)
            memory = ask(policy, visit, memory)[1]
    events = high_doses(data) if gives_doses(policy, data.schema) else informative(labels, "answer")
    surplus = surplus @ np.array([mask for mask, _ in events]).T
    effects = []
    person, steps = np.nonzero(data.attended)
    for group, rows in by_group(data, person):
        overall = surplus[person[rows], steps[rows]]
        strata = {f"at step {k}, ": overall[steps[rows] == k] for k in np.unique(steps[rows])}
        for when, stratum in ({"": overall} | strata).items():
            if len(stratum) < MIN_CHECKED_PEOPLE:
                continue
            errors = np.maximum(stratum.std(0), overall.std(0)) / np.sqrt(len(stratum))
            limit = DECISION_STEP_SHARE_LIMIT if when else DECISION_SHARE_LIMIT
            for k, (_, label) in enumerate(events):
                size = stratum[:, k].mean()
                effects.append(
                    Effect(
                        size,
                        errors[k],
                        limit,
                        f"{when}the share of {label} in the group {group!r} is "
                        f"{100 * abs(size):.1f} points {'higher' if size > 0 else 'lower'} on real "
                        f"records than on the model's (the limit is {100 * limit:g})",
                    )
                )
    advice = remedy(sample.model, data.schema.states, "bend or change shape there")
    return judge(
        "decisions", effects, f"The model is wrong where this policy decides. {advice}", rows=0
    )


def blanks(
    score: Policy, sample: CheckedSample, draws: Draws, tolerance: float | None, seed: int
) -> Check:
    """The check of how far a score's unfairness rises when blank states are filled in.

    A blank is blank in every world, so a score has less to be unfair with than it may have. The
    limit is what would take it past the tolerance or, failing that, half of its unfairness.
    """
    data = sample.data
    gaps = (sample.records.gaps(state)[data.attended] for state in draws.model.states)
    share = max(map(np.mean, gaps), default=0)
    if share <= NEGLIGIBLE_BLANKS:
        return Check("blanks", True, 0.0, 0.0, "Recorded visits have hardly a blank state.")
    most = allowance(BLANKS_CHECK_PEOPLE)
    if len(data) > most:
        shortcut(f"The check of blanks read {most:,} people.")
        # At random, since evenly spaced people could fall in step with a pattern in the ids.
        people = stream(seed, Stream.BLANKS_CHECK).permutation(len(data))[:most]
        data = data.take(np.sort(people))
    draws = draws.take(slice(allowance(BLANKS_CHECK_DRAWS)))
    # Under one plan, both passes meet the same imputations and the same noise.
    plan = Plan(seed, allowance(1), workers=1, progress=False)
    blank, filled = (
        logged([score], draws, data, plan, gaps=gaps)[0].unfairness for gaps in (True, False)
    )
    rise = filled - blank
    limit = max(blank.mean / 2, MIN_BLANKS_LIMIT)
    if tolerance is not None and blank.mean <= tolerance:
        limit = max(tolerance - blank.mean, MIN_BLANKS_HEADROOM)
    outcome = "passed"
    if rise.mean > limit:
        outcome = "failed"
    elif share > 0.5 and rise.mean + 1.645 * rise.draws.std() > limit:
        outcome = "too little data"
    finding = (
        f"A state is blank at {share:.0%} of the decisions. With the blanks filled in, unfairness "
        f"goes from {blank.mean:.1%} to {filled.mean:.1%} (the limit is a rise of "
        f"{100 * limit:.1f} points)."
    )
    advice = "Audit on records in which the states are known."
    return Check.of("blanks", outcome, max(rise.mean, 0), limit, finding, advice, vital=True)
