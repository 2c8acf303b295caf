"""Logged unfairness shared among the variables that a policy reads.

Between the worst pair of worlds w and v, the variables are switched from w to v one at a time, each
with its whole history. If the switch of variable j moves the policy from π to π', its part is

    ½ Σ_a sign(π_v(a) - π_w(a)) (π'(a) - π(a)),

so the parts of a decision add up to its total variation, and one that works against the rest is
negative. The attributes go first or last, and otherwise the order is random: the Shapley value with
the attributes as one coalition (Owen 1977). Each person and draw has an order, and its reverse.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from causalrl.data import Trajectories
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.step import Layer, Message, run
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.plan import Plan, cost, piece
from causalrl.evaluation.sweep import Sums, Tile, decision_weights, pooled, sweep
from causalrl.model.model import Draws
from causalrl.policies.protocol import Policy, replays
from causalrl.policies.runner import SimulatedRunner, reads_outcomes


@dataclass(frozen=True)
class _Mixed(Layer):
    """Versions of each person, in which some variables are from one world and some from another.

    They are the other world of copies of the real person, whose values a permitted edge passes on.
    """

    worlds: Worlds
    """The run whose worlds are mixed. It is kept a step ahead."""
    pairs: np.ndarray
    """Each draw's two worlds: (draw, 2)."""
    switched: dict[str, np.ndarray]
    """Whether a variable is from the second: (draw, version, person)."""

    def value(self, name: str) -> torch.Tensor:
        """A variable in all the versions: (draw, 1, version and person)."""
        ends = np.take_along_axis(self.worlds.everywhere(name).numpy(), self.pairs[..., None], 1)
        values = np.where(self.switched[name][..., self.worlds.people], ends[:, 1:], ends[:, :1])
        return torch.from_numpy(values.reshape(len(values), 1, -1))

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        for message in messages:
            node = message.node
            if node.kind == "given":
                continue
            message.value = self.worlds.factual[node.name, 0].tile(2 * len(self.switched))
            message.forced = self.value(node.name) if node.name in self.switched else None
            if node.kind != "derived":
                message.equation = None


def _sums(
    policy: Policy, names: list[str], pairs: np.ndarray, tile: Tile, rng: np.random.Generator
) -> list[Sums]:
    """A tile's sums of the named variables' parts, and of the two paths' effects alone."""
    draws = tile.draws
    data = tile.data
    layers = Recorded(tile.records(rng)), FreshNoise(rng)
    attributes = len(data.schema.sensitive)
    count = len(names)
    keys = rng.spawn(1)[0].random((count, len(draws), len(data)))
    keys[attributes:] += 1
    turns = keys.argsort(0).argsort(0)
    # The versions go round a ring: from w to v in that order, and back to w in the same.
    since = np.arange(2 * count)[:, None]
    switched = (turns[:, :, None] < since) & (turns[:, :, None] >= since - count)
    worlds = Worlds.of(draws, data)
    mixing = _Mixed(worlds, pairs[tile.positions], dict(zip(names, switched, strict=True)))
    copies = data.take(np.tile(np.arange(len(data)), 2 * count))
    mixed = Worlds.of(draws, copies, 1)
    mixed.others |= {(name, 0): mixing.value(name) for name in data.schema.sensitive}
    runner = SimulatedRunner([policy], copies)
    outcomes = reads_outcomes([policy], draws.model)
    mixed_run = run(mixed, [mixing], copies.lengths, outcomes=outcomes)
    all_weights = decision_weights(data)
    parts = np.zeros((len(draws), count))
    alone = np.zeros((len(draws), 2))
    for step in run(worlds, layers, data.lengths.clip(max=data.horizon), outcomes=outcomes):
        next(mixed_run)
        weights = all_weights[worlds.people, step] / 4
        (answers,) = runner.others(mixed)
        ring = answers.reshape(len(answers), 2 * count, len(weights), -1)
        moves = np.roll(ring, -1, 1) - ring
        whole = ring[:, count] - ring[:, 0]
        signs = np.sign(whole) * (abs(whole) > 1e-11 * abs(ring[:, 0]).max())
        by_turn = np.einsum("dtpa,dpa->tdp", moves[:, :count] - moves[:, count:], signs)
        parts += (np.take_along_axis(by_turn, turns[..., worlds.people], 0) @ weights).T
        corners = ring[:, [0, attributes, count, count + attributes]]
        sides = abs(np.roll(corners, -1, 1) - corners).sum(-1) @ weights
        alone += sides[:, :2] + sides[:, 2:]
    return [{"parts": parts, "alone": alone}]


def attribution(
    policy: Policy, by_pair: np.ndarray, draws: Draws, data: Trajectories, plan: Plan
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Share out the logged unfairness `by_pair`, (draw, pair).

    It gives each variable's part, (draw,), with the attributes first. It also gives the total
    variation if only the attributes were switched, and if only the rest were: (draw, 2).
    """
    model = draws.model
    schema = data.schema
    inputs = *schema.sensitive, *schema.covariates, *schema.states
    outcomes = model.outcomes if reads_outcomes([policy], model) else ()
    # Through the copula, a state that the attribute does not reach can still differ.
    names = [x for x in (*inputs, *outcomes) if x in model.affected or x in schema.states]
    pairs = np.transpose(np.triu_indices(schema.worlds, 1))[by_pair.argmax(1)]
    work = cost(model, replays(policy), 2 * len(names)) + cost(model, 0, schema.worlds)
    size = piece(model, replays(policy), 2 * len(names) + schema.worlds)
    measure = partial(_sums, policy, names, pairs)
    label = "The parts of unfairness"
    (sums,), weights = sweep(measure, [policy], draws, data, plan, label, work, size)
    parts = pooled(sums["parts"], weights.sum(1)).T
    # This pass met other random numbers than the whole did. The gap goes to the parts by size.
    sizes = abs(parts) + 1e-9 * abs(parts).mean(1, keepdims=True) + (not parts.any())
    parts += (by_pair.max(1) - parts.sum(0)) * sizes / sizes.sum(0)
    shares = dict.fromkeys(inputs, np.zeros(len(draws))) | dict(zip(names, parts, strict=True))
    return shares, pooled(sums["alone"], weights.sum(1)).clip(min=0)
