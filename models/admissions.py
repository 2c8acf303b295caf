"""College admissions: one decision, on a test that marks women down.

A candidate's talent is the noise of their score: how far they stand above others of their sex.
With the example parameters, a woman who scored 1500 and a man who scored 1550 are equally
talented. Both get the fair state [1500, 1550], and so the same decision.

    data = scm.given(parameters, levels=levels).simulate(2000, horizon=1)
"""

import networkx as nx
import pyro
import pyro.distributions as dist

import causalrl

graph = nx.DiGraph([("sex", "score")])
graph.add_edges_from((cause, "success") for cause in ("sex", "score", "admit"))
scm = causalrl.SCM(graph, sensitive="sex", action="admit", reward="success")


@scm.mechanism
def score(sex):
    mean = pyro.sample("mean", dist.Normal(1400.0, 200.0).expand([2]).to_event(1))
    return dist.Normal(mean[sex], pyro.sample("spread", dist.LogNormal(4.5, 1.0)))


@scm.mechanism
def success(sex, score, admit):
    """A place pays off for a candidate whose score is above the break-even one for their sex."""
    even = pyro.sample("break_even", dist.Normal(1400.0, 200.0).expand([2]).to_event(1))
    slope = pyro.sample("slope", dist.LogNormal(0.0, 1.0))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    return dist.Normal(admit * slope * (score - even[sex]) / 100, noise)


levels = {"sex": ["female", "male"], "admit": [0, 1]}
parameters = {
    "score.mean": [1350.0, 1400.0],
    "score.spread": 60.0,
    "success.break_even": [1380.0, 1430.0],
    "success.slope": 1.0,
    "success.noise": 0.5,
}
