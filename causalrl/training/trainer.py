"""From records and a model to critics: the part of training that all kinds of policy share."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import allowance
from causalrl.data import Trajectories
from causalrl.engine.simulation import simulate
from causalrl.evaluation.deployed import ValueDefinition, values
from causalrl.evaluation.plan import Plan
from causalrl.inference.behaviour import propensities
from causalrl.inference.fit import Fit
from causalrl.model.model import Draws
from causalrl.policies.fair_states import FairStates
from causalrl.policies.preprocessor import Encoder
from causalrl.policies.protocol import actions_of
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.runner import Follow, PolicyRunner
from causalrl.qlearning.fqi import Training, train, transitions_for
from causalrl.qlearning.greedy import Greedy, QModel
from causalrl.qlearning.positivity import find_violations
from causalrl.qlearning.safe import with_doubt
from causalrl.qlearning.support import Care, SupportConstraint
from causalrl.qlearning.transitions import Transitions

_ROUGH, _DRAWN, _DRAWS = 10_000, 100_000, 50  # Simulated decisions, and the draws that share them.
_REPEATS = 8
_FADED = 0.02  # A step that is discounted to less than this cannot change the order of policies.
_PLENTY = 100  # Recorded decisions for each pair of actions and each feature.


def _cohort(
    draws: Draws, data: Trajectories, decisions: int, rng: np.random.Generator
) -> Trajectories:
    """People like the data's, under random actions, with about so many decisions in all."""
    draws = draws.take(rng.permutation(len(draws))[:_DRAWS])
    people = int(np.ceil(decisions / data.horizon / len(draws)))
    decide = Follow(rng, PolicyRunner([ConstantPolicy.even(data.schema)]))
    return simulate(draws, decide, people, data.horizon, data, others=False)[0]


@dataclass(frozen=True, eq=False)
class Trainer:
    data: Trajectories
    fit: Fit | None
    """None for policies that are to owe nothing to a model."""
    training: Training
    seed: int
    rough: bool = False
    """Whether its critics only stand in for a policy's, and may learn from fewer sampled rows."""

    @cached_property
    def care(self) -> Care:
        actions_of(self.data.schema)
        violations = find_violations(self.data) if self.training.guard else ()
        return Care(propensities(self.data, self.fit), violations)

    def _simulates(self, fit: Fit, rows: Transitions) -> bool:
        """Whether to learn from the model's transitions too (Sutton 1991).

        A model shares what it knows between actions and states, where a Q function learns each
        effect from its own few rows. And it knows a latent cause of the reward for what it is.
        """
        if self.training.simulate is not None:
            return self.training.simulate
        graph, pairs = fit.centre.model.graph, math.comb(len(self.data.schema.actions), 2)
        hidden = any(graph.dag.has_edge(node, graph.reward) for node in graph.latent)
        scarce = len(rows.now) / rows.copies < _PLENTY * pairs * len(rows.states)
        return hidden or (scarce and self.training.q is None)

    def _best_lookahead(self, q_models: list[QModel], centre: Draws) -> QModel:
        """Of critics that look ever further ahead, the last that is as good as any, but for noise.

        Running summaries are only roughly a Markov state, and each iteration magnifies what they
        get wrong. So a short lookahead can be the better one (Jiang et al. 2015).
        """
        data, gamma = self.data, self.training.gamma
        counts = (gamma ** data.waits.mean()) ** np.arange(data.horizon)
        goal, plan = (
            ValueDefinition(gamma, int((counts >= _FADED).sum())),
            Plan(self.seed, workers=1, progress=False),
        )
        policies = [Greedy(data.schema, (critic,)) for critic in q_models]
        draws = centre.take(np.zeros(_REPEATS, int))
        worth = [value for value, _ in values(policies, draws, data, goal, plan)]
        losses = [max(worth, key=lambda x: x.mean) - value for value in worth]
        return [x for x, loss in zip(q_models, losses, strict=True) if loss.mean <= loss.mc_error][
            -1
        ]

    def critic(self, encoder: Encoder | None = None, confidence: float | None = None) -> QModel:
        """By default, on the model's fair states. With a `confidence`, Q has a posterior."""
        data, fit, training, rng = (
            self.data,
            self.fit,
            self.training,
            stream(self.seed, Stream.FAIR_STATES),
        )
        sure = confidence is not None
        if encoder is None:
            assert fit is not None
            encoder = replace(FairStates.of(fit.frozen, data, rng), with_care=sure)
        elif fit:  # Beside a model, one on the recorded states only serves as a baseline.
            training = replace(training, q=None)
        violations = self.care.violations if training.guard else ()
        cheap = training.q is None and not sure and not self.rough
        rows = transitions_for(encoder, data, violations, rng, cheap=cheap)
        guard = SupportConstraint.of(rows, data, self.care) if training.guard else None
        simulated = 0
        if fit and isinstance(encoder, FairStates):
            if not sure and self._simulates(fit, rows):
                people = _cohort(fit.draws, data, allowance(_ROUGH if self.rough else _DRAWN), rng)
                more = transitions_for(encoder, people, violations, rng, copies=1)
                # Beside so many rows, further samples of the records' worlds would only take time.
                once = replace(rows.take(np.arange(len(rows.now) // rows.copies)), copies=1)
                rows, simulated = once.joined(more), len(more.now)
            encoder = encoder.served
        *shorter, critic = train(encoder, rows, data, guard, training, rng)
        if shorter and fit:
            critic = self._best_lookahead([*shorter, critic], fit.centre)
        if confidence is not None:
            return with_doubt(
                critic, rows, data, training, confidence, stream(self.seed, Stream.Q_POSTERIOR)
            )
        return replace(critic, convergence=replace(critic.convergence, simulated=simulated))
