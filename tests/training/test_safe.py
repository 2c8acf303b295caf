"""Confident and rationed policies, learning from the model, and saying when nothing was learnt."""

import numpy as np
import pandas as pd
import pytest
from cohorts import fitted, load, table
from scipy import special

import causalrl
from causalrl.evaluation.constant_policies import unfamiliar
from causalrl.evaluation.deployed import ValueDefinition
from causalrl.model.records import Records


def care(group, state):
    return special.expit(state - 1.5 * group)


def clinic(effect, people=400, steps=5, seed=0):
    """Group 1 has states that are 1 higher, and staff treat it less. `effect` reads the noise."""
    rng = np.random.default_rng(seed)
    group, noise = rng.integers(2, size=people), rng.normal(size=(people, steps + 1))
    state = noise + group[:, None]
    action = rng.random((people, steps)) < care(group[:, None], state[:, :-1])
    reward = action * effect(noise[:, :-1]) + rng.normal(size=action.shape)
    frame = table(group, state=state, action=action, reward=reward)
    return load(frame), frame.state - frame.group


def served(policy, frame, person):
    memory, before, found = None, None, []
    for row in frame[frame.id == person].to_dict("records"):
        decision = policy.decide(row, memory, previous_action=before)
        memory, before = decision.memory, None if pd.isna(row["action"]) else row["action"]
        found.append(list(decision.probabilities.values()))
    return found


def saves_and_serves(policy, frame, path):
    policy.save(path / "saved.policy")
    loaded, expected = causalrl.load(path / "saved.policy"), policy.action_probabilities(frame)
    assert loaded.action_probabilities(frame).equals(expected)
    assert repr(loaded) == repr(policy)
    assert np.allclose(served(loaded, frame, 3), expected.loc[3])


@pytest.fixture(scope="module")
def futile():
    data, noise = clinic(lambda noise: 0)
    return data, noise, fitted(data)


def test_with_nothing_to_gain_it_gives_the_care_averaged_over_worlds(futile):
    data, noise, posterior = futile
    policy = causalrl.fqi(data, posterior, confidence=0.9)
    truth = (care(0, noise) + care(1, noise + 1)) / 2
    assert policy.improvement.departures == 0
    assert np.abs(policy.action_probabilities(data)[1].to_numpy() - truth).mean() < 0.025


def test_it_departs_where_the_gain_is_clear_and_not_where_it_turns(tmp_path):
    data, noise = clinic(lambda noise: -0.6 * noise)
    policy = causalrl.fqi(data, fitted(data), confidence=0.9)
    treated = policy.action_probabilities(data)[1].to_numpy()
    assert (
        treated[noise.between(-2, -0.7)].mean()
        > 0.95
        > 0.05
        > treated[noise.between(0.7, 2)].mean()
    )
    assert 0.5 < policy.improvement.departures < 0.95 < policy.improvement.probability
    saves_and_serves(policy, data.to_frame(), tmp_path)


def test_confidence_reaches_a_gain_that_comes_later():
    """Acting costs a little now, and raises the state from which the last reward comes."""
    rng = np.random.default_rng(0)
    group, action = rng.integers(2, size=600), rng.integers(2, size=(600, 2))
    state = rng.normal(size=(600, 3)) + group[:, None] + np.pad(action, ((0, 0), (1, 0)))
    reward = state[:, :2] - 0.4 * action + 0.5 * rng.normal(size=(600, 2))
    data = load(table(group, state=state, action=action, reward=reward))
    policy = causalrl.fqi(data, fitted(data), confidence=0.9, gamma=1)
    by_step = policy.action_probabilities(data.to_frame().dropna())[1].groupby("time").mean()
    assert by_step[0] > 0.9 > 0.1 > by_step[1]


def test_an_audit_says_when_nothing_was_learnt(futile, linear):
    data, _, posterior = futile
    policies = {"fair": causalrl.fqi(data, posterior), "rule": causalrl.Rule(lambda now: 1)}
    result = causalrl.audit(policies, posterior, data, effort=0.3)
    (said,) = [x for x in result["fair"].reasons if "not clearly an improvement" in x]
    assert "over always choosing" in said
    assert "not clearly an improvement" not in " ".join(result["rule"].reasons)
    assert "not clearly an improvement" in result.to_html()
    good = causalrl.audit(linear.policy, linear.posterior, linear.data, effort=0.3)
    assert (good.gains.probability == 1).all()
    assert good.gains.loc["best constant", "mean"] == pytest.approx(1.1, abs=0.3)
    assert "improvement" not in " ".join(good.reasons)


def test_a_fair_policy_that_is_outdone_says_so(linear):
    misled = load(linear.frame.assign(reward=-linear.frame.reward))
    policies = {
        "fair": causalrl.fqi(misled, fitted(misled)),
        "always": causalrl.Rule(lambda now: 1),
    }
    reasons = causalrl.audit(policies, linear.posterior, linear.data, effort=0.1)["fair"].reasons
    assert any("outdone" in x and "'always'" in x for x in reasons)
    (said,) = [x for x in reasons if "not clearly an improvement" in x]
    assert " loses " in said
    assert "gains" not in said
    assert "-" not in said


@pytest.mark.long
def test_an_audit_says_when_people_are_taken_beyond_the_records():
    rng = np.random.default_rng(0)
    group, action = rng.integers(2, size=300), rng.random((300, 8)) < 0.2
    state = np.pad(action + rng.normal(0, 0.3, action.shape), ((0, 0), (1, 0))).cumsum(1)
    state += rng.normal(size=(300, 1))
    data = load(
        table(
            group, state=state, action=action, reward=state[:, :-1] + rng.normal(size=action.shape)
        )
    )
    posterior = fitted(data)
    result = causalrl.audit(causalrl.fqi(data, posterior), posterior, data, effort=0.1)
    assert any("hardly hold: 'state' is above" in x for x in result.reasons)
    draws = posterior._fit.draws
    records = Records.of(draws.model, data)
    assert unfamiliar(causalrl.LoggedCare(), draws, records, ValueDefinition(0.9, 8), rng)[0] < 0.05


def test_a_capacity_goes_to_those_who_gain_most(linear, tmp_path):
    policy = causalrl.fqi(linear.data, linear.posterior, capacity={1: 0.3})
    for model, error in (linear.posterior, 0.025), (linear.truth, 0.05):
        shares = model.simulate(5000, policy).to_frame().groupby("time").action.mean().dropna()
        assert np.allclose(shares.to_numpy(float), 0.3, atol=error)
    lot = causalrl.Rule(lambda now: np.tile([0.7, 0.3], (len(now), 1)))
    true = causalrl.audit({"best": policy, "lot": lot}, linear.truth, linear.data, effort=0.3)
    assert true["best"].value.mean > true["lot"].value.mean + 1
    assert true["best"].unfairness.mean < 0.06
    assert true["best"].gains.loc["best constant", "mean"] == pytest.approx(
        true["best"].value.mean - true["lot"].value.mean
    )
    saves_and_serves(policy, linear.frame, tmp_path)


def test_a_capacity_does_not_depend_on_the_rewards_units_or_a_first_step_without_a_choice():
    frame = clinic(lambda noise: 1 + noise, people=200)[0].to_frame()
    frame.loc[frame.time == 0, "action"] = 0
    data = load(frame.assign(reward=frame.reward / 1000), allowed={1: "time > 0"})
    policy = causalrl.fqi(data, fitted(data), capacity={1: 0.3})
    treated, later = policy.action_probabilities(data)[1].to_numpy(), frame.time > 0
    assert (
        treated[later & (frame.state > 2.5)].mean() > 0.95 > 0.05 > treated[frame.state < -1].mean()
    )


def test_what_the_guard_takes_from_the_care_is_a_departure():
    frame = clinic(lambda noise: 1, people=200)[0].to_frame()
    frame.loc[(frame.group == 1) & frame.action.notna(), "action"] = 0
    data = load(frame)
    with pytest.warns(causalrl.CausalRLWarning) as said:
        policy = causalrl.fqi(data, fitted(data), confidence=0.9)
    assert "probably worse than the logged care" in str(said[-1].message)
    assert policy.improvement.departures == pytest.approx(frame.action.mean(), abs=0.04)


@pytest.mark.long
def test_a_capacity_is_met_when_everyone_is_tied():
    rng = np.random.default_rng(0)
    group, action = rng.integers(2, size=300), rng.integers(3, size=(300, 3))
    state = rng.random((300, 4)) < 0.5
    reward = action + 0.1 * rng.normal(size=action.shape)
    data = load(table(group, state=state, action=action, reward=reward))
    policy = causalrl.fqi(data, fitted(data), capacity={2: 0.1, 1: 0.25})
    assert np.allclose(policy.action_probabilities(data).mean(), [0.65, 0.25, 0.1], atol=0.02)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"capacity": {7: 0.2}}, "the actions are 0, 1"),
        ({"capacity": {1: 20}}, "share from 0 to 1"),
        ({"capacity": 0.2}, "such as"),
        ({"capacity": {0: 0.3, 1: 0.3}}, "add up to 0.6"),
        ({"confidence": 90}, "such as 0.9"),
        ({"confidence": 0.9, "capacity": {1: 0.2}}, "one of the two"),
        ({"confidence": 0.9, "q": causalrl.Neural()}, "default Q function"),
    ],
)
def test_aims_that_cannot_be_met_are_refused(linear, options, words):
    with pytest.raises(causalrl.CausalRLError, match=words):
        causalrl.fqi(linear.data, linear.posterior, **options)


def many_actions(people=150, steps=4):
    """Eight actions set the next state, which pays. A reward is too noisy to learn that from."""
    rng = np.random.default_rng(0)
    group, action = rng.integers(2, size=people), rng.integers(8, size=(people, steps))
    state = [rng.normal(size=people)]
    for taken in action.T:
        state.append(np.cos(taken) * state[-1] + 0.5 * rng.normal(size=people))
    state = np.stack(state, 1)
    reward = state[:, :-1] + 3 * rng.normal(size=action.shape)
    return load(table(group, state=state, action=action, reward=reward))


@pytest.mark.long
def test_drawn_transitions_teach_what_the_records_are_too_few_for():
    data = many_actions()
    posterior, now = (
        fitted(data),
        pd.DataFrame({"id": [0, 1], "time": 0, "group": 0, "state": [-1, 1]}),
    )
    policy = causalrl.fqi(data, posterior, simulate=True)
    assert policy.convergence.simulated > 50_000
    assert (policy.action_probabilities(now) @ np.cos(np.arange(8)) * [-1, 1] > 0.7).all()
    assert causalrl.fqi(data, posterior, simulate=False).convergence.simulated == 0


@pytest.mark.long
def test_a_budget_and_a_capacity_both_hold_when_states_are_coarse(tmp_path):
    """A 0-4 grade of a need that group 1 reports lower. Its true worlds are known."""
    rng = np.random.default_rng(0)
    group, action = rng.integers(2, size=600), rng.integers(2, size=(600, 3))
    both = (rng.normal(2, 1, (600, 4)) - 0.5 * np.arange(2)[:, None, None]).round().clip(0, 4)
    state = both[group, np.arange(600)]
    reward = action * (state[:, :-1] - 1.5) + 0.5 * rng.normal(size=action.shape)
    data = load(table(group, state=state, action=action, reward=reward))
    policy = causalrl.fqi(data, fitted(data), budget=0.08, capacity={1: 0.3})
    assert policy.certificate
    gaps, gains, shares, taken, memories = [], [], [], None, [None, None]
    for time in range(3):
        chances = np.zeros((2, 600))
        for g in range(2):
            now = pd.DataFrame({"time": time, "group": g, "state": both[g, :, time]})
            answer, memories[g] = policy.step(now, taken, memories[g])
            chances[g] = answer[1]
        taken = pd.Series(1.0 * (rng.random(600) < chances[group, np.arange(600)]))
        gaps, shares = [*gaps, np.ptp(chances, 0)], [*shares, chances.mean()]
        gains.append(chances * (both[..., time] - 1.5))
    assert np.mean(gaps) <= 0.08 and max(shares) < 0.33
    assert np.mean(gains) > 2 * 0.3 * (both.mean() - 1.5)  # Twice that of drawing lots.
    saves_and_serves(policy, data.to_frame(), tmp_path)
