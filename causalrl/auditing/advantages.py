"""What each action is worth to one person at one decision, by simulation in every draw.

With h the person's history so far, Q(h, a) is the expected discounted reward if a is taken now and
the policy π decides from then on. The advantage is Q(h, a) - Σ_b π(b | h) Q(h, b).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch

from causalrl._runtime.parallel import spans
from causalrl._runtime.seeds import Stream, stream
from causalrl.auditing.findings import PolicyAudit
from causalrl.auditing.result import summarised
from causalrl.data import Trajectories
from causalrl.data.ingest.grid import time_name
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.step import Message
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.deployed import ValueDefinition, earnings
from causalrl.evaluation.plan import cost, piece
from causalrl.inference.behaviour import with_care
from causalrl.inference.latent.imputation import complete
from causalrl.model.model import Draws
from causalrl.model.nodes import Phase
from causalrl.policies.protocol import Policy, replays
from causalrl.policies.runner import Follow, SimulatedRunner
from causalrl.policies.visit import Visit

_FUTURES = 20, 2000  # The fewest and the most that are simulated for each draw and action.


@dataclass(frozen=True)
class _Depart(Follow):
    """The recorded actions, then this one, and then the policy's. It is shown every step."""

    step: int
    action: int
    answers: list[np.ndarray] = field(default_factory=list)
    """What the policy would have done at that step, once it has been reached."""

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        message, recorded = messages[0], messages[0].value
        super().before(worlds, messages)
        if message.node.phase == Phase.ACTION and worlds.step < self.step:
            message.value = recorded
        elif message.node.phase == Phase.ACTION and worlds.step == self.step:
            message.value = torch.full((1, 1, len(worlds)), self.action, dtype=torch.float64)
            self.answers.append(self.probabilities(worlds))


def _until(data: Trajectories, step: int) -> Trajectories:
    """What was known when that step's decision was due."""
    values = {n: x if x.ndim == 1 else x[:, : step + 1].copy() for n, x in data.values.items()}
    for name in data.schema.events:
        values[name][:, step] = np.nan
    return replace(data, present=data.present[:, : step + 1], values=values, weights=None)


def _futures(
    policy: Policy,
    draws: Draws,
    copies: Trajectories,
    actions: np.ndarray,
    goal: ValueDefinition,
    seed: tuple[int, ...],
) -> tuple[np.ndarray, np.ndarray]:
    """Each future's advantage, and the policy's probability: (draw, copy, action). Every action
    meets the same noise."""
    records, step, totals = complete(draws, copies, stream(*seed, 0)), copies.steps - 1, []
    for action in actions:
        rng = stream(*seed, 1)
        depart = _Depart(rng, SimulatedRunner([policy], copies), step, action)
        layers = Recorded(records), depart, FreshNoise(rng, mirrored=True)
        totals.append(earnings(Worlds.of(draws, copies, 0), layers, goal, step))
    worth = np.stack(totals, -1)
    probabilities = np.broadcast_to(depart.answers[0][..., actions], worth.shape)
    probabilities = probabilities / probabilities.sum(-1, keepdims=True)
    return worth - (probabilities * worth).sum(-1, keepdims=True), probabilities


def advantages(findings: PolicyAudit, person: Trajectories, step: int) -> pd.DataFrame:
    context, policy, past = findings.context, findings._asked, _until(person, step)
    draws, schema, goal = with_care(context.fit, past).audited, past.schema, context.goal
    # A study or a plan that ends has so many decisions left. Any other looks as far as ever.
    planned = getattr(getattr(policy, "convergence", None), "horizon", None)
    if schema.finite or goal.gamma == 1 or planned:
        goal = replace(goal, horizon=max(goal.horizon - step, 1))
    actions = np.flatnonzero(Visit.recorded(past, np.zeros(1, int), step).choices[0])
    each = cost(draws.model, replays(policy), 1) * (step + goal.horizon) * len(actions)
    fewest, most = _FUTURES
    wanted = min(context.plan.work / 4 / each / len(draws), most * context.plan.effort)
    copies = past.take(np.zeros(int(max(wanted, fewest)) // 2 * 2, int))
    parts = [
        _futures(
            policy,
            draws.take(which),
            copies,
            actions,
            goal,
            (context.plan.seed, Stream.ADVANTAGES, k),
        )
        for k, which in enumerate(
            spans(len(draws), piece(draws.model, replays(policy), 1) // len(copies))
        )
    ]
    gains, probabilities = map(np.concatenate, zip(*parts, strict=True))
    pairs = np.mean(np.split(gains, 2, 1), 0)
    means = pairs.mean(1)
    best = np.isclose(means, means.max(1, keepdims=True), rtol=0, atol=1e-12)
    index = pd.Index([schema.actions[k] for k in actions], name=schema.action)
    when = f"{schema.time} {time_name(schema, past.times[0, step])}" if schema.has_time else None
    return (
        summarised(means, index)
        .rename_axis(columns=when)
        .assign(
            probability_best=(best / best.sum(1, keepdims=True)).mean(0),
            chosen=probabilities.mean((0, 1)),
            noise=np.sqrt(pairs.var(1, ddof=1).mean(0) / pairs.shape[1]),
        )
    )
