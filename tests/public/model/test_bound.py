"""A user's mechanism can compute its own numbers, as the default does."""

import networkx as nx
import numpy as np
import pyro
import pyro.distributions as dist
import pytest

import causalrl


class Shift(causalrl.Mechanism):
    def __call__(self, group):
        return dist.Normal(pyro.sample("gap", dist.Normal(1.0, 2.0)) * group, 1.0)


class BoundShift(causalrl.Bound):
    def __init__(self, gap, calls):
        self.gap, self.calls = gap, calls

    def mean(self, parents):
        group = parents["group"]
        return self.gap.reshape(-1, *[1] * (group.ndim - 1)) * group

    def abduct(self, parents, value, fresh):
        return (value - self.mean(parents))[..., None]

    def replay(self, parents, noise):
        self.calls.append(len(self.gap))
        return self.mean(parents) + noise[..., 0]


class QuickShift(Shift):
    def __init__(self, factor=1):
        self.factor, self.calls = factor, []

    def bind(self, parameters):
        return BoundShift(self.factor * parameters["gap"], self.calls)


def model(mechanism):
    scm = causalrl.SCM(nx.DiGraph([("group", "x")]), sensitive="group")
    scm.mechanism(mechanism, node="x")
    return scm


@pytest.fixture(scope="module")
def data():
    return model(Shift()).given({"x.gap": 1.5}, levels={"group": [0, 1]}).simulate(200)


def test_a_bound_mechanism_is_used_and_gives_the_same_counterfactuals(data):
    quick = QuickShift()
    found, expected = (model(x).fit(data).counterfactuals(data, draws=7) for x in (quick, Shift()))
    np.testing.assert_allclose(found.x, expected.x)
    assert 7 in quick.calls


def test_a_bound_mechanism_that_disagrees_with_its_function_is_refused(data):
    with pytest.raises(
        causalrl.ModelError, match="other numbers than its Pyro function, in replay"
    ):
        model(QuickShift(factor=0)).fit(data)
