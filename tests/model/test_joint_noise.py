"""The rules of distributions of several numbers, against their own samplers and closed forms."""

import numpy as np
import pyro.distributions as dist
import pyro.distributions.transforms as T
import pytest
import torch
from scipy import stats
from written_distributions import import_zuko, mixed

import causalrl
from causalrl.model.handlers import seeded, unvalidated
from causalrl.model.noise import supports
from causalrl.model.noise.joint import joint_rule_for

ROWS = 2000
ROOT = torch.tensor([[1.0, 0, 0], [0.6, 0.8, 0], [-0.5, 0.3, 2]]).double()
STEPS = torch.tensor([0.0, 1.0, -0.5]).double()


@pytest.fixture(autouse=True)
def _as_in_an_equation():
    with seeded(0), unvalidated():
        yield


def spread(x):
    return x[..., None] * STEPS


def two(x):
    return torch.stack([spread(x), 1 - spread(x)], -2)


def frozen(make):
    with seeded(1):
        return make().double().requires_grad_(False)


COUPLING = frozen(lambda: T.affine_coupling(3))
AUTOREGRESSIVE = frozen(lambda: T.conditional_affine_autoregressive(3, 1))


def standard(x):
    return dist.Normal(0 * spread(x), 1.0).to_event(1)


def zuko_flow(x):
    zuko = import_zuko()
    if not FLOWS:
        FLOWS.append(frozen(lambda: zuko.flows.NSF(3, 1, transforms=2, hidden_features=[8])))
    return FLOWS[0](x[..., None])


FLOWS = []
EXACT = {
    "Normal": lambda x: dist.MultivariateNormal(spread(x), scale_tril=ROOT),
    "by covariance": lambda x: dist.MultivariateNormal(
        STEPS, ROOT @ ROOT.T * (1 + x[..., None, None])
    ),
    "low rank": lambda x: dist.LowRankMultivariateNormal(STEPS, ROOT[:, :1], spread(x).exp()),
    "StudentT": lambda x: dist.MultivariateStudentT(3 + x, spread(x), ROOT),
    "Gammas": lambda x: dist.Gamma(spread(x).exp(), 2.0).to_event(1),
    "scalar mixtures": lambda x: mixed(dist.Normal(two(x).mT, 0.3)).to_event(1),
    "Dirichlet": lambda x: dist.Dirichlet(0.2 * spread(x).exp()),
    "LogisticNormal": lambda x: dist.TransformedDistribution(
        EXACT["Normal"](x), [T.StickBreakingTransform()]
    ),
    "coupling flow": lambda x: dist.TransformedDistribution(EXACT["StudentT"](x), [COUPLING]),
    "conditional flow": lambda x: dist.ConditionalTransformedDistribution(
        standard(x), [AUTOREGRESSIVE]
    ).condition(x[..., None]),
    "zuko": zuko_flow,
}
OPEN = {
    "Poissons": lambda x: dist.Poisson(3 * spread(x).exp()).to_event(1),
    "Categoricals": lambda x: dist.Categorical(logits=two(x)).to_event(1),
    "inflated": lambda x: dist.ZeroInflatedDistribution(
        dist.LogNormal(spread(x), 1.0), gate_logits=STEPS
    ).to_event(1),
    "Multinomial": lambda x: dist.Multinomial(9, logits=spread(x)),
    "mixed Normals": lambda x: mixed(dist.MultivariateNormal(two(x), scale_tril=ROOT)),
    "mixed Dirichlets": lambda x: mixed(dist.Dirichlet(2 * two(x).exp())),
    "mixed Multinomials": lambda x: mixed(dist.Multinomial(9, logits=two(x))),
}
FAMILIES = EXACT | OPEN


@pytest.mark.parametrize("name", FAMILIES)
def test_a_sample_has_independent_normal_noise_that_gives_it_back(name):
    x = torch.rand(ROWS).double()
    distribution = FAMILIES[name](x)
    value = distribution.sample().double()
    rule = joint_rule_for(distribution, {})
    noise = rule.abduct(distribution, value, torch.randn(ROWS, rule.width).double())
    assert (rule.exact, rule.ordered) == (name in EXACT, False)
    assert noise.shape == (ROWS, rule.width)
    np.testing.assert_allclose(rule.replay(distribution, noise), value, rtol=1e-6, atol=1e-7)
    assert min(stats.kstest(column, "norm").pvalue for column in noise.T) > 1e-4
    # Sizes show the dependence that a shared scale leaves.
    for columns in noise.T, noise.T.abs():
        np.testing.assert_allclose(np.corrcoef([*columns, x]), np.eye(rule.width + 1), atol=0.09)


@pytest.mark.parametrize("batch", [(), (1,), (5,)])
@pytest.mark.parametrize("name", FAMILIES)
def test_any_batch_shape_works_with_draws_batched(name, batch):
    def run(x, noise):
        distribution = FAMILIES[name](x)
        value = rule.replay(distribution, noise)
        density = supports.log_prob(distribution, value)
        return value, rule.abduct(distribution, value, noise), density

    x = torch.rand(2, *batch).double()
    rule = joint_rule_for(FAMILIES[name](x[0]), {})
    noise = torch.randn(5, rule.width).double()
    value, back, density = alone = run(x[1], noise)
    assert (len(value), back.shape, density.shape) == (5, noise.shape, (5,))
    for together, one in zip(torch.vmap(run, (0, None))(x, noise), alone, strict=True):
        assert one.isfinite().all()
        np.testing.assert_allclose(together[1], one, atol=1e-7)


def test_a_normal_is_whitened_in_the_given_order():
    distribution = dist.MultivariateNormal(STEPS, ROOT @ ROOT.T)
    found = joint_rule_for(distribution, {}).replay(distribution, torch.eye(3).double())
    np.testing.assert_allclose(found, STEPS + ROOT.T, atol=1e-12)


def test_a_mixture_draws_its_component_from_the_posterior():
    def at(centres):
        return mixed(dist.Normal(torch.tensor(centres).double().expand(2, 2).T, 1.0).to_event(1))

    rule = joint_rule_for(at([0, 1]), {})
    noise = rule.abduct(at([0, 1]), torch.zeros(ROWS, 2).double(), torch.randn(ROWS, 4).double())
    second = rule.replay(at([0, 101]), noise)[:, 0] > 50
    assert second.double().mean() == pytest.approx(0.7 / (0.3 * np.e + 0.7), abs=0.035)


def test_counts_with_another_total_have_no_noise():
    distribution = dist.Multinomial(9, logits=STEPS)
    value = torch.ones(1, 3).double()
    assert joint_rule_for(distribution, {}).abduct(distribution, value, value[:, 1:]).isnan().all()


def test_a_registered_rule_comes_first_and_another_density_has_none():
    class Tilted(dist.MultivariateNormal):
        def log_prob(self, value):
            return super().log_prob(value) + value.sum(-1)

    own = causalrl.NoiseRule()
    assert joint_rule_for(Tilted(STEPS, scale_tril=ROOT), {}) is None
    assert joint_rule_for(Tilted(STEPS, scale_tril=ROOT), {Tilted: own}) is own
    assert joint_rule_for(dist.VonMises(STEPS, 1.0).to_event(1), {}) is None
    scaled = dist.TransformedDistribution(OPEN["inflated"](STEPS), [T.AffineTransform(0, 2)])
    assert joint_rule_for(scaled, {}) is None
