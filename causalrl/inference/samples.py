"""A fit from draws that the user's own guide or sampler made."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalrl.data import Trajectories
from causalrl.errors import ModelError, listing
from causalrl.inference.augmentation import Imputing
from causalrl.inference.effects.blocks import Block
from causalrl.inference.fit import Fit, finish
from causalrl.inference.laplace import find_normal
from causalrl.inference.latent.quadrature import objectives
from causalrl.inference.objective import Objective
from causalrl.inference.sampling import Sampling, approximate
from causalrl.model.admissible import check_records
from causalrl.model.equation import Site
from causalrl.model.model import Model
from causalrl.model.records import Records


def _read(name: str, site: Site, given: Any) -> Tensor:
    values = torch.as_tensor(given.detach() if isinstance(given, Tensor) else np.array(given))
    # Predictive puts an axis of length one before a site for each plate that it is not in.
    shapes = [[size for size in shape if size != 1] for shape in (values.shape[1:], site.shape)]
    if not values.ndim or shapes[0] != shapes[1]:
        raise ModelError(
            f"The draws of {name!r} must have the shape {('draws', *site.shape)}, not "
            f"{tuple(values.shape)}. Put draws on the first axis, with all chains together."
        )
    values = values.double().reshape(len(values), *site.shape)
    if not (values.isfinite().all() and site.support.check(values).all()):
        raise ModelError(
            f"Some draws of {name!r} are not finite, or lie outside {site.support}. Give them on "
            "the scale of the prior, from a fit that converged."
        )
    return values


def _distance(objective: Objective, centre: np.ndarray) -> dict[str, float]:
    """√(2 (log p(mode) - log p(centre)) / parameters), in SDs if the posterior is normal."""
    normal = find_normal(objective)
    loss = objective.log_posterior(normal.mean) - objective.log_posterior(centre)
    return {"distance": float(np.sqrt(2 * max(loss, 0) / len(centre)))} if normal.converged else {}


def from_samples(
    model: Model,
    samples: Mapping[str, Any],
    data: Trajectories,
    imputing: Imputing,
    rng: np.random.Generator,
) -> Fit:
    check_records(model, data)
    needed = {site for equation in model.likelihood for site in equation.sites}
    if absent := [site for site in model.sites if site in needed and site not in samples]:
        raise ModelError(
            f"The samples lack the sites {listing(absent, 30)}. Draw them from scm.model with "
            "these same data, since the default mechanisms take their form from the data."
        )
    given = {n: _read(n, site, samples[n]) for n, site in model.sites.items() if n in samples}
    counts = {len(values) for values in given.values()} or {1}
    if len(counts) > 1 or not 1 <= (count := min(counts)) <= 100_000:
        raise ModelError(
            "Every site needs the same number of draws, from 1 to 100,000, but they have "
            f"{listing(sorted(counts))}."
        )
    blocks = []
    for objective in objectives(Records.of(model, data), model.stated):
        if not objective.coordinates.sizes:
            continue
        if set(objective.coordinates.shapes) <= set(given):
            points = objective.coordinates.point(given).numpy()
            blocks.append(Block.of(objective, points, _distance(objective, points.mean(0))))
        elif set(objective.coordinates.shapes) & set(given):
            raise ModelError(
                f"The samples lack some sites of {listing(objective.names)}, which are tied to "
                "each other. Write the action's mechanism, so that scm.model holds it too."
            )
        else:  # The default care is no part of scm.model, and is independent of the rest.
            normal, sampling = find_normal(objective), Sampling("laplace", count)
            blocks.append(approximate(objective, normal, normal.mean[None], sampling, rng))
    return finish(model, blocks, data, count, imputing, rng)
