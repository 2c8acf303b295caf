"""Running independent tasks here, on local cores, or on a Dask cluster, with the same results."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import accumulate, islice, pairwise
from numbers import Integral
from typing import Any

import numpy as np
import torch
from joblib import Parallel, cpu_count, delayed
from threadpoolctl import get_cached_controller

from causalrl.errors import CausalRLError

Workers = Any
"""None for every local core, a number of processes, or a `distributed.Client`."""

Tasks = Sequence[Callable[[], Any]]
Results = Generator[tuple[int, Any], None, None]
_IN_TASK = ContextVar("in_task", default=False)
# Thread limits and warning filters belong to the process, so a Dask worker's threads take turns.
_TURN = threading.Lock()


@contextmanager
def one_thread() -> Iterator[None]:
    """Use one thread for linear algebra until the block ends.

    Sums then round the same way on any number of cores, and the thread pools of NumPy and
    torch, which take turns on small arrays here, do not spin against each other.
    """
    torch.get_num_threads()  # Makes torch size its pool now, and not inside the block.
    with get_cached_controller().limit(limits=1), torch.no_grad(), ExitStack() as undo:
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


def run(tasks: Tasks, workers: Workers, *, crashed: Any = None) -> Results:
    """Each task's position and result, as they finish.

    A task that kills its process raises an error, or else has the result `crashed` if that is
    given. Tasks that start tasks of their own run them in place, as the cores are taken.
    """
    cluster = hasattr(workers, "submit")
    if not (cluster or workers is None or (isinstance(workers, Integral) and int(workers) >= 1)):
        raise CausalRLError(f"workers must be a positive number or a Dask client, not {workers!r}.")
    if _IN_TASK.get() or (not cluster and (workers == 1 or len(tasks) < 2)):
        return _here(tasks)
    return (_on_cluster if cluster else _on_cores)(tasks, workers, crashed)


def free_cores() -> int:
    """A task that `run` started has one, as the others are taken."""
    return 1 if _IN_TASK.get() else cpu_count()


def _marked(task: Callable[[], Any]) -> Any:
    token = _IN_TASK.set(True)
    try:
        return task()
    finally:
        _IN_TASK.reset(token)


def _here(tasks: Tasks) -> Results:
    with one_thread():
        yield from enumerate(map(_marked, tasks))


def _numbered(task: Callable[[], Any], number: int) -> tuple[int, Any]:
    with one_thread():
        return number, _marked(task)


def _on_cores(tasks: Tasks, workers: int | None, crashed: Any) -> Results:
    size, left, alone = min(workers or cpu_count(), len(tasks)), dict(enumerate(tasks)), False
    while left:
        # A death breaks the whole pool and names no task, so the oldest is then tried alone.
        chosen = list(islice(left.items(), 1 if alone else None))
        pool = Parallel(
            int(size), "loky", return_as="generator_unordered", batch_size=1, max_nbytes=None
        )
        try:
            for number, result in pool(delayed(_numbered)(task, k) for k, task in chosen):
                del left[number]
                yield number, result
            alone = False
        except BrokenProcessPool:
            if crashed is None:
                raise
            if alone:
                del left[chosen[0][0]]
                yield chosen[0][0], crashed
            alone = not alone


def _unpacked(packed: bytes, number: int) -> tuple[int, Any]:
    import cloudpickle

    with _TURN:
        return _numbered(cloudpickle.loads(packed), number)


def _on_cluster(tasks: Tasks, client: Any, crashed: Any) -> Results:
    import cloudpickle
    from distributed import KilledWorker, as_completed

    waiting, sent = enumerate(tasks), dict[Any, int]()
    finished, suspects = as_completed(loop=client.loop), list[int]()

    def submit(number: int) -> Any:
        # By value, so that a mechanism defined in a notebook reaches the workers.
        return client.submit(_unpacked, cloudpickle.dumps(tasks[number]), number, pure=False)

    def refill() -> None:
        # Each task carries its data, so only enough are sent to keep the cluster busy.
        room = max(4 * sum(client.nthreads().values()), 16) - len(sent)
        for number, _ in islice(waiting, max(room, 0)):
            sent[future := submit(number)] = number
            finished.add(future)

    try:
        refill()
        for future in finished:
            number = sent.pop(future)
            try:
                yield future.result()
            except KilledWorker:
                if crashed is None:
                    raise
                suspects.append(number)
            refill()
        # Dask blames every task that a dead worker held, so each of them is tried alone.
        for number in suspects:
            sent[future := submit(number)] = number
            try:
                yield future.result()
            except KilledWorker:
                yield number, crashed
    finally:
        client.cancel(list(sent))
