"""Seeded properties of random ragged cohorts: round trips, row order and units."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from causalrl.data import Trajectories, histories, read

pytestmark = pytest.mark.filterwarnings("ignore::causalrl.errors.CausalRLWarning")

ROLES = {
    "id": "id",
    "time": "time",
    "sensitive": ["group", "sex"],
    "covariates": ["age"],
    "states": ["x", "mood", "awake"],
    "action": "action",
    "reward": "reward",
}


@pytest.fixture(params=range(12))
def case(request):
    """A sorted table with late entry, dropout, skipped visits and missing cells; its keywords."""
    seed = request.param
    rng, layout, rows = np.random.default_rng(seed), ["decision", "outcome"][seed % 2], []
    actions = [[0, 1, 2], ["=up", "down", "none"], [-0.5, 2.0], [False, True]][seed // 2 % 4]
    for person in range(30):
        entry, length = rng.integers(5), rng.integers(1, 9)
        for step in range(length):
            if 0 < step < length - 1 and rng.random() < 0.15:
                continue
            when = int(entry + step)
            cells = {
                "x": rng.normal(),
                "mood": str(rng.choice(["good", "bad"])),
                "awake": bool(rng.integers(2)),
                "action": actions[rng.integers(len(actions))],
                "reward": rng.normal(),
            }
            blank = {name for name in cells if rng.random() < 0.15}
            blank |= {"action", "reward"} if layout == "outcome" and step == 0 else set()
            rows.append(
                {
                    "id": [person, f"{person:03d}"][seed // 3 % 2],
                    "time": [
                        when,
                        when / 4,
                        pd.Timestamp("2024-01-15") + pd.DateOffset(months=when),
                    ][seed % 3],
                    "group": "ab"[person % 2],
                    "sex": person // 2 % 2,
                    "age": 20.5 + person,
                    **{name: None if name in blank else cell for name, cell in cells.items()},
                }
            )
    return pd.DataFrame(rows), ROLES | {"layout": layout}


def cells(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


def test_table_comes_back(case):
    frame, roles = case
    assert cells(Trajectories.from_frame(frame, **roles).to_frame()) == cells(frame)


def test_row_order_does_not_matter(case):
    frame, roles = case
    data, shuffled = Trajectories.from_frame(frame, **roles), frame.sample(frac=1, random_state=0)
    assert Trajectories.from_frame(shuffled, **roles).digest == data.digest
    assert Trajectories.from_frame(frame.assign(x=-frame["x"]), **roles).digest != data.digest
    served, person, step = histories(shuffled, data.schema)
    assert_array_equal(served.values["x"][person, step], shuffled["x"])
    assert_array_equal(served.values["action"], data.values["action"])


def test_units_change_only_their_own_column(case):
    frame, roles = case
    scaled = frame.assign(x=1e6 * frame["x"])
    if frame["time"].dtype.kind != "M":
        scaled["time"] = 7 * frame["time"] + 1000
    data, other = (Trajectories.from_frame(table, **roles) for table in (frame, scaled))
    assert_array_equal(other.present, data.present)
    assert_allclose(other.values["x"], 1e6 * data.values["x"])
    assert_array_equal(other.rewards, data.rewards)


def test_the_other_layout_holds_the_same_decisions(case):
    frame, roles = case
    data = Trajectories.from_frame(frame, **roles)
    layout = "outcome" if roles["layout"] == "decision" else "decision"
    other = Trajectories.from_frame(data.to_frame(layout), **roles | {"layout": layout})
    assert_array_equal(other.acted.sum(1), data.acted.sum(1))
    for name in "x", "action", "reward":
        assert_array_equal(other.values[name][other.acted], data.values[name][data.acted])


def test_csv_comes_back(case, tmp_path):
    frame, roles = case
    data = Trajectories.from_frame(frame, **roles)
    data.to_csv(tmp_path / "cohort.csv")
    assert read(tmp_path / "cohort.csv", **roles).digest == data.digest
