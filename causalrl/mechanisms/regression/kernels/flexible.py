"""A default mechanism's density, abduction and replay, from its parents in one pass."""

import math
from typing import NamedTuple

import numpy as np

from causalrl.kernels import normal
from causalrl.kernels.jit import BLOCK, Array3, IntMatrix, Matrix, Vector, helper, kernel
from causalrl.kernels.maths import clamp, copy
from causalrl.mechanisms.regression.kernels.latent import (
    BOTTOM,
    CENSORED,
    ENDS,
    LOCATION,
    OPEN,
    PARTS,
    POINTS,
    SCORE,
    SHAPES,
    STRETCHED,
    TOP,
    WIDTH,
    Batch,
    Law,
    find_ends,
    log_densities,
    to_values,
    transform,
)
from causalrl.mechanisms.regression.kernels.lookups import Block, Plan, add_up, fill, new_block

LOCATE, DENSITY, ABDUCT, REPLAY = range(4)
"""The tasks. The first gives the location's linear predictor."""
VALUE, NOISE, SECOND_NOISE, FORCED, PREVIOUS, TAKEN = range(1, 7)
"""The first columns of every plan. The last holds the action that leads on from `PREVIOUS`."""
SURE = 7.0
"""A score whose probability of failing is 1e-12."""
COINCIDENCE = 20.0
"""What an exact repeat of a continuous value costs in log density, if it was not held."""


_STAYED, _LOWER, _UPPER, _RESULT, _SECOND, _INTERVAL = range(6)
"""The rows kept for values that may be held: whether each stayed, the ends of the noise that says
so, the results for those that move, a draw of that noise, and from there on its interval."""


class Changes(NamedTuple):
    """For each action, how the value is `Directed`, and in each draw how `Sticky` it is."""

    ways: Vector
    """Empty if it is not directed."""
    slips: Vector
    stay: Matrix
    """(draw, action). With no columns, it never stays."""


class _Room(NamedTuple):
    """What is kept about a block of rows, beside their `Batch`."""

    directed: bool
    numbers: Matrix
    """The plan's columns."""
    ways: Vector
    cuts: Vector
    moved: Vector
    strict: Vector
    """These four are as in `Directed`."""
    spare: Matrix
    """Three rows to work in."""
    interval: Matrix


@helper
def _cuts(batch: Batch, room: _Room, changes: Changes, taken: np.ndarray) -> None:
    """Fill the room's ways and cuts, from the previous values and the actions that were `taken`."""
    law, _, _, ends, count = batch
    _, numbers, ways, cuts, moved, strict, _, _ = room
    find_ends(batch, numbers[PREVIOUS])
    for i in range(count):
        ways[i] = changes.ways[taken[i]]
        moved[i] = changes.slips[taken[i]]
    for i in range(count):
        at_top = ends[TOP, i]
        at_bottom = ends[BOTTOM, i]
        can_move = (at_top if ways[i] > 0 else at_bottom) == 0
        strict[i] = ((abs(ways[i]) > 1) | (law.kind == CENSORED)) & can_move
    for i in range(count):
        high = ends[SCORE, i]
        low = ends[SCORE + 1, i]
        cuts[i] = high if (strict[i] != 0) == (ways[i] > 0) else low
    for i in range(count):
        sign = math.copysign(1.0, ways[i])
        moved[i] = sign * clamp(sign * cuts[i], -math.inf, moved[i]) if ways[i] else cuts[i]


@helper
def _density(batch: Batch, room: _Room, out: Vector) -> None:
    """The log density of the values."""
    directed, numbers, ways, cuts, moved, strict, spare, _ = room
    count = batch.size
    log_densities(batch, numbers[VALUE], out)
    if not directed:
        return
    for i in range(count):
        change = (numbers[VALUE, i] - numbers[PREVIOUS, i]) * ways[i]
        strays = (change < 0) | ((strict[i] != 0) & (change == 0))
        spare[0, i] = math.copysign(1.0, ways[i]) * (1.0 if strays else -1.0)
    for sign, cut in (-1.0, cuts), (1.0, moved):
        for i in range(count):
            spare[1, i] = spare[0, i] * cut[i]
        normal.log_cdfs(spare[1], spare[2], count)
        for i in range(count):
            out[i] += sign * spare[2, i]


@helper
def _abduct(batch: Batch, room: _Room, anew: bool, out: Vector) -> None:
    """The noise. Unless it is `anew`, values and parents are the last ones, as for particles."""
    count = batch.size
    if anew:
        find_ends(batch, room.numbers[VALUE])
    upper = batch.ends[SCORE]
    if batch.law.kind == POINTS:
        copy(upper, out, count)
    else:
        if anew:
            normal.intervals(batch.ends[SCORE + 1], upper, room.interval, count)
        normal.between(room.interval, room.numbers[NOISE], out, count)
    if room.directed:
        normal.carry(out, room.cuts, room.moved, room.spare, count)


@helper
def _replay(batch: Batch, room: _Room, out: Vector) -> None:
    """The values that the noise gives."""
    directed, numbers, ways, cuts, moved, _, spare, _ = room
    noise = numbers[NOISE]
    previous = numbers[PREVIOUS]
    copy(noise, out, batch.size)
    if directed:
        normal.carry(out, moved, cuts, spare, batch.size)
    to_values(batch, out, spare[0])
    if directed:
        for i in range(batch.size):
            way = ways[i]
            spoilt = ((out[i] - previous[i]) * way < 0) & ((noise[i] - moved[i]) * way > 0)
            out[i] = previous[i] if spoilt else out[i]


@helper
def _pick(
    task: int, stay: Vector, whole: Block, count: int, held: Matrix, picked: np.ndarray
) -> tuple[int, bool]:
    """Pick the rows whose value moves, since only they need the regression.

    Says how many they are, and whether each was in the same place before. The first rows of `held`
    get whether each value stayed, and the ends of the noise that decides it.
    """
    lower = held[_LOWER]
    numbers = whole.numbers
    for i in range(count):
        lower[i] = stay[whole.indices[TAKEN, i]]
    for i in range(count):
        cut = lower[i]
        repeats = (numbers[VALUE, i] == numbers[PREVIOUS, i]) & (cut > -OPEN)
        held[_STAYED, i] = numbers[SECOND_NOISE, i] < cut if task == REPLAY else repeats
        lower[i] = -2 * OPEN if repeats else cut
        held[_UPPER, i] = cut if repeats else 2 * OPEN
    moving = 0
    same = True
    for i in range(count):
        moves = held[_STAYED, i] == 0
        same &= (picked[moving] == i) | (not moves)
        picked[moving] = i if moves else picked[moving]
        moving += moves
    return moving, same


@helper
def _merge(
    task: int,
    numbers: Matrix,
    held: Matrix,
    picked: np.ndarray,
    stretched: Vector,
    anew: bool,
    out: Vector,
) -> None:
    """Join the results for the rows that were `picked` with those for the rows that stayed."""
    results = held[_RESULT]
    interval = held[_INTERVAL:]
    if task == DENSITY:
        normal.log_masses(held[_LOWER], held[_UPPER], out, len(out))
        for k, i in enumerate(picked):
            repeats = numbers[VALUE, i] == numbers[PREVIOUS, i]
            out[i] += results[k] - COINCIDENCE * (repeats & (stretched[k] == 0))
    elif task == REPLAY:
        copy(numbers[PREVIOUS], out, len(out))
        for k, i in enumerate(picked):
            out[i] = results[k]
    else:
        count = len(out) // 2
        if anew:
            normal.intervals(held[_LOWER], held[_UPPER], interval, count)
        normal.between(interval, numbers[SECOND_NOISE], held[_SECOND], count)
        for i in range(count):
            out[2 * i] = numbers[NOISE, i]
            out[2 * i + 1] = held[_SECOND, i]
        for k, i in enumerate(picked):
            out[2 * i] = results[k]


@kernel
def evaluate(
    task: int,
    plan: Plan,
    law: Law,
    changes: Changes,
    tables: Matrix,
    warps: Array3,
    operands: IntMatrix,
    people: int,
    out: Array3,
) -> int:
    """Fill `out`, (draw, world, person), where abduction may give each person two numbers.

    Tables and warps are by draw. Whatever the last draw or world had alike is not worked out
    again. Says how many values were not levels, and should have been.
    """
    sticky = changes.stay.size > 0
    block = new_block(len(plan.columns), sticky)  # The rows that need the regression.
    whole = new_block(TAKEN + 1, False)
    shapes = np.full((SHAPES, PARTS), np.nan)
    held = np.empty((_INTERVAL + normal.INTERVAL, BLOCK))
    parts = np.empty((WIDTH + 1, BLOCK))
    ends = np.empty((ENDS, BLOCK))
    work = np.empty((7 + normal.INTERVAL, BLOCK))
    room = _Room(
        len(changes.ways) > 0,
        block.numbers,
        work[0],
        work[1],
        work[2],
        work[3],
        work[4:7],
        work[7:],
    )
    location = parts[LOCATION]
    forced = block.numbers[FORCED]
    draws, worlds, width = out.shape
    width //= people
    invalid = count = 0
    for start in range(0, people, BLOCK):
        size = min(BLOCK, people - start)
        for turn in range(draws * worlds):
            draw, world = divmod(turn, worlds)
            at = draw, world, start
            table = min(draw, len(tables) - 1)
            redrawn = table == draw and world == 0
            result = out[draw, world, start * width : (start + size) * width]
            same_rows = turn > 0
            before = count
            count = size
            if sticky:
                if not same_rows:
                    whole.addresses[:] = 0
                invalid += fill(plan, operands, at, size, whole)
                count, alike = _pick(task, changes.stay[table], whole, size, held, block.picked)
                same_rows &= alike and count == before
            if not same_rows:
                block.addresses[:] = 0
            invalid += fill(plan, operands, at, count, block)
            batch = Batch(law, warps[table], parts, ends, count)
            anew = redrawn or block.changed[FORCED:].any()
            if anew:
                add_up(plan, tables[table], block, count, parts[: 4 if law.shaped else 2])
                transform(batch, shapes)
                for i in range(count):
                    location[i] = SURE * forced[i] if forced[i] else location[i]
                if room.directed:
                    _cuts(batch, room, changes, block.indices[TAKEN])
            moving = held[_RESULT, :count] if sticky else result
            if task == LOCATE:
                copy(location, moving, count)
            elif task == DENSITY:
                _density(batch, room, moving)
            elif task == REPLAY:
                _replay(batch, room, moving)
            else:
                _abduct(batch, room, anew or block.changed[VALUE] != 0, moving)
            if sticky:
                anew = redrawn or whole.changed[VALUE] != 0 or whole.changed[PREVIOUS:].any()
                picked = block.picked[:count]
                _merge(task, whole.numbers, held, picked, ends[STRETCHED], anew, result)
    return invalid
