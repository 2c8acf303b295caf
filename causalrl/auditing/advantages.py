"""The value of each action to one person at one decision, by simulation in every draw.

With h the person's history so far, Q(h, a) is the expected discounted reward if a is taken now and
the policy π decides from then on. The advantage is Q(h, a) - Σ_b π(b | h) Q(h, b).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.slices import spans
from causalrl.auditing.findings import PolicyAudit
from causalrl.auditing.result import summarised
from causalrl.constants.work import MAX_ADVANTAGE_FUTURES, MIN_ADVANTAGE_FUTURES
from causalrl.data import Trajectories
from causalrl.data.ingest.grid import time_name
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.step import Message
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.deployed import discounted_rewards
from causalrl.evaluation.plan import cost, piece
from causalrl.inference.behaviour import with_behaviour
from causalrl.inference.latent.imputation import complete
from causalrl.policies.protocol import replays
from causalrl.policies.runner import Follow, SimulatedRunner


@dataclass(frozen=True)
class _Depart(Follow):
    """The recorded actions, then this one, and then the policy's. It is shown every step."""

    step: int
    action: int
    chosen: np.ndarray
    """Receives the policy's own probabilities at that step: (draw, copy, action)."""

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        message = messages[0]
        recorded = message.value
        super().before(worlds, messages)
        if not message.node.is_action:
            return
        if worlds.step < self.step:
            message.value = recorded
        elif worlds.step == self.step:
            value = worlds.schema.action_column.values[self.action]
            message.value = torch.full((1, 1, len(worlds)), value, dtype=torch.float64)
            self.chosen[:] = self.runner.real(worlds)[0][:, 0]


def _until(data: Trajectories, step: int) -> Trajectories:
    """What was known when that step's decision was due."""
    values = {n: x if x.ndim == 1 else x[:, : step + 1].copy() for n, x in data.values.items()}
    for name in data.schema.events:
        values[name][:, step] = np.nan
    return replace(data, present=data.present[:, : step + 1], values=values, weights=None)


def advantages(audit: PolicyAudit, person: Trajectories, step: int) -> pd.DataFrame:
    """Each allowed action's advantage at one person's step. Futures come in antithetic pairs, and
    every action meets the same noise."""
    policy = audit._asked
    plan = audit.context.plan
    goal = audit.context.goal
    past = _until(person, step)
    schema = past.schema
    draws = with_behaviour(audit.context.fit, past).audited
    # A study or a plan that ends has so many decisions left. Any other looks as far as ever.
    planned = getattr(getattr(policy, "convergence", None), "horizon", None)
    if schema.finite or goal.gamma == 1 or planned:
        goal = replace(goal, horizon=max(goal.horizon - step, 1))
    actions = np.flatnonzero(past.choices[0, step])
    load = draws.model, replays(policy), 1
    work = cost(*load) * (step + goal.horizon) * len(actions) * len(draws)
    wanted = min(plan.work / 4 / work, MAX_ADVANTAGE_FUTURES * plan.effort)
    copies = past.take(np.zeros(int(max(wanted, MIN_ADVANTAGE_FUTURES)) // 2 * 2, int))
    returns, chosen = np.zeros((2, len(draws), len(copies), len(schema.actions)))
    for number, which in enumerate(spans(len(draws), piece(*load) // len(copies))):
        some = draws.take(which)
        recorded = Recorded(complete(some, copies, stream(plan.seed, Stream.ADVANTAGES, number, 0)))
        for action in actions.tolist():
            rng = stream(plan.seed, Stream.ADVANTAGES, number, 1)
            depart = _Depart(rng, SimulatedRunner([policy], copies), step, action, chosen[which])
            layers = recorded, depart, FreshNoise(rng, mirrored=True)
            rewards = discounted_rewards(Worlds.of(some, copies, 0), layers, goal, step)
            returns[which, :, action] = schema.sign * sum(map(sum, rewards))
    returns = returns[..., actions]
    chosen = chosen[..., actions]
    chosen /= chosen.sum(-1, keepdims=True)
    pairs = np.mean(np.split(returns - (chosen * returns).sum(-1, keepdims=True), 2, 1), 0)
    means = pairs.mean(1)
    best = means >= means.max(1, keepdims=True) - 1e-12
    table = summarised(
        means, [schema.actions[k] for k in actions], schema.treatments or schema.action
    ).assign(
        probability_best=(best / best.sum(1, keepdims=True)).mean(0),
        chosen=chosen.mean((0, 1)),
        noise=np.sqrt(pairs.var(1, ddof=1).mean(0) / pairs.shape[1]),
    )
    if schema.has_time:
        table.columns.name = f"{schema.time} {time_name(schema, past.times[0, step])}"
    return table
