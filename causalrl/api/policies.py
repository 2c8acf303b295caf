"""The package's own policies, as users get them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from causalrl.data import Trajectories
from causalrl.model.specification import Specification
from causalrl.policies.learnt import Source, fingerprints
from causalrl.policies.protocol import Policy
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.tree import Tree
from causalrl.qlearning.confident import Confident
from causalrl.qlearning.greedy import Greedy
from causalrl.qlearning.smooth import Smooth
from causalrl.storage.fields import Content, restore, schema_from_dict

SavedPolicy = ConstantPolicy | Tree | Greedy | Smooth | Confident
"""The policies that a file can hold. Each enters the table of saved classes as it is imported."""


def trained(policy: SavedPolicy, data: Trajectories, shortcuts: Sequence[str] = ()) -> Policy:
    """A new policy, with a note of the data that it was learnt from and of the work cut short."""
    if isinstance(policy, ConstantPolicy):
        return policy
    if isinstance(policy, Greedy):
        shortcuts = tuple(shortcuts or policy.shortcuts)
        policy = replace(
            policy, shortcuts=shortcuts, _source=Source(data.digest, fingerprints(data))
        )
    return replace(policy, _training_range=TrainingRange.of(data))


def policy_from_dict(saved: Content, spec: Specification | None) -> Policy:
    """The policy in a file. `spec` is the user's model, if the fair state needs its mechanisms."""
    return restore(SavedPolicy, saved, spec=spec, schema=schema_from_dict(saved["schema"]))
