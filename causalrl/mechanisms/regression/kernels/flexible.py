"""A default mechanism's density, abduction and replay, from its parents in one pass."""

from __future__ import annotations

import math
from typing import NamedTuple

import numba
import numpy as np

from causalrl.kernels import normal
from causalrl.kernels.jit import BLOCK, floats, helper, integers, kernel
from causalrl.kernels.maths import clamp
from causalrl.mechanisms.regression.kernels.latent import (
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
from causalrl.mechanisms.regression.kernels.sums import (
    PLAN,
    Block,
    Plan,
    add_up,
    fill,
    forget,
    new_block,
)

LOCATE, DENSITY, ABDUCT, REPLAY = range(4)
VALUE, NOISE, SECOND_NOISE, FORCED, PREVIOUS, TAKEN = range(1, 7)
"""The first columns of every plan. The last holds the action that leads on from `PREVIOUS`."""
SURE = 7.0
"""A score whose chance of failing is 1e-12."""
COINCIDENCE = 20.0
_WAY, _CUT, _MOVED, _STRICT, _SPARE = range(5)
_STAYED, _LOWER, _UPPER, _FOUND, _SECOND, _INTERVAL = range(6)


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
    interval: np.ndarray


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
def _density(
    law: Law, warp: np.ndarray, directed: bool, block: Block, room: _Room, out: np.ndarray
) -> None:
    value, previous, count = block.numbers[VALUE], block.numbers[PREVIOUS], len(out)
    found = room.changes
    side, score, extra = found[_SPARE], found[_SPARE + 1], found[_SPARE + 2]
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


@helper
def _abduct(
    law: Law,
    warp: np.ndarray,
    directed: bool,
    block: Block,
    room: _Room,
    anew: bool,
    out: np.ndarray,
) -> None:
    """Unless it is `anew`, the values and their parents are the last ones, as for particles."""
    found, count = room.changes, len(out)
    if anew:
        find_ends(law, warp, room.parts, block.numbers[VALUE], room.ends, count)
    if law.kind != POINTS:
        normal.intervals(room.ends[SCORE + 1], room.ends[SCORE], room.interval, count * anew)
        normal.between(room.interval, block.numbers[NOISE], out, count)
    for i in range(count if law.kind == POINTS else 0):
        out[i] = room.ends[SCORE, i]
    if directed:
        normal.carry(out, found[_CUT], found[_MOVED], found[_SPARE:], count)


@helper
def _replay(
    law: Law, warp: np.ndarray, directed: bool, block: Block, room: _Room, out: np.ndarray
) -> None:
    noise, previous = block.numbers[NOISE], block.numbers[PREVIOUS]
    found, count = room.changes, len(out)
    for i in range(count):
        out[i] = noise[i]
    if directed:
        normal.carry(out, found[_MOVED], found[_CUT], found[_SPARE:], count)
    to_values(law, warp, room.parts, out, found[_SPARE], count)
    for i in range(count if directed else 0):
        way = found[_WAY, i]
        spoilt = ((out[i] - previous[i]) * way < 0) & ((noise[i] - found[_MOVED, i]) * way > 0)
        out[i] = previous[i] if spoilt else out[i]


@helper
def _pick(
    task: int, stay: np.ndarray, whole: Block, count: int, held: np.ndarray, block: Block
) -> tuple[int, bool]:
    """Pick the rows whose value moves, since only they need the regression. Says how many they
    are, and whether each was in the same place before."""
    stayed, lower, upper, numbers = held[_STAYED], held[_LOWER], held[_UPPER], whole.numbers
    for i in range(count):
        lower[i] = stay[whole.indices[TAKEN, i]]
    for i in range(count):
        chance = lower[i]
        repeats = (numbers[VALUE, i] == numbers[PREVIOUS, i]) & (chance > -OPEN)
        stayed[i] = numbers[SECOND_NOISE, i] < chance if task == REPLAY else repeats
        lower[i], upper[i] = -2 * OPEN if repeats else chance, chance if repeats else 2 * OPEN
    moving, same = 0, True
    for i in range(count):
        moves = stayed[i] == 0
        same &= (block.picked[moving] == i) | (not moves)
        block.picked[moving] = i if moves else block.picked[moving]
        moving += moves
    return moving, same


@helper
def _merge(
    task: int,
    whole: Block,
    held: np.ndarray,
    picked: np.ndarray,
    stretched: np.ndarray,
    anew: bool,
    out: np.ndarray,
) -> None:
    """Join the results for the rows that were `picked` with those for the rows that stayed."""
    numbers, found, second = whole.numbers, held[_FOUND], held[_SECOND]
    count = len(out) // (1 + (task == ABDUCT))
    if task == DENSITY:
        normal.log_masses(held[_LOWER], held[_UPPER], out, count)
        for k in range(len(picked)):
            repeats = numbers[VALUE, picked[k]] == numbers[PREVIOUS, picked[k]]
            out[picked[k]] += found[k] - COINCIDENCE * (repeats & (stretched[k] == 0))
    elif task == REPLAY:
        for i in range(count):
            out[i] = numbers[PREVIOUS, i]
        for k in range(len(picked)):
            out[picked[k]] = found[k]
    else:
        normal.intervals(held[_LOWER], held[_UPPER], held[_INTERVAL:], count * anew)
        normal.between(held[_INTERVAL:], numbers[SECOND_NOISE], second, count)
        for i in range(count):
            out[2 * i], out[2 * i + 1] = numbers[NOISE, i], second[i]
        for k in range(len(picked)):
            out[2 * picked[k]] = found[k]


@helper
def _changed(block: Block, first: int) -> bool:
    found = False
    for k in range(first, len(block.changed)):
        found |= block.changed[k] != 0
    return found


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
    directed, sticky = len(changes.ways) > 0, changes.stay.shape[1] > 0
    block, whole = new_block(len(plan.columns), sticky), new_block(TAKEN + 1, False)
    shapes, held = no_shapes(), np.empty((_INTERVAL + normal.INTERVAL, BLOCK))
    room = _Room(
        np.empty((WIDTH + 1, BLOCK)),
        np.empty((ENDS, BLOCK)),
        np.empty((_SPARE + 3, BLOCK)),
        np.empty((normal.INTERVAL, BLOCK)),
    )
    location, forced, width = room.parts[LOCATION], block.numbers[FORCED], out.shape[2] // people
    strays, count = 0, 0
    for start in range(0, people, BLOCK):
        size = min(BLOCK, people - start)
        for turn in range(len(out) * out.shape[1]):
            draw, slot = divmod(turn, out.shape[1])
            own = min(draw, len(tables) - 1)
            result = out[draw, slot, start * width : (start + size) * width]
            warp, redrawn = warps[own], own == draw and slot == 0
            same, before = turn > 0, count
            count = size
            if sticky:
                forget(whole, not same)
                strays += fill(plan, operands, draw, slot, start, size, whole)
                count, alike = _pick(task, changes.stay[own], whole, size, held, block)
                same = same and alike and count == before
            forget(block, not same)
            strays += fill(plan, operands, draw, slot, start, count, block)
            anew = redrawn or _changed(block, FORCED)
            if anew:
                add_up(plan, tables[own], block, count, room.parts[: 4 if law.shaped else 2])
                settle(law, room.parts, count, shapes)
                for i in range(count):
                    location[i] = SURE * forced[i] if forced[i] else location[i]
                if directed:
                    _cuts(law, warp, changes, block, room, count)
            found = held[_FOUND, :count] if sticky else result
            if task == LOCATE:
                for i in range(count):
                    found[i] = location[i]
            elif task == DENSITY:
                _density(law, warp, directed, block, room, found)
            elif task == REPLAY:
                _replay(law, warp, directed, block, room, found)
            else:
                _abduct(law, warp, directed, block, room, anew or block.changed[VALUE] != 0, found)
            if sticky:
                anew = redrawn or whole.changed[VALUE] != 0 or _changed(whole, PREVIOUS)
                _merge(task, whole, held, block.picked[:count], room.ends[STRETCHED], anew, result)
    return strays
