"""Law school success, with latent knowledge (after Kusner et al. 2017).

Knowledge, which race and sex do not cause, drives the entrance exam (LSAT), the undergraduate
grades (UGPA) and the first-year average (ZFYA). Race and sex shift all three. There is one row per
student, with no time and no action. ZFYA is the reward, so a student's fair state never reads it.

    data = scm.given(parameters, levels=levels).simulate(2000)
    knowledge = scm.fit(data).fair_table(data)["knowledge"]
"""

import networkx as nx
import pyro
import pyro.distributions as dist

import causalrl

RACES = 8  # As in the study's data.

graph = nx.DiGraph(
    (cause, mark) for cause in ("race", "sex", "knowledge") for mark in ("LSAT", "UGPA", "ZFYA")
)
scm = causalrl.SCM(graph, sensitive=["race", "sex"], reward="ZFYA", latent="knowledge")


def mark(race, sex, knowledge, typical, unit):
    """Parameters count in `unit`s from a `typical` mark, so one set of priors suits all three."""
    by_race = pyro.sample("race", dist.Normal(0.0, 1.0).expand([RACES]).to_event(1))
    by_sex = pyro.sample("sex", dist.Normal(0.0, 1.0))
    # A positive loading settles which end of the trait is the high one.
    loading = pyro.sample("loading", dist.LogNormal(-0.7, 0.5))
    noise = pyro.sample("noise", dist.LogNormal(-0.3, 0.5))
    mean = by_race[race] + by_sex * sex + loading * knowledge
    return dist.Normal(typical + unit * mean, unit * noise)


@scm.mechanism
def knowledge():
    return dist.Normal(0.0, 1.0)


@scm.mechanism
def LSAT(race, sex, knowledge):
    return mark(race, sex, knowledge, typical=37.0, unit=5.0)


@scm.mechanism
def UGPA(race, sex, knowledge):
    return mark(race, sex, knowledge, typical=3.2, unit=0.4)


@scm.mechanism
def ZFYA(race, sex, knowledge):
    return mark(race, sex, knowledge, typical=0.0, unit=1.0)


# Made-up groups and values, for simulation.
levels = {"race": ["A", "B"], "sex": ["female", "male"]}
parameters = {
    f"{node}.{site}": value
    for node, shift in [("LSAT", 0.2), ("UGPA", -0.3), ("ZFYA", 0.0)]
    for site, value in [
        ("race", [0.3, -0.5] + [0.0] * (RACES - 2)),
        ("sex", shift),
        ("loading", 0.6),
        ("noise", 0.7),
    ]
}
