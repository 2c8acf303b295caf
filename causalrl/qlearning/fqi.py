"""Fitted Q-iteration and backward induction, and the Bellman backup that they repeat."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from causalrl._runtime.progress import track
from causalrl.constants.checks import MIN_PEOPLE_PER_STAGE
from causalrl.constants.work import (
    FQI_TOLERANCE,
    MAX_FQI_ITERATIONS,
    NEURAL_STAGE_REFITS,
    REFITTED_FQI_TOLERANCE,
)
from causalrl.data import Trajectories
from causalrl.data.limits import FEW_STAGES
from causalrl.errors import warn
from causalrl.policies.fair_states import FairStates
from causalrl.policies.preprocessor import Encoder
from causalrl.qlearning.greedy import Convergence, QModel
from causalrl.qlearning.regression.coding import ActionCoding
from causalrl.qlearning.regression.learners import Neural, Regression, learner_for
from causalrl.qlearning.support import SupportConstraint, permitted
from causalrl.qlearning.transitions import Transitions, utilities

_LOOKAHEADS = 2, 4, 7, 12, 24
"""The iterations after which a Q function is kept, to compete with the settled one."""


@dataclass(frozen=True)
class Training:
    """The settings of training, as `fqi` takes them."""

    gamma: float
    q: Any = None
    iterations: int | None = None
    guard: bool = True
    progress: bool | None = None
    effort: float = 1.0
    horizon: int | None = None
    """The decisions to plan for, if they do not go on for ever."""
    simulate: bool | None = None
    """Whether to learn from the model's transitions too. None does so if the records are
    scarce, or if a latent node causes the reward."""


def _is_staged(data: Trajectories, horizon: int | None) -> bool:
    """Whether the study has stages, and enough people at each to learn its rule from them alone.

    A long series of like steps has not, even if a few lack the reward.
    """
    schema = data.schema
    if not horizon or horizon > (schema.horizon or 0):
        return False
    rewarded = data.exists(str(schema.reward)).mean() > 0.5
    if horizon > FEW_STAGES and rewarded and set(schema.stages) <= {schema.reward}:
        return False
    enough = min(max(MIN_PEOPLE_PER_STAGE, len(data) / 10), len(data) / 2)
    return data.decisions.sum(0)[:horizon].min() >= enough


class Bellman:
    """The Bellman backup on some transitions: Q(s, a) <- r + gamma P(going on) V(s').

    The kinds of Q-iteration differ in the regression, and in how V follows from Q.
    """

    def __init__(
        self,
        rows: Transitions,
        data: Trajectories,
        guard: SupportConstraint | None,
        training: Training,
    ) -> None:
        self.rows = replace(rows, reward=utilities(rows.reward, rows.step, data))
        self.data = data
        self.coding = ActionCoding.of(data)
        self.guard = guard
        self.training = training
        self.staged = _is_staged(data, training.horizon)
        gamma = training.gamma
        self.gamma = np.mean(gamma**rows.wait) if data.schema.clock.irregular else gamma
        """The usual discount from one decision to the next."""
        self.reward_range = np.nanquantile(np.r_[self.rows.reward, 0], [0, 1])
        """Clipping values to so many times this range, as there are steps, stops divergence."""
        objections = guard.objections(rows.states, rows.violations)[:, None] if guard else None
        masks = permitted(objections, rows.choices)
        self.worlds = []
        """Each world's share, and what may be taken there, (action, state). Worlds that cannot
        differ in that count as one, and there is none if every action may always be taken."""
        if masks is not None:
            sizes = data.group_sizes if masks.shape[1] > 1 else np.ones(1)
            self.worlds = list(zip(sizes / sizes.sum(), masks.swapaxes(0, 1), strict=True))

    def best(self, q_values: np.ndarray, states: Any) -> Any:
        """V at these states from Q, (action, state): the best permitted, averaged over worlds."""
        if not self.worlds:
            return q_values.max(0)
        return sum(
            share * np.where(mask[:, states], q_values, -np.inf).max(0)
            for share, mask in self.worlds
        )

    def iterate(
        self,
        regression_on: Callable[[Transitions, Any], Regression],
        values: np.ndarray,
        backups: int,
        label: str,
    ) -> Iterator[list]:
        """Back up so many times, and after each yield the Q function of every step.

        `values` holds V, (state, ...), and is updated in place. `regression_on` gets some decisions
        and the places of their states, and its regression gives Q, and V at those states. In a
        staged study each stage has its own regression, last first (Murphy 2005). Otherwise all rows
        share one. The kth iterate is the rule with k decisions left, and for now with more.
        """
        rows = self.rows
        discount = rows.discount(self.training.gamma)
        rules: list = [None] * (self.training.horizon or 1)
        decided: Any = slice(None)
        states = decided
        for done in track(range(backups), label, self.training.progress):
            step = max(len(rules) - 1 - done, 0)
            if self.staged:
                decided = rows.step == step
                states = rows.stage == step
                stage = replace(rows, then=rows.now).take(decided)
                if not done:  # Nothing follows, so it does not matter who was seen again.
                    stage = replace(stage, going_on=0 * stage.going_on, weight=stage.reward_weight)
                regression = regression_on(stage, states)
            elif not done:
                regression = regression_on(rows, states)
            q, values[states] = regression((discount[decided] * values[rows.then[decided]].T).T)
            rules[: step + 1] = [q] * (step + 1)
            yield rules


def fitted_q_iteration(
    encoder: Encoder, bellman: Bellman, rng: np.random.Generator
) -> list[QModel]:
    """Fitted Q-iteration (Ernst, Geurts and Wehenkel 2005): until it settles, regress

        Q(s, a) <- r + gamma * P(going on) * max over permitted a' of Q(s', a').

    With a horizon it is backward induction. The last Q model is the one that looks furthest. If
    the fair state has a long memory, some that look less far come before it. If iteration drifts,
    there are only those.
    """
    rows = bellman.rows
    data = bellman.data
    training = bellman.training
    horizon = training.horizon
    if bellman.gamma < 1:
        reach = min(1 / (1 - bellman.gamma), horizon or np.inf)
        enough = int(np.clip(10 * reach, 20, MAX_FQI_ITERATIONS))
    else:  # Undiscounted values have no fixed point, so they look as far ahead as the data do.
        reach = enough = horizon or data.horizon
    most = horizon or training.iterations or enough
    unit = (np.nanstd(rows.reward) or 1.0) * reach
    tolerance = FQI_TOLERANCE if training.q is None else REFITTED_FQI_TOLERANCE

    def regression_on(decisions: Transitions, states: Any) -> Regression:
        fit = learner_for(training.q, decisions, bellman.coding, rng)

        def regression(future: np.ndarray) -> tuple:
            q, q_values = fit(future)
            if not bellman.staged:
                return q, bellman.best(q_values, states).clip(*reach * bellman.reward_range)
            if isinstance(training.q, Neural):
                for _ in range(1, NEURAL_STAGE_REFITS):
                    q, _ = fit(future)
            return q, bellman.best(q(rows.states[:, states]), states)

        return regression

    def q_model(converged: bool, stopped: bool = False) -> QModel:
        simulated = int(np.sum(rows.person >= rows.simulated_from))
        ending = Convergence(converged, changes.copy(), stopped, horizon, simulated)
        return QModel(encoder, rules[0], bellman.guard, ending, rules[1:])

    fair = encoder if isinstance(encoder, FairStates) else None
    lookaheads = _LOOKAHEADS if fair and not (data.schema.finite or training.iterations) else ()
    values, before = np.zeros((2, rows.states.shape[1]))
    changes: list[float] = []
    shorter = []
    for rules in bellman.iterate(regression_on, values, most, "Fitted Q-iteration"):  # noqa: B007
        if bellman.staged:
            continue
        changes.append(float(np.sqrt(np.mean((values - before) ** 2)) / unit))
        before = values.copy()
        done = len(changes)
        # A reward that comes late must have time to reach the decisions that earn it.
        if done > min(reach, data.horizon) and changes[-1] < tolerance:
            break
        if done in lookaheads and done < most:
            shorter.append(q_model(True, stopped=True))
    converged = bool(horizon) or training.gamma in (0, 1) or changes[-1] < tolerance
    if not converged and changes[-1] > 4 * tolerance:
        if shorter:
            return shorter
        warn(
            f"Fitted Q-iteration was still moving after {most} iterations, so the policy may fall "
            "short of the best. Raise iterations, lower gamma, or use a smoother Q function."
        )
    if not (fair and fair.has_long_memory):
        shorter = []
    return [*shorter, q_model(converged)]
