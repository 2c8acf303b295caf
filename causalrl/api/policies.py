"""The package's own policies as users get them: able to save themselves."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import fields, replace

from causalrl.policies.greedy import Greedy
from causalrl.policies.protocol import Lottery, Policy
from causalrl.storage import archive
from causalrl.storage.policies import policy_to_dict


class Learnt(Greedy):
    def save(self, path: str | os.PathLike[str]) -> None:
        archive.write(policy_to_dict(self), path)


class Constant(Lottery):
    def save(self, path: str | os.PathLike[str]) -> None:
        archive.write(policy_to_dict(self), path)


def saveable(policy: Greedy | Lottery, shortcuts: Sequence[str] = ()) -> Policy:
    if shortcuts and isinstance(policy, Greedy):
        policy = replace(policy, shortcuts=tuple(shortcuts))
    kind = Learnt if isinstance(policy, Greedy) else Constant
    return kind(**{field.name: getattr(policy, field.name) for field in fields(policy)})
