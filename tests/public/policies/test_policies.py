"""Fitted Q-iteration, and what a decision may depend on."""

import warnings

import numpy as np
import pandas as pd
import pytest
from cohorts import above, fitted, load, observed, small_problem, small_q, worlds
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression

import causalrl


class JustTheState(causalrl.Preprocessor):
    def step(self, now, previous_action, memory):
        return now[["state"]], None


@pytest.mark.parametrize(
    ("q", "slack"),
    [
        (None, 0.15),
        (LinearRegression(), 0.6),
        (ExtraTreesRegressor(3), 0.6),
        (causalrl.Neural((8,), 0.02, epochs=3), 0.9),
    ],
    ids=["basis", "linear", "trees", "neural"],
)
def test_fqi_matches_dynamic_programming(q, slack):
    frame, before = small_problem(1500, seed=0), np.random.get_state()[1].copy()  # noqa: NPY002
    policy = causalrl.fqi(load(frame), preprocessor=JustTheState(), q=q)
    best = small_q(200)
    level = frame.reward.mean() / (1 - 0.9)  # It learns from rewards less their mean.
    found = policy.q_models[0].q(np.array([[0.0, 1.0]])).T + level
    np.testing.assert_allclose(found, best, atol=slack)
    # In state 0 the best action is the one that pays less at once.
    assert (
        policy.action_probabilities(frame).idxmax(axis=1).to_numpy()
        == best.argmax(1)[frame.state.astype(int)]
    ).all()
    assert best.argmax(1).tolist() == [1, 0]
    assert policy.convergence.converged
    assert (np.random.get_state()[1] == before).all()  # noqa: NPY002


def test_the_fair_policy_is_fair_and_good_where_the_baselines_are_not(linear):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        policies = {
            "fair": causalrl.fqi(linear.data, linear.posterior),
            **causalrl.baselines(linear.data),
        }
    true = causalrl.audit(policies, linear.truth, linear.data, effort=0.5)
    assert 0 < true["fair"].deployed_unfairness.mean < 0.05
    assert min(true[name].deployed_unfairness.mean for name in ("unaware", "full")) > 0.3
    assert true["random"].value.mean < 0 < 3.1 < true["fair"].value.mean < true["full"].value.mean


def test_with_the_true_model_the_policy_is_exactly_fair(linear):
    policy = causalrl.fqi(linear.data, linear.truth)
    _, each = linear.truth.simulate_worlds(300, policy, seed=3)
    pd.testing.assert_frame_equal(*(policy.action_probabilities(world) for world in each.values()))


def test_a_decision_ignores_later_rows_other_people_rewards_and_row_order(linear):
    frame, ask = linear.frame, linear.policy.action_probabilities
    whole = ask(frame)
    assert 0.2 < whole[1].mean() < 0.8
    early = frame[frame.time <= 4].copy()
    early.loc[early.time == 4, "action"] = pd.NA
    versions = (
        early,
        frame[frame.id == 7],
        frame.drop(columns="reward"),
        frame.sample(frac=1, random_state=0),
    )
    for version in (*versions, frame[frame.time == 0].assign(action=None)):
        answer = ask(version)
        assert answer.index.tolist() == list(zip(version.id, version.time, strict=True))
        pd.testing.assert_frame_equal(answer, whole.loc[answer.index])


def test_too_few_iterations_warn(linear):
    with pytest.warns(causalrl.CausalRLWarning, match="still moving after 3 iterations"):
        assert not causalrl.fqi(linear.data, linear.posterior, iterations=3).convergence.converged


@pytest.mark.filterwarnings("ignore:.*(rarely|never)")
def test_the_guard_bars_an_action_that_a_group_never_got():
    frame = observed(*worlds(lambda z, u: z + u, lambda z, s, a, u, t: s / 2 + u, 300, seed=0))
    special = (frame.group == 1) & (frame.action == 1) & (frame.id % 3 == 0)
    frame.loc[special, ["action", "reward"]] = 2, 5.0
    data = load(frame)
    posterior = fitted(data)
    with pytest.warns(causalrl.CausalRLWarning, match="group 0 never got the action 2"):
        assert causalrl.fqi(data, posterior).action_probabilities(frame)[2].max() == 0
    assert causalrl.fqi(data, posterior, guard=False).action_probabilities(frame)[2].mean() > 0.5


def test_the_guard_bars_an_action_in_states_where_it_was_never_tried():
    frame = small_problem(1000, seed=0, treated=(0.0, 0.5))
    frame["reward"] += 3 * frame.action
    guarded, free = (
        causalrl.fqi(load(frame), preprocessor=JustTheState(), guard=on) for on in (True, False)
    )
    low = (frame.state == 0).to_numpy()
    assert guarded.action_probabilities(frame)[1].to_numpy().tolist() == (1.0 - low).tolist()
    assert free.action_probabilities(frame)[1][low].min() == 1


class RunningMean(causalrl.Policy):
    def step(self, now, previous_action, memory):
        total, count = (0, 0) if memory is None else (memory["total"], memory["count"])
        memory = {"total": total + now.state.to_numpy(), "count": count + np.ones(len(now))}
        chance = 1 / (1 + np.exp(-memory["total"] / memory["count"]))
        return pd.DataFrame({1: chance, 0: 1 - chance}), memory


def test_a_stochastic_policy_with_a_memory_gets_its_true_unfairness(linear):
    real, each = linear.truth.simulate_worlds(200, seed=5)
    means = [world.values["state"].cumsum(1)[:, :-1] / np.arange(1, 11) for world in each.values()]
    truth = np.abs(np.diff([1 / (1 + np.exp(-mean)) for mean in means], axis=0)).mean()
    assert causalrl.audit(
        RunningMean(), linear.truth, real, effort=0.3
    ).unfairness.mean == pytest.approx(truth)


def test_a_rule_sees_no_action_or_reward(linear):
    seen = []
    causalrl.Rule(lambda now: seen.append(list(now)) or 0, data=linear.data).action_probabilities(
        linear.frame
    )
    assert seen == [["id", "time", "group", "state"]] * 11


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda now: now.state * np.nan, "no action"),
        (lambda now: ["treat"] * len(now), "actions 0, 1"),
        (lambda now: [0], "1 answers"),
        (lambda now: np.full((len(now), 2), 0.4), "sum to 1"),
        (lambda now: (now.state > now.state.median()).astype(int), "its own row alone"),
    ],
)
def test_a_bad_rule_is_refused_and_never_scored(linear, function, cause):
    with pytest.raises(causalrl.CausalRLError, match=cause):
        causalrl.audit(causalrl.Rule(function), linear.posterior, linear.data)


def test_labels_come_back_as_written_even_when_tables_number_them_differently(linear):
    named = linear.frame.assign(
        group=linear.frame.group.map({0: "b", 1: "a"}),
        action=linear.frame.action.map({0: "wait", 1: "treat"}),
    )
    data = load(named)
    policy = causalrl.fqi(data, fitted(data))
    assert list(policy.action_probabilities(named)) == ["treat", "wait"]
    reordered = load(
        named.astype(
            {
                "group": pd.CategoricalDtype(["b", "a"]),
                "action": pd.CategoricalDtype(["wait", "treat"]),
            }
        )
    )
    result = causalrl.audit(policy, fitted(reordered), reordered, effort=0.3)
    assert result.unfairness.mean < 0.06
    assert result.value.mean > 2.5
    with pytest.raises(causalrl.DataError, match="'c'"):
        policy.action_probabilities(named.assign(group="c"))


def test_a_rule_needs_columns_to_answer_outside_an_audit(linear):
    with pytest.raises(causalrl.CausalRLError, match="data=data"):
        above(0).action_probabilities(linear.frame)


def test_a_simulation_can_be_given_its_groups(linear):
    groups = [1, 0, 0, 1] * 500
    cohort = linear.truth.simulate(groups, horizon=1)
    assert cohort.world.tolist() == groups
    assert cohort.values["state"][cohort.world == 1, 0].mean() == pytest.approx(0.7, abs=0.1)
    with pytest.raises(causalrl.CausalRLError, match="one of 0, 1"):
        linear.truth.simulate(["a"])


def test_sampling_the_gaps_adds_a_sixteenth_of_one_samples_variance_to_q():
    rng = np.random.default_rng(0)
    group, action = rng.integers(2, size=(2, 400))
    state = rng.normal(size=400) + group
    reward = np.where(np.arange(400) % 2, np.nan, state + rng.normal(size=400))
    frame = pd.DataFrame({"group": group, "state": state, "action": action, "reward": reward})
    data = causalrl.Trajectories.from_frame(
        frame, sensitive="group", states="state", action="action", reward="reward"
    )
    posterior, means = causalrl.SCM.default(data).fit(data, draws=20), []
    for seed in range(24):
        (critic,) = causalrl.fqi(data, posterior, gamma=0, seed=seed).q_models
        means.append(
            critic.q(critic.encoder.histories(data)[..., 0])[action, np.arange(400)].mean()
        )
    # That is the mean reward, to which one sample of 200 blanks adds an SD of √200 / 400.
    assert np.std(means, ddof=1) == pytest.approx(200**0.5 / 400 / 4, rel=0.4)
