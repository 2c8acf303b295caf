"""Fitted Q-iteration."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, DataError, ModelError, warn
from causalrl.policies.censoring import Censoring
from causalrl.policies.fair_states import FairStates
from causalrl.policies.greedy import Convergence, Critic
from causalrl.policies.guard import Guard
from causalrl.policies.learners import learner_for
from causalrl.policies.preprocessor import Encoder
from causalrl.policies.protocol import actions_of
from causalrl.policies.transitions import Transitions, copies_for, fair_transitions, recorded
from causalrl.progress import track

_LOOKAHEADS = 2, 4, 7, 12, 24


def check_gamma(gamma: float) -> None:
    if not 0 <= gamma <= 1:
        raise CausalRLError(f"The discount gamma must lie between 0 and 1, not {gamma}.")


@dataclass(frozen=True)
class Training:
    gamma: float
    q: Any = None
    iterations: int | None = None
    guard: bool = True
    progress: bool | None = None
    effort: float = 1.0

    def __post_init__(self) -> None:
        check_gamma(self.gamma)
        if self.iterations is not None and self.iterations < 1:
            raise CausalRLError(f"iterations must be at least 1, not {self.iterations}.")


def transitions_for(
    encoder: Encoder, data: Trajectories, training: Training, rng: np.random.Generator
) -> Transitions:
    actions_of(data.schema)
    if np.isnan(data.rewards).all():
        raise DataError("No decision has a recorded reward. Name the reward's column with reward=.")
    if not isinstance(encoder, FairStates):
        return recorded(Censoring(data, encoder.histories(data)), encoder.rewards(data))
    if not encoder.frozen.model.has_reward:
        raise ModelError(f"The reward {data.schema.reward!r} is not in the graph. Add its edges.")
    return fair_transitions(encoder, data, copies_for(encoder, data, cheap=training.q is None), rng)


def train(
    encoder: Encoder,
    rows: Transitions,
    data: Trajectories,
    care: np.ndarray | None,
    training: Training,
    rng: np.random.Generator,
) -> list[Critic]:
    """Fitted Q-iteration (Ernst, Geurts and Wehenkel 2005): until it settles, regress

        Q(s, a) <- r + gamma * P(going on) * max over allowed a' of Q(s', a').

    `care` holds the logged care's probabilities, for the guard; None for no guard. The last critic
    is the settled one. If the state has a long memory, some that look less far come before it.
    """
    gamma, learner = training.gamma, learner_for(training.q, rows, len(data.schema.actions), rng)
    guard = None if care is None else Guard.of(rows, data, care)
    barred = np.where(guard.allowed(rows.states), 0, -np.inf) if guard else 0.0
    # Undiscounted values have no fixed point, so they look as far ahead as the data do.
    reach = 1 / (1 - gamma) if gamma < 1 else data.horizon
    most = training.iterations or (
        int(np.clip(10 * reach, 20, 2000)) if gamma < 1 else data.horizon
    )
    low, high = min(np.nanmin(rows.reward), 0) * reach, max(np.nanmax(rows.reward), 0) * reach
    unit = (np.nanstd(rows.reward) or 1.0) * reach
    worth, before, changes = np.zeros(rows.states.shape[1]), 0.0, []
    long = isinstance(encoder, FairStates) and encoder.has_long_memory
    stops, critics = _LOOKAHEADS if long and training.iterations is None else (), []
    for done in track(range(1, most + 1), "Fitted Q-iteration", training.progress):
        q, values = learner.fit(gamma * rows.going_on * worth[rows.then])
        # No policy can collect more than the best reward at every step: this stops divergence.
        worth = (values + barred).max(0).clip(low, high)
        changes.append(float(np.sqrt(np.mean((values - before) ** 2)) / unit))
        before = values
        # A reward that comes late must have time to reach the decisions that earn it.
        if len(changes) > min(reach, data.horizon) and changes[-1] < learner.tolerance:
            break
        if done in stops and done < most:
            critics.append(Critic(encoder, q, guard, Convergence(True, list(changes), True)))
    converged = changes[-1] < learner.tolerance or gamma in (0, 1)
    if not converged and changes[-1] > 4 * learner.tolerance:
        if critics:  # It drifts, so only the shorter lookaheads compete.
            return critics
        warn(
            f"Fitted Q-iteration was still moving after {most} iterations, so the policy may fall "
            "short of the best. Raise iterations, lower gamma, or use a smoother Q function."
        )
    return [*critics, Critic(encoder, q, guard, Convergence(converged, changes))]
