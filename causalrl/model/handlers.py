"""Running a Pyro function with chosen parameters, and leaving no trace in Pyro or torch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from causalrl.errors import ModelError

# Pyro's handler stack and torch's generator belong to the process, so threads take turns.
_TURN = threading.RLock()

INITIAL_VALUE = "initial_value"
"""The key, in a site's `infer`, of the value that a `pyro.param` starts from."""


@contextmanager
def unvalidated() -> Iterator[None]:
    """Suspend torch's argument checks, which cannot run under `vmap`; results are checked."""
    with _TURN:
        before = Distribution._validate_args
        Distribution.set_default_validate_args(False)
        try:
            yield
        finally:
            Distribution.set_default_validate_args(before)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generator for code that cannot be handed one, and put it back afterwards."""
    with _TURN, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class _Thawing(TorchFunctionMode):
    """Gives every torch function ordinary copies of the inference tensors among its arguments."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def thawed(x: Any) -> Any:
            return x.clone() if isinstance(x, Tensor) and x.is_inference() else x

        args, kwargs = map_aggregate((args, kwargs or {}), thawed)
        return func(*args, **kwargs)


def thawing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function's gradients pass by tensors that were made under `torch.inference_mode`.

    A user's mechanism may hold such constants. Copying them slows every operation, so the function
    is first tried without.
    """

    @wraps(function)
    def tried(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (ModelError, RuntimeError) as error:
            if "Inference tensors" not in str(error):
                raise
        with _Thawing():
            return function(*args, **kwargs)

    return tried


def shared(name: str, prior: Any) -> Tensor:
    """In place of `pyro.sample` in a mechanism, draw a parameter that other mechanisms use too.

    Every mechanism that asks for this `name` gets the same value, and must give the same `prior`.
    The prior counts once, and the site is `name` itself, with no node before it.
    """
    return pyro.sample(name, prior, infer={"shared": True})  # type: ignore[arg-type]


def _site(scope: str, message: Any) -> str:
    """A site's name in the model: its equation's name and then its own, unless it is shared."""
    return message["name"] if message["infer"].get("shared") else f"{scope}.{message['name']}"


class Parameters(Messenger):
    """Answer each `pyro.sample` from `values`, or else from its prior, and keep it from Pyro.

    `scope` is the equation's. Afterwards `sites` holds the prior and the value of each site
    that the mechanism drew. `shared` names those that it drew with `shared`, and `weights` those
    that stand for a `pyro.param`, which has its first value in place of a draw from the prior.
    """

    def __init__(self, scope: str, values: Mapping[str, Tensor]) -> None:
        self.scope = scope
        self.values = values
        self.sites: dict[str, tuple[Any, Tensor]] = {}
        self.shared: set[str] = set()
        self.weights: set[str] = set()

    def _pyro_sample(self, message: Any) -> None:
        message["stop"] = True
        if site_is_subsample(message) or message["infer"].get("_deterministic"):
            return
        if message["is_observed"]:
            raise ModelError(
                f"the site {message['name']!r} is observed. Return the node's distribution, and "
                "use pyro.sample for parameters only."
            )
        name = _site(self.scope, message)
        if name not in self.sites:
            value = self.values.get(name, message["infer"].get(INITIAL_VALUE))
            value = message["fn"].sample().double() if value is None else value
            self.sites[name] = message["fn"], value
        elif name not in self.shared:
            raise ModelError(f"two sites are named {message['name']!r}. Rename one.")
        if message["infer"].get("shared"):
            self.shared.add(name)
        if INITIAL_VALUE in message["infer"]:
            self.weights.add(name)
        message.update(value=self.sites[name][1], done=True)

    def _pyro_param(self, message: Any) -> None:
        raise ModelError(
            f"pyro.param({message['name']!r}) must be called at every run, or at none."
        )


@dataclass(eq=False)
class Scope(Messenger):
    """Put a node's name before the names of its sites and plates, for the handlers further out.

    What they give is kept in `drawn`, so that they see a shared site only once.
    """

    scope: str
    drawn: dict[str, Tensor]

    def _pyro_sample(self, message: Any) -> None:
        if "_site" in message:  # `poutine.do` sends a copy of the message through again.
            return
        name = message["name"] = message["_site"] = _site(self.scope, message)
        if message["infer"].get("shared") and name in self.drawn:
            message.update(value=self.drawn[name], done=True, stop=True)
        message["cond_indep_stack"] = tuple(
            plate._replace(name=f"{self.scope}.{plate.name}")
            for plate in message["cond_indep_stack"]
        )

    def _pyro_post_sample(self, message: Any) -> None:
        # Parents are float64, and a product of matrices refuses mixed precision.
        if message["value"].is_floating_point():
            message["value"] = message["value"].double()
        self.drawn[message["_site"]] = message["value"]
