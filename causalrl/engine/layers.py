"""The layers over the step that need no policy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causalrl.engine.step import Layer, Message, needs_equation
from causalrl.engine.worlds import Worlds
from causalrl.errors import ModelError
from causalrl.model.nodes import Phase
from causalrl.model.records import Records


@dataclass(frozen=True)
class Recorded(Layer):
    """The real world is the records. Steps beyond them are simulated."""

    records: Records

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        data, step = self.records.data, worlds.step
        for message in (m for m in messages if m.node.kind in ("recorded", "latent")):
            values = self.records.values[message.node.name]
            if values.ndim == 3:
                values = values[..., step] if step < data.steps else values[..., 0] * torch.nan
            message.value = values[:, None, worlds.people]
            if message.node.phase == Phase.ACTION:
                # A last row may have no decision. Nobody reads the outcomes of its stand-in.
                decided = data.decisions[worlds.people, step] if step < data.steps else False
                message.value = message.value.where(torch.as_tensor(decided), 0)


@dataclass(frozen=True)
class Observe(Layer):
    """The real world has these values at the step in hand."""

    values: Mapping[str, Tensor]

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        for message in messages:
            message.value = self.values.get(message.node.name)


def _normals(
    worlds: Worlds, messages: Sequence[Message], shape: tuple[int, int], rng: np.random.Generator
) -> list[Tensor]:
    """Standard normal noise for these nodes, with the states' correlated as the copula says."""
    widths = [message.equation.rule.width for message in messages if message.equation]
    noise = [torch.from_numpy(rng.standard_normal((len(worlds.draws), *shape, w))) for w in widths]
    if messages[0].node.phase != Phase.STATE or len(messages) == 1:
        return noise
    states = [message.node.name for message in messages]
    innovations = torch.stack([x[..., 0] for x in noise], -1)
    mixed = worlds.draws.copula.correlate(
        innovations, worlds.step, states, worlds.group[: shape[1]]
    )
    return [torch.cat([mixed[..., k, None], x[..., 1:]], -1) for k, x in enumerate(noise)]


def _stratified(shape: Sequence[int], rng: np.random.Generator) -> Tensor:
    """Standard normal noise, (draw, world, person, width), whose sizes are spread evenly over the
    people (McKay, Beckman and Conover 1979). With its mirror image, it gives rare outcomes at
    their true rate."""
    strata = rng.permuted(np.broadcast_to(np.arange(shape[2])[:, None], shape), axis=2)
    sizes = torch.special.ndtri(torch.from_numpy((strata + 1 - rng.random(shape)) / shape[2] / 2))
    return sizes * torch.from_numpy(rng.choice([-1.0, 1.0], shape))


def _noisy(messages: Sequence[Message]) -> list[Message]:
    return [m for m in messages if m.equation and m.node.kind != "derived" and needs_equation(m)]


def _pins_its_noise(message: Message) -> bool:
    rule = message.equation and message.equation.rule
    known = message.value is not None and message.gaps is None
    return bool(known and rule and rule.pins_noise)


@dataclass(frozen=True)
class FreshNoise(Layer):
    """Fresh noise, wherever the layers before it leave any open."""

    rng: np.random.Generator
    mirrored: bool = False
    """Whether the second half of the people get the first half's noise, negated."""

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        if all(map(_pins_its_noise, messages := _noisy(messages))):
            return
        shape = 1, len(worlds) // (1 + self.mirrored)
        if self.mirrored and messages[0].node.phase == Phase.OUTCOME:
            widths = (message.equation.rule.width for message in messages if message.equation)
            drawn = [_stratified((len(worlds.draws), *shape, w), self.rng) for w in widths]
        else:
            drawn = _normals(worlds, messages, shape, self.rng)
        for message, noise in zip(messages, drawn, strict=True):
            message.noise = torch.cat([noise, -noise], 2) if self.mirrored else noise


@dataclass(frozen=True)
class Unshared(Layer):
    """Any two worlds' noises get the correlation r = `shared`, in place of 1.

    u_w = r u + √(1 - r) (√r c + e_w), for fresh c that the other worlds share and their own e_w.
    """

    shared: float
    rng: np.random.Generator

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        if self.shared == 1 or not worlds.n_others or not (messages := _noisy(messages)):
            return
        common, own = (
            _normals(worlds, messages, (n, len(worlds)), self.rng) for n in (1, worlds.n_others)
        )
        for message, c, e in zip(messages, common, own, strict=True):
            message.unshared = self.shared, (1 - self.shared) ** 0.5 * (self.shared**0.5 * c + e)


@dataclass(frozen=True)
class Do(Layer):
    """Sets nodes in the other worlds to (person, step) values, wherever those are not NaN."""

    settings: Mapping[str, np.ndarray]

    def at(self, worlds: Worlds, message: Message) -> None:
        if (values := self.settings.get(message.node.name)) is not None:
            message.forced = torch.from_numpy(values[None, None, worlds.people, worlds.step])


def restricted(probabilities: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """The same odds among the actions that are allowed, or even odds if none of them had any."""
    kept = probabilities * choices
    kept = np.where(kept.sum(-1, keepdims=True) > 1e-9, kept, choices)
    return kept / kept.sum(-1, keepdims=True)


def sample_actions(probabilities: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Level numbers, by inverse CDF on the last axis."""
    reached, actions = np.zeros(probabilities.shape[:-1]), np.zeros(probabilities.shape[:-1])
    for k in range(probabilities.shape[-1] - 1):
        reached += probabilities[..., k]
        actions += uniform >= reached
    return actions


def care_in(worlds: Worlds, *, others: bool) -> np.ndarray:
    """The chances that the action's own equation gives: (draw, world, person, action)."""
    schema, shape = worlds.schema, (1, worlds.n_others if others else 1, len(worlds))
    equation, count = worlds.model.equation(str(schema.action), worlds.step), len(schema.actions)
    if count == 1:
        return np.ones((*shape, 1))
    view = worlds.elsewhere if others else worlds.factual.__getitem__
    if not schema.decides_at(worlds.step):
        standing = np.moveaxis(schema.choices(worlds.known(view)), 0, -1)
        return standing + np.zeros((*shape, count))
    if equation is None or not set(equation.parents.values()) <= set(worlds.factual):
        raise ModelError(
            f"The action has no mechanism at step {worlds.step}, so the care there is unknown. "
            "Give a policy, or a shorter horizon."
        )
    real = {name: worlds.factual[key] for name, key in equation.parents.items()}
    parents = worlds.parents_elsewhere(equation) if others else real
    probabilities = equation.probabilities(worlds.draws.parameters, parents, shape, count).numpy()
    if not schema.allowed:
        return probabilities
    choices = np.moveaxis(schema.choices(worlds.known(view)), 0, -1)
    probabilities = restricted(probabilities, choices)
    if worlds.draws.exceptions is None:
        return probabilities
    draw = np.arange(len(worlds.draws))[:, None, None]
    made = worlds.draws.exceptions[draw, _world_seen(worlds, others)] * ~choices
    made /= made.sum(-1, keepdims=True).clip(min=1)
    return made + probabilities * (1 - made.sum(-1, keepdims=True))


def _world_seen(worlds: Worlds, others: bool) -> np.ndarray:
    """The group that the care responds to: (draw, world, person). A permitted edge passes on the
    real attribute."""
    schema = worlds.schema
    world = np.zeros((), int)
    for name, levels in zip(schema.sensitive, schema.world_shape, strict=True):
        moves = others and (name, schema.action) not in worlds.model.graph.permitted
        values = worlds.elsewhere((name, 0)) if moves else worlds.factual[name, 0]
        world = world * levels + values.numpy().astype(int)
    return world


@dataclass(frozen=True)
class Decide(Layer):
    """Draws the real world's action, which the others then share. By default, from its equation."""

    rng: np.random.Generator

    def probabilities(self, worlds: Worlds) -> np.ndarray:
        """(draw, person, action)."""
        return care_in(worlds, others=False)[:, 0]

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        if (message := messages[0]).node.phase == Phase.ACTION:
            shape = len(worlds.draws), len(worlds)
            probabilities = self.probabilities(worlds)
            probabilities = np.broadcast_to(probabilities, (*shape, probabilities.shape[-1]))
            actions = sample_actions(probabilities, self.rng.random(shape))
            message.value = torch.from_numpy(actions)[:, None]
