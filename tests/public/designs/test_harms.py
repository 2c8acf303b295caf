"""A reward that is a harm: everything mirrors the study whose reward is its negative."""

import numpy as np
import pandas as pd
import pytest
from cohorts import fitted, load, table
from matplotlib.figure import Figure

import causalrl
from causalrl.interop.gymnasium import Environment


@pytest.fixture(scope="module")
def study():
    """Treatment lowers a depression score of 20 by twice the state."""
    rng = np.random.default_rng(0)
    group, action = rng.integers(2, size=400), rng.integers(2, size=(400, 3))
    state = rng.normal(size=action.shape) + 0.5 * group[:, None]
    harm = 20 - 2 * action * state + rng.normal(size=action.shape)
    frame = table(group, state=state, action=action, reward=harm)
    data = load(frame, lower_is_better=True)
    return frame, data, fitted(data)


def long(name):
    return pytest.param(name, marks=pytest.mark.long)


TRAINING = {
    "default": causalrl.fqi,
    "confident": lambda *x: causalrl.fqi(*x, confidence=0.9),
    "simulated": lambda *x: causalrl.fqi(*x, simulate=True),
    "capacity": lambda *x: causalrl.fqi(*x, capacity={1: 0.4}),
    "budget": lambda *x: causalrl.fqi(*x, budget=0.15),
    "neural": lambda *x: causalrl.fqi(*x, q=causalrl.Neural()),
    "unaware": lambda data, _: causalrl.baselines(data)["unaware"],
    "tree": lambda *x: causalrl.decision_tree(causalrl.fqi(*x), x[0]),
}


@pytest.mark.parametrize(
    "kind",
    [
        "default",
        "confident",
        "unaware",
        *map(long, ["simulated", "capacity", "budget", "neural", "tree"]),
    ],
)
def test_every_learner_treats_those_whom_it_helps(study, kind):
    frame, data, posterior = study
    treated = TRAINING[kind](data, posterior).action_probabilities(frame)[1].to_numpy()
    assert treated[frame.state > 1.2].mean() > 0.85 and treated[frame.state < -0.7].mean() < 0.15


def test_values_keep_their_units_and_a_gain_is_a_fall(study, tmp_path):
    frame, data, posterior = study
    posterior.save(tmp_path / "posterior")
    mirror = load(frame.assign(reward=-frame.reward))
    harm, good = (
        causalrl.audit(causalrl.fqi(rows, model), model, rows, gamma=1)
        for rows, model in [(data, causalrl.load(tmp_path / "posterior")), (mirror, fitted(mirror))]
    )
    assert 55 < harm.value.mean < 58 and harm.value.mean == pytest.approx(
        -good.value.mean, abs=0.15
    )
    assert harm.optimism >= 0 and harm.value.mean >= harm._performance.value.mean
    np.testing.assert_allclose(harm.values["mean"], -good.values["mean"], atol=0.2)
    for name in "gains", "gains_by_group":
        np.testing.assert_allclose(*(getattr(x, name)["mean"] for x in (harm, good)), atol=0.15)
    assert (harm.gains.lower > 0).all()
    np.testing.assert_allclose(*(x.advantages(3)["mean"] for x in (harm, good)), atol=0.2)
    assert "better than" in harm.confounding_sensitivity().conclusion

    axes = causalrl.plots.value_by_step(harm, ax=Figure().subplots())
    shown = [harm, harm.values, harm.value_by_group, harm.value_by_step, harm.to_html()]
    for words in [*map(str, shown), axes.get_ylabel()]:
        assert "lower is better" in words and "higher is better" not in words
    assert harm.to_dict()["lower_is_better"] and "higher is better" in repr(good)


def test_the_best_single_action_is_the_least_harmful(study):
    frame, *_ = study
    data = load(
        frame.assign(reward=frame.reward + 2 * frame.action * frame.state - frame.action),
        lower_is_better=True,
    )
    posterior = fitted(data)
    result = causalrl.audit(causalrl.fqi(data, posterior), posterior, data)
    assert result.action_shares[1] > 0.99
    assert result.gains["mean"]["best constant"] == pytest.approx(0, abs=0.02)


def test_an_environment_pays_the_negative(study):
    *_, posterior = study
    environment = Environment(posterior)
    environment.reset(seed=0)
    assert -30 < environment.step(0)[1] < -10


def test_a_model_that_does_not_know_of_the_harm_is_refused(study):
    frame, data, _ = study
    with pytest.raises(causalrl.DataError, match="lower_is_better=True"):
        causalrl.fqi(data, fitted(load(frame)))
    with pytest.raises(causalrl.DataError, match="True or False"):
        load(frame, lower_is_better="no")


def test_a_death_that_would_count_as_relief_is_refused(study):
    frame, *_ = study
    dies = (frame.time == 1) & (frame.id % 3 == 0) & (frame.action == 1)
    frame = frame.assign(died=dies)[~dies.shift(fill_value=False)]
    with pytest.raises(causalrl.DataError, match="a policy would seek one"):
        load(frame, terminal="died", lower_is_better=True)
    data = load(frame, terminal="died", lower_is_better=True, endings={1: 200})
    treated = causalrl.fqi(data, fitted(data), gamma=1).action_probabilities(frame)[1].to_numpy()
    assert treated[frame.time == 1].mean() < 0.05


@pytest.mark.parametrize(
    ("endings", "best", "value"), [({1: 1}, "slow", 1 - np.exp(-0.5)), ({1: 0}, "fast", 2.16)]
)
def test_with_times_the_harm_is_the_ending_or_else_the_wait(endings, best, value):
    rng = np.random.default_rng(1)
    arm = rng.choice(["fast", "slow"], 1500)
    lasted = rng.exponential(np.where(arm == "fast", 2.5, 10))
    frame = pd.DataFrame(
        {
            "g": rng.integers(2, size=1500),
            "arm": arm,
            "until": lasted.clip(max=5),
            "event": lasted < 5,
        }
    )
    roles = {"sensitive": "g", "states": [], "action": "arm", "end": "until", "terminal": "event"}
    with pytest.raises(causalrl.DataError, match="what the harm is"):
        causalrl.Trajectories.from_frame(frame, lower_is_better=True, **roles)
    data = causalrl.Trajectories.from_frame(frame, lower_is_better=True, endings=endings, **roles)
    posterior = fitted(data)
    result = causalrl.audit(causalrl.fqi(data, posterior, gamma=1), posterior, data, gamma=1)
    assert result.action_shares[best] > 0.99 and result.value.mean == pytest.approx(value, rel=0.1)
