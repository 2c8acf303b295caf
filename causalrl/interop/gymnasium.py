"""A model as a Gymnasium environment, and a wrapper that shows fair states.

All of it keeps to one thread. An asynchronous vector environment forks, and in a forked process
torch would wait for ever on the threads that its parent had.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.torch_state import one_thread
from causalrl.api.posterior import Posterior, default_horizon, fit_of, population
from causalrl.data import Trajectories
from causalrl.engine.actions import sample_actions
from causalrl.engine.layers import FreshNoise, Observe
from causalrl.engine.simulation import Population, within_stages
from causalrl.engine.step import from_decision, to_decision
from causalrl.errors import CausalRLError, DataError, listing
from causalrl.interop._extras import extra
from causalrl.policies.fair_states import FairStates
from causalrl.policies.protocol import actions_of
from causalrl.policies.replay import factual
from causalrl.policies.runner import PolicyRunner
from causalrl.policies.visit import Arrays, Memory, Visit, shown_columns

with extra("gymnasium"):
    import gymnasium as gym
    from gymnasium import spaces

__all__ = ["Environment", "FairObservations"]

Record = dict[str, Any]
"""An observation, its `info`, or the options of `reset`."""

_LARGEST = float(np.finfo(np.float32).max)  # Gymnasium warns of a space with no bounds.
_ALTERED = (
    "FairObservations needs an Environment's own observations. Apply it before any wrapper that "
    "changes or delays them, as in DelayObservation(FairObservations(env, posterior), 1)."
)


def _box(size: int) -> spaces.Box:
    """The space of so many numbers."""
    return spaces.Box(-_LARGEST, _LARGEST, (size,), np.float64)


def _numbers(visit: Visit) -> Arrays:
    """A person's time and values as an observation has them, each (1,), and 0 if absent."""
    values = {visit.schema.time: visit.time, **visit.values}
    return {name: np.where(np.isnan(x), 0, x).astype(float) for name, x in values.items()}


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
    else from the training data. Doses are the candidates. An agent maximises, so a reward that is
    a harm is negated.
    """

    @one_thread()
    def __init__(
        self, posterior: Posterior, *, horizon: int | None = None, data: Trajectories | None = None
    ) -> None:
        self._draws = fit_of(posterior, hint="Get one from scm.fit(data) or scm.given(...).").draws
        self.schema = schema = posterior.schema
        self.action_space = spaces.Discrete(len(actions_of(schema)))
        parts: list[tuple[str, gym.Space]] = [(schema.time, _box(1))]
        for name in shown_columns(schema):
            levels = schema.columns[name].levels
            parts.append((name, spaces.Discrete(len(levels)) if levels else _box(1)))
        self.observation_space = spaces.Dict(parts)
        self._draws.model.require_reward("An environment")
        self._like = population(posterior, data)
        if horizon is None:
            horizon = default_horizon(posterior, self._like)
        if not isinstance(horizon, int | np.integer) or horizon < 1:
            raise CausalRLError(f"horizon must be a whole number of at least 1, not {horizon!r}.")
        self.horizon = within_stages(schema, int(horizon))
        self._running = False
        self._episode: list[Visit] = []
        """What really happened to this person, whatever wrappers make of it."""
        starts = self._like.start if self._like else ()
        clock = schema.clock
        # A vector environment gives a whole batch the type of its first value.
        self._fractional = clock.origin is None and (
            clock.irregular or any(np.r_[clock.step, starts] % 1)
        )

    @one_thread()
    def reset(
        self, *, seed: int | None = None, options: Record | None = None
    ) -> tuple[Record, Record]:
        super().reset(seed=seed)
        rng = self.np_random
        count = len(self._draws)
        chosen = (options or {}).get("draw", rng.integers(count))
        if chosen not in range(count):
            raise CausalRLError(f"draw must be from 0 to {count - 1}, not {chosen!r}.")
        self._draw = int(chosen)
        draw = self._draws.take(np.array([self._draw]))
        world = rng.choice(self.schema.worlds, 1, p=draw.shares[0])
        person = Population.like(draw.model, self._like, world, 1, rng)
        self._worlds = person.worlds(draw, others=False)
        self._running = True
        self._episode = []
        return self._next_visit()

    @one_thread()
    def step(self, action: Any) -> tuple[Record, float, bool, bool, Record]:
        if not self._running:
            raise gym.error.ResetNeeded("No episode is under way. Call reset() first.")
        worlds = self._worlds
        schema = self.schema
        if not self.action_space.contains(action):
            raise CausalRLError(
                f"An action is a whole number from 0 to {len(schema.actions) - 1}, a position in "
                f"{schema.actions}, not {action!r}."
            )
        if (
            schema.allowed
            and schema.decides_at(worlds.step)
            and not self._episode[-1].choices[0, action]
        ):
            raise CausalRLError(
                f"The action {schema.actions[action]!r} is not allowed here. Choose among those "
                "that info['action_mask'] marks."
            )
        taken = Observe({str(schema.action): factual(schema.action_column.values[action])})
        from_decision(worlds, [taken, FreshNoise(self.np_random)])
        reward = worlds.real(schema.reward)
        ending = worlds.real(schema.terminal)
        observation, info = self._next_visit()
        if schema.reward_is_state:
            reward = worlds.real(schema.reward)
        terminated = ending.item() > 0
        truncated = not terminated and worlds.step == self.horizon
        self._running = not (terminated or truncated)
        return (
            observation,
            schema.sign * (reward + schema.ending_value(ending)).item(),
            terminated,
            truncated,
            info,
        )

    def _next_visit(self) -> tuple[Record, Record]:
        """Simulate the person up to their next decision, and return its observation and `info`."""
        schema = self.schema
        to_decision(self._worlds, [FreshNoise(self.np_random)])
        visit = PolicyRunner([]).visit(self._worlds, others=False)
        self._episode.append(visit)
        observation: Record = _numbers(visit)
        time = schema.clock.label(visit.time).item()
        row = {schema.time: float(time) if self._fractional else time}
        for name, value in visit.values.items():
            column = schema.columns[name]
            row[name] = column.decode(value).item()
            if column.levels:
                observation[name] = np.int64(observation[name][0])
        info = {"row": row, "draw": self._draw}
        if schema.restricts:
            info["action_mask"] = visit.choices[0].astype(np.int8)
        return observation, info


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
        frozen = fit_of(posterior).frozen
        inner = getattr(env, "unwrapped", None)
        if not isinstance(inner, Environment) or env.observation_space != inner.observation_space:
            raise CausalRLError(_ALTERED)
        gym.Wrapper.__init__(self, env)
        if posterior.schema.action != inner.schema.action:
            raise DataError(f"The posterior's action must be {inner.schema.action!r}.")
        self._inner = inner
        self._fair = FairStates.of(frozen, None, stream(seed, Stream.FAIR_STATES))
        self.names = self._fair.names()
        self.observation_space = _box(len(self.names))
        self._as_shown = as_shown
        self._episode: list[Visit] = []

    def reset(
        self, *, seed: int | None = None, options: Record | None = None
    ) -> tuple[np.ndarray, Record]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._fair_state(observation), info

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, Record]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._fair_state(observation), reward, terminated, truncated, info

    @one_thread()
    def _fair_state(self, observation: Any) -> np.ndarray:
        """The fair state at the person's latest visit, after any that a wrapper skipped."""
        fair = self._fair
        episode = self._inner._episode
        real = _numbers(episode[-1]) if episode else {}
        if not real or not isinstance(observation, Mapping) or real.keys() - observation.keys():
            raise CausalRLError(_ALTERED)
        shown = {name: np.array(observation[name], float).reshape(1) for name in real}
        changed = {x: shown[x] for x in real if not np.allclose(shown[x], real[x], 1e-6, 1e-30)}
        if self._inner.schema.time in changed:
            raise CausalRLError(_ALTERED)
        if changed and not self._as_shown:
            raise CausalRLError(
                f"A wrapper changes {listing(changed)}, so a state that is built from what it "
                "shows would not be fair. Apply FairObservations before any wrapper that changes "
                "observations. If the posterior was fitted to such values, pass as_shown=True."
            )
        if episode is not self._episode:
            self._episode = episode
            self._memory: Memory = None
            self._encoded = 0
            self._uniform = self.np_random.random() if fair.particles > 1 else 0.5
        latest = replace(episode[-1], values=episode[-1].values | changed)
        for visit in [*episode[:-1], latest][self._encoded :]:
            self._sample, self._memory = fair.encode(
                visit.conform(fair.frozen.model.schema), self._memory
            )
        self._encoded = len(episode)
        # One particle is shown. Their average, beside the observed world, would tell which is real.
        sample = self._sample
        even = np.full(fair.particles, 1 / fair.particles)
        weights = even if sample.weights is None else sample.weights[:, 0]
        return sample.features[:, int(sample_actions(weights, np.array(self._uniform))), 0].copy()
