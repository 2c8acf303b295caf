"""The fair state, rebuilt step by step from a person's past with a frozen model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import special

from causalrl._runtime.names import apart
from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.constants.work import (
    FAIR_STATE_PARTICLES,
    FAIR_STATE_REPLAYS,
    FAIR_STATE_SWITCHING_PARTICLES,
    FAIR_STATE_TRAIT_PARTICLES,
)
from causalrl.data import Trajectories
from causalrl.data.limits import FEW_STAGES
from causalrl.data.schema import STAGE, TIME
from causalrl.engine.actions import behaviour_probabilities, sample_actions
from causalrl.engine.step import Layer, Message
from causalrl.engine.worlds import Worlds, in_order
from causalrl.errors import DataError
from causalrl.inference.latent.filtering import Belief, Filter, classes_of, fits_a_grid
from causalrl.inference.latent.window import of_kind
from causalrl.model.model import Draws, Model
from causalrl.model.nodes import Parent, Phase
from causalrl.policies.preprocessor import Encoder, Sample, indicators, numbers
from causalrl.policies.replay import advance, factual, worlds_before
from causalrl.policies.visit import Arrays, Memory, Visit
from causalrl.storage.fields import saved_as
from causalrl.storage.models import point_estimate_from_dict

_CYCLE = 32
"""The steps after which the frozen random numbers repeat. Saved policies have so many."""

# Endings for the keys of a passing memory, which no column's name has.
_FACTUAL = "\0own"
_OTHERS = "\0others"


def particles_for(model: Model) -> int:
    """The sets of worlds that a fair state follows. One is enough when values pin their noise."""
    if model.latent and fits_a_grid(model):
        return FAIR_STATE_TRAIT_PARTICLES
    classes = classes_of(model)
    if of_kind(model, model.latent_states, discrete=True):
        return classes * allowance(FAIR_STATE_SWITCHING_PARTICLES)
    nodes = [name for name in model.baseline + model.states if name not in model.background]
    replayed = [name for name in nodes if name in model.affected or not model.latent]
    if all(e.rule.exact for e in model.equations.values() if e.node in replayed):
        return classes
    affordable = allowance(FAIR_STATE_REPLAYS) // (len(nodes) * model.schema.worlds)
    return classes * int(np.clip(affordable, 4, FAIR_STATE_PARTICLES))


def _markov_inputs(model: Model, *, behaviour: bool = False) -> tuple[Parent, ...]:
    """All that is known at a decision and that a later node reads, so that the state is Markov.

    With `behaviour`, also all that it takes to work out the action's own equation. Latent nodes
    come last.
    """
    schema = model.schema
    nodes = model.nodes
    equations = [
        e
        for e in model.equations.values()
        if (behaviour or not model.nodes[e.node].is_action) and e.node not in model.dropout
    ]
    unseen = () if behaviour and model.behaviour_reads_outcomes else model.unseen
    inputs = list(map(Parent, schema.states + schema.covariates))
    if schema.decides:  # The last action may have to stand.
        inputs.append(Parent(str(schema.action), 1))
    inputs += [Parent(TIME) for equation in equations if TIME in equation.parents]
    inputs += [Parent(name) for name in model.derived if nodes[name].phase == Phase.BASELINE]
    for equation in equations:
        # An outcome is computed at this step, and a state at the next, when all is one lag older.
        reach = nodes[equation.node].phase > Phase.STATE
        for source, lag in equation.parents.values():
            phase = nodes[source].phase
            if phase != Phase.BASELINE and source not in (*unseen, STAGE):
                inputs += [Parent(source, k) for k in range(phase > Phase.STATE, lag + reach)]
    inputs = [key for key in inputs if key.lag or key.node not in model.latent]
    return tuple(dict.fromkeys([*inputs, *map(Parent, model.graph.latent)]))


def _turning_points(model: Model) -> tuple[int, ...]:
    """The steps from which a decision meets other variables or other equations than before."""
    schema = model.schema
    steps = {int(k) + 1 for k in np.flatnonzero(np.diff(schema.decides))}
    if any(STAGE in equation.parents.keys() - equation.unread for equation in model.dynamics):
        steps.update(range(FEW_STAGES))
    if schema.final and schema.horizon:
        steps.add(schema.horizon - 1)
    for node in model.nodes.values():
        for k in range(1, len(node.schedule)):
            if node.phase in (Phase.STATE, Phase.OUTCOME) and node.slot(k) != node.slot(k - 1):
                # A state's equation is met by the decision before it.
                steps.add(k - (node.phase == Phase.STATE))
                if node.exists(k) != node.exists(k - 1):
                    steps.add(k)
    return tuple(sorted(steps - {0}))


@dataclass(frozen=True)
class _FrozenNoise(Layer):
    """Noise that is the same for everyone, so that a history always gets the same answer."""

    tables: Arrays
    """By equation: (step, particle, width)."""

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        for message in messages:
            if message.equation and message.equation.name in self.tables:
                row = self.tables[message.equation.name][worlds.step % _CYCLE, :, None, None]
                message.noise = torch.from_numpy(row).expand(-1, 1, len(worlds), -1)

    def at(self, worlds: Worlds, message: Message) -> None:
        """Fill a blank that all worlds share as if everyone were in the largest group. A guess
        that went by the person's own would bring the group into the fair state."""
        equation = message.equation
        if equation and message.node.name in worlds.model.background and not message.observed:
            largest = worlds.draws.shares[0].argmax()
            parents = worlds.parents(equation)
            for name, levels in worlds.model.worlds.items():
                if name in parents:
                    parents[name] = torch.full_like(parents[name], levels[largest])
            noise = message.noise.expand(-1, -1, len(worlds), equation.rule.width)
            guess = equation.replay(worlds.draws.parameters, parents, noise)
            seen = message.value
            message.value = guess if seen is None else guess.where(seen.isnan(), seen)


def _damaged(name: str) -> DataError:
    """The error for a memory that lacks an array, or has it in another shape."""
    return DataError(
        f"This memory's {name!r} is not as the policy left it. Store a memory whole, or rebuild it "
        "from the person's rows with decide(past=)."
    )


class _Input(NamedTuple):
    """How a fair state holds one node at one lag."""

    key: Parent
    name: str
    """Its key in the memory."""
    worlds: int
    """How many values it has: one for each world, or one that they all share."""
    levels: int
    """How many indicators each value becomes, or 0 if it is one number."""
    features: list[str]
    """The names of its features. There are none if only the behaviour policy reads it."""
    span: slice
    """Their place among all the features."""


@saved_as(
    "fair=frozen noise guesses inputs stages with_care=with_behaviour gridded",
    frozen=lambda saved, given: point_estimate_from_dict(saved, given["spec"]),
    inputs=lambda saved, _: tuple(map(Parent._make, saved)),
)
@dataclass(frozen=True)
class FairStates(Encoder):
    """Every world's states side by side (Wang et al. 2025), for a few sampled sets of worlds.

    At each visit the noise is abducted from what was recorded, and replayed in the other worlds.
    Where values leave their noise open, each particle has its own. A `Filter` follows any latent
    nodes, given the states so far, and they enter by their means. Unless it is a grid, so does all
    else, and the state is one summary of the belief.

    The memory holds each input that a visit does not bring with it, as (person, particle, world),
    and the arrays of any belief, with the person first. With a numeric attribute, the real world
    follows the others.
    """

    frozen: Draws
    """The model, with the one value of its parameters that the policy keeps."""
    noise: Arrays
    """For each equation: (step, particle, width), the same for everyone."""
    guesses: np.ndarray
    """The actions that stand in for an unrecorded one: (step, particle)."""
    inputs: tuple[Parent, ...]
    """The values that make the state, with latent nodes last. An absent one counts as 0."""
    stages: tuple[int, ...]
    """For each of these steps, the state says whether it has been reached."""
    with_behaviour: bool = False
    """Whether a sample also holds the behaviour policy's probabilities."""
    gridded: bool = True
    """Whether its particles are fixed, as they are without latent nodes."""

    @classmethod
    def of(cls, frozen: Draws, data: Trajectories | None, rng: np.random.Generator) -> FairStates:
        """A model's fair state, with stratified noise. Any `data` only lend the shares by
        which unrecorded actions are guessed."""
        model = frozen.model
        count = particles_for(model)
        if 1 < count < FAIR_STATE_PARTICLES and not model.latent:
            shortcut(
                f"The policy follows {count} sampled sets of worlds, and not "
                f"{FAIR_STATE_PARTICLES}."
            )

        def strata(*shape: int) -> np.ndarray:
            """Evenly spread probabilities, shuffled on the particle axis. A lone one is 1/2."""
            return (rng.random((_CYCLE, count, *shape)).argsort(1) + 0.5) / count

        noise = {
            name: special.ndtri(strata(equation.rule.width))
            for name, equation in model.equations.items()
            if equation.node in model.baseline + model.states + model.latent_states
        }
        guesses = np.zeros((_CYCLE, count))
        if model.action and data is not None:
            taken = data.taken
            column = model.schema.action_column
            places = column.nearest(taken[~np.isnan(taken)]).astype(int)
            counts = np.bincount(places, minlength=1) + 1e-9
            guessed = sample_actions(guesses[..., None] + counts / counts.sum(), strata())
            guesses = column.values[guessed.astype(int)]
        inputs = _markov_inputs(frozen.without_default_behaviour().model)
        return cls(
            frozen, noise, guesses, inputs, _turning_points(model), False, fits_a_grid(model)
        )

    @property
    def kind(self) -> tuple:
        return "FairStates", self.with_behaviour or None

    @cached_property
    def served(self) -> FairStates:
        """The state as a policy keeps it. The behaviour policy helps to fill gaps in training, and
        is left out unless it is to decide."""
        frozen = self.frozen if self.with_behaviour else self.frozen.without_default_behaviour()
        return replace(self, frozen=frozen)

    @property
    def particles(self) -> int:
        return self.guesses.shape[1]

    @property
    def has_long_memory(self) -> bool:
        """Whether it holds running averages, which are only roughly a Markov state."""
        summaries = self.frozen.model.summaries
        return any(summaries[node].lasting for node, _ in self.inputs if node in summaries)

    @cached_property
    def _layout(self) -> list[_Input]:
        """The inputs in the order of their features, and then those of the behaviour policy."""
        model = self.frozen.model
        layout = []
        start = len(self.stages)
        extra = _markov_inputs(model, behaviour=True) if self.with_behaviour else ()
        for key in dict.fromkeys(self.inputs + extra):
            node = key.node
            name = apart(str(key), model.nodes) if key.lag else node
            levels = indicators(model.schema.columns.get(node))
            if node in model.latent and model.nodes[node].space.levels > 2:
                levels = tuple(range(model.nodes[node].space.levels))
            stems = [f"{name}={level}" for level in levels] or [name]
            worlds = [""]
            if (node in model.states or node in model.affected) and node not in model.background:
                worlds = [f"[{world}]" for world in model.schema.world_names]
            features = [stem + world for stem in stems for world in worlds if key in self.inputs]
            span = slice(start, start + len(features))
            layout.append(_Input(key, name, len(worlds), len(levels), features, span))
            start = span.stop
        return layout

    def names(self) -> list[str]:
        """A name for each feature, such as `pain[White]`."""
        names = [f"step>={stage}" for stage in self.stages]
        for held in self._layout:
            names += held.features
        return names

    @property
    def trait_features(self) -> int:
        """How many features, at the end, belong to latent traits."""
        traits = self.frozen.model.traits
        return sum(len(held.features) for held in self._layout if held.key.node in traits)

    def _read(self, worlds: Worlds, particles: int) -> tuple[np.ndarray, dict[Parent, np.ndarray]]:
        """The features, (feature, particle, person), and each input, (particle, world, person).

        An input that is a feature as it stands is written there and nowhere else.
        """
        features = np.empty((len(self.names()), particles, len(worlds)))
        features[: len(self.stages)] = worlds.step >= np.reshape(self.stages, (-1, 1, 1))
        inputs = {}
        for key, _, count, levels, names, span in self._layout:
            # A trait's features are averaged afterwards, and its particles must be remembered.
            direct = names and not levels and key.node not in worlds.model.traits
            values = features[span] if direct else np.empty((count, particles, len(worlds)))
            if count > 1:
                worlds.everywhere(*key, absent=0, out=values)
            else:
                values[0] = worlds.factual[key].numpy()[:, 0] if key in worlds.factual else 0
            if names and not direct:
                np.concatenate(numbers(values, levels), out=features[span])
            inputs[key] = values.swapaxes(0, 1)
        return features, inputs

    def features(self, worlds: Worlds, particles: int) -> np.ndarray:
        """The fair state of worlds that are at a decision: (feature, particle, person)."""
        return self._read(worlds, particles)[0]

    def behaviour(self, worlds: Worlds, particles: int) -> np.ndarray:
        """The behaviour policy's probabilities, averaged over a person's worlds by the groups'
        shares: (action, particle, person)."""
        count = len(worlds.schema.actions)
        equation = worlds.model.equation(str(worlds.schema.action), worlds.step)
        probabilities = 1 / count  # If nobody decided then.
        if equation and worlds.factual.keys() >= set(equation.parents.values()):
            each = (
                behaviour_probabilities(worlds, others=False),
                behaviour_probabilities(worlds, others=True),
            )
            probabilities = self.frozen.shares[0] @ in_order(*each, worlds)
        return np.broadcast_to(probabilities, (count, particles, len(worlds)))

    @cached_property
    def _remembered(self) -> list[_Input]:
        """The inputs that a visit does not bring with it."""
        return [x for x in self._layout if self.frozen.model.nodes[x.key.node].kind != "given"]

    def _restore(self, worlds: Worlds, memory: Arrays) -> None:
        """Give the worlds their values at the last decision: the inverse of `_memory`."""
        arrays = {name: x.transpose(1, 2, 0) for name, x in memory.items() if x.ndim == 3}
        for key, name, count, *_ in self._remembered:
            held = 1 + worlds.n_others if count > 1 else 1
            if name + _FACTUAL in arrays:
                worlds.factual[key] = torch.from_numpy(arrays[name + _FACTUAL])
            elif name in arrays and arrays[name].shape[:2] == (self.particles, held):
                worlds.restore(key, arrays[name])
            else:
                raise _damaged(name)
            if name + _OTHERS in arrays:
                worlds.others[key] = torch.from_numpy(arrays[name + _OTHERS])

    def _memory(self, worlds: Worlds, inputs: dict, passing: bool) -> Arrays:
        """The memory of these inputs. One that is only `passing` saves time by keeping the worlds
        in the order in which the next step needs them."""
        memory = {}
        for key, name, count, *_ in self._remembered:
            if passing and key in worlds.factual:
                memory[name + _FACTUAL] = worlds.factual[key].numpy()
                if key in worlds.others and count > 1:
                    memory[name + _OTHERS] = worlds.others[key].numpy()
            else:
                memory[name] = worlds.remembered(key, inputs[key])
        return {name: values.transpose(2, 0, 1) for name, values in memory.items()}

    @cached_property
    def _filter(self) -> Filter:
        return Filter(self.served.frozen.model, self.particles, self.gridded)

    @cached_property
    def _belief_keys(self) -> list[str]:
        """The memory's keys for the arrays of a belief. Without a normal, it has only weights."""
        taken = {held.name for held in self._remembered}
        names = "_weight", "_mean", "_precision"
        return [apart(name, taken) for name in names[: 3 if self._filter.believed else 1]]

    def _belief(self, memory: Arrays, people: int) -> Belief:
        """The belief that a memory holds."""
        size = len(self._filter.believed)
        arrays = []
        for axes in range(3):
            shape = people, self.particles, *[size] * axes
            name = self._belief_keys[axes] if size or not axes else None
            array = np.asarray(memory.get(name, ()) if name else np.zeros(shape), float)
            if array.shape != shape:
                raise _damaged(str(name))
            arrays.append(torch.tensor(array).movedim(0, -1))
        return Belief(*arrays)

    @torch.no_grad()
    def encode(self, visit: Visit, memory: Memory) -> tuple[Sample, Memory]:
        """One step of the filter: update the belief about any latent nodes, abduct the visit's
        noise, and replay it in the other worlds."""
        model = self.frozen.model
        resumed = memory is not None
        worlds = worlds_before(
            visit, self.served.frozen, model.schema.other_worlds, resumed=resumed
        )
        nodes = (() if resumed else model.baseline) + model.states + model.schema.timing
        seen = {node: factual(visit.values[node]) for node in nodes if node in visit.values}
        if memory is not None:
            self._restore(worlds, memory)
        action = visit.previous_action
        if resumed and np.isnan(action).any():
            action = np.where(np.isnan(action), self.guesses[visit.step % _CYCLE, :, None], action)
        # No policy sees a reward, so a behaviour policy that reads one gets the model's prediction.
        outcomes = self.with_behaviour and model.behaviour_reads_outcomes
        noise = _FrozenNoise(self.noise)
        belief = None
        if model.latent:
            belief = None if memory is None else self._belief(memory, len(visit))
            taken = {str(model.schema.action): factual(action)}
            belief = self._filter.advance(worlds, belief, taken, seen, noise, outcomes=outcomes)
        else:
            advance(worlds, action, seen, noise, outcomes=outcomes)

        features, inputs = self._read(worlds, self.particles)
        after = self._memory(worlds, inputs, visit.passing)
        known = {name: inputs.get(Parent(name), values) for name, values in visit.known.items()}
        behaviour = self.behaviour(worlds, self.particles) if self.with_behaviour else None
        if belief is None:
            return Sample(features, None, known, behaviour), after
        for key, array in zip(self._belief_keys, belief, strict=False):
            after[key] = array.movedim(-1, 0).numpy()
        sample = Sample(features, belief.log_weights.exp().numpy(), known, behaviour)
        if not self.gridded:
            return sample.summary(), after
        traits = features[-self.trait_features :]
        traits[:] = sample.average(traits)[:, None]
        return sample, after
