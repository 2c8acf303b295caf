"""Lags, derived nodes, stages, the action's mechanism and shared priors, against known truths."""

import json
import runpy
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from cohorts import fitted, load, table
from scipy import special, stats

import causalrl
from causalrl import SCM, DataError, ModelError
from causalrl.inference.latent.imputation import Smoother

pytestmark = pytest.mark.filterwarnings(
    "error::causalrl.CausalRLWarning", "ignore:.*as in the outcome layout"
)
ROLES = {"sensitive": "group", "action": "action", "reward": "reward"}
LEVELS = {"group": [0, 1], "action": [0, 1]}


def model(parents, **options):
    return SCM(nx.DiGraph((p, n) for n, ps in parents.items() for p in ps.split()), **options)


def weight(name):
    return pyro.sample(name, dist.Normal(0.0, 2.0))


def served(policy, frame):
    """One person's probabilities of action 1, from `decide` with a memory kept as JSON."""
    memory, taken, found = None, None, []
    for row in frame.to_dict("records"):
        decision = policy.decide(row, memory, previous_action=taken)
        memory, taken = json.loads(json.dumps(decision.memory, allow_nan=False)), row["action"]
        found.append(decision.probabilities[1])
    return found


def echoes(people, lag, seed=0, steps=8):
    """Each world's states, which follow their value `lag` steps ago, and the real table."""
    rng = np.random.default_rng(seed)
    group, action = np.arange(people) % 2, rng.integers(2, size=(people, steps))
    worlds = rng.normal(size=(people, steps)) + np.arange(2)[:, None, None]
    for t in range(1, steps):
        worlds[..., t] += 0.3 * worlds[..., t - 1] + (0.5 * worlds[..., t - lag] if t >= lag else 0)
    state = worlds[group, np.arange(people)]
    reward = action * (state - 1.5) + rng.normal(size=state.shape)
    return worlds, table(group, state=state, action=action, reward=reward)


def echoing(lag):
    parents = {"state": f"group state_prev state_prev{lag}", "reward": "group state action"}
    return model(parents, **ROLES)


@pytest.mark.parametrize("lag", [2, 5])
def test_default_mechanisms_follow_a_longer_lag(lag, tmp_path):
    worlds, frame = echoes(1500, lag)
    data = load(frame)
    posterior = echoing(lag).fit(data, draws=40)
    assert {"state", "state.initial", "state.step1"} <= set(posterior.mechanisms.index)
    found = posterior.counterfactuals(data)["state"].mean("draw").values
    assert np.abs(found - worlds).mean((0, 1)).max() < 0.08
    policy = causalrl.fqi(data, posterior)
    assert f"state_prev{lag - 1 if lag > 2 else ''}[0]" in posterior.fair_table(data)
    policy.save(tmp_path / "policy")
    one = frame[frame.id == 3]
    batch = policy.action_probabilities(one)[1].tolist()
    assert served(causalrl.load(tmp_path / "policy"), one) == batch
    other = frame.assign(group=1 - frame.group, state=worlds[1 - data.world, range(1500)].ravel())
    assert (policy.action_probabilities(other) - policy.action_probabilities(frame)).abs()[
        1
    ].mean() < 0.04


def known_echo():
    scm = echoing(2)
    scm.initial(lambda group: dist.Normal(1.0 * group, 1.0), node="state")
    scm.mechanism(lambda group, state, action: dist.Normal(action * state, 1.0), node="reward")

    @scm.mechanism
    def state(group, state_prev, state_prev2):
        return dist.Normal(group + 0.3 * state_prev + 0.6 * state_prev2, 1.0)

    return scm.given(levels=LEVELS)


def test_steps_that_lack_a_lag_use_the_initial_mechanism():
    truth = known_echo()
    gaps = truth.counterfactuals(truth.simulate(5, horizon=3))["state"].diff("world")
    np.testing.assert_allclose(gaps[0, 0], [[1, 1, 1.9, 1 + 0.57 + 0.6]] * 5)


def test_a_gap_is_imputed_from_the_children_at_every_lag():
    truth = known_echo()
    frame = truth.simulate(30, horizon=5).to_frame()
    frame.loc[frame.time.isin([2, 4]), ["state", "reward"]] = np.nan
    data = load(frame, stages={"reward": "all"})
    found = truth.counterfactuals(data, draws=600)["state"]
    own = found.sel(world=found.own_world).transpose("draw", "id", "time").values[..., [2, 4]]
    links = np.eye(6) - 0.3 * np.eye(6, k=-1) - 0.6 * np.eye(6, k=-2)
    links[1, 0] = 0
    seen = np.nan_to_num(data.values["state"])
    covariance = np.linalg.inv(links[:, [2, 4]].T @ links[:, [2, 4]])
    mean = (data.world[:, None] - seen @ links.T) @ links[:, [2, 4]] @ covariance
    assert np.abs(own.mean(0) - mean).mean() < 0.06
    np.testing.assert_allclose(own.var(0).mean(0), np.diag(covariance), rtol=0.1)


def test_a_column_named_like_a_lag_is_that_column():
    _, frame = echoes(200, 2, steps=3)
    data = load(frame.assign(state_prev2=frame.reward + 1), states=["state", "state_prev2"])
    worlds = fitted(data).counterfactuals(data, draws=2)
    own = worlds["state_prev2"].sel(world=worlds.own_world).isel(draw=0)
    assert np.array_equal(own, data.values["state_prev2"])


@pytest.fixture(scope="module")
def course():
    file = runpy.run_path(str(Path(__file__).parents[2] / "models/carry_over.py"))
    truth = file["scm"].given(file["parameters"], levels=file["levels"])
    return file["scm"], truth, truth.simulate(600, horizon=5)


def test_a_running_total_follows_the_actions_of_each_world(course):
    _, truth, data = course
    worlds = truth.counterfactuals(data, do={"dose": {1: 1}}).isel(draw=0)
    assert "total" not in data.to_frame()
    np.testing.assert_allclose(
        worlds["total"][..., :5], worlds["dose"][..., :5].astype(float).cumsum("time")
    )
    always = causalrl.audit(causalrl.Rule(lambda now: 1), truth, data, gamma=1, horizon=2)
    # Pain has the mean 0.4 at both steps, and the total is 1 and then 2.
    assert always.value.mean == pytest.approx(2 * (-0.25 + 0.8 + 0.7 * 0.4) - 0.4 * 3, abs=0.03)


def test_a_policy_keeps_count_of_the_total_and_is_exactly_fair(course):
    _, truth, data = course
    policy = causalrl.fqi(data, truth)
    assert causalrl.audit(policy, truth, data, effort=0.2).unfairness.mean < 1e-3
    history = pd.DataFrame({"id": 0, "time": range(5), "group": "A", "pain": 0.8, "relief": 0.0})
    spared, spent = (
        policy.action_probabilities(history.assign(dose=x))[1].iloc[-1] for x in (0, 1)
    )
    assert (spared, spent) == (1, 0)


def test_simulation_follows_the_action_mechanism_that_was_written(course):
    _, _, data = course
    pain, dose = data.values["pain"][:, :5], data.values["dose"][:, :5]
    chance = special.expit(-0.2 + 0.7 * pain - 0.6 * data.world[:, None])
    for rows in (chance < 0.35, chance > 0.55):
        assert dose[rows].mean() == pytest.approx(chance[rows].mean(), abs=0.04)


def test_the_default_care_has_a_posterior_that_holds_the_truth(linear):
    weights = linear.posterior.to_arviz().posterior["action.location"][0]
    constant, group = (weights.sel({"action.location_term": x}) for x in ("constant", "group"))
    for side in (-1, 1):  # The groups are treated a fifth and four fifths of the time.
        chances = special.ndtr(constant + side * abs(group))
        assert abs(chances.mean() - (0.5 + 0.3 * side)) < 3 * chances.std() < 0.04


def test_care_is_learnt_again_for_data_that_had_other_care(linear):
    coin = causalrl.Rule(lambda now: pd.DataFrame({0: 0.5, 1: [0.5] * len(now)}))
    data = linear.truth.simulate(400, coin, horizon=1)
    result = causalrl.audit(coin, linear.posterior, data, effort=0.1)
    assert result.off_policy.effective_sample_size > 390  # With the fit's care it would be 256.


def averaging():
    parents = {"state": "group", "mean": "mean_prev state", "reward": "mean action"}
    scm = model(parents, **ROLES)
    scm.mechanism(lambda group: dist.Normal(1.0 * group, 1.0), node="state")
    scm.initial(lambda state: state, node="mean")
    scm.mechanism(lambda mean, action: dist.Normal(weight("b") * mean + action, 0.5), node="reward")

    @scm.mechanism
    def mean(mean_prev, state):
        kept = pyro.sample("kept", dist.Beta(2.0, 2.0))
        return kept * mean_prev + (1 - kept) * state

    return scm


def test_a_derived_node_learns_its_own_parameter():
    truth = averaging().given({"mean.kept": 0.8, "reward.b": 2.0}, levels=LEVELS)
    data = load(truth.simulate(300, horizon=5).to_frame().drop(columns="mean"))
    posterior = averaging().fit(data)
    for site, true in {"mean.kept": 0.8, "reward.b": 2.0}.items():
        draws = posterior.parameters[site]
        assert abs(draws.mean() - true) < 3.5 * draws.std() < 0.1
    np.testing.assert_allclose(posterior.counterfactuals(data, draws=3)["mean"].diff("world"), 1)


def test_a_gap_is_imputed_through_a_derived_node():
    """The first state enters the reward at step t with the weight 2 * 0.8^t."""
    values = {"mean.kept": 0.8, "reward.b": 2.0}
    frame = averaging().given(values, levels=LEVELS).simulate(40, horizon=3).to_frame()
    whole, frame = load(frame), frame.drop(columns="mean")
    means = averaging().given(values, data=whole).counterfactuals(whole)
    frame.loc[(frame.time == 0) & (frame.id > 0), "state"] = np.nan
    data = load(frame)
    draws = averaging().given(values, data=data)._fit.draws.take(np.zeros(400, int))
    own = (
        Smoother(draws, data, np.random.default_rng(0)).sweep(60).values["state"][:, 1:, 0].numpy()
    )
    reach = 2 * 0.8 ** np.arange(3)
    errors = whole.rewards[:, :3] - whole.values["action"][:, :3]
    errors -= 2 * means["mean"].sel(world=means.own_world).values[0, :, :3]
    errors += reach * whole.values["state"][:, :1]
    precision = 1 + reach @ reach / 0.25
    mean = (data.world + errors @ reach / 0.25) / precision
    assert np.abs(own.mean(0) - mean[1:]).mean() < 0.04
    assert np.median(own.std(0)) == pytest.approx(precision**-0.5, rel=0.05)


def trial(people=1500):
    """Adherence is measured at the second stage, after which comes the one outcome."""
    rng, blank = np.random.default_rng(0), np.full(people, np.nan)
    group, action = np.arange(people) % 2, rng.integers(2, size=(people, 2))
    first = 0.5 * group + rng.normal(size=people)
    second = 0.5 * first + action[:, 0] + rng.normal(size=people)
    adherence = group - 0.5 + rng.normal(size=people)
    outcome = 10 + second + action[:, 1] * adherence + 0.5 * rng.normal(size=people)
    columns = {"state": np.c_[first, second], "adherence": np.c_[blank, adherence]}
    frame = table(group, **columns, action=action, reward=np.c_[blank, outcome])
    parents = {
        "state": "group state_prev action_prev",
        "adherence": "group",
        "reward": "group state adherence action",
    }
    return frame, model(parents, **ROLES, stages={"adherence": [1], "reward": 1})


UNSTAGED = {"adherence": "all", "reward": "all"}  # So that only the graph has stages.


def test_what_is_absent_at_a_stage_is_not_imputed_or_summed(tmp_path):
    frame, scm = trial()
    data = load(frame, states=["state", "adherence"], stages=UNSTAGED)
    posterior = scm.fit(data, draws=50)
    worlds = posterior.counterfactuals(data, draws=2)
    simulated = posterior.simulate(50)
    for node in ("adherence", "reward"):
        assert worlds[node].sel(time=0).isnull().all() and worlds[node].sel(time=1).notnull().all()
        assert np.isnan(simulated.values[node][:, 0]).all()
    policy = causalrl.fqi(data, posterior, gamma=1.0)
    results = causalrl.audit(
        {"always": causalrl.Rule(lambda now: 1), "fair": policy},
        posterior,
        data,
        gamma=1.0,
        tolerance=0.1,
    )
    np.testing.assert_allclose(results["always"].values["mean"][:3], 11.125, atol=0.15)
    # The best fair rule treats first, and then if adherence net of the group is above 0.
    assert results["fair"].value.mean == pytest.approx(11.125 + stats.norm.pdf(0), abs=0.1)
    assert results["fair"].verdict == "pass"
    assert "exists only at step 1, counting from 0" in results.to_html()
    policy.save(tmp_path / "policy")
    one = frame[frame.id == 7]
    assert (
        served(causalrl.load(tmp_path / "policy"), one)
        == policy.action_probabilities(one)[1].tolist()
    )


def test_a_value_outside_its_stages_is_never_dropped():
    frame, scm = trial(50)
    frame.loc[(frame.id == 4) & (frame.time == 0), "adherence"] = 0.25
    with pytest.raises(DataError, match=r"'adherence' is 0.25 for the people 4 outside its stages"):
        scm.fit(load(frame, states=["state", "adherence"], stages=UNSTAGED))


def test_a_mechanism_for_some_stages():
    scm = model({"state": "group"}, sensitive="group", action="action")
    scm.mechanism(lambda group: dist.Normal(1.0 * group, 1.0), node="state")
    scm.mechanism(lambda group: dist.Normal(weight("b") * group, 1.0), node="state", stages=[1, 3])
    truth = scm.given({"state.step1.b": -2.0}, levels=LEVELS)
    gaps = truth.counterfactuals(truth.simulate(3, horizon=4))["state"].diff("world")
    np.testing.assert_allclose(gaps[0, 0, 0], [1, -2, 1, -2, 1])
    with pytest.raises(ModelError, match="already has a mechanism at the stages 3"):
        scm.mechanism(lambda group: group, node="state", stages=3)


def sharing(first=1.0, second=1.0, name="m"):
    scm = model({"x": "g", "y": "g"}, sensitive="g")
    for node, scale in {"x": first, "y": second}.items():

        def mechanism(g, scale=scale):
            return dist.Normal(causalrl.shared(name, dist.Normal(0.0, scale)) + 0 * g, 3.0)

        scm.mechanism(mechanism, node=node)
    return scm


def test_a_shared_parameter_pools_its_mechanisms_and_its_prior_counts_once():
    data = sharing().given({"m": 2.0}, levels={"g": [0, 1]}).simulate(9)
    draws = sharing().fit(data, draws=20_000).parameters["m"]
    total = (data.values["x"].sum() + data.values["y"].sum()) / 9
    assert draws.mean() == pytest.approx(total / 3, abs=0.02)
    assert draws.var() == pytest.approx(1 / 3, rel=0.05)
    assert stats.kstest(sharing().prior(data, draws=300).parameters["m"], "norm").pvalue > 0.01
    with pytest.raises(ModelError, match="give the shared site 'm' different priors"):
        sharing(second=2.0).fit(data)
    with pytest.raises(ModelError, match=r"'x', of a site.*also stands for something else"):
        sharing(name="x").fit(data)


@pytest.mark.parametrize(
    ("more", "written", "options", "message"),
    [
        ({"state": "group_prev2"}, {}, {}, "'group_prev2' cannot be a cause"),
        ({"state": "mood_prev2"}, {}, {}, "'mood', which has no column"),
        ({"state_prev2": "group"}, {}, {}, "'state_prev2' cannot have a parent"),
        ({"state": "state_prev99999"}, {}, {}, "looks back too far"),
        ({"sum": "sum_prev state"}, {"sum": lambda sum_prev, state: state}, {}, "scm.initial"),
        ({"sum": "state"}, {"sum": lambda state: dist.Normal(state, 1)}, {}, "return a tensor"),
        ({"sum": "state"}, {"sum": lambda state: state.log()}, {}, "not finite for the people"),
        ({"sum": "u"}, {"sum": lambda u: u}, {"latent": "u"}, "cannot read the latent node"),
        ({"sum": "reward", "state": "sum_prev"}, {"sum": lambda reward: reward}, {}, "never reads"),
        ({}, {}, {"stages": {"action": [0]}}, "'action' cannot have stages"),
        ({}, {}, {"stages": {"state": [-1]}}, "must be whole numbers"),
        ({}, {"action": lambda mood: mood}, {}, "takes 'mood', which is not among"),
    ],
)
def test_a_table_that_cannot_work_is_refused_by_name(more, written, options, message):
    parents = {"state": "group", "reward": "state action"}
    parents = {n: f"{parents.get(n, '')} {more.get(n, '')}" for n in {*parents, *more}}
    with pytest.raises(ModelError, match=message):
        scm = model(parents, **ROLES, **options)
        for node, function in written.items():
            scm.mechanism(function, node=node)
        scm.fit(load(echoes(40, 2, steps=3)[1]))


def test_a_reward_may_follow_its_own_past_but_no_policy_reads_it():
    frame = echoes(400, 2, steps=4)[1]
    frame["reward"] = frame.groupby("id").reward.cumsum()
    scm = model({"state": "group state_prev", "reward": "state action reward_prev"}, **ROLES)
    posterior = scm.fit(data := load(frame), draws=20)
    assert "linear(reward_prev)" in posterior.mechanisms.form["reward"]
    assert not any("reward_prev" in name for name in posterior.fair_table(data))
    policy = causalrl.fqi(data, posterior)
    assert policy.action_probabilities(frame.assign(reward=0.0)).equals(
        policy.action_probabilities(frame)
    )


def second_state(column, folder):
    """Data whose second state has this name, their model, and its posterior after saving."""
    frame = echoes(120, 2, steps=3)[1]
    frame[column] = 50 + frame.state + np.random.default_rng(1).normal(size=len(frame))
    data = load(frame, states=["state", column])
    scm = SCM.default(data)
    scm.fit(data, draws=50).save(folder / "fit")
    return data, scm, causalrl.load(folder / "fit")


@pytest.fixture(scope="module")
def plainly_named(tmp_path_factory):
    data, _, posterior = second_state("state.z", tmp_path_factory.mktemp("plain"))
    return posterior.counterfactuals(data).mean(["draw", "id"])


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
@pytest.mark.parametrize(
    "name",
    [
        "state.initial",
        "state.location",
        "state.rows",
        "step",
        "self",
        "chain",
        "factual",
        "_weight",
    ],
)
def test_a_column_may_have_any_of_the_names_that_the_package_uses(name, plainly_named, tmp_path):
    data, scm, posterior = second_state(name, tmp_path)
    found = posterior.counterfactuals(data).mean(["draw", "id"])
    for ours, theirs in (("state", "state"), (name, "state.z")):
        np.testing.assert_allclose(found[ours], plainly_named[theirs], atol=0.15)
    exported = posterior.to_arviz(log_likelihood=True, predictive=True, data=data)
    assert np.array_equal(exported.observed_data[name + "_" * (name == "chain")], data.values[name])
    with torch.random.fork_rng():
        assert pyro.poutine.trace(scm.model).get_trace(data).log_prob_sum().isfinite()
    result = causalrl.audit(causalrl.fqi(data, posterior), posterior, data, effort=0.05)
    assert result.story(0)["factual"].sum() == 3


def test_a_default_child_does_not_bend_to_a_derived_nodes_provisional_values():
    def fading(**written):
        scm = model({"state": "group", "dose": "dose_prev action", "reward": "dose"}, **ROLES)
        scm.initial(lambda action: action, node="dose")
        kept = dist.Beta(2.0, 2.0)
        scm.mechanism(
            lambda dose_prev, action: pyro.sample("k", kept) * dose_prev + action, node="dose"
        )
        for node, function in written.items():
            scm.mechanism(function, node=node)
        return scm

    written = {"state": lambda group: dist.Normal(1.0 * group, 1.0)}
    written["reward"] = lambda dose: dist.Normal(2 * dose, 0.5)
    data = fading(**written).given({"dose.k": 0.1}, levels=LEVELS).simulate(400, horizon=5)
    draws = fading().fit(data).parameters["dose.k"]
    assert abs(draws.mean() - 0.1) < 3 * draws.std() < 0.05


def test_dropout_does_not_break_a_derived_node_with_a_narrow_domain():
    scm = model({"state": "group", "odds": "state", "reward": "odds action"}, **ROLES)
    scm.mechanism(lambda group: dist.Beta(2.0 + group, 2.0), node="state")
    scm.mechanism(lambda state: weight("b") * state.logit(), node="odds")
    scm.mechanism(lambda odds, action: dist.Normal(odds + action, 0.5), node="reward")
    frame = scm.given({"odds.b": 1.5}, levels=LEVELS).simulate(150, horizon=3).to_frame()
    draws = scm.fit(load(frame[frame.time <= frame.id % 4])).parameters["odds.b"]
    assert draws.mean() == pytest.approx(1.5, abs=0.1)


@pytest.mark.parametrize(
    "more", [{"last": "reward_prev", "reward": "state action last"}, {"action": "reward_prev"}]
)
def test_what_reads_an_earlier_reward_is_left_out_of_decisions_and_kept_in_imputation(more):
    scm = model({"state": "group state_prev", "reward": "state action"} | more, **ROLES)
    if "last" in more:
        scm.initial(lambda: torch.zeros(()), node="last")
        scm.mechanism(lambda reward_prev: reward_prev.tanh(), node="last")
    frame = echoes(100, 2, steps=3)[1]
    holed = frame.assign(state=frame.state.mask(frame.index % 7 == 1))
    data = load(holed.assign(action=frame.action.mask(frame.index % 11 == 4)))
    posterior = scm.fit(data, draws=10)
    policy = causalrl.fqi(data, posterior)
    assert policy.action_probabilities(frame.assign(reward=9.0)).equals(
        policy.action_probabilities(frame)
    )
    assert causalrl.audit(policy, posterior, data, effort=0.05).unfairness.mean < 0.25


def test_a_blank_action_is_imputed_at_a_stage_that_the_written_care_leaves_out():
    scm = model({"state": "group", "action": "action_prev", "reward": "group action"}, **ROLES)
    scm.mechanism(lambda group: dist.Normal(1.0 * group, 1.0), node="state")
    scm.mechanism(lambda action_prev: dist.Bernoulli(0.3 + 0.4 * action_prev), node="action")
    scm.mechanism(lambda group, action: dist.Normal(1.0 * group + action, 1.0), node="reward")
    frame = echoes(60, 2, steps=3)[1]
    data = load(frame.assign(action=frame.action.mask(frame.index % 9 == 0)))
    worlds = scm.given(data=data).counterfactuals(data, do={"action": 1})
    np.testing.assert_allclose(worlds["reward"].diff("world"), 1)
    assert abs(worlds["reward"]).max() < 20


def test_a_node_that_starts_late_starts_with_its_initial_mechanism():
    parents = {"state": "group", "late": "group late_prev", "dead": "state"}
    stages = {"late": [1, 2, 3], "dead": [2]}
    scm = model(parents, sensitive="group", action="action", terminal="dead", stages=stages)
    scm.mechanism(lambda group: dist.Normal(1.0 * group, 1.0), node="state")
    scm.mechanism(lambda state: dist.Bernoulli(logits=state), node="dead")
    scm.initial(lambda group: dist.Normal(5.0 * group, 1.0), node="late")
    scm.mechanism(lambda group, late_prev: dist.Normal(group + late_prev, 1.0), node="late")
    truth = scm.given(levels=LEVELS)
    frame = truth.simulate(20, horizon=3).to_frame()
    frame["dead"] = frame.dead.where(frame.dead == 1)  # Reading fills the other cells with 0.
    data = load(
        frame, states=["state", "late"], reward=None, terminal="dead", stages={"late": "all"}
    )
    gaps = truth.counterfactuals(data)["late"].diff("world").mean("id")
    np.testing.assert_allclose(gaps[0, 0], [np.nan, 5, 6, 7])


def test_the_parameters_of_a_fit_can_be_given_back():
    scm = model({"state": "group", "reward": "state action"}, **ROLES)
    scm.mechanism(lambda group: dist.Normal(weight("b") * group, 1.0), node="state")
    scm.mechanism(
        lambda state, action: dist.Normal(weight("b") * state * action, 1.0), node="reward"
    )
    data = load(echoes(60, 2, steps=2)[1])
    means = {site: draws.mean(0) for site, draws in scm.fit(data).parameters.items()}
    assert scm.given(means, data=data).parameters["state.b"] == means["state.b"]
