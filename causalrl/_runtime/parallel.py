"""What parallel work rests on: torch's modes and threads, and slices that cut work into pieces."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from threadpoolctl import get_cached_controller

Workers = Any
"""None for every local core, a number of processes, or a `distributed.Client`."""


@contextmanager
def gradients(enabled: bool) -> Iterator[None]:
    """As `torch.set_grad_enabled`, but it also leaves the caller's `torch.inference_mode`, under
    which gradients cannot be turned on, and whose tensors cannot be used freely afterwards."""
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """Use one thread for linear algebra until the block ends.

    Sums then round the same way on any number of cores, and the thread pools of NumPy and
    torch, which take turns on small arrays here, do not spin against each other.
    """
    torch.get_num_threads()  # Makes torch size its pool now, and not inside the block.
    with get_cached_controller().limit(limits=1), gradients(False), ExitStack() as undo:
        # Once given a count, by `torch.set_num_threads` or MKL_NUM_THREADS, the MKL inside torch
        # obeys only torch. Until then it is left alone, as a count cannot be taken back.
        mkl = re.search(r"mkl_get_max_threads\(\) : (\d+)", torch.__config__.parallel_info())
        if mkl and int(mkl[1]) > 1:
            undo.callback(torch.set_num_threads, int(mkl[1]))
            torch.set_num_threads(1)
        yield


def spans(count: int, size: int) -> list[slice]:
    """Near-equal slices of at most `size` that cover `count`."""
    ends = np.linspace(0, count, -(-count // max(size, 1)) + 1).round().astype(int)
    return [slice(start, end) for start, end in pairwise(ends)]


def end_to_end(sizes: Iterable[int], start: int = 0) -> list[slice]:
    """The slices of things of these sizes, laid one after another."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=start))]
