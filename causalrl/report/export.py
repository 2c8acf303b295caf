"""A fit as ArviZ data, for ArviZ 0.x and 1.x alike."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr
from scipy import special

from causalrl._runtime.names import apart
from causalrl.data import Trajectories, limits
from causalrl.errors import CausalRLError
from causalrl.evaluation.likelihood import Scored, likelihood_factors, log_likelihood, predictions
from causalrl.inference.fit import Fit
from causalrl.inference.latent.imputation import complete
from causalrl.model.bound import Values
from causalrl.model.equation import Equation
from causalrl.model.model import Draws
from causalrl.report.storable import storable

_SAMPLED = ("chain", "draw")


def _indexes(
    equation: Equation, parameters: Values, site: str, axis: int, levels: Mapping[str, tuple]
) -> list[str]:
    """The parents that index this axis: changing its entry k moves only their rows of level k."""
    size, rng = equation.sites[site].shape[axis], np.random.default_rng(0)
    if not (candidates := [name for name, labels in levels.items() if len(labels) == size]):
        return []
    shape = 1, 20 * size
    parents = {
        name: torch.from_numpy(
            1.0 * rng.integers(len(levels[name]), size=shape)
            if name in levels
            else rng.uniform(0.5, 1, shape) * (name not in equation.labelled)
        )
        for name in equation.parents
    }
    noise = torch.from_numpy(rng.standard_normal((*shape, equation.rule.width)))
    values = equation.replay(parameters, parents, noise)

    def behaviour(parameters: Values) -> torch.Tensor:
        density = equation.log_density(parameters, parents, values)
        return torch.cat([equation.replay(parameters, parents, noise), density]).nan_to_num()

    before, moved = behaviour(parameters), []
    for k in range(size):
        changed = parameters[site].clone()
        changed.select(axis + 1, k).mul_(0.99).add_(1e-3)
        moved.append((behaviour({**parameters, site: changed}) != before).any(0))
    entry, row = torch.stack(moved).nonzero().T
    return [name for name in candidates if len(row) and (parents[name][0, row] == entry).all()]


def _axes(centre: Draws, equation: Equation, site: str) -> dict[str, list]:
    """Name and label a site's axes: by term, or by the labelled parent that indexes each."""
    if labels := equation.scoped(equation.mechanism.labels()).get(site):
        return {apart(f"{site}_term", centre.parameters): list(labels)}
    columns = {
        p: centre.model.schema.columns.get(equation.parents[p].node) for p in equation.labelled
    }
    levels = {p: column.levels for p, column in sorted(columns.items()) if column and column.levels}
    axes: dict[str, list] = {}
    for k, size in enumerate(equation.sites[site].shape):
        found = _indexes(equation, centre.parameters, site, k, levels)
        if len(found) == 1 and found[0] not in ("chain", "draw", *axes, *centre.parameters):
            axes[found[0]] = list(levels[found[0]])
        else:
            axes[apart(f"{site}_dim_{k}", centre.parameters)] = list(range(size))
    return axes


def _sampled(values: np.ndarray, chains: int, axes: Mapping[str, Any]) -> xr.DataArray:
    values = values.reshape(chains, -1, *values.shape[1:])
    coordinates = {"chain": np.arange(chains), "draw": np.arange(values.shape[1]), **axes}
    for name, labels in axes.items():
        if isinstance(labels, list) and len({isinstance(x, str) for x in labels}) > 1:
            coordinates[name] = np.array(labels, object)  # Or NumPy would make 1 and "1" alike.
    return xr.DataArray(values, coordinates, list(coordinates))


def _beside(name: str, names: Iterable[str]) -> str:
    """A variable keeps its name and an axis gives way, but for the two that ArviZ insists on."""
    return apart(name, {*_SAMPLED, *names}) if name in _SAMPLED else name


def parameter_draws(fit: Fit) -> xr.Dataset:
    model = fit.draws.model
    return xr.Dataset(
        {
            _beside(site, model.sites): _sampled(
                fit.draws.parameters[site].numpy().copy(),
                fit.chains,
                _axes(fit.centre, equation, site),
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


def _check_size(cells: int) -> None:
    if cells > limits.CELLS:
        raise CausalRLError(
            "That is too much to hold for every draw. Pass fewer people, with data=data.take(...)."
        )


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
        return inference_data(storable(groups))
    nodes = [*draws.model.states, *draws.model.outcomes]
    names = {node: _beside(node, nodes) for node in nodes}
    grid = {apart("id", nodes): np.array(data.ids), apart("step", nodes): np.arange(data.steps)}
    groups["observed_data"] = xr.Dataset(
        {names[n]: (list(grid), np.array(data.values[n])) for n in nodes}, grid
    )
    _check_size(len(draws) * len(data) * (data.steps * len(nodes) if predictive else likelihood))
    if likelihood:
        by_person = _sampled(log_likelihood(draws, data), fit.chains, {"id": np.array(data.ids)})
        groups["log_likelihood"] = xr.Dataset({"person": by_person})
    if predictive:
        rng = np.random.default_rng(seed)
        drawn = predictions(draws, complete(draws, data, rng), rng)
        groups["posterior_predictive"] = xr.Dataset(
            {names[n]: _sampled(x, fit.chains, grid) for n, x in drawn.items()}
        )
    return inference_data(storable(groups))


def leave_one_out(fit: Fit, data: Trajectories, cells: Scored) -> tuple[np.ndarray, np.ndarray]:
    """Each person's log density under a fit without them, and whether ArviZ finds it unreliable.

    The draws rest on the equations' likelihood L alone, so leaving a person out weights them by
    1 / L (Vehtari, Gelman and Gabry 2017). With the copula's factor c, the density is then

        E[L c / L] / E[1 / L] = E[c] / E[1 / L].
    """
    _check_size(len(fit.draws) * len(data))
    separate, copula = likelihood_factors(fit.draws, data, cells)
    # A likelihood that no draw changes, as with nothing to score, is exact and has no tail to fit.
    scores, unreliable = separate[0].copy(), np.zeros(len(data), bool)
    if (varies := (separate != scores).any(0)).any():
        scores[varies], unreliable[varies] = _smoothed(separate[:, varies], fit.chains)
    return scores + special.logsumexp(copula, 0, 1 / len(copula)), unreliable


def _smoothed(densities: np.ndarray, chains: int) -> tuple[np.ndarray, np.ndarray]:
    import arviz

    people = {"id": np.arange(densities.shape[1])}
    by_person = xr.Dataset({"person": _sampled(densities, chains, people)})
    # ArviZ wants a posterior, but given `reff` it only counts the draws.
    exported = inference_data({"posterior": by_person, "log_likelihood": by_person})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Estimated shape parameter")  # The caller counts them.
        found = arviz.loo(exported, pointwise=True, reff=1.0)
    scores = np.asarray(found.elpd_i if hasattr(found, "elpd_i") else found.loo_i)
    return scores, np.asarray(found.pareto_k) > found.good_k
