"""Latent traits, against the closed forms of linear Gaussian models and of mixtures."""

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import special, stats

import causalrl
from causalrl.evaluation.likelihood import log_likelihood

pytestmark = pytest.mark.filterwarnings("error::causalrl.CausalRLWarning")
LEVELS = {"g": [0, 1]}


def weight(name):
    return pyro.sample(name, dist.Normal(0.0, 2.0))


def repeated(noise, trait=lambda: dist.Normal(0.0, 1.0)):
    """At every step, y = base + g + (1 + g) * k + noise: the trait counts double in group 1."""
    graph = nx.DiGraph([("g", "y"), ("k", "y"), ("time", "y")])
    scm = causalrl.SCM(graph, sensitive="g", latent="k")
    scm.mechanism(trait, node="k")

    @scm.mechanism
    def y(g, k, time):
        return dist.Normal(weight("base") + g + (1 + g) * k + 0 * time, noise)

    return scm


def so_far(data, noise, base=0.0):
    """The trait's posterior mean and SD after each step: (person, step)."""
    g, y = data.values["g"][:, None], data.values["y"]
    precision = 1 + np.cumsum(np.isfinite(y), 1) * (1 + g) ** 2 / noise**2
    return np.nancumsum(y - base - g, 1) * (1 + g) / noise**2 / precision, precision**-0.5


def assert_standard(scores, tolerance):
    """Each column, a person's draws, is standard normal."""
    assert abs(scores.mean(0)).max() < 4.5 / np.sqrt(len(scores))
    assert scores.std() == pytest.approx(1, abs=tolerance)


@pytest.mark.parametrize("noise", [1.0, 0.02])
def test_the_trait_and_the_counterfactuals_match_the_closed_form(noise):
    truth = repeated(noise).given({"y.base": 0.0}, levels=LEVELS)
    data = truth.simulate(40, horizon=4)
    worlds, (mean, sd) = truth.counterfactuals(data, draws=400), so_far(data, noise)
    k = worlds["k"].values
    assert np.array_equal(k[:, 0], k[:, 1])
    assert_standard((k[:, 0] - mean[:, -1]) / sd[:, -1], 0.03)
    # Moving from group 0 to group 1 adds 1 + k, whatever the step's own noise was.
    change = worlds["y"].values[:, 1] - worlds["y"].values[:, 0]
    np.testing.assert_allclose(change - 1 - k[:, 0, :, None], 0, atol=1e-9)


def test_each_draw_of_the_parameters_gets_its_own_traits():
    scm = repeated(0.02)
    data = scm.given({"y.base": 0.0}, levels=LEVELS).simulate(30, horizon=4)
    posterior = scm.prior(data, draws=100)
    k = posterior.counterfactuals(data)["k"].values[:, 0]
    exact = np.array([so_far(data, 0.02, base) for base in posterior.parameters["y.base"]])
    assert_standard((k - exact[:, 0, :, -1]) / exact[:, 1, :, -1], 0.05)


def test_missing_cells_tell_nothing_about_the_trait():
    truth = repeated(1.0).given({"y.base": 0.0}, levels=LEVELS)
    frame = truth.simulate(30, horizon=4).to_frame()
    frame.loc[frame["time"].isin([1, 2]) & (frame["id"] % 2 == 0), "y"] = np.nan
    data = causalrl.Trajectories.from_frame(frame, id="id", time="time", sensitive="g", states="y")
    k, (mean, sd) = truth.counterfactuals(data, draws=400)["k"].values[:, 0], so_far(data, 1.0)
    assert_standard((k - mean[:, -1]) / sd[:, -1], 0.03)


@pytest.mark.parametrize("noise", [1.0, 0.3])
def test_a_decision_knows_the_trait_from_the_past_only(noise):
    truth = repeated(noise).given({"y.base": 0.0}, levels=LEVELS)
    data = truth.simulate(300, horizon=5)
    found, (mean, sd) = truth.fair_table(data)["k"].to_numpy().reshape(300, 5), so_far(data, noise)
    assert abs((found - mean) / sd).max() < 0.25
    assert abs(found[:, 0] - mean[:, -1]).mean() > 0.1, "the first step must not know the last"


def marginal(data, noise):
    """Each person's records as a normal: the precision, and the values less their known mean."""
    g, y = data.values["g"], data.values["y"]
    covariance = (1 + g)[:, None, None] ** 2 + noise**2 * np.eye(data.steps)
    return np.linalg.inv(covariance), y - g[:, None]


@pytest.mark.parametrize(
    ("noise", "options", "tolerance"),
    [
        (1.0, {"draws": 10_000}, 0.04),
        (0.02, {"draws": 10_000}, 0.04),
        (0.02, {"method": "nuts", "draws": 600, "chains": 1, "warmup": 30}, 0.2),
    ],
)
@pytest.mark.long
def test_parameters_are_fitted_with_the_trait_integrated_out(noise, options, tolerance):
    scm = repeated(noise)
    data = scm.given({"y.base": 1.0}, levels=LEVELS).simulate(25, horizon=4)
    precision, rest = marginal(data, noise)
    variance = 1 / (precision.sum() + 1 / 4)
    mean = variance * (precision @ rest[..., None]).sum()
    scores = (scm.fit(data, **options).parameters["y.base"] - mean) / np.sqrt(variance)
    assert scores.mean() == pytest.approx(0, abs=tolerance)
    assert scores.std() == pytest.approx(1, abs=tolerance)


def test_two_traits_that_the_data_cannot_tell_apart():
    """Only their sum is seen, so their posterior is a thin ridge across both axes."""
    graph = nx.DiGraph([("g", "y"), ("a", "y"), ("b", "y")])
    scm = causalrl.SCM(graph, sensitive="g", latent=["a", "b"])
    scm.mechanism(lambda g, a, b: dist.Normal(g + a + 2 * b, 0.05), node="y")
    truth = scm.given(levels=LEVELS)
    data = truth.simulate(40)
    rest, variance = data.values["y"][:, 0] - data.values["g"], 5 + 0.05**2
    exact = stats.norm.logpdf(rest, 0, np.sqrt(variance))
    np.testing.assert_allclose(log_likelihood(truth._fit.draws, data)[0], exact, atol=1e-5)
    a = truth.counterfactuals(data, draws=300)["a"].values[:, 0]
    assert_standard((a - rest / variance) / np.sqrt(1 - 1 / variance), 0.03)


def test_a_trait_that_the_group_causes_moves_with_the_world():
    scm = causalrl.SCM(nx.DiGraph([("g", "k"), ("k", "y")]), sensitive="g", latent="k")
    scm.mechanism(lambda g: dist.Normal(weight("gap") * g, 1.0), node="k")
    scm.mechanism(lambda k: dist.Normal(2 * k, 1.0), node="y")
    data = scm.given({"k.gap": 1.0}, levels=LEVELS).simulate(400)
    posterior, seen = scm.fit(data, draws=2000), data.values["y"][data.world == 1, 0]
    variance = 1 / (4 * len(seen) / 5 + 1 / 4)
    scores = (posterior.parameters["k.gap"] - variance * 2 * seen.sum() / 5) / np.sqrt(variance)
    assert_standard(scores[:, None], 0.05)
    worlds = posterior.counterfactuals(data, draws=4).diff("world")
    gaps = posterior.parameters["k.gap"][::500, None]
    np.testing.assert_allclose(worlds["k"][:, 0] - gaps, 0, atol=1e-9)
    np.testing.assert_allclose(worlds["y"][:, 0, :, 0] - 2 * gaps, 0, atol=1e-9)


def test_a_gamma_frailty_gives_a_negative_binomial():
    graph = nx.DiGraph([("g", "visits"), ("frailty", "visits")])
    scm = causalrl.SCM(graph, sensitive="g", latent="frailty")
    scm.mechanism(lambda: dist.Gamma(2.0, 2.0), node="frailty")
    scm.mechanism(lambda g, frailty: dist.Poisson((3 + 3 * g) * frailty), node="visits")
    truth = scm.given(levels=LEVELS)
    data = truth.simulate(30)
    rate, visits = 3 + 3 * data.values["g"], data.values["visits"][:, 0]
    exact = stats.nbinom.logpmf(visits, 2, 2 / (2 + rate))
    np.testing.assert_allclose(log_likelihood(truth._fit.draws, data)[0], exact, atol=1e-3)
    frailty = truth.counterfactuals(data, draws=200)["frailty"].values[:, 0]
    assert_standard(special.ndtri(stats.gamma.cdf(frailty * (2 + rate), 2 + visits)), 0.04)


def class_chances(data, shares):
    """(class, person, step), for the model `repeated` with noise 0.5 and a discrete trait."""
    g, k = data.values["g"][:, None], np.arange(len(shares))[:, None, None]
    evidence = stats.norm.logpdf(data.values["y"], g + (1 + g) * k, 0.5).cumsum(-1)
    return special.softmax(evidence + np.log(shares)[:, None, None], 0)


def test_a_rare_class_is_found_in_those_who_show_it():
    def classes():
        return dist.Bernoulli(pyro.sample("share", dist.Beta(1.0, 1.0)))

    scm = repeated(0.5, classes)
    data = scm.given({"k.share": 0.4, "y.base": 0.0}, levels=LEVELS).simulate(60, horizon=3)
    rare = scm.given({"k.share": 0.005, "y.base": 0.0}, levels=LEVELS)
    exact = class_chances(data, [0.995, 0.005])[1]
    assert (exact[:, -1] > 0.95).sum() > 5
    found = rare.counterfactuals(data, draws=1000)["k"].values[:, 0].mean(0)
    np.testing.assert_allclose(found, exact[:, -1], atol=0.06)
    np.testing.assert_allclose(rare.fair_table(data)["k"], exact.ravel(), atol=0.01)


def test_the_shares_of_latent_classes_are_recovered():
    def classes():
        return dist.Categorical(pyro.sample("shares", dist.Dirichlet(torch.ones(3))))

    scm, shares = repeated(0.5, classes), [0.5, 0.3, 0.2]
    truth = scm.given({"k.shares": shares, "y.base": 0.0}, levels=LEVELS)
    data = truth.simulate(1000, horizon=3)
    np.testing.assert_allclose(scm.fit(data).parameters["k.shares"].mean(0), shares, atol=0.05)
    found = truth.fair_table(data)[["k=0", "k=1", "k=2"]].to_numpy().T
    np.testing.assert_allclose(found, class_chances(data, shares).reshape(3, -1), atol=0.01)


def test_a_class_and_a_continuous_trait_together():
    graph = nx.DiGraph([("g", "y"), ("k", "y"), ("c", "y")])
    scm = causalrl.SCM(graph, sensitive="g", latent=["k", "c"])
    scm.mechanism(lambda: dist.Bernoulli(0.25), node="c")
    scm.mechanism(lambda g, k, c: dist.Normal(g + k + 2 * c, 0.3), node="y")
    truth = scm.given(levels=LEVELS)
    data = truth.simulate(40)
    rest = data.values["y"][:, 0] - data.values["g"] - [[0], [2]]
    joint = stats.norm.pdf(rest, 0, np.sqrt(1.09)) * [[0.75], [0.25]]
    found = log_likelihood(truth._fit.draws, data)[0]
    np.testing.assert_allclose(found, np.log(joint.sum(0)), atol=1e-5)
    chances, table = joint / joint.sum(0), truth.fair_table(data)
    np.testing.assert_allclose(table["c"], chances[1], atol=0.01)
    np.testing.assert_allclose(table["k"], (chances * rest).sum(0) / 1.09, atol=0.02)


def test_default_mechanisms_learn_a_trait():
    rng, g = np.random.default_rng(0), np.arange(500) % 2
    k = rng.normal(size=500)
    frame = pd.DataFrame({"g": g, **{mark: rng.normal(g + k, 0.6) for mark in "abc"}})
    data = causalrl.Trajectories.from_frame(frame, sensitive="g", states=list("abc"))
    graph = nx.DiGraph((cause, mark) for cause in "gk" for mark in "abc")
    found = causalrl.SCM(graph, sensitive="g", latent="k").fit(data).fair_table(data)["k"]
    best = frame[list("abc")].mean(axis=1) - g
    assert abs(np.corrcoef(found, best)[0, 1]) > 0.98


def test_a_fair_policy_acts_on_the_trait():
    """The action pays off for a high trait, which the state shows only through noise."""
    edges = [("g", "y"), ("k", "y"), ("k", "r"), ("a", "r")]
    scm = causalrl.SCM(nx.DiGraph(edges), sensitive="g", action="a", reward="r", latent="k")
    scm.mechanism(lambda g, k: dist.Normal(2 * g + k, 1.0), node="y")
    scm.mechanism(lambda k, a: dist.Normal(a * k, 0.5), node="r")
    truth = scm.given(levels=LEVELS | {"a": [0, 1]})
    data = truth.simulate(500, horizon=4)
    policy, frame = causalrl.fqi(data, truth, gamma=0.5), data.to_frame()
    acts = policy.action_probabilities(frame)[1].to_numpy() > 0.5
    best = (frame["y"] - 2 * frame["g"].astype(float)).groupby(frame["id"]).cumsum() > 0
    assert (acts == best).mean() > 0.9
    found = causalrl.audit(policy, truth, data, effort=0.05, workers=1)
    assert found.unfairness.mean < 0.002


def test_the_program_samples_a_trait_for_each_person():
    scm = repeated(1.0)
    data = scm.given({"y.base": 0.0}, levels=LEVELS).simulate(20, horizon=3)
    k, g = np.linspace(-1, 1, 20), data.values["g"][:, None]
    values = {"k": torch.tensor(k), "y.base": torch.tensor(0.0)}
    trace = poutine.trace(poutine.condition(scm.model, values)).get_trace(data)
    exact = stats.norm.logpdf(data.values["y"], g + (1 + g) * k[:, None]).sum()
    exact += stats.norm.logpdf(k).sum() + stats.norm.logpdf(0, 0, 2)
    assert float(trace.log_prob_sum()) == pytest.approx(exact)


def test_a_count_cannot_be_a_trait():
    with pytest.raises(causalrl.ModelError, match="'k' needs a continuous, Bernoulli or categ"):
        repeated(1.0, lambda: dist.Poisson(2.0)).given({"y.base": 0.0}, levels=LEVELS)
