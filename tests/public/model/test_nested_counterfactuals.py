"""Setting a node from a labelled array, person by person and draw by draw."""

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import xarray as xr
from cohorts import coins, load, table

import causalrl

pytestmark = pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")


@pytest.fixture(scope="module")
def mediation():
    """A known model in which the group moves `m` by 1, and `y` by 0.5 + m (1 + group)."""
    graph = nx.DiGraph([("g", "m"), ("g", "y"), ("m", "y")])
    scm = causalrl.SCM(graph, sensitive="g")
    scm.mechanism(lambda g: dist.Normal(1.0 * g, 1.0), node="m")
    scm.mechanism(lambda g, m: dist.Normal(0.5 * g + m * (1 + g), 1.0), node="y")
    known = scm.given(levels={"g": ["a", "b", "c"]})
    return known, known.simulate(12, horizon=3)


def messy_frame():
    """Labels, counts, gaps, skipped visits, late entry and dropout, in three groups."""
    rng, _, action, state, luck = coins(90, 4)
    group = np.arange(90) % 3
    state = state + 0.7 * group[:, None]
    visits = rng.poisson(np.exp(0.4 * state))
    frame = table(group, state=state, visits=visits, action=action, reward=luck + state + action)
    frame["mood"] = np.where(frame.state + rng.normal(size=len(frame)) > 0.7, "good", "bad")
    frame["age"] = (rng.normal(size=90) + group)[frame.id]
    for name in ("state", "mood", "visits"):
        frame[name] = frame[name].mask(rng.random(len(frame)) < 0.1)
    frame = frame[(frame.time < 2 + frame.id % 5) & ((frame.time != 1) | (frame.id % 10 != 4))]
    return frame.assign(time=frame.time + frame.id % 2, id="p" + frame.id.astype(str))


@pytest.fixture(scope="module", params=["decision", "outcome"])
def messy(request):
    frame = messy_frame()
    roles = {"states": ["state", "mood", "visits"], "covariates": "age"}
    if request.param == "outcome":
        frame.loc[~frame.id.duplicated(), ["action", "reward"]] = np.nan
        frame["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * frame.time, "D")
        roles["layout"] = "outcome"
    data = load(frame, **roles)
    edges = [("group", "age"), ("age", "state"), ("state_prev", "state"), ("action_prev", "state")]
    edges += [("group", "state"), ("state", "mood"), ("state", "visits"), ("action", "reward")]
    edges += [("mood", "reward"), ("visits", "reward"), ("group", "reward")]
    scm = causalrl.SCM(nx.DiGraph(edges), sensitive="group", action="action", reward="reward")
    return scm.fit(data, draws=20, effort=0.2, progress=False), data


def assert_same(one, other):
    for name in one:
        if one[name].dtype == object:
            xr.testing.assert_equal(one[name], other[name])
        else:
            xr.testing.assert_allclose(one[name], other[name], atol=1e-8)


def test_the_natural_direct_effect_is_each_persons_own(mediation):
    known, data = mediation
    as_first = known.counterfactuals(data)["m"].sel(world="a")
    y = known.counterfactuals(data, do={"m": as_first})["y"]
    assert np.allclose(y.sel(world="b") - y.sel(world="a"), 0.5 + as_first)


def test_each_world_gets_its_own_values_in_any_order(mediation):
    known, data = mediation
    values = xr.DataArray([30.0, np.nan, 10.0], {"world": ["c", "b", "a"]})
    found = known.counterfactuals(data, do={"m": values})["m"]
    assert (found.sel(world="a") == 10).all() and (found.sel(world="c") == 30).all()
    assert np.allclose(found.sel(world="b"), known.counterfactuals(data)["m"].sel(world="b"))


def test_draws_keep_their_values_across_pieces(mediation):
    known, data = mediation
    values = xr.DataArray(np.arange(6000.0), dims="draw")
    assert (known.counterfactuals(data, draws=6000, do={"m": values})["m"] == values).all()


def test_times_that_the_array_lacks_are_left_alone(mediation):
    known, data = mediation
    by_array = known.counterfactuals(data, do={"m": xr.DataArray([4.0], {"time": [1]})})
    assert_same(by_array, known.counterfactuals(data, do={"m": {1: 4.0}}))


@pytest.mark.parametrize("node", ["state", "mood", "visits", "reward", "age"])
def test_setting_a_node_to_its_own_counterfactuals_changes_nothing(messy, node):
    posterior, data = messy
    worlds = posterior.counterfactuals(data, draws=4, seed=3)
    backwards = worlds[node].isel(dict.fromkeys(worlds[node].dims, slice(None, None, -1))).T
    assert_same(worlds, posterior.counterfactuals(data, draws=4, seed=3, do={node: backwards}))


def test_a_node_is_set_on_the_rows_where_the_result_shows_it(messy):
    posterior, data = messy
    worlds = posterior.counterfactuals(data, draws=2)
    for node in ("state", "reward", "age"):
        moved = worlds[node] + 1
        found = posterior.counterfactuals(data, draws=2, do={node: moved})
        xr.testing.assert_allclose(found[node], moved)


def test_a_policy_meets_the_same_noise_as_its_actions_do(messy):
    posterior, data = messy
    coin = causalrl.Rule(lambda now: pd.DataFrame({0: 0.5, 1: 0.5}, now.index))
    ruled = posterior.counterfactuals(data, draws=4, policy=coin)
    assert_same(ruled, posterior.counterfactuals(data, draws=4, do={"action": ruled["action"]}))


def test_a_label_that_the_node_lacks_is_refused(messy):
    posterior, data = messy
    moods = xr.DataArray(["good", "bad", "odd"], {"world": [0, 1, 2]})
    with pytest.raises(causalrl.CausalRLError, match="'odd'"):
        posterior.counterfactuals(data, draws=2, do={"mood": moods})
    ages = posterior.counterfactuals(data, draws=2)["state"]
    with pytest.raises(causalrl.CausalRLError, match="fixed at baseline"):
        posterior.counterfactuals(data, draws=2, do={"age": ages})


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda m: m.rename(id="person"), "has the dimension 'person'"),
        (lambda m: m.isel(draw=[0]), "has 1 draws, and this call has 2"),
        (lambda m: m.assign_coords(id=m.id + 100), "has the id"),
        (lambda m: m.isel(id=slice(5)), "lacks the id"),
        (lambda m: m.isel(id=[0, 0]), "repeats the id"),
        (lambda m: m.drop_vars("id"), "no labels for 'id'"),
        (lambda m: m.sel(world=["a"]), "lacks the world"),
        (lambda m: m.assign_coords(time=m.time + 7), "nobody was followed"),
        (lambda m: m + np.inf, "infinite"),
        (lambda m: m.to_numpy(), "DataArray"),
    ],
)
def test_an_array_that_does_not_fit_is_refused(mediation, spoil, words):
    known, data = mediation
    m = known.counterfactuals(data, draws=2)["m"]
    with pytest.raises(causalrl.CausalRLError, match=words):
        known.counterfactuals(data, draws=2, do={"m": spoil(m)})


def test_draws_from_the_prior_are_exported_as_such(mediation):
    _, data = mediation
    scm = causalrl.SCM(nx.DiGraph([("g", "m"), ("m", "y")]), sensitive="g")
    scm.mechanism(lambda g: dist.Normal(pyro.sample("gap", dist.Normal(3, 1)) * g, 1), node="m")
    scm.mechanism(lambda m: dist.Normal(m, 1), node="y")
    exported = scm.prior(data, draws=100).to_arviz(predictive=True)
    assert float(exported.prior["m.gap"].mean()) == pytest.approx(3, abs=0.4)
    assert "m" in exported.prior_predictive
    assert not hasattr(exported, "posterior") and not hasattr(exported, "posterior_predictive")
