"""Simulated people under a policy, in their own world and, with the same noise, in the others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from causalrl.counterfactuals.step import Scene, advance, in_order
from causalrl.counterfactuals.walk import loosened, noise_for
from causalrl.data import Trajectories
from causalrl.errors import DataError, listing
from causalrl.policies.base import Policy, sample_actions
from causalrl.policies.visit import visit_of
from causalrl.scm.graph import TIME
from causalrl.scm.model import Draws, Model


@dataclass(frozen=True)
class Population:
    """Who is simulated: each person's group, and their covariates and first time by draw."""

    world: np.ndarray
    given: Mapping[str, np.ndarray]
    mirrored: bool = False
    """Whether the second half are the first half again, with their noise negated."""

    @classmethod
    def like(
        cls,
        model: Model,
        data: Trajectories | None,
        world: np.ndarray,
        draws: int,
        rng: np.random.Generator,
        *,
        mirrored: bool = False,
    ) -> Population:
        """Give each person the baseline of someone of their group in the data.

        Several draws each reweight the data first, which carries the sample's own uncertainty.
        """
        if data is None:
            if model.fixed:
                raise DataError(f"Pass data, to take the covariates {listing(model.fixed)} from.")
            source = {TIME: np.zeros(1)}
        else:
            source = {TIME: data.start, **{name: data.values[name] for name in model.fixed}}
        donors = np.zeros((1, len(world)), int)
        if data is not None and any(np.ptp(values) for values in source.values()):
            donors = np.zeros((draws, len(world)), int)
            for group in np.unique(world):
                members, wanted = np.flatnonzero(data.world == group), world == group
                members = members if len(members) else np.arange(len(data))
                for row in donors:
                    chances = rng.dirichlet(np.ones(len(members))) if draws > 1 else None
                    row[wanted] = rng.choice(members, wanted.sum(), p=chances)
        copies = 1 + mirrored
        given = {name: np.tile(values[donors], copies) for name, values in source.items()}
        return cls(np.tile(world, copies), given, mirrored)

    def take(self, draws: slice) -> Population:
        return replace(
            self, given={name: x[draws] if len(x) > 1 else x for name, x in self.given.items()}
        )


class Simulation:
    """A scene that moves on when it is given actions."""

    def __init__(
        self,
        draws: Draws,
        people: Population,
        rng: np.random.Generator,
        *,
        worlds: bool,
        shared: float = 1.0,
    ) -> None:
        self.draws, self.people, self.rng, self.step = draws, people, rng, 0
        self.shared, schema = shared if worlds else 1.0, draws.model.schema
        self.scene = Scene.open(schema, people.world, (schema.worlds - 1) * worlds)
        self.scene.factual |= {
            name: torch.from_numpy(x)[:, None] for name, x in people.given.items()
        }
        self._proceed(draws.model.baseline)
        self._proceed(draws.model.states)

    def _proceed(self, nodes: tuple[str, ...]) -> None:
        mirrored, first = self.people.mirrored, self.step == 0
        shape = len(self.draws), 1, len(self.people.world) // (1 + mirrored)
        noise = noise_for(self.draws, nodes, first, shape, self.rng)
        if mirrored:
            noise = {node: torch.cat([x, -x], 2) for node, x in noise.items()}
        coupling = loosened(self.draws, nodes, first, self.scene, self.shared, self.rng)
        advance(self.draws, self.scene, nodes, first, {}, noise, coupling=coupling)

    def act(self, actions: np.ndarray | None) -> None:
        """Take these actions, (draw, person), in every world, and see their outcomes."""
        if actions is not None:
            self.scene.factual[str(self.scene.schema.action)] = torch.from_numpy(actions)[:, None]
        self._proceed(self.draws.model.outcomes)

    def move(self) -> None:
        self.step += 1
        self.scene.tick()
        self.scene.factual[TIME] = self.scene.factual[TIME] + self.scene.schema.clock.step
        self._proceed(self.draws.model.states)

    def real(self, name: str | None) -> np.ndarray:
        """A node's factual values, (draw, person), or zeros if the model lacks it."""
        shape = len(self.draws), len(self.people.world)
        if name not in self.scene.factual:
            return np.zeros(shape)
        return np.broadcast_to(self.scene.factual[name].numpy()[:, 0], shape)


@dataclass(frozen=True)
class Turn:
    """One decision of everybody. Arrays are (draw, person)."""

    alive: np.ndarray
    reward: np.ndarray
    probabilities: Tensor
    """(action, draw, world, person), or the real world alone if the others are not followed."""


def rollout(simulation: Simulation, policy: Policy, horizon: int) -> Iterator[Turn]:
    """Let the policy act in the real world, and ask it what it would do in the others."""
    scene, schema, draws = simulation.scene, simulation.scene.schema, len(simulation.draws)
    ids, alive = np.arange(draws * len(scene.world)), np.ones((draws, len(scene.world)), bool)
    memory = other_memory = None
    for step in range(horizon):
        own, memory = policy._ask(visit_of(scene, step, ids, draws, others=False), memory)
        own = own.T.reshape(-1, draws, 1, len(scene.world))
        probabilities = torch.from_numpy(own)
        if scene.slots:
            theirs = np.repeat(ids.reshape(draws, 1, -1), scene.slots, 1).ravel()
            rest, other_memory = policy._ask(
                visit_of(scene, step, theirs, draws, others=True), other_memory
            )
            others = torch.from_numpy(rest.T.reshape(-1, draws, scene.slots, len(scene.world)))
            probabilities = in_order(probabilities, others, scene.world)
        simulation.act(
            sample_actions(own[:, :, 0].transpose(1, 2, 0), simulation.rng.random(alive.shape))
        )
        reward, ended = simulation.real(schema.reward), simulation.real(schema.terminal) > 0
        if schema.reward_is_state or step + 1 < horizon:
            simulation.move()
        yield Turn(
            alive,
            simulation.real(schema.reward) if schema.reward_is_state else reward,
            probabilities,
        )
        alive = alive & ~ended
