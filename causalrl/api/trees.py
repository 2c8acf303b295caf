"""Turning a policy into a decision tree."""

from __future__ import annotations

from dataclasses import replace
from numbers import Integral

from causalrl._runtime.torch_state import one_thread
from causalrl.api.audit import require_decisions
from causalrl.api.policies import trained
from causalrl.api.posterior import require_data, require_policy
from causalrl.constants.work import MAX_TREE_DEPTH
from causalrl.data import Trajectories
from causalrl.data.ingest.infer import Names
from causalrl.errors import CausalRLError, listing
from causalrl.policies.learnt import LearntPolicy
from causalrl.policies.protocol import Policy, answers
from causalrl.training.imitation import tree_of
from causalrl.training.tree_growth import readable


def check_depth(depth: int) -> None:
    """Refuse a depth that no tree can be grown to."""
    if not isinstance(depth, Integral) or not 1 <= depth <= MAX_TREE_DEPTH:
        raise CausalRLError(
            f"depth must be a whole number from 1 to {MAX_TREE_DEPTH}, not {depth!r}."
        )


def decision_tree(
    policy: Policy, data: Trajectories, *, depth: int = 3, columns: Names | None = None
) -> Policy:
    """A short `Tree` that imitates the policy at the recorded decisions, and is itself a policy.

    It may read the attributes, covariates, states, step and previous action, or only `columns`.
    Unless those are given, a fair policy's tree may read the states that the person would have had
    in one group, and is held to that policy's own unfairness.
    Its cuts come from at most 50,000 of the decisions, and its `agreement` from all of them.
    It is another policy than the one that it imitates, so audit it before you use it.
    """
    require_policy(policy)
    require_data(data)
    require_decisions(data)
    check_depth(depth)
    offered = readable(data.schema)
    names = None
    if columns is not None:
        names = [columns] if isinstance(columns, str) else list(columns)
        if not names or set(names) - set(offered):
            raise CausalRLError(f"columns must be some of {listing(offered, 30)}, not {columns!r}.")
    if data.schema.dosed and policy.schema and policy.schema.dosed:
        data = replace(data, schema=data.schema.with_doses(policy.schema.actions))
    with one_thread():
        tree = tree_of(policy, answers(policy, data)[data.attended], data, depth, names)
    # A tree inherits whatever luck its teacher learnt.
    source = policy._source if isinstance(policy, LearntPolicy) else None
    return trained(replace(tree, _source=source), data)
