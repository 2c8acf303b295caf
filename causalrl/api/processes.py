"""Benchmark processes with known equations, as Pyro models.

`linear` is the example of PyCFRL's documentation and `root` is the non-linear one, both after
Wang et al. (2025). Each gives the mechanisms of the first state, the later ones and the reward.
`delta` is how strongly the group acts on states and rewards.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import networkx as nx
from pyro.distributions import Bernoulli, Normal
from torch import Tensor

from causalrl._runtime.torch_state import one_thread
from causalrl.api.posterior import Posterior
from causalrl.errors import ModelError, listing
from causalrl.inference import known
from causalrl.model.graph import Graph
from causalrl.model.specification import INITIAL, Specification


def logged_care(group: Tensor) -> Bernoulli:
    """The behaviour policy: one group is treated a fifth of the time, and the other four fifths."""
    return Bernoulli(0.2 + 0.6 * group.double())


def linear(delta: float, spread: bool = False) -> tuple:
    """Linear states and rewards. With `spread`, the states' noise has an SD of 0.5 in one group
    and 1.5 in the other."""

    def noisy(mean: Tensor, group: Tensor) -> Normal:
        return Normal(mean, 0.5 + group.double() if spread else 1.0)

    def initial(group: Tensor) -> Normal:
        return noisy(delta * group.double() - 0.3, group)

    def state(group: Tensor, state_prev: Tensor, action_prev: Tensor) -> Normal:
        lean = delta * (group.double() - 0.5)
        push = action_prev.double() - 0.5
        carry = 0.5 + 0.3 * (lean + push)
        return noisy(carry * state_prev + lean + 0.4 * push * (1 + lean) - 0.3, group)

    def reward(group: Tensor, state: Tensor, action: Tensor) -> Normal:
        lean = delta * group.double()
        untreated = (0.3 + 0.2 * lean) * state + 0.5 * lean - 0.3
        return Normal(untreated + action * (0.5 + 0.7 * state - lean), 1.0)

    return initial, state, reward


def root(delta: float) -> tuple:
    """States act through a signed square root, and the reward has no noise."""

    def initial(group: Tensor) -> Normal:
        return Normal(0.8 * delta * group.double() - 0.7, 1.0)

    def state(group: Tensor, state_prev: Tensor, action_prev: Tensor) -> Normal:
        lean = delta * group.double()
        push = action_prev.double() - 0.5
        slope = 0.5 + 0.6 * (push + lean) + 0.8 * lean * push
        level = 0.8 * (lean - push - lean * push) - 1
        return Normal(level + slope * state_prev.sign() * state_prev.abs().sqrt(), 1.0)

    def reward(group: Tensor, state: Tensor, action: Tensor) -> Tensor:
        lean = delta * group.double()
        push = action.double() - 0.5
        slope = 0.3 + 0.6 * push - lean + 0.5 * lean * push
        level = 0.1 + 0.3 * push + lean * (0.4 - 1.6 * push)
        return level + slope * state.sign() * state.abs().sqrt()

    return initial, state, reward


PROCESSES: dict[str, Callable] = {
    "linear": linear,
    "spread": partial(linear, spread=True),
    "root": root,
}


@one_thread()
def process(name: str = "linear", *, delta: float = 1.0) -> Posterior:
    """A benchmark whose equations are known: "linear", "spread" or "root".

    `simulate` gives logged data from it, and an audit against it gives a policy's true figures.
    `delta` is how strongly the group acts on states and rewards.
    """
    if name not in PROCESSES:
        raise ModelError(f"Unknown process {name!r}. Choose from {listing(PROCESSES)}.")
    edges = [(cause, "state") for cause in ("group", "state_prev", "action_prev")]
    edges += [(cause, "reward") for cause in ("group", "state", "action")]
    initial, state, reward = PROCESSES[name](delta)
    spec = Specification(
        Graph(nx.DiGraph(edges), ("group",), "action", "reward"),
        {
            ("state", INITIAL): initial,
            ("state", None): state,
            ("reward", None): reward,
            ("action", None): logged_care,
        },
    )
    schema = known.schema_of(spec, dict.fromkeys(["group", "action"], (0, 1)))
    return Posterior(known.from_values(spec, schema, {}))
