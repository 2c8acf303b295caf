"""A default mechanism's density, abduction and replay, from its parents in one pass."""

from __future__ import annotations

import math
from typing import NamedTuple

import numba
import numpy as np

from causalrl.kernels import normal
from causalrl.kernels.jit import BLOCK, floats, helper, integers, kernel
from causalrl.kernels.latent import (
    BOTTOM,
    CENSORED,
    ENDS,
    LAW,
    LOCATION,
    OPEN,
    POINTS,
    SCORE,
    STRETCHED,
    TOP,
    WIDTH,
    Law,
    find_ends,
    log_densities,
    no_shapes,
    settle,
    to_values,
)
from causalrl.kernels.maths import clamp
from causalrl.kernels.sums import PLAN, Block, Plan, add_up, fill, new_block

LOCATE, DENSITY, ABDUCT, REPLAY = range(4)
VALUE, NOISE, SECOND_NOISE, FORCED, PREVIOUS, TAKEN = range(1, 7)
"""The first columns of every plan. The last holds the action that leads on from `PREVIOUS`."""
SURE = 7.0
"""A score whose chance of failing is 1e-12."""
COINCIDENCE = 20.0
_WAY, _CUT, _MOVED, _STRICT, _STAYED, _LOWER, _UPPER, _SPARE = range(8)


class Changes(NamedTuple):
    """For each action, how the value is `Directed`, and in each draw how `Sticky` it is."""

    ways: np.ndarray
    """Empty if it is not."""
    slips: np.ndarray
    stay: np.ndarray
    """With no columns, it never stays."""


CHANGES = numba.typeof(Changes(np.zeros(1), np.zeros(1), np.zeros((1, 1))))


class _Room(NamedTuple):
    """Where a block of rows is worked on."""

    parts: np.ndarray
    ends: np.ndarray
    changes: np.ndarray
    first: np.ndarray
    second: np.ndarray
    """The intervals in which the two noises lie."""


@helper
def _cuts(
    law: Law, warp: np.ndarray, changes: Changes, block: Block, room: _Room, count: int
) -> None:
    """The score of each previous value, where it is moved to, and whether a repeat is a slip."""
    ends, found = room.ends, room.changes
    find_ends(law, warp, room.parts, block.numbers[PREVIOUS], ends, count)
    for i in range(count):
        found[_WAY, i] = changes.ways[block.indices[TAKEN, i]]
        found[_MOVED, i] = changes.slips[block.indices[TAKEN, i]]
    ways, cuts, moved, stricts = found[_WAY], found[_CUT], found[_MOVED], found[_STRICT]
    for i in range(count):
        up, top, bottom = ways[i] > 0, ends[TOP, i], ends[BOTTOM, i]
        stricts[i] = ((abs(ways[i]) > 1) | (law.kind == CENSORED)) & ((top if up else bottom) == 0)
    for i in range(count):
        upper, lower = ends[SCORE, i], ends[SCORE + 1, i]
        cuts[i] = upper if (stricts[i] != 0) == (ways[i] > 0) else lower
    for i in range(count):
        sign = math.copysign(1.0, ways[i])
        moved[i] = sign * clamp(sign * cuts[i], -math.inf, moved[i]) if ways[i] else cuts[i]


@helper
def _stays(stay: np.ndarray, block: Block, found: np.ndarray, count: int) -> None:
    """Whether each value stayed, and the ends of the noise that decides it."""
    stayed, lower, upper = found[_STAYED], found[_LOWER], found[_UPPER]
    value, previous = block.numbers[VALUE], block.numbers[PREVIOUS]
    for i in range(count):
        lower[i] = stay[block.indices[TAKEN, i]]
    for i in range(count):
        chance = lower[i]
        stayed[i] = (value[i] == previous[i]) & (chance > -OPEN)
        lower[i], upper[i] = -2 * OPEN if stayed[i] else chance, chance if stayed[i] else 2 * OPEN


@helper
def _density(
    law: Law,
    warp: np.ndarray,
    directed: bool,
    stay: np.ndarray,
    block: Block,
    room: _Room,
    out: np.ndarray,
) -> None:
    value, previous, count = block.numbers[VALUE], block.numbers[PREVIOUS], len(out)
    found, (side, score, extra) = room.changes, (room.first[0], room.first[1], room.first[2])
    find_ends(law, warp, room.parts, value, room.ends, count)
    log_densities(law, warp, room.parts, room.ends, out, count)
    for i in range(count if directed else 0):
        change = (value[i] - previous[i]) * found[_WAY, i]
        strays = (change < 0) | ((found[_STRICT, i] != 0) & (change == 0))
        side[i] = math.copysign(1.0, found[_WAY, i]) * (1.0 if strays else -1.0)
    for row in range(_CUT, _CUT + 2 * directed):
        for i in range(count):
            score[i] = side[i] * found[row, i]
        normal.log_cdfs(score, extra, count)
        for i in range(count):
            out[i] += extra[i] if row == _MOVED else -extra[i]
    if len(stay):
        _stays(stay, block, found, count)
        normal.log_masses(found[_LOWER], found[_UPPER], extra, count)
        for i in range(count):
            repeats = (value[i] == previous[i]) & (room.ends[STRETCHED, i] == 0)
            out[i] = extra[i] + (0.0 if found[_STAYED, i] else out[i] - COINCIDENCE * repeats)


@helper
def _bounds(
    law: Law, warp: np.ndarray, stay: np.ndarray, block: Block, room: _Room, count: int
) -> None:
    """What the values say of the noise, which particles with the same parents then share."""
    find_ends(law, warp, room.parts, block.numbers[VALUE], room.ends, count)
    if law.kind != POINTS:
        normal.intervals(room.ends[SCORE + 1], room.ends[SCORE], room.first, count)
    if len(stay):
        _stays(stay, block, room.changes, count)
        normal.intervals(room.changes[_LOWER], room.changes[_UPPER], room.second, count)


@helper
def _abduct(
    law: Law, directed: bool, sticky: bool, block: Block, room: _Room, out: np.ndarray
) -> None:
    fresh, found, count = block.numbers[NOISE], room.changes, len(out) // (1 + sticky)
    score, second = found[_SPARE] if sticky else out, found[_SPARE + 1]
    if law.kind != POINTS:
        normal.between(room.first, fresh, score, count)
    for i in range(count if law.kind == POINTS else 0):
        score[i] = room.ends[SCORE, i]
    if directed:
        normal.carry(score, found[_CUT], found[_MOVED], found[_SPARE + 1 :], count)
    if sticky:
        normal.between(room.second, block.numbers[SECOND_NOISE], second, count)
        for i in range(count):
            out[2 * i], out[2 * i + 1] = fresh[i] if found[_STAYED, i] else score[i], second[i]


@helper
def _replay(
    law: Law,
    warp: np.ndarray,
    directed: bool,
    stay: np.ndarray,
    block: Block,
    room: _Room,
    out: np.ndarray,
) -> None:
    noise, previous, count = block.numbers[NOISE], block.numbers[PREVIOUS], len(out)
    found, spare = room.changes, room.changes[_SPARE]
    for i in range(count):
        out[i] = noise[i]
    if directed:
        normal.carry(out, found[_MOVED], found[_CUT], found[_SPARE:], count)
    to_values(law, warp, room.parts, out, spare, count)
    for i in range(count if directed else 0):
        way = found[_WAY, i]
        spoilt = ((out[i] - previous[i]) * way < 0) & ((noise[i] - found[_MOVED, i]) * way > 0)
        out[i] = previous[i] if spoilt else out[i]
    for i in range(count if len(stay) else 0):
        spare[i] = stay[block.indices[TAKEN, i]]
    for i in range(count if len(stay) else 0):
        out[i] = previous[i] if block.numbers[SECOND_NOISE, i] < spare[i] else out[i]


@kernel(numba.int64, PLAN, LAW, CHANGES, floats(2), floats(3), integers(2), numba.int64, floats(3))
def evaluate(
    task: int,
    plan: Plan,
    law: Law,
    changes: Changes,
    tables: np.ndarray,
    warps: np.ndarray,
    operands: np.ndarray,
    people: int,
    out: np.ndarray,
) -> int:
    """Fill `out`, (draw, slot, person), where abduction may give each person two numbers.

    Tables and warps are by draw. Says how many values were not levels, and should have been.
    """
    block, shapes, strays = new_block(plan), no_shapes(), 0
    room = _Room(
        np.empty((WIDTH + 1, BLOCK)),
        np.empty((ENDS, BLOCK)),
        np.empty((_SPARE + 4, BLOCK)),
        np.empty((normal.INTERVAL, BLOCK)),
        np.empty((normal.INTERVAL, BLOCK)),
    )
    location, forced, width = room.parts[LOCATION], block.numbers[FORCED], out.shape[2] // people
    directed = len(changes.ways) > 0
    for start in range(0, people, BLOCK):
        count = min(BLOCK, people - start)
        for k in range(len(block.addresses)):
            block.addresses[k] = 0
        for draw in range(len(out)):
            own = min(draw, len(tables) - 1)
            warp, stay = warps[own], changes.stay[own]
            for slot in range(out.shape[1]):
                strays += fill(plan, operands, draw, slot, start, count, block)
                moved = own == draw and slot == 0
                for k in range(FORCED, len(plan.columns)):
                    moved = moved or block.changed[k] != 0
                if moved:
                    add_up(plan, tables[own], block, count, room.parts[: 4 if law.shaped else 2])
                    settle(law, room.parts, count, shapes)
                    for i in range(count):
                        location[i] = SURE * forced[i] if forced[i] else location[i]
                    if directed:
                        _cuts(law, warp, changes, block, room, count)
                result = out[draw, slot, start * width : (start + count) * width]
                if task == LOCATE:
                    for i in range(count):
                        result[i] = location[i]
                elif task == DENSITY:
                    _density(law, warp, directed, stay, block, room, result)
                elif task == REPLAY:
                    _replay(law, warp, directed, stay, block, room, result)
                else:
                    if moved or block.changed[VALUE]:
                        _bounds(law, warp, stay, block, room, count)
                    _abduct(law, directed, len(stay) > 0, block, room, result)
    return strays
