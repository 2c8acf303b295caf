"""Logged unfairness shared among the variables that a policy reads.

Between the worst pair of worlds w and v, the variables are switched from w to v one at a time, each
with its whole history. If the switch of variable j moves the policy from π to π', its part is

    ½ Σ_a sign(π_v(a) - π_w(a)) (π'(a) - π(a)),

so the parts of a decision add up to its total variation, and one that works against the rest is
negative. The attributes go first or last, and otherwise the order is random: the Shapley value with
the attributes as one coalition (Owen 1977). Each person and draw has an order, and its reverse.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from causalrl.data import Trajectories
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.step import Layer, Message, run
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.plan import Plan, cost, piece
from causalrl.evaluation.sweep import Sums, sweep, weights_of
from causalrl.model.model import Draws, Model
from causalrl.model.records import Records
from causalrl.policies.protocol import Policy, replays
from causalrl.policies.runner import SimulatedRunner, reads_outcomes


@dataclass(frozen=True)
class Attribution:
    """Means over decisions, with draws on the first axis."""

    parts: Mapping[str, np.ndarray]
    alone: np.ndarray
    """The total variation if only the attributes were switched, and if only the rest: (draw, 2)."""


def _inputs(policy: Policy, model: Model) -> list[str]:
    """Those that may differ between worlds. The attributes come first."""
    schema = model.schema
    outcomes = model.outcomes if reads_outcomes([policy], model) else ()
    names = [*schema.sensitive, *schema.covariates, *schema.states, *outcomes]
    # Through the copula, a state that the attribute does not reach can still differ.
    return [name for name in names if name in model.affected or name in schema.states]


@dataclass(frozen=True)
class _Mixed(Layer):
    """Versions of each person, in which some variables are from one world and some from another.

    They are the other world of copies of the real person, whose values a permitted edge passes on.
    """

    worlds: Worlds
    pairs: Tensor
    """Each draw's two worlds."""
    switched: Mapping[str, Tensor]
    """Whether a variable is from the second: (draw, version, person)."""
    versions: int

    def real(self, name: str) -> Tensor:
        return self.worlds.factual[name, 0].tile(self.versions)

    def value(self, name: str) -> Tensor:
        worlds, draws = self.worlds, torch.arange(len(self.pairs))[:, None]
        ends = worlds.everywhere(name).expand(len(draws), -1, -1)[draws, self.pairs]
        values = torch.where(self.switched[name][..., worlds.people], ends[:, 1:], ends[:, :1])
        return values.reshape(len(values), 1, -1)

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        for message in (m for m in messages if m.node.kind != "given"):
            name = message.node.name
            message.value = self.real(name)
            message.equation = message.equation if message.node.kind == "derived" else None
            message.forced = self.value(name) if name in self.switched else None


def _ranks(attributes: int, count: int, shape: tuple, rng: np.random.Generator) -> np.ndarray:
    """Each variable's turn, (variable, *shape), with the attributes first."""
    keys = rng.random((count, *shape))
    keys[attributes:] += 1
    return keys.argsort(0).argsort(0)


def _piece(
    policy: Policy,
    pairs: np.ndarray,
    draws: Draws,
    positions: np.ndarray,
    records: Records,
    rng: np.random.Generator,
) -> list[Sums]:
    data, layers = records.data, (Recorded(records), FreshNoise(rng))
    model, names, first = draws.model, _inputs(policy, draws.model), len(data.schema.sensitive)
    worlds, count = Worlds.of(draws, data), len(names)
    ranks = _ranks(first, count, (len(draws), len(data)), rng.spawn(1)[0])
    # The versions go round a ring: from w to v in that order, and back to w in the same.
    turn = np.arange(2 * count)[:, None]
    switched = {
        name: torch.from_numpy((rank[:, None] < turn) & (rank[:, None] >= turn - count))
        for name, rank in zip(names, ranks, strict=True)
    }
    mixing = _Mixed(worlds, torch.from_numpy(pairs[positions]), switched, len(turn))
    copies = data.take(np.tile(np.arange(len(data)), len(turn)))
    mixed, asked = Worlds.of(draws, copies, 1), SimulatedRunner([policy], copies)
    mixed.others |= {(name, 0): mixing.value(name) for name in data.schema.sensitive}
    follow = partial(run, outcomes=reads_outcomes([policy], model))
    lengths = data.lengths.clip(max=data.horizon)
    runs = follow(worlds, layers, lengths), follow(mixed, [mixing], np.tile(lengths, len(turn)))
    parts, alone = np.zeros((len(draws), count)), np.zeros((len(draws), 2))
    for step, _ in zip(*runs, strict=True):
        people, (answers,) = worlds.people, asked.others(mixed)
        counted = data.attended[people, step] * weights_of(data)[people]
        ring = answers.reshape(len(answers), len(turn), len(people), -1)
        ring = np.broadcast_to(ring, (len(draws), *ring.shape[1:]))
        whole, moves = ring[:, count] - ring[:, 0], np.roll(ring, -1, 1) - ring
        signs = np.sign(whole) * (np.abs(whole) > 1e-11 * np.abs(ring[:, 0]).max())
        by_turn = np.einsum("dtpa,dpa->tdp", moves[:, :count] - moves[:, count:], signs) / 4
        parts += (np.take_along_axis(by_turn, ranks[..., people], 0) @ counted).T
        corners = ring[:, [0, first, count, count + first]]
        sides = np.abs(np.roll(corners, -1, 1) - corners).sum(-1) @ counted / 4
        alone += sides[:, :2] + sides[:, 2:]
    return [{"parts": parts, "alone": alone}]


def attribution(
    policy: Policy, by_pair: np.ndarray, draws: Draws, data: Trajectories, plan: Plan
) -> Attribution:
    """`by_pair` is the logged unfairness that is to be shared: (draw, pair)."""
    model, schema, names = draws.model, data.schema, _inputs(policy, draws.model)
    pairs = np.transpose(np.triu_indices(schema.worlds, 1))[by_pair.argmax(1)]
    versions, heaviest = 2 * len(names), replays(policy)
    work = cost(model, heaviest, versions) + cost(model, 0, schema.worlds)
    size = piece(model, heaviest, versions + schema.worlds)
    each = partial(_piece, policy, pairs)
    (totals,) = sweep(
        each,
        draws,
        data,
        plan,
        "The parts of unfairness",
        work,
        size,
        threads=plan.threaded(draws.model, [policy]),
    )
    parts = totals.mean("parts")
    # This pass met other random numbers than the whole did. The gap goes to the parts by size.
    sizes = np.abs(parts) + 1e-9 * np.abs(parts).mean(0) + (not parts.any())
    parts = parts + (by_pair.max(1) - parts.sum(1))[:, None] * sizes / sizes.sum(1, keepdims=True)
    rows = dict.fromkeys((*schema.sensitive, *schema.covariates, *schema.states), 0 * parts[:, 0])
    rows |= dict(zip(names, parts.T, strict=True))
    return Attribution(rows, totals.mean("alone").clip(min=0))
