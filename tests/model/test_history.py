"""Defaults that remember: lasting traits, carry-over, and the summaries behind them."""

import json
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest
import torch
from cohorts import above, chain, coins, fitted, holds, load, table

import causalrl
from causalrl.model.summaries import RATES, Summary, Update


def remembered(posterior):
    return posterior.mechanisms.query("family == 'history'").index.tolist()


@pytest.fixture(scope="module")
def traits():
    """Each person has a usual level, which treatment suits if it is high. The gap is always 0.9."""
    rng, group, action, noise, luck = coins(500, 8)
    trait = rng.normal(size=(500, 1))
    worlds = trait + noise + 0.9 * np.arange(2)[:, None, None]
    reward = action * trait + 0.5 * luck
    frame = table(group, state=worlds[group, np.arange(500)], action=action, reward=reward)
    data = load(frame)
    posterior = fitted(data)
    policy = causalrl.fqi(data, posterior)
    return SimpleNamespace(**locals())


@pytest.mark.parametrize("kind", RATES)
def test_a_summary_step_by_step_is_its_weighted_sum(kind):
    summary, values = Summary(kind, "x", 0.3), torch.tensor(np.random.default_rng(0).random((2, 7)))
    along, now = summary.along(values), Update(summary)()
    for t in range(1, 7):
        now = Update(summary)(before=now, value=values[:, t - 1], rate=1 / (t + 1))
        weights = torch.tensor(summary.weights(np.arange(t), np.full(t, t)))
        np.testing.assert_allclose(along[:, t], now)
        np.testing.assert_allclose(now, 0.3 + (values[:, :t] - 0.3) @ weights)


def test_a_lasting_trait_is_remembered_and_the_gap_is_right_at_every_step(traits):
    assert "mean(state)" in remembered(traits.posterior)
    worlds = traits.posterior.counterfactuals(traits.data)
    assert set(worlds) == {"state", "reward"}
    gaps = worlds["state"].diff("world").mean(("world", "id"))
    assert (abs(gaps.mean("draw") - 0.9) < 3 * gaps.std("draw")).all()
    # The groups' means differ by chance as 250 traits do, and not as 2,000 rows would.
    assert 0.07 < gaps.std("draw")[-1] < 0.14


def test_a_policy_that_remembers_nears_the_best_one(traits):
    seen = traits.worlds[0].cumsum(1) / np.arange(2, 10)  # The trait's posterior mean.
    forgetful = causalrl.fqi(traits.data, fitted(traits.data, history=False))
    best, ours, theirs = (
        (treated * traits.trait).mean()
        for treated in (
            seen > 0,
            *(
                x.action_probabilities(traits.frame)[1].to_numpy().reshape(500, 8)
                for x in (traits.policy, forgetful)
            ),
        )
    )
    assert ours > 0.96 * best > 1.1 * theirs


def test_without_history_the_checks_say_what_is_missing(traits):
    outcomes = []
    for posterior in (traits.posterior, fitted(traits.data, history=False)):
        result = causalrl.audit(above(0), posterior, traits.data, effort=0.1)
        outcomes += [x.outcome for x in result.checks if x.name == "noise over time"]
    assert outcomes[0] != "failed" == outcomes[1]


def test_a_saved_policy_serves_from_a_memory_of_fixed_size(traits, tmp_path):
    traits.policy.save(tmp_path / "fair.policy")
    served, rows = causalrl.load(tmp_path / "fair.policy"), traits.frame.query("id < 12").copy()
    rows.loc[rows.time == 3, "state"] = np.nan
    expected, sizes = traits.policy.action_probabilities(rows), set()
    for _, own in rows.groupby("id"):
        memory = previous = None
        for row in own.to_dict("records"):
            decision = served.decide(row, memory, previous_action=previous)
            memory, previous = json.loads(json.dumps(decision.memory)), row["action"]
            assert decision.probabilities[1] == expected.loc[(row["id"], row["time"]), 1]
            sizes.add(sum(map(np.size, memory["arrays"].values())))
    assert len(sizes) == 1


def test_a_saved_posterior_keeps_its_history(traits, tmp_path):
    traits.posterior.save(tmp_path / "fit.posterior")
    few = traits.data.take(slice(5))
    again = causalrl.load(tmp_path / "fit.posterior").counterfactuals(few)
    assert again.equals(traits.posterior.counterfactuals(few))


def test_an_edited_default_graph_remembers_and_a_drawn_one_does_not(traits):
    graph, data = causalrl.SCM.default(traits.data).graph, traits.data.take(slice(150))
    drawn, roles = (
        nx.DiGraph(graph.edges),
        {"sensitive": "group", "action": "action", "reward": "reward"},
    )
    models = [(graph, None), (drawn, None), (drawn, True), (graph, False)]
    fits = (causalrl.SCM(x, **roles, history=on).prior(data, draws=1) for x, on in models)
    assert [bool(remembered(fit)) for fit in fits] == [True, False, True, False]


def test_a_chain_keeps_no_history(linear):
    assert not remembered(linear.posterior)


def test_a_treatment_that_pays_a_step_later():
    _, group, action, state, luck = coins(1000, 5)
    reward = 0.6 * np.pad(action, ((0, 0), (1, 0)))[:, :-1] - 0.2 * action + luck
    data = load(table(group, state=state, action=action, reward=reward))
    posterior, always = fitted(data), causalrl.Rule(lambda now: 1)
    assert remembered(posterior) == ["newness", "last(action)"]
    result, truth = causalrl.audit(always, posterior, data, gamma=1.0, effort=0.3), 0.6 * 4 - 1
    assert holds(result.value, truth) and holds(result.off_policy.fqe, truth)
    assert holds(causalrl.off_policy_value(always, data, gamma=1.0).fqe, truth)
    assert causalrl.fqi(data, posterior).action_probabilities(data)[1].mean() > 0.9


def test_a_reward_reads_its_own_past_but_no_policy_does():
    rng, group, action, noise, luck = coins(300, 6)
    reward = rng.normal(size=(300, 1)) + 0.5 * luck
    reward[rng.random(reward.shape) < 0.1] = np.nan
    data = load(table(group, state=chain(noise), action=action, reward=reward))
    posterior = fitted(data)
    assert "mean(reward)" in remembered(posterior)
    assert not any("(reward)" in name for name in posterior.fair_table(data))
    simulated = posterior.simulate(2000).values["reward"]
    assert np.corrcoef(simulated[:, 2], simulated[:, 5])[0, 1] == pytest.approx(0.8, abs=0.07)


def test_a_past_that_only_the_care_reads_stays_out_of_the_policy(tmp_path):
    rng, group, _, x, luck = coins(400, 6)
    action = rng.random(x.shape) < rng.choice([0.15, 0.85], (400, 1))
    data = load(table(group, state=x, action=action, reward=action * x + luck))
    posterior = fitted(data)
    assert "mean(action)" in posterior.mechanisms.index
    policy = causalrl.fqi(data, posterior)
    policy.save(tmp_path / "policy")
    expected = policy.action_probabilities(data)
    assert causalrl.load(tmp_path / "policy").action_probabilities(data).equals(expected)
    assert not posterior.fair_table(data).columns.str.contains("mean").any()
