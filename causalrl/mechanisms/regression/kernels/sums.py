"""Sums of terms, each a coefficient that a row looks up times a number that it brings.

A plan's columns are worked out in order, for a block of rows, from the operands and from earlier
columns. A column holds numbers or indices. Column 0 holds ones, and the index 0.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numba
import numpy as np

from causalrl.kernels.jit import (
    BLOCK,
    floats,
    helper,
    integers,
    kernel,
    line,
    maker,
    pointer,
)
from causalrl.kernels.maths import clamp, logs, passed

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
    columns: np.ndarray
    """(kind, a, b) for each."""
    settings: np.ndarray
    terms: np.ndarray
    """(sum, place in the table, column of indices, column of numbers) for each."""


class Block(NamedTuple):
    """The columns of some rows."""

    numbers: np.ndarray
    indices: np.ndarray
    addresses: np.ndarray
    """Where each column was last read from. Draws and slots often share an operand."""
    changed: np.ndarray
    picked: np.ndarray
    """Which of the people the rows are, if not all."""


PLAN = numba.typeof(Plan(np.zeros((1, 1), np.int64), np.zeros((1, 1)), np.zeros((1, 1), np.int64)))


@maker
def new_block(count: int, picks: bool) -> Block:
    """Room for so many columns."""
    numbers, indices = np.empty((count, BLOCK)), np.empty((count, BLOCK), np.uint32)
    addresses, changed = np.empty(count, np.int64), np.empty(count, np.int64)
    for i in range(BLOCK):
        numbers[0, i], indices[0, i] = 1, 0
    for k in range(count):
        addresses[k], changed[k] = 0, 0
    return Block(numbers, indices, addresses, changed, np.empty(BLOCK * picks, np.uint32))


@helper
def forget(block: Block, wanted: bool) -> None:
    """Have every column read again, as its rows are now other people."""
    for k in range(len(block.addresses) * wanted):
        block.addresses[k] = 0


@helper
def _read(address: int, stride: int, picked: np.ndarray, out: np.ndarray, count: int) -> None:
    values = pointer(address)
    if stride == 0:
        shared = values[0]
        for i in range(count):
            out[i] = shared
    elif len(picked):
        for i in range(count):
            out[i] = values[picked[i] * stride]
    elif stride == 1:
        for i in range(count):
            out[i] = values[i]
    else:
        for i in range(count):
            out[i] = values[i * stride]


@helper
def _standardise(out: np.ndarray, logged: int, settings: np.ndarray, count: int) -> None:
    for i in range(count if logged else 0):
        out[i] = clamp(out[i] + settings[4], 1e-300, math.inf)
    logs(out, count if logged else 0)
    centre, factor, low, high = settings[0], settings[1], settings[2], settings[3]
    for i in range(count):
        out[i] = clamp((out[i] - centre) * factor, low, high)


@helper
def _levels(x: np.ndarray, out: np.ndarray, levels: int, settings: np.ndarray, count: int) -> int:
    first, last, strays = settings[0], levels - 1.0, 0
    for i in range(count):
        level = x[i] - first
        kept = level if level > 0 else 0.0  # NaN too, so that no index leaves the table.
        kept = kept if kept < last else last
        out[i], strays = np.int32(kept), strays + (kept != level)
    return 0 if settings[1] else strays


@helper
def fill(
    plan: Plan, operands: np.ndarray, draw: int, slot: int, start: int, count: int, block: Block
) -> int:
    """Work out the columns for these people. Says how many values were not levels, as needed."""
    numbers, indices, changed, strays = block.numbers, block.indices, block.changed, 0
    for k in range(1, len(numbers)):
        kind, a, b = plan.columns[k, 0], plan.columns[k, 1], plan.columns[k, 2]
        own, index, settings = numbers[k], indices[k], plan.settings[k]
        if kind <= LEVEL:
            address, stride = line(operands[a], draw, slot, start)
            changed[k], block.addresses[k] = address != block.addresses[k], address
            if changed[k]:
                _read(address, stride, block.picked, own, count)
                if kind == NUMBER:
                    _standardise(own, b, settings, count)
                else:
                    strays += _levels(own, index, b, settings, count)
            continue
        changed[k] = changed[a] or (kind != PIECE and changed[b])
        if not changed[k]:
            continue
        if kind == PIECE:
            passed(numbers[a], settings[:b], own, count)
            for i in range(count):
                index[i] = np.int32(own[i])
        elif kind == CELL:
            outer, inner, size = indices[a], indices[b], np.uint32(settings[0])
            for i in range(count):
                index[i] = outer[i] * size + inner[i]
        else:
            x, y = numbers[a], numbers[b]
            for i in range(count):
                own[i] = x[i] * y[i]
    return strays


@helper
def add_up(plan: Plan, table: np.ndarray, block: Block, count: int, sums: np.ndarray) -> None:
    for part in range(len(sums)):
        for i in range(count):
            sums[part, i] = 0.0
    terms, k = plan.terms, 0
    while k < len(terms):
        total, a = sums[terms[k, 0]], table[terms[k, 1] :]
        j, x = block.indices[terms[k, 2]], block.numbers[terms[k, 3]]
        if not terms[k, 2]:
            shared = a[0]
            for i in range(count):
                total[i] += shared * x[i]
        elif (
            k + 1 < len(terms) and terms[k + 1, 0] == terms[k, 0] and terms[k + 1, 2] == terms[k, 2]
        ):
            k += 1  # Two terms with one index share the reading of it, and of the sum.
            b, y = table[terms[k, 1] :], block.numbers[terms[k, 3]]
            for i in range(count):
                total[i] += a[j[i]] * x[i] + b[j[i]] * y[i]
        else:
            for i in range(count):
                total[i] += a[j[i]] * x[i]
        k += 1


@kernel(PLAN, integers(2), floats(1), floats(2), numba.boolean)
def product(
    plan: Plan, operands: np.ndarray, table: np.ndarray, sums: np.ndarray, transposed: bool
) -> None:
    """The sums, (sum, row), for one draw. If `transposed`, the reverse: the slopes of some
    function by the `sums` are added to its slopes by the `table`."""
    block, found = new_block(len(plan.columns), False), np.empty((len(sums), BLOCK))
    for start in range(0, sums.shape[1], BLOCK):
        count = min(BLOCK, sums.shape[1] - start)
        fill(plan, operands, 0, 0, start, count, block)
        if not transposed:
            add_up(plan, table, block, count, found)
            for part in range(len(sums)):
                own = sums[part, start:]
                for i in range(count):
                    own[i] = found[part, i]
            continue
        for k in range(len(plan.terms)):
            slopes, totals = sums[plan.terms[k, 0], start:], table[plan.terms[k, 1] :]
            index, x = block.indices[plan.terms[k, 2]], block.numbers[plan.terms[k, 3]]
            if plan.terms[k, 2]:
                for i in range(count):
                    totals[index[i]] += slopes[i] * x[i]
            else:
                total = 0.0
                for i in range(count):
                    total += slopes[i] * x[i]
                totals[0] += total
