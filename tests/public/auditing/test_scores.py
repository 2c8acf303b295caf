"""The audit of a score, where the group shifts the marks by known amounts."""

import json

import numpy as np
import pandas as pd
import pytest
from cohorts import above, coins, fitted, holds, load, table
from sklearn.linear_model import LinearRegression

import causalrl


@pytest.fixture(scope="module")
def school():
    rng = np.random.default_rng(0)
    group, (u, v, postcode) = rng.integers(2, size=1500), rng.normal(size=(3, 1500))
    frame = pd.DataFrame(
        {"group": group, "exam": 50 + 10 * u + 5 * group, "<b>": v, "postcode": postcode + group}
    )
    data = causalrl.Trajectories.from_frame(frame, sensitive="group", states=["exam", "<b>"])
    return fitted(data), data, frame


def test_the_shift_and_the_decisions_are_the_true_ones(school):
    posterior, data, frame = school
    model = LinearRegression().fit(frame[["exam"]], 2 * frame.exam)
    result = causalrl.audit_score(
        lambda rows: model.predict(rows[["exam"]]), posterior, data, thresholds=[140, 100]
    )
    assert holds(result.shift, 10) and result.spread == pytest.approx(2 * frame.exam.std(ddof=0))
    low = 2 * (frame.exam - 5 * frame.group)
    truth = [((low < cut) & (low + 10 >= cut)).mean() for cut in (100, 140)]
    np.testing.assert_allclose(result.by_threshold["mean"], truth, atol=0.03)
    np.testing.assert_allclose(result.by_threshold.fewest[100], (low >= 100).mean(), atol=0.02)
    assert holds(result.unfairness, truth[0])
    np.testing.assert_allclose(result.by_world["mean"], [-5, 5], atol=1)
    np.testing.assert_allclose(result.by_variable["mean"], [0, result.shift.mean, 0], atol=1e-9)
    assert len(json.loads(json.dumps(result.to_dict()))["by_threshold"]) == 2
    page = result.to_html()
    assert "&lt;b&gt;" in page and "<b></b>" not in page and "Decisions that change" in page


@pytest.mark.parametrize(
    ("score", "verdict"),
    [(lambda x: x.exam, "fail"), (lambda x: x.exam - 5 * x.group, "pass")],
)
def test_verdicts_at_the_deciles(score, verdict, school):
    result = causalrl.audit_score(score, *school[:2], tolerance=0.1)
    assert result.verdict == verdict and len(result.by_threshold) == 9
    assert repr(result).startswith(verdict.capitalize())


def test_a_score_that_hides_behind_a_proxy_does_not_pass(school):
    data = causalrl.Trajectories.from_frame(
        school[2], sensitive="group", states="exam", covariates="postcode"
    )
    with pytest.warns(causalrl.CausalRLWarning, match="'postcode', held fixed.*predicts"):
        posterior = fitted(data)
    result = causalrl.audit_score(lambda x: x.postcode, posterior, data, tolerance=0.05)
    assert result.shift.mean == 0 and result.verdict == "inconclusive"


def test_over_time_a_threshold_is_the_same_as_a_rule(linear):
    score = causalrl.audit_score(lambda x: x.state, linear.posterior, linear.data, thresholds=0)
    rule = causalrl.audit(above(0), linear.posterior, linear.data)
    np.testing.assert_allclose(score.unfairness.draws, rule.unfairness.draws)


def test_a_threshold_on_another_scale_is_named(school):
    result = causalrl.audit_score(lambda x: x.exam, *school[:2], thresholds=0.5, tolerance=0.1)
    assert "0.5 flags everyone or no one" in result.reasons[-1]
    assert result.verdict == "inconclusive"


@pytest.mark.parametrize("scale", [lambda x: np.exp(x / 2), lambda x: 1e-14 * x])
def test_a_scores_scale_changes_neither_its_decisions_nor_its_source(scale, school):
    plain, scaled = (
        causalrl.audit_score(lambda x, f=f: f(x.exam), *school[:2]) for f in (np.abs, scale)
    )
    np.testing.assert_allclose(scaled.by_threshold["mean"], plain.by_threshold["mean"], atol=0.02)
    assert scaled.by_variable["mean"]["exam"] == pytest.approx(scaled.shift.mean, rel=1e-6, abs=0)


@pytest.mark.parametrize("ends", [(70, None), (None, 35)])
def test_a_score_that_is_mostly_tied_is_cut_where_it_starts_to_vary(ends, school):
    result = causalrl.audit_score(lambda x: x.exam.clip(*ends), *school[:2], tolerance=0.01)
    assert len(result.by_threshold) == 1 and result.verdict == "fail"


def test_the_spread_and_the_deciles_are_the_populations(school):
    frame = school[2].assign(weight=np.where(school[2].exam > 55, 5.0, 1.0))
    data = causalrl.Trajectories.from_frame(
        frame, sensitive="group", states=["exam", "<b>"], weights="weight"
    )
    result = causalrl.audit_score(lambda x: x.exam, fitted(data), data)
    everyone = frame.exam.repeat(frame.weight.astype(int))
    assert result.spread == pytest.approx(everyone.std(ddof=0))
    assert result.by_threshold.index[4] == pytest.approx(everyone.median(), abs=0.3)


@pytest.mark.parametrize(
    ("score", "options", "words"),
    [
        (lambda x: np.c_[x.exam, x.exam], {}, "take one column"),
        (lambda x: x.exam.where(x.exam > 40), {}, "blank or infinite"),
        (lambda x: np.where(x.exam > 50, "high", "low"), {}, "must be a number"),
        (lambda x: 1e-6 * x.exam.rank(), {}, "its own row alone"),
        (LinearRegression(), {}, "model.predict"),
        (lambda x: x.exam, {"thresholds": []}, "thresholds"),
    ],
)
def test_mistakes_are_named(score, options, words, school):
    with pytest.raises(causalrl.CausalRLError, match=words):
        causalrl.audit_score(score, *school[:2], **options)


def test_blanks_that_alternate_with_the_ids_are_not_missed():
    _, _, action, noise, luck = coins(2000, 2)
    group = np.arange(2000) // 2 % 2
    state = noise + 0.27 * group[:, None]
    posterior = fitted(load(table(group, state=state, action=action, reward=luck)))
    state[1::2] = np.nan
    data = load(table(group, state=state, action=action, reward=luck))
    result = causalrl.audit_score(
        lambda now: now.state.fillna(0), posterior, data, thresholds=[0.15], tolerance=0.085
    )
    assert result.verdict == "inconclusive"
    assert "blanks" in [check.name for check in result.checks if not check.passed]
