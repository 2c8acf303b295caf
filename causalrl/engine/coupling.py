"""The copula in the two Pyro programs: each state is drawn given the earlier states' noise."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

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
    """The Cholesky roots of the correlations that a handler gives to the copula's site, if any:
    (draw, first or later step, world, state, state), with the states in the model's order."""
    if model.copula_site not in set_by(ConditionMessenger, DoMessenger):
        return None
    given = pyro.deterministic(model.copula_site, torch.eye(len(model.states))[None, None])
    return torch.linalg.cholesky(model.correlations_from(given))


class _Conditional(dist.TorchDistribution):
    """A state's distribution, when its noise is N(mean, sd²) and not standard."""

    arg_constraints: Any = MappingProxyType({})

    def __init__(self, equation: Equation, base: Distribution, mean: Tensor, sd: Tensor) -> None:
        self.equation, self.base, self.mean_noise, self.sd = equation, base, mean, sd
        batch = torch.broadcast_shapes(base.batch_shape, mean.shape)
        super().__init__(batch, base.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.base.support

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = *sample_shape, *self.batch_shape, self.equation.rule.width
        noise = torch.randn(shape, dtype=torch.float64)
        noise[..., 0] = self.mean_noise.detach() + self.sd.detach() * noise[..., 0]
        value = self.equation.value_of(self.base, noise).detach()
        return value.reshape(shape[:-1] + self.event_shape)

    def conditioned(self, value: Tensor, fresh: Tensor) -> tuple[Tensor, Tensor]:
        """`given_earlier`, for the noises that give this value."""
        rule = self.equation.rule
        far = torch.full((*value.shape, rule.width), OPEN, dtype=torch.float64)
        ends = torch.stack([self.equation.noise_of(self.base, value, x) for x in (-far, far)])
        ends = ends if rule.pins_noise else ends.detach()  # An open end has no gradient.
        scores = ends[..., 0]
        return given_earlier(scores.amin(0), scores.amax(0), self.mean_noise, self.sd, fresh)

    def log_prob(self, value: Tensor) -> Tensor:
        flat = value[..., 0] if self.event_shape else value
        return self.base.log_prob(value) + self.conditioned(flat.double(), self.sd)[0]


class Coupling:
    """The innovations of the states in some cells, each a person at a step, as they are drawn.

    Where a value leaves its innovation open, or the cell has none, that is a latent site.
    """

    def __init__(
        self, model: Model, name: str, roots: Tensor, step: np.ndarray, group: np.ndarray
    ) -> None:
        """`name` begins its sites' names. `step` and `group` are those of each cell."""
        self.states, self.name, self.size = model.states, name, len(group)
        self.roots = roots[:, np.minimum(step, 1), group].squeeze(0)
        self.drawn: dict[str, list[tuple[np.ndarray, _Conditional, Tensor]]] = {}
        self.innovations: list[Tensor] = []

    def conditional(
        self, equation: Equation, distribution: Distribution, cells: np.ndarray
    ) -> Distribution:
        """An equation's distribution in these cells, given the states that came before it."""
        if equation.node not in self.states or not equation.rule.ordered:
            return distribution
        k = self.states.index(equation.node)
        self.innovations += map(self._innovation, self.states[len(self.innovations) : k])
        row = self.roots[..., cells, k, :]
        terms = (row[..., j] * x[..., cells] for j, x in enumerate(self.innovations[:k]))
        return _Conditional(equation, distribution, sum(terms, 0 * row[..., k]), row[..., k])

    def record(self, distribution: Distribution, cells: np.ndarray, value: Tensor) -> None:
        """Note the value that a site took, unless it was set by an intervention."""
        if isinstance(distribution, _Conditional):
            drawn = self.drawn.setdefault(distribution.equation.node, [])
            drawn.append((cells, distribution, value.double()))

    def _innovation(self, state: str) -> Tensor:
        drawn = self.drawn.get(state, [])
        found = torch.zeros(self.size, dtype=torch.float64)
        if sum(len(cells) for cells, x, _ in drawn if x.equation.rule.pins_noise) < self.size:
            with pyro.plate(f"{self.name}.{state}.cells", self.size, dim=-1):
                found = pyro.sample(f"{self.name}.{state}", dist.Normal(found, 1.0))
        for cells, distribution, value in drawn:
            own = distribution.conditioned(value, found[..., cells])[1]
            found = found.expand(*own.shape[:-1], -1).clone()
            found[..., cells] = own
        return found
