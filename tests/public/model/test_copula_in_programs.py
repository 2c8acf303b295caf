"""Both Pyro programs have the copula, against the closed forms of a bivariate normal."""

import networkx as nx
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cohorts import coins, load, table
from pyro import poutine
from scipy import stats

import causalrl

R = 0.7
COPULA = {"copula": torch.tensor([[[[1, R], [R, 1]]]], dtype=torch.float64)}
LEVELS = {"group": [0, 1]}


def two_states(first=lambda group: dist.Normal(1.0 * group, 2.0)):
    scm = causalrl.SCM(nx.DiGraph([("group", "x"), ("group", "y")]), sensitive="group")
    scm.mechanism(first, node="x")
    scm.mechanism(lambda group: dist.Normal(0.0 * group, 1.0), node="y")
    return scm


def people(scm, count=4000):
    return scm.given(COPULA, levels=LEVELS).simulate(count, seed=1)


def scores(data, x, y):
    return np.stack([(np.ravel(x) - data.world) / 2, np.ravel(y)])


def drawn(program, *arguments, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return poutine.trace(program).get_trace(*arguments, **options).nodes


def test_a_known_copula_is_simulated_and_fitted_back():
    scm = two_states()
    data = people(scm)
    assert np.corrcoef(scores(data, data.values["x"], data.values["y"]))[0, 1] == pytest.approx(
        R, abs=0.03
    )
    found = scm.fit(data, draws=50).parameters["copula"]
    assert found.shape == (50, 2, 1, 2, 2)
    assert found[:, 0, 0, 0, 1].mean() == pytest.approx(R, abs=0.03)


@pytest.mark.parametrize("program", ["model", "program"])
def test_the_log_joint_is_the_bivariate_normal(program):
    scm = two_states()
    data = people(scm, 50)
    conditioned = poutine.condition(getattr(scm, program), COPULA)
    found = poutine.trace(conditioned).get_trace(data, observe=True).log_prob_sum()
    noise = scores(data, data.values["x"], data.values["y"]).T
    exact = stats.multivariate_normal(cov=[[1, R], [R, 1]]).logpdf(noise) - np.log(2)
    assert float(found) == pytest.approx(exact.sum())


@pytest.mark.parametrize(("program", "suffix"), [("model", ""), ("program", "[0]")])
def test_drawn_states_are_correlated_only_if_the_copula_is_given(program, suffix):
    scm = two_states()
    data = people(scm)
    for given, expected in [(COPULA, R), ({}, 0)]:
        sites = drawn(poutine.condition(getattr(scm, program), given), data, observe=False)
        noise = scores(data, *(sites[name + suffix]["value"] for name in "xy"))
        assert np.corrcoef(noise)[0, 1] == pytest.approx(expected, abs=0.04)


def test_seeing_a_state_tells_of_the_other_but_setting_it_does_not():
    scm = two_states()
    data = people(scm)
    high = {"x[0]": torch.tensor(data.world + 2.0)}
    program = poutine.condition(scm.program, COPULA)
    seen = drawn(poutine.condition(program, high), data)["y[0]"]["value"]
    forced = drawn(poutine.do(program, high), data)["y[0]"]["value"]
    assert (seen.mean(), seen.std()) == pytest.approx((R, np.sqrt(1 - R**2)), abs=0.05)
    assert (forced.mean(), forced.std()) == pytest.approx((0, 1), abs=0.05)


def test_a_discrete_state_is_coupled_through_its_noise():
    scm = two_states(lambda group: dist.Bernoulli(0.5 + 0.0 * group))
    sites = drawn(poutine.condition(scm.program, COPULA), people(scm))
    x, y = (sites[f"{name}[0]"]["value"] for name in "xy")
    assert y[x == 1].mean() == pytest.approx(R * np.sqrt(2 / np.pi), abs=0.05)
    assert y.std() == pytest.approx(1, abs=0.05)


def test_a_gradient_reaches_a_correlation_that_is_sampled():
    scm = two_states()
    data = people(scm, 500)

    def slope(value):
        r = torch.tensor(value, dtype=torch.float64, requires_grad=True)
        matrix = torch.eye(2) + r * (1 - torch.eye(2))
        program = poutine.condition(scm.model, {"copula": matrix[None, None]})
        return torch.autograd.grad(poutine.trace(program).get_trace(data).log_prob_sum(), r)[0]

    assert slope(R - 0.1) > 0 > slope(R + 0.1)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_takes_the_copula_from_a_posterior(parallel):
    scm = two_states()
    data = people(scm, 1000)
    draws = {site: torch.tensor(x[:4]) for site, x in scm.fit(data).parameters.items()}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        found = pyro.infer.Predictive(scm.program, draws, parallel=parallel)(data)
    for x, y in zip(found["x[0]"], found["y[0]"], strict=True):
        assert np.corrcoef(scores(data, x, y))[0, 1] == pytest.approx(R, abs=0.07)


@pytest.mark.filterwarnings("ignore:scm.model leaves out")
def test_default_mechanisms_are_coupled_with_labels_gaps_and_several_steps():
    rng, group, action, noise, luck = coins(300, 3)
    partner = R * noise + np.sqrt(1 - R**2) * rng.normal(size=noise.shape)
    partner[rng.random(noise.shape) < 0.1] = np.nan
    ward = rng.integers(3, size=noise.shape)
    states = {"y": partner, "ward": ward, "high": (noise + luck > 0) * 1, "x": noise}
    frame = table(group, **states, action=action, reward=luck)
    frame["ward"] = frame.ward.map(dict(enumerate("abc")))
    data = load(frame, states=list(states))
    scm = causalrl.SCM.default(data)
    draws = {site: torch.tensor(x[:3]) for site, x in scm.fit(data, draws=40).parameters.items()}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        found = pyro.infer.Predictive(scm.program, draws)(data)
        assert pyro.infer.Predictive(scm.model, draws)(data, observe=False)["x"].isfinite().all()
    x, y = (found[f"{name}[1]"].ravel() for name in "xy")
    assert np.corrcoef(x, y)[0, 1] == pytest.approx(R, abs=0.1)
    for program in scm.model, scm.program:
        one = poutine.condition(program, {site: x[0] for site, x in draws.items()})
        with torch.random.fork_rng():
            assert poutine.trace(one).get_trace(data, observe=True).log_prob_sum().isfinite()


@pytest.mark.parametrize("wrong", [np.eye(3)[None, None], np.full((1, 1, 2, 2), 2.0), np.eye(2)])
def test_a_copula_that_is_no_correlation_matrix_is_refused(wrong):
    with pytest.raises(causalrl.ModelError, match="needs correlation matrices"):
        two_states().given({"copula": wrong}, levels=LEVELS)
