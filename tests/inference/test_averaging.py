"""Doubt about the form of a group's effect, and a fair rule that can pass."""

from types import SimpleNamespace

import networkx as nx
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from cohorts import above, chain, coins, fitted, holds, load, table
from scipy import stats

import causalrl
from causalrl.inference.effects import averaging


def audited(worlds, group, action, luck, rule=None, **options):
    state = worlds[group, np.arange(len(group))]
    data = load(table(group, state=state, action=action, reward=luck))
    posterior = causalrl.SCM.default(data).fit(data)
    return causalrl.audit(rule or above(0), posterior, data, effort=0.2, **options)


def mixture(estimate, information):
    """The prior scales of a main effect of typical size 0.3, zero first, and their chances now."""
    scales, chance = 0.3 * np.r_[0, averaging._MULTIPLES], (2 * 0.95 + 0.98) / 3
    slabs = averaging._MULTIPLES / (1 + averaging._MULTIPLES**2)
    prior = np.r_[1 - chance, chance * slabs / slabs.sum()]
    weights = prior * stats.norm.pdf(estimate, 0, np.sqrt(scales**2 + 1 / information))
    return scales, weights / weights.sum()


def test_the_forms_follow_bayes_rule():
    """One weight and a parameter that moves with it, against the mixture in closed form."""
    mean, covariance = np.array([0.2, 1.0]), np.array([[0.01, 0.005], [0.005, 0.04]])
    rng = np.random.default_rng(0)
    doubt = causalrl.Doubt("w", ("g",), 1.0, 0.3)
    effect = SimpleNamespace(doubt=doubt, places=np.array([0]), question="question")
    drawn = rng.multivariate_normal(mean, covariance, 10 * averaging.AVERAGED_FORMS)
    block = SimpleNamespace(mean=mean, covariance=covariance, points=drawn)
    part = averaging.SpikeAndSlab(block, [effect])
    forms = []
    for _ in range(10):
        averaging.sample_forms([part], rng)
        forms.append(part.forms.copy())
    part.forms = np.vstack(forms)
    points, centre = part.averaged()

    information, estimate = 100 - 1, 0.2 * 100 / 99
    scales, weights = mixture(estimate, information)
    expected = weights @ (estimate * scales**2 / (scales**2 + 1 / information))
    assert (points[:, 0] == 0).mean() == pytest.approx(weights[0], abs=0.03)
    np.testing.assert_allclose(centre, [expected, 1 + 0.5 * (expected - 0.2)], atol=0.006)
    np.testing.assert_allclose(points.mean(0), centre, atol=0.015)


@pytest.mark.parametrize("what", ["gap", "spread"])
def test_a_difference_that_changes_sign_over_time(what):
    _, group, action, noise, luck = coins(700, 7)
    drift = np.array([-1, 1])[:, None, None] * (np.arange(7) - 3)
    worlds = chain(noise + drift / 12 if what == "gap" else noise * np.exp(drift / 10))
    result = audited(worlds, group, action, luck, above(0.8))
    truth = np.not_equal(*(worlds > 0.8)).mean()
    assert holds(result.unfairness, truth) and result.unfairness.interval()[0] > truth / 2


def test_a_fair_rule_passes():
    _, group, action, noise, luck = coins(3000, 4)
    result = audited(np.stack([chain(noise)] * 2), group, action, luck, tolerance=0.05)
    assert result.verdict == "pass"
    assert result.unfairness.interval()[0] == 0 and result.unfairness.mean < 0.025


@pytest.mark.parametrize(("harm", "verdicts"), [(0, {"pass", "inconclusive"}), (0.5, {"fail"})])
def test_eight_groups_of_which_a_small_one_may_be_harmed(harm, verdicts):
    _, _, action, noise, luck = coins(900, 4, seed=1)
    group = np.where(np.arange(900) < 40, 7, np.arange(900) % 7)
    worlds = chain(noise - harm * (np.arange(8) == 7)[:, None, None])
    result = audited(worlds, group, action, luck, tolerance=0.05)
    assert result.verdict in verdicts
    assert holds(result.unfairness, np.not_equal(*(worlds[6:] > 0)).mean())


@pytest.mark.parametrize("states", [["x", "y"], ["y", "x"]])
def test_a_correlation_that_differs_by_group_moves_the_later_state(states, tmp_path):
    rng, group, action, x, luck = coins(600, 3)
    y = np.where(group, 0.8, -0.8)[:, None] * x + 0.6 * rng.normal(size=x.shape)
    data = load(table(group, x=x, y=y, action=action, reward=luck), states=states)
    fitted(data).save(tmp_path / "fit.posterior")
    posterior = causalrl.load(tmp_path / "fit.posterior")
    first, later = (data.values[name] for name in states)
    worlds = posterior.counterfactuals(data).mean("draw")
    moved = [worlds[name].to_numpy()[1 - group, np.arange(600)] for name in states]
    assert abs(moved[0] - first).mean() < 0.1
    assert abs(moved[1] - (later - np.where(group, 1.6, -1.6)[:, None] * first)).mean() < 0.12
    simulated = posterior.simulate(2000).to_frame().groupby("group")
    assert simulated.x.corr(simulated.obj.y).tolist() == pytest.approx([-0.8, 0.8], abs=0.04)


class Shift(causalrl.Mechanism):
    def __init__(self, *entries):
        self.entries = entries or None

    def __call__(self, group):
        level, gap = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in ("level", "gap"))
        return dist.Normal(level + gap * group, 1.0)

    def doubts(self):
        return [causalrl.Doubt("gap", ("group",), 1.0, 0.3, self.entries)]


@pytest.mark.parametrize("method", ["laplace", "nuts"])
def test_your_own_mechanism_can_be_in_doubt(method):
    _, group, _, noise, _ = coins(400, 1)
    scm = causalrl.SCM(nx.DiGraph([("group", "state")]), sensitive="group")
    scm.mechanism(Shift(), node="state")
    gaps = []
    for gap in (0, 1):
        data = load(table(group, state=noise + gap * group[:, None]), action=None, reward=None)
        posterior = scm.fit(data, method=method, chains=1, warmup=30, draws=300)
        gaps.append(posterior.parameters["state.gap"])
    _, weights = mixture(noise[group == 1].mean() - noise[group == 0].mean(), 400 / 4)
    assert (gaps[0] == 0).mean() == pytest.approx(0.08 + 0.92 * weights[0], abs=0.04)
    assert gaps[1].mean() == pytest.approx(1, abs=0.25) and 0.08 < gaps[1].std() < 0.125
    scm.mechanism(Shift(3), node="state")
    with pytest.raises(causalrl.ModelError, match=r"must name entries of 'state\.gap'"):
        scm.fit(data)


def test_a_doubt_may_be_neither_averaged_nor_about_an_attribute():
    class Level(Shift):
        def doubts(self):
            return [causalrl.Doubt("level", (), 1.0, 0.3, averaged=False)]

    _, group, _, noise, _ = coins(100, 1)
    scm = causalrl.SCM(nx.DiGraph([("group", "state")]), sensitive="group")
    scm.mechanism(Level(), node="state")
    posterior = scm.fit(load(table(group, state=1 + noise), action=None, reward=None))
    assert posterior.parameters["state.level"].mean() == pytest.approx(1, abs=0.4)
