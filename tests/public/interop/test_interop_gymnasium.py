"""Models as Gymnasium environments."""

import importlib
import subprocess
import sys
import warnings

import gymnasium as gym
import networkx as nx
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from gymnasium import wrappers
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import FlattenObservation

import causalrl
from causalrl.interop.gymnasium import Environment, FairObservations


@pytest.fixture(scope="module")
def fitted():
    data = causalrl.process().simulate(200, horizon=4)
    return data, causalrl.SCM.default(data).fit(data, progress=False)


def clinic():
    """A labelled state that is likelier high in group b. Stopping ends it; waiting earns 1."""
    graph = nx.DiGraph([("race", "risk"), ("care", "gain"), ("care", "over")])
    scm = causalrl.SCM(graph, sensitive="race", action="care", reward="gain", terminal="over")
    scm.mechanism(lambda race: dist.Bernoulli(0.2 + 0.6 * race.double()), node="risk")
    scm.initial(lambda race: dist.Bernoulli(0.2 + 0.6 * race.double()), node="risk")
    scm.mechanism(lambda care: 1 - care.double(), node="gain")
    scm.mechanism(lambda care: dist.Bernoulli(care.double()), node="over")
    levels = {"race": ["a", "b"], "care": ["wait", "stop"], "risk": ["low", "high"]}
    return scm.given(levels=levels, shares=[0.25, 0.75])


def test_passes_the_checker_without_warnings(fitted):
    for posterior in (fitted[1], causalrl.process("root"), clinic()):
        for env in (Environment(posterior), FairObservations(Environment(posterior), posterior)):
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                warnings.filterwarnings("ignore", ".*different from the unwrapped version")
                check_env(env, skip_render_check=True)


def test_steps_follow_the_equations():
    env, shocks = Environment(causalrl.process("root"), horizon=150), []
    now, _ = env.reset(seed=0)
    for step in range(150):
        z, s, a = now["group"], now["state"][0], step % 2 - 0.5
        g = np.sign(s) * np.sqrt(abs(s))
        now, reward, *_ = env.step(step % 2)
        assert reward == pytest.approx(
            0.1 + 0.3 * (g + a) + 0.6 * g * a + z * (0.4 - g - 1.6 * a + 0.5 * g * a)
        )
        common = -1 + 0.5 * g - 0.8 * a + 0.6 * g * a
        shocks.append(now["state"][0] - common - z * (0.8 + 0.6 * g - 0.8 * a + 0.8 * g * a))
    assert np.mean(shocks) == pytest.approx(0, abs=0.25)
    assert np.std(shocks) == pytest.approx(1, abs=0.2)


def test_termination_is_not_truncation():
    env = Environment(clinic(), horizon=2)
    for actions, ends in (([0, 0], (False, True)), ([1], (True, False)), ([0, 1], (True, False))):
        env.reset()
        *earlier, last = (env.step(action)[1:4] for action in actions)
        assert all(turn == (1.0, False, False) for turn in earlier)
        assert last == (1 - actions[-1], *ends)
        with pytest.raises(ResetNeeded):
            env.step(0)
    env.reset(seed=0)
    with pytest.raises(causalrl.CausalRLError, match="from 0 to 1"):
        env.step(2)
    races = [env.reset()[1]["row"]["race"] for _ in range(300)]
    assert races.count("b") / 300 == pytest.approx(0.75, abs=0.08)


def test_a_reward_that_is_a_state_is_the_next_state():
    graph = nx.DiGraph([("group", "wage"), ("wage_prev", "wage"), ("raise_prev", "wage")])
    scm = causalrl.SCM(graph, sensitive="group", action="raise", reward="wage")
    scm.initial(lambda group: dist.Normal(group.double(), 1.0), node="wage")
    scm.mechanism(lambda group, wage_prev, raise_prev: wage_prev + raise_prev, node="wage")
    env = Environment(scm.given(levels={"group": [0, 1], "raise": [0, 1]}))
    before, _ = env.reset(seed=0)
    after, reward, *_ = env.step(1)
    assert reward == after["wage"][0] == pytest.approx(before["wage"][0] + 1)


def test_each_episode_has_its_own_draw_and_no_global_seed_moves(fitted):
    env, state = Environment(fitted[1]), torch.get_rng_state()
    env.reset(seed=0)
    assert len({env.reset()[1]["draw"] for _ in range(20)}) > 15
    draws = [env.reset(seed=1, options={"draw": k}) for k in (3, 3, 4)]
    assert [info["draw"] for _, info in draws] == [3, 3, 4]
    assert draws[0][0]["state"] == draws[1][0]["state"] != draws[2][0]["state"]
    assert env.step(0)[4]["draw"] == 4 and torch.equal(state, torch.get_rng_state())


def test_fair_observations_are_the_batch_fair_states(fitted):
    data, posterior = fitted
    env, rows, seen = FairObservations(Environment(causalrl.process()), posterior), [], []
    policy = causalrl.fqi(data, posterior)
    for person in range(8):
        (state, info), memory, action = env.reset(seed=person), None, None
        for _ in range(4):
            decision = policy.decide(info["row"], memory, previous_action=action)
            memory, action, row = decision.memory, decision.action, info["row"]
            seen.append(state)
            state, reward, _, _, info = env.step(action)
            rows.append(row | {"id": person, "action": action, "reward": reward})
    roles = {"sensitive": "group", "states": "state", "action": "action", "reward": "reward"}
    with warnings.catch_warnings(action="ignore"):  # The cohort is tiny.
        run = causalrl.Trajectories.from_frame(pd.DataFrame(rows), id="id", time="time", **roles)
    np.testing.assert_allclose(seen, posterior.fair_table(run)[env.names], atol=1e-9)


def test_a_discrete_fair_state_is_a_sample_of_whole_worlds():
    env = FairObservations(Environment(clinic()), clinic())
    states = np.array([env.reset(seed=seed)[0] for seed in range(300)])
    assert set(states.ravel()) == {0, 1}
    np.testing.assert_allclose(states.mean(0), [0.2, 0.8], atol=0.08)
    with pytest.raises(causalrl.CausalRLError, match="before any wrapper"):
        FairObservations(FlattenObservation(Environment(clinic())), clinic())


@pytest.mark.parametrize("name", ["gymnasium", "d3rlpy"])
def test_a_missing_extra_says_how_to_install_it(monkeypatch, name):
    for module in [name, *(m for m in sys.modules if m.startswith(f"{name}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"causalrl.interop.{name}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install 'causalrl-scm\[{name}\]'"):
        importlib.import_module(f"causalrl.interop.{name}")


def bare(posterior, horizon=6):
    return FairObservations(Environment(causalrl.process(), horizon=horizon), posterior)


class Tally(gym.Wrapper):
    """Lists the actions that reach the environment."""

    def reset(self, **options):
        self.taken = []
        return super().reset(**options)

    def step(self, action):
        self.taken.append(action)
        return super().step(action)


class Twice(gym.Wrapper):
    def step(self, action):
        super().step(action)
        return super().step(1 - action)


class Late(gym.Wrapper):
    def reset(self, **options):
        super().reset(**options)
        return self.env.step(1)[::4]


def sticky(env):
    class Sticky(wrappers.StickyAction):
        np_random = np.random.default_rng(0)  # Its own, so the person's noise stays the same.

    return Sticky(env, 0.7)


@pytest.mark.parametrize(
    "wrap",
    [lambda env: wrappers.TransformAction(env, lambda a: 1 - a, None), sticky, Twice, Late],
)
def test_the_fair_state_follows_the_actions_that_were_really_taken(fitted, wrap):
    tally, plain = Tally(Environment(causalrl.process(), horizon=9)), bare(fitted[1], 9)
    env, asked = FairObservations(wrap(tally), fitted[1]), [0, 1, 0, 1]
    env.reset(seed=3)
    plain.reset(seed=3)
    found = [env.step(action)[0] for action in asked][-1]
    assert tally.taken != asked
    np.testing.assert_array_equal(found, [plain.step(action)[0] for action in tally.taken][-1])


def episodes(env, seed, count=3):
    """The states of so many episodes, reset by hand, under the action 1."""
    states = []
    for k in range(count):
        states.append(env.reset(seed=None if k else seed)[0])
        states += [env.step(1)[0] for _ in range(2)]
    return np.array(states)


def test_an_automatic_reset_starts_a_new_memory(fitted):
    for truth, model in (causalrl.process(), fitted[1]), (causalrl.process("root"),) * 2:
        inner = wrappers.Autoreset(wrappers.TimeLimit(Environment(truth), 2))
        env = FairObservations(inner, model)
        found = [env.reset(seed=0)[0], *(env.step(1)[0] for _ in range(8))]
        expected = episodes(FairObservations(Environment(truth, horizon=2), model), 0)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("mode", list(getattr(gym.vector, "AutoresetMode", [None])))
def test_each_person_in_a_vector_has_their_own_memory(fitted, mode):
    spec = gym.envs.registration.EnvSpec(
        "Ward-v0", lambda: Environment(causalrl.process(), horizon=2)
    )
    envs = gym.make_vec(
        spec,
        2,
        "sync",
        vector_kwargs={"autoreset_mode": mode} if mode else {},
        wrappers=[lambda env: FairObservations(env, fitted[1])],
    )
    found, name = [envs.reset(seed=5)[0]], getattr(mode, "name", "NEXT_STEP")
    while len(found) < 9:
        states, _, _, over, info = envs.step(np.ones(2, int))
        if over.all() and name == "SAME_STEP":
            found.append(np.stack(info["final_obs"]))
        found.append(states)
        if over.all() and name == "DISABLED":
            found.append(envs.reset(options={"reset_mask": over})[0])
    with pytest.raises(causalrl.CausalRLError, match="Wrap each environment"):
        FairObservations(envs, fitted[1])
    envs.close()
    for k in range(2):
        np.testing.assert_array_equal(np.array(found)[:9, k], episodes(bare(fitted[1], 2), 5 + k))


FORKED = """
import causalrl, numpy as np, torch
from causalrl.interop.gymnasium import Environment, FairObservations
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

torch.set_num_threads(2)
torch.rand(10**6).logit()  # Starts the threads that a forked process lacks.
make = lambda: FairObservations(Environment(causalrl.process(), horizon=2), causalrl.load("fit"))
found = []
for envs in AsyncVectorEnv([make] * 2, context="fork"), SyncVectorEnv([make] * 2):
    found.append([envs.reset(seed=5)[0], *(envs.step(np.ones(2, int))[0] for _ in range(8))])
    envs.close()
np.testing.assert_array_equal(*found)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Gymnasium forks on Linux alone")
def test_forked_environments_do_as_those_in_one_process(fitted, tmp_path):
    fitted[1].save(tmp_path / "fit")
    subprocess.run(["timeout", "120", sys.executable, "-c", FORKED], cwd=tmp_path, check=True)


def doubled_in_place(observation):
    observation["state"] *= 2
    return observation


def test_delayed_observations_are_refused(fitted):
    env = FairObservations(wrappers.DelayObservation(Environment(causalrl.process()), 1), fitted[1])
    with pytest.raises(causalrl.CausalRLError, match="before any wrapper"):
        env.reset(seed=0)
    env = FairObservations(env.env, fitted[1], as_shown=True)
    env.reset(seed=0)
    with pytest.raises(causalrl.CausalRLError, match="before any wrapper"):
        env.step(0)


def test_changed_observations_are_refused_unless_the_posterior_expects_them(fitted):
    inner = wrappers.TransformObservation(Environment(causalrl.process()), doubled_in_place, None)
    with pytest.raises(causalrl.CausalRLError, match=r"A wrapper changes 'state'.*as_shown=True"):
        FairObservations(inner, fitted[1]).reset(seed=0)
    state, info = FairObservations(inner, fitted[1], as_shown=True).reset(seed=0)
    assert state[info["row"]["group"]] == 2 * info["row"]["state"]
    fair = FairObservations(Environment(causalrl.process()), fitted[1])
    state, info = wrappers.TransformObservation(fair, lambda x: 2 * x, None).reset(seed=0)
    assert state[info["row"]["group"]] == 2 * info["row"]["state"]


def test_a_vector_keeps_the_fractions_of_its_rows_times():
    frame = causalrl.process().simulate(60, horizon=2).to_frame()
    frame["time"] += frame["id"] % 2 / 2
    roles = {"sensitive": "group", "states": "state", "action": "action", "reward": "reward"}
    data = causalrl.Trajectories.from_frame(frame, id="id", time="time", **roles)
    posterior = causalrl.SCM.default(data).prior(data, draws=2)
    envs = gym.vector.SyncVectorEnv([lambda: Environment(posterior)] * 6)
    for seed in 0, 10, 20:
        observations, infos = envs.reset(seed=seed)
        np.testing.assert_array_equal(infos["row"]["time"], observations["time"][:, 0])
