"""One coordinate of a vector's distribution, as the distribution of a node.

Every node is one number, so a joint mechanism gives each of its members a `Component`. They share
one vector of noise. The last member reads the others' values, and answers for them all: its density
is the joint density, and its abduction recovers the shared noise.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from causalrl.model.noise import supports
from causalrl.model.noise.rules import Distribution, NoiseRule


class Component(dist.TorchDistribution):
    """The coordinate `index` of the `joint` distribution. The last is given the `earlier` ones."""

    arg_constraints: ClassVar[Any] = {}

    def __init__(self, joint: Distribution, index: int, earlier: Sequence[Tensor]) -> None:
        self.joint = joint
        self.index = index
        self.earlier = earlier
        super().__init__(joint.batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        """That of each coordinate, or `dependent` if they constrain each other."""
        support = supports.support_of(self.joint)
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        return constraints.dependent if support.event_dim else support

    def vector(self, value: Tensor) -> Tensor:
        """All the coordinates, given the last one's values: (row, coordinate)."""
        return torch.stack([x.double() for x in torch.broadcast_tensors(*self.earlier, value)], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        if not self.earlier:
            return torch.zeros_like(value)
        return supports.log_prob(self.joint, self.vector(value))


class ComponentRule(NoiseRule):
    """The rule of a `Component`, from that of the whole vector."""

    ordered = False

    def __init__(self, joint: NoiseRule) -> None:
        self.joint = joint
        self.exact = joint.exact
        self.width = joint.width

    def abduct(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        if not distribution.earlier:
            return fresh
        return self.joint.abduct(distribution.joint, distribution.vector(value), fresh)

    def replay(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return self.joint.replay(distribution.joint, noise)[..., distribution.index]
