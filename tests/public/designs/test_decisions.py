"""Studies in which not every visit has a decision, and the ways in which their tables come."""

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from cohorts import (
    ROLES,
    always,
    chain,
    coins,
    fitted,
    holds,
    load,
    reloaded,
    table,
    value_of,
)
from scipy import stats

import causalrl
from causalrl import DataError

pytestmark = pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")

WIDE = {"id": None, "time": None, "layout": "wide"}


def course(people=600):
    """Seven visits, with decisions at 1, 2 and 3. Treating lowers the next state by 1."""
    _, group, action, noise, luck = coins(people, 7)
    action = np.where(np.isin(np.arange(7), [1, 2, 3]), action, np.nan)
    noise[:, 1:] -= np.nan_to_num(action[:, :-1])
    return group, action, chain(noise, 0.7), 0.5 * luck


@pytest.fixture(scope="module")
def follow_up():
    """The one outcome is minus the state at the last visit."""
    group, action, x, luck = course()
    reward = np.where(np.arange(7) == 6, luck - x, np.nan)
    data = load(table(group, state=x, action=action, reward=reward))
    return data, fitted(data)


def test_an_outcome_that_is_measured_after_treatment_has_ended(follow_up):
    data, posterior = follow_up
    found = causalrl.audit({k: always(k) for k in (0, 1)}, posterior, data, gamma=1, effort=0.1)
    assert holds(found[1].value - found[0].value, (1 + 0.7 + 0.49) * 0.49)
    assert holds(found[1].off_policy.doubly_robust, found[1].value.mean)
    assert data.summary()["decisions"].sum() == 1800 and data.summary()["missing action"].max() == 0


def test_a_policy_gives_no_action_where_there_is_no_decision(follow_up, tmp_path):
    data, posterior = follow_up
    policy = reloaded(causalrl.fqi(data, posterior, gamma=1), tmp_path)
    treats = policy.action_probabilities(data)[1].to_numpy().reshape(-1, 7)
    assert np.isnan(treats[:, [0, 4, 5, 6]]).all() and treats[:, 1:4].mean() > 0.9
    first = policy.decide(data.to_frame().iloc[0])
    assert first.action is None and not first.probabilities
    assert policy.decide(data.to_frame().iloc[1], first.memory).action is not None
    simulated = posterior.simulate(20, data=data).values["action"]
    assert (~np.isnan(simulated)).any(0).nonzero()[0].tolist() == [1, 2, 3]


def test_visits_with_no_decision_do_not_dilute_unfairness(follow_up):
    data, posterior = follow_up
    result = causalrl.audit(causalrl.Rule(lambda now: now.group), posterior, data, effort=0.05)
    assert [result.unfairness.mean, result.deployed_unfairness.mean] == pytest.approx([1, 1])


def test_a_capacity_binds_only_where_there_is_a_decision(follow_up):
    policy = causalrl.fqi(*follow_up, gamma=1, capacity={1: 0.3})
    assert policy.capacity_constraint.shares[1] == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("lasting", [0, 1])
@pytest.mark.parametrize("layout", ["decision", "wide"])
def test_one_action_on_the_first_row_may_act_once_or_last(lasting, layout):
    _, group, action, x, luck = coins(500, 4)
    action = action[:, :1]
    reward = action * np.array([1, lasting, lasting, lasting]) + 0.3 * luck
    frame, keywords = table(group, state=x, action=action, reward=reward), {}
    if layout == "wide":
        columns = {f"state{k}": x[:, k] for k in range(4)}
        columns |= {f"reward{k}": reward[:, k] for k in range(4)}
        frame, keywords = pd.DataFrame(columns).assign(group=group, action=action), WIDE
    data = load(frame, **keywords)
    assert holds(value_of(always(1), fitted(data), data, gamma=1), 1 + 3 * lasting)


@pytest.fixture(scope="module")
def arms():
    """An arm is kept for six visits, and at each is worth the state at entry."""
    _, group, action, noise, luck = coins(600, 6)
    x = noise[:, :1] + 0.1 * noise + 0.5 * group[:, None] - 0.25
    action = action[:, :1].repeat(6, 1)
    with pytest.warns(causalrl.CausalRLWarning, match="one decision"):
        data = load(table(group, state=x, action=action, reward=action * x + 0.5 * luck))
    return data, fitted(data)


def test_an_arm_that_is_kept_is_one_decision(arms):
    data, posterior = arms
    first_only = causalrl.Rule(lambda now: ((now.state > 0) & (now.time == 0)).astype(int))
    result = causalrl.audit(first_only, posterior, data, gamma=1, effort=0.1)
    assert holds(result.unfairness, 2 * stats.norm.cdf(0.25 / 1.1) - 1)
    assert holds(result.value, 6 * 1.128 * stats.norm.pdf(0))
    known = causalrl.off_policy_value(first_only, data, gamma=1, logging=0.5)
    assert holds(known.doubly_robust, 6 * 1.128 * stats.norm.pdf(0))
    assert load(data.to_frame()).digest == data.digest


def test_a_learnt_policy_picks_an_arm_and_keeps_it(arms):
    data, posterior = arms
    policy = causalrl.fqi(data, posterior, gamma=1)
    treats = policy.action_probabilities(data)[1].to_numpy().reshape(-1, 6)
    fair_state = data.values["state"][:, 0] - 0.5 * data.world + 0.25
    assert (treats[:, 0] == (fair_state > 0)).mean() > 0.9
    np.testing.assert_array_equal(treats[:, 1:], data.values["action"][:, 1:])


def test_an_arm_that_changes_is_not_given_once():
    _, group, action, x, luck = coins(30, 3)
    with pytest.raises(DataError, match="given once, but changes for person"):
        load(table(group, state=x, action=action, reward=luck), stages={"action": "once"})


def test_a_treatment_that_is_started_once_and_kept():
    rng, group, _, x, luck = coins(500, 4)
    action = np.maximum.accumulate(rng.random(x.shape) < 0.3, 1)
    frame = table(group, state=x, action=action, reward=action + 0.3 * luck)
    data = load(frame, allowed={0: "action_prev != 1"})
    at_second = causalrl.Rule(lambda now: (now.time == 1).astype(int))
    assert holds(value_of(at_second, fitted(data), data, gamma=1), 3)


@pytest.mark.parametrize("labels", [("low", "high"), ("low", "mid", "high")])
def test_a_condition_on_the_previous_action(labels):
    rng, group, _, x, luck = coins(500, 4)
    dose = rng.choice(labels, x.shape)
    for t in range(1, 4):
        dose[dose[:, t - 1] == "high", t] = "low"
    frame = table(group, state=x, reward=(dose == "high") + luck).assign(action=dose.ravel())
    data = load(frame, allowed={"high": "action_prev != 'high'"})
    assert holds(value_of(always("high"), fitted(data), data, gamma=1), 2)


def test_a_condition_on_the_time_since_the_last_visit():
    rng, group, action, x, luck = coins(400, 4)
    gaps = rng.choice([1, 3], x.shape)
    action[:, 1:] *= gaps[:, 1:] > 2
    frame = table(group, state=x, action=action, reward=action + 0.3 * luck)
    frame["time"] = (gaps.cumsum(1) + rng.random((400, 1))).ravel()
    data = load(frame, step="irregular", allowed={1: "not elapsed < 2"})
    assert value_of(always(1), fitted(data), data, gamma=1).mean == pytest.approx(2.5, abs=0.25)


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("after", ["blank", "carried", "treated"])
def test_what_follows_an_event_in_a_wide_table(after, declared):
    rng, group, action, x, _ = coins(800, 3)
    event = rng.random(x.shape) < 0.3 - 0.15 * action
    gone = event.cumsum(1) > event
    cells = {
        "state": np.where(gone, np.nan, x),
        "action": np.where(gone & (after != "treated"), np.nan, action),
        "reward": np.where(gone, 1 if after == "carried" else np.nan, event),
    }
    columns = {f"{name}{k + 1}": own[:, k] for name, own in cells.items() for k in range(3)}
    ending = {"reward": None, "terminal": "reward", "endings": {1: 1}} if declared else {}
    data = load(pd.DataFrame(columns).assign(group=group), **WIDE, **ending)
    assert holds(value_of(always(1), fitted(data), data, gamma=1), 1 - 0.85**3)


def test_your_own_mechanism_for_an_event_also_ends_the_process():
    rng, group, action, x, _ = coins(500, 5)
    event = rng.random(x.shape) < 0.25
    frame = table(group, state=x, action=action, reward=event)
    data = load(frame[(event.cumsum(1) == event).ravel()])
    graph = nx.DiGraph([("group", "state"), ("action", "reward")])
    scm = causalrl.SCM(graph, sensitive="group", action="action", reward="reward")

    @scm.mechanism
    def reward(action):
        return dist.Bernoulli(logits=pyro.sample("odds", dist.Normal(0.0, 3.0)) + 0 * action)

    posterior = scm.fit(data)
    assert holds(value_of(always(0), posterior, data, gamma=1), 1 - 0.75**5)
    assert np.nansum(posterior.simulate(300, data=data).rewards, 1).max() == 1


@pytest.mark.parametrize("order", ["x0 a1 x1 a2 x2", "x0 x1 x2 a1 a2", "x0 x1 a1 a2"])
def test_states_numbered_from_0_beside_actions_from_1(order):
    _, group, action, x, luck = coins(200, 3)
    cells = dict(zip(["x0", "x1", "x2", "a1", "a2"], [*x.T, *action.T], strict=False))
    frame = pd.DataFrame(cells)[order.split()].assign(group=group, y=luck[:, 0])
    roles = WIDE | {"states": "x", "action": "a", "reward": "y"}
    data = load(frame, **roles)
    renamed = frame.rename(columns={"x0": "x1", "x1": "x2", "x2": "x3"})
    assert data.digest == load(renamed, **roles).digest
    policy = causalrl.baselines(data)["full"]
    first = policy.action_probabilities(frame[["group", "x0"]])
    pd.testing.assert_frame_equal(first, policy.action_probabilities(frame).loc[first.index])


def test_a_baseline_before_the_first_state_is_not_taken_for_it():
    _, group, action, x, luck = coins(50, 3)
    cells = {"x0": x[:, 0], "x1": x[:, 1], "a1": action[:, 0], "x2": x[:, 2], "a2": action[:, 1]}
    frame = pd.DataFrame(cells).assign(group=group, y=luck[:, 0])
    roles = WIDE | {"states": "x", "action": "a", "reward": "y"}
    with pytest.raises(DataError, match="add an empty column for the action"):
        load(frame, **roles)
    assert load(frame.assign(a0=np.nan), **roles).attended[0].tolist() == [False, True, True]


@pytest.mark.parametrize("suffix", [None, ".csv", ".xlsx", ".parquet"])
def test_enrolment_rows(suffix, tmp_path):
    _, group, action, x, luck = coins(40, 3)
    visits = table(group, state=x.round(3), action=action, reward=luck.round(3))
    visits["age"] = 30 + visits.id
    enrolled = visits.loc[visits.time == 0, ["id", "group", "age"]]
    unseen = pd.DataFrame({"id": [99], "group": [0], "age": [50]})
    frame = pd.concat([enrolled, visits.drop(columns=["group", "age"]), unseen], ignore_index=True)
    with pytest.warns(causalrl.CausalRLWarning, match="Left out 1 people who were enrolled"):
        if suffix:
            frame["time"] = frame.time.map(lambda t: None if pd.isna(t) else f"Week {t:.0f}")
            causalrl.data.write_table(frame, path := tmp_path / f"export{suffix}")
            data = causalrl.read(path, **ROLES, covariates="age")
        else:
            data = load(frame, covariates="age")
    clean = load(visits, covariates="age")
    pd.testing.assert_frame_equal(data.to_frame(), clean.to_frame(), check_dtype=False)


def test_visits_with_names(tmp_path):
    names = ["Baseline", "Mid-course", "End"]
    _, group, action, x, luck = coins(400, 3)
    frame = table(group, state=x, action=action, reward=action + 0.3 * luck)
    frame["time"] = np.take(names, frame.time)
    frame.to_csv(tmp_path / "visits.csv")
    with pytest.raises(DataError, match="list those in order with visits="):
        causalrl.read(tmp_path / "visits.csv", **ROLES)
    data = causalrl.read(tmp_path / "visits.csv", **ROLES, visits=names)
    ordered = load(frame.assign(time=pd.Categorical(frame.time, names, ordered=True)))
    pd.testing.assert_frame_equal(data.to_frame(), ordered.to_frame(), atol=1e-9)
    later = causalrl.Rule(lambda now: (now.time >= "Mid-course").astype(int))
    posterior = reloaded(fitted(data), tmp_path)
    assert holds(value_of(later, posterior, data, gamma=1), 2)
    assert load(posterior.simulate(50, horizon=3).to_frame()).horizon == 3
    policy = reloaded(causalrl.fqi(data, posterior), tmp_path)
    first = policy.decide({"group": 0, "state": 0.1, "time": "baseline"})
    with pytest.raises(DataError, match="'Final', and the visits are 'Baseline'"):
        policy.decide({"group": 0, "state": 0.1, "time": "Final"}, first.memory, previous_action=1)
    assert first.action == 1


def test_an_arm_on_the_enrolment_row():
    _, group, action, x, luck = coins(40, 3)
    visits = table(group, state=x, action=action[:, :1].repeat(3, 1), reward=luck)
    enrolled = visits.loc[visits.time == 0, ["id", "group", "action"]]
    frame = pd.concat([enrolled, visits.drop(columns=["group", "action"])], ignore_index=True)
    pd.testing.assert_frame_equal(
        load(frame).to_frame(), load(visits).to_frame(), check_dtype=False
    )


def test_outcomes_numbered_from_1_beside_actions_from_0():
    _, group, action, x, luck = coins(60, 2)
    cells = {"x0": x[:, 0], "a0": action[:, 0], "y1": luck[:, 0]}
    cells |= {"x1": x[:, 1], "a1": action[:, 1], "y2": luck[:, 1]}
    data = load(pd.DataFrame(cells).assign(group=group), **WIDE, states="x", action="a", reward="y")
    np.testing.assert_array_equal(data.rewards, luck)
