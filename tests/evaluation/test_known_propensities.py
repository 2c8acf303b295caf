"""Off-policy value from a trial's known probabilities."""

import numpy as np
import pandas as pd
import pytest
from cohorts import ROLES, holds, load, small_problem, small_value

import causalrl
from causalrl.evaluation.off_policy.propensities import known_propensities

pytestmark = pytest.mark.filterwarnings("error:logging does not fit")
BEST, KEYED = causalrl.Rule(lambda now: 1 - now.state), ["id", "time", "p"]


def trial(people):
    frame = small_problem(people, seed=0, treated=(0.25, 0.6), horizon=3)
    frame["treated"] = np.where(frame.state == 1, 0.6, 0.25)
    frame["p"] = frame.action * frame.treated + (1 - frame.action) * (1 - frame.treated)
    return frame.sample(frac=1, random_state=0)


FRAME = trial(200)
CHANCES = FRAME.pivot(index="id", columns="time", values="p").to_numpy()[:, :3]


def test_known_probabilities_give_the_true_value():
    frame, truth = trial(5000), small_value([1, 0], 3)
    design = causalrl.Rule(lambda now: np.where(now[["state"]] == 1, [0.4, 0.6], [0.75, 0.25]))
    keyed, ruled = (
        causalrl.off_policy_value(BEST, load(frame), outcome="constant", logging=x)
        for x in (frame[KEYED], design)
    )
    assert abs(keyed.fqe.mean - truth) > 0.3
    assert holds(keyed.doubly_robust, truth) and keyed.doubly_robust.draws.std() < 0.1
    np.testing.assert_allclose(keyed.doubly_robust.draws, ruled.doubly_robust.draws)

    # As a state, p gives the action away, and so must not reach the Q function.
    named = causalrl.off_policy_value(BEST, load(frame, states=["state", "p"]), logging="p")
    apart = causalrl.off_policy_value(BEST, load(frame), logging=frame[KEYED])
    unnamed = causalrl.off_policy_value(BEST, load(frame), logging="p")
    assert unnamed.doubly_robust.mean == apart.doubly_robust.mean
    for estimate in ("fqe", "doubly_robust"):
        found = getattr(named, estimate).mean
        assert found == pytest.approx(truth, abs=0.06)
        assert found == pytest.approx(getattr(apart, estimate).mean, abs=0.005)


@pytest.mark.filterwarnings("ignore:With no time column", "ignore:Left out")
@pytest.mark.parametrize("suffix", [None, ".csv", ".parquet"])
@pytest.mark.parametrize("layout", ["long", "counted", "wide", "one row"])
def test_a_column_with_no_role_is_found_by_name(tmp_path, layout, suffix):
    frame, roles, expected = FRAME, dict(ROLES), CHANCES
    if layout == "counted":
        frame, roles["time"] = FRAME.sort_values("time").drop(columns="time"), None
    elif layout != "long":
        frame = FRAME[FRAME.time < 3].pivot(index=["id", "group"], columns="time")
        names = [f"{name}{k + 1 if k or layout == 'wide' else ''}" for name, k in frame]
        frame = frame.set_axis(names, axis=1).reset_index().assign(w=lambda x: x.id % 7)
        roles |= {"id": None, "time": None, "weights": "w"} | (
            {"layout": "wide"} if layout == "wide" else {}
        )
        expected = CHANCES[frame.w > 0, : 3 if layout == "wide" else 1]
    if suffix:
        causalrl.data.write_table(frame, path := tmp_path / f"trial{suffix}")
    data = (
        causalrl.read(path, **roles) if suffix else causalrl.Trajectories.from_frame(frame, **roles)
    )
    found = known_propensities("p", data.take(slice(None, None, -1)))
    np.testing.assert_allclose(found[::-1, :3], expected)
    if suffix:
        causalrl.data.write_table(frame[:20], path)
        with pytest.raises(causalrl.DataError, match="has changed or moved"):
            known_propensities("p", data)


def forms():
    yield "table", load(FRAME), FRAME[KEYED]
    yield "series", load(FRAME), FRAME.set_index(["time", "id"])["p"]
    yield "array", load(FRAME), CHANCES
    dated = FRAME.assign(time=pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * FRAME.time, "D"))
    yield "dates", load(dated), dated[KEYED]
    uneven = FRAME.assign(time=FRAME.time + np.random.default_rng(0).random(len(FRAME)) / 5)
    yield "irregular", load(uneven, step="irregular"), uneven[KEYED]
    yield "windows", load(uneven, step=1, window="nearest"), uneven[KEYED]
    after = FRAME.sort_values(["id", "time"])
    after[["action", "reward", "p"]] = after.groupby("id")[["action", "reward", "p"]].shift()
    yield "outcome", load(after, layout="outcome"), after[KEYED]
    yield "outcome column", load(after, layout="outcome", states=["state", "p"]), "p"
    wide = FRAME[FRAME.time < 3].pivot(index=["id", "group"], columns="time")
    wide = wide.set_axis([f"{name}{k + 1}" for name, k in wide], axis=1).reset_index()
    yield "wide", load(wide, time=None, layout="wide"), wide[["id", "p3", "p1", "p2"]]
    yield "wide, no id", load(wide, id=None, time=None, layout="wide"), "p"


def test_each_probability_is_laid_beside_its_action():
    for name, data, logging in forms():
        np.testing.assert_array_equal(known_propensities(logging, data)[:, :3], CHANCES, name)
        if name != "array":
            some = known_propensities(logging, data.take([7, 2]))
            np.testing.assert_array_equal(some[:, :3], CHANCES[[7, 2]], name)


def test_one_decision_and_one_number():
    first = FRAME[FRAME.time == 0]
    plain, named = load(first, id=None, time=None), load(first, covariates="p")
    with pytest.raises(causalrl.DataError, match=r"cannot be matched.*name of its column"):
        known_propensities(first["p"].sort_values(), plain)
    for logging in "p", first["p"].to_numpy():
        np.testing.assert_array_equal(known_propensities(logging, plain)[:, 0], first["p"])
    for logging in "p", first.set_index("id")["p"]:
        np.testing.assert_array_equal(known_propensities(logging, named)[:, 0], CHANCES[:, 0])
    even = load(small_problem(300, seed=0, horizon=2))
    number, rule = (
        causalrl.off_policy_value(BEST, even, logging=x).doubly_robust.mean
        for x in (0.5, causalrl.Rule(lambda now: np.full((len(now), 2), 0.5)))
    )
    assert number == rule


@pytest.mark.parametrize(
    ("logging", "message"),
    [
        ("q", r"logging=frame\[\['id', 'time', 'q'\]\]"),
        ("reward", "no column 'reward' of probabilities"),
        (FRAME["p"], "cannot be matched"),
        (FRAME["p"].to_numpy(), r"shape \(200, 3\)"),
        (FRAME, "has one column"),
        (FRAME[["id", "p"]], "different probabilities"),
        (FRAME[KEYED].query("id != 4"), "missing for person 4 at time 0"),
        (FRAME[KEYED].assign(time=FRAME.time + 1), "missing for person 0 at time 0"),
        (FRAME[KEYED].astype({"id": str}), "Write them alike"),
        (FRAME[KEYED].assign(p="half"), "half"),
        (0, "above 0 and at most 1"),
        (50, "logging is 50"),
        (["a"], "must hold numbers"),
        (True, "It is a bool"),
        ({"a": 0.5}, "It is a dict"),
        (lambda now: 1, "causalrl.Rule"),
    ],
)
def test_unusable_probabilities_are_refused(logging, message):
    with pytest.raises(causalrl.CausalRLError, match=message):
        causalrl.off_policy_value(BEST, load(FRAME), logging=logging)


def test_the_chance_of_treatment_is_not_taken_for_that_of_the_recorded_action():
    frame = trial(1000)
    kept = frame.assign(action=frame.id % 2)
    for table, logging in (frame, frame[["id", "time", "treated"]]), (frame, 0.7), (kept, 0.5):
        with pytest.raises(causalrl.DataError, match="1 - p for the untreated"):
            known_propensities(logging, load(table, stages={"action": "all"}))
