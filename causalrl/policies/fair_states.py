"""The fair state, rebuilt step by step from a person's past with a frozen model."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import special
from torch import Tensor

from causalrl._runtime.names import apart
from causalrl._runtime.parallel import end_to_end
from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.data import Trajectories
from causalrl.data.limits import FEW_STAGES
from causalrl.data.schema import STAGE, TIME
from causalrl.engine.layers import Observe, care_in, sample_actions
from causalrl.engine.step import Layer, Message, from_decision, to_decision
from causalrl.engine.worlds import Worlds, in_order
from causalrl.errors import DataError
from causalrl.inference.latent.particles import trait_particles
from causalrl.model.model import Draws, Model
from causalrl.model.nodes import Parent, Phase
from causalrl.policies.preprocessor import Encoder, Sample, indicators, numbers
from causalrl.policies.visit import Memory, Visit, worlds_before

_CYCLE = 32  # Steps after which the frozen random numbers repeat.
_PARTICLES = 16
_OWN, _OTHERS = "\0own", "\0others"  # Endings that no column's name has.


def particles_for(model: Model) -> int:
    """One set of worlds is enough when values pin their noise down."""
    if model.traits:
        return 64
    nodes = (*model.baseline, *model.states)
    if all(equation.rule.exact for equation in model.equations.values() if equation.node in nodes):
        return 1
    # Each particle costs a replay of every node in every world.
    return int(np.clip(allowance(64) // (len(nodes) * model.schema.worlds), 4, _PARTICLES))


def fair_inputs(model: Model, *, care: bool = False) -> tuple[Parent, ...]:
    """All that is known at a decision and that a later node reads, so the state is Markov.

    With `care`, also all that it takes to work out the action's own equation.
    """
    schema, nodes = model.schema, model.nodes
    equations = [e for e in model.equations.values() if care or e.node != schema.action]
    unseen = () if care and model.care_reads_outcomes else model.unseen
    inputs = [Parent(name) for name in (*schema.states, *schema.covariates)]
    inputs += [Parent(str(schema.action), 1)] * bool(schema.decides)  # It may have to stand.
    inputs += [Parent(TIME)] * any(TIME in equation.parents for equation in equations)
    inputs += [Parent(name) for name in model.derived if nodes[name].phase == Phase.BASELINE]
    for equation in equations:
        # An outcome is computed at this step, and a state at the next, when all is one lag older.
        reach = nodes[equation.node].phase > Phase.STATE
        for source, lag in equation.parents.values():
            if nodes[source].phase != Phase.BASELINE and source not in (*unseen, STAGE):
                first = nodes[source].phase > Phase.STATE
                inputs += [Parent(source, k) for k in range(first, lag + reach)]
    return tuple(dict.fromkeys([*inputs, *map(Parent, model.graph.latent)]))


def turning_points(model: Model) -> tuple[int, ...]:
    """The steps from which a decision meets other variables or other equations than before."""
    found, schema = set(), model.schema
    for equation in model.dynamics:
        if STAGE in set(equation.parents) - equation.unread:
            found |= set(range(FEW_STAGES))
    found |= {(schema.horizon or 1) - 1} if schema.final else set()
    found |= {k for k, x in enumerate(schema.decides) if k and x != schema.decides[k - 1]}
    for node in model.nodes.values():
        if node.phase in (Phase.STATE, Phase.OUTCOME):
            changes = [k for k in range(1, len(node.schedule)) if node.slot(k) != node.slot(k - 1)]
            found |= {k - (node.phase == Phase.STATE) for k in changes}
            found |= {k for k in changes if node.exists(k) != node.exists(k - 1)}
    return tuple(sorted(found - {0}))


@dataclass(frozen=True)
class _Frozen(Layer):
    """Noise that is the same for everyone, so that a history always gets the same answer."""

    tables: Mapping[str, np.ndarray]
    traits: Mapping[str, Tensor]

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        for message in messages:
            if message.equation and message.equation.name in self.tables:
                row = self.tables[message.equation.name][worlds.step % _CYCLE, :, None, None]
                noise = torch.from_numpy(row).expand(-1, 1, len(worlds), -1)
                message.noise = self.traits.get(message.node.name, noise)


@dataclass(frozen=True)
class FairStates(Encoder):
    """Every world's states side by side (Wang et al. 2025), for a few sampled sets of worlds.

    A latent trait weights those particles by the states so far, w ∝ p(trait) Π p(state | past,
    trait), and enters by its mean.
    """

    frozen: Draws
    noise: Mapping[str, np.ndarray]
    """For each equation: (step, particle, width), the same for everyone."""
    guesses: np.ndarray
    """The actions that stand in for an unrecorded one: (step, particle)."""
    inputs: tuple[Parent, ...]
    """The values that make the state, with latent traits last. An absent one counts as 0."""
    stages: tuple[int, ...]
    """For each of these steps, the state says whether it has been reached."""
    with_care: bool = False
    """Whether a sample also holds the logged care's chances."""

    @classmethod
    def of(cls, frozen: Draws, data: Trajectories, rng: np.random.Generator) -> FairStates:
        model, count = frozen.model, particles_for(frozen.model)
        if 1 < count < _PARTICLES:
            shortcut(f"The policy follows {count} sampled sets of worlds, and not {_PARTICLES}.")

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
        inputs = fair_inputs(frozen.without_default_care().model)
        return cls(frozen, noise, guesses, inputs, turning_points(model))

    @property
    def kind(self) -> tuple[str, bool | None]:
        return "FairStates", self.with_care or None

    @cached_property
    def digest(self) -> str:
        """What tells its parameters from those of another fit."""
        digest = hashlib.sha256()
        for _, values in sorted(self.frozen.parameters.items()):
            digest.update(values.numpy().tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def _serving(self) -> Draws:
        """The care helps to fill gaps in training. It is left out unless it is to decide."""
        return self.frozen if self.with_care else self.frozen.without_default_care()

    @property
    def served(self) -> FairStates:
        return replace(self, frozen=self._serving)

    def care(self, worlds: Worlds, particles: int) -> np.ndarray:
        """Σ over worlds of the group's share times the care there: (action, particle, person)."""
        schema = worlds.schema
        equation, count = (
            worlds.model.equation(str(schema.action), worlds.step),
            len(schema.actions),
        )
        if equation is None or not set(equation.parents.values()) <= set(worlds.factual):
            return np.full((count, particles, len(worlds)), 1 / count)  # Nobody decided then.
        own, others = (care_in(worlds, others=x) for x in (False, True))
        probabilities = self.frozen.shares[0] @ in_order(own, others, worlds.group)
        return np.broadcast_to(probabilities, (count, particles, len(worlds)))

    @property
    def particles(self) -> int:
        return self.guesses.shape[1]

    @property
    def has_long_memory(self) -> bool:
        summaries = self.frozen.model.summaries
        return any(summaries[node].lasting for node, _ in self.inputs if node in summaries)

    @cached_property
    def _layout(self) -> dict[Parent, tuple[str, bool, tuple]]:
        """For each input: its name, whether it differs by world, and its indicators."""
        model, layout = self.frozen.model, {}
        for key in (*self.inputs, *(fair_inputs(model, care=True) if self.with_care else ())):
            levels = indicators(model.schema.columns.get(key.node))
            if key.node in model.traits and model.nodes[key.node].space.levels > 2:
                levels = tuple(range(model.nodes[key.node].space.levels))
            name = apart(str(key), model.nodes) if key.lag else key.node
            layout[key] = name, key.node in model.states or key.node in model.affected, levels
        return layout

    def _names(self, keys: Sequence[Parent]) -> list[str]:
        worlds = [f"[{world}]" for world in self.frozen.model.schema.world_names]
        return [
            f"{name}{level}{world}"
            for name, differs, levels in map(self._layout.__getitem__, keys)
            for level in [f"={label}" for label in levels] or [""]
            for world in (worlds if differs else [""])
        ]

    def names(self) -> list[str]:
        """A name for each feature, such as `pain[White]`."""
        return [*(f"step>={stage}" for stage in self.stages), *self._names(self.inputs)]

    @property
    def trait_features(self) -> int:
        """How many features, at the end, belong to latent traits."""
        return len(self._names([x for x in self.inputs if x.node in self.frozen.model.traits]))

    @cached_property
    def _spans(self) -> dict[Parent, slice]:
        """Where each input is among the features."""
        sizes = [len(self._names([key])) for key in self.inputs]
        return dict(zip(self.inputs, end_to_end(sizes, len(self.stages)), strict=True))

    def _read(self, worlds: Worlds, particles: int) -> tuple[np.ndarray, dict[Parent, np.ndarray]]:
        """The features, and each input as (particle, world, person), with one world if it is the
        same in all. An input that is a feature as it stands is written there and nowhere else."""
        features = np.empty((self._spans[self.inputs[-1]].stop, particles, len(worlds)))
        features[: len(self.stages)] = worlds.step >= np.reshape(self.stages, (-1, 1, 1))
        found = {}
        for key, (_, differs, levels) in self._layout.items():
            span = self._spans.get(key)
            shape = (worlds.schema.worlds if differs else 1, *features.shape[1:])
            # A trait's features are averaged afterwards, and its particles must be remembered.
            direct = span and not levels and key.node not in worlds.model.traits
            own = features[span] if direct else np.empty(shape)
            if differs:
                worlds.everywhere(*key, absent=0, out=own)
            else:
                own[0] = worlds.factual[key].numpy()[:, 0] if key in worlds.factual else 0
            if span and not direct:
                np.concatenate(numbers(own, len(levels)), out=features[span])
            found[key] = own.swapaxes(0, 1)
        return features, found

    def features(self, worlds: Worlds, particles: int) -> np.ndarray:
        """(feature, particle, person)."""
        return self._read(worlds, particles)[0]

    @cached_property
    def _remembered(self) -> dict[str, Parent]:
        """The inputs that a visit does not bring with it, by their keys in the memory."""
        nodes = self.frozen.model.nodes
        return {x[0]: key for key, x in self._layout.items() if nodes[key.node].kind != "given"}

    @property
    def _outcomes(self) -> bool:
        """No policy sees a reward, so a care that reads one gets the model's prediction."""
        return self.with_care and self.frozen.model.care_reads_outcomes

    def _whole(self, memory: Mapping[str, np.ndarray], name: str, differs: bool) -> np.ndarray:
        """What was remembered of an input, (particle, world, person), unless some is gone."""
        shape = self.particles, self.frozen.model.schema.worlds if differs else 1
        if name not in memory or memory[name].shape[1:] != shape:
            raise DataError(
                f"This memory's {name!r} is not as the policy left it. Store a memory whole, or "
                "rebuild it from the person's rows with decide(past=)."
            )
        return memory[name].transpose(1, 2, 0)

    def _resume(self, visit: Visit, memory: Memory) -> Worlds:
        """The worlds at the last decision, taken on through the action that followed it."""
        schema = self.frozen.model.schema
        worlds = worlds_before(visit, self._serving, schema.worlds - 1, resumed=memory is not None)
        if memory is None:
            return worlds
        for name, key in self._remembered.items():
            if name + _OWN not in memory:
                worlds.restore(key, self._whole(memory, name, self._layout[key][1]))
            for side, held in (_OWN, worlds.factual), (_OTHERS, worlds.others):
                if name + side in memory:
                    held[key] = torch.from_numpy(memory[name + side].transpose(1, 2, 0))
        action = visit.previous_action[None]
        if np.isnan(action).any():
            action = np.where(np.isnan(action), self.guesses[visit.step % _CYCLE, :, None], action)
        taken = Observe({str(schema.action): torch.tensor(action)[:, None]})
        from_decision(worlds, [taken], outcomes=self._outcomes)
        return worlds

    def _memory(
        self, worlds: Worlds, values: Mapping[Parent, np.ndarray], passing: bool
    ) -> dict[str, np.ndarray]:
        """One that is only `passing` keeps the worlds in their rings, ready for the next step."""
        found = {}
        for name, key in self._remembered.items():
            if not (passing and key in worlds.factual):
                found[name] = values[key]
                continue
            found[name + _OWN] = worlds.factual[key].numpy()
            if key in worlds.others and self._layout[key][1]:
                found[name + _OTHERS] = worlds.others[key].numpy()
        return {name: x.transpose(2, 0, 1) for name, x in found.items()}

    @torch.no_grad()
    def encode(self, visit: Visit, memory: Memory) -> tuple[Sample, Memory]:
        model, worlds = self.frozen.model, self._resume(visit, memory)
        nodes = [
            n for n in (*model.baseline * (memory is None), *model.states) if n in visit.values
        ]
        seen = {node: torch.tensor(visit.values[node])[None, None] for node in nodes}
        noise: dict[str, Tensor] = {}
        if memory is None and model.traits:
            levels, noise, prior = trait_particles(model, self.particles, len(visit))
            seen |= levels
        gap = {name: torch.tensor(visit.values[name])[None, None] for name in model.schema.timing}
        layers = Observe(seen | gap), _Frozen(self.noise, noise)
        to_decision(worlds, layers, outcomes=self._outcomes)
        features, values = self._read(worlds, self.particles)
        after = self._memory(worlds, values, visit.passing)
        known = visit.known
        known |= {key.node: x for key, x in values.items() if not key.lag and key.node in known}
        care = self.care(worlds, self.particles) if self.with_care else None
        if not model.traits:
            return Sample(features, None, known, care), after
        key, traits = apart("_weight", after), self.trait_features
        before = prior if memory is None else memory[key].T
        evidence = special.log_softmax(before + self._evidence(worlds, seen), 0)
        sample = Sample(features, np.exp(evidence), known, care)
        features[-traits:] = sample.average(features[-traits:])[:, None]
        return sample, after | {key: evidence.T}

    def _evidence(self, worlds: Worlds, seen: Mapping[str, Tensor]) -> np.ndarray:
        """The log density of what was just recorded, for each particle: (particle, person)."""
        total = torch.zeros(self.particles, 1, len(worlds), dtype=torch.float64)
        for node, value in seen.items():
            if equation := worlds.model.equation(node, worlds.step):
                parents = {name: worlds.factual[key] for name, key in equation.parents.items()}
                density = equation.log_density(
                    self.frozen.parameters, parents, worlds.factual[node, 0]
                )
                total += torch.where(value.isnan(), 0, density.nan_to_num(-1e9, neginf=-1e9))
        return total[:, 0].numpy()
