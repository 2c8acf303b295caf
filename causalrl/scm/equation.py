"""One node's mechanism, ready to be evaluated for many draws, worlds and people at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from causalrl.errors import ModelError
from causalrl.scm.handlers import Parameters, seeded, unvalidated
from causalrl.scm.noise import Distribution, NoiseRule, rule_for

Values = Mapping[str, Tensor]
Mechanism = Callable[..., Any]
_BLOCK = 48_000  # Rows at a time: few enough for the work to stay in the processor's cache.


@dataclass(frozen=True)
class Site:
    """A parameter: its shape, and the support of its prior."""

    shape: torch.Size
    support: Any


@dataclass(frozen=True)
class Equation:
    """A mechanism, its parameters and its noise rule.

    `abduct`, `replay` and `log_density` take parameters with draws on the first axis, and
    values shaped (draw, ..., person) that broadcast with each other.
    """

    node: str
    name: str
    """The prefix of its sites: the node's name, then `.initial` for a first step."""
    parents: tuple[str, ...]
    labelled: frozenset[str]
    function: Mechanism
    sites: Mapping[str, Site]
    rule: NoiseRule
    trailing: bool = False
    """Whether values carry a last axis of length one, as those of Pyro's flows do."""
    support: Any = None
    """The values that the node can take, unless they depend on its parameters or parents."""
    levels: int = 0
    """How many values a Bernoulli or categorical node has."""

    @property
    def example(self) -> dict[str, Tensor]:
        """Made-up parents, on which the function shows its sites and shapes."""
        return {
            parent: torch.full((7,), float(parent not in self.labelled), dtype=torch.float64)
            for parent in self.parents
        }

    def call(self, parents: Values) -> Distribution:
        """Run the function under whichever handlers are active."""
        result = self.function(
            **{p: parents[p].long() if p in self.labelled else parents[p] for p in self.parents}
        )
        return dist.Delta(result) if isinstance(result, Tensor) else result

    def run(self, parameters: Values | None, parents: Values) -> tuple[Distribution, Parameters]:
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
        if isinstance(distribution, torch.distributions.Categorical):
            value = value.long()
        return distribution.log_prob(value[:, None] if self.trailing else value).double()

    def log_density(self, parameters: Values, parents: Values, value: Tensor) -> Tensor:
        return self._across(
            lambda d, y: self.log_prob(d, y[:, 0]), parameters, parents, value[..., None]
        )

    def abduct(self, parameters: Values, parents: Values, value: Tensor, fresh: Tensor) -> Tensor:
        def one(distribution: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
            if self.trailing:
                return self.rule.abduct(distribution, value, fresh[:, None])[:, 0]
            return self.rule.abduct(distribution, value[:, 0], fresh)

        return self._across(one, parameters, parents, value[..., None], fresh)

    def replay(self, parameters: Values, parents: Values, noise: Tensor) -> Tensor:
        def one(distribution: Distribution, noise: Tensor) -> Tensor:
            if self.trailing:
                return self.rule.replay(distribution, noise[:, None])[:, 0]
            return self.rule.replay(distribution, noise)

        return self._across(one, parameters, parents, noise)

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
                result = torch.stack(
                    [
                        one([x[draw] for x in own], [x[draw] if x.ndim == 3 else x for x in rows])
                        for draw in range(len(own[0]))
                    ]
                )
            return result.reshape(-1, *shape[1:], *result.shape[2:])


def compile_equation(
    node: str,
    name: str,
    function: Mechanism,
    parents: tuple[str, ...],
    labelled: frozenset[str],
    rules: Mapping[type, NoiseRule],
) -> Equation:
    """Run a mechanism on example parents, to learn its sites and to refuse what cannot work."""
    draft = Equation(node, name, parents, labelled, function, {}, NoiseRule())
    example = draft.example
    rows = max((len(values) for values in example.values()), default=1)
    with seeded(0), unvalidated():
        distribution, used = draft.run(None, example)
        other = {p: (x if p in labelled else x / 2)[:1] for p, x in example.items()}
        again, fewer = draft.run(None, other)
    if not isinstance(distribution, torch.distributions.Distribution):
        raise ModelError(
            f"The mechanism of {name!r} must return a distribution, or a tensor if it is "
            f"deterministic, but it returned {type(distribution).__name__}."
        )
    trailing = distribution.event_shape == (1,)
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
    sites = {}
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
        sites[site] = Site(value.shape, prior.support)
    support = _fixed_support(distribution, again)
    levels = 2 if isinstance(distribution, torch.distributions.Bernoulli) else 0
    if isinstance(distribution, torch.distributions.Categorical):
        levels = distribution.param_shape[-1]
    return replace(draft, sites=sites, rule=rule, trailing=trailing, support=support, levels=levels)


def _fixed_support(one: Distribution, other: Distribution) -> Any:
    """The support that two runs share. A bound held in a tensor may vary, so it is not kept."""
    try:
        support = getattr(one.support, "base_constraint", one.support)
        same = str(one.support) == str(other.support)
    except NotImplementedError:
        return None
    if same and support is not None and not torch.distributions.constraints.is_dependent(support):
        ends = [getattr(support, end, 0) for end in ("lower_bound", "upper_bound")]
        if all(not isinstance(end, Tensor) or not end.ndim for end in ends):
            return support
    discrete = isinstance(one, torch.distributions.Binomial)
    return torch.distributions.constraints.nonnegative_integer if discrete else None
