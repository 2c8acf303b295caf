"""The package's own policies as users get them: able to save themselves."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from causalrl.data import Trajectories
from causalrl.policies.protocol import Policy
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.policies.source import Source
from causalrl.policies.tree import Tree
from causalrl.qlearning.confident import Confident
from causalrl.qlearning.greedy import Greedy
from causalrl.qlearning.smooth import Smooth
from causalrl.storage import archive
from causalrl.storage.policies import Saveable, policy_to_dict


class _Saves:
    def save(self: Any, path: str | os.PathLike[str]) -> None:
        archive.write(policy_to_dict(self), path)


class Learnt(_Saves, Greedy):
    pass


class Safe(_Saves, Confident):
    pass


class Searched(_Saves, Smooth):
    pass


class Constant(_Saves, ConstantPolicy):
    pass


class Simplified(_Saves, Tree):
    pass


def trained(policy: Saveable, data: Trajectories, shortcuts: Sequence[str] = ()) -> Policy:
    """A new policy, with a note of the data that it was learnt from and of the work cut short."""
    if isinstance(policy, Greedy):
        policy = replace(policy, shortcuts=tuple(shortcuts or policy.shortcuts))
        policy = replace(policy, _source=Source.of(data))
    if not isinstance(policy, ConstantPolicy):
        policy = replace(policy, _training_range=TrainingRange.of(data))
    return saveable(policy)


def saveable(policy: Saveable) -> Policy:
    kinds = Safe, Searched, Learnt, Constant, Simplified
    kind = next(x for x in kinds if isinstance(policy, x.__bases__[1]))
    return kind(**{field.name: getattr(policy, field.name) for field in fields(policy)})
