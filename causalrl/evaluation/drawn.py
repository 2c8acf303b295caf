"""Transitions drawn from the posterior (Sutton 1991), and a test of whether they help.

A model shares what it knows between actions and states, where a Q function learns each effect
from its own few rows. But it may be wrong, so people that it was not fitted to judge it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from causalrl.counterfactuals.imputation import complete
from causalrl.counterfactuals.simulation import simulate
from causalrl.data import Trajectories
from causalrl.inference.fit import Fit
from causalrl.inference.frozen import frozen_estimates
from causalrl.inference.refits import refitted_blocks, with_points
from causalrl.policies.acting import Consultation, Follow
from causalrl.policies.learners import BasisLearner
from causalrl.policies.rules import Lottery
from causalrl.policies.transitions import Transitions
from causalrl.scm.model import Draws
from causalrl.scm.records import Records
from causalrl.threads import side_by_side

_PLENTY, _HELD_OUT, _DRAWS = 100, 0.3, 50


def scarce(rows: Transitions, data: Trajectories) -> bool:
    """Whether the records have few decisions for each pair of actions and each feature."""
    pairs = math.comb(len(data.schema.actions), 2)
    return len(rows.now) / rows.copies < _PLENTY * pairs * len(rows.states)


def cohort(
    draws: Draws, data: Trajectories, decisions: int, rng: np.random.Generator
) -> Trajectories:
    """People like the data's, under random actions, with about so many decisions in all."""
    draws = draws.take(rng.permutation(len(draws))[:_DRAWS])
    people = int(np.ceil(decisions / data.horizon / len(draws)))
    decide = Follow(rng, Consultation([Lottery.even(data.schema)]))
    return simulate(draws, decide, people, data.horizon, data, others=False)[0]


def _refitted(fit: Fit, data: Trajectories, rng: np.random.Generator) -> Draws:
    """The same forms, with parameters from these people alone."""
    centre = fit.centre
    completed = complete(centre, data, rng)
    records = Records.of(centre.model, data, {x: completed.values[x] for x in completed.gapped})
    blocks = refitted_blocks(centre, records)
    return with_points(centre, blocks, [x[None] for x in frozen_estimates(blocks, centre.model)])


@dataclass(frozen=True)
class Trial:
    """The decisions of some held-out people, and two sets of rows that owe nothing to them."""

    test: Transitions
    alone: Transitions
    helped: Transitions

    @classmethod
    def of(
        cls,
        fit: Fit,
        data: Trajectories,
        rows: Transitions,
        drawn_from: Callable[[Draws], Transitions],
        rng: np.random.Generator,
    ) -> Trial | None:
        held = rng.permutation(len(data)) < _HELD_OUT * len(data)
        # A reward or an action that the model filled in would only agree with the model.
        seen = ~np.isnan(data.rewards + data.values[str(data.schema.action)])
        judging, taught = held[rows.person] & seen[rows.person, rows.step], ~held[rows.person]
        if not judging.any() or not taught.any():
            return None
        own, model = rows.take(taught), fit.frozen
        if fit.fitted_to == data.digest:
            model = _refitted(fit, data.take(np.flatnonzero(~held)), rng)
        return cls(rows.take(judging), own, own.joined(drawn_from(model)))


def helps(trial: Trial, future: Callable[[Transitions], np.ndarray], care: np.ndarray) -> bool:
    """Whether a Q function tells the actions apart better, for held-out people, with drawn rows.

    The loss is (y - m(s) - [Q(s, a) - Σ_b care(b | s) Q(s, b)])² for the target y (Nie and Wager
    2021). Both rivals get the same m, so what a state is worth cannot decide it.
    """
    test = trial.test
    states, chances = test.states[:, test.now], care[test.person, test.step].T

    def learnt(rows: Transitions) -> np.ndarray:
        return BasisLearner(rows, len(chances)).solve(future(rows))(states)

    values = np.array(side_by_side([partial(learnt, x) for x in (trial.alone, trial.helped)]))
    usual = (values * chances).sum(1)
    gains = values[:, test.action, np.arange(len(test.now))] - usual
    alone, helped = (test.reward + future(test) - usual.mean(0) - gains) ** 2 @ test.reward_weight
    return bool(helped < alone)
