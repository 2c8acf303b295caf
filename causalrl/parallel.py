"""Running independent tasks here, on local cores, or on a Dask cluster, with the same results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from causalrl.errors import CausalRLError

Workers = Any
"""None for every local core, a number of processes, or a `distributed.Client`."""


@contextmanager
def one_thread() -> Iterator[None]:
    """Use one thread for linear algebra until the block ends.

    Sums then round the same way on any number of cores, and the thread pools of NumPy and
    torch, which take turns on small arrays here, do not spin against each other.
    """
    torch.get_num_threads()  # Makes torch size its pool now, and not inside the block.
    with threadpool_limits(1), torch.no_grad():
        yield


def _numbered(task: Callable[[], Any], number: int) -> tuple[int, Any]:
    with one_thread():
        return number, task()


def run(tasks: Sequence[Callable[[], Any]], workers: Workers) -> Iterator[tuple[int, Any]]:
    """Each task's position and result, as they finish."""
    if hasattr(workers, "submit"):
        yield from _on_cluster(tasks, workers)
        return
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise CausalRLError(f"workers must be a positive number or a Dask client, not {workers!r}.")
    if workers == 1 or len(tasks) < 2:
        with one_thread():
            yield from enumerate(task() for task in tasks)
        return
    from joblib import Parallel, cpu_count, delayed

    pool = Parallel(
        min(workers or cpu_count(), len(tasks)), return_as="generator_unordered", max_nbytes=None
    )
    yield from pool(delayed(_numbered)(task, number) for number, task in enumerate(tasks))


def _unpacked(packed: bytes, number: int) -> tuple[int, Any]:
    import cloudpickle

    return _numbered(cloudpickle.loads(packed), number)


def _on_cluster(tasks: Sequence[Callable[[], Any]], client: Any) -> Iterator[tuple[int, Any]]:
    import cloudpickle
    from distributed import as_completed

    # By value, so that a mechanism defined in a notebook reaches the workers.
    futures = [
        client.submit(_unpacked, cloudpickle.dumps(t), k, pure=False) for k, t in enumerate(tasks)
    ]
    try:
        for future in as_completed(futures, loop=client.loop):
            yield future.result()
    finally:
        client.cancel(futures)
