"""Fitting a model: each node on its own, unless a latent trait ties it to others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, listing, warn
from causalrl.inference.augmentation import augment
from causalrl.inference.binding import bind
from causalrl.inference.copula import fit_copula
from causalrl.inference.imputation import complete, gapped
from causalrl.inference.laplace import Normal, laplace, mismatch
from causalrl.inference.latent import Marginal, tied
from causalrl.inference.nuts import nuts
from causalrl.inference.objective import Objective
from causalrl.inference.svi import svi
from causalrl.progress import track
from causalrl.scm.default.mechanism import Default
from causalrl.scm.model import Draws, independent
from causalrl.scm.panel import Panel
from causalrl.scm.specification import Specification
from causalrl.scm.support import check_deterministic, check_support
from causalrl.seeds import stream

METHODS = ("laplace", "nuts", "svi")


@dataclass(frozen=True)
class Fit:
    """Posterior draws, their centre, and what the diagnostics found."""

    draws: Draws
    centre: Draws
    method: str
    chains: int = 1
    diagnostics: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    problems: Sequence[str] = ()
    diverged: Sequence[int] = ()
    seed: int | None = None
    shrunk: Draws | None = None

    @property
    def frozen(self) -> Draws:
        """What a policy keeps: the centre, with a default's doubtful group effects shrunk."""
        return self.centre if self.shrunk is None else self.shrunk


@dataclass(frozen=True)
class Settings:
    method: str
    draws: int
    chains: int
    warmup: int
    steps: int

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise CausalRLError(f"Unknown method {self.method!r}. Choose from {listing(METHODS)}.")
        if not 1 <= self.draws <= 100_000:
            raise CausalRLError(f"draws must lie between 1 and 100,000, not {self.draws}.")
        if self.steps < 2 or self.warmup < 0:
            raise CausalRLError("steps must be at least 2, and warmup cannot be negative.")
        if self.method == "nuts" and (self.chains < 1 or self.draws < 4 * self.chains):
            raise CausalRLError("NUTS needs at least one chain, and four draws for each chain.")


@dataclass(frozen=True)
class _Block:
    points: np.ndarray
    centre: np.ndarray
    figures: dict[str, float]
    diverged: np.ndarray | None = None


def _sample(
    objective: Objective, normal: Normal, settings: Settings, rng: np.random.Generator
) -> _Block:
    if settings.method == "nuts":
        length = settings.draws // settings.chains
        points, diverged, figures = nuts(
            objective, normal, rng, settings.chains, length, settings.warmup
        )
        return _Block(points, points.mean(0), figures, diverged)
    if settings.method == "svi":
        normal = svi(objective, normal, rng, settings.steps)
    misfit = mismatch(objective, normal, rng)
    ours = all(isinstance(equation.function, Default) for equation in objective.equations)
    if settings.method == "laplace" and misfit > 1 and ours:
        # A default should need no tuning: move the normal to where the mass is.
        normal = svi(objective, normal, rng, 150)
        misfit = mismatch(objective, normal, rng)
    figures = {"mismatch": misfit, "converged": float(normal.converged)}
    return _Block(normal.sample(settings.draws, rng), normal.mean, figures)


def _shrunk(
    objective: Objective, centre: np.ndarray, root: np.ndarray, shifts: np.ndarray
) -> np.ndarray:
    """Where the centre would be under the default terms' tighter priors."""
    tighter = {
        f"{equation.name}.{site}": values
        for equation in objective.equations
        if isinstance(equation.function, Default)
        for site, values in equation.function.shrinkage().items()
    }
    sizes = zip(objective.coordinates.shapes, objective.coordinates.sizes, strict=True)
    precision = np.concatenate([tighter.get(site, np.zeros(size)) for site, size in sizes])
    covariance = root @ root.T + np.cov(shifts.T, bias=True)
    return np.linalg.solve(np.eye(len(centre)) + covariance * precision, centre)


def _problems(name: str, figures: Mapping[str, float], draws: int) -> list[str]:
    found = []
    if not figures.get("converged", True):
        found.append(
            f"No posterior mode was found for {name}, so its draws are unreliable. Tighten its "
            "priors, remove parameters that the data cannot tell apart, or fit with method='nuts'."
        )
    elif figures.get("mismatch", 0) > 1.5:
        found.append(
            f"The posterior of {name} is far from normal, so intervals that rest on it may be "
            "off. Fit with method='nuts'."
        )
    if figures.get("r_hat", 1) > 1.05:
        found.append(
            f"The chains for {name} disagree (R-hat {figures['r_hat']:.2f}). Raise draws and "
            "warmup; if that fails, look for parameters that the data cannot tell apart."
        )
    elif figures.get("ess", np.inf) < 100:
        found.append(
            f"The {draws} draws for {name} are worth only {figures['ess']:.0f} independent ones. "
            "Raise draws."
        )
    if figures.get("divergences", 0):
        found.append(
            f"NUTS diverged {figures['divergences']:.0f} times for {name}, so it may have missed "
            "part of the posterior. Write hierarchical parameters as a scale times a standard "
            "normal, or tighten the priors."
        )
    return found


def fit(
    spec: Specification, data: Trajectories, settings: Settings, seed: int, progress: bool | None
) -> Fit:
    rng = stream(seed, 1)
    if settings.method == "nuts":
        settings = replace(settings, draws=-(-settings.draws // settings.chains) * settings.chains)
    model, hints = bind(spec, data, progress)
    check_support(model, data)
    panel, together = Panel.of(model, data), tied(model)
    objectives = [Objective(panel, [name]) for name in model.equations if name not in together]
    objectives += [Marginal(panel, together)] if together else []
    objectives = [objective for objective in objectives if objective.coordinates.sizes]
    counts = np.bincount(data.world, minlength=data.schema.worlds)

    def as_draws(points: Sequence[np.ndarray], size: int = 1) -> Draws:
        parameters: dict[str, torch.Tensor] = {}
        for objective, block in zip(objectives, points, strict=True):
            parameters |= objective.coordinates.parameters(torch.from_numpy(block))
        shares = np.tile(counts / len(data), (len(points[0]) if points else size, 1))
        return Draws(model, parameters, shares, independent(model))

    normals = []
    for objective in track(objectives, "Finding modes", progress):
        near = set(objective.coordinates.shapes) <= set(hints)
        normals.append(laplace(objective, objective.coordinates.start(hints).numpy(), near=near))
    modes = [normal.mean[None] for normal in normals]
    if gapped(panel) and objectives:
        objectives, normals, modes = augment(objectives, normals, as_draws, data, rng, progress)

    points, centres, shrunk, diagnostics, problems = [], [], [], {}, []
    diverged = np.zeros(settings.draws, bool)
    for k, objective in enumerate(track(objectives, "Sampling", progress)):
        block, shifts = _sample(objective, normals[k], settings, rng), modes[k] - normals[k].mean
        points.append(block.points + shifts[np.arange(settings.draws) % len(shifts)])
        centres.append((block.centre + shifts.mean(0))[None])
        shrunk.append(_shrunk(objective, centres[-1][0], normals[k].root, shifts)[None])
        diagnostics[", ".join(objective.names)] = block.figures
        diverged |= False if block.diverged is None else block.diverged
        if objective.equations[0].node != data.schema.action:
            problems += _problems(listing(objective.names), block.figures, settings.draws)
    for problem in problems:
        warn(problem)

    centre = as_draws(centres)
    check_deterministic(centre, panel)
    if len(model.states) > 1:
        centre = replace(centre, copula=fit_copula(centre, complete(centre, data, rng), rng))
    # The Bayesian bootstrap, under which a group that nobody is in has no share.
    masses = rng.gamma(counts, size=(settings.draws, len(counts)))
    shares = masses / masses.sum(1, keepdims=True)
    draws = replace(as_draws(points, settings.draws), shares=shares, copula=centre.copula)
    chains = settings.chains if settings.method == "nuts" else 1
    failed = np.flatnonzero(diverged).tolist()
    frozen = replace(centre, parameters=as_draws(shrunk).parameters)
    return Fit(draws, centre, settings.method, chains, diagnostics, problems, failed, seed, frozen)
