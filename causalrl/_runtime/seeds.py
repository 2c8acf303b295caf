"""Random numbers, drawn from the caller's seed and never from a global generator."""

from __future__ import annotations

import numpy as np

from causalrl.errors import CausalRLError


def stream(seed: int, *purpose: int) -> np.random.Generator:
    """A generator for one purpose, independent of those that the same seed gives for others."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise CausalRLError(f"A seed is a whole number from 0 up, not {seed!r}.")
    return np.random.default_rng([seed, *purpose])
