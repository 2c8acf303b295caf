"""An audit among the people who meet a condition, and gains by group."""

import numpy as np
import pytest
from cohorts import above, fitted, load, table
from scipy import stats

import causalrl

ALWAYS, NEVER = above(-np.inf), above(np.inf)


@pytest.fixture(scope="module")
def study():
    """The group moves the state by 1. The care reads the group, and treatment helps only group 1
    and those whose state is high."""
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=2000)
    state = rng.normal(size=(2000, 1)) + group[:, None]
    action = rng.random(state.shape) < 0.3 + 0.4 * group[:, None]
    reward = action * (state + group[:, None]) + rng.normal(size=state.shape)
    frame = table(group, state=state, action=action, reward=reward).assign(
        age=rng.integers(20, 80, 2000)
    )
    data = load(frame, covariates="age")
    return fitted(data), data, frame


def test_value_and_unfairness_are_those_of_the_people_picked(study):
    posterior, data, frame = study
    policies = {"always": ALWAYS, "never": NEVER, "rule": above(0.5)}
    results = causalrl.audit(policies, posterior, data, among="state > 0 and group == 0")
    picked = frame[(frame.state > 0) & (frame.group == 0)]
    effect = results["always"].value - results["never"].value
    assert effect.mean == pytest.approx(picked.state.mean(), abs=0.15)
    assert results["rule"].unfairness.mean == pytest.approx((picked.state < 0.5).mean(), abs=0.02)
    assert results["rule"].deployed_unfairness.mean == pytest.approx(
        (picked.state < 0.5).mean(), abs=0.03
    )
    assert results["rule"].by_person.index.sort_values().tolist() == picked.id.tolist()
    assert results.provenance()["among"] in repr(results)
    # Picking by a first state must not make its mechanism look wrong.
    assert all(check.passed for check in results["rule"].checks)


def test_those_whom_a_rule_selected_are_not_said_to_be_treated_fairly(study):
    result = causalrl.audit(above(0), *study[:2], among="state > 0", tolerance=0.05)
    assert result.verdict == "fail" and not result.constant
    with pytest.raises(causalrl.CausalRLError, match="picked by 'state'"):
        _ = result.disparity
    assert "Where the gap" not in result.to_html()


def test_the_care_among_one_group_is_learnt_from_both(study):
    posterior, data, _ = study
    care = causalrl.audit(causalrl.LoggedCare(), posterior, data, among="group == 1")
    assert care.unfairness.mean == pytest.approx(0.4, abs=0.05)
    with pytest.raises(causalrl.CausalRLError, match="all in one"):
        _ = care.disparity


def test_a_known_model_takes_the_subgroup_s_first_states_too(linear):
    values = [
        causalrl.audit(NEVER, linear.truth, linear.data, among=x, horizon=1).value.mean
        for x in ("state > 1", "state < -1", "state > -99")
    ]
    assert (values[0] - values[2]) * (values[1] - values[2]) < -0.01


def test_a_flaw_in_the_subgroup_alone_bars_a_pass(study):
    *_, frame = study
    odd = (frame.age == 50) | (frame.age == 51)
    data = load(frame.assign(reward=frame.reward + 2 * odd), covariates="age")
    result = causalrl.audit(above(9), fitted(data), data, among="age in (50, 51)")
    assert "subgroup predictions" in [check.name for check in result.checks if not check.passed]


def test_gains_by_group_are_the_true_ones(study):
    posterior, data, _ = study
    gains = causalrl.audit(above(0), posterior, data).gains_by_group["mean"]
    treated = stats.norm.pdf(0), 2 * stats.norm.cdf(1) + stats.norm.pdf(1)
    assert gains["logged care"].tolist() == pytest.approx([treated[0], treated[1] - 1.4], abs=0.12)
    assert gains["best constant"].tolist() == pytest.approx([treated[0], treated[1] - 2], abs=0.12)


@pytest.mark.parametrize(
    ("among", "said"),
    [
        ("weight > 3", "can only name"),
        ("age > 200", "Nobody who faced"),
        ("action_prev == 1", "nobody has 'action_prev'"),
        ("__import__('os')", "not a comparison"),
        (True, "must be text"),
    ],
)
def test_a_wrong_condition_is_refused(study, among, said):
    with pytest.raises(causalrl.DataError, match=said):
        causalrl.audit(ALWAYS, *study[:2], among=among)


def test_people_whose_first_row_cannot_tell_are_named(study):
    posterior, _, frame = study
    data = load(frame.assign(state=frame.state.mask(frame.id < 3)), covariates="age")
    with pytest.warns(causalrl.CausalRLWarning, match="Left out 3 people"):
        causalrl.audit_score(
            lambda now: now.age, posterior, data, among="not state > 0", effort=0.1
        )
