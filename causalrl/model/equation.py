"""One node's mechanism, ready to be evaluated for many draws, worlds and people at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from causalrl.data.conditions import Condition, holds
from causalrl.errors import ModelError, listing
from causalrl.model.bound import Bound, Values
from causalrl.model.handlers import Parameters, seeded, unvalidated
from causalrl.model.mechanism import Mechanism, as_written
from causalrl.model.nodes import Parent
from causalrl.model.noise import supports
from causalrl.model.noise.rules import Deterministic, Distribution, NoiseRule, rule_for
from causalrl.model.spaces import Space

_RULED_OUT = -50.0  # A log density that is finite, so that one odd record cannot stall a sampler.
_BLOCK = 48_000  # Rows at a time: few enough for the work to stay in the processor's cache.


@dataclass(frozen=True)
class Site:
    """A parameter: its shape, and the support of its prior."""

    shape: torch.Size
    support: Any
    shared: bool

    def checked(self, name: str, given: Any) -> Tensor:
        """A value from the user, if the site can have it. One number stands for all entries."""
        value = torch.tensor(np.asarray(given, float))
        fits = value.shape in (self.shape, ())
        if not fits or not self.support.check(value.expand(self.shape)).all():
            raise ModelError(
                f"The site {name!r} needs a value of shape {tuple(self.shape)} in {self.support}."
            )
        return value.expand(self.shape).clone()


@dataclass(frozen=True)
class Equation:
    """A mechanism, its parameters and its noise rule.

    `abduct`, `replay` and `log_density` take parameters with draws on the first axis, and
    values shaped (draw, ..., person) that broadcast with each other.
    """

    node: str
    name: str
    """The prefix of its sites."""
    parents: Mapping[str, Parent]
    """Those that the mechanism reads."""
    labelled: Mapping[str, int]
    """How many labels each of the labelled parents has."""
    mechanism: Mechanism
    declared: bool
    """Whether the user gave the mechanism, and did not leave the choice to the package."""
    sites: Mapping[str, Site]
    rule: NoiseRule
    space: Space = field(default_factory=Space)
    """The values that the mechanism gives. Those of Pyro's flows have a last axis of length one."""
    walled: bool = False
    """Whether its support, or a prior's, has an end that moves with a parameter or a parent."""
    fixed: tuple[tuple[Condition, float], ...] = ()
    """As the node's. The mechanism describes the other rows."""
    unread: frozenset[str] = frozenset()
    """The parents that only those conditions read."""

    @property
    def example(self) -> dict[str, Tensor]:
        """Made-up parents, on which the function shows its sites and shapes."""
        return {p: torch.full((7,), float(p not in self.labelled)).double() for p in self.parents}

    @cached_property
    def typical(self) -> dict[str, Tensor]:
        """Parameters to use before any are fitted: the priors' medians."""
        with seeded(0):
            draws = [prior_draw([self]) for _ in range(41)]
        return {site: torch.stack([x[site] for x in draws]).median(0).values for site in self.sites}

    @property
    def form(self) -> str:
        """The mechanism in a line."""
        written = as_written(self.mechanism)
        name = getattr(written, "__name__", type(written).__name__)
        return self.mechanism.describe() or f"{name}({', '.join(self.parents)})"

    def scoped(self, by_site: Mapping[str, Any]) -> dict[str, Any]:
        """What the mechanism says of its sites, under the names that they have in the model."""
        found = {}
        for name, value in by_site.items():
            site = f"{self.name}.{name}" if f"{self.name}.{name}" in self.sites else name
            if site not in self.sites:
                raise ModelError(
                    f"The mechanism of {self.name!r} gives a value for {name!r}, but its sites "
                    f"are {listing(self.sites, 30)}. Use the name that it gives to pyro.sample."
                )
            found[site] = value
        return found

    def call(self, parents: Values) -> Distribution:
        """Run the mechanism under whichever handlers are active."""
        read = (p for p in self.parents if p not in self.unread)
        result = self.mechanism(
            **{p: parents[p].long() if p in self.labelled else parents[p] for p in read}
        )
        return dist.Delta(result) if isinstance(result, Tensor) else result

    def run(self, parameters: Values, parents: Values) -> tuple[Distribution, Parameters]:
        """The node's distribution for one draw and flat parents, and the sites that it used."""
        try:
            with Parameters(self.name, parameters) as handler:
                return self.call(parents), handler
        except Exception as error:
            cause = str(error) or type(error).__name__
            raise ModelError(f"The mechanism of {self.name!r} failed: {cause}") from error

    def log_prob(self, distribution: Distribution, value: Tensor) -> Tensor:
        if isinstance(distribution, dist.Delta):
            return torch.zeros_like(value)
        return supports.log_prob(distribution, self.as_drawn(distribution, value))

    def as_drawn(self, distribution: Distribution, value: Tensor) -> Tensor:
        """Flat values in the type and shape in which the distribution gives them."""
        if isinstance(distribution, torch.distributions.Categorical):
            value = value.long()
        return value[:, None] if self.space.shape else value

    def log_density(self, parameters: Values, parents: Values, value: Tensor) -> Tensor:
        density = self._bound(parameters, parents, value).log_prob(parents, value)
        if density is None:
            density = self._across(
                lambda d, y: self.log_prob(d, y[:, 0]), parameters, parents, value[..., None]
            )
        for condition, amount in self.fixed:
            density = torch.where(
                holds(condition, parents), _RULED_OUT * (value != amount), density
            )
        return density

    def settled(self, parents: Values, values: Tensor) -> Tensor:
        """The values, but for the rows in which the node is `fixed`."""
        for condition, amount in self.fixed:
            values = torch.where(holds(condition, parents), amount, values)
        return values

    def probabilities(
        self, parameters: Values, parents: Values, shape: tuple[int, ...], levels: int
    ) -> Tensor:
        """The probability of each of a labelled node's levels, on a new last axis."""
        zero = torch.zeros(shape, dtype=torch.float64)
        if isinstance(self.rule, Deterministic):
            value = self.replay(parameters, parents, zero[..., None])
            return (value[..., None] == torch.arange(levels)).double()
        found = None if self.fixed else self._bound(parameters, parents).log_probabilities(parents)
        if found is not None and found.shape[-1] == levels:
            return found.exp() + zero[..., None]
        logs = [self.log_density(parameters, parents, zero + level) for level in range(levels)]
        return torch.stack(logs, -1).exp()

    def noise_of(self, distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        """The rule's `abduct`, for values that have no event axis."""
        if self.space.shape:
            return self.rule.abduct(distribution, value[..., None], fresh[..., None, :])[..., 0, :]
        return self.rule.abduct(distribution, value, fresh)

    def value_of(self, distribution: Distribution, noise: Tensor) -> Tensor:
        """The rule's `replay`, likewise."""
        if self.space.shape:
            return self.rule.replay(distribution, noise[..., None, :])[..., 0]
        return self.rule.replay(distribution, noise)

    def abduct(self, parameters: Values, parents: Values, value: Tensor, fresh: Tensor) -> Tensor:
        noise = self._bound(parameters, parents, value, fresh).abduct(parents, value, fresh)
        if noise is None:
            noise = self._across(
                lambda d, y, u: self.noise_of(d, y[:, 0], u),
                parameters,
                parents,
                value[..., None],
                fresh,
            )
        for condition, _ in self.fixed:
            noise = torch.where(holds(condition, parents)[..., None], fresh, noise)
        return noise

    def replay(self, parameters: Values, parents: Values, noise: Tensor) -> Tensor:
        values = self._bound(parameters, parents, noise).replay(parents, noise)
        if values is None:
            values = self._across(self.value_of, parameters, parents, noise)
        return self.settled(parents, values)

    def _bound(self, parameters: Values, parents: Values, *inputs: Tensor) -> Bound:
        """The mechanism's own way to its numbers, unless a gradient must pass through them."""
        own = [parameters[site] for site in self.sites]
        tensors = (*own, *parents.values(), *inputs)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return Bound()
        return self._bind(*own)

    @cached_property
    def _bind(self) -> Callable[..., Bound]:
        """A run asks about the same draws at every step, and in turn about a policy's own."""
        mechanism = self.mechanism
        names = [name if x.shared else name[len(self.name) + 1 :] for name, x in self.sites.items()]
        return lru_cache(6)(lambda *own: mechanism.bind(dict(zip(names, own, strict=True))))

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_bind"}

    def _across(
        self, compute: Callable[..., Tensor], parameters: Values, parents: Values, *extras: Tensor
    ) -> Tensor:
        """Apply `compute(distribution, *extras)` to flat rows, draw by draw."""
        own = [parameters[site] for site in self.sites]
        inputs = [parents[name][..., None] for name in self.parents] + list(extras)
        shape = [max(sizes) for sizes in zip(*(x.shape[:-1] for x in inputs), strict=True)]

        def one(own: list[Tensor], rows: list[Tensor]) -> Tensor:
            named = {name: x[:, 0] for name, x in zip(self.parents, rows, strict=False)}
            distribution, _ = self.run(dict(zip(self.sites, own, strict=True)), named)
            return compute(distribution, *rows[len(named) :]).double()

        with unvalidated():
            if not own or len(own[0]) == 1:
                rows = [x.expand(*shape, -1).reshape(-1, x.shape[-1]) for x in inputs]
                blocks = zip(*(x.split(_BLOCK) for x in rows), strict=True)
                parts = [one([x[0] for x in own], list(block)) for block in blocks]
                result = parts[0] if len(parts) == 1 else torch.cat(parts)
                return result.reshape(*shape, *result.shape[1:])
            # An input that all draws share stays unbatched, so work on it is done once.
            rows = [x.expand(-1, *shape[1:], -1).flatten(1, -2).squeeze(0) for x in inputs]
            axes = [0 if x.ndim == 3 else None for x in rows]
            try:
                result = torch.vmap(one, (0, axes))(own, rows)
            except (ModelError, RuntimeError):  # Code that branches on a parameter needs a loop.
                each = [
                    one([x[draw] for x in own], [x[draw] if x.ndim == 3 else x for x in rows])
                    for draw in range(len(own[0]))
                ]
                result = torch.stack(each)
            return result.reshape(-1, *shape[1:], *result.shape[2:])


def prior_draw(equations: Iterable[Equation]) -> dict[str, Tensor]:
    """One draw of these equations' parameters, from torch's generator."""
    drawn: dict[str, Tensor] = {}
    with unvalidated():
        for equation in equations:
            used = equation.run(drawn, equation.example)[1].sites
            drawn |= {site: value for site, (_, value) in used.items()}
    return drawn


def compiled(draft: Equation, rules: Mapping[type, NoiseRule]) -> Equation:
    """Run a mechanism on example parents, to learn its sites and to refuse what cannot work."""
    name, example = draft.name, draft.example
    rows = max((len(values) for values in example.values()), default=1)
    with seeded(0), unvalidated():
        distribution, used = draft.run({}, example)
        other = {p: (x if p in draft.labelled else x / 2)[:1] for p, x in example.items()}
        again, fewer = draft.run({}, other)
    if not isinstance(distribution, torch.distributions.Distribution):
        raise ModelError(
            f"The mechanism of {name!r} must return a distribution, or a tensor if it is "
            f"deterministic, but it returned {type(distribution).__name__}."
        )
    if distribution.batch_shape not in ((), (1,), (rows,)) or distribution.event_shape.numel() > 1:
        raise ModelError(
            f"The mechanism of {name!r} must give one number per row, but for {rows} rows it has "
            f"batch shape {tuple(distribution.batch_shape)} and event shape "
            f"{tuple(distribution.event_shape)}."
        )
    rule = rule_for(distribution, rules)
    if rule is None:
        raise ModelError(
            f"The node {name!r} has a {type(distribution).__name__} distribution, whose noise "
            "cannot be recovered by any rule known here. Use a supported distribution or a "
            "one-to-one transform of one, or give a NoiseRule to `scm.register`."
        )
    sites, walled = {}, False
    for site, (prior, value) in used.sites.items():
        if site not in fewer.sites or fewer.sites[site][1].shape != value.shape:
            raise ModelError(
                f"The site {site!r} changes with the rows. A site is a parameter that everyone "
                "shares: return per-row noise as the distribution, and declare a per-person "
                "trait as a latent node."
            )
        if prior.support.is_discrete:
            raise ModelError(f"The site {site!r} is discrete; parameters must be continuous.")
        if str(prior.support) != str(fewer.sites[site][0].support):
            raise ModelError(
                f"The bounds of the site {site!r} depend on another parameter. Sample it on a "
                "fixed interval, and rescale it."
            )
        # Ends that move with another parameter are left to the density, which is zero beyond them.
        narrow = supports.support_of(prior)
        fixed = str(narrow) == str(supports.support_of(fewer.sites[site][0]))
        sites[site] = Site(value.shape, narrow if fixed else prior.support, site in used.shared)
        walled |= not fixed
    support = _fixed_support(distribution, again)
    levels = 2 if isinstance(distribution, torch.distributions.Bernoulli) else 0
    if isinstance(distribution, torch.distributions.Categorical):
        levels = distribution.param_shape[-1]
    walled |= support is None and supports.is_bounded(distribution)
    space = Space(tuple(range(levels)), shape=tuple(distribution.event_shape), support=support)
    return replace(draft, sites=sites, rule=rule, space=space, walled=walled)


def _fixed_support(one: Distribution, other: Distribution) -> Any:
    """The support that two runs share. A bound held in a tensor may vary, so it is not kept."""
    support = supports.support_of(one)
    if supports.stated(one) is not None and str(support) == str(supports.support_of(other)):
        support = getattr(support, "base_constraint", support)
        ends = [getattr(support, end, 0) for end in ("lower_bound", "upper_bound")]
        if all(not isinstance(end, Tensor) or not end.ndim for end in ends):
            return support
    discrete = isinstance(one, torch.distributions.Binomial)
    return torch.distributions.constraints.nonnegative_integer if discrete else None
