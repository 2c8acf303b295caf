"""The non-linear benchmark (after Wang et al. 2025), with its coefficients left to fit.

The state acts through its signed square root. `causalrl.process("root").simulate(500)` gives data.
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


def curve(group, state, action):
    root = state.sign() * state.abs().sqrt()
    return table("level", 2, 2)[group, action] + table("slope", 2, 2)[group, action] * root


@scm.initial(node="state")
def first_state(group):
    return dist.Normal(table("level", 2)[group], pyro.sample("noise", dist.HalfNormal(2.0)))


@scm.mechanism
def state(group, state_prev, action_prev):
    noise = pyro.sample("noise", dist.HalfNormal(2.0))
    return dist.Normal(curve(group, state_prev, action_prev), noise)


@scm.mechanism
def reward(group, state, action):
    # The benchmark's reward has no noise. Without a floor, its scale would have no mode.
    noise = 0.001 + pyro.sample("noise", dist.LogNormal(-2.0, 2.0))
    return dist.Normal(curve(group, state, action), noise)
