"""Parameters under missing cells, by data augmentation: impute, refit, draw, and repeat.

p(θ | recorded) = ∫ p(θ | recorded, missing) p(missing | recorded) d missing (Tanner and Wong 1987).
The first factor is a normal at each completed table's mode, all with one covariance.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from causalrl.inference.laplace import Normal, ascend, laplace
from causalrl.inference.objective import Objective
from causalrl.progress import track
from causalrl.scm.equation import Values
from causalrl.scm.model import Draws
from causalrl.scm.records import Records

_WINDOW, _SETTLING, _CHAINS, _WARMUP, _KEPT = 6, 40, 6, 2, 8


class Imputer(Protocol):
    """A Markov chain over missing cells and latent traits, for each draw of the parameters."""

    parameters: Values
    records: Records

    def sweep(self, times: int) -> Records: ...

    def branch(self, draws: Draws) -> None: ...

    def redraw_traits(self) -> None: ...


Impute = Callable[[Draws], Imputer]
"""Starts such chains. They run on the counterfactual step, so the caller of a fit supplies it."""


def _refit(objective: Objective, point: np.ndarray, root: np.ndarray) -> np.ndarray:
    """The mode for another imputation, which is seldom more than one Newton step away."""
    objective.adapt(point)
    density, gradient = objective.gradient(point)
    slope = gradient @ root
    stepped = point + root @ slope
    gain = (objective.log_posterior(stepped) - density) / max(slope @ slope / 2, 1e-12)
    return stepped if abs(gain - 1) < 0.25 else ascend(objective, point, root, 10)


def _moved(normal: Normal, point: np.ndarray) -> float:
    """How many SDs the point lies from the mean, along the axis where that is most."""
    return float(np.abs(np.linalg.solve(normal.root, point - normal.mean)).max())


def augment(
    objectives: Sequence[Objective],
    normals: Sequence[Normal],
    as_draws: Callable[[Sequence[np.ndarray]], Draws],
    impute: Impute,
    rng: np.random.Generator,
    progress: bool | None,
) -> tuple[list[Objective], list[Normal], list[np.ndarray]]:
    """Each block's objective and normal for one imputation, and its modes over many.

    The spread of the modes is the uncertainty that the missing cells add. Blocks whose rows no
    imputation touches keep their one mode.
    """
    objectives, normals = list(objectives), list(normals)
    sampler = impute(as_draws([normal.mean[None] for normal in normals]))
    touched = [
        k
        for k, objective in enumerate(objectives)
        if sum(len(person) for person, _ in objective.on(sampler.records).cells)
        > sum(len(person) for person, _ in objective.cells)
    ]
    # A discrete cell has few values to try, so its chain needs half the sweeps.
    model, unknown = sampler.records.model, sampler.records.gapped
    sweeps = 1 + any(e.rule.exact for n in (*unknown, *model.traits) for e in model.equations_of(n))
    trail, settled = [list(normals)], False
    while not settled:
        records = sampler.sweep(sweeps).draw(0)
        # The more is missing, the more slowly the modes leave those of the complete rows.
        drift = [_moved(normals[k], trail[-_WINDOW:][0][k].mean) for k in touched]
        settled = len(trail) >= _WINDOW and (max(drift, default=0) < 3 or len(trail) == _SETTLING)
        for k in touched:
            objectives[k] = objectives[k].on(records)
            mode = _refit(objectives[k], normals[k].mean, normals[k].root)
            # The curvature is costly, and worth measuring again only after a long move.
            if settled or _moved(normals[k], mode) > 6:
                normals[k] = laplace(objectives[k], mode, near=True)
            else:
                normals[k] = replace(normals[k], mean=mode)
        trail.append(list(normals))
        sampler.parameters = as_draws([normal.mean[None] for normal in normals]).parameters

    modes = [[np.tile(normal.mean, (_CHAINS, 1))] for normal in normals]
    # Chains that started afresh from the past would pull the modes back to the complete rows'.
    sampler.branch(as_draws([history[-1] for history in modes]))
    sampler.sweep(2 * sweeps)
    for _ in track(range(_WARMUP + _KEPT), "Imputing", progress):
        points = [
            h[-1] + n.sample(_CHAINS, rng) - n.mean for h, n in zip(modes, normals, strict=True)
        ]
        sampler.parameters = as_draws(points).parameters
        records = sampler.sweep(1)
        for k in touched:
            chains = enumerate(modes[k][-1])
            refits = [
                _refit(objectives[k].on(records.draw(c)), x, normals[k].root) for c, x in chains
            ]
            modes[k].append(np.stack(refits))
    return objectives, normals, [np.concatenate(history[-_KEPT:]) for history in modes]
