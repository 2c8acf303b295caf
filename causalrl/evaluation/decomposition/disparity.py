"""The gap between two real groups' shares of an action, in three parts that add up to it.

This is the decomposition of Zhang and Bareinboim (2018). Let π(g, s) be a person's probability of
the action if their attributes are group g's and their states are as they would be in group s, y
what was chosen on their record, and E_g the mean over group g's decisions. The gap is crossed in
three moves, between four shares:

    E_0[y]  -direct->  E_0[π(1, 0)]  -indirect->  E_0[π(1, 1)]  -spurious->  E_1[y]

The last move is between different people in one world. So it holds all that no world moves:
confounders, context, past actions, the length of follow-up, and chance.

The middle shares come from a model, whose priors shrink it. So each gains E_1[w (y - π)], the
second group's residuals, weighted to stand for the first's (Tchetgen Tchetgen and Shpitser 2012).
At entry π is the mean over all that the model would draw, which makes the shares doubly robust.
Later states go with the past actions, so there each person keeps their noise, and only the logged
care has residuals.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np

from causalrl._runtime.seeds import Stream, stream
from causalrl.engine.layers import FreshNoise, Observe, Recorded
from causalrl.engine.prescriptions import mean_dose
from causalrl.engine.step import to_decision
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.checks.check import Decisions
from causalrl.evaluation.decomposition.mixing import load_of, mixed_answers, movable
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.observed.balancing import balancing_weights
from causalrl.evaluation.plan import Plan
from causalrl.evaluation.resampling import resampled_sums
from causalrl.evaluation.sweep import PEOPLE, Sums, Tile, pooled, sweep
from causalrl.model.model import Draws, Model
from causalrl.model.records import Records
from causalrl.policies.protocol import Policy
from causalrl.policies.runner import SimulatedRunner

_ROUNDING = 12
"""The decimals that a part keeps, so that one which is nil is exactly 0."""


def _loadings(decisions: Decisions, pair: tuple[int, int], model: Model) -> np.ndarray:
    """How much each decision's π counts in the two middle shares: (decision, share).

    The first group's add up to 1, and the second's, which are the residuals', to -1.
    """
    schema = model.schema
    weights = decisions.weights * decisions.chosen.sum(1)  # An unrecorded action has no part.
    first, second = ((decisions.group == group) & (weights > 0) for group in pair)
    loadings = np.zeros((len(weights), 2))
    loadings[first] = weights[first, None] / weights[first].sum()
    known = [
        x for x in (*schema.baseline, *schema.states) if x not in (*schema.sensitive, schema.score)
    ]
    unmoved = [x for x in known if x in (*model.fixed, *model.background)]
    for share, names in enumerate((known, unmoved)):
        factors = balancing_weights(decisions, names, first, second)
        loadings[second, share] = -factors * weights[second] / weights[second].sum()
    return loadings


def _at_entry(
    policy: Policy,
    amount: Callable,
    tile: Tile,
    records: Records,
    group: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """The first answers' `amount` were everyone in this group, with their own states and then with
    fresh ones: (draw, 2, person). A recorded score is fresh in both."""
    model = tile.draws.model
    data = tile.data._in_groups(group)
    own = {*model.baseline, *model.states, *model.latent_states} - {model.schema.score}
    answers = []
    for kept in own, model.background:
        worlds = Worlds.of(tile.draws, data, 0)
        seen = Observe({name: records.at(name, 0)[:, None] for name in kept})
        to_decision(worlds, [seen, FreshNoise(rng)], outcomes=False)
        (answer,) = SimulatedRunner([policy], data).real(worlds, exact=True)
        answers.append(amount(answer))
    return np.concatenate(answers, 1)


def _sums(
    policy: Policy,
    pair: tuple[int, int],
    action: int | None,
    loadings: np.ndarray,
    tile: Tile,
    rng: np.random.Generator,
) -> list[Sums]:
    """A tile's sums of π by the `loadings`, (person, step, share): by draw, and by person."""
    data = tile.data
    amount: Callable = mean_dose if action is None else itemgetter((..., action))
    shape = len(tile.draws), 2, len(data)
    # The two versions are π(1, 0) and π(1, 1), but that the second group keeps its own states.
    in_second = data.world == pair[1]
    states = np.broadcast_to([in_second, np.ones(len(data), bool)], shape)
    switched = dict.fromkeys(movable(policy, tile.draws.model), states)
    switched |= dict.fromkeys(data.schema.sensitive, np.ones(shape, bool))
    pairs = np.tile(pair, (len(tile.draws), 1))
    records = tile.records(rng)
    layers = Recorded(records), FreshNoise(rng)
    totals = np.zeros(shape)
    for step, people, answers in mixed_answers(policy, tile, pairs, switched, layers):
        loaded = amount(answers) * loadings[tile.members[people], step].T
        totals[..., people] += loaded
        if step == 0:
            paired = loaded
    fresh = _at_entry(policy, amount, tile, records, pair[1], rng) * loadings[tile.members, 0].T
    by_person = (totals - paired + fresh).sum(0).T / tile.met
    # Fresh noise is no doubt about the model. And at entry, the residuals of the second share carry
    # all of that about the states.
    totals[:, 1] -= paired[:, 1]
    return [{"shares": totals.sum(-1), PEOPLE: by_person}]


def disparity(
    policy: Policy,
    decisions: Decisions,
    pair: tuple[int, int],
    action: int | None,
    draws: Draws,
    plan: Plan,
) -> dict[str, Estimate]:
    """The second group's share of the action less the first's, and its parts. Without an `action`,
    it is of the mean dose.

    `decisions` hold what was chosen on the records. The draws carry the doubt about the model, and
    that about who was sampled.
    """
    data = decisions.data
    model = draws.model
    if model.graph.permitted:  # A gap in the records is there whether or not its path is.
        draws = replace(draws, model=replace(model, graph=replace(model.graph, permitted=())))
    loadings = np.zeros((*data.present.shape, 2))
    loadings[decisions.cells] = _loadings(decisions, pair, model)
    measure = partial(_sums, policy, pair, action, loadings)
    load = load_of(policy, model, 2)
    (sums,), weights = sweep(measure, [policy], draws, data, plan, "The parts of the gap", *load)
    by_draw = pooled(sums["shares"], weights.sum(1)) * weights.sum()

    chosen = np.zeros(data.present.shape)
    chosen[decisions.cells] = decisions.doses if action is None else decisions.chosen[:, action]
    middle = sums[PEOPLE] - (loadings.clip(max=0) * chosen[..., None]).sum(1)
    own, faced = decisions.by_person(np.c_[chosen[decisions.cells], decisions.chosen.sum(1)]).T
    members = data.world[:, None] == pair
    rng = stream(plan.seed, Stream.DISPARITY)
    totals = resampled_sums(data, np.c_[own, middle, faced], len(draws), rng, members)
    # (1 + resample, group), by how much more the group's decisions weigh than in the records.
    growth = totals[..., -1] / totals[0, :, -1]
    ends = totals[..., 0] / totals[..., -1]
    shares = np.c_[ends[:, 0], (totals[..., 1:3] / growth[..., None]).sum(1), ends[:, 1]]

    spread = shares[1:] + np.pad(by_draw, ((0, 0), (1, 1)))
    moves = np.diff(shares[0] + spread - spread.mean(0)).round(_ROUNDING)
    parts = dict(zip(("direct", "indirect", "spurious"), moves.T, strict=True))
    return {name: Estimate(x) for name, x in {"total": moves.sum(1), **parts}.items()}
