"""A course of treatment whose effects outlast the next visit.

`pain` follows its last two values. `total` is the number of doses so far. It has no column, so it
is derived, and the more of it there has been, the less `relief` a dose gives. Clinicians choose the
`dose` by pain and by group. The group's effects on pain and on relief share a prior scale.

    data = scm.given(parameters, levels=levels).simulate(500, horizon=6)
"""

import networkx as nx
import pyro
import pyro.distributions as dist

import causalrl

parents = {
    "pain": ["group", "pain_prev", "pain_prev2", "dose_prev"],
    "dose": ["group", "pain"],
    "total": ["total_prev", "dose"],
    "relief": ["group", "pain", "dose", "total"],
}
graph = nx.DiGraph((cause, node) for node, causes in parents.items() for cause in causes)
scm = causalrl.SCM(graph, sensitive="group", action="dose", reward="relief")


def weight(name):
    return pyro.sample(name, dist.Normal(0.0, 2.0))


def noise():
    return pyro.sample("noise", dist.HalfNormal(2.0))


def gap():
    """The group's effect on one node. Its typical size is learnt from all of them."""
    return pyro.sample("gap", dist.Normal(0.0, causalrl.shared("gaps", dist.LogNormal(-0.5, 0.7))))


@scm.initial(node="pain")
def first_pains(group):
    """Steps 0 and 1, which have no `pain_prev2`."""
    return dist.Normal(weight("level") + gap() * group, noise())


@scm.mechanism
def pain(group, pain_prev, pain_prev2, dose_prev):
    past = weight("carry") * pain_prev + weight("echo") * pain_prev2
    return dist.Normal(weight("level") + gap() * group + past + weight("dose") * dose_prev, noise())


@scm.mechanism
def dose(group, pain):
    return dist.Bernoulli(logits=weight("level") + weight("pain") * pain + weight("group") * group)


@scm.initial(node="total")
def first_total(dose):
    return dose


@scm.mechanism
def total(total_prev, dose):
    return total_prev + dose


@scm.mechanism
def relief(group, pain, dose, total):
    gain = weight("gain") + weight("need") * pain - weight("tolerance") * total
    return dist.Normal(gap() * group + dose * gain, noise())


levels = {"group": ["A", "B"], "dose": [0, 1]}
parameters = {
    "gaps": 0.6,
    "pain.initial.level": 0.0,
    "pain.initial.gap": 0.8,
    "pain.initial.noise": 1.0,
    "pain.level": 0.1,
    "pain.gap": 0.4,
    "pain.carry": 0.4,
    "pain.echo": 0.3,
    "pain.dose": -0.5,
    "pain.noise": 0.8,
    "dose.level": -0.2,
    "dose.pain": 0.7,
    "dose.group": -0.6,
    "relief.gap": -0.5,
    "relief.gain": 0.8,
    "relief.need": 0.7,
    "relief.tolerance": 0.4,
    "relief.noise": 0.7,
}
