"""How the loops are compiled, and how they read tensors where they lie."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_type_hints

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
_compile: Any = partial(
    numba.njit, error_model="numpy", fastmath={"contract"}, no_cfunc_wrapper=True
)
_compile_part = partial(_compile, no_cpython_wrapper=True)
_FILES = sorted(Path(__file__).parents[1].rglob("kernels/*.py"))
_CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, _FILES)))

Loop = Callable[..., Any]

# Contiguous float64 and int64 arrays, by their number of axes. Take a matrix's rows by index: if
# they are unpacked or iterated over, Numba forgets that they are contiguous, and loops run slower.
Vector = Annotated[np.ndarray, types.float64[::1]]
Matrix = Annotated[np.ndarray, types.float64[:, ::1]]
Array3 = Annotated[np.ndarray, types.float64[:, :, ::1]]
IntVector = Annotated[np.ndarray, types.int64[::1]]
IntMatrix = Annotated[np.ndarray, types.int64[:, ::1]]

maker: Loop = _compile_part()
"""Decorates a part of a kernel that allocates arrays."""
helper: Loop = _compile_part(_nrt=False)
"""Decorates a part of a kernel that allocates nothing, and so need not count references."""
inlined: Loop = _compile_part(_nrt=False, forceinline=True)
"""Decorates a formula for a single row, which is written into each loop that calls it."""


def _numba_types(annotated: Any) -> tuple[Any, ...]:
    """Numba's types for a function's arguments or a named tuple's fields, from their hints."""
    hints = get_type_hints(annotated, include_extras=True)
    return tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")


def _numba_type(hint: Any) -> Any:
    if hasattr(hint, "__metadata__"):
        return hint.__metadata__[0]
    if issubclass(hint, tuple):
        return types.BaseTuple.from_types(_numba_types(hint), hint)
    return numba.typeof(hint())


def kernel(loop: Loop) -> Loop:
    """Compile a loop that Python calls, for the types in its annotations and no others.

    That takes seconds, so the result is kept on disk.
    """
    loop.__qualname__ += f"_{_CHECKSUM:x}"  # Numba would miss a change to a helper in another file.
    dispatcher = _compile(nogil=True)(loop)
    with suppress(RuntimeError, OSError):  # No folder can be written to.
        dispatcher._cache = KernelCache(loop)
    dispatcher.compile(_numba_types(loop))
    dispatcher.disable_compile()
    return dispatcher


def _pointer(context: Any, address: Any) -> Any:
    """The floats that begin at an address."""
    kind = types.CPointer(types.float64)
    return kind(address), lambda c, builder, _, x: builder.inttoptr(x[0], c.get_value_type(kind))


pointer: Loop = intrinsic(_pointer)


class Operands(NamedTuple):
    """Tensors that broadcast to (draw, world, person), for a kernel to read without a copy."""

    table: IntMatrix
    """For each: its address, and its three strides, which are 0 along an axis of length one."""
    shape: tuple[int, ...]
    """(draw, world, person), or (draw, person) if none of them has a world axis."""
    tensors: list[Tensor]
    """The tensors themselves, which must outlive the table."""


_ZERO = torch.zeros((), dtype=torch.float64)


def operands(tensors: Sequence[Tensor | None], draws: int) -> Operands | None:
    """The tensors' addresses, or None if they do not broadcast. A missing one reads as zeros."""
    table: list[int] = []
    kept = []
    shapes = set()
    for given in tensors:
        x = _ZERO if given is None else given
        if x.dtype is not torch.float64:
            x = x.double()
        sizes = x.shape
        kept.append(x)
        shapes.add(sizes)
        if len(sizes) == 3:
            a, b, c = x.stride()
            table += x.data_ptr(), a * (sizes[0] > 1), b * (sizes[1] > 1), c * (sizes[2] > 1)
        elif len(sizes) == 2:
            a, c = x.stride()
            table += x.data_ptr(), a * (sizes[0] > 1), 0, c * (sizes[1] > 1)
        else:
            table += x.data_ptr(), 0, 0, 0
    shape = _broadcast(frozenset(shapes), draws)
    return Operands(np.array(table, np.int64).reshape(-1, 4), shape, kept) if shape else None


@lru_cache(maxsize=1024)
def _broadcast(shapes: frozenset[torch.Size], draws: int) -> tuple[int, ...] | None:
    """The common shape, if all but the scalars have two axes, or all three, and none is empty."""
    axes = set(map(len, shapes)) - {0} or {2}
    if axes in ({2}, {3}):
        with suppress(ValueError):
            shape = np.broadcast_shapes(*shapes, (draws, 1, 1)[: min(axes)])
            return shape if all(shape) else None
    return None


@inlined
def line(operand: IntVector, draw: int, world: int, person: int) -> tuple[int, int]:
    """The address of one of an operand's values, and the stride to the next person's."""
    offset = draw * operand[1] + world * operand[2] + person * operand[3]
    return operand[0] + 8 * offset, operand[3]
