"""A conditional spline flow, for a state whose whole shape may differ by group and history.

It needs `pip install zuko`, and takes its data from `causalrl.process("spread")`. Networks learn
best from values of about unit size, so rescale other columns by fixed numbers in the mechanism.
"""

import networkx as nx
import pyro
import torch
import zuko

import causalrl

causes = {"state": ["group", "state_prev", "action_prev"], "reward": ["group", "state", "action"]}
graph = nx.DiGraph((cause, node) for node in causes for cause in causes[node])
scm = causalrl.SCM(graph, sensitive="group", action="action", reward="reward")

with torch.random.fork_rng():
    torch.manual_seed(0)  # The fit starts from these weights, and leaves them as they are.
    flow = zuko.flows.NSF(features=1, context=3, bins=4, transforms=1, hidden_features=[12])


@scm.mechanism
def state(group, state_prev, action_prev):
    context = torch.stack([group.double(), state_prev, action_prev.double()], -1)
    return pyro.module("flow", flow)(context)
