"""Running a Pyro function with chosen parameters, and leaving no trace in Pyro or torch."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from causalrl.errors import ModelError

# Pyro's handler stack and torch's generator belong to the process, so threads take turns.
_TURN = threading.RLock()


@contextmanager
def unvalidated() -> Iterator[None]:
    """Suspend torch's argument checks, which cannot run under `vmap`; results are checked."""
    with _TURN:
        before = torch.distributions.Distribution._validate_args
        torch.distributions.Distribution.set_default_validate_args(False)
        try:
            yield
        finally:
            torch.distributions.Distribution.set_default_validate_args(before)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generator for code that cannot be handed one, and put it back afterwards."""
    with _TURN, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _is_parameter(message: Any) -> bool:
    if site_is_subsample(message) or message["infer"].get("_deterministic"):
        return False
    if message["is_observed"]:
        raise ModelError(
            f"the site {message['name']!r} is observed. Return the node's distribution, and use "
            "pyro.sample for parameters only."
        )
    return True


class Parameters(Messenger):
    """Answer each `pyro.sample` from `values`, or from its prior if there are none."""

    def __init__(self, scope: str, values: Mapping[str, Tensor] | None) -> None:
        super().__init__()
        self.scope, self.values = scope, values
        self.sites: dict[str, tuple[Any, Tensor]] = {}

    def _pyro_sample(self, message: Any) -> None:
        message["stop"] = True
        if not _is_parameter(message):
            return
        name = f"{self.scope}.{message['name']}"
        if name in self.sites:
            raise ModelError(f"two sites are named {message['name']!r}. Rename one.")
        value = message["fn"].sample().double() if self.values is None else self.values[name]
        self.sites[name] = message["fn"], value
        message["value"], message["done"] = value, True

    def _pyro_param(self, message: Any) -> None:
        raise ModelError(
            f"pyro.param({message['name']!r}) has no posterior. Give it a prior with pyro.sample."
        )


class Scope(Messenger):
    """Put a node's name before the names of its sites and plates, for the handlers further out."""

    def __init__(self, scope: str) -> None:
        super().__init__()
        self.scope = scope

    def _pyro_sample(self, message: Any) -> None:
        message["name"] = f"{self.scope}.{message['name']}"
        message["cond_indep_stack"] = tuple(
            plate._replace(name=f"{self.scope}.{plate.name}")
            for plate in message["cond_indep_stack"]
        )

    def _pyro_post_sample(self, message: Any) -> None:
        # Parents are float64, and a product of matrices refuses mixed precision.
        if message["value"].is_floating_point():
            message["value"] = message["value"].double()
