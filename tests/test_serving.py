"""One decision at a time, and what a policy says when it is shown something unfamiliar."""

import io
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cohorts import fitted, load, reloaded

import causalrl
from causalrl import CausalRLWarning, DataError
from causalrl.cli import main

quiet = pytest.mark.filterwarnings("error::causalrl.CausalRLWarning")
FIRST = {"id": 1, "time": 0, "group": 0, "state": 0.5}


def lost():
    return pytest.warns(CausalRLWarning, match="history may be lost")


@pytest.mark.filterwarnings("ignore:The history may be lost")
@pytest.mark.parametrize("discrete", [False, True])
def test_interleaved_serving_equals_the_batch(linear, discrete):
    frame = linear.frame.assign(high=linear.frame.state > 1) if discrete else linear.frame
    data = load(frame[frame.id < 100], states=["state", "high"] if discrete else "state")
    policy, rng = causalrl.fqi(data, fitted(data)), np.random.default_rng(0)
    frame = frame[(frame.id < 12) & (rng.random(len(frame)) > 0.15)].astype({"action": float})
    frame.loc[rng.random(len(frame)) < 0.2, "state"] = np.nan
    frame.loc[rng.random(len(frame)) < 0.1, "action"] = np.nan
    batch, memories, taken, sizes = policy.action_probabilities(frame), {}, {}, set()
    for row in frame.sort_values("time").to_dict("records"):
        person = row["id"]
        decision = policy.decide(row, memories.get(person), previous_action=taken.get(person))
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
def test_a_lost_history_is_said_at_every_door(linear, tmp_path, capsys):
    policy, today = reloaded(linear.policy, tmp_path), linear.frame[linear.frame.time == 3]
    calls = [
        lambda: policy.action_probabilities(today),
        lambda: policy.action_probabilities(linear.frame[1:]),
        lambda: policy.decide(FIRST | {"time": 3}),
        lambda: policy.decide(FIRST | {"time": 40}),
        lambda: policy.decide(FIRST, previous_action=1),
        lambda: policy.decide(FIRST | {"time": 4}, past=today[today.id == 1].assign(group=0)),
        lambda: policy.decide(FIRST | {"time": 4}, past=today[:0]),
        lambda: policy.step(today, None, None),
    ]
    for call in calls:
        with lost():
            call()
    today.to_csv(tmp_path / "today.csv")
    with warnings.catch_warnings(action="default"):
        assert main(["decide", str(tmp_path / "saved"), str(tmp_path / "today.csv")]) == 0
    assert "history may be lost" in capsys.readouterr().err


@quiet
def test_first_visits_and_policies_with_no_use_for_the_past_say_nothing(linear):
    frame, today = linear.frame, linear.frame[linear.frame.time == 3]
    whole = linear.policy.action_probabilities(frame)
    assert linear.policy.action_probabilities(frame[frame.time == 0]).equals(whole[::11])
    assert linear.policy.decide(frame.iloc[0], previous_action=None).memory["step"] == 0
    rule = causalrl.Rule(lambda now: now.state > 0, data=linear.data)
    for policy in rule, *causalrl.baselines(linear.data).values():
        assert policy.action_probabilities(today).equals(policy.action_probabilities(frame)[3::11])


@quiet
@pytest.mark.parametrize("late", [3, 60])
def test_late_entry_that_training_had_is_no_lost_history(linear, late):
    frame = linear.frame[linear.frame.id < 100]
    frame = frame.assign(time=frame.time + (frame.id < late) * (1 + frame.id % 3))
    policy = causalrl.fqi(load(frame), linear.posterior)
    assert len(policy.action_probabilities(frame)) == len(frame)
    with lost():
        policy.action_probabilities(frame[frame.time == 6])
    with lost():
        policy.decide(FIRST | {"time": 6})
    if late == 60:  # People keep coming, so after the records a lone newcomer is to be expected.
        assert policy.decide(FIRST | {"time": 50}).memory["step"] == 0
        with lost():
            policy.action_probabilities(frame[frame.time == 6].assign(time=50))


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
    fair = policy.critics[0].encoder.histories(skipping.take(4))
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
    with lost():
        policy.action_probabilities(frame[3::11])


@quiet
def test_a_value_far_from_the_training_data_is_named(linear, tmp_path):
    tree = causalrl.decision_tree(linear.policy, linear.data)
    for policy in linear.policy, tree, causalrl.baselines(linear.data)["unaware"]:
        policy, rows = reloaded(policy, tmp_path), linear.frame[:22].copy()
        rows.loc[14, "state"] = -999
        with pytest.warns(CausalRLWarning, match="'state' is -999.0 for person 1, far outside"):
            policy.action_probabilities(rows)
        with pytest.warns(CausalRLWarning, match="'state' is 40.0 for person 1, far outside"):
            policy.decide(FIRST | {"state": 40})
        policy.decide(FIRST | {"state": linear.frame.state.max() + 1})


def test_a_version_1_policy_warns_too():
    policy = causalrl.load(Path(__file__).parent / "version1" / "budget.policy")
    with pytest.warns(CausalRLWarning, match="far outside"):
        policy.decide(FIRST | {"group": "a", "state": -999})
    with lost():
        policy.decide(FIRST | {"group": "a", "time": 2})


@quiet
def test_a_long_gap_is_bridged_by_its_ends_and_says_so(linear, monkeypatch):
    policy, memory = linear.policy, linear.policy.decide(FIRST).memory
    later = FIRST | {"time": 300, "state": 0.2}
    rows = pd.DataFrame([FIRST, later, FIRST | {"id": 2}, later | {"id": 2, "time": 200}])
    with pytest.warns(CausalRLWarning, match="300 steps after the last"):
        bridged = policy.decide(later, memory, previous_action=1)
        following = later | {"time": 301}
        rebuilt = policy.decide(following, past=rows[:2].assign(action=1))
        batch = policy.action_probabilities(rows.assign(action=1))
    assert rebuilt == policy.decide(following, bridged.memory, previous_action=1)
    assert batch.loc[1, 300].to_dict() == bridged.probabilities
    assert batch[2:].equals(policy.action_probabilities(rows[2:].assign(action=1)))
    monkeypatch.setattr(type(policy), "_every_step", True)
    exact = policy.decide(later, memory, previous_action=1)
    np.testing.assert_allclose(*(x.memory["arrays"]["0.state"] for x in (bridged, exact)))


@quiet
def test_a_rule_is_asked_a_bounded_number_of_times_and_your_policy_at_every_step(linear):
    class Counter(causalrl.Policy):
        schema = linear.data.schema

        def step(self, now, previous_action, memory):
            return 0, {"count": np.ones(1) + (memory["count"] if memory else 0)}

    asked = []
    rule = causalrl.Rule(lambda now: asked.append(1) or 0, data=linear.data)
    rule.decide(FIRST | {"time": 9999}, rule.decide(FIRST).memory, previous_action=0)
    assert len(asked) == 2 + 256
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
