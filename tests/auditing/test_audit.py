"""The audit's figures, verdicts and checks, against known truths."""

import numpy as np
import pytest
from cohorts import above, fitted, load, observed, table, worlds

import causalrl
from causalrl.evaluation import plan


@pytest.fixture(scope="module")
def results(linear):
    policies = {"fair": linear.policy, "rule": above(0), "always": causalrl.Rule(lambda now: 1)}
    return causalrl.audit(policies, linear.posterior, linear.data, tolerance=0.08)


@pytest.fixture(scope="module")
def differs(linear):
    """Where the rule truly decides differently between worlds: (person, step)."""
    _, each = linear.truth.simulate_worlds(400, seed=1)
    return np.subtract(*[1.0 * (world.values["state"][:, :-1] > 0) for world in each.values()])


def failed(result):
    return [check.name for check in result.checks if not check.passed]


def test_with_the_true_model_every_breakdown_is_exact(linear, differs):
    result = causalrl.audit(above(0), linear.truth, linear.data, effort=0.3)
    assert result.unfairness.interval() == pytest.approx([abs(differs).mean()] * 2)
    assert result.by_pair["mean"].item() == pytest.approx(abs(differs).mean())
    np.testing.assert_allclose(result.by_step["mean"], abs(differs).mean(0))
    np.testing.assert_allclose(result.by_person.unfairness.sort_index(), abs(differs).mean(1))
    assert result.by_action.loc[(0, 1), "mean"] == pytest.approx(differs.mean() / 2)
    story = result.story(3)
    np.testing.assert_allclose(story["p(1)"].unstack().diff(axis=1)[1], -differs[3])
    np.testing.assert_allclose(story.state[story.factual], linear.data.values["state"][3, :-1])
    decided = linear.frame.dropna()
    assert result.demographic_parity == pytest.approx(
        np.ptp((decided.state > 0).groupby(decided.group).mean())
    )


def test_intervals_hold_the_truth(linear, results, differs):
    rule, (cohort, each) = results["rule"], linear.truth.simulate_worlds(40_000, above(0))
    returns = cohort.rewards[:, :-1] @ 0.9 ** np.arange(10)
    in_use = np.not_equal(*[world.values["state"][:, :-1] > 0 for world in each.values()]).mean()
    for estimate, truth, width in [
        (rule.unfairness, abs(differs).mean(), 0.15),
        (rule.deployed_unfairness, in_use, 0.2),
        (rule.value, returns.mean(), 3),
    ]:
        lower, upper = estimate.interval(0.99)
        assert lower < truth < upper < lower + width
        assert estimate.mc_error < width / 50
    for group, row in rule.value_by_group.iterrows():
        assert (
            abs(row["mean"] - returns[cohort.world == group].mean()) < row.upper - row.lower < 2.5
        )


def test_the_worst_pair_is_taken_among_three_groups():
    rng = np.random.default_rng(0)
    group, noise = rng.integers(3, size=1500), rng.normal(size=(1500, 1))
    shifts = np.array([0.0, 1.0, -0.5])
    data = load(
        table(
            group,
            state=noise + shifts[group, None],
            action=rng.integers(2, size=(1500, 1)),
            reward=noise,
        )
    )
    result = causalrl.audit(above(0), fitted(data), data)
    truths = [
        np.mean((noise + shifts[a] > 0) != (noise + shifts[b] > 0))
        for a, b in [(0, 1), (0, 2), (1, 2)]
    ]
    np.testing.assert_allclose(result.by_pair["mean"], truths, atol=0.05)
    assert result.unfairness.mean == pytest.approx(max(truths), abs=0.05)


def test_verdicts(linear, results):
    assert {name: one.verdict for name, one in results.items()} == {
        "fair": "pass",
        "rule": "fail",
        "always": "pass",
    }
    assert results["fair"].unfairness.mean > 0
    assert [one.constant for one in results.values()] == [False, False, True]
    assert "always: The policy is constant" in " ".join(results.reasons)
    tolerance = float(np.median(results["fair"].unfairness.draws))
    close = causalrl.audit(linear.policy, linear.posterior, linear.data, tolerance=tolerance)
    assert (close.verdict, close.probability_within) == (
        "inconclusive",
        pytest.approx(0.5, abs=0.03),
    )
    np.testing.assert_array_equal(close.value.draws, results["fair"].value.draws)


def test_paired_differences_are_sharper_than_either_value(results):
    gap = results.difference("rule", "fair").loc["value"]
    assert gap.probability_above_zero == 1
    assert gap.upper - gap.lower < np.diff(results["fair"].value.interval())[0] / 2


def test_panels_agree_with_the_whole_and_report_their_noise(linear, results, monkeypatch):
    monkeypatch.setattr(plan, "AUDIT_WORK", 1e6)
    whole, dealt = (
        results["rule"].unfairness,
        causalrl.audit(above(0), linear.posterior, linear.data).unfairness,
    )
    assert whole.noise == 0 < dealt.noise
    assert dealt.mean == pytest.approx(whole.mean, abs=0.004)
    assert dealt.draws.std() == pytest.approx(np.hypot(whole.draws.std(), dealt.noise), rel=0.2)


def test_held_out_people_and_a_horizon(linear):
    others = linear.truth.simulate(100, seed=9)
    result = causalrl.audit(causalrl.Rule(lambda now: 0), linear.posterior, others, horizon=1)
    assert len(result.by_person) == 100
    assert result.value.mean == pytest.approx((-0.3 - 0.3 * 0.3 + 0.2 + 0.5 * 0.7) / 2, abs=0.1)


def test_an_additive_model_cannot_pass_where_spread_differs():
    data = causalrl.process("spread").simulate(300, seed=0)
    additive = fitted(data, additive=True)
    policy = causalrl.fqi(data, additive)
    result = causalrl.audit(policy, additive, data, tolerance=0.1, effort=0.3)
    assert result.probability_within > 0.95 and result.verdict == "inconclusive"
    assert any(
        "'noise by group' failed" in reason and "times as wide" in reason
        for reason in result.reasons
    )
    rivals = result.model_sensitivity({"same": additive, "flexible": fitted(data)})
    assert rivals.tipping_point == rivals.table.worst.idxmax() == "flexible"
    assert rivals.table.loc["same", "mean"] == result.unfairness.mean
    truth = causalrl.audit(policy, causalrl.process("spread"), data, effort=0.3).unfairness.mean
    assert rivals.table.lower.min() < truth < rivals.table.upper.max() + 0.01


@pytest.mark.parametrize(
    ("flaw", "check"),
    [
        (lambda z, s, a, u, t: u + np.sin(2 * s) + 0.5 * np.cos(2 * s), "noise by parents"),
        (lambda z, s, a, u, t: u + 1.5 * z * (t == 2), "predictions"),
        (lambda z, s, a, u, t: u + 1.5 * (np.arange(len(u)) % 2) + 0 * z, "noise over time"),
    ],
)
def test_each_flaw_fails_its_check(flaw, check):
    plain = load(
        observed(*worlds(lambda z, u: u + 0 * z, lambda z, s, a, u, t: u + 0 * z, 600, seed=0))
    )
    flawed = load(observed(*worlds(lambda z, u: u + 0 * z, flaw, 600, seed=1)))
    posterior = fitted(plain)
    assert check in failed(causalrl.audit(above(0), posterior, flawed, effort=0.2))
    assert not failed(causalrl.audit(above(0), posterior, plain, effort=0.2))


def test_a_large_sample_does_not_fail_on_a_trifle():
    data = load(
        observed(
            *worlds(
                lambda z, u: u + z, lambda z, s, a, u, t: s / 2 + u * (1 + 0.06 * z), 10_000, seed=0
            )
        )
    )
    result = causalrl.audit(above(0), fitted(data, additive=True), data, effort=0.1)
    assert not failed(result)


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
def test_no_overlap_and_far_counterfactuals_fail():
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=300)
    action = np.tile(group[:, None], 4)
    state = np.c_[np.zeros(300), 3.0 * action] + rng.normal(size=(300, 5))
    data = load(table(group, state=state, action=action, reward=rng.normal(size=action.shape)))
    assert "overlap" in failed(
        causalrl.audit(causalrl.Rule(lambda now: 1), fitted(data), data, effort=0.2)
    )
    far = load(
        observed(*worlds(lambda z, u: u + 0 * z, lambda z, s, a, u, t: u + 0 * z, 300, seed=0))
    )
    shifted = fitted(
        load(
            observed(*worlds(lambda z, u: u + 5 * z, lambda z, s, a, u, t: u + 5 * z, 300, seed=0))
        )
    )
    assert "extrapolation" in failed(causalrl.audit(above(0), shifted, far, effort=0.2))


def test_noise_sensitivity_starts_at_the_audit_and_brackets_a_known_violation():
    rng = np.random.default_rng(0)
    group, action = rng.integers(2, size=1000), rng.integers(2, size=(1000, 3))
    common, *own = rng.normal(size=(3, 1000, 4))
    states = np.stack([0.2 * z + 0.9**0.5 * common + 0.1**0.5 * own[z] for z in (0, 1)])
    data = load(observed(group, action, states))
    result = causalrl.audit(above(0), fitted(data), data, tolerance=0.13, effort=0.3)
    found, truth = (
        result.noise_sensitivity((0.03, 0.1, 0.3)),
        np.not_equal(*(states[..., :-1] > 0)).mean(),
    )
    assert found.table.loc[0, "mean"] == result.unfairness.mean
    assert found.table.upper[0.03] < truth < found.table.lower[0.3]
    assert found.table.loc[0.1, "mean"] == pytest.approx(truth, abs=0.015)
    assert result.verdict == "pass"
    assert 0 < found.tipping_point < 0.1


@pytest.mark.parametrize(
    "options", [{"gamma": 1.5}, {"horizon": 0}, {"tolerance": 5}, {"effort": 0}, {"workers": 0}]
)
def test_bad_options_are_named(linear, options):
    with pytest.raises(causalrl.CausalRLError, match=next(iter(options))):
        causalrl.audit(linear.policy, linear.posterior, linear.data, **options)
