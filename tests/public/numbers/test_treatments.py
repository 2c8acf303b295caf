"""Treatments that are given together, and labels that are numbers."""

import networkx as nx
import numpy as np
import pyro.distributions as dist
import pytest
import torch
from cohorts import fitted, load, table

import causalrl

QUICK = {"effort": 0.1, "progress": False}


def pairs(people=600, both=0.25):
    """One drug suits a high state, and the other a low one. `both` is the share who get the two."""
    rng = np.random.default_rng(0)
    state, noise = rng.normal(size=(2, people, 3))
    pair = rng.choice(4, state.shape, p=[*[(1 - both) / 3] * 3, both])
    a, b = pair // 2, pair % 2
    reward = (a - b) * state + 0.3 * (a + b) * (both < 0.1) + noise
    return table(np.arange(people) % 2, state=state, a=a, b=b, reward=reward)


def test_the_policy_picks_the_pair_and_serves_it(tmp_path):
    frame = pairs()
    data = load(frame, action=["a", "b"])
    posterior = fitted(data)
    causalrl.fqi(data, posterior, **QUICK).save(tmp_path / "pair.policy")
    policy = causalrl.load(tmp_path / "pair.policy")
    chances = policy.action_probabilities(frame)
    assert np.where(frame.state > 0, chances[1, 0], chances[0, 1]).mean() > 0.9
    visit = {"id": 0, "time": 0, "group": 0, "state": 1.5}
    assert policy.decide(visit, first_visit=True).action == (1, 0)
    result = causalrl.audit(policy, posterior, data, gamma=0, **QUICK)
    assert result.value.mean == pytest.approx(np.sqrt(2 / np.pi), abs=0.12)


def test_a_rare_pair_is_known_from_its_parts():
    data = load(pairs(both=0.004), action=["a", "b"])
    rule = causalrl.Rule(lambda now: [(1, 1)] * len(now))
    value = causalrl.audit(rule, fitted(data), data, gamma=0, **QUICK).value
    assert value.mean == pytest.approx(0.6, abs=0.25)
    assert value.draws.std() < 1 / np.sqrt(7)  # What its own seven rows could tell.


def test_the_treatments_share_their_stages():
    frame = pairs(60)
    frame.loc[frame.time == 1, ["a", "b"]] = np.nan
    data = load(frame, action=["a", "b"], stages={"a": [0, 2]})
    assert data.decided[0, :3].tolist() == [True, False, True]
    with pytest.raises(causalrl.DataError, match="decided together"):
        load(frame, action=["a", "b"], stages={"a": [0, 2], "b": "all"})


def test_a_blank_beside_a_recorded_treatment_is_refused():
    frame = pairs(60)
    frame.loc[4, "b"] = np.nan
    with pytest.raises(causalrl.DataError, match=r"person 1.*not given"):
        load(frame, action=["a", "b"])
    frame.loc[4, "a"] = np.nan
    assert np.isnan(load(frame, action=["a", "b"]).taken[1, 1])


def written(mechanism, doses=(0, 25, 50, 200), **roles):
    """The posterior of a reward that is a fortieth of the dose, under this mechanism."""
    rng = np.random.default_rng(0)
    dose = rng.choice(doses, (100, 1))
    state, noise = rng.normal(size=(2, 100, 1))
    frame = table(np.arange(100) % 2, state=state, action=dose, reward=dose / 40 + noise)
    graph = nx.DiGraph([("group", "state"), ("action", "reward")])
    scm = causalrl.SCM(graph, sensitive="group", action="action", reward="reward")
    scm.mechanism(mechanism, node="reward")
    return scm.fit(load(frame, **roles), draws=40, progress=False)


def per_litre(action):
    return dist.Normal(action / causalrl.shared("volume", dist.LogNormal(3.0, 1.0)), 1.0)


@pytest.mark.parametrize(
    "mechanism",
    [
        per_litre,
        lambda action: dist.Normal(action.float().log1p(), 1.0),
        lambda action: dist.Normal(torch.as_tensor(action, dtype=torch.float64), 1.0),
        lambda action: dist.Normal(1.0 * (action > torch.tensor(30.0)), 1.0),
        lambda action: dist.Normal(1.0 * torch.isin(action, torch.tensor([50, 200])), 1.0),
        lambda action: dist.Normal(torch.where(action > 100, 5.0, 0.0), 1.0),
    ],
)
def test_calculating_with_level_numbers_is_refused(mechanism):
    with pytest.raises(causalrl.ModelError, match="numeric='action'"):
        written(mechanism)


def test_a_comparison_that_may_mean_a_label_is_refused():
    with pytest.raises(causalrl.ModelError, match="numeric='action'"):
        written(lambda action: dist.Normal(1.0 * (action >= 2), 1.0), doses=(1, 2, 3, 4))


def test_a_declared_dose_arrives_as_it_was_recorded():
    volume = written(per_litre, numeric="action").parameters["volume"]
    assert volume.mean() == pytest.approx(40, abs=4)


def test_level_numbers_may_index():
    def reward(action):
        effects = causalrl.shared("effects", dist.Normal(torch.zeros(4), 5.0).to_event(1))
        return dist.Normal(effects[action], 1.0)

    effects = written(reward).parameters["effects"].mean(0)
    np.testing.assert_allclose(effects, np.array([0, 25, 50, 200]) / 40, atol=0.6)
