"""Choosing how far ahead a policy with a long memory should look.

Running summaries are only roughly a Markov state. Each round of Q-iteration multiplies what they
get wrong by the worth of a lasting trait, which far exceeds any action's effect. So a short
lookahead can be the better one (Jiang et al. 2015), and simulation in the model says which is.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from causalrl.data import Trajectories
from causalrl.evaluation.deployed import Goal, values
from causalrl.evaluation.plan import Plan
from causalrl.policies.greedy import Critic, Greedy
from causalrl.scm.model import Draws

_REPEATS = 8
_FADED = 0.02  # A step that is discounted to less than this cannot change the order.


def best_lookahead(
    critics: Sequence[Critic], centre: Draws, data: Trajectories, gamma: float, seed: int
) -> Critic:
    """Of critics that look ever further ahead, the last that is as good as any, but for noise."""
    policies = [Greedy(data.schema, (critic,)) for critic in critics]
    draws, plan = centre.take(np.zeros(_REPEATS, int)), Plan(seed, workers=1, progress=False)
    goal = Goal(
        gamma, int(((gamma ** data.waits.mean()) ** np.arange(data.horizon) >= _FADED).sum())
    )
    worth = [value for value, _ in values(policies, draws, data, goal, plan)]
    best = max(worth, key=lambda value: value.mean)
    losses = [best - value for value in worth]
    return [c for c, loss in zip(critics, losses, strict=True) if loss.mean <= loss.mc_error][-1]
