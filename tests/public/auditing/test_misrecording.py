"""The sensitivity to a group that is recorded wrongly, against the true groups."""

import numpy as np
import pytest
from cohorts import above, fitted, load, observed, table, worlds

import causalrl


def test_a_policy_that_passes_on_wrong_labels_gets_its_true_unfairness():
    group, action, states = worlds(
        lambda g, e: g + e, lambda g, x, a, e, t: 0.5 * x + 0.5 * g + e, 1500, 0, 3
    )
    wrong = np.random.default_rng(1).random(len(group)) < 0.15
    frame = observed(group, action, states).assign(group=np.repeat(group ^ wrong, 4))
    data = load(frame)
    # It takes off the gap between the labels, which is 70% of that between the groups.
    gap = frame.groupby("group").state.mean().diff()[1]
    rule = causalrl.Rule(lambda now: (now.state - gap * now.group > 0.15) * 1)
    one, other = (states[g, :, :-1] - gap * (g ^ wrong)[:, None] > 0.15 for g in (0, 1))

    result = causalrl.audit(rule, fitted(data), data, tolerance=0.08)
    assert result._ruling.leaning == "pass" and (one != other).mean() > 0.15
    analysis = result.misrecording_sensitivity([0.03, 0.15])
    none, few, many = analysis.table["mean"]
    assert none < few < many / 3  # Each row is for its own share, whatever the records suggest.
    found = analysis.table.loc[0.15]
    assert found["mean"] == pytest.approx((one != other).mean(), abs=0.03)
    assert found["verdict"] == "fail" and 0 < analysis.tipping_point < 0.1
    assert "recorded wrongly" in result.to_html(sensitivity=[analysis])


def error_with_a_confounder(seed):
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=1000)
    age = rng.normal(2 * group)
    one, other = 0.3 * age + np.c_[[0, 1]] + rng.normal(size=1000)
    state = np.where(group, other, one)[:, None]
    frame = table(
        group ^ (rng.random(1000) < 0.15), state=state, action=rng.integers(2, size=(1000, 1))
    )
    data = load(frame.assign(age=age), covariates="age", reward=None)
    result = causalrl.audit(above(0.5), fitted(data, confounders="age"), data, effort=0.1)
    found = result.misrecording_sensitivity(0.15).table["mean"][0.15]
    return found - ((one > 0.5) != (other > 0.5)).mean()


@pytest.mark.long
def test_a_confounder_tells_of_the_true_group():
    # One study's error has an SD of about 0.06. Without the confounder, it is 0.13 too low.
    assert np.mean([*map(error_with_a_confounder, range(6))]) == pytest.approx(0, abs=0.05)


def test_the_care_s_gap_grows_by_the_known_factor():
    rng = np.random.default_rng(2)
    group = rng.integers(2, size=4000)
    action = rng.random((4000, 1)) < 0.3 + 0.4 * group[:, None]
    data = load(table(group ^ (rng.random(4000) < 0.2), action=action), states=[], reward=None)
    care = causalrl.audit(causalrl.LoggedCare(), fitted(data), data)
    found = care.misrecording_sensitivity([0.2]).table["mean"]
    assert found[0.2] == pytest.approx(found[0] / 0.6, abs=0.03)


def test_what_cannot_be_tried_is_refused(linear):
    result = causalrl.audit(linear.policy, linear.truth, linear.data, effort=0.05)
    with pytest.raises(causalrl.CausalRLError, match="lies from 0"):
        result.misrecording_sensitivity([15])
    with pytest.raises(causalrl.CausalRLError, match="fits the model again"):
        result.misrecording_sensitivity()
