"""Guesses at a person's latent traits, which the evidence so far will weight."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from causalrl.errors import ModelError, listing
from causalrl.model.model import Model

_REACH = 3.8  # In SDs of the prior. One person in 7,000 lies beyond.


def trait_particles(
    model: Model, count: int, people: int
) -> tuple[dict[str, Tensor], dict[str, Tensor], np.ndarray]:
    """The discrete traits' levels, a lone continuous trait's noise, and the particles' log weights.

    Draws from the prior would miss a rare class and an extreme person, so classes take turns and
    the noise is evenly spaced. The weights leave out the classes' prior chances. Several
    continuous traits have too few particles to spread, and keep their prior.
    """
    sizes = {node: model.nodes[node].space.levels for node in model.graph.latent}
    discrete = {node: size for node, size in sizes.items() if size}
    if (classes := math.prod(discrete.values())) > count:
        raise ModelError(
            f"The latent traits {listing(discrete)} have {classes} combinations of levels, and a "
            f"policy can follow {count}. Use fewer levels."
        )

    def spread(values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float64)[:, None, None].expand(-1, 1, people)

    rank, kind = np.divmod(np.arange(count), classes)
    codes = np.unravel_index(kind, tuple(discrete.values())) if discrete else ()
    levels = {node: spread(code) for node, code in zip(discrete, codes, strict=True)}
    noise, weights = {}, np.ones(count)
    if len(smooth := [node for node in sizes if node not in discrete]) == 1:
        members = np.bincount(kind)[kind]
        scores = (rank - (members - 1) / 2) * np.minimum(2 * _REACH / members, 1)
        noise[smooth[0]], weights = spread(scores)[..., None], np.exp(-(scores**2) / 2)
    return levels, noise, np.log(weights / np.bincount(kind, weights)[kind])[:, None]
