"""One outcome at the end, survival, kinds of ending, and time to an event."""

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from cohorts import always, chances, coins, fitted, holds, load, reloaded, table, value_of

import causalrl

FINAL = "taken as one final outcome"


def until(ended):
    """The rows up to and including each person's first ending."""
    return (ended.cumsum(1) - ended == 0).ravel()


@pytest.mark.parametrize("before", [np.nan, 0.0])
@pytest.mark.parametrize("trailing", [False, True])
def test_one_outcome_at_the_end_with_dropout(before, trailing):
    rng, group, action, noise, luck = coins(600, 4)
    x = np.pad(action + 0.3 * noise, ((0, 0), (1, 0))).cumsum(1) + 0.1 * luck[:, :1]
    steps = np.arange(4 + trailing)
    reward = np.where(steps == steps[-1], 10 + x[:, -1:], before)
    frame = table(group, state=x[:, steps], action=action, reward=reward)
    frame = frame[frame.time < np.repeat(rng.choice([2, 9], 600, p=[0.2, 0.8]), len(steps))]
    with pytest.warns(causalrl.CausalRLWarning, match=f"{FINAL}|outcome of the decision before"):
        data = load(frame)
    result = causalrl.audit(always(1), fitted(data), data, gamma=1, effort=0.1)
    assert result.values["mean"].tolist() == pytest.approx([14, 14, 14, 12], abs=0.25)


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("before", [np.nan, 0.0])
def test_an_outcome_at_an_end_that_comes_at_different_times(before, marked, tmp_path):
    """Treatment raises the outcome by 2 if it comes last. It is 10 plus the stage otherwise."""
    rng, group, action, x, luck = coins(900, 4)
    ended = rng.random(x.shape) < 0.3
    last = ended | (np.arange(4) == 3)
    reward = np.where(last, 10 + np.arange(4) + 2 * action + 0.5 * luck, before)
    frame = table(group, state=x, action=action, reward=reward, ended=ended)[until(last)]
    data = load(frame, terminal="ended" if marked else None, stages={"reward": "last"})
    posterior = reloaded(fitted(data), tmp_path)
    assert holds(value_of(always(1), posterior, data, gamma=1), 12 + 0.7 + 0.49 + 0.343)
    assert ((posterior.simulate(300, data=data).rewards > 0).sum(1) == 1).all()
    assert chances(causalrl.fqi(data, posterior, gamma=1), frame, 1).mean() > 0.95


def test_your_own_mechanism_for_a_final_outcome():
    rng, group, action, x, luck = coins(500, 3)
    last = (rng.random(x.shape) < 0.4) | (np.arange(3) == 2)
    frame = table(group, state=x, action=action, reward=np.where(last, 7 + luck, np.nan))
    data = load(frame[until(last)], stages={"reward": "last"})
    graph = nx.DiGraph([("group", "state"), ("action", "reward")])
    scm = causalrl.SCM(graph, sensitive="group", action="action", reward="reward")

    @scm.mechanism
    def reward(action):
        return dist.Normal(pyro.sample("level", dist.Normal(0.0, 10.0)) + 0 * action, 1.0)

    assert value_of(always(0), scm.fit(data), data, gamma=1).mean == pytest.approx(7, abs=0.15)
    assert ((scm.program(data)["reward"].nan_to_num() != 0).sum(1) == 1).all()


def test_early_rewards_can_be_declared_real():
    _, group, action, x, luck = coins(50, 3)
    frame = table(group, state=x, action=action, reward=luck * [0, 0, 1])
    assert not load(frame, stages={"reward": "all"}).schema.stages
    with pytest.raises(causalrl.DataError, match=r"final outcome, but is .* person 0 at time 0"):
        load(frame.assign(reward=1.5 + frame.time), stages={"reward": "last"})


@pytest.mark.parametrize("alive", ["one", "varies"])
def test_a_reward_that_death_fixes(alive, tmp_path):
    rng, group, action, x, luck = coins(700, 5)
    dead = rng.random(x.shape) < 0.25 - 0.15 * action
    reward = np.where(dead, 0, 1 if alive == "one" else np.exp(0.2 * luck - 0.02))
    frame = table(group, state=x, action=action, reward=reward, dead=dead)[until(dead)]
    data = load(frame, terminal="dead")
    posterior = reloaded(fitted(data), tmp_path)
    simulated = posterior.simulate(500, data=data).to_frame().dropna(subset="reward")
    assert ((simulated.reward == 0) == simulated.dead).all()
    worlds = posterior.counterfactuals(data, draws=3)
    assert ((worlds.reward == 0) == (worlds.dead == 1)).all()
    assert holds(value_of(always(1), posterior, data, gamma=1), sum(0.9 ** np.arange(1, 6)))


@pytest.mark.parametrize(
    ("worth", "best"), [({"died": -5, "cured": 1}, 0), ({"died": -1, "cured": 5}, 1)]
)
def test_each_kind_of_ending_has_its_own_value(worth, best, tmp_path):
    """Treatment doubles both hazards, from 0.1."""
    rng, group, action, x, _ = coins(900, 3)
    kind = np.digitize(rng.random(x.shape) / (1 + action), [0.1, 0.2])
    frame = table(group, state=x, action=action).assign(
        status=np.take(["Died", "cured", None], kind.ravel())
    )
    data = load(frame[until(kind < 2)], reward=None, terminal="status", endings=worth)
    posterior = reloaded(fitted(data), tmp_path)
    policy = causalrl.fqi(data, posterior, gamma=1)
    assert chances(policy, data.to_frame(), best).mean() > 0.85
    result = causalrl.audit(always(1), posterior, data, gamma=1, effort=0.1)
    truth = 0.2 * sum(worth.values()) * (1 + 0.6 + 0.36)
    assert holds(result.value, truth) and holds(result.off_policy.doubly_robust, truth)
    assert set(posterior.simulate(200, data=data).to_frame().status.dropna()) == {
        "none",
        "Died",
        "cured",
    }


@pytest.mark.parametrize(
    ("endings", "message"),
    [
        (None, "For several kinds of ending, give endings="),
        ({2: 0}, "has 0.0, 1.0, which endings= does not name"),
        ({1: 0, 3: 0}, "endings= names 3, but"),
        ({1: 0, 2: "much"}, "gives each kind of ending a number"),
    ],
)
def test_endings_that_are_unclear(endings, message):
    _, group, action, x, luck = coins(30, 2)
    status = np.c_[np.zeros(30), np.arange(30) % 3]
    with pytest.raises(causalrl.DataError, match=message):
        load(
            table(group, state=x, action=action, reward=luck, status=status),
            terminal="status",
            endings=endings,
        )


def registry(people=900):
    """Visits about every 100 days, and death at the rate 1/400 or, if treated, 1/800."""
    rng = np.random.default_rng(0)
    arm = rng.integers(2, size=people)
    death, censored = rng.exponential(400 * (1 + arm)), rng.uniform(50, 900, people)
    id, visit = np.divmod(np.arange(people * 9), 9)
    day = np.where(visit, 100 * visit + rng.integers(-30, 30, len(id)), 0)
    frame = pd.DataFrame({"id": id, "time": day, "group": id % 2, "action": arm[id]})
    frame["state"], frame["until"] = rng.normal(size=len(id)), np.minimum(death, censored)[id]
    return frame.assign(died=(death < censored)[id] * 1).query("time < until")


def test_time_to_an_event_from_the_end_of_follow_up():
    roles = {"reward": None, "terminal": "died", "end": "until", "step": 100, "window": "nearest"}
    with pytest.warns(causalrl.CausalRLWarning, match="ever changed|share a window"):
        data = load(registry(), **roles)
    results = causalrl.audit(
        {k: always(k) for k in (0, 1)}, fitted(data), data, gamma=1, horizon=6, effort=0.1
    )
    for arm, mean in enumerate((400, 800)):
        assert holds(results[arm].value, mean * (1 - np.exp(-600 / mean)))
    with pytest.raises(causalrl.DataError, match="ends the follow-up of person 0 at 10, before"):
        load(registry().assign(until=10), **roles)
    with pytest.raises(causalrl.DataError, match='not supported with step="irregular"'):
        load(registry(), **roles | {"step": "irregular", "window": None})


def test_a_flag_that_only_marks_the_last_stage_ends_nobody_early():
    _, group, action, x, luck = coins(200, 9)
    done = np.tile(np.arange(9) == 8, (200, 1))
    frame = table(group, state=x, action=action, reward=done * (100 + luck), done=done)
    data = load(frame, terminal="done", stages={"reward": "last"})
    assert value_of(always(1), fitted(data), data, gamma=1).mean == pytest.approx(100, abs=0.6)


def test_each_stage_may_act_on_the_outcome_in_its_own_way(tmp_path):
    _, group, action, x, luck = coins(800, 6)
    effects = np.array([1, -1, 0.5, -0.7, -0.5, 1])
    outcome = np.where(np.arange(6) == 5, (action @ effects + x[:, 1])[:, None] + luck, np.nan)
    frame = table(group, state=x, action=action, reward=outcome)
    data = load(frame, stages={"reward": "last"})
    posterior = reloaded(fitted(data), tmp_path)
    policy = reloaded(causalrl.fqi(data, posterior, gamma=1), tmp_path)
    assert (chances(policy, frame, 1).reshape(-1, 6) == (effects > 0)).mean() > 0.97
    assert holds(value_of(policy, posterior, data, gamma=1), 2.5)


def test_a_penalty_for_death_beside_a_cost_of_treatment():
    rng, group, action, x, luck = coins(1500, 6)
    dead = rng.random(x.shape) < 0.2
    reward = -10 * dead - 0.5 * action + 0.1 * luck
    frame = table(group, state=x, action=action, reward=reward, dead=dead)[until(dead)]
    data = load(frame, terminal="dead")
    steps, posterior = (1 - 0.8**6) / 0.2, fitted(data)
    for k in 0, 1:
        assert holds(value_of(always(k), posterior, data, gamma=1), -steps * (2 + 0.5 * k))
