"""From records and a model to critics: the part of training that all kinds of policy share."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from causalrl.counterfactuals.simulation import simulate
from causalrl.data import Trajectories
from causalrl.evaluation.lookahead import best_lookahead
from causalrl.inference.care import propensities
from causalrl.inference.fit import Fit
from causalrl.policies.acting import Consultation, Follow
from causalrl.policies.fair_states import FairStates
from causalrl.policies.fqi import Best, Training, train, transitions_for
from causalrl.policies.greedy import Critic
from causalrl.policies.guard import Care, Guard, permitted
from causalrl.policies.preprocessor import Encoder, Observed
from causalrl.policies.protocol import actions_of
from causalrl.policies.rules import Lottery
from causalrl.policies.transitions import Transitions
from causalrl.policies.voids import find_voids
from causalrl.scm.model import Draws
from causalrl.seeds import stream
from causalrl.shortcuts import allowance

_ROUGH, _DRAWN, _DRAWS = 10_000, 100_000, 50  # Simulated decisions, and the draws that share them.
_PLENTY = 100  # Recorded decisions for each pair of actions and each feature.


@dataclass(frozen=True)
class Lesson:
    """A critic, and what it learnt from."""

    critic: Critic
    rows: Transitions
    """The recorded ones, and any from the model."""

    @property
    def free_shares(self) -> np.ndarray:
        """For each action, the share of the states at which the guard lets it be taken."""
        rows, guard = self.rows, self.critic.guard
        free = permitted(guard.objections(rows.states, rows.voids), None) if guard else None
        return np.ones(len(self.critic.q(rows.states[:, :1]))) if free is None else free.mean(1)


def _cohort(
    draws: Draws, data: Trajectories, decisions: int, rng: np.random.Generator
) -> Trajectories:
    """People like the data's, under random actions, with about so many decisions in all."""
    draws = draws.take(rng.permutation(len(draws))[:_DRAWS])
    people = int(np.ceil(decisions / data.horizon / len(draws)))
    decide = Follow(rng, Consultation([Lottery.even(data.schema)]))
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
        voids = find_voids(self.data) if self.training.guard else ()
        return Care(propensities(self.data, self.fit), voids)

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

    def lesson(self, encoder: Encoder | None = None, *, with_care: bool = False) -> Lesson:
        """By default, on the model's fair states."""
        return self._lesson(encoder, self.training, with_care)

    def baseline(self, encoder: Observed) -> Lesson:
        """On the recorded states, with the default Q function."""
        return self._lesson(encoder, replace(self.training, q=None, iterations=None), False)

    def _lesson(self, encoder: Encoder | None, training: Training, with_care: bool) -> Lesson:
        data, fit, rng = self.data, self.fit, stream(self.seed, 12)
        if encoder is None:
            assert fit is not None
            encoder = replace(FairStates.of(fit.frozen, data, rng), with_care=with_care)
        voids = self.care.voids if training.guard else ()
        cheap = training.q is None and not with_care and not self.rough
        rows = transitions_for(encoder, data, voids, rng, cheap=cheap)
        guard = Guard.of(rows, data, self.care) if training.guard else None
        simulated = 0
        if fit and isinstance(encoder, FairStates):
            if not with_care and self._simulates(fit, rows):
                people = _cohort(fit.draws, data, allowance(_ROUGH if self.rough else _DRAWN), rng)
                more = transitions_for(encoder, people, voids, rng, copies=1)
                # Beside so many rows, further samples of the records' worlds would only take time.
                once = replace(rows.take(np.arange(len(rows.now) // rows.copies)), copies=1)
                rows, simulated = once.joined(more), len(more.now)
            encoder = encoder.served
        critic = self._furthest(train(encoder, rows, data, guard, training, rng))
        convergence = replace(critic.convergence, simulated=simulated)
        return Lesson(replace(critic, convergence=convergence), rows)

    def _furthest(self, critics: list[Critic]) -> Critic:
        if len(critics) == 1 or self.fit is None:
            return critics[-1]
        return best_lookahead(critics, self.fit.centre, self.data, self.training.gamma, self.seed)

    def priced(self, lesson: Lesson, prices: np.ndarray) -> Lesson:
        """Learnt again, knowing what each action will cost at later steps."""
        old, rng = lesson.critic, stream(self.seed, 16)
        best = Best(lesson.rows, old.guard, self.data, prices)
        found = train(old.encoder, lesson.rows, self.data, old.guard, self.training, rng, best)
        critic = self._furthest(found)
        convergence = replace(critic.convergence, simulated=old.convergence.simulated)
        return replace(lesson, critic=replace(critic, convergence=convergence))
