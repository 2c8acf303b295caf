"""The check that no step, and no subgroup by covariates, bears far more unfairness than the rest.

A mean over all decisions can be within the tolerance while the group settles every decision at one
step, or for a few people. The limit for such a part is twice the tolerance, or twice the mean if
that is more. A part fails the check if it is over the limit by more than the posterior's spread,
sampling error and the search for it explain.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from causalrl.constants.checks import (
    MIN_CHECKED_PEOPLE,
    MIN_CONCENTRATION_LIMIT,
    SUBGROUP_TREE_DEPTH,
    SUBGROUP_TRIES_PER_NUMBER,
)
from causalrl.constants.work import CONFIRMED_SUBGROUPS, MAX_SUBGROUP_PEOPLE
from causalrl.data import Trajectories
from causalrl.evaluation.checks.check import Check, critical_value, sentence
from causalrl.evaluation.logged import Disagreement, Logged, logged
from causalrl.evaluation.plan import Plan
from causalrl.model.model import Draws
from causalrl.policies.protocol import Policy
from causalrl.policies.splits import Splits, in_words

_NAME = "steps and subgroups"


def _subgroups(
    data: Trajectories, unfairness: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[list, np.ndarray, float]]:
    """Each label, and each node of a regression tree on people's unfairness (Breiman et al. 1984):
    its conditions, a mask of its people, and how many subgroups like it there were to try."""
    schema = data.schema
    columns = {name: data.values[name] for name in schema.baseline[len(schema.sensitive) :]}
    labelled = {name: bool(schema.columns[name].levels) for name in columns}
    labels = [
        (name, code)
        for name, values in columns.items()
        if labelled[name]
        for code in np.unique(values[~np.isnan(values)])
    ]
    tries = len(labels) + SUBGROUP_TRIES_PER_NUMBER * list(labelled.values()).count(False)
    for name, code in labels:
        yield [("in", name, (code,))], columns[name] == code, tries
    if not columns or len(data) < 2 * MIN_CHECKED_PEOPLE:
        return
    splits = Splits(columns, labelled)
    regressor = DecisionTreeRegressor(
        max_depth=SUBGROUP_TREE_DEPTH, min_samples_leaf=MIN_CHECKED_PEOPLE, random_state=0
    )
    tree = regressor.fit(splits.table, unfairness, weights).tree_
    nodes: list[tuple] = [(0, [], True)]
    for node, conditions, members in nodes:
        children = tree.children_left[node], tree.children_right[node]
        if children[0] < 0:
            continue
        left = splits.table[:, tree.feature[node]] <= tree.threshold[node]
        sides = splits.sides(tree.feature[node], tree.threshold[node]) or ()
        for child, side, rows in zip(
            children, sides, (members & left, members & ~left), strict=False
        ):
            # A second cut on the same side of a column makes the first idle.
            path = [*(x for x in conditions if side[0] == "not" or x[:2] != side[:2]), side]
            nodes.append((child, path, rows))
            yield path, rows, float(tries) ** len(path)


def _suspects(
    on_records: Logged, data: Trajectories, limit: float
) -> list[tuple[float, float, str, Trajectories]]:
    """The subgroups whose people's mean unfairness is clearly over the limit, the worst first:
    its lower bound, the margin that chance explains, where it is in words, and its records."""
    faced = data.attended.any(1)
    data = data.take(faced)
    unfairness = on_records.people[faced].max(1)
    weights = data.mass * data.attended.sum(1)
    suspects = []
    for conditions, members, tries in _subgroups(data, unfairness, weights):
        if not MIN_CHECKED_PEOPLE <= members.sum() <= len(data) - MIN_CHECKED_PEOPLE:
            continue
        shares = weights[members] / weights[members].sum()
        size = shares @ unfairness[members]
        # One person's worth is added, or a few who happen to be alike would seem sure.
        variance = shares**2 @ (unfairness[members] - size) ** 2 + (shares @ shares) ** 2
        margin = critical_value(2 * tries) * np.sqrt(variance)
        if size - margin > limit:
            where = " and ".join(in_words(data.schema, condition) for condition in conditions)
            people = np.flatnonzero(members)[:: members.sum() // MAX_SUBGROUP_PEOPLE + 1]
            suspects.append((size - margin, margin, where, data.take(people)))
    return sorted(suspects, key=lambda suspect: -suspect[0])


def concentration(
    policy: Policy,
    on_records: Logged,
    in_use: Disagreement | None,
    draws: Draws,
    data: Trajectories,
    plan: Plan,
    tolerance: float,
) -> Check:
    """The check of steps and subgroups. `on_records` and `in_use` are the policy's logged and
    deployed unfairness under these draws."""
    passes = {"": on_records, " in use": in_use} if in_use else {"": on_records}
    overall = max(tolerance, *(measured.unfairness.mean for measured in passes.values()))
    limit = np.clip(2 * overall, MIN_CONCENTRATION_LIMIT, (1 + min(overall, 1)) / 2)
    parts = []  # Each one's lower bound after all allowances, its unfairness, and where it is.
    for kind, measured in passes.items():
        judged = np.flatnonzero(measured.headcounts >= MIN_CHECKED_PEOPLE)
        for step in judged:
            by_draw = measured.steps[:, step]
            error = np.sqrt(by_draw.var() + limit * (1 - limit) / measured.headcounts[step])
            margin = critical_value(2 * len(judged)) * error
            parts.append((by_draw.mean() - margin, by_draw.mean(), f"at step {step}{kind}"))
    # A pass over just a suspect's records gives its worst pair of worlds and the posterior spread.
    for _, sampling, where, people in _suspects(on_records, data, limit)[:CONFIRMED_SUBGROUPS]:
        unfairness = logged([policy], draws, people, plan)[0].unfairness
        margin = np.hypot(sampling, critical_value(2) * unfairness.draws.std())
        parts.append((unfairness.mean - margin, unfairness.mean, f"where {where}"))
    lower, size, where = max(parts, key=lambda part: part[0], default=(0, 0, ""))
    if lower <= limit:
        finding = f"No step or subgroup is clearly over the limit of {limit:.1%}."
        return Check.of(_NAME, "passed", max(lower, 0), limit, finding)
    finding = sentence(f"{where}, unfairness is {size:.1%} (the limit is {limit:.1%})")
    advice = "The mean over all decisions hides this. Correct the decisions there."
    return Check.of(_NAME, "failed", size, limit, finding, advice)
