"""Parameters that are not fitted: given by the user, or drawn from the prior."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from causalrl.data import Column, Schema, Trajectories
from causalrl.errors import ModelError, listing
from causalrl.inference.binding import assemble
from causalrl.inference.fit import Fit
from causalrl.scm.graph import PREVIOUS, TIME, Graph
from causalrl.scm.handlers import seeded, unvalidated
from causalrl.scm.model import Draws, Model, independent
from causalrl.scm.specification import Specification


def schema_of(
    graph: Graph, levels: Mapping[str, Sequence[Any]], covariates: tuple[str, ...] = ()
) -> Schema:
    """The columns of a model that has no data: whatever has no other role is a state."""
    if absent := [name for name in (*graph.sensitive, graph.action) if name and name not in levels]:
        raise ModelError(f"Give the levels of {listing(absent)}.")
    if odd := [name for name, x in levels.items() if isinstance(x, str) or len({*x}) < len(x)]:
        raise ModelError(f"The levels of {listing(odd)} must be a list of different labels.")
    if absent := [name for name in covariates if name not in graph.dag]:
        raise ModelError(f"The covariate {listing(absent)} is not in the graph.")
    roles = {*graph.sensitive, *covariates, *graph.latent, graph.action, graph.terminal, TIME}
    if graph.reward and graph.reward + PREVIOUS not in graph.dag:
        roles.add(graph.reward)
    states = tuple(node for node in graph.dag if node not in roles and not node.endswith(PREVIOUS))
    events = graph.action, graph.reward, graph.terminal
    names = [name for name in (*graph.sensitive, *covariates, *states, *events) if name]
    if unknown := [name for name in levels if name not in names]:
        raise ModelError(
            f"Levels were given for {listing(unknown)}, but the columns are {listing(names, 30)}."
        )
    timed = graph.action is not None or any(
        node.endswith(PREVIOUS) or node == TIME for node in graph.dag
    )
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
    sites = {
        name: site for equation in model.equations.values() for name, site in equation.sites.items()
    }
    if odd := sorted(set(sites) ^ set(values)):
        raise ModelError(
            f"Give a value for each of the sites {listing(sites, 50)} and no other; check "
            f"{listing(odd)}."
        )
    parameters = {}
    for name, site in sites.items():
        value = torch.tensor(np.asarray(values[name], float))
        if (
            value.shape not in (site.shape, ())
            or not site.support.check(value.expand(site.shape)).all()
        ):
            raise ModelError(
                f"The site {name!r} needs a value of shape {tuple(site.shape)} in {site.support}."
            )
        parameters[name] = value.expand(site.shape)[None].clone()
    sizes = np.ones(schema.worlds) if shares is None else np.array(shares, float)
    if sizes.shape != (schema.worlds,) or not (sizes >= 0).all() or not sizes.sum() > 0:
        raise ModelError(
            f"shares needs a size for each of the groups {listing(schema.world_names, 30)}."
        )
    draws = Draws(model, parameters, sizes[None] / sizes.sum(), independent(model))
    return Fit(draws, draws, "given")


def from_prior(model: Model, data: Trajectories, count: int, seed: int) -> Fit:
    parameters: dict[str, torch.Tensor] = {}
    with seeded(seed), unvalidated():
        for equation in model.equations.values():
            runs = [equation.run(None, equation.example)[1].sites for _ in range(count)]
            parameters |= {
                site: torch.stack([run[site][1] for run in runs]) for site in equation.sites
            }
    shares = np.bincount(data.world, minlength=model.schema.worlds) / len(data)
    draws = Draws(model, parameters, np.tile(shares, (count, 1)), independent(model))
    return Fit(draws, draws.take(slice(1)), "prior", seed=seed)
