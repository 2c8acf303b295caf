"""How the loops are compiled, and how they read tensors where they lie."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from causalrl.kernels.cache import KernelCache

BLOCK = 256
"""Rows at a time: few enough for all that is worked out about them to stay in the cache."""

# Fusing a product with a sum is the only liberty, so that NaN and infinity keep their meaning.
_compile: Any = partial(numba.njit, error_model="numpy", fastmath={"contract"})
_INNER = {"no_cfunc_wrapper": True, "no_cpython_wrapper": True}
_FILES = sorted(Path(__file__).parents[1].rglob("kernels/*.py"))
_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, _FILES)))

Loop = Callable[..., Any]


def floats(axes: int) -> Any:
    return types.Array(types.float64, axes, "C")


def integers(axes: int) -> Any:
    return types.Array(types.int64, axes, "C")


def given(axes: int) -> Any:
    """Floats that are only read, and may lie in memory in any way."""
    return types.Array(types.float64, axes, "A", readonly=True)


def kernel(*arguments: Any) -> Callable[[Loop], Loop]:
    """Compile a loop that Python calls. That takes seconds, so the result is kept on disk."""

    def compiled(loop: Loop) -> Loop:
        # Numba would miss a change to a helper in another file.
        loop.__qualname__ += f"_{_SOURCES:x}"
        dispatcher = _compile(nogil=True, no_cfunc_wrapper=True)(loop)
        with suppress(RuntimeError, OSError):  # No folder can be written to.
            dispatcher._cache = KernelCache(loop)
        dispatcher.compile(arguments)
        dispatcher.disable_compile()
        return dispatcher

    return compiled


def maker(loop: Loop) -> Loop:
    """A part of a kernel that allocates arrays."""
    return _compile(**_INNER)(loop)


def helper(loop: Loop) -> Loop:
    """One that does not, and so need not count references to them."""
    return _compile(_nrt=False, **_INNER)(loop)


def inlined(formula: Loop) -> Loop:
    """A helper for a single row."""
    return _compile(_nrt=False, forceinline=True, **_INNER)(formula)


def _pointer(context: Any, address: Any) -> Any:
    """The floats that begin at an address."""
    kind = types.CPointer(types.float64)
    return kind(address), lambda c, builder, _, x: builder.inttoptr(x[0], c.get_value_type(kind))


pointer: Loop = intrinsic(_pointer)


class Operands(NamedTuple):
    """Tensors that broadcast to (draw, slot, person), for a kernel to read without a copy."""

    table: np.ndarray
    """For each: its address, and its three strides, which are 0 along an axis of length one."""
    shape: tuple[int, int, int]
    slotted: bool
    """False if they are all (draw, person)."""
    tensors: list[Tensor]
    """They must outlive the table."""


_NOTHING = torch.zeros((), dtype=torch.float64)


def operands(tensors: Sequence[Tensor | None], draws: Sized) -> Operands | None:
    """None if they do not fit together. A missing one reads as zeros."""
    table, kept, shapes = list[int](), [], set()
    for x in tensors:
        if x is None:
            table += _NOTHING.data_ptr(), 0, 0, 0
            continue
        if x.dtype is not torch.float64:
            x = x.double()
        kept.append(x)
        shapes.add(sizes := x.shape)
        if len(sizes) == 3:
            a, b, c = x.stride()
            table += x.data_ptr(), a * (sizes[0] > 1), b * (sizes[1] > 1), c * (sizes[2] > 1)
        elif len(sizes) == 2:
            a, c = x.stride()
            table += x.data_ptr(), a * (sizes[0] > 1), 0, c * (sizes[1] > 1)
        else:
            table += x.data_ptr(), 0, 0, 0
    if (whole := _broadcast(frozenset(shapes), len(draws))) is None:
        return None
    return Operands(np.array(table, np.int64).reshape(-1, 4), *whole, kept)


@lru_cache(maxsize=1024)
def _broadcast(
    shapes: frozenset[torch.Size], draws: int
) -> tuple[tuple[int, int, int], bool] | None:
    axes = {len(shape) for shape in shapes} - {0} or {2}
    if axes not in ({2}, {3}):
        return None
    full = [(draws, 1, 1), *((x[0], x[1] if len(x) == 3 else 1, x[-1]) for x in shapes if x)]
    sizes = [set(along) - {1} or {1} for along in zip(*full, strict=True)]
    if any(len(x) > 1 or 0 in x for x in sizes):
        return None
    return (min(sizes[0]), min(sizes[1]), min(sizes[2])), axes == {3}


@inlined
def line(operand: np.ndarray, draw: int, slot: int, person: int) -> tuple[int, int]:
    """The address of one of an operand's values, and the stride to the next person's."""
    offset = draw * operand[1] + slot * operand[2] + person * operand[3]
    return operand[0] + 8 * offset, operand[3]
