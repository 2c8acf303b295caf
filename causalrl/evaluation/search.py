"""A direct search over smooth policies, for the most value at each level of unfairness.

With histories h_w of the same person in each world, a softmax network π maximises

    E Σ_w share_w Σ_a π(a | h_w) Q(h_w, a)  -  Σ_{w<v} λ_wv E ½ Σ_a |π(a | h_w) - π(a | h_v)|.

Each λ rises while its pair of worlds is over the level, and falls while it is under (Cotter et
al. 2019). The histories come from many posterior draws, so the policy leans on no single one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalrl.counterfactuals.imputation import retrace
from causalrl.counterfactuals.layers import Chance
from causalrl.counterfactuals.simulation import Population
from causalrl.counterfactuals.step import run
from causalrl.counterfactuals.worlds import Worlds
from causalrl.data import Schema, Trajectories
from causalrl.evaluation.deployed import Goal, groups_for, living
from causalrl.evaluation.plan import Plan
from causalrl.mechanisms import network
from causalrl.policies.acting import Consultation, Follow
from causalrl.policies.greedy import Greedy
from causalrl.policies.learners import Network
from causalrl.policies.protocol import Reading
from causalrl.policies.smooth import Smooth
from causalrl.policies.visit import Memory, Visit
from causalrl.progress import track
from causalrl.scm.model import Draws
from causalrl.seeds import stream
from causalrl.shortcuts import allowance, shortcut

_HISTORIES, _DRAWS = 150_000, 25
_UNITS, _STEPS, _BATCH, _RATE, _DUAL_RATE = 24, 800, 1200, 0.02, 0.03
_BARRED = -1e4


@dataclass(frozen=True, eq=False, repr=False)
class _Probe(Reading):
    """Answers with the Q values, the actions that may be taken and the network's inputs."""

    schema: Schema = field()
    policy: Smooth = field()

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        inputs, values, allowed, memory = self.policy.inputs(visit, memory)
        return np.vstack([values - values.mean(0), allowed, inputs]).T, memory


@dataclass
class _Histories:
    """The probe's answers, (decision, world, label), and how much each decision counts."""

    answers: list[Tensor] = field(default_factory=list)
    weights: list[np.ndarray] = field(default_factory=list)

    def add(self, answers: Tensor, weights: np.ndarray) -> None:
        weights = np.broadcast_to(weights, answers.shape[1::2])
        self.answers.append(answers.permute(1, 3, 2, 0)[torch.tensor(weights > 0)].float())
        self.weights.append(weights[weights > 0])

    def batches(self, size: int, count: int, rng: np.random.Generator) -> tuple[Tensor, np.ndarray]:
        weights = np.concatenate(self.weights)
        return torch.cat(self.answers), rng.choice(
            len(weights), (count, size), p=weights / weights.sum()
        )


def _on_record(
    probe: _Probe, draws: Draws, data: Trajectories, rng: np.random.Generator
) -> _Histories:
    people = allowance(_HISTORIES) / (
        len(draws) * data.schema.worlds * data.decisions.sum(1).mean()
    )
    if (people := max(int(people), 200)) < len(data):
        shortcut(f"The search for smooth policies read {people:,} people's records.")
        data = data.take(np.sort(rng.permutation(len(data))[:people]))
    worlds, asked, found = Worlds.of(draws, data), Consultation([probe], data), _Histories()
    for step in run(
        worlds, retrace(draws, data, rng), data.lengths.clip(max=data.horizon), outcomes=False
    ):
        found.add(asked.everywhere(worlds)[0], (data.attended[:, step] * data.mass)[worlds.people])
    return found


def _in_use(
    probe: _Probe,
    actor: Greedy,
    draws: Draws,
    data: Trajectories,
    goal: Goal,
    rng: np.random.Generator,
) -> _Histories:
    people = allowance(_HISTORIES) // (len(draws) * data.schema.worlds * goal.horizon)
    world, asked = groups_for(draws, people), Consultation([actor, probe])
    worlds = Population.like(draws.model, data, world, len(draws), rng).worlds(draws, others=True)
    weights, found = draws.shares[:, world] / np.bincount(world)[world], _Histories()
    for alive in living(worlds, run(worlds, [Follow(rng, asked), Chance(rng)], goal.horizon)):
        found.add(asked.everywhere(worlds)[1], weights * alive)
    return found


def _trained(
    sets: Sequence[_Histories],
    levels: Sequence[float],
    shares: np.ndarray,
    limits: np.ndarray,
    plan: Plan,
    rng: np.random.Generator,
) -> list[Network]:
    """A network for each level, all at once. The last set is the one whose shares are limited."""
    count, steps, size = len(limits), allowance(_STEPS), max(_BATCH // len(sets) // len(shares), 32)
    tables, picks = zip(*(x.batches(size, steps, rng) for x in sets), strict=True)
    inputs = tables[0][..., 2 * count :].flatten(0, 1)
    centre, spread = inputs.mean(0), inputs.std(0, correction=0)
    spread = spread.where(spread > 1e-6 * centre.abs(), 1)
    unit = float(tables[0][..., :count].std(correction=0)) or 1.0
    layers: list[Any] = [
        tuple(
            (scale * x).float().reshape(-1, x.shape[-1]).repeat(len(levels), 1, 1).requires_grad_()
            for x in layer
        )
        for layer, scale in zip(
            network.new_layers([len(centre), _UNITS, count], rng), (0.5, 0.1), strict=True
        )
    ]
    optimiser = torch.optim.Adam([x for layer in layers for x in layer], _RATE)
    (one, other), goals = np.triu_indices(len(shares), 1), torch.tensor(levels)[:, None, None]
    costs = torch.full((len(levels), len(sets), len(one)), 1 / len(sets) / len(one))
    prices, mass, room = (
        torch.zeros(len(levels), count),
        *(torch.tensor(x).float() for x in (shares, limits)),
    )
    for step in track(range(steps), "Smooth policies", plan.progress):
        batch = torch.stack([x[own[step]] for x, own in zip(tables, picks, strict=True)])
        values, allowed, x = batch.tensor_split([count, 2 * count], -1)
        with torch.enable_grad():
            logits = network.forward(layers, ((x - centre) / spread).flatten(0, 2))
            logits = logits.unflatten(1, batch.shape[:3]) + _BARRED * (1 - allowed)
            logs = logits.log_softmax(-1)  # (level, set, decision, world, action)
            chances, left = logs.exp(), 1 - step / steps
            # A fading bonus for entropy keeps the softmax from settling on one action too soon.
            worth = (chances * (values / unit - 0.1 * left**2 * logs * allowed)).sum(-1).mean(
                (1, 2)
            ) @ mass
            gaps = (chances[:, :, :, one] - chances[:, :, :, other]).abs().sum(-1).mean(2) / 2
            used = mass @ chances[:, -1].mean(1)
            optimiser.zero_grad()
            ((costs * gaps).sum() + (prices * used).sum() - worth.sum()).backward()
        optimiser.param_groups[0]["lr"] = _RATE * min(2 * left + 0.02, 1)
        optimiser.step()
        over = (gaps.detach() / goals - 1).clamp(-1, 1)
        costs = (costs * (_DUAL_RATE * over).exp()).clamp(1e-2 / len(one), 100)
        prices = (prices + 10 * _DUAL_RATE * (used.detach() - room)).clamp(min=0)
    middle, width = [x[:, None].double().numpy() for x in (centre, spread)]
    return [
        Network(
            middle,
            width,
            [
                (w[k].detach().double().numpy(), b[k, 0].detach().double().numpy())
                for w, b in layers
            ],
        )
        for k in range(len(levels))
    ]


def smooth_policies(
    full: Greedy, levels: Sequence[float], draws: Draws, data: Trajectories, goal: Goal, plan: Plan
) -> list[Smooth]:
    """One for each level of unfairness, both logged and when the unconstrained policy `full` acts.

    They keep its guard, and come near its capacities.
    """
    rng, blank = stream(plan.seed, 18), Smooth(data.schema, full.critics)
    probe, draws = _Probe(data.schema, blank), draws.take(slice(allowance(_DRAWS)))
    sets = _on_record(probe, draws, data, rng), _in_use(probe, full, draws, data, goal, rng)
    limits = np.array(full.ration.limits) if full.ration else np.ones(len(data.schema.actions))
    found = _trained(sets, levels, draws.shares.mean(0), limits, plan, rng)
    return [replace(blank, network=one) for one in found]
