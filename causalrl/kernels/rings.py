"""Moving (draw, world, person) values between each person's ring of worlds and the fixed order.

A ring begins at the person's own world. The axes of draws and worlds may have length one.
"""

from typing import Annotated

import numpy as np
from numba import types

from causalrl.kernels.jit import Array3, IntVector, helper, inlined, kernel, pointer

Strided = Annotated[np.ndarray, types.Array(types.float64, 3, "A", readonly=True)]
"""Values that are only read, and may lie in memory in any way."""


@inlined
def _line(values: Strided, draw: int, world: int) -> int:
    """The address of the first person's value."""
    draw = min(draw, len(values) - 1)
    world = min(world, values.shape[1] - 1)
    return np.int64(values.ctypes.data) + draw * values.strides[0] + world * values.strides[1]  # type: ignore[return-value]


@helper
def _check_people(values: Strided, group: IntVector, out: Array3) -> None:
    if not values.shape[2] == out.shape[2] == len(group):
        raise ValueError("The arrays are of different people.")


@kernel
def to_order(own: Strided, others: Strided, group: IntVector, out: Array3) -> None:
    """From the first place in the ring and the `others` to `out`, (world, draw, person)."""
    _check_people(own, group, out)
    _check_people(others, group, out)
    worlds = len(out)
    addresses, strides = np.empty((2, worlds), np.int64)
    for draw in range(out.shape[1]):
        for world in range(worlds):
            for k in range(worlds):
                source = own if k == world else others
                addresses[k] = _line(source, draw, (world - k - 1) % worlds)
                strides[k] = source.strides[2]
            row = out[world, draw]
            for i in range(len(group)):
                g = np.uint64(group[i])
                row[i] = pointer(addresses[g] + i * strides[g])[0]


@kernel
def to_ring(values: Strided, group: IntVector, out: Array3) -> bool:
    """From the fixed order to `out`, (place, draw, person).

    Says whether the own world is the same in every draw.
    """
    _check_people(values, group, out)
    worlds = len(out)
    addresses = np.empty(worlds, np.int64)
    alike = True
    for draw in range(out.shape[1]):
        for place in range(worlds):
            for k in range(worlds):
                addresses[k] = _line(values, draw, (k + place) % worlds)
            row = out[place, draw]
            for i in range(len(group)):
                row[i] = pointer(addresses[np.uint64(group[i])] + i * values.strides[2])[0]
        if alike:
            for i in range(len(group)):
                alike &= out[0, draw, i] == out[0, 0, i]
    return alike


@kernel
def add_by_group(values: Strided, weights: Strided, group: IntVector, out: Array3) -> None:
    """Add the values to `out`, each times its person's group's weight, (draw, world, group)."""
    _check_people(values, group, out)
    for draw in range(len(out)):
        source = values[min(draw, len(values) - 1), 0]
        for world in range(out.shape[1]):
            row = out[draw, world]
            weight = weights[min(draw, len(weights) - 1), world]
            for i in range(len(group)):
                row[i] += weight[np.uint64(group[i])] * source[i]
