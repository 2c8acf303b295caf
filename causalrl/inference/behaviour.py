"""The behaviour policy: the action's equation, and the probability that it gave each action."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import networkx as nx
import numpy as np
import pandas as pd
import torch

from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl._runtime.slices import spans
from causalrl.constants.work import (
    DOSE_QUADRATURE_ROWS,
    IMPUTATION_SWEEPS,
    MAX_BEHAVIOUR_ROWS,
    MIN_BEHAVIOUR_PEOPLE,
    PROPENSITY_QUADRATURE_POINTS,
)
from causalrl.data import Schema, Trajectories
from causalrl.engine.dosing import quadrature
from causalrl.engine.prescriptions import expectation
from causalrl.errors import ModelError
from causalrl.inference.augmentation import Modes
from causalrl.inference.draws import as_draws, parameters_at
from causalrl.inference.effects.pipeline import hold_to_records
from causalrl.inference.fit import Fit
from causalrl.inference.latent.imputation import Smoother
from causalrl.inference.options import Sampling
from causalrl.inference.sampling import approximate
from causalrl.mechanisms.binding import adapted, bind
from causalrl.mechanisms.default_graph import standard_dag
from causalrl.mechanisms.history import candidates, with_summaries
from causalrl.model.bound import Values
from causalrl.model.equation import Equation
from causalrl.model.graph import Graph
from causalrl.model.model import Model
from causalrl.model.records import Cells, Records
from causalrl.model.specification import Specification
from causalrl.model.summaries import Summary


def carried(values: np.ndarray) -> np.ndarray:
    """The last observation carried forward, or else the median: (person, step)."""
    seen = values[~np.isnan(values)]
    median = np.quantile(seen, 0.5, method="lower") if len(seen) else 0.0
    return pd.DataFrame(values).ffill(axis=1).fillna(median).to_numpy()


def _as_last_seen(data: Trajectories, model: Model | None = None) -> tuple[Trajectories, Values]:
    """What staff went by: the data with their states `carried` over gaps, and the action's column
    filled likewise."""
    values = dict(data.values)
    for name in data.schema.states:
        exists = model.nodes[name].existence(data.steps) if model else True
        values[name] = np.where(data.followed & exists, carried(values[name]), values[name])
    for name in data.schema.incomplete:
        values[name] = carried(values[name][:, None])[:, 0]
    action = str(data.schema.action)
    return replace(data, values=values), {action: torch.tensor(carried(values[action]))[None]}


def _subsample(data: Trajectories, purpose: str) -> Trajectories:
    people = max(int(allowance(MAX_BEHAVIOUR_ROWS) / data.lengths.mean()), MIN_BEHAVIOUR_PEOPLE)
    if people < len(data):
        shortcut(f"{purpose} from {people:,} of the {len(data):,} people.")
    return data.take(np.sort(np.random.default_rng(0).permutation(len(data))[:people]))


def _graph(dag: nx.DiGraph, schema: Schema) -> Graph:
    return Graph(dag, schema.sensitive, schema.action, schema.reward, schema.terminal)


def summaries_for(data: Trajectories) -> Mapping[str, Summary]:
    """The summaries of the past that the default model would read, for when there is no fit."""
    data, filled = _as_last_seen(_subsample(data, "The summaries of the past were chosen"))
    spec = Specification(_graph(standard_dag(data), data.schema), additive=True, history=True)
    return bind(spec, data, filled).summaries


def _with_default_action(model: Model, data: Trajectories, filled: Values) -> Model:
    """The model with the default mechanism wherever its action has none."""
    records = Records.of(model, data, filled)
    return adapted(Specification(model.graph), records, [data.schema.action])


def _learn(model: Model, data: Trajectories) -> tuple[Model, Values]:
    """The model with a behaviour policy at every stage, and a quick estimate of the new sites."""
    data = _subsample(data, "The logged care was learnt")
    action = str(data.schema.action)
    if np.isnan(data.values[action]).all():  # With nothing to go by, the actions take turns.
        turns = np.resize(data.schema.action_column.values, data.present.shape)
        data = replace(
            data, values={**data.values, action: np.where(data.decisions, turns, np.nan)}
        )
    learnt = _with_default_action(model, *_as_last_seen(data, model))
    return learnt, {
        site: value[None]
        for equation in learnt.behaviour
        if equation.name not in model.equations
        for site, value in equation.scoped(equation.mechanism.start()).items()
    }


def _with_parameters(fit: Fit, model: Model, draws: Values, estimate: Values) -> Fit:
    """The fit, in a model that differs in its behaviour policy, with these parameters for that."""
    return replace(
        fit,
        draws=as_draws(model, draws, fit.draws),
        posterior_mean=as_draws(model, estimate, fit.posterior_mean),
        shrunk=as_draws(model, estimate, fit.frozen),
    )


def with_behaviour(fit: Fit, data: Trajectories) -> Fit:
    """The fit, with a behaviour policy wherever one is needed to impute an unrecorded action."""
    model = fit.draws.model
    action = str(data.schema.action)
    records = Records.of(model, data)
    steps = np.flatnonzero(records.gaps(action).any(0)) if action in records.gapped else ()
    if all(model.equation(action, int(step)) for step in steps):
        return fit
    model, estimate = _learn(model, data)
    return _with_parameters(fit, model, estimate, estimate)


def fit_behaviour(fit: Fit, data: Trajectories, rng: np.random.Generator) -> Fit:
    """The fit, with draws of the behaviour policy behind these data, which may not be its own.

    Its parameters are independent of the rest given complete records, so it is fitted alone.
    """
    model = fit.posterior_mean.model
    action = str(data.schema.action)
    known = fit.method in ("given", "prior") and any(e.declared for e in model.behaviour)
    if (
        known
        or len(data.schema.levels(action)) == 1
        or (model.behaviour and fit.fitted_to == data.digest)
    ):
        return fit
    shared = any(site.shared for e in model.behaviour for site in e.sites.values())
    tied = shared or action in model.confounded
    if tied or any(x.node in model.moving for x in model.nodes[action].parents.values()):
        raise ModelError(
            f"The mechanism of {action!r} shares parameters or latent nodes with the rest of the "
            "model, so it describes the care in the data that were fitted. Fit the model to these "
            "data."
        )
    completed = Smoother(fit.posterior_mean, data, rng).sweep(IMPUTATION_SWEEPS)
    filled = {node: completed.values[node] for node in completed.gapped}
    # Edges that the user drew say all that the action reads. Otherwise it may read any summary.
    drawn = any(map(model.graph.parents, (action, *data.schema.treatments)))
    remembers = model.summaries or not drawn
    model = fit.posterior_mean.without_default_behaviour().model
    if remembers:
        nodes = {name: node for name, node in model.nodes.items() if name not in model.summaries}
        bare = replace(model, nodes=nodes, equations={e.name: e for e in model.stated})
        model = with_summaries(bare, {**candidates(bare, data), **model.summaries})
    model = _with_default_action(model, data, filled)
    records = Records.of(model, data, filled)
    modes = Modes(records, base=fit.posterior_mean)
    sampling = Sampling(len(fit.audited))
    if records.gapped and modes.normals:
        modes.settle(rng)
        modes.base = fit.posterior_mean  # Its copula is a closer estimate than stochastic EM's.
        modes.augment(sampling)
    blocks = [approximate(normal, sampling, rng) for normal in modes.normals]
    hold_to_records(blocks, model)
    figures = {block.objective.names[0]: block.figures for block in blocks}
    fit = replace(
        fit, draws=fit.audited, diagnostics={**fit.diagnostics, **figures}, fitted_to=data.digest
    )
    draws = {
        **parameters_at(blocks, [x.points for x in blocks]),
        **modes.network_draws(sampling, rng),
    }
    estimate = {**parameters_at(blocks, [x.estimate for x in blocks]), **modes.network_estimates}
    return _with_parameters(fit, model, draws, estimate)


def _at_decisions(
    data: Trajectories, fit: Fit | None
) -> list[tuple[Cells, Equation, Values, Values]]:
    """Each of the action's equations, with its cells, its parameters and its parents there.

    They are the fit's, at the posterior mean, if that was made from these data and reads no latent
    node. Otherwise they are learnt from the data.
    """
    schema = data.schema
    own = fit.posterior_mean.model if fit and fit.fitted_to == data.digest else None
    if fit and own and own.behaviour and schema.action not in own.confounded:
        model = fit.posterior_mean.model
        parameters = fit.posterior_mean.parameters
    else:
        graph = _graph(nx.empty_graph(schema.columns, nx.DiGraph), schema)
        model = Model.of(Specification(graph), schema)
        past = {
            n: x for n, x in candidates(model, data).items() if x.source in (None, schema.action)
        }
        model, parameters = _learn(with_summaries(model, past), data)
    records = Records.of(model, *_as_last_seen(data, model)).derive(parameters)
    found = []
    for equation in model.behaviour:
        cells = records.cells(equation)
        if not records.complete(equation.parents.values())[cells].all():
            return _at_decisions(data, None)  # It reads an earlier reward that has gaps.
        if len(cells[0]):
            found.append((cells, equation, parameters, records.rows(equation.parents, cells)))
    return found


def _prescriptions(data: Trajectories, fit: Fit | None) -> Iterator[tuple[Cells, np.ndarray]]:
    """The behaviour policy's distribution of the dose, for some recorded decisions at a time."""
    for (person, step), equation, parameters, parents in _at_decisions(data, fit):
        for span in spans(len(person), DOSE_QUADRATURE_ROWS):
            some = {name: x[:, span] for name, x in parents.items()}
            shape = 1, len(person[span])
            (found,) = quadrature(equation, parameters, some, shape, PROPENSITY_QUADRATURE_POINTS)
            yield (person[span], step[span]), found


def dose_ranges(data: Trajectories, fit: Fit | None, tail: float) -> np.ndarray:
    """The behaviour policy's lowest and highest dose at each recorded decision, but for this
    probability in each tail: (person, step, 2)."""
    marks = data.schema.action_column.values
    ranges = np.tile(marks[[0, -1]], (*data.present.shape, 1))
    for cells, prescriptions in _prescriptions(data, fit):
        ranges[cells] = np.quantile(prescriptions[:, ::2], [tail, 1 - tail], 1).T
    return ranges


def propensities(data: Trajectories, fit: Fit | None = None) -> np.ndarray:
    """P(action | its parents) at each recorded decision: (person, step, action).

    The propensity score of Rosenbaum and Rubin (1983). For a candidate dose, it is the probability
    of a dose `near` it.
    """
    schema = data.schema
    count = len(schema.actions)
    probabilities = np.full((*data.present.shape, count), 1 / count)
    if count == 1:
        return probabilities
    if schema.dosed:
        for cells, prescriptions in _prescriptions(data, fit):
            probabilities[cells] = expectation(prescriptions, schema.action_column.near)
    else:
        for cells, equation, parameters, parents in _at_decisions(data, fit):
            shape = 1, len(cells[0])
            probabilities[cells] = equation.probabilities(parameters, parents, shape, count)[0]
    if schema.decides:
        return np.where(data.exists(str(schema.action))[:, None], probabilities, data.choices)
    return probabilities
