"""Value without the causal model."""

import numpy as np
import pandas as pd
import pytest
from cohorts import GAIN, RISE, fitted, holds, load, small_problem, small_q, small_value, table

import causalrl

BEST = causalrl.Rule(lambda now: 1 - now.state)


@pytest.fixture(scope="module")
def data():
    return load(small_problem(6000, seed=0, treated=(0.4, 0.7), horizon=3))


def test_fqe_matches_dynamic_programming(data):
    for horizon in (1, 3):
        found = causalrl.off_policy_value(BEST, data, horizon=horizon)
        lower, upper = found.fqe.interval(0.99)
        assert lower < small_value([1, 0], horizon) < upper < lower + 0.2
    each = small_q(3, [1, 0])[[0, 1], [1, 0]][data.values["state"][:, 0].astype(int)]
    np.testing.assert_allclose(found.by_person, each, atol=0.15)
    assert 200 < found.effective_sample_size < 2000


def test_the_doubly_robust_value_survives_either_wrong_model(data):
    truth, wrong = small_value([1, 0], 3), causalrl.Rule(lambda now: np.full((len(now), 2), 0.5))
    blind = causalrl.off_policy_value(BEST, data, outcome="constant")
    assert abs(blind.fqe.mean - truth) > 0.3
    assert blind.doubly_robust.mean == pytest.approx(truth, abs=0.1)
    assert causalrl.off_policy_value(BEST, data, logging=wrong).doubly_robust.mean == pytest.approx(
        truth, abs=0.06
    )
    both = causalrl.off_policy_value(BEST, data, outcome="constant", logging=wrong)
    assert abs(both.doubly_robust.mean - truth) > 0.15


class FirstImpression(causalrl.Policy):
    """Always takes the action that the first state suggested."""

    def step(self, now, previous_action, memory):
        memory = memory or {"first": now.state.to_numpy()}
        return pd.Series(1 - memory["first"]), memory


def test_fqe_follows_a_policy_s_memory():
    truth = 0
    for first, share in enumerate([0.7, 0.3]):
        high = first
        for step in range(6):
            truth += share * 0.9**step * np.array([1 - high, high]) @ GAIN[:, 1 - first]
            high = np.array([1 - high, high]) @ RISE[:, 1 - first]
    found = causalrl.off_policy_value(FirstImpression(), load(small_problem(4000, seed=1)))
    assert found.fqe.mean == pytest.approx(truth, abs=0.1)


def test_a_wrong_model_s_value_is_flagged(data):
    optimistic = data.to_frame()
    optimistic["reward"] += 0.3
    right, wrong = (
        causalrl.audit(BEST, fitted(x), data.take(slice(1500)), effort=0.3)
        for x in (data, load(optimistic))
    )
    assert not right.values.disagrees.any()
    assert wrong.values.disagrees.tolist() == [False, True, True, False]


def test_confounding_bounds_start_at_the_audit_and_bracket_a_known_violation():
    rng = np.random.default_rng(0)
    hidden = rng.choice([-1, 1], (3000, 3))
    action = rng.random(hidden.shape) < np.where(hidden > 0, 2 / 3, 1 / 3)  # Odds of 2, or 1/2.
    reward = hidden + 0.5 * rng.normal(size=hidden.shape)  # The action does nothing.
    data = load(
        table(
            rng.integers(2, size=3000),
            state=rng.normal(size=(3000, 4)),
            action=action,
            reward=reward,
        )
    )
    result = causalrl.audit(
        causalrl.Rule(lambda now: 1), fitted(data, additive=True), data, effort=0.3
    )
    found = result.confounding_sensitivity((1.2, 2))
    assert tuple(found.table.loc[1]) == (
        result.value.mean,
        result.value.mean,
        *result.value.interval(),
    )
    assert found.table.lower[1.2] > 0 > found.table.lower[2] > -0.4
    assert 1.5 < found.tipping_point <= 2


def test_people_who_keep_one_arm_and_skip_visits_are_weighted_once():
    rng = np.random.default_rng(0)
    action = np.tile(rng.integers(2, size=(1000, 1)), 6)
    dead = rng.random(action.shape) < np.where(action, 0.1, 0.2)
    state = rng.normal(size=action.shape)
    frame = table(rng.integers(2, size=1000), state=state, action=action, reward=~dead, dead=dead)
    seen = (rng.random(action.shape) > 0.3) | dead | np.isin(np.arange(6), (0, 5))
    data = load(frame[(seen & (dead.cumsum(1) == dead)).ravel()], terminal="dead")
    found = causalrl.off_policy_value(causalrl.Rule(lambda now: 1), data, gamma=1)
    assert holds(found.doubly_robust, sum(0.9**t for t in range(1, 7)))
    assert found.effective_sample_size > 250 and np.ptp(found.doubly_robust.interval()) < 0.5


def test_survival_is_corrected_for_dropout_that_depends_on_the_state():
    """The frail die sooner and leave sooner, so those who stay look healthier than everyone."""
    rng = np.random.default_rng(0)
    frail = np.tile(rng.random((3000, 1)) < 0.5, 5)
    dead = rng.random(frail.shape) < np.where(frail, 0.3, 0.02)
    leaves = rng.random(frail.shape) < np.where(frail, 0.35, 0.03)
    gone, action = dead | leaves, rng.random(frail.shape) < 0.9
    frame = table(rng.integers(2, size=3000), state=frail, action=action, reward=~dead, dead=dead)
    data = load(frame[(gone.cumsum(1) == gone).ravel()], terminal="dead")
    truth = sum(0.7**t + 0.98**t for t in range(1, 6)) / 2
    for outcome in ("flexible", "constant"):
        found = causalrl.off_policy_value(
            causalrl.Rule(lambda now: 1), data, gamma=1, outcome=outcome
        )
        assert found.doubly_robust.mean == pytest.approx(truth, abs=0.1)
        assert found.logged_care.mean == pytest.approx(truth, abs=0.1)
    assert found.fqe.mean > truth + 0.2
