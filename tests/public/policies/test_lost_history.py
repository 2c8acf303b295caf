"""A policy refuses rows whose earlier visits are missing, until they are given or denied."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cohorts import chain, coins, fitted, load, reloaded, table

import causalrl
from causalrl import DataError

pytestmark = pytest.mark.filterwarnings("ignore:With no time column")
FIRST = {"id": 1, "time": 0, "group": 0, "state": 0.5}


def lost():
    return pytest.raises(DataError, match=r"history (may be|is) lost")


class Wrapper(causalrl.Policy):
    def __init__(self, inner):
        self.inner, self.schema = inner, inner.schema

    def step(self, now, previous_action, memory):
        return self.inner.step(now, previous_action, memory)


def test_with_their_history_todays_decisions_are_fair_and_without_it_they_are_refused():
    _, group, action, noise, luck = coins(600, 6)
    states = chain(noise + np.array([-0.5, 0.5])[:, None, None], 0.8)
    real = states[group, np.arange(600)]
    data = load(table(group, state=real, action=action, reward=action * real + luck))
    policy = causalrl.fqi(data, fitted(data))
    worlds = [table(np.full(600, k), state=states[k], action=action) for k in (0, 1)]
    with pytest.raises(DataError, match=r"people 0, 1, 2.*time 5.*Include the earlier rows"):
        policy.action_probabilities(worlds[0][5::6])
    one, other = (policy.action_probabilities(world)[1][5::6] for world in worlds)
    assert abs(one - other).mean() < 0.1
    rows = worlds[0][:6]
    assert policy.decide(rows.iloc[5], past=rows[:5]).probabilities[1] == one.iloc[0]


@pytest.mark.parametrize("wrapped", [False, True])
def test_every_door_refuses_and_takes_the_callers_word(linear, tmp_path, wrapped):
    policy = reloaded(linear.policy, tmp_path)
    policy = Wrapper(policy) if wrapped else policy
    today = linear.frame[linear.frame.time == 3]
    own = today[today.id == 1].assign(group=0)
    calls = [
        lambda **word: policy.action_probabilities(today, **word),
        lambda **word: policy.action_probabilities(linear.frame[1:], **word),
        lambda **word: policy.decide(FIRST | {"time": 3}, **word),
        lambda **word: policy.decide(FIRST | {"time": 40}, previous_action=None, **word),
        lambda **word: policy.decide(FIRST | {"time": 4}, past=own, **word),
        lambda **word: policy.decide(FIRST | {"time": 4}, past=own[:0], **word),
        lambda **word: linear.policy.step(today, None, None, **word),
    ]
    for call in calls:
        with pytest.raises(DataError, match=r"history may be lost.*first_visit=True"):
            call()
        call(first_visit=True)
    newcomer = policy.decide(FIRST | {"time": 3}, first_visit=True)
    assert newcomer.memory["step"] == 0
    assert newcomer.probabilities == policy.decide(FIRST).probabilities
    for first_visit in False, True:
        with pytest.raises(DataError, match="previous action, but no memory"):
            policy.decide(FIRST, previous_action=1, first_visit=first_visit)
    with pytest.raises(causalrl.CausalRLError, match="first visit has no memory"):
        policy.decide(FIRST | {"time": 4}, newcomer.memory, previous_action=0, first_visit=True)


def test_first_visits_and_policies_with_no_use_for_the_past_are_served(linear):
    frame = linear.frame
    today = frame[frame.time == 3]
    whole = linear.policy.action_probabilities(frame)
    assert linear.policy.action_probabilities(frame[frame.time == 0]).equals(whole[::11])
    assert linear.policy.decide(frame.iloc[0], previous_action=None).memory["step"] == 0
    baselines = causalrl.baselines(linear.data)
    for policy in causalrl.Rule(lambda now: now.state > 0, data=linear.data), *baselines.values():
        assert policy.action_probabilities(today).equals(policy.action_probabilities(frame)[3::11])
    with lost():  # It would have filled the blank from the past.
        baselines["unaware"].decide(FIRST | {"time": 3, "state": None})


def entering(linear, starts):
    """The fair policy of people who entered at these times, and their rows."""
    frame = linear.frame[linear.frame.id < len(starts)]
    frame = frame.assign(time=frame.time + starts[frame.id])
    return causalrl.fqi(load(frame), linear.posterior), frame


@pytest.mark.parametrize("people", [20, 200])
def test_a_few_stragglers_in_training_are_served_and_excuse_no_lost_history(linear, people):
    policy, frame = entering(linear, np.r_[1, 2, 37, np.zeros(people - 3, int)])
    assert len(policy.action_probabilities(frame)) == len(frame)
    for rows in frame[frame.time == 2], frame[frame.time >= 2]:
        with lost():
            policy.action_probabilities(rows)
    with lost():
        policy.decide(FIRST | {"time": 2})


def test_on_a_calendar_rows_need_to_show_or_say_that_they_are_first(linear):
    policy, frame = entering(linear, np.random.default_rng(0).integers(60, size=300))
    whole = policy.action_probabilities(frame)
    for row in frame.groupby("id").head(1).nlargest(10, "time").to_dict("records"):
        assert policy.decide(row).probabilities[1] == whole[1][row["id"], row["time"]]
    future = frame.assign(time=frame.time + 100)
    assert len(policy.action_probabilities(future)) == len(frame)
    for rows in frame, future:
        day = rows.time.min() + 30
        for extract in rows[rows.time == day], rows[rows.time >= day], rows.groupby("id").tail(1):
            with lost():
                policy.action_probabilities(extract)
    newcomers = frame.groupby("id").head(1)
    assert policy.action_probabilities(newcomers, first_visit=True).equals(whole[::11])
    for served in policy, Wrapper(policy):
        with lost():
            served.decide(FIRST | {"time": 150})
        for word in {"first_visit": True}, {"previous_action": None}:
            assert served.decide(FIRST | {"time": 150}, **word).memory["step"] == 0


@pytest.mark.parametrize("layout", ["decision", "outcome"])
def test_with_no_times_a_lone_row_needs_to_say_that_it_is_first(linear, layout):
    frame = linear.data.take(slice(100)).to_frame(layout).drop(columns="time")
    data = load(frame, time=None, layout=layout)
    policy = causalrl.fqi(data, fitted(data))
    whole = policy.action_probabilities(frame)[1]
    for served in policy, Wrapper(policy):
        for rows in frame[3::11], frame[3:4]:
            with lost():
                served.action_probabilities(rows)
        with lost():
            served.decide(frame.iloc[3])
        assert served.decide(frame.iloc[3], past=frame[:3]).probabilities[1] == whole.iloc[3]
        assert served.action_probabilities(frame[::11], first_visit=True)[1].equals(whole[::11])
        for word in {"first_visit": True}, {"previous_action": None}:
            assert served.decide(frame.iloc[0], **word).probabilities[1] == whole.iloc[0]
    if layout == "outcome":
        with pytest.raises(DataError, match="the row holds an action"):
            policy.decide(frame.iloc[3], previous_action=None)


def test_a_policy_of_your_own_is_refused_todays_rows(linear):
    class TwiceHigh(causalrl.Policy):
        schema = linear.data.schema

        def step(self, now, previous_action, memory):
            high = (now.state > 0).to_numpy()
            return high & (False if memory is None else memory["high"]), {"high": high}

    with lost():
        TwiceHigh().action_probabilities(linear.frame[3::11])
    assert not TwiceHigh().action_probabilities(linear.frame[::11])[1].any()


def test_advantages_for_new_rows_take_the_same_word(linear):
    result = causalrl.audit(linear.policy, linear.posterior, linear.data, effort=0.05)
    row = FIRST | {"time": 3}
    with lost():
        result.advantages(row)
    chosen = result.advantages(row, first_visit=True)["chosen"].tolist()
    assert chosen == [*linear.policy.decide(row, first_visit=True).probabilities.values()]


def test_a_version_1_policy_refuses_too():
    policy = causalrl.load(Path(__file__).parents[2] / "version1" / "budget.policy")
    with lost():
        policy.decide(FIRST | {"group": "a", "time": 2})


def test_a_decision_past_the_learnt_horizon_is_refused_until_it_is_learnt(linear):
    rows = linear.frame[:4]
    short = causalrl.fqi(linear.data, linear.posterior, horizon=3)
    open_ended = pd.concat([rows[:3], rows[3:].assign(action=np.nan)])
    for served in short, Wrapper(short):
        assert len(served.action_probabilities(open_ended)) == 4
        with pytest.raises(DataError, match=r"learnt for 3 decisions.*number 4.*horizon="):
            served.action_probabilities(rows)
        with pytest.raises(DataError, match="learnt for 3 decisions"):
            served.decide(open_ended.iloc[3], past=rows[:3])
    longer = causalrl.fqi(linear.data, linear.posterior, horizon=4)
    expected = longer.action_probabilities(rows).iloc[3].to_dict()
    assert longer.decide(rows.iloc[3], past=rows[:3]).probabilities == expected
