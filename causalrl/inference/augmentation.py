"""Parameters under missing cells, by data augmentation: impute, refit, draw, and repeat.

p(θ | recorded) = ∫ p(θ | recorded, missing) p(missing | recorded) d missing (Tanner and Wong 1987).
The first factor is a normal at each completed table's mode, all with one covariance.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from causalrl._runtime.progress import track
from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl._runtime.threads import side_by_side
from causalrl.data import Trajectories
from causalrl.inference.copula.estimation import fit_copula
from causalrl.inference.laplace import Normal, ascend, laplace
from causalrl.inference.objective import Objective
from causalrl.model.bound import Values
from causalrl.model.copula import Copula
from causalrl.model.model import Draws
from causalrl.model.records import Records

_WINDOW, _SETTLING, _CHAINS, _WARMUP, _KEPT = 6, 40, 6, 2, 8


class Imputer(Protocol):
    """A Markov chain over missing cells and latent traits, for each draw of the parameters."""

    @property
    def records(self) -> Records: ...

    def sweep(self, times: int) -> Records: ...

    def use(self, draws: Draws) -> None: ...

    def redraw_traits(self) -> None: ...


Imputing = Callable[[Draws, Trajectories, np.random.Generator, Values | None], Imputer]
"""Starts such chains. They run on the counterfactual step, so the caller of a fit supplies it."""

Join = Callable[[Sequence[np.ndarray]], Draws]
"""From each block's points to draws of the model."""


def _refit(objective: Objective, point: np.ndarray, root: np.ndarray) -> np.ndarray:
    """The mode for another imputation, which is seldom more than one Newton step away."""
    objective.adapt(point)
    density, gradient = objective.gradient(point)
    slope = gradient @ root
    stepped = point + root @ slope
    gain = (objective.log_posterior(stepped) - density) / max(slope @ slope / 2, 1e-12)
    return stepped if abs(gain - 1) < 0.25 else ascend(objective, point, root, 10)


def _refits(
    objectives: Sequence[Objective],
    normals: Sequence[Normal],
    records: Records,
    chain: int,
    starts: Mapping[int, np.ndarray],
) -> dict[int, np.ndarray]:
    """Some blocks' modes for one chain's imputation."""
    own = records.draw(chain)
    return {k: _refit(objectives[k].refilled(own), x, normals[k].root) for k, x in starts.items()}


def _moved(normal: Normal, point: np.ndarray) -> float:
    """How many SDs the point lies from the mean, along the axis where that is most."""
    return float(np.abs(np.linalg.solve(normal.root, point - normal.mean)).max())


def _followed(objective: Objective, normal: Normal, last: bool) -> Normal:
    """The curvature is costly, and is measured again only at the `last` or after a long move."""
    mode = _refit(objective, normal.mean, normal.root)
    if last or _moved(normal, mode) > 6:
        return laplace(objective, mode, near=True)
    return replace(normal, mean=mode)


def _touched(objectives: Sequence[Objective], completed: Records) -> list[int]:
    """The blocks that have rows with a gap."""
    recorded = Records.of(completed.model, completed.data)

    def rows(objective: Objective, records: Records) -> int:
        return sum(len(person) for person, _ in objective.on(records).cells)

    return [k for k, x in enumerate(objectives) if rows(x, completed) > rows(x, recorded)]


def settle(
    objectives: Sequence[Objective],
    normals: Sequence[Normal],
    join: Join,
    sampler: Imputer,
    rng: np.random.Generator,
) -> tuple[list[Objective], list[Normal], Copula]:
    """Stochastic EM until the modes stop drifting: each block's objective and normal for the last
    imputation, and the copula."""
    objectives, normals = list(objectives), list(normals)
    touched, trail, settled = _touched(objectives, sampler.records), [list(normals)], False
    while not settled:
        draw = join([normal.mean[None] for normal in normals])
        if len(trail) % _WINDOW == 1:
            copula = fit_copula(draw, sampler.records, rng)[0]
        sampler.use(replace(draw, copula=copula))
        records = sampler.sweep(1).draw(0)
        # The more is missing, the more slowly the modes leave those of the complete rows.
        drift = [_moved(normals[k], trail[-_WINDOW:][0][k].mean) for k in touched]
        settled = len(trail) >= allowance(_WINDOW) and max(drift, default=0) < 3
        if not settled and len(trail) >= allowance(_SETTLING):
            shortcut(
                f"Imputation was stopped after {len(trail)} rounds, with the fit still moving."
            )
            settled = True
        objectives = [x.on(records) if k in touched else x for k, x in enumerate(objectives)]
        tasks = [partial(_followed, objectives[k], normals[k], settled) for k in touched]
        for normal, k in zip(
            side_by_side(tasks, threads=records.model.compiled), touched, strict=True
        ):
            normals[k] = normal
        trail.append(list(normals))
    centre = join([normal.mean[None] for normal in normals])
    return objectives, normals, fit_copula(centre, sampler.records, rng)[0]


def augment(
    objectives: Sequence[Objective],
    normals: Sequence[Normal],
    join: Join,
    sampler: Imputer,
    draws: int,
    rng: np.random.Generator,
    progress: bool | None,
) -> list[np.ndarray]:
    """Each block's modes over many imputations, from a sampler that has settled.

    Their spread is the uncertainty that the missing cells add. Blocks whose rows no imputation
    touches keep their one mode.
    """
    touched, kept = _touched(objectives, sampler.records), allowance(_KEPT)
    modes = [[np.tile(normal.mean, (_CHAINS, 1))] for normal in normals]
    # Chains that started afresh from the past would pull the modes back to the complete rows'.
    sampler.use(join([history[-1] for history in modes]))
    sampler.sweep(2)
    for _ in track(range(allowance(_WARMUP) + kept), "Imputing", progress):
        points = [
            h[-1] + n.sample(_CHAINS, rng) - n.mean for h, n in zip(modes, normals, strict=True)
        ]
        sampler.use(join(points))
        records = sampler.sweep(1)
        starts = [{k: modes[k][-1][c] for k in touched} for c in range(_CHAINS)]
        tasks = [partial(_refits, objectives, normals, records, *x) for x in enumerate(starts)]
        refits = side_by_side(tasks, threads=records.model.compiled)
        for k in touched:
            modes[k].append(np.stack([chain[k] for chain in refits]))
    if touched and kept * _CHAINS < draws:
        shortcut(f"The {draws} draws share {kept * _CHAINS} imputations of the missing cells.")
    return [np.concatenate(history[-kept:]) for history in modes]
