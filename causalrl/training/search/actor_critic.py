"""The policy search: actor and critic take turns, on people from many of the posterior's draws.

The level of unfairness is lowered round by round, so its multiplier rises. The networks that are
passed on the way make a path, from the most valuable policy to the fairest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.progress import track
from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.work import (
    ACTOR_STEPS,
    CRITIC_UNITS,
    CRITIC_WARM_UP,
    KEPT_ACTOR_STEPS,
    SEARCH_DRAWS,
    SEARCH_LOGGED_DECISIONS,
    SEARCH_SIMULATED_DECISIONS,
)
from causalrl.data import Schema
from causalrl.engine.layers import FreshNoise
from causalrl.engine.simulation import Population
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.people import groups_for
from causalrl.inference.latent.imputation import retrace
from causalrl.policies.protocol import Reading
from causalrl.policies.runner import Follow, PolicyRunner
from causalrl.policies.visit import Memory, Visit
from causalrl.qlearning.greedy import Dilution
from causalrl.qlearning.regression.learners import Network
from causalrl.qlearning.smooth import Smooth
from causalrl.qlearning.transitions import utilities
from causalrl.training.search.actor import Actor, Histories
from causalrl.training.search.critic import Critic, Episodes
from causalrl.training.trainer import PolicySearch, spread_over

_APPROACH = np.r_[np.geomspace(4, 1, 10), np.ones(5)]
"""The first rounds' levels, as multiples of the first that is wanted. A tight level from the start
would shut out an action before its use was found."""

_EXPLORATION = 0.1
"""The share of simulated decisions that take any permitted action."""


@dataclass(frozen=True, eq=False, repr=False)
class _Probe(Reading):
    """Answers with the columns of `Histories.table`, not yet standardised."""

    schema: Schema = field()
    policy: Smooth
    excusing: bool

    def answer(self, visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        inputs, permitted, memory = self.policy.inputs(visit, memory)
        excused = ~visit.choices.T & self.excusing
        return np.vstack([permitted, excused, inputs]).T, memory


def _table(probe: PolicyRunner, worlds: Worlds) -> Tensor:
    """The probe's answers at this step: (draw and person, world, column)."""
    return probe.everywhere(worlds)[0].permute(1, 3, 2, 0).flatten(0, 1)


class ActorCritic:
    """The search for a smooth policy's network.

    If `excusing`, the unfairness that comes of eligibility is left out.
    """

    def __init__(self, search: PolicySearch, excusing: bool = False) -> None:
        self.search = search
        schema = search.data.schema
        # Sampled worlds are costly, and tell the network little that the states do not.
        blank = Smooth(
            schema, (*search.full.q_models, *search.plain.q_models), (1, int(search.exact))
        )
        self.probe = _Probe(schema, blank, excusing)
        # Each draw needs a few people of every group, so many groups or steps leave room for fewer.
        room = max(SEARCH_SIMULATED_DECISIONS // (4 * schema.worlds**2 * search.goal.horizon), 2)
        if room < SEARCH_DRAWS:
            shortcut(f"The policy search used {allowance(room)} draws.")
        self.draws = spread_over(search.draws, min(room, SEARCH_DRAWS))
        self.data = data = search.data
        self.rng = rng = stream(search.seed, Stream.POLICY_SEARCH)
        actions = len(schema.actions)
        self.inputs = slice(2 * actions, None)
        """The columns of a table that the networks read."""
        table, weights = self._logged()
        columns = table.flatten(0, 1)
        self.centre = columns.mean(0)
        self.spread = columns.std(0, correction=0)
        self.spread[self.spread <= 1e-9 * abs(self.centre)] = 1
        self.centre[: 2 * actions] = 0  # The flags stay as they are.
        self.spread[: 2 * actions] = 1
        rewards = utilities(data.rewards, np.arange(data.steps), data)
        self.reward_unit = 2 * np.sqrt(np.nanmean(rewards**2)) or 1.0
        self.actor = Actor(self._histories(table, weights), self.draws.shares.mean(0), actions, rng)
        sizes = [len(self.centre[self.inputs]) + 1, CRITIC_UNITS, CRITIC_UNITS, 1 + actions]
        self.critic = Critic(sizes, rng)

    def _logged(self) -> tuple[Tensor, np.ndarray]:
        """The probe's answers at the recorded decisions, in each draw, and their weights."""
        draws = self.draws
        data = self.data
        each = len(draws) * data.schema.worlds * data.decisions.sum(1).mean()
        people = max(int(allowance(SEARCH_LOGGED_DECISIONS) / each), 30)
        if people < len(data):
            shortcut(f"The policy search read {people:,} people's records.")
            data = data.take(np.sort(self.rng.permutation(len(data))[:people]))
        worlds = Worlds.of(draws, data)
        probe = PolicyRunner([self.probe], data)
        lengths = np.minimum(data.lengths, data.horizon)
        tables = []
        weights = []
        for step in run(worlds, retrace(draws, data, self.rng), lengths, outcomes=False):
            tables.append(_table(probe, worlds))
            weights += [(data.attended[:, step] * data.mass)[worlds.people]] * len(draws)
        return torch.cat(tables), np.concatenate(weights)

    def _histories(self, table: Tensor, weights: np.ndarray) -> Histories:
        return Histories(((table - self.centre) / self.spread).float(), weights.ravel())

    def _policy(self) -> Smooth:
        """The policy that the actor is now."""
        centre, spread = (x[self.inputs, None].numpy() for x in (self.centre, self.spread))
        layers = [[x.detach().double().numpy() for x in layer] for layer in self.actor.layers]
        return replace(self.probe.policy, network=Network(centre, spread, layers))

    def _deployed(self) -> tuple[Histories, Episodes, Tensor]:
        """Simulated people's decisions, in order of step; their episodes; and the critic's inputs
        at those decisions, (decision, world, input)."""
        draws = self.draws
        schema = self.data.schema
        horizon = self.search.goal.horizon
        actions = self.actor.actions
        rng = self.rng
        people = allowance(SEARCH_SIMULATED_DECISIONS) // (len(draws) * schema.worlds * horizon)
        world = groups_for(draws.shares, people)
        population = Population.like(draws.model, self.data, world, len(draws), rng)
        worlds = population.worlds(draws, others=True)
        exploring = Dilution(_EXPLORATION, range(actions), [1 / actions] * actions)
        follow = Follow(rng, PolicyRunner([replace(self._policy(), dilution=exploring)]))
        probe = PolicyRunner([self.probe])
        late = schema.reward_is_state  # Such a reward comes a step later.
        tables = []
        events = []
        for _ in run(worlds, [follow, FreshNoise(rng)], horizon + late, decisions=horizon):
            tables.append(_table(probe, worlds))
            values = map(worlds.real, (schema.action, schema.terminal, schema.reward))
            events.append(np.broadcast_arrays(worlds.alive, *values, worlds.waited))
        *outcomes, reward, waited = np.stack(events, 1).reshape(5, len(events), -1)
        alive, action, ended = (x[:horizon] for x in outcomes)
        waits = np.diff(waited, axis=0, append=waited[-1:])[:horizon]
        steps = np.arange(horizon)[:, None]
        reward = utilities(reward[late:] + schema.ending_value(ended), steps, self.data)
        decides = np.vectorize(schema.decides_at)(steps)
        weights = np.ravel(draws.shares[:, world] / np.bincount(world)[world]) * alive * decides
        histories = self._histories(torch.cat(tables[:horizon]), weights)
        table = histories.table.unflatten(0, (horizon, -1))
        # The critic must also know how many decisions are left.
        clock = torch.linspace(-2, 2, horizon).float().view(-1, 1, 1, 1).expand_as(table[..., :1])
        inputs = torch.cat([table[..., self.inputs], clock], -1)
        real = slice(None), np.arange(alive.shape[1]), np.tile(world, len(draws))
        episodes = Episodes(
            inputs[real],
            self.actor.log_probabilities(table[real]).exp().movedim(0, -1),
            torch.tensor(action).long(),
            torch.tensor(reward / self.reward_unit).float(),
            torch.tensor(self.search.goal.gamma**waits * (ended <= 0)).float(),
            torch.tensor(alive > 0),
        )
        return histories, episodes, inputs.flatten(0, 1)

    def path(self, levels: Sequence | np.ndarray) -> list:
        """A policy for each of these falling levels of unfairness."""
        rounds = [(slack * levels[0], ACTOR_STEPS) for slack in _APPROACH]
        rounds += [(level, KEPT_ACTOR_STEPS) for level in levels]
        policies = []
        unit = 0.0  # The SD of the first round's advantages.
        for level, steps in track(rounds, "Policy search", self.search.plan.progress):
            histories, episodes, inputs = self._deployed()
            for _ in range(1 if unit else CRITIC_WARM_UP):
                self.critic.fit(episodes)
            values = self.critic(inputs)
            advantages = values - values.mean(-1, keepdim=True)
            unit = unit or float(advantages.numpy()[histories.weight > 0].std()) or 1.0
            self.actor.train(histories, advantages / unit, level, steps)
            policies.append(self._policy())
        return list(map(self.search.limited, policies[-len(levels) :]))
