"""Latent paths from a bootstrap particle filter (Gordon, Salmond and Smith 1993).

It assumes nothing of a posterior's shape, so it finds the peaks that a normal misses. It does badly
where the records pin the latent nodes down, and then its estimate of the likelihood says so.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.slices import spans
from causalrl.constants.work import BOOTSTRAP_PARTICLES, MAX_BOOTSTRAP_PATHS
from causalrl.engine.layers import FreshNoise, Recorded
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.inference.latent.chains import IMPOSSIBLE
from causalrl.inference.objective import blocks
from causalrl.model.copula import Copula
from causalrl.model.model import Draws
from causalrl.model.records import Records


def systematic(log_weights: Tensor, count: int, uniform: float) -> Tensor:
    """So many positions along the last axis, by systematic resampling (Kitagawa 1996)."""
    reached = log_weights.softmax(-1).cumsum(-1)
    marks = (torch.arange(count).double() + uniform) / count
    picks = torch.searchsorted(reached, marks.expand(*reached.shape[:-1], -1).contiguous())
    return picks.clamp(max=reached.shape[-1] - 1)


def _filter(draws: Draws, records: Records, rng: np.random.Generator) -> tuple[dict, Tensor]:
    """A path for each draw and person, and the log of an unbiased estimate of their likelihood."""
    model = draws.model
    data = records.data
    count = BOOTSTRAP_PARTICLES
    owners = np.arange(len(draws)).repeat(count)
    blank = Records.of(model, data).values
    given = {name: x[owners] if len(x) > 1 else x for name, x in records.values.items()}
    layers = (
        Recorded(replace(records, values=given | {x: blank[x] for x in model.latent})),
        FreshNoise(rng),
    )
    evidence = {}
    for equation in blocks(model, model.stated)[-1]:
        if equation.node not in model.latent and not equation.deterministic:
            evidence[equation.name] = np.zeros_like(data.present)
            evidence[equation.name][records.whole(equation)] = True

    worlds = Worlds.of(
        replace(draws.take(owners), copula=Copula.independent(model.states)), data, 0
    )
    log_likelihood = torch.zeros(len(draws), len(data), dtype=torch.float64)
    history = []
    for step in run(worlds, layers, data.lengths):
        logs = torch.zeros(len(owners), len(worlds), dtype=torch.float64)
        for name, cells in evidence.items():
            counted = torch.from_numpy(cells[worlds.people, step])
            if counted.any():
                equation = model.equations[name]
                inputs = worlds.parents(equation), worlds.factual[equation.node, 0]
                density = equation.log_density(worlds.draws.parameters, *inputs)[:, 0]
                logs += density.nan_to_num(IMPOSSIBLE, IMPOSSIBLE, IMPOSSIBLE).where(counted, 0.0)
        logs = logs.unflatten(0, (-1, count)).mT
        log_likelihood[:, worlds.people] += logs.logsumexp(-1) - math.log(count)
        picks = systematic(logs, count, rng.random()).mT
        ancestors = (picks + count * torch.arange(len(draws)).view(-1, 1, 1)).flatten(0, 1)
        worlds.resample(ancestors)
        values = {node: torch.tensor(worlds.real(node, np.nan)) for node in model.latent}
        history.append((step, worlds.people, ancestors, values))

    paths = {node: blank[node].repeat_interleave(len(draws), 0) for node in model.latent}
    line = torch.from_numpy(rng.integers(count, size=log_likelihood.shape))
    line += count * torch.arange(len(draws))[:, None]
    for step, people, ancestors, values in reversed(history):
        for node, path in paths.items():
            column = path[..., step] if node in model.latent_states else path
            column[:, people] = values[node].gather(0, line[:, people])
        line[:, people] = ancestors.gather(0, line[:, people])
    return paths, log_likelihood


@torch.no_grad()
def bootstrap_paths(
    draws: Draws, records: Records, rng: np.random.Generator
) -> tuple[dict, Tensor]:
    """Each latent node, (draw, person) or (draw, person, step), and the log likelihoods."""
    size = MAX_BOOTSTRAP_PATHS // (BOOTSTRAP_PARTICLES * records.data.present.size)
    parts = [_filter(draws.take(x), records.fillings(x), rng) for x in spans(len(draws), size)]
    paths, logs = zip(*parts, strict=True)
    return {node: torch.cat([x[node] for x in paths]) for node in paths[0]}, torch.cat(logs)
