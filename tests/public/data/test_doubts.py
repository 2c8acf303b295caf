"""Tables whose values, ids or times leave room for doubt."""

import numpy as np
import pandas as pd
import pytest
from cohorts import ROLES, load

import causalrl
from causalrl import CausalRLWarning, DataError, ModelError
from causalrl.data import histories, read

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
PERSON, STEP = np.divmod(np.arange(400), 4)
FRAME = pd.DataFrame(
    {
        "id": PERSON,
        "time": STEP,
        "group": PERSON % 2,
        "state": RNG.normal(size=400).round(6),
        "action": RNG.integers(2, size=400),
        "reward": RNG.normal(size=400).round(6),
    }
)
KINDS = {
    "score": RNG.integers(11, size=400),
    "grade": RNG.integers(1, 6, size=400),
    "flag": RNG.integers(2, size=400),
    "age": RNG.integers(18, 86, size=400),
    "percent": RNG.integers(100, size=400),
    "lab": RNG.lognormal(5, 1.5, size=400),
    "normal": RNG.normal(size=400).round(6),
    "count": RNG.poisson(3, size=400),
    "cost": RNG.lognormal(6, 1, size=400) * (RNG.random(400) < 0.1),
    "saturation": RNG.integers(94, 100, size=400),
    "change": RNG.integers(-1, 2, size=400),
    # Most rows share one value: but for rounding errors, or beside a trace.
    "difference": (FRAME.state + 0.1) - FRAME.state + RNG.exponential(size=400) * (STEP == 0),
    "rainfall": np.r_[1e-8, 0.01 + RNG.exponential(size=99), np.zeros(300)],
}


@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_columns_get_no_warning(kind):
    np.testing.assert_array_equal(
        load(FRAME.assign(state=KINDS[kind])).values["state"].ravel(), KINDS[kind]
    )


@pytest.mark.parametrize(
    ("kind", "odd", "said"),
    [
        ("score", [99], "99 in 1 cell,"),
        ("score", [-99, -88] * 4, "-99, -88 in 8 cells"),
        ("score", [77, 88, 99], "77, 88, 99 in 3"),
        ("score", [99] * 300, "99 in 300"),
        ("grade", [9] * 5, "9 in 5"),
        ("flag", [-9], "-9 in 1"),
        ("age", [99] * 6, "99 in 6"),
        ("lab", [-99], "-99 in 1"),
        ("lab", [-1] * 9, "-1 in 9"),
        ("normal", [1e9], "1000000000 in 1"),
        ("normal", [-1e9, 1e9] * 20, "-1000000000, 1000000000 in 40"),
        ("age", [4500], "4500 in 1"),
        ("flag", [1e20] * 30, r"1e\+20 in 30"),
        ("difference", [1e9], "1000000000 in 1"),
        ("rainfall", [1e9] * 20, "1000000000 in 20"),
    ],
)
def test_codes_and_slips_are_refused_until_they_are_called_missing_or_real(kind, odd, said):
    values = np.r_[odd, KINDS[kind][len(odd) :]]
    frame = FRAME.assign(state=values)
    with pytest.raises(DataError, match=f"'state' has {said}.*missing=.*real="):
        load(frame)
    for real in "state", {"state": odd}:
        np.testing.assert_array_equal(load(frame, real=real).values["state"].ravel(), values)
    blanks = np.r_[np.full(len(odd), np.nan), values[len(odd) :]]
    np.testing.assert_array_equal(load(frame, missing=odd).values["state"].ravel(), blanks)


def test_a_real_value_does_not_vouch_for_another_code():
    frame = FRAME.assign(state=np.r_[99, -99, KINDS["score"][2:]])
    with pytest.raises(DataError, match="'state' has -99 in 1"):
        load(frame, real={"state": 99})


@pytest.mark.parametrize(
    ("name", "code"), [("action", -9999), ("action", "refused"), ("reward", 99)]
)
def test_a_code_is_a_blank_in_any_column_and_in_use(name, code, tmp_path):
    coded = FRAME.assign(**{name: FRAME[name].astype(object).mask(STEP + PERSON % 9 == 1, code)})
    clean = load(FRAME.assign(**{name: FRAME[name].mask(STEP + PERSON % 9 == 1)}))
    coded.to_csv(tmp_path / "visits.csv")
    with pytest.raises(DataError, match="missing="):
        read(tmp_path / "visits.csv", **ROLES)
    data = read(tmp_path / "visits.csv", **ROLES, missing={name: [code]})
    np.testing.assert_array_equal(data.values[name], clean.values[name])
    assert np.isnan(data.schema.columns[name].encode_one(code))
    served = histories(coded, data.schema)[0]
    np.testing.assert_array_equal(served.values["action"], clean.values["action"])


def test_a_code_is_no_group():
    frame = FRAME.assign(group=np.where(PERSON < 4, -99, PERSON % 2))
    with pytest.raises(DataError, match="'group' has -99"):
        load(frame)
    with pytest.warns(CausalRLWarning, match="Left out 4 of 100"):
        assert load(frame, missing=-99, drop_missing_sensitive=True).schema.world_names == (0, 1)


def test_north_america_is_not_taken_for_a_blank():
    frame = FRAME.assign(state=np.array(["NA", "EU", "APAC"])[KINDS["score"] % 3])
    with pytest.raises(DataError, match="'NA' among labels"):
        load(frame)
    assert load(frame, real={"state": "NA"}).schema.columns["state"].levels == ("APAC", "EU", "NA")
    assert load(frame, missing={"state": "NA"}).schema.columns["state"].levels == ("APAC", "EU")


@pytest.mark.parametrize("word", ["<50", "< 0,5", "undetectable"])
def test_a_measurement_that_is_mostly_a_bound_is_not_quietly_labels(word):
    values = np.where(KINDS["score"] < 7, word, (50 + PERSON % 30).astype(str))
    with pytest.raises(DataError, match=f"holds numbers.*beside '{word}'.*real='state'"):
        load(FRAME.assign(state=values))
    assert word in load(FRAME.assign(state=values), real="state").schema.columns["state"].levels
    bands = np.array(["<50", "50-200", ">200"])[KINDS["score"] % 3]
    assert len(load(FRAME.assign(state=bands)).schema.columns["state"].levels) == 3


@pytest.mark.parametrize(("one", "other"), [("007", "7"), ("P07", "P7"), ("7.0", "7")])
def test_two_spellings_of_an_id_are_refused(tmp_path, one, other):
    ids = np.where(PERSON == 7, np.where(STEP < 2, one, other), [f"x{k}" for k in PERSON])
    FRAME.assign(id=ids).to_csv(tmp_path / "visits.csv")
    with pytest.raises(DataError, match=f"'{one}'.* differ only in zeros.*real='id'"):
        read(tmp_path / "visits.csv", **ROLES)
    assert len(read(tmp_path / "visits.csv", **ROLES, real="id")) == 101
    at_once = np.select([PERSON == 7, PERSON == 8], [one, other], ids)
    assert len(load(FRAME.assign(id=at_once))) == 100
    with pytest.raises(DataError, match="spell the id one way"):
        histories(FRAME.assign(id=ids), load(FRAME).schema)


@pytest.mark.parametrize("start", ["2024-11-03", "2024-03-10"])
@pytest.mark.parametrize("frequency", ["h", "2h", "45min"])
def test_real_hours_run_on_when_the_clocks_change(tmp_path, start, frequency):
    times = pd.date_range(start, periods=4, freq=frequency, tz="America/New_York")
    data = load(frame := FRAME.assign(time=times[STEP]))
    assert data.present.all() and data.times[0].tolist() == [0, 1, 2, 3]
    assert data.to_frame().time.tolist() == frame.time.tolist()
    for name in "visits.csv", "visits.xlsx", "visits.parquet":
        data.to_csv(tmp_path / name)
        assert read(tmp_path / name, **ROLES).digest == data.digest
    in_utc = load(frame.assign(time=frame.time.dt.tz_convert("UTC"))).conform(data.schema)
    assert in_utc.digest == data.digest
    irregular = load(frame, step="irregular", unit="1 hour")
    np.testing.assert_allclose(irregular.waits[0], pd.Timedelta(times.freq) / pd.Timedelta("1h"))


@pytest.mark.parametrize("frequency", ["12h", "D"])
def test_rounds_by_the_wall_clock_stay_regular(frequency):
    times = pd.date_range("2024-11-02 08:00", periods=4, freq=frequency)
    zoned = load(FRAME.assign(time=times.tz_localize("America/New_York")[STEP]))
    assert zoned.digest == load(FRAME.assign(time=times[STEP])).digest


def test_summer_training_reads_the_night_of_the_change():
    def hours(start):
        return FRAME.assign(time=pd.date_range(start, periods=4, freq="h", tz="Europe/Paris")[STEP])

    assert histories(hours("2024-10-27"), load(hours("2024-07-01")).schema)[2].tolist() == [*STEP]


@pytest.mark.parametrize("layout", ["decision", "outcome"])
def test_without_a_time_column_the_rows_are_in_order(tmp_path, layout):
    timed = load(FRAME, layout=layout)
    FRAME.sort_values("time", kind="stable").drop(columns="time").to_csv(tmp_path / "visits.csv")
    with pytest.warns(CausalRLWarning, match="in the order of the table"):
        data = read(tmp_path / "visits.csv", **ROLES | {"time": None}, layout=layout)
    pd.testing.assert_frame_equal(
        data.to_frame().rename(columns={"step": "time"}), timed.to_frame()
    )
    again = causalrl.data.read_table(tmp_path / "visits.csv", data.schema)
    np.testing.assert_array_equal(
        histories(again, data.schema)[0].values["state"], timed.values["state"]
    )


def test_a_rare_second_row_is_still_a_duplicate():
    with pytest.raises(DataError, match=r"duplicate rows.*time="):
        load(FRAME[(STEP == 0) | (FRAME.index == 1)], time=None)


def test_the_limit_on_a_states_labels_is_said_on_reading_and_on_fitting():
    with pytest.warns(CausalRLWarning, match="65 labels.*at most 64"):
        data = load(FRAME.assign(state=[f"ward {k % 65}" for k in range(400)]))
    with pytest.raises(ModelError, match=r"'state' has 65 values.*at most 64\. Merge"):
        causalrl.SCM.default(data).fit(data)
