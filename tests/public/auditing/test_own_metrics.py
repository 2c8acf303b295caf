"""An audit's decisions as a labelled array, and how policies and checks are shown."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from cohorts import coins, fitted, load, table

import causalrl
from causalrl.data import limits

pytestmark = pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
MARKUP = "<i>treat</i>"
RULE = causalrl.Rule(lambda now: np.where(now.state > 0, MARKUP, "wait"))


def cohort():
    """People who enter at two times, skip visits and drop out. The care follows the state."""
    rng, group, _, state, luck = coins(200, 4)
    state = state + group[:, None]
    action = state + rng.normal(size=state.shape) > 0.5
    frame = table(group, state=state, action=action, reward=luck + action * (state - 0.5))
    frame["action"] = np.where(frame.action, MARKUP, "wait")
    frame = frame[(frame.time < 2 + frame.id % 3) & ((frame.time != 1) | (frame.id % 9 != 2))]
    return frame.assign(time=10 * (frame.time + frame.id % 2))


@pytest.fixture(scope="module")
def study():
    data = load(cohort())
    posterior = fitted(data)
    learnt = causalrl.fqi(data, posterior, budget=0.6, probability=0.8, effort=0.1)
    policies = {"rule": RULE, "learnt": learnt, "care": causalrl.LoggedCare()}
    return posterior, data, causalrl.audit(policies, posterior, data, effort=0.2, seed=2)


@pytest.mark.parametrize("name", ["rule", "learnt", "care"])
def test_the_decisions_give_back_the_unfairness(study, name):
    _, _, results = study
    decisions = results[name].decisions()
    assert decisions.dims == ("draw", "world", "id", "time", "action")
    changed = abs(decisions.diff("world")).sum("action", skipna=False) / 2
    assert float(changed.mean()) == pytest.approx(results[name].unfairness.mean, abs=0.005)
    made = decisions.isel(draw=0, world=0, action=0).to_series().dropna()
    assert set(made.index) == set(zip(cohort().id, cohort().time, strict=True))


def test_the_own_world_has_the_answers_that_the_policy_serves(study):
    _, _, results = study
    decisions = results["learnt"].decisions(draws=1).isel(draw=0)
    own = decisions.sel(world=decisions.own_world).to_series().dropna().unstack("action")
    served = results["learnt"].policy.action_probabilities(cohort(), first_visit=True)
    assert np.allclose(own.loc[served.index, served.columns], served)


@pytest.mark.parametrize("layout", ["decision", "outcome"])
def test_the_decisions_are_made_in_the_worlds_of_the_counterfactuals(layout):
    frame = cohort()
    frame["state"] = frame.state.round().clip(-1, 2)  # So that the noise is left open.
    if layout == "outcome":
        frame.loc[~frame.id.duplicated(), ["action", "reward"]] = np.nan
    data = load(frame, layout=layout)
    posterior = fitted(data)
    decisions = causalrl.audit(RULE, posterior, data, effort=0.05, seed=2).decisions(draws=7)
    states = posterior.counterfactuals(data, draws=7, seed=2)["state"]
    treated = decisions.sel(action=MARKUP, drop=True)
    xr.testing.assert_equal(treated, (states > 0).where(treated.notnull()))


def test_too_many_decisions_are_refused(study, monkeypatch):
    result = study[2]["rule"]
    with pytest.raises(causalrl.CausalRLError, match="draws must be"):
        result.decisions(draws=0)
    monkeypatch.setattr(limits, "CELLS", 10_000)
    with pytest.raises(causalrl.CausalRLError, match="fewer draws"):
        result.decisions()


def test_policies_show_their_labels_as_text(study):
    posterior, data, results = study
    learnt = results["learnt"].policy
    assert "Certificate" in learnt._repr_html_() and "0.6" in repr(learnt.certificate)
    for policy in (
        learnt,
        results["care"].policy,
        causalrl.Rule(lambda now: "wait", data=data),
        causalrl.decision_tree(RULE, data),
        causalrl.fqi(data, posterior, confidence=0.8, effort=0.1),
        *causalrl.baselines(data).values(),
    ):
        page = policy._repr_html_()
        assert "&lt;i&gt;treat" in page and "<i>" not in page
    assert "Rule: &lt;lambda&gt;" in RULE._repr_html_()
    assert "logged care" in causalrl.LoggedCare()._repr_html_()


def test_checks_show_as_a_table_and_stay_a_tuple(study):
    result = study[2]["rule"]
    checks = result.checks
    assert isinstance(checks, tuple) and checks == tuple(checks) == checks[:1] + checks[1:]
    assert pd.DataFrame(checks).name.tolist() == [check.name for check in checks]
    assert pickle.loads(pickle.dumps(checks)) == checks
    failed = replace(checks[0], name="mine", passed=False, outcome="failed", finding=MARKUP)
    shown = replace(result, checks=(replace(failed, outcome="passed"), failed)).checks
    assert repr(shown).splitlines()[1] == "  mine: failed" and MARKUP in repr(failed)
    for page in (shown._repr_html_(), failed._repr_html_()):
        assert "&lt;i&gt;treat" in page and "<i>" not in page
