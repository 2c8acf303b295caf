"""Lending, with a permitted path.

The group affects the credit score in two ways: through income, which the lender may use, and
directly, which it may not. With the edge from group to income permitted, every world keeps a
person's real income, and only the direct effect on the score counts as unfair.

    data = scm.given(parameters, levels=levels).simulate(500, horizon=6)
"""

import networkx as nx
import pyro
import pyro.distributions as dist

import causalrl

graph = nx.DiGraph([("group", "income"), ("income_prev", "income")])
graph.add_edges_from((cause, "score") for cause in ("group", "income", "score_prev", "loan_prev"))
graph.add_edges_from((cause, "profit") for cause in ("income", "score", "loan"))
scm = causalrl.SCM(
    graph, sensitive="group", action="loan", reward="profit", permitted=[("group", "income")]
)


def weight(name):
    return pyro.sample(name, dist.Normal(0.0, 2.0))


def noise():
    return pyro.sample("noise", dist.HalfNormal(1.0))


# Income is a multiple of a typical one, and the score is in standard units.
@scm.initial(node="income")
def first_income(group):
    return dist.LogNormal(weight("base") + weight("gap") * group, noise())


@scm.mechanism
def income(group, income_prev):
    mean = weight("base") + weight("gap") * group + weight("carry") * income_prev.log()
    return dist.LogNormal(mean, noise())


@scm.initial(node="score")
def first_score(group, income):
    mean = weight("base") + weight("bias") * group + weight("income") * income.log()
    return dist.Normal(mean, noise())


@scm.mechanism
def score(group, income, score_prev, loan_prev):
    mean = weight("base") + weight("bias") * group + weight("income") * income.log()
    return dist.Normal(mean + weight("carry") * score_prev + weight("loan") * loan_prev, noise())


@scm.mechanism
def profit(income, score, loan):
    margin = weight("base") + weight("income") * income.log() + weight("score") * score
    return dist.Normal(loan * margin, noise())


levels = {"group": ["A", "B"], "loan": [0, 1]}  # 1 grants the loan.
parameters = {
    "income.initial.base": 0.2,
    "income.initial.gap": -0.4,
    "income.initial.noise": 0.4,
    "income.base": 0.04,
    "income.gap": -0.08,
    "income.carry": 0.8,
    "income.noise": 0.25,
    "score.initial.base": 0.4,
    "score.initial.bias": -0.8,
    "score.initial.income": 1.0,
    "score.initial.noise": 0.7,
    "score.base": 0.1,
    "score.bias": -0.4,
    "score.income": 0.5,
    "score.carry": 0.5,
    "score.loan": 0.2,
    "score.noise": 0.6,
    "profit.base": -0.1,
    "profit.income": 1.0,
    "profit.score": 0.5,
    "profit.noise": 0.5,
}
