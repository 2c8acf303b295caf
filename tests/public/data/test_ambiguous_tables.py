"""A table that could mean two things is refused, and the error's advice gives the right number."""

import numpy as np
import pandas as pd
import pytest
from cohorts import ROLES, above, always, chain, coins, fitted, load, table, value_of

import causalrl
from causalrl import DataError

pytestmark = pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")

GAIN = 1 / np.sqrt(2 * np.pi)  # The mean of x where x > 0, for a standard normal x.
EVENT = {"reward": None, "terminal": "reward", "endings": {1: 1}}
WIDE = {"id": None, "time": None, "layout": "wide"}


def value(policy, frame, horizon=None, **keywords):
    data = load(frame, **keywords)
    return value_of(policy, fitted(data), data, gamma=1, horizon=horizon).mean


def refused(frame, advice, **keywords):
    with pytest.raises(DataError, match=advice):
        load(frame, **keywords)


def wide(group, **cells):
    columns = {f"{name}{k + 1}": x for name, own in cells.items() for k, x in enumerate(own.T)}
    return pd.DataFrame(columns).assign(group=group)


def test_slips_in_a_state():
    _, group, action, noise, luck = coins(1000, 4)
    x = noise + 0.6 * group[:, None] - 0.3
    frame = table(group, state=x, action=action, reward=action * x + luck)
    frame.loc[[5, 900, 3001], "state"] = 1e9
    refused(frame, r"missing=\{'state': \[1000000000\]\}")
    data = load(frame, missing={"state": [1000000000]})
    result = causalrl.audit(above(0), fitted(data), data, effort=0.1)
    assert result.unfairness.mean == pytest.approx(0.236, abs=0.05)


def test_a_code_in_the_reward():
    rng, group, action, x, luck = coins(1000, 4)
    reward = np.where(rng.random(x.shape) < 0.01, -999, action * x + luck)
    frame = table(group, state=x, action=action, reward=reward)
    refused(frame, r"missing=\{'reward': \[-999\]\}")
    assert value(above(0), frame, missing={"reward": [-999]}) == pytest.approx(4 * GAIN, abs=0.3)


def test_a_rare_large_reward_is_no_slip():
    rng, group, action, x, luck = coins(1000, 4)
    reward = luck - 200 * (rng.random(x.shape) < 0.005)
    assert load(table(group, state=x, action=action, reward=reward)).rewards.min() < -190


def test_an_outcome_on_a_closing_row():
    _, group, action, x, luck = coins(800, 4)
    action = action[:, :3]
    reward = 0.1 * luck + np.c_[-0.3 * action, action.sum(1)]
    frame = table(group, state=x, action=action, reward=reward)
    refused(frame, r"stages=\{'action': \[0, 1, 2\]\}")
    assert value(always(1), frame, stages={"action": [0, 1, 2]}) == pytest.approx(2.1, abs=0.3)


def test_a_penalty_on_the_closing_rows_of_those_who_died():
    rng, group, action, x, luck = coins(300, 5)
    frame = table(group, state=x, action=action, reward=luck)
    last = rng.choice([2, 3, 9, 9, 9], 300)[frame.id]
    frame["action"] = frame.action.mask(frame.time == last)
    frame["reward"] = frame.reward.mask(frame.time == last, frame.state - 8)
    refused(frame[frame.time <= last], "add that reward to the row before")


def test_zeros_on_closing_rows_are_blanks():
    _, group, action, x, luck = coins(50, 4)
    frame = table(group, state=x, action=action[:, :3], reward=luck[:, :3])
    assert load(frame.fillna({"reward": 0})).digest == load(frame).digest


def test_one_outcome_merged_onto_every_row():
    _, group, action, x, luck = coins(300, 10)
    outcome = np.repeat(50 + action.sum(1, keepdims=True) + luck[:, :1], 10, 1)
    frame = table(group, state=x, action=action, reward=outcome)
    refused(frame, r"stages=\{'reward': 'last'\}.*stages=\{'reward': 'all'\}")
    assert value(always(1), frame, stages={"reward": "last"}) == pytest.approx(60, abs=2)
    assert load(frame, stages={"reward": "all"}).rewards.sum() == pytest.approx(outcome.sum())


def test_one_interim_value_of_a_final_outcome():
    _, group, action, x, luck = coins(1000, 4)
    reward = np.where(np.arange(4) == 3, 10 + action + luck, np.nan)
    frame = table(group, state=x, action=action, reward=reward)
    interim = frame.assign(reward=frame.reward.mask(frame.index == 1, 10))
    refused(interim, "person 0 at time 1 .*leave those cells blank")
    assert value(always(1), frame) == pytest.approx(11, abs=0.5)


@pytest.mark.parametrize("layout", ["decision", "wide"])
def test_a_wave_that_was_not_collected(layout):
    _, group, action, x, luck = coins(800, 5)
    reward = np.where(np.arange(5) == 2, np.nan, 1 + action + 0.3 * luck)
    cells = {"state": x, "action": action, "reward": reward}
    frame, keywords = (
        (wide(group, **cells), WIDE) if layout == "wide" else (table(group, **cells), {})
    )
    refused(frame, r"stages=\{'reward': 'all'\}", **keywords)
    frame = frame.dropna(axis=1, how="all")
    lost = value(always(1), frame, stages={"reward": "all"}, **keywords)
    none = value(always(1), frame, stages={"reward": [0, 1, 3, 4]}, **keywords)
    assert [lost, none] == pytest.approx([10, 8], abs=0.4)


def test_the_last_decision_may_still_await_its_reward():
    _, group, action, x, luck = coins(400, 5)
    frame = table(group, state=x, action=action, reward=(1 + action + 0.3 * luck)[:, :4])
    assert value(always(1), frame) == pytest.approx(10, abs=0.3)


def test_rewards_one_row_late():
    _, group, action, x, luck = coins(800, 5)
    frame = table(group, state=x, action=action, reward=action * x + 0.3 * luck)
    frame["reward"] = frame.groupby("id").reward.shift()
    refused(frame, "move the column up a row")
    frame["reward"] = frame.groupby("id").reward.shift(-1)
    assert value(above(0), frame, horizon=4) == pytest.approx(4 * GAIN, abs=0.15)


def test_an_event_with_dropout():
    rng, group, action, x, _ = coins(1000, 8)
    event = rng.random(x.shape) < 0.1
    stops = event | (rng.random(x.shape) < 0.15)
    frame = table(group, state=x, action=action, reward=event)
    frame = frame[(stops.cumsum(1) == stops).ravel()]
    refused(frame, r"reward=None, terminal='reward' and endings=\{1: 1\}")
    assert value(always(1), frame, **EVENT) == pytest.approx(1 - 0.9**8, abs=0.08)


def test_a_reward_that_stays_1_beside_states_that_go_on():
    rng, group, action, x, _ = coins(600, 4)
    frame = table(group, state=x, action=action, reward=(rng.random(x.shape) < 0.2).cumsum(1) > 0)
    refused(frame, r"stays 1.*endings=\{1: 1\}.*stages=\{'reward': 'all'\}")
    assert value(always(1), frame, **EVENT) == pytest.approx(1 - 0.8**4, abs=0.07)


def test_the_cured_who_need_no_second_action():
    rng, group, action, x, luck = coins(2000, 2)
    cured = (action[:, 0] == 1) & (rng.random(2000) < 0.16)
    frame = wide(group, state=x, action=action).assign(
        action2=np.where(cured, np.nan, action[:, 1]),
        reward=10 * cured - 0.5 * action[:, 0] + luck[:, 0],
    )
    refused(
        frame,
        "an action of their own there, such as 'stay'.*add that reward to the row before",
        **WIDE,
    )
    frame.loc[cured, "state2"] = np.nan
    assert value(always(1), frame, **WIDE) == pytest.approx(1.1, abs=0.4)


def test_a_few_unrecorded_actions_keep_their_outcomes():
    rng, group, action, x, luck = coins(400, 2)
    blank = np.where(rng.random(x.shape) < 0.05, np.nan, action)
    data = load(wide(group, state=x, action=blank).assign(reward=luck[:, 0]), **WIDE)
    np.testing.assert_array_equal(data.rewards[:, 1], luck[:, 0])


@pytest.mark.parametrize("suffix", [None, ".csv", ".parquet"])
@pytest.mark.parametrize("fault", ["backwards", "shuffled", "skipped", "dates"])
def test_rows_that_another_column_shows_to_be_out_of_order(fault, suffix, tmp_path):
    rng, group, action, x, luck = coins(60, 6)
    frame = table(group, state=x, action=action, reward=luck)
    if fault == "dates":
        frame["time"] = pd.Timestamp("2024-01-20") + pd.to_timedelta(frame.time + frame.id, "D")
    frame = {
        "shuffled": frame.sample(frac=1, random_state=0),
        "skipped": frame[(frame.time != 2) | (rng.random(360) < 0.8)],
    }.get(fault, frame[::-1])
    with pytest.raises(DataError, match="pass time='time'"):
        if suffix:
            causalrl.data.write_table(frame, path := tmp_path / f"visits{suffix}")
            causalrl.read(path, **ROLES | {"time": None})
        load(frame, time=None)


def test_naming_the_time_puts_backward_rows_right():
    _, group, action, noise, luck = coins(600, 6)
    x = chain(noise + np.pad(action, ((0, 0), (1, 0)))[:, :-1])
    frame = table(group, state=x, action=action, reward=x - 0.5 * action + 0.3 * luck)[::-1]
    refused(frame, "pass time='time'", time=None)
    truth = sum(2 * (1 - 0.5**t) - 0.5 for t in range(6))
    assert value(always(1), frame) - value(always(0), frame) == pytest.approx(truth, abs=0.9)


@pytest.fixture(scope="module")
def steady():
    """Six steps that are each worth 1."""
    _, group, action, noise, luck = coins(300, 6)
    return table(group, state=chain(noise), action=action, reward=1 + 0.1 * luck)


def test_ids_that_are_padded_in_half_the_rows(steady):
    ids = np.where(steady.time < 3, steady.id.map("{:04d}".format), steady.id.astype(str))
    refused(steady.assign(id=ids), "spell the id one way")
    assert value(always(1), steady.assign(id=ids.astype(int))) == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize("staggered", [False, True])
def test_quarters_as_codes(steady, staggered):
    quarters = [20231, 20232, 20233, 20234, 20241, 20242, 20243, 20244]
    frame = steady.assign(time=np.take(quarters, steady.time + staggered * (steady.id % 3)))
    refused(frame, "list the times in order with visits=")
    assert value(always(1), frame, visits=quarters) == pytest.approx(6, abs=0.2)


def test_a_status_on_every_row_does_not_say_when(steady):
    refused(steady.assign(dead=steady.id % 3 == 0), "with end=", terminal="dead")


def test_a_final_outcome_where_the_flag_shows_no_ending():
    rng, group, action, x, luck = coins(200, 3)
    last = rng.integers(3, size=(200, 1)) == np.arange(3)
    dead = last & (rng.random(x.shape) < 0.5)
    frame = table(group, state=x, action=action, reward=np.where(last, luck, np.nan), dead=dead)
    refused(frame[(last.cumsum(1) == last).ravel()], "mark that in 'dead'", terminal="dead")


def test_a_pause_on_the_calendar_with_staggered_entry(steady):
    frame = steady.assign(time=steady.time + steady.id % 3)
    frame["action"] = frame.action.mask(frame.time == 3)
    refused(frame, "Nobody has 'action' at time 3")
    assert load(frame, stages={"action": "all"}).attended.all()


def test_a_model_and_data_must_share_their_design(steady):
    posterior = fitted(load(steady))
    frame = steady.assign(action=steady.action.mask(steady.time == 2))
    paused = load(frame, stages={"action": [0, 1, 3, 4, 5]})
    with pytest.raises(DataError, match="whether there is a decision for person 0 at time 2"):
        causalrl.audit(always(1), posterior, paused)
    final = load(steady.assign(reward=steady.reward.where(steady.time == 5)))
    with pytest.raises(DataError, match="not earned at every step"):
        causalrl.audit(always(1), posterior, final)


@pytest.mark.parametrize("code", [9, -9])
def test_a_small_code_in_a_reward_of_0_or_1(code):
    rng, group, action, x, luck = coins(300, 4)
    reward = np.where(rng.random(x.shape) < 0.05, code, luck > 0)
    refused(table(group, state=x, action=action, reward=reward), f"'reward' has {code} in")


def test_an_event_on_a_row_of_its_own():
    rng, group, action, x, _ = coins(1000, 6)
    event = np.c_[np.zeros(1000), rng.random((1000, 5)) < 0.2]
    frame = table(group, state=x, action=action[:, :5], reward=event)
    frame["action"] = frame.action.mask(frame.reward == 1)
    frame = frame[(event.cumsum(1) == event).ravel()]
    assert value(always(1), frame) == pytest.approx(1 - 0.8**5, abs=0.06)


def test_a_0_on_each_dropouts_last_row_is_no_ending(steady):
    last = 2 + steady.id % 4
    frame = steady.assign(reward=steady.reward.mask(steady.time == last, 0))[steady.time <= last]
    refused(frame, r"missing=\{'reward': \[0\]\}")
    assert value(always(1), frame, 5, missing={"reward": [0]}) == pytest.approx(5, abs=0.2)
    closed = frame.assign(action=frame.action.mask(frame.reward == 0))
    assert value(always(1), closed) == pytest.approx(5, abs=0.2)


def test_one_row_after_an_event_does_not_hide_that_it_ends_the_process():
    rng, group, action, x, _ = coins(500, 5)
    event = rng.random(x.shape) < 0.2
    kept = event.cumsum(1) == event
    kept[event[:, 0].argmax(), 1] = True
    refused(table(group, state=x, action=action, reward=event)[kept.ravel()], "their later rows")


def test_responders_with_no_second_action_and_a_reward_at_each_stage():
    _, group, action, x, luck = coins(600, 2)
    frame = table(group, state=x, action=action, reward=luck)
    frame["action"] = frame.action.mask((frame.time == 1) & (frame.id % 3 == 0))
    refused(frame, "If they had no choice")


def test_a_few_dropouts_whose_last_reward_still_came(steady):
    last = steady.time == 2 + steady.id % 4
    frame = steady.assign(action=steady.action.mask(last))[steady.time <= 2 + steady.id % 4]
    frame["reward"] = frame.reward.mask(last & ((frame.id % 20 > 0) | (frame.time == 5)))
    assert np.isfinite(load(frame).rewards).sum() == frame.reward.count()


def test_rewards_one_row_late_after_a_first_0(steady):
    frame = steady.assign(reward=steady.reward * (steady.time > 0))
    refused(frame, r"up a row.*stages=\{'reward': range\(1, 6\)\}")
    assert value(always(1), frame, stages={"reward": range(1, 6)}) == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize("spell", ["Week {}".format, "0{}/03/2024".format, lambda t: t])
def test_a_backward_time_shows_through_text_blanks_and_a_row_counter(steady, spell):
    frame = steady[::-1].assign(time=lambda rows: (rows.time + 1).map(spell).mask(rows.index == 7))
    frame.insert(0, "row", frame.groupby("id").cumcount())
    refused(frame, "pass time='time'", time=None)


def test_a_visit_whose_rows_are_all_empty_was_skipped(steady):
    frame = steady.copy()
    frame.loc[frame.time == 2, ["state", "action", "reward"]] = np.nan
    assert value(always(1), frame) == pytest.approx(6, abs=0.2)


def test_a_wave_of_actions_that_was_not_recorded():
    _, group, action, x, luck = coins(600, 5)
    frame = table(group, state=x, action=action, reward=1 + action + 0.3 * luck)
    lost = frame.assign(action=frame.action.mask(frame.time == 2))
    refused(lost, r"\[0, 1, 3, 4\].*range\(0, 5\)")
    assert value(always(1), lost, stages={"action": range(5)}) == pytest.approx(10, abs=0.3)
    alternate = frame.assign(action=frame.action.mask(frame.time % 2 == 1))
    assert load(alternate).attended[0].tolist() == [True, False, True, False, True]


def test_a_noisy_penalty_for_a_death_that_nothing_marks():
    rng, group, action, x, luck = coins(1000, 6)
    dead = rng.random(x.shape) < 0.2
    frame = table(group, state=x, action=action, reward=luck - 10 * dead, dead=dead)
    frame = frame[(dead.cumsum(1) == dead).ravel()]
    refused(frame, "mark those rows in a terminal= column")
    assert value(always(1), frame, terminal="dead") == pytest.approx(-10 * (1 - 0.8**6), abs=0.5)
