"""Latent states that change, against Pyro's hidden Markov models and exact sums on a grid."""

from itertools import product

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from declaring import declare, weight
from scipy import special, stats

import causalrl
from causalrl.evaluation.likelihood import log_likelihood

pytestmark = pytest.mark.filterwarnings("error::causalrl.CausalRLWarning")
LEVELS = {"g": [0, 1]}


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def likelihood(truth, data):
    return log_likelihood(truth._fit.draws, data)[0]


def smoothed(truth, data, node, draws=400):
    """(draw, person, step), in each person's own world."""
    found = truth.counterfactuals(data, draws=draws)[node].values
    return found[:, data.world, np.arange(len(data))]


def filtered(truth, data, column):
    return truth.fair_table(data)[column].to_numpy().reshape(data.present.shape)


def assert_standard(scores, tolerance=0.03):
    assert abs(scores.mean(0)).max() < 5 / np.sqrt(len(scores))
    assert scores.std() == pytest.approx(1, abs=tolerance)


# A linear model with normal noise, whose state is a vector.

MOVE = tensor([0.8, 0.3], [-0.2, 0.7])
SHOCK = tensor([0.5, 0.0], [0.2, 0.3])
READ = tensor(1.0, -0.5)


def oscillator():
    scm = declare("z", z="z_prev", y="g z")
    scm.initial(lambda: dist.Normal(torch.zeros(2), 1.0).to_event(1), node="z")
    scm.mechanism(lambda z_prev: dist.MultivariateNormal(z_prev @ MOVE, scale_tril=SHOCK), node="z")
    scm.mechanism(lambda g, z: dist.Normal(z @ READ + g, 0.4), node="y")
    return scm.given(levels=LEVELS)


def gaussian_hmm(steps):
    """Pyro's starts a step before the first record, so its first move is made to add nothing."""
    moves = torch.stack([torch.eye(2).double(), *[MOVE] * (steps - 1)])
    shocks = torch.stack([1e-5 * torch.eye(2).double(), *[SHOCK] * (steps - 1)])
    return dist.GaussianHMM(
        dist.MultivariateNormal(torch.zeros(2).double(), torch.eye(2).double()),
        moves,
        dist.MultivariateNormal(torch.zeros(2).double(), scale_tril=shocks),
        READ[:, None],
        dist.Normal(tensor(0.0), 0.4).to_event(1),
        duration=steps,
    )


@pytest.fixture(scope="module")
def linear():
    truth = oscillator()
    data = truth.simulate(25, horizon=6)
    return truth, data, torch.tensor(data.values["y"] - data.values["g"][:, None])[..., None]


def test_the_marginal_likelihood_is_that_of_pyros_gaussian_hmm(linear):
    truth, data, seen = linear
    np.testing.assert_allclose(likelihood(truth, data), gaussian_hmm(6).log_prob(seen), atol=1e-4)


def test_the_smoother_is_that_of_pyros_gaussian_hmm(linear):
    truth, data, seen = linear
    with torch.random.fork_rng():
        torch.manual_seed(0)
        exact = gaussian_hmm(6).rsample_posterior(seen, (4000,)).numpy()
    paths = np.stack([smoothed(truth, data, f"z[{k}]") for k in range(2)], -1)
    assert_standard((paths - exact.mean(0)) / exact.std(0))
    # Whole paths are drawn, so the changes between steps have the right spread too.
    assert_standard(
        (np.diff(paths, axis=2) - np.diff(exact, axis=2).mean(0)) / np.diff(exact, axis=2).std(0)
    )


def test_the_filter_is_that_of_pyros_gaussian_hmm(linear):
    truth, data, seen = linear
    exact = torch.stack([gaussian_hmm(t + 1).filter(seen[:, : t + 1]).loc for t in range(6)], 1)
    for k in range(2):
        np.testing.assert_allclose(filtered(truth, data, f"z[{k}]"), exact[..., k], atol=1e-4)


def test_a_forecast_has_the_filters_mean_and_spread(linear):
    truth, data, seen = linear
    found = truth.forecast(data, steps=2, draws=400)["y"].values[:, :, 3, 1]
    belief = gaussian_hmm(4).filter(seen[:, :4])
    ahead = MOVE @ MOVE @ READ
    variance = ahead @ belief.covariance_matrix @ ahead + 0.4**2
    variance += (SHOCK.T @ MOVE @ READ).square().sum() + (SHOCK.T @ READ).square().sum()
    mean = (belief.loc @ ahead).numpy() + data.values["g"]
    assert_standard((found - mean) / variance.sqrt().numpy())


def test_a_trait_beside_a_state_with_two_lags_and_records_of_all_lengths():
    scm = declare(["k", "z"], z="z_prev z_prev2 k", y="g z k")
    scm.initial(lambda: dist.Normal(0.0, 1.0), node="z")
    scm.mechanism(
        lambda z_prev, z_prev2, k: dist.Normal(0.5 * z_prev + 0.3 * z_prev2 + k, 0.5), node="z"
    )
    scm.mechanism(lambda g, z, k: dist.Normal(g + z - 2 * k, 0.3), node="y")
    truth = scm.given(levels=LEVELS)
    frame = truth.simulate(12, horizon=6).to_frame()
    frame = frame[frame["time"] <= frame["id"] % 6]
    data = causalrl.Trajectories.from_frame(frame, id="id", time="time", sensitive="g", states="y")
    # Each value as a sum of independent noises: the trait's, and then each step's.
    noises = np.eye(7)
    z = [noises[1], noises[2]]
    for t in range(2, 6):
        z.append(0.5 * z[-1] + 0.3 * z[-2] + noises[0] + 0.5 * noises[t + 1])
    loadings = np.array(z) - 2 * noises[0]
    covariance = loadings @ loadings.T + 0.09 * np.eye(6)
    rest = data.values["y"] - data.values["g"][:, None]
    exact = [
        stats.multivariate_normal(cov=covariance[:n, :n]).logpdf(y[:n])
        for y, n in zip(rest, data.lengths, strict=True)
    ]
    np.testing.assert_allclose(likelihood(truth, data), exact, atol=1e-6)
    last = [
        loadings[:n, 0] @ np.linalg.solve(covariance[:n, :n], y[:n])
        for y, n in zip(rest, data.lengths, strict=True)
    ]
    np.testing.assert_allclose(truth.fair_table(data).groupby("id")["k"].last(), last, atol=1e-6)


# A hidden Markov model with three levels, of which the last is rare and never left.

FIRST = tensor(0.6, 0.399, 0.001)
SWITCH = tensor([0.8, 0.199, 0.001], [0.3, 0.6, 0.1], [1e-9, 1e-9, 1.0])
MEANS = tensor(0.0, 1.5, 4.0)


@pytest.fixture(scope="module")
def markov():
    scm = declare("z", z="z_prev", y="g z")
    scm.initial(lambda: dist.Categorical(FIRST), node="z")
    scm.mechanism(lambda z_prev: dist.Categorical(SWITCH[z_prev]), node="z")
    scm.mechanism(lambda g, z: dist.Normal(MEANS[z] + g, 0.7), node="y")
    truth = scm.given(levels=LEVELS)
    data = truth.simulate(40, horizon=5)
    return truth, data, torch.tensor(data.values["y"] - data.values["g"][:, None])


def discrete_hmm(steps):
    moves = torch.stack([FIRST.expand(3, 3), *[SWITCH] * (steps - 1)])
    return dist.DiscreteHMM(FIRST.log(), moves.log(), dist.Normal(MEANS, 0.7))


def test_the_marginal_likelihood_is_that_of_pyros_discrete_hmm(markov):
    truth, data, seen = markov
    np.testing.assert_allclose(likelihood(truth, data), discrete_hmm(5).log_prob(seen), atol=1e-6)


def test_the_smoother_is_that_of_pyros_discrete_hmm(markov):
    """The gradient of its log likelihood in a transition's logit is that transition's posterior."""
    truth, data, seen = markov
    hmm = discrete_hmm(5)
    hmm.transition_logits = hmm.transition_logits.repeat(len(data), 1, 1, 1).requires_grad_()
    (exact,) = torch.autograd.grad(hmm.log_prob(seen).sum(), hmm.transition_logits)
    paths = smoothed(truth, data, "z", 2000)
    for before, after in product(range(3), repeat=2):
        found = ((paths[..., :-1] == before) & (paths[..., 1:] == after)).mean(0)
        np.testing.assert_allclose(found, exact[:, 1:, before, after], atol=0.05)


def test_the_filter_is_that_of_pyros_discrete_hmm(markov):
    truth, data, seen = markov
    exact = torch.stack([discrete_hmm(t + 1).filter(seen[:, : t + 1]).probs for t in range(5)], 1)
    assert (exact[..., 2] > 0.9).any(), "someone must show the rare level"
    for level in range(3):
        np.testing.assert_allclose(
            filtered(truth, data, f"z={level}"), exact[..., level], atol=1e-6
        )


def test_a_trait_beside_a_switching_state():
    scm = declare(["k", "z"], z="z_prev", y="g z k")
    scm.initial(lambda: dist.Bernoulli(0.5), node="z")
    scm.mechanism(lambda z_prev: dist.Bernoulli(0.2 + 0.6 * z_prev), node="z")
    scm.mechanism(lambda g, z, k: dist.Normal(g + z + 0.5 * k, 0.8), node="y")
    truth = scm.given(levels=LEVELS)
    data = truth.simulate(30, horizon=4)
    paths = np.array(list(product([0, 1], repeat=4)))
    prior = 0.5 * np.where(np.diff(paths), 0.2, 0.8).prod(1)
    rest = (data.values["y"] - data.values["g"][:, None])[:, None] - paths
    joint = prior * stats.multivariate_normal(cov=0.25 + 0.64 * np.eye(4)).pdf(rest)
    np.testing.assert_allclose(likelihood(truth, data), np.log(joint.sum(1)), atol=1e-3)
    exact = joint @ paths / joint.sum(1, keepdims=True)
    np.testing.assert_allclose(smoothed(truth, data, "z", 1000).mean(0), exact, atol=0.07)
    assert abs(filtered(truth, data, "z")[:, -1] - exact[:, -1]).mean() < 0.02


# Models that are not linear, against sums over a fine grid.

GRID = np.linspace(-6, 6, 241)


def on_grid(evidence, means=0.8 * GRID, sd=0.6):
    """The log likelihood, and each step's smoothed and filtered probabilities, of a chain that
    starts standard normal. `evidence` is (person, step, grid)."""
    width = GRID[1] - GRID[0]
    move = stats.norm.pdf(GRID, means[:, None], sd) * width
    forward = [stats.norm.pdf(GRID) * width * evidence[:, 0]]
    backward = [np.ones_like(forward[0])]
    for t in range(1, evidence.shape[1]):
        forward.append(forward[-1] @ move * evidence[:, t])
        backward.insert(0, (backward[0] * evidence[:, -t]) @ move.T)
    forward = np.stack(forward, 1)
    both = forward * np.stack(backward, 1)
    total = forward[:, -1].sum(1)
    return np.log(total), both / total[:, None, None], forward / forward.sum(2, keepdims=True)


def chain(measure):
    scm = declare("z", z="z_prev", y="g z")
    scm.initial(lambda: dist.Normal(0.0, 1.0), node="z")
    scm.mechanism(lambda z_prev: dist.Normal(0.8 * z_prev, 0.6), node="z")
    scm.mechanism(measure, node="y")
    return scm


def test_counts_of_a_drifting_rate():
    truth = chain(lambda g, z: dist.Poisson((z + g).exp())).given(levels=LEVELS)
    data = truth.simulate(60, horizon=5)
    rates = np.exp(GRID + data.values["g"][:, None, None])
    exact, posterior, so_far = on_grid(stats.poisson.pmf(data.values["y"][..., None], rates))
    errors = likelihood(truth, data) - exact
    assert abs(errors.mean()) < 0.01
    assert errors.std() < 0.06
    mean = posterior @ GRID
    assert_standard((smoothed(truth, data, "z") - mean) / np.sqrt(posterior @ GRID**2 - mean**2))
    assert abs(filtered(truth, data, "z") - so_far @ GRID).mean() < 0.04  # A tenth of its SD.


def test_a_sampler_takes_over_where_a_persons_posterior_has_two_peaks():
    truth = chain(lambda g, z: dist.Normal(z**2 + 0.3 * z + g, 0.7)).given(levels=LEVELS)
    data = truth.simulate(40, horizon=2)
    rest = data.values["y"] - data.values["g"][:, None]
    _, posterior, so_far = on_grid(stats.norm.pdf(rest[..., None], GRID**2 + 0.3 * GRID, 0.7))
    assert (
        abs((smoothed(truth, data, "z") > 0.025).mean(0) - posterior @ (GRID > 0.025)).mean() < 0.04
    )
    ahead = truth.forecast(data, draws=400)["z"].mean("draw").values[..., 0]
    assert abs(ahead - 0.8 * so_far @ GRID).mean() < 0.08


MEASURES = {
    "smooth": (lambda z: z.tanh(), dist.Normal),
    "kinked": (lambda z: z, dist.Laplace),
    "threshold": (lambda z: (z > 0.025).double(), dist.Normal),
}


@pytest.mark.long
@pytest.mark.parametrize("kind", MEASURES)
def test_the_posterior_of_a_parameter_is_that_of_the_grid(kind):
    link, noise = MEASURES[kind]
    scm = chain(lambda g, z: noise(weight("load") * link(z) + g, 1.0))
    data = scm.given({"y.load": 1.5}, levels=LEVELS).simulate(300, horizon=4)
    rest = torch.tensor(data.values["y"] - data.values["g"][:, None])[..., None]
    loads = np.linspace(1, 2, 41)
    densities = (noise(load * link(torch.tensor(GRID)), 1.0).log_prob(rest) for load in loads)
    logs = [on_grid(density.exp().numpy())[0].sum() for density in densities]
    exact = special.softmax(logs + stats.norm.logpdf(loads, 0, 2))
    mean = exact @ loads
    scores = (abs(scm.fit(data).parameters["y.load"]) - mean) / np.sqrt(exact @ loads**2 - mean**2)
    assert abs(scores.mean()) < 0.5
    assert scores.std() == pytest.approx(1, abs=0.3)


@pytest.mark.long
def test_the_bias_of_a_few_particles_does_not_move_a_large_fit():
    """A state that saturates has tails that no normal covers, so its particles' weights vary."""
    scm = declare("z", z="z_prev", y="g z")
    scm.initial(lambda: dist.Normal(0.0, 1.0), node="z")
    scm.mechanism(lambda z_prev: dist.Normal((1.5 * z_prev).tanh(), 0.5), node="z")
    scm.mechanism(lambda g, z: dist.Normal(z + g, weight("log_sd").exp()), node="y")
    data = scm.given({"y.log_sd": -0.3}, levels=LEVELS).simulate(1000, horizon=6)
    rest = (data.values["y"] - data.values["g"][:, None])[..., None]
    tried = np.linspace(-0.36, -0.24, 13)
    evidences = (stats.norm.pdf(rest, GRID, np.exp(x)) for x in tried)
    exact = special.softmax([on_grid(x, np.tanh(1.5 * GRID), 0.5)[0].sum() for x in evidences])
    mean = exact @ tried
    found = scm.fit(data).parameters["y.log_sd"].mean()
    assert abs(found - mean) < 0.25 * np.sqrt(exact @ tried**2 - mean**2)
