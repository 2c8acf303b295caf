"""Visits at irregular times: each as a step, or in windows."""

import json

import numpy as np
import pandas as pd
import pytest
from cohorts import above, always, coins, fitted, holds, load, reloaded, table

import causalrl


def drifting(people=600):
    """The state relaxes toward its group's level, the further the longer the gap."""
    rng, group, action, noise, luck = coins(people, 5)
    gaps = rng.choice([0.2, 0.5, 1.0, 3.0], noise.shape) * (np.arange(5) > 0)
    worlds = np.stack([noise] * 2)
    for t in range(1, 5):
        kept = np.exp(-gaps[:, t])
        worlds[..., t] = kept * worlds[..., t - 1] + (1 - kept) * [[0], [1]] + 0.5 * noise[:, t]
    state = worlds[group, np.arange(people)]
    frame = table(group, state=state, action=action, reward=1 + action * state + 0.2 * luck)
    return frame.assign(time=gaps.cumsum(1).ravel()), worlds


@pytest.fixture(scope="module")
def learnt():
    frame, worlds = drifting()
    data = load(frame, step="irregular")
    return frame, worlds, data, fitted(data)


def test_the_gap_enters_the_mechanisms_and_the_discount(learnt):
    frame, worlds, data, posterior = learnt
    np.testing.assert_allclose(data.to_frame().time, frame.time)
    found = causalrl.audit(
        {"high": above(0.5), "none": always(0)}, posterior, data, gamma=0.7, effort=0.2
    )
    assert holds(found["high"].unfairness, np.not_equal(*(worlds > 0.5)).mean())
    truth = sum(np.mean(0.7 ** np.array([0.2, 0.5, 1, 3])) ** np.arange(5))
    assert found["none"].values["mean"].tolist()[:3] == pytest.approx([truth] * 3, abs=0.1)
    earned = (frame.reward * 0.7**frame.time).sum() / 600
    assert found["none"].off_policy.logged_care.mean == pytest.approx(earned, abs=0.02)
    assert "<svg" in found.to_html()


def test_every_world_has_the_same_visits(learnt):
    frame, worlds, data, posterior = learnt
    found = posterior.counterfactuals(data, draws=20)
    np.testing.assert_allclose(found.visit_time.to_numpy().ravel(), frame.time)
    assert abs(found.state.mean("draw") - worlds).mean() < 0.04
    real, others = posterior.simulate_worlds(2000)
    np.testing.assert_array_equal(real.times, others[0].times)
    assert np.diff(real.times).mean() == pytest.approx(1.175, abs=0.06)


def test_irregular_visits_are_served_as_they_are_audited(learnt, tmp_path):
    frame, _, data, posterior = learnt
    policy, memory, before = reloaded(causalrl.fqi(data, posterior), tmp_path), None, None
    expected = policy.action_probabilities(frame.head(50))[1].tolist()
    for row, chance in zip(frame.head(50).to_dict("records"), expected, strict=True):
        if not row["time"]:
            memory = before = None
        decision = policy.decide(row, memory, previous_action=before)
        memory, before = json.loads(json.dumps(decision.memory)), row["action"]
        assert decision.probabilities[1] == chance
    with pytest.raises(causalrl.DataError, match="A visit must come after the last"):
        policy.decide(row, memory, previous_action=0)
    with pytest.raises(causalrl.DataError, match="A step is 1 in these data, but was irregular"):
        causalrl.fqi(load(frame.assign(time=np.arange(3000) % 5)), posterior)


def test_dates_need_a_unit_and_days_a_fitting_discount():
    frame = drifting(40)[0]
    days = frame.assign(time=(frame.time * 70).round())
    dated = frame.assign(time=pd.Timestamp("2024-01-01") + pd.to_timedelta(days.time, "D"))
    with pytest.raises(causalrl.DataError, match='such as unit="1 week"'):
        load(dated, step="irregular")
    data = load(dated, step="irregular", unit="10 weeks")
    np.testing.assert_allclose(data.times.ravel(), frame.time)
    assert (data.to_frame().time == dated.time).all()
    with pytest.warns(causalrl.CausalRLWarning, match=r"discounted away.* gamma=0\.99"):
        causalrl.baselines(load(days, step="irregular"), gamma=0.9)
    with pytest.warns(causalrl.CausalRLWarning, match=r'9\d\.\d% .*step="irregular".*window='):
        load(days, step=1)


@pytest.mark.filterwarnings("ignore:These groups", "ignore:In column", "ignore:Column 'action'")
@pytest.mark.parametrize(
    ("rule", "state"), [("nearest", 3), ("first", 2), ("last", 7), ("mean", 4)]
)
def test_rows_that_share_a_window(rule, state):
    own = {"time": [0, 20, 29, 40, 43, 95], "state": [1, 2, 3, 7, None, 9], "reward": 1.0}
    rows = pd.DataFrame(own | {"action": [0, 0, 1, 1, 1, 0]})
    frame = pd.concat([rows.assign(id=k, group=k, time=rows.time + 7 * k) for k in (0, 1)])
    with pytest.warns(causalrl.CausalRLWarning, match=f"6 rows share a window.*{rule}.*added up"):
        data = load(frame.iloc[::-1], step=30, window=rule)
    np.testing.assert_array_equal(data.values["state"], [[1, state, np.nan, 9]] * 2)
    np.testing.assert_array_equal(data.rewards, [[1, 4, np.nan, 1]] * 2)
    rule = causalrl.Rule(lambda now: (now.time == 30) * 1, data=data)
    first = rule.decide({"time": 0, "group": 0, "state": 0})
    assert rule.decide({"time": 41, "group": 0, "state": 0}, first.memory, previous_action=0).action
