"""The audit of the logged care, against care whose rule is known."""

import json

import networkx as nx
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from cohorts import above, chain, fitted, holds, load, small_problem, small_q, table
from scipy.special import ndtr

import causalrl

CARE = causalrl.LoggedCare()


def audited(posterior, data, **options):
    return causalrl.audit(CARE, posterior, data, **({"effort": 0.2} | options))


def check(result):
    return next(x for x in result.checks if x.name == "recorded actions")


def applicants(direct, slope, people=3000, seed=0):
    """One row each, with no reward. The group adds 1 to the mark. Also p[group, mark's world]."""
    rng = np.random.default_rng(seed)
    group, talent = rng.integers(2, size=people), rng.normal(size=people)
    chances = ndtr(direct * np.arange(2)[:, None, None] + slope * (talent + np.arange(2)[:, None]))
    hired = rng.random(people) < chances[group, group, np.arange(people)]
    frame = pd.DataFrame({"group": group, "mark": talent + group, "hired": hired})
    data = causalrl.Trajectories.from_frame(frame, sensitive="group", states="mark", action="hired")
    return data, chances


@pytest.mark.parametrize(("direct", "slope"), [(0.5, 0.6), (0.0, 0.8), (-0.9, 0.5)])
def test_past_decisions_are_split_into_their_paths(direct, slope):
    data, p = applicants(direct, slope)
    result = audited(fitted(data), data)
    whole, paths = p[1, 1] - p[0, 0], result.by_path
    assert holds(result.unfairness, abs(whole).mean())
    straight = np.mean(np.sign(whole) * (p[1] - p[0]).mean(0))
    np.testing.assert_allclose(paths["mean"], [straight, abs(whole).mean() - straight], atol=0.03)
    assert paths.alone["direct"] == pytest.approx(abs(p[1] - p[0]).mean(), abs=0.03)
    assert paths["mean"].sum() == pytest.approx(result.unfairness.mean)
    assert "depended on 'group'" in result.reasons[0] and check(result).passed
    assert ("offset each other" in result.reasons[0]) == (direct < 0)


def test_without_a_reward_there_is_no_value_and_all_else_works():
    data, _ = applicants(0.5, 0.6, 400)
    rule = causalrl.Rule(lambda now: now.mark > 0)
    results = causalrl.audit({"care": CARE, "rule": rule}, fitted(data), data, effort=0.2)
    assert results["rule"].value is None and "value" not in results.table()
    assert json.loads(json.dumps(results.to_dict()))["policies"]["care"]["value"] is None
    assert list(results.difference("rule", "care").index) == ["unfairness", "deployed_unfairness"]
    assert "audit of the policy “rule”" in results.to_html()
    assert "audit of the care that was given" in results["care"].to_html(person=3)
    for ask in (lambda x: x.values, lambda x: x.value_by_group, lambda x: x.advantages(0)):
        with pytest.raises(causalrl.CausalRLError, match="takes a reward"):
            ask(results["rule"])


def test_a_randomised_trial_is_cleared_though_its_states_differ_by_group():
    data, _ = applicants(0, 0)
    result = audited(fitted(data), data, tolerance=0.05)
    assert result.unfairness.interval()[0] == 0 and result.unfairness.mean < 0.025
    assert result.verdict == "pass" and "no clear dependence" in result.reasons[0]


def test_doubt_about_the_care_is_in_the_interval():
    widths = []
    for people in (200, 3200):
        data, _ = applicants(1.0, 0, people)
        widths.append(np.ptp(audited(fitted(data), data).unfairness.interval()))
    # A difference of two shares, 0.5 and 0.84, with half of the people in each.
    expected = 2 * 1.645 * np.sqrt((0.25 + 0.134) / np.array([100, 1600]))
    np.testing.assert_allclose(widths, expected, rtol=0.4)


def visits(care, people=500, steps=5, seed=0, blanks=0.0):
    """The group shifts an autoregressive state. `care(group, states so far, last action)` gives a
    probit score. Returns the data, and the care's true unfairness."""
    rng = np.random.default_rng(seed)
    group, noise = rng.integers(2, size=people), rng.normal(size=(people, steps))
    states = chain(noise + np.arange(2)[:, None, None])
    action, gaps = np.zeros((people, steps)), []
    for t in range(steps):
        last = action[:, t - 1] if t else np.full(people, 0.5)
        chances = np.stack([ndtr(care(g, states[g, :, : t + 1], last)) for g in range(2)])
        action[:, t] = rng.random(people) < chances[group, np.arange(people)]
        gaps.append(abs(chances[1] - chances[0]))
    real = states[group, np.arange(people)]
    reward = real * action + rng.normal(size=real.shape)
    real[:, 1:][rng.random((people, steps - 1)) < blanks] = np.nan
    return load(table(group, state=real, action=action, reward=reward)), np.mean(gaps)


def test_care_that_goes_by_a_change_is_not_blamed_on_the_group():
    data, truth = visits(lambda g, x, _: x[:, -1] - x[:, max(x.shape[1] - 2, 0)] * (x.shape[1] > 1))
    result = audited(fitted(data), data)
    assert holds(result.unfairness, truth, 0.95) and np.ptp(result.unfairness.interval()) < 0.08
    assert abs(result.by_path["mean"]["direct"]) < 0.04


@pytest.mark.parametrize("blanks", [0, 0.15])
def test_other_data_have_their_own_care(blanks):
    training, _ = visits(lambda g, x, _: 0 * x[:, -1], 300)
    data, truth = visits(lambda g, x, _: 0.4 * x[:, -1] + 0.5 * g - 0.7, 300, seed=1, blanks=blanks)
    posterior = fitted(training)
    result = audited(posterior, data)
    assert truth > 0.3 and holds(result.unfairness, truth) and check(result).passed
    assert audited(posterior, training).unfairness.mean < 0.03


def test_a_habit_that_the_model_lacks_fails_the_check():
    data, _ = visits(lambda g, x, last: 2 * last - 1)
    found = check(audited(fitted(data, history=False), data))
    assert not found.passed and "'action' had last been" in found.finding
    assert check(audited(fitted(data), data)).passed


def test_edges_into_the_action_are_followed():
    data, truth = visits(lambda g, x, _: 0.5 * x[:, -1] - 0.4)
    edges = [(cause, "action") for cause in ("group", "state", "reward_prev")]
    graph = nx.compose(causalrl.SCM.default(data).graph, nx.DiGraph(edges))
    roles = {"sensitive": "group", "action": "action", "reward": "reward", "history": False}
    plain, accepted = (
        audited(causalrl.SCM(graph, permitted=x, **roles).fit(data, draws=60), data)
        for x in ([], [("state", "action")])
    )
    assert holds(plain.unfairness, truth) and list(plain.by_variable.index)[-1] == "reward"
    assert accepted.unfairness.mean < 0.04 and accepted.by_variable["upper"]["state"] == 0


def test_its_value_is_that_of_the_process():
    data = load(small_problem(800, 0, treated=(0.2, 0.7)))
    result, q, treated = audited(fitted(data), data), small_q(0), np.array([0.2, 0.7])
    for _ in range(6):
        worth = (1 - treated) * q[:, 0] + treated * q[:, 1]
        q = small_q(1) + 0.9 * (worth[0] + np.array([[0.1, 0.8], [0.5, 0.9]]) * np.diff(worth))
    assert holds(result.value, ((1 - treated) * q[:, 0] + treated * q[:, 1]) @ [0.7, 0.3])
    assert not result.values.disagrees.any()
    rows = data.to_frame().dropna()
    estimate = result.policy.action_probabilities(rows)[1].groupby(rows.state.to_numpy()).mean()
    np.testing.assert_allclose(estimate, treated, atol=0.03)


def test_known_care_is_exact_and_moves_no_other_figure(linear):
    alone = causalrl.audit(above(0), linear.posterior, linear.data, effort=0.1)
    both = causalrl.audit({"rule": above(0), "c": CARE}, linear.posterior, linear.data, effort=0.1)
    assert both["rule"].to_dict() == alone.to_dict() and repr(both).splitlines()[2].startswith("c ")
    true = audited(linear.truth, linear.data)
    assert true.unfairness.interval() == pytest.approx([0.6, 0.6])
    np.testing.assert_allclose(true.by_variable["mean"], [0.6, 0], atol=1e-9)


def test_it_can_act_in_simulations_and_in_other_worlds(linear):
    rows = linear.posterior.simulate(2000, CARE).to_frame()
    np.testing.assert_allclose(rows.groupby("group").action.mean(), [0.2, 0.8], atol=0.03)
    taken = linear.posterior.counterfactuals(linear.data, policy=CARE, draws=4)["action"]
    shares = taken.isel(time=0).astype(float).mean(["draw", "id"])
    np.testing.assert_allclose(shares, [0.2, 0.8], atol=0.05)
    with pytest.raises(causalrl.CausalRLError, match="only through a posterior"):
        CARE.action_probabilities(linear.frame)


def test_a_state_counts_along_its_other_edges_when_one_is_permitted():
    data, _ = visits(lambda g, x, _: x[:, -1] + 0.3 * g - 1)
    edges = [(cause, "action") for cause in ("group", "state", "state_prev")]
    graph = nx.compose(causalrl.SCM.default(data).graph, nx.DiGraph(edges))
    roles = {"sensitive": "group", "action": "action", "reward": "reward", "history": False}
    model = causalrl.SCM(graph, permitted=[("state", "action")], **roles)
    result = audited(model.fit(data, draws=60), data)
    # The care reads the earlier state not at all, so next to nothing comes through it.
    assert result.by_path.alone["indirect"] < 0.03
    assert result.by_path["mean"]["direct"] == pytest.approx(result.unfairness.mean, abs=0.02)


def test_care_that_is_tied_to_the_model_is_not_passed_off_as_that_of_other_data():
    first, other = load(small_problem(100, 0, horizon=2)).split(0.5, seed=0)
    graph = nx.DiGraph([("group", "state"), ("state", "action"), ("state", "reward")])
    scm = causalrl.SCM(graph, sensitive="group", action="action", reward="reward")

    def slope():
        return causalrl.shared("slope", dist.Normal(0.0, 1.0))

    scm.mechanism(lambda state: dist.Bernoulli(logits=slope() * state), node="action")
    scm.mechanism(lambda state: dist.Normal(slope() * state, 1.0), node="reward")
    with pytest.raises(causalrl.ModelError, match="Fit the model to these data"):
        audited(scm.fit(first), other)
    assert audited(scm.fit(other), other).unfairness.mean < 0.1
