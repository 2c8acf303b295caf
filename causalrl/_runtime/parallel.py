"""Running independent tasks here, on local cores, or on a Dask cluster, with the same results."""

from __future__ import annotations

import os
import platform
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from inspect import ismodule
from itertools import accumulate, islice, pairwise
from numbers import Integral
from pickle import PicklingError
from typing import Any

import cloudpickle
import numpy as np
import torch
from joblib import Parallel, cpu_count, delayed
from threadpoolctl import get_cached_controller

from causalrl.errors import CausalRLError, CausalRLWarning, Held, holding_warnings, pass_on

Workers = Any
"""None for every local core, a number of processes, or a `distributed.Client`."""

Tasks = Sequence[Callable[[], Any]]
Results = Generator[tuple[int, Any], None, None]
Reports = Generator[tuple[int, Any, list[Held], str | None], None, None]
"""From workers: a task's position, result and warnings, and why it could not be loaded."""

_IN_TASK = ContextVar("in_task", default=False)
# Thread limits and warning filters belong to the process, so a Dask worker's threads take turns.
_TURN = threading.Lock()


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


def run(
    tasks: Tasks,
    workers: Workers,
    *,
    crashed: Any = None,
    unloaded: Callable[[str], Any] | None = None,
    said: set[Held] | None = None,
) -> Results:
    """Each task's position and result, as they finish.

    A task that kills its process raises an error, or else has the result `crashed` if that is
    given. So does one that a worker cannot load, for which `unloaded` makes a result of the reason.
    Each warning reaches the caller once, and calls that share `said` count as one.
    Tasks that start tasks of their own run them in place, as the cores are taken.
    """
    cluster = hasattr(workers, "submit")
    if not (cluster or workers is None or (isinstance(workers, Integral) and int(workers) >= 1)):
        raise CausalRLError(f"workers must be a positive number or a Dask client, not {workers!r}.")
    said = set() if said is None else said
    if _IN_TASK.get() or (not cluster and (workers == 1 or len(tasks) < 2)):
        return _here(tasks, said)
    reports = (_on_cluster if cluster else _on_cores)(tasks, workers, crashed)
    return _received(reports, unloaded, said)


def free_cores() -> int:
    """A task that `run` started has one, as the others are taken."""
    return 1 if _IN_TASK.get() else cpu_count()


def _marked(task: Callable[[], Any]) -> Any:
    token = _IN_TASK.set(True)
    try:
        return task()
    finally:
        _IN_TASK.reset(token)


def _here(tasks: Tasks, said: set[Held]) -> Results:
    with one_thread():
        for number, task in enumerate(tasks):
            try:
                with holding_warnings(anyones=True) as held:
                    result = _marked(task)
            finally:
                pass_on(held, said)
            yield number, result


def _received(reports: Reports, unloaded: Callable[[str], Any] | None, said: set[Held]) -> Results:
    with closing(reports):
        for number, result, held, cause in reports:
            pass_on(held, said)
            if cause is not None:
                reason = (
                    f"A worker could not load its task ({cause}). Workers import your modules "
                    "afresh: install what is missing where they run, or define your functions in "
                    "the script or notebook itself, or pass workers=1."
                )
                if unloaded is None:
                    raise CausalRLError(reason)
                result = unloaded(reason)
            yield number, result


def _process() -> tuple[str, int]:
    return platform.node(), os.getpid()


def _parcel(task: Callable[[], Any], number: int) -> tuple[Any, ...]:
    """A function for a worker to call, and its arguments.

    The task goes as bytes, since a worker that fails to unpickle its orders just dies. They hold
    it by value, so that a mechanism defined in a notebook arrives. The function is a local one,
    which also travels by value, and so can report that this very package is missing.
    """

    def deliver(packed: bytes, caller: tuple[str, int]) -> tuple[Any, ...]:
        try:
            from causalrl._runtime.parallel import _in_worker
        except Exception as error:
            return number, None, [], f"{type(error).__name__}: {error}"
        return number, *_in_worker(packed, caller)

    try:
        return deliver, cloudpickle.dumps(task), _process()
    except (TypeError, PicklingError) as error:
        raise CausalRLError(
            f"The work cannot be sent to other processes ({error}). Keep locks, open files and "
            "connections out of your policy, mechanisms and methods, or pass workers=1."
        ) from error


def _in_worker(packed: bytes, caller: tuple[str, int]) -> tuple[Any, list[Held], str | None]:
    # The caller's filters decide what is shown. A worker may be a thread beside them.
    filters = nullcontext() if caller == _process() else warnings.catch_warnings(action="always")
    with _TURN, filters, one_thread(), holding_warnings(anyones=True) as held:
        try:
            task = cloudpickle.loads(packed)
        except (Exception, SystemExit) as error:
            return None, [], f"{type(error).__name__}: {error}"
        held.clear()  # The caller heard these when it imported the same modules.
        result = _marked(task)
    heard = [Held(x.text) if x.category is CausalRLWarning else x for x in held]
    return result, list(dict.fromkeys(heard)), None


@cache
def _watchdog() -> Callable[..., None]:
    """What a local worker runs first, so that it ends with its caller, however that is killed.

    It travels by value, and so is on watch before the slow imports.
    """

    def watch(caller: int) -> None:
        parent = os.getppid()
        with suppress(OSError):
            while os.getppid() == parent:
                os.kill(caller, 0)  # No signal: this asks if it had gone before we first looked.
                time.sleep(0.5)
        os._exit(1)

    def start(caller: int, *_: str) -> None:
        if os.name == "posix":
            threading.Thread(target=watch, args=(caller,), daemon=True).start()

    return start


def _edits() -> list[str]:
    """When each loaded module that is not part of the installation was last changed."""
    installed = sys.prefix, sys.base_prefix, os.path.dirname(os.path.dirname(__file__))
    files = {vars(x).get("__file__") for x in list(sys.modules.values()) if ismodule(x)}
    own = sorted(x for x in files if isinstance(x, str) and not x.startswith(installed))
    return [f"{file} {os.stat(file).st_mtime_ns}" for file in own if os.path.exists(file)]


def _on_cores(tasks: Tasks, workers: int | None, crashed: Any) -> Reports:
    size, left, alone = min(workers or cpu_count(), len(tasks)), dict(enumerate(tasks)), False
    while left:
        # A death breaks the whole pool and names no task, so the oldest is then tried alone.
        chosen = list(islice(left.items(), 1 if alone else None))
        pool = Parallel(
            int(size),
            "loky",
            return_as="generator_unordered",
            batch_size=1,
            max_nbytes=None,
            initializer=_watchdog(),
            # Workers are reused while these stay the same, so never have a stale path or module.
            initargs=(os.getpid(), *sys.path, *_edits()),
        )
        parcels = (_parcel(task, number) for number, task in chosen)
        try:
            for report in pool(delayed(call)(*arguments) for call, *arguments in parcels):
                del left[report[0]]
                yield report
            alone = False
        except BrokenProcessPool:
            if crashed is None:
                raise
            if alone:
                del left[chosen[0][0]]
                yield chosen[0][0], crashed, [], None
            alone = not alone


def _on_cluster(tasks: Tasks, client: Any, crashed: Any) -> Reports:
    from distributed import KilledWorker, as_completed

    waiting, sent = enumerate(tasks), dict[Any, int]()
    finished, suspects = as_completed(loop=client.loop), list[int]()

    def submit(number: int) -> Any:
        return client.submit(*_parcel(tasks[number], number), pure=False)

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
                yield number, crashed, [], None
    finally:
        client.cancel(list(sent))
