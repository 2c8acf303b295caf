"""The policy search: actor and critic take turns, on people from many of the posterior's draws.

The level of unfairness is lowered round by round, so its multiplier rises. The networks that are
passed on the way make a path, from the most valuable policy to the fairest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.progress import track
from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.data import Schema, Trajectories
from causalrl.data.schema import existence
from causalrl.engine.layers import FreshNoise
from causalrl.engine.simulation import Population
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.deployed import ValueDefinition
from causalrl.evaluation.people import groups_for
from causalrl.inference.latent.imputation import retrace
from causalrl.model.model import Draws
from causalrl.policies.protocol import Reading
from causalrl.policies.runner import Follow, PolicyRunner
from causalrl.policies.visit import Memory, Visit
from causalrl.qlearning.greedy import Dilution
from causalrl.qlearning.learners import Network
from causalrl.qlearning.smooth import Smooth
from causalrl.qlearning.transitions import without_level
from causalrl.training.search.actor import Actor, Histories, Level
from causalrl.training.search.critic import ActionValues, Episodes

_LOGGED, _SIMULATED = 120_000, 50_000  # Decisions, counted in every world.
# A tight level from the start would shut out an action before its use was found.
_APPROACH = np.r_[np.geomspace(4, 1, 10), np.ones(5)]
_CRITIC_STEPS, _ACTOR_STEPS, _LAST_STEPS = 50, 40, 100  # The last are for a network that is kept.
_DRAWS = 25
_WARM_UP = 5  # The critic's turns in the first round.
_EXPLORING = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class _Probe(Reading):
    """Answers with the actions that are permitted, those not allowed, and the network's inputs."""

    schema: Schema = field()
    policy: Smooth = field()
    excusing: bool = False

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        inputs, permitted, memory = self.policy.inputs(visit, memory)
        closed = ~visit.choices.T & self.excusing
        return np.vstack([permitted, closed, inputs]).T, memory


def draws_for(data: Trajectories, goal: ValueDefinition) -> int:
    """Each draw needs a few people of every group, so many groups or steps leave room for fewer."""
    room = _SIMULATED // (4 * data.schema.worlds**2 * goal.horizon)
    if room < _DRAWS:
        shortcut(f"The policy search used {allowance(max(room, 2))} draws.")
    return int(np.clip(room, 2, _DRAWS))


def _table(answers: Tensor) -> Tensor:
    """From (column, draw, world, person) to (draw and person, world, column)."""
    return answers.permute(1, 3, 2, 0).flatten(0, 1)


@dataclass(frozen=True, eq=False)
class ActorCritic:
    blank: Smooth
    """A policy that lacks only its network."""
    draws: Draws
    data: Trajectories
    goal: ValueDefinition
    rng: np.random.Generator
    excusing: bool = False
    """Whether to leave out the unfairness that comes of eligibility."""

    @cached_property
    def _on_record(self) -> tuple[Tensor, np.ndarray]:
        """The probe's answers at the recorded decisions, in each draw, and their weights."""
        draws, data = self.draws, self.data
        each = len(draws) * data.schema.worlds * data.decisions.sum(1).mean()
        if (people := max(int(allowance(_LOGGED) / each), 30)) < len(data):
            shortcut(f"The policy search read {people:,} people's records.")
            data = data.take(np.sort(self.rng.permutation(len(data))[:people]))
        worlds = Worlds.of(draws, data)
        asked = PolicyRunner([_Probe(data.schema, self.blank, self.excusing)], data)
        lengths = data.lengths.clip(max=data.horizon)
        tables, weights = [], []
        for step in run(worlds, retrace(draws, data, self.rng), lengths, outcomes=False):
            tables.append(_table(asked.everywhere(worlds)[0]))
            own = (data.attended[:, step] * data.mass)[worlds.people]
            weights.append(np.resize(own, len(tables[-1])))
        return torch.cat(tables), np.concatenate(weights)

    @cached_property
    def _scale(self) -> tuple[Tensor, Tensor]:
        """The centre and the spread of each of the probe's columns."""
        table, flags = self._on_record[0].flatten(0, 1), 2 * len(self.data.schema.actions)
        centre, spread = table.mean(0), table.std(0, correction=0)
        centre[:flags], spread[:flags] = 0, 1
        return centre, spread.where(spread > 1e-9 * centre.abs(), 1)

    def _histories(self, table: Tensor, weight: np.ndarray) -> Histories:
        centre, spread = self._scale
        return Histories(((table - centre) / spread).float(), weight)

    def _policy(self, actor: Actor) -> Smooth:
        centre, spread = (x[2 * actor.actions :, None].numpy() for x in self._scale)
        layers = [[x.detach().double().numpy() for x in layer] for layer in actor.layers]
        return replace(self.blank, network=Network(centre, spread, layers))

    def _in_use(self, actor: Actor) -> tuple[Histories, Episodes, Tensor]:
        """Simulated people's decisions, in order of step, their episodes, and the critic's inputs
        at those decisions. Now and then they take any action that is permitted."""
        draws, schema, horizon, rng = self.draws, self.data.schema, self.goal.horizon, self.rng
        people = allowance(_SIMULATED) // (len(draws) * schema.worlds * horizon)
        world = groups_for(draws.shares, people)
        population = Population.like(draws.model, self.data, world, len(draws), rng)
        worlds = population.worlds(draws, others=True)
        evenly = Dilution(_EXPLORING, range(actor.actions), [1 / actor.actions] * actor.actions)
        follow = Follow(rng, PolicyRunner([replace(self._policy(actor), dilution=evenly)]))
        asked = PolicyRunner([_Probe(schema, self.blank, self.excusing)])
        late = schema.reward_is_state  # Such a reward comes a step later.
        tables, seen = [], []
        steps = run(worlds, [follow, FreshNoise(rng)], horizon + late, decisions=horizon)
        for _ in steps:
            tables.append(_table(asked.everywhere(worlds)[0]))
            events = (worlds.real(x) for x in (schema.action, schema.reward, schema.terminal))
            seen.append(np.broadcast_arrays(worlds.alive, worlds.waited, *events))
        alive, waited, action, reward, ended = np.stack(seen, 1).reshape(5, len(seen), -1)
        waits = np.diff(waited, axis=0, append=waited[-1:])[:horizon]
        alive, action, ended = alive[:horizon], action[:horizon], ended[:horizon]
        step = np.arange(horizon)[:, None]
        reward = without_level(reward[late:] + schema.worth(ended), step, self.data)
        decides = existence(schema.presence(str(schema.action)), horizon)[step]
        weights = (draws.shares[:, world] / np.bincount(world)[world]).ravel() * alive * decides
        histories = self._histories(torch.cat(tables[:horizon]), weights.ravel())
        table = histories.table.unflatten(0, (horizon, -1))
        # The critic must also know how many decisions are left.
        clock = torch.linspace(-2, 2, horizon).float().view(-1, 1, 1, 1).expand_as(table[..., :1])
        inputs = torch.cat([table[..., 2 * actor.actions :], clock], -1)
        own = slice(None), torch.arange(alive.shape[1]), torch.tensor(world).repeat(len(draws))
        episodes = Episodes(
            inputs=inputs[own],
            probabilities=actor.log_chances(table[own]).exp().movedim(0, -1),
            action=torch.tensor(action).long(),
            reward=torch.tensor(reward / self._unit).float(),
            discount=torch.tensor(self.goal.gamma**waits * (ended <= 0)).float(),
            alive=torch.tensor(alive > 0),
        )
        return histories, episodes, inputs.flatten(0, 1)

    @cached_property
    def _unit(self) -> float:
        """The size of a reward."""
        rewards = without_level(self.data.rewards, np.arange(self.data.steps), self.data)
        return 2 * float(np.sqrt(np.nanmean(rewards**2))) or 1.0

    def path(self, levels: Sequence[Level], progress: bool | None) -> list[Smooth]:
        """A policy for each of these falling levels of unfairness."""
        logged, actions = self._histories(*self._on_record), len(self.data.schema.actions)
        actor = Actor(logged, self.draws.shares.mean(0), actions, self.rng)
        critic = ActionValues(len(actor.layers[0][0]) + 1, actions, self.rng)
        rounds = [(slack * levels[0], _ACTOR_STEPS) for slack in _APPROACH]
        rounds += [(level, _LAST_STEPS) for level in levels]
        found, unit = [], 0.0
        for level, steps in track(rounds, "Policy search", progress):
            histories, episodes, inputs = self._in_use(actor)
            for _ in range(1 if unit else _WARM_UP):
                critic.fit(episodes, _CRITIC_STEPS)
            values = critic(inputs)
            advantages = values - values.mean(-1, keepdim=True)
            unit = unit or float(advantages.numpy()[histories.weight > 0].std()) or 1.0
            actor.train(histories, advantages / unit, level, steps)
            found.append(self._policy(actor))
        return found[len(_APPROACH) :]
