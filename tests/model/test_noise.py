"""Every noise rule, against the distribution's own sampler and against sums done by hand."""

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pyro.distributions.transforms as T
import pytest
import torch
from pyro.distributions.transforms.spline import ConditionedSpline
from scipy import special, stats

import causalrl

pytestmark = pytest.mark.filterwarnings(
    "ignore:These groups have only", "ignore:Column 'y' is constant"
)

PEOPLE = 3000
F64 = torch.float64


class Rayleigh(dist.TorchDistribution):
    arg_constraints = {"scale": dist.constraints.positive}  # noqa: RUF012
    support = dist.constraints.positive

    def __init__(self, scale):
        self.scale = scale
        super().__init__(scale.shape, validate_args=False)

    def sample(self, sample_shape=()):
        return self.scale * torch.randn(*sample_shape, *self.scale.shape, 2).norm(dim=-1)

    def log_prob(self, value):
        return (value / self.scale**2).log() - (value / self.scale) ** 2 / 2


class RayleighNoise(causalrl.NoiseRule):
    def abduct(self, distribution, value, fresh):
        return -torch.special.ndtri(torch.exp(-((value / distribution.scale) ** 2) / 2))[..., None]

    def replay(self, distribution, noise):
        return distribution.scale * (-2 * torch.special.ndtr(-noise[..., 0]).log()).sqrt()


def _frozen_spline():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return T.Spline(1, count_bins=4)


SPLINE = _frozen_spline().requires_grad_(False)


def flow(x):
    return dist.TransformedDistribution(dist.Normal(x[:, None], 1.0).to_event(1), [SPLINE])


def conditional_flow(x):
    def knots():
        sizes = torch.stack([x, -x, 0 * x], -1)
        return sizes.softmax(-1), (-sizes).softmax(-1), 1 + sizes[..., :2].abs(), sizes.sigmoid()

    return dist.TransformedDistribution(dist.Normal(0 * x, 1.0), [ConditionedSpline(knots)])


CUTS = torch.tensor([-1.0, 0.3, 1.5], dtype=F64)
CONTINUOUS = {
    "Normal": lambda x: dist.Normal(x, x.exp()),
    "LogNormal": lambda x: dist.LogNormal(x, 0.5),
    "StudentT": lambda x: dist.StudentT(3 + x, x, 2.0),
    "Laplace": lambda x: dist.Laplace(x, x.exp()),
    "Cauchy": lambda x: dist.Cauchy(x, 0.5),
    "Logistic": lambda x: dist.Logistic(x, 0.5),
    "SoftLaplace": lambda x: dist.SoftLaplace(x, 0.5),
    "AsymmetricLaplace": lambda x: dist.AsymmetricLaplace(x, 0.5, 1.5),
    "Gumbel": lambda x: dist.Gumbel(x, 0.7),
    "Uniform": lambda x: dist.Uniform(-5.0 + x, 5 + 3 * x),
    "HalfNormal": lambda x: dist.HalfNormal(x.exp()),
    "HalfCauchy": lambda x: dist.HalfCauchy(x.exp()),
    "Exponential": lambda x: dist.Exponential(x.exp()),
    "Gamma": lambda x: dist.Gamma(2 * x.exp(), 3.0),
    "Chi2": lambda x: dist.Chi2(3 * x.exp()),
    "InverseGamma": lambda x: dist.InverseGamma(3 * x.exp(), 2.0),
    "Weibull": lambda x: dist.Weibull(x.exp(), 1.5 + x),
    "Pareto": lambda x: dist.Pareto(1.0, 2 * x.exp()),
    "Beta": lambda x: dist.Beta(2 * x.exp(), 3.0),
    "Kumaraswamy": lambda x: dist.Kumaraswamy(2 * x.exp(), 3.0),
    "rising transform": lambda x: dist.TransformedDistribution(
        dist.StudentT(8.0, x, 0.5), [T.SigmoidTransform(), T.AffineTransform(0.0, 10.0)]
    ),
    "falling transform": lambda x: dist.TransformedDistribution(
        dist.Gamma(2 * x.exp(), 1.0), [T.AffineTransform(x, -2.0)]
    ),
    "flow": flow,
    "conditional flow": conditional_flow,
    "torch's own": lambda x: torch.distributions.Gamma(2 * x.exp(), 3.0),
    "registered": lambda x: Rayleigh(x.exp()),
}
DISCRETE = {
    "Bernoulli": lambda x: dist.Bernoulli(logits=2 * x - 0.5),
    "Bernoulli by probs": lambda x: dist.Bernoulli(0.1 + 0.7 * x.sigmoid()),
    "Binomial": lambda x: dist.Binomial(7, logits=x),
    "Poisson": lambda x: dist.Poisson(3 * x.exp()),
    "Geometric": lambda x: dist.Geometric(logits=x - 1),
    "NegativeBinomial": lambda x: dist.NegativeBinomial(2.5, logits=x),
    "GammaPoisson": lambda x: dist.GammaPoisson(2.5, 0.5 * x.exp()),
    "ZeroInflatedPoisson": lambda x: dist.ZeroInflatedPoisson(3 * x.exp(), gate_logits=-x),
    "ZeroInflatedNegativeBinomial": lambda x: dist.ZeroInflatedNegativeBinomial(
        3 + 0 * x, logits=x, gate=0.5 * x.sigmoid()
    ),
    "zero-inflated Binomial": lambda x: dist.ZeroInflatedDistribution(
        dist.Binomial(5, logits=x), gate_logits=x - 1
    ),
    "OrderedLogistic": lambda x: dist.OrderedLogistic(2 * x, CUTS),
    "Categorical": lambda x: dist.Categorical(logits=torch.stack([0 * x, 2 * x - 1, -x], -1)),
}
FAMILIES = CONTINUOUS | DISCRETE
EFFECT = 0.8


def model(family):
    """`y` follows `family(x)`, where x is 0 in group 0 and `effect` in group 1."""
    scm = causalrl.SCM(nx.DiGraph([("group", "y")]), sensitive="group")
    scm.register(Rayleigh, RayleighNoise())

    @scm.mechanism
    def y(group):
        return family(pyro.sample("effect", dist.Normal(0.5, 0.3)) * group)

    return scm


def people(group, y):
    frame = pd.DataFrame({"group": group, "y": np.asarray(y, float)})
    return causalrl.Trajectories.from_frame(frame, sensitive="group", states="y")


def truth(family, effect=EFFECT):
    return model(family).given({"y.effect": effect}, levels={"group": [0, 1]})


def sampled(family, x, seed):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        return family(torch.tensor(x, dtype=F64)).sample().reshape(-1).double().numpy()


def distance(one, other):
    return stats.ks_2samp(one, other, method="asymp").statistic


@pytest.mark.parametrize("name", FAMILIES)
def test_conformance(name):
    family, group = FAMILIES[name], np.arange(2 * PEOPLE) % 2
    y = sampled(family, EFFECT * group, seed=0)
    data, known = people(group, y), truth(family)

    # The rule itself, since a counterfactual step keeps a person's own value without asking it.
    draws = known._fit.draws
    equation, parents = draws.model.equations["y"], {"group": torch.tensor(1.0 * group)[None]}
    fresh = torch.tensor(np.random.default_rng(0).standard_normal((1, len(y), equation.rule.width)))
    noise = equation.abduct(draws.parameters, parents, torch.tensor(y)[None], fresh).detach()
    back = equation.replay(draws.parameters, parents, noise).detach()
    np.testing.assert_allclose(back[0], y, rtol=1e-6, atol=1e-6)
    for column in noise[0].T:
        assert stats.kstest(column, "norm").statistic < 0.03

    worlds = known.counterfactuals(data)["y"].values[0, :, :, 0]
    assert np.array_equal(worlds[group, np.arange(len(y))], y)
    for world in (0, 1):
        intervened = sampled(family, np.full(10 * PEOPLE, EFFECT * world), seed=1)
        assert distance(worlds[world, group != world], intervened) < 0.04
        assert distance(y[group != world], intervened) > 0.06, "the test could not have failed"

    # A fit finds the effect, and its draws, taken all at once, agree with one taken alone.
    posterior = model(family).fit(data.take(slice(1000)), draws=20) if name != "Uniform" else known
    effects = posterior.parameters["y.effect"]
    assert abs(effects.mean() - EFFECT) < 0.01 + 4 * effects.std() < 0.6
    together = posterior.counterfactuals(data.take(slice(600)))["y"].values[-1]
    alone = truth(family, effects[-1]).counterfactuals(data.take(slice(600)))["y"].values[0]
    if name in CONTINUOUS:
        np.testing.assert_allclose(together, alone, rtol=1e-6, atol=1e-9)
    else:
        assert distance(together.ravel(), alone.ravel()) < 0.05


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("Normal", 30.0, EFFECT + 30 * np.exp(EFFECT)),
        ("Normal", -300.0, EFFECT - 300 * np.exp(EFFECT)),
        ("LogNormal", 1e-9, 1e-9 * np.exp(EFFECT)),
        ("Laplace", 400.0, EFFECT + 400 * np.exp(EFFECT)),
        ("Laplace", -600.0, EFFECT - 600 * np.exp(EFFECT)),
        ("Cauchy", 1e12, 1e12 + EFFECT),
        ("Logistic", -200.0, EFFECT - 200),
        ("Gumbel", 100.0, 100 + EFFECT),
        ("Gumbel", -4.0, EFFECT - 4),
        ("Exponential", 500.0, 500 * np.exp(-EFFECT)),
        ("Exponential", 1e-40, 1e-40 * np.exp(-EFFECT)),
        ("HalfNormal", 20.0, 20 * np.exp(EFFECT)),
        ("Weibull", 40.0, np.exp(EFFECT) * 40 ** (1.5 / 2.3)),
        ("Gamma", 100.0, stats.gamma.isf(stats.gamma.sf(300, 2), 2 * np.exp(EFFECT)) / 3),
        ("Beta", 1e-30, stats.beta.ppf(stats.beta.cdf(1e-30, 2, 3), 2 * np.exp(EFFECT), 3)),
        ("StudentT", 1e9, EFFECT + 2 * stats.t.isf(stats.t.sf(5e8, 3), 3 + EFFECT)),
    ],
)
def test_far_tails_keep_their_digits(name, value, expected):
    found = truth(FAMILIES[name]).counterfactuals(people([0, 1], [value, value]).take([0]))
    assert found["y"].values[0, 1, 0, 0] == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("Laplace", -5000), ("Gumbel", -8), ("Exponential", 5000), ("Uniform", 6), ("Poisson", 900)],
)
def test_a_value_whose_tail_underflows_is_refused(name, value):
    with pytest.raises(causalrl.ModelError, match="noise of 'y' is not finite"):
        truth(FAMILIES[name]).counterfactuals(people([0, 1], [value, 1]))


def test_a_wait_of_zero_stays_zero():
    found = truth(FAMILIES["Exponential"]).counterfactuals(people([0, 1], [0, 1]))
    assert found["y"].values[0, 1, 0, 0] == pytest.approx(0, abs=1e-200)


def test_a_scale_that_is_negative_in_another_world_is_refused():
    known = truth(lambda x: dist.Normal(0.0, 0.5 - x))
    with pytest.raises(causalrl.ModelError, match=r"'y'.*negative"):
        known.counterfactuals(people([0, 1], [0.3, 0.1]).take([0]))


@pytest.mark.parametrize("count", [0, 60, 150])
def test_a_count_far_in_the_tail_keeps_its_rank(count):
    found = truth(DISCRETE["Poisson"]).counterfactuals(people([0, 1], [count, 1]), draws=50)
    other, rate = found["y"].values[:, 1, 0, 0], 3 * np.exp(EFFECT)
    # The two values' stretches of upper-tail probability overlap.
    assert (stats.poisson.sf(other, rate) <= stats.poisson.sf(count - 1, 3)).all()
    assert (stats.poisson.sf(other - 1, rate) >= stats.poisson.sf(count, 3)).all()


def test_an_all_but_impossible_grade_stays_at_the_top():
    known = truth(lambda x: dist.OrderedLogistic(x - 45, CUTS))
    found = known.counterfactuals(people([0, 1] * 4000, [3] * 8000))["y"].values[0, ..., 0]
    assert (found[1, ::2] == 3).all()
    # Out there a logistic tail is exponential, so the top grade survives with chance e^-effect.
    assert (found[0, 1::2] == 3).mean() == pytest.approx(np.exp(-EFFECT), abs=0.03)


def table(family, levels):
    """P(value in world 1 | value in world 0), from people of group 0."""
    data = people([0] * levels * 1000 + [1], [*range(levels)] * 1000 + [0])
    found = truth(family, 1.0).counterfactuals(data, draws=20)["y"].values[:, 1, :-1, 0]
    found = found.reshape(-1, levels)
    return np.stack([(found == k).mean(0) for k in range(levels)], 1)


def test_bernoulli_counterfactuals_are_monotone():
    # The chance goes from 0.2 to 0.6: a 1 stays, and 0.4 of the other 0.8 become 1.
    found = table(lambda x: dist.Bernoulli(0.2 + 0.4 * x), 2)
    np.testing.assert_allclose(found, [[0.5, 0.5], [0, 1]], atol=0.012)
    assert found[1, 0] == 0


def test_categorical_counterfactuals_are_those_of_gumbel_max():
    p, q = np.array([0.5, 0.3, 0.2]), np.array([0.2, 0.3, 0.5])
    chances = torch.tensor(np.stack([p, q]))
    found = table(lambda x: dist.Categorical(chances[x.long()]), 3)

    gumbel = np.random.default_rng(0).gumbel(size=(400_000, 3))
    real, other = ((np.log(x) + gumbel).argmax(1) for x in (p, q))
    np.testing.assert_allclose(found, pd.crosstab(real, other, normalize="index"), atol=0.012)
    stays = [1 / np.maximum(p / p[k], q / q[k]).sum() / p[k] for k in range(3)]
    np.testing.assert_allclose(np.diag(found), stays, atol=0.012)
    assert found[2, 2] == 1, "a level that gains the most cannot be left"


def test_ordinal_counterfactuals_overlap_the_two_cumulative_distributions():
    ends = [special.expit(np.r_[-np.inf, CUTS, np.inf] - shift) for shift in (0, 2)]
    overlap = np.minimum.outer(*(e[1:] for e in ends)) - np.maximum.outer(*(e[:-1] for e in ends))
    expected = overlap.clip(min=0) / np.diff(ends[0])[:, None]
    np.testing.assert_allclose(table(DISCRETE["OrderedLogistic"], 4), expected, atol=0.012)


@pytest.mark.parametrize("formula", [lambda y: 2 * y + 1, lambda y: y > 0.5, torch.ones_like])
def test_a_deterministic_node_follows_its_parents(formula):
    scm = causalrl.SCM(nx.DiGraph([("group", "y"), ("y", "w")]), sensitive="group")
    scm.mechanism(
        lambda group: dist.Normal(pyro.sample("by", dist.Normal(0, 2)) * group, 1), node="y"
    )
    scm.mechanism(lambda y: formula(y), node="w")
    data = scm.given({"y.by": 1.0}, levels={"group": [0, 1]}).simulate(100)
    worlds = scm.fit(data, draws=5).counterfactuals(data)
    np.testing.assert_allclose(worlds["w"], formula(torch.tensor(worlds["y"].values)))


class Tilted(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + value


@pytest.mark.parametrize(
    "family",
    [
        lambda x: dist.VonMises(x, 1.0),
        lambda x: Tilted(x, 1.0),
        lambda x: dist.TransformedDistribution(dist.Normal(x, 1.0), [T.AbsTransform()]),
        lambda x: dist.FoldedDistribution(dist.VonMises(x, 1.0)),
        lambda x: dist.ZeroInflatedDistribution(Tilted(x, 1.0), gate_logits=x),
    ],
)
def test_a_distribution_with_no_rule_is_refused_by_name(family):
    with pytest.raises(causalrl.ModelError, match=r"'y' has a \w+ distribution.*register"):
        truth(family)


def test_a_rule_belongs_to_the_model_that_registered_it():
    truth(CONTINUOUS["registered"])
    other = causalrl.SCM(nx.DiGraph([("group", "y")]), sensitive="group")
    other.mechanism(lambda group: Rayleigh(1.0 + group), node="y")
    with pytest.raises(causalrl.ModelError, match="Rayleigh"):
        other.given(levels={"group": [0, 1]})
    other.register(Rayleigh, causalrl.NoiseRule())
    with pytest.raises(causalrl.ModelError, match=r"'y' cannot be computed.*abduct"):
        other.given(levels={"group": [0, 1]})
