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
from scipy import special
from torch import Tensor

from causalrl.counterfactuals.imputation import retrace
from causalrl.counterfactuals.layers import Chance, Decide
from causalrl.counterfactuals.simulation import Population
from causalrl.counterfactuals.step import run
from causalrl.counterfactuals.worlds import Worlds
from causalrl.data import Schema, Trajectories
from causalrl.data.schema import existence
from causalrl.evaluation.deployed import Goal, living
from causalrl.evaluation.people import groups_for
from causalrl.policies.acting import Consultation
from causalrl.policies.action_values import ActionValues, Episodes
from causalrl.policies.descent import Actor, Histories
from causalrl.policies.fqi import Training
from causalrl.policies.learners import Network
from causalrl.policies.protocol import Reading
from causalrl.policies.smooth import Smooth
from causalrl.policies.transitions import without_level
from causalrl.policies.visit import Memory, Visit
from causalrl.progress import track
from causalrl.scm.model import Draws
from causalrl.shortcuts import allowance, shortcut

_LOGGED, _SIMULATED = 120_000, 50_000  # Decisions, counted in every world.
# A tight level from the start would shut out an action before its use was found.
_APPROACH = np.r_[np.geomspace(4, 1, 10), np.ones(5)]
_CRITIC_STEPS, _ACTOR_STEPS, _LAST_STEPS = 50, 40, 100  # The last are for a network that is kept.
_DRAWS = 25
_WARM_UP = 5  # The critic's turns in the first round.
_EXPLORING = 0.1

Level = float | np.ndarray
"""A level of unfairness, or one for logged histories and one for deployed."""


@dataclass(frozen=True, eq=False, repr=False)
class _Probe(Reading):
    """Answers with the actions that are permitted, those not allowed, and the network's inputs."""

    schema: Schema = field()
    policy: Smooth = field()

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        inputs, permitted, memory = self.policy.inputs(visit, memory)
        closed = ~visit.choices.T if self.schema.allowed else np.zeros(permitted.shape)
        return np.vstack([permitted, closed, inputs]).T, memory

    def chances(self, answers: np.ndarray) -> np.ndarray:
        """The policy's, from answers that have their columns last."""
        assert self.policy.network is not None
        count = len(self.schema.actions)
        inputs = answers.reshape(-1, answers.shape[-1])[:, 2 * count :]
        logits = self.policy.network(inputs.T).T.reshape(*answers.shape[:-1], count)
        return special.softmax(np.where(answers[..., :count] > 0, logits, -np.inf), -1)


@dataclass(frozen=True)
class _Explore(Decide):
    """Follows the policy but, now and then, takes any action that is permitted."""

    probe: _Probe
    asked: Consultation
    chances: list[np.ndarray] = field(default_factory=list)
    propensities: list[np.ndarray] = field(default_factory=list)
    """The policy's chances at each step, and those that were used: (draw, person, action)."""

    def probabilities(self, worlds: Worlds) -> np.ndarray:
        answers = self.asked.real(worlds)[0][:, 0]
        chances = self.probe.chances(answers)
        permitted = answers[..., : chances.shape[-1]]
        even = permitted / permitted.sum(-1, keepdims=True)
        self.chances.append(chances)
        self.propensities.append((1 - _EXPLORING) * chances + _EXPLORING * even)
        return self.propensities[-1]


def draws_for(data: Trajectories, goal: Goal) -> int:
    """Each draw needs a few people of every group, so many groups or steps leave room for fewer."""
    room = _SIMULATED // (4 * data.schema.worlds**2 * goal.horizon)
    if room < _DRAWS:
        shortcut(f"The policy search used {allowance(max(room, 2))} draws.")
    return int(np.clip(room, 2, _DRAWS))


def _table(answers: Tensor) -> Tensor:
    """From (column, draw, world, person) to (draw and person, world, column)."""
    return answers.permute(1, 3, 2, 0).flatten(0, 1)


def _joined(steps: Sequence[np.ndarray] | np.ndarray) -> Tensor:
    """From each step's (draw, person, ...) to (step, draw and person, ...)."""
    return torch.from_numpy(np.array(steps)).float().flatten(1, 2)


@dataclass(frozen=True, eq=False)
class Search:
    blank: Smooth
    """A policy that lacks only its network."""
    draws: Draws
    data: Trajectories
    goal: Goal
    training: Training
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
        asked = Consultation([_Probe(data.schema, self.blank)], data)
        lengths = data.lengths.clip(max=data.horizon)
        tables, weights = [], []
        for step in run(worlds, retrace(draws, data, self.rng), lengths, outcomes=False):
            tables.append(_table(asked.everywhere(worlds)[0]))
            own = (data.attended[:, step] * data.mass)[worlds.people]
            weights.append(np.resize(own, len(tables[-1])))
        return torch.cat(tables), np.concatenate(weights)

    @cached_property
    def _scale(self) -> tuple[Tensor, Tensor]:
        """The centre and the spread of the network's inputs."""
        inputs = self._on_record[0][..., 2 * len(self.data.schema.actions) :].flatten(0, 1)
        centre, spread = inputs.mean(0), inputs.std(0, correction=0)
        return centre, spread.where(spread > 1e-9 * centre.abs(), 1)

    def _histories(self, table: Tensor, weight: np.ndarray) -> Histories:
        count, (centre, spread) = len(self.data.schema.actions), self._scale
        permitted, closed, inputs = table.tensor_split([count, 2 * count], -1)
        inputs = ((inputs - centre) / spread).float()
        return Histories(inputs, permitted.float(), closed.float() * self.excusing, weight)

    def _in_use(self, network: Network) -> tuple[Histories, Episodes]:
        """Simulated people's decisions, in order of step, and their episodes."""
        draws, schema, horizon, rng = self.draws, self.data.schema, self.goal.horizon, self.rng
        people = allowance(_SIMULATED) // (len(draws) * schema.worlds * horizon)
        world = groups_for(draws.shares, people)
        population = Population.like(draws.model, self.data, world, len(draws), rng)
        worlds = population.worlds(draws, others=True)
        probe = _Probe(schema, replace(self.blank, network=network))
        explore = _Explore(rng, probe, Consultation([probe]))
        late = schema.reward_is_state  # Such a reward comes a step later.
        tables, seen = [], []
        steps = run(worlds, [explore, Chance(rng)], horizon + late, decisions=horizon)
        for alive in living(worlds, steps):
            if worlds.step < horizon:
                tables.append(_table(explore.asked.everywhere(worlds)[0]))
            events = (worlds.real(x) for x in (schema.action, schema.reward, schema.terminal))
            seen.append(np.broadcast_arrays(alive, worlds.waited, *events))
        alive, waited, action, reward, ended = np.stack(seen, 1)
        waits = np.diff(waited, axis=0, append=waited[-1:])[:horizon]
        alive, action, ended = alive[:horizon] > 0, action[:horizon].astype(int), ended[:horizon]
        step = np.arange(horizon)[:, None, None]
        reward = without_level(reward[late:] + schema.worth(ended), step, self.data)
        decides = existence(schema.presence(str(schema.action)), horizon)[step]
        weights = draws.shares[:, world] / np.bincount(world)[world] * alive * decides
        histories = self._histories(torch.cat(tables), weights.ravel())
        own = np.resize(world, weights.size)
        inputs = self._for_critic(histories)[np.arange(weights.size), own]
        episodes = Episodes(
            inputs=inputs.unflatten(0, (horizon, -1)),
            chances=_joined(explore.chances),
            action=_joined(action).long(),
            propensities=_joined(explore.propensities),
            reward=_joined(reward / self._unit),
            discount=_joined(self.goal.gamma**waits * (ended <= 0)),
            alive=_joined(alive).bool(),
        )
        return histories, episodes

    def _for_critic(self, simulated: Histories) -> Tensor:
        """The actor's inputs and, if the decisions run out, how far on they are."""
        inputs = simulated.inputs
        clock = torch.linspace(-2, 2, self.goal.horizon, dtype=torch.float32) * self._finite
        clock = clock.repeat_interleave(len(inputs) // len(clock))
        return torch.cat([inputs, clock.view(-1, 1, 1).expand_as(inputs[..., :1])], -1)

    @property
    def _finite(self) -> bool:
        return bool(self.training.horizon) or self.goal.gamma == 1 or self.goal.horizon == 1

    @cached_property
    def _unit(self) -> float:
        """The size of a reward."""
        data = self.data
        rewards = without_level(data.rewards, np.arange(data.steps), data)
        return 2 * float(np.sqrt(np.nanmean(rewards**2))) or 1.0

    def path(self, levels: Sequence[Level], limits: np.ndarray) -> list[Network]:
        """A network for each of these falling levels of unfairness, near the actions' `limits`."""
        logged = self._histories(*self._on_record)
        actor = Actor(logged, self.draws.shares.mean(0), limits, self.rng)
        critic = ActionValues(logged.inputs.shape[-1] + 1, len(limits), self._finite, self.rng)
        rounds = [(slack * levels[0], _ACTOR_STEPS) for slack in _APPROACH]
        rounds += [(level, _LAST_STEPS) for level in levels]
        found, unit = [], 0.0
        for level, steps in track(rounds, "Policy search", self.training.progress):
            histories, episodes = self._in_use(actor.network(*self._scale))
            for _ in range(1 if unit else _WARM_UP):
                critic.fit(episodes, _CRITIC_STEPS)
            values = critic(self._for_critic(histories))
            advantages = values - values.mean(-1, keepdim=True)
            unit = (
                unit
                or float(advantages[torch.from_numpy(histories.weight > 0)].std(correction=0))
                or 1.0
            )
            actor.train(histories, advantages / unit, np.resize(level, 2), steps)
            found.append(actor.network(*self._scale))
        return found[len(_APPROACH) :]
