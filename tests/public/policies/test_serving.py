"""One decision at a time gives the answer that the whole table gets, in every layout."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from cohorts import chain, coins, fitted, load, table

import causalrl
from causalrl import DataError
from causalrl.cli import main
from causalrl.data import histories

quiet = pytest.mark.filterwarnings("error::causalrl.CausalRLWarning")
FIRST = {"id": 1, "time": 0, "group": 0, "state": 0.5}


@pytest.mark.parametrize("discrete", [False, True])
def test_interleaved_serving_equals_the_batch(linear, discrete):
    frame = linear.frame.assign(high=linear.frame.state > 1) if discrete else linear.frame
    data = load(frame[frame.id < 100], states=["state", "high"] if discrete else "state")
    policy, rng = causalrl.fqi(data, fitted(data)), np.random.default_rng(0)
    frame = frame[(frame.id < 12) & (rng.random(len(frame)) > 0.15)].astype({"action": float})
    frame.loc[rng.random(len(frame)) < 0.2, "state"] = np.nan
    frame.loc[rng.random(len(frame)) < 0.1, "action"] = np.nan
    batch = policy.action_probabilities(frame, first_visit=True)
    memories, taken, sizes = {}, {}, set()
    for row in frame.sort_values("time").to_dict("records"):
        person = row["id"]
        decision = policy.decide(
            row,
            memories.get(person),
            previous_action=taken.get(person),
            first_visit=person not in memories,
        )
        assert decision.probabilities == batch.loc[person, row["time"]].to_dict()
        assert decision.probabilities[decision.action] > 0
        memories[person], taken[person] = (
            json.loads(json.dumps(decision.memory, allow_nan=False)),
            row["action"],
        )
        sizes.add(sum(np.size(x) for x in decision.memory["arrays"].values()))
    assert len(sizes) == 1


def test_serving_refuses_a_mixed_up_memory(linear):
    first = {"id": 1, "time": 0, "group": 0, "state": 0.5}
    second, memory = first | {"time": 1}, linear.policy.decide(first).memory
    cases = {
        "person 1, not of 2": second | {"id": 2},
        "'group' differs": second | {"group": 1},
        "last visit was at 0": first,
        "lacks 'state'": {"time": 1, "group": 0},
    }
    for cause, observation in cases.items():
        with pytest.raises(causalrl.DataError, match=cause):
            linear.policy.decide(observation, memory, previous_action=0)
    with pytest.raises(causalrl.DataError, match="previous_action"):
        linear.policy.decide(second, memory)
    with pytest.raises(causalrl.DataError, match="another policy"):
        causalrl.fqi(linear.data, linear.truth).decide(second, memory, previous_action=0)


@quiet
@pytest.mark.parametrize("layout", ["decision", "outcome"])
def test_past_rows_rebuild_the_memory(linear, layout):
    frame = linear.data.take(slice(100)).to_frame(layout)
    data = load(frame, layout=layout)
    policy = causalrl.fqi(data, fitted(data))
    rows, decision = frame[frame.id == 4].to_dict("records"), None
    for k, row in enumerate(rows[:4]):
        taken = rows[k - (layout == "decision")]["action"] if k else None
        decision = policy.decide(row, decision and decision.memory, previous_action=taken)
        assert policy.decide(row, past=pd.DataFrame(rows[:k][::-1])) == decision
    # After skipped visits, each layout has the recorded action at another step.
    skipping = load(
        pd.concat([frame[frame.id != 4], pd.DataFrame([*rows[:3], rows[6]])]), layout=layout
    )
    rebuilt = policy.decide(rows[6], past=pd.DataFrame(rows[:3])).memory["arrays"]["0.state"]
    fair = policy.q_models[0].encoder.histories(skipping.take(4))
    np.testing.assert_allclose(rebuilt[0], fair[:2, 0, 6])
    with pytest.raises(DataError, match="one person's rows"):
        policy.decide(rows[5], past=frame)
    with pytest.raises(DataError, match="person 5, not of 4"):
        policy.decide(rows[5], past=frame[frame.id == 5][:3])


@pytest.mark.filterwarnings("ignore:With no time column")
def test_a_policy_learnt_without_times_is_served_without_them(linear):
    frame = linear.frame[linear.frame.id < 100].drop(columns="time")
    data = load(frame, time=None)
    policy, rows = causalrl.fqi(data, fitted(data)), frame[:11].to_dict("records")
    decision = None
    for k, expected in enumerate(policy.action_probabilities(frame[:11])[1]):
        taken = rows[k - 1]["action"] if k else None
        decision = policy.decide(rows[k], decision and decision.memory, previous_action=taken)
        assert (decision.memory["step"], decision.probabilities[1]) == (k, expected)


@quiet
def test_every_step_of_a_long_gap_is_modelled_as_in_an_audit(linear):
    policy = linear.policy
    later = FIRST | {"time": 300, "state": 0.2}
    decision = policy.decide(later, policy.decide(FIRST).memory, previous_action=1)
    rows = pd.DataFrame([FIRST, later]).assign(action=1)
    audited = policy.q_models[0].encoder.histories(histories(rows, policy.schema)[0])
    np.testing.assert_allclose(decision.memory["arrays"]["0.state"][0], audited[:2, 0, 300])
    assert policy.action_probabilities(rows).loc[1, 300].to_dict() == decision.probabilities
    assert policy.decide(later, past=rows[:1]) == decision


@quiet
def test_a_rule_is_spared_the_skipped_steps_and_your_policy_is_shown_them(linear):
    class Counter(causalrl.Policy):
        schema = linear.data.schema

        def step(self, now, previous_action, memory):
            return 0, {"count": np.ones(1) + (memory["count"] if memory else 0)}

    asked = []
    rule = causalrl.Rule(lambda now: asked.append(1) or 0, data=linear.data)
    rule.decide(FIRST | {"time": 9999}, rule.decide(FIRST).memory, previous_action=0)
    assert len(asked) == 2
    last = Counter().decide(
        FIRST | {"time": 300}, Counter().decide(FIRST).memory, previous_action=0
    )
    assert last.memory["arrays"]["count"] == 301


@pytest.mark.parametrize("arrays", [{}, {"0.state": [[0.5]]}, {"0.other": [[0.5, 1.0]]}])
def test_a_memory_that_was_not_stored_whole_is_refused(linear, arrays):
    memory = linear.policy.decide(FIRST).memory | {"arrays": arrays}
    with pytest.raises(DataError, match="whole"):
        linear.policy.decide(FIRST | {"time": 1}, memory, previous_action=0)


def test_the_command_prints_any_id_in_any_locale(linear, tmp_path, monkeypatch):
    linear.policy.save(tmp_path / "fair.policy")
    linear.frame[:2].assign(id="Zoë").to_csv(tmp_path / "now.csv")
    monkeypatch.setattr(
        "sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    )
    assert main(["decide", str(tmp_path / "fair.policy"), str(tmp_path / "now.csv")]) == 0
    assert out.buffer.getvalue().decode().count("Zoë") == 2


def course(layout="decision", times=None, spaced=False):
    """The last action moves the state, by more in one group. A third of visits are skipped."""
    rng, group, action, noise, luck = coins(200, 5)
    for t in range(1, 5) if spaced else ():
        action[:, t] *= 1 - action[:, t - 1]
    last = np.pad(action, ((0, 0), (1, 0)))[:, :-1]
    state = chain(noise + last * (1.5 * group[:, None] - 0.5))
    frame = table(group, state=state, action=action, reward=action * (state - 0.3) + 0.5 * luck)
    if layout == "outcome":
        frame[["action", "reward"]] = frame.groupby("id")[["action", "reward"]].shift()
    frame = frame[(frame.time == 0) | (rng.random(len(frame)) > 0.3)].reset_index(drop=True)
    return frame if times is None else frame.assign(time=times(frame.time, rng))


def jittered(step, rng):
    return 30 * step + rng.integers(12, size=len(step))


def dated(step, rng):
    return pd.Timestamp("2024-01-01") + pd.to_timedelta(jittered(step, rng), "D")


DESIGNS = {
    "skips": (None, {}),
    "windows": (jittered, {"step": 30, "window": "nearest"}),
    "dated windows": (dated, {"step": "30 days", "window": "last"}),
    "irregular": (jittered, {"step": "irregular"}),
}


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
@pytest.mark.parametrize("layout", ["decision", "outcome"])
@pytest.mark.parametrize("design", DESIGNS)
def test_whole_rows_get_the_audited_answer_after_skipped_visits(design, layout):
    times, options = DESIGNS[design]
    frame = course(layout, times)
    data = load(frame, layout=layout, **options)
    policy = causalrl.fqi(data, fitted(data), gamma=0.5)
    batch = policy.action_probabilities(frame)[1]
    for person, rows in frame[frame.id < 12].groupby("id"):
        records = rows.to_dict("records")
        memory = policy.decide(records[0]).memory
        for k, row in enumerate(records[1:], 1):
            taken = records[k - (layout == "decision")]["action"]
            ways = [{"previous_action": taken}]
            ways += [{"previous_action": None}, {}] * (layout == "outcome")
            decisions = [policy.decide(row, memory, **way) for way in ways]
            decisions.append(policy.decide(row, past=rows[:k]))
            memory = decisions[0].memory
            for decision in decisions:
                assert decision.probabilities[1] == pytest.approx(batch[person, row["time"]], 1e-9)
                for key, x in memory["arrays"].items():
                    np.testing.assert_allclose(decision.memory["arrays"][key], x)


def test_step_reads_the_action_on_an_outcome_row_and_a_contradiction_is_refused():
    frame = course("outcome")
    data = load(frame, layout="outcome")
    policy = causalrl.fqi(data, fitted(data))
    later = frame.groupby("id").nth(1)
    first = frame[(frame.time == 0) & frame.id.isin(later.id)]
    answer, _ = policy.step(later, later.action, policy.step(first, None, None)[1])
    assert np.array_equal(answer, policy.action_probabilities(frame).iloc[later.index])
    row = FIRST | {"time": 1, "action": 1}
    with pytest.raises(DataError, match=r"previous_action is 0.*the row's 'action' is 1"):
        policy.decide(row, policy.decide(FIRST).memory, previous_action=0)


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
@pytest.mark.parametrize("layout", ["decision", "outcome"])
def test_a_condition_on_the_previous_action_is_served_as_in_the_table(layout):
    frame = course(layout, spaced=True)
    data = load(frame, layout=layout, allowed={1: "action_prev != 1"})
    always = causalrl.Rule(lambda now: 1, data=data)
    batch = always.action_probabilities(frame)[1]
    assert 0.3 < batch.mean() < 0.8
    for person, rows in frame[frame.id < 20].groupby("id"):
        records = rows.to_dict("records")
        memory = always.decide(records[0]).memory
        for k, row in enumerate(records[1:], 1):
            taken = records[k - (layout == "decision")]["action"]
            decision = always.decide(row, memory, previous_action=taken)
            assert decision.action == batch[person, row["time"]]
            assert always.decide(row, past=rows[:k]) == decision
            memory = decision.memory
    with pytest.raises(DataError, match="history may be lost"):
        always.decide(FIRST | {"time": 2})


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
@pytest.mark.parametrize("rule", ["nearest", "first", "last", "mean"])
def test_a_second_visit_in_a_window_is_merged_through_past(rule):
    data = load(course(times=jittered), step=30, window=rule)
    seen = []
    policy = causalrl.Rule(lambda now: seen.append(now.state[0]) or 0, data=data)
    rows = pd.DataFrame(FIRST | {"time": [0, 22, 31], "state": [0.5, 1.0, 2.0], "action": 0})
    memory = policy.decide(rows.iloc[1], past=rows[:1]).memory
    with pytest.raises(DataError, match=r"two in one window.*past="):
        policy.decide(rows.iloc[2], memory, previous_action=0)
    assert policy.decide(rows.iloc[2], past=rows[:2]).memory["step"] == 1
    assert seen[-1] == {"nearest": 2, "first": 1, "last": 2, "mean": 1.5}[rule]


@quiet
def test_wide_rows_are_served_as_in_the_table():
    _, group, action, noise, luck = coins(300, 3)
    state = chain(noise + group[:, None])
    frame = pd.DataFrame({"group": group, "y": (action * state).sum(1) + luck[:, 0]})
    for t in range(3):
        frame[f"state{t + 1}"] = state[:, t]
        frame[f"action{t + 1}"] = action[:, t]
    data = load(frame, id=None, time=None, reward="y", layout="wide")
    policy = causalrl.fqi(data, fitted(data), gamma=1)
    batch = policy.action_probabilities(frame)[1]
    for person, row in enumerate(frame[:10].to_dict("records")):
        first = {name: row[name] for name in ("group", "state1")}
        second = first | {name: row[name] for name in ("action1", "state2")}
        long = {"group": row["group"], "stage": 2, "state": row["state2"]}
        memory = policy.decide(first).memory
        decisions = [
            policy.decide(second),
            policy.decide(second, memory),
            policy.decide(row | {"stage": 2}),
            policy.decide(long, memory, previous_action=row["action1"]),
            policy.decide(long, past=frame.loc[[person], ["group", "state1", "action1"]]),
        ]
        for decision in decisions:
            assert decision.probabilities[1] == batch[person, 2]
            assert decision.memory["arrays"] == decisions[0].memory["arrays"]
        assert policy.decide(row).probabilities[1] == batch[person, 3]


def test_an_attribute_that_is_only_on_the_first_row_comes_from_the_memory(linear):
    policy = linear.policy
    second = FIRST | {"time": 1}
    memory = policy.decide(FIRST).memory
    expected = policy.decide(second, memory, previous_action=1)
    assert policy.decide(second | {"group": None}, memory, previous_action=1) == expected


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
@pytest.mark.parametrize("layout", ["decision", "outcome"])
@pytest.mark.parametrize("stages", [[1, 3], [0]])
def test_the_action_stands_over_visits_with_no_decision(layout, stages):
    frame = course(layout)
    decided = (frame.time - (layout == "outcome")).isin(stages)
    frame = frame.assign(action=frame.action.where(decided))
    data = load(frame, layout=layout, stages={"action": stages})
    fair = causalrl.fqi(data, fitted(data), gamma=1)
    frame = frame[(frame.id < 12) & (frame.time < data.horizon)]
    for policy in fair, causalrl.Rule(lambda now: (now.state > 0) * 1, data=data):
        batch = policy.action_probabilities(frame)[1]
        for person, rows in frame.groupby("id"):
            records = rows.to_dict("records")
            memory = policy.decide(records[0]).memory
            arrays = policy.step(rows[:1], None, None)[1]
            for k, row in enumerate(records[1:], 1):
                taken = records[k - (layout == "decision")]["action"]
                decision = policy.decide(row, memory, previous_action=taken)
                found = decision.probabilities.get(1, np.nan)
                np.testing.assert_equal(found, batch[person, row["time"]])
                assert (decision.action is None) == (row["time"] not in stages)
                assert policy.decide(row, past=rows[:k]).probabilities == decision.probabilities
                memory = json.loads(json.dumps(decision.memory, allow_nan=False))
                if policy is fair:
                    answer, arrays = fair.step(rows[k : k + 1], pd.Series([taken]), arrays)
                    assert decision.action is None or answer[1].item() == found
