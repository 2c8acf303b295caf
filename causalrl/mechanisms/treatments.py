"""The derived nodes by which a graph reads each of several treatments that are given together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from causalrl.model.bound import Bound, Values
from causalrl.model.mechanism import Mechanism


@dataclass(frozen=True)
class Treatment(Mechanism, Bound):
    """One treatment's part of the action."""

    values: Sequence[float]
    """Its number, or level number, in each of the actions."""
    family = "treatment"
    self_contained = True

    def __call__(self, /, **parents: Tensor) -> Tensor:
        (action,) = parents.values()
        return torch.tensor(self.values, dtype=torch.float64)[action.long()]

    def bind(self, parameters: Values) -> Bound:
        return self

    def replay(self, parents: Values, noise: Tensor) -> Tensor:
        return self(**parents) + 0 * noise[..., 0]

    def abduct(self, parents: Values, value: Tensor, fresh: Tensor) -> Tensor:
        return fresh

    def describe(self) -> str:
        return "its part of the action"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Treatment:
        return cls(tuple(saved["values"]))
