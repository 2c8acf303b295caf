"""A direct search over smooth policies, on histories from many of the posterior's draws."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from causalrl.counterfactuals.imputation import retrace
from causalrl.counterfactuals.layers import Chance
from causalrl.counterfactuals.simulation import Population
from causalrl.counterfactuals.step import run
from causalrl.counterfactuals.worlds import Worlds
from causalrl.data import Schema, Trajectories
from causalrl.data.schema import existence
from causalrl.evaluation.deployed import Goal, living
from causalrl.evaluation.people import groups_for
from causalrl.evaluation.plan import Plan
from causalrl.policies.acting import Consultation, Follow
from causalrl.policies.descent import Descent, Histories
from causalrl.policies.greedy import Critic, Greedy
from causalrl.policies.protocol import Reading
from causalrl.policies.smooth import Smooth
from causalrl.policies.visit import Memory, Visit
from causalrl.progress import track
from causalrl.scm.model import Draws
from causalrl.seeds import stream
from causalrl.shortcuts import allowance, shortcut

_FEW, _MANY, _DRAWS = 60_000, 300_000, 25
_ROUNDS, _STEPS, _SLACK = 20, 50, 4.0
_FIRST, _LAST = 2, 5  # How many times longer than the others these rounds are.


@dataclass(frozen=True, eq=False, repr=False)
class _Probe(Reading):
    """Answers with the Q values, the actions that may be taken and the network's inputs."""

    schema: Schema = field()
    policy: Smooth = field()
    critic: Critic = field()

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        values = self.critic.values(visit, self.policy._own(memory, 0))[0][:, 0]
        inputs, allowed, memory = self.policy.inputs(visit, memory)
        return np.vstack([values - values.mean(0), allowed, inputs]).T, memory


def _histories(steps: Iterable[tuple[Tensor, np.ndarray]]) -> Histories:
    """From each step's answers, (label, draw, world, person), and its people's weights."""
    parts = []
    for answers, weights in steps:
        weights = np.broadcast_to(weights, answers.shape[1::2])
        table = answers.permute(1, 3, 2, 0)[torch.tensor(weights > 0)].float()
        parts.append((table, np.nonzero(weights)[0], weights[weights > 0]))
    tables, draws, weighed = zip(*parts, strict=True)
    return Histories(torch.cat(tables), np.concatenate(draws), np.concatenate(weighed))


def _on_record(
    probe: _Probe, draws: Draws, data: Trajectories, rng: np.random.Generator
) -> Histories:
    each = len(draws) * data.schema.worlds * data.decisions.sum(1).mean()
    if (people := max(int(allowance(_MANY) / each), 30)) < len(data):
        shortcut(f"The search for smooth policies read {people:,} people's records.")
        data = data.take(np.sort(rng.permutation(len(data))[:people]))
    worlds, asked = Worlds.of(draws, data), Consultation([probe], data)
    lengths, weights = data.lengths.clip(max=data.horizon), data.attended * data.mass[:, None]
    steps = run(worlds, retrace(draws, data, rng), lengths, outcomes=False)
    return _histories((asked.everywhere(worlds)[0], weights[worlds.people, k]) for k in steps)


def _in_use(
    probe: _Probe,
    actor: Greedy,
    draws: Draws,
    data: Trajectories,
    goal: Goal,
    size: int,
    rng: np.random.Generator,
) -> Histories:
    people = allowance(size) // (len(draws) * data.schema.worlds * goal.horizon)
    world, asked = groups_for(draws.shares, people), Consultation([actor, probe])
    worlds = Population.like(draws.model, data, world, len(draws), rng).worlds(draws, others=True)
    weights = draws.shares[:, world] / np.bincount(world)[world]
    steps = living(worlds, run(worlds, [Follow(rng, asked), Chance(rng)], goal.horizon))
    decides = existence(data.schema.presence(str(data.schema.action)), goal.horizon)
    return _histories(
        (asked.everywhere(worlds)[1], weights * alive * decides[worlds.step]) for alive in steps
    )


def smooth_policies(
    full: Greedy,
    evaluate: Callable[[Smooth], Critic],
    levels: Sequence[float],
    factors: Sequence[float],
    draws: Draws,
    data: Trajectories,
    goal: Goal,
    plan: Plan,
) -> list[Smooth]:
    """One for each of these multiples of each level of unfairness, logged and deployed.

    They start from the histories and the Q function of the unconstrained policy `full`, and go on
    from their own. They keep its guard, and come near its capacities.
    """
    rng, blank = stream(plan.seed, 18), Smooth(data.schema, full.critics)
    probe, draws = _Probe(data.schema, blank, *full.critics), draws.take(slice(allowance(_DRAWS)))
    limits = np.array(full.ration.limits) if full.ration else np.ones(len(data.schema.actions))
    descent = Descent(
        levels, _on_record(probe, draws, data, rng), draws.shares.mean(0), limits, rng
    )

    def own_histories(size: int) -> list[Histories]:
        actors = (replace(blank, network=x) for x in descent.networks)
        return [
            _in_use(replace(probe, critic=evaluate(x)), x, draws, data, goal, size, rng)
            for x in actors
        ]

    descent.train(
        [_in_use(probe, full, draws, data, goal, _FEW, rng)] * len(levels), _FIRST * _STEPS, _SLACK
    )
    # A tight level from the start would shut out an action before its use had been found.
    for done in track(range(_ROUNDS), "Smooth policies", plan.progress):
        descent.train(own_histories(_FEW), _STEPS, _SLACK ** max(1 - 2 * done / _ROUNDS, 0))
    deployed = [x for x in own_histories(_MANY) for _ in factors]
    descent.branch(factors)
    descent.train(deployed, _LAST * _STEPS, last=True)
    return [replace(blank, network=one) for one in descent.networks]
