"""Distributions that need no rule from the user, from a fit to an audit."""

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pyro.distributions.transforms as T
import pytest
import torch
from written_distributions import Censored, Hurdle, Truncated, import_zuko, mixed, pair

import causalrl

pytestmark = pytest.mark.filterwarnings("ignore:ConditionalAutoRegressiveNN input_dim = 1")

PEOPLE = 600
EFFECT = 0.8
GROUP = np.arange(PEOPLE) % 2


def seeded(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make()


def frozen(make):
    return seeded(make).double().requires_grad_(False)


def pyro_flow(make):
    transform = frozen(lambda: make(1, 1))

    def family(x):
        base = dist.Normal(x[:, None], 1.0).to_event(1)
        return dist.ConditionalTransformedDistribution(base, [transform]).condition(x[:, None])

    return family


def zuko_flow(name):
    flow = frozen(
        lambda: getattr(import_zuko().flows, name)(1, 1, transforms=1, hidden_features=[8])
    )
    return lambda x: flow(x[:, None])


FAMILIES = {
    "mixture": lambda x: mixed(dist.Normal(pair(x - 2, x + 1), 0.5)),
    "masked": lambda x: dist.MaskedMixture(x != 0, dist.Gamma(2 + x, 2.0), dist.LogNormal(x, 0.5)),
    "folded": lambda x: dist.FoldedDistribution(dist.Normal(1 + x, 1.0)),
    "inflated": lambda x: dist.ZeroInflatedDistribution(dist.LogNormal(x, 0.5), gate_logits=-x),
    "censored": lambda x: Censored(x, 1.0, 0.0, 2.0),
    "truncated": lambda x: Truncated(x, 0.7),
    "BetaBinomial": lambda x: dist.BetaBinomial(x.exp(), 5.0, 8),
    "hurdle": lambda x: Hurdle(x, 12 * x.exp()),
}
FLOWS = {
    "spline": lambda: pyro_flow(T.conditional_spline),
    "affine": lambda: pyro_flow(T.conditional_affine_autoregressive),
    "autoregressive": lambda: pyro_flow(T.conditional_spline_autoregressive),
    "NSF": lambda: zuko_flow("NSF"),
    "MAF": lambda: zuko_flow("MAF"),
}


def study(family):
    """A model in which `y` follows `family(effect * group)`, and one step of data from it."""
    graph = nx.DiGraph([("group", "y"), ("y", "gain"), ("dose", "gain")])
    scm = causalrl.SCM(graph, sensitive="group", action="dose", reward="gain")
    scm.mechanism(lambda y, dose: dist.Normal(1.0 * dose, 1.0), node="gain")

    @scm.mechanism
    def y(group):
        return family(pyro.sample("effect", dist.Normal(0.5, 0.3)) * group.double())

    rng = np.random.default_rng(0)
    dose = rng.integers(2, size=PEOPLE)
    values = seeded(lambda: family(torch.tensor(EFFECT * GROUP)).sample()).flatten().numpy()
    frame = pd.DataFrame({"group": GROUP, "y": values, "dose": dose, "gain": rng.normal(dose)})
    roles = {"sensitive": "group", "states": "y", "action": "dose", "reward": "gain"}
    return scm, causalrl.Trajectories.from_frame(frame, **roles), values


def shares_above(family, cut):
    """The share of each world's people whose `y` is above the cut."""
    worlds = [torch.full((20_000,), x).double() for x in (0, EFFECT)]
    return seeded(lambda: [(family(x).sample() > cut).double().mean().item() for x in worlds])


@pytest.mark.parametrize("name", [*FAMILIES, "affine", "MAF"])
def test_a_fit_finds_the_effect_and_an_audit_the_unfairness(name):
    family = FAMILIES.get(name) or FLOWS[name]()
    scm, data, values = study(family)
    posterior = scm.fit(data, draws=20)
    effects = posterior.parameters["y.effect"]
    assert abs(effects.mean() - EFFECT) < 3.5 * effects.std()
    assert effects.std() < 0.2 or name in FLOWS

    # People keep their ranks, so those whom a threshold treats differently are the gap in shares.
    cut = np.median(values)
    policy = causalrl.Rule(lambda now: (now["y"] > cut).astype(int))
    expected = abs(np.diff(shares_above(family, cut))[0])
    found = causalrl.audit(policy, posterior, data).unfairness.mean
    assert found == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize("name", FLOWS)
def test_a_conditional_flow_keeps_a_persons_quantile(name):
    family = FLOWS[name]()
    scm, data, values = study(family)
    worlds = scm.given({"y.effect": EFFECT}, data=data).counterfactuals(data)["y"].values[0, ..., 0]
    samples = [seeded(family(torch.full((5000,), x).double()).sample) for x in (0, EFFECT)]
    # One seed gives both worlds the same base noise, and so a table of the true map.
    before, after = (np.sort(x.flatten()) for x in samples)
    people = (GROUP == 0) & (values > before[50]) & (values < before[-50])
    expected = np.interp(values[people], before, after)
    np.testing.assert_allclose(worlds[1, people], expected, atol=2e-3)
    assert abs(expected - values[people]).max() > 0.01, "the test could not have failed"


@pytest.mark.parametrize("name", ["inflated", "censored"])
def test_a_zero_stays_zero_as_often_as_its_chance_does(name):
    scm, data, values = study(FAMILIES[name])
    found = scm.given({"y.effect": EFFECT}, data=data).counterfactuals(data, draws=30)["y"].values
    chances = 1 - np.array(shares_above(FAMILIES[name], 0))
    stays = (found[:, 1, (GROUP == 0) & (values == 0)] == 0).mean()
    assert stays == pytest.approx(chances[1] / chances[0], abs=0.03)
    assert (found[:, 0, (GROUP == 1) & (values == 0)] == 0).all()
