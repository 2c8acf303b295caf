"""Stata, SAS, SPSS, Excel and Parquet files give what was stored in them."""

import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from cohorts import ROLES, load

from causalrl import CausalRLWarning, DataError
from causalrl.data import histories, read, read_table, write_table

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
PERSON, STEP = np.divmod(np.arange(160), 4)
FRAME = pd.DataFrame(
    {
        "id": PERSON,
        "time": STEP,
        "group": PERSON % 2,
        "state": RNG.integers(11, size=160),
        "action": RNG.integers(2, size=160),
        "reward": RNG.integers(-50, 50, size=160) / 4,
    }
)
CLEAN = load(FRAME).digest


@pytest.fixture(params=[".dta", ".sav"])
def labelled(request, tmp_path):
    """Write a frame with value labels, and give the file's path."""

    def write(frame=FRAME, **labels):
        path = tmp_path / f"visits{request.param}"
        if request.param == ".dta":
            frame.to_stata(path, write_index=False, value_labels=labels)
        else:
            pyreadstat.write_sav(frame, path, variable_value_labels=labels)
        return path

    return write


@pytest.mark.parametrize("suffix", [".xpt", ".sas7bdat", ".sav", ".zsav", ".por", ".dta"])
def test_each_format_gives_the_frames_result(tmp_path, suffix):
    frame = FRAME.assign(
        time=pd.date_range("2023-12-20", periods=4, freq="7D").date[STEP],
        group=np.array(["north", "south"])[PERSON % 2],
        state=FRAME.state.mask(FRAME.index % 7 == 0),
    )
    path = tmp_path / f"VISITS{suffix.upper()}"
    if suffix == ".dta":
        frame.astype({"time": "M8[s]"}).to_stata(path, convert_dates={"time": "td"})
    else:
        writer = {".xpt": "xport", ".zsav": "sav"}.get(suffix, suffix[1:])
        options = {"compress": True} if suffix == ".zsav" else {}
        getattr(pyreadstat, f"write_{writer}")(frame, path, **options)
    assert read(path, **ROLES).digest == load(frame).digest


@pytest.mark.parametrize("labels", [{0: "None"}, {0: "No pain", 10: "Worst"}, {3: "a", 4: "a"}])
def test_a_score_with_some_labels_stays_a_score(labelled, labels):
    path = labelled(FRAME.assign(unused=STEP), state=labels, unused={0: "same", 1: "same"})
    assert read(path, **ROLES).digest == CLEAN


def test_labels_name_groups_actions_and_wholly_labelled_states(labelled):
    path = labelled(
        FRAME.assign(state=FRAME.state % 3),
        group={0: "White", 1: "Black"},
        action={0: "None"},
        state={0: "None", 1: "Other", 2: "Other"},
        time={0: "Baseline", 1: "Early"},
        reward={0: "No change"},
    )
    data = read(path, **ROLES)
    assert (data.schema.world_names, data.schema.actions) == (("White", "Black"), ("None", 1))
    assert data.schema.columns["state"].levels == ("None", "Other (1)", "Other (2)")
    np.testing.assert_array_equal(data.values["state"].ravel(), FRAME.state % 3)
    np.testing.assert_array_equal(data.rewards.ravel(), FRAME.reward)
    assert data.times[0].tolist() == [0, 1, 2, 3]


def test_a_label_that_spells_the_value_wins_over_its_code(labelled):
    frame = FRAME.assign(reward=1 + FRAME.state % 2)
    weeks = {k: f"Week {4 * k}" for k in range(4)}
    data = read(labelled(frame, reward={1: "Yes", 2: "No"}, time=weeks), **ROLES)
    np.testing.assert_array_equal(data.rewards.ravel(), frame.reward == 1)
    assert data.times[0].tolist() == [0, 4, 8, 12]


@pytest.mark.parametrize(
    "labels",
    [
        ["Week 0", "Week 4", "Week 8", "End of study"],
        ["2009-10", "2010-11", "2011-12", "2012-13"],
        ["Day 1", "Week 2", "Month 3", "Year 4"],
    ],
)
def test_times_whose_labels_are_not_all_times_are_the_stored_numbers(labelled, labels):
    data = read(labelled(time=dict(enumerate(labels))), **ROLES)
    early = read_table(labelled(FRAME[:3], time=dict(enumerate(labels))), data.schema)
    assert (data.digest, early.time.tolist()) == (CLEAN, [0, 1, 2])


def test_the_stages_of_a_wide_variable_share_their_labels(labelled):
    wide = pd.DataFrame({"group": PERSON % 2, "x1": STEP % 2 + 1, "x2": FRAME.state % 5 + 1})
    wide = wide.assign(a1=FRAME.action, a2=FRAME.action[::-1].to_numpy(), y=FRAME.reward)
    roles = {"sensitive": "group", "states": "x", "action": "a", "reward": "y", "layout": "wide"}
    score, arms = {1: "Low", 2: "Mid", 5: "High"}, {0: "Placebo", 1: "Drug"}
    data = read(labelled(wide, x1=score, x2=score, a1=arms), **roles)
    assert data.schema.actions == ("Placebo", "Drug")
    np.testing.assert_array_equal(data.values["x"], wide[["x1", "x2"]])
    np.testing.assert_array_equal(data.values["a"], wide[["a1", "a2"]])
    data = read(labelled(wide, a1=arms, a2={0: "Stay", 1: "Switch"}), **roles)
    assert set(data.schema.actions) == {"Placebo", "Drug", "Stay", "Switch"}


@pytest.mark.parametrize(("version", "cut"), [(5, 1001), (5, 80), (5, 160), (8, 80), (8, 240)])
def test_a_transport_file_that_was_cut_short_is_refused(tmp_path, version, cut):
    path = tmp_path / "visits.xpt"
    pyreadstat.write_xport(FRAME, path, file_format_version=version)
    assert read(path, **ROLES).digest == CLEAN
    path.write_bytes(path.read_bytes()[:-cut])
    with pytest.raises(DataError, match="cut short"):
        read(path, **ROLES)


def test_a_transport_file_of_two_tables_is_refused(tmp_path):
    path = tmp_path / "visits.xpt"
    pyreadstat.write_xport(FRAME, path, file_format_version=5)
    library_header = 240
    path.write_bytes(path.read_bytes() + path.read_bytes()[library_header:])
    with pytest.raises(DataError, match="holds 2 tables"):
        read(path, **ROLES)


@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        ("latin-1", "café"),
        ("latin_1", "café"),
        ("cp1252", "5€ a"),
        ("iso8859_15", "5€ a"),
        ("mac_roman", "café"),
        ("koi8_r", "север"),
        ("shift_jis", "東京"),
        ("utf_8", "café"),
    ],
)
def test_a_transport_file_takes_pythons_names_for_encodings(tmp_path, encoding, word):
    path = tmp_path / "visits.xpt"
    stand_in = "Q" * len(word.encode(encoding))
    pyreadstat.write_xport(FRAME.assign(group=np.where(FRAME.group, stand_in, "tea")), path)
    path.write_bytes(path.read_bytes().replace(stand_in.encode(), word.encode(encoding)))
    for wrong in ({}, {"encoding": "utf8"}, {"encoding": "ascii"})[2 * (encoding == "utf_8") :]:
        with pytest.raises(DataError, match="encoding='cp1252'"):
            read(path, **ROLES, **wrong)
    with pytest.raises(DataError, match="Unknown encoding 'wlatin'"):
        read(path, **ROLES, encoding="wlatin")
    assert set(read(path, **ROLES, encoding=encoding).schema.world_names) == {"tea", word}


@pytest.mark.parametrize(
    ("write", "suffix", "code", "declaration"),
    [
        (pyreadstat.write_sav, ".sav", 99, {"missing_ranges": [99]}),
        (pyreadstat.write_sav, ".sav", 99, {"missing_ranges": [{"lo": 90, "hi": 100}]}),
        (pyreadstat.write_dta, ".dta", "a", {"missing_user_values": ["a"]}),
    ],
)
def test_the_label_of_a_declared_missing_code_plays_no_part(
    tmp_path, write, suffix, code, declaration
):
    labels = {
        "time": {k: f"Week {4 * k}" for k in range(4)} | {code: "Unscheduled"},
        "reward": {1: "Yes", 2: "No", code: "Moved away"},
        "group": {0: "White", 1: "Other", code: "Other"},
    }
    frame = FRAME.assign(reward=1 + FRAME.state % 2)
    path = tmp_path / f"visits{suffix}"
    options = {key: dict.fromkeys(labels, codes) for key, codes in declaration.items()}
    write(frame, path, variable_value_labels=labels, **options)
    data = read(path, **ROLES)
    assert data.times[0].tolist() == [0, 4, 8, 12]
    assert data.schema.world_names == ("White", "Other")
    np.testing.assert_array_equal(data.rewards.ravel(), frame.reward == 1)


def test_a_code_that_is_labelled_as_no_answer_is_missing(labelled):
    coded = FRAME.assign(state=FRAME.state.mask(FRAME.index % 9 == 0, 99))
    with pytest.warns(CausalRLWarning, match="18 cells hold 99.*'Refused'"):
        data = read(labelled(coded, state={0: "None", 99: "Refused"}), **ROLES)
    assert data.digest == load(coded.replace({"state": {99: np.nan}})).digest


def test_endings_may_name_labels_or_codes(labelled):
    frame = FRAME.assign(status=(STEP == 3) * (PERSON % 3))
    path = labelled(frame, status={0: "Alive", 1: "Died", 2: "Moved"})
    for endings in {"Died": -10, "Moved": 0}, {1: -10, 2: 0}:
        data = read(path, **ROLES, terminal="status", endings=endings)
        np.testing.assert_allclose(data.rewards.ravel(), frame.reward - 10 * (frame.status == 1))
    path = labelled(frame.assign(status=frame.status % 2), status={0: "Alive", 1: "Died"})
    assert read(path, **ROLES, terminal="status").ends.sum() == (frame.status == 1).sum()


def test_a_few_rows_are_read_as_in_training(labelled):
    labels = {"state": {0: "None", 10: "Worst"}, "group": {0: "a", 1: "b"}}
    schema = read(labelled(**labels), **ROLES).schema
    few = read_table(labelled(FRAME[:2].assign(state=[0, 10]), **labels), schema)
    assert histories(few, schema)[0].values["state"].tolist() == [[0, 10]]


@pytest.mark.parametrize(
    ("unit", "frequency", "step"),
    [
        ("tm", "MS", "1 month"),
        ("tq", "QS", "1 quarter"),
        ("th", "2QS", "2 quarters"),
        ("ty", "YS", "1 year"),
        ("tc", "h", "1 hour"),
    ],
)
def test_stata_dates(tmp_path, unit, frequency, step):
    frame = FRAME.assign(time=pd.date_range("1959-01-01", periods=4, freq=frequency)[STEP])
    frame.to_stata(tmp_path / "visits.dta", convert_dates={"time": unit})
    data = read(tmp_path / "visits.dta", **ROLES)
    assert (data.schema.clock.describe(), data.digest) == (step, load(frame).digest)


@pytest.mark.parametrize("step", [None, "1 week"])
def test_stata_weeks_run_across_a_new_year(tmp_path, step):
    weeks = pd.to_datetime(["2020-12-16", "2020-12-23", "2021-01-01", "2021-01-08", "2021-01-15"])
    frame = FRAME.assign(time=weeks[STEP + PERSON % 2])
    frame.to_stata(tmp_path / "visits.dta", convert_dates={"time": "tw"})
    data = read(tmp_path / "visits.dta", **ROLES, step=step)
    assert (data.steps, data.present.all(), data.schema.clock.describe()) == (4, True, "1 week")
    assert data.to_frame().time.tolist() == frame.time.tolist()


@pytest.mark.parametrize("suffix", [".dta", ".parquet"])
def test_single_precision_comes_back_as_it_was_typed(tmp_path, suffix):
    frame = FRAME.assign(action=(FRAME.action + 1) / 10, state=FRAME.state / 10)
    frame["id"] = 100_000_472.0 + 8 * frame.id
    narrow, path = (
        frame.astype({"id": "f4", "action": "f4", "state": "f4"}),
        tmp_path / f"visits{suffix}",
    )
    narrow.to_stata(path) if suffix == ".dta" else narrow.to_parquet(path)
    assert read(path, **ROLES).digest == load(frame).digest
    assert load(narrow).schema.actions == (0.1, 0.2)
    # As a saved policy may have them.
    widened = load(narrow.astype({"action": float})).schema
    assert histories(frame, widened)[0].values["action"].ravel().tolist() == FRAME.action.tolist()


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(
    "levels",
    [[30, 10, 20, 5], [1, 2, 3], [0.5, "none", 2], ["b", "a", "c"], pd.interval_range(0, 3)],
)
def test_labels_keep_their_order_through_parquet(tmp_path, levels, ordered):
    codes = np.where(FRAME.index % 11, FRAME.state % 3, -1)
    frame = FRAME.assign(state=pd.Categorical.from_codes(codes, levels, ordered))
    data = load(frame)
    data.to_csv(tmp_path / "one.parquet")
    write_table(frame, tmp_path / "two.parquet")
    for name in "one", "two":
        assert read(tmp_path / f"{name}.parquet", **ROLES).digest == data.digest


def test_merged_cells_belong_to_each_of_their_rows(tmp_path):
    FRAME.set_index(["group", "id", "time"]).to_excel(tmp_path / "visits.xlsx", startrow=2)
    book = openpyxl.load_workbook(tmp_path / "visits.xlsx")
    assert len(book.active.merged_cells.ranges) == 80
    book.active["A1"] = "The study"
    book.active.merge_cells("A1:F2")
    book.save(tmp_path / "visits.xlsx")
    assert read(tmp_path / "visits.xlsx", **ROLES).digest == CLEAN


def test_a_merged_reward_is_refused_until_it_is_placed(tmp_path):
    path = tmp_path / "visits.xlsx"
    FRAME.to_excel(path, index=False)
    book = openpyxl.load_workbook(path)
    book.active.merge_cells("F6:F9")
    book.save(path)
    with pytest.raises(DataError, match=r"'reward' has a cell merged over rows 6 to 9. Unmerge"):
        read(path, **ROLES)
    book.active.unmerge_cells("F6:F9")
    book.active.move_range("F6", rows=3)
    book.save(path)
    assert read(path, **ROLES).rewards[1, 3] == FRAME.reward[4]


def test_a_value_that_is_merged_across_columns_is_refused_until_each_has_it(tmp_path):
    path = tmp_path / "visits.xlsx"
    frame = FRAME.assign(state=FRAME.action + 2 * (FRAME.index != 4) * FRAME.state)
    frame.to_excel(path, index=False)
    book = openpyxl.load_workbook(path)
    book.active.merge_cells("D6:E6")
    book.save(path)
    with pytest.raises(DataError, match=r"'action' is merged with .* in row 6. Unmerge"):
        read(path, **ROLES)
    book.active.unmerge_cells("D6:E6")
    book.active["E6"] = book.active["D6"].value
    book.save(path)
    assert read(path, **ROLES).digest == load(frame).digest


def with_results(path, result, *, opened):
    """Store a result beside each formula, as a spreadsheet does, or a library that pretends to."""
    with zipfile.ZipFile(path) as old:
        parts = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, part in parts.items():
            part = re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>%s</v>" % result, part)
            new.writestr(name, part.replace(b'fullCalcOnLoad="1"', b"") if opened else part)


def test_formulas_count_only_once_they_are_calculated(tmp_path):
    path, frame = tmp_path / "visits.xlsx", FRAME.astype({"reward": object})
    frame.loc[[3, 8], "reward"] = "=1-1"
    for result, opened in (b"", False), (b"0", False), (b"0", True):
        frame.to_excel(path, index=False, engine="openpyxl")
        with_results(path, result, opened=opened)
        if not opened:
            with pytest.raises(DataError, match=r"'reward' has formulas .* in rows 5, 10\."):
                read(path, **ROLES)
    assert (
        read(path, **ROLES).digest
        == load(FRAME.assign(reward=FRAME.reward.mask(FRAME.index.isin([3, 8]), 0))).digest
    )
    FRAME.assign(unused="=1+1").to_excel(path, index=False)
    assert read(path, **ROLES).digest == CLEAN


@pytest.mark.parametrize("text", ["bell\x07", "x" * 40_000], ids=["control", "long"])
def test_text_that_excel_cannot_hold_is_named(tmp_path, text):
    frame = pd.DataFrame({"note": ["fine", text]})
    with pytest.raises(DataError, match=r"column 'note' .* in row 3"):
        write_table(frame, tmp_path / "out.xlsx")
    assert not list(tmp_path.iterdir())
