"""Fitting a model: choosing its forms, and then drawing its parameters, block by block."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from causalrl._runtime.progress import track
from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import ledger
from causalrl._runtime.torch_state import one_thread
from causalrl.constants.work import IMPUTATION_SWEEPS, KNOWN_MODEL_DRAWS
from causalrl.data import Schema, Trajectories
from causalrl.errors import ModelError, listing, warn
from causalrl.inference.augmentation import Modes
from causalrl.inference.copula.estimation import fit_copula
from causalrl.inference.diagnostics import problems
from causalrl.inference.draws import as_draws, parameters_at
from causalrl.inference.effects.blocks import Block
from causalrl.inference.effects.frozen import frozen_estimates
from causalrl.inference.effects.pipeline import hold_to_records
from causalrl.inference.latent.imputation import Smoother
from causalrl.inference.latent.noise import draw_rows
from causalrl.inference.mcmc import nuts
from causalrl.inference.options import Sampling
from causalrl.inference.sampling import approximate
from causalrl.mechanisms.binding import bind, bind_roughly, needs_filling
from causalrl.mechanisms.tracing import refuse_untrained
from causalrl.mechanisms.vectors import in_scalars
from causalrl.model.admissible import check_deterministic, check_records
from causalrl.model.bound import Values
from causalrl.model.model import Draws, Model
from causalrl.model.records import Records, cells_of
from causalrl.model.specification import Specification


@dataclass(frozen=True)
class Fit:
    """Posterior draws, their mean, and what the diagnostics found."""

    draws: Draws
    posterior_mean: Draws
    """One draw: the posterior mean, taken on the unconstrained scale."""
    method: str
    chains: int = 1
    diagnostics: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Each block's figures, by the names of its equations."""
    problems: Sequence[str] = ()
    """The warnings that the fit gave."""
    diverged: Sequence[int] = ()
    """The draws at which NUTS diverged."""
    seed: int | None = None
    shrunk: Draws | None = None
    fitted_to: str | None = None
    """The digest of the data, whose behaviour policy the action's equation describes."""
    shortcuts: Sequence[str] = ()
    spec: Specification | None = None
    """What `fit` chose the model from. A saved file does not hold it."""

    @cached_property
    def audited(self) -> Draws:
        """The draws that an audit uses. A single one is repeated."""
        if len(self.draws) > 1:
            return self.draws
        return self.draws.take(np.zeros(KNOWN_MODEL_DRAWS, int))

    def with_schema(self, schema: Schema) -> Fit:
        """The fit under a schema that differs from its own only by `Schema.with_doses`."""
        if schema is self.draws.model.schema:
            return self
        model = replace(self.draws.model, schema=schema)
        return replace(
            self,
            draws=replace(self.draws, model=model),
            posterior_mean=replace(self.posterior_mean, model=model),
            shrunk=self.shrunk and replace(self.shrunk, model=model),
        )

    @property
    def frozen(self) -> Draws:
        """What a policy keeps: the mean, under any `shrinkage` that the mechanisms ask for."""
        return self.shrunk or self.posterior_mean


def choose(
    spec: Specification, data: Trajectories, progress: bool | None = False
) -> tuple[Model, Values]:
    """The model for these data, and the filled columns that it was chosen on: (1, person, step).

    Rows are often complete for a reason that shows later in the record, and among them a plain law
    looks bent. So a rough model fills the gaps first, and the forms are chosen on the filled table.
    """
    spec = in_scalars(spec, data.schema)
    filled = {}
    if needs_filling(spec, data):
        rough = bind_roughly(spec, data)
        check_records(rough, data)
        modes = Modes(Records.of(rough, data))
        rng = np.random.default_rng(0)  # So that a form depends on the data alone.
        modes.settle(rng)
        draw = modes.draws()
        records = modes.sampler.sweep(1)
        filled = {node: records.values[node] for node in (*records.gapped, *rough.outcomes)}
        # The sampler leaves alone the outcomes that nothing reads.
        for node in rough.outcomes:
            for equation in rough.equations_of(node):
                blank = filled[node][0].isnan().numpy() & records.governed(node, equation.name)
                filled[node][:, blank] = draw_rows(draw, records, equation, cells_of(blank), rng)
    return bind(spec, data, filled, progress), filled


def finish(
    modes: Modes, blocks: list[Block], networks: Values, count: int, rng: np.random.Generator
) -> Fit:
    """Join the draws of the blocks and the `networks`, add the groups' shares and the copula, and
    warn of any trouble."""
    model = modes.model
    data = modes.data
    troubles: list[str] = []
    for block in blocks:
        # A default behaviour policy is a by-product. Its own audit says how its fit went.
        if any(e.declared or not model.nodes[e.node].is_action for e in block.objective.equations):
            troubles += problems(listing(block.objective.names), block.figures, count)
    if modes.sampled:
        blocks[-1].figures["sampled people"] = modes.sampled
    site = data.schema.cluster
    blind = [
        e.name
        for e in model.stated
        if e.node in model.states + model.outcomes and e.sites and site not in e.parents
    ]
    if site and blind:
        troubles.append(
            f"The mechanisms of {listing(blind)} do not read the site {site!r}, so intervals leave "
            "out how sites differ in them. Draw the edges, and give each site a pooled effect."
        )
    for trouble in troubles:
        warn(trouble)

    sizes = data.group_sizes
    estimates = parameters_at(blocks, [block.estimate for block in blocks])
    posterior_mean = as_draws(model, {**estimates, **modes.network_estimates})
    posterior_mean = replace(posterior_mean, shares=sizes[None] / sizes.sum())
    check_deterministic(posterior_mean, data)
    copula = posterior_mean.copula
    if len(model.states) > 1:
        completed = modes.completed or Smoother(posterior_mean, data, rng).sweep(IMPUTATION_SWEEPS)
        copula = fit_copula(posterior_mean, completed, rng, count)
        posterior_mean = replace(posterior_mean, copula=copula.take(slice(1)))
    # The Bayesian bootstrap (Rubin 1981), under which a group that nobody is in has no share.
    people = np.bincount(data.world, data.evidence(data.schema.sensitive), len(sizes))
    weights = rng.gamma(people, sizes / people.clip(1e-300), (count, len(sizes)))
    draws = Draws(
        model,
        {**parameters_at(blocks, [block.points for block in blocks]), **networks},
        weights / weights.sum(1, keepdims=True),
        copula.take(slice(1, None)),
    )
    return Fit(
        draws,
        posterior_mean,
        "samples",
        diagnostics={", ".join(block.objective.names): block.figures for block in blocks},
        problems=troubles,
        diverged=sorted({draw for block in blocks for draw in block.diverged}),
        shrunk=as_draws(
            model, parameters_at(blocks, frozen_estimates(blocks, model)), posterior_mean
        ),
        fitted_to=data.digest,
    )


def _require_finite(block: Block) -> None:
    """Refuse a block whose draws or covariance are not finite."""
    drawn = block.objective.coordinates.parameters(block.points)
    sites = [site for site, values in drawn.items() if not values.isfinite().all()]
    if sites or not np.isfinite(block.covariance).all():
        raise ModelError(
            f"The fit of {listing(block.objective.names)} gave draws of {listing(sites or drawn)} "
            "that are not finite. Tighten those priors, remove parameters that the data cannot "
            "tell apart, or fit with method='nuts'."
        )


def fit(spec: Specification, sampling: Sampling, data: Trajectories) -> Fit:
    """Choose the mechanisms' forms, and draw from the posterior of their parameters."""
    with one_thread(), ledger(sampling.effort) as taken:
        model, filled = choose(spec, data, sampling.progress)
    fitted = fit_parameters(model, sampling, data, filled)
    return replace(fitted, spec=spec, shortcuts=list(dict.fromkeys([*taken, *fitted.shortcuts])))


def fit_parameters(
    model: Model, sampling: Sampling, data: Trajectories, filled: Values | None = None
) -> Fit:
    """Draw from the posterior of a model's parameters, starting from any `filled` columns.

    The priors are independent between blocks and the likelihood is a product over equations, so
    p(θ | data) = Π p(θ_block | data) if no cell is missing (Spiegelhalter and Lauritzen 1990).
    Missing cells tie the blocks through their imputations.
    """
    rng = stream(sampling.seed, Stream.FIT)
    with one_thread(), ledger(sampling.effort) as shortcuts:
        refuse_untrained(model.equations)
        check_records(model, data)
        gapped = Records.of(model, data).gapped
        filled = {node: values for node, values in (filled or {}).items() if node in gapped}
        modes = Modes(Records.of(model, data, filled), sampling.progress)
        if gapped and modes.normals:
            modes.settle(rng, filled)
        modes.correct(rng)
        if gapped and modes.normals:
            modes.augment(sampling)
        if sampling.method == "nuts":
            blocks = nuts(modes.normals, sampling, rng, modes.impute if modes.completed else None)
        else:
            # The behaviour policy has its own stream, so that it leaves the other draws alone.
            streams = {data.schema.action: rng.spawn(1)[0]}
            blocks = [
                approximate(normal, sampling, streams.get(normal.objective.node, rng))
                for normal in track(modes.normals, "Sampling", sampling.progress)
            ]
        for block in blocks:
            _require_finite(block)
        hold_to_records(blocks, model)
        return replace(
            finish(modes, blocks, modes.network_draws(sampling, rng), sampling.draws, rng),
            method=sampling.method,
            chains=sampling.chains,
            seed=sampling.seed,
            shortcuts=shortcuts,
        )
