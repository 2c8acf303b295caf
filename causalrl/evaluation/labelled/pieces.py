"""Retracing the records in pieces, so that every labelled result meets the same noise.

Nested counterfactuals rest on this. The pieces, the imputations and the noise depend only on the
draws, the data and the generator, so nothing else may draw from that generator.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from causalrl._runtime.slices import spans
from causalrl.constants.work import MAX_COUNTERFACTUAL_PATHS
from causalrl.data import Trajectories
from causalrl.engine.step import Layer
from causalrl.inference.latent.imputation import retrace
from causalrl.model.model import Draws


def retraced_pieces(
    draws: Draws, data: Trajectories, rng: np.random.Generator
) -> Iterator[tuple[slice, Draws, Sequence[Layer]]]:
    """For each piece: its span of the draws, those draws, and the layers that retrace the data."""
    for span in spans(len(draws), MAX_COUNTERFACTUAL_PATHS // (len(data) * data.schema.worlds)):
        piece = draws.take(span)
        yield span, piece, retrace(piece, data, rng)
