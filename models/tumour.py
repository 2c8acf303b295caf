"""Tumour growth under chemotherapy and radiotherapy, with three personal parameters.

The equations are those of Geng, Paganetti and Grassberger (2017). Each day a tumour grows towards
a limit, and shrinks with the drug in the body and with any radiation. A patient's own rates are one
latent vector, which their first days reveal. The columns are `type`, `volume` and `treatment`.
"""

import networkx as nx
import pyro
import pyro.distributions as dist
import torch

import causalrl

LIMIT = 14_137.0
"""The volume, in cm³, at which growth stops."""

# The treatments' labels are in sorted order: both, chemo, none, radio.
CHEMO = torch.tensor([5.0, 5.0, 0.0, 0.0]).double()
RADIO = torch.tensor([2.4, 0.0, 0.0, 2.4]).double()

SIZES = torch.tensor([0.01, 0.1, 0.01]).double()
"""The rough sizes of the rates: of growth, and of the responses to radiation and to the drug."""

causes = {
    "rates": ["type"],
    "drug": ["drug_prev", "treatment"],
    "volume": ["rates", "volume_prev", "drug_prev", "treatment_prev"],
}
graph = nx.DiGraph((cause, node) for node in causes for cause in causes[node])
scm = causalrl.SCM(graph, sensitive="type", action="treatment", latent="rates")

scm.initial(lambda treatment: CHEMO[treatment], node="drug")
scm.mechanism(lambda drug_prev, treatment: drug_prev / 2 + CHEMO[treatment], node="drug")


@scm.mechanism
def rates(type):
    means = pyro.sample("means", dist.Normal(1.0, 2.0).expand([3, 3]).to_event(2))
    spreads = pyro.sample("spreads", dist.LogNormal(-1.0, 1.0).expand([3]).to_event(1))
    root = spreads[:, None] * pyro.sample("correlation", dist.LKJCholesky(3, 2.0))
    return dist.MultivariateNormal(means[type], scale_tril=root)


@scm.initial(node="volume")
def first_volume():
    return dist.LogNormal(
        pyro.sample("level", dist.Normal(3.0, 3.0)), pyro.sample("spread", dist.LogNormal(0.0, 1.0))
    )


@scm.mechanism
def volume(rates, volume_prev, drug_prev, treatment_prev):
    growth, radiation, drug = (rates * SIZES).unbind(-1)
    change = growth * (LIMIT / volume_prev.abs()).log()
    change = change - radiation * RADIO[treatment_prev] - drug * drug_prev
    noise = pyro.sample("noise", dist.LogNormal(-4.0, 1.0))
    return dist.Normal(volume_prev * (1 + change), noise * volume_prev.abs())
