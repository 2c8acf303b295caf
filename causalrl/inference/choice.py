"""Choosing the mechanisms' forms from all the rows, and not from the complete ones alone.

Rows are often complete for a reason that shows later in the record, and among them a plain law
looks bent. So a rough model fills the gaps first, and the forms are chosen on the filled table.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

from causalrl.data import Trajectories
from causalrl.inference.augmentation import Imputing, settle
from causalrl.inference.fit import as_draws, modes
from causalrl.mechanisms.binding import bind, bind_roughly, needs_filling
from causalrl.model.admissible import check_records
from causalrl.model.bound import Values
from causalrl.model.model import Model
from causalrl.model.records import Records, cells_of
from causalrl.model.specification import Specification


def _filled(model: Model, data: Trajectories, imputing: Imputing) -> Values:
    """One table without gaps. The seed is fixed, so that a form depends on the data alone."""
    rng, records = np.random.default_rng(0), Records.of(model, data)
    parts, normals = modes(records, False)
    joined = partial(as_draws, model, parts)
    sampler = imputing(joined([normal.mean[None] for normal in normals]), data, rng, None)
    if records.gapped:
        normals = settle(parts, normals, joined, sampler, rng)[1]
    draw, records = joined([normal.mean[None] for normal in normals]), sampler.sweep(1)
    filled = {node: records.values[node] for node in (*records.gapped, *model.outcomes)}
    for equation in (e for node in model.outcomes for e in model.equations_of(node)):
        blank = filled[equation.node][0].isnan().numpy()
        if len((cells := cells_of(blank & records.governed(equation.node, equation.name)))[0]):
            noise = torch.from_numpy(rng.standard_normal((1, len(cells[0]), equation.rule.width)))
            drawn = equation.replay(draw.parameters, records.rows(equation.parents, cells), noise)
            filled[equation.node][:, cells[0], cells[1]] = drawn
    return filled


def choose(
    spec: Specification, data: Trajectories, imputing: Imputing, progress: bool | None = False
) -> tuple[Model, Values]:
    """The model for these data, and the filled columns that it was chosen on."""
    filled: Values = {}
    if needs_filling(spec, data):
        rough = bind_roughly(spec, data)
        check_records(rough, data)
        filled = _filled(rough, data, imputing)
    return bind(spec, data, filled, progress), filled
