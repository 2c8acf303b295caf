"""Checks that the model reproduces each group's records, and that the data and the fit suffice.

`group_means` holds each step's mean against its prediction. A lasting gap is a small part of each
step's residual, so that misses it: `group_records` adds up each person's residuals, and compares
the groups' sums. A default mechanism is held to much the same moments when it is fitted, so the
latter matters for the user's own, and for new data.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

import numpy as np
import pandas as pd

from causalrl.constants.checks import (
    EXTRAPOLATION_LIMIT,
    EXTRAPOLATION_SLACK,
    GROUP_GAP_LIMIT,
    GROUP_GAP_MIN_SPREAD,
    MIN_CHECKED_PEOPLE,
    PREDICTION_LIMIT,
)
from causalrl.constants.work import (
    GROUP_GAP_DRAWS,
    GROUP_GAP_LABELS,
    GROUP_GAP_NOISE_PAIRS,
    PREDICTION_REPLICATES,
)
from causalrl.data import Trajectories
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.checks.check import (
    Check,
    CheckedSample,
    Effect,
    by_group,
    critical_value,
    judge,
    sentence,
)
from causalrl.evaluation.checks.remedies import advised, remedy
from causalrl.inference.fit import Fit
from causalrl.mechanisms.regression.balance import NormalScores
from causalrl.model.model import Draws, Model
from causalrl.model.nodes import Phase

_READ_THE_GROUP = "read the group, under a wide prior"
_COLUMNS = ["node", "group", "step", "people", "observed", "predicted", "error", "sd"]


def prediction_table(sample: CheckedSample) -> pd.DataFrame:
    """Each node's mean by group and step, beside the model's prediction from the step before.

    `error` is the standard error of their difference, and `sd` the node's recorded SD.
    """
    data = sample.data
    rows: list[tuple] = []
    for equation in sample.equations:
        person, step = cells = sample.records.observed(equation)
        if not len(person):
            continue
        values = sample.values(equation, cells)
        copies = sample.replay(
            equation, cells, sample.noise(equation, cells, PREDICTION_REPLICATES)
        )
        keys, stratum, count = np.unique(
            data.world[person] * data.steps + step, return_inverse=True, return_counts=True
        )
        observed, predicted, variance = (
            np.bincount(stratum, x) / count for x in (values, copies.mean(0), copies.var(0, ddof=1))
        )
        rows += zip(
            repeat(equation.node),
            [data.schema.world_names[group] for group in keys // data.steps],
            keys % data.steps,
            count,
            observed,
            predicted,
            np.sqrt(variance / count * (1 + 1 / PREDICTION_REPLICATES)),
            repeat(values.std() or 1.0),
        )
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return table.sort_values(["node", "step"], kind="stable", ignore_index=True)


def group_means(table: pd.DataFrame, model: Model, name: str = "predictions") -> Check:
    """The check of a `prediction_table`."""
    effects = []
    for row in table[table.people >= MIN_CHECKED_PEOPLE].itertuples():
        size = (row.observed - row.predicted) / row.sd
        effects.append(
            Effect(
                size,
                row.error / row.sd,
                PREDICTION_LIMIT,
                f"the mean of {row.node!r} in the group {row.group!r} at step {row.step} is "
                f"{abs(size):.2f} standard deviations {'above' if size > 0 else 'below'} the "
                f"model's prediction (the limit is {PREDICTION_LIMIT:g})",
                remedy(model, [row.node], "depend on time, or on the group in another way"),
            )
        )
    # With rows=0, having no effects means too little data, and not nothing to check.
    return judge(name, effects, "", rows=0)


def subgroup_means(sample: CheckedSample) -> Check:
    """The check of predictions on a subgroup alone, for all that follows people's first row."""
    table = prediction_table(sample)
    later = (table.step > 0) | table.node.isin(sample.model.outcomes)
    return group_means(table[later], sample.model, "subgroup predictions")


def _residuals(sample: CheckedSample, draws: Draws, node: str) -> dict[str, np.ndarray]:
    """The residuals of a node's normal scores, or of each of its commonest labels, by their words.

    They are (1 + draw, person, step): at the posterior mean, and then under each of the `draws`.
    """
    records = sample.records
    latent = node in sample.model.latent
    recorded = records.values[node][0].numpy() if latent else sample.data.known[node]
    recorded = recorded[~np.isnan(recorded)]
    values, counts = np.unique(recorded, return_counts=True)
    if len(values) < 2:
        return {}
    candidates = sample.model.stated if latent else sample.equations
    equations = [equation for equation in candidates if equation.node == node]
    scores = {repr(node): NormalScores.of(recorded)}
    if not all(equation.rule.ordered for equation in equations):
        labels = sample.data.schema.column(node).decode(values).tolist()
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
        drawn = replace(sample, posterior_mean=draws).replay(equation, cells, noise[:1])
        for words, score in scores.items():
            central = score(sample.values(equation, cells)) - score(copies).mean(0)
            tables[words][:, *cells] = central
            tables[words][1:, *cells] += score(copies[0]) - score(drawn)
    return tables


def _contrasts(sample: CheckedSample, node: str) -> Iterator[tuple[str, np.ndarray | float]]:
    """Weights on the (person, step) residuals, with their words: for a gap that lasts, one that
    grows, and one under each of the commonest actions but the first."""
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
        if data.schema.dosed:
            if known.any() and np.nanstd(taken):
                slope = np.nan_to_num(taken - np.nanmean(taken)) / np.nanstd(taken)
                yield f"the effect of {data.schema.action!r} on ", slope
            return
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
        if min(len(own), len(rest)) < MIN_CHECKED_PEOPLE:
            continue
        gap, *by_draw = own.mean(0) - rest.mean(0)
        sampling = sum(max(side[:, 0].var(), 1) / len(side) for side in (own, rest))
        yield Effect(
            gap,
            np.sqrt(sampling + np.var(by_draw)),
            GROUP_GAP_LIMIT,
            f"in the group {group!r}, {what} is {abs(gap):.2f} standard deviations "
            f"{'above' if gap > 0 else 'below'} the model's, against the others (the limit is "
            f"{GROUP_GAP_LIMIT:g})",
        )


def group_records(sample: CheckedSample, draws: Draws) -> Check:
    """The check of the groups' summed residuals, allowing for the doubt in the posterior's `draws`.

    Any gap that the model lacks is unfairness that the audit cannot see. So, unlike under `judge`,
    a miss fails if it is over the limit and is more than chance, however near the limit it may be.
    """
    draws = draws.take(np.arange(GROUP_GAP_DRAWS) * len(draws) // GROUP_GAP_DRAWS)
    # A latent node would absorb a lasting gap that the model lacks, so it is checked too.
    nodes = dict.fromkeys([*(equation.node for equation in sample.equations), *sample.model.latent])
    effects: list[Effect] = []
    for node in nodes:
        for what, residuals in _residuals(sample, draws, node).items():
            for aspect, weights in _contrasts(sample, node):
                gaps = _gaps(sample, (residuals * weights).sum(2), aspect + what)
                effects += advised(gaps, remedy(sample.model, [node], _READ_THE_GROUP))
    if not effects:
        return judge("group records", effects, "")
    over = [effect for effect in effects if abs(effect.size) > effect.limit]
    size, error, limit, words, advice = max(over or effects, key=lambda x: abs(x.size) / x.error)
    if over and abs(size) > critical_value(2 * len(effects)) * error:
        advice = f"The model misses a difference between the groups. {advice}"
        return Check.of("group records", "failed", size, limit, sentence(words), advice)
    if over:
        words += ", which chance explains"
    return Check.of("group records", "passed", size, limit, f"At worst, {words}.")


def extrapolation(sample: CheckedSample) -> Check:
    """The check of how often other groups' counterfactual states in a world lie outside the range
    of that world's own people. A world with no records has an empty range."""
    data = sample.data
    schema = data.schema
    low, high, outside, total = np.zeros((4, len(schema.states), schema.worlds))
    for k, group in np.ndindex(low.shape):
        recorded = pd.Series(data.values[schema.states[k]][data.world == group].ravel())
        slack = EXTRAPOLATION_SLACK * recorded.std(ddof=0) + 1e-9 * recorded.abs().max()
        low[k, group] = recorded.min() - slack
        high[k, group] = recorded.max() + slack
    worlds = Worlds.of(sample.posterior_mean, data)
    for _ in sample.retrace(worlds):
        foreign = data.world[worlds.people, None] != np.arange(schema.worlds)
        for k, state in enumerate(schema.states):
            if (state, 0) in worlds.factual and state not in schema.context:
                values = worlds.everywhere(state)[0].numpy().T
                total[k] += foreign.sum(0)
                outside[k] += (foreign & (values.clip(low[k], high[k]) != values)).sum(0)
    effects = []
    for (k, group), share in np.ndenumerate(outside / total.clip(min=1)):
        people = np.sum(data.world == group)
        words = (
            f"{share:.1%} of the values of {schema.states[k]!r} that others would have had in the "
            f"group {schema.world_names[group]!r} lie outside all that its own people showed (the "
            f"limit is {EXTRAPOLATION_LIMIT:.0%})"
        )
        error = 1 / (people + 1) if people else 0.0
        effects.append(Effect(share, error, EXTRAPOLATION_LIMIT, words))
    return judge(
        "extrapolation",
        effects,
        "These counterfactuals rest on the model's form alone. Get data in which the groups "
        "overlap, or merge rare groups.",
    )


def group_sizes(data: Trajectories) -> Check:
    """The check that no group is so small that the other checks could not see a flaw in it."""
    name, members = min(by_group(data), key=lambda group: group[1].sum())
    size = float(members.sum())
    finding = (
        f"The smallest group, {name!r}, has {size:,.0f} people (at least {MIN_CHECKED_PEOPLE} "
        "are needed)."
    )
    if size >= MIN_CHECKED_PEOPLE:
        return Check("group sizes", True, size, MIN_CHECKED_PEOPLE, finding)
    advice = "That is too few to check the model with. Get more of them, or merge rare groups."
    return Check("group sizes", False, size, MIN_CHECKED_PEOPLE, finding, advice, "too little data")


def inference(fit: Fit) -> Check:
    """The check that the fit's diagnostics raised no problem."""
    if fit.problems:
        return Check("inference", False, 1.0, 0.0, " ".join(fit.problems))
    finding = "The fit's diagnostics raised nothing."
    if fit.method == "samples":
        finding = "The draws are the analyst's own. Only their centre was checked."
    return Check("inference", True, 0.0, 0.0, finding)
