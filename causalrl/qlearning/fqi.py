"""Fitted Q-iteration, and backward induction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from causalrl._runtime.progress import track
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, DataError, ModelError, warn
from causalrl.policies.fair_states import FairStates
from causalrl.policies.preprocessor import Encoder
from causalrl.policies.protocol import actions_of
from causalrl.qlearning.bellman import Regression, backups, full_stages, rules_by_step
from causalrl.qlearning.greedy import Convergence, QModel
from causalrl.qlearning.learners import Neural, QFunction, learner_for
from causalrl.qlearning.positivity import PositivityViolation
from causalrl.qlearning.support import SupportConstraint, permitted
from causalrl.qlearning.transitions import (
    Transitions,
    copies_for,
    fair_transitions,
    recorded_transitions,
    without_level,
)

_LOOKAHEADS = 2, 4, 7, 12, 24
_REFITS = 5
_TOLERANCE = 1e-4  # The change in the states' worth at which iteration stops, of its range.
_REFITTED_TOLERANCE = 5e-3  # A learner that regresses the whole target afresh never settles.


@dataclass(frozen=True)
class Training:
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

    def __post_init__(self) -> None:
        if self.iterations is not None and self.iterations < 1:
            raise CausalRLError(f"iterations must be at least 1, not {self.iterations}.")


def transitions_for(
    encoder: Encoder,
    data: Trajectories,
    violations: Sequence[PositivityViolation],
    rng: np.random.Generator,
    *,
    cheap: bool = False,
    copies: int | None = None,
) -> Transitions:
    actions_of(data.schema)
    if np.isnan(data.rewards).all():
        raise DataError("No decision has a recorded reward. Name the reward's column with reward=.")
    if not isinstance(encoder, FairStates):
        return recorded_transitions(encoder, data, violations)
    if not encoder.frozen.model.has_reward:
        raise ModelError(f"The reward {data.schema.reward!r} is not in the graph. Add its edges.")
    copies = copies or copies_for(encoder, data, cheap=cheap)
    return fair_transitions(encoder, data, copies, rng, violations)


class Best:
    """A state's worth from its Q values: that of the best action that may be taken there.

    Where worlds differ in what they allow, it is the mean over the worlds, by the groups' shares.
    """

    def __init__(
        self, rows: Transitions, guard: SupportConstraint | None, data: Trajectories
    ) -> None:
        objections = guard.objections(rows.states, rows.violations)[:, None] if guard else None
        self.open, sizes = permitted(objections, rows.choices), data.group_sizes
        several = self.open is not None and self.open.shape[1] > 1
        self.shares = sizes / sizes.sum() if several else np.ones(1)

    def __call__(self, values: np.ndarray, states: Any = slice(None)) -> np.ndarray:
        if self.open is None:
            return values.max(0)
        worlds = self.open[..., states].swapaxes(0, 1)
        return self.shares @ [np.where(x, values, -np.inf).max(0) for x in worlds]


def train(
    encoder: Encoder,
    rows: Transitions,
    data: Trajectories,
    guard: SupportConstraint | None,
    training: Training,
    rng: np.random.Generator,
) -> list[QModel]:
    """Fitted Q-iteration (Ernst, Geurts and Wehenkel 2005): until it settles, regress

        Q(s, a) <- r + gamma * P(going on) * max over allowed a' of Q(s', a').

    With a horizon H it is backward induction: the kth iterate is the rule with k decisions left.
    The last critic is the one that looks furthest. If the fair state has a long memory, some that
    look less far come before it. If iteration drifts, there are only those.
    """
    best, actions = Best(rows, guard, data), len(data.schema.actions)
    gamma, horizon = training.gamma, training.horizon
    rows = replace(rows, reward=without_level(rows.reward, rows.step, data))
    stages = full_stages(data, horizon)
    usual = float(np.mean(gamma**rows.wait)) if data.schema.clock.irregular else gamma
    # Undiscounted values have no fixed point, so they look as far ahead as the data do.
    reach = min(1 / (1 - usual), horizon or np.inf) if usual < 1 else horizon or data.horizon
    endless = int(np.clip(10 * reach, 20, 2000)) if usual < 1 else data.horizon
    most = horizon or training.iterations or endless
    low, high = min(np.nanmin(rows.reward), 0) * reach, max(np.nanmax(rows.reward), 0) * reach
    unit = (np.nanstd(rows.reward) or 1.0) * reach
    tolerance = _TOLERANCE if training.q is None else _REFITTED_TOLERANCE

    def regression_on(own: Transitions, states: Any) -> Regression:
        learner = learner_for(training.q, own, actions, rng)

        def regression(future: np.ndarray) -> tuple[QFunction, np.ndarray]:
            if stages:
                # A network's fits are short, since each goes on from the last.
                for _ in range(_REFITS if isinstance(training.q, Neural) else 1):
                    q = learner.fit(future)[0]
                return q, best(q(rows.states[:, states]), states)
            q, values = learner.fit(future)
            # No policy can collect more than the best reward at every step: this stops divergence.
            return q, best(values).clip(low, high)

        return regression

    changes, iterates, q_models = list[float](), list[QFunction](), list[QModel]()
    free = isinstance(encoder, FairStates) and not data.schema.finite and not training.iterations
    long = isinstance(encoder, FairStates) and encoder.has_long_memory

    def critic(converged: bool, stopped: bool = False) -> QModel:
        q, *later = rules_by_step(iterates, horizon)
        ending = Convergence(converged, list(changes), stopped, horizon)
        return QModel(encoder, q, guard, ending, later)

    before: np.ndarray | float = 0.0
    rounds = track(range(1, most + 1), "Fitted Q-iteration", training.progress)
    for done, (q, worth) in zip(rounds, backups(rows, gamma, stages, regression_on), strict=False):
        iterates = [*iterates * bool(horizon), q]
        if stages:
            continue
        changes.append(float(np.sqrt(np.mean((worth - before) ** 2)) / unit))
        before = worth
        # A reward that comes late must have time to reach the decisions that earn it.
        if done > min(reach, data.horizon) and changes[-1] < tolerance:
            break
        if free and done in _LOOKAHEADS and done < most:
            q_models.append(critic(True, stopped=True))
    converged = bool(horizon) or gamma in (0, 1) or changes[-1] < tolerance
    if not converged and changes[-1] > 4 * tolerance:
        if q_models:  # It drifts, so only the shorter lookaheads compete.
            return q_models
        warn(
            f"Fitted Q-iteration was still moving after {most} iterations, so the policy may fall "
            "short of the best. Raise iterations, lower gamma, or use a smoother Q function."
        )
    return [*q_models * long, critic(converged)]
