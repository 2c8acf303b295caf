"""Declaring a model: what is refused and why, and the Pyro program that it assembles."""

import warnings

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import causalrl
from causalrl import SCM, DataError, ModelError

EDGES = [
    ("race", "pain"),
    ("pain_prev", "pain"),
    ("dose_prev", "pain"),
    ("race", "relief"),
    ("pain", "relief"),
    ("dose", "relief"),
]
ROLES = {"sensitive": ["race"], "action": "dose", "reward": "relief"}
COLUMNS = {"id": "patient", "time": "week", "states": ["pain"], **ROLES}


def visits(people=300, weeks=4):
    rng = np.random.default_rng(0)
    race, dose = np.arange(people) % 2, rng.integers(2, size=(weeks, people))
    logs = [rng.normal(race, 0.6)]
    for week in range(1, weeks):
        logs.append(rng.normal(0.2 + 0.5 * race + 0.5 * logs[-1] - 0.4 * dose[week - 1], 0.3))
    pain = np.exp(logs)
    return pd.DataFrame(
        {
            "patient": np.tile(np.arange(people), weeks),
            "week": np.repeat(np.arange(weeks), people),
            "race": np.tile(np.array(["Black", "White"])[race], weeks),
            "pain": pain.ravel(),
            "dose": np.array(["high", "low"])[dose].ravel(),
            "relief": rng.normal(dose * (pain - 2), 1).ravel(),
        }
    )


@pytest.fixture(scope="module")
def data():
    return causalrl.Trajectories.from_frame(visits(), **COLUMNS)


def example():
    graph = nx.DiGraph(EDGES)
    scm = causalrl.SCM(graph, sensitive=["race"], action="dose", reward="relief")

    @scm.mechanism
    def pain(race, pain_prev, dose_prev):
        base = pyro.sample("base", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        carry = pyro.sample("carry", dist.Beta(2.0, 2.0))
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        return dist.LogNormal(base[race] + carry * pain_prev.log() + effect * dose_prev, spread)

    return scm


def test_one_mechanism_among_defaults_runs_the_whole_pipeline(data, tmp_path):
    scm = example()
    posterior = scm.fit(data, seed=0)
    for site, true in {"base": [0.2, 0.7], "carry": 0.5, "effect": -0.4, "spread": 0.3}.items():
        np.testing.assert_allclose(posterior.parameters[f"pain.{site}"].mean(0), true, atol=0.06)
    assert posterior.mechanisms.loc["pain.initial", "family"] == "positive"
    worlds = posterior.counterfactuals(data, draws=20)
    assert worlds["pain"].dims == ("draw", "world", "id", "time")
    assert worlds["pain"].min() > 0

    policy = causalrl.fqi(data, posterior, gamma=0.9, seed=0)
    rule = causalrl.Rule(lambda now: np.where(now["pain"] > 2, "low", "high"))
    found = causalrl.audit({"fair": policy, "rule": rule}, posterior, data, effort=0.1, workers=1)
    assert found["fair"].unfairness.mean < 0.1 < 0.4 < found["rule"].unfairness.mean

    policy.save(tmp_path / "policy")
    loaded, frame = causalrl.load(tmp_path / "policy", model=scm), visits(10)
    assert loaded.action_probabilities(frame).equals(policy.action_probabilities(frame))
    with pytest.raises(ModelError, match="your own mechanisms for 'pain'"):
        causalrl.load(tmp_path / "policy")


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        ([("relief", "pain")], {}, "cycle: .*pain.*_prev"),
        ([("age", "race")], {}, "'age' points to a sensitive attribute"),
        ([("race", "pain_prev")], {}, "'pain_prev' cannot have a parent"),
        ([(1, "pain")], {}, "1 is not"),
        ([], {"sensitive": ["sex"]}, "'sex' is not in the graph"),
        ([], {"latent": ["grit"]}, "'grit' is not in the graph"),
        ([], {"latent": ["race"]}, "'race' is given"),
        ([], {"permitted": [("race", "dose")]}, r"\('race', 'dose'\) is not an edge"),
        ([], {"permitted": ("race", "pain")}, "a list of edges"),
        ([("mood", "pain")], {}, "'mood' has no column.*latent="),
        ([("dose", "pain")], {}, "'dose' comes after 'pain'.*'dose_prev'"),
        ([("relief_prev", "pain")], {}, "'relief_prev' cannot be a cause"),
        ([("pain", "grit")], {"latent": ["grit"]}, "'grit' has causes or changes"),
        ([("race", "grit")], {"latent": ["grit"]}, "'grit' has causes"),
        ([], {"latent": ["pain"]}, "'pain' is declared latent but has a column"),
        ([], {"reward": "pain"}, "reward='pain' but the data have reward='relief'"),
    ],
)
def test_a_bad_graph_is_refused_by_name(data, edges, options, message):
    with pytest.raises(ModelError, match=message):
        SCM(nx.DiGraph(EDGES + edges), **ROLES | options).fit(data)


def test_a_mechanism_must_match_its_node():
    scm = example()
    with pytest.raises(ModelError, match=r"'pain' takes 'age', which is not among its parents"):
        scm.mechanism(lambda race, age: None, node="pain")
    with pytest.raises(ModelError, match=r"'pain\.initial' takes 'pain_prev'"):
        scm.initial(lambda race, pain_prev: None, node="pain")
    with pytest.raises(ModelError, match="'ache' is not in the graph"):
        scm.mechanism(lambda: None, node="ache")
    with pytest.raises(ModelError, match="'race' takes no mechanism"):
        scm.mechanism(lambda: None, node="race")
    with pytest.warns(causalrl.CausalRLWarning, match="'relief' ignores its parent 'dose'"):
        scm.mechanism(lambda race, pain: None, node="relief")


def site(name="b", prior=None, **options):
    return pyro.sample(name, prior or dist.Normal(0.0, 1.0), **options)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, g: None, "returned NoneType"),
        (lambda x, g: 1 / 0, "division by zero"),
        (lambda x, g: dist.Normal(x[:, None], 1.0), "one number per row"),
        (lambda x, g: dist.Normal(site(prior=dist.Normal(x, 1.0)), 1.0), "changes with the rows"),
        (lambda x, g: dist.Normal(site(prior=dist.Bernoulli(0.5)), 1.0), "is discrete"),
        (lambda x, g: dist.Normal(site() + site(), 1.0), "two sites are named 'b'"),
        (lambda x, g: dist.Normal(site(obs=torch.ones(())), 1.0), "'b' is observed"),
        (lambda x, g: dist.Normal(pyro.param("unset"), 1.0), "has no first value"),
        (lambda x, g: dist.Normal(site("c", dist.Uniform(0, site().exp())), 1.0), "bounds"),
        (lambda x, g: dist.Normal(site() * (x - x.mean()), 1.0), "other rows change"),
        (lambda x, g: dist.Normal(site() * x.log() / x.log().std(), 1.0), "other rows change"),
        (lambda x, g: dist.Normal(site() * (g - g.double().mean()), 1.0), "other rows change"),
        (lambda x, g: dist.Normal(site() + torch.randn_like(x), 1.0), "run again"),
        (lambda x, g: dist.Normal(site()[None][g], 1.0), "out of bounds"),
        (lambda x, g: dist.Normal(site() * (x - 1).log(), 1.0), "no finite density for the people"),
        (lambda x, g: 2 * x, "does not give the recorded value"),
    ],
)
def test_a_bad_mechanism_is_refused_by_name(data, function, message):
    scm = example()
    scm.initial(lambda race: dist.LogNormal(0.0, 1.0), node="pain")
    scm.mechanism(lambda race, pain, dose: function(pain, race), node="relief")
    with pytest.raises(ModelError, match=message) as caught:
        scm.fit(data)
    assert "'relief" in str(caught.value)
    assert not poutine.runtime._PYRO_STACK


@pytest.mark.parametrize(
    "family",
    [
        lambda g: dist.Normal(1.0 * g, 1.0),
        lambda g: dist.Poisson(1.0 + g),
        lambda g: dist.Bernoulli(logits=1.0 * g),
        lambda g: dist.Categorical(logits=g[:, None] * torch.ones(4)),
    ],
)
def test_a_labelled_state_needs_as_many_levels_as_labels(family):
    scm = SCM(nx.DiGraph([("g", "mood")]), sensitive="g")
    scm.mechanism(lambda g: family(g), node="mood")
    with pytest.raises(ModelError, match="'mood' has the 3 labels"):
        scm.given(levels={"g": [0, 1], "mood": ["low", "fine", "high"]})


def test_data_outside_the_support_name_the_people():
    frame = visits()
    frame.loc[(frame["patient"] == 17) & (frame["week"] == 3), "pain"] = -1.0
    with pytest.raises(DataError, match=r"'pain' is -1\.0 for the people 17"):
        example().fit(causalrl.Trajectories.from_frame(frame, **COLUMNS))


def test_parents_arrive_as_level_numbers_amounts_and_times():
    seen = {}

    def pain(race, dose_prev, time):
        seen.update(race=race.dtype, dose=dose_prev.dtype, time=time.dtype)
        return 10 * race + torch.tensor([5.0, 2.0])[dose_prev] + time

    edges = [("race", "pain"), ("dose_prev", "pain"), ("time", "pain")]
    scm = SCM(nx.DiGraph(edges), sensitive="race", action="dose")
    scm.mechanism(pain)
    scm.initial(lambda race: dist.Normal(1.0 * race, 1.0), node="pain")
    known = scm.given(levels={"race": ["b", "a"], "dose": ["high", "low"]})
    frame = known.simulate(20, causalrl.Rule(lambda now: ["low"] * len(now)), horizon=3).to_frame()
    later = frame[frame["time"] > 0]
    np.testing.assert_allclose(later["pain"], 10 * (later["race"] == "a") + 2 + later["time"])
    assert seen == {"race": torch.int64, "dose": torch.int64, "time": torch.float64}


def test_labelled_states_indices_and_endings_work_together(tmp_path):
    edges = [("g", "job"), ("g", "flag"), ("job", "r"), ("flag", "r"), ("a", "r"), ("job", "end")]
    scm = SCM(nx.DiGraph(edges), sensitive="g", action="a", reward="r", terminal="end")
    chances = dist.Dirichlet(torch.ones(2, 3)).to_event(1)
    scm.mechanism(lambda g: dist.Categorical(site("p", chances)[g]), node="job")
    scm.mechanism(lambda g: dist.Bernoulli(0.3 + 0.4 * g), node="flag")
    scm.mechanism(lambda job: dist.Bernoulli(logits=site() - job), node="end")

    @scm.mechanism
    def r(job, flag, a):
        return dist.Normal(site(prior=dist.Normal(0, 1).expand([2]))[flag.long()] * a + job, 1.0)

    values = {"job.p": [[0.6, 0.2, 0.2], [0.2, 0.2, 0.6]], "r.b": [-1, 1], "end.b": -1}
    levels = {"g": ["x", "y"], "a": [0, 1], "job": ["none", "part", "full"]}
    data = scm.given(values, levels=levels).simulate(600, horizon=3)
    scm.fit(data).save(tmp_path / "fit")
    posterior = causalrl.load(tmp_path / "fit", model=scm)
    for name, true in values.items():
        draws = posterior.parameters[name]
        assert (abs(draws.mean(0) - true) < 4 * draws.std(0)).all()
    jobs = posterior.counterfactuals(data, draws=5)["job"].sel(time=0)
    np.testing.assert_allclose((jobs == "full").mean(["draw", "id"]), [0.2, 0.6], atol=0.06)


def test_code_that_branches_on_a_parameter_still_runs_for_every_draw():
    scm = SCM(nx.DiGraph([("g", "y")]), sensitive="g")

    @scm.mechanism
    def y(g):
        b = site()
        return dist.Normal((b if b > 0 else 3 * b) * g, 1.0)

    data = scm.given({"y.b": 0.0}, levels={"g": [0, 1]}).simulate(50)
    prior = scm.prior(data, draws=30)
    b, worlds = prior.parameters["y.b"], prior.counterfactuals(data)["y"].values
    assert b.min() < 0 < b.max()
    np.testing.assert_allclose(worlds[:, 1, 0, 0] - worlds[:, 0, 0, 0], np.where(b > 0, b, 3 * b))


def test_prior_draws_follow_the_priors(data):
    scm = example()
    prior = scm.prior(data, draws=500, seed=1)
    assert stats.kstest(prior.parameters["pain.carry"], stats.beta(2, 2).cdf).pvalue > 0.01
    assert stats.kstest(prior.parameters["pain.spread"], "halfnorm").pvalue > 0.01
    pains = [prior.simulate(50, draw=k).values["pain"] for k in range(5)]
    assert np.nanmin(pains) > 0
    assert np.ptp([np.nanmedian(x) for x in pains]) > 0.1


@pytest.fixture
def line():
    """A model that uses a plate and a product of matrices, and 60 people from it."""
    scm = SCM(nx.DiGraph([("g", "x"), ("g", "y"), ("x", "y")]), sensitive="g")

    @scm.mechanism
    def x(g):
        with pyro.plate("groups", 2):
            mean = site("mean")
        return dist.Normal(mean[g], 1.0)

    @scm.mechanism
    def y(g, x):
        with pyro.plate("groups", 2):
            slopes = site("slopes")
        return dist.Normal(torch.stack([1 + 0 * x, x], -1) @ slopes, 1.0)

    values = {"x.mean": [-1.0, 1.0], "y.slopes": [0.5, 2.0]}
    return scm, scm.given(values, levels={"g": ["a", "b"]}).simulate(60), values


def test_given_checks_its_values(line):
    scm, data, values = line
    with pytest.raises(ModelError, match=r"check 'y\.slope', 'y\.slopes'"):
        scm.given({"x.mean": 0.0, "y.slope": 1.0}, data=data)
    for bad in ([1.0, 2.0, 3.0], np.nan):
        with pytest.raises(ModelError, match=r"'x\.mean' needs a value of shape \(2,\)"):
            scm.given(values | {"x.mean": bad}, data=data)
    with pytest.raises(ModelError, match="Give the levels of 'g'"):
        scm.given(values, levels={})
    with pytest.raises(ModelError, match=r"'pain\.initial' has no mechanism"):
        example().given(levels={"race": [0, 1], "dose": [0, 1]})
    cohort = scm.given(values, levels={"g": ["a", "b"]}, shares=[1, 3]).simulate(4000).to_frame()
    assert (cohort["g"] == "b").mean() == pytest.approx(0.75, abs=0.03)
    np.testing.assert_allclose(cohort.groupby("g")["x"].mean(), [-1, 1], atol=0.1)


def exact_means(data):
    g, x, y = (data.values[name].ravel() for name in "gxy")
    design = np.stack([1 + 0 * x, x], 1)
    return {
        "x.mean": np.array([x[g == k].sum() / ((g == k).sum() + 1) for k in (0, 1)]),
        "y.slopes": np.linalg.solve(design.T @ design + np.eye(2), design.T @ y),
    }


@pytest.fixture
def own_pyro():
    """Pyro's own inference uses the global generator and parameter store."""
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        torch.manual_seed(0)
        yield


def test_the_trace_has_scoped_sites_and_the_right_density(line, own_pyro):
    scm, data, values = line
    tensors = {name: torch.tensor(x) for name, x in values.items()}
    trace = poutine.trace(poutine.condition(scm.model, tensors)).get_trace(data)
    g, x, y = (data.values[name].ravel() for name in "gxy")
    scores = np.concatenate([x - (2 * g - 1), y - 0.5 - 2 * x, *values.values()])
    assert float(trace.log_prob_sum()) == pytest.approx(stats.norm.logpdf(scores).sum())


def test_the_program_holds_default_mechanisms_too(data, own_pyro):
    scm = example()
    trace = poutine.trace(scm.model).get_trace(data)
    assert {"pain.carry", "pain", "pain.initial", "relief"} <= set(trace.nodes)
    assert trace.nodes["pain"]["value"].shape == (900,)
    posterior = scm.fit(data, draws=20)
    draws = {name: torch.tensor(x) for name, x in posterior.parameters.items()}
    drawn = Predictive(scm.model, draws)(data, observe=False)
    for name in ("pain", "pain.initial", "relief"):
        recorded = trace.nodes[name]["value"].numpy()
        assert stats.ks_2samp(drawn[name].numpy().ravel(), recorded).statistic < 0.07


def test_pyro_nuts_runs_on_the_program(line, own_pyro):
    scm, data, _ = line
    sampler = MCMC(NUTS(scm.model), 100, 60, disable_progbar=True, disable_validation=None)
    sampler.run(data)
    for name, mean in exact_means(data).items():
        np.testing.assert_allclose(sampler.get_samples()[name].mean(0), mean, atol=0.08)


def test_an_autoguide_runs_on_the_program(line, own_pyro):
    scm, data, _ = line
    guide = AutoNormal(scm.model)
    optimiser = pyro.optim.ClippedAdam({"lr": 0.15, "lrd": 0.985})
    svi = SVI(scm.model, guide, optimiser, Trace_ELBO())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(250):
            svi.step(data)
    for name, mean in exact_means(data).items():
        np.testing.assert_allclose(guide.median()[name], mean, atol=0.1)


@pytest.mark.parametrize("latent", [(), "h_prev"])
@pytest.mark.parametrize("written", [False, True])
def test_an_unmeasured_node_with_lags_must_be_declared_latent(latent, written, linear):
    edges = [("group", "state"), ("h_prev", "h"), ("h", "state")]
    with pytest.raises(ModelError, match=r"latent=\['h'\]|Declare 'h' latent"):
        scm = causalrl.SCM(nx.DiGraph(edges), sensitive="group", action="action", latent=latent)
        if written:
            scm.initial(lambda: torch.zeros(()), node="h")
            scm.mechanism(lambda h_prev: dist.Normal(h_prev, 1.0), node="h")
        scm.fit(linear.data.take(slice(60)))
