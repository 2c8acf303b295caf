"""From a DataFrame to Trajectories: alignment, follow-up, times, and each refusal."""

import json

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from causalrl.data import Column, Trajectories, histories, limits, read
from causalrl.errors import CausalRLWarning, DataError
from causalrl.storage.fields import schema_from_dict, schema_to_dict

pytestmark = pytest.mark.filterwarnings("error")

ROLES = {
    "id": "id",
    "time": "week",
    "sensitive": "group",
    "states": "pain",
    "action": "dose",
    "reward": "relief",
}


def cohort(people=8, steps=4):
    person, week = np.divmod(np.arange(people * steps), steps)
    last = week == steps - 1
    return pd.DataFrame(
        {
            "id": person,
            "week": week,
            "group": np.array(["a", "b"])[person % 2],
            "pain": person + week / 10,
            "relief": np.where(last, nan, 10.0 * person + week),
            "dose": np.where(last, None, np.array(["low", "high"])[(week + person // 2) % 2]),
        }
    )


def build(frame, **changes):
    return Trajectories.from_frame(frame, **ROLES | changes)


def edited(column, rows, value, frame=None):
    frame = (cohort() if frame is None else frame).copy()
    frame[column] = frame[column].astype(object)
    frame.loc[rows, column] = value
    return frame


def outcome_layout(frame):
    events = frame.columns.intersection(["dose", "relief", "died"])
    return frame.assign(**frame.groupby("id")[list(events)].shift())


def test_both_layouts_give_decision_alignment():
    for data in build(cohort()), build(outcome_layout(cohort()), layout="outcome"):
        assert data.schema.actions == ("high", "low")
        assert_array_equal(data.values["pain"][1], [1.0, 1.1, 1.2, 1.3])
        assert_array_equal(data.values["dose"][1], [1, 0, 1, nan])
        assert_array_equal(data.rewards[1], [10, 11, 12, nan])
        assert_array_equal(data.acted[1], [True, True, True, False])
        assert (len(data), data.steps, data.horizon) == (8, 4, 3)


def test_outcome_layout_ignores_first_rows_and_takes_a_state_as_reward():
    frame = outcome_layout(cohort()).fillna({"dose": "baseline"})
    data = build(frame, layout="outcome", reward="pain")
    assert data.schema.actions == ("high", "low")
    assert_array_equal(data.rewards[1], [1.1, 1.2, 1.3, nan])
    assert_array_equal(data.to_frame("decision")["pain_next"][4:8], data.rewards[1])


def test_late_entry_skipped_visits_and_dropout():
    data = build(cohort().drop([0, 5, 10, 11]))
    assert_array_equal(data.start[:3], [1, 0, 0])
    assert_array_equal(data.lengths[:3], [3, 4, 2])
    assert_array_equal(data.values["pain"][1], [1.0, nan, 1.2, 1.3])
    assert_array_equal(data.acted[:3], [[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 0, 0]])
    assert_array_equal(data.times[0], [1, 2, 3, 4])
    assert data.to_frame("outcome").query("id == 2")["relief"].tolist()[1:] == [20, 21]


def test_a_reward_on_a_visit_with_no_decision_is_refused_until_it_is_explained():
    frame = edited("relief", 3, 7.0)
    with pytest.raises(DataError, match=r"person 0 at week 3.*stages=\{'dose': \[0, 1, 2\]\}"):
        build(frame)
    data = build(frame, stages={"dose": [0, 1, 2]})
    assert data.rewards[0, 3] == 7 and not data.attended[0, 3]


@pytest.mark.parametrize(("no", "yes"), [(0, 1), (False, True), ("No", "yes"), (None, 1)])
def test_terminal_spellings(no, yes):
    frame = edited("died", [2, 5], yes, cohort().assign(died=no)).drop([6, 7])
    data = build(frame, terminal="died")
    assert_array_equal(data.values["died"][:2, :2], [[0, 0], [0, 1]])
    assert_array_equal(data.decisions[:2].sum(1), [3, 2])
    assert data.summary()["terminated"].tolist() == [1, 1]
    again = build(data.to_frame("outcome"), terminal="died", layout="outcome")
    assert_array_equal(again.decisions, data.decisions)


def test_a_placeholder_on_first_rows_is_ignored_in_a_column_that_marks_only_endings():
    frame = outcome_layout(edited("died", [2], "yes", cohort().assign(died=None)))
    frame.loc[frame["week"] == 0, "died"] = "baseline"
    data = build(frame, terminal="died", layout="outcome")
    assert_array_equal(data.values["died"][0], [0, 0, 1, nan])


def test_the_order_of_rows_is_checked_beside_a_labelled_code_that_was_declared(tmp_path):
    frame = cohort(40).assign(pain=lambda f: f["id"] % 3 + f["week"]).iloc[::-1]
    labels = {"pain": {1: "Refused"}}
    pyreadstat.write_sav(frame, path := tmp_path / "visits.sav", variable_value_labels=labels)
    with pytest.raises(DataError, match="column 'week' shows those of person"):
        read(path, **ROLES | {"time": None}, missing={"pain": [1]})


def test_a_death_with_no_recorded_action_is_not_a_dropout():
    frame = edited("died", [2, 5], 1, cohort().assign(died=0)).drop([6, 7])
    assert build(edited("dose", 5, None, frame), terminal="died").acted[1, 1]


def test_one_step_data():
    frame = cohort().dropna()[["group", "pain", "relief"]]
    roles = {"sensitive": "group", "states": "pain", "reward": "relief"}
    data = Trajectories.from_frame(frame, **roles)
    assert (len(data), data.horizon, data.acted.any()) == (24, 1, False)
    assert_array_equal(data.rewards[:, 0], frame["relief"])
    assert list(data.to_frame()) == list(frame)
    assert Trajectories.from_frame(frame[::-1], **roles).digest == data.digest


def test_worlds_types_and_json():
    frame = cohort(24).assign(
        sex=lambda f: f["id"] // 2 % 2,
        awake=lambda f: f["week"] > 1,
        age=lambda f: f["id"] + 30,
        stage=lambda f: pd.cut(f["pain"], [-1, 9, 99], labels=["mild", "bad"]),
    )
    data = build(frame, sensitive=["group", "sex"], states=["awake", "stage"], covariates="age")
    schema = data.schema
    assert schema.world_names == ("a, 0", "a, 1", "b, 0", "b, 1")
    assert_array_equal(schema.world_codes[data.world[:3]], [[0, 0], [1, 0], [0, 1]])
    assert schema.columns["stage"] == Column("stage", ("mild", "bad"), ordered=True)
    again = schema_from_dict(json.loads(json.dumps(schema_to_dict(schema))))
    assert again == schema
    assert again.columns["awake"].levels[0] is False
    with pytest.raises(ValueError, match="read-only"):
        data.values["age"][0] = 1


def test_numeric_labels_match_by_value():
    column = Column("dose", (0, 10))
    assert_array_equal(column.encode(pd.Series([10.0, None, "0", pd.NA])), [1, nan, 0, nan])
    assert column.encode_one(np.float32(10)) == 1
    assert column.decode([[1, nan]]).tolist() == [[10, None]]


@pytest.mark.parametrize("frequency", ["D", "W", "2W", "MS", "ME", "QE", "YS", "YE", "6h"])
@pytest.mark.parametrize("zone", [None, "Europe/London"])
def test_dates_are_even_steps(frequency, zone):
    dates = pd.date_range("2024-03-30", periods=5, freq=frequency)
    frame = cohort().assign(week=lambda f: dates[f["week"] + f["id"] % 2])
    data = build(frame.assign(week=frame["week"].dt.tz_localize(zone)))
    np.testing.assert_allclose(data.start[:2], [-1, 0])  # Only four came on the first date.
    assert data.present.all()
    assert data.to_frame()["week"].tolist() == frame["week"].tolist()
    assert data.schema.clock.read_one(str(dates[3])) == pytest.approx(2)


def test_monthly_visits_on_each_persons_own_day():
    frame = cohort()
    frame["week"] = [
        pd.Timestamp(2023, 1, 31 - 3 * id) + pd.DateOffset(months=week)
        for id, week in zip(frame["id"], frame["week"], strict=True)
    ]
    data = build(frame)
    assert data.present.all()
    assert data.to_frame()["week"].tolist() == frame["week"].tolist()


@pytest.mark.parametrize("step", [0.1, 1 / 12, 7])
def test_even_numeric_steps(step):
    data = build(cohort().assign(week=lambda f: 2000 + f["week"] * step))
    assert data.schema.clock.step == pytest.approx(step)
    assert data.present.all()


def test_step_turns_uneven_visits_into_missed_ones():
    frame = cohort().assign(week=lambda f: np.array([0, 1, 3, 7])[f["week"]])
    with pytest.raises(DataError, match=r'irregular.*step="irregular".*window="nearest"'):
        build(frame)
    with pytest.raises(DataError, match=r"step after that of person 0 at week 2.*step=.*visits="):
        build(frame.assign(week=frame["week"].replace(3, 2)))
    assert build(frame, step=1).steps == 8


REFUSALS = [
    (cohort()[:0], {}, "no rows"),
    (cohort(), {"states": "Pain"}, "no column 'Pain'. Did you mean 'pain'"),
    (cohort(), {"states": ["pain", "dose"]}, "'dose' is named twice"),
    (cohort(), {"reward": "pain"}, "layout='outcome'"),
    (cohort(), {"layout": "tall"}, "Unknown layout"),
    (cohort(), {"id": None}, "time= needs id="),
    (cohort(), {"layout": "outcome"}, "Pass layout='decision'"),
    (outcome_layout(cohort()), {}, "Pass layout='outcome'"),
    (edited("week", 1, 0), {}, "duplicate rows for person 0 at week 0.*'pain'"),
    (edited("group", 5, "a"), {}, "'group' changes within person 1"),
    (edited("group", range(4, 8), None), {}, r"\(id 1\).*drop_missing_sensitive"),
    (edited("group", range(4), "A"), {}, "'A' and 'a'"),
    (edited("dose", 0, "low "), {}, "differ only in case, spaces"),
    (cohort().assign(group="a"), {}, "one group only"),
    (cohort().assign(group=lambda f: f["id"]), {}, "looks like an id"),
    (cohort().assign(dose=lambda f: f["pain"]), {}, "action 'dose'.*continuous"),
    (cohort().assign(pain=lambda f: f["pain"].replace(0.2, np.inf)), {}, "inf in row 2"),
    (edited("pain", 6, "refused"), {}, "mostly numbers, but row 6 has 'refused'"),
    (cohort().assign(pain=lambda f: f["week"].map("{},5".format)), {}, "mostly numbers"),
    (edited("relief", 6, "no"), {}, "'no' in row 6"),
    (cohort().assign(pain=nan), {}, "'pain' is blank in every row"),
    (edited("id", 6, None), {}, "'id' is blank in row 6"),
    (edited("id", 6, "1"), {}, "mixes kinds of id"),
    (edited("week", 6, None), {}, "'week' is blank in row 6"),
    (edited("week", 6, "2024-01-01"), {}, "mixes numbers and dates"),
    (edited("week", 7, 3.5), {}, "irregular.*person 1 has rows at 0 and at 3.5"),
    (edited("week", 7, 20240101), {}, "person 1 has rows at 0 and at 20240101"),
    (edited("week", 7, 2024), {}, "person 1 at week 2024"),
    (edited("week", 0, 20240101).drop([1, 2, 3]), {}, "person 0 at week 20240101"),
    (cohort().assign(age=range(32)), {"covariates": "age"}, "covariate 'age' changes"),
    (cohort().assign(age=nan), {"covariates": "age"}, "'age' is blank in every row"),
    (cohort().assign(died=[0, 1] + [0] * 30), {"terminal": "died"}, "person 0 at week 1.*later"),
    (cohort().assign(died=[0, 0, 0, 1] * 8), {"terminal": "died"}, "one row earlier"),
    (cohort().fillna({"dose": "None"}), {}, "'None' is on everyone's last row.*missing="),
    (edited("pain", 0, -999), {}, "-999 in 1 cell"),
    (cohort(), {"missing": {"ache": [9]}}, "missing= names 'ache'"),
    (cohort().assign(died=2), {"terminal": "died"}, "has 2 in row 0"),
    (
        cohort(520).assign(group=lambda f: f["id"] % 12, sex=lambda f: f["id"] % 11),
        {"sensitive": ["group", "sex"]},
        "limit is 128 worlds",
    ),
    (cohort(520).assign(dose=lambda f: (f["id"] % 65).map("d{}".format)), {}, "at most 64"),
]


@pytest.mark.parametrize(("frame", "changes", "cause"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_refusals_name_their_cause(frame, changes, cause):
    with pytest.raises(DataError, match=cause):
        build(frame, **changes)


def test_too_many_cells_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "CELLS", 50)
    with pytest.raises(DataError, match="96 cells"):
        build(cohort())


WARNINGS = [
    (pd.concat([cohort(), cohort()[5:6]]), {}, "duplicate row.*person 1 at week 1"),
    (cohort().assign(pain=1.0), {}, "'pain' is constant"),
    (edited("group", range(4), "c"), {}, "only one or two people: 'c'"),
    (cohort().assign(sex=lambda f: f["id"] % 2), {"sensitive": ["group", "sex"]}, "No one is in"),
    (edited("dose", 0, "none"), {}, "group 'b' never got 'none'"),
    (edited("dose", [0, 4], "none", cohort(40)), {}, r"rarely got 'none' \(1 of 60"),
    (edited("dose", 0, "NA"), {}, "'NA' counts as missing"),
    (edited("group", [1, 2, 3], None), {}, "blank in 3 rows"),
    (edited("group", range(4), None), {"drop_missing_sensitive": True}, "Left out 1 of 8 people"),
]


@pytest.mark.parametrize(("frame", "changes", "cause"), WARNINGS, ids=[w[2] for w in WARNINGS])
def test_warnings_name_their_cause(frame, changes, cause):
    with pytest.warns(CausalRLWarning, match=cause):
        data = build(frame, **changes)
    assert np.isfinite(data.summary().to_numpy(float)).all()


def test_summary_and_html():
    frame = edited("pain", [0, 1], None).replace({"group": {"b": "<b>"}})
    data = build(frame)
    assert data.summary().loc["a"].to_dict() == {
        "people": 4,
        "steps": 16,
        "decisions": 12,
        "missing pain": 0.125,
        "missing dose": 0,
        "missing relief": 0,
        "dose = high": 6,
        "dose = low": 6,
    }
    assert "<b>" not in data._repr_html_()


def test_histories_place_each_row_and_never_read_rewards():
    schema = build(cohort()).schema
    rows = cohort().iloc[[9, 2, 8, 1]].assign(relief="pending")
    data, person, step = histories(rows, schema)
    assert_array_equal(data.values["pain"][person, step], rows["pain"])
    assert_array_equal(step, [1, 1, 0, 0])
    assert np.isnan(data.rewards).all()


@pytest.mark.parametrize("blank", [nan, None, pd.NA, "", pd.NaT])
def test_histories_take_one_row_with_any_blank_action(blank):
    schema, row = build(cohort()).schema, cohort()[4:5].drop(columns=["dose", "relief"])
    for frame in row, row.assign(dose=blank):
        data = histories(frame, schema)[0]
        assert (data.world.tolist(), data.acted.any()) == ([1], False)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (edited("group", range(4), "c"), "'c' in row 0, a level that was not seen in training"),
        (cohort().iloc[[0, 0]], "duplicate"),
        (edited("week", 1, 0.5), "irregular"),
        (cohort().assign(week=pd.Timestamp("2024-01-01")), "training times were numbers"),
        (cohort().drop(columns="dose"), "no column 'dose'"),
    ],
)
def test_histories_refusals(frame, cause):
    with pytest.raises(DataError, match=cause):
        histories(frame, build(cohort()).schema)


def test_conform_recodes_levels_and_times():
    frame = cohort().assign(
        week=lambda f: pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * f["week"], unit="D")
    )
    trained = build(frame)
    other = build(
        frame.assign(
            week=frame["week"] + pd.Timedelta(weeks=2),
            dose=pd.Categorical(frame["dose"], ["low", "high"]),
        )
    )
    conformed = other.conform(trained.schema)
    assert_array_equal(conformed.values["dose"], trained.values["dose"])
    assert_array_equal(conformed.start, trained.start + 2)
    assert trained.conform(trained.schema) is trained
    with pytest.raises(DataError, match="not seen in training"):
        build(frame.replace({"group": {"b": "c"}})).conform(trained.schema)
    with pytest.raises(DataError, match="no column 'relief'"):
        build(frame, reward=None).conform(trained.schema)
    with pytest.warns(CausalRLWarning, match="of the steps of follow-up have no row"):
        daily = build(frame, step="1 day")
    with pytest.raises(DataError, match="A step is 1 day in these data, but was 1 week"):
        daily.conform(trained.schema)


def test_split_is_by_person_and_within_group():
    data = build(cohort(40))
    first, rest = data.split(0.8, seed=0)
    assert_array_equal(np.bincount(first.world), [16, 16])
    assert sorted([*first.ids, *rest.ids]) == list(data.ids)
    assert first.digest == data.split(0.8, seed=0)[0].digest != data.split(0.8, seed=1)[0].digest


def test_arrays_round_trip_with_padding():
    rng = np.random.default_rng(0)
    arrays = [
        np.arange(30)[:, None] % 2,
        rng.normal(size=(30, 4, 2)),
        rng.integers(2, size=(30, 3)),
        rng.normal(size=(30, 3)),
    ]
    assert repr(Trajectories.from_arrays(*arrays).schema.actions) == "(0, 1)"
    arrays[2] = arrays[2].astype(float)
    arrays[1][0, 2:] = arrays[2][0, 1:] = arrays[3][0, 1:] = nan
    data = Trajectories.from_arrays(*arrays)
    assert data.lengths[0] == 2
    for returned, given in zip(data.to_arrays(), arrays, strict=True):
        assert_array_equal(returned, given)
    with pytest.raises(DataError, match="must have the shapes"):
        Trajectories.from_arrays(arrays[0], arrays[1][:, 1:], *arrays[2:])
