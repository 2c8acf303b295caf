"""Fitting a model, block by block."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch

from causalrl._runtime.progress import track
from causalrl._runtime.threads import side_by_side
from causalrl.data import Trajectories
from causalrl.errors import ModelError, listing, warn
from causalrl.inference.augmentation import Imputing, augment, settle
from causalrl.inference.copula.estimation import fit_copula
from causalrl.inference.diagnostics import diagnose, problems
from causalrl.inference.effects.blocks import Block
from causalrl.inference.effects.draws import held_to_records
from causalrl.inference.effects.frozen import frozen_estimates
from causalrl.inference.laplace import Normal, find_normal
from causalrl.inference.latent.quadrature import objectives
from causalrl.inference.nuts import nuts
from causalrl.inference.objective import Objective
from causalrl.inference.sampling import Sampling, approximate, total_covariance
from causalrl.model.admissible import check_deterministic, check_records
from causalrl.model.bound import Values
from causalrl.model.copula import Copula
from causalrl.model.model import Draws, Model
from causalrl.model.records import Records

_REPEATS = 100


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
    shortcuts: Sequence[str] = ()

    @cached_property
    def audited(self) -> Draws:
        """The draws. Known parameters are repeated, as noise and simulation still vary."""
        return self.draws if len(self.draws) > 1 else self.draws.take(np.zeros(_REPEATS, int))

    @property
    def frozen(self) -> Draws:
        """What a policy keeps: the centre, under any `shrinkage` that the mechanisms ask for."""
        return self.centre if self.shrunk is None else self.shrunk


def as_draws(
    model: Model,
    parts: Sequence[Objective],
    points: Sequence[np.ndarray],
    count: int = 1,
    copula: Copula | None = None,
) -> Draws:
    """Parameters from each block's points. The groups' shares are placeholders."""
    parameters: dict[str, torch.Tensor] = {}
    for objective, block in zip(parts, points, strict=True):
        parameters |= objective.coordinates.parameters(torch.from_numpy(block))
    shares = np.zeros((len(points[0]) if points else count, model.schema.worlds))
    return Draws(
        model, parameters, shares, Copula.independent(model.states) if copula is None else copula
    )


def _require_finite(block: Block) -> None:
    drawn = block.objective.coordinates.parameters(torch.from_numpy(block.points))
    sites = [site for site, values in drawn.items() if not values.isfinite().all()]
    if sites or not np.isfinite(block.covariance).all():
        raise ModelError(
            f"The fit of {listing(block.objective.names)} gave draws of {listing(sites or drawn)} "
            "that are not finite. Tighten those priors, remove parameters that the data cannot "
            "tell apart, or fit with method='nuts'."
        )


def _blind_to_sites(model: Model) -> list[str]:
    site, nodes = model.schema.cluster, (*model.states, *model.outcomes)
    blind = [
        e.name
        for e in model.stated
        if e.node in nodes and e.sites and site and site not in e.parents
    ]
    words = (
        f"The mechanisms of {listing(blind)} do not read the site {site!r}, so intervals leave out "
        "how sites differ in them. Draw the edges, and give each site a pooled effect."
    )
    return [words] * bool(blind)


def finish(
    model: Model,
    blocks: Sequence[Block],
    data: Trajectories,
    count: int,
    imputing: Imputing,
    rng: np.random.Generator,
    completed: Records | None = None,
) -> Fit:
    """Join the blocks, add the groups' shares and the copula, and warn of any trouble."""
    found: list[str] = []
    for block in blocks:
        # The care is a by-product unless the user wrote it. Its own audit says how its fit went.
        if any(e.declared or e.node != data.schema.action for e in block.objective.equations):
            found += problems(listing(block.objective.names), block.figures, count)
    found += _blind_to_sites(model)
    for problem in found:
        warn(problem)
    joined = partial(as_draws, model, [block.objective for block in blocks])
    counts = data.group_sizes
    centre = replace(joined([x.mean[None] for x in blocks]), shares=counts[None] / counts.sum())
    check_deterministic(centre, data)
    copulas = centre.copula
    if len(model.states) > 1:
        completed = completed or imputing(centre, data, rng, None).sweep(3)
        middle, copulas = fit_copula(centre, completed, rng, count)
        centre = replace(centre, copula=middle)
    # The Bayesian bootstrap (Rubin 1981), under which a group that nobody is in has no share.
    people = np.bincount(data.world, data.evidence(data.schema.sensitive), len(counts))
    masses = rng.gamma(people, counts / people.clip(min=1e-300), (count, len(counts)))
    shares = masses / masses.sum(1, keepdims=True)
    frozen = frozen_estimates(blocks, model)
    return Fit(
        replace(joined([x.points for x in blocks], count), shares=shares, copula=copulas),
        centre,
        "samples",
        diagnostics={", ".join(block.objective.names): block.figures for block in blocks},
        problems=found,
        shrunk=replace(centre, parameters=joined([x[None] for x in frozen]).parameters),
        fitted_to=data.digest,
    )


def modes(records: Records, progress: bool | None) -> tuple[list[Objective], list[Normal]]:
    """Each block that has parameters, and the normal at its mode."""
    parts = [x for x in objectives(records, records.model.stated) if x.coordinates.sizes]
    tasks = [partial(find_normal, objective) for objective in parts]
    return parts, side_by_side(tasks, "Finding modes", progress, threads=records.model.compiled)


def fit(
    model: Model,
    data: Trajectories,
    filled: Values,
    sampling: Sampling,
    imputing: Imputing,
    rng: np.random.Generator,
    progress: bool | None,
) -> Fit:
    """p(θ | data) = Π p(θ_block | data), exactly if no cell is missing.

    The priors are independent between blocks and the likelihood is a product over equations
    (Spiegelhalter and Lauritzen 1990). Missing cells tie the blocks through their imputations,
    which begin at `filled`.
    """
    check_records(model, data)
    gapped = Records.of(model, data).gapped
    filled = {node: x for node, x in filled.items() if node in gapped}
    parts, normals = modes(Records.of(model, data, filled), progress)
    peaks, completed = [normal.mean[None] for normal in normals], None
    join = partial(as_draws, model, parts)
    if gapped and parts:
        sampler = imputing(join(peaks), data, rng, filled)
        parts, normals, copula = settle(parts, normals, join, sampler, rng)
        join, completed = partial(join, copula=copula), sampler.records.draw(0)
        shared = sampling.draws * (sampling.method != "nuts")  # Its chains impute for themselves.
        peaks = augment(parts, normals, join, sampler, shared, rng, progress)
    starts, count = list(zip(parts, normals, peaks, strict=True)), sampling.draws
    chains, failed = 1, list[int]()
    if sampling.method == "nuts":
        chains, length = sampling.chains, -(-sampling.draws // sampling.chains)
        impute = (lambda draws: imputing(draws, data, rng, completed.values)) if completed else None
        imputation = (join, impute) if impute else None
        runs = nuts(
            parts,
            normals,
            (chains, length),
            sampling.warmup,
            rng,
            progress=progress,
            imputation=imputation,
        )
        blocks, count = [], chains * length
        for (objective, normal, own), (points, diverged) in zip(starts, runs, strict=True):
            figures = diagnose(objective, points) | {"divergences": float(diverged.sum())}
            block = Block.of(objective, np.concatenate(points), figures)
            if any(e.mechanism.doubts() for e in objective.equations):  # It will be inverted.
                block = replace(block, covariance=total_covariance(normal, own))
            blocks.append(replace(block, normal=normal))
        failed = np.flatnonzero(np.any([diverged for _, diverged in runs], 0)).tolist()
    else:
        # With a stream of its own, the care leaves the other draws as they would be without it.
        streams = {data.schema.action: rng.spawn(1)[0]}
        blocks = [
            approximate(part, normal, own, sampling, streams.get(part.equations[0].node, rng))
            for part, normal, own in track(starts, "Sampling", progress)
        ]
    for block in blocks:
        _require_finite(block)
    blocks = held_to_records(blocks, model)
    found = finish(model, blocks, data, count, imputing, rng, completed)
    return replace(found, method=sampling.method, chains=chains, diverged=failed)
