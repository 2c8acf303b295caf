"""Mechanisms with `pyro.param`, modules and flows: trained, doubted, saved, and left unchanged."""

import runpy
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from declaring import declare, positive, read, table
from pyro.distributions import constraints
from pyro.nn import PyroModule, PyroParam, PyroSample
from pyro.nn.module import to_pyro_module_
from written_distributions import import_zuko

import causalrl


def seeded(make, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make()


def network(seed=0):
    """In single precision, as torch makes it."""
    nn = torch.nn
    return seeded(lambda: nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)), seed)


def curve(net):
    def y(g, x):
        return dist.Normal(net()(torch.stack([g.float(), x.float()], -1))[..., 0], positive("sd"))

    scm = declare(x="g", y="g x")
    scm.mechanism(lambda g: dist.Normal(0.0 * g, 1.0), node="x")
    scm.mechanism(y)
    return scm


@pytest.fixture(scope="module")
def bent():
    """The group adds tanh(x), and the effect of that on each person's `y` is returned too."""
    x, noise = np.random.default_rng(0).normal(size=(2, 300, 2))
    g = np.arange(300)[:, None] % 2
    return read(table(x=x, y=np.sin(x) + g * np.tanh(x) + 0.3 * noise), ["x", "y"]), np.tanh(x)


def effect(posterior, data):
    return posterior.counterfactuals(data)["y"].diff("world").values[:, 0]


@pytest.mark.parametrize("kind", ["pyro.module", "PyroModule"])
def test_a_network_is_trained_with_doubt_and_left_as_it_was(bent, kind, tmp_path):
    def model(seed):
        if kind == "PyroModule":
            net = network(seed)
            to_pyro_module_(net)
            return net, curve(lambda: net)
        net = network(seed)
        return net, curve(lambda: pyro.module("net", net))

    data, true = bent
    net, scm = model(0)
    before = [x.clone() for x in net.parameters()]
    state = torch.get_rng_state()
    stored = set(pyro.get_param_store())
    posterior = scm.fit(data, draws=10)
    assert all(map(torch.equal, before, net.parameters()))
    assert set(pyro.get_param_store()) == stored
    assert torch.get_rng_state().equal(state)

    found = effect(posterior, data)
    errors = found.mean(0) - true
    assert errors.std() < 0.12
    assert 0.5 < np.sqrt(np.mean(errors**2) / found.var(0).mean()) < 2
    posterior.save(tmp_path / "fit")
    # The file has the weights, so a network with other first ones will do.
    np.testing.assert_array_equal(
        effect(causalrl.load(tmp_path / "fit", model=model(1)[1]), data), found
    )


def test_weights_that_nothing_would_train_are_refused_unless_frozen(bent):
    net = network()
    with pytest.raises(causalrl.ModelError, match=r"'y' uses 33 weights.*pyro.module"):
        curve(lambda: net).fit(bent[0])
    net.requires_grad_(False)
    assert "y.sd" in curve(lambda: net).fit(bent[0]).parameters


class Line(PyroModule):
    def __init__(self):
        super().__init__()
        self.slope = PyroParam(torch.tensor(0.0))
        self.sd = PyroParam(torch.tensor(1.0), constraints.positive)

    def forward(self, g):
        return dist.Normal(self.slope * g, self.sd)


def with_params(g):
    sd = pyro.param("sd", lambda: torch.tensor(1.0), constraint=constraints.positive)
    return dist.Normal(pyro.param("slope", torch.tensor(0.0)) * g, sd)


@pytest.mark.parametrize("kind", ["pyro.param", "PyroParam", "PyroSample"])
def test_a_few_params_get_the_posterior_of_least_squares(kind):
    line = Line()
    if kind == "PyroSample":
        line.slope = PyroSample(dist.Normal(0.0, 100.0))
    scm = declare(x="g")
    scm.mechanism(with_params if kind == "pyro.param" else lambda g: line(g), node="x")
    x = 3 * np.random.default_rng(0).normal(size=(400, 1)) + 50 * (np.arange(400)[:, None] % 2)
    stored = set(pyro.get_param_store())
    found = scm.fit(read(table(x=x)), draws=2000).parameters
    assert found["x.slope"].mean() == pytest.approx(x[1::2].mean(), abs=0.03)
    assert found["x.slope"].std() == pytest.approx(3 / 200**0.5, rel=0.1)
    assert found["x.sd"].mean() == pytest.approx(3, rel=0.06)
    assert set(pyro.get_param_store()) == stored


def test_the_program_computes_with_the_weights_that_it_is_given(bent):
    net = network()
    scm = curve(lambda: pyro.module("net", net))
    zeros = {f"y.net.{name}": 0 * x.detach().double() for name, x in net.named_parameters()}
    given = pyro.poutine.condition(scm.model, zeros | {"y.sd": torch.tensor(1.0)})
    trace = pyro.poutine.trace(given).get_trace(bent[0])
    trace.compute_log_prob()
    y = trace.nodes["y"]
    np.testing.assert_allclose(y["log_prob"], dist.Normal(0.0, 1.0).log_prob(y["value"]))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:ConditionalAutoRegressiveNN input_dim = 1")
@pytest.mark.parametrize("library", ["pyro", "zuko"])
def test_a_conditional_flow_learns_a_shift_and_a_stretch(library):
    if library == "zuko":
        flow = seeded(lambda: import_zuko().flows.MAF(1, 1, transforms=1, hidden_features=[8]))
    else:
        flow = seeded(lambda: dist.transforms.conditional_affine_autoregressive(1, 1, [8]))

    def x(g):
        context = g[:, None].float()
        pyro.module("flow", flow)
        if library == "zuko":
            return flow(context)
        base = dist.Normal(torch.zeros(1), 1.0).to_event(1)
        return dist.ConditionalTransformedDistribution(base, [flow]).condition(context)

    scm = declare(x="g")
    scm.mechanism(x)
    noise = np.random.default_rng(0).normal(size=(600, 2))
    worlds = np.stack([noise, 1 + 2 * noise])
    data = read(table(x=worlds[np.arange(600) % 2, np.arange(600)]))
    found = scm.fit(data, draws=8).counterfactuals(data)["x"].mean("draw").values
    assert np.sqrt(np.mean((found - worlds) ** 2)) < 0.15


@pytest.mark.long
def test_the_example_flow_runs_to_an_audit():
    import_zuko()
    scm = runpy.run_path(str(Path(__file__).parents[3] / "models" / "flow.py"))["scm"]
    truth = causalrl.process("spread")
    data = truth.simulate(300, horizon=3)
    posterior = scm.fit(data, draws=5)
    rule = causalrl.Rule(lambda now: (now["state"] > 0).astype(int))
    found, true = (
        causalrl.audit(rule, x, data, effort=0.1).unfairness.mean for x in (posterior, truth)
    )
    assert found == pytest.approx(true, abs=0.06)
    policy = causalrl.fqi(data, posterior, effort=0.1)
    assert causalrl.audit(policy, truth, data, effort=0.1).unfairness.mean < true / 2
