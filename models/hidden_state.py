"""A severity that drifts and is never recorded, with two imperfect readings of it.

A questionnaire's `score` is lower and blunter in group B, and a count of `symptoms` is alike in
both. Treatment lowers the severity, and pays only where that is high.

    data = scm.given(parameters, levels=levels).simulate(500, horizon=6)
"""

import networkx as nx
import pyro
import pyro.distributions as dist

import causalrl

causes = {
    "severity": ["severity_prev", "treat_prev"],
    "score": ["group", "severity"],
    "symptoms": ["severity"],
    "relief": ["severity", "treat"],
}
graph = nx.DiGraph((cause, node) for node in causes for cause in causes[node])
scm = causalrl.SCM(graph, sensitive="group", action="treat", reward="relief", latent="severity")


def weight(name):
    return pyro.sample(name, dist.Normal(0.0, 2.0))


def positive(name):
    return pyro.sample(name, dist.LogNormal(0.0, 0.7))


# A hidden state has no units. Its first step fixes them, and positive loadings fix its sign.
@scm.initial(node="severity")
def first_severity():
    return dist.Normal(0.0, 1.0)


@scm.mechanism
def severity(severity_prev, treat_prev):
    mean = weight("base") + weight("carry") * severity_prev + weight("treat") * treat_prev
    return dist.Normal(mean, positive("noise"))


@scm.mechanism
def score(group, severity):
    loading = positive("loading") + weight("blunt") * group
    return dist.Normal(
        weight("base") + weight("bias") * group + loading * severity, positive("noise")
    )


@scm.mechanism
def symptoms(severity):
    return dist.Poisson((weight("base") + positive("loading") * severity).exp())


@scm.mechanism
def relief(severity, treat):
    gain = weight("cost") + weight("need") * severity
    return dist.Normal(weight("harm") * severity + treat * gain, positive("noise"))


levels = {"group": ["A", "B"], "treat": [0, 1]}
parameters = {
    "severity.base": 0.1,
    "severity.carry": 0.8,
    "severity.treat": -0.4,
    "severity.noise": 0.6,
    "score.base": 0.0,
    "score.bias": -0.7,
    "score.loading": 1.0,
    "score.blunt": -0.4,
    "score.noise": 0.5,
    "symptoms.base": 1.0,
    "symptoms.loading": 0.4,
    "relief.harm": -0.4,
    "relief.cost": -0.6,
    "relief.need": 0.9,
    "relief.noise": 0.5,
}
