"""Comparing fitted models, and loading saved ones."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np
import pandas as pd

from causalrl._runtime.torch_state import one_thread
from causalrl.api.policies import policy_from_dict
from causalrl.api.posterior import Posterior, accept, fit_of
from causalrl.api.scm import SCM, specification
from causalrl.constants.checks import MAX_UNRELIABLE_LOO_SHARE
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, listing, warn
from causalrl.evaluation.likelihood import measures, scored
from causalrl.policies.protocol import Policy
from causalrl.report.export import leave_one_out
from causalrl.storage import archive
from causalrl.storage.models import fit_from_dict


@one_thread()
def load(path: str | os.PathLike[str], *, model: SCM | None = None) -> Policy | Posterior:
    """Open a saved policy or posterior. No code is run from the file.

    If it was fitted with mechanisms of your own, pass that `model`; another one is refused.
    """
    spec = None if model is None else specification(model)
    saved = archive.read(path)
    if saved["kind"] == "policy":
        return policy_from_dict(saved, spec)
    return Posterior(fit_from_dict(saved, spec))


def _check_ranking(differences: Mapping[str, np.ndarray], doubtful: np.ndarray) -> None:
    """Refuse a clear lead that the people with reliable scores do not bear out.

    `differences` are each model's scores less the best one's, and all arrays are (person,).
    """
    for name, each in differences.items():
        clear = each.sum() < -2 * each.std() * np.sqrt(len(each))
        if clear and each[~doubtful].sum() >= 0:
            raise CausalRLError(
                f"{name!r} trails only by the {doubtful.sum():,} people for whom leave-one-out is "
                "unreliable. Fit the models with more draws."
            )
    warn(
        f"Leave-one-out is unreliable for {doubtful.sum():,} people, on whom no clear lead rests. "
        "More draws would make their scores more precise."
    )


def compare_models(posteriors: Mapping[str, Posterior], data: Trajectories) -> pd.DataFrame:
    """Rank models fitted to `data` by how well they predict a person who was left out.

    `elpd` is the expected log density, by Pareto-smoothed importance sampling, of the cells that
    every model can score. `difference` is from the best model, with its standard error.
    `unreliable` counts the people for whom the approximation fails, by ArviZ's limit for the number
    of draws. Models that predict alike can still differ in their counterfactuals.
    """
    if not isinstance(posteriors, Mapping) or not posteriors:
        raise CausalRLError("Give compare_models a dict from names to posteriors.")
    for name, posterior in posteriors.items():
        if fit_of(posterior, repr(name)).method in ("given", "prior") or len(posterior) < 50:
            raise CausalRLError(f"{name!r} must be fitted to the data, with at least 50 draws.")
    fits = [accept(posterior, data) for posterior in posteriors.values()]
    first, *others = (measures(fit.posterior_mean.model).items() for fit, _ in fits)
    for other in others:
        odd = sorted({node for node, _ in first ^ other})
        if odd:
            raise CausalRLError(
                f"The models treat {listing(odd)} differently (continuous in one, and discrete, "
                "deterministic or absent in another), so their likelihoods cannot be compared."
            )
    masks = [scored(fit.posterior_mean.model, conformed) for fit, conformed in fits]
    cells = {node: np.all([mask[node] for mask in masks], 0) for node in masks[0]}
    with one_thread():
        results = [leave_one_out(fit, conformed, cells) for fit, conformed in fits]
    scores, unreliable = map(np.array, zip(*results, strict=True))  # (model, person)
    scores *= [conformed.mass for _, conformed in fits]
    differences = scores - max(scores, key=np.sum)
    if unreliable.mean(1).max() > MAX_UNRELIABLE_LOO_SHARE:
        _check_ranking(dict(zip(posteriors, differences, strict=True)), unreliable.max(0))
    columns = {
        "elpd": scores.sum(1),
        "difference": differences.sum(1),
        "error": differences.std(1) * np.sqrt(len(data)),
        "unreliable": unreliable.sum(1),
    }
    table = pd.DataFrame(columns, pd.Index(posteriors, name="model"))
    return table.sort_values("elpd", ascending=False)
