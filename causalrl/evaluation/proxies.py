"""Covariates that may stand in for the group.

A covariate is the same in every world, so a policy that goes by a proxy of the group would score
as fair. Only the user can say whether the group moves it, or whether it is a confounder.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from causalrl.counterfactuals.imputation import complete
from causalrl.data import Trajectories
from causalrl.errors import ModelError, listing
from causalrl.evaluation.blind_spots import predicts_group
from causalrl.evaluation.checks import Check, Effect, judge
from causalrl.evaluation.exchanges import MOST_CHANGED, exchanges, with_given
from causalrl.policies.protocol import Policy, answers
from causalrl.scm.model import Draws, Model
from causalrl.scm.records import Records
from causalrl.shortcuts import allowance

_DECISIONS = 20_000


def _link(model: Model, data: Trajectories, name: str) -> Effect:
    """How well a covariate predicts the attributes of which it is not a declared confounder."""
    schema = data.schema
    others = [k for k, x in enumerate(schema.sensitive) if name not in model.graph.parents(x)]
    _, group = np.unique(schema.world_codes[:, others], axis=0, return_inverse=True)
    labelled = bool(schema.columns[name].levels)
    what = f"the covariate {name!r}"
    return predicts_group(what, data.values[name], group.ravel()[data.world], labelled=labelled)


def undeclared(model: Model, data: Trajectories) -> list[str]:
    """The covariates, and the site, that the graph says have nothing to do with some attribute.

    One that confounds some attributes is left out, unless it goes with the others too.
    """
    schema, graph = data.schema, model.graph
    held = (x for x in schema.baseline[len(schema.sensitive) :] if x not in model.affected)
    loose = (x for x in held if not all(x in graph.parents(one) for one in schema.sensitive))
    return [x for x in loose if x not in graph.confounders or _link(model, data, x)[0]]


def _advice(names: Sequence[str]) -> str:
    return (
        f"If the group moves it, fit SCM.default(data, affected={list(names)!r}), or draw an edge "
        "to it from the attribute. If it only goes with the group, as age may, fit "
        f"SCM.default(data, confounders={list(names)!r}), or draw an edge from it to the "
        "attribute. The command has --affected and --confounders."
    )


def proxies(model: Model, data: Trajectories, in_use: Iterable[Effect] = ()) -> Check:
    """The check of proxies. `in_use` holds what a policy was seen to do with the covariates."""
    names = undeclared(model, data)
    links = {x: _link(model, data, x) for x in names if x in data.schema.covariates}
    linked = [name for name, link in links.items() if link[0]]
    advice = "A rule that uses it can discriminate and still score as fair. "
    return judge(
        "proxies", [*links.values(), *in_use], advice + _advice(linked or names), vital=True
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


def _changed_if_moved(
    policy: Policy,
    centre: Draws,
    records: Records,
    moved: Sequence[dict[str, np.ndarray]],
    rng: np.random.Generator,
) -> float:
    """The share of decisions that differ between two of these sets of covariates, at most."""
    data, chances = records.data, []
    for given in moved:
        values = {**data.values, **with_given(centre, records, given, rng)}
        chances.append(answers(policy, replace(data, values=values))[data.attended])
    return max(float(np.abs(p - q).sum(1).mean() / 2) for p, q in combinations(chances, 2))


def refuse_proxies(
    policy: Policy, centre: Draws, data: Trajectories, rng: np.random.Generator
) -> None:
    """Refuse a policy that would be unfair, were the group to move its undeclared covariates.

    Those with a clear link are moved as a monotone effect would move them. Others may tell the
    group only together, which an exchange of them all between the groups shows.
    """
    model = centre.model
    names = [name for name in undeclared(model, data) if name in data.schema.covariates]
    if not names or len(groups := np.unique(data.world)) < 2:
        return
    most = max(int(allowance(_DECISIONS) / data.lengths.mean()), 200)
    people = np.sort(rng.permutation(len(data))[:most])
    records = complete(centre, data.take(people), rng)
    share = 0.0
    if linked := [name for name in names if _link(model, data, name)[0]]:
        moved = [{x: _at_same_rank(data, x, k, rng)[people] for x in linked} for k in groups]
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
        f"is. {_advice(linked)}"
    )
