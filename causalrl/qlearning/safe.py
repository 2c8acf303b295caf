"""Safe policy improvement: Q-iteration with a posterior, which in doubt keeps to the behaviour.

The policy takes the action a at a state s only if, with the behaviour policy μ,

    P(Q(s, a) > Σ_b μ(b | s) Q(s, b)) ≥ confidence,

where Q is that of the policy itself. Keeping to μ elsewhere is from Laroche et al. (2019).
A draw of Q comes from the same iteration with each person's residuals, and the prior's mean,
moved at random (Osband et al. 2016). So doubt about later steps reaches the earlier ones.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from causalrl._runtime.slices import spans
from causalrl.constants.work import Q_POSTERIOR_DRAWS, SAFE_ITERATION_DISCOUNT
from causalrl.qlearning.confident import PosteriorQ, bar_for
from causalrl.qlearning.fqi import Bellman
from causalrl.qlearning.greedy import QModel
from causalrl.qlearning.regression.learners import BasisLearner, Regression
from causalrl.qlearning.transitions import Transitions

_BATCH = 4_000


def _inflation(values: np.ndarray) -> float:
    """How many times as large errors are as they seem, given these values' blanks.

    Filled cells add no information, and their mean over the copies hides their noise.
    """
    return 1 / max(1 - np.isnan(values).sum() / max(len(values), 1), 0.05)


class _PosteriorLearner(BasisLearner):
    """The default learner, with draws of its weights' errors."""

    def __init__(self, rows: Transitions, bellman: Bellman, rng: np.random.Generator) -> None:
        super().__init__(rows, bellman.coding)
        data = bellman.data
        self.moves = rng.standard_normal((len(data), Q_POSTERIOR_DRAWS))[rows.person]
        """What each decision's residual is multiplied by: (row, draw), and alike for a person."""
        prior, self.prior = rng.standard_normal((2, len(self.future.block), Q_POSTERIOR_DRAWS))
        states = [data.values[x][data.followed & data.exists(x)] for x in data.schema.states]
        self.inflation = _inflation(np.concatenate(states)) if states else 1.0
        inflation = _inflation(data.rewards[data.decisions])
        reward = np.nan_to_num(rows.reward)
        moved = self.moves * inflation * (reward - self.expected)[:, None]
        self.reward_errors = self.reward.errors(moved, prior)
        self.evidence = [self.reward.evidence(reward, inflation), -np.inf]
        """The log Bayes factors for the action mattering to the reward, and to the future."""

    def posterior(self, future: np.ndarray, errors: np.ndarray, confidence: float) -> PosteriorQ:
        """Q for reward + `future`, whose own `errors` are (row, draw)."""
        q, _ = self(future)
        if self.tuned:
            self.evidence[1] = self.future.evidence(future, self.inflation)
        residuals = future + self.expected - self.design.fitted(q.weights)
        moved = errors + self.moves * self.inflation * residuals[:, None]
        errors = self.reward_errors + self.future.errors(moved, self.prior)
        tested = max(np.isfinite(self.evidence).sum(), 1)
        evidence = np.logaddexp.reduce(self.evidence) - np.log(tested)
        return PosteriorQ(
            q.basis, q.weights, errors, bar_for(confidence, evidence), coding=q.coding
        )


def safe_iteration(
    plain: QModel, bellman: Bellman, confidence: float, rng: np.random.Generator
) -> QModel:
    """The safe policy's Q model, with the support constraint and lookahead of the `plain` one.

    V is (state, 1 + draw): the first column is its mean, and the others are its errors.
    """
    rows = bellman.rows
    behaviour: Any = rows.behaviour
    horizon = bellman.training.horizon
    most = plain.convergence.iterations or len(plain.later) + 1  # Stages record no iterations.
    if not horizon:
        most = sum(bellman.gamma ** np.arange(most) >= SAFE_ITERATION_DISCOUNT)
    worlds = bellman.worlds or [(1, np.ones(behaviour.shape, bool))]
    values = np.zeros((rows.states.shape[1], 1 + Q_POSTERIOR_DRAWS))

    def regression_on(decisions: Transitions, states: Any) -> Regression:
        learner = _PosteriorLearner(decisions, bellman, rng)
        terms = learner.basis(rows.states[:, states])
        places = np.arange(len(values))[states]

        def regression(future: np.ndarray) -> tuple:
            q = learner.posterior(future[:, 0], future[:, 1:], confidence)
            updated = np.zeros_like(values[states])
            for batch in spans(len(places), _BATCH):
                at = places[batch]
                for share, mask in worlds:
                    chosen, _, errors = q.choose(terms[:, batch], behaviour[:, at], mask[:, at])
                    mean = (chosen * q.by_action(q.weights @ terms[:, batch])).sum(0)
                    updated[batch] += share * np.c_[mean, errors]
            updated[:, 0] = updated[:, 0].clip(*most * bellman.reward_range)
            return q, updated

        return regression

    *_, (q, *later) = bellman.iterate(regression_on, values, most, "Safe improvement")
    return replace(plain, q=q, later=later)
