"""Recorded people's counterfactuals, under any interventions, as labelled arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from causalrl._runtime.names import apart
from causalrl._runtime.parallel import spans
from causalrl.data import Clock, Column, Trajectories, limits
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

_PIECE = 200_000
_DIMS = ("draw", "world", "id", "time")


def _late(model: Model, node: str) -> bool:
    """Whether the node is written on the row after its step's, as in the outcome layout."""
    return model.schema.layout == "outcome" and model.nodes[node].phase > Phase.STATE


def _clock(data: Trajectories) -> Clock:
    """Irregular visits share no times, so they go by their numbers."""
    return Clock() if data.schema.clock.irregular else data.schema.clock


def _axis(data: Trajectories) -> np.ndarray:
    """(person, step): each record's place on that clock."""
    return 0 * data.times + np.arange(data.steps) if data.schema.clock.irregular else data.times


def _setting(model: Model, data: Trajectories, node: str, value: Any) -> np.ndarray:
    """One intervention as (person, step) numbers, with NaN where the node is left alone."""
    schema, column = data.schema, data.schema.columns.get(node, Column(node))
    nodes = [
        n
        for n in model.nodes
        if n not in (*schema.sensitive, TIME, STAGE, *schema.timing, *model.summaries)
    ]
    if node not in nodes:
        raise CausalRLError(
            f"Cannot set {node!r}. Choose from {listing(nodes, 30)}; the attributes "
            "already take every value, one in each world."
        )
    labels = value.values() if isinstance(value, Mapping) else [value]
    if any(np.ndim(label) or np.isnan(column.encode_one(label)) for label in labels):
        raise CausalRLError(
            f"Set {node!r} to one value that is not blank, or to a dict from times to values."
        )
    if not isinstance(value, Mapping):
        return np.full(data.present.shape, column.encode_one(value))
    if model.nodes[node].phase == Phase.BASELINE:
        raise CausalRLError(
            f"{node!r} is fixed at baseline, so it takes one value, not one for each time."
        )
    setting = np.full(data.present.shape, np.nan)
    written = _axis(data) + schema.clock.step * _late(model, node)
    for time, label in value.items():
        then = np.isclose(written, _clock(data).read_one(time), 0, 1e-6) & data.followed
        if not then.any():
            raise CausalRLError(
                f"Cannot set {node!r} at {time!r}: nobody was followed at that time."
            )
        if not (then & model.nodes[node].existence(data.steps)).any():
            raise CausalRLError(f"Cannot set {node!r} at {time!r}: it does not exist then.")
        setting[then] = column.encode_one(label)
    return setting


def _labelled(
    arrays: Mapping[str, np.ndarray], data: Trajectories, times: np.ndarray
) -> xr.Dataset:
    schema, variables = data.schema, {}
    for name, values in arrays.items():
        column = schema.columns.get(name, Column(name))
        variables[name] = _DIMS[: values.ndim], column.decode(values) if column.levels else values
    coordinates = {
        "draw": np.arange(len(arrays[schema.states[0]])),
        "world": list(schema.world_names),
        "id": np.array(data.ids),
        "time": _clock(data).label(times),
        apart("own_world", variables): ("id", np.array(schema.world_names)[data.world]),
    }
    if schema.clock.irregular:
        visits = np.where(data.followed, data.times, np.nan)[:, : len(times)]
        coordinates[apart("visit_time", variables)] = ("id", "time"), schema.clock.label(visits)
    return xr.Dataset(variables, coordinates)


def counterfactuals(
    draws: Draws,
    data: Trajectories,
    do: Mapping[str, Any],
    policy: Callable[[], Layer] | None,
    rng: np.random.Generator,
) -> xr.Dataset:
    """`policy` makes a new layer that sets the action in each world."""
    model, schema = draws.model, data.schema
    if policy and schema.action in do:
        raise CausalRLError("Give a policy or set the action, not both.")
    forced = {node: _setting(model, data, node, value) for node, value in do.items()}
    for node, setting in forced.items():
        check_setting(Records.of(model, data), node, setting)
    acting = [str(schema.action)] * bool(policy or schema.action in forced)
    names = [*schema.states, *acting, *model.outcomes, *model.baseline, *model.derived]
    constant = [name for name in names if model.nodes[name].phase == Phase.BASELINE]
    varying = [name for name in names if name not in constant]
    if taken := [name for name in names if name in _DIMS]:
        raise CausalRLError(
            f"Rename the column {listing(taken)}: the result has a dimension of that name."
        )
    times = np.unique(_axis(data).round(9)[data.followed])
    place = np.searchsorted(times, _axis(data).round(9))
    shape = len(draws), schema.worlds, len(data), len(times)
    if (cells := np.prod(shape, dtype=float) * len(varying)) > limits.CELLS:
        raise CausalRLError(
            f"These counterfactuals have {cells:,.0f} cells, and the limit is "
            f"{limits.CELLS:,}. Take them in parts: fewer people with data.take(slice(0, 1000)), "
            "or fewer draws with draws=. An audit needs no such array."
        )
    arrays = {name: np.full(shape, np.nan) for name in varying}
    arrays |= {name: np.zeros(shape[:3]) for name in constant}
    for which in spans(len(draws), _PIECE // (len(data) * schema.worlds)):
        some = draws.take(which)
        worlds = Worlds.of(some, data, schema.worlds - (not forced and not policy))
        layers = [*retrace(some, data, rng), Do(forced), *([policy()] if policy else [])]
        for step in run(worlds, layers, data.lengths):
            for name in constant if step == 0 else ():
                arrays[name][which] = worlds.everywhere(name)
            for name in varying:
                row = step + _late(model, name)
                shown = row < data.lengths[worlds.people]
                if model.nodes[name].phase > Phase.STATE:
                    shown &= data.decisions[worlds.people, step]
                if len(who := worlds.people[shown]):
                    values = worlds.everywhere(name).numpy()[..., shown]
                    arrays[name][which][:, :, who, place[who, row]] = values
    return _labelled(arrays, data, times)
