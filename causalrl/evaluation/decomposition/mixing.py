"""Versions of each person, in which some variables are from one world and some from another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.step import Layer, Message, run
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.plan import cost, piece
from causalrl.evaluation.sweep import Tile
from causalrl.model.model import Model
from causalrl.policies.protocol import Policy, replays
from causalrl.policies.runner import SimulatedRunner, reads_outcomes


@dataclass(frozen=True)
class _Latest(Layer):
    """Keeps each node's latest message, for the noise that the step leaves in it."""

    messages: dict[str, Message] = field(default_factory=dict)

    def at(self, worlds: Worlds, message: Message) -> None:
        self.messages[message.node.name] = message


@dataclass(frozen=True)
class _Mixed(Layer):
    """Makes the versions the other world of copies of the real person, whose values a permitted
    edge passes on. A recorded score is worked out again for each, with the person's own noise."""

    worlds: Worlds
    """The run whose worlds are mixed. It is kept a step ahead."""
    latest: _Latest
    pairs: np.ndarray
    switched: dict[str, np.ndarray]

    def value(self, name: str) -> torch.Tensor:
        """A variable in all the versions: (draw, 1, version and person)."""
        ends = np.take_along_axis(self.worlds.everywhere(name).numpy(), self.pairs[..., None], 1)
        values = np.where(self.switched[name][..., self.worlds.people], ends[:, 1:], ends[:, :1])
        return torch.from_numpy(values.reshape(len(values), 1, -1))

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        versions = len(worlds) // len(self.worlds)
        for message in messages:
            node = message.node
            if node.kind == "given":
                continue
            message.value = self.worlds.factual[node.name, 0].tile(versions)
            message.forced = self.value(node.name) if node.name in self.switched else None
            if node.name == worlds.schema.score and message.equation:
                real = self.latest.messages[node.name]
                message.noise = real.noise.tile(versions, 1)
                message.abducted = real.abducted
            elif node.kind != "derived":
                message.equation = None


def movable(policy: Policy, model: Model) -> list[str]:
    """The variables that the policy may read and that differ between worlds, the attributes first.

    Through the copula, a state that no attribute reaches can still differ.
    """
    schema = model.schema
    outcomes = model.outcomes if reads_outcomes([policy], model) else ()
    return [
        name
        for name in (*schema.sensitive, *schema.covariates, *schema.states, *outcomes)
        if name in model.affected or name in schema.states
        if name not in (*schema.context, schema.score)
    ]


def load_of(policy: Policy, model: Model, versions: int) -> tuple[float, int]:
    """The `cost` of a decision and the size of a `piece`, with so many versions of each person."""
    worlds = model.schema.worlds
    work = cost(model, replays(policy), versions) + cost(model, 0, worlds)
    return work, piece(model, replays(policy), versions + worlds)


def mixed_answers(
    policy: Policy,
    tile: Tile,
    pairs: np.ndarray,
    switched: dict[str, np.ndarray],
    layers: tuple[Recorded, FreshNoise],
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """At each step: its number, who is followed, and the answers, (draw, version, person, answer).
    Doses are prescriptions.

    Args:
        pairs: Each draw's two worlds: (draw, 2).
        switched: Whether each `movable` variable, with its whole history, is from the second of
            them: (draw, version, person).
        layers: Those under which the real world is the tile's records.
    """
    data = tile.data
    versions = switched[data.schema.sensitive[0]].shape[1]
    worlds = Worlds.of(tile.draws, data)
    latest = _Latest()
    mixing = _Mixed(worlds, latest, pairs, switched)
    copies = data.take(np.tile(np.arange(len(data)), versions))
    mixed = Worlds.of(tile.draws, copies, 1)
    mixed.others |= {(name, 0): mixing.value(name) for name in data.schema.sensitive}
    runner = SimulatedRunner([policy], copies)
    outcomes = reads_outcomes([policy], worlds.model)
    mixed_run = run(mixed, [mixing], copies.lengths, outcomes=outcomes)
    lengths = data.lengths.clip(max=data.horizon)
    for step in run(worlds, [*layers, latest], lengths, outcomes=outcomes):
        next(mixed_run)
        (answers,) = runner.others(mixed, exact=True)
        yield step, worlds.people, answers.reshape(len(answers), versions, len(worlds), -1)
