"""Where unfairness comes from, what each action is worth, and the policy as a tree."""

import numpy as np
import pandas as pd
import pytest
from cohorts import (
    above,
    always,
    chain,
    chances,
    coins,
    fitted,
    load,
    reloaded,
    small_problem,
    small_q,
    table,
)

import causalrl
from causalrl.evaluation import plan
from causalrl.report import page
from causalrl.report.plots import cohort


@pytest.fixture(scope="module")
def two():
    """Two states that both differ by group, and a covariate that does not."""
    rng, group, action, u, v = coins(400, 4)
    frame = table(group, x=chain(u + group[:, None]), y=chain(v - group[:, None]), action=action)
    frame = frame.assign(reward=rng.normal(size=len(frame)), age=rng.normal(size=400).repeat(4))
    data = load(frame, states=["x", "y"], covariates="age")
    return fitted(data), data


def parts(rule, two, **options):
    result = causalrl.audit(rule, *two, effort=0.2, **options)
    assert result.by_variable["mean"].sum() == pytest.approx(result.unfairness.mean)
    return result.by_variable, result.unfairness


@pytest.mark.parametrize("read", ["group", "x", "y"])
def test_the_one_input_that_is_read_gets_it_all(read, two):
    found, whole = parts(causalrl.Rule(lambda now: (now[read] > 0.5) * 1), two)
    assert list(found.index) == ["group", "age", "x", "y"] and whole.mean > 0.2
    assert found.loc[read].to_dict() == pytest.approx(whole.summary())
    assert not found.drop(read).to_numpy().any()


def test_an_additive_rule_gives_each_input_its_own_term(two):
    def rule(now):
        chance = 0.5 + 0.06 * now.x.clip(-6, 6) + 0.02 * now.y.clip(-6, 6) + 0.01 * now.group
        return np.c_[1 - chance, chance]

    shift = chain(np.ones(4)).mean()
    found, _ = parts(causalrl.Rule(rule), two)
    np.testing.assert_allclose(found["mean"], [0.01, 0, 0.06 * shift, -0.02 * shift], atol=0.008)


def test_a_remembered_input_counts_and_subsamples_still_add_up(two, monkeypatch):
    class First(causalrl.Policy):
        def step(self, now, previous_action, memory):
            memory = memory or {"high": (now.y > 0).to_numpy()}
            return memory["high"] * 1, memory

    monkeypatch.setattr(plan, "AUDIT_WORK", 1e7)
    result = causalrl.audit(First(), *two, effort=0.5)
    assert result.by_variable["mean"]["y"] == pytest.approx(result.unfairness.mean)
    assert any("parts of unfairness, each draw met 1 in" in x for x in result.shortcuts)


def test_a_fair_policy_has_two_large_paths_that_cancel(linear):
    result = causalrl.audit(linear.policy, linear.posterior, linear.data, effort=0.2)
    assert (result.by_path.alone > 0.25).all() and (result.by_path["mean"].abs() < 0.04).all()


@pytest.fixture(scope="module")
def small():
    data = load(small_problem(1500, 0))
    return causalrl.audit(above(0.5), fitted(data), data, effort=0.5), data.to_frame()


@pytest.mark.parametrize("state", [0, 1])
def test_advantages_are_those_of_dynamic_programming(state, small):
    result, frame = small
    person = frame.query("time == 2 and state == @state").id.iloc[0]
    q, found = small_q(6, [0, 1])[state], result.advantages(person, 2)
    np.testing.assert_allclose(found["mean"], q - q[state], atol=0.08)
    assert found.chosen[state] == 1 and found.probability_best.idxmax() == q.argmax()
    assert 0 < found.noise[1 - state] < (found.upper - found.lower)[1 - state] / 4 < 0.15
    # Nothing that happened at the decision, or after it, is used.
    rows = frame.query("id == @person").assign(id="new")
    then = result.advantages(rows.head(3).assign(action=[*rows.action.iloc[:2], None]))
    pd.testing.assert_frame_equal(result.advantages(rows, 2), then)
    np.testing.assert_allclose(then["mean"], found["mean"], atol=0.03)


def test_advantages_end_with_an_undiscounted_study_and_refuse_mistakes(small):
    result, frame = small
    last = causalrl.audit(always(0), causalrl.Posterior(result.context.fit), load(frame), gamma=1)
    state = int(frame.query("id == 0 and time == 5").state.item())
    assert last.advantages(0)["mean"][1] == pytest.approx(np.diff(small_q(1))[state, 0], abs=0.06)
    for asked, words in [((0, 6), "no decision at 6"), ((-1,), "Nobody"), ((frame,), "one person")]:
        with pytest.raises(causalrl.DataError, match=words):
            result.advantages(*asked)


@pytest.fixture(scope="module")
def ward():
    rng, group, action, u, _ = coins(300, 3)
    frame = table(group, dose=120 + 40 * u, action=action, reward=u)
    pain = pd.Categorical.from_codes(rng.integers(3, size=900), ["mild", "fair", "<bad>"], True)
    frame = frame.assign(pain=pain, action=np.take(["wait", "treat"], frame.action.astype(int)))
    return load(frame, states=["dose", "pain"]), frame


def protocol(now):
    return np.where((now.dose >= 150) & (now.pain >= "fair"), "treat", "wait")


def test_a_tree_finds_a_rule_in_its_own_names_and_units(ward, tmp_path):
    data, frame = ward
    tree = causalrl.decision_tree(causalrl.Rule(protocol), data)
    treats = tree.rules.query("choice == \"'treat'\"")["where"].item()
    assert treats == "'dose' is at least 150 and 'pain' is 'fair' or '<bad>'"
    assert tree.agreement == 1 and tree.rules.share.sum() == pytest.approx(1)
    served = reloaded(tree, tmp_path)
    assert repr(served) == repr(tree) and "<bad>" not in served._repr_html_()
    np.testing.assert_array_equal(chances(served, frame, "treat"), protocol(frame) == "treat")
    first = served.decide({"time": 0, "group": 0, "dose": 170, "pain": "<bad>"})
    blank = {"time": 1, "group": 0, "dose": None, "pain": "fair"}
    assert served.decide(blank, first.memory, previous_action="treat").action == "treat"


def test_agreement_is_what_the_two_policies_show(linear):
    tree = causalrl.decision_tree(linear.policy, linear.data, depth=2)
    rows = linear.frame.dropna()
    same = chances(tree, rows, 1) == chances(linear.policy, rows, 1)
    assert tree.agreement == pytest.approx(same.mean()) and len(tree.rules) <= 4
    blind = causalrl.decision_tree(linear.policy, linear.data, columns="state")
    assert "group" not in repr(blind) and blind.agreement < tree.agreement


def test_a_tree_keeps_the_fair_policys_gain_and_fairness(linear):
    policies = {"fair": linear.policy, "tree": causalrl.decision_tree(linear.policy, linear.data)}
    true = causalrl.audit(policies | {"best": always(1)}, linear.truth, linear.data, effort=0.3)
    fair, tree = (true.difference(name, "best")["mean"]["value"] for name in policies)
    assert tree > 0.95 * fair > 0.5
    for kind in ("unfairness", "deployed_unfairness"):
        assert getattr(true["tree"], kind).mean < getattr(true["fair"], kind).mean + 0.01


def test_a_fair_tree_says_whose_state_it_reads_and_needs_the_history(linear, tmp_path):
    tree = causalrl.decision_tree(linear.policy, linear.data)
    assert all("had the person been in" in where for where in tree.rules["where"])
    served, rows = reloaded(tree, tmp_path), linear.frame[linear.frame.id == 3]
    assert repr(served) == repr(tree)
    memory = taken = None
    for row, expected in zip(rows.to_dict("records"), chances(tree, rows, 1), strict=True):
        decision = served.decide(row, memory, previous_action=taken)
        memory, taken = decision.memory, row["action"]
        assert decision.probabilities[1] == expected
    with pytest.raises(causalrl.DataError, match="history is lost"):
        served.decide(rows.iloc[4], previous_action=1)


def test_a_tree_of_a_random_policy_gives_chances(linear):
    care = causalrl.audit(causalrl.LoggedCare(), linear.truth, linear.data, effort=0.1).policy
    rules = causalrl.decision_tree(care, linear.data).rules
    assert set(rules.choice) == {"0 (80%) or 1 (20%)", "1 (80%) or 0 (20%)"}


def test_a_tree_keeps_to_the_allowed_actions(ward):
    frame = ward[1].assign(action=ward[1].action.where(ward[1].dose > 80, "wait"))
    data = load(frame, states=["dose", "pain"], allowed={"treat": "dose > 80"})
    tree = causalrl.decision_tree(always("treat"), data, columns="pain")
    assert tree.rules.choice.item() == "'treat', or if that is not allowed 'wait'"
    np.testing.assert_array_equal(chances(tree, frame, "treat"), frame.dose > 80)


@pytest.mark.parametrize(
    ("options", "words"), [({"depth": 0}, "depth"), ({"columns": ["reward"]}, "'dose', 'pain'")]
)
def test_a_tree_refuses_what_it_cannot_do(options, words, ward):
    with pytest.raises(causalrl.CausalRLError, match=words):
        causalrl.decision_tree(always("wait"), ward[0], **options)


def test_a_column_may_be_named_like_a_lag(ward):
    frame = ward[1].assign(smoker_prev=np.take(["no", "yes"], ward[1].id // 2 % 2))
    data = load(frame, states="dose", covariates="smoker_prev")
    rule = causalrl.Rule(lambda now: np.where(now.smoker_prev == "yes", "treat", "wait"))
    tree = causalrl.decision_tree(rule, data)
    assert tree.agreement == 1 and "'smoker_prev' is 'yes': choose 'treat'" in repr(tree)


def test_no_leaf_is_about_a_few_people():
    _, group, action, u, _ = coins(60, 30)
    frame = table(group, state=u, action=action, reward=u)
    data = load(frame.assign(age=frame.id + 30.0), covariates="age")
    for oldest, leaves in ((88, 1), (85, 2)):
        rule = causalrl.Rule(lambda now, oldest=oldest: (now.age >= oldest) * 1)
        assert len(causalrl.decision_tree(rule, data).rules) == leaves


def test_advantages_say_when_they_are_and_take_a_visits_own_time():
    frame = small_problem(200, 0)
    frame = frame.assign(time=10 * frame.time + 2 * (frame.time == 2))
    data = load(frame, step=10, window="nearest")
    result = causalrl.audit(above(0.5), fitted(data), data, effort=0.05)
    assert result.advantages(0, 22).columns.name == "time 20"
    assert result.advantages(frame.iloc[0]).columns.name == "time 0"
    with pytest.raises(causalrl.DataError, match="first were at 0, 10, 20"):
        result.advantages(0, 300)


def test_the_report_survives_a_rule_that_refuses_a_mixed_history(two):
    calls = []

    def rule(now):
        if calls:
            raise KeyError("patient 4711")
        return (now.x > 0) * 1

    result = causalrl.audit(causalrl.Rule(rule), *two, effort=0.1)
    calls.append(True)
    assert "KeyError" in (said := page._trouble_sharing(result)) and "4711" not in said


def test_the_tables_of_people_show_nothing_of_a_few(ward):
    frame = ward[1].assign(job=np.where(ward[1].id < 2, "bishop", "clerk"))
    data = load(frame.assign(group=(frame.id < 3) * 1), states="dose", covariates="job")
    assert [row[0] for row in cohort.studied(data) if "job" in row[0]] == ["job = clerk or rarer"]
    assert cohort.headings(data) == ["Everyone"]
