"""Fits whose draws come from elsewhere: known values, the prior, or the user's own sampler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.seeds import Stream, stream
from causalrl.constants.checks import DOSE_MARGIN_SDS
from causalrl.constants.work import MAX_POSTERIOR_DRAWS
from causalrl.data import Column, Schema
from causalrl.data.column import as_marks
from causalrl.data.schema import PREVIOUS, TIME
from causalrl.errors import ModelError, listing
from causalrl.inference.augmentation import Modes
from causalrl.inference.effects.blocks import Block
from causalrl.inference.fit import Fit, finish
from causalrl.inference.options import Sampling
from causalrl.inference.sampling import approximate
from causalrl.mechanisms.binding import assemble
from causalrl.mechanisms.tracing import refuse_untrained
from causalrl.model.admissible import check_records
from causalrl.model.copula import Copula
from causalrl.model.equation import Site, prior_draw
from causalrl.model.graph import DROPOUT
from causalrl.model.handlers import seeded
from causalrl.model.model import Draws
from causalrl.model.nodes import Parent
from causalrl.model.records import Records
from causalrl.model.specification import Specification


def schema_of(
    spec: Specification,
    levels: Mapping[str, Sequence[Any]],
    covariates: tuple[str, ...] = (),
    numeric: tuple[str, ...] = (),
) -> Schema:
    """The columns of a model that has no data: whatever has no other role is a state.

    The `levels` of a `numeric` column are its candidate doses, or its compared values.
    """
    graph = spec.graph
    actions = graph.treatments or tuple(filter(None, [graph.action]))
    absent = [name for name in (*graph.sensitive, *actions) if name not in levels]
    if set(numeric) - {*graph.sensitive, *actions}:
        raise ModelError(f"numeric= is for some of {listing((*graph.sensitive, *actions))}.")
    if absent:
        raise ModelError(f"Give the levels of {listing(absent)}.")
    odd = [name for name, x in levels.items() if isinstance(x, str) or len({*x}) < len(x)]
    if odd:
        raise ModelError(f"The levels of {listing(odd)} must be a list of different labels.")
    absent = [name for name in covariates if name not in graph.dag]
    if absent:
        raise ModelError(f"The covariate {listing(absent)} is not in the graph.")
    others = {*graph.sensitive, *covariates, *graph.latent, *actions, graph.terminal, TIME}
    others |= {DROPOUT} if graph.has_dropout else set()
    written = {node for node, _ in spec.mechanisms}
    lags = {node for node in graph.dag if Parent.named(node).lag} - others - written
    # What follows the action is an outcome, or is derived. A reward that a state reads is a state.
    for action in filter(graph.dag.has_node, actions):
        others |= nx.descendants(graph.dag, action)
    if graph.reward and graph.reward + PREVIOUS not in graph.dag:
        others.add(graph.reward)
    states = tuple(node for node in graph.dag if node not in others | lags)
    names = *graph.sensitive, *covariates, *states, *actions, graph.reward, graph.terminal
    columns = {x: Column(x, tuple(levels[x]) if x in levels else None) for x in names if x}
    for name in numeric:
        marks = as_marks(levels[name], f"levels= for {name!r}")
        step = float(min(np.diff(marks), default=1))
        columns[name] = Column(name, marks=marks, resolution=step, margin=DOSE_MARGIN_SDS * step)
    if graph.treatments:
        combinations = product(*(columns[name].options for name in actions))
        columns[str(graph.action)] = Column(str(graph.action), tuple(combinations))
    unknown = [name for name in levels if name not in columns]
    if unknown:
        raise ModelError(
            f"Levels were given for {listing(unknown)}, but the columns are "
            f"{listing(filter(None, names), 30)}."
        )
    return Schema(
        has_time=bool(graph.action is not None or lags or graph.stages or TIME in graph.dag),
        sensitive=graph.sensitive,
        states=states,
        covariates=covariates,
        action=graph.action,
        reward=graph.reward,
        terminal=graph.terminal,
        layout="outcome" if graph.reward in states else "decision",
        columns=columns,
        numeric=numeric,
        treatments=graph.treatments,
    )


def from_values(
    spec: Specification,
    schema: Schema,
    values: Mapping[str, Any],
    shares: Sequence[float] | None = None,
) -> Fit:
    """A single draw, with these values of the sites, and these sizes of the groups."""
    model = assemble(spec, schema, {})
    sites = model.sites
    # A fit's parameters include a default behaviour policy's, which a known model does without.
    slots = model.action.slots if model.action else []
    unused = tuple(f"{slot.name}." for slot in slots if slot.name not in model.equations)
    given = {name for name in values if name in sites or not name.startswith(unused)}
    odd = set(sites) ^ (given - {model.copula_site})
    if odd:
        raise ModelError(
            f"Give a value for each of the sites {listing(sites, 50)} and no other; check "
            f"{listing(sorted(odd))}."
        )
    parameters = {name: site.checked(name, values[name])[None] for name, site in sites.items()}
    copula = Copula.independent(model.states)
    if model.copula_site in values:
        matrices = torch.tensor(np.asarray(values[model.copula_site]))
        copula = Copula(model.states, model.correlations_from(matrices, draws=1).numpy())
    sizes = np.ones(schema.worlds) if shares is None else np.array(shares, float)
    if sizes.shape != (schema.worlds,) or not (sizes.min() >= 0 and sizes.any()):
        raise ModelError(
            f"shares needs a size for each of the groups {listing(schema.world_names, 30)}."
        )
    draws = Draws(model, parameters, sizes[None] / sizes.sum(), copula)
    return Fit(draws, draws, "given")


def from_prior(records: Records, count: int, seed: int) -> Fit:
    """So many draws from the prior of the records' model, with their groups' shares."""
    model = records.model
    with seeded(seed):
        runs = [prior_draw(model.equations.values()) for _ in range(count)]
    parameters = {site: torch.stack([run[site] for run in runs]) for site in model.sites}
    sizes = records.data.group_sizes
    shares = np.tile(sizes / sizes.sum(), (count, 1))
    draws = Draws(model, parameters, shares, Copula.independent(model.states))
    return Fit(draws, draws.take(slice(1)), "prior", seed=seed)


def _read(name: str, site: Site, given: Any) -> Tensor:
    """One site's draws, checked, and shaped (draw, ...)."""
    values = torch.as_tensor(given.detach() if isinstance(given, Tensor) else np.array(given))
    # Predictive puts an axis of length one before a site for each plate that it is not in.
    theirs, ours = ([size for size in x if size != 1] for x in (values.shape[1:], site.shape))
    if not values.ndim or theirs != ours:
        raise ModelError(
            f"The draws of {name!r} must have the shape {('draws', *site.shape)}, not "
            f"{tuple(values.shape)}. Put draws on the first axis, with all chains together."
        )
    values = values.double().reshape(len(values), *site.shape)
    if not (values.isfinite().all() and site.support.check(values).all()):
        raise ModelError(
            f"Some draws of {name!r} are not finite, or lie outside {site.support}. Give them on "
            "the scale of the prior, from a fit that converged."
        )
    return values


def from_samples(records: Records, samples: Mapping[str, Any]) -> Fit:
    """The fit with these draws of the sites, and with a default behaviour policy if they lack it.

    Each block's diagnostic is the distance √(2 (log p(mode) - log p(mean)) / parameters), which is
    in SDs if the posterior is normal.
    """
    model = records.model
    refuse_untrained(model.equations)
    check_records(model, records.data)
    absent = {site: None for e in model.likelihood for site in e.sites if site not in samples}
    if absent:
        raise ModelError(
            f"The samples lack the sites {listing(absent, 30)}. Draw them from scm.model with "
            "these same data, since the default mechanisms take their form from the data."
        )
    given = {n: _read(n, site, samples[n]) for n, site in model.sites.items() if n in samples}
    counts = sorted(set(map(len, given.values()))) or [1]
    count, *others = counts
    if others or not 1 <= count <= MAX_POSTERIOR_DRAWS:
        raise ModelError(
            "Every site needs the same number of draws, from 1 to 100,000, but they have "
            f"{listing(counts)}."
        )
    rng = stream(0, Stream.FIT)
    modes = Modes(records)
    blocks = []
    for normal in modes.normals:
        objective = normal.objective
        present = [site in given for site in objective.coordinates.places]
        if all(present):
            block = Block.of(objective, objective.coordinates.point(given).numpy(), {})
            if normal.converged:
                loss = objective.log_posterior(normal.mean) - objective.log_posterior(block.mean)
                block.figures["distance"] = (2 * max(loss, 0) / len(block.mean)) ** 0.5
        elif any(present):
            raise ModelError(
                f"The samples lack some sites of {listing(objective.names)}, which are tied to "
                "each other. Write the action's mechanism, so that scm.model holds it too."
            )
        else:  # A default behaviour policy is no part of scm.model, and is independent of the rest.
            block = approximate(normal, Sampling(count), rng)
        blocks.append(block)
    return finish(
        modes, blocks, {site: given[site] for site in modes.network_estimates}, count, rng
    )
