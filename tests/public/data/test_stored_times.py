"""Dates and durations come out of Stata, SAS, SPSS and Excel as those programs show them."""

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from cohorts import ROLES, load

from causalrl import DataError
from causalrl.data import read, read_table

pytestmark = pytest.mark.filterwarnings("error")

PERSON, STEP = np.divmod(np.arange(80), 4)
FRAME = pd.DataFrame(
    {
        "id": PERSON,
        "time": STEP,
        "group": PERSON % 2,
        "state": PERSON - STEP / 4,
        "action": (PERSON // 2 + STEP) % 2,
        "reward": STEP + PERSON / 8,
    }
)
HOUR = 3600
DAY = 24 * HOUR
WRITERS = {
    ".xpt": pyreadstat.write_xport,
    ".sav": pyreadstat.write_sav,
    ".por": pyreadstat.write_por,
    ".dta": pyreadstat.write_dta,
}


@pytest.fixture
def saved(tmp_path):
    """Write the table with these columns replaced and given a display format."""

    def write(suffix, display, **columns):
        path = tmp_path / f"visits{suffix}"
        frame = FRAME.assign(**columns)
        if suffix != ".xlsx":
            formats = dict.fromkeys(map(str.upper, columns), display)
            WRITERS[suffix](frame.rename(columns=str.upper), path, variable_format=formats)
            return path
        frame.assign(**{name: frame[name] / DAY for name in columns}).to_excel(path, index=False)
        book = openpyxl.load_workbook(path)
        for heading, *cells in book.active.columns:
            for cell in cells if heading.value in columns else ():
                cell.number_format = display
        book.save(path)
        return path

    return write


def seconds_since(epoch, dates):
    return (dates.to_numpy("M8[s]") - np.datetime64(epoch)).astype(float)


DURATIONS = [
    *((".xpt", x) for x in ("TIME8.", "TIME11.2", "HHMM5.", "MMSS8.", "HOUR4.", "E8601TM8.")),
    *((".sav", x) for x in ("TIME8", "DTIME11", "MTIME8")),
    (".por", "TIME8"),
    *((".xlsx", x) for x in ("[h]:mm:ss", "h:mm")),
]


@pytest.mark.parametrize(("suffix", "display"), DURATIONS)
def test_durations_do_not_wrap_in_any_role(saved, suffix, display):
    seconds = {
        "time": 12 * HOUR * STEP,
        "state": np.where(FRAME.index == 5, np.nan, 7 * HOUR * PERSON),
        "reward": DAY * (1 + STEP) + 60 * PERSON,
    }
    path = saved(suffix, display, **seconds, action=DAY * (1 + FRAME.action))
    labels = np.array(["24:00:00", "48:00:00"])[FRAME.action]
    data = read(path, **ROLES)
    assert data.digest == load(FRAME.assign(**seconds, action=labels)).digest
    assert read_table(path, data.schema).action.tolist() == labels.tolist()


def test_parquet_durations_are_read_alike(tmp_path):
    frame = FRAME.assign(time=DAY * STEP, state=HOUR * PERSON)
    frame.astype({"time": "m8[s]", "state": "m8[s]"}).to_parquet(tmp_path / "visits.parquet")
    assert read(tmp_path / "visits.parquet", **ROLES).digest == load(frame).digest


def test_times_of_day_that_pass_midnight_need_their_dates(saved):
    seconds = HOUR * (22 + STEP)
    with pytest.raises(DataError, match=r"goes back in row 3\. .* add their dates"):
        read(saved(".xpt", "TIME8.", time=seconds % DAY), **ROLES)
    data = read(saved(".xpt", "DATETIME20.", time=seconds), **ROLES)
    np.testing.assert_array_equal(data.values["state"].ravel(), FRAME.state)


SAS_DATES = "DATE9. MONYY7. YYMMN6. YYMON7. MMYYS7. YYQ6. YYQRC8. QTR1. YEAR4. WEEKV11. YYWEEKU7."
SAS_DATES += " JULIAN7. WORDDATE18. NLDATEYM20. EURDFMY7. E8601DA10. yymmdd10."
SAS_DATETIMES = "DATETIME22.3 DTDATE9. DTMONYY7. DTYEAR4. E8601DN10. E8601DZ25. NLDATM30."
SPSS_DATES = "DATE11 ADATE10 EDATE10 SDATE10 JDATE7 MOYR8 QYR8 WKYR10 DATETIME20"


@pytest.mark.parametrize(
    ("suffix", "display", "epoch", "unit"),
    [
        *((".xpt", x, "1960-01-01", DAY) for x in SAS_DATES.split()),
        *((".xpt", x, "1960-01-01", 1) for x in SAS_DATETIMES.split()),
        *((".sav", x, "1582-10-14", 1) for x in SPSS_DATES.split()),
        (".por", "MOYR8", "1582-10-14", 1),
        (".dta", "%-tdDD/NN/CCYY", "1960-01-01", DAY),
        (".dta", "%d", "1960-01-01", DAY),
    ],
)
def test_every_date_format_gives_dates(saved, suffix, display, epoch, unit):
    quarters = pd.date_range("2023-07-01", periods=4, freq="QS")[STEP]
    path = saved(suffix, display, time=seconds_since(epoch, quarters) / unit)
    assert read(path, **ROLES).to_frame().time.tolist() == quarters.tolist()


@pytest.mark.parametrize(
    ("suffix", "display"),
    [(".xpt", "YEARF8."), (".xpt", "BEST12."), (".sav", "WKDAY9"), (".sav", "MONTH9")],
)
def test_other_formats_leave_numbers(saved, suffix, display):
    assert read(saved(suffix, display, time=1 + STEP), **ROLES).times[0].tolist() == [1, 2, 3, 4]


def test_seconds_under_a_format_for_days_are_refused(saved):
    days = pd.date_range("2024-01-01", periods=4)[STEP]
    seconds = seconds_since("1960-01-01", days)
    with pytest.raises(DataError, match="in row 1, which is no date in its format, DATE9"):
        read(saved(".xpt", "DATE9.", time=seconds), **ROLES)
    data = read(saved(".xpt", "DATETIME20.", time=seconds), **ROLES)
    assert data.to_frame().time.tolist() == days.tolist()


@pytest.mark.parametrize(
    ("first", "leaps"),
    [("1972-06-30 22:00", [0, 0, 1, 1]), ("2016-12-31 22:00", [26, 26, 27, 27])],
)
def test_statas_leap_seconds_are_taken_out(saved, first, leaps):
    hours = pd.date_range(first, periods=4, freq="h")[STEP]
    stored = 1000 * (seconds_since("1960-01-01", hours) + np.array(leaps)[STEP])
    data = read(saved(".dta", "%tC", time=stored), **ROLES)
    assert data.to_frame().time.tolist() == hours.tolist()


@pytest.mark.parametrize(
    ("suffix", "display", "epoch", "unit"),
    [
        (".xlsx", "yyyy-mm-dd hh:mm", "1899-12-30", 1),
        (".xlsx", "h:mm", "1899-12-30", 1),
        (".xpt", "DATETIME20.", "1960-01-01", 1),
        (".sav", "DATETIME20", "1582-10-14", 1),
        (".dta", "%tc", "1960-01-01", 0.001),
    ],
)
def test_times_that_are_a_few_milliseconds_short_are_whole(saved, suffix, display, epoch, unit):
    hours = pd.date_range("2024-01-31 22:00", periods=4, freq="h")[STEP]
    stored = (seconds_since(epoch, hours) - 0.003 * STEP) / unit
    data = read(saved(suffix, display, time=stored), **ROLES)
    assert data.to_frame().time.tolist() == hours.tolist()


def test_excel_durations_lose_their_drift_and_keep_real_fractions(saved):
    path = saved(".xlsx", "h:mm:ss.00", time=STEP * (HOUR - 0.004), state=PERSON + STEP / 100)
    data = read(path, **ROLES)
    assert data.times[0].tolist() == [0, HOUR, 2 * HOUR, 3 * HOUR]
    np.testing.assert_allclose(data.values["state"].ravel(), PERSON + STEP / 100)
