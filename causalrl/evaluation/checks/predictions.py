"""Checks of the model's predictions, and of whether the data and the fit can bear them."""

from __future__ import annotations

from itertools import repeat

import numpy as np
import pandas as pd

from causalrl.constants.checks import FEWEST
from causalrl.data import Trajectories
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.checks.check import Check, CheckedSample, Effect, by_group, judge
from causalrl.inference.fit import Fit

PREDICTION_REPLICATES = 20  #: work
"""The replicates of each row that give the model's one-step prediction of it."""

PREDICTION_LIMIT = 0.2  #: check
"""How far a group's mean at a step may be from its prediction, in SDs of the node."""

EXTRAPOLATION_LIMIT = 0.1  #: check
"""The share of counterfactual states that may lie outside the range of their world's group."""

EXTRAPOLATION_SLACK = 0.1  #: check
"""How far beyond a group's recorded range a state still counts as inside, in the group's SDs."""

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


def group_means(table: pd.DataFrame) -> Check:
    """The check of the `prediction_table`."""
    effects = []
    for row in table[table.people >= FEWEST].itertuples():
        size = (row.observed - row.predicted) / row.sd
        words = (
            f"the mean of {row.node!r} in the group {row.group!r} at step {row.step} is "
            f"{abs(size):.2f} standard deviations {'above' if size > 0 else 'below'} the model's "
            f"prediction (the limit is {PREDICTION_LIMIT:g})"
        )
        effects.append(Effect(size, row.error / row.sd, PREDICTION_LIMIT, words))
    advice = "Let that variable's mechanism depend on time, or on the group in another way."
    return judge("predictions", effects, advice, rows=0)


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
    worlds = Worlds.of(sample.centre, data)
    for _ in sample.retrace(worlds):
        foreign = data.world[worlds.people, None] != np.arange(schema.worlds)
        for k, state in enumerate(schema.states):
            if (state, 0) in worlds.factual:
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
    advice = (
        "These counterfactuals rest on the model's form alone. Get data in which the groups "
        "overlap, or merge rare groups."
    )
    return judge("extrapolation", effects, advice)


def group_sizes(data: Trajectories) -> Check:
    """The check that no group is so small that the other checks could not see a flaw in it."""
    name, members = min(by_group(data), key=lambda group: group[1].sum())
    size = float(members.sum())
    finding = (
        f"The smallest group, {name!r}, has {size:,.0f} people (at least {FEWEST} are needed)."
    )
    if size >= FEWEST:
        return Check("group sizes", True, size, FEWEST, finding)
    advice = "That is too few to check the model with. Get more of them, or merge rare groups."
    return Check("group sizes", False, size, FEWEST, finding, advice, "too little data")


def inference(fit: Fit) -> Check:
    """The check that the fit's diagnostics raised no problem."""
    if fit.problems:
        return Check("inference", False, 1.0, 0.0, " ".join(fit.problems))
    finding = "The fit's diagnostics raised nothing."
    if fit.method == "samples":
        finding = "The draws are the analyst's own. Only their centre was checked."
    return Check("inference", True, 0.0, 0.0, finding)
