"""From each block's posterior to the draws that an audit uses."""

from __future__ import annotations

from functools import partial

import numpy as np

from causalrl._runtime.threads import side_by_side
from causalrl.inference.effects import no_effect
from causalrl.inference.effects.averaging import SpikeAndSlab, sample_forms
from causalrl.inference.effects.blocks import Block, grouped
from causalrl.inference.effects.calibration import calibrate
from causalrl.model.model import Model


def hold_to_records(blocks: list[Block], model: Model) -> None:
    """Calibrate the blocks, average them over their forms, and remove the group's effects from as
    many draws as the records allow. The blocks are changed in place."""
    side_by_side([partial(calibrate, block) for block in blocks], threads=model.compiled)
    parts = [SpikeAndSlab(block, block.forms) for block in blocks if block.forms]
    # The forms have a fixed seed, so that the posterior mean does not depend on the fit's. The
    # behaviour policy's are drawn apart, and leave the rest as they would be without it.
    for members in grouped(parts, lambda x: model.nodes[x.block.objective.node].is_action).values():
        sample_forms(members, np.random.default_rng(0))
    p_values = no_effect.p_values(blocks, parts, model)
    points = {}
    for part in parts:
        points[part.block], part.block.estimate = part.averaged()
    for block in blocks:
        block.points = no_effect.mixed_in(block, points.get(block, block.points), p_values)
