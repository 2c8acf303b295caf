"""PyCFRL's tables, arrays and agents, against the real library."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import causalrl
from causalrl.interop.pycfrl import to_policy

pycfrl = pytest.importorskip("pycfrl", reason="pip install --no-deps pycfrl==0.3.2")
TRUTH = causalrl.process()
DATA, WORLDS = TRUTH.simulate_worlds(200, horizon=4)


def test_tables_and_arrays_go_both_ways(tmp_path):
    rng = np.random.default_rng(0)
    arrays = (
        rng.integers(2, size=(80, 2)),
        rng.normal(size=(80, 4, 2)),
        rng.integers(3, size=(80, 3)),
        rng.normal(size=(80, 3)),
    )
    pycfrl.reader.export_trajectory_to_csv(tmp_path / "in.csv", *arrays, np.arange(80), index=False)
    zs, states = ["z1", "z2"], ["state1", "state2"]
    roles = {"sensitive": zs, "states": states, "action": "action", "reward": "reward"}
    data = causalrl.read(tmp_path / "in.csv", id="ID", time="timestamp", layout="outcome", **roles)
    data.to_csv(tmp_path / "out.csv")
    names = zs, states, "action", "reward"
    table = causalrl.Trajectories.from_arrays(*arrays).to_frame("outcome")
    for found in (
        data.to_arrays(),
        pycfrl.reader.read_trajectory_from_csv(tmp_path / "out.csv", *names, "ID", 3)[:4],
        pycfrl.reader.read_trajectory_from_dataframe(table, *names, "id", 3)[:4],
    ):
        for ours, theirs in zip(found, arrays, strict=True):
            np.testing.assert_allclose(np.asarray(ours, float), theirs)


def acted(agent, data):
    """The agent's actions, (person, step), when it is called as PyCFRL calls it."""
    z, x, a, _ = data.to_arrays()
    steps = [agent.act(z, x[:, 0])]
    steps += [agent.act(z, x[:, t], x[:, t - 1], a[:, t - 1].astype(int)) for t in range(1, 4)]
    return np.stack(steps, 1)


@pytest.fixture(scope="module")
def agent():
    z, x, a, r = DATA.to_arrays()
    threads = torch.get_num_threads()
    np.random.seed(0)  # noqa: NPY002
    torch.manual_seed(0)
    preprocessor = pycfrl.preprocessor.SequentialPreprocessor(
        [[0], [1]], 2, cross_folds=2, hidden_dims=[8], epochs=15, is_loss_monitored=False
    )
    fair, rewards = preprocessor.train_preprocessor(z, x, a, r)
    agent = pycfrl.agents.FQI(
        2, "nn", [8], preprocessor, epochs=30, is_loss_monitored=False, is_q_monitored=False
    )
    agent.train(z, fair, a, rewards, max_iter=2, preprocess=False)
    torch.set_num_threads(threads)
    return agent


class Relay:
    """An agent of an unknown class, with a buffer somewhere inside."""

    def __init__(self, inner):
        self.inner = inner

    def act(self, z, xt, xtm1=None, atm1=None):
        return self.inner.act(z, xt, xtm1, atm1)


@pytest.mark.parametrize("wrap", [lambda agent: agent, Relay])
def test_a_buffered_agent_is_audited_and_served_as_it_really_acts(agent, wrap):
    policy, expected = to_policy(wrap(agent), DATA), acted(agent, DATA)
    true = np.mean(acted(agent, WORLDS[0]) != acted(agent, WORLDS[1]))
    assert true > 0.01
    result = causalrl.audit(policy, TRUTH, DATA, effort=0.1, progress=False)
    assert result.unfairness.mean == pytest.approx(true)

    # People leave at different steps, so the rows of the buffer must follow them.
    frame = DATA.to_frame().query("time <= id % 4")
    found = policy.action_probabilities(frame)[1]
    np.testing.assert_array_equal(found, expected[frame.id, frame.time])
    served = {}
    for row in DATA.to_frame().query("id < 5 and time < 4").sort_values("time").to_dict("records"):
        memory, action = served.get(row["id"], (None, None))
        decision = policy.decide(row, memory, previous_action=action)
        served[row["id"]] = json.loads(json.dumps(decision.memory)), row["action"]
        assert decision.action == expected[row["id"], row["time"]]


def test_the_interval_of_a_fitted_model_covers_the_truth(agent):
    true = np.mean(acted(agent, WORLDS[0]) != acted(agent, WORLDS[1]))
    posterior = causalrl.SCM.default(DATA).fit(DATA, progress=False)
    result = causalrl.audit(to_policy(agent, DATA), posterior, DATA, effort=0.1, progress=False)
    lower, upper = result.unfairness.interval(0.98)
    assert lower <= true <= upper


class Agent:
    def __init__(self, choose):
        self.choose = choose

    def act(self, z, xt, xtm1=None, atm1=None, uat=None, **kwargs):
        return self.choose(0.2 + 0.6 * z[:, 0], uat)


@pytest.mark.parametrize("choose", [lambda p, u: (u < p) * 1, lambda p, u: np.c_[1 - p, p]])
def test_a_random_agent_gives_its_probabilities(choose):
    found = to_policy(Agent(choose), DATA).action_probabilities(DATA)[1]
    np.testing.assert_allclose(found, 0.2 + 0.6 * DATA.to_frame().group)


def test_labels_reach_the_agent_as_in_the_arrays():
    frame = DATA.to_frame()
    frame["group"], frame["action"] = frame.group.map({0: "a", 1: "b"}), frame.action * 5 + 5
    frame["action"] = pd.Categorical(frame.action, [10, 5])
    roles = {"sensitive": "group", "states": "state", "action": "action", "reward": "reward"}
    data = causalrl.Trajectories.from_frame(frame, id="id", time="time", **roles)
    for choose in (lambda p, u: np.where(p > 0.5, 10, 5), lambda p, u: np.c_[p < 0.5, p > 0.5]):
        found = to_policy(Agent(choose), data).action_probabilities(frame)
        np.testing.assert_array_equal(found[10], frame.group == "b")


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (object(), "needs a method act"),
        (pycfrl.agents.FQI(2, "nn"), "not trained"),
        (Agent(lambda p, u: np.full(len(p), 7)), "one of the actions"),
        (Agent(lambda p, u: np.c_[p, p]), "sum to 1"),
        (Agent(lambda p, u: np.random.default_rng().binomial(1, p)), "same histories differently"),
    ],
)
def test_unusable_agents_are_refused(agent, message):
    with pytest.raises(causalrl.CausalRLError, match=message):
        to_policy(agent, DATA)


def test_a_gap_is_refused_rather_than_read_as_action_zero(agent):
    with pytest.raises(causalrl.DataError, match="'state' is missing"):
        to_policy(agent, DATA).decide({"time": 0, "group": 0, "state": None})
