"""Filtering: what is known of a person's unrecorded values, given their past alone.

It is a mixture Kalman filter (Chen and Liu 2000), whose particles are the draws of some `Worlds`.
Each holds a level of every discrete latent node, whatever it drew for blank cells, and a normal for
the continuous latent nodes, which a step updates by Laplace's method. The particles take the levels
in turn and share out each one's exact probability, so no rare level is ever lost. For a hidden
Markov model, or a linear one with normal noise, the filter is exact.

A model with only traits, of which at most one is continuous, needs no normal: the particles are a
grid over that trait. Observing a node adds its log density to the weights. Intervening does not.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from causalrl.constants.work import MAX_FILTERED_CLASSES
from causalrl.engine.layers import Observe
from causalrl.engine.step import Layer, Message, at_baseline, from_decision, to_decision
from causalrl.engine.worlds import Worlds
from causalrl.errors import ModelError, listing
from causalrl.inference.latent.bootstrap import systematic
from causalrl.inference.latent.gaussian import Gaussian
from causalrl.inference.latent.newton import find_peak
from causalrl.inference.latent.paths import OWN, Paths, Placement, Term
from causalrl.inference.latent.window import Window, combinations, of_kind
from causalrl.model.graph import Names
from causalrl.model.model import Model
from causalrl.model.nodes import Parent, Phase

_GRID_REACH = 3.8
"""How far a grid spreads, in SDs of the prior. One person in 7,000 lies beyond."""

_TOLERANCE = 0.2
"""The Newton step, in SDs, that is an update's last."""

_UNLIKELY = -1e9
"""The log weight of a particle under which what was seen is impossible."""

Seen = Mapping[str, Tensor]
"""Recorded values by node, (1, 1, person), with NaN for a blank."""


class Belief(NamedTuple):
    """The particles' weights, and their normals over the traits and the latest states."""

    log_weights: Tensor
    """(particle, person)."""
    mean: Tensor
    """(particle, variable, person), on the unconstrained scale."""
    precision: Tensor
    """(particle, variable, variable, person)."""


def fits_a_grid(model: Model) -> bool:
    """Whether the latent nodes are few and still enough for fixed particles to cover them."""
    return not model.latent_states and len(of_kind(model, model.traits, discrete=False)) < 2


def classes_of(model: Model) -> int:
    """How many combinations the levels of the discrete latent nodes have, at one step."""
    discrete = of_kind(model, model.latent, discrete=True)
    classes = math.prod(model.nodes[node].space.levels for node in discrete)
    if classes > MAX_FILTERED_CLASSES:
        raise ModelError(
            f"The latent nodes {listing(discrete)} have {classes} combinations of levels, and a "
            f"policy or a forecast can follow {MAX_FILTERED_CLASSES}. Use fewer levels."
        )
    return classes


@dataclass(frozen=True)
class _Grid(Layer):
    """Gives a lone continuous trait the noise of each particle: (particle,)."""

    node: str
    scores: Tensor

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        for message in messages:
            if message.node.name == self.node:
                message.noise = self.scores.view(-1, 1, 1, 1)


@dataclass(frozen=True)
class Filter:
    """Moves worlds from one decision to the next, and a `Belief` with them.

    The worlds' draws are one or more sets of so many `particles`, with a set for each draw of the
    parameters. Unless the filter is `gridded`, `particles` is a multiple of the classes.
    """

    model: Model
    particles: int
    gridded: bool
    informed: bool = False
    """Whether the actions, outcomes and visits' times are evidence, as they are in the records. A
    policy sees no outcome, and learns nothing from an action of its own."""
    bootstrap: bool = False
    """Whether the particles simply draw every latent node, which suits a belief of any shape."""

    @cached_property
    def window(self) -> Window:
        """The continuous values that an update reads. A belief holds all but its oldest."""
        model = self.model
        traits, states = (
            () if self.gridded or self.bootstrap else of_kind(model, names, discrete=False)
            for names in (model.traits, model.latent_states)
        )
        lags = (
            lag + (self.informed and model.nodes[equation.node].phase > Phase.STATE)
            for equation in model.equations.values()
            for node, lag in equation.parents.values()
            if node in states
        )
        return Window(model, traits, states, max([1, *lags]))

    @cached_property
    def believed(self) -> list[Parent]:
        """The variables of a belief, by their lags at the step that it is about."""
        window = self.window
        return [key for key in window.keys if key.lag < window.depth]

    @cached_property
    def _discrete(self) -> Names:
        """The latent nodes whose levels the particles take in turn."""
        return () if self.bootstrap else of_kind(self.model, self.model.latent, discrete=True)

    @property
    def _classes(self) -> int:
        return 1 if self.bootstrap else classes_of(self.model)

    @cached_property
    def _switches(self) -> dict[Parent, Tensor]:
        """The levels of the discrete states, in each of their combinations."""
        states = [node for node in self._discrete if node in self.model.latent_states]
        return combinations(self.model, list(map(Parent, states)))

    def _first(self, worlds: Worlds) -> tuple[dict[str, Tensor], list[Layer], Belief]:
        """The discrete traits' levels, any grid, and the belief before any evidence.

        Its weights leave out the levels' prior probabilities, which the first step adds.
        """
        model = self.model
        sets = max(len(worlds.draws) // self.particles, 1)
        rank, kind = np.divmod(np.arange(self.particles), self._classes)
        discrete = list(map(Parent, self._discrete))
        levels = {
            key.node: x[kind].repeat(sets).view(-1, 1, 1).expand(-1, 1, len(worlds))
            for key, x in combinations(model, discrete).items()
            if key.node in model.traits
        }
        weights = np.ones(self.particles)
        layers: list[Layer] = []
        continuous = of_kind(model, model.traits, discrete=False)
        if self.gridded and len(continuous) == 1:
            members = np.bincount(kind)[kind]
            scores = (rank - (members - 1) / 2) * np.minimum(2 * _GRID_REACH / members, 1)
            layers = [_Grid(continuous[0], torch.tensor(scores).repeat(sets))]
            weights = np.exp(-(scores**2) / 2)
        log_weights = torch.tensor(np.log(weights / np.bincount(kind, weights)[kind])).repeat(sets)
        mean = torch.zeros(1, len(self.believed), len(worlds), dtype=torch.float64)
        precision = mean[:, None] * mean[:, :, None]
        return levels, layers, Belief(log_weights[:, None], mean, precision)

    def _terms(self, worlds: Worlds, seen: Seen, age: int = 0) -> Iterator[Term]:
        """The equations of the nodes that were seen, `age` steps before the update's own step."""
        for node in seen:
            equation = worlds.model.equation(node, worlds.step)
            row = worlds.model.nodes[node]
            if not equation or equation.deterministic or (row.held and not self.informed):
                continue
            keys = {**equation.parents, OWN: Parent(node)}
            if not row.exists(worlds.step) or not worlds.factual.keys() >= {*keys.values()}:
                continue
            # A joint density counts wherever any of its nodes was seen.
            blanks = [seen[x].isnan().all(0)[0] for x in equation.joint or [node]]
            blank = torch.stack(blanks).all(0)
            person = (~blank).nonzero()[:, 0]
            aged = {
                name: Parent(source, lag + age * worlds.model.nodes[source].has_past)
                for name, (source, lag) in keys.items()
            }
            latent = {k: x for k, x in aged.items() if x in self.window.keys or x in self._switches}
            known = {name: worlds.factual[keys[name]][:, 0] for name in keys if name not in latent}
            if not latent and all(len(x) == 1 for x in known.values()):
                continue  # It is the same for all particles.
            if blank.any():
                known = {name: x[:, person] for name, x in known.items()}
            if len(person):
                yield Term(equation, person, 0 * person, latent, known)

    def _start(self, trial: Worlds, belief: Belief, exists: Tensor) -> Placement:
        """Where an update's search begins: at the belief, and the values that it predicts."""
        window = self.window
        carried = len(self.believed)
        spreads = belief.precision.diagonal(0, 1, 2).mT.rsqrt().nan_to_num(1, 1)
        centres = []
        widths = []
        for place, key in enumerate(window.keys):
            if place < carried and trial.step:
                centres.append(belief.mean[:, place])
            else:
                free = window.transforms[key.node].inv(trial.get(key)[:, 0])
                centres.append(free.nan_to_num(0, 0, 0) * exists[place])
            # A new state is about as well known as it was a step ago.
            widths.append(spreads[:, place if place < carried else place - len(window.states)])
        centre, width = (torch.stack(torch.broadcast_tensors(*x), 1) for x in (centres, widths))
        return Placement(centre[:, None], width[:, None], width[:, None] ** -2)

    def _update(self, trial: Worlds, belief: Belief, terms: list[Term]) -> Belief:
        """The belief for each particle and each combination of the new discrete states.

        Those are the first two axes of its tensors, and either may have length one.
        """
        window = self.window
        parameters = trial.draws.parameters
        real = [self.model.nodes[node].exists(trial.step - lag) for node, lag in window.keys]
        exists = torch.tensor(real, dtype=torch.bool)[:, None].expand(-1, len(trial))
        paths = Paths(window, exists, self._switches, terms, prior=belief[1:])
        if len(window):
            start = self._start(trial, belief, exists)
            placement, (value, normal, _), _ = find_peak(paths, parameters, start, _TOLERANCE)
            evidence = value + normal.log_mass
            if trial.step and self.particles > 1:
                evidence += belief.precision.movedim(-1, 1).logdet()[:, None] / 2
            places, precision = normal.last_window()
            mean = (placement.centre + normal.mean)[:, :, places]
        else:
            nothing = belief.mean[:, None, None]
            evidence = paths.total(paths.table(parameters, nothing))[:, :, 0]
            mean, precision = (x[:, None] for x in belief[1:])
        for key, levels in self._switches.items():
            if not self.model.nodes[key.node].exists(trial.step):
                evidence = evidence.where((levels == 0)[:, None], _UNLIKELY)
        evidence = evidence.nan_to_num(_UNLIKELY).clamp(min=_UNLIKELY)
        return Belief(belief.log_weights[:, None] + evidence, mean, precision)

    def _resampled(self, children: Belief, uniform: float) -> tuple[Tensor, Belief]:
        """Each particle's ancestor, (particle, person), and the belief that they make.

        The particles of a class share its weight equally. They pick their ancestors among those
        with the same discrete traits.
        """
        switches = max(map(len, self._switches.values()), default=1)
        kinds = self._classes // switches
        ranks = self.particles // (kinds * switches)
        count, _, people = children.log_weights.shape
        shape = count // self.particles, ranks, kinds, switches

        def by_class(tensor: Tensor) -> Tensor:
            """From (particle, ...) to (set, 1, traits' class, ..., ancestor)."""
            ordered = tensor.unflatten(0, shape).movedim((3, 1), (-2, -1)).flatten(-2)
            return ordered[:, None]

        logs = by_class(children.log_weights.expand(-1, switches, -1))
        picks = systematic(logs[:, 0], ranks, uniform)
        numbers = by_class(torch.arange(count).view(-1, 1, 1))[:, 0].expand(*picks.shape[:-1], -1)
        ancestors = numbers.gather(-1, picks).movedim(-1, 1).reshape(count, people)
        log_weights = logs.logsumexp(-1).expand(*shape, people).reshape(count, people)
        new = (torch.arange(count) % switches)[:, None]

        def inherited(tensor: Tensor) -> Tensor:
            tensor = tensor.movedim(-1, 2)
            rows = ancestors % len(tensor), new % tensor.shape[1], torch.arange(people)
            return tensor[rows].movedim(1, -1)

        return ancestors, Belief(
            log_weights, inherited(children.mean), inherited(children.precision)
        )

    def values(self, points: Tensor) -> dict[Parent, Tensor]:
        """The continuous nodes, (particle, 1, person), at points like a belief's mean."""
        return {
            key: self.window.transforms[key.node](points[:, place, None])
            for place, key in enumerate(self.believed)
        }

    def even_noise(self) -> Tensor:
        """Noise for `draw` that spreads each class's particles evenly, alike for everyone."""
        classes = self._classes
        ranks = self.particles // classes
        order = np.random.default_rng(0).random((ranks, len(self.believed), 1)).argsort(0)
        return torch.special.ndtri(torch.from_numpy((order + 0.5) / ranks)).repeat_interleave(
            classes, 0
        )

    def draw(self, belief: Belief, noise: Tensor) -> dict[Parent, Tensor]:
        """The continuous nodes, from each particle's normal and noise that is like its mean."""
        mean = belief.mean
        size = len(self.believed)
        if not size:
            return {}
        exists = torch.ones(size, 1, dtype=torch.bool)
        normal = Gaussian(0 * mean[:, None], belief.precision[:, None], size, 0, exists, 0 * mean)
        return self.values(mean + normal.at(noise[:, None])[:, 0])

    @torch.no_grad()
    def advance(
        self,
        worlds: Worlds,
        belief: Belief | None,
        followed: Seen,
        seen: Seen,
        noise: Layer,
        *,
        outcomes: bool,
        uniform: float = 0.5,
    ) -> Belief:
        """Move the worlds through what `followed` their last decision, to what was `seen` next.

        In them, continuous latent nodes are at the belief's mean. `noise` gives what that leaves
        open, and `uniform` places the marks for resampling. Before the first step there is no
        `belief`. With `outcomes`, the nodes that no policy sees get values too.
        """
        model = self.model
        terms: list[Term] = []
        layers = [noise]
        if belief is None:
            levels, grid, belief = self._first(worlds)
            seen = {**seen, **levels}
            layers += grid
        else:
            from_decision(worlds, [Observe(followed), *layers[: self.informed]], outcomes=outcomes)
            terms += self._terms(worlds, followed if self.informed else {}, age=1)

        # Until the latent nodes are updated, the step is only tried out, for what is known in it.
        tried = bool(len(self.window) or self._switches)
        trial = worlds.copy() if tried else worlds
        if tried:
            trial.n_others = 0
            trial.others = {}
        to_decision(trial, [Observe(seen), *layers], outcomes=outcomes)
        new = model.latent_states * tried + (() if trial.step else self.window.traits)
        unknown = {node: trial.get((node, 0)) for node in new}
        terms += self._terms(trial, {**seen, **unknown})
        children = self._update(trial, belief, terms)

        count = max(len(worlds.draws), self.particles)
        children = children._replace(log_weights=children.log_weights.expand(count, -1, -1))
        if self.gridded or self.particles == 1:
            belief = Belief(*(x[:, 0].expand(count, *x.shape[2:]) for x in children))
        else:
            ancestors, belief = self._resampled(children, uniform)
            worlds.resample(ancestors)
        if tried:
            latent = {key.node: x for key, x in self.values(belief.mean).items() if not key.lag}
            for key, x in self._switches.items():
                latent[key.node] = (
                    x.repeat(count // len(x)).view(-1, 1, 1).expand(-1, 1, len(worlds))
                )
            if worlds.step >= 0 and self.window.traits:
                kept = {node: worlds.factual[node, 0] for node in model.baseline}
                at_baseline(worlds, [Observe(kept | latent), noise])
            to_decision(worlds, [Observe({**seen, **latent}), noise], outcomes=outcomes)
        sets = belief.log_weights.unflatten(0, (-1, self.particles))
        return belief._replace(log_weights=sets.log_softmax(1).flatten(0, 1))
