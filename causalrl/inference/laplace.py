"""The normal approximation at the posterior mode, and a check of how well it fits.

p(point | data) ≈ N(mode, H⁻¹), where H is minus the Hessian of the log posterior at its mode
(Tierney and Kadane 1986).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize
from scipy.sparse.csgraph import connected_components

from causalrl.errors import ModelError, listing
from causalrl.inference.objective import Objective

_WIDE = 400


@dataclass(frozen=True)
class Normal:
    """A multivariate normal on the unconstrained scale."""

    mean: np.ndarray
    root: np.ndarray
    converged: bool = True

    def at(self, noise: np.ndarray) -> np.ndarray:
        return self.mean + self.root @ noise

    def sample(self, draws: int, rng: np.random.Generator) -> np.ndarray:
        return self.mean + rng.standard_normal((draws, len(self.mean))) @ self.root.T


def _root(curvature: np.ndarray) -> tuple[np.ndarray, bool]:
    """A square root of the inverse, and whether the curvature is that of a peak."""
    # A label has a regression for each level, and they share no weight.
    if len(curvature) > _WIDE and (part := connected_components(curvature != 0)[1]).any():
        root, peaks = np.zeros_like(curvature), []
        for own in (np.ix_(part == k, part == k) for k in np.unique(part)):
            root[own], peak = _root(curvature[own])
            peaks.append(peak)
        return root, all(peaks)
    unit = 1 / np.sqrt(np.abs(np.diag(curvature)).clip(min=1e-12))
    strengths, axes = np.linalg.eigh(np.nan_to_num(curvature * unit * unit[:, None]))
    # The symmetric root does not depend on the signs that the axes happen to get.
    root = unit[:, None] * (axes / np.sqrt(np.abs(strengths).clip(min=1e-13))) @ axes.T
    return root, bool(strengths[0] > 0)


def ascend(objective: Objective, point: np.ndarray, root: np.ndarray, steps: int) -> np.ndarray:
    """L-BFGS, in coordinates where the posterior is roughly a standard normal."""
    floor = objective.log_posterior(point)

    def loss(offset: np.ndarray) -> tuple[float, np.ndarray]:
        density, gradient = objective.gradient(point + root @ offset)
        if np.isfinite(density) and np.isfinite(gradient).all():
            return floor - density, -gradient @ root
        return 1e3 * (1 + abs(floor)), np.zeros_like(offset)  # A wall for the line search.

    options = {"maxiter": steps, "gtol": 0.02, "ftol": 1e-14}
    found = optimize.minimize(
        loss, np.zeros_like(point), jac=True, method="L-BFGS-B", options=options
    )
    return point + root @ found.x if found.fun < 0 else point


def find_normal(objective: Objective) -> Normal:
    """From the mechanisms' own starting values or else from the prior's centre."""
    coordinates = objective.coordinates
    start = coordinates.start().numpy()
    objective.adapt(start)
    if objective.log_posterior(start) == -np.inf:
        # Where the data's support has a fitted end, only part of the prior makes them possible.
        others = [
            start + reach * (x - start)
            for x in coordinates.prior_points.numpy()
            for reach in (1, 3)
        ]
        best = max(others, key=objective.log_posterior)
        if objective.log_posterior(best) == -np.inf:
            _refuse(objective, start)
        start = best
    return laplace(objective, start, near=set(coordinates.shapes) <= set(coordinates.hints))


def laplace(objective: Objective, start: np.ndarray, *, near: bool) -> Normal:
    """Alternate between measuring the curvature and climbing. `near` skips a first, blind climb."""
    point, adaptive = start, objective.adapt(start)
    if objective.log_posterior(point) == -np.inf:
        _refuse(objective, point)
    if not near:
        point = ascend(objective, point, np.eye(len(point)), 15 if adaptive else 60)
    for _ in range(60):
        objective.adapt(point)
        root, peak = _root(objective.curvature(point))
        slope = objective.gradient(point)[1] @ root
        if peak and slope @ slope < 0.01:
            return Normal(point + root @ slope, root)
        # At a saddle the slope is flat too; a small fixed push finds the way up.
        push = 0.1 * root.sum(1) * (not peak and slope @ slope < 0.01)
        before, point = point, ascend(objective, point + push, root, 10 if adaptive else 40)
        # Against a wall the climb only creeps, and the slice sampler takes over.
        creeps = (
            objective.walled
            and objective.log_posterior(point) < objective.log_posterior(before) + 1
        )
        if np.array_equal(before, point) or (creeps and slope @ slope > 4):
            break
    found = Normal(point, root, converged=peak and slope @ slope < 1)
    if found.converged or near or objective.walled:
        return found
    return _without_mode(objective, start, found)


def _without_mode(objective: Objective, start: np.ndarray, found: Normal) -> Normal:
    """A normal that at least lies where the mass is, for NUTS and SVI to start from.

    A hierarchical prior's density grows without end as its scale shrinks, and the climb follows.
    The evidence lower bound does not, so it is maximised here over a fixed sample of noise.
    """
    size = len(start)
    noise = np.random.default_rng(0).standard_normal((6, size))
    noise = np.concatenate([noise, -noise]) / np.sqrt((noise**2).mean(0))

    def bound(normal: Normal) -> float:
        densities = [objective.log_posterior(normal.at(x)) for x in noise]
        return float(np.mean(densities) + np.linalg.slogdet(normal.root)[1])

    def loss(both: np.ndarray) -> tuple[float, np.ndarray]:
        offsets = noise * np.exp(both[size:].clip(-30, 30))
        densities, slopes = zip(
            *(objective.gradient(both[:size] + x) for x in offsets), strict=True
        )
        gradient = np.concatenate([np.mean(slopes, 0), np.mean(slopes * offsets, 0) + 1])
        if np.isfinite(densities).all() and np.isfinite(gradient).all():
            return -np.mean(densities) - both[size:].sum(), -gradient
        return wall, np.zeros_like(both)

    objective.adapt(start)
    wall = 1e3 * (1 + abs(objective.log_posterior(start)))
    first = np.concatenate([start, np.full(size, -3.0)])
    both = optimize.minimize(loss, first, jac=True, method="L-BFGS-B", options={"maxfun": 100}).x
    best = max(found, Normal(both[:size], np.diag(np.exp(both[size:])), False), key=bound)
    objective.adapt(best.mean)
    return best


def _refuse(objective: Objective, point: np.ndarray) -> None:
    parameters = objective.coordinates.parameters(torch.tensor(point))
    densities, _ = objective.terms(parameters, objective.rows)
    who, ids = "", objective.records.data.ids
    for density, (person, _) in zip(densities, objective.cells, strict=True):
        if not objective.records.model.traits and len(bad := person[~density.isfinite().numpy()]):
            who = f" for the people {listing(ids[np.unique(bad)].tolist(), 3)}"
    raise ModelError(
        f"The mechanism of {listing(objective.names)} gives the data no finite density{who}, near "
        "its prior's centre. Look for a value outside its support, the log of a zero, a scale "
        "that can be negative, or an exp of a large parent."
    )


def mismatch(objective: Objective, normal: Normal, rng: np.random.Generator) -> float:
    """The SD of log(posterior / approximation) over draws, as a share of what is tolerable.

    It is 0 for a normal posterior. Small flaws add up over parameters, so the allowance grows.
    """
    # With few parameters, one cliff on one side is the whole flaw, and takes more draws to meet.
    noise = rng.standard_normal((max(32, 256 // len(normal.mean)), len(normal.mean)))
    ratios = objective.log_posteriors(normal.mean + noise @ normal.root.T) + (noise**2).sum(1) / 2
    spread = ratios.std() if np.isfinite(ratios).all() else np.inf
    return float(spread / (1 + np.sqrt(len(normal.mean) / 2)))
