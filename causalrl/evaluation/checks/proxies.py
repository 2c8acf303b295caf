"""Covariates that may stand in for the group.

A covariate is the same in every world, so a policy that goes by a proxy of the group would score
as fair. Only the user can say whether the group moves it, or whether it is a confounder.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd

from causalrl._runtime.shortcuts import allowance
from causalrl.data import Trajectories
from causalrl.errors import ModelError, listing
from causalrl.evaluation.checks.blind_spots import predicts_group
from causalrl.evaluation.checks.check import Check, Effect, judge
from causalrl.evaluation.checks.exchanges import MOST_CHANGED, exchanges, with_given
from causalrl.inference.latent.imputation import complete
from causalrl.model.model import Draws, Model
from causalrl.model.records import Records
from causalrl.policies.preprocessor import indicators
from causalrl.policies.protocol import Policy, answers

_DECISIONS = 20_000


def _related(model: Model, name: str) -> list[bool]:
    """For each attribute, whether the graph has it move this covariate, or be confounded by it."""
    dag = model.graph.dag
    return [
        name in dag and (dag.has_edge(name, attribute) or nx.has_path(dag, attribute, name))
        for attribute in model.schema.sensitive
    ]


def _link(model: Model, data: Trajectories, name: str) -> Effect:
    """How well a covariate predicts the attributes that the graph does not relate it to."""
    related, codes = np.array(_related(model, name)), data.schema.world_codes[data.world]
    strata, group = (
        np.unique(codes * kept, axis=0, return_inverse=True)[1].ravel()
        for kept in (related, ~related)
    )
    values, labelled = data.values[name], bool(data.schema.columns[name].levels)
    if related.any() and not labelled:  # The attributes may go with each other.
        values = pd.Series(values).groupby(strata).rank(pct=True).to_numpy()
    return predicts_group(f"the covariate {name!r}", values, group, labelled=labelled)


def undeclared(model: Model, data: Trajectories) -> list[str]:
    """The covariates, and the site, that the graph says have nothing to do with some attribute.

    One that it relates to other attributes is left out, unless it goes with the rest too.
    """
    related = {x: _related(model, x) for x in data.schema.baseline[len(data.schema.sensitive) :]}
    return [
        name
        for name, each in related.items()
        if not any(each) or (not all(each) and _link(model, data, name)[0])
    ]


def _advice(names: Sequence[str], data: Trajectories) -> str:
    advice = (
        "If it only goes with the group, as age may, fit SCM.default(data, "
        f"confounders={list(names)!r}), or draw an edge from it to the attribute."
    )
    if moved := [name for name in names if name in data.schema.covariates]:
        advice += (
            f" If the group moves it, fit SCM.default(data, affected={moved!r}), or draw an edge "
            "to it from the attribute."
        )
    return f"{advice} The command has --confounders and --affected."


def proxies(model: Model, data: Trajectories, in_use: Iterable[Effect] = ()) -> Check:
    """The check of proxies. `in_use` holds what a policy was seen to do with the covariates."""
    names = undeclared(model, data)
    links = {x: _link(model, data, x) for x in names if x in data.schema.covariates}
    linked = [name for name, link in links.items() if link[0]]
    advice = "A rule that uses it can discriminate and still score as fair. "
    return judge(
        "proxies", [*links.values(), *in_use], advice + _advice(linked or names, data), vital=True
    )


def _at_same_rank(
    data: Trajectories, name: str, group: int, rng: np.random.Generator
) -> np.ndarray:
    """For each person, the group's value at the rank that theirs has in their own group."""
    values, found = data.values[name], np.empty(len(data))
    theirs = np.sort(values[data.world == group])
    for own in (np.flatnonzero(data.world == k) for k in np.unique(data.world)):
        order = own[np.lexsort((rng.random(len(own)), values[own]))]
        found[order] = theirs[((np.arange(len(own)) + 0.5) / len(own) * len(theirs)).astype(int)]
    return found


def _in_group(data: Trajectories, name: str, group: int, rng: np.random.Generator) -> np.ndarray:
    """Each person's value, had they the group's distribution. Labels with no order have no rank,
    so as few of them change as can."""
    if not (labels := indicators(data.schema.columns[name])):
        return _at_same_rank(data, name, group, rng)
    codes, found = data.values[name].astype(int), data.values[name].copy()
    counts = np.zeros((data.schema.worlds, len(labels)))
    np.add.at(counts, (data.world, codes), 1)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    leaves = rng.random(len(data)) * shares[data.world, codes] > shares[group, codes]
    for own in np.unique(data.world[leaves]):
        rows, room = leaves & (data.world == own), (shares[group] - shares[own]).clip(min=0)
        found[rows] = rng.choice(len(labels), rows.sum(), p=room / room.sum())
    return found


def _changed_if_moved(
    policy: Policy,
    centre: Draws,
    records: Records,
    moved: Sequence[dict[str, np.ndarray]],
    rng: np.random.Generator,
) -> float:
    """The share of decisions that differ between two of these sets of covariates, at most."""
    data, probabilities = records.data, []
    for given in moved:
        values = {**data.values, **with_given(centre, records, given, rng)}
        probabilities.append(answers(policy, replace(data, values=values))[data.attended])
    return max(float(np.abs(p - q).sum(1).mean() / 2) for p, q in combinations(probabilities, 2))


def refuse_proxies(
    policy: Policy, centre: Draws, data: Trajectories, rng: np.random.Generator
) -> None:
    """Refuse a policy that would be unfair, were the group to move its undeclared covariates.

    Those with a clear link are moved as a monotone effect would move them. Others, and the site,
    may tell the group only together, which an exchange of them all between the groups shows.
    """
    model = centre.model
    names = undeclared(model, data)
    if not names or len(groups := np.unique(data.world)) < 2:
        return
    most = max(int(allowance(_DECISIONS) / data.lengths.mean()), 200)
    people = np.sort(rng.permutation(len(data))[:most])
    records = complete(centre, data.take(people), rng)
    share = 0.0
    if linked := [x for x in names if x in data.schema.covariates and _link(model, data, x)[0]]:
        moved = [{x: _in_group(data, x, k, rng)[people] for x in linked} for k in groups]
        share = _changed_if_moved(policy, centre, records, moved, rng)
    if share <= MOST_CHANGED:
        swaps = exchanges(centre, records, names, rng).get("proxies", ())
        check = judge("proxies", (x for swap in swaps for x in swap.effects(policy)), "")
        if check.outcome != "failed":
            return
        share, linked = check.effect, linked or names
    raise ModelError(
        f"The policy's decisions would rest on {listing(linked)}, which goes with the group but is "
        f"held the same in every world. That could hide an unfairness of {share:.2f}. Say which it "
        f"is. {_advice(linked, data)}"
    )
