"""What the diagnostics of a fit mean, in words."""

from __future__ import annotations

from collections.abc import Mapping

from causalrl.constants.checks import (
    MAX_NORMAL_MISMATCH,
    MAX_R_HAT,
    MAX_SAMPLES_DISTANCE,
    MIN_EFFECTIVE_DRAWS,
)


def problems(name: str, figures: Mapping[str, float], draws: int) -> list[str]:
    """A sentence for each sign of trouble among the diagnostics of a block with so many draws."""
    found = []
    if not figures.get("converged", True):
        found.append(
            f"No posterior mode was found for {name}, so its draws are unreliable. Tighten its "
            "priors, remove parameters that the data cannot tell apart, or fit with method='nuts'."
        )
    elif figures.get("mismatch", 0) > MAX_NORMAL_MISMATCH:
        found.append(
            f"The posterior of {name} is far from normal, so intervals that rest on it may be "
            "off. Fit with method='nuts'."
        )
    if figures.get("r_hat", 1) > MAX_R_HAT:
        found.append(
            f"The chains for {name} disagree (R-hat {figures['r_hat']:.2f}). Raise draws and "
            "warmup; if that fails, look for parameters that the data cannot tell apart."
        )
    elif figures.get("ess", MIN_EFFECTIVE_DRAWS) < MIN_EFFECTIVE_DRAWS:
        found.append(
            f"The {draws} draws for {name} are worth only {figures['ess']:.0f} independent ones. "
            "Raise draws."
        )
    if figures.get("divergences"):
        found.append(
            f"NUTS diverged {figures['divergences']:.0f} times for {name}, so it may have missed "
            "part of the posterior. Write hierarchical parameters as a scale times a standard "
            "normal, or tighten the priors."
        )
    if figures.get("distance", 0) > MAX_SAMPLES_DISTANCE:
        found.append(
            f"The draws for {name} are centred {figures['distance']:.1f} posterior SDs from the "
            "mode, on average. Run the guide or the sampler for longer, and on these same data."
        )
    return found
