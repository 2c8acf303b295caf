"""A pain clinic where one group under-reports pain.

`pain` is a rating from 0 to 4, and `sleepless` is 0 or 1. For the same suffering, group B gives a
lower rating, so at the same rating its members sleep worse and gain more from the high dose. A
policy that doses on the rating alone under-treats them.

    data = scm.given(parameters, levels=levels).simulate(500, horizon=6)
"""

import networkx as nx
import pyro
import pyro.distributions as dist
import torch

import causalrl

graph = nx.DiGraph()
graph.add_edges_from((cause, "pain") for cause in ("group", "pain_prev", "dose_prev"))
graph.add_edges_from((cause, "sleepless") for cause in ("group", "pain"))
graph.add_edges_from((cause, "relief") for cause in ("group", "pain", "sleepless", "dose"))
scm = causalrl.SCM(graph, sensitive="group", action="dose", reward="relief")


def weight(name):
    return pyro.sample(name, dist.Normal(0.0, 2.0))


def rating(suffering, group):
    """Five grades, cut at four rising points."""
    widths = pyro.sample("widths", dist.LogNormal(0.0, 0.5).expand([3]).to_event(1))
    cuts = weight("lowest_cut") + torch.cat([widths.new_zeros(1), widths.cumsum(0)])
    return dist.OrderedLogistic(suffering - weight("under_report") * group, cuts)


@scm.initial(node="pain")
def first_pain(group):
    return rating(0.0, group)


@scm.mechanism
def pain(group, pain_prev, dose_prev):
    return rating(weight("carry") * pain_prev + weight("dose") * dose_prev, group)


@scm.mechanism
def sleepless(group, pain):
    return dist.Bernoulli(logits=weight("base") + weight("pain") * pain + weight("group") * group)


@scm.mechanism
def relief(group, pain, sleepless, dose):
    burden = weight("pain") * pain + weight("sleepless") * sleepless + weight("group") * group
    gain = weight("share") * burden - weight("side_effects")
    return dist.Normal(dose * gain - burden, pyro.sample("noise", dist.HalfNormal(1.0)))


levels = {"group": ["A", "B"], "dose": [0, 1]}  # 1 is the high dose.
parameters = {
    "pain.initial.lowest_cut": -2.5,
    "pain.initial.widths": [1.4, 1.4, 1.4],
    "pain.initial.under_report": 1.5,
    "pain.lowest_cut": -1.5,
    "pain.widths": [1.4, 1.4, 1.4],
    "pain.under_report": 1.0,
    "pain.carry": 0.6,
    "pain.dose": -0.7,
    "sleepless.base": -2.0,
    "sleepless.pain": 0.7,
    "sleepless.group": 0.7,
    "relief.pain": 0.5,
    "relief.sleepless": 0.4,
    "relief.group": 0.5,
    "relief.share": 0.8,
    "relief.side_effects": 1.4,
    "relief.noise": 0.5,
}
