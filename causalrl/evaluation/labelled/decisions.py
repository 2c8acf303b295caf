"""A policy's action probabilities on the recorded histories, in every draw and world."""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr

from causalrl.data import Trajectories
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.labelled.axes import DIMS, Timeline, coordinates, refuse_too_large
from causalrl.evaluation.labelled.pieces import retraced_pieces
from causalrl.model.model import Draws
from causalrl.policies.protocol import Policy
from causalrl.policies.runner import PolicyRunner


def decisions(
    policy: Policy, draws: Draws, data: Trajectories, rng: np.random.Generator
) -> xr.DataArray:
    """The probabilities as (draw, world, id, time, action), with NaN where nobody decided.

    The policy is asked as it is for logged unfairness: past actions are the recorded ones, and
    what is blank in the records is blank in every world.
    """
    schema = data.schema
    timeline = Timeline.of(data)
    shape = len(draws), schema.worlds, len(data), len(timeline), len(schema.actions)
    refuse_too_large("decisions", *shape)

    probabilities = np.full(shape, np.nan)
    for span, piece, layers in retraced_pieces(draws, data, rng):
        worlds = Worlds.of(piece, data)
        runner = PolicyRunner([policy], data)
        # Every node is run to the end of follow-up, to use the noise that `counterfactuals` does.
        for step in run(worlds, layers, data.lengths):
            if step >= data.horizon:
                continue
            (answers,) = runner.everywhere(worlds)
            decided = data.attended[worlds.people, step]
            who = worlds.people[decided]
            by_person = np.moveaxis(answers.numpy()[..., decided], 0, -1)
            probabilities[span, :, who, timeline.places[who, step]] = by_person

    labels = coordinates(data, len(draws))
    labels["action"] = pd.Index(schema.actions, tupleize_cols=False).to_numpy()
    if data.weights is not None:
        labels["weight"] = "id", np.array(data.weights)
    return xr.DataArray(probabilities, labels, (*DIMS, "action"), "probability")
