"""Recorded people's counterfactuals, under any interventions, as labelled arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from causalrl.counterfactuals.imputation import retrace
from causalrl.counterfactuals.layers import Do
from causalrl.counterfactuals.step import Layer, run
from causalrl.counterfactuals.worlds import Worlds
from causalrl.data import Column, Trajectories, limits
from causalrl.errors import CausalRLError, listing
from causalrl.names import apart
from causalrl.parallel import spans
from causalrl.scm.admissible import check_setting
from causalrl.scm.graph import TIME
from causalrl.scm.model import Draws
from causalrl.scm.nodes import Phase
from causalrl.scm.records import Records

_PIECE = 200_000


def _rows(data: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    """The times that anyone had, and each (person, step)'s place among them."""
    times = data.times.round(9)
    distinct = np.unique(times[data.followed])
    return distinct, np.searchsorted(distinct, times).clip(max=len(distinct) - 1)


def _settings(draws: Draws, data: Trajectories, do: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Each intervention as (person, step) numbers, with NaN where the node is left alone."""
    model, schema, forced = draws.model, data.schema, {}
    nodes = [name for name in model.nodes if name not in (*schema.sensitive, TIME)]
    for node, value in do.items():
        if node not in nodes:
            raise CausalRLError(
                f"Cannot set {node!r}. Choose from {listing(nodes, 30)}; the attributes "
                "already take every value, one in each world."
            )
        column = schema.columns.get(node, Column(node))
        labels = value.values() if isinstance(value, Mapping) else [value]
        if any(np.ndim(label) or np.isnan(column.encode_one(label)) for label in labels):
            raise CausalRLError(
                f"Set {node!r} to one value that is not blank, or to a dict from times to values."
            )
        if not isinstance(value, Mapping):
            forced[node] = np.full(data.present.shape, column.encode_one(value))
            continue
        if model.nodes[node].phase == Phase.BASELINE:
            raise CausalRLError(
                f"{node!r} is fixed at baseline, so it takes one value, not one for each time."
            )
        forced[node] = np.full(data.present.shape, np.nan)
        late = schema.clock.step * (
            schema.layout == "outcome" and model.nodes[node].phase > Phase.STATE
        )
        for time, label in value.items():
            then = (
                np.isclose(data.times + late, schema.clock.read_one(time), 0, 1e-6) & data.followed
            )
            if not then.any():
                raise CausalRLError(
                    f"Cannot set {node!r} at {time!r}: nobody was followed at that time."
                )
            if not any(map(model.nodes[node].exists, np.flatnonzero(then.any(0)).tolist())):
                raise CausalRLError(f"Cannot set {node!r} at {time!r}: it does not exist then.")
            forced[node][then] = column.encode_one(label)
    for node, settings in forced.items():
        check_setting(Records.of(model, data), node, settings)
    return forced


def counterfactuals(
    draws: Draws,
    data: Trajectories,
    do: Mapping[str, Any],
    policy: Callable[[], Layer] | None,
    rng: np.random.Generator,
) -> xr.Dataset:
    """`policy` makes a new layer that sets the action in each world."""
    model, schema, (times, place) = draws.model, data.schema, _rows(data)
    if policy and schema.action in do:
        raise CausalRLError("Give a policy or set the action, not both.")
    forced = _settings(draws, data, do)
    acting = [str(schema.action)] * bool(policy or schema.action in forced)
    names = [*schema.states, *acting, *model.outcomes, *model.baseline, *model.derived]
    constant = [name for name in names if model.nodes[name].phase == Phase.BASELINE]
    varying, dims = (
        [name for name in names if name not in constant],
        ["draw", "world", "id", "time"],
    )
    if taken := [name for name in names if name in dims]:
        raise CausalRLError(
            f"Rename the column {listing(taken)}: the result has a dimension of that name."
        )
    shape = len(draws), schema.worlds, len(data), len(times)
    if (cells := np.prod(shape, dtype=float) * len(varying)) > limits.CELLS:
        raise CausalRLError(
            f"These counterfactuals have {cells:,.0f} cells, and the limit is "
            f"{limits.CELLS:,}. Take them in parts: fewer people with data.take(slice(0, 1000)), "
            "or fewer draws with draws=. An audit needs no such array."
        )
    arrays = {name: np.full(shape, np.nan) for name in varying} | {
        name: np.zeros(shape[:3]) for name in constant
    }
    for which in spans(len(draws), _PIECE // (len(data) * schema.worlds)):
        some = draws.take(which)
        worlds = Worlds.of(some, data, schema.worlds - (not forced and not policy))
        layers = [*retrace(some, data, rng), Do(forced), *([policy()] if policy else [])]
        for step in run(worlds, layers, data.lengths):
            for name in constant if step == 0 else ():
                arrays[name][which] = worlds.everywhere(name)
            for name in varying:
                people, follows = worlds.people, model.nodes[name].phase > Phase.STATE
                row = step + (follows and schema.layout == "outcome")
                shown = (data.decisions[people, step] | (not follows)) & (
                    row < data.lengths[people]
                )
                if len(who := people[shown]):
                    arrays[name][which][:, :, who, place[who, row]] = worlds.everywhere(name)[
                        ..., shown
                    ]
    labels = (
        np.arange(len(draws)),
        list(schema.world_names),
        np.array(data.ids),
        schema.clock.label(times),
    )
    variables = {
        name: (
            dims[: x.ndim],
            schema.columns[name].decode(x)
            if name in schema.columns and schema.columns[name].levels
            else x,
        )
        for name, x in arrays.items()
    }
    group = ("id", np.array(schema.world_names)[data.world])
    return xr.Dataset(
        variables, dict(zip(dims, labels, strict=True)) | {apart("own_world", variables): group}
    )
