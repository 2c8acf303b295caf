"""Values that are (draw, slot, person): in each person's ring of worlds, and in their fixed order.

A ring begins at the person's own world. The axes of draws and slots may have length one.
"""

from __future__ import annotations

import numpy as np

from causalrl.kernels.jit import floats, given, inlined, integers, kernel, pointer


@inlined
def _line(values: np.ndarray, draw: int, slot: int) -> int:
    """The address of the first person's value."""
    draw, slot = min(draw, values.shape[0] - 1), min(slot, values.shape[1] - 1)
    return np.int64(values.ctypes.data) + draw * values.strides[0] + slot * values.strides[1]  # type: ignore[return-value]


@kernel(given(3), given(3), integers(1), floats(3))
def to_order(own: np.ndarray, others: np.ndarray, group: np.ndarray, out: np.ndarray) -> None:
    """`out` is (world, draw, person)."""
    if not own.shape[2] == others.shape[2] == out.shape[2] == len(group):
        raise ValueError("The arrays are of different people.")
    worlds = len(out)
    addresses, strides = np.empty(worlds, np.int64), np.empty(worlds, np.int64)
    for draw in range(out.shape[1]):
        for world in range(worlds):
            for k in range(worlds):
                source = own if k == world else others
                addresses[k] = _line(source, draw, (world - k - 1) % worlds)
                strides[k] = source.strides[2]
            found = out[world, draw]
            for i in range(len(group)):
                g = np.uint64(group[i])
                found[i] = pointer(addresses[g] + i * strides[g])[0]


@kernel(given(3), integers(1), floats(3))
def to_ring(values: np.ndarray, group: np.ndarray, out: np.ndarray) -> bool:
    """`out` is (place, draw, person). Says whether the own world is the same in every draw."""
    if not values.shape[2] == out.shape[2] == len(group):
        raise ValueError("The arrays are of different people.")
    worlds, stride = len(out), values.strides[2]
    addresses, alike = np.empty(worlds, np.int64), True
    for draw in range(out.shape[1]):
        for place in range(worlds):
            for k in range(worlds):
                addresses[k] = _line(values, draw, (k + place) % worlds)
            found = out[place, draw]
            for i in range(len(group)):
                found[i] = pointer(addresses[np.uint64(group[i])] + i * stride)[0]
        for i in range(len(group) if alike else 0):
            alike &= out[0, draw, i] == out[0, 0, i]
    return alike


@kernel(given(3), given(3), integers(1), floats(3))
def add_by_group(
    values: np.ndarray, weights: np.ndarray, group: np.ndarray, out: np.ndarray
) -> None:
    """Add the values, each times its person's group's weight, (draw, slot, group)."""
    if not values.shape[2] == out.shape[2] == len(group):
        raise ValueError("The arrays are of different people.")
    for draw in range(len(out)):
        own = values[min(draw, len(values) - 1), 0]
        for slot in range(out.shape[1]):
            found, weight = out[draw, slot], weights[min(draw, len(weights) - 1), slot]
            for i in range(len(group)):
                found[i] += weight[np.uint64(group[i])] * own[i]
