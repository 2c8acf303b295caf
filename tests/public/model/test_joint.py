"""Joint mechanisms and latent vectors, against the multivariate normal."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from declaring import LEVELS, declare, positive, read, table, weight
from scipy import stats

import causalrl

GAPS = torch.tensor([1.0, -0.5])


def both(g):
    """Every tensor here is in single precision."""
    gaps = pyro.sample("gaps", dist.MultivariateNormal(torch.zeros(2), 4 * torch.eye(2)))
    root = pyro.sample("root", dist.LKJCholesky(2))
    return dist.MultivariateNormal(gaps * g[..., None], scale_tril=root)


@pytest.fixture(scope="module")
def paired():
    scm = declare(x="g", y="g", r="x y a")
    scm.mechanism(both, node=("x", "y"))
    scm.mechanism(lambda x, y, a: dist.Normal(a * (x - y), 1.0), node="r")
    truth = scm.given({"x,y.gaps": GAPS, "x,y.root": [[1, 0], [0.8, 0.6]]}, levels=LEVELS)
    return scm, truth, truth.simulate(300, horizon=2)


def test_a_joint_mechanism_is_fitted_saved_and_audited(paired, tmp_path):
    scm, _, data = paired
    scm.fit(data).save(tmp_path / "fit")
    posterior = causalrl.load(tmp_path / "fit", model=scm)
    assert posterior.parameters["x,y.root"][:, 1, 0].mean() == pytest.approx(0.8, abs=0.04)
    assert "copula" not in posterior.parameters
    rule = causalrl.Rule(lambda now: (now["x"] > now["y"]).astype(int))
    result = causalrl.audit(rule, posterior, data, effort=0.1)
    assert result.unfairness.mean == pytest.approx(stats.norm.cdf(1.5 / 0.4**0.5) - 0.5, abs=0.04)
    policy = causalrl.fqi(data, posterior, effort=0.1)
    assert causalrl.audit(policy, posterior, data, effort=0.1).unfairness.mean < 0.05


def _shares(g):
    return torch.stack([2 * (weight("gap") * g).exp(), 2 + 0 * g, 2 + 0 * g], -1)


def _centres(g):
    return torch.stack([weight("gap") * g, 0 * g, 0 * g], -1)


def _humps(g):
    humps = dist.Normal(_centres(g)[:, None] + torch.tensor([[-1.0], [1.0]]), 1.0).to_event(1)
    return dist.MixtureSameFamily(dist.Categorical(torch.ones(len(g), 2)), humps)


JOINT = {
    "Dirichlet": lambda g: dist.Dirichlet(_shares(g)),
    "Multinomial": lambda g: dist.Multinomial(12, _shares(g)),
    "StudentT": lambda g: dist.MultivariateStudentT(5.0, _centres(g), torch.eye(3)),
    "low rank": lambda g: dist.LowRankMultivariateNormal(
        _centres(g), torch.ones(3, 1) / 2, torch.ones(3)
    ),
    "independent": lambda g: dist.Poisson(_shares(g)).to_event(1),
    "mixture": _humps,
    "transformed": lambda g: dist.TransformedDistribution(
        dist.MultivariateNormal(_centres(g), torch.eye(3)), dist.transforms.ExpTransform()
    ),
}


@pytest.mark.long
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", JOINT)
def test_each_joint_distribution_runs_to_an_audit(name):
    scm = declare(x="g", y="g", z="g", r="x a")
    scm.mechanism(JOINT[name], node=("x", "y", "z"))
    scm.mechanism(lambda x, a: dist.Normal(a * x, 1.0), node="r")
    truth = scm.given({"x,y,z.gap": 0.6}, levels=LEVELS)
    data, worlds = truth.simulate_worlds(800, horizon=1)
    cut = np.median(data.values["x"])
    rule = causalrl.Rule(lambda now: (now["x"] > cut).astype(int))
    one, other = (world.values["x"][:, 0] > cut for world in worlds.values())
    found = causalrl.audit(rule, scm.fit(data, draws=50), data, effort=0.1).unfairness
    assert found.mean == pytest.approx((one != other).mean(), abs=0.05)


def test_worlds_differ_by_the_gaps_and_setting_one_node_leaves_its_fellow(paired):
    _, truth, data = paired
    worlds = truth.counterfactuals(data)
    for name, gap in zip("xy", GAPS, strict=True):
        np.testing.assert_allclose(worlds[name].diff("world"), gap, atol=1e-6)
    np.testing.assert_allclose(
        truth.counterfactuals(data, do={"x": 5.0})["y"], worlds["y"], atol=1e-9
    )


@pytest.mark.parametrize(("blank", "seen"), ["xy", "yx"])
def test_a_blank_is_imputed_from_its_fellow(paired, blank, seen):
    _, truth, data = paired
    frame = data.take(slice(100)).to_frame()
    frame.loc[frame["time"] == 2, blank] = np.nan
    data = read(frame, ["x", "y"])
    found = truth.counterfactuals(data, draws=100).sel(world=0, time=2)
    scores = (found[blank] - 0.8 * found[seen]).values / 0.6
    assert scores.std() == pytest.approx(1, abs=0.07)
    assert abs(np.corrcoef(scores.mean(0), found[seen].mean("draw"))[0, 1]) < 0.5


@pytest.mark.parametrize("program", ["model", "program"])
def test_both_programs_have_the_joint_density(paired, program):
    scm, truth, data = paired
    values = {site: torch.tensor(x[0]) for site, x in truth.parameters.items()}
    run = pyro.poutine.condition(getattr(scm, program), values)
    trace = pyro.poutine.trace(run).get_trace(data, observe=True)
    trace.compute_log_prob()
    found = sum(
        x["log_prob_sum"] for name, x in trace.nodes.items() if name.partition("[")[0] == "x,y"
    )
    rest = (
        np.stack([data.values["x"], data.values["y"]], -1)
        - GAPS.numpy() * data.values["g"][:, None, None]
    )
    assert float(found) == pytest.approx(
        stats.multivariate_normal(cov=[[1, 0.8], [0.8, 1]]).logpdf(rest).sum()
    )


@pytest.mark.parametrize(
    ("causes", "nodes", "mechanism", "message"),
    [
        ({"x": "g", "y": "x"}, ("x", "y"), both, "none of them can cause another"),
        ({"x": "g", "y": "g"}, ("x", "x"), both, "twice"),
        (
            {"x": "g", "y": "g"},
            ("x", "y"),
            lambda g: dist.Normal(1.0 * g, 1.0),
            r"event shape \(2,\)",
        ),
        ({"x": "g", "y": "g"}, "x", both, r"node=\('x', 'y'\)"),
        ({"x": "g", "y": "g", "r": "g"}, ("x", "r"), both, "must have one role"),
    ],
)
def test_a_joint_mechanism_that_cannot_work_is_refused(paired, causes, nodes, mechanism, message):
    scm = declare(**causes)
    frame = paired[2].to_frame()
    with pytest.raises(causalrl.ModelError, match=message):
        scm.mechanism(mechanism, node=nodes)
        scm.fit(read(frame if "r" in causes else frame.drop(columns=["a", "r"]), ["x", "y"]))


def test_a_latent_vector_of_five_has_the_posterior_of_a_mixed_model(tmp_path):
    def basis(time):
        return torch.stack([(k * time / 2).cos() for k in range(5)], -1)

    scm = declare("own", x="g own time")
    scm.mechanism(lambda: dist.Normal(torch.zeros(5), positive("sd")).to_event(1), node="own")
    scm.mechanism(
        lambda g, own, time: dist.Normal(weight("gap") * g + (own * basis(time)).sum(-1), 0.5),
        node="x",
    )
    rng = np.random.default_rng(0)
    design = basis(torch.arange(8.0).double()).numpy()
    rest = 0.7 * rng.normal(size=(100, 5)) @ design.T + 0.5 * rng.normal(size=(100, 8))
    data = read(table(x=rest))
    scm.fit(data).save(tmp_path / "fit")
    assert causalrl.load(tmp_path / "fit", model=scm).parameters["own.sd"].mean() == pytest.approx(
        0.7, abs=0.07
    )
    truth = scm.given({"own.sd": 0.7, "x.gap": 0.0}, data=data)
    exact = np.linalg.solve(design.T @ design + np.eye(5) * 0.25 / 0.49, design.T @ rest.T).T
    names = [f"own[{k}]" for k in range(5)]
    np.testing.assert_allclose(truth.fair_table(data).query("time == 7")[names], exact, atol=1e-5)
    trace = pyro.poutine.trace(scm.model).get_trace(data)
    assert trace.nodes["own"]["value"].shape == (100, 5)
