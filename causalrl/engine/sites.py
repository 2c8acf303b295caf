"""What the two Pyro programs share: their sample sites, and what handlers have given to them.

The copula is there too, as a product of ordinary sites. With L the Cholesky root of the
correlations and e the innovations, state k has the noise z_k = Σ_j L_kj e_j. So it is drawn given
the earlier states, with noise that is N(Σ_{j<k} L_kj e_j, L_kk²).
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from torch import Tensor

from causalrl.data import Trajectories
from causalrl.model.copula import OPEN, given_earlier
from causalrl.model.equation import Equation
from causalrl.model.handlers import Scope, unvalidated
from causalrl.model.model import Model
from causalrl.model.noise import supports
from causalrl.model.noise.rules import Distribution
from causalrl.model.weights import Substituted, Substitution


def set_by(kinds: Any = (DoMessenger, ConditionMessenger)) -> set[str]:
    """The sites to which the active handlers, `do` and `condition` or one of them, give values."""
    handlers: list[Any] = [x for x in pyro.poutine.runtime._PYRO_STACK if isinstance(x, kinds)]
    # `condition` also takes a trace, whose sites are its nodes.
    return {name for x in handlers for name in getattr(x.data, "nodes", x.data)}


def asked_of(model: Model, *, conditioned: bool = False) -> set[str]:
    """The names under `poutine.do` that stand for a node: as it is, at a lag, or at a step.

    Those under `poutine.condition` count too if asked, but for the ones that name a step.
    """
    ours = {*model.nodes, *model.equations, *model.graph.dag}
    names = {name for name in set_by(DoMessenger) if name.rpartition("[")[0] in ours}
    names |= ours & (set_by() if conditioned else set_by(DoMessenger))
    return names - set(model.sites)


def leads(equation: Equation) -> bool:
    """Whether an equation has a site in a program. Of a joint mechanism's, only the first has."""
    return equation.joint[:1] in ((), (equation.node,))


def joint_of(component: Distribution) -> Distribution:
    """The distribution of the whole vector, from that of one of its nodes."""
    if isinstance(component, Substituted):
        return Substituted(component.inner.joint, component.substitution)
    return component.joint


def sample_parameters(equations: Iterable[Equation]) -> dict[str, Tensor]:
    """Show Pyro each of these equations' parameters once, and nothing else of them."""
    drawn: dict[str, Tensor] = {}
    made_up = pyro.poutine.block(hide_fn=lambda site: "_deterministic" in (site["infer"] or {}))
    for equation in filter(leads, equations):
        with made_up, Scope(equation.scope, drawn), unvalidated():
            equation.call(equation.example)
    return drawn


def weighted(data: Trajectories, equation: Equation, people: np.ndarray) -> Any:
    """The handler that counts these people's rows by their sampling weights, if they have any."""
    weights = torch.from_numpy(data.evidence(equation.parents)[people])
    return pyro.poutine.scale(scale=1.0 if data.weights is None else weights)


def copula_roots(model: Model) -> Tensor | None:
    """The Cholesky roots of the correlations that a handler gives to the copula's site, if any.

    They are (draw, first or later step, world, state, state), with the states in the model's order.
    """
    if model.copula_site not in set_by():
        return None
    given = pyro.deterministic(model.copula_site, torch.eye(len(model.states))[None, None])
    return torch.linalg.cholesky(model.correlations_from(given))


def _exact(distribution: Distribution) -> Distribution:
    """The distribution, with the package's density wherever Pyro's is wrong, as at an atom."""
    corrected = supports.is_corrected(distribution)
    return Substituted(distribution, Substitution()) if corrected else distribution


@dataclass(eq=False)
class _Conditional(dist.TorchDistribution):
    """A state's distribution in some cells, when its noise is N(`centre`, `sd`²), not standard."""

    equation: Equation
    base: Distribution
    cells: np.ndarray
    centre: Tensor
    sd: Tensor
    value: Any = None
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
        return _exact(self.base).log_prob(value) + self.conditioned(flat, self.sd)[0]


def sample_node(name: str, distribution: Distribution, **observed: Any) -> Tensor:
    """`pyro.sample` for a node's rows, with no event axis. A `Coupling` is told of the values."""
    value = pyro.sample(name, _exact(distribution), **observed)
    value = value.squeeze(-1) if distribution.event_shape else value
    if isinstance(distribution, _Conditional) and name not in set_by(DoMessenger):
        distribution.value = value
    return value


class Coupling:
    """The innovations of the states in some cells, each a person at a step, as they are drawn.

    Where a value leaves its innovation open, or the cell has none, that is a latent site.
    """

    def __init__(self, model: Model, name: str, roots: Any, step: Any, group: np.ndarray) -> None:
        """`name` begins its sites' names, and `step` and `group` are those of each cell.

        `roots` come from `copula_roots`. Without any, the states are independent.
        """
        self.states = () if roots is None else model.states
        self.name = name
        self.size = len(group)
        if self.states:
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
        drawn = [x for x in self.conditionals if x.equation.node == state and x.value is not None]
        innovation = torch.zeros(self.size).double()
        if sum(len(x.cells) for x in drawn if x.equation.rule.pins_noise) < self.size:
            with pyro.plate(f"{self.name}.{state}.cells", self.size, dim=-1):
                innovation = pyro.sample(f"{self.name}.{state}", dist.Normal(innovation, 1.0))
        for conditional in drawn:
            _, part = conditional.conditioned(conditional.value, innovation[..., conditional.cells])
            innovation = innovation.expand(*part.shape[:-1], -1).clone()
            innovation[..., conditional.cells] = part
        return innovation
