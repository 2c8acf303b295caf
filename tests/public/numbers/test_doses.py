"""A numeric action, on processes whose best dose and whose shifts are known."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from cohorts import ROLES, fitted, load, table
from scipy import stats
from sklearn.tree import DecisionTreeRegressor

import causalrl
from causalrl.cli import main

QUICK = {"effort": 0.1, "progress": False}


def cohort(people=600, steps=3, seed=0, care=None):
    """The group adds 0.8 to the state, and the best dose is 5 + 1.2 times the rest of it."""
    rng = np.random.default_rng(seed)
    group = np.arange(people) % 2
    need, noise, whim = rng.normal(size=(3, people, steps))
    state = need + 0.8 * group[:, None]
    dose = (care or (lambda state, whim: 4.6 + 0.5 * state + 1.8 * whim))(state, whim)
    reward = noise - (dose - 5 - 1.2 * need) ** 2 / 2
    return table(group, state=state, action=dose, reward=reward)


def mean_doses(policy, frame):
    chances = policy.action_probabilities(frame)
    return chances.to_numpy() @ chances.columns.to_numpy(float)


def loss(policy, frame):
    """What the policy loses to the best dose, at each decision. The best single dose loses 0.72."""
    chances = policy.action_probabilities(frame)
    best = 5 + 1.2 * (frame.state - 0.8 * frame.group).to_numpy()
    misses = chances.columns.to_numpy(float) - best[:, None]
    return (chances.to_numpy() * misses**2 / 2).sum(1).mean()


@pytest.fixture(scope="module")
def study():
    frame = cohort()
    data = load(frame, numeric="action")
    posterior = fitted(data)
    return SimpleNamespace(frame=frame, data=data, posterior=posterior, model=(posterior, data))


@pytest.fixture(scope="module")
def policy(study):
    return causalrl.fqi(study.data, study.posterior, progress=False)


def test_the_policy_finds_the_best_dose_and_gives_it_in_both_worlds(study, policy):
    frame = study.frame
    other = frame.assign(group=1 - frame.group, state=frame.state + 0.8 * (1 - 2 * frame.group))
    assert loss(policy, frame) < 0.12
    assert abs(mean_doses(policy, frame) - mean_doses(policy, other)).mean() < 0.2


def test_a_rule_has_its_shift_its_share_and_its_value(study):
    rule = causalrl.Rule(lambda now: 4.6 + now.state)
    result = causalrl.audit(rule, *study.model, margin=0.3, tolerance=0.05, gamma=0, **QUICK)
    assert result.shift.mean == pytest.approx(0.8, abs=0.12)
    assert result.margin == 0.3 and result.unfairness.mean > 0.95 and result.verdict == "fail"
    assert result.value.mean == pytest.approx(-(0.4**2 + 0.2**2) / 2, abs=0.15)
    assert causalrl.audit(rule, *study.model, margin=2, **QUICK).unfairness.mean < 0.01
    assert json.loads(json.dumps(result.to_dict()))["margin"] == 0.3


def test_a_single_dose_never_moves(study):
    result = causalrl.audit(
        causalrl.Rule(lambda now: np.full(len(now), 5.13)), *study.model, **QUICK
    )
    assert result.shift.mean == result.unfairness.mean == 0


def test_the_care_shifts_by_what_it_passes_on(study):
    result = causalrl.audit(causalrl.LoggedCare(), *study.model, **QUICK)
    assert result.shift.mean == pytest.approx(0.4, abs=0.15)


def test_do_takes_any_dose(study):
    worlds = study.posterior.counterfactuals(study.data, do={"action": 5.37}, draws=20)
    assert worlds["reward"].mean() == pytest.approx(-(0.37**2 + 1.44) / 2, abs=0.15)


def test_value_without_the_model(study):
    rule = causalrl.Rule(lambda now: 4.6 + now.state)
    found = causalrl.off_policy_value(rule, study.data, gamma=0)
    assert found.fqe.mean == pytest.approx(-0.1, abs=0.25)
    with pytest.raises(causalrl.CausalRLError, match="dose"):
        causalrl.off_policy_value(causalrl.Rule(lambda now: 40 + 0 * now.state), study.data)


def test_a_saved_policy_serves_the_audited_dose(study, policy, tmp_path):
    policy.save(tmp_path / "dose.policy")
    served = causalrl.load(tmp_path / "dose.policy")
    first, second = study.frame[:2].to_dict("records")
    decision = served.decide(first, first_visit=True)
    memory = json.loads(json.dumps(decision.memory))
    later = served.decide(second, memory, previous_action=first["action"])
    assert [decision.action, later.action] == pytest.approx(mean_doses(policy, study.frame)[:2])


def test_a_visit_with_no_decision_has_no_dose_and_spoils_no_other():
    frame = cohort(100)
    frame.loc[frame.time == 1, "action"] = np.nan
    unaware = causalrl.baselines(load(frame, numeric="action", stages={"action": [0, 2]}))[
        "unaware"
    ]
    assert np.array_equal(np.isnan(mean_doses(unaware, frame)), frame.time == 1)


def test_the_candidates_may_be_given(study):
    policy = causalrl.fqi(study.data, study.posterior, doses=[3, 5, 7], budget=None, **QUICK)
    assert list(policy.action_probabilities(study.frame).columns) == [3, 5, 7]
    assert loss(policy, study.frame) < 0.4


def test_a_policy_keeps_to_the_doses_that_such_a_person_got():
    """More is always better, but nobody gets much more than their state."""
    frame = cohort(care=lambda state, whim: 10 + 3 * state + 0.5 * whim)
    frame["reward"] = frame.action + np.random.default_rng(1).normal(size=len(frame))
    unaware = causalrl.baselines(load(frame, numeric="action"))["unaware"]
    excess = mean_doses(unaware, frame) - (10 + 3 * frame.state)
    assert excess.median() > 0.5 and excess.quantile(0.99) < 2


def test_the_best_single_dose_is_one_with_which_people_began():
    frame = cohort(300, care=lambda state, whim: 10 + 10 * np.arange(3) + whim)
    frame["reward"] = frame.action + np.random.default_rng(1).normal(size=len(frame))
    data = load(frame, numeric="action")
    rule = causalrl.Rule(lambda now: np.full(len(now), 12))
    gains = causalrl.audit(rule, fitted(data), data, gamma=0, **QUICK).gains
    assert gains["mean"].abs().min() < 1.5 and gains["mean"].min() > -1.5


def test_all_doses_beyond_a_groups_are_withheld():
    frame = cohort()
    frame["action"] = frame.action.mask(frame.group == 1, frame.action.clip(upper=6))
    frame["reward"] = frame.action
    with pytest.warns(causalrl.CausalRLWarning, match="never got the dose"):
        unaware = causalrl.baselines(load(frame, numeric="action"))["unaware"]
    assert 5.5 < mean_doses(unaware, frame).max() < 6.5


def test_the_care_keeps_a_dose_or_gives_none_as_often_as_the_records_do():
    frame = cohort(500, 5, care=lambda state, whim: np.exp(3 + 0.2 * state + 0.3 * whim))
    rng = np.random.default_rng(2)
    kept = (rng.random(len(frame)) < 0.5) & (frame.time > 0)
    frame["action"] = frame.action.mask(rng.random(len(frame)) < 0.2, 0).mask(kept).ffill()
    frame["reward"] = rng.normal(size=len(frame))
    posterior = fitted(load(frame, numeric="action"))
    simulated = posterior.simulate(3000, causalrl.LoggedCare(), horizon=5).to_frame().dropna()

    def shares(rows):
        same = rows.action == rows.groupby("id").action.shift()
        return [same.mean(), (rows.action == 0).mean(), rows.action.mean() / 20]

    assert shares(simulated) == pytest.approx(shares(frame), abs=0.04)
    assert simulated.action.min() == 0


@pytest.mark.parametrize("unit", [1, 0.5, 50])
@pytest.mark.parametrize("highest", [2, 200])
def test_a_doubled_dose_counts_in_any_unit_and_beside_rare_high_ones(unit, highest):
    frame = cohort(
        200, care=lambda state, whim: unit * np.where(whim > 1.6, highest, 1 + (whim > 0))
    )
    data = load(frame, numeric="action", reward=None)
    rule = causalrl.Rule(lambda now: unit * (1 + now.group))
    assert causalrl.audit(rule, fitted(data), data, **QUICK).unfairness.mean == 1


def test_the_cares_shift_is_the_recorded_gap_when_doses_have_two_peaks():
    frame = cohort(500)
    rng = np.random.default_rng(1)
    high = rng.random(len(frame)) < 0.3 + 0.25 * frame.group
    frame["action"] = np.where(high, 100, 20) + 3 * rng.normal(size=len(frame))
    data = load(frame, numeric="action", reward=None)
    shift = causalrl.audit(causalrl.LoggedCare(), fitted(data), data, **QUICK).shift
    assert shift.mean == pytest.approx(frame.groupby("group").action.mean().diff()[1], abs=1.5)


def test_a_fair_policys_dose_is_supported_in_every_group():
    frame = cohort(care=lambda state, whim: 20 + state + whim)
    frame["reward"] = frame.action + np.random.default_rng(1).normal(size=len(frame))
    data = load(frame, numeric="action")
    excess = mean_doses(causalrl.fqi(data, fitted(data), **QUICK), frame) - (20 + frame.state)
    assert excess.groupby(frame.group).median().between(1, 2.2).all()


def test_heaps_do_not_pass_for_an_effect_of_the_group():
    rng = np.random.default_rng(0)
    level = rng.lognormal(4, 0.3, (600, 1))
    heaped = np.where(rng.random(level.shape) < 0.9, level.round(-1), level.round())
    frame = table(rng.integers(4, size=600), state=heaped, action=rng.integers(2, size=(600, 1)))
    data = load(frame, reward=None)
    rule = causalrl.Rule(lambda now: (now.state > 55).astype(int))
    assert causalrl.audit(rule, fitted(data), data, **QUICK).unfairness.interval()[0] == 0


@pytest.mark.long
def test_a_budget_holds_for_the_stated_margin(study):
    posterior = causalrl.SCM.default(study.data).fit(study.data)
    policy = causalrl.fqi(study.data, posterior, budget=0.1, margin=0.5, **QUICK)
    result = causalrl.audit(policy, posterior, study.data, margin=0.5, seed=5, **QUICK)
    assert policy.certificate and result.unfairness.mean < 0.1
    assert loss(policy, study.frame) < 0.2


@pytest.mark.long
def test_a_confident_policy_gains_on_the_care(study):
    policy = causalrl.fqi(study.data, study.posterior, confidence=0.9, **QUICK)
    assert policy.improvement.probability > 0.9
    assert loss(policy, study.frame) < 0.5  # The care loses 1.9.


@pytest.mark.long
@pytest.mark.parametrize(
    "q",
    [causalrl.Neural((32,)), DecisionTreeRegressor(min_samples_leaf=20, random_state=0)],
    ids=["net", "trees"],
)
def test_other_q_functions_read_the_dose(study, q):
    policy = causalrl.fqi(study.data, study.posterior, q=q, gamma=0, **QUICK)
    assert loss(policy, study.frame) < 0.5
    assert causalrl.audit(policy, *study.model, gamma=0, **QUICK).unfairness.mean < 0.15


@pytest.mark.long
def test_the_frontier_runs_from_one_dose_to_the_best(study):
    results = causalrl.frontier(study.data, study.posterior, gamma=0, **QUICK)
    assert results["constant"].shift.mean == 0
    assert results["fair"].value.mean - results["constant"].value.mean > 0.5
    assert results["fair"].shift.mean < 0.2


@pytest.mark.long
def test_the_command_reports_in_the_doses_units(study, tmp_path, capsys):
    study.frame.to_csv(tmp_path / "visits.csv", index=False)
    roles = [word for role, name in ROLES.items() for word in (f"--{role}", name)]
    options = [
        "--numeric",
        "action",
        "--margin",
        "0.5",
        "--doses",
        *["2", "3", "4", "5", "6", "7", "8"],
    ]
    options += ["--care-only", "--out", str(tmp_path / "out")]
    main(["audit", str(tmp_path / "visits.csv"), *roles, *options])
    assert "shift" in capsys.readouterr().out
    assert "more than 0.5" in (tmp_path / "out/report.html").read_text("utf-8")


def test_the_share_that_moves_is_that_of_a_normal_gap():
    """With a gap of 0.8 in the state, a dose of state² moves by |1.6 need + 0.64|."""
    data = load(cohort(2000, 1), numeric="action")
    rule = causalrl.Rule(lambda now: 4 + now.state**2)
    result = causalrl.audit(rule, fitted(data), data, margin=1, **QUICK)
    gap = stats.foldnorm(0.4, scale=1.6)
    assert result.shift.mean == pytest.approx(gap.mean(), abs=0.15)
    assert result.unfairness.mean == pytest.approx(gap.sf(1), abs=0.06)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, "numeric='action'"),
        ({"numeric": "state"}, "'state'"),
        ({"numeric": "action", "allowed": {5: "state > 0"}}, "allowed"),
        ({"numeric": "action", "worlds": {"action": [1, 2]}}, "worlds"),
    ],
)
def test_refusals_name_their_cause(change, words):
    with pytest.raises(causalrl.DataError, match=words):
        load(cohort(50), **change)


def test_a_dose_with_its_unit_is_refused_by_row():
    frame = cohort(50).astype({"action": object})
    frame.loc[7, "action"] = "5 mg"
    with pytest.raises(causalrl.DataError, match=r"row 7 has '5 mg'"):
        load(frame, numeric="action")


def test_labels_have_no_margin(linear):
    with pytest.raises(causalrl.CausalRLError, match="numeric="):
        causalrl.audit(linear.policy, linear.posterior, linear.data, margin=1)


def test_the_table_comes_back_as_it_was(study):
    pd.testing.assert_series_equal(study.data.to_frame().action.dropna(), study.frame.action)
