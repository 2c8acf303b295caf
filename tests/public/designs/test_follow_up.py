"""Death, dropout, late entry and missing cells."""

import networkx as nx
import numpy as np
import pyro.distributions as dist
import pytest
from cohorts import above, fitted, load, table
from scipy import special

import causalrl


def mortal(people, seed, action=None):
    """Acting pays more at once but risks death, which ends all reward."""
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=people)
    state = group[:, None] / 2 + rng.normal(size=(people, 9))
    action = rng.integers(2, size=(people, 8)) if action is None else np.full((people, 8), action)
    reward = 1 + 0.4 * action + 0.2 * state[:, :-1] + 0.3 * rng.normal(size=action.shape)
    died = rng.random(action.shape) < special.ndtr(-1.8 + 1.1 * action)
    return group, state, action, reward, died


def true_value(action):
    *_, reward, died = mortal(100_000, 0, action)
    return ((died.cumsum(1) == died) * reward @ 0.9 ** np.arange(8)).mean()


@pytest.fixture(scope="module")
def ragged():
    group, state, action, reward, died = mortal(2500, 1)
    frame = table(group, state=state, action=action, reward=reward, died=died)
    stays = np.random.default_rng(2).geometric(0.15, len(group))[frame.id]
    dead = frame.groupby("id").died.transform(lambda x: x.shift().cumsum().fillna(0)) > 0
    frame = frame[~dead & (frame.time < stays)].copy()
    frame["time"] += frame.id % 3  # Late entry.
    return frame


def always(action):
    return causalrl.Rule(lambda now: action)


def values_of(frame, **roles):
    data = load(frame, **roles)
    policies = {"rest": always(0), "act": always(1)}
    results = causalrl.audit(policies, fitted(data), data, horizon=8, effort=0.2)
    return results["rest"], results["act"]


def test_death_ends_value_and_dropout_does_not(ragged):
    for action, result in enumerate(values_of(ragged, terminal="died")):
        assert result.value.mean == pytest.approx(true_value(action), abs=0.15)
        assert result.off_policy.fqe.mean == pytest.approx(true_value(action), abs=0.25)
        assert result.off_policy.doubly_robust.mean == pytest.approx(true_value(action), abs=0.5)
    *_, reward, died = mortal(100_000, 0)
    care = ((died.cumsum(1) == died) * reward @ 0.9 ** np.arange(8)).mean()
    assert result.off_policy.logged_care.mean == pytest.approx(care, abs=0.15)


def test_treating_the_two_alike_gives_wrong_values(ragged):
    assert values_of(ragged)[1].value.mean > true_value(1) + 2
    last = ragged.time == ragged.groupby("id").time.transform("max")
    both = ragged.assign(died=ragged.died.mask(last & ragged.action.notna(), 1))
    assert values_of(both, terminal="died")[0].value.mean < true_value(0) - 1


def test_policies_learn_to_avoid_death(ragged):
    data = load(ragged, terminal="died")
    for policy in causalrl.fqi(data, fitted(data)), causalrl.baselines(data)["full"]:
        assert policy.action_probabilities(ragged)[0].mean() > 0.97


@pytest.fixture(scope="module")
def holed(linear):
    frame, rng = linear.frame.astype({"action": float}), np.random.default_rng(0)
    inner = frame.time.between(1, 8)
    for column, share in {"state": 0.3, "reward": 0.3, "action": 0.1}.items():
        frame.loc[(rng.random(len(frame)) < share) & (inner | (column != "action")), column] = (
            np.nan
        )
    frame = frame[~(inner & (rng.random(len(frame)) < 0.05))]  # Skipped visits.
    data = load(frame)
    return frame, data, causalrl.SCM.default(data).fit(data, seed=0, progress=False)


def test_missing_cells_widen_the_posterior_without_moving_it(linear, holed):
    _, _, posterior = holed
    whole, partial = (
        causalrl.audit(above(0), p, linear.data, effort=0.5) for p in (linear.posterior, posterior)
    )
    assert abs(partial.unfairness.mean - whole.unfairness.mean) < 2 * partial.unfairness.draws.std()
    assert abs(partial.value.mean - whole.value.mean) < partial.value.draws.std()
    spreads = [p.parameters["reward.scale"][:, 0].std() for p in (linear.posterior, posterior)]
    assert 1.2 < spreads[1] / spreads[0] < 2.2


def test_imputed_states_are_calibrated_and_recorded_ones_stay(linear, holed):
    _, data, posterior = holed
    found = posterior.counterfactuals(data).state
    own, truth = found.sel(world=found.own_world).to_numpy(), linear.data.values["state"]
    gaps = np.isnan(data.values["state"])
    assert (own[:, ~gaps] == truth[~gaps]).all()
    lower, upper = np.quantile(own[:, gaps], [0.05, 0.95], axis=0)
    assert 0.86 < ((lower < truth[gaps]) & (truth[gaps] < upper)).mean() < 0.93
    assert own[:, gaps].std(0).mean() < 0.95  # The past alone would leave an SD above 1.


def test_a_policy_from_holed_data_is_fair_and_decides_through_gaps(linear, holed):
    frame, data, posterior = holed
    policy = causalrl.fqi(data, posterior)
    true = causalrl.audit(policy, linear.truth, linear.data, effort=0.5)
    assert true.deployed_unfairness.mean < 0.06
    assert true.value.mean > 3.1
    answers = policy.action_probabilities(frame)
    assert 0.3 < answers[1][frame.state.isna().to_numpy()].mean() < 0.9
    early = frame[frame.time <= 5]
    assert policy.action_probabilities(early).equals(answers[(frame.time <= 5).to_numpy()])
    # A model that was fitted on complete data can audit holed data too.
    assert 0 < causalrl.audit(policy, linear.posterior, data, effort=0.3).unfairness.mean < 0.12


def test_missingness_that_depends_on_the_outcome_does_not_bias_the_fit():
    rng = np.random.default_rng(0)
    group, first = rng.integers(2, size=3000), rng.normal(size=3000)
    state = np.c_[first, 0.8 * first + 0.6 * rng.normal(size=3000)]
    state[(state[:, 1] > 0) & (rng.random(3000) < 0.8), 0] = np.nan
    simulated = (
        fitted(load(table(group, state=state), action=None, reward=None))
        .simulate(20_000)
        .values["state"]
    )
    assert np.nanmean(state[:, 0]) < -0.35
    assert simulated.mean(0) == pytest.approx([first.mean(), state[:, 1].mean()], abs=0.07)


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
@pytest.mark.parametrize("flaw", ["constant state", "constant reward", "lone person", "one step"])
def test_degenerate_cohorts_give_finite_answers(linear, flaw):
    frame = linear.frame[linear.frame.id < 60].assign(flat=2.5)
    roles = {"states": ["state", "flat"]} if flaw == "constant state" else {}
    if flaw == "constant reward":
        frame["reward"] = frame.reward * 0 + 1
    if flaw == "lone person":
        frame.loc[frame.id == 0, "group"] = 2
    data = load(frame[frame.time == 0] if flaw == "one step" else frame, **roles)
    posterior = fitted(data)
    policies = {"fair": causalrl.fqi(data, posterior), **causalrl.baselines(data)}
    policies["rule"] = causalrl.Rule(lambda now: (now.state > 0).astype(int))
    results = causalrl.audit(policies, posterior, data, tolerance=0.9, effort=0.3)
    assert np.isfinite(results.table().to_numpy()).all()
    assert np.isfinite(results["fair"].values[["mean", "lower", "upper"]].to_numpy()).all()
    if flaw == "lone person":
        # A group of one bars a pass, except for a policy that no flaw can make unfair.
        assert results["fair"].constant and results["fair"].verdict == "pass"
        assert results["rule"].verdict == "inconclusive"


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
@pytest.mark.parametrize("care", ["by rule", "rare", "one action"])
def test_the_care_is_fitted_however_it_was_given(linear, care):
    frame = linear.frame[linear.frame.id < 100].astype({"action": float})
    taken = {"by rule": frame.state > 0, "rare": frame.index == 5, "one action": 0}[care]
    frame["action"] = (0 * frame.action + taken).mask(frame.index % 13 == 1)
    posterior = fitted(data := load(frame))
    assert all(np.isfinite(draws).all() for draws in posterior.parameters.values())
    never = causalrl.audit(above(0 if care == "by rule" else 99), posterior, data, effort=0.05)
    assert never.checks[-2].name == "overlap" and never.checks[-2].effect < 0.02
    if care != "one action":
        contrary = causalrl.audit(above(-99), posterior, data, effort=0.05)
        assert not contrary.checks[-2].passed


def test_unrecorded_actions_are_imputed_under_a_model_that_has_no_care():
    """The next state shows which action it was, and treating adds exactly 20 to it."""
    graph = nx.DiGraph([("group", "state"), ("action_prev", "state")])
    scm = causalrl.SCM(graph, sensitive="group", action="action")
    scm.initial(lambda group: dist.Normal(1.0 * group, 1.0), node="state")
    scm.mechanism(lambda group, action_prev: dist.Normal(20.0 * action_prev, 1.0), node="state")
    truth = scm.given(levels={"group": [0, 1], "action": [0, 1]})
    whole = truth.simulate(40, horizon=2)
    frame = whole.to_frame().astype({"action": float})
    data = load(frame.assign(action=frame.action.mask(frame.id < 10)), reward=None)
    for some in (slice(None), slice(1)):  # The first person has no recorded action at all.
        untreated = truth.counterfactuals(data.take(some), do={"action": 0}, draws=21)["state"]
        exact = whole.values["state"][some, 1:] - 20 * whole.values["action"][some, :2]
        np.testing.assert_allclose(untreated.median("draw")[0, :, 1:], exact)
