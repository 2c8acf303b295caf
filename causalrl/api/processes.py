"""Benchmark processes with known equations, as Pyro models.

`linear` is the example of PyCFRL's documentation and `root` is the non-linear one, both after
Wang et al. (2025). `delta` is how strongly the group acts on states and rewards.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import networkx as nx
import pyro.distributions as dist
from torch import Tensor

from causalrl.model.graph import Graph
from causalrl.model.noise.rules import Distribution
from causalrl.model.specification import INITIAL, Specification

LEVELS = {"group": (0, 1), "action": (0, 1)}


def logged_care(group: Tensor) -> Distribution:
    """One group is treated a fifth of the time, and the other four fifths."""
    return dist.Bernoulli(0.2 + 0.6 * group.double())


def _process(*mechanisms: Callable[..., Any]) -> Specification:
    """From the mechanisms of the first state, the later ones and the reward."""
    edges = [(cause, "state") for cause in ("group", "state_prev", "action_prev")]
    edges += [(cause, "reward") for cause in ("group", "state", "action")]
    places = ("state", INITIAL), ("state", None), ("reward", None), ("action", None)
    graph = Graph(nx.DiGraph(edges), ("group",), "action", "reward")
    return Specification(graph, dict(zip(places, (*mechanisms, logged_care), strict=True)))


def linear(delta: float) -> Specification:
    def initial(group: Tensor) -> Distribution:
        return dist.Normal(delta * group.double() - 0.3, 1.0)

    def state(group: Tensor, state_prev: Tensor, action_prev: Tensor) -> Distribution:
        lean, push = delta * (group.double() - 0.5), action_prev.double() - 0.5
        carry = 0.5 + 0.3 * (lean + push)
        return dist.Normal(carry * state_prev + lean + 0.4 * push * (1 + lean) - 0.3, 1.0)

    def reward(group: Tensor, state: Tensor, action: Tensor) -> Distribution:
        lean = delta * group.double()
        untreated = (0.3 + 0.2 * lean) * state + 0.5 * lean - 0.3
        return dist.Normal(untreated + action * (0.5 + 0.7 * state - lean), 1.0)

    return _process(initial, state, reward)


def spread(delta: float) -> Specification:
    """`linear`, with a state noise of SD 0.5 in one group and 1.5 in the other."""
    base = linear(delta)

    def initial(group: Tensor) -> Distribution:
        return dist.Normal(base.mechanisms["state", INITIAL](group).loc, 0.5 + group.double())

    def state(group: Tensor, state_prev: Tensor, action_prev: Tensor) -> Distribution:
        return dist.Normal(
            base.mechanisms["state", None](group, state_prev, action_prev).loc, 0.5 + group.double()
        )

    return _process(initial, state, base.mechanisms["reward", None])


def root(delta: float) -> Specification:
    """States act through a signed square root, and the reward has no noise."""

    def initial(group: Tensor) -> Distribution:
        return dist.Normal(0.8 * delta * group.double() - 0.7, 1.0)

    def state(group: Tensor, state_prev: Tensor, action_prev: Tensor) -> Distribution:
        lean, push = delta * group.double(), action_prev.double() - 0.5
        slope = 0.5 + 0.6 * (push + lean) + 0.8 * lean * push
        level = 0.8 * (lean - push - lean * push) - 1
        return dist.Normal(level + slope * state_prev.sign() * state_prev.abs().sqrt(), 1.0)

    def reward(group: Tensor, state: Tensor, action: Tensor) -> Tensor:
        lean, push = delta * group.double(), action.double() - 0.5
        slope = 0.3 + 0.6 * push - lean + 0.5 * lean * push
        return (
            0.1 + 0.3 * push + lean * (0.4 - 1.6 * push) + slope * state.sign() * state.abs().sqrt()
        )

    return _process(initial, state, reward)


PROCESSES = {"linear": linear, "spread": spread, "root": root}
