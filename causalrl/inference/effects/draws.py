"""From each block's posterior to the draws that an audit uses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from causalrl._runtime.threads import side_by_side
from causalrl.inference.effects import no_effect
from causalrl.inference.effects.averaging import SpikeAndSlab, sample_forms
from causalrl.inference.effects.blocks import Block
from causalrl.model.model import Model


def _averaged(blocks: Sequence[Block], action: str | None) -> list[Block]:
    """The forms have a fixed seed, so that the centre does not depend on the fit's. The care's are
    drawn apart, and leave the rest as they would be without it."""
    found, sets = list(blocks), dict[bool, dict[int, SpikeAndSlab]]()
    for k, block in enumerate(blocks):
        if doubts := [placed for placed in block.doubts if placed.doubt.averaged]:
            is_care = block.objective.equations[0].node == action
            sets.setdefault(is_care, {})[k] = SpikeAndSlab(block.centre, block.covariance, doubts)
    for parts in sets.values():
        forms = sample_forms(list(parts.values()), np.random.default_rng(0))
        for (k, part), own in zip(parts.items(), forms, strict=True):
            points, centre = part.given(own, blocks[k].points)
            found[k] = replace(blocks[k], points=points, averaged=centre)
    return found


def held_to_records(blocks: Sequence[Block], model: Model) -> list[Block]:
    """The blocks calibrated, averaged over their doubtful forms, and with no effect of the group
    in as many draws as the records allow."""
    blocks = side_by_side([block.calibrated for block in blocks], threads=model.compiled)
    p_values = no_effect.p_values(blocks, model)
    return [
        replace(spread, points=no_effect.mixed_in(block, spread.points, p_values))
        for block, spread in zip(blocks, _averaged(blocks, model.schema.action), strict=True)
    ]
