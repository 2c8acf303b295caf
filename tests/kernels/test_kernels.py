"""Every compiled loop gives the numbers of its plain version."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import special

import causalrl
from causalrl.data.schema import STAGE
from causalrl.inference.objective import Objective
from causalrl.kernels import choices, copula, normal
from causalrl.mechanisms.regression.design import Rows
from causalrl.mechanisms.regression.family import Family
from causalrl.mechanisms.regression.form import Form, Regression
from causalrl.mechanisms.regression.gauss_newton import Fit
from causalrl.mechanisms.regression.terms import Input, Term
from causalrl.mechanisms.tracing import compiled
from causalrl.model.equation import Equation
from causalrl.model.nodes import Parent
from causalrl.model.noise import normal_scores as scores
from causalrl.model.noise.rules import NoiseRule
from causalrl.qlearning.regression.basis import Basis, Expansion
from causalrl.qlearning.regression.ridge import ContrastRidge, Distinct
from causalrl.qlearning.transitions import Transitions

ROWS, DRAWS = 400, 3
LEVELS = {"g": 3, "a": 3, "site": 5}
BINARY = Family("binary", values=(0.0, 1.0), cuts=(0.0,))
FAMILIES = {
    "real": Family("real", centre=3.0, spread=2.0),
    "log": Family("positive", "log", 0.0, margin=1e-6, centre=1.0, spread=0.4),
    "log, piled": Family("positive", "log", 0.0, centre=1.0, spread=1.5, offset=2.0),
    "softplus": Family("positive", "softplus", 0.0, margin=1e-9, bend=0.8, centre=3.0),
    "logit": Family("bounded", "logit", 0.0, 9.0, margin=1e-9, spread=0.5),
    "piled": Family("bounded", low=1.0, high=5.0, centre=3.0, spread=2.0),
    "count": Family("count", "root", 0.0, centre=1.5, spread=0.7, floor=0.01),
    "grid": Family("real", low=0.5, high=6.0, grid=0.1, centre=3.0, spread=2.0),
    "ordinal": Family("ordinal", values=(0.0, 1.0, 2.5, 4.0), cuts=(-0.8, 0.1, 0.9)),
}
LOCATION = (
    Term("location"),
    Term("location", by=("a", "g")),
    Term("location", "linear", ("x",)),
    Term("location", "linear", ("before",), ("a",)),
    Term("location", "linear", ("x",), ("a",)),
    Term("location", "linear", ("site",), ("a",)),
    Term("location", "linear", ("x",), (STAGE,)),
    Term("location", "smooth", ("x",), ("g",)),
    Term("location", "curve", ("z",), ("a",)),
    Term("location", "product", ("x", "z")),
    Term("location", "product", ("site", "x")),
    Term("location", "past", ("x", "z"), ("a",)),
)
SCALE = Term("scale"), Term("scale", "bounded", ("x",), ("g",)), Term("scale", "smooth", ("z",))
SHAPE = Term("skew", by=("g",)), Term("tail"), Term("tail", by=("a",))


def regression(family, terms):
    rng = np.random.default_rng(0)
    logged = Input.numeric(np.r_[0, rng.lognormal(size=299)], log=True, extrapolate=False)
    inputs = {name: Input(count, name != "site") for name, count in LEVELS.items()} | {
        "x": Input.numeric(rng.normal(size=300), log=False, extrapolate=True),
        "z": replace(logged, curve=rng.normal(0, 0.3, 1 + len(logged.knots)).tolist()),
        "before": Input(centre=3.0, spread=2.0),
        STAGE: Input(3, True, low=1.0),
    }
    return Regression(family, inputs, terms, family.cuts or (-1.5, -0.7, 0.0, 0.4, 1.0, 1.8))


def forms():
    moves = {"previous": "before", "action": "a"}
    directed = {"ways": (2, -1, 0), "slips": (0.01, 1e-12, 1e-12)}
    for name, family in FAMILIES.items():
        full = regression(family, (*LOCATION, *SCALE, *SHAPE * (not family.values), Term("warp")))
        yield f"{name}, plain", Form(family, (regression(family, (*LOCATION, SCALE[0])),))
        yield f"{name}, shaped", Form(family, (full,))
        yield (
            f"{name}, held",
            Form(family, (full,), **moves, holding=(False, True, True), **directed),
        )
    yield (
        "directed",
        Form(FAMILIES["real"], (regression(FAMILIES["real"], LOCATION),), **moves, **directed),
    )
    binary, nominal = regression(BINARY, LOCATION), Family("categorical", values=(0.0, 1.0, 2.0))
    yield "binary", Form(BINARY, (binary,))
    yield "categorical", Form(nominal, (binary, regression(BINARY, LOCATION[:3])))
    allowed = ">", "x", 0.0
    yield "binary, barred", Form(BINARY, (binary,), allowed=(None, allowed))
    yield "categorical, barred", Form(nominal, (binary, binary), allowed=(None, allowed, None))


FORMS = dict(forms())


def equations(form):
    """The form's equation, and the same without its kernel."""
    mechanism = causalrl.Default()
    mechanism._chosen = form
    parents = {name: Parent(name) for name in form.parents}
    draft = Equation("y", "y", parents, LEVELS, mechanism, False, {}, NoiseRule())
    quick = compiled(draft, {})
    plain = replace(quick)
    plain.__dict__["_bind"] = lambda *_: causalrl.Bound()
    return quick, plain


@pytest.fixture(params=FORMS)
def case(request):
    """Some parents, weights, noise, and the values that they give."""
    rng, form = np.random.default_rng(1), FORMS[request.param]
    quick, plain = equations(form)

    def normals(*shape):
        return torch.from_numpy(rng.standard_normal(shape))

    parents = {
        name: torch.tensor(rng.integers(n, size=(1, ROWS)) * 1.0) for name, n in LEVELS.items()
    }
    parents |= {"x": 2 * normals(DRAWS, ROWS), "z": normals(1, ROWS).exp()}
    parents[STAGE] = torch.tensor(rng.integers(6, size=(1, ROWS)) * 1.0)
    parents["before"] = form.regressions[0].family.value(normals(1, ROWS))
    weights = {name: 0.08 * normals(DRAWS, *site.shape) for name, site in quick.sites.items()}
    noise = normals(DRAWS, ROWS, quick.rule.width)
    value = plain.replay(weights, parents, normals(*noise.shape))
    return SimpleNamespace(**locals())


def close(found, expected, within=1e-8):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=within, atol=within)


def test_density_abduction_and_replay(case):
    given = case.weights, case.parents
    # Values from other rows are often unlikely, or against the action.
    for value in case.value, case.value.roll(1, 1):
        assert case.quick._bound(*given).log_prob(given[1], value) is not None
        close(*(e.log_density(*given, value) for e in (case.quick, case.plain)))
    close(*(e.abduct(*given, case.value, case.noise) for e in (case.quick, case.plain)), 1e-6)
    close(*(e.replay(*given, case.noise) for e in (case.quick, case.plain)))


def test_particles_and_worlds_that_share_some_inputs(case):
    weights = {site: x[:1] for site, x in case.weights.items()}
    real = {name: x[:1, None] for name, x in case.parents.items()}
    fresh = case.noise[:, None, :1].expand(-1, -1, ROWS, -1)
    found, noise = (
        e.abduct(weights, real, case.value[:1, None], fresh) for e in (case.quick, case.plain)
    )
    close(found, noise, 1e-6)
    others = real | {"g": (real["g"] + torch.tensor([[1], [2]])) % 3}
    close(*(e.replay(weights, others, noise) for e in (case.quick, case.plain)))


def test_the_gradient_and_the_hessian(case):
    rows = {name: x[0] for name, x in (case.parents | {"y": case.value}).items()}
    mass = torch.from_numpy(case.rng.uniform(0.5, 2, ROWS))
    data = SimpleNamespace(weights=mass)
    records = SimpleNamespace(model=SimpleNamespace(moving=set()), data=data)
    quick, plain = (Objective(records, [e]) for e in (case.quick, case.plain))
    for objective in quick, plain:
        objective.rows, objective.masses = [rows], [mass]
    fitted = SimpleNamespace(parents=rows, value=rows["y"], weights=mass, people=None)
    quick._compiled, plain._compiled = case.quick.mechanism.log_posterior(fitted), None
    points = quick.coordinates.point(case.weights).numpy()
    close(*(x.gradient(points[0], 2.0)[1] for x in (quick, plain)), 1e-7)
    close(*(np.diff(x.log_posteriors(points)) for x in (quick, plain)))
    close(np.diff([*map(quick.log_posterior, points)]), np.diff(plain.log_posteriors(points)))
    point, direction = torch.tensor(points[0]), torch.tensor(case.rng.normal(size=points.shape[1]))
    expected = -torch.autograd.functional.vhp(plain, point, direction)[1].numpy()
    found = quick.curvature(points[0]) @ direction.numpy()
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6 * np.abs(expected).mean())


@pytest.mark.parametrize("name", FAMILIES)
def test_the_search_optimises_the_plain_density_and_screens_by_its_own_information(name):
    rng, (full,) = np.random.default_rng(2), FORMS[f"{name}, shaped"].regressions
    parents = {k: torch.tensor(rng.integers(n, size=ROWS) * 1.0) for k, n in LEVELS.items()}
    parents |= {k: torch.tensor(rng.lognormal(size=ROWS)) for k in ("x", "z", "before", STAGE)}
    parents[STAGE] = parents[STAGE].round()
    value = full.family.value(torch.tensor(rng.normal(size=ROWS)))
    rows = Rows(parents, value, rng.uniform(0.5, 2, ROWS), np.arange(ROWS))
    present = (*LOCATION[:5], SCALE[0], LOCATION[5])
    weights = np.array([rng.normal(0, 0.1) * (term in present) for term in full.owners])
    leaf = torch.tensor(weights, requires_grad=True)
    (full(leaf, parents).log_prob(value) @ torch.tensor(rows.weights)).backward()
    fit = Fit(full, rows, weights)
    information, gradient = fit.quadratic()
    close(gradient, leaf.grad, 1e-7)
    where, absent = full.blocks, [t for t in full.terms if t not in present]
    places = np.flatnonzero([term in present for term in full.owners])
    found = fit.with_terms(present).additions(absent)
    for term in absent:
        expected = information[where[term], where[term]], information[where[term], places]
        for pair in zip(found[term], (*expected, gradient[where[term]]), strict=True):
            close(*pair, 1e-7)


@pytest.mark.parametrize("name", ["binary", "count, shaped", "piled, plain", "log, plain"])
def test_values_far_out_in_a_tail(name):
    quick, plain = equations(FORMS[name])
    parents = {p: torch.ones(1, 400, dtype=torch.float64) for p in quick.parents}
    weights = {k: torch.zeros(301, *x.shape, dtype=torch.float64) for k, x in quick.sites.items()}
    weights["y.location"][:, 0] = torch.linspace(-60, 60, 301)
    value = FORMS[name].family.value(torch.linspace(-2, 2, 400).double())[None]
    fresh = torch.linspace(-3, 3, 400).double().flip(0)[None, :, None]
    close(*(e.log_density(weights, parents, value) for e in (quick, plain)))
    close(*(e.abduct(weights, parents, value, fresh) for e in (quick, plain)))


@pytest.mark.parametrize("name", ["binary", "categorical"])
def test_without_parents_each_draw_keeps_its_own_weights(name):
    bare = Regression(BINARY, {}, LOCATION[:1])
    quick, plain = equations(
        replace(FORMS[name], regressions=(bare,) * len(FORMS[name].regressions))
    )
    rng, levels = np.random.default_rng(7), len(FORMS[name].family.values)
    weights = {site: torch.tensor(rng.normal(size=(2, 1))) for site in quick.sites}
    noise = torch.tensor(rng.normal(size=(2, 1, 50, quick.rule.width)))
    close(quick.replay(weights, {}, noise), value := plain.replay(weights, {}, noise))
    close(*(e.abduct(weights, {}, value, noise) for e in (quick, plain)))
    close(*(e.probabilities(weights, {}, (1, 2, 50), levels) for e in (quick, plain)))


def test_bad_parents_are_not_hidden():
    quick, _ = equations(FORMS["ordinal, shaped"])
    parents, noise = {p: x[None] for p, x in quick.example.items()}, torch.zeros(1, 7, 1).double()
    weights = {site: x[None] for site, x in quick.typical.items()}
    assert quick.replay(weights, parents | {"x": parents["x"] * np.nan}, noise).isnan().all()
    for level in 3, np.nan:
        with pytest.raises(causalrl.ModelError, match="The mechanism of 'y' failed"):
            quick.replay(weights, parents | {"g": parents["g"] + level}, noise)


def test_a_subclass_that_changes_the_function_is_run_as_written():
    class Doubled(causalrl.Default):
        def __call__(self, /, **parents):
            return super().__call__(**(parents | {"x": 2 * parents["x"]}))

    quick, _ = equations(FORMS["real, plain"])
    mechanism, noise = Doubled(), torch.zeros(1, 7, 1).double()
    mechanism._chosen = quick.mechanism._chosen
    parents = {p: x[None] for p, x in quick.example.items()}
    weights = {site: x[None] for site, x in quick.typical.items()}
    expected = quick.replay(weights, parents | {"x": 2 * parents["x"]}, noise)
    close(replace(quick, mechanism=mechanism).replay(weights, parents, noise), expected)
    close(
        pickle.loads(pickle.dumps(quick)).replay(weights, parents, noise),
        quick.replay(weights, parents, noise),
    )


def test_the_normal_cdf_keeps_its_digits():
    at = np.linspace(-29.9, 12, 100_001)
    normal.log_cdf(at, found := np.empty(len(at)))
    np.testing.assert_allclose(found, special.log_ndtr(at), rtol=1e-13, atol=2e-15)


def test_a_gibbs_sweep_between_ends():
    rng = np.random.default_rng(3)
    precision = np.linalg.inv(0.6 + 0.4 * np.eye(3))
    lower, fresh, noise = rng.normal(size=(3, 3, 1000))
    upper = lower + rng.exponential(size=lower.shape) * (rng.random(lower.shape) < 0.8)
    expected = noise.copy()
    for k in range(3):
        mean, sd = expected[k] - precision[k] @ expected / precision[k, k], precision[k, k] ** -0.5
        given = map(torch.tensor, ((lower[k] - mean) / sd, (upper[k] - mean) / sd, fresh[k]))
        drawn = (mean + sd * scores.between(*given).numpy()).clip(-5, 5)
        expected[k] = np.where(upper[k] > lower[k], drawn, expected[k])
    copula.redraw(precision, lower, upper, np.arange(3), fresh, noise)
    close(noise, expected, 1e-11)
    excess, kind = np.stack([precision, 2 * precision])[None], rng.integers(2, size=1000)
    copula.log_density(excess, kind, noise[:, None].copy(), found := np.empty((1, 1000)))
    close(found[0], np.einsum("in,nij,jn->n", noise, excess[0, kind], noise) / -2, 1e-11)


@pytest.mark.parametrize(("features", "linear"), [(1, False), (7, False), (60, False), (5, True)])
def test_a_q_function_is_its_weights_times_its_basis(features, linear):
    rng = np.random.default_rng(4)
    basis = Basis.of(50 + rng.normal(size=(features, 500)), 250, "Q", linear=linear)
    weights, states = rng.normal(size=(3, len(basis.kinds))), rng.normal(50, 3, (features, 9000))
    close(Expansion(basis, weights)(states), weights @ basis(states), 1e-10)


def test_the_best_actions_share_the_chance():
    values = np.random.default_rng(5).integers(3, size=(4, 600)) * 1.0
    values[0, ::3], best = -np.inf, np.empty(values.shape)
    assert choices.greedy_probabilities(values, best)
    close(best, (values == values.max(0)) / (values == values.max(0)).sum(0), 1e-15)
    values[1, 500] = np.nan
    assert not choices.greedy_probabilities(values, best)


@pytest.mark.parametrize("actions", [1, 2, 5])
def test_the_ridge_on_distinct_states_is_the_plain_one(actions):
    rng, count = np.random.default_rng(6), 900
    states, order = rng.integers(3, size=(3, count + 50)) * 1.0, np.arange(count)
    taken, weight = rng.integers(max(actions - 1, 1), size=count), rng.uniform(0.5, 2, count)
    rows = Transitions(states, order, order, order, order, taken, *[weight] * 4)
    basis, target = Basis.of(states, 250, "Q"), states[0, :count] * taken + rng.normal(size=count)
    ridge = ContrastRidge(Distinct(basis, rows, actions), weight)
    ridge.tune(target)
    assert ridge.design.terms.shape[1] <= 27 * (actions + 1)
    x = np.einsum("na,kn->nak", ridge.coding[taken], basis(states)[:, :count]).reshape(count, -1)
    penalty = ridge.penalty[ridge.block]
    covariance = np.linalg.inv(x.T * weight @ x + np.diag(penalty))
    expected = ridge.coding @ (covariance @ (x.T * weight @ target)).reshape(actions, -1)
    close(ridge.design.values(ridge.solve(target)), expected @ basis(states), 1e-6)
    close(ridge._freedom(), np.bincount(ridge.block, 1 - penalty * np.diag(covariance), 8), 1e-6)
