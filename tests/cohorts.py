"""Cohorts from known processes, written in NumPy so that they share no code with the package."""

import numpy as np
import pandas as pd

import causalrl

ROLES = {
    "id": "id",
    "time": "time",
    "sensitive": "group",
    "states": "state",
    "action": "action",
    "reward": "reward",
}


def table(group, **columns):
    """A long table from (person, step) arrays. Shorter ones leave the last row blank."""
    people, steps = len(group), max(x.shape[1] for x in columns.values())
    frame = pd.DataFrame(
        {
            "id": np.repeat(np.arange(people), steps),
            "time": np.tile(np.arange(steps), people),
            "group": np.repeat(group, steps),
        }
    )
    for name, x in columns.items():
        frame[name] = np.pad(
            x * 1.0, ((0, 0), (0, steps - x.shape[1])), constant_values=np.nan
        ).ravel()
    return frame


def load(frame, **changes):
    return causalrl.Trajectories.from_frame(frame, **(ROLES | changes))


def fitted(data, seed=0, **options):
    return causalrl.SCM.default(data, **options).fit(data, seed=seed, draws=80, progress=False)


def worlds(first, step, people, seed, horizon=5):
    """Groups, random actions, and each world's states, (world, person, step), with shared noise."""
    rng = np.random.default_rng(seed)
    group, action = rng.integers(2, size=people), rng.integers(2, size=(people, horizon))
    noise, both = rng.normal(size=(horizon + 1, people)), np.arange(2)[:, None]
    states = [first(both, noise[0])]
    for t in range(horizon):
        states.append(step(both, states[-1], action[:, t], noise[t + 1], t + 1))
    return group, action, np.stack(states, -1) * 1.0


def observed(group, action, states, seed=0):
    """The real world's table, with a reward that favours acting on high states."""
    real = states[group, np.arange(len(group))]
    centred = (real[:, :-1] - real.mean()) / real.std()
    reward = centred * (2 * action - 1) + np.random.default_rng([seed, 1]).normal(size=action.shape)
    return table(group, state=real, action=action, reward=reward)


def above(cut):
    return causalrl.Rule(lambda now: (now.state > cut).astype(int))


# A small decision problem: the chance of state 1 next, and the reward, by (state, action).
RISE = np.array([[0.1, 0.8], [0.5, 0.9]])
GAIN = np.array([[0.3, 0.0], [2.0, 1.0]])


def small_problem(people, seed, treated=(0.5, 0.5), horizon=6):
    """`treated` is the logging policy's chance of action 1 in each state."""
    rng = np.random.default_rng(seed)
    state, action = np.zeros((people, horizon + 1), int), np.zeros((people, horizon), int)
    state[:, 0] = rng.random(people) < 0.3
    for t in range(horizon):
        action[:, t] = rng.random(people) < np.array(treated)[state[:, t]]
        state[:, t + 1] = rng.random(people) < RISE[state[:, t], action[:, t]]
    reward = GAIN[state[:, :-1], action] + rng.normal(0, 0.3, action.shape)
    return table(rng.integers(2, size=people), state=state, action=action, reward=reward)


def small_q(horizon, policy=None, gamma=0.9):
    """Dynamic programming: Q of the best policy, or of one that maps states to actions."""
    q = np.zeros((2, 2))
    for _ in range(horizon):
        worth = q.max(1) if policy is None else q[[0, 1], policy]
        q = GAIN + gamma * (worth[0] + RISE * (worth[1] - worth[0]))
    return q


def small_value(policy, horizon=6):
    return small_q(horizon, policy)[[0, 1], policy] @ [0.7, 0.3]


def chain(shocks, keep=0.5):
    """An autoregression along the last axis."""
    x = shocks * 1.0
    for t in range(1, x.shape[-1]):
        x[..., t] += keep * x[..., t - 1]
    return x


def coins(people, steps, seed=0):
    """A generator, alternating groups, random actions, and two arrays of standard normal noise."""
    rng = np.random.default_rng(seed)
    action = rng.integers(2, size=(people, steps))
    return rng, np.arange(people) % 2, action, *rng.normal(size=(2, people, steps))


def holds(estimate, truth, level=0.99):
    lower, upper = estimate.interval(level)
    return lower <= truth <= upper


def value_of(policy, posterior, data, **options):
    return causalrl.audit(policy, posterior, data, **({"effort": 0.1} | options)).value


def always(action):
    return causalrl.Rule(lambda now: action)


def chances(policy, frame, action):
    return policy.action_probabilities(frame)[action].to_numpy()


def reloaded(thing, folder):
    thing.save(folder / "saved")
    return causalrl.load(folder / "saved")
