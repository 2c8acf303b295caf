"""Torch's modes and threads, set for a block and then put back."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from threadpoolctl import get_cached_controller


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
