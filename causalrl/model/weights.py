"""Running a mechanism that holds weights, or tensors in single precision.

A network keeps its weights in itself, so no handler can give it a draw of them. Here every torch
function is intercepted instead: it gets the draw in place of each registered weight, and float64
in place of float32. The user's module is never changed, and nor is Pyro's parameter store.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import biject_to, constraints
from torch.overrides import TorchFunctionMode

from causalrl.constants.priors import PARAM_PRIOR_SCALE, WEIGHT_PRIOR_SCALE, WEIGHT_PRIOR_TAILS
from causalrl.errors import ModelError
from causalrl.model.handlers import INITIAL_VALUE, seeded
from causalrl.model.noise import supports
from causalrl.model.noise.rules import Distribution

_VALUE_PROPERTIES = "T", "mT", "data"
"""The properties of a tensor that hold its values. The others describe the tensor itself."""


class Substitution(TorchFunctionMode):
    """Gives every torch function float64 tensors, and draws in place of registered weights."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: dict[int, tuple[Tensor, Tensor]] = {}
        """By the id of each registered weight: that weight, and what stands in for it."""
        self.untrained: dict[int, Tensor] = {}
        """The tensors that asked for a gradient and were used as they are, by their ids."""

    def _substituted(self, given: Any) -> Any:
        if type(given) in (list, tuple):
            return type(given)(map(self._substituted, given))
        if not isinstance(given, Tensor):
            return given
        if id(given) in self.draws:
            return self.draws[id(given)][1]
        if given.requires_grad and given.is_leaf:
            self.untrained[id(given)] = given
        return _widened(given)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__get__" and func.__self__.__name__ not in _VALUE_PROPERTIES:
            return func(*args)
        named = {name: self._substituted(x) for name, x in (kwargs or {}).items()}
        return _widened(func(*self._substituted(args), **named))


def _widened(given: Any) -> Any:
    return given.double() if isinstance(given, Tensor) and given.dtype is torch.float32 else given


def _prior(initial: Tensor, constraint: Any, scale: float) -> Distribution:
    """Student's t for each unconstrained entry. Its tails let a weight be as large as it must."""
    transform = biject_to(constraint)
    zeros = torch.zeros(transform.inverse_shape(initial.shape), dtype=torch.float64)
    free = dist.StudentT(WEIGHT_PRIOR_TAILS, zeros, scale).to_event(zeros.ndim)
    return free if constraint is constraints.real else dist.TransformedDistribution(free, transform)


class _Params(Messenger):
    """Turns each `pyro.param` into a `pyro.sample`, whose value a module then computes with."""

    def __init__(self, substitution: Substitution, stored: Any) -> None:
        """`stored` is the state of the caller's own parameter store."""
        self.substitution = substitution
        self.stored = stored
        self.answers: dict[str, Tensor] = {}

    def _initial(self, message: Any) -> tuple[Tensor, Any]:
        """A parameter's first value, and its constraint."""
        name, *given = message["args"]
        if given:
            with seeded(0):
                initial = given[0]() if callable(given[0]) else given[0]
            return initial, message["kwargs"].get("constraint", constraints.real)
        # A PyroParam has just put itself into the store.
        for state in pyro.get_param_store().get_state(), self.stored:
            if name in state["params"]:
                constraint = state["constraints"][name]
                free = state["params"][name]
                return torch.distributions.transform_to(constraint)(free.detach()), constraint
        raise ModelError(f"pyro.param({name!r}) has no first value. Pass one after its name.")

    def _answer(self, message: Any) -> Tensor:
        """Draw a parameter. A module gets its own weight back, and keeps it."""
        untrained = dict(self.substitution.untrained)
        initial, constraint = self._initial(message)
        in_module = isinstance(initial, torch.nn.Parameter)
        if id(initial) in self.substitution.draws:  # Registered under two names.
            return initial
        value = pyro.sample(
            message["name"].replace("$$$", "."),
            _prior(initial, constraint, WEIGHT_PRIOR_SCALE if in_module else PARAM_PRIOR_SCALE),
            infer={INITIAL_VALUE: initial.detach().clone()},  # type: ignore[arg-type]
        )
        self.substitution.untrained = untrained
        if not in_module:
            return value
        self.substitution.draws[id(initial)] = initial, value.reshape(initial.shape)
        return initial

    def _pyro_param(self, message: Any) -> None:
        name = message["name"]
        if name not in self.answers:
            self.answers[name] = self._answer(message)
        for given in message["args"][1:]:
            if isinstance(given, torch.nn.Parameter) and id(given) not in self.substitution.draws:
                raise ModelError(f"two weights are named {name!r}. Give each module its own name.")
        message.update(value=self.answers[name], done=True, stop=True)


@contextmanager
def substituting() -> Iterator[Substitution]:
    """Run a mechanism in float64, with its `pyro.param` statements as sample sites."""
    substitution = Substitution()
    store = pyro.get_param_store()
    stored = store.get_state()
    with store.scope(), _Params(substitution, stored), substitution:
        yield substitution


class Substituted(dist.TorchDistribution):
    """A distribution that keeps its `Substitution`: a flow runs its network only when asked."""

    arg_constraints: ClassVar[Any] = {}

    def __init__(self, inner: Distribution, substitution: Substitution) -> None:
        self.inner = inner
        self.substitution = substitution
        super().__init__(inner.batch_shape, inner.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        with opened(self) as inner:
            return inner.support

    def expand(self, batch_shape: Any, _instance: Any = None) -> Substituted:
        with opened(self) as inner:
            return Substituted(inner.expand(batch_shape), self.substitution)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        with opened(self) as inner:
            return inner.sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        with opened(self) as inner:
            return supports.log_prob(inner, value)


@contextmanager
def opened(distribution: Distribution) -> Iterator[Distribution]:
    """The distribution as its mechanism returned it, with any `Substitution` in force."""
    if not isinstance(distribution, Substituted):
        yield distribution
        return
    with distribution.substitution:
        yield distribution.inner
