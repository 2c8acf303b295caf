"""A numeric attribute, which adds 0.03 a year to a standard normal state."""

import numpy as np
import pytest
from cohorts import above, fitted, load, table
from scipy import stats

import causalrl

QUICK = {"effort": 0.1, "progress": False}


def cohort(age=None, people=1200):
    rng = np.random.default_rng(0)
    drawn = rng.uniform(20, 80, people).round(1)
    age = drawn if age is None else np.full(people, age)
    need, noise = rng.normal(size=(2, people, 2))
    action = rng.integers(2, size=need.shape)
    state = need + 0.03 * (age[:, None] - 50)
    return table(age, state=state, action=action, reward=action * need + noise)


@pytest.fixture(scope="module")
def model():
    data = load(cohort(), numeric="group", worlds={"group": [30, 70]})
    return fitted(data), data


def test_a_threshold_is_crossed_as_often_as_the_normal_says(model):
    result = causalrl.audit(above(0), *model, **QUICK)
    assert result.unfairness.mean == pytest.approx(2 * stats.norm.cdf(0.6) - 1, abs=0.05)


def test_each_person_is_moved_from_their_own_age(model):
    posterior, data = model
    found = posterior.counterfactuals(data, draws=40)["state"].mean("draw").values
    for world, age in enumerate([30, 70]):
        true = cohort(age).state.to_numpy().reshape(-1, 2)
        assert abs(found[world, :, :2] - true).mean() < 0.08


def test_a_fair_policy_serves_any_age(model, tmp_path):
    posterior, data = model
    causalrl.fqi(data, posterior, **QUICK).save(tmp_path / "fair.policy")
    policy = causalrl.load(tmp_path / "fair.policy")
    young, old = (policy.action_probabilities(cohort(age))[1] for age in (23.4, 77))
    assert abs(young - old).mean() < 0.08
    assert ((young > 0.5).to_numpy() == (cohort(50).state > 0)).mean() > 0.9
    visit = cohort(41.5).iloc[0].to_dict()
    assert policy.decide(visit, first_visit=True).action == (young.iloc[0] > 0.5)


@pytest.mark.parametrize("among", [None, "group >= 78"])
def test_a_rule_that_turns_beyond_the_compared_ages_does_not_pass(model, among):
    rule = causalrl.Rule(lambda now: (now.group < 78).astype(int))
    result = causalrl.audit(rule, *model, tolerance=0.05, among=among, **QUICK)
    assert result.verdict != "pass"
    assert [x.outcome for x in result.checks if x.name == "compared values"] == ["failed"]


@pytest.mark.parametrize("worlds", [[30, 70], [60, 70]])
def test_care_that_turns_at_an_age_is_not_smoothed_over(worlds):
    frame = cohort(people=500)
    noise = np.random.default_rng(1).normal(size=len(frame))
    frame["action"] = 60 - 20 * (frame.group >= 65) + 5 * noise
    data = load(frame, numeric=["group", "action"], worlds={"group": worlds})
    shift = causalrl.audit(causalrl.LoggedCare(), fitted(data), data, **QUICK).shift
    assert shift.mean == pytest.approx(20, abs=1.5)


def test_an_age_goes_with_a_labelled_attribute():
    frame = cohort().assign(sex=lambda rows: np.where(rows.id % 2, "F", "M"))
    frame["state"] += 0.5 * (frame.sex == "F")
    data = load(frame, sensitive=["group", "sex"], numeric="group", worlds={"group": [30, 70]})
    result = causalrl.audit(above(0.25), fitted(data), data, **QUICK)
    assert len(data.schema.world_names) == 4
    assert result.unfairness.mean == pytest.approx(2 * stats.norm.cdf(0.85) - 1, abs=0.06)


def test_the_default_worlds_are_a_low_a_middle_and_a_high_age():
    marks = load(cohort(), numeric="group").schema.columns["group"].marks
    assert marks == pytest.approx((26, 50, 74), abs=2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, "numeric='group'"),
        ({"numeric": "group", "worlds": {"group": [30]}}, "two or more"),
        ({"numeric": "group", "worlds": {"group": [30, 95]}}, "95"),
    ],
)
def test_refusals_name_their_cause(change, words):
    with pytest.raises(causalrl.DataError, match=words):
        load(cohort(people=100), **change)
