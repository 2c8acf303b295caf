"""Policies trained to a fairness budget."""

import numpy as np
import pytest
from cohorts import fitted
from scipy import stats

import causalrl
from causalrl.training.budget import Budget, _shortlist


@pytest.mark.long
def test_budgets_are_truly_met_and_buy_value(linear, tmp_path):
    policies = {
        budget: causalrl.fqi(linear.data, linear.posterior, budget=budget)
        for budget in (0.02, 0.06, 0.2)
    }
    true = causalrl.audit(policies, linear.truth, linear.data, effort=0.5)
    for budget, policy in policies.items():
        assert max(true[budget].unfairness.mean, true[budget].deployed_unfairness.mean) <= budget
        assert policy.certificate.probability >= 0.9
        assert policy.certificate.upper <= budget
        assert not policy.certificate.trivial
    assert (np.diff([2.3, *(one.value.mean for one in true.values())]) > 0).all()
    policy.save(tmp_path / "budget.policy")
    loaded = causalrl.load(tmp_path / "budget.policy")
    assert loaded.certificate == policy.certificate
    assert loaded.action_probabilities(linear.frame).equals(
        policy.action_probabilities(linear.frame)
    )


def test_an_impossible_budget_says_that_the_answer_is_trivial(linear):
    with pytest.warns(causalrl.CausalRLWarning, match="trivial"):
        policy = causalrl.fqi(linear.data, linear.posterior, budget=0)
    assert policy.certificate.trivial
    assert (policy.action_probabilities(linear.frame)[1] == 1).all()


@pytest.fixture(scope="module")
def misled():
    """A policy trained to a budget under a model that cannot see the unfairness."""
    truth = causalrl.process("spread")
    data = truth.simulate(300, seed=0)
    additive = fitted(data, additive=True)
    with pytest.warns(causalrl.CausalRLWarning, match="withheld.*'noise by group' failed"):
        policy = causalrl.fqi(data, additive, budget=0.08)
    return truth, data, additive, policy


@pytest.mark.filterwarnings("ignore:The certificate is withheld")
@pytest.mark.long
def test_a_rival_model_binds_too(misled):
    truth, data, additive, alone = misled
    bound = causalrl.fqi(data, additive, budget=0.08, rivals=[fitted(data)])
    true = causalrl.audit({"alone": alone, "with rival": bound}, truth, data, effort=0.3)
    assert true["with rival"].unfairness.mean <= 0.08 < true["alone"].unfairness.mean


@pytest.mark.long
def test_the_frontier_runs_from_constant_to_unconstrained(linear):
    table = causalrl.frontier(linear.data, fitted(linear.data), effort=0.5).table()
    assert (table.index[0], table.index[-1]) == ("constant", "full")
    assert table.loc["constant", ("unfairness", "upper")] == 0
    for measure in ("unfairness", "value"):
        assert table.loc[["constant", "fair", "full"], (measure, "mean")].is_monotonic_increasing
        assert table[measure, "mean"].diff().min() > -0.03


def test_a_certificate_allows_for_its_monte_carlo_error():
    """At a true chance of just 0.9, no more than one set of draws in twenty may certify."""
    budget = Budget(0.05, 0.9, ())
    for draws in (30, 75, 150):
        assert stats.binom.sf(budget.needed(draws) - 1, draws, 0.9) <= 0.05
        for within in range(draws - 12, draws + 1):
            found = np.where(np.arange(draws) < within, 0.01, 0.1)
            assert (budget.probability(found) >= 0.9) == (budget.bound(found) <= 0.05)
            assert budget.probability(found) < within / draws


class Heard:
    def __init__(self, unfairness, utility):
        self.logged = self.deployed = unfairness
        self.utility = utility


def test_a_borderline_candidate_cannot_end_the_list_before_a_surer_and_better_one():
    normal = stats.norm.ppf(np.linspace(0.01, 0.99, 50))
    # Each one's mean unfairness, its spread, and its value.
    known = {
        "constant": (0, 0, 0),
        "borderline": (0.02, 0.01, 1),
        "steady": (0.035, 0.002, 2),
        "bold": (0.035, 0.009, 3),
    }
    heard = {
        name: Heard([causalrl.Estimate(m + s * normal)], causalrl.Estimate([value]))
        for name, (m, s, value) in known.items()
    }
    names = {candidate: name for name, candidate in heard.items()}
    listed = [(names[x], kept) for x, kept in _shortlist([*heard.values()], 0.05, 0.94)]
    assert listed[0] == ("constant", 1) and listed[-1] == ("bold", 1)
    assert "borderline" not in dict(listed)
    assert (np.diff([kept * known[name][2] for name, kept in listed]) > 0).all()
    # Cantelli's inequality holds the first to the limit, whatever its posterior's shape.
    mean, spread, _ = known[listed[1][0]]
    assert listed[1][1] * (mean + 4 * spread) <= 0.05


@pytest.mark.long
def test_a_failed_check_withholds_the_certificate(misled, tmp_path):
    _, data, additive, policy = misled
    policy.save(tmp_path / "doubtful.policy")
    promise = causalrl.load(tmp_path / "doubtful.policy").certificate
    assert not promise and "noise by group" in promise.withheld
    assert np.isnan([promise.probability, promise.upper]).all()
    result = causalrl.audit(policy, additive, data, effort=0.1)
    assert any("certificate was withheld" in reason for reason in result.reasons)


def test_too_few_draws_cannot_certify_a_high_probability(linear):
    with pytest.warns(causalrl.CausalRLWarning, match="0.999 cannot be shown with fewer than 3,99"):
        policy = causalrl.fqi(
            linear.data, fitted(linear.data), budget=0.1, probability=0.999, confidence=0.9
        )
    assert not policy.certificate
