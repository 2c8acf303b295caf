"""Confounding by indication: clinicians treat the frail, and nobody wrote frailty down.

Treatment helps, and in the records it seems to harm. Two measures that frailty also causes, `grip`
and `gait`, let the model tell the two apart. That rests on these forms being right.

    data = scm.given(parameters, levels=levels).simulate(500, horizon=6)
"""

import networkx as nx
import pyro
import pyro.distributions as dist

import causalrl

causes = {
    "grip": ["group", "frailty"],
    "gait": ["group", "frailty"],
    "treat": ["frailty"],
    "health": ["frailty", "treat"],
}
graph = nx.DiGraph((cause, node) for node in causes for cause in causes[node])
# With no mechanism, the trait is standard normal.
scm = causalrl.SCM(graph, sensitive="group", action="treat", reward="health", latent="frailty")


def weight(name):
    return pyro.sample(name, dist.Normal(0.0, 2.0))


def positive(name):
    return pyro.sample(name, dist.LogNormal(0.0, 0.7))


def measure(group, frailty):
    mean = weight("base") + weight("gap") * group - positive("loading") * frailty
    return dist.Normal(mean, positive("noise"))


scm.mechanism(measure, node="grip")
scm.mechanism(measure, node="gait")


@scm.mechanism
def treat(frailty):
    return dist.Bernoulli(logits=weight("base") + weight("frailty") * frailty)


@scm.mechanism
def health(frailty, treat):
    mean = weight("base") + weight("frailty") * frailty + weight("gain") * treat
    return dist.Normal(mean, positive("noise"))


levels = {"group": ["A", "B"], "treat": [0, 1]}
parameters = {
    "grip.base": 0.0,
    "grip.gap": -0.5,
    "grip.loading": 0.7,
    "grip.noise": 0.8,
    "gait.base": 0.0,
    "gait.gap": 0.3,
    "gait.loading": 0.6,
    "gait.noise": 0.8,
    "treat.base": 0.0,
    "treat.frailty": 1.8,
    "health.base": 0.0,
    "health.frailty": -1.0,
    "health.gain": 0.4,
    "health.noise": 0.8,
}
