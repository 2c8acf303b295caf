"""A structural equation Y = f(parents, U), for many draws, worlds and people at once.

`mechanisms.tracing` makes an `Equation` from a mechanism.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
import torch.distributions as td
from torch import Tensor

from causalrl.constants.work import MECHANISM_BLOCK_ROWS, PRIOR_MEDIAN_DRAWS
from causalrl.data.conditions import holds
from causalrl.errors import ModelError, listing
from causalrl.model.bound import Bound, Values
from causalrl.model.graph import Names
from causalrl.model.handlers import Parameters, seeded, unvalidated
from causalrl.model.mechanism import Function, Mechanism, Member
from causalrl.model.nodes import Cases, Parents
from causalrl.model.noise import supports
from causalrl.model.noise.rules import Deterministic, Distribution, NoiseRule
from causalrl.model.spaces import NUMBER, Space
from causalrl.model.weights import Substituted, Substitution, opened, substituting

EXAMPLE_ROWS = 7
"""How many made-up rows a mechanism is traced on."""

_RULED_OUT = -50.0
"""The log density of a value that the design rules out. One odd record must not stall a sampler."""


@dataclass(frozen=True)
class Site:
    """A parameter: one `pyro.sample` statement in a mechanism."""

    shape: torch.Size
    support: Any
    """The torch constraint within which its prior lies."""
    shared: bool
    """Whether other mechanisms may use it too."""
    weight: bool = False
    """Whether it stands for a `pyro.param`, such as a network's weight."""

    def checked(self, name: str, given: Any) -> Tensor:
        """A value from the user, if the site can have it. One number stands for all entries."""
        value = torch.tensor(np.asarray(given, float))
        if value.shape in (self.shape, ()):
            value = value.expand(self.shape).clone()
            if self.support.check(value).all():
                return value
        raise ModelError(
            f"The site {name!r} needs a value of shape {tuple(self.shape)} in {self.support}."
        )


@dataclass(frozen=True)
class Equation:
    """A mechanism, its parameters and its noise rule.

    `log_density`, `probabilities`, `abduct` and `replay` take parameters with draws on the first
    axis, and parents and values shaped (draw, ..., person) that broadcast with each other. Noise
    has one more axis, of the rule's width. Each asks the mechanism's `Bound` first, and runs the
    Pyro function where that has no answer.
    """

    node: str
    name: str
    """The name of its slot."""
    parents: Parents
    """The parents that the mechanism reads, and any that are `unread`."""
    labelled: Mapping[str, int]
    """How many labels each of the labelled parents has."""
    mechanism: Mechanism
    declared: bool
    """Whether the user gave the mechanism, and did not leave the choice to the package."""
    sites: Mapping[str, Site]
    rule: NoiseRule
    space: Space = NUMBER
    """The values that the mechanism gives. Those of Pyro's flows have a last axis of length one."""
    moving_bounds: bool = False
    """Whether its support, or a prior's, has an end that moves with a parameter or a parent."""
    fixed: Cases = ()
    """As `Node.fixed`. The mechanism describes the other rows."""
    unread: frozenset[str] = frozenset()
    """The parents that only those conditions read."""
    substituted: bool = False
    """Whether it has weights, or tensors in single precision, and so runs under `Substitution`."""
    untrained: int = 0
    """How many weights it uses that ask for a gradient, and that are no site."""

    @property
    def joint(self) -> Names:
        """The nodes that its distribution gives together, if several. The last answers for all."""
        return self.mechanism.joint if isinstance(self.mechanism, Member) else ()

    @property
    def scope(self) -> str:
        """The prefix of its sites: its name or, for a joint mechanism, that of the whole."""
        if not isinstance(self.mechanism, Member):
            return self.name
        return self.mechanism.title + self.name.removeprefix(self.node)

    @property
    def deterministic(self) -> bool:
        """Whether the value is a function of the parents alone, with no noise."""
        return isinstance(self.rule, Deterministic)

    @property
    def example(self) -> Values:
        """Made-up parents, on which the function shows its sites and shapes."""
        return {
            p: torch.full((EXAMPLE_ROWS,), p not in self.labelled).double() for p in self.parents
        }

    @cached_property
    def typical(self) -> Values:
        """Parameters to use before any are fitted: the priors' medians."""
        with seeded(0):
            draws = [prior_draw([self]) for _ in range(PRIOR_MEDIAN_DRAWS)]
        return {site: torch.stack([x[site] for x in draws]).median(0).values for site in self.sites}

    @property
    def form(self) -> str:
        """The mechanism in a line."""
        mechanism = self.mechanism
        written = mechanism.function if isinstance(mechanism, Function) else mechanism
        name = getattr(written, "__name__", type(written).__name__)
        return mechanism.describe() or f"{name}({', '.join(self.parents)})"

    def scoped(self, by_site: Mapping[str, Any]) -> dict[str, Any]:
        """What the mechanism says of its sites, under the names that they have in the model."""
        scoped = {}
        for name, value in by_site.items():
            site = f"{self.scope}.{name}" if f"{self.scope}.{name}" in self.sites else name
            if site not in self.sites:
                raise ModelError(
                    f"The mechanism of {self.name!r} gives a value for {name!r}, but its sites "
                    f"are {listing(self.sites, 30)}. Use the name that it gives to pyro.sample."
                )
            scoped[site] = value
        return scoped

    # For all draws at once.

    def log_density(self, parameters: Values, parents: Values, value: Tensor) -> Tensor:
        """log p(value | parents)."""
        density = self._evaluate("log_prob", self.log_prob, parameters, parents, value)
        for condition, amount in self.fixed:
            density = torch.where(
                holds(condition, parents), _RULED_OUT * (value != amount), density
            )
        return density

    def probabilities(
        self, parameters: Values, parents: Values, shape: tuple[int, ...], levels: int
    ) -> Tensor:
        """The probability of each of a labelled node's levels: (*shape, level)."""
        zero = torch.zeros(*shape, 1).double()
        if self.deterministic:
            value = self.replay(parameters, parents, zero)
            return (value[..., None] == torch.arange(levels)).double()
        logs = None if self.fixed else self._bound(parameters, parents).log_probabilities(parents)
        if logs is None or logs.shape[-1] != levels:
            each = [self.log_density(parameters, parents, zero[..., 0] + k) for k in range(levels)]
            logs = torch.stack(each, -1)
        return logs.exp() + zero

    def abduct(self, parameters: Values, parents: Values, value: Tensor, fresh: Tensor) -> Tensor:
        """A draw of the noise given the value. The standard normal `fresh` fills what is open."""
        noise = self._evaluate("abduct", self.noise_of, parameters, parents, value, fresh)
        for condition, _ in self.fixed:
            noise = torch.where(holds(condition, parents)[..., None], fresh, noise)
        return noise

    def replay(self, parameters: Values, parents: Values, noise: Tensor) -> Tensor:
        """f(parents, noise)."""
        values = self._evaluate("replay", self.value_of, parameters, parents, noise)
        return self.settled(parents, values)

    def settled(self, parents: Values, values: Tensor) -> Tensor:
        """The values, but for the rows in which the node is `fixed`."""
        for condition, amount in self.fixed:
            values = torch.where(holds(condition, parents), amount, values)
        return values

    def _bound(self, parameters: Values, parents: Values, *inputs: Tensor) -> Bound:
        """The mechanism's own way to its numbers, unless a gradient must pass through them."""
        draws = [parameters[site] for site in self.sites]
        tensors = *draws, *parents.values(), *inputs
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return Bound()
        return self._bind(*draws)

    @cached_property
    def _bind(self) -> Callable[..., Bound]:
        """`Mechanism.bind`, which remembers its last few answers.

        A run asks about the same draws at every step, and in turn about a policy's own.
        """
        bind = self.mechanism.bind
        names = [name.removeprefix(f"{self.scope}.") for name in self.sites]
        return lru_cache(6)(lambda *draws: bind(dict(zip(names, draws, strict=True))))

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_bind"}

    def _evaluate(
        self,
        method: str,
        compute: Callable[..., Tensor],
        parameters: Values,
        parents: Values,
        *inputs: Tensor,
    ) -> Tensor:
        """The answer of this method of the `Bound`, or else of `compute(distribution, *inputs)`.

        `compute` is for one draw and flat rows. Several draws are batched with `torch.vmap`.
        """
        result = getattr(self._bound(parameters, parents, *inputs), method)(parents, *inputs)
        if result is not None:
            return result
        draws = {site: parameters[site] for site in self.sites}
        count = max(map(len, draws.values()), default=1)
        tensors = *(parents[name] for name in self.parents), *inputs
        # These are (draw, ..., person). All but `log_prob` end with a noise, which has one more.
        axes = inputs[-1].ndim - (method != "log_prob")
        shape = tuple(map(max, zip(*(x.shape[:axes] for x in tensors), strict=True)))

        def one(draw: Values, *rows: Tensor) -> Tensor:
            distribution, _ = self.run(draw, dict(zip(self.parents, rows, strict=False)))
            return compute(distribution, *rows[-len(inputs) :]).double()

        def nth(k: int) -> Values:
            return {site: x[k] for site, x in draws.items()}

        with unvalidated():
            if count == 1:
                rows = [x.expand(shape + x.shape[axes:]).flatten(0, axes - 1) for x in tensors]
                blocks = zip(*(x.split(MECHANISM_BLOCK_ROWS) for x in rows), strict=True)
                parts = [one(nth(0), *block) for block in blocks]
                result = parts[0] if len(parts) == 1 else torch.cat(parts)
                return result.reshape(shape + result.shape[1:])
            rows = [x.expand(-1, *shape[1:], *x.shape[axes:]).flatten(1, axes - 1) for x in tensors]
            # An input that all draws share stays unbatched, so work on it is done once.
            batched = (0 if len(x) > 1 else None for x in rows)
            try:
                result = torch.vmap(one, (0, *batched), randomness="same")(
                    draws, *(x.squeeze(0) for x in rows)
                )
            except (ModelError, RuntimeError):  # Code that branches on a parameter needs a loop.
                result = torch.stack(
                    [one(nth(k), *(x[k % len(x)] for x in rows)) for k in range(count)]
                )
        return result.unflatten(1, shape[1:])

    # For one draw, and flat rows.

    def call(self, parents: Values) -> Distribution:
        """Run the mechanism under whichever handlers are active."""
        read = (p for p in self.parents if p not in self.unread)
        given = {p: parents[p].long() if p in self.labelled else parents[p] for p in read}
        with substituting() if self.substituted else nullcontext() as substitution:
            result = self.mechanism(**given)
            result = dist.Delta(result) if isinstance(result, Tensor) else result
        if substitution and isinstance(result, td.Distribution):
            return Substituted(result, substitution)
        return result

    def run(self, parameters: Values, parents: Values) -> tuple[Distribution, Parameters]:
        """The node's distribution, and the sites that it used. Pyro's handlers see nothing."""
        try:
            with Parameters(self.scope, parameters) as handler:
                return self.call(parents), handler
        except Exception as error:
            cause = str(error) or type(error).__name__
            raise ModelError(f"The mechanism of {self.scope!r} failed: {cause}") from error

    def log_prior(self, sites: Mapping[str, tuple[Distribution, Tensor]]) -> list[Tensor]:
        """The log density of each of some sites that a `run` used."""
        with Substitution() if self.substituted else nullcontext():
            return [supports.log_prob(prior, value).sum() for prior, value in sites.values()]

    def as_drawn(self, distribution: Distribution, value: Tensor) -> Tensor:
        """Flat values in the type and shape in which the distribution gives them."""
        with opened(distribution) as inner:
            value = value.long() if isinstance(inner, td.Categorical) else value
        return value[:, None] if self.space.shape else value

    def log_prob(self, distribution: Distribution, value: Tensor) -> Tensor:
        """The log density of flat values. A deterministic node adds nothing to a likelihood."""
        if self.deterministic:
            return torch.zeros_like(value)
        with opened(distribution) as inner:
            return supports.log_prob(inner, self.as_drawn(inner, value))

    def noise_of(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        """The rule's `abduct`, for values that have no event axis."""
        with opened(distribution) as inner:
            if self.space.shape:
                return self.rule.abduct(inner, value[..., None], fresh.unsqueeze(-2)).squeeze(-2)
            return self.rule.abduct(inner, value, fresh)

    def value_of(self, distribution: Distribution, noise: Tensor) -> Tensor:
        """The rule's `replay`, for values that have no event axis."""
        with opened(distribution) as inner:
            if self.space.shape:
                return self.rule.replay(inner, noise.unsqueeze(-2))[..., 0]
            return self.rule.replay(inner, noise)


def sources(equations: Iterable[Equation]) -> set[str]:
    """The nodes that these equations read, at any lag."""
    return {node for equation in equations for node, _ in equation.parents.values()}


def log_prior(used: Iterable[tuple[Equation, Parameters]]) -> Tensor:
    """The log prior of the sites that some equations' runs used. A shared one counts once."""
    densities: dict[str, Tensor] = {}
    for equation, handler in used:
        densities |= dict(zip(handler.sites, equation.log_prior(handler.sites), strict=True))
    return sum(densities.values(), torch.zeros(()).double())


def prior_draw(equations: Iterable[Equation]) -> dict[str, Tensor]:
    """One draw of these equations' parameters from their priors, by torch's generator."""
    drawn: dict[str, Tensor] = {}
    with unvalidated():
        for equation in equations:
            used = equation.run(drawn, equation.example)[1].sites
            drawn |= {site: value for site, (_, value) in used.items()}
    return drawn
