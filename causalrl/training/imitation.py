"""Choosing the tree that imitates a policy. A fair policy's tree is as fair as the policy is.

Trees on the recorded states compete with trees on the states in each large group's world, and on
their mean. A tree makes sharp cuts where a policy may be smooth, so its unfairness is measured in
the model that the policy froze. Any excess is taken out by drawing each leaf to the policy's mean
probabilities.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from causalrl.constants.checks import TREE_SLACK
from causalrl.constants.work import (
    MAX_TREE_WORLDS,
    TREE_SOFTENING_TRIES,
    TREE_UNFAIRNESS_DECISIONS,
    TREE_UNFAIRNESS_REPEATS,
    TREE_WORLD_SHARE,
)
from causalrl.data import Trajectories
from causalrl.evaluation.logged import logged
from causalrl.evaluation.plan import Plan
from causalrl.policies.learnt import LearntPolicy
from causalrl.policies.protocol import Policy
from causalrl.policies.tree import Tree
from causalrl.policies.tree_view import View
from causalrl.training.tree_growth import TreeGrower


def _sample(data: Trajectories) -> Trajectories:
    """Some people. A policy's model has no behaviour policy, so a blank action is the first."""
    count = max(int(TREE_UNFAIRNESS_DECISIONS / data.lengths.mean()), 200)
    data = data.take(np.sort(np.random.default_rng(0).permutation(len(data))[:count]))
    filled = np.where(
        np.isnan(data.taken) & data.decided, data.schema.action_column.values[0], data.taken
    )
    return replace(data, values={**data.values, str(data.schema.action): filled})


def tree_of(
    policy: Policy,
    probabilities: np.ndarray,
    data: Trajectories,
    depth: int,
    columns: Sequence[str] | None = None,
) -> Tree:
    """The policy's tree, from its `probabilities` at the recorded decisions: (decision, action)."""
    fair = isinstance(policy, LearntPolicy) and policy._fair
    if not fair or columns or not np.ptp(probabilities, 0).any():
        return TreeGrower(probabilities, data, View.of(data), columns).grow(depth)
    schema = policy.schema
    assert schema
    column = schema.action_column
    probabilities = probabilities @ column.spread([*map(column.encode_one, data.schema.actions)])
    data = data.conform(schema)
    people = _sample(data)
    draws = fair.frozen.take(np.zeros(TREE_UNFAIRNESS_REPEATS, int))

    def unfairness(policy: Policy) -> float:
        return logged([policy], draws, people, Plan(workers=1, progress=False))[0].own.mean

    limit = unfairness(policy) + TREE_SLACK

    def within_limit(view: View) -> Tree:
        grower = TreeGrower(probabilities, data, view)
        tree = sharp = grower.grow(depth)
        kept = 1.0
        for _ in range(TREE_SOFTENING_TRIES):
            measured = unfairness(tree)
            if measured <= limit:
                return tree
            kept *= 0.99 * limit / measured
            tree = grower.softened(sharp, kept)
        return grower.softened(sharp, 0)

    sizes = data.group_sizes
    largest, *others = np.argsort(-sizes, kind="stable")[:MAX_TREE_WORLDS].tolist()
    worlds = [largest, *(k for k in others if sizes[k] >= TREE_WORLD_SHARE * sizes.sum())]
    moved = fair.frozen.model.affected & {*data.schema.states, *data.schema.covariates}
    if not any(data.schema.columns[name].levels for name in moved):  # Labels have no mean.
        worlds.append(None)
    views = View.of(data), *(View.of(data, fair, world) for world in worlds)
    trees = list(map(within_limit, views))
    best = max(tree.agreement for tree in trees)
    return next(tree for tree in trees if tree.agreement >= best - TREE_SLACK)
