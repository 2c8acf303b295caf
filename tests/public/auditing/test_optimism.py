"""A policy that is audited on the people whom it learnt from gets no credit for their luck."""

import numpy as np
import pytest
from cohorts import coins, fitted, load, reloaded, table

import causalrl


def futile(seed, people=150):
    """No action does anything, so every policy's true value is 0."""
    rng, group, _, _, luck = coins(people, 2, seed)
    states = {f"x{k}": rng.normal(size=luck.shape) for k in range(3)}
    action = rng.integers(6, size=luck.shape)
    return load(table(group, action=action, reward=luck, **states), states=list(states))


def audited(policy, posterior, data):
    return causalrl.audit(policy, posterior, data, effort=0.7)


@pytest.fixture(scope="module")
def study():
    data = futile(0)
    posterior = fitted(data)
    return data, posterior, causalrl.baselines(data)["full"]


@pytest.mark.long
def test_where_nothing_can_be_gained_nothing_is_on_average():
    gains, luck = [], []
    for data in map(futile, range(6)):
        posterior = fitted(data)
        result = audited(causalrl.fqi(data, posterior, simulate=False), posterior, data)
        gains.append(result.gains.loc["logged care"])
        luck.append(result.optimism)
    left = np.mean([gain["mean"] for gain in gains])
    assert np.mean(luck) > 0.15 and -0.2 < left < 0.05
    assert sum(gain.lower > 0 for gain in gains) == 0


def test_a_real_gain_is_kept():
    _, group, action, state, luck = coins(600, 3)
    data = load(table(group, state=state, action=action, reward=action * state + luck))
    posterior = fitted(data)
    result = audited(causalrl.fqi(data, posterior), posterior, data)
    assert result.optimism < 0.03
    assert result.gains.loc["logged care", "mean"] == pytest.approx(2.71 * 0.399, abs=0.15)


def test_it_follows_the_people_through_saving_a_tree_and_other_audited_data(study, tmp_path):
    data, posterior, policy = study
    found = audited(policy, posterior, data).optimism
    assert found > 0.1
    assert (
        audited(reloaded(policy, tmp_path), reloaded(posterior, tmp_path), data).optimism == found
    )
    assert audited(policy, posterior, futile(1)).optimism == found
    assert audited(causalrl.fqi(data, posterior), posterior, data).optimism > 0
    assert audited(causalrl.decision_tree(policy, data), posterior, data).optimism > found / 3
    assert audited(causalrl.baselines(data)["unaware"], posterior, data).optimism > found / 3
    part = data.take(np.arange(100))
    assert audited(causalrl.baselines(part)["unaware"], posterior, data).optimism > 0.03


def test_there_is_none_without_shared_people(study):
    data, posterior, policy = study
    other = futile(1)
    assert audited(policy, fitted(other), data).optimism is None
    assert audited(causalrl.Rule(lambda now: 0), posterior, data).optimism is None
    tree = causalrl.decision_tree(causalrl.Rule(lambda now: (now.x0 > 0) * 1), data)
    assert audited(tree, posterior, data).optimism is None


def test_without_the_records_it_says_that_it_cannot_correct(study, tmp_path):
    _, posterior, policy = study
    result = audited(policy, reloaded(posterior, tmp_path), futile(1))
    assert result.optimism is None and "The value may be too high" in " ".join(result.reasons)


def test_a_policy_that_is_the_best_constant_does_not_lose_to_it():
    _, group, action, state, luck = coins(300, 1, seed=2)
    data = load(table(group, state=(state > 9) + group[:, None] * 1.0, action=action, reward=luck))
    posterior, policy = fitted(data), causalrl.baselines(data)["unaware"]
    result = audited(policy, posterior, data)
    gain = result.gains.loc["best constant"]
    assert result.optimism > 0 and gain.lower <= 0 <= gain.upper
