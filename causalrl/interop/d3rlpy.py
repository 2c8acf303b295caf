"""Training d3rlpy's discrete algorithms on fair trajectories, and using the result as a policy."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.torch_state import one_thread
from causalrl.api.posterior import Posterior, accept
from causalrl.constants.work import D3RLPY_PASS_ROWS
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, DataError, listing
from causalrl.interop._extras import extra
from causalrl.policies.fair_states import FairStates
from causalrl.policies.protocol import Policy, actions_of
from causalrl.policies.serving.training_range import TrainingRange
from causalrl.qlearning.greedy import Convergence, Greedy, QModel
from causalrl.qlearning.transitions import copies_for, fair_histories

with extra("d3rlpy"):
    from d3rlpy.algos import QLearningAlgoBase
    from d3rlpy.constants import ActionSpace
    from d3rlpy.dataset import Episode, InfiniteBuffer, ReplayBuffer

__all__ = ["to_dataset", "to_policy"]


def _fair_states(
    data: Trajectories, posterior: Posterior, rng: np.random.Generator
) -> tuple[FairStates, Trajectories]:
    """The posterior's fair state, and the data in its levels."""
    fit, data = accept(posterior, data)
    actions_of(data.schema)
    return FairStates.of(fit.frozen, data, rng), data


def to_dataset(data: Trajectories, posterior: Posterior, *, seed: int = 0) -> ReplayBuffer:
    """Fair states, actions as level numbers, and fair rewards, with a transition per decision.

    An episode is terminated where the process ended. Any other end of follow-up is a time-out,
    and the model supplies the next state if none was recorded. With discrete states or gaps, a
    small cohort appears up to four times, with other sampled worlds.
    """
    rng = stream(seed, Stream.FAIR_STATES)
    with one_thread():
        fair, data = _fair_states(data, posterior, rng)
        fair.frozen.model.require_reward("A dataset")
        if data.weights is not None or data.schema.clock.irregular or data.schema.decides:
            raise DataError(
                "d3rlpy has no sampling weights, and one discount and a decision at every step. "
                "For weighted data, irregular visits or visits with no decision, use causalrl.fqi."
            )
        if data.schema.dosed:
            raise DataError(
                "d3rlpy is given labelled actions. For a numeric one, use causalrl.fqi, or hand "
                "posterior.fair_table(data) to your own learner."
            )
        if not data.horizon:
            raise DataError("These data hold no decision: no row has an action.")
        sampled = fair_histories(fair, data, copies_for(fair, data), rng)
    counts = data.decisions.sum(1)
    ended = data.ends.any(1) | (data.schema.finite & (counts == data.schema.horizon))
    ended |= data.horizon == 1  # A lone decision has no future to learn from, as in `fqi`.
    episodes = []
    for k, states in enumerate(np.moveaxis(sampled.features, 0, -1).astype(np.float32)):
        for person in np.flatnonzero(counts):
            # d3rlpy makes no transition from a timed-out episode's last row. So that row is one
            # more, which holds the last next state and placeholders.
            count = counts[person]
            spare = int(not ended[person])
            actions = np.pad(sampled.action[k, person, :count], (0, spare), "edge")
            rewards = np.pad(data.schema.sign * sampled.reward[k, person, :count], (0, spare))
            episodes.append(
                Episode(
                    states[person, : count + spare],
                    actions[:, None].astype(np.int64),
                    rewards[:, None].astype(np.float32),
                    terminated=not spare,
                )
            )
    # Left to infer them, d3rlpy would print the signatures.
    first = episodes[0]
    return ReplayBuffer(
        InfiniteBuffer(),
        episodes=episodes,
        observation_signature=first.observation_signature,
        action_signature=first.action_signature,
        reward_signature=first.reward_signature,
        action_space=ActionSpace.DISCRETE,
        action_size=len(data.schema.actions),
    )


@dataclass(frozen=True)
class _Choice:
    """A stand-in for a Q function, (action, row), which is 1 for the algorithm's action. That need
    not have the best Q value, as in BCQ."""

    algorithm: Any

    def __call__(self, states: np.ndarray) -> np.ndarray:
        parts = np.array_split(states.T.astype(np.float32), states.shape[1] // D3RLPY_PASS_ROWS + 1)
        chosen = np.concatenate([self.algorithm.predict(part) for part in parts])
        return np.eye(self.algorithm.action_size)[:, chosen]


class _Trained(Greedy):
    """A d3rlpy algorithm on fair states."""

    _user_code = "This policy"

    def __repr__(self) -> str:
        choice: Any = self.q_models[0].q
        return (
            f"<Policy: d3rlpy's {type(choice.algorithm).__name__} on fair states of "
            f"{self.schema.worlds} worlds; actions {listing(self.schema.actions)}>"
        )


def to_policy(algorithm: Any, data: Trajectories, posterior: Posterior, *, seed: int = 0) -> Policy:
    """A policy that rebuilds the fair state and asks an algorithm trained on `to_dataset`.

    Give the same `data`, `posterior` and `seed`. The policy keeps a copy of the algorithm, so
    further training does not change it.
    """
    if (
        not isinstance(algorithm, QLearningAlgoBase)
        or algorithm.get_action_type() != ActionSpace.DISCRETE
    ):
        raise CausalRLError(
            "The algorithm must be one of d3rlpy's for discrete actions, such as DiscreteCQL or "
            f"DQN, not a {type(algorithm).__name__}."
        )
    if algorithm.impl is None:
        raise CausalRLError("The algorithm is not trained. Fit it to to_dataset(data, posterior).")
    fair, data = _fair_states(data, posterior, stream(seed, Stream.FAIR_STATES))
    shape = (len(fair.names()),)
    actions = len(data.schema.actions)
    if tuple(algorithm.impl.observation_shape) != shape or algorithm.action_size != actions:
        raise CausalRLError(
            f"The algorithm takes observations of shape {algorithm.observation_shape} and has "
            f"{algorithm.action_size} actions, but the fair state has shape {shape} and there are "
            f"{actions}. Fit it to to_dataset(data, posterior)."
        )
    q_model = QModel(fair, _Choice(copy.deepcopy(algorithm)), None, Convergence(False, ()))
    return _Trained(data.schema, [q_model], _training_range=TrainingRange.of(data))
