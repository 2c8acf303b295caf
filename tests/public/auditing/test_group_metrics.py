"""Group metrics against Fairlearn's, and their intervals against the truth."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from cohorts import fitted
from fairlearn import metrics as fairlearn
from sklearn.metrics import precision_score
from threadpoolctl import threadpool_limits

import causalrl
from causalrl.evaluation.checks.check import Decisions
from causalrl.evaluation.observed.group_metrics import group_metrics, partitions

THEIRS = {
    "selection rate": fairlearn.selection_rate,
    "false positive rate": fairlearn.false_positive_rate,
    "false negative rate": fairlearn.false_negative_rate,
    "precision": partial(precision_score, zero_division=np.nan),
}


def loans(people, seed):
    rng = np.random.default_rng(seed)
    race, sex = rng.choice(["a", "b", "c"], people), rng.choice(["f", "m"], people)
    x = rng.normal(size=people) + 0.5 * (race == "b") - 0.3 * (sex == "f")
    granted, repaid = (x + rng.normal(size=(2, people)) > 0) * 1
    weight = rng.choice([0.5, 1, 3], people)
    return pd.DataFrame({"race": race, "sex": sex, "x": x, "a": granted, "y": repaid, "w": weight})


def read(frame, **roles):
    roles = {"sensitive": ["race", "sex"], "states": "x", "action": "a", "reward": "y"} | roles
    return causalrl.Trajectories.from_frame(frame, **roles)


@pytest.fixture(scope="module", params=[None, "w"])
def study(request):
    frame = loans(900, 0)
    data = read(frame, weights=request.param)
    return frame if request.param else frame.assign(w=1), data, fitted(data)


@pytest.mark.parametrize("decider", ["care", "rule", "score"])
def test_the_metrics_are_fairlearn_s_by_group_and_by_intersection(study, decider):
    frame, data, posterior = study
    if decider == "score":
        result = causalrl.audit_score(lambda now: now.x, posterior, data, thresholds=0.2)
    else:
        rule = causalrl.Rule(lambda now: (now.x >= 0.2) * 1)
        policy = rule if decider == "rule" else causalrl.LoggedCare()
        result = causalrl.audit(policy, posterior, data, effort=0.1)
    chosen = frame.a if decider == "care" else (frame.x >= 0.2) * 1
    table = result.group_metrics
    assert (table.lower <= table["mean"]).all() and (table["mean"] <= table.upper).all()
    for groups in (frame.race + ", " + frame.sex, "race=" + frame.race, "sex=" + frame.sex):
        given = {"y_true": frame.y, "y_pred": chosen, "sensitive_features": groups}
        weights = {name: {"sample_weight": frame.w} for name in THEIRS}
        theirs = fairlearn.MetricFrame(metrics=THEIRS, sample_params=weights, **given).by_group
        ours = table["mean"].unstack("metric").loc[theirs.index]
        np.testing.assert_allclose(ours[list(THEIRS)], theirs[list(THEIRS)], rtol=1e-10)
        ratio = fairlearn.demographic_parity_ratio(**given, sample_weight=frame.w)
        assert ours["impact ratio"].min() == pytest.approx(ratio)


def plain(data, seed=0):
    decisions = Decisions(data, np.eye(len(data.schema.actions)))
    decisions.chosen = 1.0 * decisions.recorded
    return group_metrics(decisions, data.schema.actions, False, partitions(data), seed)


def test_intervals_hold_the_population_s_rates():
    truth = plain(read(loans(20_000, 99), sensitive="sex"))["mean"]
    tables = [plain(read(loans(160, seed), sensitive="sex"), seed) for seed in range(60)]
    held = pd.concat([(x.lower <= truth) & (truth <= x.upper) for x in tables], axis=1)
    rates = held.drop("impact ratio").to_numpy().mean()
    assert 0.86 < rates < 0.95 and held.mean(axis=1).min() > 0.78


def test_a_person_s_repeated_decisions_do_not_narrow_the_interval():
    once = loans(200, 1).assign(id=range(200))
    often = pd.concat([once.assign(t=t) for t in range(6)])
    repeated = read(often, sensitive="sex", id="id", time="t", stages={"a": "all", "y": "all"})
    one, many = (x.upper - x.lower for x in map(plain, (read(once, sensitive="sex"), repeated)))
    np.testing.assert_allclose(many, one, rtol=0.15, atol=0.005)


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
def test_none_of_a_few_is_not_certain_and_a_rate_of_nobody_has_no_row():
    frame = loans(200, 2).assign(sex=["f"] * 12 + ["m"] * 188)
    frame.loc[:11, "a"] = 0
    table = plain(read(frame, sensitive="sex"))
    mean, lower, upper = table.loc["selection rate", "f"]
    assert mean == lower == 0 and 0.11 < upper < 0.19  # Jeffreys's is 0.145.
    assert ("precision", "f") not in table.index


def test_more_actions_have_a_rate_each_and_other_rewards_no_errors():
    frame = loans(300, 3)
    three = plain(read(frame.assign(a=frame.race), sensitive="sex"))["mean"]
    assert three["selection rate: b", "f"] == pytest.approx(
        (frame.race[frame.sex == "f"] == "b").mean()
    )
    amounts = plain(read(frame.assign(y=frame.x.round(2)), sensitive="sex"))
    assert set(amounts.index.get_level_values("metric")) == {"selection rate", "impact ratio"}


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
def test_a_kept_arm_s_outcome_is_the_final_one_and_never_the_first_step_s():
    once = loans(200, 4).assign(id=range(200))
    visits = pd.concat([once.assign(t=t, y=once.y if t == 2 else np.nan) for t in range(3)])
    kept = read(visits, id="id", time="t", stages={"a": "once", "y": "last"})
    pd.testing.assert_series_equal(plain(kept)["mean"], plain(read(once))["mean"])
    harm = {"terminal": "y", "end": "days", "endings": {1: 1}, "lower_is_better": True}
    timed = read(once.assign(days=1 + once.id % 5), reward=None, **harm)
    assert "outcome rate" not in plain(timed).index


def test_calibration_is_the_outcome_s_rate_at_each_score(study):
    frame, data, posterior = study
    result = causalrl.audit_score(lambda now: np.sign(now.x), posterior, data, thresholds=0)
    rows = frame[(frame.x > 0) & (frame.sex == "f")]
    found = result.calibration["mean"][1.0, "sex=f"]
    assert found == pytest.approx(np.average(rows.y, weights=rows.w))


def test_resampled_intervals_do_not_depend_on_the_number_of_threads():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(2, size=(6000, 3)), columns=["g", "a", "died"])
    frame["years"] = rng.exponential(5, 6000) + 0.1
    data = causalrl.Trajectories.from_frame(
        frame, sensitive="g", states=[], action="a", end="years", terminal="died", step=2
    )
    posterior = causalrl.SCM.default(data).fit(data)
    care = causalrl.audit(causalrl.LoggedCare(), posterior, data, effort=0.05)
    for table in "group_metrics", "kaplan_meier":
        with threadpool_limits(1):
            alone = getattr(care, table)
        with threadpool_limits(2):
            assert getattr(care, table).equals(alone)
