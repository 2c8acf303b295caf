"""Context, covariates with blanks, studies with no states, and a study that was randomised."""

import json

import numpy as np
import pytest
from cohorts import above, fitted, load, table
from scipy import stats

import causalrl

ARMS = {
    "always": causalrl.Rule(lambda now: 0 * now.id + 1),
    "never": causalrl.Rule(lambda now: 0 * now.id),
}
pytestmark = pytest.mark.filterwarnings("ignore:The covariate")


def effect(posterior, data):
    both = causalrl.audit(ARMS, posterior, data, gamma=1, effort=0.3)
    return both["always"].value - both["never"].value


@pytest.fixture(scope="module")
def jobless():
    """The local jobless rate is higher around group 1. It moves the state, care and reward."""
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=1000)
    rate = rng.normal(size=(1000, 3)) + group[:, None]
    state = rate + 0.5 * group[:, None] + rng.normal(size=rate.shape)
    action = rate + rng.normal(size=rate.shape) > 0.5
    reward = action * (rate - 0.2) - rate + rng.normal(size=rate.shape)
    frame = table(group, rate=rate, state=state, action=action, reward=reward)
    data = load(frame, context="rate")
    return frame, data, fitted(data)


def test_context_is_the_same_in_every_world_and_under_every_policy(jobless):
    frame, data, posterior = jobless
    for do in None, {"action": 1}:
        worlds = posterior.counterfactuals(data, draws=3, do=do)
        assert (worlds.rate.to_numpy() == frame.rate.to_numpy().reshape(-1, 3)).all()
    # Only the group's own effect on the state counts, and not the one that comes of the context.
    assert float(worlds.state.diff("world").mean()) == pytest.approx(0.5, abs=0.1)
    assert effect(posterior, data).mean == pytest.approx(3 * 0.3, abs=0.25)


def test_a_gap_that_comes_of_context_is_spurious_and_is_said_to_be_left_out(jobless):
    _, data, posterior = jobless
    rule = causalrl.Rule(lambda now: (now.rate > 0.5) * 1)
    result = causalrl.audit(rule, posterior, data, tolerance=0.01)
    assert result.verdict == "pass" and not result.deployed_unfairness.draws.any()
    assert "'rate' context" in repr(result) and not result._evidence
    gap = 2 * stats.norm.cdf(0.5) - 1
    np.testing.assert_allclose(result.disparity["mean"], [gap, 0, 0, gap], atol=0.04)
    # Each group is simulated in its own context.
    values = causalrl.audit(ARMS["never"], posterior, data, gamma=1).value_by_group["mean"]
    np.testing.assert_allclose(values, [0, -3], atol=0.3)


def test_context_that_the_action_moves_is_refused(jobless):
    frame, data, _ = jobless
    graph = causalrl.SCM.default(data).graph
    graph.add_edge("action_prev", "rate")
    with pytest.raises(causalrl.ModelError, match="'action_prev' cannot cause 'rate'"):
        causalrl.SCM(graph, sensitive="group", action="action", reward="reward").fit(data)
    with pytest.raises(causalrl.DataError, match="named twice"):
        load(frame, context="state")


@pytest.fixture(scope="module")
def incomes():
    """Income goes with the group, and steers the care and the reward. A third of it is blank."""
    rng = np.random.default_rng(1)
    group = rng.integers(2, size=1200)
    income = rng.normal(size=(1200, 1)) + group[:, None]
    action = income + rng.normal(size=(1200, 2)) > 0.5
    reward = action * (income - 0.2) + income + rng.normal(size=action.shape)
    frame = table(group, state=rng.normal(size=action.shape), action=action, reward=reward)
    frame["income"] = np.where(rng.random((1200, 1)) < 0.33, np.nan, income).repeat(2)
    with pytest.warns(causalrl.CausalRLWarning, match="'income' is blank for .* of 1,200 people"):
        data = load(frame, covariates="income")
    return frame, data, fitted(data, confounders="income")


def test_a_blank_covariate_leaves_no_confounding(incomes):
    _, data, posterior = incomes
    assert effect(posterior, data).mean == pytest.approx(2 * 0.3, abs=0.2)
    worlds = posterior.counterfactuals(data, draws=3)
    assert np.isfinite(worlds.income).all() and not worlds.income.diff("world").any()


def test_a_fair_policy_s_guess_at_a_blank_does_not_go_by_the_group(incomes, tmp_path):
    frame, data, posterior = incomes
    causalrl.fqi(data, posterior).save(tmp_path / "policy")
    policy = causalrl.load(tmp_path / "policy")
    assert causalrl.audit(policy, posterior, data, effort=0.2).unfairness.mean < 0.03
    treated = policy.action_probabilities(frame)[1].to_numpy()
    assert treated[frame.income > 1].mean() > 0.95 and treated[frame.income < -0.5].mean() < 0.05
    assert (
        np.ptp(
            frame[frame.income.isna()]
            .assign(p=treated[frame.income.isna()])
            .groupby("group")
            .p.mean()
        )
        < 0.1
    )

    first, second = frame[frame.income.isna()].head(2).to_dict("records")
    memory = json.loads(json.dumps(policy.decide(first).memory, allow_nan=False))
    later = policy.decide(second, memory, previous_action=first["action"])
    assert later.probabilities[1] == pytest.approx(treated[frame.income.isna()][1])


def test_blanks_that_training_never_met_are_refused(incomes):
    frame, data, with_blanks = incomes
    whole = load(frame.dropna(subset="income"), covariates="income")
    posterior = fitted(whole, confounders="income")
    with pytest.raises(causalrl.DataError, match="no blanks in training"):
        causalrl.audit(above(0), posterior, data)
    policy = causalrl.baselines(whole)["unaware"]
    with pytest.raises(causalrl.DataError, match="'income' is missing"):
        policy.action_probabilities(frame)
    with pytest.raises(causalrl.DataError, match="none when the policy was trained"):
        causalrl.audit(policy, with_blanks, data)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_randomised_study_with_no_states(steps):
    rng = np.random.default_rng(2)
    group, action = rng.integers(2, size=600), rng.integers(2, size=(600, steps))
    frame = table(group, action=action, reward=action + rng.normal(size=action.shape))
    data = load(frame, states=[], randomised=True)
    posterior = fitted(data)
    assert effect(posterior, data).mean == pytest.approx(steps, abs=0.25)
    result = causalrl.audit(causalrl.fqi(data, posterior), posterior, data, tolerance=0.05)
    assert result.verdict == "pass" and result.action_shares[1] == 1
    page = result.to_html()
    assert "What each arm does" in page and "onfounding" not in page + repr(result)
    with pytest.raises(causalrl.CausalRLError, match="declared randomised"):
        result.confounding_sensitivity()
