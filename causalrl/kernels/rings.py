"""Between the worlds' fixed order and each person's ring, which begins at their own world."""

from __future__ import annotations

import numpy as np

from causalrl.kernels.jit import floats, integers, kernel, line, pointer


@kernel(integers(2), integers(1), floats(3))
def to_order(operands: np.ndarray, group: np.ndarray, out: np.ndarray) -> None:
    """`out`, (world, draw, person), from two operands: the own world, and the slots."""
    worlds = len(out)
    addresses, strides = np.empty(worlds, np.int64), np.empty(worlds, np.int64)
    for world in range(worlds):
        for draw in range(out.shape[1]):
            for own in range(worlds):
                slot = (world - own - 1) % worlds
                addresses[own], strides[own] = line(operands[int(own != world)], draw, slot * (own != world), 0)
            found = out[world, draw]
            for i in range(len(group)):
                k = np.uint64(group[i])
                found[i] = pointer(addresses[k])[i * strides[k]]


@kernel(integers(2), integers(1), floats(3))
def to_ring(operands: np.ndarray, group: np.ndarray, out: np.ndarray) -> bool:
    """`out`, (place, draw, person), from one operand that has the worlds in their order.

    Says whether the own world is the same in every draw.
    """
    worlds, stride = len(out), operands[0, 3]
    addresses, alike = np.empty(worlds, np.int64), True
    for place in range(worlds):
        for draw in range(out.shape[1]):
            for own in range(worlds):
                addresses[own] = line(operands[0], draw, (own + place) % worlds, 0)[0]
            found, first = out[place, draw], out[0, 0]
            for i in range(len(group)):
                found[i] = pointer(addresses[np.uint64(group[i])])[i * stride]
            for i in range(len(group) if alike and draw and not place else 0):
                alike &= found[i] == first[i]
    return alike


@kernel(integers(2), integers(1), floats(2), floats(3))
def mix(operands: np.ndarray, group: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """`out`, (draw, slot, person): the sum of the operands, each (draw, 1, person), by weights that
    are (draw and slot and operand, group). If there is one draw of those, all share it."""
    for draw in range(len(out)):
        for slot in range(out.shape[1]):
            found = out[draw, slot]
            for i in range(len(group)):
                found[i] = 0.0
            for k in range(len(operands)):
                address, stride = line(operands[k], draw, 0, 0)
                own = weights[((draw * out.shape[1] + slot) * len(operands) + k) % len(weights)]
                values = pointer(address)
                for i in range(len(group)):
                    found[i] += own[np.uint64(group[i])] * values[i * stride]
