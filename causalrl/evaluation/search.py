"""The policy search: actor and critic take turns, on people from many of the posterior's draws.

The level of unfairness is lowered round by round, so its multiplier rises. The networks that are
passed on the way make a path, from the most valuable policy to the fairest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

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

_LOGGED, _SIMULATED, _DRAWS = 120_000, 50_000, 25  # Decisions, counted in every world.
# A tight level from the start would shut out an action before its use was found.
_APPROACH = np.r_[np.geomspace(4, 1, 10), np.ones(5)]
_CRITIC_STEPS, _ACTOR_STEPS, _LAST_STEPS = 50, 40, 100  # The last are for a network that is kept.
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


def _table(answers: Tensor) -> Tensor:
    """From (column, draw, world, person) to (draw and person, world, column)."""
    return answers.float().permute(1, 3, 2, 0).flatten(0, 1)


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

    def _histories(self, table: Tensor, weight: np.ndarray) -> Histories:
        count = len(self.data.schema.actions)
        permitted, closed, inputs = table.tensor_split([count, 2 * count], -1)
        return Histories(inputs, permitted, closed * self.excusing, weight)

    def _on_record(self, draws: Draws) -> Histories:
        data = self.data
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
        return self._histories(torch.cat(tables), np.concatenate(weights))

    def _in_use(self, actor: Actor, draws: Draws) -> tuple[Histories, Episodes, Tensor]:
        """The actor's decisions, its episodes, and the critic's inputs at those decisions."""
        schema, horizon, rng = self.data.schema, self.goal.horizon, self.rng
        people = allowance(_SIMULATED) // (len(draws) * schema.worlds * horizon)
        world = groups_for(draws.shares, people)
        population = Population.like(draws.model, self.data, world, len(draws), rng)
        worlds = population.worlds(draws, others=True)
        probe = _Probe(schema, replace(self.blank, network=actor.network))
        explore = _Explore(rng, probe, Consultation([probe]))
        late = schema.reward_is_state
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
        reward = reward[late:] + schema.worth(ended)
        reward = without_level(reward, np.arange(horizon)[:, None, None], self.data)
        weights = draws.shares[:, world] / np.bincount(world)[world] * alive
        weights *= existence(schema.presence(str(schema.action)), horizon)[:, None, None]
        deciding = torch.from_numpy(weights > 0).flatten(1)
        histories = self._histories((table := torch.stack(tables))[deciding], weights[weights > 0])
        inputs = actor.standardised(table[..., 2 * len(schema.actions) :])
        clock = torch.linspace(-2, 2, horizon) * self._finite
        inputs = torch.cat([inputs, clock.view(-1, 1, 1, 1).expand_as(inputs[..., :1])], -1)
        episodes = Episodes(
            inputs[:, torch.arange(inputs.shape[1]), np.tile(world, len(draws))],
            _joined(explore.chances),
            _joined(action).long(),
            _joined(np.take_along_axis(np.stack(explore.propensities), action[..., None], -1))[
                ..., 0
            ],
            _joined(reward / self._unit),
            _joined(self.goal.gamma**waits * (ended <= 0)),
            torch.from_numpy(alive).flatten(1),
        )
        return histories, episodes, inputs[deciding]

    @property
    def _finite(self) -> bool:
        return bool(self.training.horizon) or self.goal.gamma == 1 or self.goal.horizon == 1

    @property
    def _unit(self) -> float:
        """The size of a reward."""
        data = self.data
        rewards = without_level(data.rewards, np.arange(data.steps), data)
        return 2 * float(np.sqrt(np.nanmean(rewards**2))) or 1.0

    def path(self, levels: Sequence[Level], limits: np.ndarray) -> list[Network]:
        """A network for each of these falling levels of unfairness, near the actions' `limits`."""
        draws = self.draws.take(slice(allowance(_DRAWS)))
        actor = Actor(self._on_record(draws), draws.shares.mean(0), limits, self.rng)
        critic = ActionValues(len(actor.centre) + 1, len(limits), self._finite, self.rng)
        rounds = [(slack * levels[0], _ACTOR_STEPS) for slack in _APPROACH]
        rounds += [(level, _LAST_STEPS) for level in levels]
        found, unit = [], 0.0
        for level, steps in track(rounds, "Policy search", self.training.progress):
            histories, episodes, inputs = self._in_use(actor, draws)
            for _ in range(1 if unit else _WARM_UP):
                critic.fit(episodes, _CRITIC_STEPS)
            values = critic(inputs)
            advantages = values - values.mean(-1, keepdim=True)
            unit = unit or float(advantages.std(correction=0)) or 1.0
            actor.train(histories, advantages / unit, np.resize(level, 2), steps)
            found.append(actor.network)
        return found[len(_APPROACH) :]
