"""A default mechanism's density, abduction and replay, from its parents in one pass."""

import math
from typing import NamedTuple

import numpy as np

from causalrl.kernels import normal
from causalrl.kernels.jit import BLOCK, Array3, IntMatrix, Matrix, Vector, helper, kernel
from causalrl.kernels.maths import clamp, copy
from causalrl.mechanisms.regression.kernels.latent import (
    CENSORED,
    ENDS,
    LOCATION,
    OPEN,
    PARTS,
    POINTS,
    SCORE,
    SHAPES,
    STRETCHED,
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
    sides: Matrix
    """As in `Directed`: the way, the cut, where that is moved to, and whether a repeat slips."""
    spare: Matrix
    """Three rows to work in."""
    interval: Matrix


@helper
def _cuts(batch: Batch, room: _Room, changes: Changes, taken: np.ndarray) -> None:
    """Fill the room's `sides`, from the previous values and the actions that were `taken`."""
    find_ends(batch, room.numbers[PREVIOUS])
    ways, cuts, moved, strict = room.sides
    upper, lower, bottom, top, _, _ = batch.ends[SCORE:]
    for i in range(batch.size):
        ways[i] = changes.ways[taken[i]]
        moved[i] = changes.slips[taken[i]]
    for i in range(batch.size):
        at_top = top[i]
        at_bottom = bottom[i]
        can_move = (at_top if ways[i] > 0 else at_bottom) == 0
        strict[i] = ((abs(ways[i]) > 1) | (batch.law.kind == CENSORED)) & can_move
    for i in range(batch.size):
        high = upper[i]
        low = lower[i]
        cuts[i] = high if (strict[i] != 0) == (ways[i] > 0) else low
    for i in range(batch.size):
        sign = math.copysign(1.0, ways[i])
        moved[i] = sign * clamp(sign * cuts[i], -math.inf, moved[i]) if ways[i] else cuts[i]


@helper
def _density(batch: Batch, room: _Room, out: Vector) -> None:
    """The log density of the values."""
    value = room.numbers[VALUE]
    log_densities(batch, value, out)
    if not room.directed:
        return
    ways, cuts, moved, strict = room.sides
    side, score, extra = room.spare
    for i in range(len(out)):
        change = (value[i] - room.numbers[PREVIOUS, i]) * ways[i]
        strays = (change < 0) | ((strict[i] != 0) & (change == 0))
        side[i] = math.copysign(1.0, ways[i]) * (1.0 if strays else -1.0)
    for sign, cut in (-1.0, cuts), (1.0, moved):
        for i in range(len(out)):
            score[i] = side[i] * cut[i]
        normal.log_cdfs(score, extra, len(out))
        for i in range(len(out)):
            out[i] += sign * extra[i]


@helper
def _abduct(batch: Batch, room: _Room, anew: bool, out: Vector) -> None:
    """The noise. Unless it is `anew`, values and parents are the last ones, as for particles."""
    if anew:
        find_ends(batch, room.numbers[VALUE])
    upper = batch.ends[SCORE]
    if batch.law.kind == POINTS:
        copy(upper, out, len(out))
    else:
        if anew:
            normal.intervals(batch.ends[SCORE + 1], upper, room.interval, len(out))
        normal.between(room.interval, room.numbers[NOISE], out, len(out))
    if room.directed:
        _, cuts, moved, _ = room.sides
        normal.carry(out, cuts, moved, room.spare, len(out))


@helper
def _replay(batch: Batch, room: _Room, out: Vector) -> None:
    """The values that the noise gives."""
    noise = room.numbers[NOISE]
    previous = room.numbers[PREVIOUS]
    ways, cuts, moved, _ = room.sides
    copy(noise, out, len(out))
    if room.directed:
        normal.carry(out, moved, cuts, room.spare, len(out))
    to_values(batch, out, room.spare[0])
    if room.directed:
        for i in range(len(out)):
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
    stayed, lower, upper = held[:3]
    numbers = whole.numbers
    for i in range(count):
        lower[i] = stay[whole.indices[TAKEN, i]]
    for i in range(count):
        cut = lower[i]
        repeats = (numbers[VALUE, i] == numbers[PREVIOUS, i]) & (cut > -OPEN)
        stayed[i] = numbers[SECOND_NOISE, i] < cut if task == REPLAY else repeats
        lower[i] = -2 * OPEN if repeats else cut
        upper[i] = cut if repeats else 2 * OPEN
    moving = 0
    same = True
    for i in range(count):
        moves = stayed[i] == 0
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
    _, lower, upper, results, second = held[:5]
    interval = held[5:]
    if task == DENSITY:
        normal.log_masses(lower, upper, out, len(out))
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
            normal.intervals(lower, upper, interval, count)
        normal.between(interval, numbers[SECOND_NOISE], second, count)
        for i in range(count):
            out[2 * i] = numbers[NOISE, i]
            out[2 * i + 1] = second[i]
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
    shapes = np.empty((SHAPES, PARTS))
    shapes[:, 0] = np.nan
    held = np.empty((5 + normal.INTERVAL, BLOCK))
    parts = np.empty((WIDTH + 1, BLOCK))
    ends = np.empty((ENDS, BLOCK))
    work = np.empty((7 + normal.INTERVAL, BLOCK))
    room = _Room(len(changes.ways) > 0, block.numbers, work[:4], work[4:7], work[7:])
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
            moving = held[3, :count] if sticky else result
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
