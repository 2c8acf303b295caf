"""The protocol through which every mechanism, the default included, is fitted and saved."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalrl.data import Schema
from causalrl.errors import ModelError, listing
from causalrl.model.bound import Bound, EstimatingEquations, FittedRows, LogPosterior, Values
from causalrl.model.graph import Names
from causalrl.model.noise.component import Component

PyroFunction = Callable[..., Any]
"""A mechanism as the user gives it: from its parents' values to a distribution or a tensor."""


@dataclass(frozen=True)
class Observations:
    """What `Mechanism.adapt` is shown: a node's rows, with any gaps filled unless it is `rough`."""

    node: str
    value: Tensor
    parents: Mapping[str, Tensor]
    """As the mechanism gets them. A latent parent has no rows, so it is left out."""
    levels: Mapping[str, int]
    """For every parent, latent ones too, how many labels it has; 0 for a number."""
    sources: Mapping[str, tuple[str, int]]
    """For every parent, its node and lag: `('pain', 2)` for `pain_prev2`."""
    provisional: frozenset[str]
    """Derived parents with parameters still to be fitted, shown at the priors' medians."""
    recorded: np.ndarray
    """The node's recorded values at all stages."""
    support: Any
    """The torch constraint of the node's main mechanism, if you wrote one and it has one."""
    schema: Schema
    history: Mapping[str, Any] = field(default_factory=dict)
    """The parents that are summaries of the past, each with its `kind` and its `source` node."""
    rough: bool = False
    """Whether the mechanism will only fill gaps, and be chosen again from the filled rows."""
    weights: Tensor | None = None
    """How much each row counts, if the data have sampling weights."""
    people: np.ndarray | None = None
    """Whose each row is, by position in the data, so that a form need hold nobody's extremes."""
    recorded_people: np.ndarray | None = None
    """Whose each `recorded` value is."""
    cache: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)
    """For work that `self_contained` mechanisms with these same rows and parents can share."""


@dataclass(frozen=True)
class Doubt:
    """Weights that carry an attribute's effect on a node, and that may well be zero."""

    site: str
    attributes: tuple[str, ...]
    """With none, it joins the node's other such blocks, which have even odds of all being zero."""
    scale: float
    """The SD of their prior in `__call__`, which must be a normal at 0, and should be wide."""
    typical: float
    """The size that one of them is expected to have, if they are not zero."""
    entries: Sequence[int] | None = None
    """Which of the site's entries they are; by default, all."""
    main: bool = True
    """Whether they are the plainest form of the effect, and so the likeliest."""
    coding: np.ndarray | None = None
    """If given, the groups' effects are `coding @ weights`, and one may differ from the rest."""
    averaged: bool = True
    """If False, their size is not averaged over: the draws that have them leave them unshrunk."""


class Mechanism:
    """A mechanism with more to say than a function can. Only `__call__` must be written.

    Pass an instance to `scm.mechanism(instance, node=...)`. `Default` uses this protocol and
    nothing else. Sites go by the names that `__call__` gives to `pyro.sample`.
    """

    family: str = "own"
    """What `posterior.mechanisms` calls it."""

    repair: bool = False
    """Whether a Laplace fit that matches the posterior badly is moved by a variational step."""

    remembers: bool = False
    """Whether `adapt` is also offered the site, the step's number as `(stage)` and, in a model
    with `history`, summaries of the past."""

    correlation_by_group: bool = False
    """Whether its noise may correlate with earlier states' differently in each group."""

    def __call__(self, /, **parents: Tensor) -> Any:
        """The node's distribution, or its value, as from a function given to `scm.mechanism`."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__().")

    @property
    def self_contained(self) -> bool:
        """Whether it changes no tensor that it is given, and `bind` needs none of Pyro's state.

        It may then run in several threads at once, and share its rows with other mechanisms.
        """
        return False

    def bind(self, parameters: Values) -> Bound:
        """A quicker way to the numbers of `__call__`, for these draws of its sites."""
        return Bound()

    def log_posterior(self, rows: FittedRows) -> LogPosterior | None:
        """A quicker way to its log posterior than automatic differentiation, if it has one."""
        return None

    def estimating_equations(
        self, rows: FittedRows, mode: np.ndarray
    ) -> Iterable[tuple[slice, EstimatingEquations]]:
        """Moments that hold its posterior to the records, each with its span of the `mode`."""
        return ()

    def adapt(self, observed: Observations) -> Mechanism:
        """The mechanism to fit to these rows. It is called on a copy, which it may change."""
        return self

    def reads(self, parents: Sequence[str]) -> tuple[str, ...]:
        """The parents that it uses, of those offered. By default, the arguments of `__call__`."""
        return _asked_for(self.__call__, parents)

    def start(self) -> Mapping[str, Any]:
        """Values of its sites near the posterior mode, for the fit to start from."""
        return {}

    def shrinkage(self) -> Mapping[str, Any]:
        """For each site, the precision of an extra normal prior at 0 on its unconstrained scale.

        It bears on the one estimate that a policy freezes, and never on the posterior's draws.
        """
        return {}

    def doubts(self) -> Sequence[Doubt]:
        """Blocks of weights whose size `fit` averages over, from zero to large."""
        return ()

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Which of the values it can give. Others are warned of, in new data and in `do`."""
        return np.ones(len(values), bool)

    def limits(self) -> Sequence[float]:
        """The lowest and the highest plausible value, between which simulated ones are kept."""
        return ()

    def describe(self) -> str:
        """Its form in a line, for `posterior.mechanisms` and the report."""
        return ""

    def labels(self) -> Mapping[str, Sequence[str]]:
        """A name for each entry of its one-dimensional sites, for ArviZ."""
        return {}

    def to_dict(self) -> dict[str, Any] | None:
        """JSON values and NumPy arrays from which `from_dict` rebuilds it; None if it is code."""
        return None

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Mechanism:
        """The mechanism that gave `saved`. `load` calls it on a class that is already defined."""
        raise NotImplementedError(f"{cls.__name__} has to_dict(), so must define from_dict().")


@dataclass(frozen=True)
class Function(Mechanism):
    """The mechanism of a plain Pyro function."""

    function: PyroFunction

    def __call__(self, /, **parents: Tensor) -> Any:
        return self.function(**parents)

    def reads(self, parents: Sequence[str]) -> tuple[str, ...]:
        return _asked_for(self.function, parents)


@dataclass(frozen=True)
class Member(Mechanism):
    """One node's part of a joint mechanism."""

    function: PyroFunction
    joint: Names
    index: int
    title: str
    """What the whole is called, which begins the names of its sites."""

    @property
    def earlier(self) -> Names:
        """The other members whose values it needs: all for the last, and none for the rest."""
        return self.joint[:-1] if self.index == len(self.joint) - 1 else ()

    def reads(self, parents: Sequence[str]) -> Names:
        return as_mechanism(self.function).reads(parents)

    def __call__(self, /, **parents: Tensor) -> Component:
        earlier = [parents.pop(name) for name in self.earlier]
        joint = self.function(**parents)
        shape = getattr(joint, "event_shape", None)
        if shape != (len(self.joint),):
            found = f"a {type(joint).__name__}" if shape is None else f"the shape {tuple(shape)}"
            raise ModelError(
                f"it gives {listing(self.joint)}, so it must return a distribution with the event "
                f"shape ({len(self.joint)},), but it returned {found}. For independent "
                "coordinates, use .to_event(1)."
            )
        return Component(joint, self.index, earlier)

    def describe(self) -> str:
        return f"coordinate {self.index} of the joint mechanism of {self.title}"


def members(function: PyroFunction, joint: Names, title: str) -> dict[str, Member]:
    """Each node's part of a joint mechanism."""
    return {name: Member(function, joint, index, title) for index, name in enumerate(joint)}


class Idle(Mechanism):
    """The mechanism of a node whose every value the design fixes."""

    family = "fixed"

    def __call__(self, /) -> Tensor:  # type: ignore[override]
        return torch.zeros((), dtype=torch.float64)

    def describe(self) -> str:
        return "set by whether, and how, the process ends"

    def to_dict(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Idle:
        return cls()


def as_mechanism(given: PyroFunction) -> Mechanism:
    """What the user gave, a function or a `Mechanism`, as a `Mechanism`."""
    return given if isinstance(given, Mechanism) else Function(given)


def _asked_for(function: PyroFunction, parents: Sequence[str]) -> tuple[str, ...]:
    """The parents that a function names as its arguments, or all if it takes `**parents`."""
    arguments = inspect.signature(function).parameters
    everything = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    return tuple(parent for parent in parents if everything or parent in arguments)


def check_arguments(function: PyroFunction, name: str, parents: Sequence[str]) -> None:
    """Refuse a mechanism that needs an argument which is not one of these parents."""
    strangers = [
        x.name
        for x in inspect.signature(function).parameters.values()
        if x.name not in parents
        and x.default is x.empty
        and x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
    ]
    if strangers:
        raise ModelError(
            f"The mechanism of {name!r} takes {listing(strangers)}, which is not among its "
            f"parents ({listing(parents, 30) or 'it has none'}). Add the edge to the graph, or "
            "remove the argument. A parent must exist at every stage that the mechanism covers."
        )
