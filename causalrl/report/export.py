"""A fit as ArviZ data, for ArviZ 0.x and 1.x alike."""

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
from causalrl.inference.latent.noise import fresh_noise
from causalrl.model.bound import Values
from causalrl.model.equation import Equation
from causalrl.model.model import Draws
from causalrl.report.storable import storable

_SAMPLED = ("chain", "draw")
"""The two axes whose names ArviZ insists on."""


def _indexing(
    equation: Equation, parameters: Values, site: str, axis: int, levels: Mapping[str, tuple]
) -> list[str]:
    """The parents that index an axis of a site, found by trying the mechanism on random rows.

    A parent indexes the axis if a change to its entry k moves only the rows with the level k.
    `levels` has the labels of each labelled parent.
    """
    size = equation.sites[site].shape[axis]
    candidates = [name for name, labels in levels.items() if len(labels) == size]
    if not candidates:
        return []
    rng = np.random.default_rng(0)
    shape = 1, 20 * size
    parents = {
        name: torch.from_numpy(
            1.0 * rng.integers(len(levels[name]), size=shape)
            if name in levels
            else rng.uniform(0.5, 1, shape) * (name not in equation.labelled)
        )
        for name in equation.parents
    }
    noise = fresh_noise(equation, shape, rng)
    values = equation.replay(parameters, parents, noise)

    def behaviour(parameters: Values) -> torch.Tensor:
        density = equation.log_density(parameters, parents, values)
        return torch.cat([equation.replay(parameters, parents, noise), density]).nan_to_num()

    before = behaviour(parameters)
    moved = []
    for k in range(size):
        changed = parameters[site].clone()
        changed.select(axis + 1, k).mul_(0.99).add_(1e-3)
        moved.append((behaviour({**parameters, site: changed}) != before).any(0))
    entry, row = torch.stack(moved).nonzero().T
    return [name for name in candidates if len(row) and (parents[name][0, row] == entry).all()]


def _axes(mean: Draws, equation: Equation, site: str) -> dict[str, Any]:
    """Name and label a site's axes: by term, or by the labelled parent that indexes each."""
    terms = equation.scoped(equation.mechanism.labels()).get(site)
    if terms:
        return {apart(f"{site}_term", mean.parameters): list(terms)}
    levels = {}
    for name in equation.labelled:
        column = mean.model.schema.columns.get(equation.parents[name].node)
        if column and column.levels:
            levels[name] = column.levels
    axes: dict[str, Any] = {}
    for k, size in enumerate(equation.sites[site].shape):
        match _indexing(equation, mean.parameters, site, k, levels):
            case [name] if name not in (*_SAMPLED, *axes, *mean.parameters):
                # Given labels of mixed types, NumPy would make 1 and "1" alike.
                mixed = len({isinstance(label, str) for label in levels[name]}) > 1
                axes[name] = np.array(levels[name], object if mixed else None)
            case _:
                axes[apart(f"{site}_dim_{k}", mean.parameters)] = range(size)
    return axes


def _sampled(fit: Fit, values: np.ndarray, axes: Mapping[str, Any]) -> xr.DataArray:
    """From (draw, *axes) to (chain, draw, *axes), with labels."""
    values = values.reshape(fit.chains, -1, *values.shape[1:])
    return xr.DataArray(
        values, {"chain": range(fit.chains), "draw": range(values.shape[1]), **axes}
    )


def _variable(name: str, names: Iterable[str]) -> str:
    """A variable's name. It keeps its own and an axis gives way, but for the `_SAMPLED`."""
    return apart(name, {*_SAMPLED, *names}) if name in _SAMPLED else name


def _inference_data(groups: Mapping[str, Mapping[str, Any]]) -> Any:
    """The groups of variables, in the container that the installed ArviZ uses."""
    import arviz

    datasets: Any = dict(storable(groups))
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xr.DataTree.from_dict(datasets)


def _check_size(cells: int) -> None:
    if cells > limits.CELLS:
        raise CausalRLError(
            "That is too much to hold for every draw. Pass fewer people, with data=data.take(...)."
        )


def to_arviz(
    fit: Fit, data: Trajectories | None, *, likelihood: bool, predictive: bool, seed: int
) -> Any:
    """The draws and the records and, if asked, each person's log likelihood and predictions."""
    draws = fit.draws
    model = draws.model
    groups = {}
    source = "prior" if fit.method == "prior" else "posterior"
    groups[source] = {
        _variable(site, model.sites): _sampled(
            fit, draws.parameters[site].numpy().copy(), _axes(fit.posterior_mean, equation, site)
        )
        for equation in model.equations.values()
        for site in equation.sites
    }
    if fit.method == "nuts":
        diverging = np.isin(range(len(draws)), fit.diverged)
        groups["sample_stats"] = {"diverging": _sampled(fit, diverging, {})}
    if data is None:
        if likelihood or predictive:
            raise CausalRLError("This posterior holds no records. Pass them with data=.")
        return _inference_data(groups)
    nodes = [*model.states, *model.outcomes]
    ids = np.array(data.ids)
    grid = {apart("id", nodes): ids, apart("step", nodes): range(data.steps)}
    groups["observed_data"] = {
        _variable(node, nodes): xr.DataArray(data.values[node].copy(), grid) for node in nodes
    }
    _check_size(len(draws) * len(data) * (data.steps * len(nodes) if predictive else likelihood))
    if likelihood:
        by_person = _sampled(fit, log_likelihood(draws, data), {"id": ids})
        groups["log_likelihood"] = {"person": by_person}
    if predictive:
        rng = np.random.default_rng(seed)
        groups[f"{source}_predictive"] = {
            _variable(node, nodes): _sampled(fit, drawn, grid)
            for node, drawn in predictions(draws, complete(draws, data, rng), rng).items()
        }
    return _inference_data(groups)


def leave_one_out(fit: Fit, data: Trajectories, cells: Scored) -> tuple[np.ndarray, np.ndarray]:
    """Each person's log density under a fit without them, and whether ArviZ finds it unreliable.

    The draws rest on the equations' likelihood L alone, so leaving a person out weights them by
    1 / L (Vehtari, Gelman and Gabry 2017). With the copula's factor c, the density is then

        E[L c / L] / E[1 / L] = E[c] / E[1 / L].
    """
    _check_size(len(fit.draws) * len(data))
    separate, copula = likelihood_factors(fit.draws, data, cells)
    scores = separate[0].copy()
    unreliable = np.zeros(len(data), bool)
    # A likelihood that no draw changes, as with nothing to score, is exact and has no tail to fit.
    varies = (separate != scores).any(0)
    if varies.any():
        import arviz

        by_person = {"person": _sampled(fit, separate[:, varies], {"id": range(varies.sum())})}
        # ArviZ wants a posterior, but given `reff` it only counts the draws.
        exported = _inference_data({"posterior": by_person, "log_likelihood": by_person})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Estimated shape parameter")  # The caller counts.
            loo = arviz.loo(exported, pointwise=True, reff=1.0)
        scores[varies] = loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i
        unreliable[varies] = loo.pareto_k > loo.good_k
    return scores + special.logsumexp(copula, 0, 1 / len(copula)), unreliable
