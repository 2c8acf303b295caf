"""Forecasts, against the closed forms of an autoregression."""

import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import pyro.distributions as dist
import pytest
from declaring import LEVELS, declare, example, read

import causalrl


@pytest.fixture(scope="module")
def chain():
    scm = declare(x="g x_prev a_prev", r="x a", a="x")
    scm.initial(lambda g: dist.Normal(1.0 * g, 1.0), node="x")
    scm.mechanism(
        lambda g, x_prev, a_prev: dist.Normal(0.5 * x_prev + a_prev + 0 * g, 1.0), node="x"
    )
    scm.mechanism(lambda x: dist.Bernoulli(logits=x), node="a")
    scm.mechanism(lambda x, a: dist.Normal(x - a, 0.01), node="r")
    truth = scm.given(levels=LEVELS)
    return truth, truth.simulate(30, horizon=4)


def assert_normal(draws, mean, sd):
    scores = (draws.values - mean) / sd
    assert abs(scores.mean(0)).max() < 4.5 / np.sqrt(len(scores))
    assert scores.std() == pytest.approx(1, abs=0.03)


def test_a_plan_gives_the_closed_form(chain):
    truth, data = chain
    x = data.values["x"]
    found = truth.forecast(data, steps=2, do={"a": [1, 0]}, draws=500)
    assert found["x"].dims == ("draw", "id", "time", "ahead")
    assert found["ahead"].values.tolist() == [1, 2]
    assert_normal(found["x"].sel(ahead=1), 0.5 * x + 1, 1)
    assert_normal(found["x"].sel(ahead=2), 0.25 * x + 0.5, 1.25**0.5)
    assert_normal(found["r"].sel(ahead=1), x - 1, 0.01)


def test_by_default_the_logged_care_decides_and_the_recorded_action_is_not_known(chain):
    truth, data = chain
    shares = truth.forecast(data, draws=1000)["a"].astype(float).mean("draw").values[..., 0]
    np.testing.assert_allclose(shares, 1 / (1 + np.exp(-data.values["x"])), atol=0.07)


class Summing(causalrl.Policy):
    """Acts if the states so far add up to more than 0."""

    def step(self, now, previous_action, memory):
        total = now["x"].to_numpy() + (memory["total"] if memory else 0)
        return (total > 0).astype(int), {"total": total}


def test_a_policy_carries_its_memory_from_the_records_into_the_future(chain):
    truth, data = chain
    found = truth.forecast(data, steps=2, policy=Summing(), draws=5)
    totals = data.values["x"].cumsum(1)
    assert (found["a"].sel(ahead=1).values == (totals > 0)).all()
    assert (found["a"].sel(ahead=2).values == (totals + found["x"].sel(ahead=1).values > 0)).all()


def test_a_blank_is_inferred_from_the_rows_up_to_it_and_from_no_later_one(chain):
    truth, data = chain
    frame = data.to_frame()
    frame.loc[frame["time"] == 2, "x"] = np.nan
    found = truth.forecast(read(frame), do={"a": 0}, draws=500)["x"].sel(ahead=1)
    x, a = data.values["x"], data.taken
    assert_normal(found.sel(time=2), 0.25 * x[:, 1] + 0.5 * a[:, 1], 1.25**0.5)
    assert_normal(found.sel(time=3), 0.5 * x[:, 3], 1)


def test_a_recorded_state_tells_of_a_blank_one_through_the_copula():
    scm = declare(x="g x_prev", y="g")
    scm.initial(lambda g: dist.Normal(0.0 * g, 1.0), node="x")
    scm.mechanism(lambda g, x_prev: dist.Normal(x_prev + 0 * g, 0.1), node="x")
    scm.mechanism(lambda g: dist.Normal(0.0 * g, 1.0), node="y")
    copula = np.array([[[[1, 0.7], [0.7, 1]]], [np.eye(2)]])
    truth = scm.given({"copula": copula}, levels={"g": [0, 1]})
    frame = truth.simulate(60, horizon=2).to_frame()
    frame.loc[frame["time"] == 0, "x"] = np.nan
    data = read(frame, ["x", "y"])
    found = truth.forecast(data, draws=200)["x"].sel(time=0, ahead=1).mean("draw")
    assert np.polyfit(data.values["y"][:, 0], found, 1)[0] == pytest.approx(0.7, abs=0.1)


def test_after_an_ending_all_is_blank():
    graph = nx.DiGraph([("g", "x"), ("x", "died"), ("a", "r")])
    scm = causalrl.SCM(graph, sensitive="g", action="a", reward="r", terminal="died")
    scm.mechanism(lambda g: dist.Normal(1.0 * g, 1.0), node="x")
    scm.mechanism(lambda x: dist.Bernoulli(0.3 + 0 * x), node="died")
    scm.mechanism(lambda a: dist.Normal(1.0 * a, 1.0), node="r")
    truth = scm.given(levels=LEVELS)
    data = truth.simulate(40, horizon=3)
    found = truth.forecast(data, steps=3, do={"a": 1}, draws=200)
    np.testing.assert_allclose(
        found["x"].sel(time=0).notnull().mean(["draw", "id"]), 0.7 ** np.arange(1, 4), atol=0.02
    )
    assert (found["r"].sel(ahead=1).notnull().all("draw").values == data.followed).all()


def test_recorded_actions_tell_of_their_hidden_cause():
    _, truth = example("confounded")
    data = truth.simulate(1500, horizon=4)
    found = truth.forecast(data, do={"treat": 0}, draws=30)["health"].sel(time=3, ahead=1)
    errors = data.rewards[:, 3] - 0.4 * data.taken[:, 3] - found.mean("draw").values
    assert abs(np.corrcoef(errors, data.taken[:, :3].sum(1))[0, 1]) < 0.07
    assert errors.std() == pytest.approx(float(found.std("draw", ddof=1).mean()), rel=0.08)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"do": {"g": 1}}, "cannot set 'g'"),
        ({"do": {"a": [1, 0]}}, "one for each of the 1 steps"),
        ({"do": {"a": None}}, "not blank"),
        ({"do": {"a": 7}}, "7"),
        ({"steps": 5000, "draws": 5000}, "the limit is"),
    ],
)
def test_bad_options_are_refused(chain, options, message):
    truth, data = chain
    with pytest.raises(causalrl.CausalRLError, match=message):
        truth.forecast(data, **options)


def test_the_plot_has_the_record_and_a_band_for_each_plan(chain):
    truth, data = chain
    plans = {f"always {a}": truth.forecast(data, steps=3, do={"a": a}, draws=50) for a in (0, 1)}
    ax = causalrl.plots.forecast(plans, data, "x", person=3, time=2)
    recorded, later, _, treated = ax.lines
    np.testing.assert_array_equal(recorded.get_ydata(), data.values["x"][3, :3])
    np.testing.assert_array_equal(later.get_xdata(), [1, 2])
    np.testing.assert_allclose(treated.get_ydata(), plans["always 1"]["x"][:, 3, 2].mean("draw"))
    assert len(ax.collections) == 2
    plt.close(ax.figure)
