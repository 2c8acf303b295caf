"""How well a fit went: the figures of its chains, and what any figure means in words."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin

from causalrl.inference.objective import Objective


def diagnose(objective: Objective, points: np.ndarray) -> dict[str, float]:
    """The parameters' worst split R-hat and effective sample size, from (chain, draw, ...)."""
    parameters = objective.coordinates.parameters(torch.from_numpy(points)).values()
    draws = torch.cat([x.reshape(*points.shape[:2], -1) for x in parameters], -1)
    fixed = (draws == draws[0, 0]).all(0).all(0)  # Such as the zeros of a Cholesky factor.
    draws = draws if fixed.all() else draws[..., ~fixed]
    return {
        "r_hat": float(split_gelman_rubin(draws).nan_to_num(np.inf, np.inf).max()),
        # Antithetic chains can give a negative estimate, which means better than independent.
        "ess": float(effective_sample_size(draws).abs().nan_to_num(0).min()),
    }


def problems(name: str, figures: Mapping[str, float], draws: int) -> list[str]:
    found = []
    if not figures.get("converged", True):
        found.append(
            f"No posterior mode was found for {name}, so its draws are unreliable. Tighten its "
            "priors, remove parameters that the data cannot tell apart, or fit with method='nuts'."
        )
    elif figures.get("mismatch", 0) > 1.5:
        found.append(
            f"The posterior of {name} is far from normal, so intervals that rest on it may be "
            "off. Fit with method='nuts'."
        )
    if figures.get("r_hat", 1) > 1.05:
        found.append(
            f"The chains for {name} disagree (R-hat {figures['r_hat']:.2f}). Raise draws and "
            "warmup; if that fails, look for parameters that the data cannot tell apart."
        )
    elif figures.get("ess", np.inf) < 100:
        found.append(
            f"The {draws} draws for {name} are worth only {figures['ess']:.0f} independent ones. "
            "Raise draws."
        )
    if figures.get("divergences", 0):
        found.append(
            f"NUTS diverged {figures['divergences']:.0f} times for {name}, so it may have missed "
            "part of the posterior. Write hierarchical parameters as a scale times a standard "
            "normal, or tighten the priors."
        )
    if figures.get("distance", 0) > 2.5:
        found.append(
            f"The draws for {name} are centred {figures['distance']:.1f} posterior SDs from the "
            "mode, on average. Run the guide or the sampler for longer, and on these same data."
        )
    return found
