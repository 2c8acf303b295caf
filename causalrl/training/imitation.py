"""Choosing the tree that imitates a policy. That of a fair policy is as fair as the policy is.

Trees on the recorded states compete with trees on the states in each large group's world, and on
their mean. A tree makes sharp cuts where a policy may be smooth, so its unfairness is measured in
the model that the policy froze. Any excess is taken out by drawing each leaf to the mean chances.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from causalrl.data import Trajectories
from causalrl.evaluation.logged import logged
from causalrl.evaluation.plan import Plan
from causalrl.policies.fair_states import FairStates
from causalrl.policies.protocol import Policy
from causalrl.policies.tree import Tree
from causalrl.policies.tree_view import View
from causalrl.qlearning.greedy import Greedy
from causalrl.training.tree_growth import grow

_WORLDS, _LARGE = 3, 0.1  # So many groups at most, each with this share of the people.
_DECISIONS, _REPEATS, _TRIES = 10_000, 4, 4
_SLACK = 0.005  # The unfairness that a tree may add, and the agreement that a plainer one may lose.


def _unfairness(policy: Policy, fair: FairStates, data: Trajectories) -> float:
    """Apart from eligibility. The policy's model has no care, so a blank action is the first."""
    people = np.random.default_rng(0).permutation(len(data))
    some = data.take(np.sort(people[: max(int(_DECISIONS / data.lengths.mean()), 200)]))
    taken = some.values[action := str(data.schema.action)]
    filled = np.where(np.isnan(taken) & some.decisions & some.exists(action), 0.0, taken)
    some = replace(some, values={**some.values, action: filled})
    draws = fair.frozen.take(np.zeros(_REPEATS, int))
    return logged([policy], draws, some, Plan(workers=1, progress=False))[0].own.mean


def tree_of(
    policy: Policy,
    probabilities: np.ndarray,
    data: Trajectories,
    depth: int,
    columns: Sequence[str] | None = None,
) -> Tree:
    """`probabilities` are the policy's at the recorded decisions: (decision, action)."""
    fair = policy._fair if isinstance(policy, Greedy | Tree) else None
    if fair is None or columns is not None:
        return grow(probabilities, data, depth, View.of(data), columns)
    assert policy.schema is not None
    if not np.ptp(probabilities, 0).any():
        return grow(probabilities, data, depth, View.of(data))
    order = [data.schema.actions.index(x) for x in policy.schema.actions]
    data = data.conform(policy.schema)
    grown = partial(grow, probabilities[:, order], data, depth)
    limit = _unfairness(policy, fair, data) + _SLACK

    def within_limit(view: View) -> Tree:
        kept = 1.0
        for _ in range(_TRIES):  # With allowed actions, unfairness is not quite linear in it.
            if (unfairness := _unfairness(tree := grown(view, kept=kept), fair, data)) <= limit:
                return tree
            kept *= 0.99 * limit / unfairness
        return grown(view, kept=0.0)

    sizes = data.group_sizes
    largest = np.argsort(-sizes, kind="stable")[:_WORLDS].tolist()
    worlds: list[int | None] = [
        k for k in largest if k == largest[0] or sizes[k] >= _LARGE * sizes.sum()
    ]
    moved = fair.frozen.model.affected & {*data.schema.states, *data.schema.covariates}
    if not any(data.schema.columns[name].levels for name in moved):  # Labels have no mean.
        worlds.append(None)
    views = View.of(data), *(View.of(data, fair, world) for world in worlds)
    trees = [within_limit(view) for view in views]
    best = max(tree.agreement for tree in trees)
    return next(tree for tree in trees if tree.agreement >= best - _SLACK)
