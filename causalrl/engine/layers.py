"""The layers over the step that need no policy: observations, noise, interventions and actions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causalrl.engine.actions import behaviour_actions
from causalrl.engine.step import Layer, Message
from causalrl.engine.worlds import Arrays, Worlds, ring
from causalrl.model.nodes import Phase
from causalrl.model.noise.rules import NoiseRule
from causalrl.model.records import Records

# What was observed.


@dataclass(frozen=True)
class Recorded(Layer):
    """The factual world is the records. Steps beyond them are simulated."""

    records: Records

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        data = self.records.data
        step = min(worlds.step, data.steps - 1)
        inside = step == worlds.step
        for message in messages:
            if message.node.kind not in ("given", "derived"):
                value = self.records.at(message.node.name, step)[:, None, worlds.people]
                if message.node.is_action:
                    # A last row may have no decision. Nobody reads the outcomes of its stand-in.
                    decided = data.decisions[worlds.people, step] & inside
                    message.value = value.where(torch.from_numpy(decided), 0)
                elif inside:
                    message.value = value


@dataclass(frozen=True)
class Observe(Layer):
    """The factual world has these values, (draw, 1, person), at the step in hand."""

    values: Mapping[str, Tensor]

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        for message in messages:
            message.value = self.values.get(message.node.name)


# Noise.


def _noisy(messages: Sequence[Message]) -> dict[Message, NoiseRule]:
    """The messages that need noise, with their rules. A held node that was observed needs none."""
    return {
        message: message.equation.rule
        for message in messages
        if message.equation
        and message.node.kind != "derived"
        and not (message.node.held and message.observed)
    }


def _normals(
    worlds: Worlds, rules: dict[Message, NoiseRule], shape: tuple, rng: np.random.Generator
) -> list[Tensor]:
    """Standard normal noise for each node, with the states' correlated as the copula says.

    `shape` is (draw, world, person), and each noise has its rule's width as a last axis.
    """
    noises = [torch.from_numpy(rng.standard_normal((*shape, x.width))) for x in rules.values()]
    named = zip((message.node.name for message in rules), noises, strict=True)
    states = {name: noise for name, noise in named if name in worlds.model.states}
    if len(states) > 1:
        innovations = torch.stack([noise[..., 0] for noise in states.values()], -1)
        group = worlds.group[: shape[2]]
        scores = worlds.draws.copula.correlate(innovations, worlds.step, list(states), group)
        for k, noise in enumerate(states.values()):
            noise[..., 0] = scores[..., k]
    return noises


def _stratified(shape: Sequence[int], rng: np.random.Generator) -> Tensor:
    """Standard normal noise, (draw, world, person, width), with its sizes spread over the people.

    This is Latin hypercube sampling of |U| (McKay, Beckman and Conover 1979). With its mirror
    image, it gives rare outcomes at their true rate.
    """
    strata = rng.permuted(np.broadcast_to(np.arange(shape[2])[:, None], shape), axis=2)
    sizes = torch.special.ndtri(torch.from_numpy((strata + 1 - rng.random(shape)) / shape[2] / 2))
    return sizes * torch.from_numpy(rng.choice([-1.0, 1.0], shape))


@dataclass(frozen=True)
class FreshNoise(Layer):
    """Fresh noise, wherever the layers before it leave any open."""

    rng: np.random.Generator
    mirrored: bool = False
    """Whether the second half of the people get the first half's noise, negated: antithetic."""

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        rules = _noisy(messages)
        if all(rule.pins_noise and message.observed for message, rule in rules.items()):
            return
        shape = len(worlds.draws), 1, len(worlds) // (2 if self.mirrored else 1)
        if self.mirrored and messages[0].node.phase == Phase.OUTCOME:
            noises = [_stratified((*shape, rule.width), self.rng) for rule in rules.values()]
        else:
            noises = _normals(worlds, rules, shape, self.rng)
        for message, noise in zip(rules, noises, strict=True):
            message.noise = torch.cat([noise, -noise], 2) if self.mirrored else noise


@dataclass(frozen=True)
class Unshared(Layer):
    """Any two worlds' noises get the correlation r = `shared`, in place of 1.

    u_w = r u + √(1 - r) (√r c + e_w), for fresh c that the other worlds share and their own e_w.
    """

    shared: float
    rng: np.random.Generator

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        r = self.shared
        if r == 1 or not worlds.n_others:
            return
        rules = _noisy(messages)
        shapes = ((len(worlds.draws), count, len(worlds)) for count in (1, worlds.n_others))
        noises = (_normals(worlds, rules, shape, self.rng) for shape in shapes)
        for message, common, own in zip(rules, *noises, strict=True):
            message.unshared = r, (1 - r) ** 0.5 * (r**0.5 * common + own)


# Interventions and actions.


@dataclass(frozen=True)
class Do(Layer):
    """Sets nodes in the other worlds, wherever their settings are not NaN."""

    settings: Arrays
    """Each node's values: (person, step), or (draw, world, person, step) with the worlds in the
    model's order. The draw and world axes may have length one."""

    def at(self, worlds: Worlds, message: Message) -> None:
        values = self.settings.get(message.node.name)
        if values is None:
            return
        now = values[..., worlds.step].take(worlds.people, -1)
        if now.ndim == 1:
            now = now[None, None]
        if now.shape[1] > 1:  # Each person's other worlds follow their own, in a ring.
            others = ring(worlds.n_others, worlds.schema)[1:, worlds.group]
            now = np.take_along_axis(now, others[None], 1)
        message.forced = torch.from_numpy(now)


@dataclass(frozen=True)
class Decide(Layer):
    """Draws the factual action, which the other worlds share. By default, from its equation."""

    rng: np.random.Generator

    def actions(self, worlds: Worlds, uniform: np.ndarray) -> np.ndarray:
        """The actions that these uniform numbers give. Both are (draw, 1, person)."""
        return behaviour_actions(worlds, uniform, self.rng, others=False)

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        if messages[0].node.is_action:
            uniform = self.rng.random(worlds.alive.shape)[:, None]
            messages[0].value = torch.from_numpy(self.actions(worlds, uniform))
