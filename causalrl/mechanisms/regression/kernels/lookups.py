"""Linear predictors as sums of lookups: a coefficient that a row indexes, times a number of its.

A plan's columns are worked out in order, for a block of rows, from the operands and from earlier
columns. A column holds numbers or indices. Column 0 holds ones, and the index 0.
"""

import math
from typing import NamedTuple

import numpy as np

from causalrl.kernels.jit import (
    BLOCK,
    IntMatrix,
    IntVector,
    Matrix,
    Vector,
    helper,
    kernel,
    line,
    maker,
    pointer,
)
from causalrl.kernels.maths import bucketize, clamp, copy, log

NUMBER, LEVEL, PIECE, CELL, PRODUCT = range(5)
"""The kinds of column, with the (a, b) and the `settings` that each is made from.

NUMBER: the operand a, logged if b, less a centre, times a factor, within a low and a high end.
    A fifth setting is added before the logarithm.
LEVEL: the operand a, less a first level, if that is one of b. A setting may clamp it to them.
PIECE: how many of b knots lie below the column a.
CELL: the index a times a count, plus the index b.
PRODUCT: the column a times the column b.
"""


class Plan(NamedTuple):
    """The columns that a regression reads, and the lookups that add up to its predictors."""

    columns: IntMatrix
    """(kind, a, b) for each."""
    settings: Matrix
    lookups: IntMatrix
    """(predictor, column of indices, column of numbers, place in the table) for each, sorted."""


class Block(NamedTuple):
    """The columns of some rows, as (column, row) numbers and indices."""

    numbers: Matrix
    indices: np.ndarray
    addresses: IntVector
    """Where each column was last read from. Draws and worlds often share an operand."""
    changed: IntVector
    """Whether each column differs from what it was before the last `fill`."""
    picked: np.ndarray
    """Which of the people the rows are, if not all."""


@maker
def new_block(columns: int, picks: bool) -> Block:
    """Room for so many columns."""
    numbers = np.empty((columns, BLOCK))
    indices = np.empty((columns, BLOCK), np.uint32)
    addresses, changed = np.zeros((2, columns), np.int64)
    numbers[0] = 1
    indices[0] = 0
    return Block(numbers, indices, addresses, changed, np.empty(BLOCK * picks, np.uint32))


@helper
def _read(address: int, stride: int, picked: np.ndarray, out: Vector, count: int) -> None:
    """Copy an operand's values. Each common stride has a loop, which the compiler vectorises."""
    values = pointer(address)
    if stride == 0:
        out[:count] = values[0]
    elif len(picked):
        for i in range(count):
            out[i] = values[picked[i] * stride]
    elif stride == 1:
        copy(values, out, count)
    else:
        for i in range(count):
            out[i] = values[i * stride]


@helper
def _standardise(x: Vector, logged: int, settings: Vector, count: int) -> None:
    """Make a NUMBER column, in place."""
    centre, factor, low, high, offset = settings[:5]
    if logged:
        for i in range(count):
            x[i] = log(clamp(x[i] + offset, 1e-300, math.inf))
    for i in range(count):
        x[i] = clamp((x[i] - centre) * factor, low, high)


@helper
def _levels(x: Vector, out: np.ndarray, levels: int, settings: Vector, count: int) -> int:
    """Make a LEVEL column. Says how many values were not levels, unless they may be clamped."""
    first = settings[0]
    last = levels - 1.0
    invalid = 0
    for i in range(count):
        level = x[i] - first
        kept = level if level > 0 else 0.0  # NaN too, so that no index leaves the table.
        kept = kept if kept < last else last
        out[i] = np.int32(kept)
        invalid += kept != level
    return 0 if settings[1] else invalid


@helper
def fill(
    plan: Plan, operands: IntMatrix, at: tuple[int, int, int], count: int, block: Block
) -> int:
    """Work out the columns for `count` people, from the (draw, world, person) `at` onward.

    Says how many values were not levels, and should have been.
    """
    numbers, indices, addresses, changed, picked = block
    invalid = 0
    for k in range(1, len(numbers)):
        kind, a, b = plan.columns[k]
        number = numbers[k]
        index = indices[k]
        settings = plan.settings[k]
        if kind <= LEVEL:
            address, stride = line(operands[a], *at)
            changed[k] = address != addresses[k]
            addresses[k] = address
            if changed[k]:
                _read(address, stride, picked, number, count)
        else:
            changed[k] = changed[a] or (kind != PIECE and changed[b])
        if not changed[k]:
            continue
        if kind == NUMBER:
            _standardise(number, b, settings, count)
        elif kind == LEVEL:
            invalid += _levels(number, index, b, settings, count)
        elif kind == PIECE:
            bucketize(numbers[a], settings[:b], number, count)
            for i in range(count):
                index[i] = np.int32(number[i])
        elif kind == CELL:
            size = np.uint32(settings[0])
            for i in range(count):
                index[i] = indices[a, i] * size + indices[b, i]
        else:
            for i in range(count):
                number[i] = numbers[a, i] * numbers[b, i]
    return invalid


@helper
def add_up(plan: Plan, table: Vector, block: Block, count: int, predictors: Matrix) -> None:
    """Fill the linear `predictors`, (part, row), from one draw's table of coefficients."""
    for part in range(len(predictors)):
        predictors[part, :count] = 0.0
    lookups = plan.lookups
    k = 0
    while k < len(lookups):
        part, index, number, place = lookups[k]
        total = predictors[part]
        a = table[place:]
        j = block.indices[index]
        x = block.numbers[number]
        k += 1
        if not index:
            shared = a[0]
            for i in range(count):
                total[i] += shared * x[i]
        elif k < len(lookups) and lookups[k, 0] == part and lookups[k, 1] == index:
            # Two lookups with one index share the reading of it, and of the total.
            b = table[lookups[k, 3] :]
            y = block.numbers[lookups[k, 2]]
            k += 1
            for i in range(count):
                total[i] += a[j[i]] * x[i] + b[j[i]] * y[i]
        else:
            for i in range(count):
                total[i] += a[j[i]] * x[i]


@kernel
def product(
    plan: Plan, operands: IntMatrix, table: Vector, predictors: Matrix, transposed: bool
) -> None:
    """Fill the linear `predictors`, (part, row), for one draw.

    If `transposed`, the reverse: some function's slopes by the `predictors` are read, and added to
    its slopes by the `table`.
    """
    block = new_block(len(plan.columns), False)
    parts, rows = predictors.shape
    totals = np.empty((parts, BLOCK))
    for start in range(0, rows, BLOCK):
        count = min(BLOCK, rows - start)
        fill(plan, operands, (0, 0, start), count, block)
        if not transposed:
            add_up(plan, table, block, count, totals)
            for part in range(parts):
                copy(totals[part], predictors[part, start:], count)
            continue
        for part, index, number, place in plan.lookups:
            slopes = predictors[part, start:]
            entries = table[place:]
            j = block.indices[index]
            x = block.numbers[number]
            if index:
                for i in range(count):
                    entries[j[i]] += slopes[i] * x[i]
            else:
                total = 0.0
                for i in range(count):
                    total += slopes[i] * x[i]
                entries[0] += total
