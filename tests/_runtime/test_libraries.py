"""Living beside torch's modes, scikit-learn's generators and the user's standard error."""

import io
import pickle
import sys

import networkx as nx
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from sklearn.feature_selection import SelectKBest, mutual_info_regression
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.tree import ExtraTreeRegressor

import causalrl
from causalrl._runtime import progress
from causalrl.qlearning.regression.seeding import seeded_copy

pytestmark = pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
DATA = causalrl.process().simulate(60, horizon=2)


def own_model():
    """Its constants are made in whichever mode is on."""
    graph = nx.DiGraph([("group", "state"), ("state", "reward"), ("action", "reward")])
    scm = causalrl.SCM(graph, sensitive="group", action="action", reward="reward")
    signs, spread = torch.tensor([-1.0, 1.0]).double(), torch.tensor(1.5).double()

    @scm.mechanism
    def state(group):
        return dist.Normal((pyro.sample("gap", dist.Normal(0.0, spread)) * signs)[group], spread)

    scm.initial(state)
    return scm


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "svi", "steps": 4}, {"method": "nuts", "chains": 1, "warmup": 2}],
)
def test_a_fit_ignores_torch_s_mode(options):
    plain = own_model().fit(DATA, draws=4, **options).parameters
    with torch.inference_mode():
        scm = own_model()
        inside = scm.fit(DATA, draws=4, **options).parameters
        assert torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
    for found in inside, scm.fit(DATA, draws=4, **options).parameters:
        np.testing.assert_equal(found, plain)


@pytest.mark.long
def test_networks_train_in_any_mode(linear):
    def learnt():
        q = causalrl.Neural(layers=[4], epochs=1)
        return causalrl.fqi(DATA, linear.posterior, q=q, iterations=2).action_probabilities(DATA)

    plain = learnt()
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            np.testing.assert_array_equal(learnt(), plain)


def test_a_program_first_run_in_inference_mode_still_has_gradients():
    scm = causalrl.SCM.default(DATA)
    with torch.inference_mode():
        sites = pyro.poutine.trace(scm.model).get_trace(DATA).nodes
    drawn = {n: x for n, x in sites.items() if x["type"] == "sample" and not x["is_observed"]}
    values = {n: x["value"].clone() for n, x in drawn.items() if x["value"].is_floating_point()}
    leaves = [x.requires_grad_() for x in values.values()]
    trace = pyro.poutine.trace(pyro.condition(scm.model, values)).get_trace(DATA)
    assert any(x.abs().sum() > 0 for x in torch.autograd.grad(trace.log_prob_sum(), leaves))


def global_generator():
    return pickle.dumps(np.random.get_state())  # noqa: NPY002


@pytest.mark.long
def test_a_search_that_shuffles_is_seeded(linear):
    search = GridSearchCV(Ridge(), {"alpha": [0.1, 3, 100]}, cv=KFold(2, shuffle=True))
    before = global_generator(), pickle.dumps(search)
    first, second = (
        causalrl.fqi(DATA, linear.posterior, q=search, iterations=2).action_probabilities(DATA)
        for _ in range(2)
    )
    np.testing.assert_array_equal(first, second)
    assert (global_generator(), pickle.dumps(search)) == before


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(RidgeCV(cv=ShuffleSplit(2))),
        make_pipeline(SelectKBest(mutual_info_regression, k=1), Ridge()),
        GridSearchCV(Pipeline([("last", Ridge())]), [{"last": [ExtraTreeRegressor()]}], cv=2),
        GridSearchCV(ExtraTreeRegressor(), {"random_state": [None]}, cv=2),
    ],
)
def test_no_part_of_an_estimator_draws_from_the_global_generator(estimator):
    x = np.random.default_rng(0).normal(size=(30, 2))
    before = global_generator(), pickle.dumps(estimator)
    seeded_copy(estimator, 1).fit(x, x.sum(1))
    assert (global_generator(), pickle.dumps(estimator)) == before


def test_a_seed_of_the_user_s_own_is_kept():
    copy = seeded_copy(RidgeCV(cv=KFold(shuffle=True, random_state=7)), 1)
    assert copy.cv.random_state == 7


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("kind", [io.StringIO, Terminal, Notebook])
def test_a_bar_is_only_for_someone_who_is_watching(monkeypatch, kind):
    monkeypatch.setattr(sys, "stderr", kind())
    items = [1, 2]
    shown = progress.track(items, "Work", None)
    assert (shown is items) == (kind is io.StringIO) and list(shown) == items


@pytest.mark.parametrize(("seconds", "lines"), [(0, 1), (60, 11)])
def test_progress_in_a_file_is_a_few_lines(monkeypatch, capsys, seconds, lines):
    clock = (seconds * k for k in range(10_000))
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    assert sum(progress.track(range(1000), "Work", True)) == 499_500
    written = capsys.readouterr().err
    assert written.count("\n") == lines and "\r" not in written
