"""A user's own mechanism class gets all that the default does, from public names alone."""

import re
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from cohorts import load, table

import causalrl

pytestmark = pytest.mark.filterwarnings("error::causalrl.CausalRLWarning")


class Wave(causalrl.Mechanism):
    """y = gap * group + sin(pace * x) + noise. Its pace has many modes."""

    repair = True
    family = "wave"

    def __init__(self, pace=None, noise=None):
        self.pace, self.noise = pace, noise

    def adapt(self, observed):
        paces = torch.linspace(1, 30, 600).double()
        errors = (observed.value - torch.sin(paces[:, None] * observed.parents["x"])).std(1)
        self.pace, self.noise = float(paces[errors.argmin()]), round(float(errors.min()), 1)
        return self

    def __call__(self, group, x):
        gap = pyro.sample("gap", dist.Normal(0.0, 1.0))
        pace = pyro.sample("pace", dist.Normal(0.0, 30.0))
        return dist.Normal(gap * group + torch.sin(pace * x), self.noise)

    def start(self):
        return {"gap": 0.0, "pace": self.pace}

    def shrinkage(self):
        return {"gap": 200.0}

    def describe(self):
        return f"a sine with noise {self.noise}"

    def to_dict(self):
        return {"pace": self.pace, "noise": self.noise}

    @classmethod
    def from_dict(cls, saved):
        return cls(**saved)


def with_mechanism(mechanism):
    edges = [("group", "x"), ("group", "y"), ("x", "y"), ("y", "reward"), ("action", "reward")]
    scm = causalrl.SCM(nx.DiGraph(edges), sensitive="group", action="action", reward="reward")
    scm.mechanism(mechanism, node="y")
    return scm


@pytest.fixture(scope="module")
def waves():
    rng, group = np.random.default_rng(0), np.arange(100) % 2
    x, action = rng.uniform(-2, 2, (100, 1)), rng.integers(2, size=(100, 1))
    y = 0.2 * group[:, None] + np.sin(17 * x) + 0.5 * rng.normal(size=x.shape)
    frame = table(group, x=x, y=y, action=action, reward=action * y + rng.normal(size=x.shape))
    return load(frame, states=["x", "y"])


def test_a_warm_start_finds_the_mode_that_a_cold_one_misses(waves):
    class Cold(Wave):
        def start(self):
            return {}

    posterior = with_mechanism(Wave()).fit(waves)
    assert posterior.parameters["y.pace"].mean() == pytest.approx(17, abs=0.2)
    assert posterior.mechanisms.loc["y"].tolist() == ["wave", "a sine with noise 0.5"]
    assert abs(with_mechanism(Cold()).fit(waves).parameters["y.pace"].mean() - 17) > 5


def test_a_policy_freezes_the_shrunk_estimate_and_the_posterior_does_not(waves):
    scm = with_mechanism(Wave())
    scm.mechanism(lambda group: dist.Uniform(-2.0 + 0 * group, 2.0), node="x")
    posterior = scm.fit(waves, draws=5000)
    gap, fair = posterior.parameters["y.gap"], posterior.fair_table(waves)
    assert gap.var() == pytest.approx(1 / 201, rel=0.1)  # 50 people with noise 0.5, and the prior.
    np.testing.assert_allclose(fair["y[1]"] - fair["y[0]"], gap.mean() * 201 / 401, rtol=0.05)


def test_a_poor_laplace_fit_is_repaired_if_the_mechanism_asks():
    class Rare(causalrl.Mechanism):
        def __call__(self, g):
            return dist.Bernoulli(logits=pyro.sample("b", dist.Normal(0.0, 10.0)) + 0 * g)

    class Repaired(Rare):
        repair = True

    frame = pd.DataFrame({"g": np.arange(400) % 2, "y": 0})
    with pytest.warns(causalrl.CausalRLWarning, match="constant"):
        data = causalrl.Trajectories.from_frame(frame, sensitive="g", states="y")
    b = np.linspace(-60, 10, 5000)
    exact = np.average(b, weights=np.exp(-(b**2) / 200 - 400 * np.logaddexp(0, b)))

    def fit(mechanism):
        scm = causalrl.SCM(nx.DiGraph([("g", "y")]), sensitive="g")
        scm.mechanism(mechanism, node="y")
        posterior = scm.fit(data, draws=600)
        return posterior.parameters["y.b"].mean(), posterior.diagnostics

    (sampled, figures), (repaired, own) = fit(Rare()), fit(Repaired())
    assert abs(sampled - exact) < 0.5 and "r_hat" in figures
    assert abs(repaired - exact) < 1.5 and "r_hat" not in own


def test_it_is_saved_as_data_and_needs_no_model_to_load(waves, tmp_path):
    scm, frame = with_mechanism(Wave()), waves.to_frame()
    posterior = scm.fit(waves)
    policy = causalrl.fqi(waves, posterior)
    posterior.save(tmp_path / "fit")
    policy.save(tmp_path / "policy")
    for model in (None, with_mechanism(Wave())):
        worlds = causalrl.load(tmp_path / "fit", model=model).counterfactuals(waves)
        assert worlds.identical(posterior.counterfactuals(waves))
        loaded = causalrl.load(tmp_path / "policy", model=model)
        assert loaded.action_probabilities(frame).equals(policy.action_probabilities(frame))
    with pytest.raises(causalrl.ModelError, match="'y' is of another class"):
        causalrl.load(tmp_path / "fit", model=with_mechanism(causalrl.Default()))


def test_what_it_learnt_is_never_lost_in_saving(waves, tmp_path):
    class Forgetful(Wave):
        def to_dict(self):
            return None

    with pytest.raises(causalrl.ModelError, match=r"adapts to the data, so it needs to_dict"):
        with_mechanism(Forgetful()).fit(waves).save(tmp_path / "fit")


def test_a_start_for_a_site_that_it_lacks_is_refused(waves):
    class Misspelt(Wave):
        def start(self):
            return {"pase": 17.0}

    with pytest.raises(causalrl.ModelError, match="a value for 'pase', but its sites are"):
        with_mechanism(Misspelt()).fit(waves)


def test_the_default_can_be_named_and_built_on(tmp_path):
    class Unshrunk(causalrl.Default):
        def shrinkage(self):
            return {}

    data = causalrl.process("linear", delta=0).simulate(200, horizon=3)
    scm, one = causalrl.SCM.default(data), Unshrunk()
    default = scm.fit(data)
    for attach in (scm.mechanism, scm.initial):
        attach(one, node="state")
    scm.fit(data).save(tmp_path / "fit")
    posterior = causalrl.load(tmp_path / "fit")
    assert posterior.mechanisms.equals(default.mechanisms)
    for site, draws in default.parameters.items():
        assert np.array_equal(posterior.parameters[site], draws)
    gaps = [x.fair_table(data).eval("`state[1]` - `state[0]`").std() for x in (default, posterior)]
    assert gaps[0] < gaps[1]


def test_nothing_outside_its_package_asks_whether_a_mechanism_is_the_default():
    for path in Path(causalrl.__file__).parent.rglob("*.py"):
        if "mechanisms" not in path.parts:
            asks = r"(isinstance\(.*|issubclass\(.*| is (not )?|case )\b(Default|Form)\b"
            assert not re.search(asks, path.read_text("utf-8")), path
