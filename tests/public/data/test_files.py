"""Each form of file gives the clean file's result, or an error that names the cause."""

import bz2
import gzip
import lzma
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest

from causalrl import CausalRLWarning, DataError
from causalrl.data import Trajectories, atomic, histories, read, read_table, write_table

pytestmark = pytest.mark.filterwarnings("error")

ROLES = {
    "id": "patient",
    "time": "visit",
    "sensitive": "race",
    "states": "pain_score",
    "action": "dose",
    "reward": "cost",
}
PERSON, WEEK = np.divmod(np.arange(24), 3)
FRAME = pd.DataFrame(
    {
        "patient": [f"{person:03d}" for person in PERSON],
        "visit": pd.date_range("2024-01-03", periods=3, freq="7D")[WEEK],
        "race": np.array(["Māori", "White"])[PERSON % 2],
        "pain_score": np.where(np.arange(24) == 4, np.nan, PERSON - WEEK / 4),
        "dose": np.where(WEEK == 2, None, np.array(["none", "high"])[WEEK % 2]),
        "cost": np.where(WEEK == 2, np.nan, 1000.5 + PERSON),
    }
)
CLEAN = Trajectories.from_frame(FRAME, **ROLES).digest


def csv(frame=FRAME, **options):
    return frame.to_csv(index=False, lineterminator="\n", **options)


HEADER, BODY = csv().split("\n", 1)


@pytest.fixture
def load(tmp_path):
    def load(text, saved_as="utf-8", **options):
        (tmp_path / "visits.csv").write_bytes(text.encode(saved_as))
        return read(tmp_path / "visits.csv", **ROLES | options)

    return load


FORMS = {
    "clean": csv(),
    "tabs": csv(sep="\t"),
    "pipes": csv(sep="|"),
    "semicolons and decimal commas": csv(sep=";", decimal=","),
    "quoted decimal commas": csv(decimal=","),
    "thousands": csv(float_format="{:,.2f}".format),
    "byte-order mark": "\ufeff" + csv(),
    "CRLF": csv().replace("\n", "\r\n"),
    "CR": csv().replace("\n", "\r"),
    "all quoted": csv(quoting=1),
    "spaces around cells": csv().replace(",", " , "),
    "header case and spaces": HEADER.upper().replace("_", " ") + "\n" + BODY,
    "title": 'Pain study; "wave 2\n\nExported,2024\n' + csv(),
    "empty rows": csv().replace("\n003", "\n\n,,,,,\n003") + "\n\n",
    "index column": FRAME.to_csv(),
    "decomposed accent": csv().replace("ā", "a\u0304", 1),
    "unicode minus": csv().replace(",-", ",\u2212"),
    **{f"missing as {word}": csv(na_rep=word) for word in ("NA", "n/a", "NULL", ".", "-", "#N/A")},
    **{
        f"dates as {form}": csv(date_format=form)
        for form in (
            "%d/%m/%Y",
            "%m/%d/%y",
            "%d.%m.%Y",
            "%Y/%m/%d",
            "%d-%b-%y",
            "%B %d, %Y",
            "%Y%m%d",
            "%Y-%m-%dT00:00:00Z",
            "%m/%d/%Y 12:00 AM",
        )
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_text_forms_give_the_clean_result(load, form):
    data = load(FORMS[form])
    assert data.digest == CLEAN
    assert data.ids[7] == "007"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (csv() + "Total,,,80,,16000\n", "row 26, 'Total'"),
        (csv() + "\nSource: the clinic\n", "row 27, 'Source: the clinic'"),
        (csv().replace("\n004", f"\n{HEADER}\n004", 1), "repeats of the header in rows 14"),
    ],
    ids=["total", "note", "repeated header"],
)
def test_rows_are_left_out_with_a_warning(load, text, said):
    with pytest.warns(CausalRLWarning, match=said):
        assert load(text).digest == CLEAN


REFUSALS = [
    ("", "empty"),
    (HEADER, "no rows"),
    (csv().replace("pain_score", "pain_scor"), "Did you mean 'pain_scor'"),
    (csv(FRAME.assign(extra=1)).replace("extra", "cost"), "Columns 6, 7 are all named 'cost'"),
    (csv().replace("1000.5", "1000,5", 1), "Row 2 has 7 cells"),
    (csv().replace("White", '"White', 1), "Row 5 has a quotation mark"),
    (csv().replace("1000.5", '"1000,5"', 1), "mixes decimal marks"),
    (csv().replace("-0.25", "#DIV/0!"), "row 3 has '#DIV/0!'"),
    (csv().replace("-0.25", "inf"), "inf.* in row 3"),
    (csv().replace("high", "High", 1), "'High' and 'high'"),
    (csv() + ",,,80,,16000\n", "'patient' is blank in row 26"),
    (csv().replace("2024-01-17", "2024-02-30", 1), "'2024-02-30' in row 4"),
    (csv().replace("2024-01-17", "2024-01-18", 1), "irregular: a step is 1 week"),
    (csv(date_format="%d/%m/%Y").replace("17/01", "01/17", 1), "mixes orders of day and month"),
    (csv().replace("007", "1.23E+15"), "spreadsheet has rounded"),
]


@pytest.mark.parametrize(("text", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_refusals_name_the_file_and_the_cause(load, text, cause):
    with pytest.raises(DataError, match=rf"visits\.csv: .*{cause}"):
        load(text)


def test_a_last_record_is_no_total_whatever_its_first_cell_says(load):
    frame = FRAME.copy()
    frame.insert(0, "rating", ["Good"] * 23 + ["Average"])
    assert load(csv(frame)).digest == CLEAN


def test_short_rows_are_refused_until_they_are_whole(load):
    short = re.sub(",+\n", "\n", csv())
    with pytest.raises(DataError, match=r"Rows 4, 7, .* fewer cells.*their separators"):
        load(short)
    with pytest.raises(DataError, match="Rows 25 have fewer cells"):
        load(csv()[:-4])
    whole = [line + "," * (5 - line.count(",")) for line in short.splitlines()]
    assert load("\n".join(whole)).digest == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
@pytest.mark.parametrize("name", ["visits.rda", "visits.RData", "visits.rds", "visits.csv", "data"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_a_binary_file_is_not_asked_for_its_encoding(tmp_path, name, pack, encoding):
    stored = b"RDX3\nX\n\0\0\0\3\0\4\3\1" + FRAME.cost.to_numpy().tobytes()
    (tmp_path / name).write_bytes(pack(stored))
    with pytest.raises(DataError, match=r"Save the table as \.csv") as refusal:
        read(tmp_path / name, **ROLES, encoding=encoding)
    assert "encoding" not in str(refusal.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("encoding", ["utf_8", "UTF8", "utf-16-le"])
def test_a_byte_order_mark_is_no_part_of_the_header(load, encoding):
    assert load("\ufeff" + csv(), encoding, encoding=encoding).digest == CLEAN


def test_an_ambiguous_date_needs_dayfirst(load):
    text = csv(FRAME.assign(visit=[f"0{week + 1}/02/2024" for week in WEEK]))
    with pytest.raises(DataError, match=r"'01/02/2024' in row 2.*dayfirst"):
        load(text)
    assert load(text, dayfirst=True).schema.clock.describe() == "1 day"
    assert load(text, dayfirst=False).schema.clock.describe() == "1 month"


def test_an_ambiguous_number_needs_decimal(load):
    text = csv(FRAME.assign(pain_score=WEEK, cost=np.take(["1.230", "1.231", ""], WEEK)), sep=";")
    with pytest.raises(DataError, match=r"'1.230' in row 2.*decimal="):
        load(text)
    assert load(text, decimal=".").rewards[0, 0] == 1.23
    assert load(text, decimal=",").rewards[0, 0] == 1230


def test_other_encodings_must_be_named(load):
    with pytest.raises(DataError, match="encoding="):
        load(csv(), "utf-16")
    assert load(csv(), "utf-16", encoding="utf-16").digest == CLEAN


def test_numbered_visits(load):
    data = load(csv(FRAME.assign(visit=[f"Week {week + 9}" for week in WEEK])))
    assert data.times[0].tolist() == [9, 10, 11]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".xlsx"])
def test_what_is_written_reads_back(tmp_path, suffix):
    frame = FRAME.replace({"race": {"White": "=1+1", "Māori": "'@home"}, "dose": {"high": "+5 mg"}})
    write_table(frame.set_index(["patient", "visit"]), tmp_path / f"out{suffix}")
    again = read(tmp_path / f"out{suffix}", **ROLES)
    assert again.digest == Trajectories.from_frame(frame, **ROLES).digest


def test_text_cannot_become_a_formula(tmp_path):
    frame = pd.DataFrame({"=a": ["=1+1", "@b", "-2+3", " +c"], "n": [-1.5, 0, 1, 2]})
    write_table(frame.astype({"=a": "category"}), tmp_path / "out.csv")
    assert [line[0] for line in (tmp_path / "out.csv").read_text().splitlines()] == ["'"] * 5
    assert ",-1.5" in (tmp_path / "out.csv").read_text()
    write_table(frame, tmp_path / "out.xlsx")
    page = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert {cell.data_type for cell in page["A"]} == {"s"}


def test_stata(tmp_path):
    frame = FRAME.astype({"dose": "category"})
    frame.to_stata(tmp_path / "visits.dta", version=118, convert_dates={"visit": "td"})
    assert read(tmp_path / "visits.dta", **ROLES).digest == CLEAN


def test_excel_sheets_and_titles(tmp_path):
    path = tmp_path / "visits.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["the study"]}).to_excel(book, sheet_name="Notes")
        FRAME.to_excel(book, sheet_name="2024", startrow=3, startcol=1, index=False)
    assert read(path, **ROLES).digest == CLEAN
    with pd.ExcelWriter(path, mode="a") as book:
        FRAME[:21].to_excel(book, sheet_name="Draft")
    with pytest.raises(DataError, match=r"'2024', 'Draft'.*sheet="):
        read(path, **ROLES)
    assert len(read(path, sheet="draft", **ROLES)) == 7
    with pytest.raises(DataError, match="no sheet 'Final'"):
        read(path, sheet="Final", **ROLES)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".dta", ".sav"])
def test_absent_and_damaged_files(tmp_path, suffix):
    with pytest.raises(DataError, match="no such file"):
        read(tmp_path / f"visits{suffix}", **ROLES)
    (tmp_path / f"visits{suffix}").write_text(csv())
    with pytest.raises(DataError, match=r"damaged|not read"):
        read(tmp_path / f"visits{suffix}", **ROLES)


def test_read_table_follows_the_training_types(tmp_path):
    frame = FRAME.assign(race=np.array(["1", "NA"])[PERSON % 2]).astype({"race": "category"})
    schema = Trajectories.from_frame(frame, **ROLES).schema
    (tmp_path / "now.csv").write_text(
        "Patient;Visit;Race;Pain score\n007;17/01/2024;1;2,5\n008;17/01/2024;NA;NA\n"
    )
    data = histories(read_table(tmp_path / "now.csv", schema), schema)[0]
    assert (data.ids.tolist(), data.world.tolist()) == (["007", "008"], [0, 1])
    assert (data.start[0], data.values["pain_score"][0, 0]) == (2, 2.5)


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
