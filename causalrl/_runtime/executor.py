"""Running independent tasks here, on local cores, or on a Dask cluster, with the same results.

Wherever a task runs, in `threads.side_by_side` too, it goes through two functions. `perform` runs
it at the caller's effort, and packs its result with its shortcuts and warnings as an `Outcome`.
`in_order` unpacks the outcomes for the caller, as if the tasks had run there one after another.
"""

import os
import platform
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from inspect import ismodule
from itertools import islice
from numbers import Integral
from pickle import PicklingError
from typing import Any, NamedTuple

import cloudpickle
from joblib import Parallel, cpu_count, delayed

from causalrl._runtime.shortcuts import EFFORT, ledger, shortcut
from causalrl._runtime.torch_state import one_thread
from causalrl.errors import CausalRLError, CausalRLWarning, HeldWarning, holding_warnings, pass_on

Task = Callable[[], Any]
Workers = Any
"""None for every local core, a number of processes, or a `distributed.Client`."""

_IN_TASK = ContextVar("in_task", default=False)
"""Whether this is inside a task that `run` started, for which the other cores are taken."""
_TURN = threading.Lock()
"""Thread limits and warning filters are the process's, so a Dask worker's threads take turns."""


class Outcome(NamedTuple):
    """What a task leaves for its caller."""

    result: Any = None
    shortcuts: Sequence[str] = ()
    warnings: Sequence[HeldWarning] = ()
    failure: str = ""
    """Why there is no result: a worker could not load the task, or died of it."""


Outcomes = Generator[tuple[int, Outcome]]
"""Each task's position and outcome, as they finish."""


def perform(task: Task, *, whole_core: bool = True) -> Outcome:
    """Run a task at the present effort, and collect its shortcuts and warnings.

    A task with a `whole_core` may be the user's, so anyone's warnings are collected, and it starts
    no threads or processes. The others are the package's own, and run in its threads.
    """
    token = _IN_TASK.set(whole_core)
    try:
        with ledger(EFFORT.get()) as shortcuts, holding_warnings(anyones=whole_core) as held:
            return Outcome(task(), shortcuts, held)
    except BaseException:
        if whole_core:  # The warnings may explain the error.
            pass_on(held, set())
        raise
    finally:
        _IN_TASK.reset(token)


def in_order(outcomes: Iterable[tuple[int, Outcome]], said: set[HeldWarning]) -> Iterator[Any]:
    """The results in the tasks' order, with their shortcuts recorded and their warnings given.

    Each warning is given once, and calls that share `said` count as one.
    """
    early = {}
    turn = 0
    for number, outcome in outcomes:
        if outcome.failure:
            raise CausalRLError(outcome.failure)
        early[number] = outcome
        while turn in early:
            result, shortcuts, held, _ = early.pop(turn)
            shortcut(*shortcuts)
            pass_on(held, said)
            yield result
            turn += 1


def free_cores() -> int:
    """The cores that may be used from here."""
    return 1 if _IN_TASK.get() else cpu_count()


def run(tasks: Sequence[Task], workers: Workers, *, survive: bool = False) -> Outcomes:
    """Run the tasks on the `workers`. Tasks that start tasks of their own run them in place.

    A task that kills its process raises an error or, with `survive`, has a `failure`.
    """
    cluster = hasattr(workers, "submit")
    if not (cluster or workers is None or (isinstance(workers, Integral) and int(workers) >= 1)):
        raise CausalRLError(f"workers must be a positive number or a Dask client, not {workers!r}.")
    if _IN_TASK.get() or (not cluster and (workers == 1 or len(tasks) < 2)):
        with one_thread():
            yield from enumerate(map(perform, tasks))
        return
    backend = _on_cluster if cluster else _on_cores
    workers = workers if cluster else int(min(workers or cpu_count(), len(tasks)))
    left = set(range(len(tasks)))

    def attempt(numbers: list[int]) -> Outcomes:
        parcels = (_parcel(tasks[number], number) for number in numbers)
        with closing(backend(parcels, workers, survive)) as replies:
            for number, reply in replies:
                left.remove(number)
                if isinstance(reply, str):
                    reply = Outcome(
                        failure=f"A worker could not load its task ({reply}). Workers import your "
                        "modules afresh: install what is missing where they run, or define your "
                        "functions in the script or notebook itself, or pass workers=1."
                    )
                yield number, reply

    while left:
        yield from attempt(sorted(left))
        # Any task that is left may have killed a worker, so it is tried alone. Dask has run all
        # but those that a dead worker held. A local pool stops at once, and the oldest is tried.
        for suspect in sorted(left)[: None if cluster else 1]:
            yield from attempt([suspect])
            if suspect in left:
                left.remove(suspect)
                died = "The worker's process died. It may have run out of memory."
                yield suspect, Outcome(failure=died)


def can_travel(task: Task) -> bool:
    """Whether a task can be sent to another process. A user's policy may hold a lock."""
    with suppress(CausalRLError):
        return bool(_parcel(task, 0))
    return False


def _process() -> tuple[str, int]:
    return platform.node(), os.getpid()


def _parcel(task: Task, number: int) -> Task:
    """A function for a worker, which gives the number and the outcome, or why it could not load.

    The task goes as bytes, since a worker that fails to unpickle its orders just dies. They hold
    it by value, so that a mechanism defined in a notebook arrives. The function is a local one,
    which also travels by value, and so can report that this very package is missing.
    """
    try:
        order = cloudpickle.dumps(task), EFFORT.get(), _process()
    except (TypeError, PicklingError) as error:
        raise CausalRLError(
            f"The work cannot be sent to other processes ({error}). Keep locks, open files and "
            "connections out of your policy, mechanisms and methods, or pass workers=1."
        ) from error

    def deliver() -> tuple[int, Any]:
        try:
            from causalrl._runtime.executor import _in_worker
        except Exception as error:
            return number, f"{type(error).__name__}: {error}"
        return number, _in_worker(*order)

    return deliver


def _in_worker(packed: bytes, effort: float, caller: tuple[str, int]) -> Outcome | str:
    """Load a task and perform it, or say why it could not be loaded."""
    # The caller's filters decide what is shown. A worker may be a thread beside them.
    filters = nullcontext() if caller == _process() else warnings.catch_warnings(action="always")
    # What is held here is dropped. The caller heard it when it imported the same modules.
    with _TURN, filters, one_thread(), ledger(effort), holding_warnings(anyones=True):
        try:
            task = cloudpickle.loads(packed)
        except (Exception, SystemExit) as error:
            return f"{type(error).__name__}: {error}"
        outcome = perform(task)
    # The package's own warnings lose their place, and so will point at the caller.
    heard = (HeldWarning(x.text) if x.category is CausalRLWarning else x for x in outcome.warnings)
    return outcome._replace(warnings=list(dict.fromkeys(heard)))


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
            threading.Thread(target=watch, args=[caller], daemon=True).start()

    return start


def _edits() -> Iterator[str]:
    """When each loaded module that is not part of the installation was last changed."""
    installed = sys.prefix, sys.base_prefix, os.path.dirname(os.path.dirname(__file__))
    for module in list(sys.modules.values()):
        file = ismodule(module) and vars(module).get("__file__")
        if isinstance(file, str) and not file.startswith(installed) and os.path.exists(file):
            yield f"{file} {os.stat(file).st_mtime_ns}"


def _on_cores(parcels: Iterator[Task], workers: int, survive: bool) -> Generator:
    """The replies of local processes. With `survive`, they just end when a process dies."""
    pool = Parallel(
        workers,
        "loky",
        return_as="generator_unordered",
        batch_size=1,
        max_nbytes=None,
        initializer=_watchdog(),
        # Workers are reused while these stay the same, so never have a stale path or module.
        initargs=(os.getpid(), *sys.path, *sorted(_edits())),
    )
    try:
        yield from pool(delayed(parcel)() for parcel in parcels)
    except BrokenProcessPool:
        if not survive:
            raise


def _on_cluster(parcels: Iterator[Task], client: Any, survive: bool) -> Generator:
    """The replies of a Dask cluster. With `survive`, the tasks of a dead worker give none."""
    from distributed import KilledWorker, as_completed

    finished = as_completed(loop=client.loop)
    try:
        while True:
            # Each task carries its data, so only enough are sent to keep the cluster busy.
            room = max(4 * sum(client.nthreads().values()), 16) - finished.count()
            for parcel in islice(parcels, max(room, 0)):
                finished.add(client.submit(parcel, pure=False))
            if finished.is_empty():
                return
            try:
                yield next(finished).result()
            except KilledWorker:
                if not survive:
                    raise
    finally:
        client.cancel(list(finished.futures))
