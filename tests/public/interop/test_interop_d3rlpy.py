"""Fair trajectories into d3rlpy, and its algorithms back as policies."""

import json

import cloudpickle
import d3rlpy
import networkx as nx
import numpy as np
import pyro.distributions as dist
import pytest

import causalrl
from causalrl.interop.d3rlpy import to_dataset, to_policy


def transitions(dataset):
    return [dataset.transition_picker(*dataset.buffer[k]) for k in range(dataset.transition_count)]


def test_every_decision_is_a_transition_of_the_true_worlds():
    truth = causalrl.process()
    data, worlds = truth.simulate_worlds(30, horizon=3)
    states = np.stack([world.values["state"] for world in worlds.values()], -1)
    rewards = np.mean([world.rewards[:, :3] for world in worlds.values()], 0)
    found = transitions(to_dataset(data, truth))
    for field, expected in {
        "observation": states[:, :-1],
        "next_observation": states[:, 1:],
        "action": data.values["action"][:, :3],
        "reward": rewards,
        "terminal": np.zeros(90),
    }.items():
        np.testing.assert_allclose(
            np.ravel([getattr(x, field) for x in found]), expected.ravel(), atol=1e-5
        )


@pytest.mark.parametrize("last_states", [True, False])
def test_deaths_terminate_and_dropouts_time_out(last_states):
    graph = nx.DiGraph([("group", "x"), ("action", "reward"), ("action", "died")])
    scm = causalrl.SCM(graph, sensitive="group", action="action", reward="reward", terminal="died")
    for attach in (scm.mechanism, scm.initial):
        attach(lambda group: dist.Normal(group.double(), 1.0), node="x")
    scm.mechanism(lambda action: 1 + action.double(), node="reward")
    scm.mechanism(lambda action: dist.Bernoulli(0.1 + 0.3 * action.double()), node="died")
    truth = scm.given(levels={"group": [0, 1], "action": [0, 1]})
    frame = truth.simulate(100, horizon=4).to_frame()
    frame = frame[(frame.time < 2) | (frame.id % 3 > 0)]
    frame = frame if last_states else frame.dropna(subset="action")
    roles = {"sensitive": "group", "states": "x", "action": "action", "reward": "reward"}
    data = causalrl.Trajectories.from_frame(frame, id="id", time="time", terminal="died", **roles)
    decisions, found = frame.dropna(subset="action"), transitions(to_dataset(data, truth))
    copies = len(found) // len(decisions)
    assert [x.terminal for x in found] == decisions.died.astype(float).tolist() * copies
    assert [x.reward[0] for x in found] == (1 + decisions.action).tolist() * copies
    going_on = np.array([x.next_observation for x in found if not x.terminal])
    np.testing.assert_allclose(going_on[:, 1] - going_on[:, 0], 1, atol=1e-5)


def test_cql_is_fair_good_and_can_be_served(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = causalrl.process()
    data = truth.simulate(300)
    posterior = causalrl.SCM.default(data).fit(data, progress=False)
    d3rlpy.seed(0)
    cql = d3rlpy.algos.DiscreteCQLConfig(
        gamma=0.9,
        alpha=0.1,
        learning_rate=3e-3,
        batch_size=64,
        target_update_interval=40,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([32]),
    ).create()
    with pytest.raises(causalrl.CausalRLError, match="not trained"):
        to_policy(cql, data, posterior)
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    dataset = to_dataset(data, posterior)
    cql.fit(dataset, n_steps=400, n_steps_per_epoch=400, **quiet)
    policy = to_policy(cql, data, posterior)
    assert "DiscreteCQL" in repr(policy) and not list(tmp_path.iterdir())
    result = causalrl.audit(policy, truth, data, effort=0.3, progress=False)
    assert result.deployed_unfairness.mean < 0.08 and result.value.mean > 2.4

    states = np.concatenate([episode.observations for episode in dataset.episodes])
    chosen = policy.action_probabilities(data)[1].to_numpy()
    np.testing.assert_array_equal(chosen, cql.predict(states))
    memory = action = None
    for row, expected in zip(data.take(0).to_frame().to_dict("records"), chosen, strict=False):
        decision = policy.decide(row, memory, previous_action=action)
        memory, action = json.loads(json.dumps(decision.memory)), row["action"]
        assert decision.action == expected

    cql.impl.q_function.requires_grad_(False)
    for weight in cql.impl.q_function.parameters():
        weight.zero_()
    for same in (policy, cloudpickle.loads(cloudpickle.dumps(policy))):
        np.testing.assert_array_equal(same.action_probabilities(data)[1], chosen)


def test_other_algorithms_are_refused():
    truth = causalrl.process()
    data, dqn = truth.simulate(20), d3rlpy.algos.DQNConfig().create()
    dqn.create_impl((1,), 2)
    with pytest.raises(causalrl.CausalRLError, match=r"fair state has shape \(2,\)"):
        to_policy(dqn, data, truth)
    with pytest.raises(causalrl.CausalRLError, match="discrete actions"):
        to_policy(d3rlpy.algos.CQLConfig().create(), data, truth)
