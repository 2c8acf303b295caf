"""Actions that exist only for some: as declared, and as the records show."""

import numpy as np
import pandas as pd
import pytest
from cohorts import above, always, chain, chances, coins, fitted, holds, load, reloaded, table
from scipy import stats

import causalrl
from causalrl.inference.behaviour import propensities
from causalrl.interop.gymnasium import Environment
from causalrl.qlearning.positivity import find_violations

ROWS = pd.DataFrame(
    {
        "id": [0, 0, 0, 1, 1, 1],
        "time": [3, 4, 5] * 2,
        "group": [0, 0, 0, 1, 1, 1],
        "state": [-1, 0, 1, 2, None, 0.5],
        "blood type": ["A", "A", "A", "O", "O", "O"],
        "grade": pd.Categorical(["low", "high", "mid"] * 2, ["low", "mid", "high"], ordered=True),
        "action": ["wait", "go", "wait", "wait", "wait", "go"],
        "reward": [1, 2, 3, 4, 5, 6],
    }
)


def declared(condition, **more):
    allowed = {"go": condition, **more}
    return load(ROWS, states=["state", "grade"], covariates="blood type", allowed=allowed)


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("state >= 0.5", "001101"),
        ("not state < 0.5", "001101"),
        ("-1 < state <= 1", "011001"),
        ("state > 5 or time == 4", "010010"),
        ("`blood type` == 'O' and time != 3", "000011"),
        ("grade > 'low'", "011011"),
        ("grade not in ('low', 'mid')", "010010"),
        ("action_prev == 'wait'", "010011"),
        ("action_prev != 'wait'", "101100"),
    ],
)
def test_what_a_condition_means(condition, expected):
    assert "".join(str(int(x)) for x in declared(condition).allowed()[..., 0].ravel()) == expected


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("print('ran')", "is not a comparison"),
        ("state > abs(1)", "cannot be read"),
        ("state.real > 1", "cannot be read"),
        ("state = 1", "cannot be read"),
        ("state > time", "cannot be read"),
        ("not " * 499 + "(", "cannot be read"),
        ("group == 1", "it names 'group', but can only name"),
        ("reward > 1", "it names 'reward'"),
        ("grade == low", "put it in quotes"),
        ("grade == 'lo'", "Use one of 'low', 'mid', 'high'"),
        ("`blood type` < 'B'", "have no order"),
        (lambda now: True, "must be text"),
    ],
)
def test_a_condition_is_parsed_and_never_run(condition, message, capsys):
    with pytest.raises(causalrl.DataError, match=f"the action 'go' is wrong: .*{message}"):
        declared(condition)
    assert not capsys.readouterr().out


def test_records_that_break_a_condition_are_named():
    with pytest.warns(causalrl.CausalRLWarning) as caught:
        declared("state > 0")
    assert any("outside that by person 0 at time 4." in str(x.message) for x in caught)
    with pytest.raises(causalrl.DataError, match="leaves no action for person 0 at time 3"):
        declared("state > -1", wait="state > -1")
    with pytest.raises(causalrl.DataError, match="names 'stop', but the actions are"):
        declared("state > 0", stop="state > 0")


@pytest.fixture(scope="module")
def limited():
    """Treatment always helps, and is allowed where the state, 0.6 higher in group 1, is above 0."""
    rng, group, _, noise, luck = coins(600, 3)
    x = noise + 0.6 * group[:, None]
    action = (x > 0) * rng.integers(3, size=x.shape)
    frame = table(group, state=x, action=action, reward=action + 0.5 * luck)
    data = load(frame, allowed={1: "state > 0", 2: "state > 0"})
    return frame, data, fitted(data)


def test_every_policy_keeps_to_what_is_allowed(limited, tmp_path):
    frame, data, posterior = limited
    policies = {"fair": causalrl.fqi(data, posterior, guard=False), **causalrl.baselines(data)}
    for name, policy in policies.items():
        treated = chances(reloaded(policy, tmp_path), frame, 2)
        np.testing.assert_allclose(treated, (frame.state > 0) / (3 if name == "random" else 1))
    blank = {"time": 0, "group": 1, "state": None}
    assert policies["fair"].decide(blank).action == 0
    with pytest.warns(causalrl.CausalRLWarning, match="chose 2.0 where that is not allowed"):
        assert causalrl.Rule(lambda now: 2, data=data).decide(blank | {"state": -1}).action == 0
    simulated = reloaded(posterior, tmp_path).simulate(300).to_frame()
    assert not simulated.query("state <= 0").action.any()
    np.testing.assert_allclose(propensities(data, posterior._fit)[data.values["state"] <= 0, 0], 1)


def test_the_audit_tells_eligibility_from_the_policys_own_unfairness(limited):
    _, data, posterior = limited
    rules = {
        "keeps": causalrl.Rule(lambda now: 2 * (now.state > 0)),
        "splits": causalrl.Rule(lambda now: (now.state > 0) * (1 + (now.state > 1))),
        "breaks": always(2),
    }
    found = causalrl.audit(rules, posterior, data, tolerance=1, effort=0.1)
    by_rule, by_choice = (stats.norm.cdf(x) - stats.norm.cdf(x - 0.6) for x in (0, 1))
    assert found["keeps"].by_source["mean"].tolist() == pytest.approx([by_rule, 0], abs=0.04)
    assert found["splits"].by_source["mean"].tolist() == pytest.approx(
        [by_rule, by_choice], abs=0.04
    )
    assert [x.verdict for x in found.values()] == ["pass", "pass", "inconclusive"]
    assert "choices are not allowed, most often 2.0" in " ".join(found["breaks"].reasons)
    assert holds(found["breaks"].value, (0.5 + stats.norm.cdf(0.6)) * 2.71)
    assert "depends on the group" in found.to_html()


def test_a_budget_that_eligibility_alone_exceeds_is_not_certified():
    rng, group, _, noise, luck = coins(200, 2)
    x = noise + group[:, None]
    action = np.where(x > 0, rng.integers(1, 3, x.shape), 0)
    allowed = {0: "state <= 0", 1: "state > 0", 2: "state > 0"}
    data = load(table(group, state=x, action=action, reward=luck), allowed=allowed)
    with pytest.raises(causalrl.CausalRLError, match="No policy was found within a budget"):
        causalrl.fqi(data, fitted(data), budget=0.05, effort=0.05)


def test_an_environment_marks_what_is_allowed(limited):
    env = Environment(limited[2])
    info = next(x for x in (env.reset(seed=k)[1] for k in range(20)) if x["row"]["state"] < 0)
    assert info["action_mask"].tolist() == [1, 0, 0]
    with pytest.raises(causalrl.CausalRLError, match="not allowed here"):
        env.step(1)


def test_conditions_cannot_be_lost_between_fit_and_audit(limited):
    frame, data, _ = limited
    with pytest.raises(causalrl.DataError, match=r"allowed=.* but the model was fitted with None"):
        causalrl.audit(always(0), fitted(load(frame).take(slice(100))), data)


@pytest.mark.parametrize(
    ("violation", "words"),
    [
        (lambda age, x, t, before: age >= 70, "where 'age' is at least 70,"),
        (lambda age, x, t, before: (x > 0.2) & (x < 0.7), "'state' is .* and 'state' is "),
        (lambda age, x, t, before: t == 3, "the step is .* and the step is "),
        (lambda age, x, t, before: before == 1, "the previous action is 1"),
        (lambda age, x, t, before: (age < 50) & (t > 2), "'age' is below 50"),
    ],
)
def test_the_guard_finds_what_nobody_declared(violation, words, tmp_path):
    rng, group, action, x, luck = coins(400, 6)
    age, inside = rng.integers(30, 85, 400), np.zeros(x.shape, bool)
    for t in range(6):
        inside[:, t] = violation(age, x[:, t], t, action[:, t - 1] * (t > 0))
        action[:, t] *= ~inside[:, t]
    frame = table(group, state=x, action=action, reward=action + 0.3 * luck).assign(
        age=age.repeat(6)
    )
    data = load(frame, covariates="age")
    posterior = fitted(data)
    policy = reloaded(causalrl.fqi(data, posterior), tmp_path)
    treated = chances(policy, frame, 1)
    assert treated[inside.ravel()].mean() < 0.01 and treated[~inside.ravel()].mean() > 0.85
    found = causalrl.audit({"all": always(1), "fair": policy}, posterior, data, effort=0.05)
    overlap = [next(x for x in one.checks if x.name == "overlap") for one in found.values()]
    assert [x.outcome for x in overlap] == ["failed", "passed"]
    assert pd.Series([overlap[0].finding]).str.contains(f"1.0 was never taken.*{words}").all()


def test_chance_alone_makes_no_positivity_violation():
    for seed in range(10):
        rng, group, _, noise, luck = coins(300, 6, seed)
        arms = np.tile(rng.random((300, 1)) < 0.2, 6)
        by_group = rng.random((300, 6)) < 0.2 + 0.6 * group[:, None]
        for action in rng.random((300, 6)) < 0.1, by_group, arms:
            state = chain(noise + 2 * group[:, None])
            violations = find_violations(
                load(table(group, state=state, action=action, reward=luck))
            )
            assert all(
                "previous action" in violation.words and action is arms for violation in violations
            )


def test_keeping_to_an_arm_is_within_the_records_and_changing_arms_is_not():
    rng, group, _, x, luck = coins(300, 4)
    frame = table(group, state=x, action=np.tile(rng.integers(2, size=(300, 1)), 4), reward=luck)
    data = load(frame, stages={"action": "all"})
    found = causalrl.audit(
        {"keeps": always(1), "changes": above(0)}, fitted(data), data, effort=0.05
    )
    keeps, changes = (next(x for x in one.checks if x.name == "overlap") for one in found.values())
    assert keeps.passed and not changes.passed and "the previous action is" in changes.finding
