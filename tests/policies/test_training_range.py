"""Values and columns that a policy never saw, and what it may keep of those that it did."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cohorts import above, chain, coins, fitted, load, reloaded, table

import causalrl
from causalrl import CausalRLError, DataError
from causalrl.policies.serving.training_range import TrainingRange

FIRST = {"id": 1, "time": 0, "group": 0, "state": 0.5}


@pytest.mark.parametrize("value", [-999, -99, 99, 60, 1e9])
def test_a_code_or_a_far_value_is_refused_until_it_is_blank_or_real(linear, tmp_path, value):
    tree = causalrl.decision_tree(linear.policy, linear.data)
    learnt = [linear.policy, tree, causalrl.baselines(linear.data)["unaware"]]
    rule = causalrl.Rule(lambda now: now.state > 0, data=linear.data)
    rows = linear.frame[:22].copy()
    rows.loc[14, "state"] = value
    for policy in rule, *(reloaded(one, tmp_path) for one in learnt):
        with pytest.raises(DataError, match=r"'state' is .* for person 1 at time 3, far outside"):
            policy.action_probabilities(rows)
        with pytest.raises(DataError, match=r"leave it blank.*real='state'"):
            policy.decide(FIRST | {"state": value}, real={"state": [5]})
        high = policy.decide(FIRST | {"state": np.sign(value) * 4}).action
        for real in "state", ["state"], {"state": value}, {"state": [5, value]}:
            assert policy.decide(FIRST | {"state": value}, real=real).action == high
            assert len(policy.action_probabilities(rows, real=real)) == 22
    with pytest.raises(DataError, match="far outside"):
        linear.policy.step(pd.DataFrame([FIRST | {"state": value}]), None, None)
    linear.policy.step(pd.DataFrame([FIRST | {"state": value}]), None, None, real="state")


def test_left_blank_a_code_gets_the_decision_that_the_past_predicts(linear):
    policy = linear.policy
    memory = policy.decide(FIRST | {"state": 3.0}).memory
    with pytest.raises(DataError, match="-999"):
        policy.decide(FIRST | {"time": 1, "state": -999}, memory, previous_action=1)
    assert policy.decide(FIRST | {"time": 1, "state": None}, memory, previous_action=1).action == 1
    with pytest.raises(CausalRLError, match="real= names 'stat'"):
        policy.decide(FIRST, real="stat")


def test_old_files_and_policies_with_no_training_data_refuse_a_code(linear):
    class UserEncoder(causalrl.Policy):
        schema = linear.data.schema

        def step(self, now, previous_action, memory):
            return now.state > 0, None

    old = causalrl.load(Path(__file__).parents[1] / "version1" / "budget.policy")
    for policy, group in (old, "a"), (UserEncoder(), 0):
        with pytest.raises(DataError, match="'state' is -999"):
            policy.decide(FIRST | {"group": group, "state": -999})


SHAPES = {
    "normal": lambda rng, size: chain(rng.normal(size=size)),
    "heavy": lambda rng, size: rng.standard_t(3, size),
    "costs": lambda rng, size: (rng.random(size) < 0.3) * rng.lognormal(6, 1.5, size).round(),
    "counts": lambda rng, size: rng.poisson(rng.lognormal(1, 1, size)),
    "score": lambda rng, size: rng.integers(11, size=size),
}


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
@pytest.mark.parametrize("shape", SHAPES)
def test_many_new_people_like_the_training_ones_are_served(linear, shape):
    def cohort(people):
        rng, group, action, *_ = coins(people, 11, seed=people)
        return table(group, state=SHAPES[shape](rng, action.shape), action=action)

    state = cohort(400).state.to_numpy().reshape(400, 11)
    data = replace(linear.data, values={**linear.data.values, "state": state})
    rule = causalrl.Rule(lambda now: 0, data=data)
    assert len(rule.action_probabilities(cohort(5_000))) == 55_000
    for slip in -999, 1e9:
        with pytest.raises(DataError, match="far outside"):
            rule.decide(FIRST | {"state": slip})


def test_four_peoples_outliers_are_served_and_leave_no_trace_of_their_size(linear):
    def with_outliers(size):
        state = linear.data.values["state"].copy()
        state[:4] = size
        start = np.r_[np.full(4, size), np.zeros(396)]
        return replace(linear.data, values={**linear.data.values, "state": state}, start=start)

    data = with_outliers(1234.0)
    assert TrainingRange.of(data) == TrainingRange.of(with_outliers(8765.0))
    assert max(TrainingRange.of(data).ranges["state"]) < 10
    assert len(causalrl.Rule(lambda now: 0, data=data).action_probabilities(data)) == 4_400


def test_a_calendars_first_and_last_entrants_leave_no_trace(linear):
    starts = np.random.default_rng(0).integers(100, 200, 400)

    def familiar(early, late):
        return TrainingRange.of(replace(linear.data, start=np.r_[early, late, starts[2:]]))

    assert familiar(3, 950) == familiar(41, 420)


def test_audits_and_training_are_not_refused_their_made_up_worlds(linear):
    narrow = replace(linear.data, values={**linear.data.values, "state": np.zeros((400, 11))})
    inner = replace(linear.policy, _training_range=TrainingRange.of(narrow))

    class Wrapper(causalrl.Policy, causalrl.Preprocessor):
        def step(self, now, previous_action, memory):
            return inner.step(now, previous_action, memory)

    with pytest.raises(DataError, match="far outside"):
        inner.action_probabilities(linear.frame)
    both = {"itself": inner, "wrapped": Wrapper()}
    found = causalrl.audit(both, linear.posterior, linear.data.take(slice(60)), effort=0.02)
    assert found["wrapped"].unfairness.mean == pytest.approx(found["itself"].unfairness.mean)
    causalrl.fqi(linear.data, preprocessor=Wrapper(), gamma=0)


def test_a_yes_or_no_state_takes_no_third_value():
    _, group, action, noise, luck = coins(200, 3)
    data = load(table(group, state=noise > 0, action=action, reward=action * noise + luck))
    policy = causalrl.fqi(data, fitted(data))
    with pytest.raises(DataError, match=r"'state' is 2.0 .* binary family.*real='state'"):
        policy.decide(FIRST | {"state": 2})
    assert policy.decide(FIRST | {"state": 2}, real="state").action == 1


def test_an_audit_refuses_data_that_the_fitted_family_cannot_hold():
    _, group, action, noise, luck = coins(300, 3)
    state = noise + 0.5 * group[:, None]
    high, low = (load(table(group, state=state + x, action=action, reward=luck)) for x in (5, 0))
    with pytest.raises(DataError, match=r"positive family.*families={'state': 'real'}"):
        causalrl.audit(above(0), fitted(high), low, effort=0.1)
    result = causalrl.audit(above(0), fitted(low, families={"state": "real"}), low, effort=0.1)
    assert result.unfairness.mean == pytest.approx(0.19, abs=0.05)


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
def test_groups_that_share_no_action_give_a_policy_only_on_the_models_word():
    _, group, action, noise, luck = coins(200, 3)
    data = load(table(group, state=noise, action=0 * action + group[:, None], reward=luck))
    with pytest.raises(DataError, match=r"No action was given to every group.*guard=False"):
        causalrl.fqi(data, fitted(data))
    assert causalrl.fqi(data, fitted(data), guard=False).decide(FIRST).action in (0, 1)
    assert len(causalrl.baselines(data, guard=False)) == 3


READS = {
    "attribute": lambda now: now.bmi,
    "item": lambda now: now["bmi"],
    "list": lambda now: now[["state", "bmi"]].sum(axis=1),
    "only": lambda now: now[["bmi"]].sum(axis=1),
    "loc": lambda now: now.loc[:, "bmi"],
    "eval": lambda now: now.eval("bmi + 1"),
    "row": lambda now: now.apply(lambda row: row.bmi, axis=1),
    "row item": lambda now: now.apply(lambda row: row["bmi"], axis=1),
    "tuples": lambda now: np.array([row.bmi for row in now.itertuples()]),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_column_with_no_role_is_named_with_its_fix(linear, read):
    frame = linear.frame[:220].assign(bmi=lambda rows: rows.id)
    with pytest.raises(CausalRLError, match=r"policy reads 'bmi', but.*covariates="):
        causalrl.Rule(lambda now: read(now) > 9, data=linear.data).action_probabilities(frame)
    rule = causalrl.Rule(lambda now: read(now) > 9, data=load(frame, covariates="bmi"))
    assert np.array_equal(rule.action_probabilities(frame)[1], read(frame) > 9)


def test_audits_preprocessors_and_scores_name_it_too(linear):
    class Features(causalrl.Preprocessor):
        def step(self, now, previous_action, memory):
            return now[["bmi"]], None

    fit = linear.posterior, linear.data
    with pytest.raises(CausalRLError, match=r"policy reads 'action'.*previous_action"):
        causalrl.audit(causalrl.Rule(lambda now: now.action), *fit)
    with pytest.raises(CausalRLError, match="preprocessor reads 'bmi'"):
        causalrl.fqi(linear.data, preprocessor=Features())
    with pytest.raises(CausalRLError, match="score reads 'bmi'"):
        causalrl.audit_score(lambda now: now.bmi, *fit)


@pytest.mark.parametrize(
    "slip",
    [
        lambda now: now.apply(lambda row: {}["cut"], axis=1),
        lambda now: pd.DataFrame({"low": [1]})["high"],
        lambda now: now.state.no_such_method(),
    ],
)
def test_a_rules_other_errors_are_left_as_they_are(linear, slip):
    with pytest.raises((KeyError, AttributeError)):
        causalrl.Rule(slip, data=linear.data).decide(FIRST)
