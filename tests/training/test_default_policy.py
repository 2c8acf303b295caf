"""What `fqi` gives with no options: fair, as valuable as that allows, and the same in any units."""

from dataclasses import replace
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from cohorts import fitted, load, table

import causalrl


def coins(people, steps, seed=0):
    """Alternating groups, random actions, and two arrays of standard normal noise."""
    rng = np.random.default_rng(seed)
    action = rng.integers(2, size=(people, steps))
    return np.arange(people) % 2, action, *rng.normal(size=(2, people, steps))


def treated(policy, frame):
    return policy.action_probabilities(frame)[1].to_numpy()


@pytest.fixture(scope="module")
def flagged():
    """One yes/no state, which the group flips for a fifth of the people. Acting on it gains 0.25,
    so within an unfairness of 0.10 the best policy gains half of that."""
    group, action, need, luck = coins(1000, 3)
    states = need + np.array([-0.253, 0.253])[:, None, None] > 0
    state = states[group, np.arange(1000)]
    frame = table(group, state=state, action=action, reward=action * (state - 0.5) + 0.5 * luck)
    worlds = [table(0 * group + k, state=states[k], action=action, reward=luck) for k in (0, 1)]
    data = load(frame)
    posterior = fitted(data)

    def truth(policy):
        """Its unfairness, and its gain on never acting."""
        gap = np.abs(treated(policy, worlds[0]) - treated(policy, worlds[1])).mean()
        return gap, np.mean(treated(policy, frame) * (frame.state - 0.5))

    policy = causalrl.fqi(data, posterior)
    return SimpleNamespace(data=data, frame=frame, posterior=posterior, policy=policy, truth=truth)


def test_with_a_discrete_state_it_keeps_to_the_limit_and_uses_it(flagged):
    result = causalrl.audit(flagged.policy, flagged.posterior, flagged.data, effort=0.5)
    assert max(result.unfairness.mean, result.deployed_unfairness.mean) <= 0.1
    unfairness, gain = flagged.truth(flagged.policy)
    assert unfairness < 0.11 and gain > 0.09


def test_a_searched_policy_and_its_dilution_are_saved_whole(flagged, tmp_path):
    sharp = replace(flagged.policy, dilution=None)
    chances = treated(sharp, flagged.frame)
    for policy, expected in (
        (sharp, chances),
        (sharp.diluted(0.5, [1, 0], [1, 1]), 0.5 + chances / 2),
    ):
        policy.save(tmp_path / "fair.policy")
        loaded = causalrl.load(tmp_path / "fair.policy")
        assert repr(loaded) == repr(policy)
        np.testing.assert_allclose(treated(loaded, flagged.frame), expected, atol=1e-12)


def test_the_tree_of_a_smooth_policy_is_no_less_fair(flagged):
    (theirs, _), (own, gain) = (
        flagged.truth(x)
        for x in (flagged.policy, causalrl.decision_tree(flagged.policy, flagged.data))
    )
    assert own < theirs + 0.015 and gain > 0.08


@pytest.mark.long
def test_a_budget_of_one_lifts_the_limit(flagged):
    policy = causalrl.fqi(flagged.data, flagged.posterior, budget=1)
    assert flagged.truth(policy) == pytest.approx((0.2, 0.25), abs=0.025)
    assert policy.certificate


@pytest.mark.long
def test_it_is_no_less_fair_than_the_unaware_baseline():
    """The group moves a flag that matters, but seldom. That baseline is well within 0.10."""
    group, action, need, luck = coins(800, 3, seed=1)
    state = need + 0.1 * group[:, None] > 0
    data = load(table(group, state=state, action=action, reward=action * (state - 0.5) + luck / 2))
    posterior = fitted(data)
    policies = {"fair": causalrl.fqi(data, posterior), **causalrl.baselines(data)}
    found = causalrl.audit(policies, posterior, data, effort=0.3)
    assert found["fair"].unfairness.mean <= found["unaware"].unfairness.mean + 0.002 < 0.1
    assert found["fair"].value.mean > 0.9 * found["unaware"].value.mean


def test_where_nothing_is_to_be_gained_it_is_wholly_fair():
    group, action, noise, luck = coins(300, 4)
    frame = table(group, state=noise + group[:, None], action=action, reward=noise + luck)
    data = load(frame)
    policy = causalrl.fqi(data, fitted(data))
    assert np.ptp(treated(policy, frame)) == 0 and "always" in repr(policy)


def test_a_plain_policy_that_qualifies_is_kept_with_no_search(linear, monkeypatch):
    monkeypatch.delattr("causalrl.training.search.actor_critic.ActorCritic.path")
    assert "FQI on fair states" in repr(causalrl.fqi(linear.data, linear.posterior))


def test_eligibility_does_not_count_against_the_limit():
    group, action, noise, luck = coins(500, 2)
    state = noise + group[:, None]
    action = action * (state > 0)
    frame = table(group, state=state, action=action, reward=action * (noise - 0.5) + luck / 3)
    data = load(frame, allowed={1: "state > 0"})
    posterior = fitted(data)
    policy = causalrl.fqi(data, posterior, guard=False)
    assert treated(policy, frame)[noise.ravel() > 1].mean() > 0.9
    frame = table(group, state=state, action=action, reward=action * (noise + 1) + luck / 3)
    data = load(frame, allowed={1: "state > 0"})
    posterior = fitted(data)
    result = causalrl.audit(causalrl.fqi(data, posterior), posterior, data, effort=0.2)
    assert result.by_source["mean"]["eligibility"] > 0.25 > 0.1 > result.by_source["mean"]["policy"]


def ward(people, policy=None, seed=0):
    """Three signs, each 0 to 2 and well at 1. One drug mends the first two, and another the third.
    With all well and nothing being given, a person goes home, for 1. With all unwell they die."""
    rng = np.random.default_rng(seed)
    group, signs = np.arange(people) % 2, rng.choice(3, (people, 3), p=[0.15, 0.55, 0.3])
    given, here, rows, taken, memory = np.ones(people), np.ones(people, bool), [], None, None
    for time in range(12):
        now = pd.DataFrame(signs, columns=["a", "b", "c"]).assign(given=given)
        now = now.assign(id=np.arange(people), time=time, group=group)
        chances = np.full((people, 3), 1 / 3)
        if policy:
            chances, memory = policy.step(now, taken, memory)
        action = (rng.random((people, 1)) > np.asarray(chances).cumsum(1)[:, :-1]).sum(1)
        unwell = (signs != 1).sum(1)
        reward = 1.0 * ((unwell == 0) & (given == 0)) - (unwell == 3)
        rows.append(now.assign(action=action, reward=reward, over=1 * (reward != 0))[here])
        here, taken, given = here & (reward == 0), pd.Series(action), 1.0 * (action > 0)
        cured = (np.c_[action == 1, action == 1, action == 2]) & (rng.random(signs.shape) < 0.6)
        drift = rng.choice([-1, 0, 1], signs.shape, p=[0.1, 0.8, 0.1])
        signs = np.where(cured, 1, (signs + drift).clip(0, 2))
    return pd.concat(rows).sort_values(["id", "time"])


@pytest.fixture(scope="module")
def discharges():
    frame = ward(800)
    roles = {"states": ["a", "b", "c", "given"], "terminal": "over", "stages": {"reward": "last"}}
    data = load(frame, **roles)
    return frame, data, fitted(data)


def test_death_and_discharge_each_have_a_hazard_of_their_own(discharges):
    frame, _, posterior = discharges
    rows = posterior.simulate(4000, seed=1).to_frame().dropna(subset="action")
    unwell = (rows[["a", "b", "c"]] != 1).sum(axis=1)
    for kind, where in (1, (unwell == 0) & (rows.given == 0)), (-1, unwell == 3):
        assert (rows.reward[where] == kind).mean() > 0.9
        assert (rows.reward[~where] == kind).mean() < 0.01
    assert (rows.over == (rows.reward != 0)).mean() > 0.995
    assert rows.over.mean() == pytest.approx(frame.over.mean(), abs=0.015)


@pytest.mark.long
def test_it_plans_for_an_outcome_that_needs_every_state_to_be_right(discharges):
    class Protocol:
        def step(self, now, *_):
            return np.eye(3)[np.select([(now.a != 1) | (now.b != 1), now.c != 1], [1, 2])], None

    def worth(policy):
        rows = ward(4000, policy, seed=1)
        return (rows.reward * 0.9**rows.time).sum() / 4000

    _, data, posterior = discharges
    assert worth(causalrl.fqi(data, posterior, budget=1)) > worth(Protocol()) - 0.03


@pytest.mark.long
def test_a_latent_cause_of_the_reward_is_learnt_in_the_model():
    group, action, noise, luck = coins(600, 3)
    trait = np.random.default_rng(1).normal(size=(600, 1))
    reward = action * (trait + noise) + trait + luck
    data = load(table(group, state=trait + noise + group[:, None], action=action, reward=reward))
    edges = [(cause, "reward") for cause in ("trait", "state", "action")]
    graph = nx.DiGraph([*edges, ("group", "state"), ("trait", "state"), ("group", "reward")])
    scm = causalrl.SCM(graph, sensitive="group", action="action", reward="reward", latent="trait")
    assert causalrl.fqi(data, scm.fit(data, draws=40)).convergence.simulated > 50_000
    assert causalrl.fqi(data, fitted(data, history=False)).convergence.simulated == 0


@pytest.fixture(scope="module")
def investing():
    """Investing costs 1, and pays 2 at the next visit."""
    group, action, noise, luck = coins(300, 4)
    state = 2 * np.pad(action, ((0, 0), (1, 0)))[:, :-1] + 0.3 * noise
    return table(group, state=state, action=action, reward=state - action + 0.3 * luck)


def test_the_default_discount_does_not_depend_on_the_unit_of_time(investing):
    days = 30 * investing.time + np.random.default_rng(0).integers(20, size=len(investing))
    found = []
    for unit in (1, 30):
        frame = investing.assign(time=days / unit)
        data = load(frame, step="irregular")
        posterior = fitted(data)
        policy = causalrl.fqi(data, posterior)
        assert treated(policy, frame).mean() > 0.95
        found.append(causalrl.audit(policy, posterior, data, effort=0.2).value.mean)
    assert found[0] == pytest.approx(found[1], rel=0.02)


@pytest.mark.parametrize("options", [{}, {"simulate": True}, {"gamma": 1}, {"confidence": 0.9}])
def test_the_rewards_zero_and_unit_change_no_decision(linear, options):
    frame = linear.frame[linear.frame.id < 200]
    answers = []
    for reward in (frame.reward, 1000 + frame.reward / 10):
        data = load(frame.assign(reward=reward))
        posterior = fitted(data, families={"reward": "real"})
        answers.append(treated(causalrl.fqi(data, posterior, **options), frame))
    assert np.abs(answers[0] - answers[1]).mean() < 0.002


@pytest.mark.parametrize("budget", [None, pytest.param(0.2, marks=pytest.mark.long)])
def test_a_constant_keeps_out_of_what_the_records_never_did(budget, recwarn):
    """Treatment helps all who got it, and nobody over 70 did."""
    group, action, noise, luck = coins(600, 2)
    age = np.random.default_rng(1).uniform(40, 85, (600, 1)) + 0 * noise
    action = action * (age < 70)
    frame = table(group, age=age, state=noise + group[:, None], action=action, reward=action + luck)
    data = load(frame, covariates="age")
    chances = treated(causalrl.fqi(data, fitted(data), budget=budget), frame)
    assert chances[frame.age < 65].mean() > 0.99
    assert chances[frame.age > 72].max() == 0


def test_a_reward_far_from_zero_gets_the_same_model():
    group, action, noise, luck = coins(500, 3)
    age = np.random.default_rng(1).normal(50, 8, (500, 1)) + 0 * noise
    reward = action * (noise + np.log(age / 50) * 8) + luck / 2
    found = []
    for level in (0, 1000):
        frame = table(group, age=age, state=noise, action=action, reward=reward + level)
        data = load(frame, covariates="age")
        found.append(fitted(data).counterfactuals(data, draws=2).reward - level)
    np.testing.assert_allclose(*found, atol=1e-3)
