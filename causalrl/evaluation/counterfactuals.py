"""Recorded people's counterfactuals, under any interventions, as labelled arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from causalrl._runtime.names import apart
from causalrl._runtime.slices import spans
from causalrl.constants.work import MAX_COUNTERFACTUAL_PATHS
from causalrl.data import Clock, Trajectories, limits
from causalrl.data.schema import STAGE, TIME
from causalrl.engine.layers import Do
from causalrl.engine.step import Layer, run
from causalrl.engine.worlds import Worlds
from causalrl.errors import CausalRLError, listing
from causalrl.inference.latent.imputation import retrace
from causalrl.model.admissible import check_setting
from causalrl.model.model import Draws, Model
from causalrl.model.nodes import Phase
from causalrl.model.records import Records

_DIMS = ("draw", "world", "id", "time")


def _late(model: Model, node: str) -> bool:
    """Whether the node is written on the row after its step's, as in the outcome layout."""
    return model.schema.layout == "outcome" and model.nodes[node].phase > Phase.STATE


def _timeline(data: Trajectories) -> tuple[Clock, np.ndarray]:
    """The clock of the time axis, and each record's time on it: (person, step).

    Irregular visits share no times, so they go by their numbers.
    """
    if data.schema.clock.irregular:
        return Clock(), 0 * data.times + np.arange(data.steps)
    return data.schema.clock, data.times


def _intervention(model: Model, data: Trajectories, node: str, value: Any) -> np.ndarray:
    """One entry of `do` as (person, step) numbers, with NaN where the node is left alone."""
    schema = data.schema
    unsettable = *schema.sensitive, TIME, STAGE, *schema.timing, *model.summaries
    settable = [name for name in model.nodes if name not in unsettable]
    if node not in settable:
        raise CausalRLError(
            f"Cannot set {node!r}. Choose from {listing(settable, 30)}; the attributes "
            "already take every value, one in each world."
        )
    encode = schema.column(node).encode_one
    by_time = isinstance(value, Mapping)
    if any(np.ndim(x) or np.isnan(encode(x)) for x in (value.values() if by_time else [value])):
        raise CausalRLError(
            f"Set {node!r} to one value that is not blank, or to a dict from times to values."
        )
    clock, times = _timeline(data)
    if not by_time:
        return np.full(times.shape, encode(value))
    if model.nodes[node].phase == Phase.BASELINE:
        raise CausalRLError(
            f"{node!r} is fixed at baseline, so it takes one value, not one for each time."
        )
    numbers = np.full(times.shape, np.nan)
    written = times + schema.clock.step * _late(model, node)
    for time, label in value.items():
        then = np.isclose(written, clock.read_one(time), 0, 1e-6) & data.followed
        if not then.any():
            raise CausalRLError(
                f"Cannot set {node!r} at {time!r}: nobody was followed at that time."
            )
        if not (then & model.nodes[node].existence(data.steps)).any():
            raise CausalRLError(f"Cannot set {node!r} at {time!r}: it does not exist then.")
        numbers[then] = encode(label)
    return numbers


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
    if policy and schema.action in do:
        raise CausalRLError("Give a policy or set the action, not both.")
    forced = {node: _intervention(model, data, node, value) for node, value in do.items()}
    for node, numbers in forced.items():
        check_setting(Records.of(model, data), node, numbers)
    acting = [str(schema.action)] if policy or schema.action in do else []
    names = [*schema.states, *acting, *model.outcomes, *model.baseline, *model.derived]
    varying = [name for name in names if model.nodes[name].phase != Phase.BASELINE]
    taken = [name for name in names if name in _DIMS]
    if taken:
        raise CausalRLError(
            f"Rename the column {listing(taken)}: the result has a dimension of that name."
        )
    clock, times = _timeline(data)
    axis = np.unique(times.round(9)[data.followed])
    place = axis.searchsorted(times.round(9))
    shape = len(draws), schema.worlds, len(data), len(axis)
    cells = np.prod(shape, dtype=float) * len(varying)
    if cells > limits.CELLS:
        raise CausalRLError(
            f"These counterfactuals have {cells:,.0f} cells, and the limit is "
            f"{limits.CELLS:,}. Take them in parts: fewer people with data.take(slice(0, 1000)), "
            "or fewer draws with draws=. An audit needs no such array."
        )

    arrays = {name: np.full(shape, np.nan) for name in varying}
    constant = {name: np.zeros(shape[:3]) for name in names if name not in varying}
    for span in spans(len(draws), MAX_COUNTERFACTUAL_PATHS // (len(data) * schema.worlds)):
        piece = draws.take(span)
        # With no intervention, a person's own world is the real one.
        worlds = Worlds.of(piece, data, schema.worlds - (not do and not policy))
        layers = [*retrace(piece, data, rng), Do(forced), *([policy()] if policy else [])]
        for step in run(worlds, layers, data.lengths):
            for name in constant if step == 0 else ():
                constant[name][span] = worlds.everywhere(name)
            for name in varying:
                row = step + _late(model, name)
                shown = row < data.lengths[worlds.people]
                if model.nodes[name].phase > Phase.STATE:
                    shown &= data.decisions[worlds.people, step]
                who = worlds.people[shown]
                if len(who):
                    values = worlds.everywhere(name).numpy()[..., shown]
                    arrays[name][span, :, who, place[who, row]] = values

    variables = {}
    for name, values in (arrays | constant).items():
        column = schema.column(name)
        variables[name] = _DIMS[: values.ndim], column.decode(values) if column.levels else values
    coordinates = {
        "draw": np.arange(len(draws)),
        "world": list(schema.world_names),
        "id": np.array(data.ids),
        "time": clock.label(axis),
        apart("own_world", variables): ("id", np.array(schema.world_names)[data.world]),
    }
    if schema.clock.irregular:
        visits = np.where(data.followed, data.times, np.nan)[:, : len(axis)]
        coordinates[apart("visit_time", variables)] = ("id", "time"), schema.clock.label(visits)
    return xr.Dataset(variables, coordinates)
