"""A fit as ArviZ data, for ArviZ 0.x and 1.x alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from causalrl.data import Trajectories, limits
from causalrl.errors import CausalRLError
from causalrl.inference.fit import Fit
from causalrl.inference.imputation import complete
from causalrl.inference.pointwise import log_likelihood, predictions
from causalrl.scm.default.mechanism import Default
from causalrl.scm.equation import Equation
from causalrl.scm.graph import PREVIOUS
from causalrl.scm.model import Model


def _axes(model: Model, equation: Equation, site: str) -> dict[str, list]:
    """Name and label a site's axes: by term, or by the one labelled parent of that length."""
    if isinstance(equation.function, Default):
        labels = equation.function.labels()[site.removeprefix(equation.name + ".")]
        return {f"{site}_term": labels}
    parents = [
        model.schema.columns.get(name.removesuffix(PREVIOUS)) for name in sorted(equation.labelled)
    ]
    shape, axes = equation.sites[site].shape, {}
    for k, size in enumerate(shape):
        fitting = [c for c in parents if c and c.levels and len(c.levels) == size]
        if (
            len(fitting) == 1
            and shape.count(size) == 1
            and fitting[0].name not in ("chain", "draw")
        ):
            axes[fitting[0].name] = list(fitting[0].levels or ())
        else:
            axes[f"{site}_dim_{k}"] = list(range(size))
    return axes


def _sampled(values: np.ndarray, chains: int, axes: Mapping[str, Any]) -> xr.DataArray:
    values = values.reshape(chains, -1, *values.shape[1:])
    coordinates = {"chain": np.arange(chains), "draw": np.arange(values.shape[1]), **axes}
    return xr.DataArray(values, coordinates, list(coordinates))


def parameter_draws(fit: Fit) -> xr.Dataset:
    model = fit.draws.model
    return xr.Dataset(
        {
            site: _sampled(
                fit.draws.parameters[site].numpy().copy(), fit.chains, _axes(model, equation, site)
            )
            for equation in model.equations.values()
            for site in equation.sites
        }
    )


def inference_data(groups: Mapping[str, Any]) -> Any:
    import arviz

    if int(arviz.__version__.split(".")[0]) < 1:
        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(dict(groups))


def to_arviz(
    fit: Fit, data: Trajectories | None, *, likelihood: bool, predictive: bool, seed: int
) -> Any:
    groups, draws = {"posterior": parameter_draws(fit)}, fit.draws
    if fit.method == "nuts":
        diverging = np.isin(np.arange(len(draws)), fit.diverged)
        groups["sample_stats"] = xr.Dataset({"diverging": _sampled(diverging, fit.chains, {})})
    if data is None:
        if likelihood or predictive:
            raise CausalRLError("This posterior holds no records. Pass them with data=.")
        return inference_data(groups)
    grid = {"id": np.array(data.ids), "step": np.arange(data.steps)}
    nodes = [*draws.model.states, *draws.model.outcomes]
    groups["observed_data"] = xr.Dataset(
        {n: (list(grid), np.array(data.values[n])) for n in nodes}, grid
    )
    if (
        len(draws) * len(data) * (data.steps * len(nodes) if predictive else likelihood)
        > limits.CELLS
    ):
        raise CausalRLError(
            "That is too much to hold for every draw. Pass fewer people, with data=data.take(...)."
        )
    if likelihood:
        by_person = _sampled(log_likelihood(draws, data), fit.chains, {"id": grid["id"]})
        groups["log_likelihood"] = xr.Dataset({"person": by_person})
    if predictive:
        rng = np.random.default_rng(seed)
        drawn = predictions(draws, complete(draws, data, rng), rng)
        groups["posterior_predictive"] = xr.Dataset(
            {n: _sampled(x, fit.chains, grid) for n, x in drawn.items()}
        )
    return inference_data(groups)
