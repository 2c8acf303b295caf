"""Saved files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from cohorts import above, load
from safetensors import safe_open
from sklearn.linear_model import Ridge

import causalrl
from causalrl.storage import archive, migrations

VERSION_1 = Path(__file__).parents[1] / "version1"
VERSION_2 = Path(__file__).parents[1] / "version2"
VERSION_3 = Path(__file__).parents[1] / "version3"


def own_model(bend=1.0, site="carry", extra=()):
    edges = [(cause, "state") for cause in ("group", "state_prev")]
    edges += [(cause, "reward") for cause in ("state", "action", *extra)]
    scm = causalrl.SCM(nx.DiGraph(edges), sensitive="group", action="action", reward="reward")

    @scm.mechanism
    def state(group, state_prev):
        return dist.Normal(group + pyro.sample(site, dist.Normal(0.0, 1.0)) * state_prev, bend)

    return scm


def test_a_policy_decides_the_same_in_a_new_process(linear, tmp_path):
    linear.policy.save(tmp_path / "fair.policy")
    linear.frame.to_parquet(tmp_path / "visits.parquet")
    program = (
        "import causalrl, pandas; frame = pandas.read_parquet('visits.parquet');"
        "print(causalrl.load('fair.policy').action_probabilities(frame)[1].tolist())"
    )
    printed = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, check=True
    )
    assert (
        json.loads(printed.stdout) == linear.policy.action_probabilities(linear.frame)[1].tolist()
    )


def test_a_saved_policy_holds_no_records(linear, tmp_path):
    linear.policy.save(path := tmp_path / "fair.policy")
    assert path.stat().st_size < 16_000
    packed = path.read_bytes()
    assert not any(
        x.tobytes() in packed or repr(float(x)).encode() in packed
        for x in linear.frame.state.to_numpy()
    )


def test_baselines_networks_and_posteriors_come_back_whole(linear, tmp_path):
    neural = causalrl.fqi(linear.data, linear.posterior, gamma=0, q=causalrl.Neural((4,), epochs=2))
    for policy in (*causalrl.baselines(linear.data).values(), neural):
        policy.save(tmp_path / "one")
        assert (
            causalrl.load(tmp_path / "one")
            .action_probabilities(linear.frame)
            .equals(policy.action_probabilities(linear.frame))
        )
    linear.posterior.save(tmp_path / "posterior")
    loaded, few = causalrl.load(tmp_path / "posterior"), linear.data.take(slice(20))
    assert loaded.counterfactuals(few).identical(linear.posterior.counterfactuals(few))
    assert loaded.diagnostics.equals(linear.posterior.diagnostics)


def test_version_1_files_still_open():
    frame = pd.read_csv(VERSION_1 / "visits.csv")
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    for name, model in {"fair": None, "budget": None, "neural": own_model()}.items():
        policy = causalrl.load(VERSION_1 / f"{name}.policy", model=model)
        np.testing.assert_allclose(policy.action_probabilities(frame), expected[name])
    decision = causalrl.load(VERSION_1 / "fair.policy").decide(
        frame.iloc[1], expected["memory"], previous_action=frame.action[0]
    )
    np.testing.assert_allclose(list(decision.probabilities.values()), expected["fair"][1])
    posterior = causalrl.load(VERSION_1 / "fit.posterior")
    np.testing.assert_allclose(posterior.parameters["state.location"], expected["location"])
    found = posterior.counterfactuals(
        load(frame, states=["state", "ward", "dose"], covariates="age"), draws=1
    )
    np.testing.assert_allclose(
        found.state.isel(time=0).to_numpy().ravel(), expected["first states"]
    )


def test_a_version_1_baseline_knows_the_range_of_its_training():
    saved = archive.read(VERSION_1 / "budget.policy")
    fair = saved.pop("familiar")["ranges"]["state"]
    saved["critics"] = saved["critics"][1:]
    migrations.MIGRATIONS[0](saved)
    np.testing.assert_allclose(saved["familiar"]["ranges"]["state"], fair, atol=0.5)


def test_a_version_1_policy_saved_again_keeps_its_decisions_and_its_memories(tmp_path):
    frame = pd.read_csv(VERSION_1 / "visits.csv")
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    causalrl.load(VERSION_1 / "fair.policy").save(tmp_path / "again")
    policy = causalrl.load(tmp_path / "again")
    np.testing.assert_allclose(policy.action_probabilities(frame), expected["fair"])
    decision = policy.decide(frame.iloc[1], expected["memory"], previous_action=frame.action[0])
    np.testing.assert_allclose(list(decision.probabilities.values()), expected["fair"][1])


def staged_model():
    """What version 2 added: a second lag, a stage, a derived node and a class saved as data."""
    parents = {
        "state": ["group", "state_prev", "state_prev2", "total_prev"],
        "late": ["group", "state"],
        "total": ["total_prev", "action"],
        "reward": ["state", "late", "action"],
    }
    graph = nx.DiGraph((cause, node) for node, causes in parents.items() for cause in causes)
    roles = {"sensitive": "group", "action": "action", "reward": "reward"}
    scm = causalrl.SCM(graph, **roles, stages={"late": [2, 3]})
    scm.initial(lambda action: action, node="total")
    scm.mechanism(lambda total_prev, action: total_prev + action, node="total")
    scm.mechanism(causalrl.Default(additive=True), node="late", stages=[3])
    return scm


@pytest.mark.filterwarnings("ignore:Nobody has 'late'")
def test_version_2_files_still_open():
    frame = pd.read_csv(VERSION_2 / "visits.csv")
    expected = json.loads((VERSION_2 / "expected.json").read_text())
    policy = causalrl.load(VERSION_2 / "fair.policy", model=staged_model())
    np.testing.assert_allclose(policy.action_probabilities(frame), expected["fair"])
    decision = policy.decide(frame.iloc[2], expected["memory"], previous_action=frame.action[1])
    assert decision.memory["arrays"].keys() == expected["next"].keys()
    for key, values in expected["next"].items():
        np.testing.assert_allclose(decision.memory["arrays"][key], values)
    posterior = causalrl.load(VERSION_2 / "fit.posterior", model=staged_model())
    found = posterior.counterfactuals(load(frame, states=["state", "late"]), draws=1)
    np.testing.assert_allclose(found.state.to_numpy().ravel(), expected["states"])


@pytest.mark.filterwarnings("ignore:These groups have only")
def test_version_2_files_with_history_and_a_copula_for_each_group_still_open():
    folder = VERSION_2 / "history"
    frame = pd.read_csv(folder / "visits.csv")
    expected = json.loads((folder / "expected.json").read_text())
    policy, posterior = (causalrl.load(folder / name) for name in ("fair.policy", "fit.posterior"))
    np.testing.assert_allclose(policy.action_probabilities(frame)[1], expected["fair"])
    decision = policy.decide(frame.iloc[2], expected["memory"], previous_action=frame.action[1])
    for key, values in expected["next"].items():
        np.testing.assert_allclose(decision.memory["arrays"][key], values)
    found = posterior.counterfactuals(load(frame, states=["state", "y"]), draws=1)
    np.testing.assert_allclose(found.y.to_numpy().ravel(), expected["y"])


DESIGNS = json.loads((VERSION_2 / "designs/expected.json").read_text())


@pytest.mark.parametrize("name", DESIGNS)
def test_version_2_files_of_every_design_and_kind_of_policy_still_open(name):
    policy, expected = causalrl.load(VERSION_2 / f"designs/{name}.policy"), DESIGNS[name]
    rows = causalrl.data.read_table(VERSION_2 / f"designs/{name}.csv", policy.schema)
    np.testing.assert_allclose(policy.action_probabilities(rows), expected["chances"], atol=1e-9)
    first, second = rows[:2].to_dict("records")
    decision = policy.decide(second, expected["memory"], previous_action=first["action"])
    np.testing.assert_allclose(
        [*decision.probabilities.values()], expected["chances"][1], atol=1e-9
    )
    with pytest.raises(causalrl.DataError, match="far outside the training data"):
        policy.decide(first | {"state": -999}, first_visit=True)


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
def test_a_version_2_posterior_keeps_its_design():
    design = {"cluster": "site", "weights": "w", "terminal": "status", "endings": {"died": -3}}
    people = load(pd.read_csv(VERSION_2 / "designs/people.csv"), step="irregular", **design)
    found = causalrl.load(VERSION_2 / "designs/irregular.posterior").counterfactuals(
        people, draws=1
    )
    np.testing.assert_allclose(found.state[..., 1].values.ravel(), DESIGNS["irregular"]["worlds"])


@pytest.mark.parametrize("name", ["paused", "kept", "survival", "wide", "dosed", "combined"])
def test_version_3_files_still_open(name):
    expected = json.loads((VERSION_3 / "expected.json").read_text())[name]
    policy = causalrl.load(VERSION_3 / f"{name}.policy")
    rows = causalrl.data.read_table(VERSION_3 / f"{name}.csv", policy.schema)
    chances = policy.action_probabilities(rows).iloc[:, 1]
    np.testing.assert_allclose(chances, np.array(expected["chances"], float), atol=1e-9)
    taken = tuple(expected["taken"]) if policy.schema.treatments else expected["taken"]
    decision = policy.decide(expected["visit"], expected["memory"], previous_action=taken)
    assert list(decision.probabilities.values()) == pytest.approx(expected["next"])
    posterior = causalrl.load(VERSION_3 / f"{name}.posterior")
    sums = {site: np.asarray(x).sum() for site, x in posterior.parameters.items()}
    assert sums == pytest.approx(expected["parameters"])
    doses = policy.schema.actions if policy.schema.dosed else None
    assert posterior.schema.with_doses(doses) == policy.schema
    assert np.isfinite(posterior.simulate(5, horizon=2).rewards[:, 0]).all()


@pytest.mark.parametrize("name", ["searched", "tree"])
def test_version_3_policies_that_read_a_second_state_still_open(name):
    expected = json.loads((VERSION_3 / "searched.json").read_text())[name]
    policy = causalrl.load(VERSION_3 / f"{name}.policy")
    rows = causalrl.data.read_table(VERSION_3 / "searched.csv", policy.schema)
    np.testing.assert_allclose(policy.action_probabilities(rows)[1], expected["chances"], atol=1e-9)
    decision = policy.decide(rows.iloc[1], expected["memory"], previous_action=rows.action.iloc[0])
    assert decision.probabilities[1] == pytest.approx(expected["chances"][1])


def keys_of(tree, path=""):
    if isinstance(tree, dict):
        return {path}.union(*(keys_of(part, f"{path}/{key}") for key, part in tree.items()))
    return (
        {path}.union(*(keys_of(part, path) for part in tree)) if isinstance(tree, list) else {path}
    )


@pytest.mark.parametrize(
    "path",
    [*VERSION_3.glob("*.po*"), *(VERSION_2 / "designs").glob("*.po*")],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_a_file_that_is_saved_again_keeps_its_keys(path, tmp_path):
    causalrl.load(path).save(tmp_path / "again")
    before, after = (keys_of(archive.read(file)) for file in (path, tmp_path / "again"))
    assert before <= after


def test_a_new_process_opens_each_kind_of_policy_as_its_own_class():
    paths = [*VERSION_3.glob("*.policy"), *(VERSION_2 / "designs").glob("*.policy")]
    program = (
        "import causalrl, sys; print(*(type(causalrl.load(x)).__name__ for x in sys.argv[1:]))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", program, *paths], capture_output=True, check=True, text=True
    )
    assert set(printed.stdout.split()) >= {"Greedy", "Smooth", "Confident", "Tree"}


def test_a_memory_from_a_later_release_is_refused(linear):
    first, second = linear.frame[:2].to_dict("records")
    memory = linear.policy.decide(first).memory
    assert memory["version"] == 1
    with pytest.raises(causalrl.DataError, match=r"has version 2.*Upgrade"):
        linear.policy.decide(second, memory | {"version": 2}, previous_action=0)


def test_a_custom_model_must_be_passed_and_must_match(linear, tmp_path):
    policy = causalrl.fqi(linear.data, own_model().fit(linear.data, draws=5))
    policy.save(path := tmp_path / "own.policy")
    assert (
        causalrl.load(path, model=own_model())
        .action_probabilities(linear.frame)
        .equals(policy.action_probabilities(linear.frame))
    )
    wrong = {
        "model=scm": None,
        "other values": own_model(bend=2.0),
        "sites": own_model(site="slope"),
        "graph differs": own_model(extra=["group"]),
    }
    for cause, model in wrong.items():
        with pytest.raises(causalrl.ModelError, match=cause):
            causalrl.load(path, model=model)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: x[:-20], "damaged or incomplete"),
        (lambda x: b"", "damaged or incomplete"),
        (lambda x: x[:-1] + bytes([x[-1] ^ 1]), "altered"),
        (lambda x: x.replace(b"decision", b"Decision"), "altered"),
        (lambda x: x.replace(b'"version":"3"', b'"version":"4"'), "version 4, newer"),
    ],
)
def test_a_spoilt_file_is_refused(linear, tmp_path, spoil, cause):
    linear.policy.save(path := tmp_path / "fair.policy")
    with safe_open(path, "numpy") as file:
        assert file.metadata()["format"] == "causalrl"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(causalrl.CausalRLError, match=cause):
        causalrl.load(path)


def test_an_interrupted_save_leaves_the_old_file_whole(linear, tmp_path, monkeypatch):
    linear.policy.save(path := tmp_path / "fair.policy")
    before = path.read_bytes()

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        linear.posterior.save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_code_is_not_saved(linear, tmp_path):
    for policy in above(0), causalrl.fqi(linear.data, linear.posterior, gamma=0, q=Ridge()):
        with pytest.raises(causalrl.CausalRLError, match="is code"):
            policy.save(tmp_path / "one")
