"""A drug that is given in milligrams, and cleared more slowly with age.

`dose` and `age` are numeric, so the mechanisms get milligrams and years. A dose raises the blood
`level` by dose / volume, and the level then decays until the next visit. `benefit` is highest where
the level just after the dose is on target. Clinicians give less to those whose level is high.

    truth = scm.given(parameters, levels=levels, numeric=numeric)
    data = truth.simulate(500, horizon=6)
"""

import networkx as nx
import pyro
import pyro.distributions as dist

import causalrl

parents = {
    "level": ["age", "level_prev", "dose_prev"],
    "dose": ["level"],
    "benefit": ["level", "dose"],
}
graph = nx.DiGraph((cause, node) for node, causes in parents.items() for cause in causes)
scm = causalrl.SCM(graph, sensitive="age", action="dose", reward="benefit")


def weight(name):
    return pyro.sample(name, dist.Normal(0.0, 2.0))


def positive(name):
    return pyro.sample(name, dist.HalfNormal(2.0))


def peak(level, dose):
    """The level just after a dose. Two mechanisms share the volume, in litres."""
    return level + dose / causalrl.shared("volume", dist.LogNormal(3.5, 1.0))


def decades(age):
    """Age from 50, so that each weight is of a size with its prior."""
    return (age - 50) / 10


@scm.initial(node="level")
def first_level(age):
    return dist.LogNormal(weight("typical") + weight("ageing") * decades(age), positive("noise"))


@scm.mechanism
def level(age, level_prev, dose_prev):
    clearance = positive("clearance") * (weight("ageing") * decades(age)).exp()
    return dist.LogNormal(peak(level_prev, dose_prev).log() - clearance, positive("noise"))


@scm.mechanism
def dose(level):
    return dist.LogNormal(4 + weight("usual") + weight("level") * level, positive("noise"))


@scm.mechanism
def benefit(level, dose):
    miss = peak(level, dose) - pyro.sample("target", dist.LogNormal(1.0, 1.0))
    return dist.Normal(-(miss**2), positive("noise"))


numeric = ["age", "dose"]
levels = {"age": [30, 50, 70], "dose": range(10, 161, 10)}
parameters = {
    "volume": 40.0,
    "level.initial.typical": 0.3,
    "level.initial.ageing": 0.1,
    "level.initial.noise": 0.3,
    "level.clearance": 0.8,
    "level.ageing": -0.12,
    "level.noise": 0.15,
    "dose.usual": 0.5,
    "dose.level": -0.2,
    "dose.noise": 0.3,
    "benefit.target": 3.5,
    "benefit.noise": 0.5,
}
