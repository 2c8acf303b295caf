"""Parameters that are not fitted: given by the user, or drawn from the prior."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import networkx as nx
import numpy as np
import torch

from causalrl.data import Column, Schema, Trajectories
from causalrl.data.schema import PREVIOUS, TIME
from causalrl.errors import ModelError, listing
from causalrl.inference.fit import Fit
from causalrl.mechanisms.binding import assemble
from causalrl.model.copula import Copula
from causalrl.model.equation import prior_draw
from causalrl.model.handlers import seeded
from causalrl.model.model import Draws, Model
from causalrl.model.nodes import Parent
from causalrl.model.specification import Specification


def schema_of(
    spec: Specification, levels: Mapping[str, Sequence[Any]], covariates: tuple[str, ...] = ()
) -> Schema:
    """The columns of a model that has no data: whatever has no other role is a state."""
    graph, written = spec.graph, {node for node, _ in spec.mechanisms}
    if absent := [name for name in (*graph.sensitive, graph.action) if name and name not in levels]:
        raise ModelError(f"Give the levels of {listing(absent)}.")
    if odd := [name for name, x in levels.items() if isinstance(x, str) or len({*x}) < len(x)]:
        raise ModelError(f"The levels of {listing(odd)} must be a list of different labels.")
    if absent := [name for name in covariates if name not in graph.dag]:
        raise ModelError(f"The covariate {listing(absent)} is not in the graph.")
    roles = {*graph.sensitive, *covariates, *graph.latent, graph.action, graph.terminal, TIME}
    lags = {n for n in graph.dag if Parent.named(n).lag and n not in {*roles, *written}}
    # What follows the action is an outcome, or is derived. A reward that a state reads is a state.
    later = nx.descendants(graph.dag, graph.action) if graph.action in graph.dag else set()
    if graph.reward and graph.reward + PREVIOUS not in graph.dag:
        roles.add(graph.reward)
    states = tuple(node for node in graph.dag if node not in {*roles, *lags, *later})
    events = graph.action, graph.reward, graph.terminal
    names = [name for name in (*graph.sensitive, *covariates, *states, *events) if name]
    if unknown := [name for name in levels if name not in names]:
        raise ModelError(
            f"Levels were given for {listing(unknown)}, but the columns are {listing(names, 30)}."
        )
    timed = bool(graph.action is not None or lags or graph.stages or TIME in graph.dag)
    return Schema(
        has_time=timed,
        sensitive=graph.sensitive,
        states=states,
        covariates=covariates,
        action=graph.action,
        reward=graph.reward,
        terminal=graph.terminal,
        layout="outcome" if graph.reward in states else "decision",
        columns={
            name: Column(name, tuple(levels[name]) if name in levels else None) for name in names
        },
    )


def from_values(
    spec: Specification, schema: Schema, values: Mapping[str, Any], shares: Sequence[float] | None
) -> Fit:
    model = assemble(spec, schema, {})
    sites = model.sites
    # A fit's parameters include those of the default care, which a known model does without.
    slots = model.nodes[schema.action].slots if schema.action else []
    care = [f"{slot.name}." for slot in slots if slot.name not in model.equations]
    given = {name for name in values if name in sites or not name.startswith(tuple(care))}
    if odd := sorted(set(sites) ^ (given - {model.copula_site})):
        raise ModelError(
            f"Give a value for each of the sites {listing(sites, 50)} and no other; check "
            f"{listing(odd)}."
        )
    parameters = {name: site.checked(name, values[name])[None] for name, site in sites.items()}
    copula = Copula.independent(model.states)
    if model.copula_site in values:
        matrices = torch.tensor(np.asarray(values[model.copula_site]))
        copula = Copula(model.states, model.correlations_from(matrices, draws=1).numpy())
    sizes = np.ones(schema.worlds) if shares is None else np.array(shares, float)
    if sizes.shape != (schema.worlds,) or not (sizes >= 0).all() or not sizes.sum() > 0:
        raise ModelError(
            f"shares needs a size for each of the groups {listing(schema.world_names, 30)}."
        )
    draws = Draws(model, parameters, sizes[None] / sizes.sum(), copula)
    return Fit(draws, draws, "given")


def from_prior(model: Model, data: Trajectories, count: int, seed: int) -> Fit:
    with seeded(seed):
        runs = [prior_draw(model.equations.values()) for _ in range(count)]
    parameters = {site: torch.stack([run[site] for run in runs]) for site in model.sites}
    shares = data.group_sizes / data.mass.sum()
    draws = Draws(model, parameters, np.tile(shares, (count, 1)), Copula.independent(model.states))
    return Fit(draws, draws.take(slice(1)), "prior", seed=seed)
