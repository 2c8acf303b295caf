"""A file's label or spelling that may be a blank or a value is refused until it is declared."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from causalrl import DataError
from causalrl.data import read, read_table

pytestmark = pytest.mark.filterwarnings("error")

PERSON, STEP = np.divmod(np.arange(80), 4)
TURN = (STEP + PERSON) % 4
"""Each person starts one further on, so that no step is blank for everyone."""
FRAME = pd.DataFrame(
    {
        "id": PERSON,
        "t": STEP,
        "g": PERSON % 2,
        "x": PERSON - STEP / 4,
        "a": (PERSON // 2 + STEP) % 2,
        "r": TURN % 3,
    }
)
ROLES = {"id": "id", "time": "t", "sensitive": "g", "states": "x", "action": "a", "reward": "r"}


def loaded(path, missing=None, real=None):
    return read(path, **ROLES, missing=missing, real=real)


def cells(path, column, **codes):
    """The first person's cells in a column, with None for a blank."""
    return [None if pd.isna(x) else x for x in loaded(path, **codes).to_frame()[column][:4]]


@pytest.fixture
def csv(tmp_path):
    def write(**columns):
        columns = {name: np.array(own, object)[TURN] for name, own in columns.items()}
        FRAME.assign(**columns).to_csv(tmp_path / "visits.csv", index=False)
        return tmp_path / "visits.csv"

    return write


@pytest.fixture(params=[pyreadstat.write_dta, pyreadstat.write_sav])
def labelled(request, tmp_path):
    def write(frame=FRAME, **labels):
        path = tmp_path / f"visits.{request.param.__name__[-3:]}"
        request.param(frame, path, variable_value_labels=labels)
        return path

    return write


def test_no_response_may_be_an_outcome(labelled):
    path = labelled(r={0: "No response", 1: "Partial response", 2: "Complete response"})
    with pytest.raises(DataError, match=r"row 1\..*missing={'r': \[0\]}.*real={'r': \[0\]}"):
        cells(path, "r")
    assert cells(path, "r", real={"r": [0]}) == [0, 1, 2, 0]
    assert cells(path, "r", missing={"r": [0]}) == [None, 1, 2, None]


@pytest.mark.parametrize(("keyword", "first"), [("real", 0), ("missing", -1)])
def test_new_rows_are_read_as_was_declared_in_training(labelled, keyword, first):
    path = labelled(FRAME.assign(x=TURN), x={0: "No response"})
    schema = loaded(path, **{keyword: {"x": [0]}}).schema
    assert read_table(path, schema).x.fillna(-1).tolist()[:4] == [first, 1, 2, 3]


def test_a_reward_whose_codes_contradict_some_labels(labelled):
    path = labelled(FRAME.assign(r=FRAME.r + 1), r={1: "Yes", 2: "No", 3: "Unsure"})
    with pytest.raises(DataError, match=r"'No' as 2.*real={'r': \[2\]}.*missing={'r': \[3\]}"):
        cells(path, "r")
    assert cells(path, "r", real={"r": [2]}) == [1, 2, 3, 1]
    assert cells(path, "r", missing={"r": [3]}) == [1, 0, None, 1]


@pytest.mark.parametrize("code", [99, "Unscheduled"])
def test_the_label_of_a_code_that_the_user_calls_missing_plays_no_part(labelled, code):
    path = labelled(t={k: f"Week {4 * k}" for k in range(4)} | {99: "Unscheduled"})
    assert cells(path, "t", missing={"t": [code]}) == [0, 4, 8, 12]


@pytest.mark.parametrize("text", ["NA", "n/a", "-", "?", "Null"])
def test_a_spelling_that_may_be_a_label(csv, text):
    path = csv(x=["low", text, "high", "low"])
    with pytest.raises(DataError, match=r"in row 3\. .*missing={'x': .*real={'x': "):
        cells(path, "x")
    assert cells(path, "x", real={"x": [text]}) == ["low", text, "high", "low"]
    assert cells(path, "x", missing={"x": [text]}) == ["low", None, "high", "low"]


def test_numbers_show_how_a_file_spells_a_blank_unless_its_labels_look_alike(csv):
    assert cells(csv(x=["low", "NA", "high", "NaN"], r=[0, "NA", 1, 2]), "x")[1::2] == [None] * 2
    path = csv(x=["EU", "NA", "AS", "EU"], r=[0, "NA", 1, 2])
    with pytest.raises(DataError, match=r"real={'x': \['NA'\]}"):
        cells(path, "x")
    assert cells(path, "x", real={"x": ["NA"]}) == ["EU", "NA", "AS", "EU"]


@pytest.mark.parametrize("text", ["None", "-"])
def test_a_spelling_that_may_be_zero(csv, text):
    path = csv(r=[5, text, 20, 1])
    with pytest.raises(DataError, match=r"in row 3, and never a 0.*write 0.*missing={'r': "):
        cells(path, "r")
    assert cells(path, "r", missing={"r": [text]}) == [5, None, 20, 1]
    assert cells(csv(r=[5, 0, 20, 1]), "r") == [5, 0, 20, 1]
    assert cells(csv(r=[5, text, 20, 0]), "r") == [5, None, 20, 0]
