"""States that an action moves one way, and simulated values that stay plausible."""

import numpy as np
import pytest
import torch
from cohorts import fitted, load, observed, table, worlds

import causalrl
from causalrl.mechanisms.regression.distribution import Directed, Flexible
from causalrl.mechanisms.regression.family import Family


def titration(whole, slips=0.0, people=300, steps=8):
    """Action 0 lowers a dose, 1 holds it and 2 raises it, by amounts that are mostly small."""
    rng = np.random.default_rng(0)
    group, action = rng.integers(2, size=people), rng.integers(3, size=(people, steps))
    dose = [rng.normal(40 + 5 * group, 4)]
    for taken in action.T:
        size = rng.exponential(2, people) * np.where(rng.random(people) < slips, -1, 1)
        dose.append(
            dose[-1] + (taken - 1) * (np.sign(size) * np.ceil(abs(size)) if whole else size)
        )
    dose = np.stack(dose, 1)
    dose = np.round(dose - dose[:, :1] % 1) if whole else dose
    return load(table(group, state=dose, action=action, reward=rng.normal(size=action.shape)))


def changes(cohort):
    frame = cohort.to_frame()
    return frame.groupby("id").state.diff().groupby(frame.groupby("id").action.shift())


@pytest.mark.parametrize("whole", [False, True])
def test_a_simulated_change_goes_the_way_that_the_action_says(whole, tmp_path):
    data = titration(whole)
    fitted(data).save(tmp_path / "saved")
    posterior = causalrl.load(tmp_path / "saved")
    real, others = posterior.simulate_worlds(2000, data=data, draw=1)
    for cohort in (real, *others.values()):
        # A value may stay put only at the end of its plausible range.
        frame = cohort.to_frame()
        inside = ~frame.state.isin([frame.state.min(), frame.state.max()])
        steps = changes(cohort).obj[inside].groupby(frame.groupby("id").action.shift())
        assert steps.max()[0] < 0 < steps.min()[2]
    assert np.allclose(changes(real).mean(), changes(data).mean(), atol=0.25)


def test_rare_slips_are_kept_at_their_rate():
    cohort = fitted(titration(False, slips=0.01)).simulate(2000)
    assert 0.002 < (changes(cohort).get_group(0) > 0).mean() < 0.025


def test_an_ordinary_effect_fixes_no_direction(linear):
    assert "moves" not in " ".join(linear.posterior.mechanisms["form"])


@pytest.mark.parametrize("way", [-2, -1, 0, 1, 2])
@pytest.mark.parametrize(
    "family",
    [Family("ordinal", values=(0.0, 1, 2, 3), cuts=(-1, 0, 1)), Family("count", "root", low=0.0)],
)
def test_directed_chances_sum_to_one_and_match_the_noise(family, way):
    values = torch.arange(4 if family.values else 60).double()
    noise = torch.special.ndtri((torch.arange(20_000).double() + 0.5) / 20_000)
    for previous in values[:4]:
        free = Flexible(family, torch.tensor(0.4).double())
        directed = Directed(free, previous, torch.tensor(way), torch.tensor(-2.0).double())
        chances = directed.log_prob(values).exp()
        assert chances.sum() == pytest.approx(1)
        drawn = (directed.quantile(noise)[:, None] == values).double().mean(0)
        assert torch.allclose(drawn, chances, atol=1e-3)
        assert chances[directed.strays(values)].sum() < 0.023


def test_a_value_that_went_the_wrong_way_is_still_its_own_counterfactual():
    free, values = Flexible(Family("real"), torch.zeros(()).double()), torch.linspace(-4, 4, 33)
    directed = Directed(
        free, torch.tensor(0.3).double(), torch.tensor(1), torch.tensor(-7.0).double()
    )
    noise = directed.noise_rule.abduct(directed, values.double(), torch.zeros(33, 1))
    assert (noise[:, 0].diff() > 0).all()
    assert torch.allclose(directed.noise_rule.replay(directed, noise), values.double(), atol=1e-6)


def test_a_simulation_cannot_run_away():
    growth = worlds(lambda g, u: g + u, lambda g, s, a, u, t: 1.1 * s + 3 * a + u, 300, 0)
    data = load(observed(*growth))
    low, high = np.nanmin(data.values["state"]), np.nanmax(data.values["state"])
    cohort = fitted(data).simulate(200, causalrl.Rule(lambda now: 1), horizon=40)
    assert high < np.nanmax(cohort.values["state"]) < high + 0.6 * (high - low)
