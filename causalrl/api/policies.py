"""The package's own policies as users get them: able to save themselves."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from causalrl.policies.greedy import Greedy
from causalrl.policies.protocol import Lottery, Policy
from causalrl.policies.tree import Tree
from causalrl.storage import archive
from causalrl.storage.policies import Saveable, policy_to_dict


class _Saves:
    def save(self: Any, path: str | os.PathLike[str]) -> None:
        archive.write(policy_to_dict(self), path)


class Learnt(_Saves, Greedy):
    pass


class Constant(_Saves, Lottery):
    pass


class Simplified(_Saves, Tree):
    pass


def saveable(policy: Saveable, shortcuts: Sequence[str] = ()) -> Policy:
    if shortcuts and isinstance(policy, Greedy):
        policy = replace(policy, shortcuts=tuple(shortcuts))
    kind = next(x for x in (Learnt, Constant, Simplified) if isinstance(policy, x.__bases__[1]))
    return kind(**{field.name: getattr(policy, field.name) for field in fields(policy)})
