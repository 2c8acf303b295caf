"""A fit's own forms, with parameters from other sets of people."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from causalrl.inference.effects.blocks import Block
from causalrl.inference.fit import as_draws
from causalrl.inference.laplace import laplace
from causalrl.inference.latent.quadrature import objectives
from causalrl.model.model import Draws
from causalrl.model.records import Records


def refitted_blocks(centre: Draws, records: Records) -> list[Block]:
    """Each block but the care's, at its mode for these completed records. They have no draws."""
    action = centre.model.schema.action
    equations = [e for e in centre.model.stated if e.node != action]
    blocks = []
    for part in (x for x in objectives(records, equations) if x.coordinates.sizes):
        normal = laplace(part, part.coordinates.point(centre.parameters)[0].numpy(), near=True)
        covariance = normal.root @ normal.root.T
        blocks.append(Block(part, normal.mean[None], normal.mean, covariance, {}, normal))
    return blocks


def with_points(centre: Draws, blocks: list[Block], points: list[np.ndarray]) -> Draws:
    """The centre, with these blocks' parameters at their points: each (draw, coordinate)."""
    found = as_draws(centre.model, [block.objective for block in blocks], points)
    repeated = centre.take(np.zeros(len(found), int))
    return replace(repeated, parameters={**repeated.parameters, **found.parameters})


def _with_right_means(block: Block) -> Block:
    """Only a reward's calibration follows outliers that the likelihood does not."""
    reward = block.objective.records.data.schema.reward
    return block.calibrated() if block.objective.equations[0].node == reward else block


def perturbed(centre: Draws, samples: list[Records]) -> Draws:
    """A draw for each sample: the centre, moved as far as the sample's estimate is from the mean
    of them all."""
    fits = [list(map(_with_right_means, refitted_blocks(centre, x))) for x in samples]
    points = []
    for blocks in zip(*fits, strict=True):
        estimates = np.stack([block.centre for block in blocks])
        origin = blocks[0].objective.coordinates.point(centre.parameters).numpy()
        points.append(origin + estimates - estimates.mean(0))
    if not points:
        return centre.take(np.zeros(len(samples), int))
    return with_points(centre, fits[0], points)
