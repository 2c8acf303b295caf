"""Each person's log likelihood, and predictions of their records, draw by draw."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from scipy import special
from torch import Tensor

from causalrl.constants.work import GHK_PATHS
from causalrl.data import Trajectories
from causalrl.inference.copula.estimation import noise_ends
from causalrl.inference.latent.marginal import objectives
from causalrl.inference.latent.noise import draw_rows
from causalrl.model.copula import given_earlier
from causalrl.model.model import Draws, Model
from causalrl.model.nodes import Phase
from causalrl.model.records import Records, cells_of

Scored = Mapping[str, np.ndarray]
"""For each recorded node, the (person, step) cells that count."""


def measures(model: Model) -> dict[str, tuple]:
    """How each recorded node's likelihood is measured: as a density, a mass, a mixture, or not at
    all. Models can be compared only if they agree on this."""
    rules = {
        n: model.equations_of(n)[0].rule for n in model.states + model.outcomes + model.baseline
    }
    return {
        node: (rule.width, rule.ordered) if rule.exact else ()
        for node, rule in rules.items()
        if node not in model.latent
    }


def scored(model: Model, data: Trajectories) -> Scored:
    """The cells with no gap in their step or the one before, nor in any other parent."""
    records = Records.of(model, data)
    whole = ~sum(map(records.gaps, model.states), np.zeros_like(data.present))
    acted = whole & ~records.gaps(model.action.name) if model.action else whole
    before = np.insert(acted[:, :-1], 0, True, axis=1)
    usable = {Phase.STATE: before & whole, Phase.OUTCOME: before & acted}
    cells = {}
    for node in measures(model):
        cells[node] = np.zeros_like(whole)
        for equation in model.equations_of(node):
            cells[node][records.whole(equation)] = True
        cells[node] &= usable.get(model.nodes[node].phase, True)
    return cells


def _log_ratio(ends: np.ndarray, correlation: np.ndarray) -> Tensor:
    """How much likelier noises with these ends, (2, state, particle, row), are when correlated.

    Where the ends meet it is the Gaussian copula's density, N(z; 0, R) / Π N(z_k; 0, 1). Where a
    value is discrete it is the like ratio of masses, found by conditioning on one state after
    another: the GHK simulator (Keane 1994), on a few evenly spread paths.
    """
    lower, upper = torch.from_numpy(ends)
    exact = np.ptp(ends, 0) < 1e-9
    order = np.argsort(-exact.mean((1, 2)), kind="stable")
    root = torch.from_numpy(np.linalg.cholesky(correlation[np.ix_(order, order)]))
    paths = 1 if exact[order[:-1]].all() else GHK_PATHS
    ranks = np.random.default_rng(0).random((len(order), paths, 1, ends.shape[-1])).argsort(1)
    fresh = torch.from_numpy(special.ndtri((ranks + 0.5) / paths))
    total = lower.new_zeros(paths, *ends.shape[2:])
    innovations: list[Tensor] = []
    for k, state in enumerate(order):
        mean = sum(map(torch.mul, root[k], innovations), 0 * total)
        part, innovation = given_earlier(lower[state], upper[state], mean, root[k, k], fresh[k])
        total += part
        innovations.append(innovation)
    return total.logsumexp(0) - np.log(paths)


def log_likelihood(draws: Draws, data: Trajectories) -> np.ndarray:
    """log p(a person's scored cells | draw), (draw, person), with latent nodes summed out."""
    return likelihood_factors(draws, data, scored(draws.model, data)).sum(0)


@torch.no_grad()
def likelihood_factors(
    draws: Draws, data: Trajectories, cells: Scored, *, actions: bool = False
) -> np.ndarray:
    """The logs of the equations' part of the likelihood, and of the copula's: (2, draw, person).

    By Sklar's theorem, a step's density is the product of its states' and of their copula. The
    recorded `actions` count only if asked.
    """
    model = draws.model
    equations = model.stated if actions else model.dynamics
    records = Records.of(model, data)
    counted = {
        e.name: cells_of(cells[e.node] & records.governed(e.node, e.name))
        if e.node in cells
        else records.whole(e)
        for e in equations
    }
    parts = objectives(records, equations)
    for part in parts:
        part.cells = [counted[name] for name in part.names]
    # The steps with two states or more, and which of the copula's matrices each has.
    person, step = np.nonzero(sum((cells[x] for x in model.states), 0 * data.present) > 1)
    worlds = draws.copula.correlations.shape[2]
    kind = step.clip(max=1) * worlds + data.world[person] % worlds
    correlated = np.triu(draws.copula.correlations, 1).any()
    factors = np.zeros((2, len(draws), len(data)))
    for k in range(len(draws)):
        draw = draws.take(slice(k, k + 1))
        parameters = {site: values[0] for site, values in draw.parameters.items()}
        weights, _, latent = zip(*(part.smooth(parameters) for part in parts), strict=True)
        total = sum(weights, torch.zeros(()))  # (particle, person)
        factors[0, k] = total.logsumexp(0)
        if correlated:
            particles = replace(records, values=records.values | latent[-1])
            ends = noise_ends(draw, particles.derive(draw.parameters), counted)
            for j in np.unique(kind):
                who = person[kind == j]
                correlation = draw.copula.correlations[0][divmod(j, worlds)]
                ratio = _log_ratio(ends[..., who, step[kind == j]], correlation)
                total.index_add_(1, torch.from_numpy(who), ratio)
            factors[1, k] = total.logsumexp(0).numpy() - factors[0, k]
    return factors


@torch.no_grad()
def predictions(draws: Draws, records: Records, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Each state and outcome, drawn afresh given its recorded parents: (draw, person, step)."""
    model = draws.model
    shape = len(draws), *records.data.present.shape
    drawn = {node: np.full(shape, np.nan) for node in model.states + model.outcomes}
    for equation in model.stated:
        if equation.node in drawn:
            cells = records.known(equation.parents.values(), records.cells(equation))
            drawn[equation.node][:, *cells] = draw_rows(draws, records, equation, cells, rng)
    return drawn
