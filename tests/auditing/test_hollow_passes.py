"""Verdicts that the mean over the recorded decisions would get wrong."""

from dataclasses import replace

import numpy as np
import pytest
from cohorts import above, always, coins, fitted, load, table
from scipy import stats

import causalrl
from causalrl.api.posterior import fit_of
from causalrl.auditing.evidence import shown_by_records
from causalrl.auditing.verdict import Standard
from causalrl.evaluation.checks.check import Check

pytestmark = pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
CONCENTRATION = "steps and subgroups"


def rule(function):
    return causalrl.Rule(lambda now: function(now) * 1)


def audited(policy, model, tolerance=0.05):
    return causalrl.audit(policy, *model, tolerance=tolerance, effort=0.3)


def modelled(frame, **roles):
    data = load(frame, **roles)
    return fitted(data), data


def failed(result):
    return {check.name: check.finding for check in result.checks if check.outcome == "failed"}


def doubted(result, name):
    return replace(result, checks=(*result.checks, Check(name, False, 1.0, 0.0, "It is off.")))


@pytest.fixture(scope="module")
def plain():
    """The group affects nothing, and the actions are coin flips."""
    rng, group, action, state, luck = coins(1500, 6)
    frame = table(group, state=state, action=action, reward=luck)
    covariates = {
        "age": rng.uniform(20, 82, 1500),
        "weight": rng.normal(size=1500),
        "job": rng.choice([f"job {k}" for k in range(50)], 1500),
    }
    frame = frame.assign(**{name: x[frame.id] for name, x in covariates.items()})
    return modelled(frame, covariates=list(covariates))


@pytest.fixture(scope="module")
def shifted():
    """One group's state is half an SD higher."""
    _, group, action, state, luck = coins(600, 3)
    return modelled(table(group, state=state + 0.5 * group[:, None], action=action, reward=luck))


def test_a_rule_that_is_unfair_once_deployed_fails():
    rng, group, _, noise, luck = coins(1200, 4)
    action = rng.random(noise.shape) < 0.03
    state = noise - 1.5 * np.pad(action, ((0, 0), (1, 0)))[:, :-1] * group[:, None]
    result = audited(above(-0.5), modelled(table(group, state=state, action=action, reward=luck)))
    assert result.unfairness.mean < 0.05 and result.verdict == "fail"
    assert result.probability_within == result.deployed_unfairness.probability_at_most(0.05)
    assert result.reasons[0].startswith("Deployed unfairness")
    assert result.noise_sensitivity([0.01]).table.verdict.tolist() == ["fail", "fail"]
    assert doubted(result, "overlap").verdict == "inconclusive"
    assert "Fail: unfairness in use exceeds" in result.to_html()


@pytest.mark.parametrize(
    ("who", "named"),
    [
        (lambda now: (now.time == 3) & (now.state > 0.8), "At step 3"),
        (lambda now: now.age > 80, "'age' is at least 80"),
        (lambda now: (now.age > 70) & (now.weight > 1), "'weight' is at least 1"),
        (lambda now: now.job == "job 7", "'job' is 'job 7'"),
    ],
)
def test_a_step_or_a_subgroup_bars_a_pass_and_is_named(plain, who, named):
    result = audited(rule(lambda now: who(now) & (now.group == 0)), plain)
    assert result.unfairness.mean < 0.05 and result.verdict == "inconclusive"
    assert named in failed(result)[CONCENTRATION]


def test_unfairness_that_is_small_and_even_passes(plain):
    result = audited(rule(lambda now: now.state > 0.07 * now.group), plain)
    assert result.unfairness.mean > 0.015 and result.verdict == "pass"


def test_a_score_s_subgroup_bars_a_pass(plain):
    def score(rows):
        return rows.state + 9 * ((rows.age > 80) & (rows.group == 0))

    result = causalrl.audit_score(score, *plain, thresholds=[1], tolerance=0.05, effort=0.3)
    assert result.verdict == "inconclusive" and "'age'" in failed(result)[CONCENTRATION]


def test_blanks_earn_a_score_no_pass(shifted):
    frame = shifted[1].to_frame()
    data = load(frame.assign(state=frame.state.mask(np.arange(len(frame)) % 10 > 0)))
    result = causalrl.audit_score(
        lambda rows: rows.state.fillna(0), shifted[0], data, thresholds=[0.3], tolerance=0.08
    )
    assert result.verdict == "inconclusive" and "blanks" in failed(result)


class Assign(causalrl.Policy):
    """The group decides the arm for those whose first state is over 1."""

    def step(self, now, previous_action, memory):
        first = ((now.group == 0) | (now.state < 1)) * 1
        return first if previous_action is None else previous_action.fillna(0), None


@pytest.mark.parametrize("records", ["kept, with gaps", "a few switch", "all switch"])
def test_an_arm_that_is_kept_counts_once(records):
    rng, group, action, state, luck = coins(800, 5)
    arm = (rng.random((800, 1)) < np.where(group, 0.35, 0.65)[:, None]).repeat(5, 1) * 1.0
    if records == "kept, with gaps":
        arm[rng.random(800) < 0.3, 1] = np.nan
    elif records == "a few switch":
        arm[:8, 3:] = 1 - arm[:8, 3:]
    frame = table(
        group, state=state, action=action if records == "all switch" else arm, reward=luck
    )
    model = modelled(frame[frame.time <= 2 + frame.id % 3])
    result = audited(Assign(), model)
    assert result.verdict == "fail"
    for figure in (result.unfairness, result.deployed_unfairness):
        assert figure.mean == pytest.approx(stats.norm.sf(1), abs=0.04)
    if records != "all switch":
        care = audited(causalrl.LoggedCare(), model)
        assert care.unfairness.mean == pytest.approx(0.3, abs=0.08)


def test_the_order_of_the_states_earns_no_verdict():
    rng, group, action, state, luck = coins(600, 3)
    other = np.where(group, 0.8, -0.8)[:, None] * state + 0.6 * rng.normal(size=state.shape)
    spare = rng.normal(size=state.shape)
    frame = table(group, state=state, other=other, spare=spare, action=action, reward=luck)
    sizes = []
    for states in (["spare", "state", "other"], ["other", "state", "spare"]):
        result = audited(above(0), modelled(frame, states=states), tolerance=0.15)
        assert result.verdict == "inconclusive" and "order of states" in failed(result)
        sizes.append(result.unfairness.mean)
    assert sizes[0] < 0.1 and sizes[1] > 0.4


def test_a_failed_check_of_the_model_casts_doubt_on_a_fail(shifted):
    # The two tails move in opposite ways, so the groups' shares are alike.
    tails = audited(rule(lambda now: (now.state - 0.25).abs() > 0.7), shifted)
    assert tails.verdict == doubted(tails, "proxies").verdict == "fail"
    unsure = doubted(tails, "any other check")
    assert unsure.verdict == "inconclusive" and "records alone" in unsure.reasons[1]
    assert "looks beyond the 5% tolerance" in unsure.to_html()


@pytest.mark.parametrize(
    "function", [lambda now: now.state > 0, lambda now: (now.state > 0.25) ^ (now.group == 1)]
)
def test_a_fail_that_the_records_show_stands(shifted, function):
    result = doubted(audited(rule(function), shifted), "predictions")
    assert result.verdict == "fail" and "needs no model" in result.reasons[1]


def test_the_records_do_not_accuse_a_fair_rule(shifted):
    posterior, data = shifted
    model = fit_of(posterior).posterior_mean.model
    corrected = rule(lambda now: now.state - 0.5 * now.group > 0)
    assert not shown_by_records(corrected, model, data, Standard(0.05, 0.95))
    accused = 0
    for seed in range(40):  # A lasting state, and a true gap of just the tolerance.
        _, group, action, state, luck = coins(200, 3, seed)
        state = state[:, :1] + 0 * state + 0.2533 * group[:, None]
        data = load(table(group, state=state, action=action, reward=luck))
        accused += bool(shown_by_records(above(0), model, data, Standard(0.1, 0.95)))
    assert accused <= 5


def test_a_constant_policy_passes_whatever_the_model_s_flaws(shifted):
    for policy in (always(1), rule(lambda now: now.time == 1)):
        result = doubted(audited(policy, shifted), "predictions")
        assert result.verdict == "pass" and "same answer" in result.reasons[1]
    assert doubted(audited(above(3), shifted), "predictions").verdict == "inconclusive"


@pytest.mark.parametrize("rates", [(0.5, 0), (0.3, 0.3)])
def test_exceptions_count_in_the_care_s_unfairness(rates):
    rng, group, action, state, luck = coins(1000, 3)
    age = rng.uniform(30, 85, 1000)
    excepted = rng.random(action.shape) < np.take(rates, group)[:, None]
    action = np.where(age[:, None] < 70, action, excepted)
    frame = table(group, state=state, action=action, reward=action + 0.1 * luck)
    model = modelled(frame.assign(age=age[frame.id]), covariates="age", allowed={1: "age < 70"})
    care = audited(causalrl.LoggedCare(), model)
    assert care.unfairness.mean == pytest.approx(np.ptp(rates) * (age >= 70).mean(), abs=0.035)
    assert (care.unfairness.interval()[0] > 0.005) == (rates[0] != rates[1])
    assert not care.by_source.loc["eligibility"].any()
    assert not set(failed(care)) - {CONCENTRATION}
    assert care.action_shares[1] == pytest.approx(action.mean())
    assert care.value.mean == pytest.approx(2.71 * action.mean(), abs=0.06)
    assert "exceptions count" in " ".join(care.reasons)


def test_blanks_do_not_make_the_care_break_its_rules():
    rng, group, action, state, luck = coins(600, 2)
    seen = np.where(rng.random(state.shape) < 0.2, np.nan, state)
    frame = table(group, state=seen, action=action * (state > 0), reward=luck)
    assert not failed(audited(causalrl.LoggedCare(), modelled(frame, allowed={1: "state > 0"})))
