"""Value is for the policy as it will be used, and for the people who were audited."""

import numpy as np
import pytest
from cohorts import above, always, chain, coins, fitted, load, table
from scipy import stats

import causalrl
from causalrl.evaluation.resampling import bootstrap_weights

pytestmark = pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")


def audited(policy, posterior, data, **options):
    return causalrl.audit(policy, posterior, data, gamma=1, effort=0.3, **options)


def before(values):
    return np.pad(values, ((0, 0), (1, 0)))[:, :-1]


def test_value_and_shares_meet_each_group_s_blanks_but_no_skipped_visit():
    rng, group, action, state, luck = coins(1000, 3)
    blank = rng.random(state.shape) < 0.6 * group[:, None]
    seen = np.where(blank, np.nan, state)
    frame = table(group, state=seen, action=action, reward=action + 0.1 * luck)
    data = load(frame[(frame.time != 1) | (rng.random(len(frame)) < 0.6)])
    posterior = fitted(data)
    result = audited(above(0), posterior, data, horizon=5)
    np.testing.assert_allclose(result.value_by_group["mean"], [2.5, 1.0], atol=0.15)
    assert result.action_shares[1] == pytest.approx(0.35, abs=0.02)
    # With nothing blank, as deployed unfairness is, this rule never reads the group.
    on_blanks = causalrl.Rule(lambda now: (now.state.isna() & (now.group == 1)) * 1)
    assert audited(on_blanks, posterior, data).deployed_unfairness.mean == 0


def test_action_shares_are_those_in_use():
    rng, group, _, noise, luck = coins(600, 4)
    action = rng.random(noise.shape) < 0.1
    data = load(table(group, state=4 * before(action) + noise, action=action, reward=luck))
    result = audited(above(0), fitted(data), data)
    # Once treated, always treated: 1/2, 3/4, 7/8 and 15/16.
    assert result.action_shares[1] == pytest.approx(49 / 64, abs=0.02)
    assert [*result.to_dict()["action_shares"].values()] == result.action_shares.tolist()
    np.testing.assert_allclose(result.shares_by_group[1], 0.54, atol=0.04)
    assert f"{result.action_shares[1]:.0%}" in repr(result)


@pytest.mark.parametrize("blanks", [0, 0.2])
def test_value_is_for_the_audited_people(blanks):
    rng, group, action, noise, luck = coins(1500, 2)
    state = chain(noise)
    reward = action * state + 2 * group[:, None] + 0.3 * luck
    seen = np.where(rng.random(state.shape) < blanks, np.nan, state)
    data = load(table(group, state=seen, action=action, reward=reward))
    chosen = np.flatnonzero((seen[:, 0] > 0) & (group == 1) | (np.arange(1500) % 8 == 0))
    result = audited(always(1), fitted(data), data.take(chosen))
    own = 1.5 * state[chosen, 0] + 4 * group[chosen]
    assert result.value.mean == pytest.approx(own.mean(), abs=0.12)
    assert 0.8 < result.value.draws.std() / stats.sem(own) < 1.4
    assert abs(result.gains.loc["best constant", "mean"]) < 1e-9
    gain = result.gains.loc["logged care", "mean"]
    assert gain == pytest.approx(0.75 * state[chosen, 0].mean(), abs=0.08)


def test_a_known_process_keeps_its_own_people():
    truth = causalrl.process("linear")
    data = truth.simulate(300, horizon=3)
    high = data.take(np.flatnonzero(data.values["state"][:, 0] > 0))
    assert audited(always(1), truth, high).value.mean == audited(always(1), truth, data).value.mean


def test_the_groups_shares_vary_by_site():
    rng, _, action, state, luck = coins(1000, 1)
    site = np.arange(1000) // 100
    group = (rng.random(1000) < rng.random(10)[site]) * 1
    frame = table(group, state=state, action=action, reward=2 * group[:, None] + 0.3 * luck)
    data = load(frame.assign(site=site), cluster="site")
    means = frame.reward.groupby(site).mean()
    expected = stats.t.interval(0.9, 9, means.mean(), means.sem())
    found = audited(always(1), fitted(data), data).value.interval()
    assert np.ptp(found) == pytest.approx(np.ptp(expected), rel=0.25)


@pytest.mark.parametrize("sizes", [np.ones(5), np.ones(20), 1 / np.arange(1, 13)])
def test_intervals_hold_with_few_sites(sizes):
    rng = np.random.default_rng(0)
    held = []
    for means in rng.normal(size=(1000, len(sizes))):
        weights = sizes * bootstrap_weights(sizes, 200, rng)
        lower, upper = causalrl.Estimate(weights @ means / weights.sum(1)).interval()
        held.append(lower < 0 < upper)
    assert 0.85 < np.mean(held) < 0.94


@pytest.mark.parametrize("cause", ["action", "reward", "action and state", "state on a last row"])
def test_dropout_may_depend_on_the_last_action_and_reward(cause):
    rng, group, action, noise, luck = coins(5000, 3)
    # A lucky reward raises the next state, which raises the next reward.
    state = before(action + luck) + 0.5 * noise
    reward = state + luck
    chance = {
        "action": 0.5 * action,
        "reward": 0.6 * stats.norm.cdf(2 * luck),
        "action and state": 0.6 * stats.norm.cdf((2 * action - 1) * (state - 0.5) + luck),
        "state on a last row": 0.5 * (state > 0.5),
    }[cause]
    leaves = rng.random(state.shape) < chance
    frame = table(group, state=state, action=action, reward=reward)
    if cause == "state on a last row":
        leaves[:, 0] = False
        frame.loc[leaves.ravel(), ["action", "reward"]] = np.nan
    data = load(frame[(leaves.cumsum(1) == leaves).ravel()])
    found = causalrl.off_policy_value(always(1), data, gamma=1)
    assert found.logged_care.mean == pytest.approx(1, abs=0.15)
    assert found.fqe.mean == pytest.approx(2, abs=0.2)
    assert found.doubly_robust.mean == pytest.approx(2, abs=0.3)


def test_a_reward_may_be_lost_by_its_own_action():
    rng, group, action, state, luck = coins(3000, 2)
    lost = rng.random(state.shape) < 0.7 * action
    reward = np.where(lost, np.nan, action + 0.3 * luck)
    data = load(table(group, state=state, action=action, reward=reward))
    found = causalrl.off_policy_value(always(1), data, gamma=1)
    assert found.logged_care.mean == pytest.approx(1, abs=0.05)
