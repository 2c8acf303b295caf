"""Export to ArviZ, and model comparison. These must pass with ArviZ 0.x and with 1.x."""

import datetime
import runpy
import warnings
from importlib.util import find_spec
from pathlib import Path

import arviz
import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import xarray as xr
from scipy import stats

import causalrl
from causalrl.api.models import _check_ranking

MODELS = Path(__file__).parents[2] / "models"
LEVELS = {"race": ["Black", "Other", "White"], "dose": ["low", "high"]}
TRUE = {"pain.base": [0.0, 1.0, 2.0], "relief.gain": [[0.0, 1.0], [0.0, 2.0], [0.0, 3.0]]}


def clinic():
    graph = nx.DiGraph([("race", "pain"), ("race", "relief"), ("dose", "relief")])
    scm = causalrl.SCM(graph, sensitive="race", action="dose", reward="relief")

    @scm.mechanism
    def pain(race):
        return dist.Normal(pyro.sample("base", dist.Normal(0.0, 3.0).expand([3]))[race], 1.0)

    @scm.mechanism
    def relief(race, dose):
        gain = pyro.sample("gain", dist.Normal(0.0, 3.0).expand([3, 2]))
        return dist.Normal(gain[race, dose], 1.0)

    return scm


@pytest.fixture(scope="module")
def data():
    frame = clinic().given(TRUE, levels=LEVELS).simulate(200, horizon=2).to_frame()
    frame["id"] = [f"p{person:03d}" for person in frame["id"]]
    roles = {"sensitive": "race", "states": "pain", "action": "dose", "reward": "relief"}
    frame["dose"] = pd.Categorical(frame["dose"], LEVELS["dose"])
    return causalrl.Trajectories.from_frame(frame, id="id", time="time", **roles)


@pytest.fixture(scope="module")
def posterior(data):
    return clinic().fit(data)


def test_parameters_are_labelled_by_level(posterior):
    exported = posterior.to_arviz()
    gain = exported.posterior["relief.gain"]
    assert gain.dims == ("chain", "draw", "race", "dose")
    assert float(gain.sel(race="White", dose="high").mean()) == pytest.approx(3, abs=0.4)
    assert np.array_equal(gain[0], posterior.parameters["relief.gain"])
    assert "pain.base[Other]" in arviz.summary(exported, kind="stats").index


def test_an_axis_is_labelled_by_what_indexes_it_and_not_by_its_length():
    graph = nx.DiGraph([("sex", "y"), ("dose_prev", "y")])
    scm = causalrl.SCM(graph, sensitive="sex", action="dose")
    scm.initial(lambda sex: dist.Bernoulli(logits=1.0 * sex), node="y")

    @scm.mechanism
    def y(sex, dose_prev):
        table = pyro.sample("table", dist.Normal(0.0, 1.0).expand([2, 2]))
        line = pyro.sample("line", dist.Normal(0.0, 1.0).expand([2]))
        return dist.Bernoulli(logits=table[dose_prev, sex] + line[0] + line[1] * dose_prev)

    levels = {"sex": ["f", "m"], "dose": ["low", "high"]}
    exported = scm.given({"y.table": 0.0, "y.line": 1.0}, levels=levels).to_arviz().posterior
    assert exported["y.table"].dims[2:] == ("dose_prev", "sex")
    assert exported["dose_prev"].values.tolist() == ["low", "high"]
    assert exported["y.line"].dims[2:] == ("y.line_dim_0",)


def test_observed_data_likelihood_and_predictions_line_up_by_person(posterior, data):
    exported = posterior.to_arviz(log_likelihood=True, predictive=True)
    observed = exported.observed_data["pain"]
    assert np.array_equal(observed.sel(id="p007"), data.values["pain"][7])

    race, dose = data.world[:, None], data.values["dose"][:, :2].astype(int)
    base, gain = (posterior.parameters[site] for site in TRUE)
    exact = stats.norm.logpdf(data.values["pain"], base[:, race]).sum(-1)
    exact += stats.norm.logpdf(data.values["relief"][:, :2], gain[:, race, dose]).sum(-1)
    np.testing.assert_allclose(exported.log_likelihood["person"][0], exact)

    drawn = exported.posterior_predictive["pain"]
    assert drawn.dims[2:] == observed.dims
    assert stats.kstest((drawn[0].values - base[:, race]).ravel(), "norm").statistic < 0.01


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
def test_nuts_keeps_its_chains_apart(data):
    posterior = clinic().fit(data, method="nuts", draws=100, chains=2, warmup=10)
    exported = posterior.to_arviz()
    assert exported.sample_stats["diverging"].shape == (2, 50)
    assert np.array_equal(
        exported.posterior["pain.base"][1], posterior.parameters["pain.base"][50:]
    )
    assert float(arviz.rhat(exported)["pain.base"].max()) < 1.2


def test_default_mechanisms_are_labelled_by_term(data):
    exported = causalrl.SCM.default(data).fit(data).to_arviz()
    assert any("race" in label for label in arviz.summary(exported, kind="stats").index)


def test_a_saved_posterior_exports_without_records(posterior, data, tmp_path):
    posterior.save(tmp_path / "fit")
    loaded = causalrl.load(tmp_path / "fit", model=clinic())
    assert (
        loaded.to_arviz().posterior["pain.base"].equals(posterior.to_arviz().posterior["pain.base"])
    )
    with pytest.raises(causalrl.CausalRLError, match="Pass them with data="):
        loaded.to_arviz(log_likelihood=True)


def test_the_true_model_wins_a_comparison():
    data = causalrl.process("spread").simulate(300, horizon=3)
    names = ["linear", "spread", "nonlinear"]
    fits = {n: runpy.run_path(str(MODELS / f"{n}.py"))["scm"].fit(data) for n in names}
    table = causalrl.compare_models(fits, data)
    assert table.index[0] == "spread"
    assert (table["difference"] < -4 * table["error"])[1:].all()


def test_the_comparison_matches_exact_leave_one_out():
    g, y = np.arange(40) % 2, np.random.default_rng(0).normal(size=40)
    data = causalrl.Trajectories.from_frame(
        pd.DataFrame({"g": g, "y": y}), sensitive="g", states="y"
    )
    scm = causalrl.SCM(nx.DiGraph([("g", "y")]), sensitive="g")
    scm.mechanism(lambda g: dist.Normal(pyro.sample("m", dist.Normal(0, 1)) + 0 * g, 1), node="y")
    fits = {"only": scm.fit(data, draws=1000)}
    exact = stats.norm.logpdf(y, (y.sum() - y) / 40, np.sqrt(1 + 1 / 40)).sum()
    assert causalrl.compare_models(fits, data)["elpd"].item() == pytest.approx(exact, abs=0.15)


def test_a_density_is_not_compared_with_a_mass():
    frame = pd.DataFrame({"g": np.arange(60) % 2, "y": np.random.default_rng(0).poisson(3, 60)})
    data = causalrl.Trajectories.from_frame(frame, sensitive="g", states="y")
    fits = {
        family: causalrl.SCM.default(data, families={"y": family}).fit(data)
        for family in ("count", "real")
    }
    with pytest.raises(causalrl.CausalRLError, match="treat 'y' differently"):
        causalrl.compare_models(fits, data)
    with pytest.raises(causalrl.CausalRLError, match="a dict from names to posteriors"):
        causalrl.compare_models(list(fits.values()), data)


def correlated(people, cut=()):
    rng = np.random.default_rng(0)
    values = rng.multivariate_normal([0, 0], [[1, 0.85], [0.85, 1]], people)
    frame = pd.DataFrame(values, columns=["x", "y"]).assign(g=np.arange(people) % 2)
    frame = frame.assign(**{name: (frame[name] > 0) * 1 for name in cut})
    return causalrl.Trajectories.from_frame(frame, sensitive="g", states=["x", "y"])


@pytest.mark.parametrize("cut", ["", "x", "xy"])
def test_the_likelihood_includes_the_copula(cut):
    data, scm = correlated(400, cut), causalrl.SCM(nx.DiGraph(["gx", "gy"]), sensitive="g")
    for node in "xy":
        kind = dist.Bernoulli(0.5) if node in cut else dist.Normal(0.0, 1.0)
        scm.mechanism(lambda g, kind=kind: kind, node=node)
    posterior = scm.fit(data, draws=2)
    r, (x, y) = (
        posterior._fit.draws.copula.correlations[0, 0, 0, 0, 1],
        (data.values[n][:, 0] for n in "xy"),
    )
    exact = {
        "": stats.multivariate_normal([0, 0], [[1, r], [r, 1]]).logpdf(np.c_[x, y]),
        "x": stats.norm.logpdf(y) + stats.norm.logcdf((2 * x - 1) * r * y / np.sqrt(1 - r**2)),
        "xy": np.log(0.25 + np.where(x == y, 1, -1) * np.arcsin(r) / 2 / np.pi),
    }[cut]
    found = posterior.to_arviz(log_likelihood=True).log_likelihood["person"][0, 0]
    assert posterior._fit.posterior_mean.copula.correlations[0, 0, 0, 0, 1] == pytest.approx(
        0.85, abs=0.05
    )
    np.testing.assert_allclose(found, exact, atol=0.03 if cut == "xy" else 1e-5)


def test_an_edge_and_a_copula_that_say_the_same_are_tied():
    data = correlated(600)
    graphs = {"copula": ["gx", "gy"], "edge": ["gx", "gy", "xy"]}
    fits = {n: causalrl.SCM(nx.DiGraph(x), sensitive="g").fit(data) for n, x in graphs.items()}
    assert causalrl.compare_models(fits, data)["difference"].min() > -5  # The copula is worth 380.


def test_models_with_different_lags_are_scored_on_the_same_cells():
    rng = np.random.default_rng(0)
    x = np.where(rng.random(1200) < 0.2, np.nan, 100 * rng.normal(size=1200))
    frame = pd.DataFrame({"id": np.arange(1200) // 6, "t": np.arange(1200) % 6, "x": x})
    roles = {"id": "id", "time": "t", "sensitive": "g", "states": "x"}
    data = causalrl.Trajectories.from_frame(frame.assign(g=frame.id % 2), **roles)
    graphs = {lag: nx.DiGraph([("g", "x"), (lag, "x")]) for lag in ("x_prev", "x_prev3")}
    fits = {n: causalrl.SCM(x, sensitive="g").fit(data, draws=400) for n, x in graphs.items()}
    assert causalrl.compare_models(fits, data)["difference"].min() > -15  # A cell is worth 6.


def saved_and_opened(exported, folder):
    """The export after a trip through each format that is installed."""
    for engine in filter(find_spec, ("h5netcdf", "netCDF4")):
        exported.to_netcdf(path := str(folder / f"{engine}.nc"), engine=engine.lower())
        yield xr.load_datatree(path, engine=engine.lower())
    if find_spec("zarr") and isinstance(exported, xr.DataTree):
        exported.to_zarr(folder / "zarr")
        yield xr.open_datatree(folder / "zarr", engine="zarr")


def test_any_name_and_label_can_be_saved_and_told_apart(tmp_path):
    names = ["mg/dl", "mg_dl", "mg\\dl", "a\tb", "e\u0301", "\u00e9", "__x", "long" * 70]
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(40, len(names))), columns=names)
    frame["m/f"] = pd.Categorical([1, "n/a "] * 20)
    frame["id"] = [datetime.date(2020, 1, 1) + datetime.timedelta(k) for k in range(40)]
    data = causalrl.Trajectories.from_frame(frame, id="id", sensitive="m/f", states=names)
    scm = causalrl.SCM(nx.DiGraph([("m/f", name) for name in names]), sensitive="m/f")

    def level(**parents):
        return dist.Normal(pyro.sample("by/sex", dist.Normal(0, 1).expand([2]))[parents["m/f"]], 1)

    scm.mechanism(level, node="mg/dl")
    posterior = scm.prior(data, draws=4)
    with pytest.warns(causalrl.CausalRLWarning, match="cannot hold 'mg/dl|long_name"):
        exported = posterior.to_arviz(log_likelihood=True, predictive=True)
    trees = list(saved_and_opened(exported, tmp_path))
    assert trees
    for tree in trees:
        observed, drawn = (
            {x.attrs.get("long_name", name): x for name, x in tree[group].data_vars.items()}
            for group in ("observed_data", "prior")
        )
        for name in names:
            np.testing.assert_array_equal(observed[name], data.values[name])
        for site, values in posterior.parameters.items():
            np.testing.assert_array_equal(drawn[site][0], values)
        assert observed["mg_dl"].name == "mg_dl"
        assert set(tree["prior_predictive"].data_vars) == set(tree["observed_data"].data_vars)
        assert drawn["mg/dl.by/sex"]["m_f"].values.tolist() == ["1", "n/a "]


@pytest.mark.parametrize("draws", [60, 2200])
def test_the_pareto_limit_follows_the_number_of_draws(draws):
    y = np.r_[np.random.default_rng(0).normal(size=20), np.linspace(3, 9, 10) * np.tile([1, -1], 5)]
    frame = pd.DataFrame({"g": np.arange(30) % 2, "y": y})
    data = causalrl.Trajectories.from_frame(frame, sensitive="g", states="y")
    scm = causalrl.SCM(nx.DiGraph([("g", "y")]), sensitive="g")
    scm.mechanism(lambda g: dist.Normal(pyro.sample("m", dist.Normal(0, 1)) + 0 * g, 1), node="y")
    with warnings.catch_warnings(action="ignore"):
        posterior = scm.fit(data, draws=draws, seed=1)
        found = causalrl.compare_models({"only": posterior}, data)["unreliable"].item()
        exported = posterior.to_arviz(log_likelihood=True)
        shapes = np.asarray(arviz.loo(exported, pointwise=True, reff=1.0).pareto_k)
    assert found == (shapes > min(1 - 1 / np.log10(draws), 0.7)).sum()
    assert (found > (shapes > 0.7).sum()) == (draws == 60)


def test_a_person_with_nothing_to_score_is_not_unreliable():
    y = np.r_[np.nan, np.random.default_rng(0).normal(size=39)]
    frame = pd.DataFrame({"g": np.arange(40) % 2, "y": y})
    data = causalrl.Trajectories.from_frame(frame, sensitive="g", states="y")
    scm = causalrl.SCM(nx.DiGraph([("g", "y")]), sensitive="g")
    scm.mechanism(lambda g: dist.Normal(pyro.sample("m", dist.Normal(0, 1)) + 0 * g, 1), node="y")
    table = causalrl.compare_models({"only": scm.fit(data, draws=1000)}, data)
    exact = stats.norm.logpdf(y[1:], (y[1:].sum() - y[1:]) / 39, np.sqrt(1 + 1 / 39)).sum()
    assert table["elpd"].item() == pytest.approx(exact, abs=0.15)
    assert table["unreliable"].item() == 0


def test_a_lead_that_rests_on_unreliable_scores_is_refused():
    doubtful = np.arange(100) < 20
    with pytest.raises(causalrl.CausalRLError, match="'rival' trails only by the 20 people"):
        _check_ranking({"rival": np.where(doubtful, -5, 0.1)}, doubtful)
    with pytest.warns(causalrl.CausalRLWarning, match="no clear lead rests"):
        _check_ranking({"rival": np.where(doubtful, -5, -1)}, doubtful)
