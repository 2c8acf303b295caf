"""The Laplace approximation: a normal at the posterior mode, and a check of how well it fits.

p(point | data) ≈ N(mode, H⁻¹), where H is minus the Hessian of the log posterior at its mode
(Tierney and Kadane 1986).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import optimize
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from causalrl.constants.work import MAX_MODE_ROUNDS, STARTING_PRIOR_DRAWS
from causalrl.errors import ModelError, listing
from causalrl.inference.latent.chains import IMPOSSIBLE
from causalrl.inference.objective import Objective
from causalrl.model.equation import prior_draw
from causalrl.model.handlers import seeded

_WIDE = 400
"""The coordinates beyond which it pays to look for independent parts of a curvature."""


@dataclass
class Normal:
    """N(mean, root root'), as an approximation to one objective's posterior."""

    objective: Objective
    mean: np.ndarray
    root: np.ndarray
    converged: bool = True
    """Whether a mode was found."""
    shifts = np.zeros((1, 1))
    """How far each imputation of the missing cells moves the mode: (imputation, coordinate)."""

    def at(self, noise: np.ndarray) -> np.ndarray:
        """The points that standard normal noise gives: (..., coordinate)."""
        return self.mean + noise @ self.root.T

    def noise(self, draws: int, rng: np.random.Generator) -> np.ndarray:
        """Standard normal noise for so many points."""
        return rng.standard_normal((draws, len(self.mean)))

    def covariance(self) -> np.ndarray:
        """The total covariance: within imputations, and between them (Rubin 1987)."""
        return self.root @ self.root.T + np.cov(self.shifts.T, bias=True)

    def mismatch(self, rng: np.random.Generator) -> float:
        """The SD of log(posterior / approximation) over draws, as a share of what is tolerable.

        It is 0 for a normal posterior. Small flaws add up over parameters, so the allowance grows.
        """
        size = len(self.mean)
        # With few parameters, one cliff on one side is the whole flaw, and is seldom met.
        noise = self.noise(max(32, 256 // size), rng)
        ratios = self.objective.log_posteriors(self.at(noise)) + (noise**2).sum(1) / 2
        spread = ratios.std() if np.isfinite(ratios).all() else np.inf
        return float(spread / (1 + np.sqrt(size / 2)))

    def optimised(self, steps: int) -> np.ndarray:
        """A point nearer the mode, by L-BFGS from the mean, in coordinates whitened by the root."""
        floor = self.objective.log_posterior(self.mean)

        def loss(offset: np.ndarray) -> tuple[float, np.ndarray]:
            density, gradient = self.objective.gradient(self.at(offset))
            return floor - density, -gradient @ self.root

        best = _minimise(loss, 0 * self.mean, floor, maxiter=steps, gtol=0.02, ftol=1e-14)
        return self.at(best.x) if best.fun < 0 else self.mean


def _minimise(
    loss: Callable, start: np.ndarray, scale: float, look: Callable | None = None, **options: float
) -> optimize.OptimizeResult:
    """L-BFGS on a loss and its gradient. Where they are not finite, the line search meets a wall
    far above the `scale` of the loss. `look` is shown the point after each step."""

    @np.errstate(all="ignore")
    def walled(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(point)
        if np.isfinite(value + gradient).all():
            return value, gradient
        return 1e3 * (1 + abs(scale)), np.zeros_like(point)

    return optimize.minimize(
        walled, start, jac=True, method="L-BFGS-B", callback=look, options=options
    )


def maximise(
    objective: Objective, start: np.ndarray, look: Callable | None = None, **options: float
) -> np.ndarray:
    """Where L-BFGS takes the log posterior, with no use of its curvature."""

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        density, gradient = objective.gradient(point)
        return -density, -gradient

    return _minimise(loss, start, objective.log_posterior(start), look, **options).x


def _root(curvature: np.ndarray) -> tuple[np.ndarray, bool]:
    """A square root of the curvature's inverse, and whether the curvature is that of a peak."""
    if len(curvature) > _WIDE:
        # A label has a regression for each level, and they share no weight.
        count, part = connected_components(curvature != 0)
        if count > 1:
            root = np.zeros_like(curvature)
            peaks = [False] * count
            for k in range(count):
                square = np.ix_(part == k, part == k)
                root[square], peaks[k] = _root(curvature[square])
            return root, all(peaks)
    unit = abs(curvature.diagonal()).clip(1e-12) ** -0.5
    eigenvalues, axes = np.linalg.eigh(np.nan_to_num(curvature * unit * unit[:, None]))
    # The symmetric root does not depend on the signs that the axes happen to get.
    root = unit[:, None] * axes * abs(eigenvalues).clip(1e-13) ** -0.5 @ axes.T
    return root, eigenvalues[0] > 0


def _hints(objective: Objective) -> dict[str, Tensor]:
    """The values from which the mechanisms ask for their sites to start."""
    return {
        site: equation.sites[site].checked(site, value)
        for equation in objective.equations
        for site, value in equation.scoped(equation.mechanism.start()).items()
    }


def find_normal(objective: Objective) -> Normal:
    """The Laplace approximation, from the mechanisms' starting values or else from the prior."""
    hints = _hints(objective)
    if len(hints) == len(objective.coordinates.sizes):
        return laplace(objective, objective.coordinates.point(hints).numpy(), near=True)
    return laplace(objective, starting_point(objective), near=False)


def starting_point(objective: Objective) -> np.ndarray:
    """A point near the prior's centre, but for the sites that have first values of their own."""
    coordinates = objective.coordinates
    hints = _hints(objective)
    with seeded(0):
        draws = [prior_draw(objective.equations) for _ in range(STARTING_PRIOR_DRAWS)]
    points = np.nan_to_num(np.stack([coordinates.point(draw | hints) for draw in draws]))
    low, median, high = np.quantile(points, [0.25, 0.5, 0.75], 0)
    # A median within sampling error of zero is zero: a vague prior's would start far away.
    median[abs(median) < (high - low) / 2] = 0
    start = median + 0.1 * (high - low).clip(max=1)  # The median itself may be a saddle.
    objective.adapt(start)
    if objective.rules_out(start):
        # Where the data's support has a fitted end, only part of the prior makes them possible.
        start = max(start, *points, *(start + 3 * (points - start)), key=objective.log_posterior)
    return start


def laplace(objective: Objective, start: np.ndarray, *, near: bool) -> Normal:
    """The Laplace approximation, by measuring the curvature and optimising, in turn.

    Unless the start is `near` the mode, a first run of the optimiser goes without the curvature.
    """
    adaptive = objective.adapt(start)
    require_possible(objective, start)
    point = start
    if not near:
        point = Normal(objective, start, np.eye(len(start))).optimised(15 if adaptive else 60)
    for _ in range(MAX_MODE_ROUNDS):
        objective.adapt(point)
        root, peak = _root(objective.curvature(point))
        slope = objective.gradient(point)[1] @ root
        decrement = slope @ slope  # Newton's step, squared, in posterior SDs.
        before = point
        if decrement < 0.01:
            if peak:
                return Normal(objective, point + root @ slope, root)
            point = point + 0.1 * root.sum(1)  # A small fixed push finds the way off a saddle.
        point = Normal(objective, point, root).optimised(10 if adaptive else 40)
        # Against a wall the optimiser only creeps, and the slice sampler takes over.
        creeps = (
            objective.moving_bounds
            and objective.log_posterior(point) < objective.log_posterior(before) + 1
        )
        if np.array_equal(before, point) or (creeps and decrement > 4):
            break
    normal = Normal(objective, point, root, peak and decrement < 1)
    if normal.converged or near or objective.moving_bounds:
        return normal
    return _without_mode(normal, start)


def nearby_mode(normal: Normal) -> np.ndarray:
    """The mode of a normal's objective, which is seldom more than a Newton step from its mean."""
    objective = normal.objective
    objective.adapt(normal.mean)
    density, gradient = objective.gradient(normal.mean)
    slope = gradient @ normal.root
    stepped = normal.at(slope)
    gain = (objective.log_posterior(stepped) - density) / max(slope @ slope / 2, 1e-12)
    return stepped if abs(gain - 1) < 0.25 else normal.optimised(10)


def _without_mode(failed: Normal, start: np.ndarray) -> Normal:
    """A normal that at least lies where the mass is, for NUTS and SVI to start from.

    A hierarchical prior's density grows without end as its scale shrinks, and the optimiser
    follows. The evidence lower bound does not, so it is maximised here, for a diagonal normal and
    a fixed sample of noise.
    """
    objective = failed.objective
    noise = failed.noise(6, np.random.default_rng(0))
    noise = np.vstack([noise, -noise]) / np.sqrt((noise**2).mean(0))

    def elbo(normal: Normal) -> float:
        return objective.log_posteriors(normal.at(noise)).mean() + np.linalg.slogdet(normal.root)[1]

    def loss(both: np.ndarray) -> tuple[float, np.ndarray]:
        mean, log_sd = np.split(both, 2)
        offsets = noise * np.exp(log_sd.clip(-30, 30))
        densities, slopes = zip(*map(objective.gradient, mean + offsets), strict=True)
        gradient = np.r_[np.mean(slopes, 0), np.mean(slopes * offsets, 0) + 1]
        return -np.mean(densities) - log_sd.sum(), -gradient

    objective.adapt(start)
    narrow = np.r_[start, np.full_like(start, -3)]
    both = _minimise(loss, narrow, objective.log_posterior(start), maxfun=100).x
    mean, log_sd = np.split(both, 2)
    best = max(failed, Normal(objective, mean, np.diag(np.exp(log_sd)), False), key=elbo)
    objective.adapt(best.mean)
    return best


def require_possible(objective: Objective, point: np.ndarray) -> None:
    """Refuse a start at which the data are impossible, naming whose records are."""
    if not objective.rules_out(point):
        return
    log_weights, *_ = objective.smooth(objective.coordinates.parameters(point))
    impossible = objective.records.data.ids[~(log_weights > IMPOSSIBLE / 2).any(0).numpy()]
    who = f" for the people {listing(impossible.tolist(), 3)}" if len(impossible) else ""
    raise ModelError(
        f"The mechanism of {listing(objective.names)} gives the data no finite density{who}, near "
        "its prior's centre. Look for a value outside its support, the log of a zero, a scale "
        "that can be negative, or an exp of a large parent."
    )
