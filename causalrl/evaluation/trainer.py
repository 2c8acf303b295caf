"""From records and a model to critics: the part of training that all kinds of policy share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, warn
from causalrl.evaluation import drawn
from causalrl.evaluation.lookahead import best_lookahead
from causalrl.inference.care import propensities
from causalrl.inference.fit import Fit
from causalrl.policies.fair_states import FairStates
from causalrl.policies.fqi import Best, Following, Training, train, transitions_for, values_of
from causalrl.policies.greedy import Critic
from causalrl.policies.guard import Care, Guard
from causalrl.policies.preprocessor import Encoder
from causalrl.policies.protocol import Policy, actions_of, answers
from causalrl.policies.transitions import Transitions
from causalrl.policies.voids import find_voids
from causalrl.scm.model import Draws
from causalrl.seeds import stream
from causalrl.shortcuts import allowance
from causalrl.threads import side_by_side

_ROUGH, _TRIED, _DRAWN = 10_000, 30_000, 100_000


@dataclass(frozen=True)
class Lesson:
    """A critic, and what it learnt from."""

    critic: Critic
    recorded: Transitions
    rows: Transitions
    """The recorded ones, and any from the model."""


def _unless_it_fails(simulation: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return simulation(*arguments)
    except CausalRLError as error:
        warn(f"The model could not be tried as a source of transitions. {error}")
        return None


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

    def lesson(self, encoder: Encoder | None = None, *, with_care: bool = False) -> Lesson:
        """By default, on the model's fair states."""
        data, fit, training, rng = self.data, self.fit, self.training, stream(self.seed, 12)
        if encoder is None:
            assert fit is not None
            encoder = replace(FairStates.of(fit.frozen, data, rng), with_care=with_care)
        voids = self.care.voids if training.guard else ()
        cheap = training.q is None and not with_care and not self.rough
        rows = transitions_for(encoder, data, voids, rng, cheap=cheap)
        served = encoder.served if isinstance(encoder, FairStates) else encoder

        @cache
        def guard() -> Guard | None:
            return Guard.of(rows, data, self.care) if training.guard else None

        def critics(rows: Transitions) -> list[Critic]:
            return train(served, rows, data, guard(), training, rng)

        def drawn_from(draws: Draws, decisions: int = _TRIED) -> Transitions:
            people = drawn.cohort(draws, data, allowance(decisions), rng)
            return transitions_for(encoder, people, voids, rng, copies=1)

        more, found = None, []
        if fit and training.simulate and not with_care:
            more = drawn_from(fit.draws, _ROUGH if self.rough else _DRAWN)
        elif fit and training.simulate is None and cheap and drawn.scarce(rows, data):
            trying = partial(_unless_it_fails, drawn.Trial.of, fit, data, rows, drawn_from, rng)
            # The default learner draws no random numbers, so the two can run at once.
            found, trial = side_by_side(
                [partial(critics, rows), trying], threads=fit.centre.model.compiled
            )
            if trial and drawn.helps(trial, partial(self._future, found[-1]), self.care.chances):
                more = _unless_it_fails(drawn_from, fit.draws, _DRAWN)
        else:
            found = critics(rows)
        if more is None:
            return Lesson(self._furthest(found), rows, rows)
        # Beside so many rows, further samples of the records' worlds would only take time.
        one = replace(rows.take(np.arange(len(rows.now) // rows.copies)), copies=1)
        critic = self._furthest(critics(both := one.joined(more)))
        convergence = replace(critic.convergence, simulated=len(more.now))
        return Lesson(replace(critic, convergence=convergence), rows, both)

    def _future(self, critic: Critic, rows: Transitions) -> np.ndarray:
        worth = Best(rows, critic.guard, self.data)(values_of(critic, rows))
        return rows.discount(self.training.gamma) * worth[rows.then]

    def _furthest(self, critics: list[Critic]) -> Critic:
        if len(critics) == 1 or self.fit is None:
            return critics[-1]
        return best_lookahead(critics, self.fit.centre, self.data, self.training.gamma, self.seed)

    def evaluator(self, critic: Critic) -> Callable[[Policy], Critic]:
        """Gives any policy's own Q function, on the recorded states that the `critic` reads."""
        data, rng = self.data, stream(self.seed, 21)
        if self.fit and self.training.simulate is not False:
            data = drawn.cohort(self.fit.draws, data, allowance(_TRIED), rng)
        rows = transitions_for(critic.encoder, data, (), rng)
        training = replace(self.training, q=None, progress=False)

        def evaluated(policy: Policy) -> Critic:
            best = Following(answers(policy, data)[data.followed].T)
            return train(critic.encoder, rows, data, None, training, rng, best)[-1]

        return evaluated

    def priced(self, lesson: Lesson, prices: np.ndarray) -> Lesson:
        """Learnt again, knowing what each action will cost at later steps."""
        old, rng = lesson.critic, stream(self.seed, 16)
        best = Best(lesson.rows, old.guard, self.data, prices)
        found = train(old.encoder, lesson.rows, self.data, old.guard, self.training, rng, best)
        critic = self._furthest(found)
        convergence = replace(critic.convergence, simulated=old.convergence.simulated)
        return replace(lesson, critic=replace(critic, convergence=convergence))
