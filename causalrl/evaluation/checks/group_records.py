"""The check that each world gives its own group's recorded course.

A lasting gap is a small part of each step's residual, so a check of single rows misses it. This
one adds up each person's residuals, and compares the groups' sums. A default mechanism is held to
much the same moments when it is fitted, so the check matters for the user's own, and for new data.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from causalrl.constants.checks import FEWEST
from causalrl.data import Column
from causalrl.evaluation.checks.check import (
    Check,
    CheckedSample,
    Effect,
    by_group,
    critical_value,
    judge,
    sentence,
)
from causalrl.mechanisms.regression.balance import NormalScores
from causalrl.model.model import Draws
from causalrl.model.nodes import Phase

GROUP_GAP_LIMIT = 0.05  #: check
"""The limit on the gap between a group's summed residuals and the others', in their SDs."""

GROUP_GAP_MIN_SPREAD = 0.1  #: check
"""The least SD of the summed residuals, in SDs of the node. Only a node with no noise has less."""

GROUP_GAP_NOISE_PAIRS = 6  #: work
"""The antithetic pairs of replicates that give each row's expected normal score."""

GROUP_GAP_DRAWS = 12  #: work
"""The draws that show how far the posterior's doubt moves a gap in the groups' residuals."""

GROUP_GAP_LABELS = 4  #: work
"""The commonest labels of a node, or actions, for which the groups' residuals are compared."""

_NAME = "group records"


def _residuals(sample: CheckedSample, draws: Draws, node: str) -> dict[str, np.ndarray]:
    """The residuals of a node's normal scores, or of each of its commonest labels, by their words.

    They are (1 + draw, person, step): at the posterior mean, and then under each of the `draws`.
    """
    records = sample.records
    latent = node in sample.model.traits
    recorded = records.values[node][0].numpy() if latent else sample.data.known[node]
    recorded = recorded[~np.isnan(recorded)]
    values, counts = np.unique(recorded, return_counts=True)
    if len(values) < 2:
        return {}
    candidates = sample.model.stated if latent else sample.equations
    equations = [equation for equation in candidates if equation.node == node]
    scores = {repr(node): NormalScores.of(recorded)}
    if not all(equation.rule.ordered for equation in equations):
        labels = sample.data.schema.columns.get(node, Column(node)).decode(values).tolist()
        scores = {
            f"how often {node!r} is {labels[k]!r}": NormalScores(
                values, 2.0 * (values == values[k])
            )
            for k in np.argsort(-counts)[:GROUP_GAP_LABELS]
        }
    tables = {words: np.zeros((1 + len(draws), *sample.data.present.shape)) for words in scores}
    for equation in equations:
        cells = records.cells(equation) if latent else records.observed(equation)
        if not len(cells[0]):
            continue
        noise = sample.noise(equation, cells, GROUP_GAP_NOISE_PAIRS)
        copies = sample.replay(equation, cells, np.concatenate([noise, -noise]))
        drawn = replace(sample, centre=draws).replay(equation, cells, noise[:1])
        for words, score in scores.items():
            central = score(sample.values(equation, cells)) - score(copies).mean(0)
            tables[words][:, *cells] = central
            tables[words][1:, *cells] += score(copies[0]) - score(drawn)
    return tables


def _contrasts(sample: CheckedSample, node: str) -> Iterator[tuple[str, np.ndarray | float]]:
    """Weights on the (person, step) residuals, with their words: for a gap that lasts, one that
    grows, and one under each action."""
    yield "", 1.0
    data = sample.data
    phase = sample.model.nodes[node].phase
    if phase == Phase.BASELINE:
        return
    steps = np.nonzero(data.followed)[1]
    if steps.any():
        yield "the trend of ", (np.arange(data.steps) - steps.mean()) / steps.std()
    if data.schema.action:
        taken = data.taken
        if phase == Phase.STATE:
            taken = np.c_[np.full(len(data), np.nan), taken[:, :-1]]
        known = ~np.isnan(taken)
        counts = np.bincount(taken[known].astype(int))
        for k in np.argsort(-counts)[1 : min(np.count_nonzero(counts), GROUP_GAP_LABELS)]:
            words = f"the effect of the action {data.schema.actions[k]!r} on "
            yield words, 2 * known * ((taken == k) - counts[k] / counts.sum())


def _gaps(sample: CheckedSample, sums: np.ndarray, what: str) -> Iterator[Effect]:
    """Each group's mean of people's `sums`, (1 + draw, person), less the others' mean."""
    sums = sums / max(sums[0].std(), GROUP_GAP_MIN_SPREAD)
    groups = by_group(sample.data)
    for group, members in groups[: 1 if len(groups) == 2 else None]:
        own = sums.T[members]
        rest = sums.T[~members]
        if min(len(own), len(rest)) < FEWEST:
            continue
        gap, *by_draw = own.mean(0) - rest.mean(0)
        sampling = sum(max(side[:, 0].var(), 1) / len(side) for side in (own, rest))
        words = (
            f"in the group {group!r}, {what} is {abs(gap):.2f} standard deviations "
            f"{'above' if gap > 0 else 'below'} the model's, against the others (the limit is "
            f"{GROUP_GAP_LIMIT:g})"
        )
        yield Effect(gap, np.sqrt(sampling + np.var(by_draw)), GROUP_GAP_LIMIT, words)


def group_records(sample: CheckedSample, draws: Draws) -> Check:
    """The check of the groups' summed residuals, allowing for the doubt in the posterior's `draws`.

    Any gap that the model lacks is unfairness that the audit cannot see. So, unlike under `judge`,
    a miss fails if it is over the limit and is more than chance, however near the limit it may be.
    """
    draws = draws.take(np.arange(GROUP_GAP_DRAWS) * len(draws) // GROUP_GAP_DRAWS)
    # A latent trait would absorb a lasting gap that the model lacks, so it is checked too.
    nodes = dict.fromkeys([*(equation.node for equation in sample.equations), *sample.model.traits])
    effects: list[Effect] = []
    for node in nodes:
        for what, residuals in _residuals(sample, draws, node).items():
            for aspect, weights in _contrasts(sample, node):
                effects += _gaps(sample, (residuals * weights).sum(2), aspect + what)
    advice = (
        "The model misses a difference between the groups. Let that variable's mechanism read "
        "the group, under a wide prior, or use the default mechanism for it."
    )
    if not effects:
        return judge(_NAME, effects, advice)
    over = [effect for effect in effects if abs(effect.size) > effect.limit]
    size, error, limit, words = max(over or effects, key=lambda x: abs(x.size) / x.error)
    if over and abs(size) > critical_value(2 * len(effects)) * error:
        return Check.of(_NAME, "failed", size, limit, sentence(words), advice)
    if over:
        words += ", which chance explains"
    return Check.of(_NAME, "passed", size, limit, f"At worst, {words}.")
