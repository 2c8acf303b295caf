"""Taking a frozen model through one person's history, a visit at a time.

A policy that runs a model keeps its values in the memory. At each visit it builds `worlds_before`,
puts those values back, and calls `advance`.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from causalrl.data.schema import ELAPSED, TIME
from causalrl.engine.layers import Observe
from causalrl.engine.step import Layer, from_decision, to_decision
from causalrl.engine.worlds import Worlds
from causalrl.model.model import Draws
from causalrl.policies.visit import Visit


def factual(values: np.ndarray | float) -> torch.Tensor:
    """Values by (person,) or (particle, person), as the factual world's: (particle, 1, person)."""
    return torch.tensor(np.atleast_2d(values))[:, None]


def worlds_before(visit: Visit, draws: Draws, n_others: int, *, resumed: bool) -> Worlds:
    """The visit's people, before their first step or, if `resumed`, at their last one."""
    clock = draws.model.schema.clock
    given = {name: visit.values[name] for name in draws.model.given}
    # An irregular clock runs on from the last visit, and a regular one from the first.
    passed = np.nan_to_num(visit.values[ELAPSED]) if clock.irregular else visit.step * clock.step
    given[TIME] = visit.time - passed
    worlds = Worlds.in_ring(draws, visit.world, given, n_others)
    if resumed:
        worlds.set_step(visit.step - 1)
    return worlds


def advance(
    worlds: Worlds, action: np.ndarray, seen: Mapping, *layers: Layer, outcomes: bool
) -> None:
    """Move the worlds through the `action` that followed their last decision, if they have had
    one, and on to the next, at which the factual world has the tensors that were `seen`.

    `layers` give the noise that those leave open. With `outcomes`, the model predicts the nodes
    that no policy sees, such as the reward.
    """
    if worlds.step >= 0:
        taken = Observe({str(worlds.schema.action): factual(action)})
        from_decision(worlds, [taken], outcomes=outcomes)
    to_decision(worlds, [Observe(seen), *layers], outcomes=outcomes)
