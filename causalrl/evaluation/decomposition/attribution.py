"""Logged unfairness shared among the variables that a policy reads.

Between the worst pair of worlds w and v, the variables are switched from w to v one at a time, each
with its whole history. If the switch of variable j moves the policy from π to π', its part is

    ½ Σ_a sign(π_v(a) - π_w(a)) (π'(a) - π(a)),

so the parts of a decision add up to its total variation, and one that works against the rest is
negative. The attributes go first or last, and otherwise the order is random: the Shapley value with
the attributes as one coalition (Owen 1977). Each person and draw has an order, and its reverse.
For a dose it is the shift that is shared, with the dose at each quantile in place of π(a).
"""

from __future__ import annotations

from functools import partial

import numpy as np

from causalrl.constants.work import DOSE_QUADRATURE_POINTS
from causalrl.data import Trajectories
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.prescriptions import quantile
from causalrl.evaluation.decomposition.mixing import load_of, mixed_answers, movable
from causalrl.evaluation.plan import Plan
from causalrl.evaluation.sweep import Sums, Tile, decision_weights, pooled, sweep
from causalrl.model.model import Draws
from causalrl.policies.protocol import Policy, gives_doses


def _at_quantiles(prescriptions: np.ndarray) -> np.ndarray:
    """Doses at even quantiles, scaled so that half of their summed gap is the mean move."""
    count = DOSE_QUADRATURE_POINTS if prescriptions.shape[-1] > 2 else 1
    levels = (np.arange(count) + 0.5) / count
    if prescriptions.shape[-1] == 2 * count and (prescriptions[..., 1::2] == 1 / count).all():
        return 2 / count * prescriptions[..., ::2]
    return 2 / count * quantile(prescriptions[..., None, :], levels)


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
    by_name = dict(zip(names, switched, strict=True))
    all_weights = decision_weights(data)
    parts = np.zeros((len(draws), count))
    alone = np.zeros((len(draws), 2))
    for step, people, ring in mixed_answers(policy, tile, pairs[tile.positions], by_name, layers):
        weights = all_weights[people, step] / 4
        if gives_doses(policy, data.schema):
            ring = _at_quantiles(ring)
        moves = np.roll(ring, -1, 1) - ring
        whole = ring[:, count] - ring[:, 0]
        signs = np.sign(whole) * (abs(whole) > 1e-11 * abs(ring[:, 0]).max())
        by_turn = np.einsum("dtpa,dpa->tdp", moves[:, :count] - moves[:, count:], signs)
        parts += (np.take_along_axis(by_turn, turns[..., people], 0) @ weights).T
        corners = ring.take([0, attributes, count, count + attributes], 1, mode="wrap")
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
    schema = data.schema
    inputs = [
        x for x in (*schema.sensitive, *schema.covariates, *schema.states) if x != schema.score
    ]
    names = movable(policy, draws.model)
    pairs = np.transpose(np.triu_indices(schema.worlds, 1))[by_pair.argmax(1)]
    work, size = load_of(policy, draws.model, 2 * len(names))
    measure = partial(_sums, policy, names, pairs)
    label = "The parts of unfairness"
    (sums,), weights = sweep(measure, [policy], draws, data, plan, label, work, size)
    parts = pooled(sums["parts"], weights.sum(1)).T
    # This pass met other random numbers than the whole did. The gap goes to the parts by size.
    sizes = abs(parts) + 1e-9 * abs(parts).mean(1, keepdims=True) + (not parts.any())
    parts += (by_pair.max(1) - parts.sum(0)) * sizes / sizes.sum(0)
    shares = dict.fromkeys(inputs, np.zeros(len(draws))) | dict(zip(names, parts, strict=True))
    return shares, pooled(sums["alone"], weights.sum(1)).clip(min=0)
