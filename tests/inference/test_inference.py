"""Laplace, NUTS and SVI against posteriors that are known, and the warnings of bad fits."""

import random
import re
import warnings
from contextlib import contextmanager

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import linalg, stats

import causalrl
from causalrl import CausalRLWarning
from causalrl.inference.laplace import _root
from causalrl.inference.objective import Objective
from causalrl.model.records import Records

pytestmark = pytest.mark.filterwarnings("error::causalrl.CausalRLWarning")


def one_step(**columns):
    states = [name for name in columns if name != "g"]
    return causalrl.Trajectories.from_frame(pd.DataFrame(columns), sensitive="g", states=states)


def single(mechanism):
    scm = causalrl.SCM(nx.DiGraph([("g", "y")]), sensitive="g")
    scm.mechanism(mechanism, node="y")
    return scm


def regression(people):
    """A model and data, and the posterior's mean and covariance, which is far from diagonal."""
    rng, g = np.random.default_rng(0), np.arange(people) % 2
    x = rng.normal(2 + g)
    design = np.stack([np.ones(people), g, x], 1)
    y = rng.normal(design @ [1.0, -0.5, 0.7], 2)
    scm = causalrl.SCM(nx.DiGraph([("g", "x"), ("g", "y"), ("x", "y")]), sensitive="g")
    scm.mechanism(lambda g: dist.Normal(2.0 + g, 1.0), node="x")

    @scm.mechanism(node="y")
    def line(g, x):
        b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        return dist.Normal(b[0] + b[1] * g + b[2] * x, 2.0)

    covariance = np.linalg.inv(design.T @ design / 4 + np.eye(3))
    return scm, one_step(g=g, x=x, y=y), covariance @ design.T @ y / 4, covariance


def assert_normal(draws, mean, covariance, tolerance):
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    np.testing.assert_allclose(white.mean(1), 0, atol=tolerance)
    np.testing.assert_allclose(np.cov(white), np.eye(len(mean)), atol=1.5 * tolerance)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"method": "laplace", "draws": 20_000}, 0.025),
        ({"method": "svi", "draws": 20_000, "steps": 100}, 0.025),
        ({"method": "nuts", "draws": 800, "chains": 2, "warmup": 60}, 0.15),
    ],
    ids=lambda x: x["method"] if isinstance(x, dict) else "",
)
def test_each_method_finds_a_conjugate_normal_posterior(options, tolerance):
    scm, data, mean, covariance = regression(50)
    posterior = scm.fit(data, **options)
    assert_normal(posterior.parameters["y.b"], mean, covariance, tolerance)
    if options["method"] == "nuts":
        figures = posterior.diagnostics.loc["y"]
        assert figures["r_hat"] < 1.02 and figures["ess"] > 200 and figures["divergences"] == 0


def rates(g):
    return dist.Poisson(pyro.sample("rate", dist.Gamma(2.0, 1.0).expand([2]).to_event(1))[g])


def test_a_skewed_posterior_tells_the_methods_apart():
    """The rate's posterior is Gamma(3, 5). Each method must reach its own known answer."""
    data, scm = one_step(g=[0] * 4 + [1] * 4, y=[0, 1, 0, 0, 3, 5, 2, 4]), single(rates)
    nuts = scm.fit(data, method="nuts", chains=2, warmup=80).parameters["y.rate"]
    assert stats.kstest(nuts[:, 0], stats.gamma(3, scale=1 / 5).cdf).statistic < 0.07
    assert stats.kstest(nuts[:, 1], stats.gamma(16, scale=1 / 5).cdf).statistic < 0.07
    # For the log of a Gamma(a, b): the mode is log(a/b), and the best normal sits 1/2a below it.
    for method, centre in [("laplace", np.log(0.6)), ("svi", np.log(0.6) - 1 / 6)]:
        logs = np.log(scm.fit(data, method=method, draws=20_000).parameters["y.rate"][:, 0])
        assert logs.mean() == pytest.approx(centre, abs=0.04)
        assert logs.std() == pytest.approx(3**-0.5, rel=0.07)


def test_svi_on_minibatches_moves_to_the_best_normal(monkeypatch):
    """Among 40,000 people one group has a single event, so its posterior stays skewed."""
    g = np.arange(40_000) % 2
    y = np.random.default_rng(0).poisson(3.0 * g)
    y[0], sizes, gradient = 1, [], Objective.gradient

    def counted(self, *arguments):
        sizes.append(len(self.records.data))
        return gradient(self, *arguments)

    monkeypatch.setattr(Objective, "gradient", counted)
    posterior = single(rates).fit(one_step(g=g, y=y), method="svi", draws=20_000)
    assert sizes.count(10_000) > 1000
    shape, logs = 2 + np.array([1, y[1::2].sum()]), np.log(posterior.parameters["y.rate"])
    assert_normal(logs, np.log(shape / 20_001) - 0.5 / shape, np.diag(1 / shape), 0.1)


def test_constrained_parameters_match_their_conjugate_posteriors():
    def y(g):
        return dist.Categorical(pyro.sample("p", dist.Dirichlet(torch.ones(2, 3)).to_event(1))[g])

    counts = np.array([[100, 60, 40], [30, 50, 120]])
    g, level = (np.repeat(x.ravel(), counts.ravel()) for x in np.indices((2, 3)))
    found = single(y).fit(one_step(g=g, y=level), draws=4000).parameters["y.p"]
    for draws, row in zip(found.swapaxes(0, 1), counts, strict=True):
        np.testing.assert_allclose(draws.mean(0), stats.dirichlet.mean(row + 1), atol=0.004)
        np.testing.assert_allclose(draws.var(0), stats.dirichlet.var(row + 1), rtol=0.12)


@pytest.mark.parametrize(("mean", "sd"), [(5e4, 1e4), (3e-4, 1e-5)])
def test_the_mode_is_found_in_any_units(mean, sd):
    def y(g):
        centre = pyro.sample("mean", dist.Normal(0.0, 1e6).expand([2]).to_event(1))
        return dist.Normal(centre[g], pyro.sample("sd", dist.LogNormal(0.0, 10.0)))

    g = np.arange(400) % 2
    values = np.random.default_rng(0).normal(mean * (1 + g), sd)
    found = single(y).fit(one_step(g=g, y=values), draws=2000).parameters
    means = [values[g == k].mean() for k in (0, 1)]
    assert_normal(found["y.mean"], means, np.eye(2) * (values - np.take(means, g)).var() / 200, 0.1)


@contextmanager
def warned(pattern):
    """Like `pytest.warns`, but a bad fit may give other warnings too."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert any(re.search(pattern, str(warning.message)) for warning in caught)


def test_chains_that_disagree_are_reported():
    scm, data = funnel(centred=True)
    with warned(r"chains for 'y' disagree \(R-hat.*Raise draws"):
        posterior = scm.fit(data, method="nuts", draws=12, chains=2, warmup=0)
    assert posterior.diagnostics.loc["y", "r_hat"] > 1.05


def test_too_few_draws_are_reported():
    scm, data, *_ = regression(50)
    with pytest.warns(CausalRLWarning, match=r"60 draws for 'y' are worth only"):
        scm.fit(data, method="nuts", draws=60, chains=1, warmup=30)


def funnel(centred):
    """Eight groups whose means hardly differ."""

    def y(g):
        tau = pyro.sample("tau", dist.HalfNormal(3.0))
        means = pyro.sample("means", dist.Normal(0.0, tau if centred else 1.0).expand([8]))
        return dist.Normal((means if centred else tau * means)[g], 2.0)

    return single(y), one_step(g=np.arange(24) % 8, y=np.random.default_rng(0).normal(0, 2, 24))


@pytest.mark.long
def test_a_posterior_with_no_mode_is_sampled_and_its_chains_are_judged():
    scm, data = funnel(centred=True)
    with pytest.warns(CausalRLWarning, match="chains for 'y' disagree|NUTS diverged|worth only"):
        posterior = scm.fit(data)
    # Even so, the draws lie where the mass is, and not down the funnel's neck.
    means = np.array([data.values["y"][data.world == k].mean() for k in range(8)])
    tau = np.linspace(0, 10, 2000)
    density = stats.norm.pdf(means[:, None], 0, np.sqrt(tau**2 + 4 / 3)).prod(0)
    exact = np.average(tau, weights=density * stats.halfnorm.pdf(tau, scale=3))
    assert posterior.parameters["y.tau"].mean() == pytest.approx(exact, rel=0.5)


def test_a_posterior_far_from_normal_is_sampled_by_default_and_otherwise_reported():
    def y(g):  # The data fix only the product, so the posterior is a thin curve.
        a, b = pyro.sample("ab", dist.Normal(0.0, 1.0).expand([2]))
        return dist.Normal(a * b + 0 * g, 1.0)

    data = one_step(g=np.arange(500) % 2, y=np.random.default_rng(0).normal(1, 1, 500))
    with pytest.warns(CausalRLWarning, match="posterior of 'y' is far from normal.*nuts"):
        posterior = single(y).fit(data, method="svi", steps=2)
    assert "1 warnings" in repr(posterior)
    with warnings.catch_warnings(action="ignore"):  # Along the curve, the chain is slow.
        product = single(y).fit(data).parameters["y.ab"].prod(1)
    exact = [data.values["y"].mean(), 500**-0.5]
    assert [product.mean(), product.std()] == pytest.approx(exact, abs=0.012)


def test_divergences_are_reported():
    def y(g):  # Below the largest value the density drops to zero: a wall.
        return dist.Uniform(0.0 * g, pyro.sample("top", dist.LogNormal(1.0, 1.0)))

    data = one_step(g=np.arange(6) % 2, y=np.linspace(0.1, 1, 6))
    with warned(r"NUTS diverged \d+ times for 'y'"):
        posterior = single(y).fit(data, method="nuts", draws=100, chains=1, warmup=30)
    assert posterior.diagnostics.loc["y", "divergences"] > 0
    assert posterior.parameters["y.top"].min() >= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "hmc"}, "'hmc'. Choose from"),
        ({"draws": 0}, "draws must"),
        ({"method": "nuts", "draws": 8}, "four draws for each chain"),
    ],
)
def test_bad_settings_are_refused(options, message):
    scm, data, *_ = regression(50)
    with pytest.raises(causalrl.CausalRLError, match=message):
        scm.fit(data, **options)


def process_state():
    return {
        "python": random.getstate(),
        "numpy": repr(np.random.get_state()),  # noqa: NPY002
        "torch": torch.get_rng_state().tolist(),
        "store": {name: x.tolist() for name, x in pyro.get_param_store().items()},
        "dtype": torch.get_default_dtype(),
        "threads": torch.get_num_threads(),
        "gradients": torch.is_grad_enabled(),
        "torch validation": torch.distributions.Distribution._validate_args,
        "pyro validation": (dist.is_validation_enabled(), pyro.infer.is_validation_enabled()),
    }


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("method", ["laplace", "nuts", "svi"])
def test_fits_disturb_neither_each_other_nor_the_caller(method, validate):
    scm, data, *_ = regression(50)
    options = {"method": method, "draws": 12, "chains": 2, "warmup": 5, "steps": 10}
    warnings.simplefilter("ignore", CausalRLWarning)  # So few draws are rightly warned of.
    threads, validating = torch.get_num_threads(), torch.distributions.Distribution._validate_args
    try:
        with pyro.get_param_store().scope(), torch.random.fork_rng():
            pyro.param("y.b", torch.ones(3))
            torch.set_num_threads(2)
            torch.distributions.Distribution.set_default_validate_args(validate)
            before = process_state()
            first = scm.fit(data, seed=1, **options)
            worlds = first.counterfactuals(data)
            other = scm.fit(data.take(slice(30)), seed=2, **options)
            scm.prior(data, draws=3).simulate(5)
            assert process_state() == before

            torch.manual_seed(123)
            again = scm.fit(data, seed=1, **options)
    finally:
        torch.set_num_threads(threads)
        torch.distributions.Distribution.set_default_validate_args(validating)
    assert np.array_equal(first.parameters["y.b"], again.parameters["y.b"])
    assert not np.array_equal(first.parameters["y.b"], other.parameters["y.b"])
    assert first.counterfactuals(data).identical(worlds)


def test_a_shifted_prior_has_no_draws_below_its_start():
    def y(g):
        prior = dist.TransformedDistribution(
            dist.Exponential(1.0), dist.transforms.AffineTransform(2.0, 1.0)
        )
        return dist.Normal(pyro.sample("m", prior) + 0 * g, 1.0)

    values = np.random.default_rng(0).normal(1.9, 1, 40)
    data, exact = one_step(g=np.arange(40) % 2, y=values), values.mean() - 1 / 40
    exact = stats.truncnorm((2 - exact) * 40**0.5, np.inf, exact, 40**-0.5)
    for options in ({"method": "svi"}, {"method": "nuts", "chains": 2, "warmup": 80}):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CausalRLWarning)
            draws = single(y).fit(data, **options).parameters["y.m"]
        assert draws.min() > 2
        assert draws.mean() == pytest.approx(exact.mean(), abs=0.03)
    with pytest.raises(causalrl.ModelError, match=r"'y\.m' needs a value"):
        single(y).given({"y.m": 1.0}, data=data)


@pytest.mark.parametrize(("method", "centre"), [("laplace", -1.0), ("svi", 2.0)])
def test_a_support_that_ends_at_a_parameter_holds_the_data(method, centre):
    """Given the shape, log(smallest value / scale) is exponential, with the rate 200 * shape."""

    def y(g):
        scale = pyro.sample("scale", dist.LogNormal(centre, 2.0))
        return dist.Pareto(scale + 0 * g, pyro.sample("shape", dist.LogNormal(0.0, 2.0)))

    values = 2 * (1 + np.random.default_rng(0).pareto(3, 200))
    found = single(y).fit(one_step(g=np.arange(200) % 2, y=values), method=method).parameters
    shape = 200 / np.log(values / values.min()).sum()
    assert found["y.scale"].max() <= values.min()
    assert found["y.shape"].mean() == pytest.approx(shape, rel=0.03)
    assert found["y.shape"].std() == pytest.approx(shape / 200**0.5, rel=0.3)
    assert np.log(values.min() / found["y.scale"]).mean() == pytest.approx(1 / 200 / shape, rel=0.3)


def test_a_value_beyond_a_shifted_support_names_the_person():
    shift = dist.transforms.AffineTransform(2.0, 1.0)
    scm = single(lambda g: dist.TransformedDistribution(dist.Exponential(1.0 + g), shift))
    with pytest.raises(causalrl.DataError, match=r"'y' is 1\.5 for the people 3"):
        scm.fit(one_step(g=np.arange(6) % 2, y=[2.5, 3, 4, 1.5, 5, 2.1]))


@pytest.mark.long
def test_with_missing_cells_nuts_samples_the_posterior_and_describes_those_draws():
    """x is missing for half of the people, and y = x + m + noise, so the truth is a normal."""
    rng, g = np.random.default_rng(0), np.arange(40) % 2
    x = rng.normal(1, 1, 40)
    y, x = x - 1 + rng.normal(size=40), np.where(np.arange(40) < 20, np.nan, x)
    scm = causalrl.SCM(nx.DiGraph([("g", "x"), ("x", "y")]), sensitive="g")
    scm.mechanism(lambda g: dist.Normal(pyro.sample("m", dist.Normal(0, 1)) + 0 * g, 1), node="x")
    scm.mechanism(lambda x: dist.Normal(pyro.sample("m", dist.Normal(0, 1)) + x, 1), node="y")
    posterior = scm.fit(one_step(g=g, x=x, y=y), method="nuts", draws=1200, chains=2, warmup=60)
    covariance = np.linalg.inv(21 * np.eye(2) + 10)
    mean = covariance @ (np.array([x[20:].sum(), (y - x)[20:].sum()]) + y[:20].sum() / 2)
    draws = np.stack([posterior.parameters[site] for site in ("x.m", "y.m")], 1)
    assert_normal(draws, mean, covariance, 0.13)
    for node, column in zip("xy", draws.T, strict=True):
        chains = torch.tensor(column.reshape(2, -1))
        figures = posterior.diagnostics.loc[node]
        assert figures["r_hat"] == pytest.approx(float(pyro.ops.stats.split_gelman_rubin(chains)))
        assert figures["ess"] == pytest.approx(float(pyro.ops.stats.effective_sample_size(chains)))


def test_the_curvature_is_exact_when_some_sites_interact_and_others_do_not():
    def y(g):
        b = [pyro.sample(f"b{k}", dist.Normal(0.0, 1.0).expand([4])) for k in range(8)]
        means = [b[0] @ b[1], b[2].sum(), (b[3] * b[4]).sum() + b[5][0], b[6].prod()]
        return dist.Normal(torch.stack(means)[g], 1.0)

    data = one_step(g=np.arange(40) % 4, y=np.random.default_rng(0).normal(size=40))
    model = single(y).prior(data, draws=1)._fit.draws.model
    objective = Objective(Records.of(model, data), list(model.equations.values()))
    point = np.random.default_rng(1).normal(size=32)
    exact = torch.autograd.functional.hessian(objective, torch.tensor(point))
    np.testing.assert_allclose(objective.curvature(point), -exact, atol=1e-10)


def test_a_wide_curvature_of_separate_parts_has_the_whole_ones_root():
    rng = np.random.default_rng(0)
    parts = [np.cov(rng.normal(size=(size, 400))) for size in (150, 1, 160, 170)]
    order = rng.permutation(481)
    curvature = linalg.block_diag(*parts)[np.ix_(order, order)]
    root, peak = _root(curvature)
    assert peak and not _root(curvature * np.where(order == 150, -1, 1))[1]
    np.testing.assert_allclose(root @ root.T @ curvature, np.eye(481), atol=1e-9)
    np.testing.assert_allclose(root, _root(curvature + 1e-14)[0], atol=1e-9)
