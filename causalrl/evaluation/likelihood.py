"""Each person's log likelihood, and predictions of their records, draw by draw."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from scipy import special
from torch import Tensor

from causalrl.data import Trajectories
from causalrl.inference.copula.estimation import noise_ends
from causalrl.inference.latent.quadrature import Marginal, objectives
from causalrl.model.copula import given_earlier
from causalrl.model.equation import Equation
from causalrl.model.model import Draws, Model
from causalrl.model.nodes import Phase
from causalrl.model.records import Cells, Records, cells_of

Scored = Mapping[str, np.ndarray]
"""For each recorded node, the (person, step) cells that count."""

_PATHS = 16


def measures(model: Model) -> dict[str, tuple]:
    """How each node's likelihood is measured: as a density, a mass, a mixture, or not at all."""
    nodes = (n for n in (*model.states, *model.outcomes, *model.baseline) if n not in model.traits)
    rules = {node: model.equations_of(node)[0].rule for node in nodes}
    return {n: (rule.exact, rule.exact and (rule.width, rule.ordered)) for n, rule in rules.items()}


def scored(model: Model, data: Trajectories) -> dict[str, np.ndarray]:
    """The cells with no gap in their step or the one before, nor in any other parent."""
    records, schema, found = Records.of(model, data), data.schema, {}
    whole = ~np.any([records.gaps(state) for state in schema.states], 0)
    acted = whole & ~records.gaps(schema.action) if schema.action else whole
    before = np.pad(acted, ((0, 0), (1, 0)), constant_values=True)[:, :-1]
    usable = {Phase.STATE: before & whole, Phase.OUTCOME: before & acted}
    for node in measures(model):
        found[node] = np.zeros(whole.shape, bool)
        for equation in model.equations_of(node):
            found[node][records.whole(equation)] = True
        found[node] &= usable.get(model.nodes[node].phase, True)
    return found


def _log_ratio(lower: Tensor, upper: Tensor, correlation: np.ndarray) -> Tensor:
    """How much likelier these noises are when correlated. The ends are (state, point, row).

    Where the ends meet it is the Gaussian copula's density, N(z; 0, R) / Π N(z_k; 0, 1). Where a
    value is discrete it is the like ratio of masses, found by conditioning on one state after
    another: the GHK simulator (Keane 1994), on a few evenly spread paths.
    """
    exact = upper - lower < 1e-9
    order = exact.flatten(1).double().mean(1).argsort(descending=True, stable=True).tolist()
    root = torch.from_numpy(np.linalg.cholesky(correlation[np.ix_(order, order)]))
    paths = 1 if exact[order[:-1]].all() else _PATHS
    ranks = np.random.default_rng(0).random((len(order), paths, 1, lower.shape[-1])).argsort(1)
    fresh = torch.from_numpy(special.ndtri((ranks + 0.5) / paths))
    total, shocks = torch.zeros(paths, *lower.shape[1:]).double(), list[Tensor]()
    for k, state in enumerate(order):
        mean = sum((weight * x for weight, x in zip(root[k], shocks, strict=False)), 0 * total)
        part, shock = given_earlier(lower[state], upper[state], mean, root[k, k], fresh[k])
        total = total + part
        shocks.append(shock)
    return total.logsumexp(0) - np.log(paths)


def _copula(draw: Draws, records: Records, cells: Scored) -> Tensor:
    """The copula's part of each person's log likelihood, for each value of any latent traits."""

    def counted(equation: Equation) -> Cells:
        return cells_of(cells[equation.node] & records.governed(equation.node, equation.name))

    states, ends = draw.model.states, noise_ends(draw, records, counted)
    total = torch.zeros(ends.shape[2], len(records.data)).double()
    person, step = np.nonzero(np.sum([cells[state] for state in states], 0) > 1)
    world = records.data.world[person] % draw.copula.correlations.shape[2]
    for later, group in np.ndindex(draw.copula.correlations.shape[1:3]):
        if (rows := (np.minimum(step, 1) == later) & (world == group)).any():
            lower, upper = ends[..., person[rows], step[rows]]
            ratio = _log_ratio(lower, upper, draw.copula.correlations[0, later, group])
            total.index_add_(1, torch.from_numpy(person[rows]), ratio)
    return total


def log_likelihood(draws: Draws, data: Trajectories) -> np.ndarray:
    """log p(a person's scored cells | draw), (draw, person), with latent traits summed out."""
    return likelihood_factors(draws, data, scored(draws.model, data)).sum(0)


@torch.no_grad()
def likelihood_factors(draws: Draws, data: Trajectories, cells: Scored) -> np.ndarray:
    """The logs of the equations' part and of the copula's: (2, draw, person).

    By Sklar's theorem, a step's density is the product of its states' and of their copula.
    """
    model, records = draws.model, Records.of(draws.model, data)
    parts = objectives(records, model.dynamics)
    for part in parts:
        for k, equation in enumerate(part.equations):
            if equation.node in cells:
                person, step = part.cells[k]
                keep = cells[equation.node][person, step]
                part.cells[k] = person[keep], step[keep]
    joined = not (draws.copula.correlations == np.eye(len(model.states))).all()
    found = np.zeros((2, len(draws), len(data)))
    for k in range(len(draws)):
        draw, total, traits = draws.take(slice(k, k + 1)), torch.zeros(1, len(data)).double(), {}
        parameters = {site: values[0] for site, values in draw.parameters.items()}
        for part in parts:
            if isinstance(part, Marginal):
                terms, _, values = part.by_point(parameters)
                total, traits = total + terms, dict(values)
                continue
            densities, _ = part.terms(parameters, part.rows)
            for density, (person, _) in zip(densities, part.cells, strict=True):
                total = total.index_add(1, torch.from_numpy(person), density[None])
        found[0, k] = total.logsumexp(0)
        if joined:
            known = replace(records, values=records.values | traits).derive(draw.parameters)
            found[1, k] = (total + _copula(draw, known, cells)).logsumexp(0).numpy() - found[0, k]
    return found


@torch.no_grad()
def predictions(draws: Draws, records: Records, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Each node drawn afresh given its recorded parents: (draw, person, step)."""
    model, shape = draws.model, (len(draws), *records.data.present.shape)
    drawn = {node: np.full(shape, np.nan) for node in (*model.states, *model.outcomes)}
    for equation in model.equations.values():
        cells = records.known(equation.parents.values(), records.cells(equation))
        if equation.node in drawn and len(cells[0]):
            noise = rng.standard_normal((len(draws), len(cells[0]), equation.rule.width))
            drawn[equation.node][:, cells[0], cells[1]] = equation.replay(
                draws.parameters, records.rows(equation.parents, cells), torch.from_numpy(noise)
            )
    return drawn
