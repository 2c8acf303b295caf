"""Counterfactuals against shared-noise truth and cases worked by hand."""

import runpy
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import causalrl
from causalrl import CausalRLError, CausalRLWarning, Trajectories

MODELS = Path(__file__).parents[3] / "models"
ROLES = {"id": "id", "time": "time", "sensitive": "group", "action": "dose", "reward": "gain"}
LEVELS = {"group": ["a", "b"], "dose": ["off", "on"]}


def example(name):
    return runpy.run_path(str(MODELS / f"{name}.py"))


def true_model(name):
    if name in ("linear", "spread", "root"):
        return causalrl.process(name)
    file = example(name)
    return file["scm"].given(file["parameters"], levels=file["levels"])


@pytest.mark.parametrize("name", ["lending", "clinic"])
def test_a_persons_own_world_returns_their_data_in_every_draw(name):
    data = true_model(name).simulate(150, horizon=3)
    worlds = example(name)["scm"].fit(data, draws=20).counterfactuals(data)
    own = worlds.sel(world=worlds["own_world"])
    for column in (*data.schema.states, data.schema.reward):
        assert own[column].shape == (20, 150, 4)
        for draw in own[column].values:
            assert np.array_equal(draw, data.values[column], equal_nan=True)


@pytest.mark.parametrize("name", ["linear", "spread", "root", "lending", "admissions"])
def test_with_the_true_model_the_fair_state_is_the_same_whichever_world_is_real(name):
    truth = true_model(name)
    real, worlds = truth.simulate_worlds(100, horizon=4)
    table, found = truth.fair_table(real), truth.counterfactuals(real)
    for world, data in worlds.items():
        pd.testing.assert_frame_equal(truth.fair_table(data), table, atol=1e-9, rtol=1e-9)
        for column in (*real.schema.states, real.schema.reward):
            np.testing.assert_allclose(found[column].sel(world=world)[0], data.values[column])


def chain(data=None, **options):
    """m = 2g + u, y = g + 3m + y_prev / 2 - dose_prev + v, and gain = y * dose + w."""
    edges = [("group", "m"), ("y", "gain"), ("dose", "gain")]
    edges += [(cause, "y") for cause in ("group", "m", "y_prev", "dose_prev")]
    scm = causalrl.SCM(
        nx.DiGraph(edges), sensitive="group", action="dose", reward="gain", **options
    )
    scm.mechanism(lambda group: dist.Normal(2.0 * group, 1.0), node="m")
    scm.initial(lambda group, m: dist.Normal(group + 3 * m, 1.0), node="y")
    scm.mechanism(lambda y, dose: dist.Normal(y * dose, 1.0), node="gain")

    @scm.mechanism
    def y(group, m, y_prev, dose_prev):
        return dist.Normal(group + 3 * m + y_prev / 2 - dose_prev, 1.0)

    return scm.given(levels=LEVELS) if data is None else scm.given(data=data)


RECORD = pd.DataFrame(
    {
        "id": "Ann",
        "time": [0, 1, 2],
        "group": "a",
        "m": [1.0, 0.0, 0.5],
        "y": [4.0, 2.0, 1.0],
        "dose": ["on", "off", None],
        "gain": [5.0, -1.0, None],
    }
)


def ann(layout="decision"):
    """Her noises: u = 1, 0, 0.5; v = 1, 1, -1.5; w = 1, -1."""
    others = chain().simulate(40, horizon=2).to_frame().astype({"id": str})
    data = Trajectories.from_frame(pd.concat([RECORD, others]), states=["m", "y"], **ROLES)
    data = Trajectories.from_frame(data.to_frame(layout), states=["m", "y"], layout=layout, **ROLES)
    return data.take(data.ids == "Ann")


def assert_paths(worlds, **expected):
    """Each node's values, by world and then time."""
    for node, values in expected.items():
        np.testing.assert_allclose(worlds[node][0, :, 0], values, atol=1e-12)


@pytest.mark.parametrize(
    ("permitted", "m", "y"),
    [
        ([], [3, 2, 2.5], [11, 12.5, 13.25]),
        ([("group", "m")], [1, 0, 0.5], [5, 3.5, 2.75]),
        ([("m", "y")], [3, 2, 2.5], [5, 3.5, 2.75]),
        ([("group", "y")], [3, 2, 2.5], [10, 11, 11.5]),
        ([("y_prev", "y")], [3, 2, 2.5], [11, 9, 8]),
        ([("group", "m"), ("group", "y")], [1, 0, 0.5], [4, 2, 1]),
    ],
)
def test_permitted_paths_match_a_case_worked_by_hand(permitted, m, y):
    assert_paths(
        chain(permitted=permitted).counterfactuals(ann()),
        m=[[1, 0, 0.5], m],
        y=[[4, 2, 1], y],
        gain=[[5, -1, np.nan], [y[0] + 1, -1, np.nan]],
    )


def test_fqi_and_the_audit_respect_a_permitted_path():
    permitting, strict = chain(permitted=[("group", "m")]), chain()
    data = strict.simulate(400, horizon=3)
    policies = {
        "on m": causalrl.Rule(lambda now: np.where(now["m"] > 1, "on", "off")),
        "on y": causalrl.Rule(lambda now: np.where(now["y"] > 1, "on", "off")),
        "permitting": causalrl.fqi(data, permitting, gamma=0.5),
        "strict": causalrl.fqi(data, strict, gamma=0.5),
    }
    lenient, harsh = (
        causalrl.audit(policies, model, data, gamma=0.5, effort=0.05, workers=1)
        for model in (permitting, strict)
    )
    for name in ("on m", "permitting"):
        assert lenient[name].unfairness.mean == lenient[name].deployed_unfairness.mean == 0
    assert harsh["on m"].unfairness.mean == pytest.approx(0.683, abs=0.04)  # P(|u| < 1)
    assert harsh["permitting"].unfairness.mean > 0.2
    assert harsh["strict"].unfairness.mean == 0
    assert 0.03 < lenient["on y"].unfairness.mean < harsh["on y"].unfairness.mean / 2
    assert lenient["permitting"].value.mean > lenient["strict"].value.mean


def test_a_permitted_value_is_kept_to_the_last_digit():
    """Or a rule with a threshold at a round number would be found unfair."""
    truth = true_model("lending")
    frame = truth.simulate(200, horizon=2).to_frame()
    frame["income"] = frame["income"].round(1) + 0.1
    roles = ROLES | {"action": "loan", "reward": "profit", "states": ["income", "score"]}
    income = truth.counterfactuals(Trajectories.from_frame(frame, **roles))["income"].values
    assert np.array_equal(income[:, 0], income[:, 1])


def test_other_actions():
    worlds = chain().counterfactuals(ann(), do={"dose": "off"})
    assert_paths(worlds, y=[[4, 3, 1.5], [11, 13.5, 13.75]], gain=[[1, -1, np.nan]] * 2)
    assert worlds["dose"][0, 0, 0].values.tolist()[:2] == ["off", "off"]
    worlds = chain().counterfactuals(ann(), do={"dose": {1: "on"}})
    assert_paths(
        worlds, y=[[4, 2, 0], [11, 12.5, 12.25]], gain=[[5, 1, np.nan], [12, 11.5, np.nan]]
    )


def test_in_the_outcome_layout_an_action_is_set_on_the_row_that_shows_it():
    data = ann("outcome")
    worlds = chain(data).counterfactuals(data, do={"dose": {2: "on"}})
    assert_paths(worlds, y=[[4, 2, 0], [11, 12.5, 12.25]])
    assert_paths(worlds, gain=[[np.nan, 5, 1], [np.nan, 12, 11.5]])


def test_setting_a_state_cuts_it_off_from_its_causes():
    worlds = chain().counterfactuals(ann(), do={"m": 0.0})
    assert_paths(worlds, m=np.zeros((2, 3)), y=[[1, 0.5, -1.25], [2, 2, 0.5]])
    worlds = chain().counterfactuals(ann(), do={"y": {1: 0.0}})
    assert_paths(worlds, m=[[1, 0, 0.5], [3, 2, 2.5]], y=[[4, 0, 0], [11, 0, 7]])


def test_another_policy_acts_on_each_worlds_own_history():
    rule = causalrl.Rule(lambda now: np.where(now["y"] > 5, "on", "off"))
    worlds = chain().counterfactuals(ann(), policy=rule)
    assert worlds["dose"][0, :, 0, :2].values.tolist() == [["off", "off"], ["on", "on"]]
    assert_paths(
        worlds, y=[[4, 3, 1.5], [11, 12.5, 12.25]], gain=[[1, -1, np.nan], [12, 11.5, np.nan]]
    )


def test_a_fair_policy_takes_the_same_actions_in_every_world():
    truth = causalrl.process("linear")
    data = truth.simulate(300, horizon=4)
    actions = truth.counterfactuals(data, policy=causalrl.fqi(data, truth))["action"].values
    assert np.array_equal(actions[:, 0], actions[:, 1])
    assert 0.1 < actions[..., :4].astype(float).mean() < 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"do": {"group": "b"}}, "Cannot set 'group'"),
        ({"do": {"dose": "double"}}, "'double'"),
        ({"do": {"y": {9: 0.0}}}, "nobody was followed"),
        ({"do": {"y": None}}, "not blank"),
        ({"do": {"y": [1, 2]}}, "one value"),
        ({"do": {"dose": "on"}, "policy": causalrl.Rule(lambda now: "on")}, "not both"),
        ({"policy": lambda now: "on"}, "causalrl.Rule"),
        ({"draws": 10**9}, "draws must"),
    ],
)
def test_bad_what_ifs_are_refused(options, message):
    with pytest.raises(CausalRLError, match=message):
        chain().counterfactuals(ann(), **options)


def test_an_array_too_large_to_hold_is_refused():
    truth = causalrl.process("linear")
    with pytest.raises(CausalRLError, match=r"4,400,000,000 cells.*data\.take.*draws="):
        truth.counterfactuals(truth.simulate(1000), draws=100_000)


def test_a_replay_that_gives_nan_names_the_node():
    scm = causalrl.SCM(nx.DiGraph([("g", "x"), ("x", "y")]), sensitive="g")
    scm.mechanism(lambda g: dist.Normal(10 - 20.0 * g, 1.0), node="x")
    scm.mechanism(lambda x: dist.Normal(x.log(), 1.0), node="y")
    known = scm.given(levels={"g": [0, 1]}, shares=[1, 0])
    with pytest.raises(causalrl.ModelError, match="Replaying 'y'"):
        known.counterfactuals(known.simulate(5))


def test_several_attributes_make_a_world_for_each_combination():
    scm = causalrl.SCM(nx.DiGraph([("race", "y"), ("sex", "y")]), sensitive=["race", "sex"])
    scm.mechanism(lambda race, sex: dist.Normal(10.0 * race + sex, 1.0), node="y")
    known = scm.given(levels={"race": ["p", "q", "r"], "sex": ["f", "m"]})
    y = known.counterfactuals(known.simulate(30))["y"][0, ..., 0]
    assert y["world"].values.tolist() == ["p, f", "p, m", "q, f", "q, m", "r, f", "r, m"]
    np.testing.assert_allclose((y - y[0]).values.T, [[0, 1, 10, 11, 20, 21]] * 30)


def residents():
    rng, group = np.random.default_rng(0), np.arange(600) % 2
    age, postcode = rng.normal(size=600), rng.normal(2 * group)
    columns = {"group": group, "age": age, "postcode": postcode, "y": rng.normal(age + postcode)}
    return Trajectories.from_frame(
        pd.DataFrame(columns), sensitive="group", covariates=["age", "postcode"], states="y"
    )


def housing(*edges, **options):
    graph = nx.DiGraph([("group", "y"), ("age", "y"), ("postcode", "y"), *edges])
    return causalrl.SCM(graph, sensitive="group", **options)


@pytest.mark.parametrize("edges", [[], [("age", "postcode")]])
def test_a_covariate_held_fixed_is_warned_of_if_it_predicts_the_group(edges):
    data = residents()
    with pytest.warns(
        CausalRLWarning, match=r"'postcode', held fixed.*predicts the group"
    ) as caught:
        posterior = housing(*edges).fit(data)
    assert "'age'" not in str(caught[0].message)
    assert abs(posterior.counterfactuals(data)["y"].diff("world").mean()) < 0.3
    assert np.array_equal(posterior.fair_table(data)["postcode"], data.values["postcode"])


@pytest.mark.filterwarnings("error::causalrl.CausalRLWarning")
def test_a_covariate_that_descends_from_the_attribute_moves_with_it():
    data, edge = residents(), ("group", "postcode")
    posterior = housing(edge).fit(data)
    change = posterior.counterfactuals(data).diff("world").mean()
    assert float(change["postcode"]) == pytest.approx(2, abs=0.25)
    assert float(change["y"]) == pytest.approx(2, abs=0.3)
    assert {"age", "postcode[0]", "postcode[1]"} <= set(posterior.fair_table(data))
    older = posterior.counterfactuals(data, do={"age": 1.0}).sel(world=0)["y"].mean()
    assert float(older) == pytest.approx(1, abs=0.25)
    allowed = housing(edge, permitted=[edge]).fit(data).counterfactuals(data)
    assert (allowed["postcode"].diff("world") == 0).all()


def test_a_covariate_with_a_mechanism_is_simulated_once_for_each_person():
    graph = nx.DiGraph([("g", "wealth"), ("wealth", "y"), ("time", "y")])
    scm = causalrl.SCM(graph, sensitive="g")
    scm.mechanism(lambda g: dist.Normal(3.0 * g, 1.0), node="wealth")
    scm.mechanism(lambda wealth, time: dist.Normal(wealth * time, 1.0), node="y")
    known = scm.given(levels={"g": [0, 1]}, covariates="wealth")
    data = known.simulate(20, horizon=3)
    assert data.values["wealth"].shape == (20,)
    np.testing.assert_allclose(
        known.counterfactuals(data)["y"].diff("world")[0, 0], [[0, 3, 6]] * 20
    )
    table = known.fair_table(data)
    np.testing.assert_allclose(table["y[1]"] - table["y[0]"], [0, 3, 6] * 20)


def shifted():
    scm = causalrl.SCM(nx.DiGraph([("g", "y")]), sensitive="g")

    @scm.mechanism
    def y(g):
        return dist.Normal(pyro.sample("gap", dist.Normal(0.0, 1.0)) * g, 1.0)

    return scm


def test_cross_fitting_leaves_each_person_out():
    g = np.array([1, 0] * 6)
    y = np.random.default_rng(0).normal(2 * g)
    frame = pd.DataFrame({"g": g, "y": y})
    data = Trajectories.from_frame(frame, sensitive="g", states="y")
    posterior = shifted().fit(data)
    plain, crossed = posterior.fair_table(data), posterior.fair_table(data, folds=12)
    np.testing.assert_allclose(plain["y[1]"] - plain["y[0]"], y @ g / 7)
    np.testing.assert_allclose(crossed["y[1]"] - crossed["y[0]"], (y @ g - y * g) / (7 - g))
    np.testing.assert_allclose(np.where(g, crossed["y[1]"], crossed["y[0]"]), y)

    tables = [posterior.fair_table(data, folds=3, seed=seed) for seed in (0, 1)]
    folds = [pd.factorize((table["y[1]"] - table["y[0]"]).round(9))[0] for table in tables]
    assert (pd.crosstab(folds[0], g) == 2).all(axis=None), "folds are stratified by group"
    assert not np.array_equal(*folds), "and shuffled"
    with pytest.raises(CausalRLError, match="straight from"):
        shifted().given({"y.gap": 1.0}, data=data).fair_table(data, folds=2)


def test_a_node_cannot_be_set_to_a_value_that_it_cannot_take():
    rng = np.random.default_rng(0)
    columns = {"flag": rng.integers(2, size=200), "count": rng.poisson(2, 200)}
    columns |= {"size": rng.gamma(2, size=200), "smoker": rng.integers(2, size=200)}
    frame = pd.DataFrame(columns).assign(g=np.arange(200) % 2)
    states = ["flag", "count", "size"]
    data = causalrl.Trajectories.from_frame(
        frame, sensitive="g", states=states, covariates="smoker"
    )
    scm = causalrl.SCM(nx.DiGraph(("g", state) for state in states), sensitive="g")
    scm.mechanism(lambda g: dist.Poisson(2.0 + 0 * g), node="count")
    posterior = scm.fit(data, draws=2)
    for node, value in [
        ("flag", 7),
        ("flag", 0.5),
        ("flag", {0: -1}),
        ("count", 1.5),
        ("count", -1),
        ("smoker", -7),
    ]:
        with pytest.raises(CausalRLError, match=f"'{node}' cannot be"):
            posterior.counterfactuals(data, do={node: value})
    with pytest.warns(CausalRLWarning, match=r"cannot be -7.*extrapolation"):
        posterior.counterfactuals(data, do={"size": -7})
    assert (posterior.counterfactuals(data, do={"flag": 1, "count": 40})["count"] == 40).all()
