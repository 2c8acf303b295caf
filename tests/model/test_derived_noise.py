"""The rules that are derived from a distribution's parts, its CDF or its masses."""

import numpy as np
import pyro.distributions as dist
import pyro.distributions.transforms as T
import pytest
import torch
from scipy import special, stats
from torch.special import ndtr
from written_distributions import Censored, Hurdle, Truncated, mixed, pair

import causalrl
from causalrl.model.handlers import seeded, unvalidated
from causalrl.model.noise import supports
from causalrl.model.noise.rules import rule_for

ROWS = 1500


@pytest.fixture(autouse=True)
def _as_in_an_equation():
    with seeded(0), unvalidated():
        yield


class Undeclared(Censored):
    """Its atoms are not at the ends of the support that it states."""

    support = dist.constraints.real


class Skellam(dist.TorchDistribution):
    arg_constraints = {}  # noqa: RUF012
    support = dist.constraints.integer

    def __init__(self, rate):
        self.up, self.down = dist.Poisson(rate), dist.Poisson(30 + 0 * rate)
        super().__init__(rate.shape)

    def sample(self, sample_shape=()):
        return self.up.sample() - self.down.sample()

    def log_prob(self, value):
        down = torch.arange(70.0).double().view(-1, *[1] * value.ndim)
        return (supports.log_prob(self.up, value + down) + self.down.log_prob(down)).logsumexp(0)


class Waiting(dist.Geometric):
    def log_prob(self, value):
        return super().log_prob(value)

    def cdf(self, value):
        return 1 - (1 - self.probs) ** (value + 1)


def inflated(base):
    return dist.ZeroInflatedDistribution(base, gate=torch.tensor(0.3).double())


def halves(x):
    return torch.arange(x.shape[-1]) % 2 == 0


CONTINUOUS = {
    "Normals": lambda x: mixed(dist.Normal(pair(x - 2, 3), pair(0.3 + 0 * x, 1))),
    "Normals far apart": lambda x: mixed(dist.Normal(pair(x, 1e4), 0.01)),
    "StudentTs": lambda x: mixed(dist.StudentT(pair(1 + x, 9), pair(x, 4), 1.0)),
    "Betas": lambda x: mixed(dist.Beta(pair(0.6 + x, 9), 2.0)),
    "LogNormals": lambda x: mixed(dist.LogNormal(pair(x, 3), 0.5)),
    "InverseGammas": lambda x: mixed(dist.InverseGamma(pair(2 + x, 9), 2.0)),
    "Paretos": lambda x: mixed(dist.Pareto(pair(1 + x, 5), 2.0)),
    "Uniforms with a gap": lambda x: mixed(dist.Uniform(pair(x, 5), pair(x + 1, 7))),
    "with an event axis": lambda x: mixed(dist.Normal(pair(x, 3)[..., None], 1.0).to_event(1)),
    "transformed mixture": lambda x: dist.TransformedDistribution(
        mixed(dist.Exponential(pair(1 + x, 9))), [T.AffineTransform(1.0, -2.0)]
    ),
    "masked": lambda x: dist.MaskedMixture(halves(x), dist.Normal(x, 1.0), dist.Weibull(1 + x, 2)),
    "folded Normal": lambda x: dist.FoldedDistribution(dist.Normal(x, 1.0)),
    "folded StudentT": lambda x: dist.FoldedDistribution(dist.StudentT(3.0, x - 4, 1.0)),
    "SkewLogistic": lambda x: dist.SkewLogistic(100 * x, 2.0, 3.0),
    "ContinuousBernoulli": lambda x: dist.ContinuousBernoulli(logits=1 + x),
}
OTHERS = {
    "Poissons": lambda x: mixed(dist.Poisson(pair(1 + x, 40))),
    "Bernoullis": lambda x: mixed(dist.Bernoulli(logits=pair(x, -2))),
    "BetaBinomials": lambda x: mixed(dist.BetaBinomial(pair(1 + x, 9), 2.0, 12)),
    "censored mixture": lambda x: mixed(Censored(pair(x, 2), 1.0, 0.0, 2.5)),
    "inflated mixture": lambda x: inflated(mixed(dist.Gamma(pair(1 + x, 9), 1.0))),
    "mixture of inflated": lambda x: mixed(inflated(dist.LogNormal(pair(x, 2), 1.0))),
    "masked point": lambda x: dist.MaskedMixture(halves(x), dist.Delta(0 * x), dist.Normal(x, 1)),
    "inflated LogNormal": lambda x: inflated(dist.LogNormal(x, 1.0)),
    "inflated Gamma": lambda x: inflated(dist.Gamma(0.5 + x, 1.0)),
    "inflated Normal": lambda x: inflated(dist.Normal(x, 1.0)),
    "inflated BetaBinomial": lambda x: inflated(dist.BetaBinomial(1 + x, 2.0, 9)),
    "censored below": lambda x: Censored(x, 1.0, 0.1, np.inf),
    "censored twice": lambda x: Censored(x, 1.0, 0.0, 1.3),
    "censored inside": lambda x: Undeclared(x, 1.0, -0.3, 1.3),
    "censored inside at zero": lambda x: Undeclared(x, 1.0, -1.0, 0.0),
    "truncated": lambda x: Truncated(x, 1.0),
    "BetaBinomial": lambda x: dist.BetaBinomial(1 + x, 2.0, 10 + 30.0 * halves(x)),
    "ExtendedBinomial": lambda x: dist.ExtendedBinomial(30, logits=x),
    "hurdle": lambda x: Hurdle(x, 20 + 0 * x),
    "count with a cdf": lambda x: Waiting(logits=x - 3),
}
FAMILIES = CONTINUOUS | OTHERS


def abduct(distribution, value, fresh):
    """A flat value's noise, passed as an equation passes it."""
    shape = -1, *distribution.event_shape, 1
    rule = rule_for(distribution, {})
    return rule.abduct(distribution, value.view(shape[:-1]), fresh.view(shape)).flatten()


def replay(distribution, noise):
    noise = noise.view(-1, *distribution.event_shape, 1)
    return rule_for(distribution, {}).replay(distribution, noise).flatten()


def numbers(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_sample_has_normal_noise_that_gives_it_back(name):
    distribution = FAMILIES[name](torch.rand(ROWS).double())
    value = distribution.sample().double().flatten()
    noise = abduct(distribution, value, torch.randn(ROWS).double())
    back = replay(distribution, noise)
    assert rule_for(distribution, {}).exact == (name in CONTINUOUS)
    assert stats.kstest(noise, "norm").pvalue > 1e-3
    np.testing.assert_allclose(back, value, rtol=1e-6, atol=1e-7)
    _, which, counts = value.unique(return_inverse=True, return_counts=True)
    atoms = counts[which] > 1
    assert torch.equal(back[atoms], value[atoms])


@pytest.mark.parametrize("name", FAMILIES)
def test_draws_are_batched_and_densities_have_gradients(name):
    def run(x, noise):
        distribution = FAMILIES[name](x)
        value = replay(distribution, noise)
        density = supports.log_prob(distribution, value.view(-1, *distribution.event_shape))
        return torch.stack([value, abduct(distribution, value, noise), density])

    x = torch.rand(2, 20).double()
    noise = torch.randn(20).double()
    alone = run(x[1], noise)
    assert alone.isfinite().all()
    np.testing.assert_allclose(torch.vmap(run, (0, None))(x, noise)[1], alone, atol=1e-7)

    if name != "masked point":  # A point that moves has no gradient.
        parent = x[1].requires_grad_()
        distribution = FAMILIES[name](parent)
        value = alone[0].view(-1, *distribution.event_shape)
        total = supports.log_prob(distribution, value).sum()
        (slope,) = torch.autograd.grad(total, parent, create_graph=True)
        (curvature,) = torch.autograd.grad((slope * parent).sum(), parent)
        assert slope.isfinite().all()
        assert curvature.isfinite().all()


@pytest.mark.parametrize("name", [name for name in FAMILIES if "point" not in name])
def test_a_broken_parameter_gives_no_value(name):
    distribution = FAMILIES[name](numbers(np.nan, 0.5))
    assert replay(distribution, numbers(0.8, 0.8)).isnan().tolist() == [True, False]


@pytest.mark.parametrize(
    ("name", "parts", "values"),
    [
        ("Normals", (stats.norm(-2, 0.3), stats.norm(3, 1)), (-25, -2, 0, 30)),
        ("StudentTs", (stats.t(1), stats.t(9, 4)), (-1e20, 1, 1e20)),
        ("LogNormals", (stats.lognorm(0.5), stats.lognorm(0.5, 0, np.exp(3))), (1e-6, 5, 1e7)),
    ],
)
def test_a_mixture_keeps_the_digits_of_both_tails(name, parts, values):
    value = numbers(*values)
    distribution = FAMILIES[name](0 * value)
    below = 0.3 * parts[0].cdf(values) + 0.7 * parts[1].cdf(values)
    above = 0.3 * parts[0].sf(values) + 0.7 * parts[1].sf(values)
    noise = torch.tensor(np.where(below < above, special.ndtri(below), -special.ndtri(above)))
    np.testing.assert_allclose(abduct(distribution, value, 0 * value), noise, atol=1e-9)
    np.testing.assert_allclose(replay(distribution, noise), value, rtol=1e-6, atol=1e-7)


def test_an_atom_leaves_its_noise_open_between_two_scores():
    distribution = Censored(numbers(0.5), 1.0, 0.0, 1.3)
    fresh = torch.randn(50).double()
    low, high = (ndtr(abduct(distribution, x + 0 * fresh, fresh)) for x in (0.0, 1.3))
    np.testing.assert_allclose(low, ndtr(fresh) * special.ndtr(-0.5))
    np.testing.assert_allclose(1 - high, ndtr(-fresh) * special.ndtr(-0.8))


def test_a_value_beyond_the_digits_of_a_cdf_has_no_noise():
    assert abduct(Truncated(numbers(0), 1.0), numbers(12), numbers(0)).isnan()


@pytest.mark.parametrize(
    ("base", "truth"),
    [
        (dist.LogNormal(numbers(0), 1.0), stats.lognorm(1)),
        (dist.Gamma(numbers(0.5), 1.0), stats.gamma(0.5)),
        (dist.Exponential(numbers(1)), stats.expon()),
        (dist.Normal(numbers(0), 1.0), stats.norm()),
    ],
)
def test_an_inflated_zero_is_a_mass_with_no_density_added(base, truth):
    value = numbers(-1, 0, 2)
    expected = np.where(value == 0, np.log(0.3), np.log(0.7) + truth.logpdf(value))
    by_logits = dist.ZeroInflatedDistribution(base, gate_logits=numbers(0.3).logit())
    np.testing.assert_allclose(supports.log_prob(inflated(base), value), expected)
    np.testing.assert_allclose(supports.log_prob(by_logits, value), expected)
    as_event = by_logits.to_event(1)
    np.testing.assert_allclose(supports.log_prob(as_event, value[:, None]), expected)


def test_a_component_has_no_density_outside_its_own_support():
    value = numbers(0.5, 2, 6)
    expected = 0.3 * stats.pareto.pdf(value, 2) + 0.7 * stats.pareto.pdf(value, 2, scale=5)
    found = supports.log_prob(FAMILIES["Paretos"](0 * value), value)
    np.testing.assert_allclose(found.exp(), expected)


@pytest.mark.parametrize(
    ("distribution", "truth"),
    [
        (dist.BetaBinomial(numbers(2), 30.0, 200), stats.betabinom(200, 2, 30)),
        (Skellam(numbers(5)), stats.skellam(5, 30)),
        (dist.LogNormalNegativeBinomial(numbers(3), 1.0, 1e-9), stats.nbinom(3, special.expit(-1))),
    ],
)
def test_summed_masses_give_the_quantiles(distribution, truth):
    noise = torch.linspace(-5, 5, 40).double()
    np.testing.assert_array_equal(replay(distribution, noise), truth.ppf(ndtr(noise)))


def test_a_summed_count_far_in_the_tail_keeps_its_rank():
    noise = abduct(Hurdle(numbers(0), numbers(20)), numbers(80), numbers(0))
    above = stats.poisson.sf([79, 80], 20).mean() / 2
    assert noise.item() == pytest.approx(-special.ndtri(above), abs=1e-6)


def test_a_count_too_wide_to_sum_is_refused():
    with pytest.raises(causalrl.ModelError, match=r"Hurdle.*within 10,000 values"):
        replay(Hurdle(numbers(0), numbers(1e5)), numbers(0))


class Tilted(Censored):
    def log_prob(self, value):
        return super().log_prob(value) + value


@pytest.mark.parametrize(
    "distribution",
    [
        Tilted(numbers(0), 1.0, 0.0, 1.0),
        mixed(dist.VonMises(numbers(0, 1), 1.0)),
        mixed(dist.Categorical(torch.ones(2, 3))),
        inflated(Censored(numbers(0), 1.0, 0.0, 1.0)),
        dist.TransformedDistribution(inflated(dist.Gamma(1.0, 1.0)), [T.AffineTransform(0, 2)]),
    ],
)
def test_what_would_be_wrong_has_no_rule(distribution):
    assert rule_for(distribution, {}) is None
