"""The gap between two real groups' shares of an action, in three parts that add up to it.

This is the decomposition of Zhang and Bareinboim (2018). With π(g, s) a person's probability of the
action if their attributes are group g's and their states are as they would be in group s, and E_g
the mean over group g's recorded decisions,

    direct   = E_0[π(1, 0) - π(0, 0)]
    indirect = E_0[π(1, 1) - π(1, 0)]
    spurious = E_1[π(1, 1)] - E_0[π(1, 1)]

The last compares different people in one world. So it holds all that no world moves: confounders,
context, past actions, the length of follow-up, and chance. Whatever the model of the logged care
misses of the recorded gap is a response to the group itself, and goes to the direct part.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from causalrl._runtime.seeds import Stream, stream
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.evaluation.checks.check import Decisions
from causalrl.evaluation.decomposition.mixing import load_of, mixed_answers, movable
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.plan import Plan
from causalrl.evaluation.resampling import resampled_sums
from causalrl.evaluation.sweep import PEOPLE, Sums, Tile, decision_weights, pooled, sweep
from causalrl.model.model import Draws
from causalrl.policies.protocol import Policy

_PARTS = "direct", "indirect", "spurious"

_CONTRASTS = np.array([[[-1, 1, 0], [0, -1, 1], [0, 0, -1]], [[0, 0, 0], [0, 0, 0], [0, 0, 1]]])
"""How each part weighs each group's means of π(0, 0), π(1, 0) and π(1, 1): (group, part, mean)."""


def _sums(
    policy: Policy, pair: tuple[int, int], action: int, tile: Tile, rng: np.random.Generator
) -> list[Sums]:
    """A tile's weighted sums of the three probabilities: by group in each draw, and by person."""
    data = tile.data
    shape = len(tile.draws), 3, len(data)
    switched = {
        name: np.broadcast_to(np.c_[[False, name in data.schema.sensitive, True]], shape)
        for name in movable(policy, tile.draws.model)
    }
    pairs = np.tile(pair, (len(tile.draws), 1))
    layers = Recorded(tile.records(rng)), FreshNoise(rng)
    weights = decision_weights(data)
    totals = np.zeros(shape)
    for step, people, answers in mixed_answers(policy, tile, pairs, switched, layers):
        totals[..., people] += answers[..., action] * weights[people, step]
    members = data.world[:, None] == pair
    return [{"groups": (totals @ members).swapaxes(1, 2), PEOPLE: totals.sum(0).T / tile.met}]


def _contrasts(means: np.ndarray) -> np.ndarray:
    """The parts, (..., part), from the groups' means, (..., group, mean)."""
    return np.einsum("gpm,...gm->...p", _CONTRASTS, means)


def _resampled_means(
    decisions: Decisions, members: np.ndarray, sums: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """Each group's ratios of people's `sums`, (person, column), to the last column. They are
    (1 + resample, group, column), with the records' own first."""
    totals = resampled_sums(decisions.data, sums, count, stream(seed, Stream.DISPARITY), members)
    return totals[..., :-1] / totals[..., -1:]


def disparity(
    policy: Policy,
    decisions: Decisions,
    pair: tuple[int, int],
    action: int,
    draws: Draws,
    plan: Plan,
) -> dict[str, Estimate]:
    """The second group's share of the action less the first's, and its parts.

    `decisions` hold what was chosen on the records. The parts' draws carry the doubt about the
    model and that about who was sampled.
    """
    data = decisions.data
    members = data.world[:, None] == pair
    # A gap in the records is there whether or not its path is permitted.
    model = replace(draws.model, graph=replace(draws.model.graph, permitted=()))
    draws = replace(draws, model=model) if draws.model.graph.permitted else draws
    measure = partial(_sums, policy, pair, action)
    label = "The parts of the gap"
    (sums,), weights = sweep(
        measure, [policy], draws, data, plan, label, *load_of(policy, model, 3)
    )

    faced = decision_weights(data).sum(1)
    by_draw = pooled(sums["groups"], weights.sum(1)) * weights.sum() / (faced @ members)[:, None]
    of_model = _contrasts(by_draw)
    means = partial(_resampled_means, decisions, members, count=len(draws), seed=plan.seed)
    plain = _contrasts(means(np.c_[sums[PEOPLE], faced]))
    spread = of_model + plain[1:]

    chosen = decisions.by_person(np.c_[decisions.chosen[:, action], decisions.chosen.sum(1)])
    gap, *gaps = np.diff(means(chosen)[..., 0])[:, 0]
    parts = plain[0]
    missed = gap - parts.sum()
    parts[0] += missed if abs(missed) > 1e-12 else 0
    centred = dict(zip(_PARTS, (parts + spread - spread.mean(0)).T, strict=True))
    total = gap + np.array(gaps) - np.mean(gaps)
    return {name: Estimate(x) for name, x in {"total": total, **centred}.items()}
