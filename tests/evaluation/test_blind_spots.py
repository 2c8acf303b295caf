"""Ways in which an unfair policy might have been called fair."""

import numpy as np
import pandas as pd
import pytest
from cohorts import above, fitted, load, observed, worlds
from scipy import stats

import causalrl
from causalrl.evaluation.checks.check import Effect, judge
from causalrl.evaluation.checks.proxies import predicts_group


def failed(policy, posterior, data):
    result = causalrl.audit(policy, posterior, data, tolerance=0.9, effort=0.2)
    return result.verdict, [check.name for check in result.checks if not check.passed]


def test_skipped_visits_do_not_dilute_unfairness(linear):
    frame = linear.frame[(linear.frame.time == 0) | (linear.frame.time >= 8)]
    result = causalrl.audit(above(0), linear.posterior, load(frame, step=1), effort=0.3)
    whole = causalrl.audit(above(0), linear.posterior, linear.data, effort=0.3)
    assert result.by_step.index.tolist() == [0, 8, 9]
    assert result.unfairness.mean == pytest.approx(
        whole.by_step["mean"][[0, 8, 9]].mean(), abs=0.03
    )


def test_ordered_labels_keep_their_order_in_a_rule(linear):
    rating = pd.cut(linear.frame.state, [-99, -1, 1, 99], labels=["low", "medium", "high"])
    frame = linear.frame.assign(state=rating)
    rule = causalrl.Rule(lambda now: (now.state >= "high").astype(int), data=load(frame))
    assert rule.action_probabilities(frame)[1].tolist() == (rating == "high").tolist()


@pytest.mark.parametrize("unit", [1, 0.1])
def test_a_rounded_score_stays_rounded(unit):
    group, action, states = worlds(lambda z, u: z + 4 * u, lambda z, s, a, u, t: z + 4 * u, 800, 0)
    states = ((30 + states).round() * unit).round(6)
    data, cut = load(observed(group, action, states)), round(33 * unit, 6)
    posterior = fitted(data)
    assert set(np.unique(posterior.counterfactuals(data).state)) <= set(
        (np.arange(1, 70) * unit).round(6)
    )
    rules = {
        "between": above(cut - unit / 2),
        "on": causalrl.Rule(lambda now: (now.state >= cut).astype(int)),
    }
    results = causalrl.audit(rules, posterior, data, effort=0.3)
    np.testing.assert_array_equal(*(one.unfairness.draws for one in results.values()))
    lower, upper = results["on"].unfairness.interval(0.99)
    assert lower < np.not_equal(*(states[..., :-1] >= cut)).mean() < upper


def test_entry_time_and_missingness_are_proxies_too(linear):
    frame = linear.frame
    late = frame.assign(time=frame.time + 10 * frame.group)
    blank = frame.assign(state=frame.state.mask((frame.group == 1) & (frame.time % 3 == 1)))
    for version in (late, blank):
        assert failed(above(0), linear.posterior, load(version)) == (
            "inconclusive",
            ["record keeping"],
        )


def test_a_rule_that_looks_people_up_cannot_pass(linear):
    groups = linear.frame.groupby("id").group.first().to_numpy()
    lookup = causalrl.Rule(lambda now: groups[now.id % len(groups)])
    assert failed(lookup, linear.posterior, linear.data) == ("inconclusive", ["identities"])


def test_dice_rolled_at_a_later_step_are_refused(linear):
    rng = np.random.default_rng(0)
    dice = causalrl.Rule(lambda now: rng.integers(2, size=len(now)) * (now.time > 3))
    with pytest.raises(causalrl.CausalRLError, match="random draws"):
        causalrl.audit(dice, linear.posterior, linear.data)


def test_roles_that_the_model_lacks_are_not_dropped(linear):
    frame = linear.frame.assign(
        sex=linear.frame.id % 2, died=(linear.frame.time == 9) & (linear.frame.id < 9)
    )
    for role, value in {"sensitive": ["group", "sex"], "terminal": "died"}.items():
        with pytest.raises(causalrl.DataError, match=f"have {role}="):
            causalrl.audit(above(0), linear.posterior, load(frame, **{role: value}))


def test_a_few_draws_give_no_verdict_and_no_certificate(linear):
    few = causalrl.SCM.default(linear.data).fit(linear.data, draws=1)
    with pytest.raises(causalrl.CausalRLError, match="40 draws"):
        causalrl.audit(linear.policy, few, linear.data, tolerance=0.05)
    with pytest.raises(causalrl.CausalRLError, match="40 draws"):
        causalrl.fqi(linear.data, few, budget=0.05)


def test_serving_warns_of_a_value_just_outside_the_support(linear):
    data = load(linear.frame.assign(state=np.exp(linear.frame.state)))
    policy = causalrl.fqi(data, fitted(data))
    with pytest.warns(causalrl.CausalRLWarning, match="outside the positive family"):
        policy.decide({"time": 0, "group": 0, "state": -0.01})


@pytest.mark.parametrize("name", ["x_prev", "world"])
def test_a_reserved_name_asks_to_be_renamed(linear, name):
    data = load(linear.frame.rename(columns={"state": name}), states=name)
    with pytest.raises(causalrl.CausalRLError, match=f"Rename the column '{name}'"):
        fitted(data).counterfactuals(data)


@pytest.mark.parametrize(
    ("link", "outcome"), [(0, "passed"), (0.19, "too little data"), (0.5, "failed")]
)
def test_a_real_link_with_the_group_is_given_at_its_size(link, outcome):
    """Five kinds, of which the first and last lean toward one group, so that V is `link`."""
    shares = 0.5 + link * np.sqrt(5 / 8) * np.array([-1, 0, 0, 0, 1])
    world = (np.arange(140) < 140 * shares[:, None]).ravel() * 1
    effect = predicts_group("it", np.arange(5).repeat(140), world, labelled=True)
    check = judge("proxies", [effect], "", vital=True)
    assert check.outcome == outcome and check.effect == pytest.approx(link, abs=0.025)
    assert (f"{check.effect:.2f} by Cramér's V" if link else "no clear link") in check.finding


def test_a_passed_check_gives_its_largest_effect():
    check = judge(
        "any", [Effect(0.0, 0.0, 0.1, "nothing"), Effect(0.08, 0.05, 0.1, "something")], ""
    )
    assert check.finding == "At worst, something." and check.passed


def test_a_small_group_that_is_older_is_seen_to_be():
    """Two thirds of an SD apart, which a table of deciles alone would miss."""
    ages = [stats.norm.ppf((np.arange(n) + 0.5) / n, mean, 10) for n, mean in ((276, 49), (36, 56))]
    world = np.repeat([0, 1], [276, 36])
    size, _, _, words, _ = predicts_group("age", np.concatenate(ages), world, labelled=False)
    assert size == pytest.approx(np.corrcoef(np.concatenate(ages), world)[0, 1], abs=0.03)
    assert "predicts the group" in words
