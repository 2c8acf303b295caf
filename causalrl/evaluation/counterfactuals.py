"""Recorded people's counterfactuals, under any interventions, as labelled arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from causalrl.data import Trajectories
from causalrl.engine.layers import Do
from causalrl.engine.step import Layer, run
from causalrl.engine.worlds import Worlds
from causalrl.errors import CausalRLError, listing
from causalrl.evaluation.labelled.axes import DIMS, Timeline, coordinates, is_late, refuse_too_large
from causalrl.evaluation.labelled.interventions import settings_of
from causalrl.evaluation.labelled.pieces import retraced_pieces
from causalrl.model.model import Draws
from causalrl.model.nodes import Phase


def counterfactuals(
    draws: Draws,
    data: Trajectories,
    do: Mapping[str, Any],
    policy: Callable[[], Layer] | None,
    rng: np.random.Generator,
) -> xr.Dataset:
    """Abduction, action and prediction for everyone: each node as (draw, world, id, time).

    Baseline nodes have no time. `policy` makes a new layer that sets the action in each world.
    """
    model = draws.model
    schema = data.schema
    sets_action = not {schema.action, *schema.treatments}.isdisjoint(do)
    if policy and sets_action:
        raise CausalRLError("Give a policy or set the action, not both.")
    acting = schema.action_names if policy or sets_action else ()
    names = [
        *schema.states,
        *model.latent_states,
        *acting,
        *model.outcomes,
        *model.baseline,
        *(name for name in model.derived if name not in schema.treatments),
    ]
    varying = [name for name in names if model.nodes[name].phase != Phase.BASELINE]
    taken = [name for name in names if name in DIMS]
    if taken:
        raise CausalRLError(
            f"Rename the column {listing(taken)}: the result has a dimension of that name."
        )
    timeline = Timeline.of(data)
    shape = len(draws), schema.worlds, len(data), len(timeline)
    refuse_too_large("counterfactuals", *shape, len(varying))
    settings = settings_of(model, data, do, len(draws))

    arrays = {name: np.full(shape, np.nan) for name in varying}
    constant = {name: np.zeros(shape[:3]) for name in names if name not in varying}
    for span, piece, retracing in retraced_pieces(draws, data, rng):
        # With no intervention, a person's own world is the real one.
        worlds = Worlds.of(piece, data, schema.other_worlds + bool(do or policy))
        forced = {node: x[span] if len(x) > 1 else x for node, x in settings.items()}
        layers = [*retracing, Do(forced), *([policy()] if policy else [])]
        for step in run(worlds, layers, data.lengths):
            for name in constant if step == 0 else ():
                constant[name][span] = worlds.everywhere(name)
            for name in varying:
                row = step + is_late(model, name)
                shown = row < data.lengths[worlds.people]
                if model.nodes[name].phase > Phase.STATE:
                    shown &= data.decisions[worlds.people, step]
                who = worlds.people[shown]
                if len(who):
                    values = worlds.everywhere(name).numpy()[..., shown]
                    arrays[name][span, :, who, timeline.places[who, row]] = values

    variables = {}
    for name, values in (arrays | constant).items():
        column = schema.column(name)
        variables[name] = DIMS[: values.ndim], column.decode(values) if column.levels else values
    return xr.Dataset(variables, coordinates(data, len(draws), variables))
