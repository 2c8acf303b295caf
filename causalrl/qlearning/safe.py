"""Safe improvement: Q-iteration with a posterior, for a policy that keeps to the care in doubt.

The policy takes the action a at a state s only if, with the care's chances μ,

    P(Q(s, a) > Σ_b μ(b | s) Q(s, b)) ≥ confidence,

where Q is that of the policy itself. Keeping to the care elsewhere is from Laroche et al. (2019).
A draw of Q comes from the same iteration with each person's residuals, and the prior's mean,
moved at random (Osband et al. 2016). So doubt about later steps reaches the earlier ones.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from causalrl._runtime.progress import track
from causalrl.data import Trajectories
from causalrl.qlearning.bellman import Regression, backups, full_stages, rules_by_step
from causalrl.qlearning.confident import PosteriorQ, bar_for
from causalrl.qlearning.fqi import Best, Training
from causalrl.qlearning.greedy import QModel
from causalrl.qlearning.learners import BasisLearner, QFunction
from causalrl.qlearning.transitions import Transitions, without_level

_DRAWS, _ROWS, _FADED = 64, 4_000, 0.03


class _Learner:
    def __init__(
        self, rows: Transitions, data: Trajectories, confidence: float, rng: np.random.Generator
    ) -> None:
        self.rows, self.confidence = rows, confidence
        self.mean = mean = BasisLearner(rows, len(data.schema.actions))
        self.moves = _normal(len(data), rng)[rows.person]
        self.priors = [_normal(len(mean.future.block), rng) for _ in range(2)]
        # Filled cells add no information, and their mean over the copies hides their noise.
        self.inflation = [1 / max(x, 0.05) for x in _recorded_shares(data)]
        reward = np.nan_to_num(rows.reward)
        self.expected = self._taken(mean.design.values(mean.immediate))
        moved = self.moves * self.inflation[0] * (reward - self.expected)[:, None]
        self.immediate = mean.reward.errors(moved, self.priors[0])
        self.evidence = [mean.reward.evidence(reward, self.inflation[0]), -np.inf]

    def _taken(self, values: np.ndarray) -> np.ndarray:
        return values[self.rows.action, self.rows.now]

    def fit(self, future: np.ndarray, errors: np.ndarray) -> PosteriorQ:
        """`errors` are those of the `future`: (row, draw)."""
        mean, tunes = self.mean, self.mean.tunes
        q, values = mean.fit(future)
        if tunes:
            self.evidence[1] = mean.future.evidence(future, self.inflation[1])
        residuals = future + self.expected - self._taken(values)
        moved = errors + self.moves * self.inflation[1] * residuals[:, None]
        errors = self.immediate + mean.future.errors(moved, self.priors[1])
        evidence = np.logaddexp.reduce(self.evidence) - np.log(
            max(np.isfinite(self.evidence).sum(), 1)
        )
        return PosteriorQ(q.basis, q.weights, errors, bar_for(self.confidence, evidence))


def _normal(count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal((count, _DRAWS))


def _recorded_shares(data: Trajectories) -> list[float]:
    """Of the rewards, and of the states, that exist."""
    schema = data.schema
    states = [data.values[x][data.followed & data.exists(x)] for x in schema.states]
    rewards = data.rewards[data.decisions]
    return [1 - np.isnan(x).sum() / max(len(x), 1) for x in (rewards, np.concatenate(states))]


def _worth(
    q: PosteriorQ, terms: np.ndarray, states: np.ndarray, rows: Transitions, best: Best
) -> tuple[np.ndarray, np.ndarray]:
    """What these states are worth under the policy, and the errors of that: (state, draw)."""
    assert rows.care is not None
    worth, errors = np.zeros(len(states)), np.zeros((len(states), _DRAWS))
    for some in (slice(k, k + _ROWS) for k in range(0, len(states), _ROWS)):
        care = rows.care[:, states[some]]
        worlds = [care > -1] if best.open is None else best.open[..., states[some]].swapaxes(0, 1)
        for share, allowed in zip(best.shares, worlds, strict=True):
            probabilities, _, moved = q.choose(terms[:, some], care, allowed)
            worth[some] += share * (probabilities * (q.weights @ terms[:, some])).sum(0)
            errors[some] += share * moved
    return worth, errors


def with_doubt(
    critic: QModel,
    rows: Transitions,
    data: Trajectories,
    training: Training,
    confidence: float,
    rng: np.random.Generator,
) -> QModel:
    """The critic of the safe policy. It has the guard and the lookahead of the plain `critic`."""
    best, horizon = Best(rows, critic.guard, data), training.horizon
    rows = replace(rows, reward=without_level(rows.reward, rows.step, data))
    stages, usual = full_stages(data, horizon), np.mean(training.gamma**rows.wait)
    most = stages or critic.convergence.iterations
    if not horizon and usual < 1:  # What comes later is discounted too far to move a decision.
        most = int((usual ** np.arange(most) >= _FADED).sum())
    low, high = min(np.nanmin(rows.reward), 0) * most, max(np.nanmax(rows.reward), 0) * most

    def regression_on(own: Transitions, states: Any) -> Regression:
        learner = _Learner(own, data, confidence, rng)
        terms = learner.mean.basis(rows.states[:, states])
        places = np.arange(rows.states.shape[1])[states]

        def regression(future: np.ndarray) -> tuple[PosteriorQ, np.ndarray]:
            """The first column of the `future` is its mean, and the others are its errors."""
            q = learner.fit(future[:, 0], future[:, 1:])
            worth, errors = _worth(q, terms, places, rows, best)
            return q, np.c_[worth.clip(low, high), errors]

        return regression

    found: list[QFunction] = []
    steps = backups(rows, training.gamma, stages, regression_on, (1 + _DRAWS,))
    for _ in track(range(most), "Safe improvement", training.progress):
        found = [*found * bool(horizon), next(steps)[0]]
    q, *later = rules_by_step(found, horizon)
    return replace(critic, q=q, later=later)
