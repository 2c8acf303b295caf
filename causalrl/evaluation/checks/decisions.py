"""Checks of the model just where a policy is sensitive to it, by asking the policy."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from causalrl._runtime.parallel import spans
from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.checks import FEWEST
from causalrl.data import Trajectories
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.step import Message, follow_up, run, to_decision
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.checks.check import Check, Effect, Outcome, judge, too_few
from causalrl.evaluation.plan import distances, piece
from causalrl.inference.latent.imputation import retrace
from causalrl.model.model import Draws
from causalrl.model.nodes import Phase
from causalrl.model.records import Records
from causalrl.policies.protocol import Policy, ask, labels_of, replays
from causalrl.policies.runner import PolicyRunner
from causalrl.policies.visit import Memory, Visit, remembered

_REPLICATES, _AT_ONCE = 4, 2000
_FEW_BLANKS, _DRAWS, _PEOPLE = 0.02, 10, 200


class _Baseline(Recorded):
    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        if messages[0].node.phase < Phase.STATE:
            super().before(worlds, messages)


def replicates(centre: Draws, records: Records, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Each state as it was, and then drawn afresh from the real past: (copy, person, step)."""
    data, draws = records.data, centre.take(np.zeros(_REPLICATES, int))
    found = {s: records.values[s].repeat(1 + _REPLICATES, 1, 1).numpy() for s in data.schema.states}

    def draw_next(worlds: Worlds) -> None:
        ahead = copy.copy(worlds)
        to_decision(ahead, [_Baseline(records), FreshNoise(rng)], outcomes=False)
        for state, values in found.items():
            values[1:, ahead.people, ahead.step] = ahead.real(state, np.nan)

    draw_next(worlds := Worlds.of(draws, data, 0))
    for step in run(worlds, [Recorded(records), FreshNoise(rng)], data.lengths, outcomes=False):
        if step + 1 < data.steps:
            draw_next(worlds)
    return found


def _surplus(policy: Policy, data: Trajectories, copies: dict[str, np.ndarray]) -> np.ndarray:
    """The policy's probabilities on the real states less those on their replicates."""
    found, count = (
        np.zeros((*data.present.shape, len(labels_of(policy, data.schema)))),
        1 + _REPLICATES,
    )
    memory: Memory = None
    for step, people, kept in follow_up(data.lengths):
        visit, memory = Visit.recorded(data, people, step), remembered(memory, kept)
        rows = np.tile(np.arange(len(people)), count)
        many = visit.take(rows)
        many = replace(
            many,
            values={**many.values, **{s: x[:, people, step].ravel() for s, x in copies.items()}},
        )
        probabilities = ask(policy, many, remembered(memory, rows))[0].reshape(
            count, len(people), -1
        )
        found[people, step] = probabilities[0] - probabilities[1:].mean(0)
        memory = ask(policy, visit, memory)[1]
    return found


def _shares(surplus: np.ndarray, data: Trajectories, labels: tuple) -> Iterator[Effect]:
    person, step = np.nonzero(data.attended)
    rows, schema = surplus[data.attended], data.schema
    for group in np.unique(data.world[person]):
        own = data.world[person] == group
        cells = {"": (own, 0.03)}
        cells |= {f"at step {k}, ": (own & (step == k), 0.1) for k in np.unique(step[own])}
        for when, (cell, limit) in cells.items():
            if (count := cell.sum()) < FEWEST:
                continue
            errors = np.maximum(rows[cell].std(0), rows[own].std(0)) / np.sqrt(count)
            # With two actions, one's share says all.
            for k in range(len(labels))[len(labels) == 2 :]:
                size = rows[cell, k].mean()
                words = (
                    f"{when}the share of the answer {labels[k]!r} in the group "
                    f"{schema.world_names[group]!r} is {100 * abs(size):.1f} points "
                    f"{'higher' if size > 0 else 'lower'} on real records than on the model's (the "
                    f"limit is {100 * limit:g})"
                )
                yield size, errors[k], limit, words


def replicated_decisions(
    policy: Policy, data: Trajectories, copies: dict[str, np.ndarray]
) -> Check:
    """A posterior predictive check (Gelman, Meng and Stern 1996) whose statistic is the decision.

    Each replicate is one step from the real past, so the errors of different steps are unrelated.
    """
    parts = [
        _surplus(policy, data.take(who), {state: x[:, who] for state, x in copies.items()})
        for who in spans(len(data), _AT_ONCE)
    ]
    labels = labels_of(policy, data.schema)
    effects = list(_shares(np.concatenate(parts), data, labels)) or too_few(0)
    advice = (
        "The model is wrong where this policy decides. Let the mechanisms of the states that it "
        "reads bend or change shape there."
    )
    return judge("decisions", effects, advice)


def _with_and_without(
    policy: Policy, draws: Draws, data: Trajectories, rng: np.random.Generator
) -> np.ndarray:
    """Unfairness with the records' blanks, and with them filled in: (2, draw)."""
    worlds, sums = Worlds.of(draws, data), np.zeros(())
    asked = PolicyRunner([policy], data), PolicyRunner([policy], data, gaps=False)
    layers = retrace(draws, data, rng)
    for step in run(worlds, layers, data.lengths.clip(max=data.horizon), outcomes=False):
        counted = data.attended[worlds.people, step] * 1.0
        sums = sums + np.stack(
            [distances(x.everywhere(worlds)[0]).numpy() @ counted for x in asked]
        )
    return sums.max(-1) / max(data.attended.sum(), 1)


def blanks(
    policy: Policy,
    draws: Draws,
    records: Records,
    tolerance: float | None,
    rng: np.random.Generator,
) -> Check:
    """A blank is blank in every world, so a score has less to be unfair with than it may have."""
    model, data = draws.model, records.data
    share = max(records.gaps(state)[data.attended].mean() for state in model.states)
    if share <= _FEW_BLANKS:
        return Check.of("blanks", "passed", 0.0, 0.0, "Recorded visits have hardly a blank state.")
    if len(data) > (most := allowance(_PEOPLE)):
        shortcut(f"The check of blanks read {most:,} people.")
        data = data.take(np.sort(rng.permutation(len(data))[:most]))
    draws = draws.take(slice(allowance(_DRAWS)))
    size = piece(model, replays(policy), data.schema.worlds) // len(data)
    parts = [_with_and_without(policy, draws.take(x), data, rng) for x in spans(len(draws), size)]
    logged, filled = np.concatenate(parts, 1)
    limit, hidden = max(logged.mean() / 2, 0.02), filled - logged
    if tolerance is not None and logged.mean() <= tolerance:
        limit = max(tolerance - logged.mean(), 0.01)
    outcome: Outcome = "failed" if hidden.mean() > limit else "passed"
    if outcome == "passed" and share > 0.5 and hidden.mean() + 1.645 * hidden.std() > limit:
        outcome = "too little data"
    finding = (
        f"A state is blank at {share:.0%} of the decisions. With the blanks filled in, unfairness "
        f"goes from {logged.mean():.1%} to {filled.mean():.1%} (the limit is a rise of "
        f"{100 * limit:.1f} points)."
    )
    advice = "Audit on records in which the states are known."
    return Check.of("blanks", outcome, max(hidden.mean(), 0), limit, finding, advice, vital=True)
