"""Filling gaps from all that the model knows, and fitting where some moves never happen."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cohorts import chain, coins, fitted, holds, load, table

import causalrl
from causalrl.inference.latent.imputation import complete


def filled(posterior, data, draws=20):
    """Each column with its gaps filled: (draw, person, step)."""
    some = posterior._fit.draws.take(slice(draws))
    return {n: x.numpy() for n, x in complete(some, data, np.random.default_rng(0)).values.items()}


@pytest.mark.parametrize("unit", [1e-3, "whole"])
def test_a_held_dose_fixes_the_missing_one_and_a_repeat_the_missing_action(unit):
    rng, group, action, dose, luck = coins(200, 6)
    for t in range(5):
        dose[:, t + 1] = np.where(action[:, t], 0.5 * dose[:, t] + dose[:, t + 1], dose[:, t])
    dose = (60 + 10 * dose).round() if unit == "whole" else dose * unit
    blank, unsaid = rng.random((2, 200, 6)) < np.array([0.3, 0.1])[:, None, None]
    seen, said = np.where(blank, np.nan, dose), np.where(unsaid, np.nan, action)
    data = load(table(group, state=seen, action=said, reward=luck))
    found = filled(fitted(data), data)
    fixed = np.zeros_like(blank)
    for t in reversed(range(5)):  # Through any run of gaps.
        fixed[:, t] = blank[:, t] & (said[:, t] == 0) & (~blank[:, t + 1] | fixed[:, t + 1])
    assert (found["state"] == dose)[:, fixed].mean() > 0.97
    told = unsaid[:, :5] & (seen[:, 1:] == seen[:, :5])
    assert (found["action"][..., :5] == 0)[:, told].mean() > 0.9


def test_a_held_grade_is_recovered_too():
    rng, group, action, _, luck = coins(150, 4)
    grade = rng.integers(5, size=action.shape)
    for t in range(3):
        grade[:, t + 1] = np.where(action[:, t], grade[:, t + 1], grade[:, t])
    blank = rng.random(grade.shape) < 0.2
    data = load(table(group, state=np.where(blank, np.nan, grade), action=action, reward=luck))
    fixed = blank[:, :3] & ~blank[:, 1:] & (action[:, :3] == 0)
    assert (filled(fitted(data), data)["state"] == grade)[..., :3][:, fixed].mean() > 0.97


def test_a_child_with_hardly_any_noise_fixes_its_parent():
    scm = causalrl.SCM(nx.DiGraph([("group", "state"), ("state", "y")]), sensitive="group")
    scm.mechanism(lambda group: dist.Normal(1.0 * group, 1.0), node="state")
    scm.mechanism(lambda state: dist.Normal(state + 0.3 * state.sin(), 1e-3), node="y")
    truth = scm.given(levels={"group": [0, 1]})
    whole = truth.simulate(200)
    data = replace(whole, values={**whole.values, "state": np.full((200, 1), np.nan)})
    assert np.quantile(abs(filled(truth, data)["state"] - whole.values["state"]), 0.98) < 0.004


def test_a_gap_is_filled_from_the_whole_history():
    """Against the exact normal posterior, which two steps of neighbours do not give."""
    rng, group, action, noise, luck = coins(400, 6)
    state = 1.5 * rng.normal(size=(400, 1)) + noise
    posterior = fitted(load(table(group, state=state, action=action, reward=luck)))
    gap = np.where(np.arange(6) == 1, np.nan, state)
    found = filled(posterior, load(table(group, state=gap, action=action, reward=luck)), 80)
    expected = np.nansum(gap, 1) / (5 + 1 / 1.5**2)
    assert (found["state"][..., 1].mean(0) - expected).std() < 0.22
    assert found["state"][..., 1].std(0).mean() == pytest.approx(np.sqrt(1 + 1 / 5.44), rel=0.07)
    again = posterior._fit.posterior_mean.model.summaries["mean(state)"].along(
        torch.tensor(found["state"])
    )
    np.testing.assert_allclose(found["mean(state)"], again)


@pytest.mark.parametrize("graded", [False, True])
def test_one_state_tells_of_another_and_of_whether_it_was_recorded(graded):
    rng, group, action, x, luck = coins(600, 3)
    y = 0.8 * x + 0.6 * rng.normal(size=x.shape)
    blank = rng.random(x.shape) < np.where(x > 0, 0.7, 0.05)
    x = np.digitize(x, [-1, -0.5, 0, 0.5, 1]) if graded else x
    frame = table(group, x=x, y=np.where(blank, np.nan, y), action=action, reward=luck)
    data = load(frame, states=["x", "y"])
    found = filled(fitted(data), data)["y"]
    assert y[~blank].mean() < -0.25
    assert found[:, blank].mean() == pytest.approx(y[blank].mean(), abs=0.13)
    assert np.corrcoef(found.mean(0)[blank], y[blank])[0, 1] > 0.55


def test_blanks_that_depend_on_what_came_later_add_no_terms():
    rng, group, action, noise, luck = coins(1200, 3)
    state = chain(noise)
    reward = state + luck
    blank = (abs(reward) > 1) & (rng.random(state.shape) < 0.6)
    data = load(table(group, state=np.where(blank, np.nan, state), action=action, reward=reward))
    posterior = fitted(data)
    kept = (
        posterior._fit.posterior_mean.model.equations["reward"].mechanism._form.regressions[0].terms
    )
    assert {str(x) for x in kept if x.part != "location" and not x.attributes} == {"constant"}
    assert not any(x.basis == "smooth" and not x.attributes for x in kept)
    assert np.nanstd(posterior.simulate(4000).values["reward"]) == pytest.approx(reward.std(), 0.05)


def test_a_skipped_visit_was_survived():
    rng, group, action, noise, luck = coins(900, 5)
    dead = rng.random(action.shape) < 0.15
    frame = table(group, state=chain(noise), action=action, reward=1 + 0.1 * luck, dead=dead)
    seen = (rng.random(action.shape) > 0.4) | dead | np.isin(np.arange(5), (0, 4))
    data = load(frame[(seen & (dead.cumsum(1) == dead)).ravel()], terminal="dead")
    result = causalrl.audit(causalrl.Rule(lambda now: 1), fitted(data), data, gamma=1.0, effort=0.3)
    truth = (dead.cumsum(1) == dead).sum(1).mean()  # What the records would show with no gaps.
    for estimate in (result.value, result.off_policy.fqe, result.off_policy.logged_care):
        assert holds(estimate, truth) and np.ptp(estimate.interval()) < 0.45


def test_moves_that_never_happen_and_a_node_that_copies_another():
    rng, group, _, _, luck = coins(300, 8)
    action, state = rng.integers(4, size=(300, 8)), np.zeros((300, 8), int)
    state[:, 0], was_on = rng.integers(3, size=300), np.pad(action % 2, ((0, 0), (1, 0)))[:, :-1]
    for t in range(7):
        moves = np.where(action[:, t] % 2, -1, 1) * (rng.random(300) < 0.4)
        state[:, t + 1] = (state[:, t] + moves).clip(0, 2)
    frame = table(group, state=state, on=was_on, action=action, reward=luck)
    posterior = fitted(load(frame, states=["state", "on"]))
    assert all(np.isfinite(x).all() for x in posterior.parameters.values())
    for draw in range(3):
        found = posterior.simulate(1000, draw=draw).values
        on, change = found["action"][:, :-1] % 2 == 1, np.diff(found["state"])
        assert (np.where(on, change, -change) > 0).mean() < 0.015
        assert (found["on"][:, 1:] != on).mean() < 0.005


def test_no_fit_returns_a_draw_that_is_not_finite():
    scm = causalrl.SCM(nx.DiGraph([("group", "state")]), sensitive="group")

    @scm.mechanism
    def state(group):
        pyro.sample("idle", dist.LogNormal(torch.tensor(1e6).double(), 1e3))
        return dist.Normal(1.0 * group, 1.0)

    _, group, _, noise, _ = coins(20, 1)
    with pytest.raises(causalrl.ModelError):
        scm.fit(load(table(group, state=noise), action=None, reward=None))
