"""Fitted Q-iteration, and backward induction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from causalrl.data import Trajectories
from causalrl.data.limits import FEW_STAGES
from causalrl.errors import CausalRLError, DataError, ModelError, warn
from causalrl.policies.fair_states import FairStates
from causalrl.policies.greedy import Convergence, Critic
from causalrl.policies.guard import Guard, permitted
from causalrl.policies.learners import QFunction, learner_for
from causalrl.policies.preprocessor import Encoder
from causalrl.policies.protocol import actions_of
from causalrl.policies.transitions import (
    Transitions,
    copies_for,
    fair_transitions,
    recorded_transitions,
)
from causalrl.policies.voids import Void
from causalrl.progress import track

_LOOKAHEADS = 2, 4, 7, 12, 24
_FEWEST = 50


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
    horizon: int | None = None
    """The decisions to plan for, if they do not go on for ever."""
    simulate: bool | None = None
    """Whether to learn from the model's transitions too. None lets held-out records decide."""

    def __post_init__(self) -> None:
        check_gamma(self.gamma)
        if self.iterations is not None and self.iterations < 1:
            raise CausalRLError(f"iterations must be at least 1, not {self.iterations}.")


def transitions_for(
    encoder: Encoder,
    data: Trajectories,
    voids: Sequence[Void],
    rng: np.random.Generator,
    *,
    cheap: bool = False,
    copies: int | None = None,
) -> Transitions:
    actions_of(data.schema)
    if np.isnan(data.rewards).all():
        raise DataError("No decision has a recorded reward. Name the reward's column with reward=.")
    if not isinstance(encoder, FairStates):
        return recorded_transitions(encoder, data, voids)
    if not encoder.frozen.model.has_reward:
        raise ModelError(f"The reward {data.schema.reward!r} is not in the graph. Add its edges.")
    copies = copies or copies_for(encoder, data, cheap=cheap)
    return fair_transitions(encoder, data, copies, rng, voids)


class Best:
    """A state's worth from its Q values: that of the best action that may be taken there.

    Where worlds differ in what they allow, it is the mean over the worlds, by the groups' shares.
    An action whose capacity is limited costs its price.
    """

    def __init__(
        self,
        rows: Transitions,
        guard: Guard | None,
        data: Trajectories,
        prices: np.ndarray | None = None,
    ) -> None:
        self.prices = prices
        objections = guard.objections(rows.states, rows.voids)[:, None] if guard else None
        self.open, sizes = permitted(objections, rows.choices), data.group_sizes
        several = self.open is not None and self.open.shape[1] > 1
        self.shares = sizes / sizes.sum() if several else np.ones(1)

    def __call__(self, values: np.ndarray, states: Any = slice(None)) -> np.ndarray:
        values = values if self.prices is None else values - self.prices[:, None]
        if self.open is None:
            return values.max(0)
        worlds = self.open[..., states].swapaxes(0, 1)
        return self.shares @ [np.where(x, values, -np.inf).max(0) for x in worlds]


class Following(Best):
    """A state's worth under a policy with these chances, (action, state), to evaluate it."""

    def __init__(self, chances: np.ndarray) -> None:
        self.chances, self.prices = chances, None

    def __call__(self, values: np.ndarray, states: Any = slice(None)) -> np.ndarray:
        return (self.chances[:, states] * values).sum(0)


def has_full_stages(data: Trajectories, horizon: int) -> bool:
    """Whether the study has stages, and enough people at each to learn its rule from them alone.

    A long series of like steps has none, even if the reward is lacking at a few.
    """
    schema, rewarded = data.schema, data.exists(str(data.schema.reward)).mean() > 0.5
    if horizon > FEW_STAGES and rewarded and set(schema.stages) <= {schema.reward}:
        return False
    counts = data.decisions.sum(0)[:horizon]
    enough = min(max(_FEWEST, len(data) / 10), len(data) / 2)
    return horizon <= (schema.horizon or 0) and bool(counts.min() >= enough)


def stages_of(
    rows: Transitions, training: Training
) -> Iterator[tuple[Transitions, np.ndarray, np.ndarray]]:
    """From the last stage back: its transitions, and which of all decisions and states it has."""
    stages = range(training.horizon or 0)[::-1]
    for stage in track(stages, "Backward induction", training.progress):
        own = rows.at(stage)
        if stage == stages[0]:  # Nothing follows, so it does not matter who was seen again.
            own = replace(own, going_on=0 * own.going_on, weight=own.reward_weight)
        yield own, rows.step == stage, np.asarray(rows.stage) == stage


def _by_stage(
    rows: Transitions, best: Best, actions: int, training: Training, rng: np.random.Generator
) -> list[QFunction]:
    """Q-learning for a dynamic regime (Murphy 2005): one regression for each stage, last first."""
    worth, discount = np.zeros(rows.states.shape[1]), rows.discount(training.gamma)
    found: list[QFunction] = []
    for own, decided, states in stages_of(rows, training):
        learner = learner_for(training.q, own, actions, rng)
        q = learner.solve(discount[decided] * worth[rows.then[decided]])
        worth[states], found = best(q(rows.states[:, states]), states), [q, *found]
    return found


def train(
    encoder: Encoder,
    rows: Transitions,
    data: Trajectories,
    guard: Guard | None,
    training: Training,
    rng: np.random.Generator,
    best: Best | None = None,
) -> list[Critic]:
    """Fitted Q-iteration (Ernst, Geurts and Wehenkel 2005): until it settles, regress

        Q(s, a) <- r + gamma * P(going on) * max over allowed a' of Q(s', a').

    With a horizon H it is backward induction: the kth iterate is the rule with k decisions left.
    The last critic is the one that looks furthest. If the fair state has a long memory, some that
    look less far come before it. If iteration drifts, there are only those.
    """
    best, actions = best or Best(rows, guard, data), len(data.schema.actions)
    gamma, horizon = training.gamma, training.horizon
    if horizon and has_full_stages(data, horizon):
        q, *later = _by_stage(rows, best, actions, training, rng)
        return [Critic(encoder, q, guard, Convergence(True, (), horizon=horizon), later)]
    learner, discount = learner_for(training.q, rows, actions, rng), rows.discount(gamma)
    usual = float(np.mean(gamma**rows.wait)) if data.schema.clock.irregular else gamma
    # Undiscounted values have no fixed point, so they look as far ahead as the data do.
    reach = min(1 / (1 - usual), horizon or np.inf) if usual < 1 else horizon or data.horizon
    endless = int(np.clip(10 * reach, 20, 2000)) if usual < 1 else data.horizon
    most = horizon or training.iterations or endless
    low, high = min(np.nanmin(rows.reward), 0) * reach, max(np.nanmax(rows.reward), 0) * reach
    low -= 0 if best.prices is None else best.prices.max() * reach
    unit = (np.nanstd(rows.reward) or 1.0) * reach
    worth, before = np.zeros(rows.states.shape[1]), 0.0
    changes, iterates = list[float](), list[QFunction]()
    free = isinstance(encoder, FairStates) and not data.schema.finite and not training.iterations
    long = isinstance(encoder, FairStates) and encoder.has_long_memory
    stops, critics = _LOOKAHEADS if free else (), []

    def critic(converged: bool, stopped: bool = False) -> Critic:
        left = range(horizon, 0, -1) if horizon else [most]
        q, *later = (iterates[min(k, len(iterates)) - 1] for k in left)
        return Critic(
            encoder, q, guard, Convergence(converged, list(changes), stopped, horizon), later
        )

    for done in track(range(1, most + 1), "Fitted Q-iteration", training.progress):
        q, values = learner.fit(discount * worth[rows.then])
        iterates = [*iterates * bool(horizon), q]
        # No policy can collect more than the best reward at every step: this stops divergence.
        worth = best(values).clip(low, high)
        changes.append(float(np.linalg.norm(values - before) / np.sqrt(values.size) / unit))
        before = values
        # A reward that comes late must have time to reach the decisions that earn it.
        if len(changes) > min(reach, data.horizon) and changes[-1] < learner.tolerance:
            break
        if done in stops and done < most:
            critics.append(critic(True, stopped=True))
    converged = changes[-1] < learner.tolerance or gamma in (0, 1) or bool(horizon)
    if not converged and changes[-1] > 4 * learner.tolerance and not isinstance(best, Following):
        if critics:  # It drifts, so only the shorter lookaheads compete.
            return critics
        warn(
            f"Fitted Q-iteration was still moving after {most} iterations, so the policy may fall "
            "short of the best. Raise iterations, lower gamma, or use a smoother Q function."
        )
    return [*critics * long, critic(converged)]


def values_of(critic: Critic, rows: Transitions) -> np.ndarray:
    """Q at every state, by the rule of its step: (action, state)."""
    values = critic.q(rows.states)
    assert rows.stage is not None
    for step in np.unique(rows.stage).tolist() if critic.later else ():
        values[:, rows.stage == step] = critic.at(step)(rows.states[:, rows.stage == step])
    return values


def shortfalls(critic: Critic, rows: Transitions) -> tuple[np.ndarray, np.ndarray]:
    """At each decision, Q less the best Q, and whether the guard lets an action be taken."""
    values, states = values_of(critic, rows)[:, rows.now], rows.states[:, rows.now]
    voids = None if rows.voids is None else rows.voids[:, rows.now]
    free = permitted(critic.guard.objections(states, voids), None) if critic.guard else None
    return values - values.max(0), np.ones(values.shape, bool) if free is None else free
