"""The logged care: the action's equation, and the chance that it gave each action."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import networkx as nx
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.data import Trajectories
from causalrl.errors import ModelError
from causalrl.inference.augmentation import Imputing, augment, settle
from causalrl.inference.effects.draws import held_to_records
from causalrl.inference.fit import Fit, as_draws
from causalrl.inference.laplace import find_normal
from causalrl.inference.objective import Objective
from causalrl.inference.sampling import Sampling, approximate
from causalrl.mechanisms.binding import adapted, bind
from causalrl.mechanisms.history import candidates, with_summaries
from causalrl.model.bound import Values
from causalrl.model.copula import Copula
from causalrl.model.graph import Graph, standard_dag
from causalrl.model.model import Draws, Model
from causalrl.model.records import Records
from causalrl.model.specification import Specification
from causalrl.model.summaries import Summary

_MOST_DECISIONS = 50_000


def carried(values: np.ndarray) -> np.ndarray:
    """(person, step), with each blank holding the last value before it, or else the median."""
    seen = values[~np.isnan(values)]
    usual = np.quantile(seen, 0.5, method="lower") if len(seen) else 0.0
    return pd.DataFrame(values).ffill(axis=1).fillna(usual).to_numpy()


def as_last_seen(data: Trajectories, model: Model | None = None) -> Trajectories:
    """A gap in a state holds its last recorded value, or else its median: what staff went by."""
    values = dict(data.values)
    for name in data.schema.states:
        exists = model.nodes[name].existence(data.steps) if model else True
        values[name] = np.where(data.followed & exists, carried(values[name]), values[name])
    return replace(data, values=values)


def _sample(data: Trajectories, purpose: str) -> Trajectories:
    some = max(int(allowance(_MOST_DECISIONS) / data.lengths.mean()), 200)
    if some < len(data):
        shortcut(f"{purpose} from {some:,} of the {len(data):,} people.")
    return data.take(np.sort(np.random.default_rng(0).permutation(len(data))[:some]))


def _as_known(model: Model, data: Trajectories) -> Records:
    """Records without gaps in the states, or in the past actions."""
    action = str(data.schema.action)
    filled = {action: torch.tensor(carried(data.values[action]))[None]}
    return Records.of(model, as_last_seen(data, model), filled)


def summaries_for(data: Trajectories) -> Mapping[str, Summary]:
    """The summaries of the past that the default model would read, for when there is no fit."""
    schema, data = data.schema, as_last_seen(_sample(data, "The summaries of the past were chosen"))
    action = str(schema.action)
    filled = {action: torch.from_numpy(carried(data.values[action]).copy())[None]}
    dag = standard_dag(data)
    graph = Graph(dag, schema.sensitive, schema.action, schema.reward, schema.terminal)
    return bind(Specification(graph, additive=True, history=True), data, filled).summaries


def _learn(model: Model, data: Trajectories) -> tuple[Model, dict[str, Tensor]]:
    """The model with the default mechanism wherever its action has none, and its warm start."""
    data = _sample(data, "The logged care was learnt")
    action, count = str(data.schema.action), len(data.schema.actions)
    if np.isnan(data.values[action]).all():  # With nothing to go by, the actions take turns.
        turns = np.where(data.decisions, np.resize(np.arange(count), data.present.shape), np.nan)
        data = replace(data, values={**data.values, action: turns})
    before = model.equations
    model = adapted(Specification(model.graph), _as_known(model, data), [action])
    starts = (e.scoped(e.mechanism.start()) for n, e in model.equations.items() if n not in before)
    return model, {site: x[None] for start in starts for site, x in start.items()}


def with_care(fit: Fit, data: Trajectories) -> Fit:
    """Unrecorded actions are imputed from the action's equation, so add one if it is lacking."""
    model, action = fit.draws.model, str(data.schema.action)
    records = Records.of(model, data)
    steps = np.flatnonzero(records.gaps(action).any(0)) if action in records.gapped else ()
    if all(model.equation(action, int(step)) for step in steps):
        return fit
    model, mode = _learn(model, data)

    draws, centre, shrunk = (_joined(x, model, mode) for x in (fit.draws, fit.centre, fit.frozen))
    return replace(fit, draws=draws, centre=centre, shrunk=shrunk)


def _joined(draws: Draws, model: Model, care: Values) -> Draws:
    """The draws, in a model that differs in its care, with these parameters for that."""
    given = {**draws.parameters, **care}
    tiled = {site: given[site].expand(len(draws), *x.shape) for site, x in model.sites.items()}
    return replace(draws, model=model, parameters=tiled)


def _is_tied(model: Model) -> bool:
    """Whether the care has parameters in common with the rest of the model."""
    action = str(model.schema.action)
    shared = any(x.shared for e in model.equations_of(action) for x in e.sites.values())
    return shared or any(x.node in model.moving for x in model.nodes[action].parents.values())


def _open_to_new_care(centre: Draws, data: Trajectories) -> Model:
    """The model without its default care, and with every summary that a new one may read."""
    model = centre.without_default_care().model
    if model.graph.parents(model.schema.action) and not centre.model.summaries:
        return model  # Edges that the user drew say all that the care reads.
    nodes = {name: node for name, node in model.nodes.items() if name not in model.summaries}
    bare = replace(model, nodes=nodes, equations={e.name: e for e in model.stated})
    return with_summaries(bare, {**candidates(bare, data), **model.summaries})


def with_care_of(data: Trajectories, fit: Fit, imputing: Imputing, rng: np.random.Generator) -> Fit:
    """The fit, with draws of the care that made these records. Other data may have had other care.

    Its parameters are independent of the rest given complete records, so it is fitted alone.
    """
    model, action = fit.centre.model, str(data.schema.action)
    own = model.equations_of(action)
    known = fit.method in ("given", "prior") and any(e.declared for e in own)
    if known or len(data.schema.actions) == 1 or (own and fit.fitted_to == data.digest):
        return fit
    if _is_tied(model):
        raise ModelError(
            f"The mechanism of {action!r} shares parameters with the rest of the model, so it "
            "describes the care in the data that were fitted. Fit the model to these data."
        )
    completed = imputing(fit.centre, data, rng, None).sweep(3)
    filled = {node: completed.values[node] for node in completed.gapped}
    model = _open_to_new_care(fit.centre, data)
    model = adapted(Specification(model.graph), Records.of(model, data, filled), [action])
    records = Records.of(model, data, filled)
    equations = model.equations_of(action)
    parts = [Objective(records, [e]) for e in equations if e.sites]
    normals = [find_normal(part) for part in parts]

    def join(points: Sequence[np.ndarray], rest: Draws | None = None) -> Draws:
        care = as_draws(model, parts, points)
        return _joined(rest or fit.centre.take(np.zeros(len(care), int)), model, care.parameters)

    peaks, sampling = [x.mean[None] for x in normals], Sampling("laplace", len(fit.audited))
    if records.gapped and parts:
        sampler = imputing(join(peaks), data, rng, None)
        parts, normals, _ = settle(parts, normals, join, sampler, rng)
        peaks = augment(parts, normals, join, sampler, sampling.draws, rng, False)
    starts = zip(parts, normals, peaks, strict=True)
    blocks = held_to_records([approximate(*x, sampling, rng) for x in starts], model)
    means = [block.mean[None] for block in blocks]
    return replace(
        fit,
        draws=join([block.points for block in blocks], fit.audited),
        centre=join(means),
        shrunk=join(means, fit.frozen),
        diagnostics={**fit.diagnostics, **{x.objective.names[0]: x.figures for x in blocks}},
        fitted_to=data.digest,
    )


def _care_of(data: Trajectories, fit: Fit | None) -> Draws:
    """The fit's own if it was made from these data. Other data may have had other care."""
    schema = data.schema
    if fit and fit.fitted_to == data.digest and fit.centre.model.behaviour:
        return fit.centre
    dag = nx.empty_graph(schema.columns, nx.DiGraph)
    graph = Graph(dag, schema.sensitive, schema.action, schema.reward, schema.terminal)
    model = Model.of(Specification(graph), schema)
    past = {n: x for n, x in candidates(model, data).items() if x.source in (None, schema.action)}
    model, mode = _learn(with_summaries(model, past), data)
    return Draws(model, mode, np.zeros((1, schema.worlds)), Copula.independent(model.states))


def propensities(data: Trajectories, fit: Fit | None = None) -> np.ndarray:
    """P(action | its parents) at each recorded decision: (person, step, action).

    The propensity score of Rosenbaum and Rubin (1983), at the posterior's centre.
    """
    action, count = str(data.schema.action), len(data.schema.actions)
    probabilities = np.full((*data.present.shape, count), 1 / count)
    if count == 1:
        return probabilities
    care = _care_of(data, fit)
    records = _as_known(care.model, data).derive(care.parameters)
    for equation in care.model.equations_of(action):
        cells = records.cells(equation)
        if len(cells[0]) > len(records.known(equation.parents.values(), cells)[0]):
            return propensities(data)  # It reads an earlier reward that has gaps.
        if len(cells[0]):
            parents = records.rows(equation.parents, cells)
            found = equation.probabilities(care.parameters, parents, (1, len(cells[0])), count)
            probabilities[cells] = found[0].numpy()
    if data.schema.decides:
        probabilities = np.where(data.exists(action)[:, None], probabilities, data.choices)
    return probabilities
