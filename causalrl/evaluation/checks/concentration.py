"""The check that no step, and no subgroup by covariates, bears far more unfairness than the rest.

A mean over all decisions can be within the tolerance while the group settles every decision at one
step, or for a few people. The limit for such a part is twice the tolerance, or twice the mean if
that is more. A part fails the check if it is over the limit by more than the posterior's spread,
sampling error and the search for it explain.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special
from sklearn.tree import DecisionTreeRegressor

from causalrl.constants.checks import FEWEST
from causalrl.data import Trajectories
from causalrl.data.conditions import Condition
from causalrl.evaluation.checks.check import Check
from causalrl.evaluation.deployed import Deployed
from causalrl.evaluation.logged import Logged, logged
from causalrl.evaluation.plan import Plan
from causalrl.model.model import Draws
from causalrl.policies.protocol import Policy
from causalrl.policies.splits import Splits, in_words

NAME = "steps and subgroups"
_LEVEL = 0.05
_LEAST_LIMIT = 0.02
_DEPTH = 3
_CUTS = 20  # A number's cuts overlap, and count as this many independent tries.
_CONFIRMED = 2
_MOST_PEOPLE = 1000


@dataclass(frozen=True)
class _Part:
    """Some of the decisions, and their unfairness."""

    where: str
    size: float
    lower: float
    """The least that the size can be, after all allowances."""


def _allowance(tries: float) -> float:
    """The standard errors that chance explains in the largest of so many (Bonferroni)."""
    return float(-special.ndtri(_LEVEL / tries))


def _steps(kind: str, steps: np.ndarray, headcounts: np.ndarray, limit: float) -> Iterator[_Part]:
    """`steps` is unfairness by (draw, step), and `headcounts` the people behind each step."""
    judged = np.flatnonzero(headcounts[: steps.shape[1]] >= FEWEST)
    for step in judged:
        size = float(steps[:, step].mean())
        error = np.sqrt(steps[:, step].var() + limit * (1 - limit) / headcounts[step])
        yield _Part(f"at step {step}{kind}", size, size - _allowance(2 * len(judged)) * error)


def _subgroups(
    data: Trajectories, unfairness: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[list[Condition], np.ndarray, float]]:
    """Each label, and each node of a regression tree on people's unfairness (Breiman et al. 1984):
    its conditions, its people, and how many subgroups like it there were to choose from."""
    schema = data.schema
    known = {name: data.values[name] for name in schema.baseline[len(schema.sensitive) :]}
    labelled = {name: bool(schema.columns[name].levels) for name in known}
    tries = sum(len(np.unique(x)) if labelled[name] else 2 * _CUTS for name, x in known.items())
    for name in filter(labelled.__getitem__, known):
        for code in np.unique(known[name]):
            yield [("in", name, (code,))], known[name] == code, tries
    if not known or len(data) < 2 * FEWEST:
        return
    splits = Splits(known, labelled)
    grown = DecisionTreeRegressor(max_depth=_DEPTH, min_samples_leaf=FEWEST, random_state=0)
    tree = grown.fit(splits.table, unfairness, weights).tree_
    nodes: list[tuple[int, list[Condition], np.ndarray]] = [(0, [], np.ones(len(data), bool))]
    for node, conditions, members in nodes:
        if conditions:
            yield conditions, members, float(tries) ** len(conditions)
        column, rank = tree.feature[node], tree.threshold[node]
        if tree.children_left[node] >= 0 and (sides := splits.sides(column, rank)):
            left = splits.table[:, column] <= rank
            nodes.append(
                (tree.children_left[node], _narrowed(conditions, sides[0]), members & left)
            )
            nodes.append(
                (tree.children_right[node], _narrowed(conditions, sides[1]), members & ~left)
            )


def _narrowed(conditions: list[Condition], last: Condition) -> list[Condition]:
    """The conditions and one more, less a cut that it makes idle."""
    return [*(x for x in conditions if last[0] == "not" or x[:2] != last[:2]), last]


def _worst_subgroups(
    policy: Policy, found: Logged, draws: Draws, data: Trajectories, plan: Plan, limit: float
) -> Iterator[_Part]:
    """People's mean unfairness points to suspects. A pass over just their records then gives the
    worst pair of worlds and the posterior's spread."""
    faced = data.attended.any(1)
    data = data.take(np.flatnonzero(faced))
    unfairness = found.people[faced].max(1)
    weights = data.mass * data.attended.sum(1)
    suspects = []
    for conditions, members, tries in _subgroups(data, unfairness, weights):
        if not FEWEST <= members.sum() <= len(data) - FEWEST:
            continue
        shares = weights[members] / weights[members].sum()
        size = shares @ unfairness[members]
        # One person's worth is added, or a few who happen to be alike would seem sure.
        variance = shares**2 @ (unfairness[members] - size) ** 2 + (shares @ shares) ** 2
        chance = _allowance(2 * tries) * np.sqrt(variance)
        if size - chance > limit:
            suspects.append((size - chance, chance, conditions, np.flatnonzero(members)))
    for _, chance, conditions, people in sorted(suspects, key=lambda x: -x[0])[:_CONFIRMED]:
        some = data.take(people[:: len(people) // _MOST_PEOPLE + 1])
        own = logged([policy], draws, some, plan)[0].unfairness
        margin = np.hypot(chance, _allowance(2) * own.draws.std())
        where = " and ".join(in_words(data.schema, condition) for condition in conditions)
        yield _Part(f"where {where}", own.mean, own.mean - margin)


def concentration(
    policy: Policy,
    on_records: Logged,
    in_use: Deployed | None,
    draws: Draws,
    data: Trajectories,
    plan: Plan,
    tolerance: float,
) -> Check:
    """The check. `on_records` and `in_use` are the policy's passes under these draws."""
    means = [x.unfairness.mean for x in (on_records, in_use) if x]
    overall = max(tolerance, *means)
    limit = float(np.clip(2 * overall, _LEAST_LIMIT, (1 + min(overall, 1)) / 2))
    counted = data.attended * data.mass[:, None]
    headcounts = counted.sum(0) ** 2 / (counted**2).sum(0).clip(min=1e-300)
    parts = [*_steps("", on_records.steps, headcounts, limit)]
    if in_use:
        parts += _steps(" in use", in_use.steps, in_use.headcounts, limit)
    parts += _worst_subgroups(policy, on_records, draws, data, plan, limit)
    worst = max(parts, key=lambda part: part.lower, default=_Part("", 0.0, 0.0))
    if worst.lower <= limit:
        finding = f"No step or subgroup is clearly over the limit of {limit:.1%}."
        return Check.of(NAME, "passed", max(worst.lower, 0), limit, finding)
    finding = (
        f"{worst.where[0].upper()}{worst.where[1:]}, unfairness is {worst.size:.1%} (the limit is "
        f"{limit:.1%})."
    )
    advice = "The mean over all decisions hides this. Correct the decisions there."
    return Check.of(NAME, "failed", worst.size, limit, finding, advice)
