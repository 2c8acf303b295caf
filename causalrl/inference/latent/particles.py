"""The start of a filter: particles for a person's latent traits, before any evidence."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from causalrl.errors import ModelError, listing
from causalrl.model.model import Model

_REACH = 3.8
"""How far the particles spread, in SDs of the prior. One person in 7,000 lies beyond."""


def trait_particles(
    model: Model, count: int, people: int
) -> tuple[dict[str, Tensor], dict[str, Tensor], np.ndarray]:
    """The discrete traits' levels, a lone continuous trait's noise, and the particles' log weights.

    Levels are (particle, 1, person), noise has one more axis, and weights are (particle, 1).

    Draws from the prior would miss a rare class and an extreme person, so classes take turns and
    the noise is evenly spaced. The weights leave out the classes' prior probabilities. Several
    continuous traits have too few particles to spread, and keep their prior.
    """
    sizes = {node: model.nodes[node].space.levels for node in model.graph.latent}
    continuous = [node for node in sizes if not sizes[node]]
    discrete = {node: size for node, size in sizes.items() if size}
    classes = math.prod(discrete.values())
    if classes > count:
        raise ModelError(
            f"The latent traits {listing(discrete)} have {classes} combinations of levels, and a "
            f"policy can follow {count}. Use fewer levels."
        )

    def for_everyone(values: np.ndarray) -> Tensor:
        return torch.tensor(values).double()[:, None, None].expand(-1, 1, people)

    rank, kind = np.divmod(np.arange(count), classes)
    codes = np.unravel_index(kind, [*discrete.values(), 1])
    levels = {node: for_everyone(codes[k]) for k, node in enumerate(discrete)}
    noise = {}
    weights = np.ones(count)
    if len(continuous) == 1:
        members = np.bincount(kind)[kind]
        scores = (rank - (members - 1) / 2) * np.minimum(2 * _REACH / members, 1)
        noise[continuous[0]] = for_everyone(scores)[..., None]
        weights = np.exp(-(scores**2) / 2)
    return levels, noise, np.log(weights / np.bincount(kind, weights)[kind])[:, None]
