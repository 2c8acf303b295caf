"""The fair state, rebuilt step by step from a person's past with a frozen model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import networkx as nx
import numpy as np
import torch
from scipy import special

from causalrl.counterfactuals.particles import trait_particles
from causalrl.counterfactuals.step import Scene, advance
from causalrl.data import Trajectories
from causalrl.policies.base import sample_actions
from causalrl.policies.preprocessor import Preprocessor, Sample, indicators, numbers
from causalrl.policies.visit import Memory, Visit
from causalrl.scm.graph import PREVIOUS, TIME
from causalrl.scm.model import Draws, Model

_CYCLE = 32  # Steps after which the frozen random numbers repeat.


def particles_for(model: Model) -> int:
    """One set of worlds is enough when values pin their noise down."""
    if model.graph.latent:
        return 64
    nodes = (*model.baseline, *model.states)
    if all(equation.rule.exact for equation in model.equations.values() if equation.node in nodes):
        return 1
    # Each particle costs a replay of every node in every world.
    return int(np.clip(64 // (len(nodes) * model.schema.worlds), 4, 16))


@dataclass(frozen=True)
class FairStates(Preprocessor):
    """Every world's states side by side, for each of a few sampled sets of worlds.

    A latent trait weights those particles by the states so far, and enters by its mean.
    """

    frozen: Draws
    noise: Mapping[str, np.ndarray]
    """For each equation: (step, particle, width), the same for everyone."""
    guesses: np.ndarray
    """The actions that stand in for an unrecorded one: (step, particle)."""

    @classmethod
    def of(cls, frozen: Draws, data: Trajectories, rng: np.random.Generator) -> FairStates:
        model, count = frozen.model, particles_for(frozen.model)

        def strata(*shape: int) -> np.ndarray:
            """Evenly spread probabilities, shuffled on the particle axis. A lone one is 1/2."""
            return (rng.random((_CYCLE, count, *shape)).argsort(1) + 0.5) / count

        nodes = (*model.baseline, *model.states)
        equations = {name: e for name, e in model.equations.items() if e.node in nodes}
        noise = {name: special.ndtri(strata(e.rule.width)) for name, e in equations.items()}
        guesses = np.zeros((_CYCLE, count))
        if model.schema.action:
            taken = data.values[model.schema.action]
            counts = np.bincount(taken[~np.isnan(taken)].astype(int), minlength=1) + 1e-9
            shares = np.broadcast_to(counts / counts.sum(), (*guesses.shape, len(counts)))
            guesses = sample_actions(shares, strata())
        return cls(frozen, noise, guesses)

    @property
    def particles(self) -> int:
        return self.guesses.shape[1]

    @cached_property
    def layout(self) -> dict[str, tuple[bool, tuple]]:
        """Each node of the fair state: whether it differs by world, and its indicators."""
        model, dag = self.frozen.model, self.frozen.model.graph.dag
        present = [name for name in model.schema.sensitive if name in dag]
        affected = {node for name in present for node in nx.descendants(dag, name)}
        layout = {}
        for name in (*model.schema.states, *model.schema.covariates):
            layout[name] = (
                name in model.states or name in affected,
                indicators(model.schema.columns[name]),
            )
        if model.uses_time:
            layout[TIME] = False, ()
        for name in model.graph.latent:
            levels = model.equations[name].levels
            layout[name] = name in affected, tuple(range(levels)) if levels > 2 else ()
        return layout

    def names(self, nodes: tuple[str, ...] | None = None) -> list[str]:
        """A name for each feature, such as `pain[White]`."""
        worlds = [f"[{world}]" for world in self.frozen.model.schema.world_names]
        return [
            f"{node}{level}{world}"
            for node, (differs, levels) in self.layout.items()
            if nodes is None or node in nodes
            for level in [f"={label}" for label in levels] or [""]
            for world in (worlds if differs else [""])
        ]

    def features(self, worlds: Mapping[str, np.ndarray], particles: int) -> np.ndarray:
        """(feature, particle, person), from each node's (particle, world, person)."""
        blocks = [
            np.broadcast_to(x, (particles, *x.shape[1:])).transpose(1, 0, 2)
            for node, (_, levels) in self.layout.items()
            for x in numbers(worlds[node], len(levels))
        ]
        return np.concatenate(blocks)

    def read(self, scene: Scene) -> dict[str, np.ndarray]:
        return {
            node: (scene.worlds(node) if differs else scene.factual[node]).numpy()
            for node, (differs, _) in self.layout.items()
        }

    def _scene(self, visit: Visit, memory: Memory) -> Scene:
        """The worlds as the last step left them."""
        model, schema = self.frozen.model, self.frozen.model.schema
        scene = Scene.open(schema, visit.world, schema.worlds - 1)
        given = {TIME: visit.time, **{name: visit.values[name] for name in model.fixed}}
        scene.factual |= {name: torch.tensor(x)[None, None] for name, x in given.items()}
        if memory is None:
            return scene
        for node in (*model.baseline, *model.states):
            name = node + PREVIOUS * (node in model.states)
            values = torch.from_numpy(memory[node]).permute(1, 2, 0)
            if self.layout[node][0]:
                scene.restore(name, values)
            else:
                scene.factual[name] = values
        if schema.action:
            action = visit.previous_action[None]
            if np.isnan(action).any():
                action = np.where(
                    np.isnan(action), self.guesses[visit.step % _CYCLE, :, None], action
                )
            scene.factual[schema.action + PREVIOUS] = torch.tensor(action)[:, None]
        return scene

    @torch.no_grad()
    def _step(self, visit: Visit, memory: Memory) -> tuple[Sample, Memory]:
        model, first, scene = self.frozen.model, memory is None, self._scene(visit, memory)
        nodes = (*model.baseline * first, *model.states)
        observed = {
            n: torch.tensor(visit.values[n])[None, None] for n in nodes if n in visit.values
        }
        tables = {node: self.noise[model.equation(node, first).name] for node in nodes}
        fresh = {
            node: torch.from_numpy(table[visit.step % _CYCLE, :, None, None]).expand(
                -1, 1, len(visit), -1
            )
            for node, table in tables.items()
        }
        if first and model.graph.latent:
            levels, noise, prior = trait_particles(model, self.particles, len(visit))
            observed, fresh = observed | levels, fresh | noise
        advance(self.frozen, scene, nodes, first, observed, fresh)
        worlds = self.read(scene)
        features = self.features(worlds, self.particles)
        after = {node: worlds[node].transpose(2, 0, 1) for node in (*model.baseline, *model.states)}
        if not model.graph.latent:
            return Sample(features), after
        before = prior if memory is None else memory["_weight"].T
        evidence = special.log_softmax(before + self._evidence(scene, observed, first), 0)
        sample, traits = Sample(features, np.exp(evidence)), len(self.names(model.graph.latent))
        features[-traits:] = sample.average(features[-traits:])[:, None]
        return sample, after | {"_weight": evidence.T}

    def _evidence(
        self, scene: Scene, observed: Mapping[str, torch.Tensor], first: bool
    ) -> np.ndarray:
        """The log density of what was just recorded, for each particle: (particle, person)."""
        total = torch.zeros(self.particles, 1, len(scene.world), dtype=torch.float64)
        for node, value in observed.items():
            equation = self.frozen.model.equation(node, first)
            parents = {name: scene.factual[name] for name in equation.parents}
            density = equation.log_density(self.frozen.parameters, parents, scene.factual[node])
            total += torch.where(value.isnan(), 0, density.nan_to_num(-1e9, neginf=-1e9))
        return total[:, 0].numpy()
