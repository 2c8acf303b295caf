"""What fitted Q-iteration learns from: states, and the decisions that link them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from causalrl.counterfactuals.imputation import retrace
from causalrl.counterfactuals.step import run
from causalrl.counterfactuals.worlds import Worlds
from causalrl.data import Trajectories
from causalrl.policies.censoring import Censoring
from causalrl.policies.fair_states import FairStates
from causalrl.scm.records import Records
from causalrl.shortcuts import allowance, shortcut


@dataclass(frozen=True)
class Transitions:
    """A row for each decision. `now` and `then` are columns of `states`, (feature, state)."""

    states: np.ndarray
    person: np.ndarray
    step: np.ndarray
    now: np.ndarray
    then: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    """NaN where it was not recorded."""
    going_on: np.ndarray
    """The chance that the process did not end."""
    weight: np.ndarray
    """How much the row says about what comes next: 0 if the person was not seen again."""
    reward_weight: np.ndarray
    """How many decisions the row's reward stands for: 0 if it was not recorded."""
    copies: int = 1
    """How many sampled sets of worlds stand for each recorded decision."""


def recorded(weights: Censoring, rewards: np.ndarray) -> Transitions:
    """The decisions whose actions were recorded, between the states that the weights read."""
    data, features = weights.data, weights.states
    taken = data.values[str(data.schema.action)]
    person, step = rows = np.nonzero(data.decisions & ~np.isnan(taken))
    now = (data.followed.cumsum().reshape(data.followed.shape) - 1)[rows]
    going_on, weight = 1.0 - data.ends[rows], weights.sequel[rows]
    if data.horizon == 1:
        going_on, weight = np.zeros_like(going_on), np.ones_like(weight)
    return Transitions(
        features[:, data.followed],
        person,
        step,
        now,
        now + (step + 1 < data.lengths[person]),
        taken[rows].astype(int),
        rewards[rows],
        going_on,
        weight,
        weights.recorded(~np.isnan(taken + rewards))[rows],
    )


@dataclass(frozen=True)
class FairHistories:
    """Sampled fair states and what followed. Arrays are (..., copy, person, step)."""

    features: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    going_on: np.ndarray
    followed: np.ndarray


def copies_for(fair: FairStates, data: Trajectories, *, cheap: bool = False) -> int:
    """Sample the worlds several times if they are uncertain, unless the data are plentiful.

    The variance that sampling adds to Q falls as one over the copies, and where actions differ
    little it decides the policy. So a learner for which rows are `cheap` gets more.
    """
    model = fair.frozen.model
    coupled = [e for e in model.equations.values() if not model.nodes[e.node].held]
    certain = all(e.rule.exact for e in coupled) and fair.particles == 1
    records = Records.of(model, data)
    if certain and not records.gapped and not any(records.gaps(n).any() for n in model.outcomes):
        return 1
    rows, wanted = int(data.followed.sum()), 16 if cheap else 4
    room = max(50_000, min(200_000, 4_000_000 // len(fair.names()))) if cheap else 50_000
    if (copies := int(np.clip(allowance(room) // rows, 1, wanted))) < wanted:
        shortcut(f"The policy learnt from {copies} of {wanted} samples of each person's worlds.")
    return copies


@torch.no_grad()
def fair_histories(
    fair: FairStates, data: Trajectories, copies: int, rng: np.random.Generator
) -> FairHistories:
    """Every world of every person, with gaps filled from the model and all that was recorded.

    A last decision is followed by a simulated step. After a real death the other worlds go on,
    and the states must not tell which world was real.
    """
    model, schema, shares = fair.frozen.model, data.schema, fair.frozen.shares[0]
    draws = fair.frozen.take(np.zeros(copies, int))
    lengths = np.maximum(data.lengths, (data.acted * np.arange(2, data.steps + 2)).max(1))
    shape = copies, len(data), data.steps + 1
    features = np.zeros((len(fair.names()), *shape))
    action, reward, going_on = np.zeros(shape), np.full(shape, np.nan), np.ones(shape)
    worlds = Worlds.of(draws, data)
    for step in run(worlds, retrace(draws, data, rng), lengths):
        people, earner = worlds.people, step - schema.reward_is_state
        features[:, :, people, step] = fair.features(worlds, copies)
        action[:, people, step] = worlds.real(schema.action)
        if model.has_reward and earner >= 0:
            earned = worlds.everywhere(str(schema.reward), absent=0).numpy()
            reward[:, people, earner] = shares @ earned
        if schema.terminal:
            ended = worlds.everywhere(schema.terminal, absent=0).numpy()
            going_on[:, people, step] = 1 - shares @ ended
    if stages := model.graph.stages.get(str(schema.reward)):  # After them, nothing is left to earn.
        going_on[..., max(max(stages) - schema.reward_is_state, 0) :] = 0
    if traits := fair.trait_features:
        # In use, a trait is known from the past alone, so that is what the policy learns from.
        latest = np.minimum(np.arange(shape[-1]), data.lengths[:, None] - 1)
        known = np.take_along_axis(fair.histories(data)[-traits:], latest[None], -1)
        features[-traits:] = known[:, None]
    followed = np.arange(shape[-1]) < lengths[:, None]
    return FairHistories(features, action, reward, going_on, followed)


def fair_transitions(
    fair: FairStates, data: Trajectories, copies: int, rng: np.random.Generator
) -> Transitions:
    sampled = fair_histories(fair, data, copies, rng)
    followed = np.broadcast_to(sampled.followed, sampled.action.shape)
    rows = np.nonzero(np.broadcast_to(data.decisions, (copies, *data.decisions.shape)))
    now = (followed.cumsum().reshape(followed.shape) - 1)[rows]
    going_on = sampled.going_on[rows] * (data.horizon > 1)
    return Transitions(
        sampled.features[:, followed],
        rows[1],
        rows[2],
        now,
        now + 1,
        sampled.action[rows].astype(int),
        sampled.reward[rows],
        going_on,
        np.ones(len(now)),
        np.ones(len(now)),
        copies,
    )
