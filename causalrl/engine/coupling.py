"""The copula in the two Pyro programs: each state is drawn given the earlier states' noise.

With L the Cholesky root of the correlations and e the innovations, state k has the noise
z_k = Σ_j L_kj e_j. Given the earlier states that is N(Σ_{j<k} L_kj e_j, L_kk²), so the copula is a
product of ordinary sample sites.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from torch import Tensor

from causalrl.model.copula import OPEN, given_earlier
from causalrl.model.equation import Equation
from causalrl.model.handlers import set_by
from causalrl.model.model import Model
from causalrl.model.noise.rules import Distribution


def copula_roots(model: Model) -> Tensor | None:
    """The Cholesky roots of the correlations that a handler gives to the copula's site, if any.

    They are (draw, first or later step, world, state, state), with the states in the model's order.
    """
    if model.copula_site not in set_by(ConditionMessenger, DoMessenger):
        return None
    given = pyro.deterministic(model.copula_site, torch.eye(len(model.states))[None, None])
    return torch.linalg.cholesky(model.correlations_from(given))


@dataclass(eq=False)
class _Conditional(dist.TorchDistribution):
    """A state's distribution in some cells, when its noise is N(`centre`, `sd`²), not standard."""

    equation: Equation
    base: Distribution
    cells: np.ndarray
    centre: Tensor
    sd: Tensor
    value: Tensor | None = None
    """What its site gave, unless that was set by an intervention."""
    arg_constraints: ClassVar[Any] = {}

    def __post_init__(self) -> None:
        batch = torch.broadcast_shapes(self.base.batch_shape, self.centre.shape)
        super().__init__(batch, self.base.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.base.support

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = *sample_shape, *self.batch_shape
        noise = torch.randn(*shape, self.equation.rule.width, dtype=torch.float64)
        with torch.no_grad():
            noise[..., 0] = self.centre + self.sd * noise[..., 0]
            return self.equation.value_of(self.base, noise).reshape(shape + self.event_shape)

    def conditioned(self, value: Tensor, fresh: Tensor) -> tuple[Tensor, Tensor]:
        """`given_earlier`, for the range of noises that give these flat values."""
        value = value.double()
        rule = self.equation.rule
        far = value.new_full((*value.shape, rule.width), OPEN)
        ends = torch.stack(
            [self.equation.noise_of(self.base, value, x)[..., 0] for x in (-far, far)]
        )
        ends = ends if rule.pins_noise else ends.detach()  # An open end has no gradient.
        return given_earlier(ends.amin(0), ends.amax(0), self.centre, self.sd, fresh)

    def log_prob(self, value: Tensor) -> Tensor:
        flat = value[..., 0] if self.event_shape else value
        return self.base.log_prob(value) + self.conditioned(flat, self.sd)[0]


def sample_node(name: str, distribution: Distribution, **observed: Any) -> Tensor:
    """`pyro.sample` for a node's rows, with no event axis. A `Coupling` is told of the values."""
    value = pyro.sample(name, distribution, **observed)
    value = value.squeeze(-1) if distribution.event_shape else value
    if isinstance(distribution, _Conditional) and name not in set_by(DoMessenger):
        distribution.value = value
    return value


class Coupling:
    """The innovations of the states in some cells, each a person at a step, as they are drawn.

    Where a value leaves its innovation open, or the cell has none, that is a latent site.
    """

    def __init__(
        self, model: Model, name: str, roots: Tensor, step: Any, group: np.ndarray
    ) -> None:
        """`name` begins its sites' names. `step` and `group` are those of each cell."""
        self.states = model.states
        self.name = name
        self.size = len(group)
        self.roots = roots[:, np.minimum(step, 1), group].squeeze(0)
        self.conditionals: list[_Conditional] = []
        self.innovations: list[Tensor] = []

    def conditional(
        self, equation: Equation, base: Distribution, cells: np.ndarray
    ) -> Distribution:
        """An equation's distribution in these cells, given the states that came before it.

        This may add latent sites, so call it outside the node's plate, and then `sample_node`.
        """
        if equation.node not in self.states or not equation.rule.ordered:
            return base
        k = self.states.index(equation.node)
        self.innovations += map(self._innovation, self.states[len(self.innovations) : k])
        row = self.roots[..., cells, k, :]
        terms = (row[..., j] * x[..., cells] for j, x in enumerate(self.innovations[:k]))
        sd = row[..., k]
        self.conditionals.append(_Conditional(equation, base, cells, sum(terms, 0 * sd), sd))
        return self.conditionals[-1]

    def _innovation(self, state: str) -> Tensor:
        """A state's innovation in every cell, from the values that its sites gave: (..., cell)."""
        drawn = [
            (x, x.value)
            for x in self.conditionals
            if x.equation.node == state and x.value is not None
        ]
        innovation = torch.zeros(self.size).double()
        if sum(len(x.cells) for x, _ in drawn if x.equation.rule.pins_noise) < self.size:
            with pyro.plate(f"{self.name}.{state}.cells", self.size, dim=-1):
                innovation = pyro.sample(f"{self.name}.{state}", dist.Normal(innovation, 1.0))
        for conditional, value in drawn:
            _, part = conditional.conditioned(value, innovation[..., conditional.cells])
            innovation = innovation.expand(*part.shape[:-1], -1).clone()
            innovation[..., conditional.cells] = part
        return innovation
