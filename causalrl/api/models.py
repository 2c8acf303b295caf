"""Comparing fitted models, and loading saved ones."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np
import pandas as pd

from causalrl._runtime.parallel import one_thread
from causalrl.api.policies import saveable
from causalrl.api.posterior import Posterior, accept, fit_of
from causalrl.api.scm import SCM, specification
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, listing, warn
from causalrl.evaluation.likelihood import measures, scored
from causalrl.policies.protocol import Policy
from causalrl.report.export import leave_one_out
from causalrl.storage import archive
from causalrl.storage.models import fit_from_dict
from causalrl.storage.policies import policy_from_dict


@one_thread()
def load(path: str | os.PathLike[str], *, model: SCM | None = None) -> Policy | Posterior:
    """Open a saved policy or posterior. No code is run from the file.

    If it was fitted with mechanisms of your own, pass that `model`; another one is refused.
    """
    spec, saved = None if model is None else specification(model), archive.read(path)
    if saved["kind"] == "policy":
        return saveable(policy_from_dict(saved, spec))
    return Posterior(fit_from_dict(saved, spec))


def _check_ranking(differences: Mapping[str, np.ndarray], doubtful: np.ndarray) -> None:
    """Refuse a clear lead that the people with reliable scores do not bear out."""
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
    fits = {name: accept(posterior, data) for name, posterior in posteriors.items()}
    models = [(fit.centre.model, conformed) for fit, conformed in fits.values()]
    for model, _ in models:
        differing = measures(models[0][0]).items() ^ measures(model).items()
        if odd := sorted({node for node, _ in differing}):
            raise CausalRLError(
                f"The models treat {listing(odd)} differently (continuous in one, and discrete, "
                "deterministic or absent in another), so their likelihoods cannot be compared."
            )
    each = [scored(*pair) for pair in models]
    cells = {node: np.all([one[node] for one in each], 0) for node in each[0]}
    scores, unreliable = {}, {}
    doubtful = np.zeros(len(data), bool)
    for name, (fit, conformed) in fits.items():
        with one_thread():
            scores[name], failed = leave_one_out(fit, conformed, cells)
        scores[name] = scores[name] * conformed.mass
        unreliable[name] = int(failed.sum())
        doubtful |= failed
    best = max(scores.values(), key=np.sum)
    if max(unreliable.values()) > 0.05 * len(data):
        _check_ranking({name: x - best for name, x in scores.items()}, doubtful)
    rows = {
        name: (x.sum(), (x - best).sum(), (x - best).std() * np.sqrt(len(x)), unreliable[name])
        for name, x in scores.items()
    }
    table = pd.DataFrame(
        rows.values(), pd.Index(rows, name="model"), ["elpd", "difference", "error", "unreliable"]
    )
    return table.sort_values("elpd", ascending=False)
