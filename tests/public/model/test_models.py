"""Each example model, fitted to data whose truth is known."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import causalrl
from causalrl.cli import main

pytestmark = pytest.mark.filterwarnings("error::causalrl.CausalRLWarning")

MODELS = Path(__file__).parents[3] / "models"
BENCHMARKS = {"linear": "linear", "spread": "spread", "nonlinear": "root"}
STORIES = [
    "admissions",
    "carry_over",
    "clinic",
    "confounded",
    "dosing",
    "hidden_state",
    "law_school",
    "lending",
]

# By group, then action.
LINEAR = {
    "state.level": [[-0.9, -0.7], [-0.1, 0.5]],
    "state.slope": [[0.2, 0.5], [0.5, 0.8]],
    "reward.level": [[-0.3, 0.2], [0.2, -0.3]],
    "reward.slope": [[0.3, 1.0], [0.5, 1.2]],
}
COEFFICIENTS = {
    "linear": LINEAR | {"state.initial.noise": 1, "state.noise": 1, "reward.noise": 1},
    "spread": LINEAR
    | {"state.initial.noise": [0.5, 1.5], "state.noise": [0.5, 1.5], "reward.noise": 1},
    "nonlinear": {
        "state.level": [[-0.6, -1.4], [0.6, -1.0]],
        "state.slope": [[0.2, 0.8], [0.4, 1.8]],
        "reward.level": [[-0.05, 0.25], [1.15, -0.15]],
        "reward.slope": [[0.0, 0.6], [-1.25, -0.15]],
        "reward.noise": 0,
    },
}


def load(name):
    return runpy.run_path(str(MODELS / f"{name}.py"))


def truth_of(name):
    file = load(name)
    return file["scm"].given(
        file["parameters"], levels=file["levels"], numeric=file.get("numeric", ())
    )


def test_every_file_is_tested_and_listed():
    names = sorted(path.stem for path in MODELS.glob("*.py"))
    assert names == sorted([*BENCHMARKS, *STORIES, "flow", "tumour"])
    assert all(f"`{name}.py`" in (MODELS / "README.md").read_text() for name in names)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_is_recovered_from_2000_people(name):
    data, worlds = causalrl.process(BENCHMARKS[name]).simulate_worlds(2000)
    posterior = load(name)["scm"].fit(data)
    for site, true in COEFFICIENTS[name].items():
        np.testing.assert_allclose(posterior.parameters[site].mean(0), true, atol=0.1, err_msg=site)
    # One step says less: a group's sample mean has a standard error of up to 0.05.
    means = [data.values["state"][data.world == group, 0].mean() for group in (0, 1)]
    np.testing.assert_allclose(
        posterior.parameters["state.initial.level"].mean(0), means, atol=0.01
    )
    found = posterior.counterfactuals(data, draws=50)["state"].mean("draw").values
    errors = found - np.stack([world.values["state"] for world in worlds.values()])
    assert np.sqrt(np.mean(errors[1 - data.world, np.arange(2000)] ** 2)) < 0.1


@pytest.mark.parametrize("name", STORIES)
def test_the_example_parameters_are_recovered(name):
    file = load(name)
    data = truth_of(name).simulate(1000, horizon=1 if name in ("admissions", "law_school") else 3)
    found = file["scm"].fit(data).parameters
    for site, true in file["parameters"].items():
        assert (abs(found[site].mean(0) - true) < 4 * found[site].std(0)).all(), site


def test_a_tumours_own_rates_are_learnt_from_its_first_days():
    scm = load("tumour")["scm"]
    parameters = {
        "rates.means": [[0.6, 1.0, 2.8]] * 3,
        "rates.spreads": [0.3, 0.4, 0.1],
        "rates.correlation": np.eye(3),
        "volume.initial.level": 3.0,
        "volume.initial.spread": 1.0,
        "volume.noise": 0.01,
    }
    levels = {"type": [1, 2, 3], "treatment": ["both", "chemo", "none", "radio"]}
    truth = scm.given(parameters, levels=levels)
    data = truth.simulate(60, horizon=10)
    futures = truth.forecast(data, do={"treatment": "radio"}, draws=50)["volume"].sel(ahead=1)
    spreads = futures.std("draw").values / data.values["volume"]
    assert spreads[:, 0].mean() == pytest.approx(2.4 * 0.04, rel=0.1)
    assert spreads[:, -1].mean() < 0.015


def test_equally_talented_candidates_get_the_same_fair_state_and_decision():
    truth = truth_of("admissions")
    pair = pd.DataFrame(
        {"id": [0, 1], "time": 0, "sex": ["female", "male"], "score": [1500, 1550]}
    ).assign(admit=[0, 1], success=[0.0, 1.0])
    cohort = truth.simulate(2000, horizon=1)
    frame = pd.concat([pair, cohort.to_frame().dropna().assign(id=lambda x: x["id"] + 2)])
    roles = {"sensitive": "sex", "states": "score", "action": "admit", "reward": "success"}
    data = causalrl.Trajectories.from_frame(frame, id="id", time="time", **roles)
    for model, tolerance in [(truth, 1e-9), (load("admissions")["scm"].fit(data), 8)]:
        fair = model.fair_table(data)[["score[female]", "score[male]"]][:2]
        np.testing.assert_allclose(fair, [[1500, 1550]] * 2, atol=tolerance, rtol=0)

    scores = np.arange(1200.5, 1600, 10)
    women = pd.DataFrame({"id": range(40), "time": 0, "sex": "female", "score": scores})
    women, policy = women.assign(admit=None, success=None), causalrl.fqi(data, truth)
    admitted = policy.action_probabilities(women)[1]
    assert admitted.equals(
        policy.action_probabilities(women.assign(sex="male", score=scores + 50))[1]
    )
    assert (admitted.to_numpy() == (scores > 1380)).mean() > 0.9


def test_in_the_clinic_the_same_person_reports_less_pain_in_group_b():
    truth = truth_of("clinic")
    data, true = truth.simulate_worlds(3000, horizon=3)
    worlds = truth.counterfactuals(data).isel(draw=0)
    assert (worlds["pain"].diff("world") <= 0).all()
    assert set(np.unique(worlds["pain"])) == {0, 1, 2, 3, 4}
    for state in ("pain", "sleepless"):
        for group, other in true.items():
            found = float(worlds[state].sel(world=group).mean())
            assert found == pytest.approx(other.values[state].mean(), abs=0.03)


def test_in_law_school_knowledge_says_nothing_of_race_or_of_the_outcome_itself():
    data = truth_of("law_school").simulate(1500)
    posterior, frame = load("law_school")["scm"].fit(data), data.to_frame()
    knowledge = posterior.fair_table(data)["knowledge"]
    assert abs(np.corrcoef(knowledge, frame["race"] == "A")[0, 1]) < 0.05
    assert np.corrcoef(frame["LSAT"], frame["race"] == "A")[0, 1] > 0.3
    assert np.corrcoef(knowledge, frame["ZFYA"])[0, 1] > 0.4
    roles = {"sensitive": ["race", "sex"], "states": ["LSAT", "UGPA"], "reward": "ZFYA"}
    flipped = causalrl.Trajectories.from_frame(frame.assign(ZFYA=-frame["ZFYA"]), **roles)
    assert posterior.fair_table(flipped)["knowledge"].equals(knowledge)


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
@pytest.mark.long
def test_the_command_line_audits_with_a_model_file(tmp_path, capsys):
    truth_of("lending").simulate(300, horizon=3).to_csv(tmp_path / "loans.csv")
    roles = "--id id --time time --sensitive group --states income score --action loan"
    options = [*roles.split(), "--reward", "profit", "--json", "--effort", "0.1"]
    code = main(
        ["audit", str(tmp_path / "loans.csv"), *options, "--model", str(MODELS / "lending.py")]
    )
    policies = json.loads(capsys.readouterr().out)["policies"]
    assert code == 0
    assert policies["fair"]["unfairness"]["mean"] < 0.05 < policies["unaware"]["unfairness"]["mean"]
