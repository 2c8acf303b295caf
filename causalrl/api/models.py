"""Comparing fitted models, and loading saved ones."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping

import numpy as np
import pandas as pd

from causalrl import archive
from causalrl.api.posterior import Posterior, require
from causalrl.api.scm import SCM
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError, listing, warn
from causalrl.inference.fit import Fit
from causalrl.inference.storage import centre_from_dict, draws_from_dict
from causalrl.policies.base import Policy
from causalrl.policies.storage import policy_from_dict


def load(path: str | os.PathLike[str], *, model: SCM | None = None) -> Policy | Posterior:
    """Open a saved policy or posterior. No code is run from the file.

    If it was fitted with mechanisms of your own, pass that `model`; another one is refused.
    """
    if model is not None:
        require(model, SCM, "model", "Pass the SCM that was fitted.")
    saved, spec = archive.read(path), None if model is None else model._spec
    if saved["kind"] == "policy":
        return policy_from_dict(saved, spec)
    centre = centre_from_dict(saved["centre"], spec)
    draws, frozen = (draws_from_dict(centre.model, saved[key]) for key in ("draws", "frozen"))
    return Posterior(Fit(draws, centre, shrunk=frozen, **saved["fit"]))


def _measures(posterior: Posterior) -> dict[str, tuple]:
    """How each node's likelihood is measured: as a density, a mass, a mixture, or not at all."""
    model = posterior._fit.draws.model
    nodes = (
        *model.states,
        *model.outcomes,
        *(n for n in model.baseline if n not in model.graph.latent),
    )
    rules = {node: model.equations[node].rule for node in nodes}
    return {
        node: (rule.exact, rule.exact and (rule.width, rule.ordered))
        for node, rule in rules.items()
    }


def compare_models(posteriors: Mapping[str, Posterior], data: Trajectories) -> pd.DataFrame:
    """Rank models fitted to `data` by how well they predict a person who was left out.

    `elpd` is the expected log density, by Pareto-smoothed importance sampling. `difference` is
    from the best model, with its standard error. `unreliable` counts the people for whom the
    approximation fails. Models that predict alike can still differ in their counterfactuals.
    """
    import arviz

    if not isinstance(posteriors, Mapping) or not posteriors:
        raise CausalRLError("Give compare_models a dict from names to posteriors.")
    for name, posterior in posteriors.items():
        require(posterior, Posterior, repr(name), "Get one from scm.fit(data).")
        if posterior._fit.method in ("given", "prior") or len(posterior) < 50:
            raise CausalRLError(f"{name!r} must be fitted to the data, with at least 50 draws.")
    scores, unreliable, first = {}, {}, _measures(next(iter(posteriors.values())))
    for name, posterior in posteriors.items():
        if odd := sorted({node for node, _ in first.items() ^ _measures(posterior).items()}):
            raise CausalRLError(
                f"The models treat {listing(odd)} differently (continuous in one, and discrete, "
                "deterministic or absent in another), so their likelihoods cannot be compared."
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Estimated shape parameter")  # Counted below.
            found = arviz.loo(
                posterior.to_arviz(log_likelihood=True, data=data), pointwise=True, reff=1.0
            )
        scores[name] = np.asarray(found.elpd_i if hasattr(found, "elpd_i") else found.loo_i)
        unreliable[name] = int((np.asarray(found.pareto_k) > 0.7).sum())
        if unreliable[name] > 0.05 * len(data):
            warn(
                f"Leave-one-out is unreliable for {unreliable[name]} people under {name!r}. "
                "Fit it with more draws."
            )
    best = max(scores.values(), key=np.sum)
    rows = {
        name: (x.sum(), (x - best).sum(), (x - best).std() * np.sqrt(len(x)), unreliable[name])
        for name, x in scores.items()
    }
    table = pd.DataFrame(
        rows.values(), pd.Index(rows, name="model"), ["elpd", "difference", "error", "unreliable"]
    )
    return table.sort_values("elpd", ascending=False)
