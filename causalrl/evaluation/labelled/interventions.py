"""Reading `do`: from one value, a dict by time or a labelled array, to the numbers that `Do` sets.

A node's settings are (draw, world, person, step), with NaN where it is left alone. The draw and
world axes have length one unless the settings vary along them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from causalrl.data import Trajectories
from causalrl.data.column import Column
from causalrl.data.schema import STAGE, TIME
from causalrl.errors import CausalRLError, listing
from causalrl.evaluation.labelled.axes import DIMS, Timeline, coordinates, is_late
from causalrl.model.admissible import check_setting, settable
from causalrl.model.model import Model
from causalrl.model.nodes import Phase
from causalrl.model.records import Records

_SAME_TIME = 1e-6
"""Model times that differ by less than this are one."""


def settings_of(
    model: Model, data: Trajectories, do: Mapping[str, Any], draws: int
) -> dict[str, np.ndarray]:
    """Each entry of `do` as checked settings, for a result with so many draws."""
    schema = data.schema
    unsettable = *schema.sensitive, TIME, STAGE, *schema.timing, *model.summaries
    choices = [name for name in model.nodes if name not in unsettable]
    settings = {}
    for node, value in do.items():
        if node not in choices:
            raise CausalRLError(
                f"Cannot set {node!r}. Choose from {listing(choices, 30)}; the attributes "
                "already take every value, one in each world."
            )
        if isinstance(value, xr.DataArray):
            settings[node] = _from_array(model, data, node, value, draws)
        elif isinstance(value, Mapping):
            settings[node] = _from_times(model, data, node, value)[None, None]
        else:
            number = _number(schema.column(node), value)
            settings[node] = np.full((1, 1, len(data), data.steps), number)
        _check_values(Records.of(model, data), node, settings[node])
    return settings


def _check_values(records: Records, node: str, settings: np.ndarray) -> None:
    """Refuse, or warn of, settings that the node cannot take."""
    if records.model.nodes[node].kind == "given":
        # Only a 0/1 covariate limits its values, so one that is neither stands for them all.
        others = settings[~np.isnan(settings) & (settings != 0) & (settings != 1)]
        if len(others):
            check_setting(records, node, np.full(settings.shape[2:], others[0]))
        return
    if node == records.data.schema.action and records.data.schema.dosed:
        return  # Its mechanism says what the care gave, and not what can be given.
    for equation in records.model.equations_of(node):
        values = settings[..., records.governed(node, equation.name)]
        if not settable(equation, np.unique(values[~np.isnan(values)])):
            break  # One warning for a node is enough.


# One value, and values by time.


def _number(column: Column, value: Any) -> float:
    """One value as a number or a level number."""
    number = np.nan if np.ndim(value) else column.encode_one(value)
    if np.isnan(number):
        raise CausalRLError(
            f"Set {column.name!r} to one value that is not blank, or to a dict from times to "
            f"values, or to an xarray DataArray with dims among {listing(DIMS)}."
        )
    return number


def _refuse_times_at_baseline(model: Model, node: str) -> None:
    if model.nodes[node].phase == Phase.BASELINE:
        raise CausalRLError(
            f"{node!r} is fixed at baseline, so it takes one value, not one for each time."
        )


def _from_times(model: Model, data: Trajectories, node: str, values: Mapping) -> np.ndarray:
    """A dict from times to values as (person, step) numbers."""
    _refuse_times_at_baseline(model, node)
    timeline = Timeline.of(data)
    written = timeline.times + data.schema.clock.step * is_late(model, node)
    numbers = np.full(written.shape, np.nan)
    for time, value in values.items():
        number = _number(data.schema.column(node), value)
        then = np.isclose(written, timeline.clock.read_one(time), 0, _SAME_TIME) & data.followed
        if not then.any():
            raise CausalRLError(
                f"Cannot set {node!r} at {time!r}: nobody was followed at that time."
            )
        if not (then & model.nodes[node].existence(data.steps)).any():
            raise CausalRLError(f"Cannot set {node!r} at {time!r}: it does not exist then.")
        numbers[then] = number
    return numbers


# Labelled arrays.


def _from_array(
    model: Model, data: Trajectories, node: str, array: xr.DataArray, draws: int
) -> np.ndarray:
    """A labelled array as settings. It is the same all along any of the `DIMS` that it lacks."""
    strange = [dim for dim in array.dims if dim not in DIMS]
    if strange:
        raise CausalRLError(
            f"The array for {node!r} has the dimension {listing(strange)}, and may have only "
            f"{listing(DIMS)}. Rename it, or select one of its entries."
        )
    if array.sizes.get("draw", draws) != draws:
        raise CausalRLError(
            f"The array for {node!r} has {array.sizes['draw']:,} draws, and this call has "
            f"{draws:,}. Give both calls the same draws= and seed=, or average over 'draw'."
        )
    if "time" in array.dims:
        _refuse_times_at_baseline(model, node)

    wanted = coordinates(data, draws)
    order = {dim: _order(node, array, dim, wanted[dim]) for dim in DIMS[:3] if dim in array.dims}
    ordered = array.isel(order).variable
    lacking = {dim: 1 for dim in DIMS if dim not in array.dims}
    values = ordered.set_dims(lacking | dict(ordered.sizes)).transpose(*DIMS).to_numpy()
    numbers = _numbers(data.schema.column(node), values)
    shape = *numbers.shape[:2], len(data), data.steps
    if "time" not in array.dims:
        return np.broadcast_to(numbers, shape)

    columns = _columns_by_step(model, data, node, _labels(node, array, "time"))
    settings = np.full(shape, np.nan)
    person, step = np.nonzero(columns >= 0)
    rows = person if "id" in array.dims else 0
    settings[:, :, person, step] = numbers[:, :, rows, columns[person, step]]
    if np.isnan(settings).all() and not np.isnan(numbers).all():
        raise CausalRLError(
            f"Cannot set {node!r} at any of the array's times: it does not exist then."
        )
    return settings


def _numbers(column: Column, values: np.ndarray) -> np.ndarray:
    """Labels or numbers as float64 of the same shape, with NaN for a blank."""
    if column.levels is None and values.dtype.kind in "biuf":
        if np.isinf(values).any():
            raise CausalRLError(
                f"The array for {column.name!r} has an infinite value. Use NaN to leave the "
                "node alone."
            )
        return values.astype(float)
    codes, labels = pd.factorize(values.ravel())
    numbers = np.array([*map(column.encode_one, labels), np.nan])  # A blank has the code -1.
    return numbers[codes].reshape(values.shape)


def _labels(node: str, array: xr.DataArray, dim: str) -> list:
    """The array's labels along one dimension. Only draws may go without, as they are numbered."""
    if dim != "draw" and dim not in array.coords:
        raise CausalRLError(
            f"The array for {node!r} has no labels for {dim!r}, and is matched by label, not by "
            f"position. Give them with array.assign_coords({dim}=...)."
        )
    labels = pd.Index(array[dim].to_numpy())
    if labels.has_duplicates:
        repeated = labels[labels.duplicated()].unique().tolist()
        raise CausalRLError(f"The array for {node!r} repeats the {dim} {listing(repeated)}.")
    return labels.tolist()


def _order(node: str, array: xr.DataArray, dim: str, wanted: Any) -> list[int]:
    """Where the array has each of the result's labels of a dimension. It must have just those."""
    positions = {label: k for k, label in enumerate(_labels(node, array, dim))}
    expected = dict.fromkeys(pd.Index(np.asarray(wanted)).tolist())
    unknown = [label for label in positions if label not in expected]
    if unknown:
        raise CausalRLError(
            f"The array for {node!r} has the {dim} {listing(unknown, 3)}, which this call has "
            f"not. Its own are {listing(expected, 3)}."
        )
    absent = [label for label in expected if label not in positions]
    if absent:
        raise CausalRLError(
            f"The array for {node!r} lacks the {dim} {listing(absent, 3)}. To leave the node "
            f"alone there, fill in NaN with array.reindex({dim}=...). To set it alike for every "
            f"{dim}, leave that dimension out."
        )
    return [positions[label] for label in expected]


def _columns_by_step(model: Model, data: Trajectories, node: str, times: list) -> np.ndarray:
    """Which of these times holds the node's value at each record: (person, step), or -1 if none."""
    timeline = Timeline.of(data)
    places = {label: k for k, label in enumerate(pd.Index(timeline.labels).tolist())}
    columns = np.full(len(timeline), -1)
    for column, time in enumerate(times):
        place = places.get(time)
        if place is None:  # It may be spelt otherwise, as a date in text is.
            gaps = abs(timeline.axis - timeline.clock.read_one(time))
            if gaps.min() > _SAME_TIME:
                raise CausalRLError(
                    f"Cannot set {node!r} at {time!r}: nobody was followed at that time."
                )
            place = int(gaps.argmin())
        columns[place] = column
    by_row = np.where(data.followed, columns.take(timeline.places, mode="clip"), -1)
    if is_late(model, node):
        by_row = np.pad(by_row[:, 1:], ((0, 0), (0, 1)), constant_values=-1)
    return np.where(model.nodes[node].existence(data.steps), by_row, -1)
