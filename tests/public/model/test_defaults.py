"""The default mechanisms learn what is there, and nothing else."""

import numpy as np
import pandas as pd
import pytest
from cohorts import above, fitted, load, observed, table, worlds
from scipy import special
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score

import causalrl


def start(z, u):
    return z + u


SHAPES = {
    "curved": (
        start,
        lambda z, s, a, u, t: 0.7 * z + 1.5 * np.sin(1.5 * s) + 0.5 * u,
        "smooth(state_prev)",
    ),
    "interacting": (
        start,
        lambda z, s, a, u, t: z + 0.6 * s * (a - 0.5) + u,
        "linear(state_prev) x action_prev",
    ),
    "trending": (start, lambda z, s, a, u, t: 0.4 * s + 0.4 * t * z + u, "(time) x group"),
    "wider": (start, lambda z, s, a, u, t: 0.5 * s + (0.5 + z) * u, "scale: constant + group"),
    "skewed": (start, lambda z, s, a, u, t: 0.5 * s + z + (1 + z) * np.exp(0.6 * u) - 2, "skew"),
    "heavy": (start, lambda z, s, a, u, t: 0.5 * s + z + np.sinh(1.7 * np.arcsinh(u)) / 3, "tail"),
    "multiplied": (
        lambda z, u: np.exp(z + u / 2),
        lambda z, s, a, u, t: s**0.5 * np.exp((z + u) / 2),
        "linear(state_prev)",
    ),
}


def error_of(posterior, data, states):
    """The error of the mean counterfactual, as a share of the true difference between worlds."""
    found = posterior.counterfactuals(data, draws=20).state.mean("draw").to_numpy()
    return np.abs(found - states).sum() / np.abs(states[0] - states[1]).sum()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_shape_of_a_process_is_learnt(shape):
    first, step, term = SHAPES[shape]
    group, action, states = worlds(first, step, 1200, seed=0)
    data = load(observed(group, action, states))
    posterior = fitted(data)
    assert term in posterior.mechanisms.form["state"]
    assert error_of(posterior, data, states) < 0.13


def test_a_plain_process_gets_no_extra_terms_and_a_policy_shrinks_a_null_effect():
    forms, effects, unshrunk = "", [], []
    for seed in range(10):
        plain = worlds(lambda z, u: 0 * z + u, lambda z, s, a, u, t: 0.5 * s + a + u, 300, seed)
        data = load(observed(*plain))
        posterior, first = fitted(data), data.values["state"][:, 0]
        # A group's terms may be there to be averaged over.
        forms += " ".join(
            x for x in posterior.mechanisms.form["state"].split("+") if "group" not in x
        )
        frozen = posterior.fair_table(data).query("time == 0")
        effects.append((frozen["state[1]"] - frozen["state[0]"]).mean())
        unshrunk.append(first[data.world == 1].mean() - first[data.world == 0].mean())
    assert sum(map(forms.count, ("smooth", "warp", "skew", "tail", "time"))) <= 2
    assert np.abs(effects).sum() < 0.7 * np.abs(unshrunk).sum()


def test_the_posterior_does_not_shrink_a_small_gap_away():
    """The gap is about two standard errors, where a prior would take the most from it."""
    found, raw, truths = [], [], []
    for seed in range(6):
        slight = worlds(
            lambda z, u: u + z / 8, lambda z, s, a, u, t: 0.7 * s + u + z / 20, 400, seed
        )
        data = load(observed(*slight))
        gaps = fitted(data).counterfactuals(data).state.diff("world")
        found.append(gaps.mean(("world", "id", "time")))
        truths.append(np.diff(slight[2], axis=0).mean())
        raw.append(np.diff([data.values["state"][data.world == g].mean() for g in (0, 1)]))
    assert np.mean(found) / np.mean(raw) == pytest.approx(1, abs=0.08)
    # Where a sample shows hardly any gap, the upper bound may fall short, but not by much.
    reach = np.quantile(found, 0.95, 1) / truths
    assert reach.min() > 0.8 and (reach[np.ravel(raw) > 0.1] > 1).all()


def test_a_neural_mechanism_learns_a_joint_effect_and_is_uncertain():
    rng = np.random.default_rng(0)
    group, (x, y, u) = rng.integers(2, size=2500), rng.normal(size=(3, 2500))
    truth = np.sin(1.5 * x * y) * (1 + np.arange(2)[:, None])
    frame = pd.DataFrame(
        {"group": group, "x": x, "y": y, "state": truth[group, np.arange(2500)] + 0.2 * u}
    )
    data = causalrl.Trajectories.from_frame(
        frame, sensitive="group", states="state", covariates=["x", "y"]
    )
    plain, neural = fitted(data, additive=True), fitted(data, neural=["state"], additive=True)
    states = (truth + 0.2 * u)[..., None]
    assert error_of(neural, data, states) < 0.6 * error_of(plain, data, states)
    assert neural.counterfactuals(data, draws=20).state.std("draw").mean() > 0.005


@pytest.fixture(scope="module")
def mixed():
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=300)
    u = rng.normal(size=(8, 300, 3)) + 0.8 * group[:, None]
    frame = table(
        group,
        real=u[0],
        positive=np.exp(u[1]),
        bounded=special.expit(2 * u[2]),
        binary=u[3] > 0,
        count=rng.poisson(np.exp(1 + u[4] / 2)),
        ordinal=np.digitize(u[5], [-1, 0, 1]) + 1,
        spent=u[6].clip(min=0),
        ward=np.digitize(u[7], [0, 1]),
    )
    frame["ward"] = frame.ward.map({0: "north", 1: "east", 2: "south"})
    return frame, load(frame, states=list(frame.columns[3:]), action=None, reward=None)


def test_each_column_gets_its_family_and_stays_in_its_support(mixed):
    frame, data = mixed
    scm = causalrl.SCM.default(data)
    named = {name: name for name in ("real", "positive", "bounded", "binary", "count", "ordinal")}
    assert scm.families == named | {"spent": "positive", "ward": "categorical"}
    assert "ward (default categorical)" in repr(scm)
    found = scm.fit(data, draws=20, progress=False).counterfactuals(data)
    assert found.positive.min() > 0
    assert 0 < found.bounded.min() < found.bounded.max() < 1
    assert found.spent.min() == 0
    assert set(np.unique(found["count"])) <= set(range(1000))
    for name in ("binary", "ordinal", "ward"):
        assert set(np.unique(found[name])) == set(frame[name])
    # Moved to the other world, one group should look like the other group.
    moved, others = found.sel(world=1, id=found.own_world == 0), frame[frame.group == 1]
    for name in ("bounded", "binary", "count", "ordinal", "spent"):
        assert abs(moved[name].mean() - others[name].mean()) < 0.12 * others[name].std()
    assert abs((moved.ward == "south").mean() - (others.ward == "south").mean()) < 0.06


def test_families_can_be_overridden_but_not_with_an_impossible_one(mixed):
    _, data = mixed
    chosen = causalrl.SCM.default(data, families={"count": "real", "ordinal": (0, 5)}).families
    assert (chosen["count"], chosen["ordinal"]) == ("real", "bounded")
    for families, cause in [
        ({"real": "positive"}, "'real' cannot be positive"),
        ({"real": "gamma"}, "not a family"),
        ({"rael": "real"}, "'rael'"),
    ]:
        with pytest.raises(causalrl.ModelError, match=cause):
            fitted(data, families=families)


@pytest.mark.parametrize(
    ("shape", "unit", "origin"), [("curved", 1e4, 3e3), ("multiplied", 1e-4, 0)]
)
@pytest.mark.long
def test_units_do_not_matter(shape, unit, origin):
    frame = observed(*worlds(*SHAPES[shape][:2], 200, seed=2))
    rescaled = frame.assign(state=frame.state * unit + origin, reward=frame.reward / unit)
    answers = []
    for version in (frame, rescaled):
        data = load(version)
        posterior = fitted(data)
        answers.append(
            (
                posterior.counterfactuals(data, draws=5).state,
                causalrl.fqi(data, posterior).action_probabilities(version),
            )
        )
    np.testing.assert_allclose((answers[1][0] - origin) / unit, answers[0][0], atol=2e-3, rtol=1e-3)
    assert (answers[0][1] - answers[1][1]).abs().to_numpy().mean() < 0.002


def test_a_tiny_group_keeps_its_gap_and_the_doubt_about_it():
    rng = np.random.default_rng(0)
    group = np.r_[np.repeat(np.arange(7), 80), [7, 7, 7]]
    state = 0.15 * rng.normal(size=8)[group] + rng.normal(size=len(group))
    state[-3:] = [1.2, 1.5, 1.8]
    data = causalrl.Trajectories.from_frame(
        pd.DataFrame({"group": group, "state": state}), sensitive="group", states="state"
    )
    means = fitted(data).counterfactuals(data).state.mean(["id", "time"])
    gaps = means[:, 7] - means[:, :7].mean("world")
    assert gaps.mean() == pytest.approx(1.5 - state[:-3].mean(), abs=0.4)
    assert gaps.std() == pytest.approx(3**-0.5, rel=0.25)


def test_a_held_value_is_held_in_every_world():
    step = lambda z, s, a, u, t: np.where(a == 0, s, s + 5 + 3 * z + u)  # noqa: E731
    group, action, states = worlds(lambda z, u: 50 + 10 * z + 5 * u, step, 200, seed=0)
    data = load(observed(group, action, states))
    changes = fitted(data).counterfactuals(data).state.diff("time").to_numpy()
    assert (changes[..., action == 0] == 0).all()
    assert changes[:, 1, action == 1].mean() == pytest.approx(8, abs=0.3)


def test_correlated_noise_is_kept_in_simulation():
    rng = np.random.default_rng(0)
    x, spare = rng.normal(size=(2, 1000, 2))
    frame = table(
        rng.integers(2, size=1000),
        x=x,
        y=0.8 * x + 0.6 * spare,
        high=0.8 * x + 0.6 * rng.normal(size=x.shape) > 0,
    )
    columns = ["x", "y", "high"]
    simulated = (
        fitted(load(frame, states=columns, action=None, reward=None)).simulate(4000).to_frame()
    )
    np.testing.assert_allclose(simulated[columns].corr(), frame[columns].corr(), atol=0.05)


@pytest.mark.long
def test_a_binary_state_does_not_give_the_group_away():
    first, step = (
        (lambda z, u: u > 0.7 - 1.4 * z),
        (lambda z, s, a, u, t: u > 0.9 - 1.2 * z - 0.6 * s + 0.4 * a),
    )
    group, action, states = worlds(first, step, 2000, seed=0, horizon=3)
    frame = observed(group, action, states)
    data = load(frame)
    posterior = fitted(data)
    fair = posterior.fair_table(data).filter(like="state[").to_numpy().reshape(len(group), -1)

    def auc(x):
        return cross_val_score(
            HistGradientBoostingClassifier(max_iter=30, random_state=0),
            x,
            group,
            cv=3,
            scoring="roc_auc",
        ).mean()

    assert auc(fair) <= 0.55 < 0.85 < auc(frame.state.to_numpy().reshape(len(group), -1))
    learnt = causalrl.fqi(data, posterior)
    results = causalrl.audit({"rule": above(0.5), "fair": learnt}, posterior, data, effort=0.5)
    answers = [
        learnt.action_probabilities(table(0 * group + z, state=states[z], action=action))[
            1
        ].to_numpy()
        for z in (0, 1)
    ]
    truths = {
        "rule": (states[0] != states[1])[:, :-1].mean(),
        "fair": abs(answers[0] - answers[1]).reshape(len(group), -1)[:, :-1].mean(),
    }
    for name, truth in truths.items():
        estimate = results[name].unfairness
        assert abs(estimate.mean - truth) < 3 * estimate.draws.std() < 0.05
    assert truths["fair"] < truths["rule"]
