"""A saved file holds nobody's date, and tells of an outlier only its rough size."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from cohorts import load, table

import causalrl
from causalrl.data import Column
from causalrl.data.extremes import Extent
from causalrl.mechanisms.regression.family import family_of
from causalrl.qlearning.positivity import find_violations
from causalrl.storage import archive

pytestmark = pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")

PEOPLE, STEPS = 120, 4
PLANTED = {"income": 9_137.0, "state": 651.9, "visits": 2_871.0, "grade": 437.0}
EARLIEST = pd.Timestamp("2017-03-19")


def planted(factor=1.0):
    """Four people who each have one far value, in all of their rows, and a lone first entrant."""
    rng = np.random.default_rng(0)
    shape = PEOPLE, STEPS
    group = np.arange(PEOPLE) % 2
    columns = {
        "income": rng.uniform(20, 60, (PEOPLE, 1)).repeat(STEPS, 1),
        "state": rng.normal(size=shape) + group[:, None],
        "visits": rng.poisson(3, shape) * 1.0,
        "grade": rng.integers(4, size=shape) * 1.0,
    }
    action = rng.integers(2, size=shape)
    reward = columns["state"] * (2 * action - 1) + rng.normal(size=shape)
    for person, (name, value) in enumerate(PLANTED.items(), 1):
        columns[name][person] = np.round(value * factor, int(name == "state"))
    frame = table(group, **columns, action=action, reward=reward)
    entry = pd.Timestamp("2020-01-06") + pd.to_timedelta(rng.permutation(PEOPLE) * 3, "D")
    entry = entry.where(np.arange(PEOPLE) > 0, EARLIEST)
    dates = entry[frame["id"]] + pd.to_timedelta(frame["time"].to_numpy() * 7, "D")
    return frame.assign(time=dates, id="patient-" + frame["id"].astype(str))


def saved(frame, folder):
    data = load(frame, states=["state", "visits", "grade"], covariates="income", real=list(PLANTED))
    posterior = causalrl.SCM.default(data).fit(data, draws=20, seed=0)
    fair = causalrl.fqi(data, posterior, gamma=0.5, effort=0.1)
    objects = {
        "posterior": posterior,
        "fair": fair,
        "neural": causalrl.fqi(data, posterior, gamma=0, q=causalrl.Neural((4,), epochs=2)),
        "tree": causalrl.decision_tree(fair, data),
        **causalrl.baselines(data, gamma=0.5),
    }
    for name, one in objects.items():
        one.save(folder / name)
    return [folder / name for name in objects]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return saved(planted(), tmp_path_factory.mktemp("planted"))


def parts(tree, path=()):
    """Every dict, list and value of a file's content, with the keys that lead to it."""
    yield path, tree
    if isinstance(tree, dict | list):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from parts(part, (*path, key))


def readings(path, part):
    """The numbers in a part, and those in the column's own units that can be worked out from it."""
    if isinstance(part, float | np.ndarray):
        yield from np.ravel(part)
    if isinstance(part, str) and path[-1] != "fitted_to":
        yield from map(float, re.findall(r"\d+\.?\d*", part.replace(",", "")))
    if not isinstance(part, dict):
        return
    if "offsets" in part and not part["levels"]:
        places = part["centre"] + part["spread"] * np.r_[part["low"], part["high"], part["knots"]]
        yield from np.exp(places) if part["log"] else places
    if "axes" in part:
        for axis, high in zip(part["axes"], part["high"], strict=True):
            if np.count_nonzero(axis) == 1:
                yield part["centre"][axis.argmax()] + high / axis.max()
    if part.get("name") == "count" and "floor" in part:
        yield (0.05 / part["floor"] / part["spread"]) ** 2 - 1


def test_no_file_holds_an_id_or_a_persons_date(files):
    dates = set(planted()["time"].groupby(planted()["id"]).min().nsmallest(10).astype(str))
    for path in files:
        packed = path.read_bytes()
        assert b"patient-" not in packed and b"2017" not in re.findall(rb"(\d{4})-\d\d-", packed)
        assert not any(date.encode() in packed for date in dates)


def test_no_file_holds_an_outlier(files):
    for path in files:
        packed = path.read_bytes()
        for value in PLANTED.values():
            assert np.float64(value).tobytes() not in packed
        for keys, part in parts(archive.read(path)):
            found = np.fromiter(readings(keys, part), float)
            for name, value in PLANTED.items():
                assert not np.isclose(found, value, 0.01, 0).any(), (path.name, keys, name)


def summaries(path):
    """What a file says of each column's place and size, apart from fitted weights."""
    names = {"centre", "spread", "low", "high", "limits", "bend", "floor", "start", "typical"}
    return {
        keys: part
        for keys, part in parts(archive.read(path))
        if names & set(keys[1:][-2:]) and isinstance(part, float | np.ndarray)
    }


@pytest.mark.long
def test_means_and_bounds_stay_put_when_the_outliers_move(files, tmp_path):
    """So no arithmetic on them gives an outlier. Fair states are left out, being fitted."""
    moved = saved(planted(1.03), tmp_path)
    for one, other in zip(files, moved, strict=True):
        if one.name in ("posterior", "unaware", "full"):
            before, after = summaries(one), summaries(other)
            shared = before.keys() & after.keys()
            assert len(shared) > 2
            for keys in shared:
                np.testing.assert_allclose(before[keys], after[keys], 1e-9, err_msg=str(keys))


def test_bounds_hold_every_value_and_count_people_not_rows():
    values = np.r_[np.linspace(0, 1, 50), np.linspace(700, 730, 20)]
    person = np.r_[np.arange(50), np.full(20, 50)]
    extent = Extent.of(values, person)
    assert extent.high < 1 and extent.centre < 1
    assert extent.bounds[0] <= 0 and 730 <= extent.bounds[1] < 2 * 730
    usual = Extent.of(np.random.default_rng(0).normal(size=500))
    assert (usual.centre, usual.spread) == (usual.values.mean(), usual.values.std())


@pytest.mark.parametrize(("rare", "listed"), [(4, True), (2.37, False), (437, False)])
def test_a_rare_value_is_listed_only_as_a_mark_of_the_scale(rare, listed):
    family = family_of(Column("grade"), np.r_[np.arange(200) % 4 + 1.0, rare + 1])
    assert (rare + 1 in family.values) == listed


def test_a_void_is_not_cut_at_an_outlier():
    rng = np.random.default_rng(0)
    age = np.r_[912.0, rng.uniform(30, 90, 299)]
    action = rng.integers(2, size=(300, 12)) * (age < 70)[:, None]
    action[0] = 1
    frame = table(np.arange(300) % 2, state=rng.normal(size=action.shape), action=action)
    data = load(frame.assign(age=age.repeat(12)), covariates="age", reward=None)
    violations = find_violations(data)
    cuts = re.findall(r"\d+\.?\d*", json.dumps([[x.condition, x.words] for x in violations]))
    assert violations and max(map(float, cuts)) < 90


@pytest.mark.parametrize(
    ("days", "origin"),
    [
        ([0] * 8, "2020-01-15"),
        ([-400] + [0] * 7, "2020-01-15"),
        ([0, 1, 2, 3, 4, 5, 6, 8], "2020-01-01"),
    ],
)
@pytest.mark.parametrize("design", [{}, {"step": "irregular", "unit": "1 week"}])
def test_time_counts_from_a_date_that_is_nobodys_own(days, origin, design):
    noise = np.random.default_rng(0).normal(size=(8, 3))
    frame = table(np.arange(8) % 2, state=noise, action=noise > 0, reward=noise**2)
    passed = pd.to_timedelta(np.take(days, frame["id"]) + 7 * frame["time"], "D")
    data = load(frame.assign(time=pd.Timestamp("2020-01-15") + passed), **design)
    assert data.schema.clock.origin == f"{origin}T00:00:00"
    assert (data.to_frame()["time"] == pd.Timestamp("2020-01-15") + passed).all()
