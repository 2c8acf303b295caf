"""Fitting a model, block by block."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, listing, warn
from causalrl.inference.augmentation import Imputer, augment
from causalrl.inference.copula import fit_copula
from causalrl.inference.diagnostics import diagnose, problems
from causalrl.inference.laplace import Normal, find_normal, mismatch
from causalrl.inference.latent import objectives
from causalrl.inference.nuts import nuts
from causalrl.inference.objective import Objective
from causalrl.inference.slicing import slice_sample
from causalrl.inference.svi import svi
from causalrl.progress import track
from causalrl.scm.admissible import check_deterministic, check_records
from causalrl.scm.model import Draws, Model, independent
from causalrl.scm.records import Records

METHODS = ("laplace", "nuts", "svi")

Imputing = Callable[[Draws, Trajectories, np.random.Generator], Imputer]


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
    fitted_to: str | None = None
    """The digest of the data, whose care is the one that the action's equation describes."""

    @property
    def frozen(self) -> Draws:
        """What a policy keeps: the centre, under any `shrinkage` that the mechanisms ask for."""
        return self.centre if self.shrunk is None else self.shrunk


@dataclass(frozen=True)
class Sampling:
    """How the draws are to be made."""

    method: str
    draws: int
    chains: int = 1
    warmup: int = 0
    steps: int = 2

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
class Block:
    """The posterior of one objective's parameters, on the unconstrained scale."""

    objective: Objective
    points: np.ndarray
    centre: np.ndarray
    covariance: np.ndarray
    figures: dict[str, float]

    @classmethod
    def of(cls, objective: Objective, points: np.ndarray, figures: dict[str, float]) -> Block:
        covariance = np.atleast_2d(np.cov(points.T, bias=True))
        return cls(objective, points, points.mean(0), covariance, figures)

    @property
    def shrunk(self) -> np.ndarray:
        """(I + C P)⁻¹ m: the mean of N(m, C) after a further prior N(0, P⁻¹) (Lindley and Smith
        1972), where P is diagonal and holds the mechanisms' `shrinkage`."""
        asked = (e.scoped(e.mechanism.shrinkage()) for e in self.objective.equations)
        precision = self.objective.coordinates.per_site(asked)
        return np.linalg.solve(np.eye(len(precision)) + self.covariance * precision, self.centre)


def _spills(objective: Objective, normal: Normal, rng: np.random.Generator) -> bool:
    """Whether the normal reaches parameters under which the data or the prior have no mass."""
    wider = replace(normal, root=2 * normal.root).sample(200, rng)
    return any(objective.log_posterior(point) == -np.inf for point in wider)


def approximate(
    objective: Objective,
    normal: Normal,
    modes: np.ndarray,
    sampling: Sampling,
    rng: np.random.Generator,
) -> Block:
    """Draws from normals at these modes, of which there is one for each imputation."""
    shifts, root = modes - normal.mean, normal.root
    if objective.walled and _spills(objective, normal, rng):
        points = slice_sample(objective, normal, max(sampling.draws, 200), rng)
        # These come from one completed table, which is too sure of itself if there are others.
        figures = diagnose(objective, points[None]) | {"converged": float(len(modes) == 1)}
        return replace(Block.of(objective, points, figures), points=points[: sampling.draws])
    if sampling.method == "svi":
        normal = svi(objective, normal, rng, sampling.steps)
    misfit = mismatch(objective, normal, rng)
    repair = all(equation.mechanism.repair for equation in objective.equations)
    if sampling.method == "laplace" and misfit > 1 and repair:
        normal = svi(objective, normal, rng, 150)
        misfit = mismatch(objective, normal, rng)
    figures = {"mismatch": misfit, "converged": float(normal.converged)}
    points, centre = normal.sample(sampling.draws, rng), normal.mean
    points = points + shifts[np.arange(sampling.draws) % len(shifts)]
    covariance = root @ root.T + np.cov(shifts.T, bias=True)
    return Block(objective, points, centre + shifts.mean(0), covariance, figures)


def as_draws(
    model: Model, parts: Sequence[Objective], points: Sequence[np.ndarray], count: int = 1
) -> Draws:
    """Parameters from each block's points. The groups' shares and the copula are placeholders."""
    parameters: dict[str, torch.Tensor] = {}
    for objective, block in zip(parts, points, strict=True):
        parameters |= objective.coordinates.parameters(torch.from_numpy(block))
    shares = np.zeros((len(points[0]) if points else count, model.schema.worlds))
    return Draws(model, parameters, shares, independent(model))


def finish(
    model: Model,
    blocks: Sequence[Block],
    data: Trajectories,
    count: int,
    imputing: Imputing,
    rng: np.random.Generator,
) -> Fit:
    """Join the blocks, add the groups' shares and the copula, and warn of any trouble."""
    found: list[str] = []
    for block in blocks:
        # The care is a by-product unless the user wrote it, and no figure rests on its tails.
        if any(e.declared or e.node != data.schema.action for e in block.objective.equations):
            found += problems(listing(block.objective.names), block.figures, count)
    for problem in found:
        warn(problem)
    joined = partial(as_draws, model, [block.objective for block in blocks])
    counts = np.bincount(data.world, minlength=data.schema.worlds)
    centre = replace(joined([x.centre[None] for x in blocks]), shares=counts[None] / len(data))
    check_deterministic(centre, data)
    if len(model.states) > 1:
        completed = imputing(centre, data, rng).sweep(4)
        centre = replace(centre, copula=fit_copula(centre, completed, rng))
    # The Bayesian bootstrap (Rubin 1981), under which a group that nobody is in has no share.
    masses = rng.gamma(counts, size=(count, len(counts)))
    shares = masses / masses.sum(1, keepdims=True)
    return Fit(
        replace(joined([x.points for x in blocks], count), shares=shares, copula=centre.copula),
        centre,
        "samples",
        diagnostics={", ".join(block.objective.names): block.figures for block in blocks},
        problems=found,
        shrunk=replace(centre, parameters=joined([x.shrunk[None] for x in blocks]).parameters),
        fitted_to=data.digest,
    )


def fit(
    model: Model,
    data: Trajectories,
    sampling: Sampling,
    imputing: Imputing,
    rng: np.random.Generator,
    progress: bool | None,
) -> Fit:
    """p(θ | data) = Π p(θ_block | data), exactly if no cell is missing.

    The priors are independent between blocks and the likelihood is a product over equations
    (Spiegelhalter and Lauritzen 1990). Missing cells tie the blocks through their imputations.
    """
    check_records(model, data)
    records = Records.of(model, data)
    parts = [x for x in objectives(records, model.equations.values()) if x.coordinates.sizes]
    normals = [find_normal(objective) for objective in track(parts, "Finding modes", progress)]
    modes, joined = [normal.mean[None] for normal in normals], partial(as_draws, model, parts)
    impute = (lambda draws: imputing(draws, data, rng)) if records.gapped and parts else None
    if impute:
        parts, normals, modes = augment(parts, normals, joined, impute, rng, progress)
    if sampling.method != "nuts":
        starts = track(list(zip(parts, normals, modes, strict=True)), "Sampling", progress)
        # With a stream of its own, the care leaves the other draws as they would be without it.
        streams = {data.schema.action: rng.spawn(1)[0]}
        blocks = [
            approximate(part, normal, mode, sampling, streams.get(part.equations[0].node, rng))
            for part, normal, mode in starts
        ]
        found = finish(model, blocks, data, sampling.draws, imputing, rng)
        return replace(found, method=sampling.method)

    shape = sampling.chains, -(-sampling.draws // sampling.chains)
    runs = nuts(parts, normals, joined, impute, shape, sampling.warmup, rng, progress)
    blocks = []
    for objective, (points, diverged) in zip(parts, runs, strict=True):
        figures = diagnose(objective, points) | {"divergences": float(diverged.sum())}
        blocks.append(Block.of(objective, np.concatenate(points), figures))
    failed = np.flatnonzero(np.any([diverged for _, diverged in runs], 0)).tolist()
    found = finish(model, blocks, data, shape[0] * shape[1], imputing, rng)
    return replace(found, method="nuts", chains=sampling.chains, diverged=failed)
