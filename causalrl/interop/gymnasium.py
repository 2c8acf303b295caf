"""A model as a Gymnasium environment, and a wrapper that shows fair states.

All of it keeps to one thread. An asynchronous vector environment forks, and in a forked process
torch would wait for ever on the threads that its parent had.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from causalrl._runtime.parallel import one_thread
from causalrl._runtime.seeds import Stream, stream
from causalrl.api.posterior import Posterior, default_horizon, fit_of, population
from causalrl.data import Schema, Trajectories
from causalrl.data.schema import TIME
from causalrl.engine.layers import FreshNoise, Observe, sample_actions
from causalrl.engine.simulation import Population, within_stages
from causalrl.engine.step import from_decision, to_decision
from causalrl.engine.worlds import Worlds
from causalrl.errors import CausalRLError, DataError, listing
from causalrl.interop._extras import extra
from causalrl.policies.fair_states import FairStates
from causalrl.policies.protocol import actions_of
from causalrl.policies.visit import Memory, Visit

with extra("gymnasium"):
    import gymnasium as gym

__all__ = ["Environment", "FairObservations"]

_LARGEST = float(np.finfo(np.float32).max)  # Gymnasium warns of a space with no bounds.
_ALTERED = (
    "FairObservations needs an Environment's own observations. Apply it before any wrapper that "
    "changes or delays them, as in DelayObservation(FairObservations(env, posterior), 1)."
)


def _box(size: int) -> gym.spaces.Box:
    return gym.spaces.Box(-_LARGEST, _LARGEST, (size,), np.float64)


def _observation_space(schema: Schema) -> gym.spaces.Dict:
    spaces: list[tuple[str, gym.Space]] = [(schema.time, _box(1))]
    for name in (*schema.baseline, *schema.states, *schema.timing):
        levels = schema.columns[name].levels
        spaces.append((name, gym.spaces.Discrete(len(levels)) if levels else _box(1)))
    return gym.spaces.Dict(spaces)


class Environment(gym.Env):
    """Each episode is a new person, under a new draw from the posterior.

    An observation is a dict of the time, attributes, covariates and states. Labels, and actions,
    are level numbers, and a state that is absent at a stage is 0. `info["row"]` has the same values
    with their labels, as `Policy.decide` takes them, and `info["draw"]` is the draw.
    With `allowed=` in the data, `info["action_mask"]` marks the actions that may be taken. At a
    step with no decision it marks the action that stands, and the one given is ignored.
    `reset(options={"draw": k})` chooses it.

    An episode is terminated when the model's terminal node says so, and otherwise truncated after
    `horizon` decisions. Covariates, times of entry and the default horizon come from `data`, or
    else from the training data.
    """

    @one_thread()
    def __init__(
        self, posterior: Posterior, *, horizon: int | None = None, data: Trajectories | None = None
    ) -> None:
        self._draws = fit_of(posterior, hint="Get one from scm.fit(data) or scm.given(...).").draws
        self.schema = posterior.schema
        self.action_space = gym.spaces.Discrete(len(actions_of(self.schema)))
        self.observation_space = _observation_space(self.schema)
        self._draws.model.require_reward("An environment")
        self._like = population(posterior, data)
        if horizon is None:
            horizon = default_horizon(posterior, self._like)
        if not isinstance(horizon, int | np.integer) or horizon < 1:
            raise CausalRLError(f"horizon must be a whole number of at least 1, not {horizon!r}.")
        self.horizon, self._draw = within_stages(self.schema, int(horizon)), 0
        self._running: Worlds | None = None
        self._episode: list[Visit] = []
        """What really happened to this person, whatever wrappers make of it."""
        starts = () if self._like is None else self._like.start
        clock = self.schema.clock
        # A vector environment gives a whole batch the type of its first value.
        self._fractional = clock.origin is None and (
            clock.irregular or bool((np.r_[clock.step, starts] % 1).any())
        )

    @one_thread()
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        rng, count = self.np_random, len(self._draws)
        chosen = (options or {}).get("draw", rng.integers(count))
        if chosen not in range(count):
            raise CausalRLError(f"draw must be from 0 to {count - 1}, not {chosen!r}.")
        self._draw = int(chosen)
        draw = self._draws.take(np.array([self._draw]))
        world = rng.choice(self.schema.worlds, 1, p=draw.shares[0])
        person = Population.like(draw.model, self._like, world, 1, rng)
        self._running = person.worlds(draw, others=False)
        to_decision(self._running, [FreshNoise(rng)])
        self._episode = []
        return self._observe(self._running, np.nan)

    @one_thread()
    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        worlds, schema = self._running, self.schema
        if worlds is None:
            raise gym.error.ResetNeeded("No episode is under way. Call reset() first.")
        if not self.action_space.contains(action):
            raise CausalRLError(
                f"An action is a whole number from 0 to {len(schema.actions) - 1}, a position in "
                f"{schema.actions}, not {action!r}."
            )
        decides = schema.decides_at(worlds.step)
        if schema.allowed and decides and not self._choices(worlds)[action]:
            raise CausalRLError(
                f"The action {schema.actions[action]!r} is not allowed here. Choose among those "
                "that info['action_mask'] marks."
            )
        taken = Observe({str(schema.action): torch.full((1, 1, 1), float(action)).double()})
        from_decision(worlds, [taken, FreshNoise(self.np_random)])
        reward = worlds.real(schema.reward).item()
        ending = worlds.real(schema.terminal)
        terminated = ending.item() > 0
        to_decision(worlds, [FreshNoise(self.np_random)])
        if schema.reward_is_state:
            reward = worlds.real(schema.reward).item()
        truncated = not terminated and worlds.step == self.horizon
        if terminated or truncated:
            self._running = None
        observation, info = self._observe(worlds, float(action))
        return observation, float(reward + schema.worth(ending).item()), terminated, truncated, info

    def _observe(self, worlds: Worlds, action: float) -> tuple[dict[str, Any], dict[str, Any]]:
        schema, time = self.schema, np.array(worlds.real(TIME)[0], float)
        observation: dict[str, Any] = {schema.time: time}
        when = schema.clock.label(time).tolist()[0]
        row = {schema.time: float(when) if self._fractional else when}
        values, previous = {}, np.array([action])
        for name in (*schema.baseline, *schema.states, *schema.timing):
            column, value = schema.columns[name], np.array(worlds.real(name)[0], float)
            observation[name] = np.int64(value[0]) if column.levels else value
            row[name] = column.decode(worlds.real(name, np.nan)[0]).tolist()[0]
            values[name] = value.copy()
        step = len(self._episode)
        self._episode.append(Visit(schema, step, np.zeros(1, int), time.copy(), values, previous))
        mask = {"action_mask": self._choices(worlds).astype(np.int8)} if schema.restricts else {}
        return observation, {"row": row, "draw": self._draw, **mask}

    def _choices(self, worlds: Worlds) -> np.ndarray:
        return self.schema.choices(worlds.known(worlds.own)).ravel()


class FairObservations(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Show an `Environment`'s person by their fair state under `posterior`, which may differ from
    the environment's own model. `names` are the features, as in `posterior.fair_table`.

    Where states leave their noise open, an episode follows one sampled set of worlds. Rewards and
    `info` pass through, so they still belong to the real world.

    It follows what really happened in the `Environment`, so wrappers in between may change, repeat
    or delay actions, skip steps and start new episodes. One that delays observations is refused.
    So is one that changes their values, unless `as_shown` says that the posterior was fitted to
    such values. The fair state is then built from what the wrapper shows.
    In a vector environment, wrap each of the environments.
    """

    @one_thread()
    def __init__(
        self, env: gym.Env, posterior: Posterior, *, seed: int = 0, as_shown: bool = False
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(
            self, posterior=posterior, seed=seed, as_shown=as_shown, _disable_deepcopy=True
        )
        if isinstance(env, gym.vector.VectorEnv):
            raise CausalRLError(
                "FairObservations follows one person at a time. Wrap each environment inside the "
                "vector: SyncVectorEnv([lambda: FairObservations(Environment(...), posterior)] * "
                "n), or make_vec(..., wrappers=[lambda env: FairObservations(env, posterior)])."
            )
        frozen, inner = fit_of(posterior).frozen, getattr(env, "unwrapped", None)
        if not isinstance(inner, Environment) or env.observation_space != inner.observation_space:
            raise CausalRLError(_ALTERED)
        gym.Wrapper.__init__(self, env)
        self._inner, schema = inner, posterior.schema
        if schema.action != inner.schema.action:
            raise DataError(f"The posterior's action must be {inner.schema.action!r}.")
        # Data only lend their shares to unrecorded actions, and an episode has none.
        empty = np.zeros((0, 1))
        nobody = Trajectories(schema, empty[:, 0], empty[:, 0], empty, {str(schema.action): empty})
        self._fair = FairStates.of(frozen, nobody, stream(seed, Stream.FAIR_STATES))
        self.names = self._fair.names()
        self.observation_space = _box(len(self.names))
        self._memory: Memory = None
        self._episode: list[Visit] = []
        self._count = 0
        self._pick = 0.5
        self._takes_changes = as_shown

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._fair_state(observation), info

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._fair_state(observation), reward, terminated, truncated, info

    @one_thread()
    def _fair_state(self, observation: Any) -> np.ndarray:
        episode = self._inner._episode
        latest = self._as_shown(observation, episode[-1] if episode else None)
        if episode is not self._episode:
            self._episode, self._memory, self._count = episode, None, 0
            if self._fair.particles > 1:
                self._pick = self.np_random.random()
        for visit in [*episode[:-1], latest][self._count :]:
            self._sample, self._memory = self._fair.encode(
                replace(visit, shared={}).conform(self._fair.frozen.model.schema), self._memory
            )
            self._count += 1
        sample = self._sample
        # An average of sampled worlds, beside the observed one, would show which is real.
        even = np.full(self._fair.particles, 1 / self._fair.particles)
        weights = even if sample.weights is None else sample.weights[:, 0]
        return sample.features[:, int(sample_actions(weights, np.array(self._pick))), 0].copy()

    def _as_shown(self, observation: Any, visit: Visit | None) -> Visit:
        """The latest visit, with the values that a wrapper in between may have changed."""
        real = {} if visit is None else {visit.schema.time: visit.time, **visit.values}
        if visit is None or not isinstance(observation, Mapping) or set(real) - set(observation):
            raise CausalRLError(_ALTERED)
        shown = {name: np.array(observation[name], float).reshape(1) for name in real}
        changed = [x for x in real if not np.allclose(shown[x], real[x], 1e-6, 1e-30, True)]
        if visit.schema.time in changed:
            raise CausalRLError(_ALTERED)
        if changed and not self._takes_changes:
            raise CausalRLError(
                f"A wrapper changes {listing(changed)}, so a state that is built from what it "
                "shows would not be fair. Apply FairObservations before any wrapper that changes "
                "observations. If the posterior was fitted to such values, pass as_shown=True."
            )
        return replace(visit, values={**visit.values, **{name: shown[name] for name in changed}})
