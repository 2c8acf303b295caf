"""Sampling weights, and people who are clustered in sites."""

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from cohorts import above, always, chain, chances, coins, fitted, load, reloaded, table
from sklearn.linear_model import LinearRegression

import causalrl


@pytest.fixture(scope="module")
def survey():
    """Treatment helps those who weigh 5, and harms the rest, whose states are also lower."""
    rng, group, action, noise, luck = coins(800, 3)
    heavy = rng.random(800) < 0.25 + 0.2 * group
    x = noise + (heavy * (1 + group))[:, None] / 2
    reward = action * (2 * heavy[:, None] - 1) + 0.5 * luck
    return table(group, state=x, action=action, reward=reward).assign(w=(1 + 4 * heavy).repeat(3))


def figures(data):
    found = causalrl.audit({"all": always(1), "high": above(0.5)}, fitted(data), data, effort=0.3)
    shares = found["high"].action_shares.iloc[1]
    return [*found["all"].values["mean"], found["high"].unfairness.mean, shares]


def test_whole_weights_are_repeated_people_and_their_scale_is_nothing(survey):
    copies = [survey[survey.w > k].assign(id=lambda x, k=k: x.id + 1000 * k) for k in range(5)]
    weighted, repeated = figures(load(survey, weights="w")), figures(load(pd.concat(copies)))
    assert weighted[:4] == pytest.approx(repeated[:4], abs=0.12) and weighted[0] > 1
    assert weighted[4:] == pytest.approx(repeated[4:], abs=0.02)
    assert figures(load(survey.assign(w=survey.w / 700), weights="w")) == pytest.approx(weighted)


def test_weights_reach_every_learner(survey):
    plain, weighted = load(survey), load(survey, weights="w")
    low = survey[survey.groupby("id").state.transform("max").abs() < 0.7].query("time == 0")
    for data, treats in ((plain, 0), (weighted, 1)):
        policies = [causalrl.baselines(data, q=q)["unaware"] for q in (None, LinearRegression())]
        for policy in (*policies, causalrl.fqi(data, fitted(data))):
            assert chances(policy, low, treats).mean() > 0.6


def test_weights_in_a_pyro_program_and_in_the_width_of_an_interval():
    frame = pd.DataFrame({"group": [0, 1] * 200, "state": [0.0, 1, 1, 0] * 100})
    frame["w"] = 1 + 3 * frame.state
    data = causalrl.Trajectories.from_frame(frame, sensitive="group", states="state", weights="w")
    scm = causalrl.SCM(nx.DiGraph([("group", "state")]), sensitive="group")
    scm.mechanism(
        lambda group: dist.Normal(pyro.sample("m", dist.Normal(0.0, 9.0)) + 0 * group, 1.0),
        node="state",
    )
    draws = scm.fit(data, draws=4000).parameters["state.m"]
    assert [draws.mean(), draws.std()] == pytest.approx([0.8, (1000**2 / 3400) ** -0.5], abs=0.004)
    scale = pyro.poutine.trace(scm.model).get_trace(data).nodes["state"]["scale"]
    assert scale.numpy() == pytest.approx(frame.w * 1000 / 3400)


def test_weights_that_cannot_be_used(survey):
    for weights, message in [
        (-survey.w, "cannot be negative"),
        (survey.w + survey.time, "'w' changes within person 0"),
        (survey.w.where(survey.id > 0), "'w' is missing for 1 of 800 people"),
    ]:
        with pytest.raises(causalrl.DataError, match=message):
            load(survey.assign(w=weights), weights="w")
    with pytest.warns(causalrl.CausalRLWarning, match="Left out 2 people whose 'w' is 0: 0, 1"):
        assert len(load(survey.assign(w=survey.w * (survey.id > 1)), weights="w")) == 798


@pytest.fixture(scope="module")
def sites():
    rng, group, action, noise, luck = coins(640, 4)
    site, (level, gain) = np.arange(640) // 40, rng.normal(size=(2, 16, 1))
    x = chain(noise + 0.5 * level[site])
    frame = table(group, state=x, action=action, reward=action * (gain[site] + x) + luck)
    return frame.assign(site=np.char.add("s", site.astype(str)).repeat(4))


def test_sites_widen_the_interval_to_that_of_their_own_means(sites):
    returns = sites.assign(treated=2 * sites.action * sites.reward).groupby("site").treated.mean()
    error = 4 * returns.sem()
    for cluster, low, high in ((None, 0.1, 0.6), ("site", 0.75, 1.3)):
        data = load(sites, cluster=cluster)
        found = causalrl.audit(always(1), fitted(data), data, gamma=1, effort=0.3)
        for estimate in found.value, found.off_policy.fqe:
            assert low < estimate.draws.std() / error < high


def test_a_new_site_can_be_served_and_audited(sites, tmp_path):
    data = load(sites, cluster="site")
    posterior, new = fitted(data), sites.assign(site=sites.site + " annex")
    policy = reloaded(causalrl.fqi(data, posterior), tmp_path)
    with pytest.warns(causalrl.CausalRLWarning, match="was not seen in training"):
        assert (chances(policy, new, 1) == chances(policy, sites, 1)).mean() > 0.95
        assert policy.decide({"time": 0, "group": 0, "site": "far", "state": 3}).action == 1
        found = causalrl.audit(policy, posterior, load(new, cluster="site"), effort=0.05)
    assert found.unfairness.mean < 0.05


def test_a_mechanism_that_ignores_the_sites_is_told_so(sites):
    scm = causalrl.SCM(nx.DiGraph([("group", "state")]), sensitive="group")
    scm.mechanism(
        lambda group: dist.Normal(pyro.sample("b", dist.Normal(0.0, 1.0)) * group, 1.0),
        node="state",
    )
    with pytest.warns(causalrl.CausalRLWarning, match="do not read the site 'site'"):
        scm.fit(load(sites, cluster="site"))
