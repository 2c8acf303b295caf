"""The linear benchmark with a noise scale for each group.

Someone one SD above their group's mean is one SD above the other group's in the other world,
which no model with additive noise can say. `causalrl.process("spread").simulate(500)` gives data.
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


def noise_by(group):
    return pyro.sample("noise", dist.HalfNormal(2.0).expand([2]).to_event(1))[group]


@scm.initial(node="state")
def first_state(group):
    return dist.Normal(table("level", 2)[group], noise_by(group))


@scm.mechanism
def state(group, state_prev, action_prev):
    level, slope = table("level", 2, 2), table("slope", 2, 2)
    mean = level[group, action_prev] + slope[group, action_prev] * state_prev
    return dist.Normal(mean, noise_by(group))


@scm.mechanism
def reward(group, state, action):
    level, slope = table("level", 2, 2), table("slope", 2, 2)
    return dist.Normal(level[group, action] + slope[group, action] * state, noise_by(group))
