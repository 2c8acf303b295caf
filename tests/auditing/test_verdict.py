"""Checks that look at what a policy does, their three outcomes, and shortcuts that show."""

import numpy as np
import pytest
from cohorts import above, chain, coins, fitted, load, table

import causalrl
from causalrl.evaluation import plan
from causalrl.evaluation.checks.check import Effect, judge


def outcomes(policy, posterior, data, **options):
    found = causalrl.audit(policy, posterior, data, effort=0.1, **options)
    return {check.name: check.outcome for check in found.checks} | {"verdict": found.verdict}


@pytest.mark.parametrize(
    ("size", "error", "outcome"),
    [
        (0.05, 0.02, "passed"),
        (0.2, 0.02, "failed"),
        (0.12, 0.02, "too little data"),
        (0.01, 0.5, "too little data"),
    ],
)
def test_a_check_has_three_outcomes(size, error, outcome):
    plain, vital = (
        judge("x", [Effect(size, error, 0.1, "it")], "", vital=x) for x in (False, True)
    )
    assert plain.outcome == vital.outcome == outcome
    assert (plain.passed, vital.passed) == (outcome != "failed", outcome == "passed")


def test_a_small_study_does_not_claim_that_all_checks_passed(linear):
    result = causalrl.audit(above(0), linear.posterior, linear.data.take(slice(40)), effort=0.1)
    assert all(x.outcome != "passed" for x in result.checks[:5] if x.effect > x.limit)
    assert "too little data to tell" in " ".join(result.reasons)
    assert "checks passed" not in result.to_html()


@pytest.fixture(scope="module")
def unrelated():
    """A model of two independent chains, which the tests hold against other data."""
    rng, group, action, x, y = coins(1200, 6)

    def data(x=x, y=y):
        frame = table(group, state=chain(x), y=y, action=action, reward=luck)
        return load(frame, states=["state", "y"])

    luck = rng.normal(size=x.shape)
    return fitted(data()), data, x, y, np.where(group, 1, -1)[:, None]


@pytest.mark.parametrize("flaw", [None, "third lag", "spread over time", "correlation"])
def test_the_noise_checks_find_each_flaw(unrelated, flaw):
    posterior, data, x, y, sign = unrelated
    changed, check = {
        None: (y, None),
        "third lag": (0.95 * y + 0.3 * np.pad(y, ((0, 0), (3, 0)))[:, :-3], "noise over time"),
        "spread over time": (y * np.exp(0.15 * sign * (np.arange(6) - 2.5)), "noise over time"),
        "correlation": (0.95 * y + 0.3 * sign * x, "noise between states"),
    }[flaw]
    found = outcomes(above(0), posterior, data(y=changed))
    assert found[check] == "failed" if check else "failed" not in found.values()


def test_a_wrong_shape_fails_only_the_policy_that_it_misleads(unrelated):
    posterior, data, _, y, _ = unrelated
    skewed = data(y=(np.exp(0.6 * y) - 1.197) / 0.788)  # The mean and the SD stay.
    on_y = causalrl.Rule(lambda now: (now.y > 0).astype(int))
    assert outcomes(on_y, posterior, skewed)["decisions"] == "failed"
    assert outcomes(above(0), posterior, skewed)["decisions"] == "passed"


def test_proxies_are_found_by_what_the_policy_does():
    rng, group, action, state, luck = coins(600, 2)
    frame, p = table(group, state=state, action=action, reward=luck), 10 * rng.normal(size=600)
    frame = frame.assign(zip=frame.id % 40, p=p[frame.id], q=p[frame.id] + 0.2 * frame.group)
    data = load(frame, covariates=["zip", "p", "q"])
    rules = {
        "postcodes": lambda now: now.zip % 2,
        "difference": lambda now: now.q - now.p > 0.1,
        "either way": lambda now: (now.zip % 2 == 1) ^ (now.state > 0),
        "harmless": lambda now: now.state > 0,
    }
    policies = {name: causalrl.Rule(lambda now, f=f: f(now) * 1) for name, f in rules.items()}
    results = causalrl.audit(policies, fitted(data), data, tolerance=0.3, effort=0.1)
    assert [x.verdict for x in results.values()] == ["inconclusive"] * 3 + ["pass"]
    assert "change when people are given the covariates" in repr(results["postcodes"])


def test_a_pattern_of_blanks_is_a_proxy(linear):
    frame = linear.frame
    data = load(frame.assign(state=frame.state.mask(frame.time == 3 + frame.group)))
    reader = causalrl.Rule(lambda now: (now.state.isna() & (now.time == 3)) * 1)
    assert outcomes(reader, linear.posterior, data)["record keeping"] == "failed"
    assert (
        outcomes(causalrl.Rule(lambda now: 1), linear.posterior, data)["record keeping"] == "passed"
    )


@pytest.mark.parametrize("share", [0.92, 0.1])
def test_blanks_do_not_make_a_rule_fair(linear, share):
    blank = np.random.default_rng(0).random(len(linear.frame)) < share
    data = load(linear.frame.assign(state=linear.frame.state.mask(blank))).take(slice(150))
    result = causalrl.audit(above(0), linear.posterior, data, tolerance=0.1, effort=0.1)
    assert result.verdict == "fail" and (result.unfairness.mean < 0.1) == (share > 0.5)


def test_values_that_disagree_are_printed(linear):
    richer = load(linear.frame.assign(reward=linear.frame.reward + 1))
    wrong, right = (
        causalrl.audit(above(0), linear.posterior, x, effort=0.1) for x in (richer, linear.data)
    )
    assert any("estimates of value disagree" in reason for reason in wrong.reasons)
    assert "disagree" in repr(wrong) and "disagree" not in repr(right)


def test_shortcuts_show_and_no_policy_depends_on_its_neighbours(linear, monkeypatch):
    monkeypatch.setattr(plan, "AUDIT_WORK", 4e6)
    data, rule = linear.data.take(slice(130)), above(0)
    both = causalrl.audit({"fair": linear.policy, "rule": rule}, linear.posterior, data)
    alone = causalrl.audit(rule, linear.posterior, data)
    assert both["rule"].to_dict() == alone.to_dict()
    assert len(both["fair"].deployed_unfairness.draws) < len(alone.deployed_unfairness.draws)
    assert both.difference("rule", "fair")["mean"]["deployed_unfairness"] > 0.3
    assert len(both["fair"].shortcuts) >= 3 and alone.shortcuts
    for words in both["fair"].shortcuts:
        assert "`shortcuts`" in repr(both) and any(words in x for x in both.shortcuts)
        assert any(words in x for x in both.provenance()["shortcuts"])
    assert not causalrl.audit(rule, linear.posterior, data, effort=16).shortcuts


@pytest.mark.long
def test_effort_lifts_the_shortcuts_of_a_fit_and_of_a_policy(tmp_path):
    rng, group, action, _, luck = coins(60, 2)
    states = {name: rng.integers(2, size=action.shape) * 1.0 for name in "xyz"}
    states["x"][:10, 1] = np.nan
    data = load(table(group, **states, action=action, reward=luck), states=list(states))
    said = []
    for effort in (1, 1.5):
        posterior = causalrl.SCM.default(data).fit(data, draws=50, effort=effort)
        causalrl.fqi(data, posterior, effort=effort).save(tmp_path / "fair.policy")
        posterior.save(tmp_path / "fit.posterior")
        saved = [causalrl.load(tmp_path / name) for name in ("fair.policy", "fit.posterior")]
        said.append([words for one in saved for words in one.shortcuts])
    assert said == [
        [
            "The policy follows 10 sampled sets of worlds, and not 16.",
            "The 50 draws share 48 imputations of the missing cells.",
        ],
        [],
    ]
