"""The Bellman backup, which every kind of Q-iteration repeats."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from causalrl.data import Trajectories
from causalrl.data.limits import FEW_STAGES
from causalrl.qlearning.learners import QFunction
from causalrl.qlearning.transitions import Transitions

_FEWEST = 50

Regression = Callable[[np.ndarray], tuple[QFunction, np.ndarray]]
"""From each decision's discounted future to a Q function, and what it makes its states worth."""


def full_stages(data: Trajectories, horizon: int | None) -> int:
    """The horizon, if the study has stages and enough people at each to learn its rule from them
    alone. Otherwise 0, as in a long series of like steps, even if a few lack the reward."""
    schema, rewarded = data.schema, data.exists(str(data.schema.reward)).mean() > 0.5
    if not horizon or horizon > (schema.horizon or 0):
        return 0
    if horizon > FEW_STAGES and rewarded and set(schema.stages) <= {schema.reward}:
        return 0
    enough = min(max(_FEWEST, len(data) / 10), len(data) / 2)
    return horizon if data.decisions.sum(0)[:horizon].min() >= enough else 0


def backups(
    rows: Transitions,
    gamma: float,
    stages: int,
    regression_on: Callable[[Transitions, Any], Regression],
    columns: tuple[int, ...] = (),
) -> Iterator[tuple[QFunction, np.ndarray]]:
    """Each Q function in turn, with the states' worth V, as Q <- r + gamma P(going on) V(s').

    With `stages`, each has a regression of its own, last first (Murphy 2005). Otherwise all rows
    share one, which goes on for ever. `regression_on` gets some decisions and the places of their
    states. V is (state, *columns).
    """
    worth = np.zeros((rows.states.shape[1], *columns))
    discount = rows.discount(gamma).reshape(-1, *[1] * len(columns))
    for stage in reversed(range(stages)):
        own, decided, states = rows.at(stage), rows.step == stage, rows.stage == stage
        if stage == stages - 1:  # Nothing follows, so it does not matter who was seen again.
            own = replace(own, going_on=0 * own.going_on, weight=own.reward_weight)
        q, worth[states] = regression_on(own, states)(discount[decided] * worth[rows.then[decided]])
        yield q, worth
    if not stages:
        regression = regression_on(rows, slice(None))
        while True:
            q, worth = regression(discount * worth[rows.then])
            yield q, worth


def rules_by_step(iterates: list[Any], horizon: int | None) -> list[Any]:
    """The kth iterate is the rule with k decisions left. With no horizon, the last is the rule."""
    left = range(horizon, 0, -1) if horizon else [len(iterates)]
    return [iterates[min(k, len(iterates)) - 1] for k in left]
