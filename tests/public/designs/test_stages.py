"""Trials in stages: the wide layout, variables that are absent, and a rule for each stage."""

import json

import numpy as np
import pandas as pd
import pytest
from cohorts import always, chances, coins, fitted, holds, load, reloaded, table, value_of
from sklearn.linear_model import LinearRegression

import causalrl
from causalrl.cli import main

WIDE = {"sensitive": "sex", "states": ["x", "z"], "action": "a", "reward": "y", "layout": "wide"}


def trial(people=700, seed=0):
    """The best rule gives a1 where x1 > 0 and a2 where z2 < 0, and is worth 5 + 2 / √(2π)."""
    rng = np.random.default_rng(seed)
    (a1, a2), (x1, e, z2, u) = rng.integers(2, size=(2, people)), rng.normal(size=(4, people))
    y = 5 + a1 * x1 - a2 * z2 + 0.5 * e + 0.3 * u
    columns = {"x1": x1, "a1": a1, "x2": 0.5 * x1 + e, "z2": z2, "a2": a2, "y": y}
    return pd.DataFrame({"sex": np.resize(["f", "m"], people), **columns})


@pytest.fixture(scope="module")
def learnt():
    data = causalrl.Trajectories.from_frame(trial(), **WIDE)
    posterior = fitted(data)
    return data, posterior, causalrl.fqi(data, posterior, gamma=1)


def test_a_wide_table_becomes_stages_with_nothing_missing(learnt):
    data, frame = learnt[0], trial()
    assert data.schema.horizon == 2 and not data.summary().filter(like="missing").any(axis=None)
    np.testing.assert_array_equal(data.values["x"], frame[["x1", "x2"]])
    np.testing.assert_array_equal(data.rewards, np.c_[np.zeros(700), frame.y])
    assert data.to_frame().stage.tolist()[:2] == [1, 2]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_a_wide_file_as_people_save_it(suffix, tmp_path):
    frame, path = trial(40).round(3), tmp_path / f"trial{suffix}"
    odd = frame.rename(columns={"x1": "X_1", "x2": "x.2", "a2": "A 2"}).iloc[:, ::-1]
    odd["stage"] = "IV"
    causalrl.data.write_table(odd, path)
    expected = causalrl.Trajectories.from_frame(frame, **WIDE)
    assert causalrl.read(path, **WIDE).digest == expected.digest


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.rename(columns={"x1": "x0"}), "no action at stage 0, beside 'x0'"),
        (lambda x: x.assign(x_1=0), "both 'x' at stage 1"),
        (lambda x: x.drop(columns="z2"), "no columns 'z1', 'z2'"),
        (lambda x: x.assign(a2=x.a2.where(x.x2 > 0)), "such as 'stay'"),
    ],
)
def test_a_wide_table_that_is_unclear_is_refused(change, message):
    with pytest.raises(causalrl.DataError, match=message):
        causalrl.Trajectories.from_frame(change(trial(60)), **WIDE)


def test_each_stage_gets_its_own_rule_and_the_value_is_right(learnt, tmp_path):
    (data, posterior, policy), new = learnt, trial(400, 1)
    first, second = chances(reloaded(policy, tmp_path), new, 1).reshape(-1, 2).T
    assert (first == (new.x1 > 0)).mean() > 0.92 and (second == (new.z2 < 0)).mean() > 0.92
    result = causalrl.audit(policy, reloaded(posterior, tmp_path), data, gamma=1, effort=0.2)
    best = 5 + 2 / np.sqrt(2 * np.pi)
    assert holds(result.value, best) and result.value.mean == pytest.approx(best, abs=0.1)
    assert result.values["mean"].tolist()[1:] == pytest.approx([best, best, 5], abs=0.15)
    assert all(check.passed for check in result.checks)


@pytest.mark.parametrize("times", [["week 0", "week 1"], pd.date_range("2020", periods=2)])
def test_a_table_of_visits_is_not_read_as_a_wide_one(learnt, times):
    visits = learnt[0].to_frame()
    visits["stage"] = visits.stage.map(dict(zip([1, 2], times, strict=True)))
    with pytest.raises(causalrl.DataError, match="Leave out layout='wide'"):
        causalrl.Trajectories.from_frame(visits, id="id", time="stage", **WIDE)


def test_a_staged_policy_is_served_and_knows_when_it_is_done(learnt):
    policy = learnt[2]
    first = policy.decide({"stage": 1, "sex": "f", "x": 1.0})
    memory, row = json.loads(json.dumps(first.memory)), {"sex": "f", "x": 0.0, "z": 1.0}
    second = policy.decide(row | {"stage": 2}, memory, previous_action=first.action)
    assert (first.action, second.action) == (1, 0)
    with pytest.raises(causalrl.DataError, match="learnt for 2 decisions"):
        policy.decide(row | {"stage": 3}, second.memory, previous_action=0)
    with pytest.warns(causalrl.CausalRLWarning, match="'z' has values at a stage where nobody"):
        assert policy.decide(row | {"stage": 1, "x": 1.0}).action == 1


def test_simulation_keeps_to_the_stages(learnt):
    data, posterior, _ = learnt
    simulated = posterior.simulate(50)
    assert np.isnan(simulated.values["z"][:, 0]).all() and not simulated.rewards[:, 0].any()
    assert np.isnan(posterior.counterfactuals(data, draws=2).z.sel(time=1)).all()
    with pytest.warns(causalrl.CausalRLWarning, match="The study ends after 2 decisions"):
        assert holds(value_of(always(0), posterior, data, horizon=9, gamma=1), 5)
    with pytest.warns(causalrl.CausalRLWarning, match="does not exist within 1 decisions"):
        causalrl.fqi(data, posterior, horizon=1)


def test_a_reward_that_only_starts_late_goes_on():
    _, group, action, x, luck = coins(200, 7)
    frame = table(group, state=x, action=action, reward=(1 + 0.1 * luck) * (np.arange(7) > 1))
    data = load(frame)
    assert holds(value_of(always(0), fitted(data), data, horizon=12, gamma=1), 10)


@pytest.mark.parametrize("q", [None, LinearRegression(), causalrl.Neural()])
def test_an_effect_whose_sign_changes_between_stages(q):
    _, group, action, x, luck = coins(600, 2)
    frame = table(group, state=x, action=action, reward=action * x * [1, -1] + 0.3 * luck)
    data = load(frame)
    right = (x * [1, -1] > 0).ravel()
    for policy in causalrl.baselines(data, q=q)["unaware"], causalrl.fqi(data, fitted(data), q=q):
        assert (chances(policy, frame, 1) == right).mean() > 0.9


def test_the_model_finds_effects_by_stage_that_nobody_declared():
    _, group, action, x, luck = coins(700, 4)
    reward = action * x * [1, -1, -1, 1] + 0.3 * luck
    data = load(table(group, state=x, action=action, reward=reward))
    rule = causalrl.Rule(lambda now: ((now.state > 0) == now.time.isin([0, 3])).astype(int))
    assert holds(value_of(rule, fitted(data), data, gamma=1), 4 / np.sqrt(2 * np.pi))


@pytest.mark.parametrize(("horizon", "invests"), [(None, 5), (3, 2), (1, 0)])
def test_backward_induction_stops_investing_at_the_horizon(horizon, invests):
    _, group, action, noise, luck = coins(400, 6)
    x = 2 * np.pad(action, ((0, 0), (1, 0)))[:, :-1] + 0.3 * noise
    frame = table(group, state=x, action=action, reward=x - action + 0.3 * luck)
    data, frame = load(frame), frame[frame.time < (horizon or 6)]
    policy = causalrl.fqi(data, fitted(data), gamma=1, horizon=horizon)
    assert (chances(policy, frame, 1) == (frame.time < invests)).mean() > 0.99


def test_a_state_that_exists_only_at_entry_is_remembered():
    rng, group, action, x, luck = coins(600, 5)
    entry = rng.normal(size=(600, 1))
    frame = table(group, state=x, entry=entry, action=action, reward=action * entry + 0.3 * luck)
    with pytest.warns(causalrl.CausalRLWarning, match="Nobody has 'entry' at the stages 1, 2"):
        data = load(frame, states=["state", "entry"])
    treated = chances(causalrl.fqi(data, fitted(data)), frame, 1).reshape(600, 5)
    assert (treated == (entry > 0)).mean() > 0.92


def test_stages_can_be_given_or_denied():
    _, group, action, x, luck = coins(60, 4)
    frame = table(
        group, state=x, late=np.where(np.arange(4), luck, np.nan), action=action, reward=luck
    )
    roles = {"states": ["state", "late"]}
    given, denied = (load(frame, **roles, stages={"late": x}) for x in ([1, 2, 3], "all"))
    assert given.summary()["missing late"].max() == 0
    assert denied.summary()["missing late"].max() == 0.25 and denied.schema.horizon is None
    with pytest.raises(causalrl.DataError, match="outside its stages, for person 0 at time 3"):
        load(frame, **roles, stages={"late": [1, 2]})
    with pytest.raises(causalrl.DataError, match="stages= maps any of"):
        load(frame, **roles, stages={"group": [1]})


@pytest.mark.long
def test_a_wide_trial_from_the_command_line(tmp_path, capsys):
    trial(300).to_csv(path := tmp_path / "trial.csv", index=False)
    columns = "--layout wide --sensitive sex --states x z --action a --reward y"
    options = f"{columns} --gamma 1 --effort 0.05 --draws 40 --quiet --json --out {tmp_path}"
    assert main(["audit", str(path), *options.split(), "--allowed", "1=x > -9"]) == 0
    found = json.loads(capsys.readouterr().out)["policies"]
    assert found["fair"]["value"]["mean"] - found["random"]["value"]["mean"] > 0.6
    assert main(["decide", str(tmp_path / "fair.policy"), str(path)]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 601
