"""The linear benchmark (after Wang et al. 2025), with its coefficients left to fit.

Each combination of group and action has a line of its own, and everyone has the same noise.
`causalrl.process("linear").simulate(500)` gives data for it.
"""

import networkx as nx
import pyro
import pyro.distributions as dist

import causalrl

graph = nx.DiGraph()
graph.add_edges_from((cause, "state") for cause in ("group", "state_prev", "action_prev"))
graph.add_edges_from((cause, "reward") for cause in ("group", "state", "action"))
scm = causalrl.SCM(graph, sensitive="group", action="action", reward="reward")


def table(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 2.0).expand(shape).to_event(len(shape)))


@scm.initial(node="state")
def first_state(group):
    return dist.Normal(table("level", 2)[group], pyro.sample("noise", dist.HalfNormal(2.0)))


@scm.mechanism
def state(group, state_prev, action_prev):
    level, slope = table("level", 2, 2), table("slope", 2, 2)
    mean = level[group, action_prev] + slope[group, action_prev] * state_prev
    return dist.Normal(mean, pyro.sample("noise", dist.HalfNormal(2.0)))


@scm.mechanism
def reward(group, state, action):
    level, slope = table("level", 2, 2), table("slope", 2, 2)
    mean = level[group, action] + slope[group, action] * state
    return dist.Normal(mean, pyro.sample("noise", dist.HalfNormal(2.0)))
